"""`hutch workspace apply` writes what a sandbox did to the host, and nothing else."""

import json
import os
import stat

import pytest

import outer
from applying import Project, contents


@pytest.fixture
def project(hutch):
    return Project.of(hutch, {"a": "a", "b": "b", "docs/c": "c", "docs/d": "d"})


@pytest.fixture
def repository(hutch):
    files = {
        "main.c": "int main(void) { return 1; }\n",
        "lib/notes.txt": "notes\n",
        "Makefile": "prog: main.c\n\tcc -o prog main.c\n",
    }
    project = Project.of(hutch, files)
    project.on_host(
        "git init -q && git config user.name A && git config user.email a@example.org"
        " && git add . && git commit -qm first"
    )
    return project


def test_work_on_a_repository_reaches_the_host_only_when_applied(repository):
    before = contents(repository.path)
    seen = repository.seen_after(
        "sed -i s/1/0/ main.c && git mv lib/notes.txt README && git commit -qam second && make -s"
    )
    assert contents(repository.path) == before != seen
    assert repository.apply()["withheld"] == []
    assert contents(repository.path) == seen
    assert repository.on_host("git fsck && ./prog && git log --format=%s") == "second\nfirst"
    assert repository.pending() == ""


def test_deleting_everything_reaches_the_host_only_when_applied(repository):
    before = contents(repository.path)
    guarded = Project(outer.with_read_only_host(repository.hutch), repository.path)
    assert guarded.seen_after("git commit -qm more --allow-empty && rm -rf ./* .git") == {}
    assert contents(repository.path) == before
    guarded.apply()
    assert contents(repository.path) == {}


@pytest.mark.guest
def test_every_kind_of_change_is_applied_as_the_sandbox_saw_it(project):
    project.on_host("mkdir -p old/deep kept && echo x >old/deep/x")
    seen = project.seen_after(
        "echo 1 >>a; ln a a2; rm b; mkdir -p b/sub; echo 2 >b/sub/f; rm -r docs; echo 3 >docs;"
        "rm -r old; mkdir old; mkfifo old/pipe; ln -s /etc/passwd link; chmod 700 kept;"
        "echo 4 >\"$(printf 'odd\\377\\nname')\"; truncate -s 2M holes; echo end >>holes;"
        "touch -d @1000000000 holes b/sub; chmod 500 b"
    )
    project.apply()
    assert contents(project.path) == seen
    assert (project.path / "a").samefile(project.path / "a2")
    holes = (project.path / "holes").stat()
    assert holes.st_blocks < 200
    assert holes.st_mtime == (project.path / "b/sub").stat().st_mtime == 1000000000
    assert project.pending() == ""
    (project.path / "b").chmod(0o700)


def test_locked_and_very_deep_entries_are_applied(project):
    project.run(
        'python3 -c \'import os\nfor _ in range(60): os.mkdir("n" * 99); os.chdir("n" * 99)\n'
        'open("f", "w").write("deep")\'; mkdir locked; echo x >locked/f; chmod 0 locked/f locked'
    )
    project.apply()
    assert (project.path / "locked").stat().st_mode == stat.S_IFDIR
    assert project.on_host("chmod -R u+rwX locked; cat locked/f") == "x"
    assert project.on_host("find n* -name f -execdir cat {} +; rm -r n*") == "deep"


def test_only_the_chosen_paths_are_applied(project):
    project.run("echo 1 >a; echo 2 >b; rm docs/c; mkdir new; echo 3 >new/x; echo 4 >new/y")
    project.apply("a", project.path / "docs", "./new/x")
    assert project.texts() == {"a": "1\n", "b": "b", "docs/d": "d", "new/x": "3\n"}
    project.apply()
    assert project.texts() == {
        "a": "1\n",
        "b": "2\n",
        "docs/d": "d",
        "new/x": "3\n",
        "new/y": "4\n",
    }


@pytest.mark.parametrize("path", ["b", "missing", "/etc/passwd"])
def test_a_path_without_changes_is_refused(project, path):
    project.run("echo 1 >a")
    project.call("a", path).assert_refused(path)
    assert project.texts()["a"] == "a"


