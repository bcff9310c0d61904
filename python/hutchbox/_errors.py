"""What the SDK raises and warns of. A fault of the sandboxed code is a result, never an error."""


class SandboxError(Exception):
    """The sandbox could not do what was asked, or has ended.

    `kind` is one of the control protocol's error kinds, or `ended`, `timeout` or `protocol`.
    """

    def __init__(self, message: str, kind: str = "setup") -> None:
        super().__init__(message)
        self.kind = kind


class SandboxWarning(UserWarning):
    """The sandbox runs, but not quite as asked, such as without its default memory limit."""
