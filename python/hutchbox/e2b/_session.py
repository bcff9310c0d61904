"""One live sandbox as a process sees it, which any number of handles may share."""

from __future__ import annotations

import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import PurePosixPath
from typing import Any

from .._errors import LimitReached, SandboxError, SandboxWarning
from .._sandbox import Sandbox
from ._contexts import Contexts
from ._errors import (
    InvalidArgumentException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    refuse,
    seconds,
    translated,
)
from ._models import SandboxInfo, SandboxState
from ._record import Record, SharedRecord

TEMPLATE = "code-interpreter-v1"
# E2B's own, for which the host's programs stand in. Any other is the name of an image.
_STOCK_TEMPLATES = (TEMPLATE, "base")
# How to reach the cloud. They ask for nothing that a local sandbox lacks.
_CONNECTION_OPTIONS = (
    *("api_headers", "api_key", "api_url", "debug", "domain", "headers", "http_version"),
    *("logger", "proxy", "request_timeout", "retries", "sandbox_url", "validate_api_key"),
)
_LONGEST_SECONDS = 10 * 365 * 86400

# The least time that a new sandbox has, until it is set up and gets its own.
_SET_UP_SECONDS = 120
# With these, the end of a sandbox writes or frees something on the host, or it needs this process.
_TIED_TO_THE_PROCESS = ("rw", "workspace", "name", "audit", "report", "publish", "on_approval")

# Those that this process has started. Some would end if they were collected.
_started: dict[str, Session] = {}
os.register_at_fork(after_in_child=_started.clear)


class Session:
    """As in E2B, it lives until it is killed or its time is up, whether or not anyone holds it."""

    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.record = SharedRecord(box._control)
        self.contexts = Contexts(box, self.record)
        self._was_killed = False

    @classmethod
    def start(cls, options: dict[str, Any], metadata: dict[str, str], timeout: float) -> Session:
        life = min(seconds(timeout) or 0, _LONGEST_SECONDS)
        if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
            raise InvalidArgumentException("the keys and the values of metadata are str")
        for other in list(_started.values()):
            if other._is_overdue() and other.box.closed:
                _started.pop(other.box.id, None)
        defaults: dict[str, Any] = {
            "detached": not any(map(options.get, _TIED_TO_THE_PROCESS)),
            "idle_timeout": "none",
            "timeout": max(life, _SET_UP_SECONDS),
        }
        with translated():
            session = cls(Sandbox(**defaults | options))
            try:
                now = time.time()
                record = Record(
                    template=options.get("image") or TEMPLATE,
                    metadata=metadata,
                    online=bool(_way_out(options)),
                    started_at=now,
                    end_at=now + life,
                    contexts=session.contexts.first(),
                )
                session.record.create(record)
                session.box.limit(timeout=life)
            except BaseException:
                session.box.close()
                raise
        _started[session.box.id] = session
        return session

    @classmethod
    def find(cls, sandbox_id: str) -> Session:
        if (session := _started.get(sandbox_id)) and not session.box.closed:
            return session
        with _found(sandbox_id):
            session = cls(Sandbox.connect(sandbox_id, quiet=True))
            session.record.read()
        return session

    @contextlib.contextmanager
    def call(self) -> Iterator[Sandbox]:
        """Gives the block's errors E2B's types."""
        with translated():
            try:
                yield self.box
            except SandboxError as error:
                if error.kind != "ended" and not self.box.closed:
                    raise
                why = "was killed" if self._was_killed else "has ended"
                limit = error.limit if isinstance(error, LimitReached) else None
                if not self._was_killed and (limit == "timeout" or self._is_overdue()):
                    why = "reached its timeout; `timeout=` or `set_timeout()` allows it longer"
                raise SandboxNotRunningException(f"the sandbox {why}") from error

    def check_running(self) -> None:
        with self.call():
            self.record.read()
            if self._is_overdue():
                raise LimitReached("timeout")

    def _is_overdue(self) -> bool:
        return time.time() >= self.record.last_seen["end_at"]

    def user(self, name: str | None) -> str | None:
        """E2B's `user=` as the SDK takes it."""
        if "image" in self.box._control.info:
            return name
        if name not in (None, "user"):
            refuse(f"user {name!r} without an image", "name one in template=, or leave out user=")
        return None

    def absolute(self, path: str, user: str | None = None) -> str:
        control, given = self.box._control, PurePosixPath(path)
        if given.parts[:1] == ("~",):
            with self.call():
                return str(PurePosixPath(control.home(user), *given.parts[1:]))
        return str(control.info["cwd"] / given)

    def set_timeout(self, timeout: float, *, only_longer: bool = False) -> None:
        end_at = time.time() + min(seconds(timeout) or 0, _LONGEST_SECONDS)

        def edit(record: Record) -> float:
            record["end_at"] = max(end_at, record["end_at"] if only_longer else 0)
            return record["end_at"]

        with _found(self.box.id):
            applied, wanted = None, self.record.change(edit)
            # Another process may be doing the same, and the record says which was last.
            while applied != wanted:
                self.box.limit(timeout=max(wanted - time.time(), 0.001))
                applied = wanted
                with contextlib.suppress(SandboxError):  # It may have had no time left.
                    wanted = self.record.read()["end_at"]

    def kill(self) -> bool:
        _started.pop(self.box.id, None)
        was_running = not self.box.closed
        self._was_killed |= was_running
        self.box.close()
        return was_running

    def info(self) -> SandboxInfo:
        with _found(self.box.id):
            return describe(self.box.info(), self.record.read())


