"""A matplotlib backend: it draws as Agg does, and `show` adds to the cell's results."""

import importlib
from typing import Any

from .kernel_display import display, show_figures

_bases: Any = importlib.import_module("matplotlib.backend_bases")
_agg: Any = importlib.import_module("matplotlib.backends.backend_agg")


class FigureManager(_bases.FigureManagerBase):  # type: ignore[misc]
    def show(self) -> None:
        display(self.canvas.figure)


class FigureCanvas(_agg.FigureCanvasAgg):  # type: ignore[misc]
    manager_class = FigureManager


def show(*_arguments: object, **_options: object) -> None:
    show_figures()
