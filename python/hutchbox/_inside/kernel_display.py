"""A cell's results: `display`, its handles and `clear_output`.

A result is sent at once, and can't be taken back. So from the first one that may yet be replaced or
cleared, all wait here for the cell's end.
"""

import os
import sys

from . import kernel_rich as rich
from . import kernel_wire as wire
from .kernel import running

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# As much as a cell's results may be.
MAX_HELD, MAX_HELD_BYTES = 1000, 64 << 20

# Each gives the function by which a value displays itself, or None.
own_displays: "list[Callable[[Any], Any]]" = [lambda it: rich.find_method(it, "_ipython_display_")]


class Results:
    """The cell's results. In a `with` block they go to this one instead, and stay in `held`."""

    def __init__(self) -> None:
        self.held: list[tuple[object, dict[str, bytes]]] = []
        self.holds = self.clears_at_next = False

    def add(self, forms: "dict[str, bytes]", name: object = None, update: bool = False) -> None:
        if self.clears_at_next:
            self.clear()
        if update and name in [other for other, _ in self.held]:
            self.held = [(other, forms if other == name else old) for other, old in self.held]
        else:
            self.held.append((name, forms))
        self.holds |= name is not None or "clear_output" in running().source
        if self is stack[0] and (not self.holds or self.is_full()):
            self.release()

    def is_full(self) -> bool:
        size = sum(len(data) for _, forms in self.held for data in forms.values())
        return len(self.held) > MAX_HELD or size > MAX_HELD_BYTES

    def clear(self, wait: bool = False) -> None:
        self.holds, self.clears_at_next = True, wait
        if not wait:
            self.held = []

    def release(self) -> None:
        held, self.held = self.held, []
        self.holds = self.clears_at_next = False
        for _, forms in held:
            if forms:
                running().link.send(wire.DISPLAY, forms)

    def __enter__(self) -> "Results":
        stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        stack.remove(self)


stack = [Results()]
running().after_cell.append(stack[0].release)


class DisplayHandle:
    def __init__(self, display_id: object = None) -> None:
        self.display_id = display_id or os.urandom(16).hex()

    def display(self, obj: object, **options: "Any") -> None:
        display(obj, display_id=self.display_id, **options)

    def update(self, obj: object, **options: "Any") -> None:
        self.display(obj, update=True, **options)

    def __repr__(self) -> str:
        return f"<DisplayHandle display_id={self.display_id}>"


def display(
    *values: "Any",
    raw: bool = False,
    display_id: object = None,
    clear: bool = False,
    include: "Any" = None,
    exclude: "Any" = None,
    update: bool = False,
    **_: object,
) -> "DisplayHandle | None":
    handle = DisplayHandle(None if display_id is True else display_id) if display_id else None
    transient = {"display_id": handle and handle.display_id}
    if clear:
        clear_output(wait=True)
    if handle and not values:  # A place for its updates.
        values, raw = ({},), True
    for value in values:
        offered = value if raw else to_publish(value, include, exclude)
        if offered or raw:
            publish(offered, transient=transient, update=update)
    return handle


def to_publish(value: object, include: "Any" = None, exclude: "Any" = None) -> "dict[str, Any]":
    """Empty if the value has displayed itself."""
    offered = {} if displays_itself(value) else rich.bundle(value)
    wanted = set(include or offered) - set(exclude or ())
    return {media_type: form for media_type, form in offered.items() if media_type in wanted}


def displays_itself(value: object) -> bool:
    method = next(filter(None, (find(value) for find in own_displays)), None)
    try:
        if method:
            method()
            return True
    except NotImplementedError:
        pass
    except Exception as error:
        rich.warn(f"{type(value).__name__}._ipython_display_ failed: {error!r}")
    return False


def publish(
    data: object, metadata: object = None, *, transient: "Any" = None, update: bool = False
) -> None:
    if not isinstance(data, dict):
        raise TypeError(f"raw display data is a dict by media type, not {type(data).__name__}")
    stack[-1].add(rich.forms(data), (transient or {}).get("display_id"), update)


def clear_output(wait: bool = False) -> None:
    stack[-1].clear(wait)


def main_result(value: object) -> "dict[str, bytes]":
    """For a value that displays itself, this is the last thing that it displays."""
    with Results() as own:
        displays_itself(value)
    if not own.held:
        return rich.forms(rich.bundle(value))
    for name, forms in own.held[:-1]:
        stack[-1].add(forms, name)
    last = own.held[-1][1]
    return last if "text/plain" in last else rich.forms({"text/plain": repr(value), **last})


def show_figures() -> None:
    """Shows pyplot's open figures, and closes them so that the next plot starts afresh."""
    pyplot = sys.modules["matplotlib.pyplot"]
    try:
        for figure in map(pyplot.figure, pyplot.get_fignums()):
            if figure not in rich.shown and len(figure.get_children()) > 1:
                display(figure)
    finally:
        rich.shown.clear()
        if pyplot.get_fignums():
            pyplot.close("all")
