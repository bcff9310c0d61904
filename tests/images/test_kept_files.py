"""`--cow`, workspaces and `--home` in an image."""

import uuid

import pytest

from live import ask, started
from marks import rollback, snapshot


@pytest.fixture
def project(contained):
    contained.write("project/folder/inner", "inner\n")
    return contained.write("project/file", "old\n").parent


@pytest.fixture
def name():
    return f"kept-{uuid.uuid4().hex[:12]}"


def assert_all_callers(hutch, folder):
    owners = {(it.lstat().st_uid, it.lstat().st_gid) for it in folder.rglob("*")}
    assert owners == {(hutch.caller.uid, hutch.caller.gid)}


def test_a_workspace_keeps_roots_changes_until_they_are_applied(contained, busybox, project, name):
    options = "--image", busybox, "--cow", f"{project}:/app", "--workspace", name
    change = "set -e; cd /app; echo new > file; mv folder moved; touch added; stat -c %U added"
    assert contained.sh(change, *options).out == "root"
    assert (project / "file").read_text() == "old\n"
    assert contained.sh("cat /app/file /app/moved/inner", *options).out == "new\ninner"
    # It is the same workspace without the image.
    assert contained.sh("cat /app/file", *options[2:]).out == "new"
    assert contained.call("workspace", "apply", name).code == 0
    assert sorted(it.name for it in project.iterdir()) == ["added", "file", "moved"]
    assert_all_callers(contained, project)
    assert contained.call("workspace", "discard", name).code == 0


@pytest.mark.parametrize("is_named", [False, True])
def test_cow_and_the_root_go_back_together_and_are_applied(
    contained, busybox, project, name, is_named
):
    workspace = ["--workspace", name] * is_named
    with started(contained, "--image", busybox, "--cow", f"{project}:/srv/app", *workspace) as box:
        box.sh("echo saved | tee /note /srv/app/file")
        mark = snapshot(box)
        box.sh("rm -rf /note /srv /etc")
        assert rollback(box, mark)["warnings"] == []
        assert box.sh("cat /note /srv/app/file /srv/app/folder/inner").out == "saved\nsaved\ninner"
        assert [it["path"] for it in ask(box, "apply")["applied"]] == ["file"]
        assert box.sh("echo more >> /srv/app/file; cat /srv/app/file").out == "saved\nmore"
    assert (project / "file").read_text() == "saved\n"
    assert_all_callers(contained, project)


def test_a_rollback_says_that_a_grant_has_moved(contained, busybox, project):
    with started(contained, "--image", busybox, "--ro", f"{project}:/srv/app") as box:
        mark = snapshot(box)
        assert box.sh("mv /srv /moved").code == 0
        [warning] = rollback(box, mark)["warnings"]
        assert "/srv/app" in warning
        assert box.sh("cat /moved/app/file").out == "old"


def test_a_kept_home_is_roots_and_goes_back_with_the_root(contained, busybox, name):
    options = "--image", busybox, "--home", name
    assert contained.sh("cd; pwd; echo first > note; touch /gone", *options).out == "/root"
    with started(contained, *options) as box:
        mark = snapshot(box)
        assert box.sh("cat ~/note; ls /gone; rm ~/note; touch ~/new /new").out == "first"
        assert rollback(box, mark)["warnings"] == []
        assert box.sh("ls ~; ls /new; true").out == "note"
    # It is the same home without the image.
    assert contained.sh("cat ~/note", "--home", name).out == "first"
    assert contained.call("home", "discard", name).code == 0
    assert name not in contained.call("home", "list").out
