"""Where `run_code` runs: a Python interpreter, or a bash whose state is kept between cells."""

from __future__ import annotations

import base64
import json
import os
import time
import uuid
from typing import Any

from .._cell import Cell, CellError, RichValue
from .._commands import Listener
from .._sandbox import Sandbox
from ._errors import InvalidArgumentException, NotFoundException, TimeoutException, refuse
from ._models import (
    Context,
    Execution,
    ExecutionError,
    Logs,
    OutputHandler,
    OutputMessage,
    Result,
)
from ._record import ContextRecord, Record, SharedRecord
from .charts import _deserialize_chart

_FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
    "application/json": "json",
}
_BINARY = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")

# Of one cell's charts and frames together. Parsed, they take the host many times as much memory.
_MAX_JSON = 8 << 20
_PRELOAD = ["_hutch.kernel_e2b"]

# One line, so that errors have the code's own line numbers. Its arguments are `_BASH_STATE`, the
# state's file, the names in `envs`, and the code.
_BASH_CELL = 'eval "$1"; eval "$__hutch_code"'
_BASH_STATE = r"""
__hutch_state=$2 __hutch_names=$3 __hutch_code=$4 __hutch_given=
set --
[[ $__hutch_names ]] && __hutch_given=$(declare -p $__hutch_names)
. "$__hutch_state" 2>/dev/null
eval "$__hutch_given"
__hutch_save() {
  set +eux
  local IFS=$' \n' __hutch_name
  unset $__hutch_names
  for __hutch_name in $(compgen -v); do
    case $__hutch_name in
      __hutch_*|BASH*|EPOCH*|*RANDOM|SECONDS|LINENO|FUNCNAME|PIPESTATUS|SHLVL|IFS|_) ;;
      *) declare -p "$__hutch_name" ;;
    esac
  done
  declare -f
  printf 'cd %q\n' "$PWD"
}
trap '{ (umask 077; __hutch_save >|"$__hutch_state"); } 2>/dev/null' EXIT
"""


class Contexts:
    """A sandbox's contexts. Each language has a default one, made at its first use.

    A Python context is the notebook named after its id. The default is the sandbox's own.
    """

    def __init__(self, box: Sandbox, record: SharedRecord) -> None:
        self._box = box
        self._record = record
        self._notebooks: dict[str, Sandbox] = {}

    def first(self) -> dict[str, ContextRecord]:
        """Sets up a new sandbox."""
        self._box._notebook.describe(preload=_PRELOAD)
        contexts: dict[str, ContextRecord] = {}
        self._default(contexts, "python")
        return contexts

    def _default(self, contexts: dict[str, ContextRecord], language: str) -> str:
        for name, each in contexts.items():
            if each["is_default"] and each["language"] == language:
                return name
        name, cwd = str(uuid.uuid4()), self._box._control.info["cwd"]
        contexts[name] = ContextRecord(language=language, cwd=cwd, is_default=True, count=0)
        return name

    def _notebook(self, name: str, found: ContextRecord) -> Sandbox:
        if found["is_default"]:
            return self._box
        return self._notebooks.setdefault(name, self._box._with_own_interpreter(None, name))

    def _bash_state(self, name: str) -> str:
        return f"{self._box._control.info['tmp']}/.bash-context-{name}"

    def create(self, cwd: str, language: str | None) -> Context:
        name = str(uuid.uuid4())
        made = ContextRecord(language=_language(language), cwd=cwd, is_default=False, count=0)
        try:
            self._box.files.stat(os.path.join(cwd, "."))
        except OSError as error:
            raise InvalidArgumentException(f"a context's cwd must be a folder: {error}") from error
        if made["language"] == "python":
            self._notebook(name, made)._notebook.describe(cwd=cwd, preload=_PRELOAD)
        self._record.change(lambda record: record["contexts"].update({name: made}))
        return Context(name, made["language"], cwd)

    def list(self) -> list[Context]:
        contexts = self._record.read()["contexts"]
        return [Context(name, each["language"], each["cwd"]) for name, each in contexts.items()]

    def reset(self, context: Context | str, *, remove: bool) -> None:
        name = _name(context)

        def edit(record: Record) -> ContextRecord:
            found = _find(record, name)
            found["count"] = 0
            return record["contexts"].pop(name) if remove else found

        found = self._record.change(edit)
        if found["language"] == "python":
            notebook = self._notebook(name, found)._notebook
            self._notebooks.pop(name, None)
            notebook.interrupt()
            notebook.restart(remove=remove)
        elif self._box.files.exists(self._bash_state(name)):
            self._box.files.remove(self._bash_state(name))

    def _run_bash(self, name: str, cwd: str, code: str, **how: Any) -> Cell:
        names = " ".join(it for it in how["env"] if it.isascii() and it.isidentifier())
        arguments = ["bash", _BASH_STATE, self._bash_state(name), names, code]
        done = self._box.run(["/bin/bash", "-c", _BASH_CELL, *arguments], cwd=cwd, **how)
        error = None if done.ok else CellError("ExitStatus", str(done.exit_code))
        late = done.status == "timeout"
        return Cell(done.stdout, done.stderr, [], error, "timeout" if late else "ok")

    def run(
        self,
        code: str,
        language: str | None,
        context: Context | None,
        on_stdout: OutputHandler[OutputMessage] | None,
        on_stderr: OutputHandler[OutputMessage] | None,
        envs: dict[str, str],
        timeout: float | None,
    ) -> Execution:
        if language and context:
            raise InvalidArgumentException("give a language or a context, but not both")
        if not isinstance(code, str):
            raise InvalidArgumentException(f"code is a str, not {type(code).__name__}")

        def count(record: Record) -> tuple[str, ContextRecord]:
            contexts = record["contexts"]
            name = _name(context) if context else self._default(contexts, _language(language))
            _find(record, name)["count"] += 1
            return name, contexts[name]

        name, found = self._record.change(count)
        listeners = {
            "on_stdout": _stamped(on_stdout, False),
            "on_stderr": _stamped(on_stderr, True),
        }
        how = {"env": envs, "timeout": timeout, **listeners}
        if found["language"] == "python":
            cell = self._notebook(name, found)._run_cell(code, **how)
        else:
            cell = self._run_bash(name, found["cwd"], code, **how)
        if cell.status == "timeout":
            lost = ", and its variables are lost" if cell.restarted else ""
            raise TimeoutException(
                f"Execution timed out after {timeout:g} s{lost}; `timeout=` allows it longer"
            )
        error = None
        if fault := cell.error:
            error = ExecutionError(fault.name, fault.value, fault.traceback or str(fault))
        logs = Logs(*([text] if text else [] for text in (cell.stdout, cell.stderr)))
        return Execution(_results(cell.results), logs, error, found["count"])


