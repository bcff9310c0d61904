"""The values that E2B's calls return, with its field names. Their text is untrusted."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from enum import Enum
from typing import Any, Generic, Literal, TypeVar

from .charts import Chart, _deserialize_chart

_T = TypeVar("_T")
OutputHandler = Callable[[_T], Any]
RunCodeLanguage = Stdout = Stderr = Username = str
PtyOutput = bytes
SandboxListOrder = Literal["asc", "desc"]


class MIMEType(str): ...


@dataclass
class OutputMessage:
    """A piece of output, which need not be one line. `timestamp` is in nanoseconds."""

    line: str
    timestamp: int
    error: bool = False

    def __str__(self) -> str:
        return self.line


@dataclass
class ExecutionError:
    name: str
    value: str
    traceback: str

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def _offering(form: str) -> Callable[[Result], Any]:
    return lambda self: getattr(self, form)


@dataclass(repr=False)
class Result:
    """One value, in each form that it offers. `png`, `jpeg` and `pdf` are in base64."""

    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    svg: str | None = None
    png: str | None = None
    jpeg: str | None = None
    pdf: str | None = None
    latex: str | None = None
    json: Any = None
    javascript: str | None = None
    data: dict[str, Any] | None = None
    chart: Any = None
    is_main_result: bool = False
    extra: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.chart, Chart):
            self.chart = _deserialize_chart(self.chart)

    def formats(self) -> list[str]:
        forms = (each.name for each in fields(self) if each.name not in ("is_main_result", "extra"))
        return [*(form for form in forms if getattr(self, form)), *(self.extra or ())]

    def __getitem__(self, item: str) -> Any:
        return self.extra[item] if self.extra and item in self.extra else getattr(self, item)

    def __repr__(self) -> str:
        return f"Result({self.text or 'Formats: ' + ', '.join(self.formats())})"

    _repr_html_ = _offering("html")
    _repr_markdown_ = _offering("markdown")
    _repr_svg_ = _offering("svg")
    _repr_png_ = _offering("png")
    _repr_jpeg_ = _offering("jpeg")
    _repr_pdf_ = _offering("pdf")
    _repr_latex_ = _offering("latex")
    _repr_json_ = _offering("json")
    _repr_javascript_ = _offering("javascript")


@dataclass(repr=False)
class Logs:
    """Each stream in pieces, which need not be lines."""

    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def __repr__(self) -> str:
        return f"Logs(stdout: {self.stdout}, stderr: {self.stderr})"


@dataclass(repr=False)
class Execution:
    """The outcome of `run_code`."""

    results: list[Result] = field(default_factory=list)
    logs: Logs = field(default_factory=Logs)
    error: ExecutionError | None = None
    execution_count: int | None = None

    @property
    def text(self) -> str | None:
        return next((result.text for result in self.results if result.is_main_result), None)

    def to_json(self) -> str:
        """As in E2B, the logs and the error are JSON texts within it."""
        results = [
            {form: result[form] for form in (*result.formats(), "text")} for result in self.results
        ]
        for result in results:
            if "chart" in result:
                result["chart"] = result["chart"].to_dict()
        error = self.error and self.error.to_json()
        return json.dumps({"results": results, "logs": self.logs.to_json(), "error": error})

    def __repr__(self) -> str:
        return f"Execution(Results: {self.results}, Logs: {self.logs}, Error: {self.error})"


@dataclass
class Context:
    id: str
    language: str
    cwd: str

    def __init__(self, context_id: str, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = context_id, language, cwd

    @classmethod
    def from_json(cls, data: dict[str, str]) -> Context:
        return cls(data["id"], data["language"], data["cwd"])


@dataclass
class CommandResult(Generic[_T]):
    """With `retain_output=False`, `stderr` and `stdout` are None."""

    stderr: _T
    stdout: _T
    exit_code: int
    error: str | None


@dataclass
class PtySize:
    rows: int
    cols: int


@dataclass
class ProcessInfo:
    pid: int
    tag: str | None
    cmd: str
    args: list[str]
    envs: dict[str, str]
    cwd: str | None


class FileType(Enum):
    FILE = "file"
    DIR = "dir"
    SYMLINK = "symlink"


@dataclass
class WriteInfo:
    name: str
    type: FileType | None
    path: str
    metadata: dict[str, str] | None = field(default=None, kw_only=True)

    @classmethod
    def from_dict(cls, payload: dict[str, Any]) -> WriteInfo:
        kind = next((each for each in FileType if each.value == payload.get("type")), None)
        return cls(payload["name"], kind, payload["path"], metadata=payload.get("metadata") or None)


@dataclass
class EntryInfo(WriteInfo):
    size: int
    mode: int
    permissions: str
    owner: str
    group: str
    modified_time: datetime
    symlink_target: str | None = None
    symlink_target_type: FileType | None = None


class SandboxState(str, Enum):
    PAUSED = "paused"
    RUNNING = "running"

    def __str__(self) -> str:
        return self.value


@dataclass
class SandboxQuery:
    """A sandbox must fit all that is given."""

    metadata: dict[str, str] | None = None
    state: list[SandboxState] | None = None
    started_after: datetime | None = None
    template: str | None = None


@dataclass
class SandboxInfo:
    sandbox_id: str
    sandbox_domain: str | None
    template_id: str
    name: str | None
    metadata: dict[str, str]
    started_at: datetime
    end_at: datetime
    state: SandboxState
    cpu_count: int
    memory_mb: int
    envd_version: str
    allow_internet_access: bool | None = None
    network: None = None
    lifecycle: None = None
    volume_mounts: list[dict[str, str]] = field(default_factory=list)
    envd_unresponsive_at_pause: bool | None = None
    paused_expires_at: datetime | None = None
