"""Describes an exception as a notebook would: with the user's frames, and none of ours."""

import os
import sys
import traceback
from types import TracebackType

from .kernel import encoded


def describe(error: BaseException) -> "dict[str, bytes]":
    hide_our_frames(error)
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=error.__traceback__)
    try:
        value = str(error)
    except Exception:
        value = "<the exception has no text>"
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    return {"value": encoded(value), "traceback": encoded("".join(lines))}


def end_child(error: BaseException) -> None:
    """Ends a fork of the kernel as Python ends a script."""
    status = 1
    try:
        if not isinstance(error, SystemExit):
            os.write(2, describe(error)["traceback"])
        elif isinstance(error.code, int) or error.code is None:
            status = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
    finally:
        os._exit(status)


def hide_our_frames(first: BaseException) -> None:
    waiting: list[BaseException | None] = [first]
    seen = set()
    while waiting:
        error = waiting.pop()
        if error is not None and id(error) not in seen:
            seen.add(id(error))
            error.__traceback__ = without_our_frames(error.__traceback__)
            waiting += [error.__cause__, error.__context__]
            if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
                waiting += error.exceptions  # type: ignore[attr-defined]


def without_our_frames(entry: "TracebackType | None") -> "TracebackType | None":
    kept = []
    # What the event loop or a shell escape does on our behalf counts as ours.
    on_our_behalf = False
    while entry:
        module = str(entry.tb_frame.f_globals.get("__name__"))
        if module.startswith(f"{__package__}."):
            on_our_behalf = module.endswith(("_await", "_magic"))
        elif not on_our_behalf or entry.tb_frame.f_code.co_filename.startswith("<cell "):
            on_our_behalf = False
            kept.append(entry)
        entry = entry.tb_next
    for earlier in reversed(kept):
        entry = TracebackType(entry, earlier.tb_frame, earlier.tb_lasti, earlier.tb_lineno)
    return entry
