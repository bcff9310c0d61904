"""A real terminal with an interactive bash on it, driven as a person would."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import PATIENCE_SECONDS, Hutch

PROMPT = "outer> "


class Screen:
    def __init__(self, master: int) -> None:
        self.master = master
        self.unread = ""

    def type(self, keys: str) -> None:
        os.write(self.master, keys.encode())

    def expect(self, pattern: str) -> str:
        """Waits for text that matches, and returns all up to its end."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.search(pattern, self.unread)):
            left = deadline - time.monotonic()
            assert select.select([self.master], [], [], max(left, 0))[0], (pattern, self.unread)
            self.unread += os.read(self.master, 65536).decode(errors="replace")
        seen, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return seen

    def enter(self, line: str, then: str) -> str:
        self.type(line + "\r")
        return self.expect(then)

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def status(self) -> int:
        """The outer shell's last exit status."""
        return int(self.enter("echo status=$?.", r"status=\d+\.").rsplit("=", 1)[1][:-1])


@contextmanager
def shell_on_terminal(hutch: Hutch) -> Iterator[Screen]:
    master, slave = pty.openpty()
    os.fchown(slave, hutch.caller.uid, -1)
    screen = Screen(master)
    screen.resize(24, 200)
    env = {"PATH": f"{hutch.binary.parent}:/usr/bin:/bin", "TERM": "xterm", "PS1": PROMPT}
    with subprocess.Popen(
        # Without line editing the shell never touches the modes, so it can't mend them for hutch.
        ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
        stdin=slave,
        stdout=slave,
        stderr=slave,
        cwd=hutch.folder,
        env={**env, "HISTFILE": "/dev/null"},
        **hutch.caller.popen_options(),
    ) as shell:
        os.close(slave)
        try:
            screen.expect(PROMPT)
            yield screen
        finally:
            os.close(master)
            shell.kill()
