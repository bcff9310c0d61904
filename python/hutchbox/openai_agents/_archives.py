"""A workspace as a tar archive. `tar` runs inside, and the host only reads the headers.

The workload can replace that `tar`, so an archive is bounded and checked in both directions.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import IO, cast

from agents.sandbox import SandboxArchiveLimits
from agents.sandbox.util.tar_utils import validate_tarfile

from .._async import AsyncSandbox
from .._commands import Completed
from .._threads import in_thread

LIMITS = SandboxArchiveLimits(4 << 30, 4 << 30, 500_000)
_SECONDS = 600
_HEADER_BYTES = 16 << 10
# The Agents SDK's archives have no FIFOs and no hard links.
_PACK = (
    "find . -type p | tar --create --file=- --format=gnu --sparse --hard-dereference "
    '--anchored --no-wildcards --exclude-from=- "$@" .'
)
_PACK_AS_IT_IS = 'tar --create --file=- --format=gnu --sparse --anchored --no-wildcards "$@" .'
_CHANGED_WHILE_READ = 1
_UNLOCK = (
    r"find . ! -type l \( ! -readable -o -type d ! -executable \) "
    r"-printf '%m %p\0' -exec chmod u+rX {} \;"
)


class ArchiveError(Exception):
    """The archive is unsafe, malformed or too large, or `tar` failed."""


async def pack(
    box: AsyncSandbox, root: str, skip: Iterable[Path], limits: SandboxArchiveLimits
) -> io.IOBase:
    with contextlib.ExitStack() as on_error:
        archive = on_error.enter_context(tempfile.TemporaryFile())
        modes = await _run_tar(box, _PACK, root, skip, archive, limits)
        members = await in_thread(lambda: _check(archive, limits))
        if modes:
            await in_thread(lambda: _set_modes(archive, members, modes))
            await in_thread(lambda: _check(archive, limits))
        on_error.pop_all()
        return cast(io.IOBase, archive)


async def pack_unchecked(
    box: AsyncSandbox, root: str, skip: Iterable[Path], archive: IO[bytes], max_bytes: int
) -> None:
    """For a person to unpack. Hard links stay links, so it is about as large as the files."""
    limits = SandboxArchiveLimits(max_input_bytes=max_bytes)
    await _run_tar(box, _PACK_AS_IT_IS, root, skip, archive, limits)


async def _run_tar(
    box: AsyncSandbox,
    script: str,
    root: str,
    skip: Iterable[Path],
    archive: IO[bytes],
    limits: SandboxArchiveLimits,
) -> dict[str, int]:
    """Returns the real modes of the entries that it had to unlock."""
    command = ["/bin/sh", "-c", script, "sh", *(f"--exclude=./{path}" for path in skip)]
    async with _unlocked(box, root) as modes:
        done = await box.run(
            command,
            cwd=root,
            timeout=_SECONDS,
            on_stdout_bytes=lambda data: _append(archive, data, limits),
            output_limit=4096,
        )
    # A `tar` that is not GNU's has the second status for an option that it does not know.
    if done.exit_code not in (0, _CHANGED_WHILE_READ) or not archive.tell():
        raise _failure(done)
    return modes


@contextlib.asynccontextmanager
async def _unlocked(box: AsyncSandbox, root: str) -> AsyncIterator[dict[str, int]]:
    """Meanwhile `tar` can read what its owner has locked. Gives the real modes of those entries."""
    found = await box.run(["/bin/sh", "-c", _UNLOCK], cwd=root, timeout=_SECONDS)
    locked = re.findall(rb"(?:^|(?<=\0))([0-7]{1,4}) (\./[^\0]+)\0", found.stdout_bytes)
    try:
        yield {_for_the_sdk(os.fsdecode(path)): int(mode, 8) for mode, path in locked}
    finally:
        if locked:
            pairs = b"".join(b"%b\0%b\0" % it for it in reversed(locked))
            await box.run(["xargs", "-0n2", "chmod"], cwd=root, timeout=_SECONDS, stdin=pairs)


def _set_modes(
    archive: IO[bytes], members: Iterable[tarfile.TarInfo], modes: Mapping[str, int]
) -> None:
    for member in (it for it in members if it.name in modes):
        # Its own header comes after that of a long name.
        at = member.offset + len(member.tobuf(tarfile.GNU_FORMAT)) - tarfile.BLOCKSIZE
        archive.seek(at)
        header = bytearray(archive.read(tarfile.BLOCKSIZE))
        header[100:108], header[148:156] = b"%07o\0" % modes[member.name], b" " * 8
        header[148:155] = b"%06o\0" % sum(header)
        archive.seek(at)
        archive.write(header)


def _for_the_sdk(name: str) -> str:
    """Its check takes a backslash for Windows's separator. No real name has a zero byte."""
    return name.replace("\\", "\0")


async def unpack(
    box: AsyncSandbox, root: str, data: IO[bytes], limits: SandboxArchiveLimits
) -> None:
    with tempfile.TemporaryFile() as archive:

        def copy_and_check() -> None:
            while chunk := data.read(1 << 20):
                _append(archive, chunk, limits)
            _check(archive, limits)

        await in_thread(copy_and_check)
        command = ["tar", "--extract", "--preserve-permissions", "--file=-"]
        done = await box.run(command, cwd=root, timeout=_SECONDS, stdin=archive, output_limit=4096)
    if not done.ok:
        raise _failure(done)


def _failure(done: Completed) -> ArchiveError:
    return ArchiveError(f"tar failed ({done.status}, {done.exit_code}): {done.stderr.strip()!r}")


def _append(archive: IO[bytes], data: bytes, limits: SandboxArchiveLimits) -> None:
    _at_most(archive.tell() + len(data), limits.max_input_bytes, "max_input_bytes")
    archive.write(data)


def _at_most(amount: int, limit: int | None, name: str) -> None:
    if limit is not None and amount > limit:
        raise ArchiveError(f"it exceeds {name}={limit}; raise that in archive_limits=")


def _check(archive: IO[bytes], limits: SandboxArchiveLimits) -> list[tarfile.TarInfo]:
    archive.seek(0)
    try:
        with tarfile.open(fileobj=cast(IO[bytes], _SmallReads(archive)), mode="r:") as tar:
            size = end = 0
            for count, member in enumerate(tar, 1):
                if member.size < 0:  # It would send `tarfile` back to an earlier header.
                    raise ValueError("a negative size")
                if "\0" in member.name:  # `tar` would end the name there.
                    raise ValueError("a zero byte in a name")
                member.name = _for_the_sdk(member.name)
                size, end = size + member.size, tar.offset
                _at_most(count, limits.max_members, "max_members")
                _at_most(size, limits.max_extracted_bytes, "max_extracted_bytes")
            # Links may lead anywhere, as a venv's do: they are only ever followed inside.
            validate_tarfile(tar)
            members = tar.getmembers()
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ArchiveError(f"it is not a plain, safe tar archive: {error}") from error
    # `tarfile` takes a bad header for the end, where `tar` would go on to unchecked members.
    archive.seek(end)
    while rest := archive.read(1 << 20):
        if rest.strip(b"\0"):
            raise ArchiveError("it has a bad header, or data after its end")
    archive.seek(0)
    return members


class _SmallReads:
    """`tarfile` reads a long name or an extended header whole, at any size that it claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _HEADER_BYTES:
            raise ValueError(f"a header of {size} bytes")
        return self._file.read(size)
