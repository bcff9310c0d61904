"""File calls. A process inside does each one, so it has the workload's rights and view.

The workload can stop or replace that process, so each call has a deadline and a size bound.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import select
import stat
import time
import warnings
from collections.abc import Iterator
from typing import IO, NamedTuple

from . import _cancel
from ._commands import StrPath
from ._connection import deadline_after, poll
from ._control import Control, Job
from ._errors import SandboxError, SandboxWarning, file_error
from ._inside import transfer
from ._pipes import Pipe, null_device

CALL_SECONDS = 60.0
TRANSFER_SECONDS = 600.0
READ_BYTES = 256 << 20
DOWNLOAD_BYTES = 4 << 30
DOWNLOAD_FILES = 100_000
_LISTING_BYTES = 32 << 20
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class FileInfo(NamedTuple):
    """`kind` is file, folder, link or other. `modified` is in seconds since the epoch."""

    name: str
    path: str
    kind: str
    size: int
    mode: int
    modified: float
    link_target: str | None


class Transfer(NamedTuple):
    """How many files and bytes were copied, and the paths that were left out."""

    files: int
    size: int
    skipped: tuple[str, ...]


class Files:
    """The sandbox's files. A relative path starts at its starting folder, and `~` at its home."""

    def __init__(self, control: Control, python: str) -> None:
        self._control = control
        self._python = python

    def read(
        self,
        path: StrPath,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_bytes: int = READ_BYTES,
        timeout: float | None = CALL_SECONDS,
    ) -> str:
        return self.read_bytes(path, max_bytes=max_bytes, timeout=timeout).decode(encoding, errors)

    def read_bytes(
        self, path: StrPath, *, max_bytes: int = READ_BYTES, timeout: float | None = CALL_SECONDS
    ) -> bytes:
        content = io.BytesIO()
        with self._call("read", path, timeout) as frames:
            for data in frames.receive_all(transfer.DATA):
                if content.tell() + len(data) > max_bytes:
                    raise OSError(errno.EFBIG, f"Larger than max_bytes={max_bytes}; download it")
                content.write(data)
        return content.getvalue()

    def write(
        self, path: StrPath, data: str | bytes | IO[bytes], *, timeout: float | None = CALL_SECONDS
    ) -> None:
        """Writes text as UTF-8, bytes, or what a binary file holds. Missing folders are made."""
        if isinstance(data, str):
            data = data.encode()
        source = io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data
        if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
            raise TypeError(f"write takes text, bytes or a binary file, not {type(data).__name__}")
        with self._call("write", path, timeout) as frames:
            frames.send_content(source.read)

    def list(
        self, path: StrPath = ".", *, timeout: float | None = CALL_SECONDS
    ) -> builtins.list[FileInfo]:
        """A folder's entries, by name."""
        entries, size = [], 0
        with self._call("list", path, timeout) as frames:
            for data in frames.receive_all(transfer.ENTRY):
                if (size := size + len(data) + 32) > _LISTING_BYTES:
                    raise OSError(errno.EFBIG, "Too many entries")
                entry = _file_info(data)
                if entry.name in ("", ".", "..") or "/" in entry.name:
                    raise transfer.Garbled
                # An entry's name is never the home folder, whatever it starts with.
                parent = "" if os.fspath(path) == "." and entry.name[0] != "~" else path
                entries.append(entry._replace(path=os.path.join(parent, entry.name)))
        return entries

    def stat(self, path: StrPath, *, timeout: float | None = CALL_SECONDS) -> FileInfo:
        """Describes a link itself, not what it leads to."""
        with self._call("stat", path, timeout) as frames:
            entry = _file_info(frames.receive()[1])
            frames.receive()
        return entry._replace(path=os.fspath(path))

    def exists(self, path: StrPath, *, timeout: float | None = CALL_SECONDS) -> bool:
        try:
            self.stat(path, timeout=timeout)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def mkdir(self, path: StrPath, *, timeout: float | None = CALL_SECONDS) -> None:
        """Makes a folder and its parents, unless it is there."""
        with self._call("mkdir", path, timeout):
            pass

    def move(
        self, source: StrPath, target: StrPath, *, timeout: float | None = TRANSFER_SECONDS
    ) -> None:
        """`target` is the new path. A file that has it is replaced."""
        with self._call("move", source, timeout, target):
            pass

    def remove(
        self, path: StrPath, *, recursive: bool = False, timeout: float | None = CALL_SECONDS
    ) -> None:
        """Removes a file, a link or an empty folder; with `recursive`, any folder."""
        with self._call("remove", path, timeout, "recursive" if recursive else ""):
            pass

    def upload(
        self,
        local: StrPath,
        remote: StrPath | None = None,
        *,
        timeout: float | None = TRANSFER_SECONDS,
    ) -> Transfer:
        """Copies a host file or folder to the path `remote`, by default under its own name."""
        local = os.path.expanduser(local)
        remote = f"./{os.path.basename(os.path.abspath(local))}" if remote is None else remote
        with self._call("upload", remote, timeout) as frames:
            tally = transfer.send_tree(frames, os.fsencode(local))
        return _report(tally, "special files")

    def download(
        self,
        remote: StrPath,
        local: StrPath,
        *,
        max_bytes: int = DOWNLOAD_BYTES,
        max_files: int = DOWNLOAD_FILES,
        timeout: float | None = TRANSFER_SECONDS,
    ) -> Transfer:
        """Copies a file or folder to the host path `local`, and touches nothing outside it."""
        if not os.fspath(local):
            raise ValueError('the local path is empty; "." is the current folder')
        local = os.path.expanduser(local)
        with self._call("download", remote, timeout) as frames:
            tally = transfer.Receiver(
                frames, os.fsencode(local), confine=True, max_bytes=max_bytes, max_files=max_files
            ).receive()
        return _report(tally, "special files, or links that lead out of the folder")

    @contextlib.contextmanager
    def _call(
        self, name: str, path: StrPath, timeout: float | None, other: StrPath = ""
    ) -> Iterator[transfer.Frames]:
        self._control.require_python()
        request = [os.fsencode(part) for part in (name, path, other)]
        if any(b"\0" in part or len(part) > 4096 for part in request):
            raise ValueError("a path holds a null byte, or is longer than 4096 bytes")
        failed = f"cannot {name} {os.fspath(path)!r}"
        with contextlib.ExitStack() as stack:
            requests = stack.enter_context(contextlib.closing(Pipe(to_command=True)))
            replies = stack.enter_context(contextlib.closing(Pipe(to_command=False)))
            with null_device() as null, replies.theirs:
                fds = [requests.theirs.fileno(), replies.theirs.fileno(), null.fileno()]
                job = self._control.start([self._python, "-ISc", _program()], fds, internal=True)
            stack.callback(job.close)
            stack.enter_context(_cancel.ended_by(job.kill))
            link = _Link(job, requests, replies, deadline_after(timeout))
            frames = transfer.Frames(link.read, link.write)
            try:
                try:
                    frames.send(transfer.DATA, b"\0".join(request))
                    yield frames
                except _Refused:
                    frames.receive()  # Raises the reason that it gave.
                    raise transfer.Garbled from None
                if frames.receive()[0] != transfer.END:
                    raise transfer.Garbled
                # Its slot under the task limit is free only once it is gone.
                job.wait(1)
            except _Late:
                raise SandboxError(f"{failed}: not done within {timeout} s", "timeout") from None
            except transfer.Garbled:
                ending = job.wait(0.5)
                why = f"ended early ({ending.status})" if ending else "gave a garbled answer"
                raise SandboxError(f"{failed}: its process inside {why}", "protocol") from None
            except OSError as error:
                raise file_error(error.errno or errno.EIO, _explain(failed, path, error)) from None


