"""A sandbox's warnings. Each is kept, and is raised once as a `SandboxWarning` unless `quiet`."""

from __future__ import annotations

import re
import warnings
from collections import deque
from collections.abc import Iterable

from ._errors import SandboxWarning

# Advice for `hutch run`. Here the scratch folder is the usual place to work, and `files` reads it.
_SCRATCH_DROPPED = re.compile(r"dropped \d+ files? that the command left in ")


class Notices:
    def __init__(self, at_start: Iterable[str], quiet: bool) -> None:
        self.quiet = quiet
        self.at_start = list(at_start)
        self.at_end: list[str] = []
        self._unsaid: deque[str] = deque()

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self.at_start and not _SCRATCH_DROPPED.match(text):
                self.at_end.append(text)
                self._unsaid.append(text)

    def say(self, stacklevel: int = 1) -> None:
        """Raises if the caller's filter makes the warning an error, so it comes after clean-up."""
        while not self.quiet:
            try:
                text = self._unsaid.popleft()
            except IndexError:
                return
            warnings.warn(text, SandboxWarning, stacklevel=stacklevel + 1)
