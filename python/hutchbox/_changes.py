"""The changes to a sandbox's `cow` folders: lists them, and writes them to the host.

The code inside chose every name and every line here, so each is bounded and kept as text.
"""

from __future__ import annotations

import binascii
import contextlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from . import _cancel
from ._commands import StrPath
from ._control import Control
from ._errors import SandboxError

DIFF_BYTES = 256 << 20
_MAX_NAMED = 20


class Entry(NamedTuple):
    """One side of a change. `kind` is file, folder, link, fifo, socket or device."""

    kind: str
    mode: int
    size: int
    link_target: str | None


class Change(NamedTuple):
    """`path` is relative to `folder`, which is the host's."""

    folder: str
    path: str
    change: Literal["added", "modified", "deleted"]
    before: Entry | None
    after: Entry | None


class Diff(NamedTuple):
    """`patch` is for `git apply`. Bytes that are not UTF-8 are surrogate escapes in it."""

    changes: list[Change]
    patch: str
    warnings: list[str]


class PathNote(NamedTuple):
    """A path that `apply` wrote, or why it did not."""

    folder: str
    path: str
    reason: str


class Applied(NamedTuple):
    """`kept` lists where host files were set aside, as in the backup of a partial apply."""

    applied: list[PathNote]
    withheld: list[PathNote]
    kept: list[PathNote]


class ConflictError(SandboxError):
    """Files have changed on the host too, so nothing was applied."""

    def __init__(self, message: str, conflicts: Iterable[PathNote] = ()) -> None:
        super().__init__(message, "conflict")
        self.conflicts = list(conflicts)


def diff(control: Control, with_patch: bool, max_bytes: int, skip_ignored: bool) -> Diff:
    listed, warnings = _fetch(control, "json", max_bytes, skip_ignored)
    changes, patch = [_change(item) for item in json.loads(listed)], bytearray()
    if with_patch:
        patch, warnings = _fetch(control, "patch", max_bytes, skip_ignored)
    return Diff(changes, patch.decode(errors="surrogateescape"), warnings)


def _fetch(
    control: Control, form: str, max_bytes: int, skip_ignored: bool
) -> tuple[bytearray, list[str]]:
    content, limit = bytearray(), int(max(0, min(max_bytes, sys.maxsize)))
    connection = control._connect()
    with contextlib.closing(connection), _cancel.ended_by(connection.hang_up):
        connection.send("diff", (), format=form, max_bytes=limit, skip_ignored=skip_ignored)
        while (message := connection.receive(None) or {})["event"] == "data":
            content += message["bytes"]
    return content, message["warnings"]


def apply(
    control: Control, paths: StrPath | Iterable[StrPath | Change] | None, skip_ignored: bool
) -> Applied:
    if isinstance(paths, str | os.PathLike | Change):
        paths = [paths]
    items = list(paths or ())
    if paths is not None and not items:
        return Applied([], [], [])
    chosen = [_chosen(item) for item in items]
    changes = [item for item in items if isinstance(item, Change)]
    _refuse_parts_of_folders(control, changes, skip_ignored)
    reply = control.apply(chosen or None, skip_ignored)
    applied, withheld, kept, conflicts = (
        [PathNote(note["folder"], note["path"], note.get("reason", "")) for note in reply[name]]
        for name in ("applied", "withheld", "kept", "conflicts")
    )
    if conflicts:
        message = f"nothing was applied, because of conflicts: {_listing(conflicts)}"
        raise ConflictError(message + (f"; kept {_listing(kept)}" if kept else ""), conflicts)
    return Applied(applied, withheld, kept)


def _refuse_parts_of_folders(control: Control, changes: list[Change], skip_ignored: bool) -> None:
    """A chosen folder brings all that it holds, and so would undo the caller's filter."""
    chosen = {(it.folder, it.path) for it in changes}
    folders = {
        (it.folder, it.path)
        for it in changes
        if any(side and side.kind == "folder" for side in (it.before, it.after))
    }
    for other in diff(control, False, DIFF_BYTES, skip_ignored).changes if folders else ():
        above = "" if (other.folder, other.path) in chosen else other.path
        while above := above.rpartition("/")[0]:
            if (other.folder, above) in folders:
                raise SandboxError(
                    f"nothing was applied, as the change to {above!r} would bring the one to "
                    f"{other.path!r}, which is not chosen; choose both, or leave the folder out",
                    "invalid_input",
                )


def _listing(notes: list[PathNote]) -> str:
    named = ", ".join(f"{note.path!r} ({note.reason})" for note in notes[:_MAX_NAMED])
    return named + (f" and {len(notes) - _MAX_NAMED} more" if notes[_MAX_NAMED:] else "")


def _chosen(path: StrPath | Change) -> str:
    text = os.path.join(path.folder, path.path) if isinstance(path, Change) else os.fspath(path)
    if not text or text.encode(errors="replace").decode() != text:
        raise SandboxError(
            f"cannot apply {text!r}: a chosen path is UTF-8 and not empty; name its folder",
            "invalid_input",
        )
    # A filter over the diff passes hooks and their kin unseen. With the slash they are not named.
    return text + "/" if isinstance(path, Change) else text


def _change(item: Mapping[str, Any]) -> Change:
    before, after = (_entry(item[side]) if item[side] else None for side in ("before", "after"))
    return Change(_name(item, "folder"), _name(item, "path"), item["change"], before, after)


def _entry(item: Mapping[str, Any]) -> Entry:
    target = _name(item, "target") if "target" in item else None
    return Entry(item["kind"], item["mode"], item["size"], target)


def _name(item: Mapping[str, Any], key: str) -> str:
    exact = item.get(f"{key}_base64")
    return os.fsdecode(binascii.a2b_base64(exact)) if exact else str(item[key])
