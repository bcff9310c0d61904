"""What the interpreter holds beyond its memory: threads, children, descriptors, maps and a folder.

A fork loses or shares each of these, so each is either rebuilt after a rollback, or refused.
"""

import contextlib
import fcntl
import gc
import os
import select
import stat
import sys
import time
from typing import Any

from .kernel import REQUESTS, STDERR, STDOUT, load

OURS = (0, 1, 2, REQUESTS, STDOUT, STDERR)
STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
# These pools don't start their threads anew in a fork, where their next job would wait for ever.
FRAGILE_THREADS = ("polars", "rayon", "tokio", "async-executor", "grpc", "tf_")
KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_PATH


class Refusal(Exception):
    """Says what stands in the way, and what to do about it."""


def read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def instances(module: str, name: str) -> "list[Any]":
    kind = getattr(sys.modules.get(module), name, None)
    return [it for it in gc.get_objects() if issubclass(type(it), kind)] if kind else []


def replace(fd: int, new: int) -> None:
    os.dup2(new, fd, os.get_inheritable(fd))


def blank(fds: "list[int]") -> None:
    """Keeps the numbers taken, while any use of them fails."""
    nothing = os.open(os.devnull, os.O_PATH)
    for fd in fds:
        replace(fd, nothing)
    os.close(nothing)


def descriptors() -> "dict[int, str]":
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The listing's own.
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return {fd: path for fd, path in found.items() if fd not in OURS}


def is_named(fd: int, path: str) -> bool:
    """Whether it is a file or a folder that `path` would open again."""
    try:
        held, named = os.fstat(fd), os.stat(path)
    except OSError:
        return False
    is_plain = stat.S_IFMT(held.st_mode) in (stat.S_IFREG, stat.S_IFDIR)
    return is_plain and os.path.samestat(held, named) and not path.startswith("/proc/")


class OpenFile:
    def __init__(self, fd: int, path: str) -> None:
        self.fds, self.path = [fd], path
        self.flags = fcntl.fcntl(fd, fcntl.F_GETFL) & KEPT_FLAGS
        self.offset = 0 if self.flags & os.O_PATH else os.lseek(fd, 0, os.SEEK_CUR)

    def moves_with(self, other: "OpenFile") -> bool:
        """Whether one is a `dup` of the other."""
        if (self.path, self.offset) != (other.path, other.offset) or self.flags & os.O_PATH:
            return False
        os.lseek(self.fds[0], self.offset + 1, os.SEEK_SET)
        moved = not other.flags & os.O_PATH and os.lseek(other.fds[0], 0, os.SEEK_CUR)
        os.lseek(self.fds[0], self.offset, os.SEEK_SET)
        return moved == self.offset + 1

    def reopen(self) -> None:
        new = os.open(self.path, self.flags | os.O_NONBLOCK)  # It may be a FIFO by now.
        try:
            if not self.flags & os.O_PATH:
                os.lseek(new, self.offset, os.SEEK_SET)
                os.set_blocking(new, not self.flags & os.O_NONBLOCK)
            for fd in self.fds:
                replace(fd, new)
        finally:
            os.close(new)


class Places:
    """The working folder and the open files, by name: a rollback replaces what the names mean."""

    def __init__(self) -> None:
        try:
            self.folder = os.getcwd()
        except OSError:
            self.folder = ""
        self.files: list[OpenFile] = []
        for fd, path in descriptors().items():
            if is_named(fd, path):
                file = OpenFile(fd, path)
                if twin := next(filter(file.moves_with, self.files), None):
                    twin.fds.append(fd)
                else:
                    self.files.append(file)

    def leave(self) -> None:
        os.chdir("/")
        # A hook that runs at a fork may have closed some, as matplotlib's does its fonts.
        for file in self.files:
            file.fds = [fd for fd in file.fds if is_named(fd, file.path)]
        self.files = [file for file in self.files if file.fds]
        blank([fd for file in self.files for fd in file.fds])

    def enter(self) -> "list[str]":
        """Returns what is no longer there."""
        losses = []
        try:
            os.chdir(self.folder)
        except OSError as error:
            os.chdir("/")
            losses.append(f"the interpreter is now in /, not {self.folder!r}: {error.strerror}")
        for file in self.files:
            try:
                file.reopen()
            except OSError as error:
                blank(file.fds)
                losses.append(f"the open file {file.path!r} can't be used: {error.strerror}")
        for finder in list(sys.path_importer_cache.values()):
            if type(finder).__name__ == "FileFinder":
                finder.invalidate_caches()  # type: ignore[union-attr]
        return losses


