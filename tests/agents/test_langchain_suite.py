"""LangChain's `SandboxIntegrationTests`, under each of the two contracts that deepagents has had.

The suite is written for deepagents 0.6. In 0.7 `write` replaces a file, and `glob` gives absolute
paths of files alone, so no backend that keeps that contract can pass seven of the tests.
The contract is in deepagents/backends/protocol.py, which warns that a relative path from `glob`
slips past the user's `deny` rules.
"""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from langchain_tests.integration_tests import SandboxIntegrationTests

from hutchbox.langchain import HutchSandbox

EVERY_TEST = [name for name in dir(SandboxIntegrationTests) if name.startswith("test_")]
CONTRADICTED_BY_0_7 = [
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
]


def assert_suite_passes(folder, *, but=(), **env):
    report = folder / "report.xml"
    suite = Path(__file__).with_name("langchain_suite.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", suite],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )
    assert report.exists(), done.stderr
    # A test that passed has no element in it. One that was skipped or xfailed has `skipped`.
    outcomes = {
        case.get("name"): [element.tag for element in case]
        for case in ElementTree.parse(report).iter("testcase")
    }
    assert outcomes == {name: ["failure"] * (name in but) for name in EVERY_TEST}, done.stdout


def test_the_whole_suite_passes_with_the_deepagents_that_it_is_written_for(tmp_path):
    older = Path(sys.prefix) / "deepagents-0.6"
    assert older.is_dir(), "tests/setup --all installs it"
    assert_suite_passes(tmp_path, PYTHONPATH=str(older))


def test_with_the_current_deepagents_only_what_it_contradicts_fails(tmp_path):
    assert_suite_passes(tmp_path, but=CONTRADICTED_BY_0_7)


def test_write_and_glob_keep_the_current_contract(bare_box):
    box = bare_box
    backend = HutchSandbox(box)
    for name in ("a1.txt", "a2.txt", "a10.txt", ".hidden", "folder/b.py"):
        backend.write(f"/tmp/{name}", "first")
    assert backend.write("/tmp/a1.txt", "second").error is None
    assert box.files.read("/tmp/a1.txt") == "second"

    def found(pattern):
        return {match["path"] for match in backend.glob(pattern, "/tmp").matches}

    assert found("*") == {"/tmp/a1.txt", "/tmp/a2.txt", "/tmp/a10.txt", "/tmp/folder/b.py"}
    assert found("*.py") == {"/tmp/folder/b.py"}
    assert found(".*") == {"/tmp/.hidden"}
    assert found("a?.txt") == {"/tmp/a1.txt", "/tmp/a2.txt"}
    assert found("a[2-9].txt") == {"/tmp/a2.txt"}
