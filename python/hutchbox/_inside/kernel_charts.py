"""The data of a matplotlib figure, in the shape that `hutchbox.e2b.charts` reads."""

import bisect
import re
import sys
from collections.abc import Iterator
from typing import Any

from .kernel import load
from .kernel_rich import is_a

# A figure with more points and bars has no chart.
MAX_POINTS = 100_000
UNIT = re.compile(r"\s\((.*?)\)|\[(.*?)\]")

Json = dict[str, Any]


def describe(figure: Any) -> "Json | None":
    if not any(axes.has_data() for axes in figure.axes):
        return None
    if sum(map(count_points, figure.axes)) > MAX_POINTS:
        return None
    charts = [chart(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    title = figure._suptitle and figure._suptitle.get_text()
    return {"type": "superchart", "title": title or None, "elements": charts}


def count_points(axes: Any) -> int:
    series = [it.get_xydata() for it in axes.lines] + [it.get_offsets() for it in axes.collections]
    return sum(map(len, series)) + len(axes.patches)


def chart(axes: Any) -> Json:
    titles = (axes.get_title(place) for place in ("center", "left", "right"))
    known = content(axes) if axes.name == "rectilinear" and not axes.images else None
    title = next(filter(None, titles), None)
    return {"type": "unknown", "title": title, "elements": [], **(known or {})}


def content(axes: Any) -> "Json | None":
    """None for a mix of kinds. Guide lines, error bars and shaded bands don't make one."""
    # `axhline` and its kin have other coordinates, and a legend's samples have no points.
    lines = [
        it for it in axes.lines if it.get_transform() == axes.transData and len(it.get_xydata())
    ]
    dots = [it for it in axes.collections if is_a(it, "matplotlib.collections", "PathCollection")]
    bars = [it for it in axes.containers if is_a(it, "matplotlib.container", "BarContainer")]
    wedges = [it for it in axes.patches if is_a(it, "matplotlib.patches", "Wedge")]
    if medians := [it for it in axes.lines if hasattr(it, "_hutch_box")]:
        return boxes(axes, medians)
    for container in axes.containers:
        if is_a(container, "matplotlib.container", "ErrorbarContainer"):
            lines = [it for it in lines if it not in container.lines[1]]
    if bars and not dots and all(map(is_error_bar, lines)):
        return bar_groups(axes, bars)
    if [bool(it) for it in (lines, dots, bars, wedges)].count(True) != 1:
        return None
    if wedges:
        return {"type": "pie", "elements": list(map(piece, wedges))}
    if dots:
        series = [(it.get_label(), *it.get_offsets().T) for it in dots]
        return points(axes, "scatter", series, is_converted=True)
    series = [(label, *it.get_data()) for label, it in labelled(axes, lines, "Line")]
    return points(axes, "line", series, is_converted=False)


def labelled(axes: Any, series: "list[Any]", word: str) -> "Iterator[tuple[str, Any]]":
    # seaborn names them only in the legend.
    legend = [it.get_text() for it in axes.get_legend().get_texts()] if axes.get_legend() else []
    for number, each in enumerate(series):
        label = each.get_label() or "_"
        if label.startswith("_"):
            label = legend[number] if len(legend) == len(series) else f"{word} {number}"
        yield label, each


def is_error_bar(line: Any) -> bool:
    """seaborn draws them as plain lines: one stroke, or strokes with gaps between for the caps."""
    points = line.get_xydata()
    return bool((points != points).any() or (len(points) == 2 and (points[0] == points[1]).any()))


def names(across: Any, along: Any) -> Json:
    """As in E2B, `x` names the categories of bars and boxes, also where those lie on their side."""
    made = {}
    for letter, axis in (("x", across), ("y", along)):
        label = made[f"{letter}_label"] = axis.get_label_text() or None
        unit = UNIT.search(label or "")
        made[f"{letter}_unit"] = unit and (unit[1] or unit[2])
    return made


def converter(axis: Any) -> str:
    return type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__


def is_of_dates(axis: Any) -> bool:
    return converter(axis).endswith(("DateConverter", "DatetimeConverter", "PeriodConverter"))


def is_of_names(axis: Any) -> bool:
    """Whether its ticks have texts of their own, and not just their values."""
    locator, formatter = type(axis.get_major_locator()), type(axis.get_major_formatter())
    return locator.__name__ == "StrCategoryLocator" or (
        locator.__name__ == "FixedLocator"
        and formatter.__name__ in ("StrCategoryFormatter", "FixedFormatter", "FuncFormatter")
    )


def tick_labels(axis: Any) -> "list[str]":
    return list(map(str, axis.get_major_formatter().format_ticks(axis.get_majorticklocs())))


def unconverted(axis: Any, numbers: Any) -> "list[Any]":
    numbers = load("numpy").ma.filled(numbers, float("nan")).astype(float).tolist()
    if not is_of_dates(axis):
        return numbers  # type: ignore[no-any-return]
    return [to_date(axis, it).isoformat() if it == it else it for it in numbers]


def to_date(axis: Any, number: float) -> Any:
    if converter(axis) == "PeriodConverter":  # pandas counts periods, and not days.
        return sys.modules["pandas"].Period(ordinal=round(number), freq=axis.freq).to_timestamp()
    return sys.modules["matplotlib.dates"].num2date(number)


def plain(value: Any) -> "str | float":
    if type(value).__name__ == "datetime64":
        return str(value.astype("datetime64[s]"))
    if type(value).__name__ == "Period":
        value = value.to_timestamp()
    if hasattr(value, "isoformat"):
        return str(value.isoformat())
    if isinstance(value, str):
        return value
    return float("nan") if value is None or value is load("numpy").ma.masked else float(value)


def points(axes: Any, kind: str, series: "list[Any]", is_converted: bool) -> Json:
    made = {"type": kind, **names(axes.xaxis, axes.yaxis), "elements": []}
    for letter, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        special = "datetime" if is_of_dates(axis) else is_of_names(axis) and "categorical"
        made[f"{letter}_scale"] = special or axis.get_scale()
        made[f"{letter}_ticks"] = unconverted(axis, axis.get_majorticklocs())
        made[f"{letter}_tick_labels"] = tick_labels(axis)
    for label, *columns in series:
        xs, ys = (
            unconverted(axis, column)
            if is_converted or (is_of_dates(axis) and is_numeric(column))
            else map(plain, column)
            for axis, column in zip((axes.xaxis, axes.yaxis), columns)  # noqa: B905 (Python 3.9)
        )
        made["elements"].append({"label": label, "points": list(zip(xs, ys))})  # noqa: B905
    return made


def is_numeric(column: Any) -> bool:
    return getattr(getattr(column, "dtype", None), "kind", "") in ("f", "i")


def namer(axis: Any) -> Any:
    """Gives a place on the axis the name of the nearest category, or else its own value."""
    ticks = sorted(zip(axis.get_majorticklocs(), tick_labels(axis)))  # noqa: B905
    places = [place for place, _ in ticks]

    def name(place: float) -> str:
        if not (ticks and is_of_names(axis)):
            [value] = unconverted(axis, [place])
            return value if isinstance(value, str) else f"{value:.12g}"
        at = bisect.bisect(places, place)
        return str(min(ticks[max(at - 1, 0) : at + 1], key=lambda it: abs(it[0] - place))[1])

    return name


def bar_groups(axes: Any, groups: "list[Any]") -> Json:
    lies = groups[0].orientation == "horizontal"
    across, along = (axes.yaxis, axes.xaxis) if lies else (axes.xaxis, axes.yaxis)
    name, elements = namer(across), []
    for label, group in labelled(axes, groups, "Group"):
        for bar in group:
            x, y, width, height = map(float, bar.get_bbox().bounds)
            place, value = (
                (y + height / 2, bar.get_width()) if lies else (x + width / 2, bar.get_height())
            )
            elements.append({"label": name(place), "group": label, "value": float(value)})
    return {"type": "bar", **names(across, along), "elements": elements}


def piece(wedge: Any) -> Json:
    # The angles have passed through single precision.
    angle = round(abs(float(wedge.theta2) - float(wedge.theta1)), 4)
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def boxes(axes: Any, medians: "list[Any]") -> Json:
    (x, _), (other_x, _) = medians[0].get_xydata()
    lies = bool(x == other_x)
    across, along = (axes.yaxis, axes.xaxis) if lies else (axes.xaxis, axes.yaxis)
    name, elements = namer(across), []
    theirs = {"min": "whislo", "first_quartile": "q1", "median": "med"}
    theirs |= {"third_quartile": "q3", "max": "whishi"}
    for median in medians:
        box = {ours: float(median._hutch_box[key]) for ours, key in theirs.items()}
        outliers = [float(it) for it in median._hutch_box.get("fliers", ())]
        label = name(median.get_xydata()[:, int(lies)].mean())
        elements.append({"label": label, **box, "outliers": outliers})
    return {"type": "box_and_whisker", **names(across, along), "elements": elements}
