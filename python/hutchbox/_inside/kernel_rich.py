"""Turns a value into its forms, by the `_repr_*_` methods that notebooks have made the custom."""

import io
import sys

from . import kernel_wire as wire
from .kernel import encoded, load

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
    "application/pdf": "_repr_pdf_",
}
# As text, these are in base64.
BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# The figures that this cell has shown, which its end need not show again.
shown: "list[object]" = []
# Each gives further forms of a value, which replace its own.
printers: "list[Callable[[Any], dict[str, Any]]]" = []


def is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def bundle(value: "Any") -> "dict[str, Any]":
    """The forms as Jupyter has them: text, bytes or JSON values, by media type."""
    offered: dict[str, Any] = {"text/plain": repr(value)}
    if is_a(value, "matplotlib.figure", "Figure"):
        if "matplotlib.pyplot" in sys.modules:
            shown.append(value)
        picture = io.BytesIO()
        value.savefig(picture, format="png", bbox_inches="tight")
        offered["image/png"] = picture.getvalue()
    else:
        several = ask(value, "_repr_mimebundle_", include=None, exclude=None)
        offered.update(several if isinstance(several, dict) else {})
        for media_type, method in METHODS.items():
            if media_type not in offered and not (method == "_repr_jpeg_" and has_png(offered)):
                offered[media_type] = ask(value, method)
    for printer in printers:
        offered.update(printer(value))
    return {media_type: form for media_type, form in offered.items() if form is not None}


def forms(offered: "dict[str, Any]") -> "dict[str, bytes]":
    """As much of a bundle as fits a message."""
    made: dict[str, bytes] = {}
    room = wire.MAX_MESSAGE
    for media_type, form in list(offered.items())[: wire.MAX_FIELDS]:
        if form is None or not isinstance(media_type, str) or "/" not in media_type:
            continue
        try:
            data = to_bytes(media_type, form)
        except (TypeError, ValueError) as error:
            warn(f"the {media_type} form is left out: {error}")
            continue
        size = len(media_type.encode()) + len(data) + 8
        if size > room:
            warn(f"the {media_type} form is left out: it has {len(data)} bytes; save it to a file")
        else:
            made[media_type] = data
            room -= size
    return made


def has_png(offered: "dict[str, Any]") -> bool:
    return offered.get("image/png") is not None


def find_method(value: object, name: str) -> "Any":
    """A class or a mock seems to have every method, and has none."""
    try:
        method = None if isinstance(value, type) else getattr(value, name, None)
        if callable(method) and (hasattr(type(value), name) or not hasattr(value, "_no_such_one_")):
            return method
    except Exception:
        pass
    return None


def ask(value: object, name: str, **options: None) -> "Any":
    method = find_method(value, name)
    try:
        answer = method and method(**options)
    except NotImplementedError:
        return None
    except Exception as error:
        warn(f"{type(value).__name__}.{name} failed: {error!r}")
        return None
    return answer[0] if isinstance(answer, tuple) and answer else answer


def to_bytes(media_type: str, form: object) -> bytes:
    if isinstance(form, bytes):
        return form
    if not isinstance(form, str):
        return bytes(load("json").dumps(form), "ascii")
    if media_type in BINARY:
        return bytes(load("binascii").a2b_base64(form))
    return encoded(form) if media_type == "text/plain" else form.encode(errors="backslashreplace")


def warn(text: str) -> None:
    print(f"[hutch: {text}]", file=sys.stderr)
