"""What E2B's interpreter shows beyond Jupyter's. Only `hutchbox.e2b` has this preloaded."""

import functools
import os
import sys

from . import kernel_rich as rich
from .kernel import PLAIN_TYPES, display, load, part, running

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Of a frame's cells, or a list's items.
MAX_VALUES = 100_000
MAX_SAVED = 100
PICTURES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg"}

# The figures that this cell has saved and not shown, each with its forms of that time.
saved: "list[tuple[object, dict[str, Any]]]" = []


def further_forms(value: "Any") -> "dict[str, Any]":
    """They come on top of the usual ones, so a value that doesn't fit just has none."""
    try:
        if rich.is_a(value, "matplotlib.figure", "Figure"):
            if places := [at for at, (figure, _) in enumerate(saved) if figure is value]:
                del saved[places[-1]]
            return {"e2b/chart": part("charts").describe(value)}
        if rich.is_a(value, "pandas", "DataFrame") and value.size <= MAX_VALUES:
            columns = {str(name): column.tolist() for name, column in value.items()}
            return {"e2b/data": load("json").dumps(columns, default=as_text)}
        if type(value) in (list, dict) and len(value) <= MAX_VALUES:
            return {"application/json": load("json").dumps(value, default=as_plain)}
    except Exception:
        pass
    return {}


def as_text(value: "Any") -> object:
    if rich.is_a(value, "pandas.api.typing", "NAType") or value != value:
        return None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def as_plain(value: "Any") -> object:
    if type(value).__module__ == "numpy" and value.size <= MAX_VALUES:
        return value.tolist()
    return value.isoformat()


def show_saved_images(module: "Any") -> None:
    original = module.Image.save

    @functools.wraps(original)
    def save(self: object, fp: object, *arguments: object, **options: object) -> None:
        original(self, fp, *arguments, **options)
        is_a_figure = str(sys._getframe(1).f_globals.get("__name__")).startswith("matplotlib.")
        if isinstance(fp, str) and not is_a_figure:
            display(self)

    module.Image.save = save


def show_saved_figures(module: "Any") -> None:
    """In E2B a figure that is saved and then shown gives two results. Here it gives one."""
    original = module.Figure.savefig

    @functools.wraps(original)
    def savefig(self: object, fname: object, *arguments: object, **options: object) -> None:
        original(self, fname, *arguments, **options)
        if not isinstance(fname, str) or "format" in options or self in rich.shown:
            return
        media_type = PICTURES.get(os.path.splitext(fname)[1].lower())
        if media_type and len(saved) < MAX_SAVED and os.path.isfile(fname):
            earlier = saved[:]
            with open(fname, "rb") as file:
                forms = {"text/plain": repr(self), media_type: file.read(), **further_forms(self)}
            saved[:] = [*earlier, (self, forms)]

    module.Figure.savefig = savefig


def note_boxes(module: "Any") -> None:
    """The lines of a box plot don't tell that they are one, so its medians keep its figures."""
    original = module.Axes.bxp

    @functools.wraps(original)
    def bxp(self: object, bxpstats: "Any", *arguments: object, **options: object) -> object:
        artists = original(self, bxpstats, *arguments, **options)
        for median, figures in zip(artists["medians"], bxpstats):  # noqa: B905 (Python 3.9)
            median._hutch_box = figures
        return artists

    module.Axes.bxp = bxp


def show_the_rest() -> None:
    while saved:
        display(saved.pop(0)[1], raw=True)


rich.printers.append(further_forms)
running().plain_types = PLAIN_TYPES
running().after_cell.insert(0, show_the_rest)
running().imports.actions.update(
    {
        "PIL.Image": show_saved_images,
        "matplotlib.figure": show_saved_figures,
        "matplotlib.axes._axes": note_boxes,
    }
)
