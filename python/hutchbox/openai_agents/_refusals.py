"""What the Agents SDK can ask for and hutch can't give, as that SDK's errors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from agents.sandbox import ErrorCode, Manifest, User
from agents.sandbox.entries import Mount
from agents.sandbox.errors import ConfigurationError, MountConfigError

_ONE_USER = "this sandbox has one user; for more, give it an image= without single_user="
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


def _has_users(options: Mapping[str, object]) -> bool:
    return "image" in options and not options.get("single_user")


def user_name(user: str | User | None, options: Mapping[str, object]) -> str | None:
    if user is not None and not _has_users(options):
        raise refusal(f"user={user!r} is not supported: {_ONE_USER}")
    return user.name if isinstance(user, User) else user


def check_manifest(manifest: Manifest, options: Mapping[str, object]) -> None:
    names = [it.name for it in manifest.users] + [it.name for it in manifest.groups]
    if names and not _has_users(options):
        raise refusal(
            f"users, groups and run_as are not supported ({', '.join(names)}): {_ONE_USER}"
        )
    for path, entry in manifest.iter_entries():
        if isinstance(entry, Mount):
            raise MountConfigError(
                message=f"{type(entry).__name__} at {path} is not supported: hutch makes no remote "
                "mounts; mount it on the host, and grant that folder with ro= or rw="
            )
        if entry.group is not None and not _has_users(options):
            raise refusal(f"the group of {path} is not supported: {_ONE_USER}")
