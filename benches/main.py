"""Measures hutch beside a bare process, bubblewrap, kern and runc, and prints Markdown tables."""

import argparse
import json
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import chart
import launchers
import sections

SECTIONS: dict[str, Callable[..., sections.Table]] = {
    "launch": sections.launch,
    "throughput": sections.throughput,
    "overhead": sections.overhead,
    "memory": sections.memory,
    "sdk": sections.sdk,
    "grants": sections.grants,
    "masks": sections.masks,
    "network": sections.network,
    "workspaces": sections.workspaces,
    "policy": sections.policy,
    "audit": sections.audit,
}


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, help="samples for each figure")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw `launch` as an SVG")
    args = parser.parse_args()
    if args.chart and "launch" not in (args.names or SECTIONS):
        parser.error("--chart needs the section launch")
    if unknown := [name for name in args.names if name not in SECTIONS]:
        parser.error(f"no section is named {unknown[0]}; choose from {', '.join(SECTIONS)}")
    if args.rounds is not None and args.rounds < 2:
        parser.error("--rounds must be 2 or more")
    options = {"rounds": args.rounds} if args.rounds else {}

    hutch = os.environ["HUTCH"]
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-") as folder:
        print_conditions(hutch, Path(folder))
        rivals = launchers.available(hutch, Path(folder))
        for rival in rivals:
            if rival.output(["/bin/echo", "works"]) != "works\n":
                raise SystemExit(f"{rival.name} does not run the command that it is given")
        for name in args.names or SECTIONS:
            print(f"\n## {name}\n{SECTIONS[name].__doc__}\n", flush=True)
            table = SECTIONS[name](rivals, **options)
            print_table(table)
            if name == "launch" and args.chart:
                args.chart.write_text(chart.draw(table, machine()))


if __name__ == "__main__":
    main()
