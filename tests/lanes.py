"""Builds hutch, runs the test lanes side by side, and adds up their results.

Each folder of tests gives a quick lane, and a slow one with its tests that are marked `slow`.
A lane that can't run here is listed, never dropped in silence; with CI=true it is a failure.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

IN_CI = os.environ.get("CI") == "true"
PYTEST = (".venv/bin/python", "-m", "pytest", "-q")
# These two need a guest with systemd, where tests/guest/cgroups runs them.
GUEST_ONLY = ("--skip=limits_outlast_a_reload", "--skip=the_cgroup_goes_where")
CARGO_TEST = ("cargo", "test", "--locked", "--workspace", "--no-fail-fast")
NO_ROOT = None if os.geteuid() == 0 else "needs root"
NO_TESTS_COLLECTED = 5
# Emulation is slow, so these folders' tests get one guest each. The btrfs lane has the stable one.
ONE_KERNEL = {
    **dict.fromkeys(["events", "files", "live", "masks", "net", "policy"], "stable"),
    **dict.fromkeys(["sdk", "web", "workspaces"], "backports"),
}
# Tests also wait, so one lane more than there are cores keeps them busy. A guest takes 2 GB.
JOBS = min(len(os.sched_getaffinity(0)) + 1, 6)


@dataclass(frozen=True)
class Lane:
    name: str
    about: str
    command: Sequence[str]
    # Why the lane can't run on this machine, if it can't.
    obstacle: str | None = None
    may_be_empty: bool = False


def pytest(*args: str) -> list[str]:
    return [*PYTEST, *args]


def features() -> list[Path]:
    """The folders of tests, the largest first. Three have slow lanes of their own."""
    sizes: Counter[Path] = Counter()
    for file in Path("tests").glob("*/test_*.py"):
        sizes[file.parent] += file.stat().st_size
    apart = ("agents", "evals", "vm")
    return [folder for folder, _ in sizes.most_common() if folder.name not in apart]


def tests_in(folder: Path, marks: str) -> list[str]:
    left_out = "install or root or network" if NO_ROOT else "install"
    return pytest(str(folder), "-m", f"{marks} and not ({left_out})")


def quick_lanes() -> list[Lane]:
    lanes = [Lane("cargo", "the Rust library", (*CARGO_TEST, "--", *GUEST_ONLY))]
    lanes += [Lane(it.name, f"{it}/", tests_in(it, "not slow")) for it in features()]
    if NO_ROOT:
        lanes.append(Lane("root", "a root caller, and the test network", (), NO_ROOT))
    return lanes


def slow_lanes(hutch: Path) -> list[Lane]:
    """The longest come first, so that no core idles at the end."""
    no_guest = NO_ROOT if platform.machine() == "x86_64" else "needs an x86_64 host"
    # The guest is the same everywhere, so nothing has a reason to be skipped in it.
    in_guest = ("env", "CI=true", f"HUTCH={hutch}")

    def guest(kernel: str) -> Lane:
        boot = ["tests/guest/run", "--kernel", kernel, "--user", "--timeout", "1500"]
        boot += ["--disk", "ext4", "--"]
        about = f"an ordinary user on cgroup v2, under Debian's {kernel} kernel"
        # Even importing a file takes long under emulation.
        files = [
            str(it)
            for it in Path("tests").glob("*/test_*.py")
            if "mark.guest" in it.read_text() and ONE_KERNEL.get(it.parent.name, kernel) == kernel
        ]
        make_images = ["sh", "-c", '.venv/bin/python tests/support/images.py && exec "$@"', "-"]
        command = [*make_images, *boot, *in_guest, *pytest("-m", "guest", *sorted(files))]
        return Lane(f"guest-{kernel}", about, command, no_guest)

    def odd_host(name: str, about: str, tests: str, *options: str) -> Lane:
        boot = ["tests/guest/run", *options, "--timeout", "600", "--"]
        command = [*boot, *in_guest, *pytest(f"tests/guest/hosts.py::{tests}")]
        return Lane(name, about, command, no_guest)

    def btrfs() -> Lane:
        boot = ["tests/guest/run", "--user", "--disk", "btrfs", "--timeout", "600", "--"]
        topics = ("guest/btrfs", "workspaces/test_*")
        files = [str(path) for topic in topics for path in Path("tests").glob(f"{topic}.py")]
        tests = pytest("-m", "guest", *sorted(files))
        about = "workspaces on a file system with reflinks"
        return Lane("btrfs", about, [*boot, *in_guest, *tests], no_guest)

    no_landlock = ("--user", "--append", "lsm=yama")
    no_userns = ("--user", "--kernel", "backports", "--append", "sysctl.user.max_user_namespaces=0")

    def rest_of(folder: Path) -> Lane:
        about = f"{folder}/: long tests, and root as the second caller"
        return Lane(f"{folder.name}-slow", about, tests_in(folder, "slow"), may_be_empty=True)

    return [
        Lane("install", "the wheel", pytest("-m", "install and not sweep")),
        Lane("agents", "MCP and the adapters, with the real frameworks", ["tests/agents/run"]),
        Lane("evals", "Inspect AI, Harbor and the guide to images", ["tests/evals/run"]),
        guest("stable"),
        guest("backports"),
        btrfs(),
        Lane("vm", "--vm, on an emulator", pytest("tests/vm"), no_guest),
        *map(rest_of, features()),
        odd_host("systemd-root", "root and services", "TestSystemdRoot", "--systemd-root"),
        odd_host("systemd-login", "a user's login and units", "TestSystemdLogin", "--systemd"),
        odd_host("no-landlock", "a kernel without Landlock", "TestNoLandlock", *no_landlock),
        odd_host("no-userns", "no user namespaces", "TestNoUserNamespaces", *no_userns),
    ]


def tally(output: str, exit_status: int) -> Counter[str]:
    """Counts the tests in the summary lines of cargo and pytest."""
    kinds = {"error": "failed", "ignored": "skipped"}
    counts: Counter[str] = Counter()
    for line in re.findall(r"^(?:test result: .*|\d+ \w+.* in [\d.]+s.*)$", output, re.MULTILINE):
        for number, kind in re.findall(r"(\d+) (passed|failed|error|skipped|ignored)", line):
            counts[kinds.get(kind, kind)] += int(number)
    if IN_CI:
        counts["failed"] += counts.pop("skipped", 0)
    # A lane that broke, or that found no test, must not pass for a clean one.
    if not counts["failed"] and (exit_status != 0 or not counts.total()):
        counts["failed"] = 1
    return counts


def run(lane: Lane) -> tuple[Counter[str], str]:
    """Runs a lane, and returns its counts and what to print."""
    began = time.monotonic()
    try:
        done = subprocess.run(
            lane.command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output, exit_status = done.stdout.decode(errors="replace"), done.returncode
    except OSError as error:
        output, exit_status = f"{error}\n", 127
    if lane.may_be_empty and exit_status == NO_TESTS_COLLECTED:
        return Counter(), f"{lane.name}: no tests"
    counts = tally(output, exit_status)
    summary = ", ".join(f"{number} {kind}" for kind, number in counts.items() if number)
    detail = output if counts["failed"] or counts["skipped"] else ""
    return counts, f"{detail}{lane.name}: {summary} ({time.monotonic() - began:.0f} s)"


def build(with_rust_tests: bool) -> bool:
    """The optimised build ends on one core, which leaves the other to the Rust tests' build."""
    commands = [] if "HUTCH" in os.environ else [["cargo", "build", "--release", "--locked"]]
    if with_rust_tests:
        commands.append(["nice", *CARGO_TEST, "--no-run", "--quiet"])
    builds = [subprocess.Popen(command) for command in commands]
    statuses = [it.wait() for it in builds]
    return not any(statuses)


