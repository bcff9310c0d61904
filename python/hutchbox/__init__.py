"""A local code interpreter for agents, in a hutch sandbox.

with Sandbox() as box:
    print(box.run_python("6 * 7").text)
"""

from typing import TYPE_CHECKING

from ._approvals import ApprovalRequest, Approve
from ._batch import BatchError
from ._cell import Cell, CellError, RichValue
from ._changes import Applied, Change, ConflictError, Diff, Entry, PathNote
from ._commands import Completed, Process
from ._errors import FileError, NameTakenError, RefusedError, SandboxError, SandboxWarning
from ._files import FileInfo, Files, Transfer
from ._job import Job, JobResult
from ._marks import Mark
from ._pool import Lease, Pool
from ._progress import Progress
from ._revoked import EndedProcess, Revoked
from ._sandbox import Sandbox

if TYPE_CHECKING:
    from ._async import AsyncFiles, AsyncProcess, AsyncSandbox
else:
    # Importing asyncio takes longer than starting a sandbox, so only its users pay for it.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _async

        return getattr(_async, name)


__all__ = [
    "Applied",
    "ApprovalRequest",
    "Approve",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "BatchError",
    "Cell",
    "CellError",
    "Change",
    "Completed",
    "ConflictError",
    "Diff",
    "EndedProcess",
    "Entry",
    "FileError",
    "FileInfo",
    "Files",
    "Job",
    "JobResult",
    "Lease",
    "Mark",
    "NameTakenError",
    "PathNote",
    "Pool",
    "Process",
    "Progress",
    "RefusedError",
    "Revoked",
    "RichValue",
    "Sandbox",
    "SandboxError",
    "SandboxWarning",
    "Transfer",
]
