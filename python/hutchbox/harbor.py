"""hutch for Harbor: an environment that needs neither Docker nor root.

harbor run --path tasks --agent oracle --env hutchbox.harbor:HutchEnvironment
"""

from __future__ import annotations

import asyncio
import os
import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

try:
    from harbor.constants import MAIN_SERVICE_NAME
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult, OutputStream
    from harbor.environments.capabilities import (
        EnvironmentCapabilities,
        EnvironmentResourceCapabilities,
    )
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.task.config import NetworkMode, NetworkPolicy
    from harbor.models.trial.config import ResourceMode
    from harbor.models.trial.paths import EnvironmentPaths
    from pydantic import ConfigDict, Field
except ModuleNotFoundError as error:
    install = "pip install 'hutchbox[harbor]'"
    raise ImportError(f"hutchbox.harbor needs harbor, and Python 3.12: {install}") from error

from . import _compose
from ._async import AsyncSandbox
from ._errors import SandboxError
from ._service import PUBLIC, Build, Container, Service, laid_over, launch_options

_OUTPUT_LIMIT = 64 << 20
_IDLE = ("sh", "-c", "sleep infinity")


class HutchOptions(EnvironmentOptions):
    """What `--ek` takes. Any other key is a keyword of `Sandbox`, which hutch checks."""

    model_config = ConfigDict(extra="allow")

    allow_net: list[str] | str = Field(
        default=list(PUBLIC),
        description="The hosts that builds, and tasks with a public network, can reach.",
    )
    build: dict[str, Any] = Field(
        default={}, description='Options of `hutch image build`, such as {"memory": "8G"}.'
    )


