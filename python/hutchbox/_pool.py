"""`Pool`: sandboxes started ahead of their jobs. Each serves one job, and is then thrown away.

Threads of the pool's own start them, and stop those whose end nobody needs to wait for.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _cancel
from ._approvals import OnApproval
from ._batch import Batches
from ._commands import StrPath
from ._connection import deadline_after
from ._errors import SandboxError, SandboxWarning
from ._fork import Forker
from ._options import Options, own_root, resolve
from ._pool_jobs import PoolWorkers
from ._sandbox import Sandbox

if TYPE_CHECKING:
    from ._async import AsyncSandbox

# A short job is over before its replacement starts, and so does not share the CPU with it.
_HEAD_START_SECONDS = 0.05
# The limits that run out, and so must not count while a sandbox waits.
_CLOCKS = ("timeout", "cpu_time")
_NO_HOME = (
    "a pool's jobs must not share files, so it can't have a home; "
    "prepare a folder, and grant it with ro= or cow="
)


def _set_up(setup: str | None, box: Sandbox) -> None:
    if setup and (error := box._notebook.run(setup).error):
        raise SandboxError(f"setup= failed: {(error.traceback or str(error)).strip()}")


class _Stock:
    """The pool's state. Its threads hold this and not the pool, which can thus be collected."""

    def __init__(
        self, options: Options, preload: Sequence[str], setup: str | None, fork: bool, size: int
    ) -> None:
        self._options = options
        self._preload = preload
        self._setup = setup
        set_up = functools.partial(_set_up, setup)
        self.forker = Forker(options, preload, set_up, size) if fork else None
        # Leases would use up a forked pool's sandboxes faster than that.
        self._head_start = 0 if fork else _HEAD_START_SECONDS
        self._clocks = {key: options.config[key] for key in _CLOCKS if key in options.config}
        self._owner = os.getpid()
        self._changed = threading.Condition()
        # A failure takes a sandbox's place, so it reaches one job and is then tried again.
        self.ready: deque[Sandbox | Exception] = deque()
        self._orders = deque([0.0] * size)  # When each missing sandbox is due to start.
        self._used: deque[Sandbox] = deque()
        self._live: set[Sandbox] = set()
        self._closed = False
        starters = min(size, len(os.sched_getaffinity(0)))
        self._threads = [
            threading.Thread(target=work, name="hutch-pool", daemon=True)
            for work in (self._stop_used, *[self._start_ordered] * starters)
        ]
        for thread in self._threads:
            thread.start()

    def await_full(self, size: int) -> Sandbox:
        """Gives one of the sandboxes to look at, or raises the first failure."""
        with self._changed:
            while True:
                for item in self.ready:
                    if isinstance(item, Exception):
                        raise item
                if len(self.ready) == size and isinstance(first := self.ready[0], Sandbox):
                    return first
                self._changed.wait()

    def check_open(self) -> None:
        if os.getpid() != self._owner:
            raise SandboxError("a pool does not work across a fork; make one in this process")
        if self._closed:
            raise SandboxError("the pool is closed", "ended")

    def take(self, timeout: float | None, for_batch: bool = False) -> Sandbox:
        self.check_open()
        deadline = deadline_after(timeout)
        while True:
            # A batch keeps the cores busy, so to hand a fork from thread to thread would only cost.
            box = (
                self._start() if for_batch and self.forker else self._next_ready(deadline, timeout)
            )
            if isinstance(box, Exception):
                raise box
            try:
                if self._clocks:
                    box._control.request("limit", "info", **self._clocks)
            except BaseException as error:
                self.discard(box)
                if not isinstance(error, SandboxError) or error.kind != "ended":
                    raise
            else:
                return box

    def _next_ready(self, deadline: float | None, timeout: float | None) -> Sandbox:
        with self._changed:
            while not self._closed:
                if not self.ready:
                    _cancel.check()
                    if deadline is not None and time.monotonic() >= deadline:
                        raise SandboxError(f"no sandbox was ready within {timeout} s", "timeout")
                    self._changed.wait(0.05)
                    continue
                item = self.ready.popleft()
                self._orders.append(time.monotonic() + (self._head_start if self.ready else 0))
                self._changed.notify_all()
                if isinstance(item, Exception):
                    raise item
                if not item.closed:
                    return item
                self._used.append(item)
        raise SandboxError("the pool is closed", "ended")

    def discard(self, box: Sandbox) -> None:
        if os.getpid() == self._owner:
            box._skip_grace()
            box._control.refusing = True
            with self._changed:
                self._used.append(box)
                self._changed.notify_all()

    def forget(self, box: Sandbox) -> None:
        """For one that has been closed."""
        with self._changed:
            self._live.discard(box)

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._changed:
            self._closed = True
            boxes = list(self._live)
            self._live.clear()
            self.ready.clear()
            self._changed.notify_all()
        for box in boxes:
            box._end()
        if self.forker:
            self.forker.close()
        # The collector can call this from a pool thread, with the lock that the others need.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()
        for box in boxes:
            box._control.notices.say()

    def _start_ordered(self) -> None:
        while self._next_order():
            item = self._start()
            with self._changed:
                if not self._closed:
                    self.ready.append(item)
                    self._changed.notify_all()

    def _next_order(self) -> bool:
        with self._changed:
            while not self._closed:
                delay = self._orders[0] - time.monotonic() if self._orders else None
                if delay is not None and delay <= 0:
                    self._orders.popleft()
                    return True
                self._changed.wait(delay)
        return False

    def _start(self) -> Sandbox | Exception:
        box = None
        try:
            if self.forker:
                box = self.forker.start(self._lift_clocks)
            else:
                box = Sandbox._from_options(self._options, self._preload)
            with self._changed:
                if self._closed:
                    raise SandboxError("the pool is closed", "ended")
                self._live.add(box)
            if not self.forker:
                self._lift_clocks(box)
                if self._preload or not own_root(self._options.config) or box._python:
                    box._notebook.start()
                _set_up(self._setup, box)
        except Exception as error:
            if box:
                self._stop(box)
            return error
        return box

    def _lift_clocks(self, box: Sandbox) -> None:
        if self._clocks:  # The launch has checked them, and the lease sets them again.
            box._control.request("limit", "info", **dict.fromkeys(self._clocks, "none"))

    def _stop_used(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._used or self._closed)
                if not self._used:
                    return
                box = self._used.popleft()
            self._stop(box)

    def _stop(self, box: Sandbox) -> None:
        with contextlib.suppress(SandboxWarning):  # The caller's filter makes it an error.
            box.close()
        self.forget(box)


