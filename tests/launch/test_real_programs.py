"""CPython's own tests, data science packages and build tools work behind every layer."""

import hashlib
import json
import os
import shutil
import subprocess
import tarfile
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
    "test_dh_params": "fails outside a sandbox too, with Debian's OpenSSL",
    "*UDPLITE*": "needs UDP-Lite sockets, which recent kernels lack outside a sandbox too",
}

CPYTHON_LONG_LIST = """test_subprocess test_signal test_threading test_multiprocessing_fork
    test_socket test_ssl test_io test_venv test_zipfile test_poll test_selectors test_fork1
    test_wait4 test_asyncio.test_subprocess test_asyncio.test_events test_asyncio.test_sendfile"""

PLOT = """
import sys
import matplotlib.pyplot as plt
import pandas as pd

sales = pd.read_csv("/data/sales.csv")
sales.plot(x="month", y="units")
plt.savefig("/out/sales.png")
print(sales.units.sum(), sys.prefix, pd.__file__.startswith(sys.prefix))
"""


def assert_cpythons_tests_pass(hutch, names, jobs):
    if hutch.outside(PYTHON, "-c", "import test.test_os").code != 0:
        pytest.skip("needs CPython's tests (Debian: libpython3-testsuite)")
    modules = names.split()
    ignored = [word for name in CPYTHON_LEFT_OUT for word in ("-i", name)]
    result = hutch.run("--cwd", "/tmp", PYTHON, "-m", "test", jobs, "-W", *ignored, *modules)
    assert f"All {len(modules)} tests OK" in result.out


@pytest.mark.slow
def test_cpythons_quick_list_passes(hutch):
    assert_cpythons_tests_pass(hutch, CPYTHON_QUICK_LIST, "-j2")


@pytest.mark.slow
@pytest.mark.once
def test_cpythons_long_list_passes(hutch):
    assert_cpythons_tests_pass(hutch, CPYTHON_LONG_LIST, "-j4")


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


def in_project(hutch, files, *command, path=(), **variables):
    """Runs a command with only the project granted. Nothing may come on standard error."""
    for name, content in files.items():
        hutch.write(f"project/{name}", content)
    env = {"PATH": ":".join([*map(str, path), "/usr/local/bin", "/usr/bin", "/bin"]), **variables}
    if not shutil.which(command[0], path=env["PATH"]):
        pytest.skip(f"needs {command[0]}")
    result = hutch.run("--rw", ".", "--", *command, cwd=hutch.mkdir("project"), env=env)
    output = result.out
    assert result.stderr == ""
    return output


def test_pytest_runs_from_the_active_venv(hutch, venv):
    files = {"test_it.py": "def test_it(tmp_path):\n    (tmp_path / 'file').write_text('text')"}
    assert "1 passed" in in_project(hutch, files, "python", "-m", "pytest", path=[venv / "bin"])


POOL = """
import multiprocessing

if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        with context.Pool(2) as pool:
            queue.put(sum(pool.map(abs, [-1, -2, -3])))
        print(queue.get())
"""


def test_multiprocessing_works_with_each_start_method(hutch):
    assert in_project(hutch, {"main.py": POOL}, "python3", "main.py").split() == ["6"] * 3


LEARN = """
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

model = HistGradientBoostingClassifier(max_iter=10)
print(cross_val_score(model, *load_iris(return_X_y=True), cv=2, n_jobs=2).mean())
"""


@pytest.mark.slow
def test_scikit_learn_trains_in_parallel(hutch, venv):
    pytest.importorskip("sklearn")
    score = in_project(hutch, {"main.py": LEARN}, "python", "main.py", path=[venv / "bin"])
    assert float(score) > 0.8


@pytest.mark.slow
def test_a_new_venv_installs_a_wheel_offline(hutch):
    files = {
        "answer.py": "print(42)",
        "answer-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: answer\nVersion: 1\n",
        "answer-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "answer-1.dist-info/RECORD": "",
    }
    script = """set -e; wheel=/tmp/answer-1-py3-none-any.whl
        python3 -m zipfile -c $wheel answer*; rm -r answer*
        python3 -m venv .venv; .venv/bin/pip install -q --no-index $wheel"""
    in_project(hutch, files, "sh", "-c", script)
    active = [hutch.folder / "project/.venv/bin"]
    assert in_project(hutch, {}, "python", "-m", "answer", path=active) == "42"


