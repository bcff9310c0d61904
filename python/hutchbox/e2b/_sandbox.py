"""E2B's `Sandbox`, and what it shares with `AsyncSandbox`."""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .. import _sandbox
from ._commands import Commands
from ._errors import (
    SandboxNotFoundException,
    Unsupported,
    UnsupportedProperty,
    refuse,
    seconds,
    variables,
)
from ._files import Filesystem
from ._listing import SandboxPaginator
from ._models import (
    Context,
    Execution,
    ExecutionError,
    OutputHandler,
    OutputMessage,
    Result,
    SandboxInfo,
    SandboxListOrder,
    SandboxQuery,
)
from ._pty import Pty
from ._session import TEMPLATE, Session, hutch_options, ignore_connection_options

_CELL_SECONDS = 300
_T = TypeVar("_T")
_S = TypeVar("_S", bound="Sandbox")

_NO_SERVER = "there is no server to reach"
_NO_URLS = "use files.read() and files.write()"
_NO_PAUSE = "workspace= keeps files between sandboxes"
_NO_SNAPSHOTS = "use sandbox.hutch.snapshot() and sandbox.hutch.rollback()"
_NO_GATEWAY = "`hutch mcp` serves a sandbox over MCP"


class ById(Generic[_T]):
    """A method that the class also offers, with a sandbox's id as the first argument."""

    def __init__(self, method: Callable[..., _T]) -> None:
        self.method = method

    def __get__(self, instance: Base | None, owner: type) -> Callable[..., _T]:
        if instance is not None:
            return types.MethodType(self.method, instance)

        @functools.wraps(self.method)
        def by_id(sandbox_id: str, *args: Any, **kwargs: Any) -> _T:
            return self.method(owner(_id=sandbox_id), *args, **kwargs)

        return by_id


class Base:
    default_sandbox_timeout = 300
    default_template = TEMPLATE

    download_url = Unsupported(_NO_URLS)
    upload_url = Unsupported(_NO_URLS)
    pause = Unsupported(_NO_PAUSE)
    beta_pause = Unsupported(_NO_PAUSE)
    set_paused_retention = Unsupported(_NO_PAUSE)
    fork = Unsupported(_NO_SNAPSHOTS)
    create_snapshot = Unsupported(_NO_SNAPSHOTS)
    delete_snapshot = Unsupported(_NO_SNAPSHOTS)
    list_snapshots = Unsupported(_NO_SNAPSHOTS)
    get_metrics = Unsupported("sandbox.hutch.info() has the memory and CPU time")
    update_network = Unsupported("use sandbox.hutch.grant() and sandbox.hutch.revoke()")
    get_mcp_token = Unsupported(_NO_GATEWAY)
    get_mcp_url = Unsupported(_NO_GATEWAY)
    mcp_port = UnsupportedProperty(_NO_GATEWAY)
    default_mcp_template = UnsupportedProperty(_NO_GATEWAY)
    git = UnsupportedProperty('use commands.run("git ...")')
    connection_config = UnsupportedProperty(_NO_SERVER)
    envd_api_url = UnsupportedProperty(_NO_SERVER)
    envd_direct_url = UnsupportedProperty(_NO_SERVER)
    sandbox_domain = UnsupportedProperty(_NO_SERVER)
    traffic_access_token = UnsupportedProperty(_NO_SERVER)

    def __init__(
        self, *_: object, _id: str = "", _held: Session | None = None, **__: object
    ) -> None:
        if not (_id or _held):
            raise TypeError(f"start a sandbox with {type(self).__name__}.create()")
        self._id = _held.box.id if _held else _id
        self._held = _held

    @property
    def _session(self) -> Session:
        self._held = self._held or Session.find(self._id)
        return self._held

    @property
    def sandbox_id(self) -> str:
        """What `hutch ps` shows, and `connect` takes."""
        return self._id

    @property
    def hutch(self) -> _sandbox.Sandbox:
        """The sandbox beneath, for snapshots, grants, diffs and the audit log."""
        return self._session.box

    def get_host(self, port: int) -> str:
        """Where this machine reaches the server on `port` inside. It has no TLS: use http://."""
        with self._session.call():
            return f"127.0.0.1:{self._session.box.publish(int(port))}"


