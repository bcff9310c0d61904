"""`hutch mcp` as one client among others: of a live sandbox, a kept home, a policy and a log."""

from test_mcp_ends import served

from harness import PYTHON
from live import started


def connected(hutch, name):
    return served(hutch, "--connect", name, python=None)


def test_a_live_sandbox_keeps_its_variables_from_one_server_to_the_next(hutch):
    name = hutch.folder.parent.name
    with started(hutch, "--name", name, "--ro", f"{hutch.mkdir('data')}:/data") as box:
        with connected(hutch, name) as server:
            assert "goes on after this server" in server.instructions
            assert "Read-only: /data" in server.instructions
            server.call("run_python", code="x = 41")
            server.call("write_file", path="note", content="kept")
            assert server.leave() == ""
        assert box.sh("cat note").out == "kept"
        with connected(hutch, box.id) as server:
            assert server.call("run_python", code="x + 1") == "42"
            hutch.call("stop", name)
            assert "the sandbox has ended" in server.call("run_python", code="x")


def test_options_that_a_live_sandbox_cannot_take_are_refused(hutch):
    with started(hutch) as box:
        for option in ["--memory=1G", f"--python={PYTHON}", "--without=seccomp", "--config=a"]:
            hutch.call("mcp", "--connect", box.id, option).assert_refused(option.split("=")[0])
        assert hutch.call("mcp", "--connect", box.id, "--call-timeout=1m").code == 0
    hutch.call("mcp", "--connect", box.id).assert_refused("no live sandbox")
