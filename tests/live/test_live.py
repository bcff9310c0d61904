"""Live sandboxes: start, exec, ps and stop, and the socket behind them."""

import json
import os
import signal
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness import ATTEMPT, PYTHON, Caller
from live import Live, connect, eventually, held_up, post, started
from terminal import PROMPT, shell_on_terminal

SLEEPERS = (
    "grep -lx sleep /proc/[0-9]*/comm | xargs -r dirname | sed 's|$|/cmdline|' | xargs -r cat"
)
ESCAPING_TREE = "trap '' TERM; (setsid sleep 1001 &); sleep 1002 & sleep 1003"


@pytest.fixture
def box(hutch):
    with started(hutch) as box:
        yield box


def unique_name():
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.mark.guest
def test_commands_share_files_and_may_run_at_once(box):
    box.sh("mkfifo /tmp/meet; echo kept > note")
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(box.sh, "cat note /tmp/meet")
        assert box.sh("echo met > /tmp/meet").code == 0
        assert reader.result().out == "kept\nmet"


def test_exec_passes_streams_variables_folder_and_status(box):
    script = "cat; echo $A $PWD >/dev/stdout; echo oops >&2; exit 3"
    done = box.sh(script, "--env", "A=1", "--cwd", "/tmp", input="in\n", env={"SECRET": "x"})
    assert (done.code, done.stdout, done.stderr) == (3, "in\n1 /tmp\n", "oops\n")
    assert "SECRET" not in box.exec("env", env={"SECRET": "x"}).out
    assert [box.exec(program).code for program in ("missing", "/etc/passwd")] == [127, 126]
    assert box.sh("kill -TERM $$").code == 143


def test_files_work_as_streams(hutch, box):
    with hutch.write("in", "text", 0o600).open() as source, hutch.write("out").open("w") as sink:
        box.sh("cat /dev/stdin; sleep 100 2>&1 &", stdin=source, stdout=sink)
    assert (hutch.folder / "out").read_text() == "text"


def test_each_command_is_as_confined_as_a_run(box):
    status = box.exec("cat", "/proc/self/status").out
    for line in ("CapEff:\t0000000000000000", "CapBnd:\t0000000000000000", "Seccomp:\t2"):
        assert line in status
    assert box.exec("ls", "/proc/self/fd").out.split() == ["0", "1", "2", "3"]
    assert box.sh("cat /proc/$PPID/environ").code != 0


@pytest.mark.guest
@pytest.mark.parametrize("prelude", ["", "kill -STOP $PPID;"], ids=["plain", "keeper-stopped"])
def test_timeout_ends_the_whole_tree_and_only_that(box, prelude):
    box.sh("sleep 1000 >/dev/null 2>&1 &")
    ended = box.sh(f"{prelude} {ESCAPING_TREE}", "--timeout", "1")
    assert ended.code == 124
    assert ended.messages("--timeout 1s")
    assert box.sh(SLEEPERS).stdout == "sleep\x001000\x00"


def test_killing_the_keeper_does_not_free_the_tree(box):
    box.sh("sleep 1000 >/dev/null 2>&1 &")
    assert box.sh("(setsid sleep 1001 &); sleep 0.2; kill -KILL $PPID; sleep 1002").code == 137
    assert box.sh(SLEEPERS).stdout == "sleep\x001000\x00"


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_command_ends_with_its_client(hutch, box, number, code):
    argv = [hutch.binary, "exec", box.id, "sh", "-c", "echo ready; exec sleep 1000"]
    how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **hutch.caller.popen_options()}
    with subprocess.Popen(argv, **how) as client:
        client.stdout.readline()
        client.send_signal(number)
        assert client.wait(60) == code
        assert client.stdout.read() == b""


@pytest.mark.guest
@pytest.mark.cgroup
def test_sandbox_survives_a_command_that_runs_out_of_memory(hutch):
    with started(hutch, "--memory", "64M") as box:
        box.sh("echo kept > note")
        hog = box.exec(PYTHON, "-ISc", "b'x' * (256 << 20)")
        assert (hog.code, len(hog.messages("memory"))) == (137, 1)
        assert "No space" in box.sh("head -c 256M /dev/zero > /tmp/full").stderr
        assert box.exec("cat", "note").out == "kept"


