"""Runs the code blocks of AutoGen's agents in a sandbox. Only text and an exit code come back.

agent = CodeExecutorAgent("coder", code_executor=HutchCodeExecutor(work_dir="coding"))
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import threading
from pathlib import Path, PurePosixPath
from typing import Any

try:
    from autogen_core import CancellationToken, Component
    from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult
    from pydantic import BaseModel
    from pydantic_core import to_jsonable_python
except ModuleNotFoundError as error:
    raise ImportError('hutchbox.autogen needs: pip install "hutchbox[autogen]"') from error

from . import _cancel
from ._adapter_arguments import check_timeout, given
from ._async import AsyncSandbox
from ._cell import Cell
from ._commands import StrPath
from ._errors import FileError, SandboxError
from ._sandbox import Sandbox
from ._threads import in_thread

__all__ = ["HutchCodeExecutor", "HutchCodeExecutorConfig"]

_PYTHON = ("python", "python3", "py")
_SHELL = ("bash", "sh", "shell")
_FILENAME = re.compile(r"# filename:(.*)")
_EXIT_CODES = {"ok": 0, "error": 1, "timeout": 124, "refused": 126, "interrupted": 130}
_MAX_IMAGES = 20


class HutchCodeExecutorConfig(BaseModel):
    """What `dump_component` saves. `options` holds the keywords of `Sandbox`."""

    timeout: float | None = 60
    work_dir: str | None = None
    sandbox_timeout: float | str | None = None
    options: dict[str, Any] = {}


class HutchCodeExecutor(CodeExecutor, Component[HutchCodeExecutorConfig]):
    """Takes a `Sandbox`, which stays yours to close, or the keywords for one of its own.

    As in AutoGen's executors, `timeout` limits each block, so the sandbox's own is named
    `sandbox_timeout`. `work_dir` is a host folder that the code starts in and may write to.
    """

    component_config_schema = HutchCodeExecutorConfig
    component_provider_override = "hutchbox.autogen.HutchCodeExecutor"

    def __init__(
        self,
        box: Sandbox | AsyncSandbox | None = None,
        *,
        timeout: float | None = 60,
        work_dir: StrPath | None = None,
        sandbox_timeout: float | str | None = None,
        **options: Any,
    ) -> None:
        if box is not None:
            own = {"work_dir": work_dir, "sandbox_timeout": sandbox_timeout}
            named = {name: value for name, value in own.items() if value is not None}
            box = given(box, named | options)
        check_timeout("timeout", timeout)
        if work_dir is not None and (not os.fspath(work_dir) or options.get("cwd") is not None):
            raise ValueError("work_dir names the starting folder: it can't be empty or go with cwd")
        self.timeout = timeout
        self.work_dir = None if work_dir is None else Path(work_dir).expanduser().absolute()
        self._sandbox_timeout = sandbox_timeout
        self._options = options
        self._box: Sandbox | None = box
        self._owns_box = box is None
        self._stopped = False
        self._lock = threading.Lock()

    @property
    def box(self) -> Sandbox:
        """The sandbox, once the executor has started."""
        if self._box is None:
            raise SandboxError("the executor is not running; await its start()", "ended")
        return self._box

    async def start(self) -> None:
        """Starts the sandbox. The first block does so too, unless the executor was stopped."""
        self._stopped = False
        await in_thread(self._running)

    async def stop(self) -> None:
        """Closes the sandbox, if it is the executor's own. `work_dir` stays."""
        self._stopped = True
        await in_thread(self._close)

    async def restart(self) -> None:
        """Drops the variables and keeps the files. A sandbox of its own that ended is replaced."""
        self._stopped = False
        await in_thread(self._restart)

    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CodeResult:
        """Runs the blocks until one fails. Cancelling ends the block, and raises CancelledError."""
        if cancellation_token.is_cancelled():
            raise asyncio.CancelledError
        loop = asyncio.get_running_loop()
        task = loop.create_task(in_thread(lambda: self._run_all(code_blocks)))

        def cancel() -> None:
            # Any thread may cancel a token, and a token may outlive the loop.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)

        cancellation_token.add_callback(cancel)
        return await task

    def _running(self) -> Sandbox:
        with self._lock:
            if self._stopped:
                raise SandboxError("the executor was stopped; await its start()", "ended")
            if self._box is None:
                self._box = self._launch()
            return self._box

    def _launch(self) -> Sandbox:
        options = {**self._options, "timeout": self._sandbox_timeout}
        if self.work_dir:
            self.work_dir.mkdir(parents=True, exist_ok=True)
            granted = options.get("rw") or []
            others = granted if isinstance(granted, list | tuple | set | frozenset) else [granted]
            options.update(rw=[*others, self.work_dir], cwd=self.work_dir)
        return Sandbox(**options)

    def _close(self) -> None:
        with self._lock:
            if self._owns_box and self._box:
                box, self._box = self._box, None
                box.close()

    def _restart(self) -> None:
        if self._box and self._box.closed:
            self._close()
        self._running()._restart()

    def _run_all(self, blocks: list[CodeBlock]) -> CodeResult:
        box, total = self._running(), CodeResult(0, "")
        for block in blocks:
            _cancel.check()
            try:
                result = _run_block(box, block, self.timeout)
            except (SandboxError, UnicodeError) as error:
                if isinstance(error, SandboxError) and error.kind not in ("file", "invalid_input"):
                    raise
                result = CodeResult(1, f"{error}\n")  # The model can mend its block.
            total = CodeResult(result.exit_code, _lines(total.output, result.output))
            if total.exit_code:
                break
        return total

    def _to_config(self) -> HutchCodeExecutorConfig:
        if not self._owns_box or self._options.get("on_approval"):
            raise ValueError("a config can hold a sandbox's options, but no Sandbox or on_approval")
        return HutchCodeExecutorConfig(
            timeout=self.timeout,
            work_dir=str(self.work_dir) if self.work_dir else None,
            sandbox_timeout=self._sandbox_timeout,
            options=to_jsonable_python(self._options),
        )

    @classmethod
    def _from_config(cls, config: HutchCodeExecutorConfig) -> HutchCodeExecutor:
        return cls(**config.model_dump(exclude={"options"}), **config.options)


