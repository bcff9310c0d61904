"""Helps tests of the Python package to run it in another process, and to look inside a sandbox."""

import compileall
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

import hutchbox
from harness import PYTHON, Hutch, Result


def script_environment(hutch: Hutch) -> dict[str, str]:
    """Lets any caller import a copy of the package."""
    library = hutch.binary.parent.parent / "python"
    if not library.exists():
        # Other lanes replace the checkout's bytecode, which a guest then can't open.
        sources = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(hutchbox.__file__).parent, library / "hutchbox", ignore=sources)
        for folder in (library / "hutchbox", library / "hutchbox/_inside"):
            compileall.compile_dir(folder, maxlevels=0, quiet=1)
    return {"PYTHONPATH": str(library), "HUTCH": str(hutch.binary)}


def run_script(hutch: Hutch, code: str, **how: Any) -> Result:
    """Runs Python on the host as the caller, with `Sandbox` and `Pool` imported."""
    script = "import os, sys\nfrom hutchbox import Pool, Sandbox\n" + textwrap.dedent(code)
    return hutch.outside(PYTHON, "-c", script, env=script_environment(hutch), **how)


def programs(box: hutchbox.Sandbox) -> list[str]:
    """The names of the processes inside. One that was killed may not have been reaped yet."""
    return re.findall(r"\((.*)\) [^ZX]", box.run("cat /proc/[0-9]*/stat").stdout)
