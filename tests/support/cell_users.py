"""Runs a test of cells as each kind of caller: the test's body runs in a fork, as that user."""

import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

from harness import PATIENCE_SECONDS, PYTHON, Hutch
from hutchbox import Sandbox, SandboxWarning, _notebook

Test = Callable[[Sandbox], None]


def in_a_sandbox(**options: Any) -> Callable[[Test], Callable[[Hutch], None]]:
    """The test gets a new sandbox. Another user gets the system's Python, and so the kernel as
    source; the tests' own user gets this Python, and bytecode.
    """

    def decorate(test: Test) -> Callable[[Hutch], None]:
        def wrapper(hutch: Hutch) -> None:
            as_caller(hutch, test, **options)

        wrapper.__name__ = test.__name__
        return wrapper

    return decorate


def as_caller(hutch: Hutch, test: Test, **options: Any) -> None:
    # Read now, as the checkout may be out of the other user's reach.
    _notebook._bytecode()
    with tempfile.TemporaryFile("w+") as failure:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            try:
                _run(hutch, test, options)
                os._exit(0)
            except BaseException:
                traceback.print_exc(file=failure)
                failure.flush()
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        failure.seek(0)
        assert status == 0, failure.read() or f"the caller ended with status {status}"


def as_contained(contained: Hutch, test: Test, **options: Any) -> None:
    """`as_caller` for the fixture `contained`, with the image's own Python."""
    store = dict(str(it).split("=", 1) for it in contained.wrapper[1:])
    with mock.patch.dict(os.environ, store):
        as_caller(contained, test, **{"python": None, **options})


def _run(hutch: Hutch, test: Test, options: dict[str, Any]) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(PATIENCE_SECONDS)
    warnings.simplefilter("ignore", SandboxWarning)
    os.environ["HUTCH"] = str(hutch.binary)
    os.chdir(hutch.folder)
    python = sys.executable
    if hutch.caller.uid != os.geteuid():
        python = PYTHON
        os.environ["HOME"] = str(hutch.folder)
        os.setgroups([])
        os.setgid(hutch.caller.gid)
        os.setuid(hutch.caller.uid)
    with Sandbox(**{"python": python, **options}) as box:
        test(box)


def value(box: Sandbox, code: str) -> str | None:
    """The text of a cell that must succeed, in the interpreter of the last."""
    cell = box.run_python(code)
    assert (cell.error, cell.status, cell.restarted) == (None, "ok", None), cell
    return cell.text
