"""The notebook as any client of the control protocol sees it."""

import json
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from live import Live, connect, eventually, held_up, post, started
from policies import ANY_GRANT, policy

NAP = "import time; print('in'); time.sleep(600)"


class Client:
    def __init__(self, box):
        self.socket = connect(box)
        self.replies = self.socket.makefile("rb")

    def post(self, op, **fields):
        post(self.socket, op, **fields)

    def receive(self):
        message = json.loads(self.replies.readline())
        return message | {"bytes": self.replies.read(message.get("bytes", 0))}

    def ask(self, op, **fields):
        self.post(op, **fields)
        return self.receive()

    def finish(self):
        seen = {"stdout": b"", "stderr": b"", "value": None}
        while (message := self.receive())["event"] not in ("cell_done", "error"):
            if message["event"] == "output":
                seen[message["stream"]] += message["bytes"]
            elif message.get("main"):
                seen["value"] = message["bytes"].decode()
        return seen | message

    def run(self, code, **fields):
        self.post("run_cell", code=code, **fields)
        return self.finish()

    def begin(self, code, **fields):
        """Returns once the cell has printed."""
        self.post("run_cell", code=code, **fields)
        while self.receive()["event"] != "output":
            pass

    def close(self):
        self.replies.close()
        self.socket.close()


@pytest.fixture
def clients(hutch):
    """Starts a sandbox, and gives a function that connects to it."""
    with ExitStack() as stack:

        def start(*options):
            box = stack.enter_context(started(hutch, *options))

            def client():
                stack.callback((new := Client(box)).close)
                return new

            client.box = box
            return client

        yield start


def test_clients_share_variables_and_one_that_leaves_only_stops_its_own_cell(clients):
    client = clients()
    first, second, third = client(), client(), client()
    assert first.run("x = 41")["status"] == "ok"
    first.begin(NAP)
    third.post("run_cell", code="x = 0")
    second.post("run_cell", code="x + 1")
    third.post("cancel")
    assert third.finish()["status"] == "interrupted"
    first.close()
    done = second.finish()
    assert (done["value"], done["restarted"]) == ("42", None)


def test_an_interrupt_stops_the_running_cell_and_none_that_waits(clients):
    client = clients()
    first, second = client(), client()
    first.begin(NAP)
    second.post("run_cell", code="6 * 7")
    assert client().ask("interrupt")["event"] == "noted"
    assert first.finish()["error"]["name"] == "KeyboardInterrupt"
    assert second.finish()["value"] == "42"


def test_another_clients_diff_takes_none_of_the_time_that_a_cell_has_to_stop(hutch, clients):
    client = clients(f"--cow={hutch.mkdir('project')}:/project")
    user, reviewer = client(), client()
    assert client.box.sh("cd /project; truncate -s 500M $(seq 1000)").code == 0
    nap = "os.write(1, b'.'); time.sleep(600)"
    user.begin(f"import os, time\ntry: {nap}\nfinally: {nap}")
    user.post("cancel")
    assert user.receive()["event"] == "output"
    reviewer.post("diff", format="patch")  # It has 500 GB of holes to read.
    done = user.finish()
    assert (done["status"], done["restarted"]) == ("interrupted", None)


def test_a_client_that_does_not_read_holds_up_neither_its_timeout_nor_the_others(clients):
    client = clients()
    deaf = client()
    deaf.run("x = 42")
    flood = "while True: print('y' * 999)"
    assert deaf.ask("run_cell", code=flood, timeout=0.3)["event"] == "cell_started"
    assert client().run("x")["value"] == "42"
    assert deaf.finish()["status"] == "timeout"


def test_a_client_hears_of_the_timeout_before_what_the_cell_then_prints(clients):
    client = clients()()
    client.run("import time")
    client.post("run_cell", code="try: time.sleep(600)\nfinally: print('late')", timeout=1)
    assert [client.receive()["event"] for _ in range(2)] == ["cell_started", "cell_timed_out"]
    assert client.finish()["status"] == "timeout"


def test_a_stray_request_during_a_cell_costs_no_variable(clients):
    client = clients()
    confused = client()
    confused.begin(f"x = 42; {NAP}")
    confused.post("info")
    assert "a running cell takes only" in confused.finish()["message"]
    assert confused.replies.read() == b""
    assert client().run("x")["value"] == "42"


def test_a_restart_that_nobody_heard_of_is_told_to_the_next_cell(clients):
    client = clients()
    leaver = client()
    leaver.begin(f"import os, signal; signal.signal(2, lambda *_: os._exit(3)); {NAP}")
    leaver.socket.shutdown(socket.SHUT_WR)
    assert leaver.finish()["restarted"] == "exit"
    done = client().run("6 * 7")
    assert (done["value"], done["restarted"]) == ("42", "exit")
    assert b"before this cell, Python exited with status 3" in done["stderr"]


