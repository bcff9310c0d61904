"""Reads a compose file with one service. A key that a sandbox can't honour is refused by name."""

from __future__ import annotations

import os
import platform
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import yaml
from dotenv import dotenv_values

from ._errors import SandboxError
from ._service import Build, Health, Service, laid_over

_SERVICE_KEYS = {
    *("image", "build", "entrypoint", "command", "healthcheck", "platform", "user", "working_dir"),
    *("environment", "env_file", "volumes", "network_mode", "networks"),
    *("cpus", "deploy", "mem_limit", "pids_limit", "security_opt"),
    # These change nothing that a task can tell, or that a sandbox does not do anyway.
    *("container_name", "expose", "init", "labels", "logging", "mem_reservation", "memswap_limit"),
    *(
        "pull_policy",
        "restart",
        "shm_size",
        "stdin_open",
        "stop_grace_period",
        "stop_signal",
        "tty",
    ),
}
_BUILD_KEYS = {"context", "dockerfile", "args", "target", "network", "no_cache", "labels", "tags"}
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
# A few lines of aliases can stand for any number.
_MAX_VALUES = 100_000
_TOO_DEEP = "it nests too deeply, or an alias holds itself"
_NUMBER = r"(\d+(?:\.\d+)?)"
_VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(\}|:?[-+?])|\{)|\}", re.ASCII)


class _Loader(yaml.SafeLoader):
    """Leaves `yes`, `010` and `1.10` as they were written, where YAML 1.1 would change them."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_text = tag.endswith((":int", ":float", ":timestamp", ":value", ":bool"))
        return self.DEFAULT_SCALAR_TAG if is_text and value not in ("true", "false") else tag


class Source(NamedTuple):
    """Where a compose document comes from, and how far it is trusted."""

    name: str
    folder: str
    variables: Mapping[str, str]
    # For a downloaded task: no path may lead out of this folder, and `x-hutch` is refused.
    confined_to: str | None = None
    # Places inside whose mounts are dropped, as the framework copies their files itself.
    copied: Collection[str] = ()
    # The service that the framework adds itself, so that the file need not name it.
    main: str | None = None


def read(source: Source, default_image: Mapping[str, Any] | None = None) -> Service:
    """Reads the file `source.name`. `default_image` is an `image` or a `build` to fall back on."""
    try:
        with open(source.name, "rb") as file:
            document = yaml.load(file, _Loader)
    except RecursionError:
        raise SandboxError(f"{source.name}: {_TOO_DEEP}", "invalid_input") from None
    except (OSError, yaml.YAMLError) as error:
        raise SandboxError(f"cannot read {source.name}: {error}", "invalid_input") from None
    return convert(document, source, default_image)


def convert(
    document: Any, source: Source, default_image: Mapping[str, Any] | None = None
) -> Service:
    try:
        return _Reader(source).service(document, default_image or {})
    except RecursionError:
        raise SandboxError(f"{source.name}: {_TOO_DEEP}", "invalid_input") from None
    except ValueError as error:
        raise SandboxError(f"{source.name}: {error}", "invalid_input") from None


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Fills in `$A`, `${A}`, `${A:-else}`, `${A:+then}`, `${A:?error}` and those with no colon."""
    tokens = _VARIABLE.finditer(text)
    at = 0

    def expand(*, nested: bool, used: bool) -> str:
        nonlocal at
        parts = []
        for token in tokens:
            parts.append(text[at : token.start()])
            at, name, operator = token.end(), token[1] or token[2], token[3] or "}"
            if token[0] == "}" and nested:
                return "".join(parts)
            if token[0] == "${":
                raise ValueError(f"cannot read the ${{ in {text!r}; write $$ for a dollar sign")
            if not name or operator == "}":
                parts.append(variables.get(name, "") if name else token[0][0])
                continue
            is_set = bool(variables.get(name)) if ":" in operator else name in variables
            takes_word = is_set == ("+" in operator)
            word = expand(nested=True, used=used and takes_word)
            if "?" in operator and takes_word and used:
                raise ValueError(f"the variable {name} must be set: {word}")
            parts.append(word if takes_word else variables.get(name, ""))
        if nested:
            raise ValueError(f"a ${{ is not closed in {text!r}; write $$ for a dollar sign")
        return "".join(parts) + text[at:]

    return expand(nested=False, used=True)


