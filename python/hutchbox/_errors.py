"""What the SDK raises and warns of. A fault of the sandboxed code is a result, never an error."""

import errno


class SandboxError(Exception):
    """The sandbox could not do what was asked, or has ended.

    `kind` is one of the control protocol's error kinds, or else ended, timeout, file, conflict,
    name_taken or protocol.
    """

    def __init__(self, message: str, kind: str = "setup") -> None:
        super().__init__(message)
        self.kind = kind


class RefusedError(SandboxError):
    """The policy or a person refused a grant, or nobody approved it in time."""

    def __init__(self, message: str, kind: str = "refused") -> None:
        super().__init__(message, kind)


class NameTakenError(SandboxError):
    """A live sandbox has that name, or one that is starting."""

    def __init__(self, message: str, kind: str = "name_taken") -> None:
        super().__init__(message, kind)


class LimitReached(SandboxError):
    """A limit on the whole sandbox ended it. The output is that of the cell which was running."""

    def __init__(self, limit: str, stdout: str = "", stderr: str = "") -> None:
        super().__init__(f"the sandbox has ended, at its {limit} limit", "ended")
        self.limit, self.stdout, self.stderr = limit, stdout, stderr


class SandboxWarning(UserWarning):
    """The sandbox runs, but not quite as asked, such as without its default memory limit."""


class FileError(SandboxError, OSError):
    """A file call failed. It is also the built-in error for its `errno`, where one is common."""


class _NotFound(FileError, FileNotFoundError): ...


class _Exists(FileError, FileExistsError): ...


class _Denied(FileError, PermissionError): ...


class _IsFolder(FileError, IsADirectoryError): ...


class _NotFolder(FileError, NotADirectoryError): ...


_BY_ERRNO: dict[int, type[FileError]] = {
    errno.ENOENT: _NotFound,
    errno.EEXIST: _Exists,
    errno.EACCES: _Denied,
    errno.EPERM: _Denied,
    errno.EISDIR: _IsFolder,
    errno.ENOTDIR: _NotFolder,
}


def file_error(number: int, message: str) -> FileError:
    error = _BY_ERRNO.get(number, FileError)(message, "file")
    error.errno = number
    return error
