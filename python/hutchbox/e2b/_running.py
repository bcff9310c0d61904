"""One handle's view of a command: a connection that follows it, and the output that is unread."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Generator, Mapping
from typing import Any

from .. import _cancel
from .._commands import _Capture
from .._connection import Connection
from .._errors import SandboxError
from ._errors import TimeoutException

KEPT_OUTPUT = 16 << 20
# A piece of stdout, of stderr, or of a terminal's output.
Piece = tuple[str | None, str | None, bytes | None]
_PIECE_OVERHEAD = 128


class Feed:
    """When it is full, it slows the command if someone reads, and else drops the oldest output."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pieces: collections.deque[Piece] = collections.deque()
        self._size = self._readers = self._cut = 0
        self._closed = False

    def add(self, piece: Piece) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._size < KEPT_OUTPUT or not self._readers or self._closed
            )
            if self._closed:
                return
            while self._size >= KEPT_OUTPUT:
                self._cut += _length(self._take())
            self._pieces.append(piece)
            self._size += _length(piece) + _PIECE_OVERHEAD
            self._changed.notify_all()

    def _take(self) -> Piece:
        piece = self._pieces.popleft()
        self._size -= _length(piece) + _PIECE_OVERHEAD
        return piece

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def read(self, deadline: float) -> Generator[Piece, None, None]:
        with self._changed:
            self._readers += 1
        try:
            while piece := self._next(deadline):
                yield piece
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    def _next(self, deadline: float) -> Piece | None:
        with self._changed:
            while True:
                _cancel.check()
                if not self._closed and time.monotonic() > deadline:
                    raise TimeoutException("the connection timed out, and the command runs on")
                if self._cut:
                    cut, self._cut = self._cut, 0
                    return None, f"[hutch: {cut} characters cut]\n", None
                if self._pieces:
                    self._changed.notify_all()
                    return self._take()
                if self._closed:
                    return None
                self._changed.wait(0.1)


class Follower:
    """Reads in a thread of its own, so that a command whose handle is not read runs on."""

    def __init__(self, connection: Connection, on_terminal: bool, retain_output: bool) -> None:
        self.feed = feed = Feed()
        self.retains_output = retain_output
        kept = KEPT_OUTPUT if retain_output else 0
        self.stdout = _Capture(kept, lambda text: feed.add((text, None, None)))
        self.stderr = _Capture(kept, lambda text: feed.add((None, text, None)))
        # The `ended` reply, or why there is none. It is set before the feed closes.
        self.ending: Mapping[str, Any] | SandboxError | None = None
        self._connection = connection
        self._on_terminal = on_terminal
        threading.Thread(target=self._follow, name="hutch-command", daemon=True).start()

    def _follow(self) -> None:
        with contextlib.closing(self.feed), contextlib.closing(self._connection):
            try:
                while (message := self._connection.receive(None) or {})["event"] != "ended":
                    if message["event"] == "output":
                        self._add(message["stream"], message["bytes"])
                self.ending = message
            except SandboxError as error:
                self.ending = error
            for capture in (self.stdout, self.stderr):
                capture.add(b"", last=True)

    def _add(self, stream: str, data: bytes) -> None:
        if self._on_terminal:
            self.feed.add((None, None, data))
        else:
            (self.stdout if stream == "stdout" else self.stderr).add(data)

    def close(self) -> None:
        """The command runs on."""
        self.feed.close()
        if self._connection.is_own:
            self._connection.hang_up()


def _length(piece: Piece) -> int:
    return len(piece[0] or piece[1] or piece[2] or "")
