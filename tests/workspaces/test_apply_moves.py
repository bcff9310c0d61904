"""`apply` never takes the last copy of a file from the host: a move is applied or held back whole,
and what a partial apply displaces is kept."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import outer
from applying import Project, contents
from cell_users import as_caller
from live import ask, started
from policies import ANY_GRANT, held, policy

ALL_BUT_KEYS = 'allow if { input.action == "apply_change"; not endswith(input.path, ".pem") }'


@pytest.fixture
def project(hutch):
    files = {"a.txt": "only copy\n", "key.pem": "key\n", "lib/code": "code\n", "other": "old\n"}
    project = Project.of(hutch, files)
    project.on_host(
        "git init -q && mkdir -p .git/hooks && cd lib && ln -s code link && touch empty"
        " && git init -q --template= && git add ."
        " && git -c user.name=A -c user.email=a@b commit -qmx"
    )
    return project


@pytest.fixture
def rules(hutch):
    return policy(hutch, ANY_GRANT, ALL_BUT_KEYS)


def but_other(tree):
    return {path: entry for path, entry in tree.items() if path != "other"}


def backup(report):
    [note] = report["kept"]
    return Path(note["folder"], note["path"])


# What the sandbox does, and the paths that are chosen beside "other".
HALF_MOVES = {
    "repository": ("mv lib vendor", None),
    "repository, changed": ("mv lib vendor; git -C vendor config a.b c; rm vendor/code", None),
    "hook": ("mv a.txt .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit", None),
    "to a denied name": ("mv a.txt a.pem", None),
    "from a denied name": ("mv key.pem key.txt", None),
    "over a denied name": ("mv a.txt key.pem", None),
    "link": ("mv lib/link link.pem", None),
    "by way of /tmp": ("mv a.txt /tmp; mv /tmp/a.txt a.pem", None),
    "chain": ("mv a.txt a.pem; mkdir a.txt; mv lib/code a.txt/code", None),
    "new folder not chosen": ("mkdir new; mv a.txt new", ["a.txt"]),
    "old name not chosen": ("mv a.txt b.txt", ["b.txt"]),
}


@pytest.mark.parametrize("case", HALF_MOVES)
def test_a_move_is_held_back_whole(project, rules, case):
    script, chosen = HALF_MOVES[case]
    before = contents(project.path)
    seen = project.seen_after(f"echo new >other; {script}")
    report = project.apply(*rules, *(["other", *chosen] if chosen else []))
    assert project.paths(report["applied"]) == ["other"]
    assert any("is applied only whole" in note["reason"] for note in report["withheld"])
    assert but_other(contents(project.path)) == but_other(before)
    assert project.seen_after("true") == seen
    project.apply(".", *(path for path in seen if path not in before))
    assert contents(project.path) == seen


def test_other_moves_and_deletions_go_ahead(project, rules):
    project.run("mv a.txt b.txt; rm other; mv lib/code lib/code.pem; echo old >other.pem")
    report = project.apply(*rules)
    assert project.paths(report["applied"]) == ["a.txt", "b.txt", "other"]


def test_a_move_to_another_cow_folder_is_held_back_whole(hutch, project):
    second = hutch.mkdir("second")
    assert (
        hutch.sh(
            "mv project/a.txt second", *project.options, "--cow", second, "--cwd", hutch.folder
        ).code
        == 0
    )
    assert project.apply(project.path)["applied"] == []
    assert project.apply()["kept"] == []
    assert not (project.path / "a.txt").exists()
    assert (second / "a.txt").read_text() == "only copy\n"


@pytest.mark.parametrize("meanwhile", ["chmod +x b.txt", "echo more >>b.txt", "mv b.txt c.txt"])
def test_a_rename_waits_with_its_approved_new_name(hutch, project, meanwhile):
    rules = policy(
        hutch,
        ANY_GRANT,
        'allow if endswith(input.path, "/a.txt")',
        'ask if endswith(input.path, "/b.txt")',
    )
    options = (*rules, "--cow", project.path, "--cwd", project.path)
    with started(hutch, *options) as box, ThreadPoolExecutor() as pool:
        assert box.sh("mv a.txt b.txt").code == 0
        applying = pool.submit(ask, box, "apply")
        request = held(box)
        assert box.sh(meanwhile).code == 0
        hutch.call("approve", box.id, request["id"])
        assert applying.result()["applied"] == []
    assert (project.path / "a.txt").read_text() == "only copy\n"


EDITED_MOVE = "mv a.txt .git/hooks/pre-push; echo edit >>.git/hooks/pre-push; ln -sf x lib/link"


@pytest.mark.guest
@pytest.mark.parametrize("state", ["same disk", "another disk"])
def test_what_a_partial_apply_displaced_outlasts_the_workspace(hutch, project, state):
    project.run(f"{EDITED_MOVE}; echo new >other")
    applying = project
    if state == "another disk":
        applying = Project(outer.with_mount(hutch, project.path, project.path), project.path)
    result = applying.call()
    assert hutch.call("workspace", "discard", "w").code == 0
    [kept] = (hutch.folder / ".local/state/hutch/backups").iterdir()
    assert result.messages(f"kept {kept} (")
    assert not (project.path / "a.txt").exists()
    assert sorted(contents(kept)) == ["a.txt", "lib", "lib/link", "other"]
    assert [(kept / name).read_text() for name in ("a.txt", "other")] == ["only copy\n", "old\n"]
    assert os.readlink(kept / "lib/link") == "code"
    assert kept.stat().st_mode & 0o777 == 0o700


def test_a_live_sandbox_loses_nothing_when_it_closes(hutch, project):
    def test(box):
        assert box.run(f"{EDITED_MOVE}; mv lib vendor").ok
        [note] = box.apply().kept
        assert Path(note.folder, note.path, "a.txt").read_text() == "only copy\n"

    library = contents(project.path / "lib")
    as_caller(hutch, test, cow=project.path, cwd=project.path)
    assert contents(project.path / "lib") == library
    assert not (project.path / "vendor").exists()


def test_a_backup_is_made_only_by_a_partial_apply_and_lasts_30_days(hutch, project):
    made = []
    for days in 31, 29:
        project.run(f"echo {days} | tee a.txt other")
        made.append(backup(project.apply("other")))
    for path, days in zip(made, (31, 29), strict=True):
        os.utime(path, (0, time.time() - days * 86400))
    assert project.apply()["kept"] == []
    assert list(made[0].parent.iterdir()) == [made[1]]


def test_nothing_is_applied_if_no_backup_can_be_made(hutch, project):
    project.run(EDITED_MOVE)
    before = contents(project.path)
    blocker = hutch.write(".local/state/hutch/backups")
    project.call().assert_refused("keep a backup", blocker)
    assert contents(project.path) == before
    blocker.unlink()
    assert (backup(project.apply()) / "a.txt").exists()
