"""E2B's async classes. Each call runs its blocking twin in a thread, with that one's signature.

Callbacks run on the event loop, and may be coroutine functions.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

from .._commands import Listener
from .._threads import in_thread, mirror, on_loop
from ._commands import CommandHandle, Commands
from ._errors import CommandExitException, SandboxException
from ._files import Filesystem
from ._listing import AsyncSandboxPaginator
from ._models import CommandResult, PtySize, WriteInfo
from ._pty import Pty
from ._sandbox import Base, ById, Sandbox

AsyncWriteData = str | bytes | IO[Any] | AsyncIterable[bytes]
_P = ParamSpec("_P")
_T = TypeVar("_T")
_A = TypeVar("_A", bound="AsyncSandbox")


def _relaying(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    """As `mirror`, for a method whose `on_` arguments are callbacks."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    async def twin(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        given = signature.bind(self._blocking(), *args, **kwargs).arguments
        given.update({name: on_loop(value) for name, value in given.items() if name[:3] == "on_"})
        call: Callable[..., _T] = method
        return await in_thread(lambda: call(**given))

    return twin


async def _gathered(data: Any) -> Any:
    if isinstance(data, AsyncIterable):
        return [piece async for piece in data]
    return data


def _kill_unwanted(outcome: object) -> None:
    if isinstance(outcome, CommandHandle):
        with contextlib.suppress(SandboxException):
            outcome.kill()


class AsyncFilesystem:
    watch_dir = Filesystem.watch_dir

    def __init__(self, files: Filesystem) -> None:
        self._files = files

    def _blocking(self) -> Filesystem:
        return self._files

    read = mirror(Filesystem.read)
    list = mirror(Filesystem.list)
    exists = mirror(Filesystem.exists)
    get_info = mirror(Filesystem.get_info)
    remove = mirror(Filesystem.remove)
    rename = mirror(Filesystem.rename)
    make_dir = mirror(Filesystem.make_dir)

    @functools.wraps(Filesystem.write)
    async def write(self, path: str, data: Any, *args: Any, **options: Any) -> WriteInfo:
        content = await _gathered(data)
        return await in_thread(lambda: self._files.write(path, content, *args, **options))

    @functools.wraps(Filesystem.write_files)
    async def write_files(
        self, files: Iterable[Mapping[str, Any]], *args: Any, **options: Any
    ) -> Any:
        entries = [{**entry, "data": await _gathered(entry["data"])} for entry in files]
        return await in_thread(lambda: self._files.write_files(entries, *args, **options))


class AsyncCommandHandle:
    """A command in the background. Cancelling `wait` leaves it running."""

    def __init__(
        self,
        handle: CommandHandle,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        on_pty: Any = None,
    ) -> None:
        self._handle = handle
        listeners: Any = on_loop(on_pty), on_loop(on_stdout), on_loop(on_stderr)
        self._following = asyncio.ensure_future(in_thread(lambda: handle.wait(*listeners)))
        # Or asyncio would log the failure of a command that nobody waits for.
        self._following.add_done_callback(lambda _: self._result)

    @property
    def _result(self) -> CommandResult[Any] | None:
        if not self._following.done() or self._following.cancelled():
            return None
        if (error := self._following.exception()) is None:
            return self._following.result()
        return error if isinstance(error, CommandExitException) else None

    def _blocking(self) -> CommandHandle:
        return self._handle

    @property
    def pid(self) -> int:
        return self._handle.pid

    @property
    def stdout(self) -> str | Any:
        """The output so far."""
        follower = self._handle._follower
        return follower.stdout.text() if follower.retains_output else None

    @property
    def stderr(self) -> str | Any:
        follower = self._handle._follower
        return follower.stderr.text() if follower.retains_output else None

    @property
    def exit_code(self) -> int | None:
        """None until the command has ended."""
        return None if self._result is None else self._result.exit_code

    @property
    def error(self) -> str | None:
        return None if self._result is None else self._result.error

    async def wait(self) -> CommandResult[Any]:
        return await asyncio.shield(self._following)

    disconnect = mirror(CommandHandle.disconnect)
    kill = mirror(CommandHandle.kill)
    send_stdin = mirror(CommandHandle.send_stdin)
    close_stdin = mirror(CommandHandle.close_stdin)


