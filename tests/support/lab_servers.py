"""The lab's small internet. It runs in fresh network and mount namespaces until its input closes.

Every host is an address on the one loopback device, so no packet has a way out.
"""

import base64
import ctypes
import hashlib
import os
import resource
import selectors
import socket
import ssl
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

ALLOWED_ADDRESS = "11.0.0.10"
OTHER_ADDRESS = "11.0.0.20"
IPV6_ADDRESS = "2a00:1ab::10"
PRIVATE_ADDRESS = "10.9.0.1"
ZONE = {
    "allowed.test": ALLOWED_ADDRESS,
    "www.allowed.test": ALLOWED_ADDRESS,
    "neighbour.test": ALLOWED_ADDRESS,
    "xn--bcher-kva.test": ALLOWED_ADDRESS,
    "other.test": OTHER_ADDRESS,
    "six.test": IPV6_ADDRESS,
    "private.test": PRIVATE_ADDRESS,
    "proxy.test": PRIVATE_ADDRESS,
    "loopback.test": "127.0.0.1",
}
# The first is known to /etc/hosts alone, and the second to the proxy alone.
NAMES = [*ZONE, "in-hosts-file.test", "behind-proxy.test"]
CLUSTER, LONG_TEXT, TXT, SRV = "db.allowed.test", "x" * 750, 16, 33
RECORDS = {
    (f"_mongodb._tcp.{CLUSTER}", SRV): struct.pack("!3H", 0, 0, 27017) + b"\3www\7allowed\4test\0",
    (CLUSTER, TXT): b"\x0ereplicaSet=rs0",
    ("long.allowed.test", TXT): (b"\xfa" + LONG_TEXT[:250].encode()) * 3,
}
SETTINGS = {
    "resolv.conf": "nameserver 127.0.0.1\nsearch corp.test\noptions ndots:5\n",
    "hosts": f"127.0.0.1 localhost\n{ALLOWED_ADDRESS} in-hosts-file.test\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}
ECHO_PORT, COUNT_PORT, BANNER_PORT, PROXY_PORT = 7, 9, 25, 3128
MS_BIND = 4096
MEGABYTE = bytes(1 << 20)


def note(kind: str, text: str) -> None:
    with open("events", "a") as events:
        events.write(f"{kind} {text}\n")


def answer_dns(server: socket.socket) -> None:
    while True:
        query, client = server.recvfrom(4096)
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode("latin-1"))
            end += 1 + length
        name, kind = ".".join(labels).lower(), int.from_bytes(query[end + 1 : end + 3])
        note("query", name)
        address, data, record = ZONE.get(name), RECORDS.get((name, kind)), b""
        if address and kind == (28 if ":" in address else 1):
            data = socket.inet_pton(socket.AF_INET6 if kind == 28 else socket.AF_INET, address)
        if data:
            record = struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(data)) + data
        header = struct.pack("!5H", 0x8580 if address or data else 0x8583, 1, bool(record), 0, 0)
        server.sendto(query[:2] + header + query[12 : end + 5] + record, client)


class Web(SimpleHTTPRequestHandler):
    """/hello, /megabytes/N, /endless (about 1 MB a second), and the files in www."""

    def do_GET(self) -> None:
        note("request", f"{self.headers['Host']}{self.path}")
        if self.path == "/hello":
            self.begin(5)
            self.wfile.write(b"hello")
        elif self.path.startswith("/megabytes/"):
            count = int(self.path.rpartition("/")[2])
            self.begin(count << 20)
            for _ in range(count):
                self.wfile.write(MEGABYTE)
        elif self.path == "/endless":
            # With a length, a client knows that a download was cut.
            self.begin(1 << 50)
            try:
                while not threading.Event().wait(0.01):
                    self.wfile.write(MEGABYTE[:10_000])
            finally:
                note("cut", self.headers["Host"])
        else:
            super().do_GET()

    def do_POST(self) -> None:
        """Answers with the SHA-256 of the body."""
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"] and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        note("request", f"{self.headers['Host']}{self.path}")
        self.begin(64)
        self.wfile.write(hashlib.sha256(body).hexdigest().encode())

    def begin(self, length: int) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def web(client: socket.socket) -> None:
    no_server: Any = None
    Web(client, client.getpeername(), no_server, directory="www")


def copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def count_bytes(client: socket.socket) -> None:
    """Answers only once the client has closed its half."""
    client.sendall(b"%d" % len(client.makefile("rb").read()))


def banner(client: socket.socket) -> None:
    """Speaks first, closes its half, and goes on listening."""
    client.sendall(b"220 welcome\r\n")
    client.shutdown(socket.SHUT_WR)
    note("heard", client.makefile().read())


def proxy(client: socket.socket) -> None:
    lines = client.makefile("rb", buffering=0)
    head = list(iter(lambda: lines.readline().strip(), b""))
    if b"Proxy-Authorization: Basic " + base64.b64encode(b"me:p@ss") not in head:
        client.sendall(b"HTTP/1.1 407 Log in\r\n\r\n")
        return
    target = head[0].split()[1].decode()
    note("tunnel", target)
    name, _, port = target.rpartition(":")
    with socket.create_connection((ZONE.get(name, ALLOWED_ADDRESS), int(port))) as server:
        client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        back = threading.Thread(target=copy, args=(server, client), daemon=True)
        back.start()
        copy(client, server)
        back.join()


def listen(port: int) -> socket.socket:
    address = ("::", port)
    return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)


def echo(listener: socket.socket) -> None:
    """One thread serves all, since starting a thousand would outweigh what is measured."""
    waiting = selectors.DefaultSelector()
    waiting.register(listener, selectors.EVENT_READ, listener)
    while True:
        for ready in (key.data for key, _ in waiting.select()):
            if ready is listener:
                client = listener.accept()[0]
                waiting.register(client, selectors.EVENT_READ, client)
                continue
            with suppress(OSError):
                if data := ready.recv(65536):
                    ready.sendall(data)
                    continue
            waiting.unregister(ready)
            ready.close()


def serve(port: int, handle: Callable[[socket.socket], None], tls: bool = False) -> None:
    listener = listen(port)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem", "server.key")

    def attend(client: socket.socket) -> None:
        with suppress(OSError), context.wrap_socket(client, True) if tls else client as stream:
            handle(stream)

    def accept() -> None:
        while True:
            threading.Thread(target=attend, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def furnish_namespaces() -> None:
    callers_network = sys.argv[1]
    assert os.readlink("/proc/self/ns/net") != callers_network, (
        "the lab needs namespaces of its own"
    )
    addresses = {*ZONE.values()} - {"127.0.0.1"}
    script = "link set lo up\n" + "".join(f"address add {it} dev lo\n" for it in addresses)
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)
    Path("empty").mkdir()
    # A name cache would answer from outside the lab.
    covers = {"empty": "/run/nscd"}
    for name, text in SETTINGS.items():
        Path(name).write_text(text)
        covers[name] = f"/etc/{name}"
    mount = ctypes.CDLL(None, use_errno=True).mount
    for source, target in covers.items():
        if os.path.exists(target) and mount(source.encode(), target.encode(), None, MS_BIND, None):
            raise OSError(ctypes.get_errno(), f"cannot cover {target}")


def main() -> None:
    furnish_namespaces()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    dns = socket.socket(type=socket.SOCK_DGRAM)
    dns.bind(("0.0.0.0", 53))
    threading.Thread(target=answer_dns, args=(dns,), daemon=True).start()
    serve(80, web)
    serve(8080, web)
    serve(443, web, tls=True)
    threading.Thread(target=echo, args=(listen(ECHO_PORT),), daemon=True).start()
    serve(COUNT_PORT, count_bytes)
    serve(BANNER_PORT, banner)
    serve(PROXY_PORT, proxy)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
