"""The container that an evaluation's task asks for, built and started as a sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import re
import shlex
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ._async import AsyncProcess, AsyncSandbox
from ._binary import find_services
from ._commands import CommandLine, Completed
from ._errors import SandboxError
from ._options import Options, resolve

PUBLIC = ("*",)
# What the frameworks run to keep a container up. A live sandbox stays up without them.
_IDLERS = (("tail", "-f", "/dev/null"), ("sleep", "infinity"), ("sh", "-c", "sleep infinity"))
_KEPT_OUTPUT = 4000
_PROBE_SECONDS = 0.25
_CANNOT_START = 125
# A build needs these of the sandbox's options to make an image that the sandbox can use.
_SHARED_WITH_BUILD = ("single_user", "allow_private")
_BUILD_ARG = "--build-arg="

_building: weakref.WeakValueDictionary[tuple[str, ...], asyncio.Lock]
_building = weakref.WeakValueDictionary()


class Build(NamedTuple):
    """`options` are those of `hutch image build`, spelled as keywords."""

    context: str
    dockerfile: str
    options: Mapping[str, Any] = {}


class Health(NamedTuple):
    """A command that must succeed within `patience` seconds, each try within `timeout`."""

    test: Sequence[str]
    timeout: float
    patience: float


@dataclass
class Service:
    """`options` are `Sandbox`'s. An `entrypoint` or a `command` of None is the image's own."""

    folder: str
    options: dict[str, Any] = field(default_factory=dict)
    build: Build | None = None
    entrypoint: Sequence[str] | None = None
    command: Sequence[str] | None = None
    health: Health | None = None
    online: bool = True
    # The folders that Docker would make, for volumes.
    volumes: Sequence[str] = ()
    may_pull: bool = True


def laid_over(options: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """`others` add to the paths, variables and build arguments, and replace the rest."""
    adding = {"ro", "rw", "cow", "hide", "env", "build_arg"} & set(options) & set(others)
    added = {key: _as_list(key, options[key]) + _as_list(key, others[key]) for key in adding}
    return {**options, **others, **added}


def _as_list(key: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping) and key in ("env", "build_arg"):
        return [f"{name}={text}" for name, text in value.items()]
    return list(value) if isinstance(value, list | tuple) else [value]


async def launch_options(
    service: Service, built: dict[tuple[str, ...], str] | None = None
) -> Options:
    """Builds the image, if there is one to build. `built` remembers the builds of one run."""
    options = service.options
    if not service.build and not service.may_pull:
        await _require_stored(options)
    if service.build:
        shared = {key: options[key] for key in _SHARED_WITH_BUILD if key in options}
        arguments = _build_arguments(service.build, {"allow_net": PUBLIC, **shared})
        built = {} if built is None else built
        # Of the samples that start together, one builds and the others find its steps cached.
        async with _building.setdefault(arguments, asyncio.Lock()):
            if arguments not in built:
                built[arguments] = await _build(arguments, service.build.dockerfile)
        options = {**options, "image": built[arguments]}
    return resolve(None, {"quiet": True, **options})._replace(folder=service.folder)


def _build_arguments(build: Build, defaults: Mapping[str, Any]) -> tuple[str, ...]:
    flags = [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, values in {**defaults, **build.options}.items()
        for value in _as_list(key, values)
        if value is not False and value is not None
    ]
    place = os.path.abspath(build.dockerfile), os.path.abspath(build.context)
    # The name keeps the image from `hutch image prune`, and the next build of it takes its place.
    words = re.findall(r"[a-z0-9]+", "/".join(place[1].lower().split("/")[-2:])[-100:])
    tag = hashlib.sha256(repr((place, flags)).encode()).hexdigest()[:12]
    name = f"localhost/{'-'.join(['task', *words])}:{tag}"
    return "image", "build", *flags, "-t", name, "-f", *place


async def _build(arguments: Sequence[str], dockerfile: str) -> str:
    """A task's arguments may be secret, and other users can read a command line."""
    values = [it.removeprefix(_BUILD_ARG) for it in arguments if it.startswith(_BUILD_ARG)]
    shown = [it for it in arguments if not it.startswith(_BUILD_ARG)]
    failure = f"cannot build {dockerfile}"
    return await _hutch([*shown, "--read-build-args"], failure, json.dumps(values).encode())