class Holdings:
    """All that a parked fork must put down, and a resumed one take up. Raises Refusal."""

    def __init__(self) -> None:
        refuse_threads()
        refuse_children()
        self.places = Places()
        if not self.places.folder:
            raise Refusal("the working folder was removed; change to another")
        shared = sys.modules.get(f"{__package__}.kernel_await")
        self.loops = [shared.loop] if shared and not shared.loop.is_closed() else []
        self.stream_copies: dict[int, int] = {}
        if self.obstacles():
            gc.collect()
            self.places = Places()
            loops = instances("asyncio.selector_events", "BaseSelectorEventLoop")
            self.loops = [loop for loop in loops if not loop.is_closed()]
            if obstacles := self.obstacles():
                raise Refusal("; ".join(obstacles[:10]))
        self.mapped = mapped_files()
        self.watched: list[tuple[int, str, tuple[int, int], int]] = []

    def obstacles(self) -> "list[str]":
        found = []
        files = {fd: file for file in self.places.files for fd in file.fds}
        streams = {os.readlink(f"/proc/self/fd/{fd}"): fd for fd in (STDOUT, STDERR)}
        of_loops = [fd for loop in self.loops for fd in loop_descriptors(loop)]
        self.stream_copies = {}
        for fd, path in descriptors().items():
            if path in streams:
                self.stream_copies[fd] = streams[path]
            elif fd in files:
                if files[fd].flags & os.O_ACCMODE != os.O_RDONLY:
                    found.append(f"{path!r} is open for writing, so close it")
                elif "\nlock:" in read(f"/proc/self/fdinfo/{fd}"):
                    found.append(f"{path!r} is locked, so close it")
            elif fd not in of_loops and path not in STATELESS_DEVICES:
                kind = path.partition(":")[0]
                what = f"a {kind}" if kind in ("socket", "pipe") else repr(path)
                found.append(f"descriptor {fd} is {what}, which can't be opened again, so close it")
        return found

    def put_down(self) -> None:
        self.places.leave()
        blank([*OURS[1:], *self.stream_copies])
        blank([fd for loop in self.loops for fd in loop_descriptors(loop)])
        private = private_sizes() if self.mapped else {}
        for path in self.mapped:
            fd = os.open(path, os.O_PATH)
            self.watched.append((fd, path, version(fd), private.get(self.mapped[path], 0)))

    def check_maps(self) -> None:
        # A rollback can put a file's content and time back, but not what truncating it dropped.
        private = private_sizes() if any(it[3] for it in self.watched) else {}
        for fd, path, then, size in self.watched:
            if version(fd) != then or private.get(self.mapped[path], 0) < size:
                raise Refusal(f"its interpreter maps {path!r}, which has been overwritten since")

    def take_up(self) -> None:
        """All but the places, which wait until the files are back."""
        for fd, *_ in self.watched:
            os.close(fd)
        for fd, stream in self.stream_copies.items():
            replace(fd, stream)
        for loop in self.loops:
            renew(loop)


def version(fd: int) -> "tuple[int, int]":
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns


def private_sizes() -> "dict[str, int]":
    """For each mapped device and inode, how much this process has written to its own copy."""
    sizes: dict[str, int] = {}
    file = ""
    for line in read("/proc/self/smaps").split("\n")[:-1]:
        if line.startswith(("Anonymous:", "Swap:")):
            sizes[file] = sizes.get(file, 0) + int(line.split()[1])
        elif not line[0].isupper():
            file = " ".join(line.split()[3:5])
    return sizes


