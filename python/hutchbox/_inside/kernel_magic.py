"""`!command` and the `%` commands. Only a line that Python rejects is taken for one, so strings
and operators are safe, and each line keeps its number.
"""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from types import FrameType

from .kernel import forget_folders, split_lines

ESCAPE = re.compile(r"(\s*)([\w.]+\s*=\s*)?(!(?!=).*|%[A-Za-z].*)")
VARIABLE = re.compile(r"(?<!\$)\{(\w+)\}")
SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
KNOWN = "!command, %pip, %cd, %pwd, %env, %matplotlib, %%bash, %%sh and %%writefile"


class UsageError(Exception):
    __module__ = "builtins"


def translate(source: str, parse: "Callable[[str], object]") -> str:
    if source.lstrip().startswith("%%"):
        blank = "\n" * source[: source.index("%%")].count("\n")
        first, _, body = source.lstrip().partition("\n")
        return f"{blank}__hutch__.magic({first.strip()!r}, {body!r})"
    lines = split_lines(source)
    while True:
        try:
            parse("\n".join(lines))
            break
        except SyntaxError as error:
            at = (error.lineno or 0) - 1
        if not 0 <= at < len(lines) or not (found := ESCAPE.fullmatch(lines[at])):
            break
        indent, target, command = found.groups("")
        end = at + 1
        while command.endswith("\\") and end < len(lines):
            command, lines[end] = command[:-1] + lines[end], ""
            end += 1
        if target and command.startswith("!"):
            command = "!" + command
        lines[at] = f"{indent}{target}__hutch__.magic({command!r})"
    return "\n".join(lines)


def perform(line: str, body: "str | None", caller: FrameType) -> object:
    scope = {**caller.f_globals, **caller.f_locals}
    line = VARIABLE.sub(lambda found: str(scope.get(found[1], found[0])), line)
    name, _, rest = line.partition(" ")
    rest = rest.strip()
    if line.startswith("!!"):
        done = run([SHELL, "-c", line[2:]], subprocess.PIPE)
        return done.stdout.decode(errors="replace").splitlines()
    if line.startswith("!"):
        run([SHELL, "-c", line[1:]])
    elif name == "%pip":
        require(name, [sys.executable, "-m", "pip", *shlex.split(rest, comments=True)])
    elif name in ("%%bash", "%%sh"):
        require(name, [name[2:], "-c", body or ""])
    elif name == "%%writefile" and rest:
        with open(os.path.expanduser(rest), "w", encoding="utf-8") as file:
            file.write(body or "")
    elif name == "%cd":
        os.chdir(os.path.expanduser(" ".join(shlex.split(rest)) or "~"))
    elif name == "%pwd":
        return os.getcwd()
    elif name == "%env":
        key, *value = re.split(r"\s*=\s*|\s+", rest, maxsplit=1)
        if not value:
            return os.environ.get(key) if key else dict(os.environ)
        os.environ[key] = value[0]
    elif name != "%matplotlib":  # Figures are always inline.
        raise UsageError(f"{name} is not supported; a cell knows {KNOWN}")
    return None


def run(argv: "list[str]", stdout: "int | None" = None) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(argv, stdout=stdout, check=False)
    finally:
        forget_folders()


def require(name: str, argv: "list[str]") -> None:
    if status := run(argv).returncode:
        raise subprocess.CalledProcessError(status, name)
