"""The host's side of an upload and of a download, which trusts nothing that it is sent."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

CHUNK = 1 << 18
MAX_DEPTH = 100
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

Message = Mapping[str, Any]


def spell(path: bytes) -> str | list[int]:
    """A path as the protocol has it. `unspell` reads one."""
    try:
        return path.decode()
    except UnicodeDecodeError:
        return list(path)


def unspell(path: str | list[int]) -> bytes:
    return path.encode() if isinstance(path, str) else bytes(path)


def _garbled() -> OSError:
    return OSError(errno.EPROTO, "the sandbox gave a garbled answer")


def _open_regular(path: bytes, flags: int, folder: int | None) -> int:
    """Refuses a FIFO or a device, which may never end."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    if stat.S_ISREG(os.fstat(fd).st_mode):
        return fd
    os.close(fd)
    raise OSError(errno.EINVAL, "Not a regular file", path)


class Tally:
    def __init__(self) -> None:
        self.files = 0
        self.size = 0
        self.skipped: list[bytes] = []

    def skip(self, path: bytes) -> None:
        self.skipped.append(path[:1024])


def send_tree(post: Callable[..., None], path: bytes) -> Tally:
    """Sends a file or a folder. `path` may be a link; links below it are sent as links."""
    tally = Tally()

    def send(folder: int | None, name: bytes, shown: bytes, depth: int) -> None:
        no_follow = os.O_NOFOLLOW if depth else 0
        mode = os.stat(name, dir_fd=folder, follow_symlinks=not depth).st_mode
        entry = {"path": spell(shown), "mode": mode & 0o755 | 0o600}
        if stat.S_ISLNK(mode):
            post("entry", kind="link", target=spell(os.readlink(name, dir_fd=folder)), **entry)
        elif stat.S_ISDIR(mode):
            if depth >= MAX_DEPTH:
                raise OSError(errno.ELOOP, f"Folders nest more than {MAX_DEPTH} deep", name)
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | no_follow, dir_fd=folder)
            try:
                post("entry", kind="folder", **entry)
                for child in sorted(map(os.fsencode, os.listdir(fd))):
                    send(fd, child, os.path.join(shown, child), depth + 1)
            finally:
                os.close(fd)
        elif stat.S_ISREG(mode) or not depth:
            with open(_open_regular(name, os.O_RDONLY | no_follow, folder), "rb", 0) as file:
                post("entry", kind="file", **entry)
                while data := file.read(CHUNK):
                    post("input", bytes=data)
                    tally.size += len(data)
            tally.files += 1
        else:
            tally.skip(shown)

    send(None, path, b"", 0)
    return tally


class Receiver:
    """Writes a tree at `target`, through descriptors, so that no link there is ever followed.

    A link is made only if it leads to somewhere in the target.
    """

    def __init__(
        self, messages: Iterator[Message], target: bytes, *, max_bytes: float, max_files: float
    ) -> None:
        self._messages = messages
        self._next = next(messages, None)
        self._target = os.path.abspath(target)
        self._max_bytes = max_bytes
        self._max_files = max_files
        self._entries = 0
        self._links: list[bytes] = []
        self._tally = Tally()

    def receive(self) -> Tally:
        if not self._next or self._next.get("kind") not in ("file", "folder"):
            raise _garbled()
        parent, name = os.path.split(self._target)
        os.makedirs(parent, exist_ok=True)
        fd = os.open(parent, os.O_PATH | os.O_DIRECTORY)
        try:
            self._entry(fd, name or b".", b"", 0)
        finally:
            os.close(fd)
            self._remove_escaping_links()
        if self._next:
            raise _garbled()
        return self._tally

    def _take(self) -> Message:
        assert self._next
        message, self._next = self._next, next(self._messages, None)
        return message

    def _entry(self, folder: int, name: bytes, shown: bytes, depth: int) -> None:
        entry = self._take()
        kind, mode, link = entry["kind"], entry["mode"], unspell(entry.get("target", ""))
        if kind == "folder":
            self._folder(folder, name, mode, shown, depth)
        elif kind == "file":
            self._replace(folder, name, lambda new: self._file(folder, new, mode))
        elif kind == "link" and _stays_below(link, depth - 1):
            self._replace(folder, name, lambda new: os.symlink(link, new, dir_fd=folder))
            self._links.append(shown)
        else:
            self._tally.skip(shown)

    def _folder(self, parent: int, name: bytes, mode: int, shown: bytes, depth: int) -> None:
        if depth >= MAX_DEPTH or len(self._target) + len(shown) > 3800:
            raise OSError(errno.ENAMETOOLONG, "Folders nest too deep", name)
        try:
            os.mkdir(name, mode & 0o755 | 0o700, dir_fd=parent)
        except FileExistsError:
            if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                raise OSError(errno.ELOOP, "A link is in the folder's place", name) from None
        fd = os.open(name, _OPEN_FOLDER, dir_fd=parent)
        try:
            while self._next and self._next["event"] == "entry":
                above, child = os.path.split(path := unspell(self._next["path"]))
                if above != shown:
                    break
                if child in (b"", b".", b".."):
                    raise _garbled()
                self._entries += 1
                if self._entries > self._max_files:
                    raise OSError(errno.EFBIG, f"More entries than max_files={self._max_files}")
                self._entry(fd, child, path, depth + 1)
        finally:
            os.close(fd)

    def _file(self, folder: int, name: bytes, mode: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, mode & 0o755 | 0o600, dir_fd=folder), "wb") as file:
            while self._next and self._next["event"] == "data":
                data = self._take()["bytes"]
                self._tally.size += len(data)
                if self._tally.size > self._max_bytes:
                    raise OSError(errno.EFBIG, f"Larger than max_bytes={self._max_bytes}")
                file.write(data)
        self._tally.files += 1

    @staticmethod
    def _replace(folder: int, name: bytes, make: Callable[[bytes], None]) -> None:
        """What had the name is never opened, and stays if the new one does not arrive whole."""
        new = b".hutch-" + os.urandom(8).hex().encode()
        try:
            make(new)
            os.rename(new, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException as error:
            if isinstance(error, OSError) and error.filename == new:
                error.filename = name
            if os.access(new, os.F_OK, dir_fd=folder, follow_symlinks=False):
                os.unlink(new, dir_fd=folder)
            raise

    def _remove_escaping_links(self) -> None:
        """A link that looks harmless can still lead out through one that the target had before."""
        root = os.path.join(os.path.realpath(self._target), b"")
        for link in self._links:
            path = os.path.join(root, link)
            try:
                inside = os.path.join(os.path.realpath(path), b"").startswith(root)
            except RecursionError:
                inside = False
            if not inside:
                os.unlink(path)
                self._tally.skip(link)


def _stays_below(target: bytes, levels: int) -> bool:
    """`..` may only come first, because after a link it climbs from wherever that link led."""
    parts = [part for part in target.split(b"/") if part not in (b"", b".")]
    climbs = parts.count(b"..")
    return target[:1] not in (b"", b"/") and climbs <= levels and b".." not in parts[climbs:]
