"""The types of `Result.chart`, with E2B's names and fields.

Code inside the sandbox makes up the data, so each field is checked against its annotation.
"""

import enum
import functools
import types
import typing
from typing import Any


class ChartType(str, enum.Enum):
    LINE = "line"
    SCATTER = "scatter"
    BAR = "bar"
    PIE = "pie"
    BOX_AND_WHISKER = "box_and_whisker"
    SUPERCHART = "superchart"
    UNKNOWN = "unknown"


class ScaleType(str, enum.Enum):
    LINEAR = "linear"
    DATETIME = "datetime"
    CATEGORICAL = "categorical"
    LOG = "log"
    SYMLOG = "symlog"
    LOGIT = "logit"
    FUNCTION = "function"
    FUNCTIONLOG = "functionlog"
    ASINH = "asinh"
    UNKNOWN = "unknown"


class _Record:
    """Raises ValueError unless each annotated field is given, with that type."""

    def __init__(self, /, **kwargs: Any) -> None:
        for name, kind in self._fields().items():
            setattr(self, name, _checked(kwargs.get(name), kind))

    @classmethod
    @functools.cache
    def _fields(cls) -> dict[str, Any]:
        return typing.get_type_hints(cls)

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self._fields())
        return f"{type(self).__name__}({', '.join(shown)})"


class Chart(_Record):
    type: ChartType
    title: str | None
    elements: list[Any]

    def __init__(self, /, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._given = kwargs

    def to_dict(self) -> dict[str, Any]:
        return self._given


class Chart2D(Chart):
    x_label: str | None
    y_label: str | None
    x_unit: str | None
    y_unit: str | None


class PointData(_Record):
    label: str
    points: list[tuple[str | float, str | float]]


class PointChart(Chart2D):
    x_ticks: list[str | float]
    x_tick_labels: list[str]
    x_scale: ScaleType
    y_ticks: list[str | float]
    y_tick_labels: list[str]
    y_scale: ScaleType
    elements: list[PointData]


class LineChart(PointChart):
    type = ChartType.LINE


class ScatterChart(PointChart):
    type = ChartType.SCATTER


class BarData(_Record):
    label: str
    group: str
    value: float


class BarChart(Chart2D):
    type = ChartType.BAR
    elements: list[BarData]


class PieData(_Record):
    label: str
    angle: float
    radius: float


class PieChart(Chart):
    type = ChartType.PIE
    elements: list[PieData]


class BoxAndWhiskerData(_Record):
    label: str
    min: float
    first_quartile: float
    median: float
    third_quartile: float
    max: float
    outliers: list[float]


class BoxAndWhiskerChart(Chart2D):
    type = ChartType.BOX_AND_WHISKER
    elements: list[BoxAndWhiskerData]


class SuperChart(Chart):
    type = ChartType.SUPERCHART
    elements: list[Chart]


ChartTypes = (
    Chart | LineChart | ScatterChart | BarChart | PieChart | BoxAndWhiskerChart | SuperChart
)


def _checked(value: Any, kind: Any) -> Any:
    if isinstance(kind, types.GenericAlias):
        items = kind.__args__
        if isinstance(value, list | tuple):
            if kind.__origin__ is list:
                return [_checked(item, items[0]) for item in value]
            return tuple(_checked(*pair) for pair in zip(value, items, strict=True))
    elif kind is Any or isinstance(kind, types.UnionType) or kind in (str, float):
        if kind is Any or isinstance(0.0 if type(value) is int else value, kind):
            return value
    elif issubclass(kind, enum.Enum):
        return next((each for each in kind if each.value == value), kind["UNKNOWN"])
    elif isinstance(value, dict):
        if kind is not Chart:
            return kind(**value)
        if value.get("type") != ChartType.SUPERCHART:
            return _chart(value)
    raise ValueError(f"a chart has {type(value).__name__} in place of {kind}")


def _chart(data: dict[str, Any]) -> Chart:
    kinds = (each for each in ChartTypes.__args__[1:] if each.type == data.get("type"))
    return next(kinds, Chart)(**data)


def _deserialize_chart(data: object) -> Chart | None:
    """None for what is not a chart."""
    try:
        return _chart(data) if data and isinstance(data, dict) else None
    except ValueError:
        return None
