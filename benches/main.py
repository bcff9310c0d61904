"""Measures hutch beside a bare process, bubblewrap, kern, crun and runc, in Markdown tables."""

import argparse
import functools
import json
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import chart
import launch
import launchers
import lines
import sections

SECTIONS: dict[str, Callable[..., sections.Table]] = {
    "throughput": sections.throughput,
    "overhead": sections.overhead,
    "memory": sections.memory,
    "sdk": sections.sdk,
    "pools": sections.pools,
    "grants": sections.grants,
    "masks": sections.masks,
    "network": sections.network,
    "workspaces": sections.workspaces,
    "policy": sections.policy,
    "audit": sections.audit,
    "images": sections.images,
    "vm": sections.vm,
}
# These also take the program and the folder that its lines work in.
LAUNCH_SECTIONS = {"launch": launch.idle, "loaded": launch.loaded}
NAMES = [*LAUNCH_SECTIONS, *SECTIONS]


def print_table(table: sections.Table) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    for name, *figures in (table[0], rule, *table[1:]):
        cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)


def machine() -> str:
    return f"Linux {platform.release()} on {platform.machine()}, {os.cpu_count()} cores"


def print_conditions(hutch: str, folder: Path) -> None:
    """A figure means little without the machine, and the layers that were really on."""
    report = folder / "report.json"
    subprocess.run([hutch, "run", "--report", report, "--", "/bin/true"], check=True)
    print(machine())
    print(f"uid {os.geteuid()}, load average {os.getloadavg()[0]:.2f}")
    print(f"hutch is {os.path.getsize(hutch):,} bytes, and enforces by default:")
    print(json.dumps(json.loads(report.read_text())["enforced"]))


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="SECTION", help=", ".join(NAMES))
    add("--rounds", type=int, help="samples for each figure")
    add("--chart", type=Path, metavar="FILE", help="draw `launch` as an SVG")
    add("--against", action="append", default=[], metavar="HUTCH", help="compare another build")
    add("--lines", default="plain,real", help="what --against compares (default: %(default)s)")
    args = parser.parse_args()
    args.lines = args.lines.split(",")
    for kind, given, known in (("section", args.names, NAMES), ("line", args.lines, lines.LINES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"no {kind} is named {unknown[0]}; choose from {', '.join(known)}")
    args.names = [*args.names, "compare"] if args.against else args.names or NAMES
    if args.chart and "launch" not in args.names:
        parser.error("--chart needs the section launch")
    if args.rounds is not None and args.rounds < 2:
        parser.error("--rounds must be 2 or more")
    args.builds = [os.path.abspath(it) for it in (os.environ["HUTCH"], *args.against)]
    for build in args.builds:
        if not all(Path(build).with_name(name).is_file() for name in lines.PROGRAMS):
            parser.error(f"{build} must be named hutch, and have its other programs beside it")
    return args


def main() -> None:
    args = arguments()
    options = {"rounds": args.rounds} if args.rounds else {}
    hutch = args.builds[0]
    for build in args.builds:
        lines.evict(*(Path(build).with_name(name) for name in lines.PROGRAMS))

    parent = os.environ.get("HUTCH_BENCH_DIR", "/var/tmp")
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-", dir=parent) as scratch:
        folder = Path(scratch).resolve()
        lines.prepare(folder)
        print_conditions(hutch, folder)
        rivals = launchers.available(hutch, folder)
        for rival in rivals:
            if rival.output(["/bin/echo", "works"]) != "works\n":
                raise SystemExit(f"{rival.name} does not run the command that it is given")
        jobs = {name: functools.partial(job) for name, job in SECTIONS.items()}
        jobs |= {name: functools.partial(it, hutch, folder) for name, it in LAUNCH_SECTIONS.items()}
        jobs["compare"] = functools.partial(launch.compare, args.builds, args.lines, folder)
        for name in args.names:
            print(f"\n## {name}\n{jobs[name].func.__doc__}\n", flush=True)
            table = jobs[name](rivals, **options)
            print_table(table)
            if name == "launch" and args.chart:
                args.chart.write_text(chart.draw(table, machine()))
        if args.against:
            print("", *(f"build {n}: {it}" for n, it in enumerate(args.builds, 1)), sep="\n")


if __name__ == "__main__":
    main()
