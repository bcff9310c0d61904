"""`sandbox.files`: E2B's file calls, over those of the SDK."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timezone
from typing import IO, Any, TypedDict

from .._files import CALL_SECONDS, FileInfo, Files
from ._errors import InvalidArgumentException, Unsupported, refuse, seconds
from ._models import EntryInfo, FileType, WriteInfo
from ._session import Session

WriteData = str | bytes | IO[Any] | Iterable[bytes]
_CHUNK = 1 << 16
_MOST_ENTRIES = 200_000
_TYPES = {"file": FileType.FILE, "folder": FileType.DIR, "link": FileType.SYMLINK}
_MODES = {"folder": stat.S_IFDIR, "link": stat.S_IFLNK}


class _How(TypedDict):
    user: str | None
    timeout: float | None


class FileStream:
    """A file's content in pieces, for `for` and `with` and their async forms."""

    def __init__(self, content: bytes) -> None:
        self._rest = io.BytesIO(content)

    def __iter__(self) -> FileStream:
        return self

    def __next__(self) -> bytes:
        if piece := self._rest.read(_CHUNK):
            return piece
        raise StopIteration

    def close(self) -> None:
        self._rest = io.BytesIO()

    def __enter__(self) -> FileStream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> FileStream:
        return self

    async def __anext__(self) -> bytes:
        if piece := next(self, b""):
            return piece
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> FileStream:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Filesystem:
    """The sandbox's files. A relative path starts at its starting folder."""

    watch_dir = Unsupported("call files.list() again to see what has changed")

    def __init__(self, session: Session) -> None:
        self._session = session

    @contextlib.contextmanager
    def _call(
        self, path: str, user: str | None, timeout: float | None
    ) -> Iterator[tuple[Files, str, _How]]:
        user = self._session.user(user)
        if not os.fspath(path):
            raise InvalidArgumentException("the path is empty")
        limit = CALL_SECONDS if timeout is None else seconds(timeout)
        with self._session.call() as box:
            yield box.files, self._session.absolute(path, user), _How(user=user, timeout=limit)

    def read(
        self,
        path: str,
        format: str = "text",
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        stream_idle_timeout: float | None = None,
    ) -> Any:
        """A `str` for the format "text", a `bytearray` for "bytes", and pieces for "stream"."""
        if format not in ("text", "bytes", "stream"):
            raise InvalidArgumentException(f"format is text, bytes or stream, not {format!r}")
        with self._call(path, user, request_timeout) as (files, path, how):
            content = files.read_bytes(path, **how)
        if format == "text":
            return content.decode()
        return bytearray(content) if format == "bytes" else FileStream(content)

    def write(
        self,
        path: str,
        data: WriteData,
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        use_octet_stream: bool | None = None,
        metadata: dict[str, str] | None = None,
    ) -> WriteInfo:
        """Makes missing folders, and replaces a file that is there."""
        if metadata:
            refuse("metadata for files", "keep it in a file of its own")
        with self._call(path, user, request_timeout) as (files, path, how):
            files.write(path, _content(data), **how)
        return WriteInfo(os.path.basename(path), FileType.FILE, path)

    def write_files(
        self,
        files: Iterable[Mapping[str, Any]],
        user: str | None = None,
        request_timeout: float | None = None,
        gzip: bool = False,
        use_octet_stream: bool | None = None,
        metadata: dict[str, str] | None = None,
    ) -> builtins.list[WriteInfo]:
        """Each entry has a `path` and its `data`."""
        return [
            self.write(entry["path"], entry["data"], user, request_timeout, metadata=metadata)
            for entry in files
        ]

    def list(
        self,
        path: str,
        depth: int | None = 1,
        user: str | None = None,
        request_timeout: float | None = None,
    ) -> builtins.list[EntryInfo]:
        """Goes down `depth` levels, and follows no link below `path`."""
        if depth is not None and depth < 1:
            raise InvalidArgumentException(f"depth is at least 1, not {depth}")
        found: builtins.list[EntryInfo] = []
        with self._call(path, user, request_timeout) as (files, path, how):
            waiting = [(entry, 1) for entry in reversed(files.list(path, **how))]
            while waiting:
                entry, level = waiting.pop()
                found.append(_entry(entry))
                if entry.kind == "folder" and level < (depth or 1):
                    below = files.list(entry.path, **how)
                    waiting.extend((each, level + 1) for each in reversed(below))
                    if len(found) + len(waiting) > _MOST_ENTRIES:
                        raise InvalidArgumentException("too many entries; ask for less depth")
        return found

    def exists(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        with self._call(path, user, request_timeout) as (files, path, how):
            return files.exists(path, **how)

    def get_info(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> EntryInfo:
        with self._call(path, user, request_timeout) as (files, path, how):
            return _entry(files.stat(path, **how))

    def remove(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> None:
        """Removes a file or a whole folder, if it is there."""
        with self._call(path, user, request_timeout) as (files, path, how):
            if files.exists(path, **how):
                files.remove(path, recursive=True, **how)

    def rename(
        self,
        old_path: str,
        new_path: str,
        user: str | None = None,
        request_timeout: float | None = None,
    ) -> EntryInfo:
        with self._call(old_path, user, request_timeout) as (files, source, how):
            target = self._session.absolute(new_path, how["user"])
            files.stat(source, **how)
            files.mkdir(os.path.dirname(target), **how)
            files.move(source, target, **how)
            return _entry(files.stat(target, **how))

    def make_dir(
        self, path: str, user: str | None = None, request_timeout: float | None = None
    ) -> bool:
        """False if the folder was there already."""
        with self._call(path, user, request_timeout) as (files, path, how):
            existed = files.exists(path, **how)
            files.mkdir(path, **how)
        return not existed


def _content(data: Any) -> Any:
    if isinstance(data, io.TextIOBase):
        return data.read()
    if isinstance(data, str | bytes | bytearray | memoryview) or hasattr(data, "read"):
        return data
    try:
        return b"".join(data)
    except TypeError as error:
        raise InvalidArgumentException("data is text, bytes, a file or pieces of bytes") from error


def _entry(info: FileInfo) -> EntryInfo:
    # Code inside can set a time that no datetime holds.
    modified = min(max(info.modified, 0), 253_402_300_799)
    return EntryInfo(
        name=os.path.basename(info.path),
        type=_TYPES.get(info.kind),
        path=info.path,
        size=info.size,
        mode=info.mode,
        permissions=stat.filemode(_MODES.get(info.kind, stat.S_IFREG) | info.mode),
        owner="",
        group="",
        modified_time=datetime.fromtimestamp(modified, timezone.utc),
        symlink_target=info.link_target,
    )