@pytest.mark.cgroup
def test_timeouts_and_stop_answer_under_full_load(hutch):
    with started(hutch, "--cpus", "0.2") as box:
        spinners = "for i in $(seq 20); do (while :; do :; done) >/dev/null 2>&1 & done"
        box.sh(spinners)
        assert box.sh(f"{spinners}; wait", "--timeout", "500ms").code == 124
        assert box.info()["cpu_ms"] > 0
        assert hutch.call("stop", box.id).code == 0
        assert box.info() is None


def test_ps_shows_name_memory_cpu_and_age(hutch):
    name = unique_name()
    with started(hutch, "--name", name) as box:
        before = box.info()
        hog = "import time\nx = b'x' * (50 << 20)\nwhile time.process_time() < 0.2: pass\nprint()\n"
        box.sh(f'({PYTHON} -uISc "{hog}time.sleep(1000)" 2>&1 &) | head -n 1')
        after = box.info()
        assert after["memory_bytes"] > 50 << 20 > before["memory_bytes"]
        assert after["cpu_ms"] >= before["cpu_ms"] + 100
        assert after["age_ms"] > before["age_ms"]
        [row] = [line for line in hutch.call("ps").out.splitlines() if line.endswith(name)]
        assert row.startswith(box.id)


def test_name_reaches_the_sandbox_and_is_free_again_after_stop(hutch):
    name = unique_name()
    with started(hutch, "--name", name) as box:
        assert Live(hutch, name).exec("echo", "hi").out == "hi"
        hutch.call("start", "--name", name).assert_refused("taken")
        assert json.loads(hutch.call("stop", "--json", name).out)["id"] == box.id
    hutch.call("exec", name, "true").assert_refused(name, "hutch ps")
    with started(hutch, "--name", name) as box:
        assert box.exec("true").code == 0


def test_bad_options_are_refused_before_anything_lives(hutch):
    hutch.call("start", "--ro", "missing").assert_refused("missing")
    hutch.call("start", "--name", "a/b").assert_refused("a/b")
    hutch.call("start", "--owner", "4194300").assert_refused("no such process")
    hutch.call("run", "--idle-timeout", "1", "true").assert_refused("hutch start")


def test_named_run_is_reachable_while_it_lasts(hutch):
    name = unique_name()
    with hutch.running("echo shared > /tmp/f; echo ready; sleep 1000", "--name", name) as run:
        assert Live(hutch, name).exec("cat", "/tmp/f").out == "shared"
        assert Live(hutch, name).sh("sleep 1000", "--timeout", "100ms").code == 124
        assert run.poll() is None
        assert hutch.call("stop", name).code == 0
        assert run.wait(60) == 137


@pytest.mark.slow
def test_idle_sandbox_ends_but_a_busy_one_does_not(hutch):
    box, hold = held_up(hutch, lambda: Live(hutch, hutch.call("start", "--idle-timeout", "3").out))
    with hold, connect(box) as client, open(os.devnull) as null:
        post(client, "exec", [null.fileno()] * 3, argv=["sleep", "4"])
        replies = map(json.loads, client.makefile())
        assert next(replies)["event"] == "started"
        hold.close()
        assert next(replies)["exit_code"] == 0
    eventually(lambda: box.info() is None)


def test_sandbox_ends_with_its_owner(hutch):
    with subprocess.Popen(["sleep", "1000"]) as owner:
        argv = [hutch.binary, "start", "--quiet", "--owner", str(owner.pid)]
        how = {"stdout": subprocess.PIPE, "text": True, **hutch.caller.popen_options()}
        with subprocess.Popen(argv, **how) as supervisor:
            box = Live(hutch, supervisor.stdout.read().strip())
            try:
                assert box.exec("true").code == 0
            finally:
                owner.kill()
            assert supervisor.wait(60) == 0
    assert box.info() is None


def test_detached_supervisor_holds_none_of_the_callers_pipes(hutch):
    reader, writer = os.pipe()
    box = Live(hutch, hutch.call("start", "--idle-timeout", "60", pass_fds=[writer]).out)
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == ""
    assert hutch.call("stop", box.id).code == 0


def test_control_socket_cannot_be_reached_from_inside(hutch):
    with started(hutch, "--rw", hutch.folder, "--ro", "/run", "--without", "landlock") as box:
        address = f"\0hutch/{hutch.caller.uid}/{box.id}"
        reach = f"socket.socket(socket.AF_UNIX).connect({address!r})"
        assert box.exec(PYTHON, "-ISc", ATTEMPT, reach).out == "ECONNREFUSED"
        assert hutch.attempt_outside(reach) == "ok"


