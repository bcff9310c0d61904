"""What a sandbox has sent reaches the server, or the run fails. The servers are on loopback."""

import json
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE_SECONDS
from hutchbox import Job, Pool, Sandbox, SandboxWarning
from live import started
from policies import policy

SIZE = 400_000


@pytest.fixture
def server():
    """Its small buffer leaves most of an upload with the relay until it reads."""
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        listener.settimeout(PATIENCE_SECONDS)
        yield listener


def allow(server):
    return ("--allow-net", f"localhost:{server.getsockname()[1]}")


def upload(server, size=SIZE):
    port = server.getsockname()[1]
    return ("bash", "-c", f"head -c {size} /dev/zero >/dev/tcp/127.0.0.1/{port} && echo sent")


def read_slowly(server):
    """How many bytes came before a clean end."""
    time.sleep(0.3)
    with server.accept()[0] as client:
        count = 0
        while data := client.recv(65536):
            count += len(data)
            time.sleep(0.002)
        return count


@pytest.mark.parametrize("size", [20, SIZE])
@pytest.mark.parametrize("is_judged", [False, True], ids=["plain", "judged"])
def test_upload_arrives_whole_at_a_slow_reader(hutch, server, size, is_judged):
    judged = ("--audit", "log", *policy(hutch, "allow := true")) if is_judged else ()
    with hutch.spawn(*allow(server), *judged, "--", *upload(server, size)) as process:
        assert process.stdout.readline() == "sent\n"
        assert read_slowly(server) == size
        assert process.wait(PATIENCE_SECONDS) == 0


def test_so_it_does_if_a_live_sandbox_is_stopped_just_after(hutch, server):
    with started(hutch, *allow(server)) as box, ThreadPoolExecutor() as pool:
        assert box.exec(*upload(server)).out == "sent"
        stopped = pool.submit(hutch.call, "stop", "--json", box.id)
        assert read_slowly(server) == SIZE
        assert "error" not in json.loads(stopped.result().out)


@pytest.mark.once
def test_server_that_never_reads_is_an_error(hutch, server):
    result = hutch.run(*allow(server), "--", *upload(server))
    assert (result.code, result.stdout) == (125, "sent\n")
    assert f"sent to {allow(server)[1]} was lost" in result.report["error"]


@pytest.mark.once
@pytest.mark.slow
def test_so_it_is_for_stop(hutch, server):
    with started(hutch, *allow(server)) as box:
        assert box.exec(*upload(server)).out == "sent"
        hutch.call("stop", box.id).assert_refused("was lost")


@pytest.mark.usefixtures("sdk")
@pytest.mark.slow
def test_so_it_is_in_the_sdk(server):
    options = {"allow_net": allow(server)[1]}
    with Pool(size=1, **options) as pool, ThreadPoolExecutor() as threads:
        batch = threads.submit(pool.map, [Job(command=upload(server))])
        box = Sandbox(**options)
        assert box.run(upload(server)).ok
        with pytest.warns(SandboxWarning, match="was lost"):
            box.close()
        [result] = batch.result()
    assert (result.status, result.stdout) == ("sandbox_error", "sent\n")
    assert "was lost" in result.error.value


def test_server_that_hangs_up_half_way_is_an_error(hutch, server):
    with hutch.spawn(*allow(server), "--", *upload(server)) as process:
        assert process.stdout.readline() == "sent\n"
        time.sleep(3)
        with server.accept()[0] as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert process.wait(PATIENCE_SECONDS) == 125
        assert "was lost" in process.stderr.read()


def test_signal_ends_the_wait_and_the_loss_is_told(hutch, server):
    with hutch.spawn(*allow(server), "--", *upload(server)) as process:
        assert process.stdout.readline() == "sent\n"
        time.sleep(2.5)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE_SECONDS) == 125
        assert "cut short" in process.stderr.read()


def test_so_does_the_timeout(hutch, server):
    result = hutch.run(*allow(server), "--timeout", "2", "--", *upload(server))
    assert result.code == 124
    assert "took nothing" not in result.stderr


def test_command_that_is_killed_is_not_waited_for(hutch, server):
    *shell, script = upload(server)
    result = hutch.run(*allow(server), "--", *shell, f"{script}; kill -KILL $$")
    assert (result.code, result.stdout, result.messages("was lost")) == (137, "sent\n", [])


def test_connection_that_the_server_keeps_open_holds_nothing_up(hutch, server):
    assert hutch.run(*allow(server), "--", *upload(server, 20)).out == "sent"
    assert read_slowly(server) == 20
