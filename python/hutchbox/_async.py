"""`AsyncSandbox`: the calls of `Sandbox` as coroutines, none of which blocks the event loop."""

from __future__ import annotations

import builtins
import threading
from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal, overload

from ._approvals import OnApproval
from ._cancel import Cancelled
from ._cell import Cell
from ._commands import (
    OUTPUT_LIMIT,
    BytesListener,
    CommandLine,
    Completed,
    Input,
    Listener,
    Process,
    Pty,
    StrPath,
)
from ._errors import SandboxError
from ._files import Files
from ._marks import Mark
from ._options import Options, resolve
from ._sandbox import Sandbox
from ._threads import in_thread, mirror, on_loop


class _Launcher:
    """Starts or joins one sandbox, in the thread of whichever call needs it first."""

    def __init__(self, source: Options | Callable[[], Sandbox] | Sandbox) -> None:
        self._source = source
        self._joins = callable(source)
        self._lock = threading.Lock()
        self.closed = False

    @property
    def started(self) -> Sandbox | None:
        return self._source if isinstance(self._source, Sandbox) else None

    def get(self) -> Sandbox:
        with self._lock:
            if not isinstance(source := self._source, Sandbox):
                if self.closed:
                    raise SandboxError("the sandbox is closed", "ended")
                if isinstance(source, Options):
                    self._start(source)
                else:
                    self._source = source()
            assert isinstance(self._source, Sandbox)
            return self._source

    def _start(self, options: Options) -> None:
        try:
            self._source = Sandbox._from_options(options)
        except Cancelled:
            self.closed = True
            raise
        self._source._warn(options)

    def undo(self, box: Sandbox) -> None:
        if self._joins:
            box.detach()
        else:
            box.close()

    def close(self) -> None:
        if self._joins:
            self.get()
        with self._lock:
            self.closed = True
        if box := self.started:
            box.close()


class AsyncFiles:
    """`Files`, as coroutines."""

    def __init__(self, launcher: _Launcher) -> None:
        self._launcher = launcher

    def _blocking(self) -> Files:
        return self._launcher.get().files

    read = mirror(Files.read)
    read_bytes = mirror(Files.read_bytes)
    write = mirror(Files.write)
    list = mirror(Files.list)
    stat = mirror(Files.stat)
    exists = mirror(Files.exists)
    mkdir = mirror(Files.mkdir)
    move = mirror(Files.move)
    remove = mirror(Files.remove)
    upload = mirror(Files.upload)
    download = mirror(Files.download)