class _Reader:
    """Its methods raise ValueError."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._values = 0
        self._variables = {**_read_variables(self._path("variables", ".env")), **source.variables}

    def service(self, document: Any, default_image: Mapping[str, Any]) -> Service:
        top = _table("the file", document, {"services", "networks", "volumes", "name", "version"})
        services = _table("services", top.get("services"))
        if self._source.main:
            services = {self._source.main: {}, **services}
        if len(services) != 1:
            raise ValueError(
                f"hutch runs one service, and this task has {len(services)}"
                f" ({', '.join(services) or 'none'}); run it with Docker, or start the other"
                " services from one image's ENTRYPOINT"
            )
        [(name, written)] = services.items()
        keys = _table(f"the service {name}", self._filled(written), _SERVICE_KEYS)
        keys = {**default_image, **keys}
        if not ("image" in keys or "build" in keys):
            raise ValueError(f"the service {name} has neither an image nor a build")
        _check_host(keys)
        settings = _table("x-inspect_docker_sandbox", top.get("x-inspect_docker_sandbox"))
        writes = settings.get("unsafe_allow_writable_host_mounts") is True
        grants, volumes = self._mounts(keys, top, writes and not self._source.confined_to)
        options = {
            "image": None if "build" in keys else _text("image", keys["image"]),
            "user": _text("user", keys.get("user", "")),
            "cwd": _text("working_dir", keys.get("working_dir", "")),
            "env": self._environment(keys),
            **_limits(keys),
            **grants,
        }
        options = {key: value for key, value in options.items() if value}
        return Service(
            folder=self._source.folder,
            options=laid_over(options, self._own_options(keys)),
            build=self._build(keys["build"]) if "build" in keys else None,
            entrypoint=_words("entrypoint", keys.get("entrypoint")),
            command=_words("command", keys.get("command")),
            health=_health(_table("healthcheck", keys.get("healthcheck"))),
            online=_is_online(keys, _table("networks", self._filled(top.get("networks")))),
            volumes=volumes,
            may_pull=not _is_true(keys.get("x-local")) and keys.get("pull_policy") != "never",
        )

    def _filled(self, value: Any) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise ValueError(f"with its aliases, it has more than {_MAX_VALUES} values")
        if isinstance(value, dict):
            return {key: self._filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._filled(item) for item in value]
        return interpolate(value, self._variables) if isinstance(value, str) else value

    def _path(self, key: str, written: Any, start: str | None = None) -> str:
        path = os.path.join(start or self._source.folder, os.path.expanduser(_text(key, written)))
        if top := self._source.confined_to:
            top = os.path.realpath(top)
            if os.path.commonpath([top, os.path.realpath(path)]) != top:
                raise ValueError(f"{key}: {written} is outside the task's folder")
        return path

    def _own_options(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        if "x-hutch" in keys and self._source.confined_to:
            raise ValueError("a task can't set x-hutch; give hutch's options with --ek")
        return _table("x-hutch", keys.get("x-hutch"))

    def _build(self, written: Any) -> Build:
        keys = {"context": written} if isinstance(written, str) else written
        keys = _table("build", keys, _BUILD_KEYS)
        context = self._path("build.context", keys.get("context", "."))
        options = {
            "build_arg": self._assignments("build.args", keys.get("args")),
            "target": keys.get("target"),
            "no_cache": _is_true(keys.get("no_cache")),
        }
        if keys.get("network") == "none":
            options["allow_net"] = None
        dockerfile = self._path("build.dockerfile", keys.get("dockerfile", "Dockerfile"), context)
        return Build(context, dockerfile, laid_over(options, self._own_options(keys)))

    def _environment(self, keys: Mapping[str, Any]) -> dict[str, str]:
        found: dict[str, str] = {}
        for item in _items(keys.get("env_file")):
            entry = {"path": item} if isinstance(item, str) else item
            entry = _table("env_file", entry, {"path", "required"})
            path = self._path("env_file", entry.get("path"))
            if _is_true(entry.get("required", True)) and not os.path.isfile(path):
                raise ValueError(f"env_file: there is no {path}")
            found |= _read_variables(path)
        return found | self._assignments("environment", keys.get("environment"))

    def _assignments(self, key: str, written: Any) -> dict[str, str]:
        """A name without a value takes the caller's, if there is one."""
        if not isinstance(written, dict):
            pairs = (_text(key, item).partition("=") for item in _items(written))
            written = {name: value if sign else None for name, sign, value in pairs}
        known = self._variables
        return {
            name: known[name] if value is None else _text(f"{key}.{name}", value)
            for name, value in written.items()
            if value is not None or name in known
        }

    def _mounts(
        self, keys: Mapping[str, Any], top: Mapping[str, Any], writes: bool
    ) -> tuple[dict[str, list[Any]], list[str]]:
        """The options for its bind mounts, and the places of the volumes that lie in the root."""
        grants: dict[str, list[Any]] = {}
        volumes, names = [], set()
        for mount in map(_mount, _items(keys.get("volumes"))):
            source = _text("a volume's source", mount["source"]) if "source" in mount else None
            target = _text("a volume's target", mount.get("target"))
            if target.rstrip("/") in self._source.copied:
                continue
            if mount.get("type") == "bind":
                kind = "ro" if _is_true(mount.get("read_only")) else "rw" if writes else "cow"
                grant = {"path": self._path("volumes", source), "dest": target}
                grants.setdefault(kind, []).append(grant)
            elif mount.get("type") == "volume":
                # A new volume that one service uses is as good as a folder of its root.
                _table(
                    f"the volume {source}", _table("volumes", top.get("volumes")).get(source), ()
                )
                if source in names:
                    raise ValueError(f"hutch can't mount the volume {source} in two places")
                names |= {source} - {None}
                volumes.append(target)
            else:
                raise ValueError(f"hutch has no mounts of the type {mount.get('type')}")
        binds = {PurePath(it["dest"]): kind for kind in grants for it in grants[kind]}
        for target in list(volumes):
            # Tasks put a volume over a part of a mount to hide it, such as their solution.
            if outer := next((binds[it] for it in PurePath(target).parents if it in binds), None):
                if outer != "ro":
                    raise ValueError(f"hutch can't put the volume {target} in a writable mount")
                grants.setdefault("hide", []).append(target)
                volumes.remove(target)
        return grants, volumes