class AsyncCommands:
    stream_input = Commands.stream_input

    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def _blocking(self) -> Commands:
        return self._commands

    list = mirror(Commands.list)
    kill = mirror(Commands.kill)
    send_stdin = mirror(Commands.send_stdin)
    close_stdin = mirror(Commands.close_stdin)

    @functools.wraps(Commands.run)
    async def run(self, *args: Any, **options: Any) -> Any:
        given = inspect.signature(self._commands.run).bind(*args, **options).arguments
        given.update({name: on_loop(value) for name, value in given.items() if name[:3] == "on_"})
        outcome = await in_thread(lambda: self._commands.run(**given), _kill_unwanted)
        return AsyncCommandHandle(outcome) if isinstance(outcome, CommandHandle) else outcome

    async def connect(
        self,
        pid: int,
        timeout: float | None = 60,
        request_timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        *,
        retain_output: bool = True,
    ) -> AsyncCommandHandle:
        connect = functools.partial(self._commands.connect, retain_output=retain_output)
        handle = await in_thread(lambda: connect(pid, timeout))
        return AsyncCommandHandle(handle, on_stdout, on_stderr)


class AsyncPty:
    stream_input = Pty.stream_input

    def __init__(self, pty: Pty) -> None:
        self._pty = pty

    def _blocking(self) -> Pty:
        return self._pty

    send_stdin = mirror(Pty.send_stdin)
    resize = mirror(Pty.resize)
    kill = mirror(Pty.kill)

    async def create(
        self,
        size: PtySize,
        on_data: Callable[[bytes], object],
        user: str | None = None,
        cwd: str | None = None,
        envs: dict[str, str] | None = None,
        timeout: float | None = 60,
        request_timeout: float | None = None,
    ) -> AsyncCommandHandle:
        create = functools.partial(self._pty.create, size, user, cwd, envs, timeout)
        return AsyncCommandHandle(await in_thread(create, _kill_unwanted), on_pty=on_data)

    async def connect(
        self,
        pid: int,
        on_data: Callable[[bytes], object],
        timeout: float | None = 60,
        request_timeout: float | None = None,
    ) -> AsyncCommandHandle:
        handle = await in_thread(lambda: self._pty.connect(pid, timeout))
        return AsyncCommandHandle(handle, on_pty=on_data)


class AsyncSandbox(Base):
    """`Sandbox` for asyncio. Cancelling a call interrupts its cell, or ends its command."""

    @classmethod
    @functools.wraps(vars(Sandbox)["create"].__func__)
    async def create(cls: type[_A], *args: Any, **options: Any) -> _A:
        started = await in_thread(lambda: Sandbox.create(*args, **options), lambda box: box.kill())
        return cls(_held=started._session)

    @classmethod
    @functools.wraps(vars(Sandbox)["list"].__func__)
    def list(cls, *args: Any, **options: Any) -> AsyncSandboxPaginator:
        return AsyncSandboxPaginator(*args, **options)

    @property
    def pty(self) -> AsyncPty:
        return AsyncPty(self._blocking().pty)

    def _blocking(self) -> Sandbox:
        return Sandbox(_id=self._id, _held=self._held)

    @property
    def files(self) -> AsyncFilesystem:
        return AsyncFilesystem(self._blocking().files)

    @property
    def commands(self) -> AsyncCommands:
        return AsyncCommands(self._blocking().commands)

    run_code = _relaying(Sandbox.run_code)
    create_code_context = mirror(Sandbox.create_code_context)
    list_code_contexts = mirror(Sandbox.list_code_contexts)
    restart_code_context = mirror(Sandbox.restart_code_context)
    remove_code_context = mirror(Sandbox.remove_code_context)
    is_running = mirror(Sandbox.is_running)
    set_timeout = ById(mirror(vars(Sandbox)["set_timeout"].method))
    get_info = ById(mirror(vars(Sandbox)["get_info"].method))
    kill = ById(mirror(vars(Sandbox)["kill"].method))

    @ById
    async def connect(
        self, timeout: float | None = None, *, on_resume: object = "restore", **opts: Any
    ) -> AsyncSandbox:
        found = await in_thread(lambda: self._blocking().connect(timeout, **opts))
        self._held = found._session
        return self

    async def __aenter__(self: _A) -> _A:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._session.kill)
