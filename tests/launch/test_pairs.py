"""Features in pairs: each pair works, or is refused clearly.

test_policy_pairs.py has those of a policy, a log and a trace at launch.
"""

import socket

import pytest

from audit_log import records
from harness import ATTEMPT, PATIENCE_SECONDS, PYTHON
from hutchbox import Pool, Sandbox, SandboxError, SandboxWarning
from live import ask, started

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("sdk")]


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE_SECONDS)
        yield server


def port_of(server):
    return server.getsockname()[1]


def send_to(server, word):
    address = ("127.0.0.1", port_of(server))
    return f"import socket; s = socket.create_connection({address}); s.send({word!r})"


def first_words(server):
    with server.accept()[0] as peer:
        return peer.recv(99)


def policy(hutch, rule):
    return hutch.write("p.rego", f"package agent.sandbox\n{rule}")


def test_a_policy_narrows_a_host_that_is_granted_later(hutch, server):
    rules = policy(hutch, f"allow if input.port == {port_of(server)}")
    with socket.create_server(("127.0.0.1", 0)) as other, started(hutch, "--policy", rules) as box:
        for target in (server, other):
            assert ask(box, "grant", allow_net=f"localhost:{port_of(target)}")["event"] == "granted"
        refused = box.exec(PYTHON, "-ISc", ATTEMPT, f"{send_to(other, b'no')}; s.recv(1)")
        assert refused.out in {"ECONNRESET", "EPIPE"}
        assert refused.messages("policy")
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
        assert box.exec(PYTHON, "-ISc", send_to(server, b"yes")).code == 0
        assert first_words(server) == b"yes"


def test_a_rollback_brings_no_revoked_host_back(hutch, server):
    host = f"localhost:{port_of(server)}"
    with started(hutch, "--allow-net", host) as box:
        mark = ask(box, "snapshot")["mark"]
        ask(box, "rollback", mark=mark)
        assert box.exec(PYTHON, "-ISc", ATTEMPT, send_to(server, b"yes")).out == "ok"
        assert first_words(server) == b"yes"
        assert ask(box, "revoke", host=host)["event"] == "revoked"
        assert ask(box, "rollback", mark=mark)["event"] == "rolled_back"
        assert box.exec(PYTHON, "-ISc", ATTEMPT, send_to(server, b"no")).out == "ECONNREFUSED"


def test_a_rollback_brings_no_open_file_of_a_revoked_grant_back(hutch):
    note = hutch.write("data/note", "text")
    with Sandbox(ro=note.parent, python=PYTHON) as box:
        box.run_python(f"kept = 7; file = open('{note}')")
        mark = box.snapshot()
        box.rollback(mark)
        assert box.run_python("file.read()").text == "'text'"
        box.revoke(path=note.parent)
        with pytest.warns(SandboxWarning) as told:
            box.rollback(mark)
        assert any(str(note) in str(warning.message) for warning in told)
        assert box.run_python("kept").text == "7"
        assert box.run_python("file.read()").error.name == "OSError"


def test_a_host_that_one_job_is_granted_stays_closed_to_the_others(hutch, server):
    with Pool(size=2, python=PYTHON, quiet=True) as pool, pool.sandbox() as first:
        first.grant(allow_net=f"localhost:{port_of(server)}")
        with pool.sandbox() as second:
            assert second.run_python(send_to(server, b"no")).error.name == "ConnectionRefusedError"
        assert first.run_python(send_to(server, b"yes")).error is None
        assert first_words(server) == b"yes"


def test_without_namespaces_a_policy_rules_on_commands_and_paths_stay_as_they_are(hutch):
    rules = policy(hutch, 'allow if input.action == "grant"\ndeny if input.argv[0] == "date"')
    work, later = hutch.mkdir("work"), hutch.mkdir("later")
    with started(hutch, "--without", "namespaces", "--policy", rules, "--rw", work) as box:
        assert box.exec("date").code == 126
        for change in (
            ("grant", box.id, "--ro", later),
            ("grant", box.id, "--rw", later),
            ("grant", box.id, "--allow-net", "localhost:1"),
            ("revoke", box.id, "--path", work),
        ):
            hutch.call(*change).assert_refused("--without namespaces")
        assert [grant["path"] for grant in box.info()["grants"]] == [str(work)]
        assert [box.exec("touch", folder / "new").code for folder in (work, later)] == [0, 1]


def test_without_namespaces_a_refused_snapshot_costs_no_variable():
    with Sandbox(without="namespaces", python=PYTHON, quiet=True) as box:
        box.run_python("kept = 7")
        with pytest.raises(SandboxError, match="--without namespaces"):
            box.snapshot()
        assert box.run_python("kept").text == "7"


def test_without_namespaces_a_pools_jobs_are_kept_apart_and_logged(hutch):
    log = hutch.folder / "log"
    with (
        Pool(size=2, without="namespaces", audit=log, python=PYTHON, quiet=True) as pool,
        pool.sandbox() as first,
        pool.sandbox() as second,
    ):
        first.files.write("note", "text")
        note = f"{first.info()['home']}/note"
        pid = first.run_python("import os; os.getpid()").text
        for act in (f"open({note!r})", f"import os; os.kill({pid}, 0)"):
            assert first.run_python(act).error is None
            assert second.run_python(act).error.name == "PermissionError"
    cells = [record["sandbox"] for record in records(log, "cell")]
    assert (cells.count(first.id), cells.count(second.id)) == (3, 2)
    assert hutch.call("audit", "verify", log).code == 0


def test_without_namespaces_a_pool_is_refused_the_network():
    with pytest.raises(SandboxError, match="--allow-net needs a network namespace"):
        Pool(size=2, without="namespaces", allow_net="localhost:1", python=PYTHON)


def test_a_folder_cannot_outlast_the_timed_grant_that_lifts_its_mask(hutch):
    secret = hutch.write("project/.env", "secret")
    with started(hutch) as box:
        assert hutch.call("grant", box.id, "--ro", secret, "--for", "10m").code == 0
        folder = ("grant", box.id, "--ro", secret.parent)
        hutch.call(*folder).assert_refused(secret, "expires")
        assert hutch.call(*folder, "--for", "5m").code == 0
        hutch.call(*folder).assert_refused(secret, "expires")
        assert box.exec("cat", secret).out == "secret"


def test_a_judged_folder_is_granted_again_after_a_revoke_and_a_rollback(hutch):
    note = hutch.write("data/note", "text")
    with started(hutch, "--policy", policy(hutch, "allow := true")) as box:
        assert hutch.call("grant", box.id, "--ro", note.parent).code == 0
        mark = ask(box, "snapshot")["mark"]
        assert hutch.call("revoke", box.id, "--path", note.parent).code == 0
        assert ask(box, "rollback", mark=mark)["event"] == "rolled_back"
        assert box.exec("cat", note).code == 1
        assert hutch.call("grant", box.id, "--ro", note.parent).code == 0
        assert box.exec("cat", note).out == "text"


def test_a_later_host_is_refused_where_the_profile_forbids_sockets(hutch):
    with started(hutch, "--seccomp", "strict") as box:
        hutch.call("grant", box.id, "--allow-net", "localhost:1").assert_refused("strict")
