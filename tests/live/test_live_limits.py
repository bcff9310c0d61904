"""A live sandbox's limits can be set anew, and a command that one of them ends is told which."""

import json
import os
import socket
import time

import pytest

from live import ask, connect, eventually, refusal, started

SPIN = "while :; do :; done"


def ending_of(box, script, meanwhile):
    """How a command ends, if `meanwhile` is called once it has started."""
    request = {"version": 1, "op": "exec", "argv": ["/bin/sh", "-c", script]}
    with connect(box) as client, open(os.devnull, "r+b") as null:
        socket.send_fds(client, [json.dumps(request).encode() + b"\n"], [null.fileno()] * 3)
        replies = map(json.loads, client.makefile())
        assert next(replies)["event"] == "started"
        meanwhile()
        return next(replies)


@pytest.mark.parametrize(("limit", "script"), [("timeout", "sleep 600"), ("cpu_time", SPIN)])
def test_a_command_is_told_which_limit_ended_the_sandbox(hutch, limit, script):
    with started(hutch) as box:
        ending = ending_of(box, script, lambda: ask(box, "limit", **{limit: "100ms"}))
        assert ending["status"] == limit
        eventually(lambda: box.info() is None)


def test_timeout_counts_from_the_request(hutch):
    report = hutch.reports / "live.json"
    with started(hutch, "--report", report) as box:
        time.sleep(0.5)
        reply = ask(box, "limit", timeout="300ms")
        assert reply["enforced"]["limits"]["timeout_ms"] == 300
        eventually(report.read_text)
    outcome = json.loads(report.read_text())
    assert outcome["status"] == "timeout"
    assert outcome["wall_ms"] >= 800


def test_cpu_time_counts_from_the_request(hutch):
    burn = "import time\nwhile time.process_time() < 0.6: pass"
    with started(hutch) as box:
        assert box.exec("python3", "-ISc", burn).code == 0
        ask(box, "limit", cpu_time="400ms")
        assert box.sh("sleep 0.1; echo alive").out == "alive"
        assert box.exec("python3", "-ISc", burn.replace("0.6", "60")).code == 137


def test_a_timeout_can_be_lifted_and_a_bad_one_changes_nothing(hutch):
    with started(hutch, "--timeout", "1h") as box:
        assert "more than zero" in refusal(box, "limit", timeout=0)
        assert box.info()["enforced"]["limits"]["timeout_ms"] == 3_600_000
        assert "timeout_ms" not in ask(box, "limit", timeout="none")["enforced"]["limits"]
