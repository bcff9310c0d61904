"""`HutchSandbox`: a deepagents backend. Its commands and its file tools all run inside the sandbox,
so the model reaches no more with one than with the other.
"""

from __future__ import annotations

import errno
import re
from typing import TYPE_CHECKING, Any

from deepagents.backends.protocol import (
    EditResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    GrepResult,
    LsResult,
    ReadResult,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox

from .._adapter_arguments import check_timeout, given_or_started
from .._async import AsyncSandbox
from .._errors import FileError, SandboxError
from .._sandbox import Sandbox
from .._threads import in_thread

if TYPE_CHECKING:  # deepagents 0.6 has no `delete`.
    from deepagents.backends.protocol import DeleteResult

# deepagents moves long results and old history out of the model's context, to these folders in /.
# That is read-only here, and after a failed write it would send the model the whole text.
_OFFLOAD_FOLDERS = frozenset({"blobs", "conversation_history", "large_tool_results"})
_OFFLOAD_ROOT = "/tmp/.deepagents"
# The file tools answer in JSON, where a page of 500 KiB can take six times that.
_OUTPUT_BYTES = 4 << 20
_ARGUMENT_BYTES = 128 << 10
_FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
}
_ENDINGS = {
    "cpu_time": "it reached the sandbox's limit on CPU time",
    "memory": "it reached the sandbox's memory limit",
    "output": "it reached the sandbox's output limit",
    "disk": "it reached the sandbox's disk limit",
}


class HutchSandbox(BaseSandbox):
    """Gives a deep agent the shell and files of `box`, or of its own sandbox with the `options`.

    `command_timeout` holds for each command that comes with no timeout of its own.
    """

    def __init__(
        self,
        box: Sandbox | AsyncSandbox | None = None,
        *,
        command_timeout: float | None = 120,
        **options: object,
    ) -> None:
        check_timeout("command_timeout", command_timeout)
        self._box = given_or_started(box, options)
        self._owns_box = box is None
        self._command_timeout = command_timeout
        self._moved = _OFFLOAD_FOLDERS - {entry.name for entry in self._box.files.list("/")}

    @property
    def box(self) -> Sandbox:
        """The sandbox, for its cells, snapshots and grants."""
        return self._box

    @property
    def id(self) -> str:
        return self._box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        # The model chooses the timeout, so 0 must not lift it.
        seconds = timeout or self._command_timeout
        if "\0" in command:
            return ExecuteResponse("hutch: a command can't hold a null byte", 126)
        try:
            done = self._box.run(_runnable(command), timeout=seconds, output_limit=_OUTPUT_BYTES)
        except SandboxError as error:
            if error.kind != "invalid_input":
                raise
            return ExecuteResponse(f"hutch: {error}", 126)
        why = f"it ran for {seconds} s" if done.status == "timeout" else _ENDINGS.get(done.status)
        note = f"[hutch: the command was ended: {why}]" if why else ""
        output = ""
        for text in filter(None, (done.stdout, done.stderr, note)):
            output += f"\n{text}" if output and not output.endswith("\n") else text
        return ExecuteResponse(output, done.exit_code, done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    # Unlike the inherited ones, these end their work inside when they are cancelled.
    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await in_thread(lambda: self.execute(command, timeout=timeout))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return await in_thread(lambda: self.upload_files(files))

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return await in_thread(lambda: self.download_files(paths))

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._box.files.write(self._placed(_absolute(path)), content)
        except (FileError, ValueError) as error:
            return FileUploadResponse(path, error=_error_code(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            content = self._box.files.read_bytes(self._placed(_absolute(path)))
        except (FileError, ValueError) as error:
            return FileDownloadResponse(path, error=_error_code(error))
        return FileDownloadResponse(path, content)

    def _placed(self, path: str) -> str:
        is_offloaded = path.startswith("/") and path.split("/")[1] in self._moved
        return _OFFLOAD_ROOT + path if is_offloaded else path

    def ls(self, path: str) -> LsResult:
        return super().ls(self._placed(path))

    async def als(self, path: str) -> LsResult:
        return await super().als(self._placed(path))

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return super().read(self._placed(file_path), offset, limit)

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return await super().aread(self._placed(file_path), offset, limit)

    def write(self, file_path: str, content: str) -> WriteResult:
        return self._advised(super().write(self._placed(file_path), content))

    async def awrite(self, file_path: str, content: str) -> WriteResult:
        return self._advised(await super().awrite(self._placed(file_path), content))

    def _advised(self, result: WriteResult) -> WriteResult:
        """deepagents' prompts lead a model to write in /."""
        if result.error and re.search("permission_denied|Read-only file system", result.error):
            info = self._box._control.info
            result.error += f"\n[hutch: you can write below {info['home']} and {info['tmp']}]"
        return result

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        return super().edit(self._placed(file_path), old_string, new_string, replace_all)

    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        return await super().aedit(self._placed(file_path), old_string, new_string, replace_all)

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        return super().glob(pattern, self._glob_root(pattern, path))

    async def aglob(self, pattern: str, path: str | None = None) -> GlobResult:
        return await super().aglob(pattern, self._glob_root(pattern, path))

    def _glob_root(self, pattern: str, path: str | None) -> str:
        """Inherited, the default is /, where the system's files bury the model's own."""
        default = "/" if pattern.startswith("/") else self._box._control.info["cwd"]
        return self._placed(path or default)

    def delete(self, file_path: str) -> DeleteResult:
        return super().delete(self._placed(file_path))

    # The keywords differ between versions of deepagents.
    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, **limits: Any
    ) -> GrepResult:
        return super().grep(pattern, path and self._placed(path), glob, **limits)

    async def agrep(
        self, pattern: str, path: str | None = None, glob: str | None = None, **limits: Any
    ) -> GrepResult:
        return await super().agrep(pattern, path and self._placed(path), glob, **limits)

    def close(self) -> None:
        """Ends the sandbox, unless it was given."""
        if self._owns_box:
            self._box.close()

    def __enter__(self) -> HutchSandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _runnable(command: str) -> str | list[str]:
    """Splits a line that is too long for one argument, as an edit of non-ASCII text can be.

    On standard input it would be out of sight of the policy and the audit log.
    """
    if len(command.encode(errors="replace")) < _ARGUMENT_BYTES:
        return command
    step = _ARGUMENT_BYTES // 4 - 1
    pieces = [command[start : start + step] for start in range(0, len(command), step)]
    return ["bash", "-c", 'eval "set --; $(printf %s "$@")"', "bash", *pieces]


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("deepagents' paths are absolute")
    return path


def _error_code(error: FileError | ValueError) -> str:
    if isinstance(error, FileError):
        return _FILE_ERRORS.get(error.errno, str(error))
    return "invalid_path"
