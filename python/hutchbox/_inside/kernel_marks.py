"""Saves the interpreter as a parked fork, which only ever forks again, and so never changes.

    parked fork ── waiter ── resumed interpreter
                     └─ socket ─ stand-in (stand_in.py), a command that the host started

The host can signal and wait for commands alone. So a stand-in brings each resumed interpreter its
pipes, and the waiter passes the stand-in's signals one way and the exit status the other.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import gc
import os
import select
import sys
import warnings

from .kernel import REQUESTS, STDERR, STDOUT, Link, encoded, identities
from .kernel_holdings import Holdings, Places, Refusal

# It adopts every orphan of the first interpreter, so all of its forks stay below it.
EXEC_PARENT = os.getppid()
TIMERS = (_signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF)

# The waiter and the stand-in, if this interpreter was resumed.
attendants: "list[int]" = []
places: "Places | None" = None


def answer(link: Link, request: str, address: str) -> "dict[str, bytes]":
    """A `park` returns once in this process, and once more in each that is resumed from it."""
    global places
    fields = {}
    try:
        if request == "park":
            fields = park(link, address)
        elif request == "hold":
            places = Places()
        elif places:
            fields = {"losses": encoded("\n".join(places.enter()))}
    except Exception as error:
        return {"refusal": encoded(reason(error))}
    pids = " ".join(map(str, [os.getpid(), *attendants]))
    return {**fields, "pids": pids.encode(), "parent": b"%d" % EXEC_PARENT}


def reason(error: BaseException) -> str:
    if isinstance(error, BlockingIOError):
        return "no process can be started; raise the pids limit, or forget a mark"
    if isinstance(error, PermissionError) and error.filename is None:
        return "the seccomp profile forbids a fork or a Unix socket; use the default one"
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of native threads, which Holdings has judged.
        return os.fork()


class Settings:
    """What forking, parking or the waiter would alter. Creating it stills the interpreter."""

    def __init__(self) -> None:
        self.mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        self.collects = gc.isenabled()
        gc.disable()
        self.on_child = _signal.getsignal(_signal.SIGCHLD)
        self.timers = {timer: _signal.getitimer(timer) for timer in TIMERS}
        self.wakeup = _signal.set_wakeup_fd(-1)
        random = sys.modules.get("random")
        self.random = random.getstate() if random and hasattr(random, "getstate") else None

    def restore_after_fork(self) -> None:
        if self.random:
            sys.modules["random"].setstate(self.random)
        _signal.signal(_signal.SIGCHLD, self.on_child or _signal.SIG_DFL)
        for timer, times in self.timers.items():
            _signal.setitimer(timer, *times)

    def release(self) -> None:
        _signal.set_wakeup_fd(self.wakeup)
        if self.collects:
            gc.enable()
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self.mask)


def park(link: Link, address: str) -> "dict[str, bytes]":
    global places
    if EXEC_PARENT == 1:  # What init adopts is ended along with any command that is killed.
        raise Refusal("a forked pool's interpreter can't be saved, so drop fork=True")
    holdings = Holdings()
    settings = Settings()
    try:
        report, reporter = _socket.socketpair()
        with contextlib.closing(report), contextlib.closing(reporter):
            if middle := fork():
                reporter.close()
                with contextlib.suppress(ChildProcessError):  # A cell may ignore SIGCHLD.
                    os.waitpid(middle, 0)
                said = report.recv(4096)
                if not said.isdigit():
                    raise Refusal(said.decode(errors="replace") or "the copy was killed")
                return {"parked": said}
            try:
                listener = settle(holdings, address)
                reporter.send(b"%d" % os.getpid())
            except BaseException as error:
                reporter.send(encoded(reason(error)))
                os._exit(1)
        try:
            resume(link, holdings, listener)
            settings.restore_after_fork()
        except BaseException:
            os._exit(1)
        places = holdings.places
        return {}
    finally:
        settings.release()


def settle(holdings: Holdings, address: str) -> _socket.socket:
    """Leaves the interpreter's family, where a cell's `wait` or an interrupt would find it."""
    if fork():
        os._exit(0)
    os.setsid()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    holdings.put_down()
    listener = _socket.socket(_socket.AF_UNIX)
    listener.settimeout(None)
    listener.bind("\0" + address)
    listener.listen(8)
    return listener


def resume(link: Link, holdings: Holdings, listener: _socket.socket) -> None:
    """Waits for stand-ins, and returns in a new interpreter for each."""
    while True:
        caller = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        pipes: list[int] = []
        try:
            stand_in, pipes = hear(caller)
            holdings.check_maps()
            if fork() == 0:
                break
        except (OSError, Refusal) as error:
            complain(pipes, error)
        caller.close()
        for fd in pipes:
            os.close(fd)
    listener.close()
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    try:
        if interpreter := fork():
            attend(interpreter, caller)
    except OSError as error:
        complain(pipes, error)
        raise
    caller.close()
    os.setsid()
    attendants[:] = os.getppid(), stand_in
    for index, copy in enumerate((REQUESTS, STDOUT, STDERR)):
        os.dup2(pipes[index], copy, inheritable=False)
        os.close(pipes[index])
    link.pid, link.identities = os.getpid(), identities()
    holdings.take_up()


def hear(caller: _socket.socket) -> "tuple[int, list[int]]":
    """The stand-in's pid and pipes."""
    peer = memoryview(caller.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("i")
    if peer[0] == 0 or peer[1] != os.getuid():
        raise Refusal("the caller is not of this sandbox")
    caller.settimeout(5)
    _, attached, _, _ = caller.recvmsg(1, _socket.CMSG_SPACE(12))
    if not attached:
        raise Refusal("the caller brought no pipes")
    return peer[0], list(memoryview(attached[0][2]).cast("i"))


def complain(pipes: "list[int]", error: Exception) -> None:
    with contextlib.suppress(OSError, IndexError):
        os.write(pipes[2], encoded(reason(error)))


def attend(interpreter: int, stand_in: _socket.socket) -> None:
    """The waiter's life. The interpreter ends with its stand-in."""
    woken, waker = os.pipe2(os.O_NONBLOCK)
    _signal.set_wakeup_fd(waker)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGCHLD])
    poller = select.poll()
    for fd in (woken, stand_in.fileno()):
        poller.register(fd, select.POLLIN)
    try:
        while not (ended := os.waitpid(interpreter, os.WNOHANG))[0]:
            for fd, _ in poller.poll():
                numbers = os.read(fd, 64)
                if not numbers:
                    os.killpg(interpreter, _signal.SIGKILL)
                    os._exit(0)
                for number in numbers if fd != woken else ():
                    (os.killpg if number == _signal.SIGINT else os.kill)(interpreter, number)
        stand_in.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))
    finally:
        os._exit(0)
