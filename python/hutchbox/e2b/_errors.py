"""E2B's exception types, in its hierarchy, and how the SDK's own errors become them."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from .._errors import FileError, SandboxError
from ._models import CommandResult

_T = TypeVar("_T")


class SandboxException(Exception):
    """The sandbox could not do what was asked."""

    # In E2B, that of the HTTP reply behind the error.
    status_code: int | None = None


class InvalidArgumentException(SandboxException): ...


class NotEnoughSpaceException(SandboxException): ...


class NotFoundException(SandboxException): ...


class FileNotFoundException(NotFoundException): ...


class SandboxNotFoundException(NotFoundException): ...


class TimeoutException(SandboxException): ...


class SandboxNotRunningException(TimeoutException): ...


class NotSupportedException(SandboxException, NotImplementedError):
    """hutch does not offer this part of E2B."""


@dataclass(eq=False)
class CommandExitException(SandboxException, CommandResult[_T]):
    """A command ended with a status other than 0."""

    def __str__(self) -> str:
        said = "" if self.stderr is None else f" and error:\n{self.stderr}"
        return f"Command exited with code {self.exit_code}{said}"


# Only the cloud causes the rest. They are here for the `except` clauses that name them.
class AuthenticationException(Exception): ...


class GuestUnresponsiveException(SandboxException): ...


class RateLimitException(SandboxException): ...


class SandboxUnreachableException(TimeoutException): ...


class ServiceBusyException(Exception): ...


class TemplateException(SandboxException): ...


class TemplateNotFoundException(TemplateException): ...


_BY_ERRNO: dict[int | None, type[SandboxException]] = {
    errno.ENOENT: FileNotFoundException,
    errno.ENOSPC: NotEnoughSpaceException,
    errno.EDQUOT: NotEnoughSpaceException,
    errno.EEXIST: InvalidArgumentException,
    errno.EISDIR: InvalidArgumentException,
    errno.ENOTDIR: InvalidArgumentException,
}
_BY_KIND: dict[str, type[SandboxException]] = {
    "ended": SandboxNotRunningException,
    "invalid_input": InvalidArgumentException,
    "timeout": TimeoutException,
}


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise _BY_ERRNO.get(error.errno, SandboxException)(str(error)) from error
    except SandboxError as error:
        raise _BY_KIND.get(error.kind, SandboxException)(str(error)) from error


def refuse(what: str, instead: str) -> NoReturn:
    raise NotSupportedException(f"hutch runs on this machine and has no {what}; {instead}")


class Unsupported:
    """Stands for a method of E2B's. Calling it raises, and says what to do instead."""

    def __init__(self, instead: str) -> None:
        self._instead = instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __call__(self, *_: object, **__: object) -> NoReturn:
        refuse(f"`{self._name}`", self._instead)


class UnsupportedProperty(Unsupported):
    """Reading it raises."""

    def __get__(self, instance: object, owner: type) -> UnsupportedProperty:
        return self if instance is None else self()


def seconds(timeout: float | None) -> float | None:
    """To E2B, a timeout of 0 is none."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidArgumentException(f"a timeout is 0 or more seconds, not {timeout!r}")
    return timeout or None


def variables(envs: dict[str, str] | None) -> dict[str, str]:
    for name, value in (envs or {}).items():
        texts = isinstance(name, str) and isinstance(value, str)
        if not texts or not name or "=" in name or "\0" in name + value:
            raise InvalidArgumentException(f"envs[{name!r}] needs a plain name and a str value")
    return dict(envs or {})
