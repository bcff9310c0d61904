"""A server inside is reached from the host, and gains no way out."""

import json
import os
import re
import socket
import threading

import pytest

from harness import PYTHON
from hutchbox import Pool, Sandbox, SandboxError
from hutchbox.e2b import Sandbox as E2BSandbox
from lab import CURL
from lab_servers import ALLOWED_ADDRESS
from live import eventually, started

ECHO = """
import socket, sys, threading
def echo(client):
    with client:
        while data := client.recv(65536):
            client.sendall(data)
        client.sendall(b"bye")
server = socket.create_server((sys.argv[1], 8000), family=2 + 8 * (":" in sys.argv[1]))
print("ready", flush=True)
while True:
    threading.Thread(target=echo, args=server.accept()[:1]).start()
"""


def exchange(port, data=b"hi"):
    with socket.create_connection(("127.0.0.1", port), 60) as server:

        def send():
            server.sendall(data)
            server.shutdown(socket.SHUT_WR)

        sender = threading.Thread(target=send)
        sender.start()
        got = server.makefile("rb").read()
        sender.join()
        return got


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(
    "address", [pytest.param("127.0.0.1", marks=pytest.mark.guest), "::1", "0.0.0.0"]
)
def test_a_server_is_reached_wherever_it_listens_inside(hutch, address):
    with hutch.spawn("--publish=0:8000", PYTHON, "-ISc", ECHO, address) as process:
        port = int(re.search(r"published at 127.0.0.1:(\d+)", process.stderr.readline())[1])
        assert process.stdout.readline() == "ready\n"
        data = os.urandom(3_000_000)
        assert exchange(port, data) == data + b"bye"
    eventually(lambda: not is_open(port))


@pytest.mark.network
@pytest.mark.once
def test_it_binds_loopback_unless_told_and_opens_no_way_out(online, lab):
    script = "python3 -m http.server 8000 2>/dev/null >&2 & echo ready; read _"
    outward = f"; curl -sm 9 {ALLOWED_ADDRESS}/hello || curl -sm 9 localhost/hello || echo closed"
    ports = ("--publish=9000:8000", "--publish=0.0.0.0:9001:8000")
    with online.running(script + outward, *ports) as process:
        eventually(lambda: online.outside(*CURL, "127.0.0.1:9000").code == 0)
        codes = [online.outside(*CURL, f"{ALLOWED_ADDRESS}:{it}").code for it in (9000, 9001)]
        assert codes == [7, 0]
        assert process.communicate("\n")[0] == "closed\n"
    assert lab.seen("request") == []


def test_a_port_comes_and_goes_while_the_sandbox_runs(hutch):
    with started(hutch) as box:
        box.sh('python3 -ISc "$CODE" 127.0.0.1 >/tmp/said 2>&1 &', "--env", f"CODE={ECHO}")
        eventually(lambda: box.sh("cat /tmp/said").stdout)
        port, again = (int(hutch.call("grant", box.id, "--publish=0:8000").out) for _ in "12")
        assert (exchange(port), again) == (b"hibye", port)
        with socket.create_connection(("127.0.0.1", port)) as held:
            held.sendall(b"!")
            assert held.recv(1) == b"!"
            revoked = json.loads(hutch.call("revoke", box.id, "--publish=8000", "--json").out)
            assert revoked["connections"] >= 1
            with pytest.raises(ConnectionResetError):
                held.recv(1)
        assert box.info()["grants"] == []
        assert not is_open(port)


@pytest.mark.network
@pytest.mark.once
def test_a_login_calls_back_to_a_port_that_is_only_taken_meanwhile(online):
    login = 'python3 -ISc \'import socket; print(socket.create_server(("127.0.0.1", 1455))'
    login += ".accept()[0].recv(99).split()[1].decode(), flush=True)'"
    is_taken = "socket.create_connection(('127.0.0.1', 1455))"
    with online.running(f"echo ready; read _; {login}; read _", "--preset=codex") as process:
        assert online.attempt_outside(is_taken) == "ECONNREFUSED"
        print(file=process.stdin, flush=True)
        eventually(lambda: online.outside(*CURL, "localhost:1455/callback?code=1").code != 7)
        assert process.stdout.readline() == "/callback?code=1\n"
        eventually(lambda: online.attempt_outside(is_taken) == "ECONNREFUSED")


@pytest.mark.once
def test_a_port_that_cannot_be_served_is_refused(hutch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        hutch.run(f"--publish={port}:80", "true").assert_refused("--publish 0:80")
    hutch.run("--publish=53/udp", "true").assert_refused("TCP port")
    hutch.run("--publish=0:80", "--allow-net=localhost:80", "true").assert_refused("another port")
    hutch.run("--publish=0:80", "--without=namespaces", "true").assert_refused("namespace")


def test_the_sdk_pools_and_e2b_take_a_free_port(sdk):
    def serve(box):
        server = box.run([PYTHON, "-ISc", ECHO, "127.0.0.1"], background=True)
        eventually(lambda: server.stdout)
        return server

    with Sandbox() as box, serve(box):
        assert exchange(box.publish(8000)) == b"hibye"
    with Pool(size=1, fork=True) as pool, pool.sandbox() as box, serve(box):
        assert exchange(box.publish(8000)) == b"hibye"
    with E2BSandbox.create() as theirs, serve(theirs.hutch):
        address, port = theirs.get_host(8000).split(":")
        assert (address, exchange(int(port))) == ("127.0.0.1", b"hibye")
    with pytest.raises(SandboxError, match="can't share a port"):
        Pool(publish=8000)