def run_all(lanes: Sequence[Lane], jobs: int) -> Counter[str]:
    total: Counter[str] = Counter()
    with ThreadPoolExecutor(jobs) as pool:
        for job in as_completed([pool.submit(run, lane) for lane in lanes if not lane.obstacle]):
            counts, text = job.result()
            total += counts
            print(text, flush=True)
    for lane in lanes:
        if lane.obstacle:
            print(f"{lane.name}: not run, {lane.obstacle}")
            total["failed"] += IN_CI
    return total


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LANE", help="default: the quick lanes")
    parser.add_argument("--slow", action="store_true", help="run the slow lanes")
    parser.add_argument("--all", action="store_true", help="run the quick, then the slow lanes")
    parser.add_argument("--list", action="store_true", help="print the lanes")
    parser.add_argument("--jobs", type=int, default=JOBS, help=f"lanes at a time (here: {JOBS})")
    args = parser.parse_args()

    target = subprocess.check_output(["rustc", "--print", "host-tuple"], text=True).strip()
    built = Path(os.environ.get("CARGO_TARGET_DIR", "target"), target, "release", "hutch")
    hutch = Path(os.environ.get("HUTCH", built)).resolve()
    quick, slow = quick_lanes(), slow_lanes(hutch)
    if args.list:
        for title, lanes in ("Quick", quick), ("Slow", slow):
            print(f"{title}:", *(f"  {lane.name:18}{lane.about}" for lane in lanes), sep="\n")
        return 0
    known = [lane.name for lane in quick + slow]
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no lane is named {unknown[0]}; choose from {', '.join(known)}")
    takes_quick, takes_slow = args.all or not (args.slow or args.names), args.all or args.slow
    quick = [lane for lane in quick if takes_quick or lane.name in args.names]
    slow = [lane for lane in slow if takes_slow or lane.name in args.names]

    if slow and subprocess.call(["tests/setup", "--all"]):
        print("the slow lanes cannot be set up\n0 passed, 1 failed")
        return 1
    if not build(with_rust_tests=any(lane.name == "cargo" for lane in quick)):
        print("hutch does not build\n0 passed, 1 failed")
        return 1
    os.environ["HUTCH"] = str(hutch)
    # The guests then find the tests compiled.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    began = time.monotonic()
    # Apart, since a launch beside a slow test's crowd of cgroups may put off clearing stale ones.
    total = run_all(quick, args.jobs) + run_all(slow, args.jobs)
    print(f"{time.monotonic() - began:.0f} s after the build")
    print(f"{total['passed']} passed, {total['failed']} failed")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
