"""`HutchSandboxClient`, which makes, resumes and deletes sessions."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from agents.sandbox import LocalSnapshot, Manifest, SandboxArchiveLimits
from agents.sandbox.session import (
    BaseSandboxClient,
    BaseSandboxClientOptions,
    Dependencies,
    Instrumentation,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.snapshot_defaults import default_local_snapshot_base_dir
from pydantic import ConfigDict

from ._archives import LIMITS
from ._refusals import check_keywords, check_manifest, refusal
from ._session import HutchSandboxSession
from ._state import HutchSandboxSessionState, require_manifest, with_manifest


class HutchSandboxClientOptions(BaseSandboxClientOptions):
    """Keywords of `Sandbox` for one new session. Each replaces the client's of that name."""

    model_config = ConfigDict(extra="allow")

    type: Literal["hutch"] = "hutch"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)


class HutchSandboxClient(BaseSandboxClient[HutchSandboxClientOptions | None]):
    """Gives each session a sandbox. `options` are the keywords of `Sandbox`.

    They hold for the sessions that it resumes too: a state brings no grants of its own.
    `snapshot_dir` is one more folder in which a stored state may name a local snapshot.
    """

    backend_id = "hutch"
    supports_default_options = True

    def __init__(
        self,
        *,
        snapshot_dir: str | os.PathLike[str] | None = None,
        archive_limits: SandboxArchiveLimits = LIMITS,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **options: Any,
    ) -> None:
        self._options = _chosen(options)
        self._snapshot_dirs = [default_local_snapshot_base_dir()]
        if snapshot_dir is not None:
            self._snapshot_dirs.append(Path(snapshot_dir).expanduser().absolute())
        self._archive_limits = archive_limits
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: HutchSandboxClientOptions | None = None,
    ) -> SandboxSession:
        """A new session. Its sandbox is launched when the session starts."""
        if not isinstance(options, HutchSandboxClientOptions | None):
            raise TypeError(f"expected HutchSandboxClientOptions, not {type(options).__name__}")
        own = _chosen(options.model_extra or {}) if options else {}
        session_id = uuid.uuid4()
        state = HutchSandboxSessionState(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=manifest or Manifest(),
            option_names=tuple(sorted(own)),
        )
        check_manifest(state.manifest, self._options | own)
        session = HutchSandboxSession(state, self._options | own, self._archive_limits)
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def resume(
        self, state: SandboxSessionState, *, manifest: Manifest | None = None
    ) -> SandboxSession:
        """Attaches to the state's sandbox. If that has ended, starting the session makes another.

        `manifest` gives what a stored state leaves out. `Runner` passes its own by itself.
        """
        if not isinstance(state, HutchSandboxSessionState):
            raise TypeError(f"expected a state of hutch's, not {type(state).__name__}")
        state = state.model_copy() if manifest is None else with_manifest(state, manifest)
        check_manifest(state.manifest, self._options)
        require_manifest(state, every_entry=False)
        if missing := [name for name in state.option_names if name not in self._options]:
            raise refusal(
                f"the session had the options {', '.join(map(repr, missing))}, which a state does "
                "not hold; give them to HutchSandboxClient()"
            )
        self._check_snapshot(state)
        session = HutchSandboxSession(state, self._options, self._archive_limits)
        await session.attach()
        return self._wrap_session(session, instrumentation=self._instrumentation)

    def _check_snapshot(self, state: HutchSandboxSessionState) -> None:
        """A local snapshot is a host file that is read and replaced, so its path is a grant."""
        snapshot = state.snapshot
        if not (state._was_stored and isinstance(snapshot, LocalSnapshot)):
            return
        folder = snapshot.base_path
        is_own = snapshot.id == str(state.session_id) and (folder / f"{snapshot.id}.tar").is_file()
        if not (is_own or folder.absolute() in self._snapshot_dirs):
            raise refusal(
                f"the state names a snapshot in {str(folder)!r}; if that is where you keep them, "
                "give it to HutchSandboxClient(snapshot_dir=)"
            )

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Ends the sandbox, without a snapshot. Earlier snapshots and a kept home stay."""
        if not isinstance(session._inner, HutchSandboxSession):
            raise TypeError(f"expected a session of hutch's, not {type(session._inner).__name__}")
        await session._inner.discard()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(dict(payload), HutchSandboxSessionState)


def _chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {name: value for name, value in options.items() if value is not None}
    check_keywords(chosen)
    return chosen