def _name(context: Context | str) -> str:
    return context.id if isinstance(context, Context) else context


def _find(record: Record, name: str) -> ContextRecord:
    if found := record["contexts"].get(name):
        return found
    raise NotFoundException(f"this sandbox has no context {name!r}")


def _language(name: str | None) -> str:
    language = (name or "python").strip().lower()
    if language not in ("python", "bash"):
        refuse(f"kernel for {name!r}", "use python or bash, or commands.run() with toolchain=")
    return language


def _stamped(handler: OutputHandler[OutputMessage] | None, error: bool) -> Listener | None:
    if handler is None:
        return None
    return lambda text: handler(OutputMessage(text, time.time_ns(), error))


def _results(values: list[RichValue]) -> list[Result]:
    room = _MAX_JSON

    def parsed(data: bytes | None) -> dict[str, Any] | None:
        nonlocal room
        if data is None or len(data) > room:
            return None
        room -= len(data)
        try:
            return found if isinstance(found := json.loads(data), dict) else None
        except (ValueError, RecursionError):
            return None

    results = list(map(_result, values))
    for result, value in zip(results, values, strict=True):
        result.chart = _deserialize_chart(parsed(value.data.get("e2b/chart")))
        result.data = parsed(value.data.get("e2b/data"))
    return results


def _result(value: RichValue) -> Result:
    result = Result(is_main_result=value.is_main, extra={})
    assert result.extra is not None
    for media_type, data in value.data.items():
        if media_type in ("e2b/chart", "e2b/data"):
            continue
        text = (base64.b64encode(data) if media_type in _BINARY else data).decode(errors="replace")
        if form := _FORMS.get(media_type):
            setattr(result, form, value.json if form == "json" else text)
        elif "/" in media_type:  # Any other name could pass for a field in `result[name]`.
            result.extra[media_type] = text
    # E2B gives a string without the quotes of its repr.
    if result.text and result.text[0] == result.text[-1] and result.text[0] in "'\"":
        result.text = result.text[1:-1]
    return result
