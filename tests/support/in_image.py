"""Runs the tests' own Python code in an image that is quick to make and to unpack."""

import functools
import json
import re
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import images
from harness import PYTHON, Arg, Hutch, Result

# Prints the files behind the modules that the tests import.
MODULES = """
import collections, ctypes, errno, json, os, resource, socket, stat, struct, subprocess, sys
import threading, time
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", None) or "", getattr(module, "__cached__", None) or "")
"""

# Gives each of several pieces of code a process of its own, and prints how each has ended.
EACH = """
import ctypes, errno, json, os, socket, stat, struct, sys

def libc(name, *args):
    result = getattr(ctypes.CDLL(None, use_errno=True), name)(*args)
    if result == -1:
        raise OSError(ctypes.get_errno(), name)
    return result

def become(uid, gid=None, groups=()):
    os.setgroups(groups), os.setgid(uid if gid is None else gid), os.setuid(uid)

def facts(path):
    status = os.lstat(path)
    return f"{status.st_uid}:{status.st_gid} {stat.S_IMODE(status.st_mode):o}"

for code in json.loads(sys.argv[1]):
    if os.fork() == 0:
        answer = "ok"
        try:
            exec(code)
        except OSError as error:
            answer = errno.errorcode[error.errno]
        print(answer, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@functools.cache
def python_layers() -> list[bytes]:
    """Busybox, and a small part of the host's Python."""
    files = {PYTHON, *subprocess.check_output([PYTHON, "-ISc", MODULES], text=True).split()}
    programs = [it for it in files if it == PYTHON or it.endswith(".so")]
    libraries = subprocess.check_output(["ldd", *programs], text=True)
    files.update(re.findall(r"(/\S+) \(0x", libraries))
    # Python trusts a compiled file only beside a source with the time that it names.
    entries = [
        images.entry(str(it)[1:], it.read_bytes(), mode=0o755, mtime=int(it.stat().st_mtime))
        for it in sorted(map(Path, files))
        if it.is_file()
    ]
    return [images.busybox_layer(), images.layer(entries)]


@functools.cache
def with_python(public_folder: Path) -> str:
    return images.layout(public_folder / "with-python", python_layers())


@dataclass(frozen=True)
class InImage(Hutch):
    """Every `run` is in the image."""

    image: str = ""

    def run(self, *args: Arg, **how: Any) -> Result:
        return super().run("--image", self.image, *args, **how)

    def spawn(self, *args: Arg, **how: Any) -> Any:
        return super().spawn("--image", self.image, *args, **how)

    def check(self, cases: list[tuple[str, str]], *options: Arg, **how: Any) -> None:
        """Tries each case's code in turn, in one sandbox, and expects its answer: "ok", an errno's
        name, or what the code has put in `answer`. It may use `become(uid)` and `facts(path)`."""
        codes = [textwrap.dedent(code) for code, _ in cases]
        result = self.run(*options, "--", PYTHON, "-ISc", EACH, json.dumps(codes), **how)
        answers = zip(cases, result.out.splitlines(), strict=True)
        wrong = [
            f"{code}\ngave {got}, not {right}" for (code, right), got in answers if got != right
        ]
        assert not wrong, "\n\n".join(wrong)