@pytest.mark.root
def test_control_socket_serves_only_its_owner(hutch, box):
    ask = (
        "s = socket.socket(socket.AF_UNIX); s.connect('\\0hutch/0/" + box.id + "')\n"
        's.sendall(b\'{"version": 1, "op": "info"}\\n\')\n'
        "if not s.recv(1): raise ConnectionResetError(errno.ECONNRESET, '')"
    )
    refused = {"ECONNRESET", "EPIPE"}
    assert hutch.attempt_outside(ask) == "ok"
    assert hutch.attempt_outside(ask, **Caller(43999, 43999).popen_options()) in refused
    assert hutch.within("unshare", "--pid", "--fork").attempt_outside(ask) in refused


@pytest.mark.once
@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"garbage\n", "malformed"),
        (b'{"version": 2, "op": "info"}\n', "version 1"),
        (b'{"version": 1, "op": "dance"}\n', "dance"),
        (b'{"version": 1, "op": "info", "bytes": 67108865}\n', "64 MiB"),
        (b'{"version": 1, "op": "exec", "argv": ["true"], "timeout": -1}\n', "timeout"),
        (b"x" * (5 << 20), "4 MiB"),
    ],
    ids=["garbage", "version", "op", "bytes", "timeout", "endless"],
)
def test_bad_request_gets_an_error_and_harms_nothing(box, line, complaint):
    with box.connect() as client:
        with suppress(BrokenPipeError, ConnectionResetError):
            client.sendall(line)
        assert complaint in json.loads(client.recv(4096))["message"]
    assert box.exec("true").code == 0


@pytest.mark.once
def test_request_with_too_many_descriptors_is_refused(box):
    with box.connect() as client, open(os.devnull) as null:
        socket.send_fds(client, [b'{"version": 1, "op": "info"}\n'], [null.fileno()] * 8)
        assert "7 descriptors" in json.loads(client.recv(4096))["message"]
    assert box.exec("true").code == 0


@pytest.mark.once
def test_protocol_works_as_documented(box):
    reader, writer = os.pipe()
    request = {"version": 1, "op": "exec", "argv": ["sh", "-c", "echo $A >&3"], "env": {"A": "1"}}
    with box.connect() as client, client.makefile() as replies, open(os.devnull, "r+") as null:
        socket.send_fds(
            client, [json.dumps(request).encode() + b"\n"], [null.fileno()] * 3 + [writer]
        )
        assert json.loads(replies.readline()) == {"event": "started"}
        ended = json.loads(replies.readline())
    assert (ended["event"], ended["status"], ended["exit_code"]) == ("ended", "exited", 0)
    assert os.read(reader, 9) == b"1\n"
    os.close(reader)
    os.close(writer)


def test_exec_on_a_terminal_is_interactive(hutch, box):
    with shell_on_terminal(hutch) as screen:
        screen.enter(f"hutch exec {box.id} {PYTHON}", ">>> ")
        screen.enter("import os; os.ttyname(0)", "/dev/pts/0")
        screen.type("\x1a")
        screen.expect(f"(?s)Stopped.*{PROMPT}")
        screen.enter("fg", "hutch exec")
        screen.enter("os._exit(5)", PROMPT)
        assert screen.status() == 5


def test_live_sandbox_works_without_namespaces(hutch):
    with started(hutch, "--without", "namespaces") as box:
        home = box.sh("echo kept > note; chmod 600 note; echo $HOME").out
        assert box.sh(ESCAPING_TREE, "--timeout", "300ms").code == 124
        assert box.exec("cat", "note").out == "kept"
        assert box.info()["home"] == home
    assert not os.path.exists(home)


def test_background_process_keeps_its_output_file(hutch, box):
    log = hutch.write("log")
    with log.open("a") as file:
        box.sh("mkfifo go; (cat go; echo later) &", stdout=file, stderr=file)
    box.sh(": > go")
    eventually(lambda: log.read_text() == "later\n")


def test_stop_does_not_wait_for_a_reader_that_has_stalled(hutch):
    with started(hutch, "--max-output", "1G") as box:
        argv = [hutch.binary, "exec", box.id, "sh", "-c", "head -c 100000 /dev/zero; touch done"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, **hutch.caller.popen_options()):
            eventually(lambda: box.exec("test", "-e", "done").code == 0)
            assert hutch.call("stop", box.id).code == 0
