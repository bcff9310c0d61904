"""File calls. They have the workload's rights and view, a deadline, and a bound on their size."""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import math
import os
import select
import sys
import warnings
from collections.abc import Iterator
from typing import IO, NamedTuple

from . import _cancel, _trees
from ._commands import StrPath
from ._connection import Connection, deadline_after, poll
from ._control import Control
from ._errors import SandboxError, SandboxWarning, file_error
from ._trees import CHUNK, Message, spell, unspell

CALL_SECONDS = 60.0
TRANSFER_SECONDS = 600.0
READ_BYTES = 256 << 20
DOWNLOAD_BYTES = 4 << 30
DOWNLOAD_FILES = 100_000
_LISTING_BYTES = 32 << 20
_OWN_KINDS: dict[int | None, str] = {errno.ETIMEDOUT: "timeout", errno.EPROTO: "protocol"}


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
    """The sandbox's files. A relative path starts at its starting folder, and `~` at its home.

    In an image, `user` is who makes a call, as "NAME_OR_UID[:GROUP]". What it creates is theirs.
    """

    def __init__(self, control: Control) -> None:
        self._control = control

    def read(
        self,
        path: StrPath,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_bytes: int = READ_BYTES,
        user: str | None = None,
        timeout: float | None = CALL_SECONDS,
    ) -> str:
        content = self.read_bytes(path, max_bytes=max_bytes, user=user, timeout=timeout)
        return content.decode(encoding, errors)

    def read_bytes(
        self,
        path: StrPath,
        *,
        max_bytes: int = READ_BYTES,
        user: str | None = None,
        timeout: float | None = CALL_SECONDS,
    ) -> bytes:
        content = io.BytesIO()
        with self._call("read", path, user, timeout, max_bytes=sys.maxsize) as call:
            for message in call.replies:
                if content.tell() + len(message["bytes"]) > max_bytes:
                    raise OSError(errno.EFBIG, f"Larger than max_bytes={max_bytes}; download it")
                content.write(message["bytes"])
        return content.getvalue()

    def write(
        self,
        path: StrPath,
        data: str | bytes | IO[bytes],
        *,
        user: str | None = None,
        timeout: float | None = CALL_SECONDS,
    ) -> None:
        """Writes text as UTF-8, bytes, or what a binary file holds. Missing folders are made."""
        if isinstance(data, str):
            data = data.encode()
        source = io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data
        if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
            raise TypeError(f"write takes text, bytes or a binary file, not {type(data).__name__}")
        first = bytes(source.read(CHUNK))
        with self._call("write", path, user, timeout, more=True, bytes=first) as call:
            while piece := source.read(CHUNK):
                call.post("input", bytes=bytes(piece))
            call.post("close_input")

    def list(
        self, path: StrPath = ".", *, user: str | None = None, timeout: float | None = CALL_SECONDS
    ) -> builtins.list[FileInfo]:
        """A folder's entries, by name."""
        entries = []
        with self._call("list", path, user, timeout, max_bytes=_LISTING_BYTES) as call:
            for entry in call.replies:
                name = os.fsdecode(unspell(entry["path"]))
                # An entry's name is never the home folder, whatever it starts with.
                parent = "" if os.fspath(path) == "." and name[0] != "~" else path
                entries.append(_file_info(entry, name, os.path.join(parent, name)))
        return entries

    def stat(
        self, path: StrPath, *, user: str | None = None, timeout: float | None = CALL_SECONDS
    ) -> FileInfo:
        """Describes a link itself, not what it leads to."""
        with self._call("stat", path, user, timeout) as call:
            [entry] = call.replies
        name = os.fspath(path).rstrip("/")
        name = os.path.basename(self._control.home(user) if name == "~" else name)
        return _file_info(entry, name or "/", os.fspath(path))

    def exists(
        self, path: StrPath, *, user: str | None = None, timeout: float | None = CALL_SECONDS
    ) -> bool:
        try:
            self.stat(path, user=user, timeout=timeout)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def mkdir(
        self, path: StrPath, *, user: str | None = None, timeout: float | None = CALL_SECONDS
    ) -> None:
        """Makes a folder and its parents, unless it is there."""
        with self._call("mkdir", path, user, timeout):
            pass

    def move(
        self,
        source: StrPath,
        target: StrPath,
        *,
        user: str | None = None,
        timeout: float | None = TRANSFER_SECONDS,
    ) -> None:
        """`target` is the new path. A file that has it is replaced."""
        with self._call("move", source, user, timeout, to=_spell(target)):
            pass

    def remove(
        self,
        path: StrPath,
        *,
        recursive: bool = False,
        user: str | None = None,
        timeout: float | None = CALL_SECONDS,
    ) -> None:
        """Removes a file, a link or an empty folder; with `recursive`, any folder."""
        with self._call("remove", path, user, timeout, recursive=bool(recursive)):
            pass

    def upload(
        self,
        local: StrPath,
        remote: StrPath | None = None,
        *,
        user: str | None = None,
        timeout: float | None = TRANSFER_SECONDS,
    ) -> Transfer:
        """Copies a host file or folder to the path `remote`, by default under its own name."""
        local = os.path.expanduser(local)
        remote = f"./{os.path.basename(os.path.abspath(local))}" if remote is None else remote
        with self._call("upload", remote, user, timeout) as call:
            tally = _trees.send_tree(call.post, os.fsencode(local))
            call.post("close_input")
        return _report(tally, "special files")

    def download(
        self,
        remote: StrPath,
        local: StrPath,
        *,
        max_bytes: int = DOWNLOAD_BYTES,
        max_files: int = DOWNLOAD_FILES,
        user: str | None = None,
        timeout: float | None = TRANSFER_SECONDS,
    ) -> Transfer:
        """Copies a file or folder to the host path `local`, and touches nothing outside it."""
        if not os.fspath(local):
            raise ValueError('the local path is empty; "." is the current folder')
        local = os.path.expanduser(local)
        with self._call(
            "download", remote, user, timeout, max_bytes=sys.maxsize, max_entries=sys.maxsize
        ) as call:
            tally = _trees.Receiver(
                call.replies, os.fsencode(local), max_bytes=max_bytes, max_files=max_files
            ).receive()
        return _report(tally, "special files, or links that lead out of the folder")

    @contextlib.contextmanager
    def _call(
        self, name: str, path: StrPath, user: str | None, timeout: float | None, **fields: object
    ) -> Iterator[_Call]:
        fields |= {"call": name, "path": _spell(path)}
        if user is not None:
            fields["user"] = user
        if timeout is not None and timeout != math.inf:
            fields["timeout"] = max(timeout, 1e-6)
        failed = f"cannot {name} {os.fspath(path)!r}"
        connection = self._control._connect()
        with contextlib.closing(connection), _cancel.ended_by(connection.hang_up):
            call = _Call(connection)
            try:
                connection.send("file", (), **fields)
                yield call
                call.finish()
            except OSError as error:
                message = _explain(failed, path, error)
                if kind := _OWN_KINDS.get(error.errno):
                    raise SandboxError(message, kind) from None
                raise file_error(error.errno or errno.EIO, message) from None


