"""With --vm a command has a kernel of its own, and all else is as without it."""

import json
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_server import KEY
from harness import PYTHON
from hutchbox import Pool, Sandbox, SandboxError
from lab import ALLOWED, API, CURL, HELLO_URL, OTHER, told
from live import eventually, started

pytestmark = [pytest.mark.slow, pytest.mark.ordinary]


def test_python_runs_on_another_kernel(hutch, vm, kernel):
    code = "import os, sys; print(6 * 7, os.uname().release, os.getuid(), input()); sys.exit(3)"
    result = hutch.python(code, *vm, input="typed")
    release = kernel.with_name("release").read_text()
    assert (result.code, result.stdout) == (3, f"42 {release} 1000 typed\n")
    assert release != os.uname().release
    assert (result.report["enforced"]["vm"], result.report["exit_code"]) == ("emulated", 3)


def test_each_guest_has_the_time_and_random_numbers_of_its_own(hutch, vm):
    began = int(time.time())
    script = "date +%s; od -An -N16 -x /dev/urandom"
    one, two = (hutch.sh(script, *vm).out.split(maxsplit=1) for _ in range(2))
    # A guest is ahead by as long as its setup took to reach it.
    ended = time.time()
    assert all(began <= int(it[0]) <= ended + (ended - began) for it in (one, two))
    assert one[1] != two[1]


def test_files_arrive_and_a_change_under_cow_is_applied(hutch, vm):
    out, project = hutch.mkdir("out"), hutch.write("project/a", "old").parent
    script = f"""cat >{out}/big; cat {project}/a >{project}/b; chmod +x {project}/b
        touch {hutch.folder}/beside || exit
        exec 3>/tmp/x 4</tmp/x; rm /tmp/x; echo scratch >&3; cat <&4 >/dev/stdout"""
    options = ("--rw", out, "--cow", project, "--workspace=w")
    assert hutch.sh(script, *vm, *options, input="x" * 3_000_000).out == "scratch"
    assert (out / "big").read_text() == "x" * 3_000_000
    assert not (project / "b").exists()
    assert hutch.call("workspace", "apply", "w").code == 0
    assert (project / "b").read_text() == "old"


@pytest.mark.parametrize(
    ("words", "code", "status"),
    [
        (("sh", "-c", "kill -TERM $$"), 143, "signaled"),
        (("tail", "/dev/zero"), 137, "memory"),
        ((PYTHON, "-ISc", "[bytes(2000) for _ in range(10**6)]"), 137, "memory"),
        (("--timeout=3s", "sh", "-c", "while :; do :; done"), 124, "timeout"),
        (("--max-output=1K", "yes"), 137, "output"),
        (("no-such-program",), 127, "setup_failed"),
        (("--cwd=/nowhere", "true"), 125, "setup_failed"),
    ],
)
def test_each_end_has_its_status(hutch, vm, words, code, status):
    result = hutch.run(*vm, *words)
    assert (result.code, result.report["status"]) == (code, status), result


def test_a_full_scratch_space_and_an_output_that_fails_are_errors(hutch, vm):
    assert "No space" in hutch.sh("head -c 300M /dev/zero >/tmp/big", *vm).stderr
    run = f"hutch run {' '.join(vm)} --"
    script = f"{run} sh -c 'seq 1000000; echo after >&2' | head -1; {run} echo hi >/dev/full"
    result = hutch.outside("sh", "-c", script)
    assert (result.code, result.stdout, result.stderr.split()[0]) == (125, "1\n", "after")
    assert result.messages("no space left")


def test_a_signal_reaches_the_command(hutch, vm):
    with hutch.running("trap 'exit 7' TERM; echo ready; sleep 60 & wait", *vm) as process:
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 7


@pytest.mark.network
def test_only_an_allowed_name_is_reached_and_a_secret_stays_outside(keyed, vm):
    curl = " ".join(CURL)
    script = f"""{curl} {HELLO_URL}; echo; {curl} https://{OTHER}/hello || echo refused
        {curl} -H "X-Api-Key: $KEY" https://{API}/private/hello; echo " $KEY" """
    result = keyed.sh(script, *vm, "--allow-net", ALLOWED, "--secret", f"KEY@{API}")
    first, refused, second, placeholder = result.out.split()
    assert (first, refused, second) == ("hello", "refused", "hello")
    assert placeholder != KEY
    assert told(result, OTHER)


def test_ports_lead_both_ways_and_a_last_upload_arrives(hutch, vm):
    with socket.create_server(("127.0.0.1", 0)) as host:
        host.settimeout(60)
        port = host.getsockname()[1]
        code = f"""if 1:
            import socket
            server = socket.create_server(("127.0.0.1", 8000))
            print("ready", flush=True)
            word = server.accept()[0].recv(2)
            socket.create_connection(("localhost", {port})).sendall(word * 1_000_000)"""
        options = (*vm, "--publish=0:8000", f"--allow-net=localhost:{port}")
        with hutch.spawn(*options, PYTHON, "-ISc", code) as process:
            published = re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1]
            assert process.stdout.readline() == "ready\n"
            with socket.create_connection(("127.0.0.1", published)) as client:
                client.sendall(b"hi")
                with host.accept()[0] as upload, upload.makefile("rb") as stream:
                    assert stream.read() == b"hi" * 1_000_000
            assert process.wait(60) == 0


