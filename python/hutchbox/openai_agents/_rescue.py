"""Saves the workspace of a sandbox that ends with this process, when its snapshot has failed."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from .._async import AsyncSandbox
from .._errors import SandboxError
from .._files import DOWNLOAD_BYTES
from .._supervisor import state_folder
from . import _archives

_MAX_FILES = 1_000_000
# A sandbox that nothing refers to is closed.
_held: set[AsyncSandbox] = set()


async def rescue(box: AsyncSandbox, root: str, skip: Collection[Path]) -> tuple[bool, str]:
    """Returns whether the files are saved, and what to tell of them."""
    try:
        return True, f"its files are saved in {await _save(box, root, skip)}"
    except (SandboxError, OSError) as error:
        _held.add(box)
        return False, (
            f"its files can't be saved either ({error}); they are at {root} in the sandbox "
            f"{box.name}, which runs on until this process ends"
        )


async def _save(box: AsyncSandbox, root: str, skip: Collection[Path]) -> Path:
    # `archive_limits` may be why the snapshot failed. No honest copy is as large as this.
    disk = (await box.info())["enforced"]["limits"]["disk"]
    max_bytes = DOWNLOAD_BYTES + 2 * (disk or 0)
    store = os.path.join(state_folder(), "rescued")
    os.makedirs(state_folder(), 0o700, exist_ok=True)
    os.makedirs(store, 0o700, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{box.id}-", dir=store)).resolve()
    archive, copy = folder / "files.tar", folder / "files"
    try:
        with archive.open("wb") as file:
            await _archives.pack_unchecked(box, root, skip, file, max_bytes)
        return archive
    except (_archives.ArchiveError, SandboxError, OSError):
        archive.unlink(missing_ok=True)
    # This takes no program inside, but it drops some modes and the links that lead out.
    try:
        await box.files.download(root, copy, max_bytes=max_bytes, max_files=_MAX_FILES)
    finally:
        for ephemeral in (copy / path for path in skip):
            _remove(ephemeral)
    return copy


def _remove(path: Path) -> None:
    if os.path.realpath(path.parent) != str(path.parent) or not os.path.lexists(path):
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
