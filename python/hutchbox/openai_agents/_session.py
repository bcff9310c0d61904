"""One session of the Agents SDK on an `AsyncSandbox`. The SDK's base class does the rest."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

from agents.sandbox import ExecResult, Manifest, SandboxArchiveLimits, User, errors
from agents.sandbox.files import FileEntry
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.util.parse_utils import parse_ls_la

from .._async import AsyncSandbox
from .._errors import SandboxError, SandboxWarning
from .._threads import in_thread
from . import _archives, _launch
from ._refusals import check_manifest, refusal, user_name
from ._rescue import rescue
from ._state import HutchSandboxSessionState, require_manifest
from ._terminals import Terminals

_OUTPUT_LIMIT = 64 << 20
_DEFAULT_ROOT = Manifest().root


class HutchSandboxSession(BaseSandboxSession):
    state: HutchSandboxSessionState

    def __init__(
        self,
        state: HutchSandboxSessionState,
        options: Mapping[str, Any],
        archive_limits: SandboxArchiveLimits,
    ) -> None:
        self.state = state
        self._options = options
        self._own_archive_limits = archive_limits
        self._box: AsyncSandbox | None = None
        self._env: dict[str, str] = {}
        self._terminals = Terminals()
        self._in_a_grant = False
        self._has_files = False
        self._is_kept = False
        self._lacks_accounts = False
        self._is_unsaved = False

    async def attach(self) -> None:
        """Joins the state's sandbox, if it still lives."""
        if box := await _launch.attach(self.state, self._options):
            self._box = box
            self._env = await self.state.manifest.environment.resolve()
            self._is_kept = await self._place_workspace(box)

    async def start(self) -> None:
        check_manifest(self.state.manifest, self._options)
        was_running = await self.running()
        if self._box and not was_running:
            warnings.warn(
                "the session's sandbox has ended, and with it what no snapshot or kept folder "
                "holds; starting another",
                SandboxWarning,
                stacklevel=2,
            )
        try:
            await super().start()
        except BaseException:
            if not was_running:
                await self.shutdown()
            raise
        # Only now: nobody must attach to a workspace that is half filled.
        self.state.sandbox_name = self._running_box().name

    async def _ensure_backend_started(self) -> None:
        self._env = await self.state.manifest.environment.resolve()
        self._has_files = await self.running()
        if self._has_files:
            return
        await self.shutdown()
        self._box = box = await _launch.launch(self.state, self._options)
        self._lacks_accounts = True
        self._is_kept = await self._place_workspace(box)
        root = self.state.manifest.root
        try:
            await box.files.mkdir(root)
        except OSError as error:
            raise refusal(
                f"{error}; the manifest's root must lie in the sandbox's home folder, in /tmp, or "
                "in a folder that rw= or cow= grants"
            ) from error
        self._has_files = self._is_kept and bool(await box.files.list(root))

    async def _place_workspace(self, box: AsyncSandbox) -> bool:
        """Settles the root, and returns whether its files outlast the sandbox."""
        info = await box.info()
        manifest, root = self.state.manifest, self._workspace_root_path()
        grants = {Path(it["dest"]): it["kind"] for it in info["grants"] if it.get("dest")}
        around = [grants[folder] for folder in (root, *root.parents) if folder in grants]
        self._in_a_grant = bool(around)
        if around[:1] == ["cow"] and "workspace" not in self._options:
            raise refusal(f"changes to the cow folder at {root} would be lost; add workspace=NAME")
        if around:
            return True
        roots = [root]
        # In an image, root can write there, but only the home folder can be kept.
        stays = "image" in info and "home" not in self._options and await _is_root(box)
        if manifest.root == _DEFAULT_ROOT and not (stays or self.state.workspace_root_ready):
            # The SDK's own local client moves this root too.
            roots.append(root := Path(info["home"], "workspace"))
            self.state.manifest = manifest.model_copy(update={"root": str(root)})
        if inside := [dest for dest in grants for it in roots if dest.is_relative_to(it)]:
            raise refusal(
                f"the grant at {inside[0]} lies in the workspace, which snapshots copy and "
                "restore; give it a place outside, or copy it in with LocalDir"
            )
        return "home" in self._options and root.is_relative_to(info["home"])

    async def _start_workspace(self) -> None:
        # The SDK would empty the workspace for a snapshot. But files that are there are newer
        # than any snapshot, and may be the host's.
        snapshot, dependencies = self.state.snapshot, self.dependencies
        filled = self._has_files and self.state.workspace_root_ready
        # They come first, as an archive names its files' owners.
        if self._lacks_accounts:
            await self.provision_manifest_accounts()
            self._lacks_accounts = False
        if not self._has_files and await snapshot.restorable(dependencies=dependencies):
            if "image" in self._options and not self._is_kept:
                await self._clear_workspace_root_on_resume()  # The image may have files there.
            with contextlib.closing(await snapshot.restore(dependencies=dependencies)) as archive:
                await self.hydrate_workspace(archive)
            filled = True
        require_manifest(self.state, every_entry=not filled)
        await self._apply_manifest(only_ephemeral=filled, provision_accounts=False)

    async def _validate_manifest_application(
        self,
        *,
        only_ephemeral: bool = False,
        manifest: Manifest | None = None,
        session_running: bool | None = None,
    ) -> None:
        check_manifest(manifest or self.state.manifest, self._options)

    def _wrap_start_error(self, error: Exception) -> Exception:
        if not isinstance(error, SandboxError):
            return error
        root = self._workspace_root_path()
        return errors.WorkspaceStartError(path=root, message=str(error), cause=error)

    async def running(self) -> bool:
        return self._box is not None and not self._box.closed

    def _running_box(self) -> AsyncSandbox:
        if self._box is None:
            raise SandboxError("the session is not running; start it, or use `async with`", "ended")
        return self._box

    async def _persist_snapshot(self) -> None:
        if self._box and not self._in_a_grant:
            self._is_unsaved = not self._is_kept
            try:
                await super()._persist_snapshot()
            except Exception:
                # Now, since `aclose` does not shut down after this.
                await self._rescue()
                raise
            self._is_unsaved = False

    async def _rescue(self) -> None:
        """A detached sandbox keeps its unsaved files itself. Any other's go to the host."""
        box, is_detached = self._box, self._options.get("detached", True)
        if box and self._is_unsaved and not box.closed and not is_detached:
            skip = self._persist_workspace_skip_relpaths()
            is_saved, news = await rescue(box, self.state.manifest.root, skip)
            self._is_unsaved = not is_saved
            warnings.warn(f"the session's snapshot failed; {news}", SandboxWarning, stacklevel=2)

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def discard(self) -> None:
        """Ends the sandbox, even if its last snapshot failed."""
        self._is_unsaved = False
        await self.shutdown()

    async def _shutdown_backend(self) -> None:
        # `Runner` shuts down whatever became of the snapshot, which may have been cancelled.
        await self._rescue()
        box, is_unsaved, self._is_unsaved = self._box, self._is_unsaved, False
        if box and is_unsaved and not box.closed:
            self._box = None
            if not self._options.get("detached", True):
                return
            await box.detach()
            warnings.warn(
                "the session's snapshot failed, so its sandbox runs on until its idle_timeout; "
                f"save the files with `hutch exec {box.name} -- tar -cC "
                f"{self.state.manifest.root} . > files.tar`, and end it with `hutch stop`",
                SandboxWarning,
                stacklevel=2,
            )
        elif box:
            await box.close()
            self._box = self.state.sandbox_name = None

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The inherited one changes the user with `sudo`, which an image need not have."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._exec_internal(
            *argv, timeout=timeout, user=user_name(user, self._options)
        )

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None, user: str | None = None
    ) -> ExecResult:
        with _as_transport_error(command):
            done = await self._running_box().run(
                command,
                env=self._env,
                cwd=self.state.manifest.root,
                user=user,
                timeout=timeout,
                output_limit=_OUTPUT_LIMIT,
            )
        if done.status == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        return ExecResult(
            stdout=done.stdout_bytes, stderr=done.stderr_bytes, exit_code=done.exit_code
        )

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        how = {"env": self._env, "cwd": self.state.manifest.root, "timeout": timeout}
        how["user"] = user_name(user, self._options)
        with _as_transport_error(command):
            return await self._terminals.start(
                self._running_box(), argv, tty, yield_time_s, max_output_tokens, **how
            )

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        with _as_transport_error(["write_stdin"]):
            return await self._terminals.write(session_id, chars, yield_time_s, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._terminals.end_all()

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def ls(self, path: Path | str, *, user: str | User | None = None) -> list[FileEntry]:
        if self.normalize_path(path) != (root := self._workspace_root_path()):
            return await super().ls(path, user=user)
        # The root of a cow folder can be a link, which the SDK would list in place of the folder.
        command = ("env", "TIME_STYLE=locale", "LC_ALL=C", "ls", "-la")
        if not (listing := await self.exec(*command, shell=False, user=user)).ok():
            raise errors.ExecNonZeroError(listing, command=command)
        return parse_ls_la(listing.stdout.decode(errors="replace"), base=str(root))

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        user = user_name(user, self._options)
        target = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self._running_box().files.read_bytes(target, user=user))
        except (FileNotFoundError, NotADirectoryError) as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except SandboxError as error:
            raise _read_error(path, error) from error

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        target = await self._validate_path_access(path)
        script = '[ -f "$1" ] && head -c "$2" "$1"'
        command = ["/bin/sh", "-c", script, "sh", str(target), str(max_bytes)]
        done = await self._running_box().run(command, timeout=60, output_limit=max_bytes)
        # An ordinary read tells why it failed.
        return (
            done.stdout_bytes if done.ok else await super()._read_bounded(path, max_bytes=max_bytes)
        )

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        user = user_name(user, self._options)
        content = _binary(path, data)
        target = await self._validate_path_access(path, for_write=True)
        try:
            await self._running_box().files.write(target, content, user=user)
        except SandboxError as error:
            raise _write_error(path, error) from error

    async def _write_new_file(
        self,
        path: Path,
        data: io.IOBase,
        *,
        user: str | User | None = None,
        owner_only: bool = False,
    ) -> None:
        """A patch's "Add File", which must not replace one."""
        target = await self._validate_path_access(path, for_write=True)
        await self.mkdir(target.parent, parents=True, user=user)
        script = '[ -e "$1" ] || [ -L "$1" ] && exit 17; umask "$2"; set -C; : >"$1"'
        command = ("sh", "-c", script, "sh", str(target), "077" if owner_only else "022")
        created = await self.exec(*command, shell=False, user=user)
        if created.exit_code == 17:
            raise FileExistsError(target)
        if not created.ok():
            raise _write_error(path, errors.ExecNonZeroError(created, command=command))
        await self.write(target, data, user=user)

    async def persist_workspace(self) -> io.IOBase:
        root, skip = self.state.manifest.root, self._persist_workspace_skip_relpaths()
        limits = self._archive_limits or self._own_archive_limits
        try:
            return await _archives.pack(self._running_box(), root, skip, limits)
        except (_archives.ArchiveError, SandboxError, OSError) as error:
            raise _read_error(Path(root), error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self.state.manifest.root
        archive = _binary(Path(root), data)
        limits = self._archive_limits or self._own_archive_limits
        try:
            await _archives.unpack(self._running_box(), root, archive, limits)
        except (_archives.ArchiveError, SandboxError, OSError) as error:
            raise _write_error(Path(root), error) from error


async def _is_root(box: AsyncSandbox) -> bool:
    control = box._started()._control
    return bool((await in_thread(lambda: control.request("user", "user")))["uid"] == 0)


@contextlib.contextmanager
def _as_transport_error(command: Sequence[str | Path]) -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise errors.ExecTransportError(command=command, message=str(error), cause=error) from error


def _binary(path: Path, data: io.IOBase) -> IO[bytes]:
    """Reading it raises the SDK's error if it holds text."""
    return cast(IO[bytes], coerce_write_payload(path=path, data=data).stream)


def _read_error(path: Path, cause: Exception) -> errors.WorkspaceArchiveReadError:
    error = errors.WorkspaceArchiveReadError(path=path, cause=cause)
    # This class takes no message, and its own leaves out the reason.
    error.message += f": {cause}"
    error.args = (error.message,)
    return error


def _write_error(path: Path, cause: Exception) -> errors.WorkspaceArchiveWriteError:
    message = f"failed to write {path}: {cause}"
    return errors.WorkspaceArchiveWriteError(path=path, message=message, cause=cause)
