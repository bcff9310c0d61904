"""Commands and file calls as a client that passes no descriptors sees them."""

import gzip
import json
import os
import re
import select
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from audit_log import records
from live import ask, connect, eventually, refusal, started
from policies import ANY_GRANT, held, policy

EXAMPLE = Path(__file__).parents[2] / "examples/node_client.mjs"


class Client:
    def __init__(self, socket, replies):
        self.socket, self.replies = socket, replies

    def post(self, op, raw=b"", **fields):
        line = json.dumps({"version": 1, "op": op, "bytes": len(raw), **fields})
        self.socket.sendall(line.encode() + b"\n" + raw)

    def until(self, last):
        """The replies up to that event, and all their bytes."""
        seen, raw = [], bytearray()
        while not seen or seen[-1]["event"] != last:
            seen.append(json.loads(self.replies.readline()))
            assert seen[-1]["event"] != "error", seen[-1]
            raw += self.replies.read(seen[-1].get("bytes", 0))
        return seen, bytes(raw)

    def file(self, call, path, raw=b"", **fields):
        """The error's code, or else the bytes."""
        self.post("file", raw, call=call, path=str(path), **fields)
        seen, raw = self.until("file_done")
        return seen[-1]["error"]["code"] if seen[-1]["error"] else raw


@contextmanager
def client_of(box):
    with connect(box) as socket, socket.makefile("rb") as replies:
        yield Client(socket, replies)


@pytest.fixture
def live(hutch):
    with started(hutch) as box:
        yield box


@pytest.fixture
def client(live):
    with client_of(live) as client:
        yield client


def is_running(box, name):
    return box.exec("pgrep", "-x", name).code == 0


def test_unread_input_and_output_hold_up_neither_a_kill_nor_a_timeout(live, client):
    client.post("exec", argv=["yes"], more=True)
    client.post("input", bytes(1 << 20))
    eventually(lambda: is_running(live, "yes"))
    client.post("kill")
    eventually(lambda: not is_running(live, "yes"))
    seen, _ = client.until("ended")
    assert seen[-1]["signal"] == 9
    assert sum(it["size"] for it in seen if it["event"] == "taken") < 1 << 20

    client.post("exec", argv=["yes"], timeout=0.3)
    assert select.select([client.socket], [], [], 60)[0]
    eventually(lambda: live.info()["commands"] == 0)
    seen, output = client.until("ended")
    assert (seen[-1]["status"], len(output) < 4 << 20) == ("timeout", True)


def test_a_client_may_send_all_of_its_input_before_it_reads(client):
    def feed(*argv, **fields):
        client.post("exec", argv=argv, more=True, **fields)
        for _ in range(8):
            client.post("input", bytes(1 << 20))
        client.post("close_input")
        return client.until("ended")

    assert int(feed("wc", "-c")[1]) == 8 << 20
    assert feed("yes", timeout=0.3)[0][-1]["status"] == "timeout"


def test_a_kill_does_not_wait_behind_an_input_that_came_whole(client):
    client.post("exec", bytes(4 << 20), argv=["sleep", "600"])
    client.until("started")
    client.post("kill")
    assert client.until("ended")[0][-1]["signal"] == 9


def test_a_move_keeps_what_two_mounts_both_show(hutch):
    inner = hutch.mkdir("top/folder/inner")
    hutch.write("top/folder/file", "data")
    options = "--rw=top:/a", "--rw=top:/b", "--rw=top/folder/inner:/c"
    with started(hutch, *options) as box, client_of(box) as client:
        assert client.file("move", "/a/folder/file", to="/b/folder/file") == "EINVAL"
        for place in ("/b/folder/new", "/c/new"):
            assert client.file("move", "/a/folder", to=place) == "EINVAL"
        assert client.file("move", "/a/folder/file", to="/c/file") == b""
    assert (inner / "file").read_text() == "data"


def test_a_small_limit_on_file_sizes_refuses_a_file_call_and_keeps_the_sandbox(live):
    limit = ["prlimit", "--fsize=1000000", f"--pid={live.info()['pid']}"]
    assert live.hutch.outside(*limit).code == 0
    assert "ulimit -f" in refusal(live, "file", call="stat", path="/")
    assert live.exec("true").code == 0


def test_leaving_ends_a_command_whose_input_is_stuck(live):
    with client_of(live) as client:
        client.post("exec", bytes(4 << 20), argv=["sleep", "600"], more=True)
        client.until("started")
    eventually(lambda: not is_running(live, "sleep"))


def test_input_that_comes_while_a_command_is_held_reaches_it(hutch):
    rules = policy(hutch, "allow := true", 'ask contains "why" if input.argv[0] == "cat"')
    with started(hutch, *rules) as box, client_of(box) as client:
        client.post("exec", b"one ", argv=["cat"], more=True)
        client.post("input", b"two")
        client.post("close_input")
        ask(box, "answer", id=held(box)["id"], approve=True)
        assert client.until("ended")[1] == b"one two"


def test_the_supervisor_keeps_no_pipe_of_a_process_that_has_gone(live, client):
    def pipes():
        links = Path(f"/proc/{live.info()['pid']}/fd").iterdir()
        return sum(link.is_fifo() for link in links)

    before = pipes()
    client.post("exec", argv=["sh", "-c", "sleep 600 &"])
    client.until("ended")
    eventually(lambda: is_running(live, "sleep"))
    eventually(lambda: pipes() == before + 2)
    live.exec("pkill", "-x", "sleep")
    eventually(lambda: pipes() == before)


