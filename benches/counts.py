"""Counts a launch's page faults and system calls, which hold steady where its time does not.

Each count is the least of several runs, as a busy machine only adds to it.
"""

import ctypes
import functools
import operator
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from lines import TRUE

PR_SET_CHILD_SUBREAPER = 36
SILENT = subprocess.DEVNULL
# How often these are made depends on which process gets ahead.
WAITS = {"futex", "poll", "ppoll", "epoll_wait", "epoll_pwait", "sched_yield", "clock_nanosleep"}


def page_faults(prefix: Sequence[str], env: Mapping[str, str], runs: int = 15) -> int:
    """What `prefix` adds to the faults of /bin/true, in all its processes."""

    def least(*argv: str) -> int:
        counter = [sys.executable, "-S", __file__, str(runs), *argv]
        return int(subprocess.check_output(counter, env=env, cwd="/"))

    return least(*prefix, TRUE) - least(TRUE)


def faults_of_one_run(argv: Sequence[str]) -> int:
    """Takes a process with no other children, since it adopts the orphans and waits for all."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise SystemExit("cannot adopt orphans")
    silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]
    first = os.posix_spawn(argv[0], list(argv), os.environ, file_actions=silence)
    faults = 0
    with suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, 0)
            if pid == first and status:
                raise SystemExit(f"wait status {status} from: {' '.join(argv)}")
            faults += usage.ru_minflt + usage.ru_majflt
    return faults


def system_calls(prefix: Sequence[str], env: Mapping[str, str], runs: int = 7) -> Counter[str]:
    """The calls of all the processes of `prefix`, by name, but for waits and /bin/true's own."""
    return functools.reduce(operator.and_, (calls_of_one_run(prefix, env) for _ in range(runs)))


def calls_of_one_run(prefix: Sequence[str], env: Mapping[str, str]) -> Counter[str]:
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        argv = ["strace", "-f", "-o", log.name, *prefix, TRUE]
        subprocess.run(
            argv, env=env, cwd="/", stdin=SILENT, stdout=SILENT, stderr=SILENT, check=True
        )
        traced = re.findall(r"^(\d+) +(\w+)\((.*)", log.read(), re.MULTILINE)
    calls: Counter[str] = Counter()
    command = None
    for pid, name, arguments in traced:
        # A launch tests one lock for each cgroup of another sandbox, to see if that is stale.
        if pid != command and name not in WAITS and "F_OFD_GETLK" not in arguments:
            calls[name] += 1
        if name == "execve" and arguments.startswith(f'"{TRUE}"'):
            command = pid
    return calls


if __name__ == "__main__":
    print(min(faults_of_one_run(sys.argv[2:]) for _ in range(int(sys.argv[1]))))