class _Late(Exception):
    """The call's deadline has passed."""


class _Refused(Exception):
    """The process inside ended while there was more to send."""


class _Link:
    """Blocking reads and writes that end at a deadline, or with the process inside."""

    def __init__(self, job: Job, requests: Pipe, replies: Pipe, deadline: float | None) -> None:
        self._job = job
        self._requests = requests
        self._replies = replies
        self._deadline = deadline

    def read(self, size: int) -> bytes:
        self._check_time()
        while (data := self._replies.read(size)) is None:
            if not self._await(self._replies, select.POLLIN):
                return self._replies.read(size) or b""
        return data

    def write(self, data: bytes) -> None:
        self._check_time()
        rest = memoryview(data)
        while rest := rest[self._requests.write(rest) :]:
            if not self._await(self._requests, select.POLLOUT):
                raise _Refused

    def _await(self, pipe: Pipe, event: int) -> bool:
        """Whether the process still runs."""
        events = {pipe.ours.fileno(): event, self._job.fileno(): select.POLLIN}
        ready = poll(events, self._deadline)
        self._check_time()
        return self._job.fileno() not in ready

    def _check_time(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise _Late


@functools.cache
def _program() -> str:
    with open(transfer.__file__, encoding="utf-8") as source:
        return source.read()


def _file_info(data: bytes) -> FileInfo:
    name, *numbers, target = transfer.fields(data, 5)
    mode, size, nanoseconds = map(transfer.integer, numbers)
    kind = _KINDS.get(mode & 0o170000, "other")
    link = os.fsdecode(target) or None
    return FileInfo(os.fsdecode(name), "", kind, size, mode & 0o7777, nanoseconds / 1e9, link)


def _explain(failed: str, path: StrPath, error: OSError) -> str:
    """The reason and the name may come from inside, so control characters are escaped."""
    reason = repr(error.strerror or str(error))[1:-1]
    name = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes) else ""
    return f"{failed}: {reason}" + ("" if name in ("", os.fspath(path)) else f": {name!r}")


def _report(tally: transfer.Tally, what: str) -> Transfer:
    skipped = tuple(map(os.fsdecode, tally.skipped))
    if skipped:
        message = f"left out {len(skipped)} {what}, such as {skipped[0]!r}"
        warnings.warn(message, SandboxWarning, stacklevel=3)
    return Transfer(tally.files, tally.size, skipped)
