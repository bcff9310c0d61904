"""The measurements. Each returns a table, headings first.

Rivals take turns in a shuffled order, so that a change in the machine's load hits all alike.
"""

import functools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from launchers import Argv, Launcher
from lines import TRUE

Table = list[list[str]]

# Each is timed from within, which leaves the launch out. The number is how often it repeats.
WORKLOADS = {
    "CPU-bound Python": ("sum(n * n % 7 for n in range(1000))", 2_000),
    "getppid": ("os.getppid()", 500_000),
    "open and close": ("os.close(os.open('/usr/bin/env', os.O_RDONLY))", 50_000),
}


def interleaved(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name in random.sample(list(trials), len(trials)):
            samples[name].append(trials[name]())
    return samples


def launches_between(argv: Argv, env: Mapping[str, str], start: float, end: float) -> int:
    launcher = Launcher("worker", lambda command, _slot: command, env)
    time.sleep(max(0, start - time.monotonic()))
    count = 0
    while True:
        launcher.launch(argv)
        if time.monotonic() > end:
            return count
        count += 1


def throughput(launchers: Sequence[Launcher], rounds: int = 3) -> Table:
    """Launches of /bin/true a second, with several launchers at once."""

    def rate(launcher: Launcher, workers: int) -> float:
        lines = [launcher.argv([TRUE], slot) for slot in range(workers)]
        with launcher.in_its_mounts(), ProcessPoolExecutor(workers) as pool:
            start, seconds = time.monotonic() + 0.4, 1.5
            window = (launcher.env, start, start + seconds)
            jobs = [pool.submit(launches_between, argv, *window) for argv in lines]
            return sum(job.result() for job in jobs) / seconds

    columns = {
        workers: interleaved(
            {it.name: functools.partial(rate, it, workers) for it in launchers}, rounds
        )
        for workers in (1, 2, 16)
    }
    table = [["launcher", *(f"{workers} at once" for workers in columns)]]
    for launcher in launchers:
        medians = (statistics.median(column[launcher.name]) for column in columns.values())
        table.append([launcher.name, *(f"{median:.0f}" for median in medians)])
    return table


def overhead(launchers: Sequence[Launcher], rounds: int = 31) -> Table:
    """Time for one step of a running Python program. The ratio is the median over the rounds."""

    def microseconds(launcher: Launcher, step: str, repeats: int) -> float:
        code = f"import timeit; print(timeit.timeit({step!r}, 'import os', number={repeats}))"
        return float(launcher.output(["/usr/bin/python3", "-ISc", code])) / repeats * 1e6

    rivals = [launcher for launcher in launchers if launcher.name in ("no sandbox", "hutch")]
    table = [["workload", "bare µs", "hutch µs", "ratio"]]
    for name, workload in WORKLOADS.items():
        trials = {it.name: functools.partial(microseconds, it, *workload) for it in rivals}
        samples = interleaved(trials, rounds)
        bare, inside = samples["no sandbox"], samples["hutch"]
        ratios = [ours / theirs for ours, theirs in zip(inside, bare, strict=True)]
        table.append([name, *(f"{statistics.median(row):.3f}" for row in (bare, inside, ratios))])
    return table


def kibibytes(file: str, *names: str) -> int:
    rows = (line.split() for line in Path(file).read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0].rstrip(":") in names)


