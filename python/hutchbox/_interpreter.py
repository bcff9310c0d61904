"""A sandbox's Python interpreter, as the host sees it: runs cells, interrupts them, and replaces
the kernel when it is lost. However a cell ends, the next one can run.
"""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from . import _cancel
from ._cell import Cell, CellError, Restart, RichValue, Status
from ._control import WHOLE_SANDBOX_LIMITS, Control, Ending
from ._errors import LimitReached, RefusedError, SandboxError
from ._inside import kernel_wire as wire
from ._kernel_link import OTHER_VERSION_EXIT, Callback, KernelLink, Reply, marks_request
from ._pip_layer import pip_environment, prepare_pip

__all__ = ["Interpreter", "pip_environment", "prepare_pip"]

MAX_CODE = 64 << 20
EXIT_SECONDS = 2.0
_START_SECONDS = 120.0
# One interrupt is not always enough: `os.system` ignores it, and only its child ends.
_INTERRUPT_SECONDS = 0.5
_INTERRUPTS = 4
# How soon a wait notices `interrupt` or `close`. To wake it at once would cost a descriptor.
_TICK_SECONDS = 0.05
_NEWS_SECONDS = 0.25
_EXIT = wire.EXIT + bytes(4)
_LOST = "the interpreter was restarted: variables are lost, and files are kept"

_T = TypeVar("_T")


class _Interrupted(Exception):
    """A cell was interrupted while it waited for an approval."""


