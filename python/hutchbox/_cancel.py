"""Lets one thread end the blocking call that another is making, as a cancelled task must."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context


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


def ended_by(action: Callable[[], object]) -> AbstractContextManager[None]:
    """Names the action that makes the block end soon."""
    cancellation = current.get()
    return cancellation.by(action) if cancellation else nullcontext()


def check() -> None:
    if (cancellation := current.get()) and cancellation.requested:
        raise Cancelled


def shielded(work: Callable[[], None]) -> None:
    """Runs work that a signal handler's exception must not tear, such as starting a process.

    Handlers run in the main thread alone, so the work goes to another. Such an exception then
    cancels it, and is raised once it is over.
    """
    if threading.get_ident() != threading.main_thread().ident:
        work()
        return
    cancellation, context = Cancellation(), copy_context()
    context.run(current.set, cancellation)
    # Bare locks, because an exception can leave those of a Thread or an Event locked.
    running, done = _thread.allocate_lock(), _thread.allocate_lock()
    done.acquire()
    errors: list[BaseException] = []

    def main() -> None:
        with running:
            try:
                if not cancellation.requested:
                    context.run(work)
            except BaseException as error:
                errors.append(error)
        done.release()

    try:
        try:
            _thread.start_new_thread(main, ())
        except RuntimeError:  # Python is exiting, or may have no more threads.
            main()
        done.acquire()
    except BaseException:
        cancellation.requested = True
        with running:
            raise
    if errors:
        raise errors.pop()