def test_a_cells_variables_are_gone_in_the_next(clients):
    client = clients("--env=A=old")()
    code = "import os; os.getenv('A'), os.getenv('B')"
    assert client.run(code, env={"A": "1", "B": "é"})["value"] == "('1', 'é')"
    assert client.run(code)["value"] == "('old', None)"
    assert client.run(code, env={"A=B": "1"})["kind"] == "invalid_input"


def test_named_notebooks_share_files_and_no_variable(clients):
    client = clients()
    assert client().run("1", notebook="b")["kind"] == "not_found"
    user = client()
    assert user.ask("notebook", notebook="b", cwd="/tmp")["running"] is False
    user.run("x = 1; open('/tmp/shared', 'w').write('seen')")
    assert (
        user.run("open('shared').read(), 'x' in dir()", notebook="b")["value"] == "('seen', False)"
    )
    assert user.ask("restart", notebook="b", remove=True)["event"] == "noted"
    assert user.run("x")["value"] == "1"
    assert user.run("1", notebook="b")["kind"] == "not_found"


def test_any_client_can_go_back_to_a_snapshot_or_forget_it_by_its_key(clients):
    client = clients()
    maker, other = client(), client()
    count = "import os; sum(map(str.isdigit, os.listdir('/proc')))"
    alone = maker.run(f"x = 1; {count}")["value"]
    maker.ask("snapshot", variables=True, key="k")
    assert maker.run(count)["value"] != alone
    other.ask("forget", key="k")
    eventually(lambda: maker.run(count)["value"] == alone)
    mark = maker.ask("snapshot", variables=True)["mark"]
    maker.run("x = 2; open('new', 'w').close()")
    maker.close()
    assert other.ask("rollback", mark=mark)["variables"] is True
    assert other.run("x, os.path.exists('new')")["value"] == "(1, False)"


def test_the_policy_and_the_log_see_the_cells_of_a_client_that_asks_neither(hutch, clients):
    hutch.write("policy.rego", 'package agent.sandbox\ndeny if contains(input.code, "forbidden")\n')
    client = clients("--policy=policy.rego", "--audit=log")
    assert client().run("'forbidden'")["status"] == "refused"
    assert client().run("'harm' + 'less'")["value"] == "'harmless'"
    hutch.call("stop", client.box.id)
    assert "'harm' + 'less'" in (hutch.folder / "log").read_text()


@pytest.mark.parametrize("end", ["stop", "at_once", pytest.param("idle", marks=pytest.mark.slow)])
def test_what_a_cell_left_unflushed_is_written_at_an_orderly_end(hutch, clients, end):
    out = hutch.mkdir("out")
    idle_timeout = f"--idle-timeout={'1s' if end == 'idle' else '10m'}"
    box, hold = held_up(hutch, lambda: clients("--rw=out", idle_timeout).box)
    with hold, closing(Client(box)) as user:
        user.run(f"file = open('{out}/kept', 'w'); file.write('all')")
        if end != "idle":
            hold.close()
            user.ask("stop", at_once=end == "at_once")
    eventually(lambda: box.info() is None)
    assert (out / "kept").read_text() == ("" if end == "at_once" else "all")


@pytest.mark.parametrize("first", ["stop", "apply"])
def test_a_stop_lets_the_interpreter_exit_while_another_client_has_the_turn(hutch, clients, first):
    out, project = hutch.mkdir("out"), hutch.mkdir("project")
    rules = policy(hutch, ANY_GRANT, 'ask if input.action == "apply_change"')
    client = clients("--rw=out", "--cow=project", *rules)
    user, stopper = client(), client()
    user.run(
        f"import atexit, time; open('{project}/new', 'w').close()\n"
        f"atexit.register(lambda: open('{out}/kept', 'w').close())\n"
        f"atexit.register(lambda: (open('{out}/exiting', 'w').close(), time.sleep(0.2)))"
    )
    user.post(first)
    if first == "stop":
        eventually((out / "exiting").exists)
    else:
        eventually(lambda: stopper.ask("pending")["requests"])
    with suppress(ConnectionError):  # The first stop may be over.
        stopper.post("stop")
    eventually(lambda: client.box.info() is None)
    assert (out / "kept").exists()


@pytest.mark.ordinary
def test_a_cell_is_not_told_of_a_restart_when_its_sandbox_has_ended(hutch):
    with (
        hutch.running("echo ready; read line", "--name=short") as run,
        closing(Client(Live(hutch, "name/short"))) as user,
    ):
        user.begin(NAP)
        print(file=run.stdin, flush=True)
        assert user.finish()["message"] == "the sandbox has ended"