class Interpreter:
    """Safe across threads: cells take turns. `env` replaces `pip_environment`'s variables."""

    def __init__(
        self,
        control: Control,
        python: str,
        preload: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> None:
        self._control = control
        self._cwd = cwd
        self.python = python
        # For a job: the cell is a whole program, whose threads and exit handlers are part of it.
        self.exits_after_cell = False
        # Whether the kernel may hold work of a cell's, such as an open file.
        self.is_used = False
        self._preload = tuple(preload)
        self._env = pip_environment(control.info, python) if env is None else env
        self._compiled = python == sys.executable
        self._turn = threading.Lock()
        self._holder: int | None = None
        self._link: KernelLink | None = None
        self._greeting: Reply | None = None
        self._signalled = False
        self._unreported: tuple[Restart, str] | None = None
        self._early_output: list[Reply] = []
        self._interrupt_asked = False
        self._deadline = math.inf
        self._in_doubt_until = 0.0
        self._closed = False

    def start(self) -> None:
        """Launches the kernel, without waiting for it."""
        self.in_turn(self._launch)

    def ready(self) -> None:
        """Waits until the kernel has imported `preload`."""
        self.in_turn(lambda: self._greet(b""))

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
    ) -> Cell:
        """Runs a cell. `timeout` counts from when it has its turn and the kernel is ready."""
        if not isinstance(code, str):
            raise TypeError(f"a cell's code is a str, not {type(code).__name__}")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"a cell's timeout is a positive number of seconds, not {timeout!r}")
        source = code.encode(errors="surrogatepass")
        if len(source) > MAX_CODE:
            raise SandboxError("a cell's code exceeds 64 MiB; put data in a file", "invalid_input")

        def execute() -> Cell:
            prepare_pip(self._control, self.python, code)
            return self._run(source, timeout, Reply(on_stdout, on_stderr))

        def run_in_turn() -> Cell:
            self._interrupt_asked = False
            _cancel.check()  # Its interrupt may have come just before that line.
            return self._watched(source, execute) if self._control.watched else execute()

        return self.in_turn(run_in_turn)

    def prepare(self, code: str) -> None:
        """Runs code of the SDK's own, which is not recorded. Its output goes to the next cell."""

        def run_unseen() -> None:
            self._interrupt_asked = False
            self._notice_loss()
            earlier, self._unreported = self._unreported, None
            reply = Reply()
            try:
                cell = self._run(code.encode(), _START_SECONDS, reply)
            finally:
                self._unreported = self._unreported or earlier
            self._early_output.append(reply)
            if cell.error:
                raise SandboxError(f"cannot prepare the cell: {cell.error.name!r}")

        self.in_turn(run_unseen)

    def _watched(self, source: bytes, execute: Callable[[], Cell]) -> Cell:
        """Runs a cell if the policy lets it, and has it recorded."""

        def check() -> None:
            if self._interrupt_asked:
                raise _Interrupted

        with contextlib.ExitStack() as stack:
            try:
                code = source.decode(errors="replace")
                ending = stack.enter_context(self._control.cell(code, check))
            except RefusedError as error:
                return Cell(error=CellError("PermissionError", str(error)), status="refused")
            except _Interrupted:
                return Cell(error=_stopped("interrupted", None, None, None), status="interrupted")
            cell = execute()
            # An exception's message may quote the data, so only its name is recorded.
            ending.update(status=_recorded_status(cell), error=cell.error and cell.error.name[:200])
            return cell

    def interrupt(self) -> None:
        """Ends the running cell as a timeout would. Does nothing if none runs."""
        self._interrupt_asked = True

    def doubt(self) -> None:
        """The kernel may just have been killed. The next cell gives that news time to arrive."""
        self._in_doubt_until = time.monotonic() + _NEWS_SECONDS

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For a cell's callback: the time spent in the block is added to the cell's timeout."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._deadline += time.monotonic() - began

    @property
    def stopping(self) -> bool:
        """For a cell's callback: whether the cell is past its timeout, or was interrupted."""
        return self._interrupt_asked or time.monotonic() >= self._deadline

    def exit(self) -> bool:
        """Lets an idle kernel end as a script does. False if it had to be hurried."""
        if not self._turn.acquire(blocking=False):
            return True
        try:
            return self.exit_in_turn()
        except SandboxError:  # The sandbox has ended.
            return True
        finally:
            self._turn.release()
            if self._closed:
                self.close()

    def exit_in_turn(self) -> bool:
        if not (self._link and self.is_used):
            return True
        self._interrupt_asked = False
        try:
            return self._exit(self._link, Reply(), EXIT_SECONDS)[0] == "ok"
        finally:
            self._discard()

    def _exit(
        self, link: KernelLink, reply: Reply, timeout: float
    ) -> tuple[Status, tuple[Restart, str] | None]:
        """Adds its last output to the reply. An exit with 0 is no loss."""
        endings, reply.endings = reply.endings, [None, None]
        link.send(_EXIT)
        status = self._wait(link, reply, timeout)
        loss = self._settle(link, reply, interrupt=status != "ok")
        reply.endings = endings
        return status, None if loss == _explain(Ending("exited", 0, None)) else loss

    def close(self) -> None:
        """Ends the kernel. A cell that is running in another thread raises SandboxError."""
        self._closed = True
        # Whoever has the turn may be using the descriptors, and comes here when done.
        if self._turn.acquire(blocking=False):
            try:
                self._discard()
            finally:
                self._turn.release()

    def in_turn(self, action: Callable[[], _T]) -> _T:
        if self._holder == threading.get_ident():
            raise SandboxError("a cell's callback can't run another cell", "invalid_input")
        try:
            with self._turn:
                try:
                    self._holder = threading.get_ident()
                    self._check_open()
                    return action()
                finally:
                    self._holder = None
        finally:
            if self._closed:
                self.close()

    def idle_link(self) -> KernelLink | None:
        """The kernel, if one is running. This and the next three calls need the turn."""
        self._notice_loss()
        return self._link and self._greet(b"")

    def ask(self, request: str, address: str = "") -> dict[str, bytes]:
        """Has the idle kernel do its part of a snapshot or a rollback."""
        link, reply = self._link, Reply()
        assert link
        try:
            link.send(marks_request(self._compiled, request, address))
            answered = self.hear(link, reply)
        except BaseException:
            self._unreported = ("uninterruptible", "a snapshot or a rollback was given up")
            self._discard()
            raise
        if not answered:
            self._unreported = _explain(self._bury(link, reply))
            raise SandboxError(f"{self._unreported[1]}; {_LOST}")
        self._early_output = [*self._early_output[-3:], reply]
        return reply.fields

    def hear(self, link: KernelLink, reply: Reply) -> bool:
        """Waits for a reply that no cell delays. False if the kernel ended first."""
        deadline = time.monotonic() + _START_SECONDS
        while link.pump(reply, _TICK_SECONDS) and not reply.complete:
            self._check_open()
            if time.monotonic() > deadline:
                raise SandboxError(f"{self.python} did not answer in time", "timeout")
        return reply.complete

    def adopt(self, link: KernelLink | None) -> None:
        """Goes on with a kernel that is ready, or else with a new one at the next cell."""
        self._discard()
        self._link, self._greeting, self._signalled = link, None, False
        self._unreported, self._early_output = None, []
        self.is_used = link is not None

    def _notice_loss(self) -> None:
        patience = max(self._in_doubt_until - time.monotonic(), 0)
        if self._link and self._greeting is None and self._link.has_ended(patience):
            self._unreported = _explain(self._bury(self._link, Reply()))

    def _check_open(self) -> None:
        if self._closed:
            raise SandboxError("the sandbox is closed", "ended")

    def _launch(self) -> KernelLink:
        if self._link is None:
            self._control.require_python()
            self._greeting, self._signalled = Reply(), False
            self._link = KernelLink.launch(
                self._control, self.python, self._preload, self._env, self._compiled, self._cwd
            )
        return self._link

    def _discard(self) -> None:
        link, self._link, self.is_used = self._link, None, False
        if link:
            link.close()

    def _greet(self, request: bytes) -> KernelLink:
        """Sends the request, which a kernel that is still starting will find when it is ready."""
        link = self._launch()
        reply = self._greeting
        try:
            link.send(request)
            if reply is None:
                return link
            if self.hear(link, reply):
                if error := _error(reply.fields):
                    raise SandboxError(f"cannot preload {', '.join(self._preload)}: {error}")
                link.greeting, self._greeting = reply.fields, None
                return link
            ending = self._bury(link, reply)
        except BaseException:
            if reply is None:
                self._unreported = ("uninterruptible", "a cell was given up while it was sent")
            self._discard()
            raise
        if self._compiled and ending.exit_code == OTHER_VERSION_EXIT:
            self._compiled = False  # Another root file system has another Python at this path.
            return self._greet(request)
        said = reply.streams[1].text().strip()[-2000:]
        raise SandboxError(f"cannot start {self.python}: {_explain(ending)[1]}\n{said}".strip())

    def _run(self, source: bytes, timeout: float | None, reply: Reply) -> Cell:
        self._notice_loss()
        while self._early_output:
            reply.take_output(self._early_output.pop(0))
        kind = wire.FENCED_CELL if self._link and self._signalled else wire.CELL
        link = self._greet(kind + len(source).to_bytes(4, "little") + source)
        try:
            self._signalled, self.is_used = False, True
            status = self._wait(link, reply, timeout)
            loss = self._settle(link, reply, interrupt=status != "ok")
            if self.exits_after_cell and status == "ok" and not loss:
                status, loss = self._exit(link, reply, self._deadline - time.monotonic())
        except BaseException:
            self._abandon(link, reply)
            raise
        cell = _make_cell(reply, status, timeout, loss)
        earlier, self._unreported = self._unreported, None
        if earlier:
            note = f"[hutch: before this cell, {earlier[1]}; {_LOST}]\n"
            cell = replace(cell, stderr=note + cell.stderr, restarted=cell.restarted or earlier[0])
        return cell

    def _wait(self, link: KernelLink, reply: Reply, timeout: float | None) -> Status:
        """Until the cell or the kernel has ended, which is "ok", or the cell must be stopped."""
        left = math.inf if timeout is None else timeout
        self._deadline = time.monotonic() + left
        while link.pump(reply, min(left, _TICK_SECONDS)) and not reply.complete:
            self._check_open()
            if self._interrupt_asked:
                return "interrupted"
            if (left := self._deadline - time.monotonic()) <= 0:
                return "timeout"
        return "ok"

    def _settle(
        self, link: KernelLink, reply: Reply, interrupt: bool
    ) -> tuple[Restart, str] | None:
        """Brings the cell to its end. If that costs the kernel, says why."""
        if interrupt and not self._interrupt(link, reply):
            link.kill()
            self._bury(link, reply)
            return "uninterruptible", "the code could not be interrupted"
        return None if reply.complete else _explain(self._bury(link, reply))

    def _interrupt(self, link: KernelLink, reply: Reply) -> bool:
        """False if the cell runs on."""
        for _ in range(_INTERRUPTS):
            self._signalled = True
            link.job.signal(signal.SIGINT)
            deadline = time.monotonic() + _INTERRUPT_SECONDS
            while time.monotonic() < deadline:
                self._check_open()
                if not link.pump(reply, _TICK_SECONDS) or reply.complete:
                    link.job.signal(signal.SIGURG, "command")
                    return True
                if reply.missed_interrupt:  # It came before the cell had begun.
                    reply.missed_interrupt = False
                    time.sleep(0.005)
                    link.job.signal(signal.SIGINT)
        return False

    def _abandon(self, link: KernelLink, reply: Reply) -> None:
        """The caller is leaving, on an exception of its own. Stops the cell that it leaves."""
        if self._link is not link or self._closed:
            return
        for stream in reply.streams:
            stream.callback = None
        try:
            loss = self._settle(link, reply, interrupt=not reply.complete)
        except BaseException as error:
            self._unreported = ("uninterruptible", "a cell was given up")
            self._discard()
            if not isinstance(error, SandboxError):
                raise
        else:
            self._unreported = loss or self._unreported

    def _bury(self, link: KernelLink, reply: Reply) -> Ending:
        try:
            ending = link.job.wait(_START_SECONDS)
            if ending is None:
                raise SandboxError("the sandbox's supervisor does not answer", "timeout")
            link.drain(reply)
            if ending.status in WHOLE_SANDBOX_LIMITS:  # The kernel has none of its own.
                raise LimitReached(ending.status, *(stream.text() for stream in reply.streams))
            if ending.signal == signal.SIGKILL:
                self._control.request("info", "info")  # Raises if the whole sandbox has gone.
            return ending
        finally:
            self._discard()


