"""The command that stands for an interpreter resumed from a parked fork (see kernel_marks.py).

It runs in a bare interpreter, whose start is part of every rollback: so it imports little.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select
import sys


def call(address: str) -> _socket.socket:
    parked = _socket.socket(_socket.AF_UNIX)
    try:
        parked.connect("\0" + address)
    except ConnectionError:
        sys.exit("its saved interpreter was killed, as by the memory limit or a revoke")
    return parked


def resume(address: str) -> None:
    """Hands over its pipes, passes signals on, and ends as the resumed interpreter does."""
    waiter = call(address)
    for number in (_signal.SIGINT, _signal.SIGURG):
        _signal.signal(number, lambda *_: None)
    pipes = b"".join(fd.to_bytes(4, sys.byteorder) for fd in range(3))
    waiter.sendmsg([b"r"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, pipes)])
    waiter.setblocking(False)
    _signal.set_wakeup_fd(waiter.fileno())  # Python writes each signal's number to it.
    select.select([waiter], [], [])
    try:
        status = int(waiter.recv(16))
    except (OSError, ValueError):
        status = -_signal.SIGKILL
    if status < 0:
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    resume(sys.argv[1])
