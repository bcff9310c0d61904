"""Takes a live sandbox's snapshots, and looks at what they keep."""

import fcntl
import json
import os
import socket
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import PYTHON, Arg
from host import descendants
from live import Live, ask, connect, eventually, post

# Prints all that a snapshot promises to keep of the folders that are its arguments.
SURVEY = """
import hashlib, json, os, stat, sys

def survey(path, name, found):
    status = os.lstat(path)
    facts = found[name] = {"mode": status.st_mode, "owner": status.st_uid == os.getuid()}
    if "--times" in sys.argv:
        facts["time"] = status.st_mtime_ns
    if not stat.S_ISDIR(status.st_mode):
        facts["names"] = status.st_nlink
    if stat.S_ISLNK(status.st_mode):
        facts["target"] = os.readlink(path)
    elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
        is_locked = status.st_mode & 0o500 < (0o500 if os.path.isdir(path) else 0o400)
        if is_locked:
            os.chmod(path, 0o700)
        facts["attributes"] = {key: os.getxattr(path, key).hex() for key in os.listxattr(path)}
        if os.path.isdir(path):
            for inner in sorted(os.listdir(path)):
                survey(f"{path}/{inner}", f"{name}/{inner}", found)
        else:
            facts["contents"] = hashlib.sha256(open(path, "rb").read()).hexdigest()
        if is_locked:
            os.chmod(path, stat.S_IMODE(status.st_mode))
    return found

print(json.dumps([survey(it, "", {}) for it in sys.argv[1:] if it != "--times"]))
"""

# Has SIGCONT sent to it every millisecond. A stop cancels a timer whose signal is pending, so
# there are many.
WAKE_BY_TIMER = """
import ctypes, struct
signal.signal(signal.SIGCONT, lambda *_: None)
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
for first in range(now := time.monotonic_ns(), now + 10**9, 10**6):
    libc.timer_create(1, struct.pack("8xii48x", signal.SIGCONT, 0), ctypes.byref(timer))
    libc.timer_settime(timer, 1, struct.pack("4q", 1, 0, *divmod(first, 10**9)), None)
"""


def snapshot(box: Live, **fields: Any) -> Any:
    reply = ask(box, "snapshot", **fields)
    assert reply["event"] == "snapshot", reply
    return reply["mark"]


def rollback(box: Live, mark: object, **fields: Any) -> Any:
    reply = ask(box, "rollback", mark=mark, **fields)
    assert reply["event"] == "rolled_back", reply
    return reply


def python(box: Live, code: str, *args: Arg) -> str:
    return box.exec(PYTHON, "-ISc", textwrap.dedent(code), *args).out


def survey(box: Live, *folders: Arg) -> Any:
    return json.loads(python(box, SURVEY, *folders))


def background(box: Live, code: str) -> int:
    """Leaves Python code running, and returns its pid inside once it has called `ready()`."""
    prelude = """
        import mmap, os, signal, time
        waiting, done = os.pipe()
        if os.fork():
            os.close(done)
            os.read(waiting, 1)
            os._exit(0)
        def ready():
            print(os.getpid(), flush=True)
            for stream in (1, 2, done):
                os.close(stream)
    """
    return int(python(box, textwrap.dedent(prelude) + textwrap.dedent(code)))


def workers(supervisor: int) -> list[int]:
    """The processes that work on a sandbox's files."""
    found = []
    for pid in descendants(supervisor):
        with suppress(FileNotFoundError, ProcessLookupError):
            if b"file-worker" in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(pid)
    return found


@contextmanager
def endless_diff(box: Live, folder: Path) -> Iterator[socket.socket]:
    """The connection of a diff that is under way, and has 500 GB of holes to read."""
    assert box.sh(f"cd {folder}; truncate -s 500M $(seq 1000)").code == 0
    supervisor = (box.info() or {})["pid"]
    with tempfile.TemporaryFile() as output, connect(box) as client:
        post(client, "diff", [output.fileno()], format="patch")
        eventually(lambda: workers(supervisor))
        yield client


@contextmanager
def stalled_apply(box: Live, folder: Path) -> Iterator[socket.socket]:
    """The connection of an apply that waits, for as long as the block, for the folder's lock."""
    held, inode = os.open(folder, os.O_DIRECTORY), f":{folder.stat().st_ino} "
    try:
        fcntl.flock(held, fcntl.LOCK_EX)
        client = connect(box)
        post(client, "apply")
        eventually(lambda: Path("/proc/locks").read_text().count(inode) == 2)
        yield client
    finally:
        os.close(held)
