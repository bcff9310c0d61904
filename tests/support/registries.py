"""Registries on loopback: the real docker-registry, and a stand-in whose answers a test scripts."""

import base64
import json
import os
import re
import select
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from harness import PATIENCE_SECONDS, Hutch
from images import digest
from lab import certify

USER, PASSWORD = "reader", "pa:ss wörd"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
# The names are for requests through `proxy`, which never resolves one.
NAMES = "IP:127.0.0.1,DNS:localhost,DNS:registry.test,DNS:registry-1.docker.io"


def make_certificates(folder: Path) -> Path:
    """Writes server.pem and server.key, and gives the authority that vouches for them."""
    folder.mkdir()
    certify(folder, "authority", "-addext", "keyUsage=keyCertSign")
    signed = ("-CA", "authority.pem", "-CAkey", "authority.key")
    extensions = ("-addext", f"subjectAltName={NAMES}", "-addext", "basicConstraints=CA:FALSE")
    certify(folder, "server", *signed, *extensions)
    return folder / "authority.pem"


def log_in(hutch: Hutch, host: str, file: str = ".docker/config.json", login: str = LOGIN) -> None:
    hutch.write(file, json.dumps({"auths": {host: {"auth": login}}}))


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: Message
    body: str

    @property
    def path(self) -> str:
        return urlsplit(self.target).path

    @property
    def fields(self) -> dict[str, list[str]]:
        return parse_qs(self.body or urlsplit(self.target).query)


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes | dict[str, Any] = b""
    headers: dict[str, str] = field(default_factory=dict)
    # The connection is closed after this many bytes of the body. At -1 nothing is sent.
    cut: int | None = None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "StandIn"

    def answer(self) -> None:
        sent = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        request = Request(self.command, self.path, self.headers, sent)
        self.server.seen.append(request)
        reply = self.server.script(request) or self.server.serve(request)
        self.close_connection = reply.cut is not None
        if reply.cut == -1:
            return
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"content-length": str(len(body)), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: reply.cut])

    do_GET = do_HEAD = do_POST = answer

    def do_CONNECT(self) -> None:
        self.server.seen.append(Request(self.command, self.path, self.headers, ""))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.tunnels[self.path])) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    def log_message(self, *_: Any) -> None:
        pass


class StandIn(ThreadingHTTPServer):
    """Serves what it is given under every repository's name, unless `script` has a reply."""

    def __init__(self, certificates: Path | None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if certificates else 'http'}://{self.host}"
        self.content: dict[str, bytes] = {}
        self.seen: list[Request] = []
        self.script: Callable[[Request], Reply | None] = lambda _: None
        # As a proxy: the port on loopback for each HOST:PORT.
        self.tunnels: dict[str, int] = {}
        if certificates:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificates / "server.pem", certificates / "server.key")
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def hold(
        self, content: bytes | dict[str, Any], kind: str = "", tag: str = ""
    ) -> dict[str, Any]:
        """Gives the content's descriptor."""
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.content |= dict.fromkeys((digest(data), tag), data)
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def hold_layout(self, folder: Path, tag: str = "latest") -> dict[str, Any]:
        """Gives the manifest."""
        for blob in folder.glob("blobs/sha256/*"):
            self.hold(blob.read_bytes())
        [descriptor] = json.loads((folder / "index.json").read_text())["manifests"]
        self.content[tag] = self.content[descriptor["digest"]]
        manifest: dict[str, Any] = json.loads(self.content[tag])
        return manifest

    def serve(self, request: Request) -> Reply:
        if (data := self.content.get(request.path.rpartition("/")[2])) is None:
            return Reply(404, {"errors": [{"message": "nothing is here"}]})
        if start := re.fullmatch(r"bytes=(\d+)-", request.headers.get("range", "")):
            span = f"bytes {start[1]}-{len(data) - 1}/{len(data)}"
            return Reply(206, data[int(start[1]) :], {"content-range": span})
        return Reply(200, data, {"docker-content-digest": digest(data)})

    def gets(self, part: str = "") -> list[Request]:
        return [it for it in self.seen if it.method == "GET" and part in it.path]

    def handle_error(self, *_: Any) -> None:
        """Clients hang up, and refuse certificates."""


@contextmanager
def stand_in(certificates: Path | None = None) -> Iterator[StandIn]:
    with StandIn(certificates) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def docker_registry(
    storage: Path, certificates: Path | None = None, auth: dict[str, Any] | None = None
) -> Iterator[str]:
    """Gives its HOST:PORT. Several can serve one `storage`."""
    http: dict[str, Any] = {"addr": "127.0.0.1:0", "secret": "made-up"}
    if certificates:
        pair = {"certificate": "server.pem", "key": "server.key"}
        http["tls"] = {name: str(certificates / file) for name, file in pair.items()}
    config = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(storage)}}}
    storage.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "config.yml"), Path(folder, "log")
        file.write_text(json.dumps(config | {"http": http} | ({"auth": auth} if auth else {})))
        command = ["docker-registry", "serve", str(file)]
        with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
            try:
                deadline = time.monotonic() + PATIENCE_SECONDS
                while not (found := re.search(r'listening on ([\d.:]+)[,"]', log.read_text())):
                    assert process.poll() is None, log.read_text()
                    assert time.monotonic() < deadline, log.read_text()
                    time.sleep(0.02)
                yield found[1]
            finally:
                process.kill()


def htpasswd(folder: Path) -> dict[str, Any]:
    """The `auth` of a registry that takes LOGIN."""
    file = folder / "htpasswd"
    subprocess.run(["htpasswd", "-Bbc", file, USER, PASSWORD], check=True, capture_output=True)
    return {"htpasswd": {"realm": "tests", "path": str(file)}}


def push(image: str, name: str, home: Path, *options: str) -> None:
    # The first variable keeps root's skopeo from writing its cache in /var/lib.
    env = {"_CONTAINERS_ROOTLESS_UID": "1", "HOME": str(home), "PATH": os.environ["PATH"]}
    command = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
    subprocess.run([*command, *options, image, f"docker://{name}"], check=True, env=env)
