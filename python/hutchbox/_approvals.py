"""Held requests, and the thread that puts them to `on_approval`. Only a clear yes approves."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ._connection import Connection
from ._errors import SandboxError, SandboxWarning

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_TICK_SECONDS = 0.1

# Set in the threads that make a task's blocking calls.
callers_loop: ContextVar[AbstractEventLoop | None] = ContextVar("callers_loop", default=None)


@dataclass(frozen=True)
class ApprovalRequest:
    """A request that waits for an answer. The fields of other actions are None.

    The sandboxed code may have chosen their text, so show it with `repr`. `expires_in` is the
    seconds that were left when it was fetched, and `input` is all that the policy saw.
    """

    id: int
    action: Literal[
        "read_file", "grant", "apply_change", "connect", "http_request", "run_command", "run_code"
    ]
    risk: Literal["low", "medium", "high"]
    reasons: list[str]
    expires_in: float | None
    input: Mapping[str, Any] = field(repr=False)
    path: str | None = None
    access: str | None = None
    host: str | None = None
    port: int | None = None
    argv: list[str] | None = None
    code: str | None = None
    method: str | None = None


@dataclass(frozen=True)
class Approve:
    """An answer that also approves the same request whenever it comes again within `seconds`."""

    seconds: float

    def __post_init__(self) -> None:
        # The sandbox would reject an answer with a time that it can't count, and go on waiting.
        if not 1e-9 <= self.seconds <= 1e18:
            raise ValueError(f"an approval lasts from 1e-9 to 1e18 seconds, not {self.seconds!r}")


OnApproval = Callable[[ApprovalRequest], bool | Approve | Awaitable[bool | Approve]]


def from_reply(reply: Mapping[str, Any]) -> list[ApprovalRequest]:
    return [_request(item) for item in reply["requests"]]


def _request(item: Mapping[str, Any]) -> ApprovalRequest:
    asked, left_ms = item["input"], item.get("expires_in_ms")
    names = ("action", "risk", "path", "access", "host", "port", "argv", "code", "method")
    return ApprovalRequest(
        item["id"],
        reasons=item["reasons"],
        expires_in=None if left_ms is None else left_ms / 1000,
        input=asked,
        **{name: asked.get(name) for name in names},
    )


class Approver:
    """Answers one request at a time, oldest first, until the sandbox ends or `stop` is called.

    It holds the socket's name and not the sandbox, which can thus be collected.
    """

    def __init__(self, callback: OnApproval) -> None:
        self._callback = callback
        self._last_id = 0
        self._stopped = False
        self._connection: Connection | None = None
        self.follow_caller()

    def follow_caller(self) -> None:
        """From now on, coroutines run on the calling task's loop, if a task is calling."""
        self._loop = callers_loop.get()

    def start(self, socket: str) -> None:
        threading.Thread(
            target=self._serve, args=(socket,), name="hutch-approver", daemon=True
        ).start()

    def stop(self) -> None:
        """Leaves the requests to the sandbox's other clients."""
        self._stopped = True
        if (connection := self._connection) and connection.is_own:
            connection.hang_up()

    def _serve(self, socket: str) -> None:
        while not self._stopped:
            try:
                with contextlib.closing(Connection(socket)) as self._connection:
                    self._answer_all(self._connection)
            except SandboxError as error:
                # Any error ends a conversation, such as an answer that came too late.
                if error.kind == "ended" and not Connection.is_offered(socket):
                    return
                time.sleep(_TICK_SECONDS)

    def _answer_all(self, connection: Connection) -> None:
        while not self._stopped:
            connection.send("pending", wait=True, after=self._last_id)
            held = from_reply(connection.expect("pending", None))
            # The others are fetched again, since this answer may settle them or outlast them.
            newer = (request for request in held if request.id > self._last_id)
            if request := min(newer, key=lambda request: request.id, default=None):
                self._last_id = request.id
                answer = self._decide(request)
                seconds = answer.seconds if isinstance(answer, Approve) else None
                connection.send("answer", id=request.id, approve=bool(answer), seconds=seconds)
                connection.expect("answered")

    def _decide(self, request: ApprovalRequest) -> bool | Approve:
        try:
            answer: object = self._callback(request)
            if isinstance(answer, Awaitable):
                answer = self._await(answer, request.expires_in)
            if isinstance(answer, bool | Approve):
                return answer
            fault = f"returned {answer!r}, not a bool or an Approve"
        except BaseException as error:
            fault = f"raised {error!r}"
        with contextlib.suppress(SandboxWarning):  # The caller's filter makes it an error.
            message = f"request {request.id} is refused, because on_approval {fault}"
            warnings.warn(message, SandboxWarning, stacklevel=1)
        return False

    def _await(self, answer: Awaitable[object], seconds: float | None) -> object:
        import asyncio
        import concurrent.futures

        in_time = asyncio.wait_for(answer, seconds)
        loop = self._loop
        if loop is None or loop.is_closed():
            return asyncio.run(in_time)
        future = asyncio.run_coroutine_threadsafe(in_time, loop)
        while not concurrent.futures.wait([future], _TICK_SECONDS).done:
            if loop.is_closed() or future.cancelled():
                return False
        return future.result()
