"""The recipe of docs/reference/microvm.md, on QEMU's emulated microvm. It boots one guest."""

import json
import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hutch/guest")

JOB = """
import os, sys
print(os.uname().release, os.getuid(), sys.argv[1], sep="\\n")
open("job.py", "w").write("changed")
sys.exit(3)
"""


@pytest.mark.once
def test_code_runs_on_a_kernel_of_its_own_with_every_layer(hutch):
    subprocess.run([HERE / "prepare", CACHE, "stable", "root"], check=True)
    [modules] = (CACHE / "stable/modules").iterdir()
    job = hutch.write("my project/job.py", JOB)
    kernel = {"VM_KERNEL": str(CACHE / "stable/vmlinux"), "VM_MODULES": str(modules)}
    result = hutch.outside(
        *(HERE.parents[1] / "examples/microvm", "--copy", job.parent),
        *("--rw", "/work", "--memory", "256M", "--report", "/dev/stderr"),
        *("--", "python3", "-IS", "job.py", "it's $one word"),
        env={**kernel, "VM_ACCEL": "tcg", "VM_TIMEOUT": "200"},
    )

    assert result.code == 3, result
    assert result.stdout.splitlines() == [modules.name, "1000", "it's $one word"]
    assert job.read_text() == JOB
    enforced = json.loads(result.stderr.splitlines()[-1])["enforced"]
    assert enforced["namespaces"]
    assert enforced["landlock_abi"]
    assert (enforced["seccomp"], enforced["cgroup"]) == ("default", "v2")
    assert enforced["limits"]["memory"] == 256 << 20