class Lease:
    """One job's sandbox: a `Sandbox` under `with`, and an `AsyncSandbox` under `async with`."""

    def __init__(self, pool: Pool, timeout: float | None) -> None:
        self._pool = pool
        self._timeout = timeout
        self._box: Sandbox | None = None

    def __enter__(self) -> Sandbox:
        if self._box:
            raise RuntimeError("call pool.sandbox() once for each job")
        self._box = self._pool._stock.take(self._timeout)
        if self._box._approver:
            self._box._approver.follow_caller()
        return self._box

    def __exit__(self, *_: object) -> None:
        if box := self._box:
            try:
                # Otherwise nobody can tell when it ends, or how.
                if box._control.owned and box._has_outlet:
                    box._end()
                    box._control.notices.say(2)
            finally:
                self._pool._stock.discard(box)

    async def __aenter__(self) -> AsyncSandbox:
        from ._async import AsyncSandbox
        from ._threads import in_thread

        return AsyncSandbox._over(await in_thread(self.__enter__, self.__exit__))

    async def __aexit__(self, *_: object) -> None:
        from ._threads import in_thread

        await in_thread(self.__exit__)


class Pool(Batches):
    """Keeps `size` fresh sandboxes ready, each with the modules of `preload` imported inside.

    `setup` is code of your own that runs after the imports. With `fork`, both are done once, in a
    template, and each sandbox's interpreter is a fork of that.

    It returns once they are ready. The other keywords are those of `Sandbox`. A batch runs `size`
    jobs at a time.
    """

    def __init__(
        self,
        *,
        preload: Sequence[str] = (),
        setup: str | None = None,
        fork: bool = False,
        size: int = 4,
        python: StrPath | None = None,
        on_approval: OnApproval | None = None,
        **options: object,
    ) -> None:
        if size < 1:
            raise ValueError(f"a pool's size is at least 1, not {size}")
        if not isinstance(setup, str | None):
            raise TypeError(f"setup takes Python source as a str, not {type(setup).__name__}")
        if not isinstance(fork, bool):
            raise TypeError(f"fork takes True or False, not {fork!r}")
        if options.get("workspace") is not None:
            raise SandboxError(
                "a workspace serves one sandbox at a time, so a pool can't have one; "
                "use cow= alone, and apply() what a job should keep",
                "invalid_input",
            )
        if options.get("home") is not None:
            raise SandboxError(_NO_HOME, "invalid_input")
        ports = options.get("publish") or ()
        for port in ports if isinstance(ports, list | tuple | set | frozenset) else [ports]:
            if str(port).split(":")[-2:-1] != ["0"]:
                raise SandboxError(
                    "a pool's sandboxes can't share a port of the host; "
                    "call publish() on each, which takes a free one",
                    "invalid_input",
                )
        if options.get("idle_timeout") not in (None, "none"):
            raise SandboxError(
                "a pool's sandboxes wait idle, so it can't have an idle_timeout; "
                "timeout= limits each lease",
                "invalid_input",
            )
        resolved = resolve(python, options, on_approval)
        modules = (preload,) if isinstance(preload, str) else tuple(preload)
        self._size = size
        self._stock = _Stock(resolved, modules, setup, fork, size)
        self._close = weakref.finalize(self, self._stock.close)
        try:
            first = self._stock.await_full(size)
            if first._control.info.get("kept_home"):  # An agent's preset has one.
                raise SandboxError(_NO_HOME, "invalid_input")
            first._warn(resolved)
        except BaseException:
            self.close()
            raise

    @property
    def ready(self) -> int:
        """How many jobs could start now without waiting."""
        return sum(isinstance(item, Sandbox) for item in self._stock.ready.copy())

    def sandbox(self, *, timeout: float | None = None) -> Lease:
        """A sandbox for one `with` block. If none is ready, it waits up to `timeout` for one."""
        return Lease(self, timeout)

    def _workers(self) -> PoolWorkers:
        return PoolWorkers(self, self._size)

    def close(self) -> None:
        """Ends every sandbox, those in use too, and waits until they are gone."""
        self._close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Pool:
        return self

    async def __aexit__(self, *_: object) -> None:
        from ._threads import in_thread

        await in_thread(self.close)