CONFLICTS = {
    "edited": ("echo in >a", "echo host >a", "a"),
    "edited, with its time put back": ("echo in >a", "cp -p a t; printf h >a; touch -r t a", "a"),
    "created": ("echo in >new", "echo host >new", "new"),
    "deleted": ("sed -i s/a/in/ a", "rm a", "a"),
    "edited, and deleted inside": ("rm a", "echo host >a", "a"),
    "added to a deleted folder": ("rm -r docs", "echo host >docs/new", "docs/new"),
    "added to a replaced folder": ("rm -r docs; mkdir docs", "echo host >docs/new", "docs/new"),
    "folder swapped": ("echo in >docs/c", "mv docs docs.old; mv spare docs", "docs/c"),
    "folder swapped for a link": ("echo in >docs/c", "mv docs t; ln -s spare docs", "docs"),
    "folder's mode": ("echo in >docs/c", "chmod 700 docs", "docs"),
}


@pytest.mark.parametrize("case", CONFLICTS)
def test_a_later_change_on_the_host_is_a_conflict(project, case):
    inside, on_host, path = CONFLICTS[case]
    project.on_host("mkdir spare; echo precious >spare/c")
    project.run(f"echo harmless >b; {inside}")
    project.on_host(on_host)
    project.run("true")
    before = contents(project.path)
    project.call().assert_refused(project.path / path, "hutch workspace discard w")
    assert contents(project.path) == before
    project.apply("b")
    assert project.texts()["b"] == "harmless\n"


@pytest.mark.parametrize("on_host", ["echo host >docs/c", "rm docs/c", "mv docs t; mv spare docs"])
def test_a_change_on_the_host_during_a_killed_run_is_a_conflict(project, on_host):
    project.on_host("mkdir spare; echo precious >spare/c")
    with project.hutch.running(
        "echo in >>docs/c; echo ready; cat", *project.options, cwd=project.path
    ):
        project.on_host(on_host)
    project.wait_until_free()
    project.run("echo again >>docs/c")
    assert project.conflicts() == ["docs/c"]


@pytest.mark.guest
def test_the_run_that_first_changed_a_path_counts(project):
    project.run("echo first >a")
    project.on_host("echo host >a; echo host >b")
    project.run("echo second >a; echo second >>b")
    assert project.conflicts() == ["a"]
    project.apply("b")
    assert project.texts()["b"] == "host\nsecond\n"


def test_a_rollback_does_not_hide_a_conflict(project):
    project.run("echo first >a")
    assert project.hutch.call("workspace", "snapshot", "w", "one").code == 0
    project.apply()
    project.on_host("echo host >a")
    project.run("true")
    assert project.hutch.call("workspace", "rollback", "w", "one").code == 0
    assert project.conflicts() == ["a"]


def test_a_change_that_was_rolled_back_is_forgotten(project):
    project.run("true")
    assert project.hutch.call("workspace", "snapshot", "w", "clean").code == 0
    project.run("echo first >a")
    assert project.hutch.call("workspace", "rollback", "w", "clean").code == 0
    project.on_host("echo host >a")
    project.run("echo second >>a")
    project.apply()
    assert project.texts()["a"] == "host\nsecond\n"


def test_applied_paths_show_later_edits_and_can_be_applied_again(project):
    project.run("echo 1 >a; rm b; rm -r docs; mkdir docs; echo 1 >docs/e; echo 1 >docs/f")
    project.apply("a", "b", "docs/e", "docs/c")
    project.on_host("echo host | tee -a a b docs/c docs/e")
    seen = project.seen_after("echo 2 | tee -a a docs/e >/dev/null")
    project.apply()
    assert contents(project.path) == seen
    assert project.texts() == {
        "a": "1\nhost\n2\n",
        "b": "host\n",
        "docs/c": "host\n",
        "docs/e": "1\nhost\n2\n",
        "docs/f": "1\n",
    }


def test_links_are_replaced_and_never_followed(project):
    outside = project.hutch.write("outside/f", "untouched").parent
    project.on_host(f"ln -s {outside} folder; ln -s {outside}/f file; ln -s {outside} gone")
    project.run(
        "rm folder file gone; mkdir folder; echo in >folder/f; echo in >file;"
        f"rm -r docs; ln -s {outside} docs"
    )
    before = contents(outside)
    project.apply()
    assert contents(outside) == before
    assert project.texts() == {"a": "a", "b": "b", "file": "in\n", "folder/f": "in\n"}
    assert (project.path / "docs").readlink() == outside


def test_a_mount_in_a_deleted_folder_is_not_emptied(project):
    data = project.hutch.write("data/f", "precious").parent
    project.on_host("mkdir docs/data")
    project.run("rm -r docs")
    mounted = outer.with_mount(project.hutch, data, project.path / "docs/data")
    Project(mounted, project.path).call().assert_refused("docs/data is a mount")
    assert (data / "f").read_text() == "precious"
    project.apply()
    assert not (project.path / "docs").exists()


