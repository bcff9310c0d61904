"""One live sandbox with its contexts and its deadline, which any number of handles may share."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from pathlib import PurePosixPath
from typing import Any

from .._errors import SandboxWarning
from .._sandbox import Sandbox
from ._contexts import Contexts
from ._errors import (
    InvalidArgumentException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    seconds,
    translated,
)
from ._models import SandboxInfo, SandboxState
from ._running import Running

TEMPLATE = "code-interpreter-v1"
# How to reach the cloud. They ask for nothing that a local sandbox lacks.
_CONNECTION_OPTIONS = (
    *("api_headers", "api_key", "api_url", "debug", "domain", "headers", "http_version"),
    *("logger", "proxy", "request_timeout", "retries", "sandbox_url", "validate_api_key"),
)
_LONGEST_SECONDS = 10 * 365 * 86400

_live: dict[str, Session] = {}
os.register_at_fork(after_in_child=_live.clear)


class Session:
    """As in E2B, it lives until it is killed or its time is up, whether or not anyone holds it."""

    def __init__(self, options: dict[str, Any], metadata: dict[str, str], timeout: float) -> None:
        seconds(timeout)
        with translated():
            self.box = Sandbox(**options)
        self.contexts = Contexts(self.box)
        self.commands: dict[int, Running] = {}
        self._metadata = metadata
        self._online = bool(options.get("allow_net"))
        self._started_at = self._end_at = datetime.now(timezone.utc)
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._why_ended = "has ended"
        _live[self.box.id] = self
        self.set_timeout(timeout)

    @staticmethod
    def find(sandbox_id: str) -> Session:
        if (session := _live.get(sandbox_id)) and not session.box.closed:
            return session
        raise SandboxNotFoundException(f"this process has no running sandbox {sandbox_id!r}")

    @contextlib.contextmanager
    def call(self) -> Iterator[Sandbox]:
        """Gives the block's errors E2B's types."""
        self._check_running()
        with translated():
            try:
                yield self.box
            except Exception:
                self._check_running()
                raise

    def _check_running(self) -> None:
        if self.box.closed:
            raise SandboxNotRunningException(f"the sandbox {self._why_ended}")

    def absolute(self, path: str) -> str:
        info, given = self.box._control.info, PurePosixPath(path)
        if given.parts[:1] == ("~",):
            return str(PurePosixPath(info["home"], *given.parts[1:]))
        return str(info["cwd"] / given)

    def set_timeout(self, timeout: float, *, only_longer: bool = False) -> None:
        left = min(seconds(timeout) or 0, _LONGEST_SECONDS)
        end_at = datetime.now(timezone.utc) + timedelta(seconds=left)
        with self._lock:
            Session.find(self.box.id)
            if only_longer and end_at < self._end_at:
                return
            if self._timer:
                self._timer.cancel()
            self._end_at, self._timer = end_at, threading.Timer(left, self._expire)
            self._timer.daemon = True
            self._timer.start()

    def _expire(self) -> None:
        self.box._skip_grace()
        self.kill("reached its timeout; `timeout=` or `set_timeout()` allows it longer")

    def kill(self, why: str = "was killed") -> bool:
        with self._lock:
            was_running = _live.pop(self.box.id, None) is not None and not self.box.closed
            if was_running:
                self._why_ended = why
            if self._timer:
                self._timer.cancel()
        self.box.close()
        return was_running

    def info(self) -> SandboxInfo:
        Session.find(self.box.id)
        with self.call() as box:
            info = box.info()
        limits = info["enforced"].get("limits") or {}
        all_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return SandboxInfo(
            sandbox_id=box.id,
            sandbox_domain=None,
            template_id=TEMPLATE,
            name=info.get("name"),
            metadata=dict(self._metadata),
            started_at=self._started_at,
            end_at=self._end_at,
            state=SandboxState.RUNNING,
            cpu_count=math.ceil(limits.get("cpus") or len(os.sched_getaffinity(0))),
            memory_mb=(limits.get("memory") or all_memory) >> 20,
            envd_version="",
            allow_internet_access=self._online,
        )


def ignore_connection_options(opts: Mapping[str, object]) -> None:
    if unknown := [name for name in opts if name not in _CONNECTION_OPTIONS]:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")


def hutch_options(
    opts: Mapping[str, Any],
    envs: dict[str, str],
    internet: bool | None,
    cpu_count: int | None,
    memory_mb: int | None,
) -> dict[str, Any]:
    """The keywords of `hutchbox.Sandbox` for those of `create`."""
    options = {name: value for name, value in opts.items() if name not in _CONNECTION_OPTIONS}
    memory = None if memory_mb is None else f"{memory_mb}M"
    for theirs, ours, value in (("cpu_count", "cpus", cpu_count), ("memory_mb", "memory", memory)):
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
    if internet is False and options.get("allow_net"):
        raise InvalidArgumentException("allow_internet_access=False contradicts allow_net=")
    if internet and not options.get("allow_net"):
        warnings.warn(
            "allow_internet_access=True has no effect: the network stays off; "
            'name the hosts to reach, as in allow_net=["pypi.org"]',
            SandboxWarning,
            stacklevel=3,
        )
    return options
