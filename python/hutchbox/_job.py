"""One job of a batch: what it is, what came of it, and how it runs in a sandbox.

Whatever goes wrong in the sandbox, or with it, ends up in the job's result.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

from ._cell import Cell, CellError, RichValue
from ._commands import OUTPUT_LIMIT, CommandLine, Completed
from ._connection import Connection
from ._errors import LimitReached, SandboxError
from ._sandbox import Sandbox

COLLECT_BYTES = 16 << 20
SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?b?|b)", re.IGNORECASE)
# A script may end with `sys.exit(0)`, and `unittest.main()` ends with `sys.exit(False)`.
_CLEAN_EXITS = ("", "0", "None", "False")
_NO_LIMIT = ("ok", "error", "crash")

JobStatus = Literal[
    "ok",
    "error",
    "timeout",
    "cpu_time",
    "memory",
    "crash",
    "output",
    "disk",
    "refused",
    "sandbox_error",
]

_SHARED_STATUSES: dict[str | None, JobStatus] = {
    "timeout": "timeout",
    "cpu_time": "cpu_time",
    "memory": "memory",
    "output": "output",
    "disk": "disk",
    "refused": "refused",
}


@dataclass(frozen=True)
class Job:
    """Python `code` or a `command`, with `files` to write before it and to `collect` after it.

    `stdin` is a command's input. `timeout` replaces that of the batch. `memory` and `cpu_time`
    can't be more than the pool's. The result keeps `output_limit` bytes of each stream.
    """

    code: str | None = None
    _: KW_ONLY
    command: CommandLine | None = None
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    stdin: str | bytes | None = None
    collect: Sequence[str] = ()
    timeout: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    memory: str | None = None
    cpu_time: float | None = None
    output_limit: int = OUTPUT_LIMIT

    def __post_init__(self) -> None:
        if (self.code is None) == (self.command is None):
            raise ValueError("a job has either code or command=")
        if not isinstance(self.code, str | None):
            raise TypeError(f"a job's code is a str, not {type(self.code).__name__}")
        if not isinstance(self.command, str | list | tuple | None):
            raise TypeError(f"a command is a str or a list, not {type(self.command).__name__}")
        if self.stdin is not None and self.command is None:
            raise ValueError('code has no stdin; put it in files=, with command="python main.py"')
        if not all(
            isinstance(data, str | bytes) for data in (self.stdin or "", *self.files.values())
        ):
            raise TypeError("a job's stdin and the contents of its files are str or bytes")
        check_timeout(self.timeout)
        self._check_limits()
        for name, value in self.env.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise TypeError(f"a job's variables are text, and {name!r} or its value is not")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"a variable can't have the name {name!r}, or hold a zero byte")
        # Copies, since a generator of jobs may change its own while this one waits.
        paths = (self.collect,) if isinstance(self.collect, str) else tuple(self.collect)
        words = () if isinstance(self.command, str | None) else self.command
        for text in (*words, *self.files, *paths):  # At run time, it would end the batch.
            if not isinstance(text, str | os.PathLike):
                raise TypeError(f"a job's arguments and paths are text, and {text!r} is not")
        object.__setattr__(self, "collect", paths)
        object.__setattr__(self, "files", dict(self.files))
        object.__setattr__(self, "env", dict(self.env))

    def _check_limits(self) -> None:
        if self.memory is not None and not SIZE.fullmatch(str(self.memory)):
            raise ValueError(f'a job\'s memory is a size such as "256M", not {self.memory!r}')
        if self.cpu_time is not None and not 0 < self.cpu_time < math.inf:
            raise ValueError(f"a job's cpu_time is a positive number, not {self.cpu_time!r}")
        if not (isinstance(self.output_limit, int) and self.output_limit >= 0):
            raise ValueError(f"output_limit is a number of bytes, not {self.output_limit!r}")


@dataclass(frozen=True)
class JobResult:
    """What came of a job. Its texts and files come from inside the sandbox: they are untrusted.

    The status sandbox_error says nothing about the program: its sandbox or its node failed.
    `cpu_seconds` and `peak_memory_bytes` are None if the job never began, or its sandbox was lost.
    In a microVM the second always is.
    """

    status: JobStatus
    stdout: str = ""
    stderr: str = ""
    error: CellError | None = None
    results: list[RichValue] = field(default_factory=list)
    exit_code: int | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    truncated: bool = False
    seconds: float = 0.0
    node: str | None = None
    attempts: int = 1
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def text(self) -> str | None:
        """The code's last expression as a notebook prints it, or None if there is no value."""
        return next((result.text for result in self.results if result.is_main), None)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"a job's timeout is a positive number of seconds, not {timeout!r}")


