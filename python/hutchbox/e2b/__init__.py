"""The API of `e2b_code_interpreter`, in a local hutch sandbox. E2B need not be installed.

with Sandbox.create() as sandbox:
    print(sandbox.run_code("6 * 7").text)
"""

from typing import TYPE_CHECKING

from ._async import AsyncCommandHandle, AsyncSandbox, AsyncWriteData
from ._commands import CommandHandle
from ._errors import (
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    GuestUnresponsiveException,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    NotSupportedException,
    RateLimitException,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxUnreachableException,
    ServiceBusyException,
    TemplateException,
    TemplateNotFoundException,
    TimeoutException,
)
from ._errors import refuse as _refuse
from ._files import WriteData
from ._listing import AsyncSandboxPaginator, SandboxPaginator
from ._models import (
    CommandResult,
    Context,
    EntryInfo,
    Execution,
    ExecutionError,
    FileType,
    Logs,
    MIMEType,
    OutputHandler,
    OutputMessage,
    ProcessInfo,
    PtyOutput,
    PtySize,
    Result,
    RunCodeLanguage,
    SandboxInfo,
    SandboxListOrder,
    SandboxQuery,
    SandboxState,
    Stderr,
    Stdout,
    Username,
    WriteInfo,
)
from ._sandbox import Sandbox

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name.removeprefix("Async") == "Template":
            _refuse(f"`{name}`", "run `hutch image build -t NAME DIR`, and pass template=NAME")
        if name.removeprefix("Async") in ("E2B", "Git", "Secret", "Volume"):
            _refuse(f"`{name}`", "use the keywords of Sandbox.create(), and commands.run()")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AsyncCommandHandle",
    "AsyncSandbox",
    "AsyncSandboxPaginator",
    "AsyncWriteData",
    "AuthenticationException",
    "CommandExitException",
    "CommandHandle",
    "CommandResult",
    "Context",
    "EntryInfo",
    "Execution",
    "ExecutionError",
    "FileNotFoundException",
    "FileType",
    "GuestUnresponsiveException",
    "InvalidArgumentException",
    "Logs",
    "MIMEType",
    "NotEnoughSpaceException",
    "NotFoundException",
    "NotSupportedException",
    "OutputHandler",
    "OutputMessage",
    "ProcessInfo",
    "PtyOutput",
    "PtySize",
    "RateLimitException",
    "Result",
    "RunCodeLanguage",
    "Sandbox",
    "SandboxException",
    "SandboxInfo",
    "SandboxListOrder",
    "SandboxNotFoundException",
    "SandboxNotRunningException",
    "SandboxPaginator",
    "SandboxQuery",
    "SandboxState",
    "SandboxUnreachableException",
    "ServiceBusyException",
    "Stderr",
    "Stdout",
    "TemplateException",
    "TemplateNotFoundException",
    "TimeoutException",
    "Username",
    "WriteData",
    "WriteInfo",
]
