"""`sandbox.pty`: shells on a terminal, which are commands like any other."""

from __future__ import annotations

from ._commands import CommandHandle, Commands
from ._errors import InvalidArgumentException, Unsupported, variables
from ._models import PtySize

_VARIABLES = {"TERM": "xterm-256color", "LANG": "C.UTF-8", "LC_ALL": "C.UTF-8"}


class Pty:
    stream_input = Unsupported("use send_stdin()")

    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def create(
        self,
        size: PtySize,
        user: str | None = None,
        cwd: str | None = None,
        envs: dict[str, str] | None = None,
        timeout: float | None = 60,
        request_timeout: float | None = None,
    ) -> CommandHandle:
        """Starts an interactive shell. `timeout` ends it and all that it started; 0 is no limit."""
        env = _VARIABLES | variables(envs)
        with self._commands._session.call() as box:
            has_bash = "image" not in box._control.info or box.files.exists("/bin/bash")
        shell = "/bin/bash" if has_bash else "/bin/sh"
        return self._commands._start([shell, "-i"], env, user, cwd, timeout, True, _checked(size))

    def connect(
        self, pid: int, timeout: float | None = 60, request_timeout: float | None = None
    ) -> CommandHandle:
        """Another handle, which gets the output from now on."""
        return self._commands.connect(pid, timeout)

    def send_stdin(self, pid: int, data: bytes, request_timeout: float | None = None) -> None:
        self._commands.send_stdin(pid, data, request_timeout)

    def resize(self, pid: int, size: PtySize, request_timeout: float | None = None) -> None:
        rows, columns = _checked(size)
        self._commands._order(pid, {"resize": {"rows": rows, "columns": columns}})

    def kill(self, pid: int, request_timeout: float | None = None) -> bool:
        """False if it is not running."""
        return self._commands.kill(pid)


def _checked(size: PtySize) -> tuple[int, int]:
    if not all(type(it) is int and 0 < it < 1 << 16 for it in (size.rows, size.cols)):
        raise InvalidArgumentException(f"a terminal has 1 to 65535 rows and cols, not {size}")
    return size.rows, size.cols
