"""Forked pools beside plain processes: jobs a second with every core busy, and idle memory.

It prints its table as JSON, as it runs in the peers' environment, which has pandas.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cells import PANDAS_JOB, expect
from hutchbox import Pool
from launchers import small_environment
from sections import Table

# On both sides, so that a core has work while a job waits.
AT_ONCE = 2 * len(os.sched_getaffinity(0))
# The sides take turns, so that a slow minute of the machine is shared between them.
TURNS = 4
IDLE = 50


def seconds(work: Callable[[int], list[str]], count: int, output: str) -> float:
    began = time.perf_counter()
    printed = work(count)
    taken = time.perf_counter() - began
    expect(repr(set(printed)), repr({output}))
    return taken


def rates(code: str, output: str, preload: list[str], jobs: int) -> tuple[float, float]:
    """Jobs a second, forked and as new processes."""
    argv, env = [sys.executable, "-c", code], small_environment()
    with (
        Pool(preload=preload, fork=True, size=AT_ONCE) as pool,
        ThreadPoolExecutor(AT_ONCE) as cold,
    ):

        def forked(count: int) -> list[str]:
            return [it.stdout if it.ok else it.status for it in pool.map([code] * count)]

        def process(_: int) -> str:
            return subprocess.check_output(argv, env=env, text=True)

        sides = (forked, lambda count: list(cold.map(process, range(count))))
        count = max(jobs // TURNS, 1)
        turns = [[seconds(side, count, output) for side in sides] for _ in range(TURNS)]
    ours, theirs = (count * TURNS / sum(side) for side in zip(*turns, strict=True))
    return ours, theirs


def memory_below(pid: int) -> int:
    """In KiB, of all descendants: each one's share of its pages, and its page tables."""
    total = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        for child in map(int, (task / "children").read_text().split()):
            for name, field in (("smaps_rollup", "Pss:"), ("status", "VmPTE:")):
                # An ordinary user may not look into init. Its status has a bound.
                try:
                    text = Path(f"/proc/{child}/{name}").read_text()
                except PermissionError:
                    text, field = Path(f"/proc/{child}/status").read_text(), "RssAnon:"
                total += int(text.partition(field)[2].split()[0])
            total += memory_below(child)
    return total


def idle_mebibytes(fork: bool) -> float:
    """What one more waiting sandbox with pandas takes, with its supervisor and its init."""
    with Pool(preload=["pandas"], fork=fork, size=1) as pool, contextlib.ExitStack() as leases:

        def after_leasing(count: int) -> int:
            for _ in range(count):
                leases.enter_context(pool.sandbox())
            while pool.ready < 1:
                time.sleep(0.01)
            return memory_below(os.getpid())

        before, count = after_leasing(1), IDLE if fork else IDLE // 10
        return (after_leasing(count) - before) / count / 1024


def measure(jobs: int) -> Table:
    table = [["figure", "forked", "peer", "its figure", "times better"]]
    for name, peer, trial in (
        ("trivial jobs a second", "python -c pass", ("pass", "", [])),
        ("pandas jobs a second", "cold processes", (PANDAS_JOB, "6\n", ["pandas"])),
    ):
        ours, theirs = rates(*trial, jobs)
        table.append([name, f"{ours:.1f}", peer, f"{theirs:.1f}", f"{ours / theirs:.2f}"])
    ours, theirs = idle_mebibytes(True), idle_mebibytes(False)
    idle = ["MiB for an idle sandbox with pandas", f"{ours:.2f}", "without fork", f"{theirs:.1f}"]
    return [*table, [*idle, f"{theirs / ours:.2f}"]]


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
