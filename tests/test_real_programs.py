"""CPython's own tests, pandas and matplotlib work behind every layer."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from harness import PYTHON

CPYTHON_QUICK_LIST = """test_os test_posix test_shutil test_tempfile test_pathlib test_glob
    test_fileio test_stat test_posixpath test_mmap test_fcntl test_pwd test_grp test_tarfile
    test_gzip test_dbm test_zoneinfo test_locale test_mimetypes"""
CPYTHON_LEFT_OUT = {
    "test_chown_without_permission": "needs a second mapped user",
    "test_user": "needs a second mapped user",
    "test_group": "needs a second mapped group",
}

PLOT = """
import sys
import matplotlib.pyplot as plt
import pandas as pd

sales = pd.read_csv("/data/sales.csv")
sales.plot(x="month", y="units")
plt.savefig("/out/sales.png")
print(sales.units.sum(), sys.prefix, pd.__file__.startswith(sys.prefix))
"""


@pytest.fixture(scope="module")
def venv(public_folder):
    """A venv with this suite's packages, where every caller can reach it."""
    pytest.importorskip("pandas")
    venv = public_folder / "venv"
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", venv], check=True)
    shutil.copytree(
        Path(sysconfig.get_path("purelib")),
        next(venv.glob("lib/*/site-packages")),
        ignore=shutil.ignore_patterns("tests", "mypy*", "pip"),
        dirs_exist_ok=True,
    )
    subprocess.run(["chmod", "-R", "a+rX", venv], check=True)
    return venv


def test_cpythons_quick_list_passes(hutch):
    if hutch.outside(PYTHON, "-c", "import test.test_os").code != 0:
        pytest.skip("needs CPython's tests (Debian: libpython3-testsuite)")
    modules = CPYTHON_QUICK_LIST.split()
    ignored = [word for name in CPYTHON_LEFT_OUT for word in ("-i", name)]
    result = hutch.run("--cwd", "/tmp", PYTHON, "-m", "test", "-j2", "-W", *ignored, *modules)
    assert f"All {len(modules)} tests OK" in result.out


def test_pandas_reads_a_csv_and_matplotlib_writes_a_png(hutch, venv):
    hutch.write("data/sales.csv", "month,units\n1,10\n2,12\n3,20\n")
    out = hutch.mkdir("out")
    grants = ("--ro", venv, "--ro", "data:/data", "--rw", "out:/out")
    assert hutch.run(*grants, venv / "bin/python", "-c", PLOT).out == f"42 {venv} True"
    assert (out / "sales.png").read_bytes().startswith(b"\x89PNG\r\n\x1a\n")


@pytest.mark.cgroup
def test_numpy_starts_under_tight_limits(hutch, venv):
    code = """if True:
        import numpy, os
        print((numpy.ones((200, 200)) @ numpy.ones(200))[0], len(os.listdir("/proc/self/task")))
    """
    limits = ("--cpus", "1", "--pids", "16")
    result = hutch.run("--ro", venv, *limits, venv / "bin/python", "-c", code)
    assert (result.out, result.stderr) == ("200.0 1", "")
