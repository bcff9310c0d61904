"""The client of docs/reference/protocol.md: starts a supervisor and its commands.

A sandbox costs the caller a descriptor only if it has a deadline, and a running command costs one.
Only the process that made a sandbox or a job ends it, so a forked child may exit freely.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import select
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from . import _cancel, _tracing
from ._binary import find_services
from ._connection import (
    MAX_MESSAGE,
    PATIENCE_SECONDS,
    TICK_SECONDS,
    Connection,
    deadline_after,
    parse,
    poll,
)
from ._errors import LimitReached, RefusedError, SandboxError
from ._notices import Notices

_REFUSED_STATUS = 126
WHOLE_SANDBOX_LIMITS = ("timeout", "cpu_time", "disk")
# With one of these it can end by itself, and then only its report tells how.
_DEADLINES = ("timeout", "cpu_time", "idle_timeout")


class Ending(NamedTuple):
    """How a command ended. `status` is exited, signaled, or the name of a limit."""

    status: str
    exit_code: int | None
    signal: int | None


class Job:
    """A command that has started. Closing it ends the command's tree, if it still runs."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._receiving = threading.Lock()
        self._outcome: Ending | SandboxError | None = None

    def fileno(self) -> int:
        """Readable when the command has ended."""
        return self._connection.fileno()

    def signal(self, number: int, target: str = "group") -> None:
        """Signals the `command`, its `group` or its `tree`. Does nothing once it has ended."""
        with contextlib.suppress(SandboxError):
            self._connection.send("signal", signal=int(number), target=target)

    def kill(self) -> None:
        """Ends the whole tree, without waiting. Does nothing once it has ended."""
        with contextlib.suppress(SandboxError):
            self._connection.send("kill")

    def wait(self, timeout: float | None = None) -> Ending | None:
        """None if it still runs after `timeout`. Raises SandboxError if the sandbox ended first."""
        deadline = deadline_after(timeout)
        if self._receiving.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            try:
                while self._outcome is None and (message := self._connection.receive(deadline)):
                    if message.get("event") == "ended":
                        self._outcome = Ending(
                            message["status"], message.get("exit_code"), message.get("signal")
                        )
            except SandboxError as error:
                self._outcome = SandboxError(str(error), error.kind)
            finally:
                self._receiving.release()
        if isinstance(self._outcome, SandboxError):
            raise SandboxError(str(self._outcome), self._outcome.kind)
        return self._outcome

    def close(self) -> None:
        self._connection.close()


