"""What names a snapshot. The supervisor keeps its files and its variables."""

from __future__ import annotations

import re

from ._errors import SandboxError


class Mark:
    """A saved state of one sandbox. It lasts until it is forgotten, or the sandbox ends."""

    def __init__(self, sandbox: str, number: int, variables: bool) -> None:
        self._sandbox = sandbox
        self._number = number
        self._variables = variables

    @property
    def id(self) -> str:
        """Text that stands for this mark, in any process that is connected to its sandbox."""
        return f"{self._sandbox}-{self._number}"

    @property
    def variables(self) -> bool:
        """False if it holds files alone."""
        return self._variables

    def __repr__(self) -> str:
        kind = "" if self._variables else " (files)"
        return f"<Mark {self._number} of sandbox {self._sandbox}{kind}>"


def number_in(sandbox: str, mark: Mark | str) -> int:
    if not isinstance(mark, Mark | str):
        raise TypeError(f"a mark is what snapshot() returns, or its id, not {type(mark).__name__}")
    parts = re.fullmatch(r"(\w+)-([0-9]{1,18})", mark.id if isinstance(mark, Mark) else mark)
    if not parts:
        raise SandboxError(f"{mark!r} is not the id of a mark", "invalid_input")
    if parts[1] != sandbox:
        raise SandboxError(f"{mark!r} works only in the sandbox that made it", "invalid_input")
    return int(parts[2])
