"""`rootfs=`: commands and files work in any root, and cells in one that has Python."""

import pytest

from cell_users import as_caller, value
from hutchbox import Job, Pool, Sandbox, SandboxError
from test_rootfs import image  # noqa: F401


@pytest.mark.parametrize("python", [None, "python3", "/usr/bin/python3"])
def test_cells_and_files_use_the_roots_python(hutch, python):
    def check(box):
        box.files.write("n", "6")
        assert value(box, "import sys; n = int(open('n').read()); sys.executable") == repr(
            "/usr/bin/python3"
        )
        box.rollback(box.snapshot())
        assert value(box, "n * 7") == "42"
        with Pool(size=1, rootfs="/", python=python) as pool:
            assert pool.map(["6 * 7"])[0].text == "42"

    as_caller(hutch, check, rootfs="/", python=python)


@pytest.mark.usefixtures("image")
def test_a_root_without_python_runs_commands_and_says_what_it_lacks(hutch):
    def check(box):
        assert box.run("echo pip; ls /usr/bin").stdout.split() == ["pip", "busybox", "sh"]
        with pytest.raises(SandboxError, match="need Python, and python3 is not"):
            box.run_python("1")
        with Pool(size=1, rootfs="image") as pool:
            assert pool.map([Job(command="echo hi")])[0].stdout == "hi\n"
        with pytest.raises(SandboxError, match="python9 is not there"):
            Sandbox(rootfs="image", python="python9")

    as_caller(hutch, check, rootfs="image", python=None)
