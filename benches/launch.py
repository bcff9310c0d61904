"""The time of one launch: of each line beside the peers, and of one build beside another."""

import functools
import os
import random
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import counts
import lines
from launchers import Argv, Launcher, of_line
from sections import Table, interleaved

Samples = dict[str, list[float]]

WARM_UP_ROUNDS = 3
RESAMPLES = 200


def milliseconds(launcher: Launcher, argv: Argv) -> float:
    with launcher.in_its_mounts():
        # The kernel tears namespaces down in the background. Spare the next rival that work.
        time.sleep(0.02)
        began = time.perf_counter()
        launcher.launch(argv)
        elapsed = time.perf_counter() - began
    time.sleep(launcher.lingers)
    return elapsed * 1e3


def sample(launchers: Sequence[Launcher], rounds: int) -> Samples:
    argvs = {it.name: it.argv([lines.TRUE], 0) for it in launchers}
    trials = {it.name: functools.partial(milliseconds, it, argvs[it.name]) for it in launchers}
    interleaved(trials, WARM_UP_ROUNDS)
    return interleaved(trials, rounds)


def ratio(times: Sequence[float], base: Sequence[float], digits: int = 2) -> str:
    """Of the medians, with two standard errors, which come from resampling the rounds."""

    def over(rounds: Sequence[int]) -> float:
        ours, theirs = (statistics.median(it[n] for n in rounds) for it in (times, base))
        return ours / theirs

    rounds = range(len(times))
    error = statistics.stdev(over(random.choices(rounds, k=len(rounds))) for _ in range(RESAMPLES))
    return f"{over(rounds):.{digits}f} ± {2 * error:.{digits}f}"


def tabulate(samples: Samples) -> Table:
    base = "bubblewrap" if "bubblewrap" in samples else "no sandbox"
    table = [["Launcher", "Median, ms", "99th percentile, ms", f"Ratio to {base}"]]
    for name, times in samples.items():
        slow = statistics.quantiles(times, n=100, method="inclusive")[-1]
        against = "1" if name == base else ratio(times, samples[base])
        table.append([name, f"{statistics.median(times):.2f}", f"{slow:.2f}", against])
    return table


def with_every_line(launchers: Sequence[Launcher], hutch: str, folder: Path) -> list[Launcher]:
    bare, _plain, *others = launchers
    ours = {name: of_line(name, hutch, folder) for name in lines.LINES}
    own_path = {**ours["real"].env, "PATH": os.environ["PATH"], "HOME": str(Path.home())}
    at_home = replace(ours["real"], name="hutch, real with toolchains", env=own_path)
    return [bare, *ours.values(), at_home, *others]


def idle(hutch: str, folder: Path, launchers: Sequence[Launcher], rounds: int = 200) -> Table:
    """Time to run /bin/true, from spawn to exit."""
    samples = sample(with_every_line(launchers, hutch, folder), rounds)
    table = tabulate(samples)
    if "bubblewrap" not in samples:
        return table
    verdicts = {"Launcher": "Target"}
    for name, line in lines.LINES.items():
        ours = of_line(name, hutch, folder).name
        measured = statistics.median(samples[ours]) / statistics.median(samples["bubblewrap"])
        verdicts[ours] = f"{line.target:.2f}, {'met' if measured <= line.target else 'missed'}"
    return [[*row, verdicts.get(row[0], "")] for row in table]


@contextmanager
def busy_cores() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(spinner.kill)
        yield


def loaded(hutch: str, folder: Path, launchers: Sequence[Launcher], rounds: int = 200) -> Table:
    """Time to run /bin/true, from spawn to exit, beside one busy loop for each core."""
    with busy_cores():
        return tabulate(sample(with_every_line(launchers, hutch, folder), rounds))


def compare(
    builds: Sequence[str],
    names: Sequence[str],
    folder: Path,
    _launchers: Sequence[Launcher],
    rounds: int = 200,
) -> Table:
    """Builds of hutch, each against the first. The faults leave out those of /bin/true."""
    rivals = {
        (name, number): replace(of_line(name, build, folder), name=f"{name}, build {number}")
        for name in names
        for number, build in enumerate(builds, 1)
    }
    samples = sample(list(rivals.values()), rounds)
    table = [["Line", "Page faults", "Median, ms", "Ratio to build 1"]]
    for (name, number), rival in rivals.items():
        faults = counts.page_faults(rival.argv([], 0), rival.env)
        times, base = samples[rival.name], samples[rivals[name, 1].name]
        against = "1" if number == 1 else ratio(times, base, digits=3)
        table.append([rival.name, str(faults), f"{statistics.median(times):.2f}", against])
    return table