@contextlib.contextmanager
def _found(sandbox_id: str) -> Iterator[None]:
    """For the calls that ask E2B's service about a sandbox, and not the sandbox itself."""
    with translated():
        try:
            yield
        except SandboxError as error:
            if error.kind not in ("ended", "not_found", "invalid_input"):
                raise
            raise SandboxNotFoundException(f"no sandbox {sandbox_id!r}: {error}") from error


def describe(info: Mapping[str, Any], record: Record) -> SandboxInfo:
    limits = info["enforced"].get("limits") or {}
    all_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return SandboxInfo(
        sandbox_id=info["id"],
        sandbox_domain=None,
        template_id=record.get("template", TEMPLATE),
        name=info.get("name"),
        metadata=record["metadata"],
        started_at=datetime.fromtimestamp(record["started_at"], timezone.utc),
        end_at=datetime.fromtimestamp(record["end_at"], timezone.utc),
        state=SandboxState.RUNNING,
        cpu_count=math.ceil(limits.get("cpus") or len(os.sched_getaffinity(0))),
        memory_mb=(limits.get("memory") or all_memory) >> 20,
        envd_version="",
        allow_internet_access=record["online"],
    )


def ignore_connection_options(opts: Mapping[str, object]) -> None:
    if unknown := [name for name in opts if name not in _CONNECTION_OPTIONS]:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")


def _way_out(options: Mapping[str, Any]) -> str | None:
    """A keyword that allows hosts, if one is given."""
    return next(filter(options.get, ("allow_net", "allow_http", "secret", "preset")), None)


def hutch_options(
    opts: Mapping[str, Any],
    template: str | None,
    envs: dict[str, str],
    internet: bool | None,
    cpu_count: int | None,
    memory_mb: int | None,
) -> dict[str, Any]:
    """The keywords of `hutchbox.Sandbox` for those of `create`."""
    options = {name: value for name, value in opts.items() if name not in _CONNECTION_OPTIONS}
    memory = None if memory_mb is None else f"{memory_mb}M"
    image = template if template and template not in _STOCK_TEMPLATES else None
    for theirs, ours, value in (
        ("template", "image", image),
        ("cpu_count", "cpus", cpu_count),
        ("memory_mb", "memory", memory),
    ):
        if value is not None and options.setdefault(ours, value) is not value:
            raise InvalidArgumentException(f"give {theirs}= or {ours}=, but not both")
    if envs:
        env = options.get("env") or {}
        if isinstance(env, Mapping):
            options["env"] = {**env, **envs}
        else:
            options["env"] = [
                *([env] if isinstance(env, str) else env),
                *map("=".join, envs.items()),
            ]
    if internet is False and (keyword := _way_out(options)):
        raise InvalidArgumentException(f"allow_internet_access=False contradicts {keyword}=")
    if internet and not _way_out(options):
        warnings.warn(
            "allow_internet_access=True has no effect: the network stays off; "
            'name the hosts to reach, as in allow_net=["pypi.org"]',
            SandboxWarning,
            stacklevel=3,
        )
    return options
