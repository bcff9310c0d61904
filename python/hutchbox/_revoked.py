"""What a revoke had to do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class EndedProcess(NamedTuple):
    """`pid` is as the sandbox sees it. The process chose `name` itself."""

    pid: int
    name: str


class Revoked(NamedTuple):
    """The processes that still held a path, the number of connections cut, and what else went."""

    ended: list[EndedProcess]
    connections: int
    warnings: list[str]


def from_reply(reply: Mapping[str, Any]) -> Revoked:
    ended = [EndedProcess(process["pid"], process["name"]) for process in reply["ended"]]
    return Revoked(ended, reply["connections"], reply["warnings"])
