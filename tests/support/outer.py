"""Throwaway namespaces to put around hutch, so that a test can't harm or change the machine."""

import shutil
from pathlib import Path

import pytest

from harness import Hutch


def _bubblewrap() -> str:
    return shutil.which("bwrap") or pytest.skip("needs bubblewrap")


def with_read_only_host(hutch: Hutch) -> Hutch:
    """Only the test's own folders can be written. That leaves no way to make a cgroup."""
    return hutch.within(
        *(_bubblewrap(), "--ro-bind", "/", "/", "--dev", "/dev", "--bind", "/proc", "/proc"),
        *("--bind", hutch.folder, hutch.folder, "--bind", hutch.reports, hutch.reports),
    )


def with_mount(hutch: Hutch, source: Path, target: Path) -> Hutch:
    """To hutch, the host has `source` mounted on `target`."""
    return hutch.within(_bubblewrap(), "--dev-bind", "/", "/", "--bind", source, target)


def with_own_processes(hutch: Hutch) -> Hutch:
    """Whatever is started ends with the call, even if hutch fails to end it."""
    user = ("--map-current-user",) if hutch.caller.uid else ()
    return hutch.within("unshare", *user, "--pid", "--kill-child", "--mount-proc")
