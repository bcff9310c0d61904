"""Builds hutch, runs the test lanes two at a time, and adds up their results.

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
CARGO_TEST = ("cargo", "test", "--locked", "--no-fail-fast", "--", *GUEST_ONLY)


@dataclass(frozen=True)
class Lane:
    name: str
    about: str
    command: Sequence[str]
    # Why the lane can't run on this machine, if it can't.
    obstacle: str | None = None


def lanes(hutch: Path) -> list[Lane]:
    """Every lane, the slowest first."""
    no_root = None if os.geteuid() == 0 else "needs root"
    no_guest = no_root if platform.machine() == "x86_64" else "needs an x86_64 host"

    def pytest(*args: str) -> list[str]:
        return ["env", f"HUTCH={hutch}", *PYTEST, *args]

    def guest(kernel: str) -> Lane:
        boot = ["tests/guest/run", "--kernel", kernel, "--user", "--timeout", "1200"]
        boot += ["--disk", "ext4", "--"]
        about = f"an ordinary user on cgroup v2, under Debian's {kernel} kernel"
        # The guest is the same everywhere, so nothing has a reason to be skipped in it.
        # Even importing a file takes long under emulation.
        files = [
            str(it) for it in Path("tests").glob("*/test_*.py") if "mark.guest" in it.read_text()
        ]
        command = [*boot, "env", "CI=true", *pytest("-m", "guest", *sorted(files))]
        return Lane(f"guest-{kernel}", about, command, no_guest)

    def odd_host(name: str, about: str, tests: str, *options: str) -> Lane:
        boot = ["tests/guest/run", *options, "--timeout", "600", "--"]
        command = [*boot, "env", "CI=true", *pytest(f"tests/guest/hosts.py::{tests}")]
        return Lane(name, about, command, no_guest)

    def btrfs() -> Lane:
        boot = ["tests/guest/run", "--user", "--disk", "btrfs", "--timeout", "600", "--"]
        topics = ("guest/btrfs", "workspaces/test_*")
        files = [str(path) for topic in topics for path in Path("tests").glob(f"{topic}.py")]
        tests = pytest("-m", "guest", *sorted(files))
        about = "workspaces on a file system with reflinks"
        return Lane("btrfs", about, [*boot, "env", "CI=true", *tests], no_guest)

    no_landlock = ("--user", "--append", "lsm=yama")
    no_userns = ("--user", "--kernel", "backports", "--append", "sysctl.user.max_user_namespaces=0")

    rest = "not (root or long or scale or install or network)"

    return [
        Lane("command", "the command and the Python package on this machine", pytest("-m", rest)),
        Lane("install", "the wheel, the crate and git URLs", pytest("-m", "install")),
        guest("stable"),
        guest("backports"),
        btrfs(),
        Lane("cpython", "CPython's tests of processes and sockets", pytest("-m", "long")),
        odd_host("systemd-root", "root and services", "TestSystemdRoot", "--systemd-root"),
        odd_host("systemd-login", "a user's login and units", "TestSystemdLogin", "--systemd"),
        odd_host("no-landlock", "a kernel without Landlock", "TestNoLandlock", *no_landlock),
        odd_host("no-userns", "no user namespaces", "TestNoUserNamespaces", *no_userns),
        Lane("microvm", "the recipe for a microVM", pytest("tests/guest/microvm.py"), no_guest),
        Lane("scale", "many sandboxes and cells, and a large file", pytest("-m", "scale")),
        Lane("network", "the allowlist, with real clients", pytest("-m", "network"), no_root),
        Lane(
            "agents",
            "MCP and the adapters, with the real frameworks",
            ["env", f"HUTCH={hutch}", "tests/agents/run"],
        ),
        Lane("cargo", "the Rust library", CARGO_TEST),
        Lane(
            "root", "what only a root caller can try", pytest("-m", "root and not network"), no_root
        ),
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
    counts = tally(output, exit_status)
    summary = ", ".join(f"{number} {kind}" for kind, number in counts.items() if number)
    detail = output if counts["failed"] or counts["skipped"] else ""
    return counts, f"{detail}{lane.name}: {summary} ({time.monotonic() - began:.0f} s)"


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LANE", help="default: all")
    parser.add_argument("--list", action="store_true", help="print the lanes")
    parser.add_argument("--jobs", type=int, default=2, help="lanes at a time (default: 2)")
    args = parser.parse_args()

    target = subprocess.check_output(["rustc", "--print", "host-tuple"], text=True).strip()
    built = Path(os.environ.get("CARGO_TARGET_DIR", "target"), target, "release", "hutch")
    known = {lane.name: lane for lane in lanes(Path(os.environ.get("HUTCH", built)).resolve())}
    if args.list:
        print("\n".join(f"{lane.name:18}{lane.about}" for lane in known.values()))
        return 0
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no lane is named {unknown[0]}; choose from {', '.join(known)}")
    chosen = [known[name] for name in args.names or known]

    if "HUTCH" not in os.environ and subprocess.call(["cargo", "build", "--release", "--locked"]):
        print("hutch does not build\n0 passed, 1 failed")
        return 1

    total: Counter[str] = Counter()
    with ThreadPoolExecutor(args.jobs) as pool:
        for job in as_completed([pool.submit(run, lane) for lane in chosen if not lane.obstacle]):
            counts, text = job.result()
            total += counts
            print(text, flush=True)
    for lane in chosen:
        if lane.obstacle:
            print(f"{lane.name}: not run, {lane.obstacle}")
            total["failed"] += IN_CI
    print(f"{total['passed']} passed, {total['failed']} failed")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
