"""Starts a sandbox's supervisor, finds those that are running, and ends one."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, Protocol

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
from ._errors import NameTakenError, RefusedError, SandboxError
from ._options import Options

_REFUSED_STATUS = 126
# With one of these it can end by itself, and then only its report tells how.
_DEADLINES = ("timeout", "cpu_time", "idle_timeout")

Info = dict[str, Any]


class Supervisor(Protocol):
    """What serves a sandbox that belongs to this process."""

    @property
    def running(self) -> bool: ...

    def stop(self, at_once: bool = False) -> dict[str, Any]: ...


class _Child:
    """A child of this process, which ends with it. A forked child's exit leaves it alone."""

    def __init__(self, process: subprocess.Popen[bytes], info: Info, report_file: Any) -> None:
        self._process = process
        self._info = info
        self._report_file = report_file
        self._owner = os.getpid()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def stop(self, at_once: bool = False) -> dict[str, Any]:
        """Returns the report, which is empty if the sandbox had ended by itself and wrote none."""
        report: dict[str, Any] = {}
        if os.getpid() != self._owner:
            self._process.poll()  # It is no child of a fork, and this tells Popen so.
            return report
        try:
            if self.running:
                report = ask_to_stop(self._info["socket"], at_once)
                self._process.wait()
        except SandboxError as error:
            if error.kind == "ended":  # By itself, and a signal now could cost the report.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
        finally:
            end(self._process)
        file = self._report_file
        return _read_report(file, self._info["id"]) | report if file else report


def ask_to_stop(socket: str, at_once: bool) -> dict[str, Any]:
    """Returns the report, once the sandbox's processes are gone."""
    with contextlib.closing(Connection(socket)) as connection:
        connection.send("stop", at_once=at_once)
        return dict(connection.expect("stopped_sandbox")["report"])


def launch(
    options: Options, on_socket: Callable[[str], None] | None
) -> tuple[Info, Supervisor | None]:
    """A detached sandbox's supervisor is the child of a process that exits once it is ready.

    `on_socket` gets the socket's name: before the launch, if that waits for an approval.
    """
    if options.detached and "image" in options.config:
        # Unlike a detached launch, this can be cancelled.
        launch(options._replace(detached=False, role="fetch"), None)
    config, own_report = options.config, None
    if not options.detached and "report" not in config and any(it in config for it in _DEADLINES):
        own_report = memory_file()
        config = {**config, "report": f"/proc/self/fd/{own_report.fileno()}"}
    # With a line for each keyword, the place of a mistake tells which one has it.
    lines = (json.dumps({key: value})[1:-1] for key, value in config.items())
    text = ("{" + ",\n".join(lines) + "}").encode()
    process = spawn(
        options, options.file or "/dev/stdin", [own_report.fileno()] if own_report else []
    )
    try:
        info = _greet(process, text, options, on_socket)
        if options.detached or options.role == "fetch":
            process.wait()
            if own_report:
                own_report.close()
            return info, None
        return info, _Child(process, info, own_report or config.get("report"))
    except BaseException as error:
        end(process)
        if own_report:
            own_report.close()
        if isinstance(error, SandboxError):
            error.args = (_naming_keyword(str(error), list(config)), *error.args[1:])
        raise


def spawn(
    options: Options, config: str, fds: Sequence[int], stderr: int = subprocess.PIPE
) -> subprocess.Popen[bytes]:
    """`config` is the path from which it reads the options."""
    argv = [find_services(), "start", "--json", "--config", config]
    argv.append(f"--config-folder={options.folder}")
    if options.python:
        argv.append(f"--python={options.python}")
    if options.role:
        argv.append(f"--{options.role}")
    if not options.detached:
        argv.append(f"--owner={os.getpid()}")
    span = _tracing.variables()
    try:
        return subprocess.Popen(
            argv,
            env={**os.environ, **span} if span else None,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            pass_fds=fds,
            start_new_session=True,
        )
    except OSError as error:
        raise SandboxError(f"cannot run {argv[0]}: {error}") from error


