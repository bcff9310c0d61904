"""Turns a value into its forms, by the `_repr_*_` methods that notebooks have made the custom."""

import io
import sys

from . import kernel_wire as wire
from .kernel import encoded, load

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/json": "_repr_json_",
}
# The figures that this cell has shown, which its end need not show again.
shown: "list[object]" = []


def forms(value: "Any") -> "dict[str, bytes]":
    made = {"text/plain": encoded(repr(value))}
    if issubclass(type(value), getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        if "matplotlib.pyplot" in sys.modules:
            shown.append(value)
        picture = io.BytesIO()
        value.savefig(picture, format="png", bbox_inches="tight")
        offered = {"image/png": picture.getvalue()}
    else:
        bundle = ask(value, "_repr_mimebundle_", include=None, exclude=None)
        offered = dict(bundle) if isinstance(bundle, dict) else {}
        for media_type, method in METHODS.items():
            if media_type not in offered and not (method == "_repr_jpeg_" and has_png(offered)):
                offered[media_type] = ask(value, method)
    for media_type, form in list(offered.items())[: wire.MAX_FIELDS - 1]:
        if form is None or "/" not in str(media_type):
            continue
        try:
            data = to_bytes(media_type, form)
        except (TypeError, ValueError) as error:
            warn(f"the {media_type} form is left out: {error}")
            continue
        if len(wire.pack(made)) + len(media_type) + len(data) + 8 > wire.MAX_MESSAGE:
            warn(f"the {media_type} form is left out: it has {len(data)} bytes; save it to a file")
        else:
            made[media_type] = data
    return made


def has_png(offered: "dict[str, Any]") -> bool:
    return offered.get("image/png") is not None


def ask(value: object, method: str, **options: None) -> "Any":
    # Looked up on the type, since a class or a mock seems to have every method.
    if not callable(getattr(type(value), method, None)):
        return None
    try:
        answer = getattr(value, method)(**options)
    except NotImplementedError:
        return None
    except Exception as error:
        warn(f"{type(value).__name__}.{method} failed: {error!r}")
        return None
    return answer[0] if isinstance(answer, tuple) and answer else answer


def to_bytes(media_type: str, form: object) -> bytes:
    if isinstance(form, bytes):
        return form
    if not isinstance(form, str):
        return bytes(load("json").dumps(form), "ascii")
    if media_type in ("image/png", "image/jpeg"):
        return bytes(load("binascii").a2b_base64(form))
    return form.encode(errors="backslashreplace")


def warn(text: str) -> None:
    print(f"[hutch: {text}]", file=sys.stderr)


def show_figures() -> None:
    """Shows pyplot's open figures, and closes them so that the next plot starts afresh."""
    pyplot = sys.modules["matplotlib.pyplot"]
    try:
        for figure in map(pyplot.figure, pyplot.get_fignums()):
            if figure not in shown and len(figure.get_children()) > 1:
                sys.modules["builtins"].__hutch__.display(figure)
    finally:
        shown.clear()
        if pyplot.get_fignums():
            pyplot.close("all")
