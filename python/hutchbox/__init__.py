"""A local code interpreter for agents, in a hutch sandbox."""

from ._errors import SandboxError

__all__ = ["SandboxError"]
