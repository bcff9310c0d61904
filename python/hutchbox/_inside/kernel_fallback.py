"""`IPython.display` where IPython is not installed.

A library that could import `IPython` would expect all of it. So the package is there only for a
cell's own import and for an import of its display module, and is withdrawn before any other.
"""

import base64
import html
import importlib.machinery
import json
import mimetypes
import os
import sys
from types import FrameType, ModuleType

from . import kernel_display as results
from .kernel import get_ipython, running
from .kernel_rich import METHODS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

DISPLAY_MODULES = ("IPython.display", "IPython.core.display")
SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}


class DisplayObject:
    """Its content is `data`, the file of that name, or the file `filename`."""

    media_type = "text/plain"

    def __init__(
        self, data: "Any" = None, url: "Any" = None, filename: "Any" = None, **options: object
    ) -> None:
        if isinstance(data, os.PathLike) or (isinstance(data, str) and os.path.isfile(data)):
            data, filename = None, data
        if filename is not None:
            with open(filename, "rb") as file:
                data = file.read()
        if data is None and url is not None:
            lacks(f"{type(self).__name__}(url=)")
        self.data, self.filename = data, filename

    def _repr_mimebundle_(self, **_: object) -> "dict[str, Any]":
        return {self.media_type: self.data}

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"


class Math(DisplayObject):
    def _repr_mimebundle_(self, **_: object) -> "dict[str, Any]":
        return {"text/latex": f"$\\displaystyle {self.data.strip('$')}$"}


class JSON(DisplayObject):
    def _repr_mimebundle_(self, **_: object) -> "dict[str, Any]":
        is_text = isinstance(self.data, (str, bytes))
        return {"application/json": json.loads(self.data) if is_text else self.data}


class Image(DisplayObject):
    def __init__(
        self, data: "Any" = None, url: "Any" = None, filename: "Any" = None, **options: object
    ) -> None:
        if isinstance(data, str) and data.startswith(("http://", "https://")):
            data, url = None, data
        if isinstance(data, str) and mimetypes.guess_type(data)[0]:
            data, filename = None, data  # So a file that is missing is an error.
        if data is None and filename is None:
            self.media_type = "text/html"
            super().__init__(f'<img src="{html.escape(url)}"/>')
            return
        super().__init__(data, None, filename)
        self.data = base64.b64decode(self.data) if isinstance(self.data, str) else self.data
        kinds = [kind for start, kind in SIGNATURES.items() if self.data.startswith(start)]
        if not kinds:
            raise ValueError("an Image is a PNG, a JPEG, a GIF or a WebP")
        self.media_type = f"image/{kinds[0]}"


def kind(name: str, media_type: str) -> "Any":
    return type(name, (DisplayObject,), {"media_type": media_type})


HTML = kind("HTML", "text/html")


def frame(src: str, width: object, height: object, **_: object) -> object:
    src, width, height = (html.escape(str(it)) for it in (src, width, height))
    return HTML(f'<iframe src="{src}" width="{width}" height="{height}"></iframe>')


def link(path: str, **_: object) -> object:
    return HTML('<a href="{0}">{0}</a>'.format(html.escape(os.fspath(path))))


def lacks(what: str) -> "NoReturn":
    raise ImportError(f"{what} needs IPython, which is not installed: %pip install ipython")


def display_only(media_type: str) -> object:
    def display(*values: object, raw: bool = False, **_: object) -> None:
        for value in values:
            only = ("text/plain", media_type)
            results.display({media_type: value} if raw else value, raw=raw, include=only)

    return display


def module(name: str, **members: object) -> ModuleType:
    def missing(member: str) -> "NoReturn":
        if member[0].isupper() and name in DISPLAY_MODULES:
            lacks(f"{name}.{member}")
        raise AttributeError(f"{name}.{member} needs IPython: %pip install ipython")

    made = ModuleType(name)
    vars(made).update(members, __getattr__=missing)
    return made


def shell_for_cells() -> object:
    return get_ipython() if sys._getframe(1).f_globals is running().variables else None


DISPLAY = module(
    "IPython.display",
    display=results.display,
    clear_output=results.clear_output,
    publish_display_data=results.publish,
    update_display=lambda obj, **options: results.display(obj, update=True, **options) and None,
    DisplayHandle=results.DisplayHandle,
    DisplayObject=DisplayObject,
    FileLink=link,
    HTML=HTML,
    IFrame=frame,
    Image=Image,
    JSON=JSON,
    Javascript=kind("Javascript", "application/javascript"),
    Latex=kind("Latex", "text/latex"),
    Markdown=kind("Markdown", "text/markdown"),
    Math=Math,
    Pretty=kind("Pretty", "text/plain"),
    SVG=kind("SVG", "image/svg+xml"),
    **{
        f"display{method[5:-1]}": display_only(media_type) for media_type, method in METHODS.items()
    },
)
CORE = module("IPython.core", __path__=[], display=DISPLAY)
SUBMODULES = {"IPython.core": CORE, **dict.fromkeys(DISPLAY_MODULES, DISPLAY)}


class Loader:
    def create_module(self, _spec: object) -> ModuleType:
        # matplotlib reads the version of any IPython that it finds.
        members = {"display": DISPLAY, "core": CORE, "version_info": (9, 0, 0, "")}
        return module("IPython", get_ipython=shell_for_cells, **members)

    def exec_module(self, _module: object) -> None:
        sys.modules.update(SUBMODULES)
        running().imports.before_next.append(withdraw)


def withdraw() -> None:
    if sys.modules.get("IPython.display") is DISPLAY:
        for name in ("IPython", *SUBMODULES):
            sys.modules.pop(name, None)


running().after_cell.append(withdraw)


def find_spec(importer: "FrameType | None") -> object:
    wanted = False
    # A package is looked for before its module, whose name only the import's own frames have.
    while importer and importer.f_code.co_filename == "<frozen importlib._bootstrap>":
        wanted |= importer.f_locals.get("name") in DISPLAY_MODULES
        importer = importer.f_back
    if wanted or (importer and importer.f_globals is running().variables):
        loader: Any = Loader()
        return importlib.machinery.ModuleSpec("IPython", loader, is_package=True)
    return None
