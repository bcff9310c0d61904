"""`apply` loses nothing when it is killed, when the disk fills, or when the host writes late.

strace injects the faults, at one modifying system call after the other.
"""

import itertools
import os
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from dataclasses import replace

import pytest

from applying import Project
from harness import PATIENCE_SECONDS, Caller

BEFORE = {"edited": "old", "gone/f": "old", "sub/becomes-folder": "old", "same": "old"}
WORK = (
    "printf new >edited; rm -r gone sub/becomes-folder; mkdir sub/becomes-folder;"
    "printf new >sub/becomes-folder/f; ln edited added; chmod 700 sub"
)
AFTER = {"edited": "new", "added": "new", "sub/becomes-folder/f": "new", "same": "old"}
MODIFYING = (
    "?rename,?renameat,renameat2,?mkdir,mkdirat,unlinkat,?unlink,linkat,symlinkat,mknodat,write,"
    "copy_file_range,ftruncate,fchmod,fchmodat,fchown,fchownat,utimensat,fsync,syncfs"
)


@pytest.fixture
def project(hutch):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    return prepared(hutch)


def prepared(hutch):
    for name in "project", ".local":
        shutil.rmtree(hutch.folder / name, ignore_errors=True)
    project = Project.of(hutch, BEFORE)
    project.run(WORK)
    return project


def traced(project, *options):
    log = project.hutch.reports / "calls"
    return Project(project.hutch.within("strace", "-o", log, *options), project.path)


def modifying_calls(project):
    """Applies, and lists each call that it took as a name and its number among its like."""
    traced(project, "-e", f"trace={MODIFYING}").apply()
    log = (project.hutch.reports / "calls").read_text()
    counts = Counter(re.findall(r"^(\w+)\(", log, re.MULTILINE))
    assert counts["renameat2"] >= 4
    return [(name, number + 1) for name, count in counts.items() for number in range(count)]


def interrupt(project, name, number, fault="signal=KILL"):
    return traced(
        project, "-e", f"trace={name}", "-e", f"inject={name}:{fault}:when={number}"
    ).call()


def assert_each_file_is_whole(project):
    visible = {path: text for path, text in project.texts().items() if ".hutch-" not in path}
    assert visible.items() <= BEFORE.items() | AFTER.items()
    assert visible.keys() >= BEFORE.keys() & AFTER.keys()
    assert visible.keys() & {"sub/becomes-folder", "sub/becomes-folder/f"}


def assert_next_call_finishes(project):
    assert project.apply()["kept"] == []
    assert project.texts() == AFTER
    assert not list(project.path.rglob(".hutch-*"))
    assert (project.path / "sub").stat().st_mode & 0o777 == 0o700
    assert project.pending() == ""


@pytest.mark.ordinary
@pytest.mark.parametrize("fault", ["signal=KILL", "error=ENOSPC"])
@pytest.mark.slow
def test_a_fault_at_any_step_loses_nothing(project, fault):
    for name, number in modifying_calls(project):
        print(name, number)
        project = prepared(project.hutch)
        result = interrupt(project, name, number, fault)
        if fault == "signal=KILL":
            assert result.code == -signal.SIGKILL
        elif result.code == 0:
            assert project.texts() == AFTER
        assert_each_file_is_whole(project)
        assert_next_call_finishes(project)


@pytest.mark.guest
def test_the_next_run_undoes_half_an_apply(project):
    interrupt(project, "renameat2", 3)
    assert project.texts()["edited"] == "new"
    assert project.run("cat edited sub/becomes-folder/f") == "newnew"
    assert project.texts() == BEFORE
    assert_next_call_finishes(project)


def test_discarding_undoes_half_an_apply(project):
    interrupt(project, "renameat2", 3)
    assert project.texts()["edited"] == "new"
    assert project.hutch.call("workspace", "discard", "w").code == 0
    assert project.texts() == BEFORE


@pytest.mark.ordinary
def test_a_recovery_can_be_killed_too(project):
    for name in "renameat2", "unlinkat":
        for number in 1, 2, 3:
            project = prepared(project.hutch)
            interrupt(project, "renameat2", 4)
            assert interrupt(project, name, number).code == -signal.SIGKILL
            assert_each_file_is_whole(project)
            assert_next_call_finishes(project)


