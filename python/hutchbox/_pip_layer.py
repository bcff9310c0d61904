"""The private layer in the sandbox's home, which pip installs to and Python imports from."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._control import Control

_SYSTEM = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_MENTIONS_PIP = re.compile(r"pip3?\b")


def pip_environment(info: Mapping[str, Any], python: str) -> dict[str, str]:
    """The variables that every command and cell needs to share the layer."""
    layer = f"{info['home']}/.local"
    found = re.match(r"python3\.\d+t?", os.path.basename(os.path.realpath(python)))
    name = found[0] if found else "python{}.{}".format(*sys.version_info)
    folders = [f"{layer}/lib/{name}/site-packages", f"{layer}/local/lib/{name}/dist-packages"]
    path, own = (info.get("path") or ":".join(_SYSTEM)).split(":"), os.path.dirname(python)
    # In front, a folder of the system would shadow every toolchain.
    places = (index for index, it in enumerate(path) if it in _SYSTEM and own in _SYSTEM)
    path.insert(next(places, 0), own)
    return {
        "PATH": ":".join([f"{layer}/bin", f"{layer}/local/bin", *filter(None, path)]),
        "PYTHONPATH": ":".join(folders),
        "PIP_PREFIX": layer,
        "HUTCH_PYTHON": python,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }


def with_variables(ours: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """The layer's variables give way to the caller's. A search path has the entries of both."""
    merged = {name: value for name, value in ours.items() if name not in chosen}
    if "PYTHONPATH" in chosen:
        merged["PYTHONPATH"] = before_layer(chosen["PYTHONPATH"], ours)
    if "PATH" in chosen:
        # The layer's `pip` stays first: the system's would install for another interpreter.
        *layer, rest = ours["PATH"].split(":", 2)
        merged["PATH"] = ":".join(filter(None, [*layer, chosen["PATH"], rest]))
    return merged


def before_layer(modules: str, ours: Mapping[str, str]) -> str:
    """As in any Python, a caller's PYTHONPATH comes before what pip installed, and hides none."""
    layer = ours["PYTHONPATH"].split(":")[-2:]
    return ":".join([modules, *layer] if modules else layer)


@functools.cache
def _hook() -> str:
    return Path(__file__).with_name("_inside").joinpath("kernel_pip.py").read_text()


def prepare_pip(control: Control, python: str, upcoming: str) -> None:
    """Completes the layer, if the code or command that is about to run mentions pip.

    The variables alone let pip add packages. To replace a read-only one, or to run where pip is
    not installed, takes a few files, which a sandbox that never uses pip is spared.
    """
    if control.no_python or not _MENTIONS_PIP.search(upcoming):
        return
    text = _hook()
    env = pip_environment(control.info, python)
    with open(os.devnull, "r+b", buffering=0) as nothing:
        job = control.start(
            [python, "-ISc", text, text], [nothing.fileno()] * 3, env=env, internal=True
        )
    # If it fails, as on a full disk, so will pip, which says why.
    with contextlib.closing(job):
        job.wait(30)
