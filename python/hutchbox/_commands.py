"""Runs commands in a sandbox: feeds their input, and streams and keeps a bounded part of their
output. One loop does it all, in the caller's thread or, for a background command, in its own.
"""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import io
import math
import os
import select
import signal
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple

from . import _cancel
from ._connection import deadline_after, poll
from ._control import Control, Ending, Job
from ._errors import SandboxError
from ._pipes import Pipe, null_device

OUTPUT_LIMIT = 1 << 20
_CHUNK = 1 << 16
_TIMEOUT_STATUS = 124
_START_FAILURES = {
    "not_executable": Ending("exited", 126, None),
    "not_found": Ending("exited", 127, None),
    "refused": Ending("refused", 126, None),
}

StrPath = str | os.PathLike[str]
CommandLine = str | Sequence[StrPath]
Input = str | bytes | IO[bytes]
Listener = Callable[[str], object]


class Completed(NamedTuple):
    """A command that has ended.

    `status` is exited, signaled, timeout, cpu_time, memory, output, disk or refused. `exit_code`
    is as of `hutch run`: the command's own, 128 + `signal`, 124 after a timeout, 126 or 127.
    """

    stdout: str
    stderr: str
    exit_code: int
    status: str
    signal: int | None = None
    truncated: bool = False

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


class _Capture:
    """Keeps the start and the end of a stream, and passes all of it to a listener."""

    def __init__(self, limit: int, listener: Listener | None) -> None:
        self._head_room = limit // 2
        self._tail_room = limit - self._head_room
        self._head = bytearray()
        self._tail = bytearray()
        self._listener = listener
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
        if self._listener and (text := self._decoder.decode(data, last)):
            self._listener(text)

    def text(self) -> str:
        with self._lock:
            mark = f"\n[hutch: {self.cut} bytes cut]\n".encode() if self.cut else b""
            return (self._head + mark + self._tail).decode(errors="replace")