def test_an_edit_to_a_half_applied_file_outlasts_the_recovery(project):
    interrupt(project, "renameat2", 3)
    project.on_host("printf ', and mine' >>edited")
    result = project.call()
    assert project.texts()["edited"] == "new, and mine"
    [kept] = project.path.glob("edited.hutch-kept-*")
    assert kept.read_text() == "old"
    assert result.messages(str(kept))


@pytest.mark.parametrize("path", ["edited", "added", "gone/late"])
def test_a_write_at_the_last_moment_is_a_conflict(project, path):
    hutch = project.hutch
    stop = ("-e", "trace=renameat2", "-e", "inject=renameat2:signal=STOP:error=EINTR:when=1")
    script = "echo $$; exec hutch workspace apply w"
    log = hutch.reports / "stopped"
    with subprocess.Popen(
        ["strace", "-o", log, *stop, "/bin/sh", "-c", script],
        env={"PATH": f"{hutch.binary.parent}:/usr/bin:/bin", "HOME": str(hutch.folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **hutch.caller.popen_options(),
    ) as process:
        pid = int(process.stdout.readline())
        deadline = time.monotonic() + PATIENCE_SECONDS
        while "stopped by SIGSTOP" not in log.read_text():
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.01)
        project.on_host(f"printf late >{path}")
        os.kill(pid, signal.SIGCONT)
        _, errors = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == 125
    assert f"conflict: {project.path / path.split('/')[0]}" in errors
    assert project.texts() == {**BEFORE, path: "late"}


@pytest.mark.root
def test_a_full_disk_changes_nothing(hutch):
    script = """
        set -e
        mount -t tmpfs -o size=1M tmpfs small; cd small
        echo old >a; head -c 700K /dev/zero >ballast
        hutch run --cow . --workspace w -- sh -c 'echo new >a; head -c 600K /dev/urandom >big'
        hutch workspace apply w || echo $? $(ls -A) $(cat a)
        rm ballast
        hutch workspace apply w >/dev/null
        echo $(ls -A) $(cat a) $(wc -c <big)
    """
    hutch.mkdir("small")
    result = hutch.outside("unshare", "--mount", "/bin/sh", "-c", script)
    assert result.out.splitlines() == ["125 a ballast old", "a big new 614400"]
    assert result.messages("no space left")


def test_a_launch_that_failed_on_a_full_state_disk_is_no_crash(hutch):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    script = """
        set -e
        export XDG_STATE_HOME=$PWD/small; cd project
        hutch run --cow . --workspace w -- sh -c 'echo new >a'
        cat /dev/zero >../small/ballast || true
        hutch run --cow . --workspace w -- true || echo $?
        rm ../small/ballast
        hutch workspace apply w
        cat a
    """
    hutch.write("project/a", "old")
    small, caller = hutch.mkdir("small"), hutch.caller
    mount = f'mount -t tmpfs -o size=1M,uid={caller.uid} tmpfs {small} && exec "$@"'
    user = (f"--reuid={caller.uid}", f"--regid={caller.gid}", "--clear-groups")
    wrapper = ("unshare", "--mount", "sh", "-c", mount, "sh", "setpriv", *user)
    result = replace(hutch, caller=Caller(0, 0), wrapper=wrapper).outside("sh", "-c", script)
    assert result.out.splitlines() == ["125", "applied 1 change", "new"]


@pytest.mark.ordinary
@pytest.mark.slow
def test_a_partial_apply_that_is_killed_is_undone_or_has_its_backup(project):
    """The only other copy of "edited" is in a change that is not chosen."""
    chosen = ("edited", "gone", "sub", "added")
    state = project.hutch.folder / ".local/state/hutch"
    outcomes = set()
    for name in "linkat", "renameat2", "?renameat", "unlinkat":
        for number in itertools.count(1):
            project = prepared(project.hutch)
            project.run("printf 'old, edited' >moved")
            killer = traced(project, "-e", f"inject={name}:signal=KILL:when={number}")
            if killer.call(*chosen).code == 0:
                break
            told = project.hutch.call("workspace", "discard", "w").stderr
            backups = list(state.glob("backups/*"))
            outcomes.add((bool(backups), "backups" in told))
            assert project.texts() == (AFTER if backups else BEFORE)
            for path in BEFORE.keys() - {"same"} if backups else ():
                assert (backups[0] / path).read_text() == "old"
    assert outcomes >= {(False, False), (True, True)}
