"""What every process that uses a sandbox must know of it. The sandbox's supervisor keeps it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

from .._control import Control
from .._errors import SandboxError
from ._errors import SandboxException

# A change of the format needs another key.
_KEY = "e2b/1"
_T = TypeVar("_T")


class ContextRecord(TypedDict):
    language: str
    cwd: str
    is_default: bool
    # How many cells it has run.
    count: int


class _Additions(TypedDict, total=False):
    """What the record of an earlier release lacks."""

    template: str


class Record(_Additions):
    """Times are seconds since the epoch."""

    metadata: dict[str, str]
    online: bool
    started_at: float
    end_at: float
    contexts: dict[str, ContextRecord]


class SharedRecord:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._text: str | None = None

    @property
    def last_seen(self) -> Record:
        record: Record = json.loads(self._text or "null")
        if record is None:
            raise SandboxError("hutchbox.e2b did not start it", "not_found")
        return record

    def _ask(self, **fields: Any) -> bool:
        reply = self._control.request("store", "stored", key=_KEY, **fields)
        self._text = reply["value"]
        return bool(reply["changed"])

    def create(self, record: Record) -> None:
        self._ask(value=json.dumps(record))

    def read(self) -> Record:
        self._ask()
        return self.last_seen

    def change(self, edit: Callable[[Record], _T]) -> _T:
        """`edit` is called again if someone else has changed the record meanwhile."""
        while True:
            old = self._text
            record: Record = json.loads(old or "null")
            try:
                outcome = edit(record)
            except SandboxException:
                self._ask()
                if self._text == old:
                    raise
            else:
                if self._ask(value=json.dumps(record), replaces=old):
                    return outcome
