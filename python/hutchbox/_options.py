"""Turns keywords into a config file's content. hutch knows the options, and checks them."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._approvals import OnApproval
from ._errors import SandboxError


class Options(NamedTuple):
    config: dict[str, Any]
    # Where the relative paths in `config` start.
    folder: str
    # With `rootfs` or `image`, a name or a path inside, or None for the root's own.
    python: str | None
    on_approval: OnApproval | None = None
    detached: bool = False
    # In a forked pool: "template", or "forked" for a supervisor of jobs. Or "fetch", for a process
    # that only stores the image.
    role: str | None = None
    # A config file, which hutch reads in place of `config`.
    file: str | None = None


def resolve(
    python: str | os.PathLike[str] | None,
    keywords: Mapping[str, object],
    on_approval: OnApproval | None = None,
    detached: bool = False,
) -> Options:
    """Fixes the paths against the current folder. A keyword that is None keeps its default."""
    config = {key: _value(key, value) for key, value in keywords.items() if value is not None}
    if config.get("dry_run"):
        raise SandboxError(
            "dry_run starts no sandbox; print the plan with `hutch start --dry-run` instead",
            "invalid_input",
        )
    interpreter = None if python is None else os.fspath(python)
    if not own_root(config):
        interpreter = _interpreter(sys.executable if interpreter is None else interpreter)
        named = config.get("toolchain", [])
        config["toolchain"] = [*(named if isinstance(named, list) else [named]), interpreter]
    if isinstance(report := config.get("report"), str):  # The SDK reads it too.
        config["report"] = _absolute(report)
    check_callback(on_approval)
    if on_approval is not None and "policy" not in config and not config.get("ask"):
        raise SandboxError(
            "on_approval would never be called; add policy= or ask=True", "invalid_input"
        )
    if not isinstance(detached, bool):
        raise TypeError(f"detached takes True or False, not {detached!r}")
    return Options(config, _current_folder(), interpreter, on_approval, detached)


def with_value(secret: str | Mapping[str, object]) -> dict[str, object]:
    """A secret for a running sandbox, whose supervisor has neither our variables nor our folder."""
    if isinstance(secret, str):
        name, _, hosts = secret.rpartition("@")
        secret = {"name": name, "hosts": hosts}
    table = {key: _plain(value) for key, value in secret.items() if value is not None}
    if isinstance(file := table.get("file"), str):
        table["file"] = _absolute(file)
    elif "value" not in table:
        table["value"] = os.environ.get(str(table.get("name")))
        if not table["value"]:
            # By a slip, the name could be the value.
            why = "the secret's variable is not set; export it, or give a value or a file"
            raise SandboxError(why, "invalid_input")
    return table


def own_root(config: Mapping[str, object]) -> str | None:
    """The keyword that replaces the host's programs, and so its Python, if one does."""
    return next((key for key in ("image", "rootfs") if key in config), None)


def check_callback(on_approval: OnApproval | None) -> None:
    if on_approval is not None and not callable(on_approval):
        raise TypeError(f"on_approval takes a function, not {type(on_approval).__name__}")


def _value(key: str, value: object) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        return [_item(key, item) for item in value]
    # hutch takes one value for any other list.
    return [value] if key == "label" and isinstance(value, str) else _item(key, value)


def _item(key: str, item: object) -> object:
    if isinstance(item, Mapping):
        return {name: _plain(value) for name, value in item.items()}
    if isinstance(item, os.PathLike):
        path = _absolute(os.fsdecode(item))
        # A folder whose name ends in a colon must not pass for the start of a grant's DEST.
        return {"path": path} if ":/" in path and key in ("ro", "rw", "cow") else path
    return os.path.expanduser(item) if isinstance(item, str) else item


def _current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It was removed, which only a relative path need mind.
        return "."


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
