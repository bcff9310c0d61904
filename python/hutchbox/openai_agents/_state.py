"""A session's state. Stored, it says where the files are, and holds no secret and no grant.

A manifest has values, file contents and host paths. So only its root and its names are stored, and
the rest comes from the manifest of whoever resumes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from agents.sandbox import Manifest
from agents.sandbox.session import SandboxSessionState
from pydantic import PrivateAttr, model_serializer, model_validator

from ._refusals import refusal


class HutchSandboxSessionState(SandboxSessionState):
    """`sandbox_name` is what `hutch exec` and `Sandbox.connect` take, while the sandbox lives."""

    type: Literal["hutch"] = "hutch"
    version: Literal[1] = 1
    sandbox_name: str | None = None
    # Names of what is not stored, so that a session never resumes without it unnoticed.
    option_names: tuple[str, ...] = ()
    variable_names: tuple[str, ...] = ()
    entry_paths: tuple[str, ...] = ()
    ephemeral_paths: tuple[str, ...] = ()

    _was_stored: bool = PrivateAttr(default=False)

    @model_serializer(mode="wrap")
    def _store_names_only(self, handler: Any) -> Any:
        manifest = self.manifest
        ephemeral = map(str, manifest.ephemeral_entry_paths())
        outline = {
            "manifest": Manifest(root=manifest.root),
            "variable_names": tuple(sorted({*self.variable_names, *manifest.environment.value})),
            "entry_paths": tuple(sorted({*self.entry_paths, *_entry_paths(manifest)})),
            "ephemeral_paths": tuple(sorted({*self.ephemeral_paths, *ephemeral})),
        }
        return handler(self.model_copy(update=outline))

    @model_validator(mode="wrap")
    @classmethod
    def _load_root_only(cls, value: Any, handler: Any) -> Any:
        if not isinstance(value, Mapping) or not isinstance(value.get("manifest"), Mapping):
            return handler(value)
        state = handler({**value, "manifest": {"root": value["manifest"].get("root")}})
        state._was_stored = True
        return state

    # `Runner` hands its trusted manifest to a state only through these two members.

    @property
    def mount_authority_redacted(self) -> bool:
        return self._was_stored

    def rebind_persisted_mount_authority(
        self, trusted_manifest: Manifest | None, *, provider_backend_id: str
    ) -> SandboxSessionState:
        return self if trusted_manifest is None else with_manifest(self, trusted_manifest)


def with_manifest(state: HutchSandboxSessionState, manifest: Manifest) -> HutchSandboxSessionState:
    """The workspace stays where it is. The variables are now the manifest's to choose."""
    rooted = manifest.model_copy(update={"root": state.manifest.root})
    rebound = state.rebind_persisted_path_grants(rooted)
    assert isinstance(rebound, HutchSandboxSessionState)
    return rebound.model_copy(update={"manifest": rooted, "variable_names": ()})


def require_manifest(state: HutchSandboxSessionState, *, every_entry: bool) -> None:
    """Refuses a state whose manifest lacks something that the session needs now."""
    paths = set(state.entry_paths if every_entry else state.ephemeral_paths)
    missing = {
        *(set(state.variable_names) - set(state.manifest.environment.value)),
        *(paths - _entry_paths(state.manifest)),
        *state.path_grants_require_rebind,
    }
    if missing:
        raise refusal(
            f"a stored state does not hold {', '.join(map(repr, sorted(missing)))}; give the "
            "session's manifest to the agent, to SandboxRunConfig or to client.resume()"
        )


def _entry_paths(manifest: Manifest) -> set[str]:
    return {str(path) for path, _ in manifest.iter_entries()}
