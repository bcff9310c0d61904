"""Requests that a policy holds for a person: pending, approve and deny, and what ends a wait."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from harness import PATIENCE_SECONDS, PYTHON
from live import Live, eventually, started
from terminal import PROMPT, shell_on_terminal

ASK_FOR_ECHO = 'ask contains "it talks" if input.argv[0] == "echo"'
ASK_FOR_FILES = 'ask contains "a file" if input.action in {"read_file", "grant"}'


def policy(hutch, *rules):
    return "--policy", hutch.write("agent.rego", "\n".join(["package agent.sandbox", *rules, ""]))


def pending(box):
    listed = box.hutch.call("pending", "--json", box.id)
    return json.loads(listed.stdout) if listed.code == 0 else []


def held(box, count=1):
    eventually(lambda: len(pending(box)) >= count)
    return pending(box)


def answer(box, verb, request, *options):
    assert box.hutch.call(verb, box.id, request["id"], *options).out == ""


def finish(process):
    stdout, stderr = process.communicate(timeout=PATIENCE_SECONDS)
    return process.returncode, stdout, stderr


@contextmanager
def background(hutch, *args):
    """`hutch ARGS`, not waited for."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    argv = [str(word) for word in (hutch.binary, *args)]
    with subprocess.Popen(argv, text=True, **pipes, **hutch.caller.popen_options()) as process:
        try:
            yield process
        finally:
            process.kill()


def announced(hutch, process):
    """The sandbox and the request that the next announcement on standard error names."""
    for line in process.stderr:
        if found := re.search(r"^hutch: holding .* run: hutch approve (\S+) (\d+)$", line):
            return Live(hutch, found[1]), {"id": int(found[2])}
    raise AssertionError("nothing was held")


def records(log, event):
    return [it for it in map(json.loads, log.read_text().splitlines()) if it["event"] == event]


class Client:
    """A connection to the control socket."""

    def __init__(self, box):
        self.socket = box.connect()
        self.lines = self.socket.makefile()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lines.close()
        self.socket.close()

    def send(self, op, fds=(), **fields):
        line = json.dumps({"version": 1, "op": op, **fields}).encode() + b"\n"
        if rest := line[socket.send_fds(self.socket, [line], fds) :]:
            self.socket.sendall(rest)

    def hear(self):
        return json.loads(self.lines.readline())

    def call(self, op, fds=(), **fields):
        self.send(op, fds, **fields)
        return self.hear()


@pytest.fixture
def box(hutch):
    with started(hutch, *policy(hutch, ASK_FOR_ECHO), "--audit", "log") as box:
        yield box


@pytest.fixture
def cell_box(hutch):
    """A sandbox that holds every cell. This process can connect to it in a test marked `once`."""
    rules = (ASK_FOR_ECHO, 'ask contains "a cell" if input.code', 'deny if input.code == "bad"')
    with started(hutch, *policy(hutch, *rules), "--audit", "log", "--ask-timeout", "none") as box:
        yield box


def test_a_denied_first_command_never_runs(hutch):
    options = policy(
        hutch, 'deny contains "no touching" if input.argv[0] == "touch"', "allow := true"
    )
    options = (*options, "--rw", hutch.mkdir("out"))
    refused = hutch.run(*options, "touch", hutch.folder / "out/a")
    assert (refused.code, refused.report["status"]) == (126, "setup_failed")
    assert refused.messages('refused to run "touch ') == refused.messages("no touching") != []
    allowed = hutch.run(*options, "mkdir", hutch.folder / "out/b")
    assert allowed.report["enforced"]["policy"] == str(options[1])
    assert os.listdir(hutch.folder / "out") == ["b"]


def test_deny_beats_ask_which_beats_allow_and_each_decision_is_logged(hutch):
    rules = ['allow if input.argv[1] > "0"', 'ask if input.argv[1] > "1"']
    options = policy(hutch, *rules, 'deny if input.argv[1] > "2"')
    options = (*options, "--ask-timeout", "50ms", "--audit", "log", "--label", "team=blue")
    with started(hutch, *options) as box:
        done = [box.exec("echo", number) for number in range(4)]
    assert [(it.code, it.stdout) for it in done] == [(0, "0\n"), (0, "1\n"), (126, ""), (126, "")]
    assert done[2].messages("--ask-timeout 50ms")
    assert done[3].messages("denies")

    decisions = records(hutch.folder / "log", "decision")
    assert [it["result"]["verdict"] for it in decisions] == ["allowed"] * 2 + ["held", "refused"]
    assert len({it["decision_id"] for it in decisions}) == 4
    first = decisions[0]
    sandbox = {"id": box.id, "name": None, "labels": {"team": "blue"}}
    asked = {"action": "run_command", "argv": ["echo", "0"], "risk": "low", "sandbox": sandbox}
    assert (first["path"], first["input"]) == ("agent/sandbox", asked)
    assert first["labels"] == {"team": "blue"}
    assert first["timestamp"].endswith("Z")
    assert first["metrics"]["timer_rego_query_eval_ns"] > 0
    [unanswered] = records(hutch.folder / "log", "approval")
    assert (unanswered["approved"], unanswered["by"]) == (False, None)


