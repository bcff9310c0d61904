"""Turns keywords into a config file's content. Only paths are touched: hutch checks the rest."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._approvals import OnApproval
from ._errors import SandboxError

_GRANTS = ("ro", "rw", "cow")
_LISTS = (*_GRANTS, "hide", "toolchain", "without", "allow_net", "allow_private")
_PATHS = ("hide", "cwd", "rootfs", "report", "audit")
_SHIPPED_PROFILES = ("default", "strict", "debug")


class Options(NamedTuple):
    config: dict[str, Any]
    # With `rootfs`, a name or a path inside, or None for the root's own.
    python: str | None
    on_approval: OnApproval | None = None


def resolve(
    python: str | os.PathLike[str] | None,
    keywords: Mapping[str, object],
    on_approval: OnApproval | None = None,
) -> Options:
    """Fixes the paths against the current folder. A keyword that is None keeps its default."""
    config = {key: _value(key, value) for key, value in keywords.items() if value is not None}
    if config.get("dry_run"):
        raise SandboxError(
            "dry_run starts no sandbox; print the plan with `hutch start --dry-run` instead",
            "invalid_input",
        )
    interpreter = None if python is None else os.fspath(python)
    if "rootfs" not in config:
        interpreter = _interpreter(sys.executable if interpreter is None else interpreter)
        config["toolchain"] = [*config.get("toolchain", ()), interpreter]
    if on_approval is not None and not callable(on_approval):
        raise TypeError(f"on_approval takes a function, not {type(on_approval).__name__}")
    if on_approval is not None and "policy" not in config and not config.get("ask"):
        raise SandboxError(
            "on_approval would never be called; add policy= or ask=True", "invalid_input"
        )
    return Options(config, interpreter, on_approval)


def chosen_variables(options: Options) -> dict[str, str]:
    """What `env` sets or passes on, once hutch has accepted it."""
    env = options.config.get("env", {})
    if isinstance(env, dict):
        return env
    parts = (item.partition("=") for item in env)
    return {
        name: value if is_set else os.environ[name]
        for name, is_set, value in parts
        if is_set or name in os.environ
    }


def _value(key: str, value: object) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        return [_item(key, item) for item in value]
    is_one_of_a_list = key in _LISTS or (key == "label" and isinstance(value, str))
    return [_item(key, value)] if is_one_of_a_list else _item(key, value)


def _item(key: str, item: object) -> object:
    if key in _GRANTS:
        return _grant(item)
    if isinstance(item, Mapping):
        return {name: _plain(value) for name, value in item.items()}
    text = _plain(item)
    if isinstance(text, str) and (isinstance(item, os.PathLike) or _names_a_path(key, text)):
        return _absolute(text)
    return text


def _names_a_path(key: str, text: str) -> bool:
    is_name_glob = key == "hide" and "/" not in text and ("*" in text or "?" in text)
    return (
        (key in _PATHS and not is_name_glob)
        or (key == "seccomp" and text not in _SHIPPED_PROFILES)
        or (key == "policy" and "://" not in text)
        or (key == "toolchain" and "/" in text)
    )


def _grant(item: object) -> object:
    if isinstance(item, os.PathLike):
        item = {"path": item}
    elif isinstance(item, str):
        path, colon, dest = item.rpartition(":/")
        item = {"path": path, "dest": "/" + dest} if colon else {"path": item}
    if not isinstance(item, Mapping):
        return item
    table = {name: _plain(value) for name, value in item.items()}
    if isinstance(source := table.get("path"), str):
        table["path"] = _absolute(source)
    return table


def _plain(value: object) -> object:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else value


def _absolute(path: str) -> str:
    # An empty path stays empty, for hutch to refuse: it must not become the current folder.
    path = os.path.expanduser(path)
    return path if not path or os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _interpreter(name: str) -> str:
    """Links are left as they are, because a venv works only through its own path."""
    if "/" in name:
        return _absolute(name)
    import shutil

    if found := shutil.which(name):
        return _absolute(found)
    raise SandboxError(f"cannot find the interpreter {name!r}; give python= a path", "not_found")