class _Execution:
    """One command, from its start until its descriptors are closed."""

    def __init__(self, control: Control, request: Request, *, interactive: bool) -> None:
        if request.output_limit < 0:
            raise ValueError("output_limit can't be negative")
        # A background command that nobody holds must not keep its sandbox from being collected.
        self._control = weakref.ref(control)
        self._source = _as_stream(request.stdin)
        self._unsent = b""
        self._writing = threading.Lock()
        self._input: Pipe | None = None
        self._outputs: list[Pipe] = []
        self._start_failure = Ending("exited", 0, None)
        self.stdout = _Capture(request.output_limit, request.on_stdout)
        self.stderr = _Capture(request.output_limit, request.on_stderr)
        self.job: Job | None = None
        try:
            self._start(control, request, interactive)
        except BaseException:
            self._close()
            raise

    def _start(self, control: Control, request: Request, interactive: bool) -> None:
        if interactive or self._source is not None:
            self._input = Pipe(to_command=True)
        self._outputs.extend(Pipe(to_command=False) for _ in range(2))
        with null_device() as null:
            stdin = self._input.theirs if self._input else null
            fds = [stdin.fileno(), *(pipe.theirs.fileno() for pipe in self._outputs)]
            try:
                self.job = _start_job(control, request, fds)
            except SandboxError as error:
                if error.kind not in _START_FAILURES:
                    raise
                self._start_failure = _START_FAILURES[error.kind]
                self.stderr.add(f"hutch: {error}\n".encode(errors="replace"))
        for pipe in self._outputs:
            pipe.theirs.close()

    def finish(self) -> Completed:
        """Serves the command to its end. If anything raises, the command is ended."""
        try:
            if self.job is None:
                ending = self._start_failure
            else:
                with _cancel.ended_by(self.job.kill):
                    ending = self._serve(self.job)
                control = self._control()
                if ending.status == "signaled" and (control is None or control.refusing):
                    raise SandboxError("the sandbox was closed while the command ran", "ended")
                self._read_the_rest()
        finally:
            self._close()
        if ending.status == "timeout":
            code = _TIMEOUT_STATUS
        elif ending.status in ("exited", "refused") and ending.exit_code is not None:
            code = ending.exit_code
        else:
            code = 128 + (ending.signal or signal.SIGKILL)
        cut = bool(self.stdout.cut or self.stderr.cut)
        texts = self.stdout.text(), self.stderr.text()
        return Completed(*texts, code, ending.status, ending.signal, cut)

    def _serve(self, job: Job) -> Ending:
        streams = {
            pipe.ours.fileno(): (pipe, capture)
            for pipe, capture in zip(self._outputs, (self.stdout, self.stderr), strict=True)
        }
        events = dict.fromkeys([job.fileno(), *streams], select.POLLIN)
        if self._input and self._source is not None:
            events[self._input.ours.fileno()] = select.POLLOUT
        while True:
            for fd in poll(events, None):
                if fd in streams:
                    pipe, capture = streams[fd]
                    if data := pipe.read():
                        capture.add(data)
                    elif data is not None:
                        del events[fd]
                elif fd == job.fileno():
                    if ending := job.wait(0):
                        return ending
                elif not self._feed():
                    del events[fd]

    def _feed(self) -> bool:
        """Whether there may be more to send."""
        assert self._input
        assert self._source is not None
        self._unsent = self._unsent or self._source.read(_CHUNK)
        if not self._unsent:
            self._input.close()
            return False
        self._unsent = self._unsent[self._input.write(self._unsent) :]
        return True

    def _read_the_rest(self) -> None:
        """One read empties a pipe. More could go on for ever, if a process was left to write."""
        for pipe, capture in zip(self._outputs, (self.stdout, self.stderr), strict=True):
            capacity = fcntl.fcntl(pipe.ours, fcntl.F_GETPIPE_SZ)
            capture.add(pipe.read(capacity) or b"", last=True)
        events = {pipe.ours.fileno(): select.POLLIN for pipe in self._outputs}
        states = poll(events, deadline_after(0))
        held = [fd for fd in events if not states.get(fd, 0) & select.POLLHUP]
        if held and (control := self._control()):
            _discard_inside(control, held)

    def write(self, data: bytes, timeout: float | None) -> None:
        if self._source is not None:
            raise ValueError("this command reads the stdin= that it was started with")
        deadline = deadline_after(timeout)
        rest = memoryview(data)
        while rest:
            _cancel.check()
            with self._writing:
                if not self._input or self._input.ours.closed:
                    raise SandboxError("the command's input is closed, or it has ended", "ended")
                rest = rest[self._input.write(rest) :]
                fd = self._input.ours.fileno()
            if rest and deadline is not None and time.monotonic() > deadline:
                raise TimeoutError(f"the command did not read its input within {timeout} s")
            if rest:
                # Closing a descriptor does not wake those who poll it, so look again soon.
                poll({fd: select.POLLOUT}, deadline_after(0.05))

    def close_input(self) -> None:
        with self._writing:
            if self._input and self._source is None:
                self._input.close()

    def _close(self) -> None:
        if self.job:
            self.job.close()
        with self._writing:
            for pipe in filter(None, (self._input, *self._outputs)):
                pipe.close()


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

    def write(self, data: str | bytes, *, timeout: float | None = None) -> None:
        """Sends to standard input, and waits while the command is behind in reading."""
        self._execution.write(data.encode() if isinstance(data, str) else data, timeout)

    def close_stdin(self) -> None:
        self._execution.close_input()

    def signal(self, number: int) -> None:
        """Signals the command's process group."""
        if self._execution.job:
            self._execution.job.signal(number)

    def kill(self) -> None:
        """Ends the command and all that it started. `wait` tells when that is done."""
        if self._execution.job:
            self._execution.job.kill()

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


def _start_job(control: Control, request: Request, fds: Sequence[int]) -> Job:
    cwd = None if request.cwd is None else os.fspath(request.cwd)
    if cwd and cwd.partition("/")[0] == "~":
        cwd = control.info["home"] + cwd[1:]

    def start(*argv: str) -> Job:
        return control.start(
            argv, fds, env=request.env, cwd=cwd, timeout=request.timeout, internal=request.internal
        )

    if not isinstance(request.command, str):
        return start(*(os.fspath(word) for word in request.command))
    try:
        return start("/bin/bash", "-c", request.command)
    except SandboxError as error:
        if error.kind != "not_found":
            raise
    return start("/bin/sh", "-c", request.command)


def _discard_inside(control: Control, pipes: Sequence[int]) -> None:
    """Leaves a reader inside for the output of what a command left running, such as `server &`.

    With no reader, its next line of log would kill it. One on the host would spend the host's CPU.
    """
    script = "".join(f"/bin/cat <&{3 + index} & " for index in range(len(pipes)))
    for fd in pipes:
        os.set_blocking(fd, True)
    with contextlib.suppress(SandboxError), null_device() as null:
        job = control.start(
            ["/bin/sh", "-c", script], [*[null.fileno()] * 3, *pipes], timeout=5, internal=True
        )
        with contextlib.closing(job):
            job.wait()