@pytest.mark.once
@pytest.mark.parametrize(
    ("op", "fields", "cause"),
    [
        ("file", {"call": "move", "path": "a"}, 'needs "to"'),
        ("file", {"call": "read", "path": "a\0"}, "zero byte"),
        ("file", {"call": "read", "path": 1}, "a path is a string"),
        ("file", {"call": "read", "path": "a", "more": True}, "only a write"),
        ("file", {"call": "list", "path": "a", "depth": 0}, "1 or more"),
        ("exec", {"argv": ["true"], "bytes": 1 << 30}, "64 MiB"),
    ],
)
def test_a_wrong_request_is_told_why(live, op, fields, cause):
    assert cause in refusal(live, op, **fields)


def test_a_file_call_is_bounded_and_leaves_the_connection_usable(live, client):
    live.sh("truncate -s 1T sparse; mkdir -p a/closed; touch a/closed/f a/g; chmod 0 a/closed")
    assert client.file("read", "sparse", max_bytes=1 << 20) == "EFBIG"
    assert client.file("read", "sparse", offset=(1 << 40) - 2) == b"\0\0"
    assert client.file("list", "a", max_entries=1) == "EFBIG"
    assert client.file("list", "a", max_entries=2) == b""
    assert client.file("write", "b", more=True, timeout=0.1) == "ETIMEDOUT"
    client.post("input", b"late")
    client.post("file", call="list", path="a", depth=3)
    entries = client.until("file_done")[0][:-1]
    assert [(it["path"], it.get("error")) for it in entries] == [
        ("closed", "Permission denied"),
        ("g", None),
    ]
    assert client.file("download", "a") == "EACCES"


@pytest.mark.once
def test_an_upload_stays_in_its_folders(client):
    for path in "../out", "/tmp/out", "link/out", "missing/out":
        client.post("file", call="upload", path="a")
        client.post("entry", path="", kind="folder", mode=0o755)
        client.post("entry", path="link", kind="link", mode=0, target="/tmp")
        client.post("entry", path=path, kind="file", mode=0o644)
        client.post("close_input")
        error = client.until("file_done")[0][-1]["error"]
        assert (error["code"], error["path"]) == ("EINVAL", path)
    assert client.file("stat", "out") == client.file("stat", "/tmp/out") == "ENOENT"


def test_a_file_call_sees_the_masks_and_the_policy_and_is_logged(hutch):
    data, project = hutch.write("data/open", "o").parent, hutch.write("project/.env", "s").parent
    hutch.write("data/closed", "c")
    rule = 'allow if endswith(input.path, "/open")'
    options = *policy(hutch, ANY_GRANT, rule), "--ro", data, "--rw", project, "--audit", "log"
    with started(hutch, *options) as box, client_of(box) as client:
        assert client.file("read", data / "open") == b"o"
        assert client.file("read", data / "closed") == "EACCES"
        assert client.file("read", project / ".env") == b""
        assert client.file("write", project / "new", b"n") == b""
    assert (project / "new").stat().st_uid == hutch.caller.uid
    commands = records(hutch.folder / "log", "command")
    assert commands[-1]["argv"] == ["file", "write", str(project / "new")]
    assert [it["exit_code"] for it in records(hutch.folder / "log", "finished")] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    "options", [("--without", "namespaces"), ("--without", "cgroup", "--memory", "8M")]
)
def test_file_calls_work_with_fewer_layers(hutch, options):
    secret = hutch.write("secret", "s")
    with started(hutch, *options) as box, client_of(box) as client:
        client.post("file", b"a", call="write", path="a/b", more=True)
        eventually(lambda: box.sh("cat a/b").stdout == "a")
        client.post("close_input")
        assert client.until("file_done")[0][-1]["error"] is None
        assert client.file("move", "a", to="c") == b""
        assert client.file("read", "c/b") == b"a"
        assert client.file("read", secret) in ("EACCES", "ENOENT")


def test_connect_names_a_sandbox_that_is_not_there(hutch):
    hutch.call("connect", "nobody").assert_refused("no live sandbox is called nobody")


def test_connect_ends_the_command_when_its_caller_goes(live):
    request = json.dumps({"version": 1, "op": "exec", "argv": ["sleep", "600"]})
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **live.hutch.caller.popen_options()}
    with subprocess.Popen([live.hutch.binary, "connect", live.id], text=True, **how) as link:
        print(request, file=link.stdin, flush=True)
        assert "started" in link.stdout.readline()
        link.stdout.close()
        assert link.wait(60) == 0
    eventually(lambda: not is_running(live, "sleep"))


def test_the_node_example_runs_a_cell_and_moves_a_binary_file(hutch, live):
    data = os.urandom(700_000)
    files = hutch.write("client.mjs", EXAMPLE.read_text()), live.id, hutch.write("in", data), "out"
    printed = hutch.outside(shutil.which("node"), *files).out
    assert re.fullmatch(r"compressing\nthe cell's value is 700\d+", printed)
    assert gzip.decompress((hutch.folder / "out").read_bytes()) == data
