"""One connection of the control protocol: lines of JSON, with raw bytes or descriptors."""

from __future__ import annotations

import array
import contextlib
import json
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _cancel
from ._errors import RefusedError, SandboxError

_VERSION = 1
# As a plain number: to combine two members of the enum takes longer than the system call.
_DONT_WAIT, _PEEK = int(socket.MSG_DONTWAIT), int(socket.MSG_PEEK)
MAX_MESSAGE = 4 << 20
# A reply may list every path of an apply, or hold a cell's error.
_MAX_REPLY = 256 << 20
# Only a supervisor that is stopped or stuck takes this long to answer.
PATIENCE_SECONDS = 120.0
TICK_SECONDS = 0.05
# Code that can't be interrupted is killed well within this.
_GIVING_UP_SECONDS = 30.0
_LONGEST_POLL_MS = 2**31 - 1
_TOO_LARGE = {
    "apply": "nothing was applied, as the chosen paths exceed 4 MiB; name their folders",
    "run_cell": "the cell's variables exceed 4 MiB; put data in a file",
    "exec": "the command and its variables exceed 4 MiB; pass the data on standard input",
}


def deadline_after(seconds: float | None) -> float | None:
    return None if seconds is None else time.monotonic() + seconds


def poll(events: Mapping[int, int], deadline: float | None) -> dict[int, int]:
    """Waits for any of the descriptors' events. The answer is empty at the deadline."""
    poller = select.poll()
    for fd, mask in events.items():
        poller.register(fd, mask)
    if deadline is None:
        return dict(poller.poll())
    return dict(poller.poll(min(max(deadline - time.monotonic(), 0) * 1000, _LONGEST_POLL_MS)))