class _Call:
    """A call under way. Its failure is raised as an OSError."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.replies = _replies(connection)

    def post(self, op: str, **fields: object) -> None:
        # A reply before the input's end is a failure.
        if poll({self._connection.fileno(): select.POLLIN}, deadline_after(0)):
            self.finish()
        try:
            self._connection.send(op, (), **fields)
        except SandboxError:
            self.finish()  # The supervisor may have said why it hung up.
            raise

    def finish(self) -> None:
        for _ in self.replies:
            pass


def _replies(connection: Connection) -> Iterator[Message]:
    while (message := connection.receive(None) or {})["event"] != "file_done":
        yield message
    if error := message["error"]:
        raise OSError(error["errno"], error["message"], unspell(error["path"] or ""))


def _spell(path: StrPath) -> str | list[int]:
    if b"\0" in (exact := os.fsencode(path)) or len(exact) > 4096:
        raise ValueError("a path holds a null byte, or is longer than 4096 bytes")
    return spell(exact)


def _file_info(entry: Message, name: str, path: str) -> FileInfo:
    link = os.fsdecode(unspell(entry.get("target", ""))) or None
    facts = entry["kind"], entry["size"], entry["mode"], entry["modified"]
    return FileInfo(name, path, *facts, link)


def _explain(failed: str, path: StrPath, error: OSError) -> str:
    """The reason and the name may come from inside, so control characters are escaped."""
    reason = repr(error.strerror or str(error))[1:-1]
    name = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes) else ""
    return f"{failed}: {reason}" + ("" if name in ("", os.fspath(path)) else f": {name!r}")


def _report(tally: _trees.Tally, what: str) -> Transfer:
    skipped = tuple(map(os.fsdecode, tally.skipped))
    if skipped:
        message = f"left out {len(skipped)} {what}, such as {skipped[0]!r}"
        warnings.warn(message, SandboxWarning, stacklevel=3)
    return Transfer(tally.files, tally.size, skipped)