def _read_variables(path: str) -> dict[str, str]:
    values = dotenv_values(path, encoding="utf-8-sig") if os.path.isfile(path) else {}
    return {name: value for name, value in values.items() if value is not None}


def _table(what: str, value: Any, known: Collection[str] | None = None) -> dict[Any, Any]:
    """With `known`, any other key that asks for something is refused."""
    if not isinstance(value, dict | None):
        raise ValueError(f"{what} must be a mapping")
    if known is None:
        return dict(value or {})
    table = {str(key): item for key, item in (value or {}).items() if item is not None}
    for key, item in table.items():
        if key not in known and not key.startswith("x-") and item not in (False, "false", [], {}):
            raise ValueError(f"{what} has `{key}`, which hutch does not support")
    return table


def _items(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _text(what: str, value: Any) -> str:
    if isinstance(value, dict | list | None):
        raise ValueError(f"{what} must be text")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "y", "on")


def _words(what: str, value: Any) -> list[str] | None:
    if isinstance(value, list):
        return [_text(what, word) for word in value]
    return None if value is None else shlex.split(_text(what, value))


def _mount(written: Any) -> dict[str, Any]:
    if not isinstance(written, str):
        return _table("a volume", written, {"type", "source", "target", "read_only", "bind"})
    source, _, rest = written.partition(":")
    target, _, flags = rest.partition(":")
    if not target:
        return {"type": "volume", "target": source}
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    return {"type": kind, "source": source, "target": target, "read_only": "ro" in flags.split(",")}


