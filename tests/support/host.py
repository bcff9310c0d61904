"""Looks at a sandbox from the host's side: its processes, mounts and cgroups."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def eventually(condition: Callable[[], object], seconds: float = 240) -> bool:
    """Whether the condition comes to hold."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def parse_status(text: str) -> dict[str, str]:
    """The fields of a /proc/PID/status file."""
    fields = (line.partition(":") for line in text.splitlines())
    return {name: value.strip() for name, _, value in fields}


def status(pid: int) -> dict[str, str]:
    """The status of a process, or nothing if it is gone."""
    try:
        return parse_status(Path(f"/proc/{pid}/status").read_text(errors="replace"))
    except (FileNotFoundError, ProcessLookupError):
        return {}


def descendants(ancestor: int) -> list[int]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    parents = {pid: int(status(pid).get("PPid", 0)) for pid in pids}
    found = [ancestor]
    for parent in found:
        found.extend(pid for pid in parents if parents[pid] == parent)
    return found[1:]


def descendants_at_once(ancestor: int) -> Iterator[int]:
    """Quick enough to catch a short-lived process on a busy machine, but it may miss one."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for task in os.listdir(f"/proc/{ancestor}/task"):
            with suppress(FileNotFoundError, ProcessLookupError):
                for pid in Path(f"/proc/{ancestor}/task/{task}/children").read_text().split():
                    yield int(pid)
                    yield from descendants_at_once(int(pid))


def descendant_named(ancestor: int, name: str) -> int:
    """Waits for the descendant that runs the named program."""

    def matches() -> list[int]:
        return [pid for pid in descendants(ancestor) if status(pid).get("Name") == name]

    assert eventually(matches), f"no {name} below process {ancestor}"
    return matches()[0]


def open_files(pid: int) -> list[str]:
    """Where a process's descriptors lead. Any of them may be closed meanwhile, and it may end."""
    targets = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                targets.append(os.readlink(f"/proc/{pid}/fd/{number}"))
    return targets


def survivors() -> list[int]:
    """Reaps this process's dead children, and lists the descendants that are left."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return descendants(os.getpid())


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Keeps orphans below this process, where `survivors` sees them. Kills any that remain."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        for pid in survivors():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: not survivors())
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def mount_points() -> list[str]:
    return [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]


def sandbox_cgroups() -> set[Path]:
    """Every cgroup on the host that bears hutch's name."""
    folders = (Path(folder) for folder, _, _ in os.walk("/sys/fs/cgroup"))
    return {folder for folder in folders if folder.name.startswith("hutch-")}


def vacant(cgroups: Iterable[Path]) -> list[Path]:
    """Those that exist and hold no process. One with processes is another test's."""
    found = []
    for cgroup in cgroups:
        with suppress(OSError):
            if not (cgroup / "cgroup.procs").read_text():
                found.append(cgroup)
    return found


def cgroups_holding(pid: int) -> set[Path]:
    """The cgroups of hutch's that a process is in."""
    names = {
        part
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()
        for part in line.split("/")
    }
    return {folder for folder in sandbox_cgroups() if folder.name in names}


def cgroups_below(ancestor: int) -> set[Path]:
    """The cgroups of hutch's that a process's descendants are in."""
    names: set[str] = set()
    for pid in descendants(ancestor):
        with suppress(FileNotFoundError, ProcessLookupError):
            names.update(Path(f"/proc/{pid}/cgroup").read_text().replace("\n", "/").split("/"))
    own = Path(f"/proc/{ancestor}/cgroup").read_text()
    return {f for f in sandbox_cgroups() if f.name in names and f.name not in own}
