"""Finds the interpreter of another root file system. Only inside do its links lead right."""

from __future__ import annotations

from . import _commands
from ._control import Control
from ._errors import SandboxError
from ._options import Options

_USUAL = "python3"
_PROBE_SECONDS = 60.0


def find_interpreter(control: Control, options: Options) -> str:
    """A root without Python still runs commands, unless `python=` asked for one."""
    name = options.python or _USUAL
    if "rootfs" not in options.config:
        return name
    argv = [name, "-ISc", "import sys; print(sys.executable, end='')"]
    done = _commands.run(
        control, _commands.Request(argv, None, {}, None, _PROBE_SECONDS, None, None, 4096, True)
    )
    if done.ok and done.stdout.startswith("/") and done.stdout.isprintable():
        return done.stdout
    fault = "is not there" if done.exit_code == 127 else f"fails with {done.stderr!r}"
    why = f"cells need Python in rootfs=, and {name} {fault}"
    if options.python:
        control.stop()
        raise SandboxError(f"{why}; python= takes a name or a path inside it", "not_found")
    control.no_python = f"{why}; install it there, or name another with python="
    return name
