#!/usr/bin/python3
"""Writes packaging/hutch.ld, which keeps the code that launches run together in `hutch`.

It builds the release, runs the benchmark's lines to see which functions they execute, and links
again with those first. The result is left in target/order/, with and without the ordering, for
`benches/run --against`. It takes root on x86-64, to trace init.
"""

import argparse
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import lines
from executed import Executed, trace

CHECKOUT = Path(__file__).resolve().parent.parent
SCRIPT = CHECKOUT / "packaging" / "hutch.ld"
TARGET = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target")
RELEASE = TARGET / "x86_64-unknown-linux-gnu" / "release"
OUT = TARGET / "order"
LINK_COMMAND = OUT / "link-command"
# As build.rs passes them.
LINK_OPTIONS = "-Wl,--no-eh-frame-hdr,--icf=all"
# Which functions run depends a little on which process gets ahead.
RUNS = 3

# Of what would name a backtrace's frames. Smaller functions and sorts may be shared with others.
SYMBOLISER = r"\._R(?!.*4sort).*(5gimli|9addr2line|14rustc_demangle|11miniz_oxide)"
SYMBOLISER_LEAST = 600

NO_UNWINDING = """\
  /* A release build aborts on a panic, so the unwind tables of std and libc are never read. */
  /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) }
"""
HEADING = """\
/* Written by benches/order.py. build.rs decides where it applies.

   The kernel maps code 64 KiB at a time, in a fault that a launch can feel, and maps it again after
   a clone. So the functions that a launch runs lie together. The patterns hold no symbol's hash,
   and one that is stale costs time and nothing else. */
"""


@dataclass(frozen=True)
class Section:
    """The least code that the linker can move: a Rust function, or an object file of C."""

    # A pattern for the function's section, or for the file.
    pattern: str
    is_rust: bool


def build() -> None:
    """Keeps the optimised object of `hutch`, and the command that links it."""
    release = ["--release", "--locked", "--bin"]
    for program in lines.PROGRAMS[1:]:
        subprocess.run(["cargo", "build", *release, program], cwd=CHECKOUT, check=True)
    keep = ["--", "-C", "save-temps", "--print", "link-args"]
    # With nothing to build it prints nothing, and the last command still holds.
    if printed := subprocess.check_output(
        ["cargo", "rustc", *release, "hutch", *keep], cwd=CHECKOUT
    ):
        LINK_COMMAND.write_bytes(printed)


def link(name: str, script: str, *options: str) -> Path:
    """Makes the programs in the folder `name`."""
    folder = OUT / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for program in lines.PROGRAMS[1:]:
        shutil.copy(RELEASE / program, folder)
    (folder / "hutch.ld").write_text(script)
    words = shlex.split(LINK_COMMAND.read_text())
    words = [it for it in words if not it.startswith(("-T", "-Wl,--strip", LINK_OPTIONS))]
    words[words.index("-o") + 1] = str(folder / "hutch")
    subprocess.run(["env", *words, f"-T{folder}/hutch.ld", *options], check=True)
    return folder / "hutch"


def without_hashes(name: str) -> str:
    """They change with the version, the place of the source and the compiler."""
    name = re.sub(r"(\.llvm)?\.\d+$", "", name)
    name = re.sub(r"17h[0-9a-f]{16}E$", "17h", name)
    # std has the newer mangling, where each crate has a hash and later parts refer back by offset.
    return (
        re.sub(r"(Cs[0-9A-Za-z]{9,11}_|B[0-9A-Za-z]{1,2}_)+", "*", name) if "._R" in name else name
    )


def read_map(text: str) -> tuple[dict[int, Section], list[str]]:
    """From LLD's map: the section of each function, and the variables of a page or more."""
    functions, large = {}, []
    output, section = "", Section("", False)
    for address, size, indent, name in re.findall(
        r"^ *(\w+) +\w+ +(\w+) +\d+ ( *)(.+)", text, re.M
    ):
        if not indent:
            output = name
        elif placed := re.fullmatch(r".*/(?:.*\.a\((.*)\)|(.*)):\((.*)\)", name):
            member, file, name = placed.groups()
            if re.search(r"\._(ZN|R)|\.main$", name):
                section = Section(without_hashes(name), True)
            else:
                section = Section(f"*.a:{member}" if member else f"*/{file}", False)
            if output == ".bss" and int(size, 16) >= 4096:
                large.append(
                    f"*({section.pattern}*)" if section.is_rust else f"{section.pattern}(.bss)"
                )
        elif output == ".text" and len(indent) > 8:
            functions[int(address, 16)] = section
    return functions, large


def symboliser(text: str) -> list[str]:
    sections = re.findall(r"^ *\w+ +\w+ +(\w+) +\d+ +\S+:\((\.text.*)\)$", text, re.M)
    large = (name for size, name in sections if int(size, 16) >= SYMBOLISER_LEAST)
    return sorted({without_hashes(it) for it in large if re.search(SYMBOLISER, it)})


def small_image(folder: Path) -> str:
    sys.path.append(str(CHECKOUT / "tests/support"))
    import images

    return images.layout(folder / "image", [images.busybox_layer()])


