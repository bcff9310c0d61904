"""The `hutch` fixture, which runs a test once for each kind of caller, and the rule on skips.

The markers in pytest.ini narrow the callers. Where a test has two, root's turn is `slow`.
$HUTCH names the binary, and $HUTCH_TEST_DIR the place for the tests' files, which must allow
idmapped mounts if root runs them.
"""

import errno
import functools
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import uuid
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TypeVar

import pytest

import host
import images
from api_server import KEY
from harness import PYTHON, Caller, Hutch
from hutchbox import Sandbox
from in_image import InImage, with_python
from lab import Lab, missing_programs, opened

CHECKOUT = Path(__file__).resolve().parent.parent

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)


@functools.cache
def ordinary_caller() -> Caller:
    if os.geteuid() != 0:
        return Caller(os.geteuid(), os.getegid())
    taken = {user.pw_uid for user in pwd.getpwall()}
    uid = next(uid for uid in itertools.count(43210) if uid not in taken and claim(uid))
    return Caller(uid, uid)


def claim(uid: int) -> bool:
    """Keeps a uid for this process, so that lanes share no sandbox names and no task count."""
    with socket.socket(socket.AF_UNIX) as holder:
        try:
            holder.bind(f"\0sandbox-tests/{uid}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        holder.detach()
    return True


def pytest_configure() -> None:
    # A shell starts a background job with these ignored, which hutch would inherit.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    # So does nohup with this one. A handler still shields us, and is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "caller" not in metafunc.fixturenames:
        return
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    own = Caller(os.geteuid(), os.getegid())
    if marks & {"ordinary", "no_cgroup"}:
        callers = [ordinary_caller()]
    elif marks & {"root", "cgroup", "once"} or own.uid != 0:
        callers = [own]
    else:
        callers = [own, ordinary_caller()]
    slow = [pytest.mark.slow] if len(callers) > 1 else []
    turns = [pytest.param(it, id=it.name, marks=slow if it == own else []) for it in callers]
    metafunc.parametrize("caller", turns)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return fail_if_skipped_in_ci((yield))


def fail_if_skipped_in_ci(report: Report) -> Report:
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def public_folder() -> Iterator[Path]:
    """A folder that every caller can reach, gone after the last test."""
    os.umask(0o022)
    parent = os.environ.get("HUTCH_TEST_DIR", "/var/tmp")
    # The root of the last sandbox in an image may still be on its way out.
    with tempfile.TemporaryDirectory(
        prefix="sandbox-tests-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder).resolve()
        if os.geteuid() != 0:
            # Only a user namespace can remove what an image's users own.
            remove = ["unshare", "--map-root-user", "--map-auto", "rm", "-rf", folder]
            subprocess.run(remove, stderr=subprocess.DEVNULL)


@pytest.fixture(scope="session")
def binary(public_folder: Path) -> Path:
    """A copy of the binary under test."""
    if "HUTCH" in os.environ:
        built = Path(os.environ["HUTCH"])
    else:
        target = subprocess.check_output(["rustc", "--print", "host-tuple"], text=True).strip()
        built = CHECKOUT / "target" / target / "release" / "hutch"
    if not built.is_file():
        pytest.exit(f"{built} is missing: run `cargo build --release`, or set $HUTCH", 1)
    copy = public_folder / "bin" / "hutch"
    copy.parent.mkdir()
    for name in ("hutch", "hutch-services", "hutch-relay"):
        shutil.copyfile(built.with_name(name), copy.with_name(name))
        copy.with_name(name).chmod(0o755)
    return copy


@pytest.fixture(scope="session")
def venv(public_folder: Path) -> Path:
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


@pytest.fixture
def hutch(
    request: pytest.FixtureRequest, caller: Caller, binary: Path, public_folder: Path
) -> Hutch:
    marked = request.node.get_closest_marker
    if marked("root") and caller.uid != 0:
        pytest.skip("needs root")
    base = Path(tempfile.mkdtemp(dir=public_folder))
    # Open to all, so that it is never the host's permissions that make a denial test pass.
    base.chmod(0o755)
    hutch = Hutch(binary, caller, folder=base / "caller", reports=base / "reports")
    hutch.mkdir(hutch.folder)
    hutch.mkdir(hutch.reports)
    if marked("cgroup") and not gets_cgroup(hutch):
        pytest.skip("needs a caller who can make cgroups")
    if marked("no_cgroup") and gets_cgroup(hutch):
        pytest.skip("needs a caller who can make no cgroup")
    return hutch


@pytest.fixture
def sdk(binary: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Points the Python package at the binary under test."""
    monkeypatch.setenv("HUTCH", str(binary))


@pytest.fixture
def box(sdk: None) -> Iterator[Sandbox]:
    with Sandbox(quiet=True) as box:
        yield box


@pytest.fixture
def bare_box(sdk: None) -> Iterator[Sandbox]:
    """Its /tmp starts empty. That of `box` holds this Python's venv, if the checkout lies there."""
    with Sandbox(python=PYTHON, quiet=True) as box:
        yield box


@pytest.fixture
def orphans() -> Iterator[None]:
    """Lets `host.survivors` see the processes that outlive their parents."""
    with host.adopting_orphans():
        yield


def gets_cgroup(hutch: Hutch) -> bool:
    result = hutch.run("/bin/true")
    assert result.code == 0, result
    return result.report["enforced"]["cgroup"] is not None


@pytest.fixture(scope="module")
def shared_lab(public_folder: Path) -> Iterator[Lab]:
    """One for each file, so that its servers are gone before other tests count processes."""
    if missing := missing_programs():
        pytest.skip(f"needs {', '.join(missing)}")
    with opened(public_folder / f"lab-{uuid.uuid4().hex[:8]}") as lab:
        yield lab


@pytest.fixture
def lab(shared_lab: Lab) -> Lab:
    """The test network, whose servers have seen nothing yet."""
    shared_lab.forget()
    return shared_lab


@pytest.fixture
def online(hutch: Hutch, lab: Lab) -> Hutch:
    """`hutch`, for a caller inside the lab who trusts its authority."""
    return lab.admit(hutch)


@pytest.fixture(scope="module")
def api(shared_lab: Lab) -> Iterator[None]:
    with shared_lab.with_api():
        yield


@pytest.fixture
def keyed(online: Hutch, api: None) -> Hutch:
    """`online`, for a caller whose variable KEY opens the lab's API."""
    return online.with_variables(KEY=KEY)


@pytest.fixture
def contained(hutch: Hutch, public_folder: Path) -> Iterator[Hutch]:
    """`hutch`, for a caller with subordinate ids and a store that the other tests share."""
    store = hutch.mkdir(public_folder / f"state-{hutch.caller.name}")
    with images.subordinate_ids(hutch.caller, hutch.reports):
        yield hutch.within("env", f"XDG_STATE_HOME={store}")


@pytest.fixture
def visitor(contained: Hutch, lab: Lab) -> Iterator[Hutch]:
    """`contained` inside the lab, which has a mount namespace of its own."""
    names = [it for it in ("passwd", "subuid", "subgid") if (contained.reports / it).exists()]
    for name in names:
        lab.run("mount", "--bind", str(contained.reports / name), f"/etc/{name}")
    yield lab.admit(contained, trusting=False)
    for name in names:
        lab.run("umount", "--lazy", f"/etc/{name}")


@pytest.fixture
def in_image(contained: Hutch, public_folder: Path) -> InImage:
    """`contained`, with each run in a small image where `python` and `attempt` work."""
    return InImage(**vars(contained), image=with_python(public_folder))


@pytest.fixture(scope="session")
def busybox(public_folder: Path) -> str:
    """The name of a tiny image."""
    return images.layout(public_folder / "busybox", [images.busybox_layer()], Cmd=["sh"])


@pytest.fixture(scope="session")
def debian() -> str:
    """The name of an image with apt and Python. A test that takes it is `slow`."""
    if not shutil.which("mmdebstrap"):
        pytest.skip("needs mmdebstrap")
    return f"oci:{images.debian()}/image:latest"
