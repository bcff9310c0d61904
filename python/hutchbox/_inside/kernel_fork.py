"""Makes the interpreter a forked pool's template, which runs no more cells and only forks.

    template ── go-between ── go-between, in the job's sandbox ── the job's interpreter

A process enters a pid namespace only by being born there, and becomes init's child only as an
orphan: hence the go-betweens. As after `vfork`, they run in the template's memory while it waits,
so a job costs one copy. The system calls that confine them come ready-made with each order
(src/live/fork_order.rs), and the supervisor checks the result before it sends any code.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import builtins
import ctypes
import gc
import os
import sys

from . import kernel
from . import kernel_wire as wire
from .kernel_holdings import (
    STATELESS_DEVICES,
    Refusal,
    descriptors,
    mapped_files,
    read,
    refuse_children,
    refuse_threads,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

ORDERS = 3
# An order's descriptors go to this number and those after it. The first is for the report.
REPORT = 32
MAX_ORDER, MAX_FDS = 1 << 18, 24
CLONE_VM, CLONE_VFORK, WAIT_FOR_ALL = 0x100, 0x4000, 0x40000000
MADV_COLLAPSE = 25
# A job runs about this many calls deeper than it would in an interpreter of its own.
OUR_DEPTH = 20
# The go-betweens' stacks lie on the main one, this far apart, so a job's can grow as usual.
STACK_GAP = 1 << 15

libc = ctypes.PyDLL(None, use_errno=True)
Job = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
libc.clone.argtypes = [Job, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
libc.syscall.restype = ctypes.c_long

template: "Template"


def prepare(writable: "list[str]") -> None:
    """Raises a Refusal that names what the jobs would share or miss. They can write those paths."""
    global template
    os.set_inheritable(ORDERS, False)
    template = Template(writable)


def serve() -> "NoReturn":
    template.serve()


def refuse_shared_maps() -> None:
    """One that is not writable now can still be made so, if its file was opened for writing."""
    name = ""
    for line in read("/proc/self/smaps").splitlines():
        if not line[0].isupper():
            name = "".join(line.split(maxsplit=5)[5:])
        elif line.startswith("VmFlags:") and "sh" in line.split():
            what = "memory" if name.startswith("/dev/zero") or not name else repr(name)
            raise Refusal(f"{what} is mapped shared, so close the map, or read it into memory")


def refuse_timers() -> None:
    for timer in (_signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF):
        if _signal.getitimer(timer)[0]:
            raise Refusal(
                "an alarm or timer is set, which no fork would have, so set it in the job"
            )


def put_down_devices() -> "list[tuple[int, str, int]]":
    """Each fork opens those again. Any other descriptor would be one for all jobs."""
    streams = {os.readlink(f"/proc/self/fd/{fd}"): fd for fd in (1, 2)}
    held = {fd: path for fd, path in descriptors().items() if fd != ORDERS}
    for fd, path in held.items():
        if (path not in STATELESS_DEVICES and path not in streams) or fd >= REPORT:
            kind = path.partition(":")[0]
            what = f"a {kind}" if kind in ("socket", "pipe") else repr(path)
            raise Refusal(f"{what} is open as descriptor {fd}, so close it")
    devices = []
    for fd, path in held.items():
        access = kernel.load("fcntl").fcntl(fd, kernel.load("fcntl").F_GETFL) & os.O_ACCMODE
        devices.append((fd, f"/proc/self/fd/{streams[path]}" if path in streams else path, access))
        os.close(fd)
    return devices


def gather_pages() -> None:
    """Huge pages are quicker to fork and to let go of. A kernel without them refuses this."""
    start = end = 0
    for line in read("/proc/self/smaps").splitlines():
        if not line[0].isupper():
            start, end = (int(it, 16) for it in line.split()[0].split("-"))
        elif line.startswith("Anonymous:") and int(line.split()[1]) << 10 > 0.8 * (end - start):
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_COLLAPSE)


def as_argument(word: "Any", kept: "list[Any]") -> int:
    """A list stands for a pointer to its words."""
    if isinstance(word, int):
        return word
    kept.append((ctypes.c_long * len(word))(*[as_argument(it, kept) for it in word]))
    return ctypes.addressof(kept[-1])


def stack_pointer() -> int:
    return int(read("/proc/thread-self/syscall").split()[-2], 16) & ~15


class Template:
    def __init__(self, writable: "list[str]") -> None:
        self.kernel: Any = builtins.__hutch__  # type: ignore[attr-defined]
        # Else each job that fails, or shows a value, would compile these.
        for name in ("errors", "display", "rich"):
            kernel.part(name)
        kernel.load("atexit")
        if loops := sys.modules.pop(f"{__package__}.kernel_await", None):
            loops.loop.close()
        refuse_threads()
        refuse_children()
        refuse_shared_maps()
        refuse_timers()
        for path in mapped_files():  # This also rests OpenMP's threads.
            if any(os.path.commonpath([path, grant]) == grant for grant in writable):
                raise Refusal(
                    f"a job could change the template by writing to {path!r}, which is mapped, so "
                    "add its folder to ro="
                )
        # Libraries put down at a fork what they can take up again: threads, and open fonts.
        with kernel.load("warnings").catch_warnings():
            kernel.load("warnings").simplefilter("ignore")
            os.waitpid(os.fork() or os._exit(0), 0)
        gc.collect()
        self.devices = put_down_devices()
        self.reseeders = kernel.part("seeds").reseeders()
        self.folder = os.getcwd()
        self.order = b""
        self.calls: list[list[list[Any]]] = []
        self.pointed_to: list[Any] = []
        self.fds: list[int] = []
        self.stack = 0
        self.first, self.second = self.go_between(self.join), self.go_between(self.fork)

    def serve(self) -> "NoReturn":
        self.mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        self.stack = stack_pointer()
        self.kernel.count -= 2  # The pool's own cells.
        # A job that exits lets go of its variables, and need not free these.
        self.variables, self.modules = dict(self.kernel.variables), set(sys.modules)
        sys.setrecursionlimit(sys.getrecursionlimit() + OUR_DEPTH)
        orders = _socket.socket(fileno=ORDERS)
        orders.settimeout(None)
        self.orders, inbox = orders, bytearray(MAX_ORDER)
        gather_pages()
        room = _socket.CMSG_SPACE(4 * MAX_FDS)
        while True:
            size, attached, _, _ = orders.recvmsg_into([inbox], room)
            if not size:
                os._exit(0)
            if inbox[:size] != self.order:
                self.take_in(bytes(inbox[:size]))
            self.fds = list(memoryview(attached[0][2]).cast("i"))
            self.run(self.first, 1)
            for fd in self.fds:
                os.close(fd)

    def take_in(self, order: bytes) -> None:
        self.order, self.pointed_to = order, []
        self.calls = [
            [[ctypes.c_long(as_argument(it, self.pointed_to)) for it in call] for call in stage]
            for stage in eval(order, {})  # Lists of numbers, for which `json` is a large import.
        ]
        # A job's collector then leaves alone all that is here, and so copies none of it.
        gc.freeze()

    def go_between(self, work: "Callable[[], None]") -> "Any":
        def job(_: object) -> int:
            # It must return, whatever happens: the template goes on in the same memory.
            try:
                work()
            except BaseException as error:
                self.complain(error)
            return 0

        return Job(job)

    def run(self, job: "Any", depth: int) -> None:
        pid = libc.clone(job, self.stack - depth * STACK_GAP, CLONE_VM | CLONE_VFORK, None)
        if pid < 0:
            self.complain(OSError(f"clone: {os.strerror(ctypes.get_errno())}"), self.fds[0])
        elif os.waitpid(pid, WAIT_FOR_ALL)[1]:
            os._exit(1)  # It was killed, and may have left the memory in any state.

    def complain(self, error: BaseException, report: int = REPORT) -> None:
        libc.write(report, text := str(error).encode(errors="replace")[:1000], len(text))

    def make(self, calls: "list[list[Any]]") -> None:
        for call in calls:
            if libc.syscall(*call) < 0:
                raise OSError(f"system call {call[0].value}: {os.strerror(ctypes.get_errno())}")

    def join(self) -> None:
        for number, fd in enumerate(self.fds, REPORT):
            os.dup2(fd, number)
        self.make(self.calls[0])
        self.run(self.second, 2)

    def fork(self) -> None:
        self.make(self.calls[1])
        if os.fork() == 0:
            try:
                self.settle()
                self.be_interpreter()
            finally:
                os._exit(1)

    def settle(self) -> None:
        try:
            self.orders.detach()
            self.make(self.calls[2])
            os.setsid()
            os.chdir(self.folder)
            for fd, path, access in self.devices:
                if (opened := os.open(path, access)) != fd:
                    os.dup2(opened, fd, inheritable=False)
                    os.close(opened)
            for reseed in self.reseeders:
                reseed()
        except BaseException as error:
            self.complain(error)
            raise
        os.write(REPORT, b"ready")
        os.close(REPORT)

    def be_interpreter(self) -> None:
        self.kernel.link = kernel.Link(os.read(0, wire.MARK_SIZE))
        self.kernel.interruptible = False
        variables = self.kernel.variables
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self.mask)
        self.kernel.serve([])
        exit_as_script(variables, self.modules)


def flush_streams() -> None:
    for name in ("stdout", "stderr"):
        try:
            getattr(sys, name).flush()
        except Exception:
            continue


def is_running_in(variables: "dict[str, Any]") -> bool:
    """Whether a daemon thread is. Python then leaves those variables alone too."""
    frames: dict[int, Any] = sys._current_frames()
    del frames[_thread.get_ident()]
    for frame in frames.values():
        while frame:
            if frame.f_globals is variables:
                return True
            frame = frame.f_back
    return False


def finalize(variables: "dict[str, Any]", modules: "set[str]") -> None:
    """The collector lists only what the job has made. `modules` are the template's."""
    kinds = {it for it in set(map(type, gc.get_objects())) if hasattr(it, "__del__")}
    if any(it.__module__ not in ("_io", "builtins") for it in kinds):
        # The template's frames keep the variables from being collected whole, and these need them.
        own = {it for it in kinds if getattr(it.__del__, "__globals__", None) is variables}
        for value in [it for it in gc.get_objects() if type(it) in own]:
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(value))
        for name in sys.modules.keys() - modules:
            del sys.modules[name]
    for name in reversed(list(variables)):
        variables[name] = variables[name] if name == "__builtins__" else None
    # A full collection also empties the free lists, and so copies their pages.
    gc.collect(2 if gc.get_objects(2) else 1)


def exit_as_script(variables: "dict[str, Any]", modules: "set[str]") -> "NoReturn":
    """Python's exit, but for taking the template's modules apart, which would copy them all."""
    kernel.flush_files()
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    try:
        if threading := sys.modules.get("threading"):
            threading._shutdown()
    finally:
        sys.modules["atexit"]._run_exitfuncs()
        flush_streams()
        if not (_thread._count() and is_running_in(variables)):
            finalize(variables, modules)
        flush_streams()
        kernel.flush_files()
        libc.fflush(None)
        os._exit(0)
