"""Runs `hutch mcp`, and talks to it without the MCP library."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness import PATIENCE_SECONDS, PYTHON, Arg, Hutch


class Server:
    """A bare client, which any caller can be."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process
        client = {"name": "test", "version": "1"}
        hello = self.ask(
            "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client
        )
        self.instructions = hello["instructions"]
        self.send(method="notifications/initialized")

    def send(self, **message: object) -> None:
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def ask(self, method: str, **params: object) -> Any:
        assert self.process.stdout
        self.send(id=1, method=method, params=params)
        return json.loads(self.process.stdout.readline())["result"]

    def call(self, tool: str, **arguments: object) -> Any:
        return self.ask("tools/call", name=tool, arguments=arguments)["content"][0]["text"].strip()

    def leave(self) -> str:
        """Returns what the server logged."""
        said, log = self.process.communicate(timeout=PATIENCE_SECONDS)
        assert (self.process.returncode, said) == (0, "")
        return log


@contextmanager
def served(hutch: Hutch, *options: Arg, python: str | None = PYTHON) -> Iterator[Server]:
    argv = (hutch.binary, "mcp", *(["--python", python] if python else []), *options)
    with subprocess.Popen(**hutch._popen_options(argv, {"stdin": subprocess.PIPE})) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