class Control:
    """A live sandbox. It ends on `stop`, when this is collected, or with this process."""

    def __init__(
        self,
        supervisor: subprocess.Popen[bytes],
        info: Mapping[str, Any],
        options: Mapping[str, object],
        own_report: IO[bytes] | None,
    ) -> None:
        self.info = info
        # Set once the sandbox is to take no more requests, which may be before it is stopped.
        self.refusing = False
        self._supervisor = supervisor
        self._owner = os.getpid()
        self._stopping = threading.RLock()
        self.notices = Notices(info["warnings"], bool(options.get("quiet")))
        report = own_report or options.get("report")
        self._stop = functools.partial(_stop, supervisor, info, self._owner, self.notices, report)
        self._finalizer = weakref.finalize(self, _stop_and_warn, self._stop, self.notices)
        # Whether it must hear of each cell: for a policy, a log, a trace, or its grants' masks.
        self.watched = bool(info["watched"])
        self._needs_code = "policy" in options or "audit" in options
        # Why cells can't work, in a root file system without Python.
        self.no_python: str | None = None
        self.report: Mapping[str, Any] = {}

    def require_python(self) -> None:
        if self.no_python:
            raise SandboxError(self.no_python, "unsupported")

    @property
    def owned(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._owner

    @property
    def alive(self) -> bool:
        return not self.refusing and (not self.owned or self._supervisor.poll() is None)

    @classmethod
    def launch(
        cls, options: Mapping[str, object], folder: str, on_socket: Callable[[str], None] | None
    ) -> Control:
        """Starts a sandbox. `options` is a config file's content, whose paths start at `folder`.

        `on_socket` gets the socket's name: before the launch, if that waits for an approval.
        """
        own_report = None
        if "report" not in options and any(key in options for key in _DEADLINES):
            own_report = _memory_file()
            options = {**options, "report": f"/proc/self/fd/{own_report.fileno()}"}
        # With a line for each keyword, the place of a mistake tells which one has it.
        lines = (json.dumps({key: value})[1:-1] for key, value in options.items())
        config = ("{" + ",\n".join(lines) + "}").encode()
        program = find_services()
        argv = [program, "start", "--owner", str(os.getpid()), "--json", "--config", "/dev/stdin"]
        argv.append(f"--config-folder={folder}")
        span = _tracing.variables()
        try:
            supervisor = subprocess.Popen(
                argv,
                env={**os.environ, **span} if span else None,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[own_report.fileno()] if own_report else [],
                start_new_session=True,
            )
        except OSError as error:
            raise SandboxError(f"cannot run {program}: {error}") from error
        try:
            info = _greet(supervisor, config, "policy" in options, on_socket)
            return cls(supervisor, info, options, own_report)
        except BaseException as error:
            _end(supervisor)
            if own_report:
                own_report.close()
            if isinstance(error, SandboxError):
                error.args = (_naming_keyword(str(error), list(options)), *error.args[1:])
            raise

    def start(
        self,
        argv: Sequence[str],
        fds: Sequence[int],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        internal: bool = False,
    ) -> Job:
        """Starts a command on copies of `fds`, which stay the caller's to close.

        The SDK's own helpers are `internal`, and are not put to the policy.
        """
        timeout = None if timeout == float("inf") else timeout
        given = {"env": dict(env) if env else None, "cwd": cwd, "timeout": timeout}
        fields = {key: value for key, value in given.items() if value is not None}
        connection = self._connect()
        try:
            if self.watched and not internal:
                connection.send("exec", fds, argv=list(argv), **fields, **_tracing.request_fields())
                connection.expect_verdict("started")
            else:
                connection.send("exec", fds, argv=list(argv), internal=internal, **fields)
                connection.expect("started")
        except BaseException:
            connection.close()
            raise
        return Job(connection)

    def request(self, op: str, reply: str, **fields: object) -> dict[str, Any]:
        """Sends a request that has one reply, and returns that."""
        with contextlib.closing(self._connect()) as connection:
            connection.send(op, (), **fields)
            can_be_held = op == "grant" and self.watched
            return connection.expect_verdict(reply) if can_be_held else connection.expect(reply)

    @contextlib.contextmanager
    def cell(self, code: str, check: Callable[[], None]) -> Iterator[dict[str, object]]:
        """Puts a cell to the policy, and records its end as the block fills that in."""
        with contextlib.closing(self._connect()) as connection:
            try:
                connection.send("cell", (), code=code, **_tracing.request_fields())
            except SandboxError as error:
                if self._needs_code or error.kind != "invalid_input":
                    raise
                # It is too large for a message, and nothing reads it.
                connection.send("cell", (), code="", **_tracing.request_fields())
            number = connection.expect_verdict("cell", check)["number"]
            ending: dict[str, object] = {"status": "signaled", "error": "the cell was given up"}
            try:
                yield ending
            finally:
                # A sandbox that has ended has recorded that for its cells.
                with contextlib.suppress(SandboxError):
                    connection.send("cell_ended", (), number=number, **ending)
                    connection.expect("noted")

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

    def stop(self) -> None:
        """Ends the sandbox, and waits until its processes are gone."""
        self.refusing = True
        if self.owned:
            self._collect_report()

    def _collect_report(self) -> None:
        with self._stopping:
            if self._finalizer.detach():
                self.report = self._stop()

    def _connect(self) -> Connection:
        if self.refusing:
            raise SandboxError("the sandbox is closed", "ended")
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


def _greet(
    supervisor: subprocess.Popen[bytes],
    config: bytes,
    can_be_held: bool,
    on_socket: Callable[[str], None] | None,
) -> dict[str, Any]:
    """Hands over the config, and reads the line that says the sandbox is ready."""
    assert supervisor.stdin
    assert supervisor.stdout
    assert supervisor.stderr
    with supervisor.stdin as stdin, supervisor.stdout as stdout, supervisor.stderr as stderr:
        with contextlib.suppress(BrokenPipeError):
            while config:
                config = config[stdin.write(config) :]
        stdin.close()
        said = {stdout.fileno(): b"", stderr.fileno(): b""}
        events = dict.fromkeys(said, select.POLLIN)
        deadline = deadline_after(PATIENCE_SECONDS)
        while events and not said[stdout.fileno()].endswith(b"\n"):
            while not (ready := poll(events, deadline or deadline_after(TICK_SECONDS))):
                if deadline:
                    raise SandboxError("the sandbox did not start in time", "timeout")
                _cancel.check()
            for fd in ready:
                chunk = os.read(fd, 1 << 16)
                said[fd] += chunk
                if not chunk or len(said[fd]) > MAX_MESSAGE:
                    del events[fd]
            first, is_whole, rest = said[stdout.fileno()].partition(b"\n")
            if is_whole and (on_socket or can_be_held):
                news = parse(first)
                if on_socket:
                    on_socket(news["socket"])
                    on_socket = None
                if news.get("event") == "launch_held":
                    said[stdout.fileno()], deadline = rest, None
        line, complaint = said.values()
    if line.endswith(b"\n"):
        return parse(line)
    why = complaint.decode(errors="replace").strip().removeprefix("hutch: ")
    with contextlib.suppress(subprocess.TimeoutExpired):
        if can_be_held and supervisor.wait(5) == _REFUSED_STATUS:
            raise RefusedError(f"cannot start the sandbox: {why}")
    raise SandboxError(f"cannot start the sandbox: {why or 'its supervisor ended at once'}")


def _naming_keyword(message: str, keywords: Sequence[str]) -> str:
    """The caller has written no config file, so its name and its lines mean nothing to them."""
    start, is_config, why = message.partition("config file /dev/stdin: ")
    if is_config and (place := re.search(r" at line (\d+) column \d+$", why)):
        return f"{start}{keywords[int(place[1]) - 1]}=: {why[: place.start()]}"
    return start + why


def _stop_and_warn(stop: Callable[[], object], notices: Notices) -> None:
    stop()
    notices.say()


def _stop(
    supervisor: subprocess.Popen[bytes],
    info: Mapping[str, Any],
    owner: int,
    notices: Notices,
    report_file: Any,
) -> Mapping[str, Any]:
    """Returns the report, which is empty if the sandbox had ended by itself and wrote none."""
    report: dict[str, Any] = {}
    if os.getpid() != owner:
        supervisor.poll()  # It is no child of a fork, and this tells Popen so.
        return report
    try:
        if supervisor.poll() is None:
            with contextlib.closing(Connection(info["socket"])) as connection:
                connection.send("stop")
                report = connection.expect("stopped_sandbox")["report"]
            supervisor.wait()
    except SandboxError as error:
        if error.kind == "ended":  # By itself, and a signal now could cost the report.
            with contextlib.suppress(subprocess.TimeoutExpired):
                supervisor.wait(5)
    finally:
        _end(supervisor)
    report = _read_report(report_file, info["id"]) | report if report_file else report
    notices.add(filter(None, [*report.get("warnings", ()), report.get("error")]))
    return report


def _memory_file() -> IO[bytes]:
    try:
        return open(os.memfd_create("hutch-report"), "rb")
    except OSError as error:
        raise SandboxError(f"cannot make a file for the sandbox's report: {error}") from error


def _read_report(file: IO[bytes] | str, sandbox: str) -> dict[str, Any]:
    """A file that the caller named may be a stream, or be shared with other sandboxes."""
    if isinstance(file, str) and not os.path.isfile(file):
        return {}
    try:
        with open(file, "rb") if isinstance(file, str) else file as source:
            report = parse(source.read(MAX_MESSAGE))
    except (OSError, SandboxError):
        return {}
    return report if report.get("id") == sandbox else {}


def _end(supervisor: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, because it lets the supervisor remove its cgroup."""
    supervisor.terminate()
    try:
        supervisor.wait(5)
    except subprocess.TimeoutExpired:
        supervisor.kill()
        supervisor.wait()
