"""`hutch mcp` as one client among others: of a live sandbox, a kept home, a policy and a log."""

import json

import pytest

from audit_log import records
from harness import PYTHON
from hutchbox import Sandbox
from live import Live, eventually, refusal, started
from mcp_client import served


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


@pytest.mark.once
@pytest.mark.parametrize("how", ["left", "killed"])
def test_the_sdk_shares_its_variables_and_loses_none_to_a_server_that_ends_mid_cell(hutch, how):
    with Sandbox(python=PYTHON, quiet=True) as box, connected(hutch, box.id) as server:
        box.run_python("x = 41")
        assert server.call("run_python", code="y = x + 1; y") == "42"
        code = "open('started', 'w')\nwhile True: pass"
        call = {"name": "run_python", "arguments": {"code": code, "timeout": 600}}
        server.send(id=2, method="tools/call", params=call)
        eventually(lambda: box.files.exists("started"))
        server.process.stdin.close() if how == "left" else server.process.kill()
        assert server.process.wait(60) == (0 if how == "left" else -9)
        assert box.run_python("x, y").text == "(41, 42)"


@pytest.mark.once
def test_the_model_has_only_its_own_snapshots_and_they_end_with_its_server(hutch):
    with Sandbox(python=PYTHON, quiet=True) as box:
        box.run_python("x = 'before'")
        mark = box.snapshot()
        with connected(hutch, box.id) as server:
            server.call("run_python", code="x = 'after'")
            for tool in "rollback", "forget_snapshot":
                assert "no snapshot 1" in server.call(tool, snapshot=1)
            assert server.call("snapshot").startswith("Snapshot 2 ")
            server.leave()
        assert refusal(Live(hutch, box.id), "forget", mark=2)
        box.rollback(mark)
        assert box.run_python("x").text == "'before'"


@pytest.mark.once
def test_the_policy_and_the_log_see_cells_alike_from_mcp_and_the_sdk(hutch):
    rules = 'package agent.sandbox\ndeny if contains(input.code, "forbidden")'
    policy, logs = hutch.write("p.rego", rules), [hutch.reports / name for name in "ab"]
    cells = ["x = 1", "1 / 0", "x = 'forbidden'", "import os; os._exit(x)"]
    with served(hutch, "--policy", policy, "--audit", logs[0]) as server:
        assert "policy" in [server.call("run_python", code=code) for code in cells][2]
        server.leave()
    with Sandbox(python=PYTHON, policy=policy, audit=logs[1], quiet=True) as box:
        assert [box.run_python(code) for code in cells][2].status == "refused"

    def story(log):
        told = [it for it in records(log) if "code" in it or "run_code" in json.dumps(it)]
        numbers = [it["number"] for it in records(log, "cell")]
        ends = [it for it in records(log, "finished") if it["number"] in numbers]
        facts = ["event", "code", "input", "result", "status", "error"]
        text = json.dumps([[record.get(key) for key in facts] for record in told + ends])
        return text.replace(told[0]["sandbox"], "ID")

    assert story(logs[0]) == story(logs[1])
    assert [it["code"] for it in records(logs[0], "cell")] == [cells[0], cells[1], cells[3]]
    assert all(word in story(logs[0]) for word in ["forbidden", "ZeroDivisionError"])


def test_a_kept_home_is_there_for_the_next_server(hutch):
    with served(hutch, "--home", "chat") as server:
        [scratch] = [line for line in server.instructions.splitlines() if "lost when" in line]
        assert "/home/user" not in scratch
        assert "/home/user is kept" in server.instructions
        server.call("write_file", path="~/note", content="kept")
        server.call("run_python", code="file = open('open', 'w'); file.write('flushed')")
        assert "dropped" not in server.leave()
    with served(hutch, "--home", "chat") as server:
        assert server.call("read_file", path="note") == "kept"
        server.call("snapshot")
        server.call("run_command", command="rm open")
        server.call("rollback", snapshot=1)
        assert server.call("run_command", command="cat open") == "flushed"
        server.leave()
