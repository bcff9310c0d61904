"""hutch for Inspect AI: the sandbox type `hutch`, which an entry point registers.

Task(dataset, solver, scorer, sandbox=("hutch", "Dockerfile"))
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

try:
    from inspect_ai import util
    from inspect_ai.util._subprocess import max_subprocesses_context_var
except ModuleNotFoundError as error:
    install = "pip install 'hutchbox[inspect-ai]'"
    raise ImportError(
        f"hutchbox.inspect_ai needs inspect-ai, and Python 3.11: {install}"
    ) from error

from . import _compose
from ._errors import FileError, SandboxError
from ._options import Options, resolve
from ._service import PUBLIC, Build, Container, Service, launch_options

Config = util.SandboxEnvironmentConfigType | None

_METADATA = "SAMPLE_METADATA_"
_FILE_SECONDS = 600
_DENIED = re.compile(r"hutch: cannot execute .*: permission denied")

_logger = logging.getLogger(__name__)
# The images of this run, so that each sample need not have its build's cache checked.
_built: dict[tuple[str, ...], str] = {}
_warned: set[str] = set()


@util.sandboxenv(name="hutch")
class HutchSandboxEnvironment(util.SandboxEnvironment):
    """One sample's sandbox. `box` is its `AsyncSandbox`."""

    def __init__(self, container: Container) -> None:
        super().__init__()
        self._container = container
        self.box = container.box

    @classmethod
    def config_files(cls) -> list[str]:
        composes = [f"{it}compose.{end}" for it in ("", "docker-") for end in ("yaml", "yml")]
        return ["hutch.toml", *composes, "Dockerfile"]

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Builds or pulls the image, so that a bad config fails once and not in every sample."""
        if not _depends_on_sample(config):
            options, _ = await _prepare(config, {})
            container = Container(options)
            await container.start()
            await container.box.close()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, util.SandboxEnvironment]:
        options, service = await _prepare(config, metadata)
        container = Container(options)
        await container.start(service)
        for text in set(container.box.warnings) - _warned:
            _warned.add(text)
            _logger.warning("hutch: %s", text)
        return {"default": cls(container)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, util.SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).box.close()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        _built.clear()
        if not cleanup:
            _logger.warning("hutch keeps no sandbox after its eval, even with --no-sandbox-cleanup")

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> util.ExecResult[str]:
        if any("\0" in word for word in cmd):
            # Inspect knows these words, and tells the model.
            raise ValueError("embedded null byte")
        limit = util.SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        async with _turn() if concurrency else contextlib.nullcontext():
            with _as_inspect_expects(user):
                done = await self._container.run(
                    cmd,
                    stdin=input,
                    cwd=cwd and _literal(cwd),
                    env=env,
                    user=user or None,
                    timeout=timeout,
                    output_limit=2 * limit,  # Half is for the end, which Inspect keeps.
                )
        out, err = (
            it[-limit:].decode(errors="replace") for it in (done.stdout_bytes, done.stderr_bytes)
        )
        if done.status == "timeout":
            why = f"Command timed out after {timeout} seconds"
            raise util.SandboxTimeoutError(why, out + err or None, reason="command")
        if done.status == "refused" or (done.exit_code == 126 and _DENIED.match(err)):
            raise PermissionError(err.strip().rstrip("."))
        return util.ExecResult(done.ok, done.exit_code, out, err)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_expects(user, file):
            await self.box.files.write(_literal(file), contents, user=user, timeout=_FILE_SECONDS)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = util.SandboxEnvironmentLimits
        try:
            with _as_inspect_expects(user, file):
                data = await self.box.files.read_bytes(
                    _literal(file),
                    user=user,
                    max_bytes=limits.MAX_READ_FILE_SIZE,
                    timeout=_FILE_SECONDS,
                )
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise util.OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> util.SandboxConnection:
        if self.box.closed:
            raise ConnectionError("the sandbox has ended")
        command = shlex.join(self._container.shell(user))
        return util.SandboxConnection(type="hutch", command=command, container=self.box.id)


def _is_compose(config: Config) -> bool:
    # Inspect's own test knows only some names, and no config of hutch's is YAML.
    return isinstance(config, str) and config.endswith((".yaml", ".yml"))


def _depends_on_sample(config: Config) -> bool:
    if isinstance(config, str) and _is_compose(config) and os.path.isfile(config):
        return _METADATA.encode() in Path(config).read_bytes()
    return False


async def _prepare(config: Config, metadata: Mapping[str, Any]) -> tuple[Options, Service | None]:
    if config is None:
        return resolve(None, {"quiet": True}), None
    variables = dict(os.environ)
    if isinstance(config, util.ComposeConfig):
        document = config.model_dump(mode="json", by_alias=True, exclude_none=True)
        source = _compose.Source("the ComposeConfig", os.getcwd(), variables)
        service = _compose.convert(document, source)
    elif not isinstance(config, str):
        raise TypeError(
            f"hutch takes a file's path or a ComposeConfig, not {type(config).__name__}"
        )
    else:
        path = os.path.join(os.getcwd(), config)
        folder = os.path.dirname(path)
        if _is_compose(path):
            for key, value in metadata.items():
                variables[_METADATA + key.replace(" ", "_").upper()] = str(value)
            service = _compose.read(_compose.Source(path, folder, variables))
        elif util.is_dockerfile(path):
            # As in the compose file that Inspect would write for it.
            command = ["tail", "-f", "/dev/null"]
            service = Service(folder, build=Build(folder, path), command=command, online=False)
        else:
            return Options({"quiet": True}, folder, None, file=path), None
    if service.online:
        service.options.setdefault("allow_net", PUBLIC)
    return await launch_options(service, _built), service


def _turn() -> contextlib.AbstractAsyncContextManager[object]:
    """Commands count towards --max-subprocesses, as those of Inspect's own sandboxes do."""
    return util.concurrency("subprocesses", max_subprocesses_context_var.get(), resizable=True)


def _literal(path: str) -> str:
    """To the SDK a leading `~` is the home folder, and to Inspect it is a name."""
    return os.path.join(".", path)


@contextlib.contextmanager
def _as_inspect_expects(user: str | None, file: str | None = None) -> Iterator[None]:
    """Inspect tells the model of the errors that it knows, and ends the sample on any other."""
    try:
        yield
    except FileError as error:
        number = error.errno or errno.EIO
        raise OSError(number, os.strerror(number), file) from error
    except SandboxError as error:
        if error.kind in ("ended", "setup"):
            raise util.SandboxUnavailableError(str(error)) from error
        if error.kind == "timeout":
            raise util.SandboxTimeoutError(str(error), reason="no_response") from error
        if error.kind == "refused":
            raise PermissionError(str(error)) from error
        if user is not None and error.kind == "invalid_input":
            raise util.SandboxUserUnsupportedError(str(error)) from error
        raise