def test_an_answer_counts_once_and_is_logged_with_who_gave_it(hutch, box):
    with background(hutch, "exec", box.id, "echo", "hi") as client:
        _, request = announced(hutch, client)
        [listed] = pending(box)
        assert (listed["id"], listed["reasons"]) == (request["id"], ["it talks"])
        assert 0 < listed["expires_in_ms"] <= 60_000
        with background(hutch, "approve", box.id, request["id"]) as approver:
            assert finish(approver) == (0, "", "")
        assert finish(client)[:2] == (0, "hi\n")
    hutch.call("approve", box.id, request["id"]).assert_refused("no request 1")
    with background(hutch, "exec", box.id, "echo", "hi") as client:
        answer(box, "deny", held(box)[0])
        code, stdout, stderr = finish(client)
    assert (code, stdout) == (126, "")
    assert "request 2 was denied" in stderr
    approval, denial = records(hutch.folder / "log", "approval")
    assert (approval["approved"], denial["approved"]) == (True, False)
    assert approval["by"] == f"uid {hutch.caller.uid}, pid {approver.pid}"


def test_equal_requests_share_an_entry_that_outlasts_one_of_them(hutch, box):
    with ExitStack() as stack:
        clients = [
            stack.enter_context(background(hutch, "exec", box.id, "echo", word)) for word in "aaab"
        ]
        ids = [announced(hutch, client)[1]["id"] for client in clients]
        assert ids[0] == ids[1] == ids[2] != ids[3]
        for client in clients[0], clients[3]:
            client.send_signal(signal.SIGINT)
            assert finish(client)[0] == -signal.SIGINT
        eventually(lambda: [it["id"] for it in pending(box)] == ids[:1])
        answer(box, "approve", {"id": ids[0]})
        assert [finish(client)[:2] for client in clients[1:3]] == [(0, "a\n")] * 2


@pytest.mark.once
def test_an_answer_for_a_time_covers_equal_requests_but_never_beats_deny(hutch, box):
    for verb, word in ("approve", "yes"), ("deny", "no"):
        with background(hutch, "exec", box.id, "echo", word) as client:
            answer(box, verb, announced(hutch, client)[1], "--for", "1h")
            finish(client)
    assert box.exec("echo", "yes").out == "yes"
    assert box.exec("echo", "no").messages("request 2 was denied")
    assert box.exec("echo", "other", options=("--timeout", "200ms")).code == 124
    policy(hutch, ASK_FOR_ECHO, "deny := true")
    assert box.exec("echo", "yes").messages("the policy denies it")


@pytest.mark.once
def test_an_answer_for_a_time_runs_out(hutch, box):
    with background(hutch, "exec", box.id, "echo") as client:
        answer(box, "approve", announced(hutch, client)[1], "--for", "1ms")
        assert finish(client)[0] == 0
    with background(hutch, "exec", box.id, "echo") as client:
        assert announced(hutch, client)[1] == {"id": 2}


def test_a_held_grant_is_withdrawn_when_its_client_leaves(hutch):
    folder = hutch.mkdir("out")
    with started(hutch, *policy(hutch, ASK_FOR_FILES)) as box:
        with background(hutch, "grant", box.id, "--rw", folder):
            held(box)
        eventually(lambda: not pending(box))
        assert box.exec("touch", folder / "a").code == 1
        with background(hutch, "grant", box.id, "--rw", folder) as client:
            answer(box, "approve", held(box)[0])
            assert finish(client)[0] == 0
        assert box.exec("touch", folder / "a").code == 0


def test_stop_ends_a_wait(hutch, box):
    with background(hutch, "exec", box.id, "echo", "hi") as client:
        announced(hutch, client)
        assert hutch.call("stop", box.id).code == 0
        code, stdout, stderr = finish(client)
    assert (code, stdout) == (126, "")
    assert "the sandbox has ended" in stderr
    assert hutch.call("audit", "verify", "log").code == 0