async def _require_stored(options: Mapping[str, Any]) -> None:
    """A name that is meant for this machine may be a stranger's image in a registry."""
    image = options["image"]
    if not image.startswith(("oci:", "oci-archive:", "docker-archive:")):
        flags = ["--single-user"] if options.get("single_user") else []
        failure = (
            f"the image {image} is marked as local, and hutch can't read Docker's store;"
            " `docker save` it, and give hutch's store that name with"
            f" `echo FROM docker-archive:FILE | hutch image build -f - -t {image} .`"
        )
        await _hutch(["start", "--dry-run", f"--image={image}", *flags], failure)


async def _hutch(arguments: Sequence[str], failure: str, given: bytes = b"") -> str:
    """What the command prints. If it fails, the error has the end of what it said."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        find_services(), *arguments, stdin=pipe, stdout=pipe, stderr=pipe
    )
    assert process.stdin
    assert process.stdout
    assert process.stderr
    said = b""
    try:
        process.stdin.write(given)
        process.stdin.close()
        while chunk := await process.stderr.read(1 << 16):
            said = (said + chunk)[-_KEPT_OUTPUT:]
        printed = await process.stdout.read()
        status = await process.wait()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()
        raise
    if status:
        raise SandboxError(f"{failure}:\n{_printable(said)}")
    return printed.decode().strip()


def _printable(output: bytes) -> str:
    """It comes from a sandbox, and ends up on a terminal."""
    text = output.decode(errors="replace").strip()
    return "".join(it if it.isprintable() or it in "\n\t" else repr(it)[1:-1] for it in text)


class Container:
    """A sandbox, and the main process that Docker would have started in it."""

    def __init__(self, options: Options) -> None:
        self.box = AsyncSandbox._over(options)
        self._main: AsyncProcess | None = None
        self._is_over_disk = False

    async def start(self, service: Service | None = None) -> None:
        """Returns once the service is healthy. On a failure nothing is left running."""
        try:
            await self.box
            if service:
                await self._start(service)
        except BaseException:
            await self.box.close()
            raise

    async def _start(self, service: Service) -> None:
        for folder in service.volumes:
            await self.box.files.mkdir(folder, user="0")
        image = (await self.box.info())["image"]
        entrypoint, command = service.entrypoint, service.command
        if entrypoint is None:
            entrypoint = image["entrypoint"]
            command = image["cmd"] if command is None else command
        argv = (*entrypoint, *(command or ()))
        if argv and argv not in _IDLERS:
            self._main = await self.box.run(argv, background=True, output_limit=_KEPT_OUTPUT)
        if service.health:
            await self._await_health(service.health)

    async def _await_health(self, health: Health) -> None:
        deadline = time.monotonic() + health.patience
        while True:
            done = await self.run(health.test, timeout=health.timeout, output_limit=_KEPT_OUTPUT)
            if done.ok:
                return
            if time.monotonic() > deadline:
                said = _printable(done.stdout_bytes + done.stderr_bytes)
                why = f"{shlex.join(health.test)} ended with {done.exit_code}"
                raise SandboxError(f"the service did not become healthy: {why}\n{said}".strip())
            await asyncio.sleep(_PROBE_SECONDS)

    async def run(self, command: CommandLine, user: str | None = None, **how: Any) -> Completed:
        """As in Docker, a command that can't start, say in a missing folder, has only failed."""
        await self._check_alive()
        try:
            done: Completed = await self.box.run(command, user=user, **how)
        except SandboxError as error:
            if error.kind not in ("invalid_input", "setup"):
                raise
            if user is not None and error.kind == "invalid_input":
                await self.box.files.stat("/", user=user)  # It raises if the user is the cause.
            return Completed("", f"hutch: {error}\n", _CANNOT_START, "exited")
        self._is_over_disk |= done.status == "disk"
        return done

    async def _check_alive(self) -> None:
        """A task whose services failed to start must not be scored as the agent's failure.

        A death by a signal does not count: in Docker a stray `pkill` would have spared process 1.
        """
        if self._is_over_disk:
            raise SandboxError("the sandbox has ended, at its disk limit", "ended")
        if self._main and not self._main.running:
            done = await self._main.wait()
            if 0 < done.exit_code < 128:
                said = _printable(done.stdout_bytes + done.stderr_bytes)
                why = f"the service's main process exited with {done.exit_code}"
                raise SandboxError(f"{why}\n{said}".strip(), "ended")

    def shell(self, user: str | None, cwd: str | None = None) -> list[str]:
        """The command that opens a shell inside."""
        flags = [f"--{key}={value}" for key, value in (("user", user), ("cwd", cwd)) if value]
        hutch = os.path.join(os.path.dirname(find_services()), "hutch")
        script = "command -v bash >/dev/null && exec bash -l; exec sh -l"
        return [hutch, "exec", *flags, self.box.id, "--", "/bin/sh", "-c", script]
