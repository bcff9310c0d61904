"""One kernel process, and the pipes to it (the format is in _inside/kernel_wire.py).

Nothing here blocks on the kernel, and whatever it sends is bounded and only ever taken as bytes.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import marshal
import os
import select
import signal
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader

from ._cell import RichValue
from ._control import Control
from ._errors import SandboxError
from ._inside import kernel_wire as wire

MAX_OUTPUT = 1 << 20
MAX_RESULTS = 1000
MAX_RESULT_BYTES = 64 << 20
_READ_SIZE = 1 << 16
_STAY_AWAKE_SECONDS = 0.0003
_MODULES = (
    *("", "_wire", "_errors", "_await", "_rich", "_pyplot", "_magic", "_magic_code", "_display"),
    *("_ipython", "_fallback", "_libraries"),
)
# Sent only when they are needed, to keep them off the path to the first result.
_MARK_MODULES = ("_marks", "_holdings")
_ENDING_SECONDS = 10.0

OTHER_VERSION_EXIT = 118

Callback = Callable[[str], object]


@functools.cache
def _boot_code() -> str:
    """Reads the kernel's modules from standard input, and serves them as the package `_hutch`."""
    with open(os.path.join(os.path.dirname(wire.__file__), "kernel_boot.txt"), "rb") as file:
        return file.read().decode()


@functools.cache
def _modules(compiled: bool, for_marks: bool = False) -> dict[str, bytes]:
    modules = {"_hutch": b""}
    for name in _MARK_MODULES if for_marks else _MODULES:
        path = os.path.join(os.path.dirname(wire.__file__), f"kernel{name}.py")
        loader = SourceFileLoader(name, path)
        content = marshal.dumps(loader.get_code(name)) if compiled else loader.get_data(path)
        modules[f"_hutch.kernel{name}"] = content
    return modules


def marks_request(compiled: bool, request: str, address: str) -> bytes:
    body = marshal.dumps((_modules(compiled, True), request, address), 4)
    return wire.MARKS + len(body).to_bytes(4, "little") + body


