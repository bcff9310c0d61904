"""What the Agents SDK can ask for and hutch can't give, as that SDK's errors."""

from __future__ import annotations

from collections.abc import Iterable

from agents.sandbox import ErrorCode, Manifest, User
from agents.sandbox.entries import Mount
from agents.sandbox.errors import ConfigurationError, MountConfigError

_KEYWORDS = {
    "cwd": "commands start in the manifest's root; SandboxRunConfig(cwd=) names a folder below it",
    "exposed_ports": "hutch can't publish a sandbox's ports",
    "name": "each session names its own sandbox; read state.sandbox_name",
}


def refusal(message: str) -> ConfigurationError:
    return ConfigurationError(message, ErrorCode.SANDBOX_CONFIG_INVALID, "start", {}, None, False)


def check_keywords(names: Iterable[str]) -> None:
    for name in names:
        if name in _KEYWORDS:
            raise refusal(f"{name} is not supported: {_KEYWORDS[name]}")


def check_user(user: str | User | None) -> None:
    if user is not None:
        raise refusal(f"user={user!r} is not supported: a hutch sandbox has one user")


def check_manifest(manifest: Manifest) -> None:
    if names := [it.name for it in manifest.users] + [it.name for it in manifest.groups]:
        raise refusal(
            f"users, groups and run_as are not supported ({', '.join(names)}): "
            "a hutch sandbox has one user"
        )
    for path, entry in manifest.iter_entries():
        if isinstance(entry, Mount):
            raise MountConfigError(
                message=f"{type(entry).__name__} at {path} is not supported: hutch makes no remote "
                "mounts; mount it on the host, and grant that folder with ro= or rw="
            )
        if entry.group is not None:
            raise refusal(f"the group of {path} is not supported: a hutch sandbox has one user")