class Connection:
    """One conversation with a supervisor. One thread may receive while others send."""

    def __init__(self, name: str) -> None:
        self._maker = os.getpid()
        self._sending = threading.RLock()
        self._partial = bytearray()
        self._awaited: dict[str, Any] | None = None
        try:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        except OSError as error:
            raise SandboxError(f"cannot connect to the sandbox: {error}") from error
        try:
            self._socket.settimeout(None)
            self._socket.connect("\0" + name)
            credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        except OSError as error:
            self._socket.close()
            # Any other failure may pass, and must not be taken for the sandbox's end.
            if isinstance(error, ConnectionError):
                raise _ended() from error
            raise SandboxError(f"cannot connect to the sandbox: {error}") from error
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            self._socket.close()
            raise SandboxError("the sandbox has ended, and another user holds its socket", "ended")

    @classmethod
    def is_offered(cls, name: str) -> bool:
        try:
            cls(name).close()
        except SandboxError as error:
            return error.kind != "ended"
        return True

    @property
    def is_own(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._maker

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, op: str, fds: Sequence[int] = (), **fields: object) -> None:
        """The field `bytes` goes after the line, as it is."""
        payload = fields.pop("bytes", b"")
        assert isinstance(payload, bytes)
        if payload:
            fields["bytes"] = len(payload)
        line = json.dumps({"version": _VERSION, "op": op, **fields}).encode() + b"\n"
        if len(line) > MAX_MESSAGE:
            raise SandboxError(_TOO_LARGE.get(op, _TOO_LARGE["exec"]), "invalid_input")
        line += payload
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        try:
            with self._sending:
                sent = self._socket.sendmsg([line], rights, socket.MSG_NOSIGNAL)
                if sent < len(line):
                    self._socket.sendall(line[sent:], socket.MSG_NOSIGNAL)
        except ConnectionError as error:
            raise _ended() from error
        except OSError as error:
            raise SandboxError(f"cannot send a request to the sandbox: {error}") from error

    def receive(self, deadline: float | None) -> dict[str, Any] | None:
        """The next message, or None at the deadline. Its raw bytes replace their number, `bytes`.

        It reads nothing past that message, so the socket stays readable if another follows.
        """
        while self._awaited is None:
            if not (waiting := self._read(1 << 12, _PEEK, deadline)):
                return None
            self._partial += self._read(waiting.find(b"\n") + 1 or len(waiting), 0, None)
            if len(self._partial) > _MAX_REPLY:
                raise SandboxError("the supervisor sent a message of over 256 MiB", "protocol")
            if self._partial.endswith(b"\n"):
                line, self._partial = bytes(self._partial), bytearray()
                self._awaited = parse(line)
        while missing := self._awaited.get("bytes", 0) - len(self._partial):
            if not (more := self._read(min(missing, 1 << 20), 0, deadline)):
                return None
            self._partial += more
        message, self._awaited = self._awaited, None
        if "bytes" in message:
            message["bytes"], self._partial = bytes(self._partial), bytearray()
        return message

    def receive_all(self, awake_until: float) -> list[dict[str, Any]]:
        """The messages that have come, once there is one. Until `awake_until` it does not sleep.

        It takes fewer system calls than `receive`, and the two can't be mixed.
        """
        messages: list[dict[str, Any]] = []
        unread = self._partial
        while not messages:
            unread += self._read_soon(awake_until)
            while True:
                if self._awaited is None:
                    if not (size := unread.find(b"\n") + 1):
                        break
                    self._awaited = parse(bytes(unread[:size]))
                    del unread[:size]
                if "bytes" in self._awaited:
                    if len(unread) < (size := self._awaited["bytes"]):
                        break
                    self._awaited["bytes"] = bytes(unread[:size])
                    del unread[:size]
                messages.append(self._awaited)
                self._awaited = None
        return messages

    def _read_soon(self, awake_until: float) -> bytes:
        if time.monotonic() < awake_until:
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            while not poller.poll(0) and time.monotonic() < awake_until:
                os.sched_yield()
        try:
            data = self._socket.recv(1 << 16)
        except ConnectionError as error:
            raise _ended() from error
        if not data:
            raise _ended()
        return data

    def _read(self, size: int, flags: int, deadline: float | None) -> bytes:
        """Empty at the deadline."""
        while True:
            try:
                data = self._socket.recv(size, flags | _DONT_WAIT)
            except BlockingIOError:
                if not poll({self.fileno(): select.POLLIN}, deadline):
                    return b""
            except OSError as error:
                raise _ended() from error
            else:
                if not data:
                    raise _ended()
                return data

    def expect(self, event: str, patience: float | None = PATIENCE_SECONDS) -> dict[str, Any]:
        message = self.receive(deadline_after(patience))
        if message is None:
            raise SandboxError("the sandbox's supervisor does not answer", "timeout")
        if message.get("event") != event:
            raise SandboxError(f"the supervisor sent {message!r}, not {event!r}", "protocol")
        return message

    def expect_verdict(
        self, event: str, check: Callable[[], None] = _cancel.check
    ) -> dict[str, Any]:
        """A reply that may wait for a person. `check` raises to give up."""
        while not poll({self.fileno(): select.POLLIN}, deadline_after(TICK_SECONDS)):
            check()
        return self.expect(event)

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        """Wakes a thread that waits for a message."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def give_up(self) -> None:
        """Closes it, once the supervisor has stopped the work that it was asked for."""
        deadline = time.monotonic() + _GIVING_UP_SECONDS
        try:
            self.hang_up(socket.SHUT_WR)
            while time.monotonic() < deadline and self._read(1 << 16, 0, deadline):
                pass
        except SandboxError:  # It has closed its end.
            pass
        finally:
            self.close()

    def close(self) -> None:
        if not self.is_own:
            self._socket.close()
            return
        # A forked child may hold a copy, which would keep a plain close from being noticed.
        self.hang_up()
        with self._sending:
            self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()


def parse(line: bytes) -> dict[str, Any]:
    try:
        message = json.loads(line.decode())
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise SandboxError(f"the supervisor sent {line[:80]!r}, which is no message", "protocol")
    if message.get("event") == "error":
        kind, text = str(message.get("kind")), str(message.get("message"))
        # The protocol has no kind of its own for this.
        if text.startswith(("the sandbox has ended", "the sandbox is ending")):
            kind = "ended"
        raise (RefusedError if kind == "refused" else SandboxError)(text, kind)
    return message


def _ended() -> SandboxError:
    return SandboxError("the sandbox has ended", "ended")