def _explain(ending: Ending) -> tuple[Restart, str]:
    if ending.status == "memory":
        return "memory", "the sandbox ran out of memory"
    if ending.status == "output":
        return "output", "the output limit was reached"
    if ending.signal is not None:
        names = {number.value: number.name for number in signal.Signals}
        return "crash", f"Python was ended by {names.get(ending.signal, ending.signal)}"
    if ending.exit_code == wire.LOST_DESCRIPTORS_EXIT:
        return "descriptors", "the code closed the interpreter's own descriptors"
    return "exit", f"Python exited with status {ending.exit_code}"


def _recorded_status(cell: Cell) -> str:
    if cell.restarted == "memory" and cell.error and cell.error.name == "MemoryError":
        return "memory"
    return {"timeout": "timeout", "interrupted": "signaled"}.get(cell.status, "exited")


def _error(fields: Mapping[str, bytes]) -> CellError | None:
    if "name" not in fields:
        return None
    parts = (fields.get(name, b"") for name in ("name", "value", "traceback"))
    return CellError(*(part.decode(errors="replace") for part in parts))


def _make_cell(
    reply: Reply, status: Status, timeout: float | None, loss: tuple[Restart, str] | None
) -> Cell:
    fields = reply.fields
    error = _error(fields)
    if fields and not error:
        reply.results.append(RichValue(fields, is_main=True))
    if loss or status != "ok":
        error = _stopped(status, timeout, loss, error)
    stdout, stderr = reply.streams
    out, err = stdout.text(), stderr.text()
    if reply.dropped_results:
        err += f"[hutch: {reply.dropped_results} results cut]\n"
    return Cell(
        out,
        err,
        reply.results,
        error,
        "error" if error and status == "ok" else status,
        loss[0] if loss else None,
        bool(stdout.cut or stderr.cut or reply.dropped_results),
    )


def _stopped(
    status: Status,
    timeout: float | None,
    loss: tuple[Restart, str] | None,
    raised: CellError | None,
) -> CellError:
    """The error of a cell that did not end of its own accord, with the line where it was."""
    if status == "timeout":
        name, facts = "TimeoutError", [f"the cell ran past its timeout of {timeout:g} s"]
    elif status == "interrupted":
        name, facts = "KeyboardInterrupt", ["the cell was interrupted"]
    else:
        name, facts = "MemoryError" if loss and loss[0] == "memory" else "InterpreterExit", []
    value = "; ".join(facts + ([loss[1], _LOST] if loss else ["variables are kept"]))
    where = raised.traceback.removesuffix("KeyboardInterrupt\n") if raised else ""
    return CellError(name, value, where and f"{where}{name}: {value}\n")
