"""Pipes to a command. The host's ends never block, whatever the other side does to its own."""

from __future__ import annotations

import io
import os

from ._errors import SandboxError


class Pipe:
    """`ours` stays on the host, and `theirs` goes to the command.

    The host keeps `theirs` of an input open, so that no write of its own can raise SIGPIPE.
    """

    def __init__(self, *, to_command: bool) -> None:
        try:
            reading, writing = os.pipe()
        except OSError as error:
            raise SandboxError(f"cannot make a pipe to the sandbox: {error}") from error
        ends = io.FileIO(reading, "r"), io.FileIO(writing, "w")
        self.theirs, self.ours = ends if to_command else reversed(ends)
        os.set_blocking(self.ours.fileno(), False)

    def read(self, size: int = 1 << 16) -> bytes | None:
        """None if nothing is there yet, and empty at the end."""
        try:
            return os.read(self.ours.fileno(), size)
        except BlockingIOError:
            return None

    def write(self, data: bytes | memoryview) -> int:
        try:
            return os.write(self.ours.fileno(), data)
        except BlockingIOError:
            return 0

    def close(self) -> None:
        self.ours.close()
        self.theirs.close()


def null_device() -> io.FileIO:
    try:
        return io.FileIO(os.devnull, "r+")
    except OSError as error:
        raise SandboxError(f"cannot open {os.devnull}: {error}") from error
