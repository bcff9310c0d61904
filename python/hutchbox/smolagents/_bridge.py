"""Runs a step's code in the sandbox, and its tool calls on the host, in the caller's thread.

The code can write any call that it likes, so each is checked here against the agent's own tools.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._cell import Cell
from .._errors import FileError, SandboxError
from .._sandbox import Sandbox
from . import _plain

_SETUP_SECONDS = 120
_ID_SIZE = 16
# Enough to free a pool of threads that wait for their calls. Each answer delays the step's end.
_LATE_REPLIES = 32

# As parts of the kernel's package, the modules stay out of the code's tracebacks.
_INSTALL = """\
import sys
for name, source in sources.items():
    module = sys.modules[name] = type(sys)(name)
    module.__package__ = "_hutch"
    exec(source, vars(module))
module.define_tools(*tools)
if variables:
    module.define_variables(variables)
"""


class Bridge:
    """`answer` holds what `final_answer` returned in the last step, if it was called."""

    def __init__(self, box: Sandbox) -> None:
        self._box = box
        name = f"hutch-tools-{os.urandom(8).hex()}-"
        self._prefix = f"{box.info()['tmp']}/.{name}"
        self._mark = f"\0{name}"
        self._announcement = re.compile(f"{self._mark}([0-9a-f]{{{_ID_SIZE}}})")
        self._unread = ""
        self._tools: Mapping[str, Any] = {}
        self._tool_limit = self._tool_time = 0.0
        self._late_calls = 0
        self.answer: list[Any] = []

    def install(self, tools: Mapping[str, Any], variables: Mapping[str, object]) -> str:
        """Defines the tools and the variables in the interpreter. Returns its standard error."""
        path = f"{self._prefix}variables" if variables else None
        if path:
            self._box.files.write(path, _plain.dumps(variables))
        sources = {
            f"_hutch.{name}": Path(__file__).with_name(f"{name}.py").read_text()
            for name in ("_plain", "_stubs")
        }
        stubs = (self._prefix, self._mark, list(tools))
        scope = {"sources": sources, "tools": stubs, "variables": path}
        code = f"__import__('builtins').exec({_INSTALL!r}, {scope!r})"
        cell = self._box.run_python(code, timeout=_SETUP_SECONDS)
        if error := cell.error:
            reason = f"{error.name}: {error.value}"[:500]
            raise SandboxError(f"cannot define the agent's tools and variables: {reason!r}")
        self._tools = tools
        return cell.stderr

    def has_interpreter(self) -> bool:
        return bool(self._box._notebook.describe()["running"])

    def run(self, code: str, timeout: float | None, tool_timeout: float | None) -> Cell:
        self.answer, self._unread = [], ""
        self._tool_limit, self._tool_time, self._late_calls = tool_timeout or math.inf, 0.0, 0
        cell = self._box.run_python(code, timeout=timeout, on_stdout=self._listen)
        return replace(cell, stdout=self._announcement.sub("", cell.stdout))

    def _listen(self, text: str) -> None:
        *parts, rest = self._announcement.split(self._unread + text)
        self._unread = rest[-len(self._mark) - _ID_SIZE :]
        for call in parts[1::2]:
            self._late_calls += self._box._notebook.calling_back.stopping
            if self._late_calls > _LATE_REPLIES:
                return
            try:
                reply = self._perform(f"{self._prefix}{call}.call")
            except Exception as error:
                reply = _plain.dumps(("error", type(error).__name__, str(error)[:10_000]))
            self._reply(f"{self._prefix}{call}.reply", reply)

    def _reply(self, path: str, reply: bytes) -> None:
        try:
            self._box.files.write(path, reply)
        except FileError as error:  # As on a full disk, where a short reply may still fit.
            with contextlib.suppress(FileError):
                self._box.files.write(path, _plain.dumps(("error", "OSError", str(error))))

    def _perform(self, path: str) -> bytes:
        if self.answer:
            return _plain.dumps(("final",))
        if self._box._notebook.calling_back.stopping:
            raise TimeoutError("the step is being stopped, so the tool was not called")
        request = self._box.files.read_bytes(path, max_bytes=_plain.MAX_BYTES)
        name, args, kwargs = _plain.loads(request)
        if not (type(name) is str and type(args) is tuple and type(kwargs) is dict):
            raise ValueError("a call is a name, arguments and keywords")
        if name not in self._tools:
            raise NameError(f"the agent has no tool {name[:100]!r}")
        tool = self._tools[name]
        # Other keywords would reach the framework, such as a managed agent's `max_steps`.
        if not all(key in tool.inputs for key in kwargs):
            raise TypeError(f"{name} takes only these keywords: {', '.join(tool.inputs)}")
        if self._tool_time >= self._tool_limit and name != "final_answer":
            raise TimeoutError(
                f"this step's tools have used up their {self._tool_limit:g} s, "
                f"so {name} was not called; go on in the next step"
            )
        result = self._timed(lambda: tool(*args, **kwargs))
        if name == "final_answer":
            self.answer = [result]
            return _plain.dumps(("final",))
        return _plain.dumps(("value", result))

    def _timed(self, call: Callable[[], object]) -> object:
        """Charges the call to the tools' time, and not to the code's while any of that is left."""
        began = time.monotonic()
        try:
            if self._tool_time >= self._tool_limit:
                return call()
            with self._box._notebook.calling_back.off_the_clock():
                return call()
        finally:
            self._tool_time += time.monotonic() - began
