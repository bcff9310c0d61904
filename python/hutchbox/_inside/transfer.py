"""Both ends of a file call. It runs inside as a program, one process for each call, and the host
imports it. A receiver trusts nothing, and the imports are few because each call pays for them.

A frame is a kind byte, a four-byte length and that much data. A tree is sent depth first.
"""

from __future__ import annotations

import errno
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

CHUNK = 1 << 18
MAX_DEPTH = 100
DATA, END, FAILED, ENTRY = b"d", b"e", b"!", b"i"
FILE, FOLDER, LINK, SPECIAL = b"F", b"D", b"L", b"S"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Garbled(Exception):
    """The other end broke the format."""


class Frames:
    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        self._read = read
        self._write = write

    def send(self, kind: bytes, data: bytes = b"") -> None:
        self._write(kind + len(data).to_bytes(4, "big") + data)

    def send_content(self, read: Callable[[int], bytes]) -> int:
        size = 0
        while data := read(CHUNK):
            self.send(DATA, data)
            size += len(data)
        self.send(END)
        return size

    def receive(self) -> tuple[bytes, bytes]:
        header = self._exactly(5)
        size = int.from_bytes(header[1:], "big")
        if size > CHUNK:
            raise Garbled
        kind, data = header[:1], self._exactly(size)
        if kind == FAILED:
            number, reason, name = fields(data, 3)
            raise OSError(integer(number), os.fsdecode(reason[:200]), os.fsdecode(name[:4096]))
        return kind, data

    def receive_all(self, expected: bytes) -> Iterator[bytes]:
        while (frame := self.receive())[0] != END:
            if frame[0] != expected:
                raise Garbled
            yield frame[1]

    def _exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (more := self._read(size - len(data))):
                raise Garbled
            data += more
        return bytes(data)


def fields(data: bytes, count: int) -> list[bytes]:
    parts = data.split(b"\0")
    if len(parts) != count:
        raise Garbled
    return parts


def integer(text: bytes) -> int:
    if len(text) > 20 or not (text[1:] if text[:1] == b"-" else text).isdigit():
        raise Garbled
    return int(text)