class Capture:
    """One stream of one cell. It keeps the start and the end; the callback gets everything."""

    def __init__(self, callback: Callback | None = None) -> None:
        self.callback = callback
        self.cut = 0
        self._kept = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if callback else None

    def add(self, data: bytes, final: bool = False) -> None:
        self._kept += data
        if len(self._kept) > 2 * MAX_OUTPUT:
            self._trim()
        if self.callback and self._decoder and (text := self._decoder.decode(data, final)):
            self.callback(text)

    def _trim(self) -> None:
        self.cut += len(self._kept) - MAX_OUTPUT
        del self._kept[MAX_OUTPUT // 2 : -MAX_OUTPUT // 2]

    def text(self) -> str:
        self.add(b"", final=True)
        if len(self._kept) > MAX_OUTPUT:
            self._trim()
        if self.cut:
            self._kept[MAX_OUTPUT // 2 : MAX_OUTPUT // 2] = b"\n[hutch: %d bytes cut]\n" % self.cut
        return self._kept.decode(errors="replace")


class Reply:
    """All that arrives for one request."""

    def __init__(self, on_stdout: Callback | None = None, on_stderr: Callback | None = None):
        self.streams = (Capture(on_stdout), Capture(on_stderr))
        self.results: list[RichValue] = []
        self.dropped_results = 0
        self.missed_interrupt = False
        self.endings: list[bytes | None] = [None, None]
        self._room = MAX_RESULT_BYTES

    @property
    def complete(self) -> bool:
        return None not in self.endings

    @property
    def fields(self) -> dict[str, bytes]:
        return wire.unpack(self.endings[1] or b"")

    def take_output(self, earlier: Reply) -> None:
        for ours, theirs in zip(self.streams, earlier.streams, strict=True):
            ours.add(theirs.text().encode())

    def take(self, stream: int, kind: int, message: bytes) -> None:
        if kind == wire.DONE:
            self.endings[stream] = message
        elif kind == wire.MISSED_INTERRUPT:
            self.missed_interrupt = True
        elif len(self.results) < MAX_RESULTS and len(message) <= self._room:
            self._room -= len(message)
            self.results.append(RichValue(wire.unpack(message)))
        else:
            self.dropped_results += 1


class _Stream:
    """Parts one pipe's bytes into output and messages."""

    def __init__(self, index: int, fd: int, mark: bytes) -> None:
        self.index = index
        self.fd = fd
        self.open = True
        self.unread = b""
        self._mark = mark
        self._message: bytearray | None = None

    def read(self) -> bool:
        try:
            chunk = os.read(self.fd, _READ_SIZE)
        except BlockingIOError:
            return False
        self.unread += chunk
        self.open = bool(chunk)
        return self.open

    def deliver(self, reply: Reply) -> None:
        """Stops at the reply's end: what follows belongs to the next."""
        data, at, output = self.unread, 0, []
        while at < len(data) and reply.endings[self.index] is None:
            start = data.find(self._mark, at)
            if start < 0:
                # The mark's first byte is in no UTF-8 text, so text is never held back.
                start = data.rfind(self._mark[:1], max(at, len(data) - wire.MARK_SIZE))
                if start < 0 or not self._mark.startswith(data[start:]):
                    start = len(data)
            if start > at:
                output.append(data[at:start])
            at, body = start, start + wire.FRAME_HEADER
            end = body + int.from_bytes(data[body - 2 : body], "little")
            if end > len(data):
                break
            at = end
            self._take_frame(reply, data[body - 4], data[body - 3], data[body:end])
        self.unread = data[at:]
        if output:
            reply.streams[self.index].add(b"".join(output))

    def _take_frame(self, reply: Reply, kind: int, flags: int, part: bytes) -> None:
        if flags == wire.FIRST | wire.LAST:  # It may come from a signal handler, amid another.
            reply.take(self.index, kind, part)
            return
        if flags & wire.FIRST:
            self._message = bytearray()
        if self._message is not None:
            self._message += part[: wire.MAX_MESSAGE - len(self._message)]
            if flags & wire.LAST:
                message, self._message = bytes(self._message), None
                reply.take(self.index, kind, message)


class KernelLink:
    """A kernel that has been launched. Its first reply says that it is ready."""

    @classmethod
    def launch(
        cls,
        control: Control,
        python: str,
        preload: Sequence[str],
        env: Mapping[str, str],
        compiled: bool,
        cwd: str | None = None,
    ) -> KernelLink:
        mark = b"\xff" + bytes(byte & 0x7F for byte in os.urandom(wire.MARK_SIZE - 1))
        version = sys.version if compiled else None
        boot = marshal.dumps((version, _modules(compiled), (mark, list(preload))), 4)
        # -u also takes the buffer from C's stdout, which keeps all output in order.
        return cls(
            control, [python, "-uc", _boot_code(), str(len(boot))], mark, boot, env=env, cwd=cwd
        )

    def __init__(
        self,
        control: Control,
        argv: Sequence[str],
        mark: bytes,
        boot: bytes,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> None:
        self.mark = mark
        self.greeting: dict[str, bytes] = {}
        # Set once parked forks share the kernel's tree: it ends the rest of that tree.
        self.sweep: Callable[[], None] | None = None
        ours: list[int] = []
        theirs: list[int] = []
        self._close_pipes = weakref.finalize(self, _close_all, ours)
        self._close_pipes.atexit = False  # The sandbox's own finalizer needs them then.
        try:
            theirs += os.pipe()
            # Opened for reading too, it can't raise SIGPIPE, whatever the caller does with that.
            ours.append(os.open(f"/proc/self/fd/{theirs[1]}", os.O_RDWR))
            os.close(theirs.pop())
            for _ in range(2):
                reader, writer = os.pipe()
                ours.append(reader)
                theirs.append(writer)
            for fd in ours:
                os.set_blocking(fd, False)
            self._requests = ours[0]
            self._unsent = memoryview(b"")
            self.send(boot)
            self.job = control.start(argv, theirs, env=env, cwd=cwd, internal=True)
        except BaseException as error:
            self._close_pipes()
            if isinstance(error, OSError):
                raise SandboxError(f"cannot make pipes for the interpreter: {error}") from error
            raise
        finally:
            _close_all(theirs)
        self._streams = (_Stream(0, ours[1], mark), _Stream(1, ours[2], mark))
        self._job_fd = self.job.fileno()
        self._stay_awake_until = 0.0
        self._end_watch = select.poll()
        self._end_watch.register(self._job_fd, select.POLLIN)

    def has_ended(self, within_seconds: float = 0) -> bool:
        return bool(self._end_watch.poll(within_seconds * 1000))

    def send(self, data: bytes) -> None:
        """Writes what fits now. `pump` writes the rest."""
        self._unsent = memoryview(bytes(self._unsent) + data)
        self._write()

    def _write(self) -> None:
        self._stay_awake_until = time.monotonic() + _STAY_AWAKE_SECONDS
        with contextlib.suppress(BlockingIOError):
            self._unsent = self._unsent[os.write(self._requests, self._unsent) :]

    def pump(self, reply: Reply, seconds: float) -> bool:
        """Waits up to `seconds`, and moves a bounded number of bytes. False if the kernel ended."""
        poller = select.poll()
        for stream in self._streams:
            if stream.unread:
                stream.deliver(reply)
            if stream.open and reply.endings[stream.index] is None:
                poller.register(stream.fd, select.POLLIN)
        if reply.complete:
            return True
        poller.register(self._job_fd, select.POLLIN)
        if self._unsent:
            poller.register(self._requests, select.POLLOUT)
        # A small cell takes less time than falling asleep and being woken from another core.
        while not (events := poller.poll(0)) and time.monotonic() < self._stay_awake_until:
            os.sched_yield()
        ready = dict(events or poller.poll(max(seconds, 0) * 1000))
        if self._requests in ready:
            self._write()
        for stream in self._streams:
            if stream.fd in ready and stream.read():
                stream.deliver(reply)
        return self._job_fd not in ready

    def drain(self, reply: Reply) -> None:
        """Takes an ended kernel's last words. Its children may write on, so no more than fit."""
        for stream in self._streams:
            for _ in range(MAX_OUTPUT // _READ_SIZE):
                if not stream.read():
                    break
                stream.deliver(reply)

    def kill(self) -> None:
        """Ends the kernel and all that it started, but for parked forks."""
        if self.sweep is None:
            self.job.kill()
            return
        self._end_group()
        with contextlib.suppress(SandboxError):  # As when the strays have used up the pids.
            self.sweep()

    def _end_group(self) -> None:
        self.job.signal(signal.SIGKILL)
        with contextlib.suppress(SandboxError):
            self.job.wait(_ENDING_SECONDS)

    def close(self) -> None:
        if self.sweep:
            self._end_group()  # To close a job that still runs would end its whole tree.
        self.job.close()
        self._close_pipes()


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
