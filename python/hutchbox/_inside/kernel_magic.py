"""`!command` and the `%` commands. Only a line that Python rejects is taken for one, so strings
and operators are safe, and each line keeps its number.
"""

import argparse
import builtins
import os
import re
import shlex
import string
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import FrameType

from .kernel import HAS_LAYER, forget_folders, load, part, split_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

ESCAPE = re.compile(r"(\s*)(\w[\w., ]*=\s*)?(!(?!=).*|%[A-Za-z].*)")
HELP = re.compile(r"^(\s*)(?:\?\??([\w.]+)|([\w.]+)\?\??)\s*$")
VARIABLE = re.compile(r"(?<!\$)\{(\w+)\}")
DOLLAR = re.compile(r"\$(\$?[\w.]+)")
# The second part is the sign in `numpy>=2`, which the shell would take for a redirection.
QUOTE_OR_BOUND = re.compile(r"""('[^']*'|"[^"]*"|\\.)|(?<=\S)[<>](?==?\d)""")
SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
PROGRAMS = ("%cat", "%cp", "%ls", "%mkdir", "%mv", "%rm", "%rmdir")
SCRIPTS = ("%%bash", "%%sh", "%%python", "%%python3", "%%script")
MEDIA = {
    "%%html": "text/html",
    "%%HTML": "text/html",
    "%%javascript": "application/javascript",
    "%%js": "application/javascript",
    "%%latex": "text/latex",
    "%%markdown": "text/markdown",
    "%%svg": "image/svg+xml",
}
# These two name functions of kernel_magic_code.
MEASURES = {
    f"{sign}{name}": function
    for name, function in (("time", "time_once"), ("timeit", "time_loops"), ("prun", "profile"))
    for sign in ("%", "%%")
}
ON_CODE = {
    "%%capture": "capture",
    "%pinfo": "explain",
    "%reset": "reset",
    "%run": "run_file",
    "%who": "print_names",
    "%who_ls": "names",
    "%whos": "print_variables",
}
# Figures are always inline, and PNG.
FIGURE_SETTING = re.compile(r"%matplotlib\b|%config\s+InlineBackend")

last_folder = ""


class UsageError(Exception):
    __module__ = "builtins"


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str) -> None:
        super().__init__(name, add_help=False)

    def split(self, line: str) -> "list[str]":
        try:
            return shlex.split(line)
        except ValueError as error:
            self.error(str(error))

    def error(self, message: str) -> "NoReturn":
        raise UsageError(f"{self.prog}: {message}") from None


def translate(source: str, parse: "Callable[[str], object]") -> str:
    if source.lstrip("\r\n").startswith((" ", "\t")):
        source = textwrap.dedent(source)
    if source.lstrip().startswith("%%"):
        before = source[: source.index("%%")]
        first, _, body = source.lstrip().partition("\n")
        body += "\n" if body and not body.endswith("\n") else ""
        return "\n" * before.count("\n") + f"__hutch__.magic({first.strip()!r}, {body!r})"
    lines = split_lines(source)
    while True:
        try:
            parse("\n".join(lines))
            break
        except SyntaxError as error:
            at = (error.lineno or 0) - 1
        if not 0 <= at < len(lines):
            break
        if not (found := ESCAPE.fullmatch(HELP.sub(r"\1%pinfo \2\3", lines[at]))):
            break
        indent, target, command = found.groups("")
        end = at + 1
        while command.endswith("\\") and end < len(lines):
            command, lines[end] = f"{command[:-1]} {lines[end]}", ""
            end += 1
        if target and command.startswith("!"):
            command = "!" + command
        lines[at] = f"{indent}{target}__hutch__.magic({command!r})"
    return "\n".join(lines)


def expand(line: str, scope: "dict[str, Any]") -> str:
    """As in IPython, a line is a template only if all of its fields have values. That leaves
    `$HOME` and JSON to the shell. In any other line, `{name}` still stands for a variable.
    """
    try:
        return "".join(fill(line, scope))
    except Exception:
        return VARIABLE.sub(lambda found: str(scope.get(found[1], found[0])), line)


def fill(line: str, scope: "dict[str, Any]") -> "Iterator[str]":
    def value(field: str) -> object:
        # IPython evaluates these too, and so spoils `$1`, `[0-9]{2}` and awk's `{print}`.
        if re.fullmatch(r"[\d,]+", field) or (field not in scope and field in vars(builtins)):
            raise NameError(field)
        return eval(field, scope)

    def dollar(found: "re.Match[str]") -> str:
        return found[1] if found[1].startswith("$") else format(value(found[1]))

    formatter = string.Formatter()
    for text, field, slicing, conversion in formatter.parse(line):
        if field is not None and text.endswith("$"):
            raise NameError(field)
        parts = text.split("'")
        parts[::-2] = [DOLLAR.sub(dollar, unquoted) for unquoted in parts[::-2]]
        yield "'".join(parts)
        if field is not None:
            found = value(f"{field}:{slicing}" if slicing else field)
            yield format(formatter.convert_field(found, conversion))


