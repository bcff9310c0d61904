"""A web API for the lab, which wants a key and has every way to give it back.

It keeps connections open, as real ones do, and notes each request among the lab's events.
"""

import base64
import gzip
import hashlib
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

KEY = "sk-test-Zq7/vN2+pLx9Rk4TbW8yHc3mJd6F"
TLS_PORT, PLAIN_PORT = 8443, 8081
MEGABYTE = bytes(range(256)) * 4096
HUNG_UP = threading.Semaphore(0)


def event(data, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


class Api(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def serve(self):
        url = urlsplit(self.path)
        self.query, self.body = dict(parse_qsl(url.query)), self.read_body()
        first, _, self.rest = url.path[1:].partition("/")
        if first != "quiet":
            seen = {"method": self.command, "path": self.path, "headers": self.headers.items()}
            seen |= {"body": self.body[:200].decode("latin-1"), "key": self.key()}
            with open("events", "a") as events:
                events.write(f"api {json.dumps(seen)}\n")
        if first in ("private", "git", "v1") and self.key() != KEY:
            self.answer(b"log in", 401, {"WWW-Authenticate": 'Basic realm="lab"'})
        else:
            getattr(self, f"on_{first}", lambda: self.answer(b"hello"))()

    do_GET = do_HEAD = serve

    def read_body(self):
        pieces = [self.rfile.read(int(self.headers.get("Content-Length", 0)))]
        while self.headers["Transfer-Encoding"]:
            pieces.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
            if not pieces[-1]:
                break
        return b"".join(pieces)

    def key(self):
        scheme, _, text = self.headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            return base64.b64decode(text).decode().partition(":")[2]
        return text or self.headers["X-Api-Key"] or self.query.get("key")

    def begin(self, status, headers, reason=None):
        self.send_response(status, reason)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, body, status=200, headers=None, reason=None):
        self.begin(status, {"Content-Length": len(body), **(headers or {})}, reason)
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, pieces, headers=None):
        self.begin(200, {"Transfer-Encoding": "chunked", **(headers or {})})
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def on_private(self):
        """/private/hello, and the files in www/private."""
        if self.rest == "hello":
            self.answer(b"hello")
        elif file := self.send_head():
            with file:
                self.copyfile(file, self.wfile)

    def on_git(self):
        env = {
            "GIT_PROJECT_ROOT": os.path.abspath("www"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "lab",
            "PATH_INFO": f"/{self.rest}",
            "REQUEST_METHOD": self.command,
            "QUERY_STRING": urlsplit(self.path).query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        done = subprocess.check_output(["/usr/bin/git", "http-backend"], env=env, input=self.body)
        head, _, body = done.partition(b"\r\n\r\n")
        self.answer(body, 200, dict(it.split(": ") for it in head.decode().splitlines()))

    def on_echo(self):
        key = self.key()
        text = f"<{key}>".encode()
        bytewise = (time.sleep(0.002) or bytes([it]) for it in gzip.compress(text))
        match self.rest:
            case "gzip" | "br":
                self.answer(gzip.compress(text), 200, {"Content-Encoding": self.rest})
            case "deflate":
                self.answer(zlib.compress(text), 200, {"Content-Encoding": "deflate"})
            case "split":
                self.stream(time.sleep(0.002) or bytes([it]) for it in text)
            case "split-gzip":
                self.stream(bytewise, {"Content-Encoding": "gzip"})
            case "closed":
                self.begin(200, {"Connection": "close"})
                self.wfile.write(text)
            case "head":
                self.answer(b"", 302, {"Location": f"/?key={quote(key, safe='')}", "X": key}, key)
            case "request":
                self.answer(f"{self.path}\n{self.headers}".encode())
            case _:
                self.answer(text)

    def on_bomb(self):
        packer = zlib.compressobj(wbits=31)
        pieces = [packer.compress(bytes(1 << 20)) for _ in range(200)]
        self.answer(b"".join(pieces) + packer.flush(), 200, {"Content-Encoding": "gzip"})

    def on_cut(self):
        self.begin(200, {"Transfer-Encoding": "chunked"})
        self.wfile.write(b"5\r\nhello\r\n")
        self.close_connection = True

    def on_once(self):
        """Hangs up, and does not say so."""
        self.answer(b"hello")
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
        HUNG_UP.release()

    def on_hung_up(self):
        """Answers once /once has."""
        HUNG_UP.acquire()
        self.answer(b"")

    def on_upload(self):
        self.answer(hashlib.sha256(self.body).hexdigest().encode())

    def on_redirect(self):
        self.answer(b"", 307, {"Location": self.query["to"]})

    def on_quiet(self):
        """/quiet/N has N megabytes."""
        self.begin(200, {"Content-Length": int(self.rest) << 20})
        for _ in range(int(self.rest)):
            self.wfile.write(MEGABYTE)

    def on_go(self):
        Path(f"go-{self.rest}").touch()
        self.answer(b"")

    def gated(self, first, second, name):
        """The second part only comes after a request for /go/NAME."""
        yield first.encode()
        while not Path(f"go-{name}").exists():
            time.sleep(0.005)
        Path(f"go-{name}").unlink()
        yield second.encode()

    def on_events(self):
        self.stream(self.gated("data: task-1 sk-\n\n", "data: done\n\n", self.rest))

    def on_v1(self):
        """A model that says "hel", and then "lo"."""
        if self.rest == "messages":
            usage = {"input_tokens": 1, "output_tokens": 1}
            message = {"id": "m", "role": "assistant", "content": [], "usage": usage}
            block = {"index": 0, "content_block": {"type": "text", "text": ""}}
            parts = [("message_start", {"message": message}), ("content_block_start", block)]
            for text in "hel", "lo":
                delta = {"index": 0, "delta": {"type": "text_delta", "text": text}}
                parts.append(("content_block_delta", delta))
            events = [event({"type": name, **fields}, name) for name, fields in parts]
        else:
            events = [event({"choices": [{"delta": {"content": it}}]}) for it in ("hel", "lo")]
        pieces = self.gated("".join(events[:-1]), events[-1], "model")
        self.stream(pieces, {"Content-Type": "text/event-stream"})

    def on_socket(self):
        """A WebSocket. It answers a short message with that and the key, a byte in each frame."""
        nonce = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(nonce.encode()).digest()).decode()
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept}
        self.begin(101, upgrade)
        while (head := self.rfile.read(6)) and head[0] == 0x81:
            masked = enumerate(self.rfile.read(head[1] & 127))
            text = bytes(it ^ head[2 + at % 4] for at, it in masked) + self.key().encode()
            frames = (bytes([at == 0, 1, it]) for at, it in enumerate(text))
            self.wfile.write(b"".join(frames) + b"\x80\0")
        self.wfile.write(b"\x88\0")
        self.close_connection = True

    def log_message(self, *_):
        pass


def serve(port, context=None):
    listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)

    def attend(client, address):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), context.wrap_socket(client, True) if context else client as stream:
            Api(stream, address, None, directory="www")

    def accept():
        while True:
            threading.Thread(target=attend, args=listener.accept(), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


if __name__ == "__main__":
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("server.pem", "server.key")
    serve(TLS_PORT, tls)
    serve(PLAIN_PORT)
    print("ready", flush=True)
    sys.stdin.read()