@pytest.mark.once
def test_text_from_the_sandbox_stays_text(hutch, box):
    nasty = "\x1b[2J\n9    low\r\x9b\u202e" + "x" * 300 + "end"
    with background(hutch, "exec", box.id, "echo", nasty) as client:
        assert held(box)[0]["input"]["argv"][1] == nasty
        table, as_json = (hutch.call("pending", box.id, *how).out for how in ([], ["--json"]))
        announcement = client.stderr.readline()
    assert len(table.splitlines()) == 3
    assert 'xend"]' in table
    for line in (*table.split("\n"), as_json, announcement[:-1]):
        assert line.isprintable()


@pytest.mark.once
def test_ctrl_c_on_a_terminal_withdraws_a_held_command(hutch, box):
    with shell_on_terminal(hutch) as terminal:
        terminal.enter(f"hutch exec {box.id} echo hi", "hutch approve")
        terminal.type("\x03")
        terminal.expect(PROMPT)
        assert terminal.status() == 130
        eventually(lambda: not pending(box))


@pytest.mark.parametrize(("verb", "ending"), [("approve", (0, "hi\n")), ("deny", (126, ""))])
def test_a_run_without_a_name_says_how_to_answer_its_first_command(hutch, verb, ending):
    with hutch.spawn(*policy(hutch, ASK_FOR_ECHO), "--quiet", "echo", "hi") as run:
        box, request = announced(hutch, run)
        assert box.info()["commands"] == 0
        box.exec("true").assert_refused("waits for approval")
        answer(box, verb, request)
        assert finish(run)[:2] == ending


@pytest.mark.parametrize(("way", "code"), [("signal", 130), ("stop", 137), ("timeout", 124)])
@pytest.mark.parametrize("stage", ["launch", "read"])
@pytest.mark.once
def test_a_run_can_be_ended_while_something_is_held(hutch, stage, way, code):
    secret = hutch.write("data/a", "secret")
    options = [*policy(hutch, ASK_FOR_ECHO, ASK_FOR_FILES), "--ask-timeout", "none"]
    options += ["--ro", secret.parent, "--audit", "log", "--timeout", 1 if way == "timeout" else 99]
    with hutch.spawn(*options, "echo" if stage == "launch" else "cat", secret) as run:
        if way == "signal":
            announced(hutch, run)
            run.send_signal(signal.SIGINT)
        elif way == "stop":
            assert hutch.call("stop", announced(hutch, run)[0].id).code == 0
        assert finish(run)[:2] == (code, "")
    assert hutch.call("audit", "verify", "log").code == 0


def test_refusals_are_echoed_once_bounded_and_reported(hutch):
    for number in range(50):
        hutch.write(f"data/{number:02}")
    data = hutch.folder / "data"
    done = hutch.sh(
        f"cat {data}/00 {data}/* 2>/dev/null", *policy(hutch, "allow := false"), "--ro", data
    )
    lines = [line.removeprefix("hutch: ") for line in done.messages("refus")]
    assert lines[0] == f'refused to read "{data}/00": no rule of the policy allows it'
    assert (len(set(lines)), lines[20:]) == (21, ["further refusals are not shown"])
    assert [line for line in done.report["warnings"] if "refus" in line] == lines


@pytest.mark.once
def test_a_rejected_change_of_policy_reaches_the_user(hutch, box):
    policy(hutch, "deny if {")
    assert box.exec("true").messages("agent.rego")


def test_start_waits_for_its_grants_and_one_denial_ends_it(hutch):
    options = [*policy(hutch, ASK_FOR_FILES), "--rw", hutch.mkdir("a"), "--rw", hutch.mkdir("b")]
    box = Live(hutch, f"test-{uuid.uuid4().hex[:8]}")
    with background(hutch, "start", "--name", box.id, *options) as start:
        assert [announced(hutch, start) for _ in range(2)] == [(box, {"id": 1}), (box, {"id": 2})]
        answer(box, "deny", held(box, 2)[1])
        assert finish(start)[:2] == (126, "")
    with background(hutch, "start", "--name", box.id, *options) as start:
        held(box, 2)
        start.kill()
        eventually(lambda: hutch.call("pending", box.id).code == 125)
    with background(hutch, "start", "--name", box.id, "--idle-timeout", "2m", *options) as start:
        for request in held(box, 2):
            answer(box, "approve", request)
        assert finish(start)[0] == 0
    assert box.exec("touch", hutch.folder / "b/made").code == 0
    assert hutch.call("stop", box.id).code == 0


