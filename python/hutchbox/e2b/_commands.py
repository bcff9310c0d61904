"""`sandbox.commands`: E2B's calls to start, follow, feed and kill commands."""

from __future__ import annotations

import builtins
import contextlib
import math
import random
import signal
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, overload

from .. import _cancel, _commands
from .._commands import CommandLine, Listener
from .._errors import SandboxError
from ._errors import (
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
    TimeoutException,
    Unsupported,
    seconds,
    variables,
)
from ._models import CommandResult, ProcessInfo
from ._running import Follower, Piece
from ._session import Session

_INPUT_SECONDS = 60.0
_INPUT_PIECE = 256 << 10
# Above any real pid, so that `kill PID` inside can't hit another process.
_PIDS = (1 << 22) + 1, 1 << 31
# Of the names of our shared commands.
_PREFIX = "e2b/"
_START_FAILURES = {"not_executable": 126, "not_found": 127, "refused": 126}


class CommandHandle:
    """A command in the background. Iterating gives `(stdout, stderr, pty)`, piece by piece."""

    def __init__(
        self, commands: Commands, pid: int, follower: Follower, timeout: float | None = None
    ) -> None:
        self._commands = commands
        self._pid = pid
        self._follower = follower
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._listeners: tuple[Listener | None, Listener | None] = (None, None)
        self._connection = weakref.finalize(self, follower.close)

    @property
    def pid(self) -> int:
        return self._pid

    def __iter__(self) -> Generator[Piece, None, None]:
        yield from self._follower.feed.read(self._deadline)

    def wait(
        self,
        on_pty: Callable[[bytes], object] | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
    ) -> CommandResult[Any]:
        """Raises CommandExitException unless the command ends with the status 0."""
        listeners: Any = on_stdout or self._listeners[0], on_stderr or self._listeners[1], on_pty
        with contextlib.closing(self.__iter__()) as pieces:
            for piece in pieces:
                for content, listener in zip(piece, listeners, strict=True):
                    if content and listener:
                        listener(content)
        follower, end = self._follower, self._follower.ending
        if end is None or not self._connection.alive:
            raise SandboxException("this handle is disconnected; commands.connect() gives another")
        if isinstance(end, SandboxError):
            with self._commands._session.call():
                raise end
        if end["status"] != "exited":  # It may have ended with the sandbox.
            self._commands._session.check_running()
        if end["status"] == "timeout":
            raise TimeoutException("the command was ended at its timeout; `timeout=0` lifts that")
        captures = follower.stderr, follower.stdout
        stderr, stdout = (it.text() if follower.retains_output else None for it in captures)
        code, why = end["exit_code"], ""
        if end["status"] != "exited" or code is None:
            code, why = 128 + (end["signal"] or signal.SIGKILL), f" ({end['status']})"
        if code == 0:
            return CommandResult(stderr, stdout, 0, None)
        raise CommandExitException(stderr, stdout, code, f"exit status {code}{why}")

    def disconnect(self) -> None:
        """Stops following the command, which runs on."""
        self._connection()

    def kill(self) -> bool:
        return self._commands.kill(self.pid)

    def send_stdin(self, data: str | bytes, request_timeout: float | None = None) -> None:
        self._commands.send_stdin(self.pid, data, request_timeout)

    def close_stdin(self, request_timeout: float | None = None) -> None:
        self._commands.close_stdin(self.pid, request_timeout)