class Sandbox(Base):
    """E2B's sandbox, on this machine. `Sandbox.create()` starts one."""

    @classmethod
    def create(
        cls: type[_S],
        template: str | None = None,
        timeout: float | None = None,
        metadata: dict[str, str] | None = None,
        envs: dict[str, str] | None = None,
        secure: bool | None = None,
        allow_internet_access: bool | None = None,
        mcp: object = None,
        network: object = None,
        iam: object = None,
        lifecycle: object = None,
        volume_mounts: object = None,
        logger: object = None,
        idempotency_key: str | None = None,
        *,
        cpu_count: int | None = None,
        memory_mb: int | None = None,
        **opts: Any,
    ) -> _S:
        """Starts a sandbox that lives for `timeout` seconds. `opts` takes hutch's own keywords.

        `template` names an image. The sandbox has no network unless `allow_net` names hosts. It
        outlives this process, unless it is given `detached=False` or holds something of the
        host's, such as an `rw` folder.
        """
        for name, given, instead in (
            ("mcp", mcp, _NO_GATEWAY),
            ("network", network, "name the hosts to reach in allow_net="),
            ("iam", iam, "pass a token in secret="),
            ("lifecycle", lifecycle, _NO_PAUSE),
            ("volume_mounts", volume_mounts, "grant folders with ro=, rw= or cow="),
        ):
            if given:
                refuse(f"`{name}=`", instead)
        options = hutch_options(
            opts, template, variables(envs), allow_internet_access, cpu_count, memory_mb
        )
        life = timeout or cls.default_sandbox_timeout
        return cls(_held=Session.start(options, dict(metadata or {}), life))

    @classmethod
    def list(
        cls,
        query: SandboxQuery | None = None,
        limit: int | None = None,
        next_token: str | None = None,
        order: SandboxListOrder | None = None,
        **opts: Any,
    ) -> SandboxPaginator:
        """Your running sandboxes, whichever process has created them."""
        return SandboxPaginator(query, limit, next_token, order, **opts)

    @property
    def pty(self) -> Pty:
        return Pty(self.commands)

    @property
    def files(self) -> Filesystem:
        return Filesystem(self._session)

    @property
    def commands(self) -> Commands:
        return Commands(self._session)

    def run_code(
        self,
        code: str,
        language: str | None = None,
        context: Context | None = None,
        on_stdout: OutputHandler[OutputMessage] | None = None,
        on_stderr: OutputHandler[OutputMessage] | None = None,
        on_result: OutputHandler[Result] | None = None,
        on_error: OutputHandler[ExecutionError] | None = None,
        envs: dict[str, str] | None = None,
        timeout: float | None = None,
        request_timeout: float | None = None,
    ) -> Execution:
        """Runs a cell. Past `timeout` (300 s; 0 is no limit) it raises TimeoutException."""
        limit = _CELL_SECONDS if timeout is None else seconds(timeout)
        with self._session.call():
            execution = self._session.contexts.run(
                code, language, context, on_stdout, on_stderr, variables(envs), limit
            )
        if on_result:
            for result in execution.results:
                on_result(result)
        if on_error and execution.error:
            on_error(execution.error)
        return execution

    def create_code_context(
        self,
        cwd: str | None = None,
        language: str | None = None,
        request_timeout: float | None = None,
    ) -> Context:
        """A context has its own interpreter and folder, and shares the sandbox's files."""
        with self._session.call():
            return self._session.contexts.create(self._session.absolute(cwd or "."), language)

    def list_code_contexts(self) -> builtins.list[Context]:
        with self._session.call():
            return self._session.contexts.list()

    def restart_code_context(self, context: Context | str) -> None:
        with self._session.call():
            self._session.contexts.reset(context, remove=False)

    def remove_code_context(self, context: Context | str) -> None:
        with self._session.call():
            self._session.contexts.reset(context, remove=True)

    def is_running(self, request_timeout: float | None = None) -> bool:
        return not self._session.box.closed

    @ById
    def connect(
        self, timeout: float | None = None, *, on_resume: object = "restore", **opts: Any
    ) -> Sandbox:
        """Finds your sandbox from any process, and leaves it at least `timeout` seconds."""
        ignore_connection_options(opts)
        self._session.set_timeout(timeout or self.default_sandbox_timeout, only_longer=True)
        return self

    @ById
    def set_timeout(self, timeout: float, **opts: Any) -> None:
        """The sandbox is killed this many seconds from now."""
        ignore_connection_options(opts)
        self._session.set_timeout(timeout)

    @ById
    def get_info(self, **opts: Any) -> SandboxInfo:
        ignore_connection_options(opts)
        return self._session.info()

    @ById
    def kill(self, **opts: Any) -> bool:
        """False if it was not running."""
        ignore_connection_options(opts)
        try:
            return self._session.kill()
        except SandboxNotFoundException:
            return False

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
