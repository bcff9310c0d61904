"""Where `run_code` runs: a Python interpreter, or a bash whose state is kept between cells."""

from __future__ import annotations

import base64
import os
import threading
import time
import uuid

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


class _Python:
    def __init__(self, box: Sandbox, context: Context) -> None:
        self.context = context
        self.count = 0
        self._box = box

    def run(
        self,
        code: str,
        envs: dict[str, str],
        timeout: float | None,
        on_stdout: Listener | None,
        on_stderr: Listener | None,
    ) -> Cell:
        return self._box._run_cell(
            code, timeout=timeout, on_stdout=on_stdout, on_stderr=on_stderr, env=envs
        )

    def reset(self) -> None:
        self._box.interrupt()
        self._box._restart()


class _Bash:
    def __init__(self, box: Sandbox, context: Context) -> None:
        self.context = context
        self.count = 0
        self._box = box
        self._state = f"{box._control.info['tmp']}/.bash-context-{context.id}"

    def run(
        self,
        code: str,
        envs: dict[str, str],
        timeout: float | None,
        on_stdout: Listener | None,
        on_stderr: Listener | None,
    ) -> Cell:
        names = " ".join(name for name in envs if name.isascii() and name.isidentifier())
        done = self._box.run(
            ["/bin/bash", "-c", _BASH_CELL, "bash", _BASH_STATE, self._state, names, code],
            env=envs,
            cwd=self.context.cwd,
            timeout=timeout,
            on_stdout=on_stdout,
            on_stderr=on_stderr,
        )
        error = None if done.ok else CellError("ExitStatus", str(done.exit_code))
        late = done.status == "timeout"
        return Cell(done.stdout, done.stderr, [], error, "timeout" if late else "ok")

    def reset(self) -> None:
        if self._box.files.exists(self._state):
            self._box.files.remove(self._state)


class Contexts:
    """A sandbox's contexts. Each language has a default one, made at its first use."""

    def __init__(self, box: Sandbox) -> None:
        self._box = box
        self._lock = threading.RLock()
        self._all: dict[str, _Python | _Bash] = {}
        self._defaults: dict[str, str] = {}
        self._default("python")

    def _default(self, language: str) -> str:
        with self._lock:
            if self._defaults.get(language) not in self._all:
                cwd = self._box._control.info["cwd"]
                self._defaults[language] = self._add(self._box, language, cwd).id
            return self._defaults[language]

    def _add(self, box: Sandbox, language: str, cwd: str) -> Context:
        context = Context(str(uuid.uuid4()), language, cwd)
        with self._lock:
            self._all[context.id] = (_Python if language == "python" else _Bash)(box, context)
        return context

    def _find(self, context: Context | str) -> _Python | _Bash:
        name = context.id if isinstance(context, Context) else context
        if found := self._all.get(name):
            return found
        raise NotFoundException(f"this sandbox has no context {name!r}")

    def create(self, cwd: str, language: str | None) -> Context:
        language = _language(language)
        try:
            self._box.files.stat(os.path.join(cwd, "."))
        except OSError as error:
            raise InvalidArgumentException(f"a context's cwd must be a folder: {error}") from error
        return self._add(self._box._with_own_interpreter(cwd), language, cwd)

    def list(self) -> list[Context]:
        with self._lock:
            return [each.context for each in self._all.values()]

    def restart(self, context: Context | str) -> None:
        found = self._find(context)
        found.reset()
        found.count = 0

    def remove(self, context: Context | str) -> None:
        found = self._find(context)
        with self._lock:
            self._all.pop(found.context.id, None)
        found.reset()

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
        found = self._find(context or self._default(_language(language)))
        cell = found.run(code, envs, timeout, _stamped(on_stdout, False), _stamped(on_stderr, True))
        found.count += 1
        if cell.status == "timeout":
            lost = ", and its variables are lost" if cell.restarted else ""
            raise TimeoutException(
                f"Execution timed out after {timeout:g} s{lost}; `timeout=` allows it longer"
            )
        error = None
        if fault := cell.error:
            error = ExecutionError(fault.name, fault.value, fault.traceback or str(fault))
        logs = Logs(*([text] if text else [] for text in (cell.stdout, cell.stderr)))
        return Execution([_result(value) for value in cell.results], logs, error, found.count)


def _language(name: str | None) -> str:
    language = (name or "python").strip().lower()
    if language not in ("python", "bash"):
        refuse(f"kernel for {name!r}", "use python or bash, or commands.run() with toolchain=")
    return language


def _stamped(handler: OutputHandler[OutputMessage] | None, error: bool) -> Listener | None:
    if handler is None:
        return None
    return lambda text: handler(OutputMessage(text, time.time_ns(), error))


def _result(value: RichValue) -> Result:
    result = Result(is_main_result=value.is_main, extra={})
    assert result.extra is not None
    for media_type, data in value.data.items():
        text = (base64.b64encode(data) if media_type in _BINARY else data).decode(errors="replace")
        if form := _FORMS.get(media_type):
            setattr(result, form, value.json if form == "json" else text)
        elif "/" in media_type:  # Any other name could pass for a field in `result[name]`.
            result.extra[media_type] = text
    # E2B gives a string without the quotes of its repr.
    if result.text and result.text[0] == result.text[-1] and result.text[0] in "'\"":
        result.text = result.text[1:-1]
    return result
