"""The commands of `exec_command`, which run on while the model polls them or types into them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from .._async import AsyncProcess, AsyncSandbox
from .._errors import SandboxError

_KEPT = 1 << 19
_WRITE_SECONDS = 5


class _Unread:
    """The start and the end of what a command wrote since the last poll."""

    def __init__(self) -> None:
        self._head = self._tail = ""
        self._cut = 0

    def add(self, text: str) -> None:
        room = _KEPT - len(self._head)
        self._head += text[:room]
        tail = self._tail + text[room:]
        self._tail = tail[-_KEPT:]
        self._cut += len(tail) - len(self._tail)

    def take(self) -> str:
        mark = f"\n[hutch: {self._cut} characters cut]\n" if self._cut else ""
        text = self._head + mark + self._tail
        self._head, self._tail, self._cut = "", "", 0
        return text


class _Command:
    def __init__(self, process: AsyncProcess, unread: _Unread, tty: bool) -> None:
        self.process = process
        self.unread = unread
        self.tty = tty
        self.last_used = time.monotonic()


class Terminals:
    """One session's commands, by the numbers that the model knows them by."""

    def __init__(self) -> None:
        self._commands: dict[int, _Command] = {}

    async def start(
        self,
        box: AsyncSandbox,
        argv: Sequence[str],
        tty: bool,
        seconds: float | None,
        tokens: int | None,
        **how: Any,
    ) -> PtyExecUpdate:
        await self._make_room()
        unread = _Unread()
        process = await box.run(
            argv,
            background=True,
            pty=tty,
            stdin=None if tty else b"",
            on_stdout=unread.add,
            on_stderr=unread.add,
            output_limit=0,
            **how,
        )
        number = pty_types.allocate_pty_process_id(set(self._commands))
        command = self._commands[number] = _Command(process, unread, tty)
        wait = pty_types.clamp_pty_yield_time_ms(10_000 if seconds is None else int(seconds * 1000))
        try:
            return await self._poll(number, command, wait, tokens)
        except BaseException:  # Nobody has learnt its number.
            await self._end(number)
            raise

    async def write(
        self, number: int, text: str, seconds: float | None, tokens: int | None
    ) -> PtyExecUpdate:
        if (command := self._commands.get(number)) is None:
            raise PtySessionNotFoundError(session_id=number)
        command.last_used = time.monotonic()
        if text and not command.tty:
            # The SDK's tool knows this error by its words.
            raise RuntimeError("stdin is not available for this process")
        try:
            if text:
                await command.process.write(text, timeout=_WRITE_SECONDS)
        except TimeoutError:
            command.unread.add("\n[hutch: the command is not reading; some input was not sent]\n")
        except SandboxError as error:
            if error.kind != "ended":  # The poll tells how.
                raise
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int((seconds or 0) * 1000), input_empty=not text
        )
        return await self._poll(number, command, wait, tokens)

    async def end_all(self) -> None:
        for number in list(self._commands):
            await self._end(number)

    async def _poll(
        self, number: int, command: _Command, milliseconds: int, tokens: int | None
    ) -> PtyExecUpdate:
        try:
            done = await command.process.wait(milliseconds / 1000)
        except TimeoutError:
            done = None
        if done is not None:
            self._commands.pop(number, None)
            if done.status not in ("exited", "signaled", "refused"):
                command.unread.add(f"\n[hutch: the command was ended: {done.status}]\n")
        text, count = pty_types.truncate_text_by_tokens(command.unread.take(), tokens)
        return PtyExecUpdate(
            process_id=number if done is None else None,
            output=text.encode(),
            exit_code=None if done is None else done.exit_code,
            original_token_count=count,
        )

    async def _make_room(self) -> None:
        while len(self._commands) >= pty_types.PTY_PROCESSES_MAX:
            uses = [(n, it.last_used, not it.process.running) for n, it in self._commands.items()]
            oldest = pty_types.process_id_to_prune_from_meta(uses)
            assert oldest is not None
            await self._end(oldest)

    async def _end(self, number: int) -> None:
        if command := self._commands.pop(number, None):
            with contextlib.suppress(SandboxError):  # The sandbox has ended.
                await command.process.kill()
                await command.process.wait()
