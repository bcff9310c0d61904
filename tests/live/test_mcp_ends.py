"""What `hutch mcp` says of a rollback and of its own end, and what it delivers before that."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from live import Live, eventually
from marks import endless_diff
from mcp_client import served

KEPT = re.compile(r"hutch workspace diff (idle-\w+)")


def test_a_cells_open_file_is_written_when_the_client_leaves(hutch):
    out = hutch.mkdir("out")
    with served(hutch, "--rw", "out:/out") as server:
        code = """if True:
            import atexit, threading, time
            file = open('/out/left', 'w'); file.write('kept')
            atexit.register(file.write, ' to the end')
            threading.Thread(target=time.sleep, args=[999]).start()"""
        server.call("run_python", code=code)
        assert "had not exited after 2 s" in server.leave()
    assert (out / "left").read_text() == "kept to the end"


def test_a_rollback_claims_only_what_went_back(hutch):
    hutch.write("out/f")
    with served(hutch, "--rw", "out:/out") as server:
        server.call("snapshot")
        server.call("run_command", command="rm /out/f")
        claim, note = server.call("rollback", snapshot=1).splitlines()
    assert claim.startswith("The variables, scratch folders and copy-on-write folders are as at")
    assert "/out" in note


def test_the_model_hears_beforehand_and_the_user_afterwards_what_the_end_drops(hutch):
    project = hutch.mkdir("project")
    with served(hutch, "--cow", "project:/project") as server:
        assert "are dropped when the server ends" in server.instructions
        server.call("write_file", path="/project/new", content="work")
        assert f"dropped the changes to {project}" in server.leave()
    with served(hutch, "--cow", "project:/project", "--workspace", "kept") as server:
        assert "hutch workspace apply kept" in server.instructions
        server.call("write_file", path="/project/new", content="work")
        assert "dropped" not in server.leave()
    assert hutch.call("workspace", "apply", "kept").code == 0
    assert (project / "new").read_text() == "work"


def test_the_exit_cancels_a_diff_and_names_what_was_running(hutch):
    out, project = hutch.mkdir("out"), hutch.mkdir("project")
    with served(hutch, "--rw", "out:/out", "--cow", project) as server:
        server.call("run_python", code="file = open('/out/left', 'w'); file.write('kept')")
        server.call("run_command", command="sleep 999 &")
        listed = json.loads(hutch.call("ps", "--json").out)
        [own] = [info["id"] for info in listed if str(project) in str(info["grants"])]
        with endless_diff(Live(hutch, own), project):
            log = server.leave()
    assert re.search(r'still running: "sleep" \(pid \d+\)$', log, re.MULTILINE)
    assert (out / "left").read_text() == "kept"


def test_after_an_idle_end_the_model_and_the_user_hear_of_the_workspace(hutch):
    project = hutch.mkdir("project")
    options = ("--cow", "project:/project", "--idle-timeout", "2s")
    with ExitStack() as stack:
        # On a busy machine, a sandbox can end before its first cell.
        for _ in range(10):
            server = stack.enter_context(served(hutch, *options))
            if server.call("run_python", code="open('/project/new', 'w').write('work')") == "4":
                break
        else:
            pytest.fail("no sandbox ran the cell")
        name = next(found for line in server.process.stderr if (found := KEPT.search(line)))[1]
        eventually(lambda: name in server.call("run_python", code="1"))
    assert hutch.call("workspace", "apply", name).code == 0
    assert (project / "new").read_text() == "work"


def test_a_root_file_system_brings_its_own_python(hutch):
    with served(hutch, "--rootfs", "/") as server:
        assert server.call("run_python", code="6 * 7") == "42"
        assert server.call("run_command", command="pwd", cwd="~") == "/home/user"


def test_commands_and_the_file_tools_need_no_python(hutch):
    if not Path("/bin/busybox").exists():
        pytest.skip("needs busybox-static")
    hutch.write("image/bin/sh", Path("/bin/busybox").read_bytes(), 0o755)
    with served(hutch, "--rootfs", "image", python=None) as server:
        assert "with no Python" in server.instructions
        assert "run_python" not in [tool["name"] for tool in server.ask("tools/list")["tools"]]
        assert "need Python" in server.call("run_python", code="1")
        server.call("write_file", path="a/b", content="text")
        server.call("snapshot")
        server.call("run_command", command="echo more >> a/b")
        assert server.call("read_file", path="~/a/b") == "textmore"
        server.call("rollback", snapshot=1)
        assert server.call("list_files", depth=2) == "a/\na/b (4 bytes)"
    hutch.call("mcp", "--rootfs", "image", "--python", "python3").assert_refused("--python")