def sandbox_failure(reason: object) -> JobResult:
    return JobResult("sandbox_error", error=CellError("SandboxError", str(reason)))


def run(box: Sandbox, job: Job) -> JobResult:
    began, meter = time.monotonic(), None
    try:
        for path, content in job.files.items():
            box.files.write(path, content)
        meter = _start_meter(box, job)
        if job.command is not None:
            done = box.run(
                job.command,
                stdin=job.stdin,
                env=job.env,
                timeout=job.timeout,
                output_limit=job.output_limit,
            )
            result = _of_command(done)
        else:
            cell = box._run_cell(
                job.code or "",
                env=job.env,
                timeout=job.timeout,
                output_limit=job.output_limit,
                exit=True,
            )
            result = _of_cell(cell)
    except LimitReached as error:
        why = CellError("SandboxError", str(error))
        result = JobResult(_SHARED_STATUSES[error.limit], error.stdout, error.stderr, why)
    except (SandboxError, OSError, ValueError) as error:  # The last: text that is not Unicode.
        result = sandbox_failure(error)
    result = replace(result, seconds=time.monotonic() - began)
    return _with_files(box, job.collect, _with_usage(meter, job, result) if meter else result)


def _start_meter(box: Sandbox, job: Job) -> Connection:
    """Sets the job's limits. They and the figures count from here."""
    meter = box._control._connect()
    meter.send("measure", memory=job.memory, cpu_time=job.cpu_time)
    meter.expect("noted")
    return meter


def _with_usage(meter: Connection, job: Job, result: JobResult) -> JobResult:
    with contextlib.closing(meter):
        with contextlib.suppress(SandboxError):  # A sandbox that has ended has answered already.
            meter.send("usage")
        try:
            usage = meter.expect("usage")
        except SandboxError:
            return result
    seconds = usage["cpu_ms"] / 1000
    result = replace(result, cpu_seconds=seconds, peak_memory_bytes=usage["peak_memory_bytes"])
    # The kill can hit a child, or the idle interpreter, and the job then goes on in their room.
    if job.memory and usage["memory_kills"] and result.status in _NO_LIMIT:
        why = CellError("MemoryError", f"the job needed more than its memory of {job.memory}")
        return replace(result, status="memory", error=why)
    # It can end between two looks at the clock, and the limit can come before its command starts.
    if job.cpu_time and seconds > job.cpu_time and result.status in (*_NO_LIMIT, "sandbox_error"):
        why = CellError("SandboxError", f"the job passed its cpu_time of {job.cpu_time} s")
        return replace(result, status="cpu_time", error=why)
    return result


def _of_cell(cell: Cell) -> JobResult:
    error = cell.error
    status = _SHARED_STATUSES.get(cell.status) or _SHARED_STATUSES.get(cell.restarted)
    if status is None and cell.restarted:
        status = "crash"
    if status is None and error and error.name == "SystemExit" and error.value in _CLEAN_EXITS:
        error = None
    if error and status:  # Nothing runs after a job, so what became of its variables is no news.
        value = error.value.partition(";")[0]
        error = CellError(error.name, value, error.traceback.replace(error.value, value))
    status = status or ("error" if error else "ok")
    return JobResult(
        status, cell.stdout, cell.stderr, error, cell.results, truncated=cell.truncated
    )


def _of_command(done: Completed) -> JobResult:
    exited: JobStatus = "crash" if done.status == "signaled" else "ok" if done.ok else "error"
    status = _SHARED_STATUSES.get(done.status, exited)
    reason = f"the command ended with exit code {done.exit_code} ({done.status})"
    return JobResult(
        status,
        done.stdout,
        done.stderr,
        None if status == "ok" else CellError("CommandError", reason),
        exit_code=done.exit_code,
        truncated=done.truncated,
    )


def _with_files(box: Sandbox, paths: Sequence[str], result: JobResult) -> JobResult:
    """A file that the job did not make is left out. One that can't be read is told of as well."""
    files: dict[str, bytes] = {}
    notes, room = "", COLLECT_BYTES
    for path in paths:
        try:
            files[path] = box.files.read_bytes(path, max_bytes=room)
            room -= len(files[path])
        except FileNotFoundError:
            continue
        except (SandboxError, ValueError) as error:
            notes += f"[hutch: {path!r} was not collected: {error}]\n"
    cut = result.truncated or bool(notes)
    return replace(result, files=files, stderr=result.stderr + notes, truncated=cut)