def _run_block(box: Sandbox, block: CodeBlock, timeout: float | None) -> CodeResult:
    language = block.language.lower()
    if language not in _PYTHON + _SHELL:
        return CodeResult(1, f"unknown language {block.language!r}; use python or bash\n")
    if "\0" in block.code:
        return CodeResult(1, "the block holds a zero byte; remove it\n")
    command: str | list[str] = block.code
    if named := _FILENAME.match(block.code):
        folder = PurePosixPath(box._control.info["cwd"])
        path = folder / re.sub("^~(?=/|$)", box._control.info["home"], named[1].strip())
        if ".." in path.parts or folder not in path.parents:
            return CodeResult(1, "Filename is not in the workspace\n")
        box.files.write(path, block.code)
        command = [(box._python or "python3") if language in _PYTHON else "bash", str(path)]
    elif language in _PYTHON:
        return _from_cell(box, box.run_python(block.code, timeout=timeout))
    done = box.run(command, timeout=timeout)
    ending = "" if done.status == "exited" else f"[hutch: the block was ended: {done.status}]\n"
    return CodeResult(done.exit_code, _lines(done.stdout, done.stderr, ending))


def _from_cell(box: Sandbox, cell: Cell) -> CodeResult:
    parts, room = [cell.stdout, cell.stderr], _MAX_IMAGES
    for result in cell.results:
        if result.png and room:
            name, room = f"image-{os.urandom(4).hex()}.png", room - 1
            try:
                box.files.write(name, result.png)
                parts.append(f"[hutch: saved {name}]\n")
            except FileError as error:
                parts.append(f"[hutch: {error}]\n")
        elif result.text:
            parts.append(result.text + "\n")
    code = _EXIT_CODES[cell.status]
    if cell.error and cell.error.name == "SystemExit":
        # Models write scripts, which end with sys.exit(main()). unittest.main() gives it a bool.
        if status := re.fullmatch(r"(-?[0-9]{1,9})|(True)|False|None|", cell.error.value):
            return CodeResult(int(status[1] or bool(status[2])) & 0xFF, _lines(*parts))
        parts.append(cell.error.value + "\n")
    elif cell.error:
        parts.append(f"{cell.error}\n")
    return CodeResult(code, _lines(*parts))


def _lines(*parts: str) -> str:
    """Joins texts so that each starts on a line of its own."""
    texts = list(filter(None, parts))
    return "".join([text.removesuffix("\n") + "\n" for text in texts[:-1]] + texts[-1:])
