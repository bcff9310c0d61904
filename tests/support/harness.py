"""Calls the real `hutch` command as a chosen user, and hands back all that came of it.

Nothing that the caller needs lies in the checkout, which another user may be unable to reach.
"""

import json
import os
import subprocess
import textwrap
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

Arg = str | int | Path

PYTHON = "/usr/bin/python3"
# Only a hang should ever meet this, even in an emulated guest on a loaded machine.
PATIENCE_SECONDS = 240

ATTEMPT = """
import ctypes, errno, os, socket, sys

def libc(name, *args):
    result = getattr(ctypes.CDLL(None, use_errno=True), name)(*args)
    if result == -1:
        raise OSError(ctypes.get_errno(), name)
    return result

try:
    exec(sys.argv[1])
except OSError as error:
    print(errno.errorcode[error.errno])
else:
    print("ok")
"""


@dataclass(frozen=True)
class Caller:
    """A user who calls hutch."""

    uid: int
    gid: int

    @property
    def name(self) -> str:
        return "root" if self.uid == 0 else "user"

    def popen_options(self) -> dict[str, Any]:
        if self.uid == os.geteuid():
            return {}
        return {"user": self.uid, "group": self.gid, "extra_groups": []}


@dataclass(frozen=True)
class Result:
    """How a call ended. `report` is empty if none was written."""

    code: int
    stdout: str
    stderr: str
    report: dict[str, Any] = field(default_factory=dict)

    @property
    def out(self) -> str:
        """The stripped output of a call that must have succeeded."""
        assert self.code == 0, f"exit status {self.code}\n{self.stdout}\n{self.stderr}"
        return self.stdout.strip()

    def messages(self, about: str = "") -> list[str]:
        """hutch's own lines that hold the given text."""
        lines = self.stderr.splitlines()
        return [line for line in lines if line.startswith("hutch: ") and about in line]

    def assert_refused(self, *named: Arg) -> None:
        """hutch ran nothing, and its message names each of the given things."""
        assert (self.code, self.stdout) == (125, ""), self
        assert self.messages(), self
        for name in named:
            assert str(name) in self.stderr, self


@dataclass(frozen=True)
class Hutch:
    """The command in the hands of one caller, who stands in an empty `folder` of their own.

    Keyword arguments go to `subprocess`, except that `env` adds to a small fixed environment.
    """

    binary: Path
    caller: Caller
    folder: Path
    reports: Path
    wrapper: Sequence[Arg] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self, *args: Arg, **how: Any) -> Result:
        """`hutch run ARGS`, with its report."""
        report = self.reports / f"{uuid.uuid4()}.json"
        result = self.call("run", "--report", report, *args, **how)
        text = report.read_text() if report.exists() else ""
        return replace(result, report=json.loads(text or "{}"))

    def sh(self, script: str, *options: Arg, **how: Any) -> Result:
        """Runs a shell script inside."""
        return self.run(*options, "--", "/bin/sh", "-c", script, **how)

    def python(self, code: str, *options: Arg, **how: Any) -> Result:
        """Runs Python code inside."""
        return self.run(*options, "--", PYTHON, "-ISc", textwrap.dedent(code), **how)

    def attempt(self, code: str, *options: Arg, **how: Any) -> str:
        """Tries Python code inside, and answers "ok" or an errno's name.

        The code may use `os`, `socket`, `ctypes` and `libc(function_name, *arguments)`.
        """
        return self.run(*options, "--", PYTHON, "-ISc", ATTEMPT, textwrap.dedent(code), **how).out

    def attempt_outside(self, code: str, **how: Any) -> str:
        """The control for `attempt`: the same caller, and no sandbox."""
        return self.outside(PYTHON, "-ISc", ATTEMPT, textwrap.dedent(code), **how).out

    def call(self, *args: Arg, **how: Any) -> Result:
        """`hutch ARGS`, with nothing added."""
        return self.outside(self.binary, *args, **how)

    def outside(self, *argv: Arg, **how: Any) -> Result:
        """Runs a command on the host as the caller, with `hutch` on its PATH."""
        if "input" not in how:
            how.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(**self._popen_options(argv, how), timeout=PATIENCE_SECONDS)
        return Result(done.returncode, done.stdout or "", done.stderr or "")

    @contextmanager
    def spawn(self, *args: Arg, **how: Any) -> Iterator["subprocess.Popen[str]"]:
        """Starts `hutch run ARGS` on three pipes, and kills it at the end of the block."""
        how.setdefault("stdin", subprocess.PIPE)
        with subprocess.Popen(**self._popen_options((self.binary, "run", *args), how)) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def running(self, script: str, *options: Arg, **how: Any) -> Iterator["subprocess.Popen[str]"]:
        """Like `spawn` for a shell script, but waits until it has printed the line "ready"."""
        with self.spawn(*options, "--", "/bin/sh", "-c", script, **how) as process:
            assert process.stdout
            assert process.stdout.readline() == "ready\n", process.communicate(
                timeout=PATIENCE_SECONDS
            )
            yield process

    def within(self, *wrapper: Arg) -> Self:
        """The same, with each call made through a wrapping command."""
        return replace(self, wrapper=(*self.wrapper, *wrapper))

    def with_variables(self, **variables: str) -> Self:
        return replace(self, variables={**self.variables, **variables})

    def mkdir(self, name: str | Path) -> Path:
        """Makes a folder that the caller owns, below `folder`."""
        path = self.folder / name
        if not path.exists():
            self.mkdir(path.parent)
            path.mkdir()
            os.chown(path, self.caller.uid, self.caller.gid)
        return path

    def write(self, name: str | Path, content: str | bytes = "", mode: int = 0o644) -> Path:
        """Makes a file that the caller owns, below `folder`."""
        path = self.folder / name
        self.mkdir(path.parent)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.chown(path, self.caller.uid, self.caller.gid)
        path.chmod(mode)
        return path

    def _environment(self) -> Mapping[str, str]:
        env = {"PATH": f"{self.binary.parent}:/usr/bin:/bin", "HOME": str(self.folder)}
        if self.caller.uid == os.geteuid():
            # These lead to the user's systemd, which may be the one to hand out cgroups.
            for name in os.environ.keys() & {"XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"}:
                env[name] = os.environ[name]
        return env

    def _popen_options(self, argv: Sequence[Arg], how: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "args": [str(arg) for arg in (*self.wrapper, *argv)],
            "cwd": self.folder,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "encoding": "utf-8",
            "errors": "backslashreplace",
            **self.caller.popen_options(),
            **how,
            "env": {**self._environment(), **self.variables, **how.get("env", {})},
        }