def test_make_builds_with_gcc(hutch):
    files = {
        "main.c": '#include <stdio.h>\nint main(void) { puts("built"); }\n',
        "Makefile": "CC = gcc\nrun: main\n\t./main\n",
    }
    assert in_project(hutch, files, "make", "-s", "-j2") == "built"


@pytest.fixture(scope="module")
def rustup(public_folder):
    """This machine's Rust, laid out as rustup does, where every caller can reach it."""
    if not shutil.which("rustup"):
        pytest.skip("needs rustup")
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    home = public_folder / "rustup"
    for part in ("bin", "lib"):
        copy = home / "toolchains/only" / part
        shutil.copytree(Path(sysroot, part), copy, symlinks=True, copy_function=link_or_copy)
    (home / "settings.toml").write_text('default_toolchain = "only"\n')
    (home / "bin").mkdir()
    shutil.copy(shutil.which("rustup"), home / "bin")
    (home / "bin/cargo").symlink_to("rustup")
    return home


def link_or_copy(source, copy):
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy(source, copy)


def download_crate(hutch):
    """Leaves in the caller's Cargo home what a download of the crate `answer` would."""
    manifest = hutch.write("answer-1.0.0/Cargo.toml", '[package]\nname="answer"\nversion="1.0.0"')
    hutch.write("answer-1.0.0/src/lib.rs", "pub const IT: u8 = 42;")
    registry = "index.crates.io-1949cf8c6b5b557f"
    crate = hutch.write(f".cargo/registry/cache/{registry}/answer-1.0.0.crate")
    with tarfile.open(crate, "w:gz") as archive:
        archive.add(manifest.parent, manifest.parent.name)
    checksum = hashlib.sha256(crate.read_bytes()).hexdigest()
    entry = {"name": "answer", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum}
    index = f".cargo/registry/index/{registry}"
    hutch.write(f"{index}/config.json", '{"dl": "http://localhost/"}')
    # Cargo's index cache: its version, the index's version, a tag, then each release.
    record = f"\3\2\0\0\0etag: 1\0{entry['vers']}\0{json.dumps(entry)}\0"
    hutch.write(f"{index}/.cache/an/sw/answer", record)


def test_cargo_builds_offline_from_the_callers_downloads(hutch, rustup):
    download_crate(hutch)
    files = {
        "Cargo.toml": '[package]\nname="app"\nedition="2021"\n[dependencies]\nanswer="1"',
        "src/main.rs": 'fn main() { println!("{}", answer::IT) }',
    }
    command = ("cargo", "build", "--offline", "--quiet")
    in_project(hutch, files, *command, path=[rustup / "bin"], RUSTUP_HOME=str(rustup))
    assert hutch.outside("project/target/debug/app").out == "42"


WORKERS = """
const { Worker, isMainThread, parentPort } = require("worker_threads");
if (isMainThread) for (const _ of [1, 2]) new Worker(__filename).on("message", console.log);
else parentPort.postMessage(42);
"""


def test_node_runs_workers(hutch):
    assert in_project(hutch, {"main.js": WORKERS}, "node", "main.js") == "42\n42"


JAVA = """
class Main {
    public static void main(String[] arguments) throws Exception {
        java.io.File.createTempFile("main", null);
        System.out.println(System.getProperty("user.home"));
    }
}
"""


@pytest.mark.slow
def test_java_compiles_and_knows_its_home(hutch):
    in_project(hutch, {"Main.java": JAVA}, "javac", "Main.java")
    assert in_project(hutch, {}, "java", "Main") == "/home/user"


def test_git_commits(hutch):
    in_project(hutch, {"file": "text"}, "git", "init", "-q", "-b", "main")
    in_project(hutch, {}, "git", "add", "file")
    author = ("-c", "user.name=A", "-c", "user.email=a@example.org")
    in_project(hutch, {}, "git", *author, "commit", "-m", "first")
    assert hutch.outside("git", "-C", "project", "show", "HEAD:file").out == "text"


def test_sqlite_keeps_a_write_ahead_log(hutch):
    create = "pragma journal_mode=wal; create table t(n); insert into t values (42)"
    assert in_project(hutch, {}, "sqlite3", "data.db", create) == "wal"
    assert in_project(hutch, {}, "sqlite3", "data.db", "select n from t") == "42"
