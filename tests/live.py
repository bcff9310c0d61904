"""A live sandbox for one test, stopped afterwards."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness import Arg, Hutch, Result


@dataclass(frozen=True)
class Live:
    hutch: Hutch
    id: str

    def exec(self, *args: Arg, options: tuple[Arg, ...] = (), **how: Any) -> Result:
        return self.hutch.call("exec", *options, self.id, "--", *args, **how)

    def sh(self, script: str, *options: Arg, **how: Any) -> Result:
        return self.exec("/bin/sh", "-c", script, options=options, **how)

    def info(self) -> dict[str, Any] | None:
        listed = json.loads(self.hutch.call("ps", "--json").out)
        return next((info for info in listed if info["id"] == self.id), None)

    def connect(self) -> socket.socket:
        client = socket.socket(socket.AF_UNIX)
        client.settimeout(60)
        client.connect(f"\0hutch/{self.hutch.caller.uid}/{self.id}")
        return client


@contextmanager
def started(hutch: Hutch, *options: Arg) -> Iterator[Live]:
    box = Live(hutch, hutch.call("start", "--idle-timeout", "10m", *options).out)
    try:
        yield box
    finally:
        hutch.call("stop", box.id)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