def _regular(path: bytes, flags: int, folder: int | None = None) -> int:
    """Opens a file, and refuses a FIFO or a device, which may never end."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666, dir_fd=folder)
    mode = os.fstat(fd).st_mode
    if stat.S_ISREG(mode):
        return fd
    os.close(fd)
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    raise OSError(errno.EINVAL, "Not a regular file", path)


class Tally:
    def __init__(self) -> None:
        self.files = 0
        self.size = 0
        self.skipped: list[bytes] = []

    def skip(self, path: bytes) -> None:
        self.skipped.append(path[:1024])


def send_tree(frames: Frames, path: bytes) -> Tally:
    """Sends a file or a folder. `path` may be a link; links below it are sent as links."""
    tally = Tally()

    def send(folder: int | None, name: bytes, shown: bytes, depth: int) -> None:
        no_follow = os.O_NOFOLLOW if depth else 0
        mode = os.stat(name, dir_fd=folder, follow_symlinks=not depth).st_mode
        header = b"%s\0%d" % (name if depth else b"top", mode)
        if stat.S_ISLNK(mode):
            frames.send(LINK, name + b"\0" + os.readlink(name, dir_fd=folder))
        elif stat.S_ISDIR(mode):
            if depth >= MAX_DEPTH:
                raise OSError(errno.ELOOP, f"Folders nest more than {MAX_DEPTH} deep", name)
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | no_follow, dir_fd=folder)
            try:
                frames.send(FOLDER, header)
                for child in sorted(map(os.fsencode, os.listdir(fd))):
                    send(fd, child, os.path.join(shown, child), depth + 1)
                frames.send(END)
            finally:
                os.close(fd)
        elif stat.S_ISREG(mode) or not depth:
            with open(_regular(name, os.O_RDONLY | no_follow, folder), "rb", 0) as file:
                frames.send(FILE, header)
                tally.size += frames.send_content(file.read)
            tally.files += 1
        else:
            frames.send(SPECIAL, header)
            tally.skip(shown)

    send(None, path, b"", 0)
    return tally


class Receiver:
    """Writes a tree at `target`, through descriptors, so that no link there is ever followed.

    With `confine`, a link is made only if it leads to somewhere in the target.
    """

    def __init__(
        self, frames: Frames, target: bytes, *, confine: bool, max_bytes: float, max_files: float
    ) -> None:
        self._frames = frames
        self._target = os.path.abspath(target)
        self._confine = confine
        self._max_bytes = max_bytes
        self._max_files = max_files
        self._entries = 0
        self._links: list[tuple[bytes, bytes]] = []
        self._tally = Tally()

    def receive(self) -> Tally:
        kind, data = self._frames.receive()
        if kind not in (FILE, FOLDER):
            raise Garbled
        parent, name = os.path.split(self._target)
        os.makedirs(parent, exist_ok=True)
        fd = os.open(parent, os.O_PATH | os.O_DIRECTORY)
        try:
            self._entry(kind, fd, name or b".", fields(data, 2)[1], b"", 0)
        finally:
            os.close(fd)
            self._remove_escaping_links()
        return self._tally

    def _entry(
        self, kind: bytes, folder: int, name: bytes, detail: bytes, parent: bytes, depth: int
    ) -> None:
        shown = os.path.join(parent, name) if depth else b""
        if kind == FOLDER:
            self._folder(folder, name, integer(detail), shown, depth)
        elif kind == FILE:
            self._replace(folder, name, lambda new: self._file(folder, new, integer(detail)))
        elif kind == LINK and (not self._confine or _stays_below(detail, depth - 1)):
            self._replace(folder, name, lambda new: os.symlink(detail, new, dir_fd=folder))
            if self._confine:
                self._links.append((parent, name))
        elif kind in (LINK, SPECIAL):
            self._tally.skip(shown)
        else:
            raise Garbled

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
            while (frame := self._frames.receive())[0] != END:
                child, detail = fields(frame[1], 2)
                if child in (b"", b".", b"..") or b"/" in child or len(child) > 255:
                    raise Garbled
                self._entries += 1
                if self._entries > self._max_files:
                    raise OSError(errno.EFBIG, f"More entries than max_files={self._max_files}")
                self._entry(frame[0], fd, child, detail, shown, depth + 1)
        finally:
            os.close(fd)

    def _file(self, folder: int, name: bytes, mode: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(name, flags, mode & 0o755 | 0o600, dir_fd=folder), "wb") as file:
            for data in self._frames.receive_all(DATA):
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
        for parent, name in self._links:
            path = os.path.join(root, parent, name)
            try:
                inside = os.path.join(os.path.realpath(path), b"").startswith(root)
            except RecursionError:
                inside = False
            if not inside:
                os.unlink(path)
                self._tally.skip(os.path.join(parent, name))


def _stays_below(target: bytes, levels: int) -> bool:
    """`..` may only come first, because after a link it climbs from wherever that link led."""
    parts = [part for part in target.split(b"/") if part not in (b"", b".")]
    climbs = parts.count(b"..")
    return target[:1] not in (b"", b"/") and climbs <= levels and b".." not in parts[climbs:]


def _describe(frames: Frames, path: bytes, name: bytes) -> None:
    status = os.lstat(path)
    target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else b""
    facts = (name, status.st_mode, status.st_size, status.st_mtime_ns, target)
    frames.send(ENTRY, b"%s\0%d\0%d\0%d\0%s" % facts)


def _make_parents(path: bytes) -> None:
    if (parent := os.path.dirname(path)) and not os.path.lexists(parent):
        os.makedirs(parent, exist_ok=True)


def _serve(frames: Frames) -> None:
    """Does one call. An END frame follows whatever it sends."""
    call, path, other = map(os.path.expanduser, fields(frames.receive()[1], 3))
    if call == b"read":
        with open(_regular(path, os.O_RDONLY), "rb", 0) as source:
            frames.send_content(source.read)
    elif call == b"write":
        _make_parents(path)
        with open(_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.writelines(frames.receive_all(DATA))
    elif call == b"list":
        for name in sorted(os.listdir(path)):
            try:
                _describe(frames, os.path.join(path, name), name)
            except FileNotFoundError:
                continue
        frames.send(END)
    elif call == b"stat":
        _describe(frames, path, os.path.basename(path.rstrip(b"/")) or b"/")
        frames.send(END)
    elif call == b"mkdir":
        os.makedirs(path, exist_ok=True)
    elif call == b"move":
        _move(path, other)
    elif call == b"remove":
        _remove(path, recursive=bool(other))
    elif call == b"download":
        send_tree(frames, path)
    elif call == b"upload":
        no_limit = float("inf")
        Receiver(frames, path, confine=False, max_bytes=no_limit, max_files=no_limit).receive()
    frames.send(END)


def _move(source: bytes, target: bytes) -> None:
    os.lstat(source)
    _make_parents(target)
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if os.path.isdir(target):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        import shutil

        shutil.move(os.fsdecode(source), os.fsdecode(target))


def _remove(path: bytes, *, recursive: bool) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif recursive:
        import shutil

        shutil.rmtree(os.fsdecode(path))
    else:
        os.rmdir(path)


def _main() -> None:
    frames = Frames(sys.stdin.buffer.read, sys.stdout.buffer.write)
    try:
        _serve(frames)
    except OSError as error:
        reason = (error.strerror or str(error)).encode(errors="replace")[:200]
        name = os.fsencode(error.filename) if isinstance(error.filename, (str, bytes)) else b""
        frames.send(FAILED, b"%d\0%s\0%s" % (error.errno or errno.EIO, reason, name[:4096]))
    sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    _main()
