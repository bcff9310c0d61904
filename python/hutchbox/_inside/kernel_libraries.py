"""Libraries whose own way to show something needs a screen, a browser or Jupyter's widgets."""

import os
import sys

from .kernel import display, load, part

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PLOTLY_PICTURES = {
    "png": "image/png",
    "jpeg": "image/jpeg",
    "jpg": "image/jpeg",
    "svg": "image/svg+xml",
    "pdf": "application/pdf",
}


def pillow(viewers: "Any") -> None:
    class Viewer(viewers.Viewer):  # type: ignore[misc]
        def show(self, image: object, **_: object) -> bool:
            display(image)
            return True

    viewers.register(Viewer, 0)


def plotly(module: "Any") -> None:
    """Its renderers want IPython and nbformat, or wait for a browser, or send 4 MB of script."""

    def show(fig: "Any", renderer: "Any" = None, validate: bool = True, **options: "Any") -> None:
        io = sys.modules["plotly.io"]
        size = {name: options[name] for name in ("width", "height", "scale") if name in options}
        page = {"config": options.get("config"), "full_html": False, "include_plotlyjs": "cdn"}
        offered = {
            "text/plain": repr(fig),
            "application/vnd.plotly.v1+json": io.to_json(fig, validate),
            "text/html": io.to_html(fig, validate=validate, **page),
        }
        for name in (renderer or module.renderers.default or "").split("+"):
            if name in PLOTLY_PICTURES:
                offered[PLOTLY_PICTURES[name]] = io.to_image(fig, name, validate=validate, **size)
        display(offered, raw=True)

    module.show = show
    module.renderers.default = module.renderers.default or "plotly_mimetype"


def rich(console: "Any") -> None:
    """In Jupyter it would turn each printed line into HTML."""
    console._is_jupyter = lambda: False


def tqdm(notebook: "Any") -> None:
    """A widget would show only its first state, so the bars are text."""
    text = sys.modules["tqdm.std"]
    notebook.tqdm = notebook.tqdm_notebook = text.tqdm
    notebook.trange = notebook.tnrange = text.trange
    notebook.IProgress = notebook.IProgress or object  # Or it warns that widgets are missing.


def browser(webbrowser: "Any") -> None:
    class Results(webbrowser.BaseBrowser):  # type: ignore[misc]
        """Shows a local page, as bokeh's `show` opens one."""

        def open(self, url: str, new: int = 0, autoraise: bool = True) -> bool:
            path = url.removeprefix("file://")
            path = path if os.path.isfile(path) else load("urllib.parse").unquote(path)
            if not (path.endswith((".html", ".htm")) and os.path.isfile(path)):
                return False
            with open(path, "rb") as page:
                display({"text/plain": f"<the page {path}>", "text/html": page.read()}, raw=True)
            return True

    webbrowser.register("hutch", None, Results(), preferred=True)


# kernel.LIBRARIES has the same names.
ADAPTERS: "dict[str, Callable[[Any], None]]" = {
    "IPython": lambda module: part("ipython").start(module),
    "PIL.ImageShow": pillow,
    "plotly.io._renderers": plotly,
    "rich.console": rich,
    "tqdm.notebook": tqdm,
    "webbrowser": browser,
}


def adapt(module: "Any") -> None:
    try:
        ADAPTERS[module.__name__](module)
    except Exception as error:  # A version that we don't know must still import.
        part("rich").warn(f"{module.__name__} may show nothing in cells: {error!r}")
