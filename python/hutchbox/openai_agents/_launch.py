"""Starts a session's sandbox, or finds it again.

A sandbox's name starts with a hash of its session and its keywords. So a client attaches only to a
sandbox with the grants that it would give itself, whatever name a stored state holds.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from .._async import AsyncSandbox
from .._errors import SandboxError
from ._refusals import refusal
from ._state import HutchSandboxSessionState

# A process that computes keeps a sandbox from being idle, so the idle timeout alone is no end.
_DEFAULTS = {"detached": True, "timeout": "24h"}
_GRANTS = ("ro", "rw", "cow")
_OF_THE_CLIENT = ("on_approval", "quiet")


async def launch(state: HutchSandboxSessionState, options: Mapping[str, Any]) -> AsyncSandbox:
    keywords = _keywords(state, options)
    # Two processes may resume one state at once.
    name = _name_prefix(state, keywords) + os.urandom(4).hex()
    return await AsyncSandbox(name=name, **keywords)


async def attach(
    state: HutchSandboxSessionState, options: Mapping[str, Any]
) -> AsyncSandbox | None:
    """The state's sandbox, unless it has ended."""
    if (name := state.sandbox_name) is None:
        return None
    if not name.startswith(_name_prefix(state, _keywords(state, options))):
        if any(info["name"] == name for info in await AsyncSandbox.list()):
            raise refusal(
                f"the sandbox {name} runs with other options or grants than this client's; "
                f"resume with the same ones, or end it first with `hutch stop {name}`"
            )
        return None
    try:
        return await AsyncSandbox.connect(
            name, **{key: options[key] for key in _OF_THE_CLIENT if key in options}
        )
    except SandboxError as error:
        if error.kind not in ("not_found", "ended"):
            raise
        return None


def _keywords(state: HutchSandboxSessionState, options: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {**_DEFAULTS, **options}
    for kind in _GRANTS:
        given = options.get(kind, [])
        keywords[kind] = [*given] if isinstance(given, list | tuple | set | frozenset) else [given]
    # As in Docker, a grant without a host_path opens a path to the file tools and shows nothing.
    for grant in state.manifest.extra_path_grants:
        if grant.host_path is not None:
            kind = "ro" if grant.read_only else "rw"
            keywords[kind].append({"path": grant.host_path, "dest": grant.path})
    return keywords


def _name_prefix(state: HutchSandboxSessionState, keywords: Mapping[str, Any]) -> str:
    shaping = {key: value for key, value in keywords.items() if key not in _OF_THE_CLIENT}
    for kind in _GRANTS:
        shaping[kind] = sorted(map(_grant_text, keywords[kind]))
    text = json.dumps([str(state.session_id), shaping], sort_keys=True, default=_plain)
    return f"openai-{hashlib.sha256(text.encode()).hexdigest()[:32]}-"


def _grant_text(grant: Any) -> str:
    """A relative path is another grant in a process that runs in another folder."""
    if isinstance(grant, Mapping):
        return f"{_grant_text(grant.get('path'))}:{grant.get('dest')}"
    return os.path.abspath(os.path.expanduser(str(grant)))


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