class AsyncProcess:
    """`Process`, as coroutines. Cancelling `wait` leaves the command running."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def _blocking(self) -> Process:
        return self._process

    @property
    def running(self) -> bool:
        return self._process.running

    @property
    def stdout(self) -> str:
        return self._process.stdout

    @property
    def stderr(self) -> str:
        return self._process.stderr

    @property
    def stdout_bytes(self) -> bytes:
        return self._process.stdout_bytes

    @property
    def stderr_bytes(self) -> bytes:
        return self._process.stderr_bytes

    resize = mirror(Process.resize)
    write = mirror(Process.write)
    close_stdin = mirror(Process.close_stdin)
    signal = mirror(Process.signal)
    kill = mirror(Process.kill)
    wait = mirror(Process.wait)

    async def __aenter__(self) -> AsyncProcess:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._process.__exit__)


class AsyncSandbox:
    """`Sandbox` for asyncio. It starts on `async with`, on `await`, or at its first call.

    Cancelling a call ends its command, or interrupts its cell. Callbacks run on the event loop,
    and may be coroutine functions.
    """

    files: AsyncFiles

    def __init__(
        self,
        *,
        python: StrPath | None = None,
        on_approval: OnApproval | None = None,
        detached: bool = False,
        **options: object,
    ) -> None:
        self._adopt(resolve(python, options, on_approval, detached))

    @classmethod
    def connect(
        cls, name: str, *, on_approval: OnApproval | None = None, quiet: bool = False
    ) -> AsyncSandbox:
        """See `Sandbox.connect`. It connects on `async with`, on `await`, or at its first call."""
        return cls._over(lambda: Sandbox.connect(name, on_approval=on_approval, quiet=quiet))

    @classmethod
    def _over(cls, box: Options | Sandbox | Callable[[], Sandbox]) -> AsyncSandbox:
        twin = cls.__new__(cls)
        twin._adopt(box)
        return twin

    def _adopt(self, source: Options | Callable[[], Sandbox] | Sandbox) -> None:
        self._launcher = _Launcher(source)
        self.files = AsyncFiles(self._launcher)

    def _blocking(self) -> Sandbox:
        return self._launcher.get()

    def _started(self) -> Sandbox:
        if box := self._launcher.started:
            return box
        raise SandboxError("the sandbox has not started; await it, or use `async with`")

    @property
    def id(self) -> str:
        return self._started().id

    @property
    def name(self) -> str | None:
        return self._started().name

    @property
    def warnings(self) -> list[str]:
        return self._started().warnings

    @property
    def closed(self) -> bool:
        box = self._launcher.started
        return box.closed if box else self._launcher.closed

    @property
    def audit_head(self) -> str | None:
        """After `close`, the last hash of the audit log."""
        return self._started()._control.report.get("audit_head")

    info = mirror(Sandbox.info)
    pending = mirror(Sandbox.pending)
    approve = mirror(Sandbox.approve)
    deny = mirror(Sandbox.deny)
    interrupt = mirror(Sandbox.interrupt)
    grant = mirror(Sandbox.grant)
    publish = mirror(Sandbox.publish)
    revoke = mirror(Sandbox.revoke)
    limit = mirror(Sandbox.limit)
    notes = mirror(Sandbox.notes)
    rollback = mirror(Sandbox.rollback)
    forget = mirror(Sandbox.forget)
    commit = mirror(Sandbox.commit)
    diff = mirror(Sandbox.diff)
    apply = mirror(Sandbox.apply)
    detach = mirror(Sandbox.detach)

    async def snapshot(self, *, variables: bool = True) -> Mark:
        """See `Sandbox.snapshot`."""
        return await in_thread(
            lambda: self._blocking().snapshot(variables=variables),
            lambda mark: self._blocking().forget(mark),
        )

    async def run_python(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
    ) -> Cell:
        """See `Sandbox.run_python`."""
        out, err = on_loop(on_stdout), on_loop(on_stderr)
        return await in_thread(
            lambda: self._blocking().run_python(code, timeout=timeout, on_stdout=out, on_stderr=err)
        )

    @overload
    async def run(
        self,
        command: CommandLine,
        *,
        background: Literal[False] = False,
        stdin: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        output_limit: int = OUTPUT_LIMIT,
        pty: Pty = False,
        on_stdout_bytes: BytesListener | None = None,
        on_stderr_bytes: BytesListener | None = None,
    ) -> Completed: ...

    @overload
    async def run(
        self,
        command: CommandLine,
        *,
        background: Literal[True],
        stdin: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        output_limit: int = OUTPUT_LIMIT,
        pty: Pty = False,
        on_stdout_bytes: BytesListener | None = None,
        on_stderr_bytes: BytesListener | None = None,
    ) -> AsyncProcess: ...

    async def run(self, command: CommandLine, **how: Any) -> Completed | AsyncProcess:
        """See `Sandbox.run`."""
        for name in ("on_stdout", "on_stderr", "on_stdout_bytes", "on_stderr_bytes"):
            how[name] = on_loop(how.get(name))
        result: Completed | Process = await in_thread(
            lambda: self._blocking().run(command, **how), _abandon
        )
        return AsyncProcess(result) if isinstance(result, Process) else result

    async def close(self) -> None:
        await in_thread(self._launcher.close)

    async def __aenter__(self) -> AsyncSandbox:
        if not self._launcher.started:
            await in_thread(self._launcher.get, self._launcher.undo)
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._started().__exit__)

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self.__aenter__().__await__()

    @staticmethod
    async def list() -> builtins.list[dict[str, Any]]:
        """See `Sandbox.list`."""
        return await in_thread(Sandbox.list)


def _abandon(result: Completed | Process) -> None:
    if isinstance(result, Process):
        result.kill()