def process_tree(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from process_tree(int(child))


def memory(launchers: Sequence[Launcher], rounds: int = 3) -> Table:
    """Memory for each of 50 idle sandboxes that run `cat`, which is counted in."""
    count = 50

    def kernel_kibibytes() -> int:
        time.sleep(1)
        return kibibytes("/proc/meminfo", "Slab", "KernelStack", "PageTables", "Percpu")

    def measure(launcher: Launcher) -> tuple[float, float, float]:
        before = kernel_kibibytes()
        with launcher.in_its_mounts(), ExitStack() as stack:
            pids: list[int] = []
            for slot in range(count):
                argv, pipe = launcher.argv(["/bin/cat"], slot), subprocess.PIPE
                process = subprocess.Popen(
                    argv, env=launcher.env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
                )
                stack.enter_context(process)
                assert process.stdin
                assert process.stdout
                os.write(process.stdin.fileno(), b"x")
                if process.stdout.read(1) != b"x":
                    raise SystemExit(f"{launcher.name} did not keep `cat` running")
                pids.extend(process_tree(process.pid))
            kernel = kernel_kibibytes() - before
            try:
                user = sum(kibibytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in pids) / count
            except PermissionError:
                user = float("nan")  # Only root may look into a process that guards its memory.
            return len(pids) / count, user, kernel / count

    samples = [{it.name: measure(it) for it in launchers} for _ in range(rounds)]
    table = [["launcher", "processes", "their PSS, KiB", "kernel growth, KiB"]]
    for launcher in launchers:
        columns = zip(*(sample[launcher.name] for sample in samples), strict=True)
        table.append([launcher.name, *(f"{statistics.median(it):.0f}" for it in columns)])
    return table


def table_from(script: str, rounds: int, python: str, imports: str) -> Table:
    """Runs a script of this folder that prints a table, with `imports` on its path."""
    here = Path(__file__).resolve().parent
    env = {**os.environ, "PYTHONPATH": str(here.parent / imports)}
    printed = subprocess.check_output([python, here / script, str(rounds)], env=env)
    table: Table = json.loads(printed)
    return table


def sdk(_launchers: Sequence[Launcher], rounds: int = 31) -> Table:
    """The Python SDK, each job beside its peer, all with one interpreter."""
    # `benches/run` puts the peers' environment first on the path.
    return table_from("cells.py", rounds, "python3", "python")


def pools(_launchers: Sequence[Launcher], rounds: int = 2000) -> Table:
    """Forked pools beside plain processes, sustained over `rounds` jobs with every core busy."""
    return table_from("pools.py", rounds, "python3", "python")


def grants(_launchers: Sequence[Launcher], rounds: int = 31) -> Table:
    """Changes to a running sandbox. Its first grant of a host also starts the relay."""
    return table_from("grants.py", rounds, sys.executable, "python")


def masks(_launchers: Sequence[Launcher], rounds: int = 21) -> Table:
    """The search for secrets at a launch, and the time until a running sandbox has masked one."""
    return table_from("masks.py", rounds, sys.executable, "benches")


def network(_launchers: Sequence[Launcher], rounds: int = 7) -> Table:
    """Through the relay and directly, to servers on this machine that share its cores."""
    return table_from("network.py", rounds, sys.executable, "tests/support")


def workspaces(_launchers: Sequence[Launcher], rounds: int = 101) -> Table:
    """A --cow folder and its kept workspace, each command from spawn to exit."""
    return table_from("workspaces.py", rounds, sys.executable, "benches")


def policy(_launchers: Sequence[Launcher], rounds: int = 2001) -> Table:
    """One decision as a supervisor waits for it, by the embedded engine and by OPA on loopback."""
    return table_from("policy.py", rounds, sys.executable, "tests/support")


def audit(_launchers: Sequence[Launcher], rounds: int = 21) -> Table:
    """A pytest run with and without the audit log. The ratio is the median over the rounds."""
    return table_from("audit.py", rounds, "python3", "benches")


def images(_launchers: Sequence[Launcher], rounds: int = 100) -> Table:
    """A pull of Debian over TLS on loopback, and /bin/true run from it, from spawn to exit."""
    return table_from("containers.py", rounds, sys.executable, "tests/support")


def vm(_launchers: Sequence[Launcher], rounds: int = 15) -> Table:
    """/bin/true in an emulated microVM, from spawn to exit, beside a bare boot of its kernel."""
    return table_from("microvm.py", rounds, sys.executable, "tests/support")