@pytest.mark.guest
def test_an_unnamed_folder_takes_deletions_and_drops_them(project):
    before = contents(project.path)
    script = "rm -r docs; mkdir docs; echo 1 >>a; ls docs; cat a"
    assert project.hutch.sh(script, "--cow", project.path, cwd=project.path).out == "a1"
    assert contents(project.path) == before


def test_setuid_bits_and_sockets_stay_behind(project):
    project.run(
        "echo x >tool; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"sock\")'"
    )
    (project.upper() / "tool").chmod(0o6755)
    assert project.paths(project.apply()["withheld"]) == ["sock", "tool"]
    assert (project.path / "tool").stat().st_mode == stat.S_IFREG | 0o755
    assert not (project.path / "sock").exists()


@pytest.mark.root
def test_devices_stay_behind(project):
    project.run("true")
    os.mknod(project.upper() / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    assert project.paths(project.apply()["withheld"]) == ["null"]
    assert not (project.path / "null").exists()


@pytest.mark.root
def test_roots_new_files_belong_to_the_folders_owner(project):
    project.on_host("chown -R 4321:4322 .")
    project.run("echo 1 >a; mkdir new; echo 2 >new/f; ln -s f new/link")
    project.apply()
    owners = {(path.lstat().st_uid, path.lstat().st_gid) for path in project.path.rglob("*")}
    assert owners == {(4321, 4322)}
    assert project.texts()["new/f"] == "2\n"


CONTROL_FILES = [
    ".git/commondir",
    ".git/config",
    ".git/config.worktree",
    ".git/hooks/pre-commit",
    ".git/info/attributes",
    ".git/modules/lib/config",
    ".git/modules/lib/hooks/post-checkout",
    ".git/objects/info/alternates",
    ".git/rebase-merge/git-rebase-todo",
    ".git/worktrees/other/gitdir",
    "bare/config",
    "deep/er/.GiT/CONFIG",
    "file/.git",
]


def test_gits_control_files_are_withheld_unless_named(repository):
    repository.run(
        "echo 1 >>main.c; git commit -qam second; mkdir -p link bare/objects; touch bare/HEAD;"
        "ln -s ../bare link/.git; ln -s ../lib .git/logs/out;"
        f"for f in {' '.join(CONTROL_FILES)}; do mkdir -p $(dirname $f); echo '#evil' >>$f; done"
    )
    withheld = sorted([*CONTROL_FILES, "link/.git", ".git/logs/out"])
    for parents in [], [".", ".git", ".git/hooks"]:
        assert repository.paths(repository.apply(*parents)["withheld"]) == withheld
    assert repository.on_host("grep -rl '#evil' . ; git log --format=%s") == "second\nfirst"
    assert repository.call().messages(f"withheld {repository.path}/.git/hooks/pre-commit")
    assert repository.apply(*withheld)["withheld"] == []
    assert sorted(repository.on_host("grep -rl '#evil' * .git").split()) == CONTROL_FILES


@pytest.mark.parametrize("last", ["HEAD", "objects"])
def test_a_repository_is_not_put_together_by_two_applies(project, last):
    parts = {"HEAD": "echo 'ref: refs/heads/main' >bare/HEAD", "objects": "mkdir bare/objects"}
    [first] = parts.keys() - {last}
    project.run(f"mkdir -p bare/refs; printf '[a]\\nb=planted' >bare/config; {parts[first]}")
    assert project.apply()["withheld"] == []
    project.run(parts[last])
    ask_git = "git -C bare config a.b || true"
    assert project.paths(project.apply()["withheld"]) == [f"bare/{last}"]
    assert project.on_host(ask_git) == ""
    project.apply(f"bare/{last}")
    assert project.on_host(ask_git) == "planted"


def test_a_git_folder_is_not_traded_for_a_pointer(repository):
    config = (repository.path / ".git/config").read_text()
    repository.run("rm -rf .git; echo 'gitdir: lib' >.git")
    assert repository.apply()["applied"] == []
    assert (repository.path / ".git/config").read_text() == config
    assert repository.on_host("git log --format=%s") == "first"


def test_conflicts_are_listed_as_json_too(project):
    project.run("echo in >a")
    project.on_host("echo host >a")
    result = project.call("--json")
    assert result.code == 125
    assert json.loads(result.stdout)["conflicts"] == [
        {"folder": str(project.path), "path": "a", "reason": "changed on the host"}
    ]
