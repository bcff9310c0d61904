"""What is refused when the log, the dispatcher or a policy's server fails."""

import json
import os
import resource
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from audit_log import records
from harness import PATIENCE_SECONDS, PYTHON
from host import descendants, status
from live import connect, eventually, send, started

AUDIT = ("--audit", "log")

# Runs each line of its input, and answers "ok" or an errno's name.
OBEY = """
import ctypes, errno, os, socket, sys
def libc(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) == -1:
        raise OSError(ctypes.get_errno(), name)
def listen():
    allow = ctypes.c_uint64(0x7FFF0000 << 32 | 6)
    number = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
    libc("syscall", number, 1, 8, (ctypes.c_uint64 * 2)(1, ctypes.addressof(allow)))
for line in sys.stdin:
    try:
        exec(line)
        print("ok", flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
"""


@contextmanager
def obeying(hutch, *options):
    with hutch.spawn(*options, "--", PYTHON, "-ISc", OBEY) as process:

        def attempt(line):
            """The answer is empty if the sandbox has ended."""
            print(line, file=process.stdin, flush=True)
            assert select.select([process.stdout], [], [], PATIENCE_SECONDS)[0]
            return process.stdout.readline().strip()

        assert attempt("pass") == "ok"
        yield process, attempt


@contextmanager
def few_descriptors(hutch, pid, most):
    def limit(soft):
        assert hutch.outside("prlimit", f"--pid={pid}", f"--nofile={soft}:").code == 0

    limit(most)
    try:
        yield
    finally:
        limit(resource.getrlimit(resource.RLIMIT_NOFILE)[0])


@pytest.mark.once
def test_a_denied_call_stays_denied_when_the_dispatcher_is_dead(hutch):
    log, denied = hutch.folder / "log", "libc('unshare', 0x10000000)"
    with obeying(hutch, *AUDIT) as (process, attempt):
        assert attempt(denied) == "EPERM"
        # poll(2) refuses more descriptors than the limit, and only the dispatcher is woken.
        tasks = [*descendants(process.pid), process.pid]
        eventually(lambda: all(status(it).get("State", "S")[0] == "S" for it in tasks))
        with few_descriptors(hutch, process.pid, 1):
            assert attempt(denied) != "ok"
            eventually(lambda: b'"failed"' in log.read_bytes())
        assert attempt(denied) == "ENOSYS"
        assert attempt("os.execv('/bin/echo', ['echo', 'ran'])") == "ENOSYS"
        assert attempt("listen()") == "ENOSYS"
    assert [it["action"] for it in records(log, "failed")] == ["held_calls"]
    with obeying(hutch, "--without", "seccomp") as (_, attempt):
        assert attempt("listen()") == "ok"


def children(pid):
    listings = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for listing in listings for child in listing.read_text().split()]


