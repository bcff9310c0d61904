"""A host with a secret or a rule treats uploads, hang-ups and odd replies as any other does."""

import queue
import socket
import struct
import threading
import time
from contextlib import suppress

import pytest

pytestmark = pytest.mark.once

REPLIES = {
    "many": b"Set-Cookie: a=1\r\n" * 110 + b"Content-Length: 0\r\n\r\n",
    "space": b"X-Foo : 1\r\nContent-Length: 0\r\n\r\n",
    "empty": b"Content-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "50%25de.txt": b"Content-Length: 0\r\n\r\n",
    "broken": b"Content-Length: many\r\n\r\n",
    "accept": b"Connection: close\r\nContent-Length: 0\r\n\r\n",
    "stream": b"Transfer-Encoding: chunked\r\n\r\n2\r\na\n\r\n",
}


class Server:
    def __init__(self, listener):
        self.listener, self.bodies = listener, queue.Queue()
        self.host = f"localhost:{listener.getsockname()[1]}"
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                with suppress(OSError), client, client.makefile("rb") as stream:
                    path = stream.readline().split()[1][1:].decode()
                    while stream.readline().strip():
                        pass
                    self.answer(path, client, stream)

    def answer(self, path, client, stream):
        if path == "big":
            client.sendall(b"HTTP/1.1 413 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
        elif path == "reset":
            time.sleep(3)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif path == "ended":
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n%d" % self.bodies.qsize())
        else:
            if path in REPLIES:
                client.sendall(b"HTTP/1.1 200 OK\r\n" + REPLIES[path])
            self.bodies.put(len(stream.read()))


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Server(listener)
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def sh(hutch, server):
    def run(script):
        options = ("--secret", f"KEY@{server.host}", "--env", f"HOST={server.host}")
        return hutch.sh(script, *options, env={"KEY": "made-up-key"})

    return run


def test_an_upload_that_is_answered_early_arrives_whole(sh, server):
    put = """from http.client import HTTPConnection
for _ in range(5):
    client = HTTPConnection('$HOST')
    client.request('PUT', '/accept', bytes(5_000_000))
    assert client.getresponse().status == 200"""
    assert sh(f'python3 -c "{put}"').code == 0
    assert [server.bodies.get(timeout=10) for _ in range(5)] == [5_000_000] * 5


def test_an_upload_that_is_turned_down_gets_its_answer(sh):
    script = """head -c 20M /dev/zero >big
        for _ in $(seq 20); do curl -s -H Expect: -w '%{http_code} ' -T big $HOST/big; done"""
    assert sh(script).out.split() == ["413"] * 20


def test_an_upload_that_is_lost_after_the_end_is_an_error(sh, server):
    put = f"""import socket
client = socket.create_connection('{server.host}'.split(':'))
client.sendall(b'PUT /reset HTTP/1.1\\r\\nContent-Length: 900000\\r\\n\\r\\n' + bytes(900000))"""
    result = sh(f'python3 -c "{put}"')
    assert (result.code, "was lost" in result.stderr) == (125, True)


@pytest.mark.parametrize("path", ["silent", "stream"])
def test_the_host_sees_a_request_being_given_up(sh, path):
    # The server takes one client at a time.
    assert sh(f"curl -so /dev/null -m 3 $HOST/{path}; curl -sm 10 $HOST/ended").out == "1"


def test_an_odd_reply_is_passed_on_and_a_broken_one_is_explained(sh):
    paths = "many space empty 50%25de.txt broken"
    result = sh(f"for it in {paths}; do curl -so /dev/null -w '%{{http_code}} ' $HOST/$it; done")
    assert result.out == "200 200 200 200 502"
    assert "dropped a reply" in result.stderr
