"""What the search for secrets adds to a launch, beside `find`, and how long a secret that the host
saves stays open to a command that is already running. It prints its table as JSON.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from sections import Table, interleaved

# Folders, and files in each.
TREES = ((50, 10), (1_000, 100), (10_000, 10))
# Prints for how long each file that it is told of had contents.
READER = """
import os, sys, time
def size(path):
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0
for path in map(str.strip, sys.stdin):
    print(flush=True)
    give_up = time.perf_counter() + 0.5
    while not size(path) and time.perf_counter() < give_up:
        pass
    began = time.perf_counter()
    while size(path):
        pass
    print((time.perf_counter() - began) * 1e3, flush=True)
"""


def plant(tree: Path, folders: int, files: int) -> None:
    for number in range(folders):
        folder = tree / str(number // 100) / str(number)
        folder.mkdir(parents=True)
        for name in range(files):
            (folder / f"module_{name}.py").touch()
    (tree / ".env").write_text("secret")


def milliseconds(*argv: str | Path) -> float:
    time.sleep(0.02)
    began = time.perf_counter()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return (time.perf_counter() - began) * 1e3


def windows(hutch: str, tree: Path, rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {".env": [], "new.env": []}
    argv = [hutch, "run", "--quiet", "--ro", str(tree), "--", "/usr/bin/python3", "-c", READER]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
        assert reader.stdin
        assert reader.stdout
        for number in range(rounds):
            for kind, times in samples.items():
                path = tree / (kind if kind == ".env" else f"0/0/{number}.env")
                print(path, file=reader.stdin, flush=True)
                reader.stdout.readline()
                # At any point of hutch's interval.
                time.sleep(0.05 + 0.3 * number / rounds)
                (tree.parent / "saved").write_text("secret")
                (tree.parent / "saved").rename(path)
                times.append(float(reader.stdout.readline()))
    return samples


def measure(rounds: int, folder: Path) -> Table:
    hutch, find = os.environ["HUTCH"], shutil.which("find") or "/usr/bin/find"
    table = [["files in folders", "added ms", "find ms", "saved, open ms", "new, open ms"]]
    for folders, files in TREES:
        tree = folder / str(folders)
        plant(tree, folders, files)
        os.sync()
        trials = {
            "plain": partial(milliseconds, hutch, "run", "--", "/bin/true"),
            "grant": partial(milliseconds, hutch, "run", "--ro", tree, "--", "/bin/true"),
            "find": partial(milliseconds, find, tree, "-name", ".env"),
        }
        times = {name: statistics.median(it) for name, it in interleaved(trials, rounds).items()}
        spans = windows(hutch, tree, rounds).values()
        table.append(
            [
                f"{folders * files:,} in {folders:,}",
                f"{times['grant'] - times['plain']:.1f}",
                f"{times['find']:.1f}",
                *(f"{statistics.median(it):.1f}, at most {max(it):.1f}" for it in spans),
            ]
        )
    return table


if __name__ == "__main__":
    parent = os.environ.get("HUTCH_BENCH_DIR", "/var/tmp")
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-", dir=parent) as folder:
        print(json.dumps(measure(int(sys.argv[1]), Path(folder))))
