"""Random edits, snapshots and rollbacks leave a workspace equal to a plain folder that got them,
and partial applies lose nothing that such a folder keeps.

$HUTCH_TEST_SEEDS sets the number of seeds.
"""

import base64
import json
import os
import random
from pathlib import Path

import pytest

import random_edits
from policies import policy
from random_edits import describe

EDITOR = Path(random_edits.__file__).read_text()
ROUNDS = 7
SEEDS = range(int(os.environ.get("HUTCH_TEST_SEEDS", "2")))


def edit(hutch, folder, arguments, *options):
    command = ["/usr/bin/python3", "-ISc", EDITOR, *arguments]
    return json.loads(hutch.run(*options, "--", *command, cwd=folder).out)


def copy(hutch, original, name):
    assert hutch.outside("cp", "-a", original, name).out == ""
    return hutch.folder / name


def as_git_sees(tree):
    return {
        path: (kind, mode & 0o100, contents)
        for path, (kind, mode, contents) in tree.items()
        if kind != "folder"
    }


def check_json(hutch, before, after):
    listed = json.loads(hutch.call("workspace", "diff", "w", "--json").out)
    found = {}
    for change in listed:
        path = change["path"]
        if "path_base64" in change:
            path = base64.b64decode(change["path_base64"]).decode(errors="surrogateescape")
        sides = (change["before"], change["after"])
        found[path] = [side and [side["kind"], side["mode"]] for side in sides]
    assert len(found) == len(listed)
    assert found == {
        path: [tree[path][:2] if path in tree else None for tree in (before, after)]
        for path in before | after
        if before.get(path) != after.get(path)
    }


def check_patch(hutch, project, name, expected):
    patched = copy(hutch, project, name)
    script = "hutch workspace diff w --patch >../patch && git apply --allow-empty ../patch"
    assert hutch.outside("sh", "-c", script, cwd=patched, env={"GIT_DIR": "/nonexistent"}).out == ""
    assert as_git_sees(describe(patched)) == as_git_sees(expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_workspace_follows_a_plain_folder(hutch, seed):
    choose = random.Random(seed)
    project = hutch.mkdir("project")
    original = edit(hutch, project, [seed, 40, "grow"], "--rw", project)["tree"]
    model, marks = copy(hutch, project, "model"), {}

    for turn in range(ROUNDS):
        arguments = [f"{seed}.{turn}", 20, "change"]
        # The model's edits run in a sandbox too, so that modes bind root there as well.
        expected = edit(hutch, model, arguments, "--rw", model)
        assert edit(hutch, project, arguments, "--cow", project, "--workspace", "w") == expected
        if turn == 0 or choose.random() < 0.5:
            assert hutch.call("workspace", "snapshot", "w", f"t{turn}").out == ""
            marks[f"t{turn}"] = copy(hutch, model, f"mark{turn}")
        if turn == ROUNDS // 2 or choose.random() < 0.3:
            tag = choose.choice(list(marks))
            assert hutch.call("workspace", "rollback", "w", tag).out == ""
            model = copy(hutch, marks[tag], f"model{turn}")
        check_json(hutch, original, describe(model))
        check_patch(hutch, project, f"patched{turn}", describe(model))

    assert describe(project) == original != describe(model)
    assert hutch.call("workspace", "apply", "w").code == 0
    assert describe(project) == describe(model)


def held(tree):
    return {(kind, contents) for kind, _, contents in tree.values() if kind != "folder"}


def stamp(path):
    """What a rename keeps, and an edit does not."""
    status = path.lstat()
    return status.st_ino, status.st_mtime_ns


def apply_a_part(hutch, project, changed, choose):
    """Returns the report, and a test for the paths that must stay as they are."""
    chosen = choose.sample(changed, choose.randint(0, min(len(changed), 8)))
    denied = choose.sample(["a", "b", "c.txt", "lib", ".hidden"], choose.randrange(3))
    rule = f"allow if not regex.match(`/({'|'.join(denied)})$`, input.path)"
    rules = policy(hutch, rule) if denied else ()
    paths = [project / path for path in chosen]
    report = json.loads(hutch.call("workspace", "apply", "w", "--json", *rules, *paths).out)

    def must_stay(path):
        way = [
            it for it in chosen if Path(it).is_relative_to(path) or Path(path).is_relative_to(it)
        ]
        return Path(path).name in denied or (chosen and not way)

    return report, must_stay


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_partial_applies_lose_nothing_that_the_plain_folder_keeps(hutch, seed):
    choose = random.Random(seed)
    project = hutch.mkdir("project")
    edit(hutch, project, [seed, 40, "grow"], "--rw", project)
    # No guard looks into a folder of dependencies, so the model is a plain folder there.
    plain = hutch.mkdir("plain/node_modules")
    model, cow = copy(hutch, project, plain / "model"), ("--cow", project, "--workspace", "w")

    for turn in range(ROUNDS):
        before = describe(project)
        in_step = [path for path, entry in describe(model).items() if before.get(path) == entry]
        stamps = {path: stamp(model / path) for path in in_step}
        arguments = [f"{seed}.{turn}", 12, "move"]
        expected = edit(hutch, model, arguments, "--rw", plain.parent)
        assert edit(hutch, project, arguments, *cow) == expected
        wanted = expected["tree"]
        changed = sorted(path for path in before | wanted if before.get(path) != wanted.get(path))
        report, must_stay = apply_a_part(hutch, project, changed, choose)

        after = describe(project)
        for path in before | after:
            allowed = [before] if must_stay(path) else [before, wanted]
            assert after.get(path) in [tree.get(path) for tree in allowed]
        unedited = {stamp(model / path) for path in wanted}
        moved = {it: before[it] for it in stamps if it not in wanted and stamps[it] in unedited}
        assert held(moved) & held(wanted) <= held(after)
        # A move with an edit has left the model no equal copy, so all that was displaced counts.
        backups = [describe(Path(it["folder"], it["path"])) for it in report["kept"]]
        kept = held(before) if after != wanted else held(before) & held(wanted)
        assert kept <= held(after).union(*map(held, backups))

        if choose.random() < 0.4:
            assert hutch.call("workspace", "discard", "w").out == ""
            model = copy(hutch, project, plain / f"model{turn}")

    wanted = describe(model)
    assert edit(hutch, project, [seed, 0, "move"], *cow)["tree"] == wanted
    before = describe(project)
    named = [project / path for path in before | wanted if before.get(path) != wanted.get(path)]
    assert hutch.call("workspace", "apply", "w", *named).code == 0
    assert describe(project) == wanted
