"""`cow` folders from Python: they roll back with the variables, and are reviewed and applied."""

import asyncio
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from cell_users import as_caller, value
from hutchbox import AsyncSandbox, ConflictError, Pool, Sandbox, SandboxError

EDITS = "echo new > a; rm b; ln -s a link"


@pytest.fixture
def project(sdk, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder = tmp_path / "project"
    folder.mkdir()
    for name in "ab":
        (folder / name).write_text("old\n")
    return folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("workspace", [None, "kept"])
def test_a_cow_folder_rolls_back_with_the_variables(hutch, workspace):
    folder = hutch.write("project/a", "host").parent

    def test(box):
        value(box, "import os; x = 1; open('b', 'w').write('one')")
        value(box, "a, b = open('a', 'rb', 0), open('b', 'rb', 0); a.read(1), b.read(1)")
        first = box.snapshot()
        value(box, "x = 2; a.close(); os.remove('a'); open('b', 'w').write('two')")
        second = box.snapshot()
        for _ in range(2):
            box.rollback(first)
            assert value(box, "x, a.read(), b.read()") == "(1, b'ost', b'ne')"
            value(box, "open('c', 'w').close()")
            assert box.run("ls").stdout.split() == ["a", "b", "c"]
            box.rollback(second)
            assert value(box, "x, os.listdir(), b.read()") == "(2, ['b'], b'wo')"

    as_caller(hutch, test, cow=folder, cwd=folder, workspace=workspace)
    assert contents(folder) == {"a": "host"}


def test_a_diff_lists_the_changes_and_its_patch_makes_them(project):
    with Sandbox(cow=project, cwd=project) as box:
        assert box.diff() == ([], "", [])
        assert box.run(EDITS + r"; printf 'caf\xe9\r\n' > $'\xff'").ok
        changes, patch, _ = box.diff()
        assert box.diff(patch=False) == (changes, "", [])
        with pytest.raises(SandboxError, match="max_bytes=10; raise that"):
            box.diff(max_bytes=10)
    odd = os.fsdecode(b"\xff")
    found = {it.path: it for it in changes}
    verbs = {"a": "modified", "b": "deleted", "link": "added", odd: "added"}
    assert {path: it.change for path, it in found.items()} == verbs
    assert (found["link"].folder, found["link"].after.link_target) == (str(project), "a")
    assert (found["b"].before.size, found["b"].after) == (4, None)
    data = patch.encode(errors="surrogateescape")
    subprocess.run(["git", "apply"], input=data, cwd=project, check=True)
    assert (project / odd).read_bytes() == b"caf\xe9\r\n"
    (project / odd).unlink()
    assert contents(project) == {"a": "new\n", "link": "new\n"}


def test_apply_writes_what_is_chosen_and_withholds_hooks(project):
    subprocess.run(["git", "init", "-q", project], check=True)
    with Sandbox(cow=project, cwd=project) as box:
        assert box.run(f"{EDITS}; mkdir -p .git/hooks; echo x > .git/hooks/pre-commit").ok
        assert box.apply([]).applied == []
        assert contents(project) == {"a": "old\n", "b": "old\n"}
        assert [it.path for it in box.apply("a").applied] == ["a"]
        box.apply(it for it in box.diff().changes if it.change == "deleted")
        assert contents(project) == {"a": "new\n"}
        rest = box.apply()
    assert [it.path for it in rest.applied] == ["link"]
    assert ".git/hooks/pre-commit" in [it.path for it in rest.withheld]
    assert not (project / ".git/hooks/pre-commit").exists()


def test_a_change_from_the_diff_does_not_name_a_hook(project):
    subprocess.run(["git", "init", "-q", project], check=True)
    hook = ".git/hooks/pre-commit"
    with Sandbox(cow=project, cwd=project) as box:
        assert box.run(f"{EDITS}; mkdir -p .git/hooks; echo x > {hook}").ok
        done = box.apply(box.diff().changes)
        assert contents(project) == {"a": "new\n", "link": "new\n"}
        assert [it.path for it in done.withheld] == [hook]
        assert not (project / hook).exists()
        box.apply(hook)
    assert (project / hook).read_text() == "x\n"


def test_a_folder_does_not_bring_a_change_that_was_filtered_out(project):
    (project / "old").mkdir(0o755)
    (project / "old/keep").touch()
    with Sandbox(cow=project, cwd=project) as box:
        assert box.run("chmod 700 old; rm old/keep; mkdir new; touch new/x").ok
        changes = box.diff().changes
        with pytest.raises(SandboxError, match=r"'old' would bring the one to 'old/keep'"):
            box.apply(it for it in changes if it.change != "deleted")
        done = box.apply(it for it in changes if it.change == "added")
    assert [it.path for it in done.applied] == ["new", "new/x"]
    assert (project / "old/keep").exists()


def test_an_apply_may_list_more_than_fits_a_message(project):
    with Sandbox(cow=project, cwd=project) as box:
        value(box, "import os; deep = ('\\1' * 250 + '/') * 14; os.makedirs(deep)")
        value(box, "for n in range(210): open(f'{deep}{n}', 'w').close()")
        with pytest.raises(SandboxError, match=r"nothing was applied.*name their folders"):
            box.apply(box.diff(patch=False).changes)
        assert len(box.apply().applied) == 14 + 210


def test_cells_go_on_after_an_apply_and_marks_do_not(project):
    with Sandbox(cow=project, cwd=project) as box:
        for n in range(2):
            value(box, f"open('a', 'w').write('{n}')")
            assert box.files.read("a") == str(n)
            mark = box.snapshot()
            box.apply()
            assert (project / "a").read_text() == str(n)
            with pytest.raises(SandboxError, match="an apply has since changed"):
                box.rollback(mark)


def test_a_conflict_is_raised_and_nothing_is_applied(project):
    with Sandbox(cow=project, cwd=project) as box:
        assert box.run(EDITS).ok
        (project / "a").write_text("the owner's")
        with pytest.raises(ConflictError, match="'a'") as raised:
            box.apply()
    assert [it.path for it in raised.value.conflicts] == ["a"]
    assert contents(project) == {"a": "the owner's", "b": "old\n"}


def test_a_workspace_carries_changes_to_the_next_sandbox(project):
    options = {"cow": project, "cwd": project, "workspace": "try"}
    with Sandbox(**options) as box:
        assert box.run("echo new > a").ok

    async def go_on():
        async with AsyncSandbox(**options) as box:
            assert "+new" in (await box.diff()).patch
            await box.apply()

    asyncio.run(go_on())
    assert (project / "a").read_text() == "new\n"
    with pytest.raises(SandboxError, match="a pool can't have one"):
        Pool(**options)


def test_each_job_of_a_pool_has_changes_of_its_own(project):
    with Pool(size=1, cow=project, cwd=project) as pool:
        for name in "xy":
            with pool.sandbox() as box:
                box.files.write(name, "")
                assert [it.path for it in box.diff().changes] == [name]


def test_a_sandbox_without_a_cow_folder_has_nothing_to_review(box):
    for call in (box.diff, box.apply):
        with pytest.raises(SandboxError, match="cow"):
            call()


def test_an_apply_waits_for_the_cell_that_is_writing(project):
    code = """import time\nwith open('a', 'w', 1) as file:
        print('half', file=file); print(); time.sleep(0.3); print('rest', file=file)"""
    with Sandbox(cow=project, cwd=project, quiet=True) as box, ThreadPoolExecutor() as threads:
        applies = []
        box.run_python(code, on_stdout=lambda _: applies.append(threads.submit(box.apply)))
        assert applies[0].result().applied
    assert (project / "a").read_text() == "half\nrest\n"
