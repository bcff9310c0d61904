"""Policy, the audit log and tracing, together with the other features."""

import socket
from pathlib import Path

import pytest

from audit_log import records
from collector import collecting
from harness import PATIENCE_SECONDS
from hutchbox import Pool, Sandbox

pytestmark = pytest.mark.once

EXAMPLES = Path(__file__).parents[2] / "examples/policies"
RULES = """
package agent.sandbox

allow if input.action in {"grant", "apply_change"}

allow if endswith(input.path, "/open")

deny if endswith(input.path, ".sh")
"""


def test_a_policy_holds_across_a_later_grant_and_a_rollback(hutch, sdk):
    project, log = hutch.mkdir("project"), hutch.folder / "log"
    early, late = hutch.mkdir("early"), hutch.mkdir("late")
    for folder in (early, late):
        hutch.write(folder / "open", "public ")
        hutch.write(folder / "shut", "secret ")
    options = {"policy": hutch.write("p.rego", RULES), "audit": log, "audit_files": True}
    with Sandbox(**options, cow=project, ro=early, quiet=True) as box:
        box.grant(ro=late)
        box.run_python(f"import os; os.chdir('{project}'); open('kept.py', 'w').close()")
        mark = box.snapshot()
        assert box.run(f"touch {project}/undone.py").ok
        box.rollback(mark)
        assert box.run(f"cat {early}/* {late}/*").stdout == "public public "
        assert box.run_python(f"open('{late}/open').read()").text == "'public '"
        assert box.run_python(f"open('{late}/shut')").error.name == "PermissionError"
        assert box.run(f"touch {project}/refused.sh").ok
        box.apply()
    assert [path.name for path in project.iterdir()] == ["kept.py"]
    assert len(records(log, "rollback")) == 1
    assert hutch.call("audit", "verify", log, "--head", box.audit_head).code == 0


def test_each_pooled_sandbox_records_its_own_connections(hutch, sdk):
    log, ids = hutch.folder / "log", []
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE_SECONDS)
        port = server.getsockname()[1]
        with Pool(size=2, audit=log, allow_net=f"localhost:{port}", quiet=True) as pool:
            for _ in range(2):
                with pool.sandbox() as box:
                    ids.append(box.id)
                    connect = f"socket.create_connection(('localhost', {port}))"
                    box.run_python(f"import socket; s = {connect}; s.send(b'abc')")
                    with server.accept()[0] as peer:
                        assert peer.recv(9) == b"abc"
    found = {it["sandbox"]: it["sent_bytes"] for it in records(log, "connection")}
    assert found == dict.fromkeys(ids, 3)
    assert hutch.call("audit", "verify", log).code == 0


def test_a_run_without_namespaces_is_both_logged_and_traced(hutch):
    options = ("--without", "namespaces", "--audit", "log", "--audit-files")
    with collecting() as collector:
        assert hutch.run(*options, "--", "/bin/echo", "ran", env=collector.env).out == "ran"
        assert collector.sandbox()
    assert [it["argv"] for it in records(hutch.folder / "log", "exec")] == [["/bin/echo", "ran"]]


def test_a_cells_shell_line_is_of_high_risk_and_the_example_refuses_it(hutch, sdk):
    log, cells = hutch.folder / "log", ["!true", "if 1:\n  names = !ls", "%%bash\ntrue", "%pip -V"]
    with Sandbox(policy=EXAMPLES / "commands.rego", audit=log, quiet=True) as box:
        assert [box.run_python(code).status for code in cells] == ["refused"] * 4
        assert box.run_python("a = 1\n(a\n != 2)").text == "True"
    assert [it["input"]["risk"] for it in records(log, "decision")] == ["high"] * 4 + ["medium"]


def test_a_project_is_writable_once_its_policy_has_moved_out(hutch):
    project = hutch.write("project/p.rego", RULES).parent
    refused = hutch.run("--rw", ".", "--policy", "p.rego", "true", cwd=project)
    refused.assert_refused("move the policy out", "--cow")
    assert hutch.run("--cow", ".", "--policy", "p.rego", "true", cwd=project).code == 0
    (project / "p.rego").rename(hutch.folder / "p.rego")
    assert hutch.run("--rw", ".", "--policy", "../p.rego", "true", cwd=project).code == 0