def perform(line: str, body: "str | None", caller: FrameType) -> object:
    name, _, rest = line.partition(" ")
    if measure := MEASURES.get(name):  # Their braces are Python's.
        return getattr(part("magic_code"), measure)(rest.strip(), body, caller)
    line = expand(line, {**caller.f_globals, **caller.f_locals})
    name, _, rest = line.partition(" ")
    rest = rest.strip()
    if name in (*PROGRAMS, "%sx", "%system"):
        line = "!" + (line[1:] if name in PROGRAMS else "!" + rest)
    if line.startswith("!!"):
        done = run([SHELL, "-c", line[2:]], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return os.fsdecode(done.stdout).splitlines()
    if line.startswith("!"):
        caller.f_globals["_exit_code"] = run([SHELL, "-c", line[1:]]).returncode
    elif name == "%pip":
        words = QUOTE_OR_BOUND.sub(lambda found: found[1] or "\\" + found[0], rest)
        require(name, run([SHELL, "-c", f"{shlex.join(pip_command())} {words}"]))
    elif name in SCRIPTS:
        run_script(name, rest, body or "", caller.f_globals)
    elif name in ("%%writefile", "%%file"):
        write_file(rest, body or "")
    elif name == "%cd":
        change_folder(rest)
    elif name == "%pwd":
        return os.getcwd()
    elif name in ("%env", "%set_env"):
        return environment(rest)
    elif name in MEDIA:
        part("display").publish({"text/plain": body, MEDIA[name]: body})
    elif name in ON_CODE:
        return getattr(part("magic_code"), ON_CODE[name])(rest, body, caller)
    elif not FIGURE_SETTING.match(line):
        return part("ipython").other_magic(name, rest, body)
    return None


def pip_command() -> "list[str]":
    """An image that has no pip often has the wheel that `venv` installs it from."""
    if not HAS_LAYER and load("importlib.util").find_spec("pip") is None:
        for folder in (
            f"{os.path.dirname(os.__file__)}/ensurepip/_bundled",
            "/usr/share/python-wheels",
        ):
            for wheel in load("glob").glob(f"{folder}/pip-*.whl"):
                return [sys.executable, f"{wheel}/pip"]
    return [sys.executable, "-m", "pip"]


def run_script(name: str, line: str, body: str, variables: "dict[str, Any]") -> None:
    parser = Parser(name)
    parser.add_argument("--out")
    parser.add_argument("--err")
    parser.add_argument("--no-raise-error", action="store_true")
    parser.add_argument("--bg", "--proc", action="store_true")
    options, for_shell = parser.parse_known_args(parser.split(line))
    if options.bg:
        parser.error("--bg and --proc are not supported; end a command with &")
    wanted = {"stdout": options.out, "stderr": options.err}
    pipes = {stream: subprocess.PIPE for stream in wanted if wanted[stream]}
    # `-s a b` needs the script on standard input. Otherwise a command could read it from there.
    if name == "%%script":
        argv = for_shell or parser.error("name the program that reads the cell")
    else:
        argv = [sys.executable if "python" in name else name[2:], *(for_shell or ["-c", body])]
    done = run(argv, input=os.fsencode(body) if for_shell else None, **pipes)
    for stream in pipes:
        variables[wanted[stream]] = os.fsdecode(getattr(done, stream))
    if not options.no_raise_error:
        require(name, done)


def write_file(line: str, body: str) -> None:
    parser = Parser("%%writefile")
    parser.add_argument("-a", "--append", action="store_true")
    parser.add_argument("filename")
    options = parser.parse_args(parser.split(line))
    with open(os.path.expanduser(options.filename), "ab" if options.append else "wb") as file:
        file.write(body.encode())


def change_folder(line: str) -> None:
    global last_folder
    parser = Parser("%cd")
    parser.add_argument("-q", action="store_true")
    parser.add_argument("folder", nargs="*")
    folder = " ".join(parser.parse_args(parser.split(line)).folder) or "~"
    if folder == "-":
        folder = last_folder or parser.error("there is no previous folder")
    try:
        here = os.getcwd()
    except FileNotFoundError:  # It was removed, which is a reason to leave it.
        here = ""
    os.chdir(os.path.expanduser(folder))
    last_folder = here


def environment(line: str) -> object:
    key, *value = re.split(r"\s*=\s*|\s+", line, maxsplit=1)
    if value:
        os.environ[key] = value[0]
        return None
    if not key:
        secret = re.compile("key|token|secret", re.IGNORECASE)
        return {name: "<hidden>" if secret.search(name) else it for name, it in os.environ.items()}
    if key not in os.environ:
        raise UsageError(f"%env: {key} is not set")
    return os.environ[key]


def run(argv: "list[str]", **streams: "Any") -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(argv, check=False, **streams)
    finally:
        forget_folders()


def require(name: str, done: "subprocess.CompletedProcess[bytes]") -> None:
    if done.returncode:
        raise subprocess.CalledProcessError(done.returncode, name)
