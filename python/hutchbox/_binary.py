"""Finds the `hutch-services` program, which supervises live sandboxes."""

import functools
import os
import sysconfig
from collections.abc import Iterator

from ._errors import SandboxError

_NAME = "hutch-services"


def find_services() -> str:
    """The one beside $HUTCH if that is set; else this package's own; else the one on PATH."""
    if named := os.environ.get("HUTCH"):
        path = os.path.join(os.path.dirname(os.path.realpath(named)), _NAME)
        if not _is_program(path):
            raise SandboxError(f"$HUTCH is {named}, but there is no {path}; correct or unset it")
        return path
    for folder in _folders():
        # A relative entry would run whatever a sandbox left in the current folder.
        if os.path.isabs(folder) and _is_program(path := os.path.join(folder, _NAME)):
            return path
    raise SandboxError(
        f"cannot find {_NAME}; reinstall hutchbox with pip, or set $HUTCH to the path of hutch"
    )


def _folders() -> Iterator[str]:
    yield from _scripts_folders()
    yield from os.get_exec_path()


@functools.cache
def _scripts_folders() -> tuple[str, ...]:
    """Where an installer put the wheel's programs, going by where it put this package."""
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    library = os.path.dirname(os.path.dirname(packages))
    if os.path.basename(library) in ("lib", "lib64"):
        beside = os.path.join(os.path.dirname(library), "bin")  # a venv, --user or --prefix
    else:
        beside = os.path.join(packages, "bin")  # --target
    if _is_program(os.path.join(beside, _NAME)):
        return (beside,)
    return (sysconfig.get_path("scripts"),)


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)
