"""Runs a batch's jobs in the sandboxes of a pool on this machine, from a few threads."""

from __future__ import annotations

import contextvars
import queue
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from . import _cancel, _job
from ._batch import TICK_SECONDS
from ._cell import CellError
from ._errors import SandboxError
from ._job import Job, JobResult
from ._sandbox import Sandbox

if TYPE_CHECKING:
    from ._pool import Pool

_TRIES_TO_START = 3
# After this many jobs in a row have had no sandbox, the fault is the host's and not theirs.
_HOPELESS_JOBS = 3


class PoolWorkers:
    def __init__(self, pool: Pool, size: int) -> None:
        self.size = size
        self._pool = pool
        self._lock = threading.Lock()
        self._cancellation = _cancel.Cancellation()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._jobs: queue.SimpleQueue[tuple[contextvars.Context, int, Job] | None]
        self._jobs = queue.SimpleQueue()
        self._boxes: set[Sandbox] = set()
        self._outcomes: queue.SimpleQueue[tuple[int, JobResult | BaseException]]
        self._outcomes = queue.SimpleQueue()
        self._jobs_without_sandbox = 0

    def submit(self, index: int, job: Job) -> None:
        # The caller's context holds the span that the job's cell belongs under.
        self._jobs.put((contextvars.copy_context(), index, job))
        self._unfinished += 1
        if len(self._threads) < self._unfinished:
            self._threads.append(
                threading.Thread(target=self._serve, name="hutch-job", daemon=True)
            )
            self._threads[-1].start()

    def finished(self) -> list[tuple[int, JobResult]]:
        try:
            index, outcome = self._outcomes.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return []
        self._unfinished -= 1
        if isinstance(outcome, BaseException):
            raise outcome
        return [(index, outcome)]

    def close(self) -> None:
        with self._lock:
            self._cancellation.requested = True
            boxes = list(self._boxes)
        for _ in self._threads:
            self._jobs.put(None)
        for box in boxes:
            box.close()
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def run(self, job: Job) -> JobResult:
        """Raises only if the pool is closed, or can start no more sandboxes."""
        box = self._take()
        if isinstance(box, Exception):
            return _job.sandbox_failure(f"the sandbox did not start: {box}")
        # Its program has exited by the end, or met a limit. To drop the rest is a batch's purpose.
        box._skip_grace()
        box._control.notices.quiet = True
        try:
            with self._lock:
                self._boxes.add(box)
                _cancel.check()
            result = _job.run(box, job)
        finally:
            # Here and not in the background: what the job left running must not outlast it.
            box.close()
            self._pool._stock.forget(box)
            with self._lock:
                self._boxes.discard(box)
        self._pool._stock.check_open()
        if result.ok and (loss := box._control.report.get("error")):
            return replace(result, status="sandbox_error", error=CellError("SandboxError", loss))
        return result

    def _serve(self) -> None:
        while order := self._jobs.get():
            self._work(*order)

    def _work(self, context: contextvars.Context, index: int, job: Job) -> None:
        context.run(_cancel.current.set, self._cancellation)
        try:
            self._outcomes.put((index, context.run(self.run, job)))
        except BaseException as error:
            self._outcomes.put((index, error))

    def _take(self) -> Sandbox | Exception:
        for _ in range(_TRIES_TO_START):
            try:
                box = self._pool._stock.take(None, for_batch=True)
            except (SandboxError, OSError) as error:
                self._pool._stock.check_open()
                failure = error
            else:
                self._jobs_without_sandbox = 0
                return box
        with self._lock:
            self._jobs_without_sandbox += 1
            if self._jobs_without_sandbox >= _HOPELESS_JOBS:
                raise SandboxError(f"sandboxes no longer start: {failure}") from failure
        return failure