class HutchEnvironment(BaseEnvironment):
    """One trial's sandbox. Once it has started, `box` is its `AsyncSandbox`."""

    options_model = HutchOptions
    options: HutchOptions

    _container: Container | None = None
    _online = True

    @staticmethod
    def type() -> str:
        return "hutch"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def box(self) -> AsyncSandbox:
        return self._started().box

    def _started(self) -> Container:
        if not self._container:
            raise SandboxError("the environment is not running; call start() first", "ended")
        return self._container

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )
        self._service(force_build=False)

    def _service(self, force_build: bool) -> Service:
        """The task's own wishes, and over them those of whoever runs it."""
        service = self._task_service(force_build)
        if service.command is None:
            service.command = _IDLE
        self._online = service.online
        wished: dict[str, Any] = {"env": self._startup_env()}
        if self._memory_resource_mode == ResourceMode.IGNORE:
            wished["memory"] = "none"
        for mount in self._host_mounts:
            if mount["type"] != "bind":
                raise ValueError(f"hutch has no mounts of the type {mount['type']}")
            grant = {"path": os.path.abspath(mount["source"]), "dest": mount["target"]}
            wished.setdefault("ro" if mount.get("read_only") else "rw", []).append(grant)
        options = laid_over(laid_over(self._limits(), service.options), wished)
        options = laid_over(options, self.options.model_extra or {})
        service.options = {**options, "allow_net": self._hosts(self.network_policy)}
        service.folder = os.getcwd()
        if build := service.build:
            # environment/ holds only what the task's author made for the image, mock keys too.
            ours = {"allow_net": self.options.allow_net, "copy_secrets": True}
            asked = laid_over(ours, build.options)
            service.build = build._replace(options=laid_over(asked, self.options.build))
        return service

    def _task_service(self, force_build: bool) -> Service:
        folder, image = self.environment_dir.absolute(), self.task_env_config.docker_image
        is_prebuilt = definition.should_use_prebuilt_docker_image(
            folder, docker_image=image, force_build=force_build
        )
        dockerfile = folder / definition.DOCKERFILE_NAME
        if (compose := folder / definition.COMPOSE_FILE_NAME).exists():
            default = {"build": "."} if dockerfile.exists() else {}
            source = self._compose_source(compose)
            return _compose.read(source, {"image": image} if is_prebuilt else default)
        if is_prebuilt:
            return Service(str(folder), {"image": image})
        return Service(str(folder), build=Build(str(folder), str(dockerfile)))

    def _compose_source(self, compose: Path) -> _compose.Source:
        """With the variables that Harbor gives `docker compose`."""
        config, inside = self.task_env_config, EnvironmentPaths.for_os(self.os)
        logs = {
            "AGENT_LOGS": str(inside.agent_dir),
            "VERIFIER_LOGS": str(inside.verifier_dir),
            "ARTIFACTS": str(inside.artifacts_dir),
        }
        own = {
            "CONTEXT_DIR": compose.parent,
            "MAIN_IMAGE_NAME": self.environment_name,
            "PREBUILT_IMAGE_NAME": config.docker_image,
            "CPUS": self._effective_cpus,
            "MEMORY": self._effective_memory_mb and f"{self._effective_memory_mb}M",
            **{f"{side}_{it}_PATH": logs[it] for it in logs for side in ("HOST", "ENV")},
        }
        variables = {**os.environ, **self._startup_env()}
        variables |= {name: str(value) for name, value in own.items() if value}
        task = str(compose.parent.parent)
        return _compose.Source(
            str(compose), str(compose.parent), variables, task, logs.values(), MAIN_SERVICE_NAME
        )

    def _limits(self) -> dict[str, Any]:
        limits = {
            "cpus": self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            "memory": self._effective_memory_mb and f"{self._effective_memory_mb}M",
            "disk": self._effective_storage_mb and f"{self._effective_storage_mb}M",
        }
        return {key: value for key, value in limits.items() if value}

    def _hosts(self, policy: NetworkPolicy) -> list[str]:
        if not self._online:
            return []
        if policy.network_mode == NetworkMode.PUBLIC:
            public = self.options.allow_net
            return [public] if isinstance(public, str) else public
        return [f"[{it}]" if ":" in it else it for it in policy.allowed_hosts]

    async def start(self, force_build: bool) -> None:
        service = self._service(force_build)
        # Nearly every task names its cores, and most hosts give an ordinary user no cgroup.
        is_optional = self._cpu_resource_mode in (ResourceMode.AUTO, ResourceMode.IGNORE)
        is_optional &= "cpus" not in (self.options.model_extra or {})
        cpus = service.options.pop("cpus", None) if is_optional else None
        container = Container(await launch_options(service))
        await container.start(service)
        self._container = container
        for text in self.box.warnings:
            self.logger.warning("hutch: %s", text)
        if cpus and (await self.box.info())["enforced"]["cgroup"]:
            await self.box.limit(cpus=cpus)
        elif cpus:
            self.logger.warning("hutch: without a cgroup, the task is not held to %s CPUs", cpus)
        if workdir := self.task_env_config.workdir:
            await self.box.files.mkdir(workdir, user="0")
        await self._upload_environment_dir_after_start()
        granted = {mount["target"] for mount in self._host_mounts}
        made = await self.ensure_dirs([it for it in self._mount_targets() if it not in granted])
        if made and made.return_code:
            raise SandboxError(f"cannot make Harbor's folders for logs: {made.stderr!r}")

    async def stop(self, delete: bool) -> None:
        """The root is always dropped, and the image always stays in the store."""
        container, self._container = self._container, None
        if container:
            at_start = len(container.box.warnings)
            await container.box.close()
            for text in container.box.warnings[at_start:]:
                self.logger.debug("hutch: %s", text)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        if not self._container:
            return
        before, after = set(self._hosts(self.network_policy)), set(self._hosts(network_policy))
        # In this order, a connection that both policies allow stays open.
        for host in after - before:
            await self.box.grant(allow_net=host)
        for host in before - after:
            await self.box.revoke(host=host)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        done = await self._started().run(
            command,
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            user=self._user(user),
            timeout=timeout_sec or None,
            output_limit=_OUTPUT_LIMIT,
            on_stdout=self._listener("stdout"),
            on_stderr=self._listener("stderr"),
        )
        if done.status == "timeout":
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    def _user(self, user: str | int | None) -> str | None:
        user = self._resolve_user(user)
        return None if user is None else str(user)

    def _listener(self, stream: OutputStream) -> Callable[[str], object] | None:
        callback = self._output_callback()
        return (lambda text: callback(text, stream)) if callback else None

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if target_path.endswith("/") or await self.is_dir(target_path, user=0):
            target_path = posixpath.join(target_path, Path(source_path).name)
        await self.upload_dir(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.box.files.upload(source_dir, target_dir, user="0", timeout=None)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.download_dir(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.box.files.download(source_dir, target_dir, user="0")

    async def attach(self) -> None:
        shell = self._started().shell(self._user(None), self.task_env_config.workdir)
        await (await asyncio.create_subprocess_exec(*shell)).wait()
