"""pip installs to a private layer, which cells import from at once. No test uses an index."""

import sys
import zipfile
from pathlib import Path

import pytest

from cell_users import as_caller, value
from harness import PYTHON
from wheels import INSTALL, add_wheel


def succeed(box, command):
    done = box.run(command)
    assert done.exit_code == 0, done
    return done.stdout


def test_a_rollback_takes_an_install_back(hutch):
    wheels = add_wheel(hutch, "one", 1).parent

    def test(box):
        value(box, "pass")
        mark = box.snapshot()
        for _ in range(2):
            assert box.run_python("import one").error.name == "ModuleNotFoundError"
            assert value(box, f"%pip {INSTALL} one\nimport one; one.version") == "1"
            box.rollback(mark)

    as_caller(hutch, test, ro=f"{wheels}:/wheels")


@pytest.mark.slow
def test_every_way_to_pip_leads_to_the_layer(hutch):
    for name in ("one", "two", "three", "four"):
        add_wheel(hutch, name, 1)

    def check(box):
        assert box.run_python("import one").error.name == "ModuleNotFoundError"
        succeed(box, f"pip {INSTALL} one")
        assert value(box, "import one; one.__file__").startswith("'/home/user/.local/")
        assert value(box, f"%pip {INSTALL} two\nimport two; two.version") == "1"
        assert value(box, f"!pip {INSTALL} --user three\nimport three; three.version") == "1"
        argv = ["-m", "pip", *INSTALL.split(), "four"]
        value(box, f"import subprocess, sys; subprocess.check_call([sys.executable, *{argv}])")
        assert value(box, "import four; four.version") == "1"
        assert succeed(box, "two && python3 -c 'import three'") == "1\n"
        assert box.run_python(f"%pip {INSTALL} absent").error.name == "CalledProcessError"

    as_caller(hutch, check, ro=[f"{hutch.folder}/wheels:/wheels"])
    assert hutch.outside(PYTHON, "-c", "import one").code == 1
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/one*"))


@pytest.mark.once
@pytest.mark.slow
def test_venv_without_pip_is_built_upon_and_never_changed(hutch):
    venv = hutch.folder / "venv"
    assert hutch.outside(PYTHON, "-m", "venv", "--without-pip", venv).code == 0
    (site,) = venv.glob("lib/*/site-packages")
    old = add_wheel(hutch, "base", 1)
    with zipfile.ZipFile(old) as wheel:
        wheel.extractall(site)
    old.unlink()
    add_wheel(hutch, "addon", 1, requires="base")
    add_wheel(hutch, "base", 2)
    before = sorted(venv.rglob("*"))

    def check(box):
        succeed(box, f"pip {INSTALL} addon")
        assert succeed(box, "python -c 'import addon, base; base.main()'") == "1\n"
        assert value(box, f"%pip {INSTALL} --upgrade base\nimport base; base.version") == "2"
        succeed(box, "pip uninstall --yes base")
        assert succeed(box, "python -c 'import base; base.main()'") == "1\n"
        succeed(box, f"python -m venv own && own/bin/pip {INSTALL} base && test -x own/bin/base")

    as_caller(hutch, check, python=venv / "bin/python", ro=[f"{hutch.folder}/wheels:/wheels"])
    assert sorted(venv.rglob("*")) == before
