"""The client of docs/reference/protocol.md: the requests to one live sandbox.

A running command costs the caller a descriptor, and so does the connection that is kept for cells.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from . import _cancel
from ._connection import Connection
from ._errors import LimitReached, SandboxError
from ._notices import Notices
from ._supervisor import Supervisor, ask_to_stop, cause_of_end

WHOLE_SANDBOX_LIMITS = ("timeout", "cpu_time", "disk")


class Control:
    """A live sandbox. With a `supervisor` of our own, it also ends when this is collected."""

    def __init__(
        self, info: Mapping[str, Any], quiet: bool, supervisor: Supervisor | None = None
    ) -> None:
        self.info = info
        # Set once this client is to make no more requests, which may be before the stop.
        self.refusing = False
        # Whether the stop is a kill, with no time for the interpreters to exit.
        self.at_once = False
        self.notices = Notices(info["warnings"], quiet)
        # Whether a request can be held, or is recorded.
        self.watched = bool(info["watched"])
        self.report: Mapping[str, Any] = {}
        self._supervisor = supervisor
        self._owner = os.getpid()
        self._stopping = threading.RLock()
        self._is_stopped = False
        self._spare: deque[Connection] = deque(maxlen=1)
        if supervisor:
            self._finalizer = weakref.finalize(self, _stop_and_warn, supervisor, self.notices)

    @property
    def lasting(self) -> bool:
        """Whether the sandbox goes on without this client."""
        return self._supervisor is None

    @property
    def owned(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._owner

    @property
    def alive(self) -> bool:
        if self.refusing:
            return False
        if self._supervisor and self.owned:
            return self._supervisor.running
        return Connection.is_offered(self.info["socket"])

    def request(self, op: str, reply: str, **fields: object) -> dict[str, Any]:
        """Sends a request that has one reply, and returns that."""
        with contextlib.closing(self._connect()) as connection:
            connection.send(op, (), **fields)
            can_be_held = op == "grant" and self.watched
            return connection.expect_verdict(reply) if can_be_held else connection.expect(reply)

    def home(self, user: str | None = None) -> str:
        """The home folder of a user of the image, or else the sandbox's."""
        return str((self.info if user is None else self.request("user", "user", user=user))["home"])

    def work(self, op: str, reply: str, **fields: object) -> dict[str, Any]:
        """A request that takes as long as its files are large."""
        with contextlib.closing(self._connect()) as connection:
            connection.send(op, (), **fields)
            return connection.expect(reply, None)

    def apply(self, paths: Sequence[str] | None, skip_ignored: bool) -> dict[str, Any]:
        """Cancelling it withdraws the changes that are held. The rest is seen through."""
        with contextlib.closing(self._connect()) as connection:

            def withdraw() -> None:
                with contextlib.suppress(SandboxError):
                    connection.send("info")  # Any further request does that.

            _cancel.check()
            connection.send("apply", (), paths=paths, skip_ignored=skip_ignored)
            with contextlib.suppress(_cancel.Cancelled), _cancel.ended_by(withdraw):
                return connection.expect("applied", None)
            withdraw()
            return connection.expect("applied", None)

    def borrow(self) -> Connection:
        """A connection for a cell. A new one would take longer than a small cell does."""
        try:
            connection = self._spare.pop()
        except IndexError:
            return self._connect()
        # One that was inherited through a fork is still in the parent's use.
        return connection if connection.is_own and not self.refusing else self._connect()

    def give_back(self, connection: Connection) -> None:
        if not self.refusing:
            self._spare.append(connection)

    def let_go(self) -> None:
        self.refusing = True
        self._spare.clear()

    def stop(self) -> None:
        """Ends the sandbox, and waits until its processes are gone."""
        self.let_go()
        if self.owned or self.lasting:
            self._collect_report()

    def _collect_report(self) -> None:
        with self._stopping:
            if self._supervisor:
                if self._finalizer.detach():
                    self.report = self._supervisor.stop(self.at_once)
                    _note_end(self.report, self.notices)
            elif not self._is_stopped:
                try:
                    self.report = ask_to_stop(self.info["socket"], self.at_once)
                    _note_end(self.report, self.notices)
                except SandboxError as error:
                    if error.kind != "ended":
                        raise
                    self.notices.add(filter(None, [cause_of_end(self.info["id"])]))
                self._is_stopped = True

    def _connect(self) -> Connection:
        if self.refusing:
            is_detached = self.lasting and not self._is_stopped
            why = "detached; Sandbox.connect() reaches it again" if is_detached else "closed"
            raise SandboxError(f"the sandbox is {why}", "ended")
        try:
            return Connection(self.info["socket"])
        except SandboxError as error:
            if error.kind == "ended" and self.owned and not self.refusing:
                raise self._how_it_ended() or error from None
            raise

    def _how_it_ended(self) -> SandboxError | None:
        self._collect_report()
        if (status := self.report.get("status")) in WHOLE_SANDBOX_LIMITS:
            return LimitReached(status)
        news = self.notices.at_end
        return SandboxError("; ".join(["the sandbox has ended", *news]), "ended") if news else None


def _note_end(report: Mapping[str, Any], notices: Notices) -> None:
    notices.add(filter(None, [*report.get("warnings", ()), report.get("error")]))


def _stop_and_warn(supervisor: Supervisor, notices: Notices) -> None:
    _note_end(supervisor.stop(), notices)
    notices.say()
