"""Snapshots and rollbacks. The supervisor keeps a mark's files, and a parked fork its variables.

A step that can be refused comes before any step that changes the sandbox.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from ._control import Control
from ._errors import SandboxError
from ._interpreter import Interpreter
from ._parked import Parked, ParkedForks


class Mark:
    """A saved state of one sandbox. It lasts until it is forgotten, or the sandbox ends."""

    def __init__(self, sandbox: str, number: int, variables: bool) -> None:
        self._sandbox = sandbox
        self._number = number
        self._variables = variables

    @property
    def variables(self) -> bool:
        """False if it holds files alone."""
        return self._variables

    def __repr__(self) -> str:
        kind = "" if self._variables else " (files)"
        return f"<Mark {self._number} of sandbox {self._sandbox}{kind}>"


class _Saved(NamedTuple):
    variables: bool
    # None also if no interpreter was running.
    parked: Parked | None


class Marks:
    def __init__(self, control: Control, interpreter: Interpreter) -> None:
        self._control = control
        self._interpreter = interpreter
        self._forks = ParkedForks(control, interpreter)
        self._saved: dict[int, _Saved] = {}

    def snapshot(self, variables: bool) -> Mark:
        return self._interpreter.in_turn(lambda: self._snapshot(variables))

    def rollback(self, mark: Mark) -> list[str]:
        """Returns warnings."""
        return self._interpreter.in_turn(lambda: self._rollback(mark))

    def forget(self, mark: Mark) -> None:
        self._interpreter.in_turn(lambda: self._forget(mark))

    def restart(self) -> None:
        """Drops the variables, and keeps the files and the marks."""
        self._interpreter.in_turn(self._forks.restart)

    def forget_all(self) -> None:
        for number in list(self._saved):
            self.forget(Mark(self._control.info["id"], number, False))

    def _snapshot(self, variables: bool) -> Mark:
        enforced = self._control.info["enforced"]
        # The supervisor's refusal says more than the interpreter's would.
        variables_can_be_saved = variables and enforced["namespaces"]
        parked, idle = self._forks.park() if variables_can_be_saved else (None, [])
        try:
            spare = [*idle, *self._forks.pids]
            reply = self._control.work("snapshot", "snapshot", spare=spare, alone=variables)
        except BaseException:
            if parked:
                with contextlib.suppress(SandboxError):
                    self._forks.end(parked)
            raise
        self._saved[reply["mark"]] = _Saved(variables, parked)
        if parked and len(idle) == 1 and enforced["limits"].get("max_output") is not None:
            # That limit ends a command's whole tree, and the first interpreter's holds the forks.
            self._forks.resume(parked, lambda _: [])
        return Mark(self._control.info["id"], reply["mark"], variables)

    def _rollback(self, mark: Mark) -> list[str]:
        saved = self._saved.get(self._number(mark))
        if saved is None:
            why = "it was forgotten, by forget() or by an apply() that changed the host"
            raise SandboxError(f"cannot roll back to {mark!r}: {why}", "not_found")

        def restore_files(idle: list[int]) -> list[str]:
            spare = [*idle, *self._forks.pids]
            reply = self._control.work("rollback", "rolled_back", mark=mark._number, spare=spare)
            return list(reply["warnings"])

        if saved.variables:
            return self._forks.resume(saved.parked, restore_files)
        return self._forks.carry_on(restore_files)

    def _forget(self, mark: Mark) -> None:
        if saved := self._saved.get(self._number(mark)):
            self._control.work("forget", "forgotten", mark=mark._number)
            del self._saved[mark._number]
            if saved.parked:
                self._forks.end(saved.parked)

    def _number(self, mark: Mark) -> int:
        if not isinstance(mark, Mark):
            raise TypeError(f"a mark is what snapshot() returns, not {type(mark).__name__}")
        if mark._sandbox != self._control.info["id"]:
            raise SandboxError(f"{mark!r} works only in the sandbox that made it", "invalid_input")
        return mark._number
