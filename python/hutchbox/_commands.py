"""Runs commands in a sandbox: feeds their input, and streams and keeps a bounded part of their
output. One loop does it all, in the caller's thread or, for a background command, in its own.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import math
import os
import select
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from . import _cancel, _tracing
from ._connection import TICK_SECONDS, Connection, deadline_after, poll
from ._control import Control
from ._errors import SandboxError

OUTPUT_LIMIT = 1 << 20
_CHUNK = 1 << 17
# With less than 1 MiB of input on its way, the supervisor still hears a kill.
_WINDOW = 1 << 19
_TERMINAL_SIZE = (24, 80)
_TIMEOUT_STATUS = 124
_START_FAILURES = {
    "not_executable": {"status": "exited", "exit_code": 126},
    "not_found": {"status": "exited", "exit_code": 127},
    "refused": {"status": "refused", "exit_code": 126},
}

StrPath = str | os.PathLike[str]
CommandLine = str | Sequence[StrPath]
Input = str | bytes | IO[bytes]
Listener = Callable[[str], object]
BytesListener = Callable[[bytes], object]
# Whether to run on a terminal, or that terminal's rows and columns.
Pty = bool | tuple[int, int]


class _Fields(NamedTuple):
    stdout: str
    stderr: str
    exit_code: int
    status: str
    signal: int | None = None
    truncated: bool = False


class Completed(_Fields):
    """A command that has ended.

    `status` is exited, signaled, timeout, cpu_time, memory, output, disk or refused. `exit_code`
    is as of `hutch run`: the command's own, 128 + `signal`, 124 after a timeout, 126 or 127.
    """

    # These are no fields, so that it unpacks and compares as the tuple that it has always been.
    _exact: tuple[bytes, bytes] | None = None

    @property
    def stdout_bytes(self) -> bytes:
        """The output as it was written, and cut as `stdout` is."""
        return self._exact[0] if self._exact else self.stdout.encode()

    @property
    def stderr_bytes(self) -> bytes:
        return self._exact[1] if self._exact else self.stderr.encode()

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


class Request(NamedTuple):
    command: CommandLine
    stdin: Input | None
    env: Mapping[str, str]
    cwd: StrPath | None
    timeout: float | None
    on_stdout: Listener | None
    on_stderr: Listener | None
    output_limit: int
    internal: bool = False
    pty: Pty = False
    on_stdout_bytes: BytesListener | None = None
    on_stderr_bytes: BytesListener | None = None
    pip_layer: bool = False
    shared: str | None = None
    user: str | None = None


class _Capture:
    """Keeps the start and the end of a stream, and passes all of it to its listeners."""

    def __init__(
        self, limit: int, listener: Listener | None, raw: BytesListener | None = None
    ) -> None:
        self._head_room = limit // 2
        self._tail_room = limit - self._head_room
        self._head = bytearray()
        self._tail = bytearray()
        self._listener = listener
        self._raw_listener = raw
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = threading.Lock()
        self.cut = 0

    def add(self, data: bytes, *, last: bool = False) -> None:
        with self._lock:
            room = self._head_room - len(self._head)
            self._head += data[:room]
            self._tail += data[room:]
            if (excess := len(self._tail) - self._tail_room) > 0:
                del self._tail[:excess]
                self.cut += excess
        if self._raw_listener and data:
            self._raw_listener(data)
        if self._listener and (text := self._decoder.decode(data, last)):
            self._listener(text)

    def kept(self) -> bytes:
        with self._lock:
            mark = f"\n[hutch: {self.cut} bytes cut]\n".encode() if self.cut else b""
            return b"".join((self._head, mark, self._tail))

    def text(self) -> str:
        return self.kept().decode(errors="replace")


class _Execution:
    """One command, from its start until its connection is closed."""

    def __init__(self, control: Control, request: Request, *, interactive: bool) -> None:
        if request.output_limit < 0:
            raise ValueError("output_limit can't be negative")
        # A background command that nobody holds must not keep its sandbox from being collected.
        self._control = weakref.ref(control)
        self._source = _as_stream(request.stdin)
        self._takes_input = interactive or self._source is not None
        self._untaken = 0
        self._room = threading.Condition()
        self._serving: threading.Thread | None = None
        self._connection: Connection | None = None
        self._ending: Mapping[str, Any] = {}
        self.has_terminal = bool(request.pty)
        self.stdout = _Capture(request.output_limit, request.on_stdout, request.on_stdout_bytes)
        self.stderr = _Capture(request.output_limit, request.on_stderr, request.on_stderr_bytes)
        try:
            self._connection = _start(control, request, self._takes_input)
        except SandboxError as error:
            if error.kind not in _START_FAILURES:
                raise
            self._ending, self._takes_input = _START_FAILURES[error.kind], False
            self.stderr.add(f"hutch: {error}\n".encode(errors="replace"))

    def finish(self) -> Completed:
        """Serves the command to its end. If anything raises, the command is ended."""
        if self._connection:
            with contextlib.closing(self._connection):
                try:
                    with _cancel.ended_by(lambda: self.send("kill")):
                        self._serve(self._connection)
                finally:
                    self._takes_input = False
        status, code, number = map(self._ending.get, ("status", "exit_code", "signal"))
        control = self._control()
        if status == "signaled" and (control is None or control.refusing):
            raise SandboxError("the sandbox was closed while the command ran", "ended")
        if status == "timeout":
            code = _TIMEOUT_STATUS
        elif status not in ("exited", "refused") or code is None:
            code = 128 + (number or signal.SIGKILL)
        for capture in (self.stdout, self.stderr):
            capture.add(b"", last=True)
        exact = self.stdout.kept(), self.stderr.kept()
        out, err = (data.decode(errors="replace") for data in exact)
        cut = bool(self.stdout.cut or self.stderr.cut)
        done = Completed(out, err, code, str(status), number, cut)
        # Most output is UTF-8, and need not be kept twice.
        if "\ufffd" in out or "\ufffd" in err:
            done._exact = exact
        return done

    def _serve(self, connection: Connection) -> None:
        self._serving = threading.current_thread()
        while not self._ending:
            while self._source is not None and self._takes_input and self._has_room():
                if data := self._source.read(_CHUNK):
                    self._untaken += len(data)
                    self.send("input", bytes=bytes(data))
                else:
                    self._takes_input = False
                    self.send("close_input")
            message = connection.receive(None) or {}
            if message["event"] == "output":
                capture = self.stdout if message["stream"] == "stdout" else self.stderr
                capture.add(message["bytes"])
            elif message["event"] == "taken":
                with self._room:
                    self._untaken -= message["size"]
                    self._room.notify_all()
            elif message["event"] == "ended":
                self._ending = message

    def _has_room(self) -> bool:
        return self._untaken < _WINDOW

    def _can_send(self) -> bool:
        assert self._connection
        return bool(poll({self._connection.fileno(): select.POLLOUT}, deadline_after(TICK_SECONDS)))

    def send(self, op: str, **fields: object) -> None:
        """Does nothing once the command has ended."""
        if self._connection:
            try:
                self._connection.send(op, (), **fields)
            except SandboxError:
                pass
            except BaseException:
                # After half a message no kill would be heard, so this ends the command.
                self._connection.hang_up(socket.SHUT_WR)
                raise

    def write(self, data: bytes, timeout: float | None) -> None:
        if self._source is not None:
            raise ValueError("this command reads the stdin= that it was started with")
        deadline = deadline_after(timeout)
        # A callback can't wait for news that its own thread would have to read.
        is_callback = threading.current_thread() is self._serving
        has_room = self._can_send if is_callback else self._has_room
        rest = memoryview(data).cast("B")
        while rest:
            _cancel.check()
            with self._room:
                if not self._takes_input:
                    raise SandboxError("the command's input is closed, or it has ended", "ended")
                if has_room():
                    piece, rest = bytes(rest[:_CHUNK]), rest[_CHUNK:]
                    self._untaken += len(piece)
                    self.send("input", bytes=piece)
                elif deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError(f"the command did not read its input within {timeout} s")
                else:
                    self._room.wait(TICK_SECONDS)

    def close_input(self) -> None:
        with self._room:
            if self._takes_input and self._source is None:
                self._takes_input = False
                self.send("close_input")


class Process:
    """A command that runs in the background. Leaving a `with` block kills it."""

    def __init__(self, control: Control, request: Request) -> None:
        self._keeps_alive = control
        self._execution = _Execution(control, request, interactive=True)
        self._outcome: list[Completed | BaseException] = []
        self._done = threading.Event()
        arguments = (self._execution, self._outcome, self._done)
        threading.Thread(target=_finish, args=arguments, name="hutch-command", daemon=True).start()

    @property
    def running(self) -> bool:
        return not self._done.is_set()

    @property
    def stdout(self) -> str:
        """The output so far."""
        return self._execution.stdout.text()

    @property
    def stderr(self) -> str:
        return self._execution.stderr.text()

    @property
    def stdout_bytes(self) -> bytes:
        return self._execution.stdout.kept()

    @property
    def stderr_bytes(self) -> bytes:
        return self._execution.stderr.kept()

    def resize(self, *, rows: int, columns: int) -> None:
        """Changes the size of the command's terminal."""
        if not self._execution.has_terminal:
            raise ValueError("this command has no terminal; start it with pty=True")
        self._execution.send("resize", **_size(rows, columns))

    def write(self, data: str | bytes, *, timeout: float | None = None) -> None:
        """Sends to standard input, and waits while the command is behind in reading."""
        self._execution.write(data.encode() if isinstance(data, str) else data, timeout)

    def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        self._execution.close_input()

    def signal(self, number: int) -> None:
        """Signals the command's process group."""
        self._execution.send("signal", signal=int(number), target="group")

    def kill(self) -> None:
        """Ends the command and all that it started. `wait` tells when that is done."""
        self._execution.send("kill")

    def wait(self, timeout: float | None = None) -> Completed:
        """Raises TimeoutError, and leaves the command running, if `timeout` passes first."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._done.wait(min(deadline - time.monotonic(), 0.1)):
            _cancel.check()
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the command still runs after {timeout} s")
        if isinstance(outcome := self._outcome[0], BaseException):
            raise outcome
        return outcome

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._done.wait()


def run(control: Control, request: Request) -> Completed:
    return _Execution(control, request, interactive=False).finish()


def _finish(
    execution: _Execution, outcome: list[Completed | BaseException], done: threading.Event
) -> None:
    try:
        outcome.append(execution.finish())
    except BaseException as error:
        outcome.append(error)
    done.set()


def _as_stream(stdin: Input | None) -> IO[bytes] | None:
    if isinstance(stdin, str):
        return io.BytesIO(stdin.encode())
    if isinstance(stdin, bytes | bytearray | memoryview):
        return io.BytesIO(stdin)
    if stdin is not None and (isinstance(stdin, io.TextIOBase) or not hasattr(stdin, "read")):
        raise TypeError(f"stdin takes text, bytes or a binary file, not {type(stdin).__name__}")
    return stdin


def _size(rows: int, columns: int) -> dict[str, int]:
    if not all(type(it) is int and 0 < it < 1 << 16 for it in (rows, columns)):
        raise ValueError(f"a terminal has 1 to 65535 rows and columns, not {rows!r} by {columns!r}")
    return {"rows": rows, "columns": columns}


def _start(control: Control, request: Request, has_input: bool) -> Connection:
    cwd = None if request.cwd is None else os.fspath(request.cwd)
    if cwd and cwd.partition("/")[0] == "~":
        cwd = control.home(request.user) + cwd[1:]
    size = _TERMINAL_SIZE if request.pty is True else request.pty
    given: dict[str, object] = {
        "env": dict(request.env) or None,
        "cwd": cwd,
        "timeout": None if request.timeout == math.inf else request.timeout,
        "terminal": _size(*size) if size else None,
        "more": has_input or None,
        "internal": request.internal or None,
        "pip_layer": request.pip_layer or None,
        "shared": request.shared,
        "user": request.user,
    }
    fields = {key: value for key, value in given.items() if value is not None}
    if control.watched:
        fields |= _tracing.request_fields()

    def start(*argv: str) -> Connection:
        connection = control._connect()
        try:
            connection.send("exec", (), argv=argv, **fields)
            connection.expect_verdict("started")
        except BaseException:
            connection.close()
            raise
        return connection

    if not isinstance(request.command, str):
        return start(*(os.fspath(word) for word in request.command))
    try:
        return start("/bin/bash", "-c", request.command)
    except SandboxError as error:
        if error.kind != "not_found":
            raise
    return start("/bin/sh", "-c", request.command)