@pytest.mark.once
def test_a_shortage_of_descriptors_fails_one_command_and_not_the_next(hutch):
    with started(hutch, *AUDIT) as box, connect(box) as client, open(os.devnull, "r+") as null:
        pid = send(client, "info")["pid"]
        used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
        first_free = min(set(range(len(used) + 1)) - used)
        # This starts the next command's keeper, which is stopped until no descriptor is left.
        send(client, "terminal")
        [keeper] = [it for child in children(pid) for it in children(child)]
        os.kill(keeper, signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(send, client, "exec", [null.fileno()] * 3, argv=["/bin/true"])
            eventually(lambda: b'"command"' in (hutch.folder / "log").read_bytes())
            with few_descriptors(hutch, pid, first_free):
                os.kill(keeper, signal.SIGCONT)
                assert reply.result()["event"] == "error"
        assert box.exec("echo", "ran").out == "ran"


def test_a_program_that_cannot_be_recorded_does_not_run(hutch):
    out = hutch.mkdir("out")
    with obeying(hutch, *AUDIT, "--rw", out) as (process, attempt):
        assert attempt(f"os.system('mkdir {out}/before')") == "ok"
        (hutch.folder / "log").unlink()
        assert attempt(f"os.execv('/bin/mkdir', ['mkdir', '{out}/after'])") in ("EIO", "")
        assert process.wait(PATIENCE_SECONDS) == 125
    assert os.listdir(out) == ["before"]


def test_a_read_whose_decision_cannot_be_recorded_is_refused(hutch):
    rules = hutch.write("p.rego", "package agent.sandbox\nallow := true")
    data = hutch.write("data/file").parent
    with obeying(hutch, *AUDIT, "--policy", rules, "--ro", f"{data}:/data") as (process, attempt):
        assert attempt("open('/data/file')") == "ok"
        (hutch.folder / "log").unlink()
        assert attempt("open('/data/file')") in ("EACCES", "")
        assert process.wait(PATIENCE_SECONDS) == 125


def test_a_connection_that_cannot_be_recorded_does_not_leave(hutch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE_SECONDS)
        port = server.getsockname()[1]
        reach = f"socket.create_connection(('127.0.0.1', {port})).recv(1)"
        with obeying(hutch, *AUDIT, "--allow-net", f"localhost:{port}") as (process, attempt):
            with ThreadPoolExecutor() as pool:
                pool.submit(lambda: server.accept()[0].close())
                assert attempt(reach) == "ok"
            eventually(lambda: b'"connection"' in (hutch.folder / "log").read_bytes())
            (hutch.folder / "log").unlink()
            attempt(reach)
            assert process.wait(PATIENCE_SECONDS) == 125
        assert select.select([server], [], [], 0)[0] == []


@pytest.mark.once
def test_an_answer_for_a_time_does_not_let_the_log_be_flooded(hutch):
    # Long records use up the allowance sooner.
    name, opens = "/".join(["n" * 250] * 12), 800
    rules = hutch.write("p.rego", "package agent.sandbox\nask if input.path")
    hutch.write(f"data/{name}")
    flood = f"for i in $(seq {opens}); do true </data/{name}; done 2>/dev/null; exit 0"
    options = (*AUDIT, "--policy", rules, "--ro", f"{hutch.folder}/data:/data")
    with started(hutch, *options) as box, ThreadPoolExecutor() as pool:
        flooding = pool.submit(box.sh, flood)
        eventually(lambda: hutch.call("deny", box.id, 1, "--for", "10m").code == 0)
        assert flooding.result().code == 0
    first, *repeats = records(hutch.folder / "log", "approval")
    assert (first["seconds"], {it["repeated"] for it in repeats}) == (600, {True})
    dropped = sum(it["count"] for it in records(hutch.folder / "log", "dropped"))
    assert dropped > 0
    assert 1 + len(repeats) + dropped == opens


def test_a_file_that_is_no_log_is_left_as_it_is(hutch):
    notes = hutch.write("notes.txt", "\nmine\n")
    hutch.run("--audit", notes, "true").assert_refused("other than an audit log")
    assert notes.read_text() == "\nmine\n"


def test_a_read_that_waits_for_a_server_holds_up_no_other_call(hutch):
    asked, may_answer = threading.Event(), threading.Event()

    class Slow(BaseHTTPRequestHandler):
        def do_POST(self):
            question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if question["input"]["action"] == "read_file":
                asked.set()
                may_answer.wait(PATIENCE_SECONDS)
            answer = b'{"result": {"allow": true}}'
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % len(answer) + answer
            )

    grant = ("--ro", f"{hutch.write('data/file').parent}:/data")
    with HTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            with obeying(hutch, "--policy", url, *grant) as (_, attempt):
                assert attempt("import concurrent.futures as f; p = f.ThreadPoolExecutor()") == "ok"
                assert attempt("read = p.submit(open, '/data/file')") == "ok"
                assert asked.wait(PATIENCE_SECONDS)
                assert attempt("open('/dev/null')") == "ok"
                may_answer.set()
                # Had that open waited, the read would have timed out first.
                assert attempt("read.result()") == "ok"
        finally:
            may_answer.set()
            server.shutdown()
