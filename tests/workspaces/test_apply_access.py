"""`apply` lets nobody use a file or a folder who could not before. Other users try it out."""

import os
import struct
import subprocess

import pytest

from applying import Project
from harness import PYTHON, Caller, Hutch
from live import ask, started

GUEST, TEAM = 5551, 5552
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


def acl(guest, group, other):
    """The owner may do all, and the mask takes nothing away."""
    entries = [
        (1, 7, -1),
        (2, guest, GUEST),
        (4, group, -1),
        (16, guest | group, -1),
        (32, other, -1),
    ]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def rights(project, path):
    """What a user whom an ACL names, one in each group and a stranger may do."""
    script = "import os, sys; print(*(os.access(sys.argv[1], mode) for mode in (os.R_OK, os.W_OK)))"
    users = {"guest": (GUEST, 1), "peer": (2, project.hutch.caller.gid), "team": (2, TEAM)}
    found = set()
    for name, (user, group) in {**users, "stranger": (2, 1)}.items():
        command = [PYTHON, "-ISc", script, project.path / path]
        said = subprocess.check_output(command, user=user, group=group, extra_groups=[]).split()
        found |= {f"{name} {right}" for right, it in zip("rw", said, strict=True) if it == b"True"}
    return found


@pytest.fixture
def project(hutch):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    project = Project.of(hutch, {"shared": "a", "barred": "a", "folder/f": "a"})
    os.setxattr(project.path / "shared", ACCESS, acl(guest=6, group=0, other=0))
    os.setxattr(project.path / "barred", ACCESS, acl(guest=0, group=4, other=4))
    os.setxattr(project.path / "folder", ACCESS, acl(guest=7, group=0, other=0))
    return project


# Replaces a file as an editor does, by one of the same mode.
SAVE = "save() { mode=$(stat -c %a $1); rm -f $1; echo new >$1; chmod $mode $1; };"
CHANGES = {
    "replaced": ("save shared", "shared", "shared"),
    "replaced, with a user barred": ("save barred", "barred", "barred"),
    "moved": ("cp -p shared new || chmod 760 new; rm shared", "shared", "new"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_an_entry_keeps_its_acl(project, case):
    script, old, new = CHANGES[case]
    before = rights(project, old)
    project.run(SAVE + script)
    assert project.apply()["withheld"] == []
    assert rights(project, new) == before != set()


@pytest.mark.parametrize("case", CHANGES)
def test_a_live_apply_keeps_it_too(hutch, project, case):
    script, old, new = CHANGES[case]
    before = rights(project, old)
    with started(hutch, "--cow", project.path, "--cwd", project.path) as box:
        assert box.sh(SAVE + script).code == 0
        report = ask(box, "apply")
    assert new in project.paths(report["applied"])
    assert (rights(project, new), report["withheld"]) == (before, [])


@pytest.mark.ordinary
def test_an_acl_outlasts_moves_and_a_rollback(hutch, project):
    project.run("mv shared new; echo more >>new; mv folder moved")
    for job in "snapshot", "rollback":
        assert hutch.call("workspace", job, "w", "t").out == ""
    project.apply()
    assert rights(project, "new") == rights(project, "moved") == {"guest r", "guest w"}


def test_only_a_new_file_takes_its_folders_default_acl(project):
    os.setxattr(project.path, DEFAULT, acl(guest=6, group=4, other=0))
    project.hutch.write("project/plain", "a", 0o640)
    os.removexattr(project.path / "plain", ACCESS)
    project.run(SAVE + "save plain; echo new >new; chmod 640 new")
    project.apply()
    assert (rights(project, "plain"), rights(project, "new")) == ({"peer r"}, {"guest r", "peer r"})


@pytest.mark.ordinary
@pytest.mark.parametrize("is_member", [True, False])
def test_a_replaced_file_opens_to_no_other_group(hutch, project, is_member):
    teams = hutch.write("project/teams", "a", 0o664)
    os.chown(teams, -1, TEAM)
    before = rights(project, "teams")
    project.run(SAVE + "save teams")
    caller = hutch.caller
    user = (
        f"--reuid={caller.uid}",
        f"--regid={caller.gid}",
        f"--groups={TEAM if is_member else 1}",
    )
    member = Hutch(hutch.binary, Caller(0, 0), hutch.folder, hutch.reports, ("setpriv", *user))
    withheld = Project(member, project.path).apply()["withheld"]
    lost = set() if is_member else {"team w"}
    assert rights(project, "teams") == before - lost
    assert project.paths(withheld) == (["teams"] if lost else [])
