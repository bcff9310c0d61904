"""A live sandbox for one test, stopped afterwards."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import PATIENCE_SECONDS, PYTHON, Arg, Hutch, Result

SOCKETS = Path("/proc/net/unix")


@dataclass(frozen=True)
class Live:
    hutch: Hutch
    id: str

    def exec(self, *args: Arg, options: tuple[Arg, ...] = (), **how: Any) -> Result:
        return self.hutch.call("exec", *options, self.id, "--", *args, **how)

    def sh(self, script: str, *options: Arg, **how: Any) -> Result:
        return self.exec("/bin/sh", "-c", script, options=options, **how)

    def info(self) -> dict[str, Any] | None:
        listed = json.loads(self.hutch.call("ps", "--json").out)
        return next((info for info in listed if info["id"] == self.id), None)

    def has_ended(self) -> bool:
        """Unlike `info`, it runs no program, so it serves a test that has changed its user."""
        return f"@hutch/{self.hutch.caller.uid}/{self.id}\n" not in SOCKETS.read_text("latin-1")

    def connect(self) -> socket.socket:
        client = socket.socket(socket.AF_UNIX)
        client.settimeout(PATIENCE_SECONDS)
        client.connect(f"\0hutch/{self.hutch.caller.uid}/{self.id}")
        return client


@contextmanager
def started(hutch: Hutch, *options: Arg) -> Iterator[Live]:
    has_end = any(str(it).startswith("--idle-timeout") for it in options)
    box = Live(hutch, hutch.call("start", *["--idle-timeout=10m"] * (not has_end), *options).out)
    try:
        yield box
    finally:
        hutch.call("stop", box.id)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def connect(box: Live) -> socket.socket:
    """A sandbox serves only its own user, so that is who connects our socket."""
    if box.hutch.caller.uid == os.geteuid():
        return box.connect()
    client, name = socket.socket(socket.AF_UNIX), f"\0hutch/{box.hutch.caller.uid}/{box.id}"
    # The process must live until the sandbox has checked it, so it waits for a reply.
    hello = b'{"version": 1, "op": "pending"}\n'
    code = f"import _socket; s = _socket.socket(fileno=0); s.connect({name!r}); "
    code += f"s.send({hello!r}); s.recv(65536)"
    assert box.hutch.outside(PYTHON, "-ISc", code, stdin=client).code == 0
    client.settimeout(PATIENCE_SECONDS)
    return client


def post(client: socket.socket, op: str, fds: Iterable[int] = (), **fields: object) -> None:
    line = json.dumps({"version": 1, "op": op, **fields}).encode() + b"\n"
    socket.send_fds(client, [line], list(fds))


def reply(client: socket.socket) -> Any:
    return json.loads(client.makefile().readline())


def send(client: socket.socket, op: str, fds: Iterable[int] = (), **fields: object) -> Any:
    post(client, op, fds, **fields)
    return reply(client)


def ask(box: Live, op: str, fds: Iterable[int] = (), **fields: object) -> Any:
    with connect(box) as client:
        return send(client, op, fds, **fields)


def held_up(hutch: Hutch, start: Callable[[], Any]) -> tuple[Any, socket.socket]:
    """What `start` gives, which has a sandbox's `id`, and a connection that keeps that from being
    idle until it is closed. If a short idle timeout comes first, it starts another."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        box = start()
        live = Live(hutch, box.id)
        try:
            with ExitStack() as on_error:
                hold = on_error.enter_context(connect(live))
                assert send(hold, "cell", code="")["event"] == "cell"
                on_error.pop_all()
            return box, hold
        except (AssertionError, OSError, ValueError):
            if time.monotonic() > deadline:
                raise
        eventually(live.has_ended)


def refusal(box: Live, op: str, fds: Iterable[int] = (), **fields: object) -> Any:
    answer = ask(box, op, fds, **fields)
    assert answer["event"] == "error", answer
    return answer["message"]