def _greet(
    process: subprocess.Popen[bytes],
    config: bytes,
    options: Options,
    on_socket: Callable[[str], None] | None,
) -> Info:
    """Hands over the config, and reads the line that says the sandbox is ready."""
    assert process.stdin
    assert process.stdout
    assert process.stderr
    with process.stdin as stdin, process.stdout as stdout, process.stderr as stderr:
        with contextlib.suppress(BrokenPipeError):
            while config:
                config = config[stdin.write(config) :]
        stdin.close()
        said = {stdout.fileno(): b"", stderr.fileno(): b""}
        events = dict.fromkeys(said, select.POLLIN)
        # An image may have to be pulled first, which takes as long as it is large.
        deadline = None if "image" in options.config else deadline_after(PATIENCE_SECONDS)
        held_at = None
        while events:
            while not (ready := poll(events, deadline_after(TICK_SECONDS))):
                _check_wanted(options.detached, held_at, deadline)
            for fd in ready:
                chunk = os.read(fd, 1 << 16)
                said[fd] += chunk
                if not chunk or len(said[fd]) > MAX_MESSAGE:
                    del events[fd]
            *lines, said[stdout.fileno()] = said[stdout.fileno()].split(b"\n")
            for news in map(parse, lines):
                if on_socket and not held_at:
                    on_socket(news["socket"])
                if news.get("event") != "launch_held":
                    return news
                held_at = news["socket"]
        why = said[stderr.fileno()].decode(errors="replace").strip().removeprefix("hutch: ")
    if why.startswith(f"--name {(name := options.config.get('name'))} is taken"):
        raise NameTakenError(
            f"the name {name!r} is taken; choose another, or use Sandbox.connect({name!r})"
        )
    with contextlib.suppress(subprocess.TimeoutExpired):
        if "policy" in options.config and process.wait(5) == _REFUSED_STATUS:
            raise RefusedError(f"cannot start the sandbox: {why}")
    raise SandboxError(f"cannot start the sandbox: {why or 'its supervisor ended at once'}")


def _check_wanted(detached: bool, held_at: str | None, deadline: float | None) -> None:
    """Only its socket can end a detached sandbox, so until that is known its launch goes on."""
    if not held_at and deadline and time.monotonic() > deadline:
        raise SandboxError("the sandbox did not start in time", "timeout")
    if not detached:
        _cancel.check()
    elif held_at:
        try:
            _cancel.check()
        except _cancel.Cancelled:
            with contextlib.suppress(SandboxError):
                ask_to_stop(held_at, True)
            raise


def find(name: str) -> Info:
    """The `info` of this user's sandbox with that id or name. It waits for one that is starting."""
    if not isinstance(name, str):
        raise TypeError(f"a sandbox's name or id is a str, not {type(name).__name__}")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise SandboxError(f"{name!r} can't be a sandbox's name or id", "invalid_input")
    for socket in (f"hutch/{os.geteuid()}/{name}", f"hutch/{os.geteuid()}/name/{name}"):
        try:
            with contextlib.closing(Connection(socket)) as connection:
                connection.send("info")
                return connection.expect_verdict("info")
        except SandboxError as error:
            if error.kind != "ended":
                raise
    why = cause_of_end(name) or "Sandbox.list() gives them"
    raise SandboxError(f"no live sandbox of yours is called {name!r}; {why}", "not_found")


def find_all() -> list[Info]:
    argv = [find_services(), "ps", "--json"]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise SandboxError(f"cannot run {argv[0]}: {error}") from error
    if done.returncode:
        raise SandboxError(done.stderr.decode(errors="replace").strip().removeprefix("hutch: "))
    return list(json.loads(done.stdout))


def state_folder() -> str:
    """Where hutch keeps what lasts. No grant shows it to a sandbox."""
    states = os.environ.get("XDG_STATE_HOME", "")
    states = states if os.path.isabs(states) else os.path.expanduser("~/.local/state")
    return os.path.join(states, "hutch")


def cause_of_end(name: str) -> str | None:
    """What a detached supervisor has left to be told: a failure, or where its changes are kept."""
    try:
        with open(os.path.join(state_folder(), "ended", name), encoding="utf-8") as file:
            return file.read()
    except OSError:
        return None


def _naming_keyword(message: str, keywords: Sequence[str]) -> str:
    """The caller has written no config file, so its name and its lines mean nothing to them."""
    start, is_config, why = message.partition("config file /dev/stdin: ")
    if is_config and (place := re.search(r" at line (\d+) column \d+$", why)):
        return f"{start}{keywords[int(place[1]) - 1]}=: {why[: place.start()]}"
    return start + why


def memory_file() -> IO[bytes]:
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


def end(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, because it lets the supervisor remove its cgroup."""
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
