"""Lets one thread end the blocking call that another is making, as a cancelled task must."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Cancelled(BaseException):
    """The call was cancelled before it began its work."""


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._action: Callable[[], object] | None = None
        self.requested = False

    def request(self) -> None:
        with self._lock:
            self.requested = True
            if self._action:
                self._action()

    @contextmanager
    def by(self, action: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            if self.requested:
                raise Cancelled
            self._action = action
        try:
            yield
        finally:
            # The lock keeps a late action from hitting whatever runs next.
            with self._lock:
                self._action = None


current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


@contextmanager
def ended_by(action: Callable[[], object]) -> Iterator[None]:
    """Names the action that makes the block end soon."""
    if cancellation := current.get():
        with cancellation.by(action):
            yield
    else:
        yield


def check() -> None:
    if (cancellation := current.get()) and cancellation.requested:
        raise Cancelled