class Commands:
    """The sandbox's commands."""

    stream_input = Unsupported("use send_stdin() and close_stdin()")

    def __init__(self, session: Session) -> None:
        self._session = session

    @overload
    def run(
        self, cmd: str, background: Literal[False] | None = None, *args: Any, **options: Any
    ) -> CommandResult[Any]: ...

    @overload
    def run(
        self, cmd: str, background: Literal[True], *args: Any, **options: Any
    ) -> CommandHandle: ...

    def run(
        self,
        cmd: str,
        background: bool | None = None,
        envs: dict[str, str] | None = None,
        user: str | None = None,
        cwd: str | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        stdin: bool | None = None,
        timeout: float | None = 60,
        request_timeout: float | None = None,
        *,
        retain_output: bool = True,
        shell: Sequence[str] | None = None,
    ) -> CommandResult[Any] | CommandHandle:
        """Runs a line in bash. `timeout` ends it and all that it started; 0 is no limit."""
        if shell is not None and (isinstance(shell, str) or not shell or not shell[0]):
            raise InvalidArgumentException('shell is a list such as ["/bin/sh", "-c"]')
        command, env = [*shell, cmd] if shell else cmd, variables(envs)
        handle = self._start(command, env, user, cwd, timeout, bool(stdin), False, retain_output)
        handle._listeners = on_stdout, on_stderr
        if background:
            return handle
        try:
            return handle.wait()
        finally:
            handle.disconnect()
            if not isinstance(handle._follower.ending, dict):
                with contextlib.suppress(SandboxException):
                    handle.kill()  # If the wait is given up, so is the command.

    def _start(
        self,
        command: CommandLine,
        env: dict[str, str],
        user: str | None,
        cwd: str | None,
        timeout: float | None,
        takes_input: bool,
        pty: _commands.Pty,
        retain_output: bool = True,
    ) -> CommandHandle:
        pid = random.SystemRandom().randrange(*_PIDS)
        user = self._session.user(user)
        folder = self._session.absolute(cwd, user) if cwd else None
        request = _commands.Request(command, None, env, folder, seconds(timeout), None, None, 0)
        request = request._replace(pty=pty, pip_layer=True, shared=f"{_PREFIX}{pid}", user=user)
        with self._session.call() as box:
            try:
                connection = _commands._start(box._control, request, takes_input)
            except SandboxError as error:
                if (code := _START_FAILURES.get(error.kind)) is None:
                    raise
                said = f"hutch: {error}\n"
                raise CommandExitException(said, "", code, f"exit status {code}") from None
            except BaseException:
                with contextlib.suppress(SandboxException):
                    self.kill(pid)  # It may have started just then.
                raise
        return CommandHandle(self, pid, Follower(connection, bool(pty), retain_output))

    def _running(self) -> dict[int, dict[str, Any]]:
        """The `exec` request of each."""
        with self._session.call() as box:
            commands = box._control.request("shared", "shared")["commands"]
        names = ((it["shared"].partition(_PREFIX), it) for it in commands)
        return {int(pid): it for (other, _, pid), it in names if not other and pid.isdecimal()}

    def connect(
        self,
        pid: int,
        timeout: float | None = 60,
        request_timeout: float | None = None,
        *,
        retain_output: bool = True,
    ) -> CommandHandle:
        """Another handle for a running command. `timeout` bounds the handle, not the command."""
        limit, on_terminal = seconds(timeout), self._running().get(pid, {}).get("terminal")
        with self._session.call() as box, _about(pid):
            connection = box._control._connect()
            connection.send("follow", shared=f"{_PREFIX}{pid}")
            connection.expect("noted")
        follower = Follower(connection, bool(on_terminal), retain_output)
        return CommandHandle(self, pid, follower, limit)

    def list(self, request_timeout: float | None = None) -> builtins.list[ProcessInfo]:
        return [
            ProcessInfo(pid, None, it["argv"][0], it["argv"][1:], it["env"] or {}, it["cwd"])
            for pid, it in self._running().items()
        ]

    def _order(self, pid: int, order: object) -> None:
        with self._session.call() as box, _about(pid):
            box._control.request("order", "noted", shared=f"{_PREFIX}{pid}", order=order)

    def kill(self, pid: int, request_timeout: float | None = None) -> bool:
        """Ends a command and all that it started. False if it is not running."""
        try:
            self._order(pid, "kill")
        except NotFoundException:
            return False
        return True

    def send_stdin(self, pid: int, data: str | bytes, request_timeout: float | None = None) -> None:
        limit = _INPUT_SECONDS if request_timeout is None else seconds(request_timeout)
        deadline = time.monotonic() + (limit or math.inf)
        content = data.encode() if isinstance(data, str) else bytes(memoryview(data))

        def check() -> None:
            _cancel.check()
            if time.monotonic() > deadline:
                raise TimeoutException(f"the command did not read its input within {limit} s")

        with (
            self._session.call() as box,
            _about(pid),
            contextlib.closing(box._control._connect()) as connection,
        ):
            for start in range(0, len(content) or 1, _INPUT_PIECE):
                piece = content[start : start + _INPUT_PIECE]
                connection.send("order", shared=f"{_PREFIX}{pid}", order="input", bytes=piece)
                try:
                    connection.expect_verdict("noted", check)
                except SandboxError as error:
                    if error.kind != "invalid_input":
                        raise
                    why = "the command's input is not open; start it with stdin=True"
                    raise InvalidArgumentException(why) from error

    def close_stdin(self, pid: int, request_timeout: float | None = None) -> None:
        self._order(pid, "close_input")


@contextlib.contextmanager
def _about(pid: int) -> Generator[None, None, None]:
    try:
        yield
    except SandboxError as error:
        if error.kind != "not_found":
            raise
        raise NotFoundException(f"no running command has the pid {pid}") from error