def runs(hutch: Path, functions: Collection[int]) -> Iterator[tuple[str, Executed]]:
    """What each line executes, and last what an everyday command adds to them."""
    with (
        tempfile.TemporaryDirectory(prefix="sandbox-bench-", dir="/var/tmp") as scratch,
        open(os.devnull, "r+") as null,
        tempfile.TemporaryFile() as log,
        lines.neighbour(hutch),
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as tracer,
    ):
        folder = Path(scratch).resolve()
        lines.prepare(folder)
        env = lines.environment(folder)
        jobs = [
            (f"The line {name}", [*line.argv(hutch, folder), lines.TRUE], env, null.fileno())
            for name, line in lines.LINES.items()
        ]
        in_image = [str(hutch), "run", "--image", small_image(folder), lines.TRUE]
        jobs.append(("A launch in an image", in_image, env, null.fileno()))
        script = [*lines.LINES["real"].argv(hutch, folder), "sh", "-c", "echo >new; sleep 0.1; ls"]
        jobs.append(("A script, with toolchains and a log", script, dict(os.environ), log.fileno()))
        for title, argv, env, output in jobs:
            # The first launch fills caches, with code that the others do not run.
            subprocess.run(argv, env=env, stdin=null, capture_output=True, check=True)
            streams = (null.fileno(), output, output)
            for _ in range(RUNS):
                yield title, tracer.submit(trace, argv, env, streams, set(functions)).result()


def groups(hutch: Path, functions: dict[int, Section]) -> dict[str, set[Section]]:
    """The sections that ran, each in the first group that needs it."""
    cloned = "init and its children, which map their code again"
    found: dict[str, set[Section]] = {cloned: set()}
    for title, executed in runs(hutch, functions):
        found[cloned] |= {functions[it] for it in executed.others}
        found.setdefault(title, set()).update(functions[it] for it in executed.first_process)
    earlier: set[Section] = set()
    for group in found.values():
        group -= earlier
        earlier |= group
    variants = (re.match(r"(\*\.a:\w+)-(avx|evex)", it.pattern) for it in earlier)
    found["The string functions that glibc picks on other processors"] = {
        Section(f"{it[1]}-{kind}*", False) for it in variants if it for kind in ("avx*", "evex")
    }
    return found


def shortest(pattern: str, others: Sequence[str]) -> str:
    """Cuts a pattern after the first whole word that sets it apart from the sorted `others`."""
    # What follows a wildcard can't be judged by how the others start.
    for word in re.finditer(r"[a-z]{3}(?=[\d$])", pattern.partition("*")[0]):
        start = pattern[: word.end()]
        at = bisect_left(others, start)
        if at == len(others) or not others[at].startswith(start):
            return start
    return pattern


def write_script(
    ordered: dict[str, set[Section]], every: set[Section], large: list[str], unused: list[str]
) -> str:
    text = f"{HEADING}SECTIONS {{\n{NO_UNWINDING}"
    # Each group is a section of its own, or identical code could be folded into a later group.
    for number, (title, group) in enumerate(it for it in ordered.items() if it[1]):
        every = every - group
        others = sorted(it.pattern for it in every)
        patterns = {shortest(it.pattern, others) + "*" for it in group if it.is_rust}
        rules = sorted(f"{it.pattern}(.text*)" for it in group if not it.is_rust)
        if patterns:
            rules += ["*(", *sorted(patterns), ")"]
        if number == 0:
            rules.insert(0, "KEEP(*(.init)) KEEP(*(.fini)) *(.iplt)")
        place = "ALIGN(0x10000) " if number == 0 else ""
        body = "".join(f"\t{rule}\n".replace("**", "*") for rule in rules)
        text += f"\n  /* {title} */\n  .text.{number} {place}: {{\n{body}  }}\n"
    left_out = "".join(f"\t*({it})\n" for it in unused)
    return f"""{text}}} INSERT BEFORE .text;

SECTIONS {{
  /* These would spread the small variables over more pages. */
  .bss.large : {{ {" ".join(sorted(large))} }}

  /* With no unwind tables there is no backtrace to name, so this code takes no room in the file. */
  .unused (NOLOAD) : {{
{left_out}  }}
}} INSERT AFTER .bss;
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/order.py", description=__doc__)
    parser.add_argument("--relink", action="store_true", help="use the last run's build")
    args = parser.parse_args()
    if os.geteuid() != 0 or os.uname().machine != "x86_64":
        parser.error("this takes root on x86-64")
    OUT.mkdir(parents=True, exist_ok=True)
    if not args.relink:
        build()
    if not LINK_COMMAND.exists():
        parser.error("no build was kept: touch src/bin/hutch.rs, and run without --relink")

    unordered = f"SECTIONS {{\n{NO_UNWINDING}}} INSERT BEFORE .text;\n"
    # With no code folded, so that each function is seen under its own name.
    traced = link("traced", unordered, f"-Wl,--no-eh-frame-hdr,--no-demangle,-Map={OUT}/map")
    functions, large = read_map((OUT / "map").read_text())
    unused = symboliser((OUT / "map").read_text())
    script = write_script(groups(traced, functions), set(functions.values()), large, unused)
    for name, text in (("ordered", script), ("unordered", unordered)):
        print(link(name, text, LINK_OPTIONS, "-Wl,--strip-all"))
    SCRIPT.write_text(script)


if __name__ == "__main__":
    main()