def test_a_stop_waits_for_what_the_guest_has_sent(hutch, vm):
    with socket.create_server(("127.0.0.1", 0)) as host:
        host.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        host.settimeout(60)
        port = host.getsockname()[1]
        code = f"""if 1:
            import socket
            server, sent = socket.create_connection(("localhost", {port}), timeout=2), 0
            try:
                while True:
                    sent += server.send(bytes(65536))
            except TimeoutError:
                print(sent)"""
        with started(hutch, *vm, f"--allow-net=localhost:{port}") as box:
            sent = int(hutch.call("exec", box.id, PYTHON, "-ISc", code).out)
            with ThreadPoolExecutor() as pool, host.accept()[0] as upload:
                stop = pool.submit(hutch.call, "stop", box.id)
                time.sleep(1)
                assert sum(map(len, iter(lambda: upload.recv(1 << 20), b""))) == sent
                assert (stop.result().code, stop.result().stderr) == (0, "")


def test_a_live_guest_outlasts_its_commands_and_refuses_what_it_cannot_do(hutch, vm):
    folder = hutch.mkdir("shared")
    with started(hutch, *vm, "--rw", folder, "--audit=log") as box:

        def sh(script, *options):
            return hutch.call("exec", *options, box.id, "sh", "-c", script)

        assert sh(f"echo kept >/tmp/a; ls {folder}").out == ""
        hutch.write("shared/new", "saved")
        assert sh("exec tail /dev/zero").code == 137
        assert sh("sleep 100", "--timeout=1s").code == 124
        eventually(lambda: sh("cat /proc/*/comm").stdout.count("sleep") == 0)
        assert sh(f"cat /tmp/a {folder}/new").out == "kept\nsaved"
        for words in (
            ("grant", box.id, "--ro", hutch.mkdir("more")),
            ("grant", box.id, "--allow-net=localhost:1234"),
            ("revoke", box.id, "--path", folder),
            ("limit", box.id, "--memory=1G"),
        ):
            hutch.call(*words).assert_refused("can't go with --vm")
    records = map(json.loads, (hutch.folder / "log").read_text().splitlines())
    ends = {it["status"]: it.get("advisory") for it in records if it["event"] == "finished"}
    assert ends == {"exited": True, "memory": True, "timeout": None}


def test_cells_files_and_terminals_work(in_vm):
    with Sandbox(python=PYTHON, quiet=True, **in_vm) as box:
        box.run_python("x = 41")
        box.files.write("a.bin", bytes(range(256)) * 4000)
        assert box.run_python("x + 1, len(open('a.bin', 'rb').read())").text == "(42, 1024000)"
        assert box.files.read_bytes("a.bin") == bytes(range(256)) * 4000
        assert box.run_python("while True: pass", timeout=1).status == "timeout"
        assert box.run_python("x").text == "41"
        assert box.run("stty size; tty", pty=(11, 77)).stdout.split() == ["11", "77", "/dev/pts/0"]
        for _ in range(10):
            assert box.run("cat", stdin="a\n", pty=True, timeout=30).stdout == "a\r\na\r\n"
        with pytest.raises(SandboxError, match="can't go with --vm"):
            box.snapshot()


def test_a_pool_has_a_guest_for_each_job(in_vm, kernel):
    with Pool(size=1, python=PYTHON, quiet=True, **in_vm) as pool:
        [result] = pool.map(["import os; os.uname().release"])
    assert result.text == repr(kernel.with_name("release").read_text())
    with pytest.raises(SandboxError, match="vm="):
        Pool(size=1, fork=True, **in_vm)


def test_an_image_is_the_guests_root(in_image, vm):
    script = "id -u; mkdir /new; chown 7:8 /new; stat -c %u:%g /new; ls /usr/bin/qemu* || echo none"
    assert in_image.sh(script, *vm).out.split() == ["0", "7:8", "none"]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("--seccomp=debug",), "--seccomp"),
        (("--without=namespaces",), "--without namespaces"),
        (("--audit=log", "--audit-files"), "--audit-files"),
        (("--rw=/dev/zero",), "a device"),
        (("--user=nobody",), "--image"),
    ],
)
def test_an_option_that_cannot_work_is_refused(hutch, vm, words, advice):
    hutch.run(*vm, *words, "true").assert_refused(advice)


def test_what_a_guest_lacks_is_named(hutch, vm, kernel):
    hutch.run("--vm-emulated", "true").assert_refused("add --vm")
    hutch.run(*vm[:3], "--memory=100M", "true").assert_refused("384M")
    hutch.run(*vm[:2], "--vm-kernel=missing", "true").assert_refused("--vm-kernel")
    for text in ("", "text" * 999):
        kernel_option = f"--vm-kernel={hutch.write('wrong', text)}"
        hutch.run(*vm[:2], kernel_option, "true").assert_refused("wrong", "no Linux kernel")
    alone = hutch.write("vmlinux", kernel.read_bytes())
    hutch.run(*vm[:2], f"--vm-kernel={alone}", "true").assert_refused('"modules" beside it')
    if hutch.attempt_outside("open('/dev/kvm', 'r+b')") != "ok":
        hutch.run("--vm", "true").assert_refused("group kvm", "--vm-emulated")
