"""The `%` commands that run Python code, or look at its variables.

Each takes its line, its cell's body if it has one, and the frame in which it stands.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from types import FrameType, ModuleType

from .kernel import load, part, running
from .kernel_magic import Parser, UsageError, translate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LINE_NAME = "<cell line>"
UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "μs"), (1e-9, "ns"))


def scope(caller: FrameType) -> "dict[str, Any]":
    at_the_top = caller.f_locals is caller.f_globals
    return caller.f_globals if at_the_top else {**caller.f_globals, **caller.f_locals}


def execute(line: str, body: "str | None", caller: FrameType) -> object:
    """Runs the body, under its own line numbers, or else the line."""
    kernel = running()
    if body is None:
        kernel.unlisted[LINE_NAME] = line
        return kernel.execute(line, LINE_NAME, scope(caller))
    if line:
        raise UsageError(f"the code belongs below the first line, which has {line!r}")
    return kernel.execute("\n" * caller.f_lineno + body, caller.f_code.co_filename, scope(caller))


def take_options(line: str, valued: str, flags: str) -> "tuple[dict[str, str], str]":
    """What follows the options is code, which a shell's quoting would spoil."""
    options: dict[str, str] = {}
    while found := re.match(rf"-(?:([{valued}])\s*(\w+)|([{flags}]+))(?:\s+|$)", line):
        options.update({found[1]: found[2]} if found[1] else dict.fromkeys(found[3], ""))
        line = line[found.end() :]
    return options, line


def duration(seconds: float, digits: int = 3) -> str:
    if seconds >= 60:
        return "{}min {}s".format(*divmod(round(seconds), 60))
    rounded = float(f"{seconds:.{digits}g}")
    size, unit = next((it for it in UNITS if rounded >= it[0]), UNITS[-1])
    return f"{rounded / size:g} {unit}"


def time_once(line: str, body: "str | None", caller: FrameType) -> object:
    resource = load("resource")
    before, began = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    value = execute(line, body, caller)
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF)
    user, system = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
    parts = f"user {duration(user)}, sys: {duration(system)}, total: {duration(user + system)}"
    print(f"CPU times: {parts}\nWall time: {duration(wall)}")
    return value


class TimeitResult:
    """Times are in seconds, and but for `all_runs` those of one loop."""

    def __init__(self, loops: int, all_runs: "list[float]", digits: int) -> None:
        self.loops, self.repeat, self.all_runs = loops, len(all_runs), all_runs
        self._digits = digits
        self.timings = [run / loops for run in all_runs]
        self.best, self.worst = min(self.timings), max(self.timings)
        self.average = sum(self.timings) / self.repeat
        self.stdev = (sum((it - self.average) ** 2 for it in self.timings) / self.repeat) ** 0.5

    def __str__(self) -> str:
        mean, spread = (duration(it, self._digits) for it in (self.average, self.stdev))
        runs = f"{self.repeat} run{'s' * (self.repeat != 1)}"
        loops = f"{self.loops:,} loop{'s' * (self.loops != 1)}"
        return f"{mean} ± {spread} per loop (mean ± std. dev. of {runs}, {loops} each)"

    def __repr__(self) -> str:
        return f"<TimeitResult : {self}>"


def time_loops(line: str, body: "str | None", caller: FrameType) -> object:
    options, line = take_options(line, "nrp", "oqt")
    counts = [options.get(name, default) for name, default in (("n", "1"), ("r", "7"), ("p", "3"))]
    if not all(count.isdecimal() and int(count) for count in counts):
        raise UsageError("%timeit: -n, -r and -p take a whole number, of 1 or more")
    loops, repeat, digits = map(int, counts)
    setup, code = ("", line) if body is None else (line, body)
    if not code.strip():
        raise UsageError("%timeit: there is no code to time")
    code = translate(code, lambda text: running().parse(text, LINE_NAME))
    timer = load("timeit").Timer(code, setup or "pass", globals=scope(caller))
    loops = loops if "n" in options else timer.autorange()[0]
    result = TimeitResult(loops, timer.repeat(repeat, loops), digits)
    if "q" not in options:
        print(result)
    return result if "o" in options else None