def _check_host(keys: Mapping[str, Any]) -> None:
    if wanted := _text("platform", keys.get("platform", "")):
        system, architecture, *_ = (*wanted.split("/"), platform.machine())
        if (system, _ARCHITECTURES.get(architecture, architecture)) != (
            "linux",
            platform.machine(),
        ):
            raise ValueError(f"the platform {wanted} is not this machine's")
    for option in _items(keys.get("security_opt")):
        if not re.fullmatch(r"no-new-privileges([:=]true)?", _text("security_opt", option)):
            raise ValueError(f"security_opt has `{option}`, which hutch does not support")


def _limits(keys: Mapping[str, Any]) -> dict[str, str]:
    deploy = _table("deploy", keys.get("deploy"), {"resources", "restart_policy"})
    resources = _table("deploy.resources", deploy.get("resources"), {"limits", "reservations"})
    _table("deploy.resources.reservations", resources.get("reservations"), {"cpus", "memory"})
    limits = _table("deploy.resources.limits", resources.get("limits"), {"cpus", "memory", "pids"})
    options = {}
    for option, key in ("cpus", "cpus"), ("memory", "mem_limit"), ("pids", "pids_limit"):
        if value := _text(key, limits.get(option, keys.get(key, ""))):
            unit = "B" if option == "memory" and value.isdigit() else ""
            options[option] = "none" if value in ("0", "0.0", "-1") else value + unit
    return options


def _is_online(keys: Mapping[str, Any], networks: Mapping[str, Any]) -> bool:
    mode = keys.get("network_mode") or "bridge"
    if mode not in ("none", "bridge", "default"):
        raise ValueError(f"network_mode is `{mode}`, and hutch has only `none` and `bridge`")
    joined = keys.get("networks") or ["default"]
    names = [
        _text("networks", it) for it in (joined if isinstance(joined, dict) else _items(joined))
    ]
    known = {"internal", "driver", "name"}
    settings = [_table(f"the network {it}", networks.get(it), known) for it in names]
    return mode != "none" and not all(_is_true(it.get("internal")) for it in settings)


def _health(keys: Mapping[str, Any]) -> Health | None:
    test = keys.get("test") or ["NONE"]
    kind, *words = [_text("healthcheck.test", it) for it in _items(test)]
    if _is_true(keys.get("disable")) or kind == "NONE":
        return None
    if not isinstance(test, list):
        kind, words = "CMD-SHELL", [kind]
    if kind not in ("CMD", "CMD-SHELL") or not words:
        raise ValueError("healthcheck.test must be CMD or CMD-SHELL, and then a command")
    tries = int(_text("healthcheck.retries", keys.get("retries", 3)))
    patience = _seconds(keys, "start_period", 0) + tries * _seconds(keys, "interval", 30)
    argv = words if kind == "CMD" else ["/bin/sh", "-c", *words]
    return Health(argv, _seconds(keys, "timeout", 30), patience)


def _seconds(keys: Mapping[str, Any], key: str, default: float) -> float:
    text, part = _text(f"healthcheck.{key}", keys.get(key, "0s")), _NUMBER + "(us|ms|s|m|h)"
    if not re.fullmatch(f"({part})+", text):
        raise ValueError(f"healthcheck.{key} must be a duration such as 1m30s, not {text!r}")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text)) or default