@pytest.mark.once
def test_an_owner_answers_for_the_launch_and_keeps_its_connection(hutch):
    options = [*policy(hutch, ASK_FOR_FILES), "--rw", hutch.mkdir("a")]
    with background(hutch, "start", "--owner", os.getpid(), "--json", *options) as start:
        first = json.loads(start.stdout.readline())
        assert first["event"] == "launch_held"
        with Client(Live(hutch, first["id"])) as client:
            [request] = client.call("pending", wait=True)["requests"]
            assert request["input"]["action"] == "grant"
            assert client.call("answer", id=request["id"], approve=True) == {"event": "answered"}
            info = json.loads(start.stdout.readline())
            assert (info["socket"], info["watched"]) == (first["socket"], True)
            assert client.call("stop")["event"] == "stopped_sandbox"
        assert finish(start)[0] == 0


@pytest.mark.once
def test_cells_are_put_to_the_policy_and_logged(cell_box):
    with Client(cell_box) as cells, Client(cell_box) as person:
        person.send("pending", wait=True)
        cells.send("cell", code="import socket")
        [request] = person.hear()["requests"]
        assert (request["input"]["risk"], request["expires_in_ms"]) == ("high", None)
        assert person.call("pending", after=request["id"])["requests"] == []
        person.call("answer", id=request["id"], approve=True)
        number = cells.hear()["number"]
        assert cells.call("cell_ended", number=number, status="exited") == {"event": "noted"}
        assert cells.call("cell", code="bad")["kind"] == "refused"
    log = cell_box.hutch.folder / "log"
    assert [it["code"] for it in records(log, "cell")] == ["import socket"]
    assert [it["number"] for it in records(log, "finished")] == [number]


@pytest.mark.once
def test_exec_on_the_socket_is_held_too(cell_box):
    with open(os.devnull) as null, Client(cell_box) as client:
        fds = [null.fileno()] * 3
        assert client.call("permit", argv=["true"]) == {"event": "permitted"}
        client.call("exec", fds, argv=["echo"], timeout=0.1)
        assert client.hear()["status"] == "timeout"
        client.send("exec", fds, argv=["echo"])
        held(cell_box)
        client.call("kill")
        assert (client.hear()["signal"], pending(cell_box)) == (9, [])
        client.call("exec", fds, argv=["echo"], internal=True)
        assert client.hear()["status"] == "exited"


@pytest.mark.once
def test_what_is_held_is_bounded_and_all_of_it_is_listed(cell_box):
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(cell_box)) for _ in range(66)]
        assert "1 MiB" in clients.pop().call("cell", code="x" * (1 << 20))["message"]
        for number, client in enumerate(clients[1:]):
            client.send("cell", code=f"{number}" + "x" * 52_000)
            clients[0].call("pending", wait=True, after=number)
        assert len(clients[0].call("pending")["requests"]) < len(pending(cell_box)) == 64
        assert "too many" in clients[0].call("cell", code="one more")["message"]
    eventually(lambda: not pending(cell_box))


@pytest.mark.parametrize(
    "layers",
    [(), ("--without", "landlock,seccomp"), ("--without", "namespaces", "--seccomp", "debug")],
    ids=["default", "namespaces-alone", "no-namespaces"],
)
def test_the_workload_cannot_answer_for_itself(hutch, layers):
    options = policy(hutch, ASK_FOR_ECHO, "allow := true")
    # Under a policy, the programs in a read-only grant can't be executed.
    program = shutil.copy(hutch.binary.with_name("hutch-services"), hutch.mkdir("bin"))
    with (
        started(hutch, *options, *layers, "--rw", hutch.folder / "bin") as box,
        background(hutch, "exec", box.id, "echo", "hi") as client,
    ):
        _, request = announced(hutch, client)
        connect = f"""if True:
            import socket
            socket.socket(socket.AF_UNIX).connect("\\0hutch/{hutch.caller.uid}/{box.id}")
        """
        assert "Error" in box.exec(PYTHON, "-ISc", connect).stderr
        assert hutch.outside(PYTHON, "-ISc", connect).code == 0
        approve = (program, "approve", box.id, request["id"])
        box.exec(*approve).assert_refused("no live sandbox")
        assert len(pending(box)) == 1
        assert hutch.outside(*approve).code == 0
        assert finish(client)[:2] == (0, "hi\n")


@pytest.mark.once
def test_wrong_calls_are_explained(hutch):
    hutch.run("--ask-timeout", "5s", "true").assert_refused("--policy or --ask")
    with started(hutch) as box:
        assert pending(box) == []
        hutch.call("approve", box.id, 1).assert_refused("--policy or --ask")
        hutch.call("deny", box.id, "first").assert_refused("first")
