"""The host's side of _inside/kernel_marks.py: parks an interpreter, and resumes a parked one.

Every call needs the interpreter's turn. The kernel's answers are untrusted: a false one can keep a
few processes of its own alive, and no more.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ._control import Control
from ._errors import SandboxError
from ._interpreter import Interpreter
from ._kernel_link import KernelLink, Reply
from ._pipes import null_device

_ERRAND_SECONDS = 5.0
_MAX_TEXT = 2000
_MAX_LOSSES = 20

# Rolls the files back while it spares the given processes, and returns warnings.
RestoreFiles = Callable[[list[int]], list[str]]


class Parked(NamedTuple):
    pid: int
    address: str
    frame_mark: bytes


@functools.cache
def _stand_in() -> str:
    return Path(__file__).with_name("_inside").joinpath("stand_in.py").read_text()


class ParkedForks:
    def __init__(self, control: Control, interpreter: Interpreter) -> None:
        self._control = control
        self._interpreter = interpreter
        self._python = interpreter.python
        self.pids: list[int] = []

    def park(self) -> tuple[Parked | None, list[int]]:
        """The new fork, and the processes of the interpreter, which goes on as it was."""
        link = self._interpreter.idle_link()
        if link is None:
            return None, []
        address = f"hutch-mark/{os.urandom(12).hex()}"
        fields = self._interpreter.ask("park", address)
        if "refusal" in fields:
            raise SandboxError(
                f"cannot save the variables: {_text(fields['refusal'])}. "
                "snapshot(variables=False) saves the files alone",
                "unsupported",
            )
        parked = Parked(_pids(fields, "parked")[0], address, link.mark)
        idle = _pids(fields, "pids")
        self._shelter(link, fields)
        self.pids.append(parked.pid)
        return parked, idle

    def end(self, parked: Parked) -> None:
        self.pids.remove(parked.pid)
        if self._interpreter.idle_link():  # This way works even at the limit of processes.
            self._interpreter.ask("forget", parked.address)
        else:
            _errand(self._control, self._python, "forget", parked.address)

    def resume(self, parked: Parked | None, restore_files: RestoreFiles) -> list[str]:
        """Replaces the interpreter, once its successor is known to be alive."""
        if parked is None:
            warnings = restore_files([])
            self._interpreter.adopt(None)
            return warnings
        argv = _argv(self._python, "resume", parked.address)
        link = KernelLink(self._control, argv, parked.frame_mark, b"", cwd="/")
        try:
            reply = Reply()
            if not self._interpreter.hear(link, reply):
                link.drain(reply)
                why = _text(reply.streams[1].text().encode()) or "its interpreter ended at once"
                raise SandboxError(f"cannot roll back, and nothing has changed: {why}", "not_found")
            self._shelter(link, reply.fields)
            warnings = restore_files(_pids(reply.fields, "pids"))
        except BaseException:
            link.close()
            raise
        self._interpreter.adopt(link)
        return warnings + self._enter()

    def carry_on(self, restore_files: RestoreFiles) -> list[str]:
        """Keeps the interpreter, and moves it over to the restored files."""
        if self._interpreter.idle_link() is None:
            return restore_files([])
        fields = self._interpreter.ask("hold")
        if "refusal" in fields:
            raise SandboxError(f"cannot roll back: {_text(fields['refusal'])}", "unsupported")
        return restore_files(_pids(fields, "pids")) + self._enter()

    def restart(self) -> None:
        """Lets the interpreter exit, and then ends what it has left running."""
        link = self._interpreter.idle_link()
        if link and self._interpreter.is_used:
            if link.sweep is None:
                self._shelter(link, link.greeting)
            self._interpreter.exit_in_turn()
            link.kill()
        self._interpreter.adopt(None)

    def _enter(self) -> list[str]:
        fields = self._interpreter.ask("enter")
        if "refusal" in fields:
            why = _text(fields["refusal"])
            raise SandboxError(f"the files are back, but the interpreter can't reach them: {why}")
        losses = fields.get("losses", b"").split(b"\n", _MAX_LOSSES)
        return [_text(loss) for loss in losses if loss]

    def _shelter(self, link: KernelLink, fields: Mapping[str, bytes]) -> None:
        # It holds no reference to the link, which would keep the sandbox from being collected.
        control, python, pids = self._control, self._python, self.pids
        keeper = _pids(fields, "keeper")[0]
        link.sweep = lambda: _errand(control, python, "sweep", *map(str, [keeper, *pids]))


def _argv(python: str, *arguments: str) -> list[str]:
    return [python, "-ISc", _stand_in(), *arguments]


def _errand(control: Control, python: str, *arguments: str) -> None:
    with null_device() as null:
        job = control.start(_argv(python, *arguments), [null.fileno()] * 3, cwd="/", internal=True)
    with contextlib.closing(job):
        job.wait(_ERRAND_SECONDS)


def _pids(fields: Mapping[str, bytes], name: str) -> list[int]:
    words = fields.get(name, b"")[:100].split()
    if not 1 <= len(words) <= 3 or not all(word.isdigit() and len(word) < 9 for word in words):
        raise SandboxError("the interpreter's answer is garbled", "protocol")
    return [int(word) for word in words]


def _text(said: bytes) -> str:
    text = said[:_MAX_TEXT].decode(errors="replace").strip()
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
