"""The client of one of the supervisor's notebooks, which runs the cells and gives them turns.

It takes no lock and keeps nothing that matters, so an exception may strike at any line. The call
then hangs up, and the supervisor puts the rest in order.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any

from . import _cancel, _tracing
from ._cell import Cell, CellError, RichValue
from ._commands import OUTPUT_LIMIT, Listener, _Capture
from ._connection import Connection
from ._control import Control
from ._errors import LimitReached, SandboxError
from ._marks import Mark, number_in

MAX_CODE = 64 << 20
# A small cell takes less time than falling asleep and being woken from another core.
_STAY_AWAKE_SECONDS = 0.0003
# The modules on the way to the first result.
_COMPILED = ("kernel", "kernel_wire")


@functools.cache
def _bytecode() -> bytes:
    modules = {}
    for name in _COMPILED:
        path = os.path.join(os.path.dirname(__file__), "_inside", f"{name}.py")
        modules[f"_hutch.{name}"] = marshal.dumps(SourceFileLoader(name, path).get_code(name))
    return marshal.dumps(modules, 4)


class RunningCell:
    """One cell, from its request to its last reply."""

    def __init__(
        self,
        connection: Connection,
        timeout: float,
        listeners: Mapping[str, Listener | None],
        output_limit: int,
    ) -> None:
        self._connection = connection
        self._timeout = timeout
        self._listeners = listeners
        self._output_limit = output_limit
        self._deadline = math.inf
        self._captures: dict[str, _Capture] = {}
        self._results: list[RichValue] = []
        self.interrupted = False

    @property
    def stopping(self) -> bool:
        """Whether it is past its timeout, or was interrupted by this client."""
        return self.interrupted or time.monotonic() >= self._deadline

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """The time spent in the block is added to its timeout."""
        began = time.monotonic()
        self._connection.send("pause_timeout")
        try:
            yield
        finally:
            self._deadline += time.monotonic() - began
            self._connection.send("resume_timeout")

    def cancel(self) -> None:
        self.interrupted = True
        with contextlib.suppress(SandboxError):
            self._connection.send("cancel")

    def finish(self, may_be_quick: bool) -> Cell:
        awake_until = time.monotonic() + _STAY_AWAKE_SECONDS * may_be_quick
        while True:
            # Joined, so that a slow listener falls behind by one call and not by one for each line.
            output: dict[str, list[bytes]] = {}
            for message in self._connection.receive_all(awake_until):
                event = message["event"]
                if event == "output":
                    output.setdefault(message["stream"], []).append(message.get("bytes", b""))
                elif event == "result":
                    self._results.append(_rich_value(message))
                elif event == "cell_started":
                    self._deadline = time.monotonic() + self._timeout
                    self.interrupted = False  # That was meant for the cell before.
                elif event == "cell_timed_out":  # The supervisor's clock began before ours.
                    self._deadline = -math.inf
            for stream, parts in output.items():
                if stream not in self._captures:
                    self._captures[stream] = _Capture(self._output_limit, self._listeners[stream])
                self._captures[stream].add(b"".join(parts))
            if event == "cell_done":
                return self._as_cell(message)
            if event == "limit_reached":
                raise LimitReached(message["status"], self._text("stdout"), self._text("stderr"))

    def _text(self, stream: str) -> str:
        if (capture := self._captures.get(stream)) is None:
            return ""
        capture.add(b"", last=True)
        return capture.text()

    def _as_cell(self, done: Mapping[str, Any]) -> Cell:
        error = done["error"]
        return Cell(
            self._text("stdout"),
            self._text("stderr"),
            self._results,
            error and CellError(error["name"], error["value"], error["traceback"]),
            done["status"],
            done["restarted"],
            done["truncated"] or any(capture.cut for capture in self._captures.values()),
        )


class Notebook:
    """Any thread may use it. With `shares_bytecode`, an interpreter like this one starts sooner."""

    def __init__(self, control: Control, name: str = "", *, shares_bytecode: bool = False) -> None:
        self._control = control
        self.name = name
        self._fields = {"notebook": name} if name else {}
        self._bytecode_is_due = shares_bytecode
        # By the thread that waits for each.
        self._cells: dict[int, RunningCell] = {}

    @property
    def calling_back(self) -> RunningCell:
        """For a listener: the cell whose output it is given."""
        return self._cells[threading.get_ident()]

    def describe(self, **settings: object) -> dict[str, Any]:
        """Its `python`, and whether that is `running`. The settings are those of the protocol."""
        return self._in_turn("notebook", "notebook", **self._fields, **settings)

    def start(self) -> None:
        """Starts the interpreter, and waits until it has imported `preload`."""
        self.describe(start=True, **self._bytecode_fields())

    def _bytecode_fields(self) -> dict[str, Any]:
        is_due, self._bytecode_is_due = self._bytecode_is_due, False
        return {"bytecode": sys.version, "bytes": _bytecode()} if is_due else {}

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        env: Mapping[str, str] | None = None,
        exit: bool = False,
        output_limit: int = OUTPUT_LIMIT,
    ) -> Cell:
        """`env` holds for this cell alone. With `exit`, the cell is a whole program."""
        if not isinstance(code, str):
            raise TypeError(f"a cell's code is a str, not {type(code).__name__}")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"a cell's timeout is a positive number of seconds, not {timeout!r}")
        source = code.encode(errors="surrogatepass")
        if len(source) > MAX_CODE:
            raise SandboxError("a cell's code exceeds 64 MiB; put data in a file", "invalid_input")
        seconds = math.inf if timeout is None else float(timeout)
        fields: dict[str, Any] = {**self._fields, **_tracing.request_fields(), "bytes": source}
        if seconds < sys.maxsize:
            fields["timeout"] = seconds
        if env:
            fields["env"] = dict(env)
        if exit:
            fields["exit"] = True
        self.check_not_called_back()
        _cancel.check()
        thread, connection = threading.get_ident(), self._control.borrow()
        try:
            listeners = {"stdout": on_stdout, "stderr": on_stderr}
            running = self._cells[thread] = RunningCell(
                connection, seconds, listeners, output_limit
            )
            if self._bytecode_is_due:
                connection.send("notebook", (), **self._fields, **self._bytecode_fields())
            connection.send("run_cell", (), **fields)
            with _cancel.ended_by(running.cancel):
                cell = running.finish(may_be_quick=not exit)
        except BaseException as error:
            connection.give_up()
            if type(error) is SandboxError and error.kind == "ended":
                self._control._connect().close()  # This tells how the sandbox has ended.
            raise
        finally:
            self._cells.pop(thread, None)
        self._control.give_back(connection)
        if cell.restarted and self._control.refusing:
            raise SandboxError("the sandbox was closed while the cell ran", "ended")
        return cell

    def interrupt(self) -> None:
        for cell in list(self._cells.values()):
            cell.interrupted = True
        try:
            self._control.request("interrupt", "noted", **self._fields)
        except SandboxError as error:
            if error.kind != "ended":
                raise

    def restart(self, *, remove: bool = False) -> None:
        """Drops the variables, and keeps the files and the marks."""
        self._in_turn("restart", "noted", remove=remove, **self._fields)

    def snapshot(self, variables: bool) -> Mark:
        key = os.urandom(12).hex()
        try:
            reply = self._in_turn(
                "snapshot", "snapshot", variables=bool(variables), key=key, **self._fields
            )
            return Mark(self._control.info["id"], reply["mark"], variables)
        except SandboxError:
            raise
        except BaseException:
            # It may have been made, and nobody would know its number.
            with contextlib.suppress(SandboxError):
                self._control.work("forget", "forgotten", key=key)
            raise

    def rollback(self, mark: Mark | str) -> list[str]:
        """Returns warnings."""
        number = number_in(self._control.info["id"], mark)
        return list(self._in_turn("rollback", "rolled_back", mark=number)["warnings"])

    def forget(self, mark: Mark | str) -> None:
        number = number_in(self._control.info["id"], mark)
        self.check_not_called_back()
        try:
            self._in_turn("forget", "forgotten", mark=number)
        except SandboxError as error:
            if error.kind != "invalid_input":  # That says it is forgotten already.
                raise

    def check_not_called_back(self) -> None:
        """What waits for the running cell would wait for ever in that cell's listener."""
        if threading.get_ident() in self._cells:
            why = "a cell's callback can't run another cell, or anything that waits for this one"
            raise SandboxError(why, "invalid_input")

    def _in_turn(self, op: str, reply: str, **fields: object) -> dict[str, Any]:
        self.check_not_called_back()
        _cancel.check()
        with contextlib.closing(self._control._connect()) as connection:
            connection.send(op, (), **fields)
            return connection.expect_verdict(reply)


def _rich_value(message: Mapping[str, Any]) -> RichValue:
    content, forms, start = message.get("bytes", b""), {}, 0
    for media_type, size in message["forms"]:
        forms[media_type] = content[start : start + size]
        start += size
    return RichValue(forms, message["main"])