def profile(line: str, body: "str | None", caller: FrameType) -> object:
    options, line = take_options(line, "ls", "qr")
    code = running().compile(f"{line}\n{body or ''}", LINE_NAME)
    variables = scope(caller)
    with load("cProfile").Profile() as profiler:
        for piece in code:
            eval(piece, variables)
    stats = load("pstats").Stats(profiler).strip_dirs().sort_stats(options.get("s", "time"))
    if "q" not in options:
        limit = options.get("l", "")
        stats.print_stats(int(limit) if limit.isdecimal() else limit)
    return stats if "r" in options else None


class Captured:
    """What `%%capture NAME` has kept. `outputs` has each result's forms, by media type."""

    def __init__(self) -> None:
        self.stdout = self.stderr = ""
        self.outputs: list[dict[str, bytes]] = []

    def show(self) -> None:
        print(self.stdout, end="")
        print(self.stderr, end="", file=sys.stderr)
        part("display").display(*self.outputs, raw=True)

    __call__ = show

    def __str__(self) -> str:
        return self.stdout


@contextlib.contextmanager
def diverted(fd: int, name: str, kept: Captured) -> "Iterator[None]":
    """By the descriptor, which child processes share."""
    with load("tempfile").TemporaryFile() as file, open(os.dup(fd), "wb") as original:
        try:
            os.dup2(file.fileno(), fd)
            yield
        finally:
            os.dup2(original.fileno(), fd)
            file.seek(0)
            setattr(kept, name, file.read().decode(errors="replace"))


def capture(line: str, body: "str | None", caller: FrameType) -> None:
    parser = Parser("%%capture")
    parser.add_argument("name", nargs="?")
    for stream in ("stdout", "stderr", "display"):
        parser.add_argument(f"--no-{stream}", dest=stream, action="store_false")
    options = parser.parse_args(parser.split(line))
    kept, display = Captured(), part("display")
    results = display.Results()
    if options.name:
        caller.f_globals[options.name] = kept
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: kept.outputs.extend(forms for _, forms in results.held))
        for fd, name in ((1, "stdout"), (2, "stderr")):
            if getattr(options, name):
                stack.enter_context(diverted(fd, name, kept))
        if options.display:
            stack.enter_context(results)
        if (value := execute("", body, caller)) is not None:
            display.display(value)
        if "matplotlib.pyplot" in sys.modules:
            display.show_figures()


def run_file(line: str, _body: None, _caller: FrameType) -> None:
    """Runs a script as `__main__`, and keeps its variables. With -i it also sees the cells'."""
    parser = Parser("%run")
    parser.add_argument("-i", action="store_true")
    parser.add_argument("file")
    parser.add_argument("arguments", nargs="...")
    options = parser.parse_args(parser.split(line))
    path = os.path.expanduser(options.file)
    path += ".py" * (not os.path.isfile(path) and os.path.isfile(path + ".py"))
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    cells, argv, folder = sys.modules["__main__"], sys.argv, os.path.dirname(os.path.abspath(path))
    script = sys.modules["__main__"] = cells if options.i else ModuleType("__main__")
    script.__file__, sys.argv = path, [path, *options.arguments]
    sys.path.insert(0, folder)
    try:
        exec(code, vars(script))
    except SystemExit as end:
        if end.code:
            raise
    finally:
        sys.modules["__main__"], sys.argv = cells, argv
        vars(cells).update({name: it for name, it in vars(script).items() if name[:2] != "__"})
        vars(cells).pop("__file__", None)
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)


def explain(line: str, _body: None, caller: FrameType) -> None:
    pydoc = load("pydoc")
    print(pydoc.render_doc(eval(line, scope(caller)), "%s", renderer=pydoc.plaintext))


def names(line: str, *_: object) -> "list[str]":
    """The line may name the types to list."""
    return sorted(
        name
        for name, value in running().variables.items()
        if name[:1] != "_" and name != "get_ipython"
        if not line or type(value).__name__ in line.split()
    )


def print_names(line: str, *_: object) -> None:
    print(*names(line), sep="\t")


def print_variables(line: str, *_: object) -> None:
    for name in names(line):
        value = running().variables[name]
        print(f"{name:<15} {type(value).__name__:<12} {load('reprlib').repr(value)}")


def reset(line: str, *_: object) -> None:
    if not re.fullmatch(r"(-[fs]+\s*)*", line):
        raise UsageError("%reset takes only -f and -s")
    variables = running().variables
    for name in [name for name in variables if name[:2] != "__"]:
        del variables[name]