def loop_descriptors(loop: "Any") -> "list[int]":
    if type(loop._selector).__name__ != "EpollSelector":
        return []
    return [loop._selector.fileno(), loop._ssock.fileno(), loop._csock.fileno()]


def renew(loop: "Any") -> None:
    """Gives an event loop a poller and a wake-up socket that no other fork shares."""
    pair = load("socket").socketpair()
    with select.epoll() as poller, pair[0], pair[1]:
        for end in pair:
            end.setblocking(False)
        for fd, new in zip(loop_descriptors(loop), (poller, *pair)):  # noqa: B905
            replace(fd, new.fileno())
        poller.register(loop._ssock.fileno(), select.EPOLLIN)


def refuse_threads() -> None:
    if len(sys._current_frames()) > 1:
        retire_executor()
    if len(running := sys._current_frames()) > 1:
        threading = load("threading")
        known = {thread.ident: thread.name for thread in threading.enumerate()}
        names = [known.get(it, "unnamed") for it in running if it != threading.get_ident()]
        raise Refusal(f"threads are running ({', '.join(names[:10])}), so end and join them")
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            if (name := read(f"/proc/self/task/{task}/comm").strip()).startswith(FRAGILE_THREADS):
                raise Refusal(
                    f"the native thread {name} would be missing after a rollback, so take the "
                    "snapshot before its library is loaded"
                )


def retire_executor() -> None:
    """`asyncio.to_thread` leaves idle threads, which the loop starts again when it needs them."""
    shared = sys.modules.get(f"{__package__}.kernel_await")
    executor = shared and shared.loop._default_executor
    if shared and executor and executor._thread_name_prefix == "asyncio":
        shared.loop._default_executor = None
        executor.shutdown(wait=False)
        deadline = time.monotonic() + 2
        for thread in executor._threads:
            thread.join(deadline - time.monotonic())


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def refuse_children() -> None:
    if has_children():
        # Only this process can learn how they ended.
        for child in instances("subprocess", "Popen"):
            child.poll()
        if "multiprocessing" in sys.modules:
            sys.modules["multiprocessing"].active_children()
    if has_children():
        pids = read("/proc/thread-self/children").split()[:10]
        names = ", ".join(f"{read(f'/proc/{pid}/comm').strip()} {pid}" for pid in pids)
        raise Refusal(f"child processes exist ({names}), so end them and wait for them")


def mapped_files() -> "dict[str, str]":
    """The mapped files that could be overwritten, which would change a parked fork's memory."""
    paths = {}
    for line in read("/proc/self/maps").split("\n")[:-1]:
        _, rights, _, device, inode, *name = line.split(maxsplit=5)
        path = name[0] if name else ""
        if rights[1] == "w" and rights[3] == "s":
            what = "memory" if path.startswith("/dev/zero") or not path else repr(path)
            raise Refusal(f"{what} is mapped shared and writable, so close the map")
        paths[path] = f"{device} {inode}"
    files = [path for path in paths if path.startswith("/") and os.path.isfile(path)]
    if len(os.listdir("/proc/self/task")) > 1:
        for path in files:
            if os.path.basename(path).startswith("libgomp"):
                rest_openmp(path)
    return {path: paths[path] for path in files if not os.statvfs(path).f_flag & os.ST_RDONLY}


def rest_openmp(library: str) -> None:
    """GNU OpenMP hangs in a fork unless its threads were ended. It starts them again on demand."""
    soft = 1
    pause = getattr(load("ctypes").CDLL(library), "omp_pause_resource_all", None)
    if pause is None or pause(soft) != 0:
        raise Refusal(
            f"the threads of {library!r} would be missing after a rollback, so start the sandbox "
            "with OMP_NUM_THREADS=1"
        )
