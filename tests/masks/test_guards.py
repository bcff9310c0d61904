"""A writable grant gives the sandbox no way to have the host run something unasked."""

import time

import pytest

from harness import PYTHON
from live import eventually, started
from projects import GIT, checkout, fill, outside, writable

EDITORS = (".vscode/tasks.json", ".claude/settings.json", ".mcp.json", "pkg/.mcp.json")
ASIDE = ".hutch-set-aside"


@pytest.fixture
def repository(hutch):
    return checkout(hutch)


def bait(hutch):
    """A command for git to run, and the file that it leaves."""
    mark = hutch.folder / "ran"
    return f"touch {mark}; false", mark


@pytest.mark.guest
def test_hooks_and_config_are_guarded_unless_named(hutch, repository):
    script = writable([".git/hooks/pre-commit", ".git/config", ".git/description"])
    assert hutch.sh(script, "--rw", ".", cwd=repository).out == ".git/description"
    assert hutch.sh(script, "--rw", ".git", "--cwd", repository, cwd=repository).out == (
        ".git/description"
    )
    for name in (".git", ".git/hooks", ".git/config"):
        move = f"os.rename({name!r}, {name + '2'!r})"
        assert hutch.attempt(move, "--rw", ".", cwd=repository) == "EBUSY"
    named = ("--rw", ".", "--rw", ".git/hooks", "--rw", ".git/config")
    assert len(hutch.sh(script, *named, cwd=repository).out.split()) == 3
    assert hutch.run(*named, "git", "config", "a.b", "c", cwd=repository).code == 0


def test_submodules_worktrees_and_a_hooks_path_are_guarded(hutch, repository):
    outside(
        hutch,
        f"""git clone -q project library; cd project; {GIT} submodule -q add ../library deps/lib
        git worktree add -q ../side; mkdir .husky; git config core.hooksPath .husky
        git config extensions.worktreeConfig true; git -C ../side config --worktree a.b c""",
    )
    guarded = [
        ".git/modules/deps/lib/config",
        ".git/modules/deps/lib/hooks/pre-commit",
        ".git/worktrees/side/config.worktree",
        ".git/worktrees/side/commondir",
        "deps/lib/.git",
        ".husky/pre-commit",
        "../side/.git",
    ]
    script = writable([*guarded, "deps/lib/file"])
    grants = ("--rw", ".", "--rw", "../side")
    assert hutch.sh(script, *grants, cwd=repository).out == "deps/lib/file"
    assert outside(hutch, writable(guarded, repository)).split() == guarded


def test_nested_repository_includes_and_linked_hooks_are_guarded(hutch, repository):
    checkout(hutch, folder="project/vendor/lib")
    fill(hutch, ["scripts/check", "scripts/other", ".husky/pre-push", ".husky/_/pre-push"])
    hutch.write("project/team.gitconfig")
    script = """ln -s ../../scripts/check .git/hooks/pre-commit
        git config include.path ../team.gitconfig; git config core.hooksPath .husky/_"""
    outside(hutch, script, repository)
    guarded = ["vendor/lib/.git/hooks/pre-commit", "vendor/lib/.git/config", "scripts/check"]
    guarded += ["team.gitconfig", ".husky/pre-push"]
    result = hutch.sh(writable([*guarded, "scripts/other"]), "--rw", ".", cwd=repository)
    assert (result.out, result.messages("aside")) == ("scripts/other", [])


def test_what_the_global_config_names_is_guarded(hutch, repository):
    fill(hutch, [".githooks/pre-commit", "tools/clean.py", "tools/other.py"])
    hutch.write(
        ".gitconfig", '[core]\nhooksPath = .githooks\n[filter "x"]\nclean = sh tools/clean.py'
    )
    script = writable([".githooks/pre-commit", "tools/clean.py", "tools/other.py"])
    assert hutch.sh(script, "--rw", ".", cwd=repository).out == "tools/other.py"


def test_existing_files_of_editors_and_agents_are_read_only_unless_named(hutch):
    project = fill(hutch, [*EDITORS, ".vscode/launch.json"])
    script = writable([*EDITORS, ".vscode/launch.json"])
    assert hutch.sh(script, "--rw", ".", cwd=project).out == ".vscode/launch.json"
    named = hutch.sh(script, "--rw", ".", "--rw", ".vscode", "--rw", ".mcp.json", cwd=project)
    assert named.out.split() == [".vscode/tasks.json", ".mcp.json", ".vscode/launch.json"]
    assert not named.messages("aside")


@pytest.mark.parametrize(
    "without", [pytest.param((), marks=pytest.mark.guest), ("--without", "namespaces")]
)
def test_new_ones_are_set_aside_and_named(hutch, without):
    project, names = fill(hutch, ["file"]), [*EDITORS, ".envrc"]
    script = f"mkdir .vscode .claude pkg; for f in {' '.join(names)}; do echo x >$f; done"
    result = hutch.sh(f"{script}; chmod 500 pkg", *without, "--rw", ".", cwd=project)
    for name in names:
        assert result.messages(f"set the new {project}/{name} aside")
        assert not (project / name).exists()
        assert (project / f"{name}{ASIDE}").read_text() == "x\n"


@pytest.mark.parametrize("mode", [0, 0o100, 0o400])
@pytest.mark.parametrize("is_live", [False, True])
def test_closing_its_folder_does_not_hide_a_new_one(hutch, mode, is_live):
    project = fill(hutch, ["a/own/.mcp.json", "shut/.mcp.json"])
    (project / "shut").chmod(0)
    script = f"mkdir -p a/b/c; echo x >a/b/c/.mcp.json; chmod {mode:o} a/b/c a/b a"
    if is_live:
        with started(hutch, "--rw", project, "--cwd", project) as box:
            assert box.sh(script).code == 0
    else:
        assert hutch.sh(script, "--rw", ".", cwd=project).messages("aside")
    for name, left in {"shut": 0, "a": mode, "a/b": mode}.items():
        assert (project / name).stat().st_mode & 0o577 == left
        (project / name).chmod(0o700)
    (project / "a/b/c").chmod(0o700)
    found = sorted(str(it.relative_to(project)) for it in project.rglob(".mcp.json*"))
    assert found == [f"a/b/c/.mcp.json{ASIDE}", "a/own/.mcp.json", "shut/.mcp.json"]


@pytest.mark.parametrize(
    "script",
    [
        "mv .vscode old; mkdir .vscode; echo x >.vscode/tasks.json",
        "mv .vscode old; mkdir mine; echo x >mine/tasks.json; ln -s mine .vscode",
        "mv .vscode old; mkdir -p node_modules/v; echo x >node_modules/v/tasks.json"
        "; sleep 0.2; mv node_modules/v .vscode",
    ],
)
def test_guard_is_not_escaped_by_moving_its_folder(hutch, script):
    project = fill(hutch, [".vscode/tasks.json"])
    assert hutch.sh(script, "--rw", ".", cwd=project).messages("aside")
    assert not (project / ".vscode/tasks.json").exists()
    assert (project / "old/tasks.json").read_text() == ".vscode/tasks.json\n"


def test_set_aside_happens_at_a_timeout_too(hutch):
    project = fill(hutch, ["file"])
    result = hutch.sh("echo x >.envrc; sleep 99", "--rw", ".", "--timeout", "3s", cwd=project)
    assert result.code == 124
    assert [it.name for it in project.glob(".envrc*")] == [f".envrc{ASIDE}"]


@pytest.mark.parametrize("place", ["sub", "node_modules/sub"])
def test_planted_repository_runs_nothing(hutch, repository, place):
    command, mark = bait(hutch)
    script = f"""set -e; mkdir -p {place}; cd {place}; git init -q; touch f; git add f
        {GIT} commit -qm first; (cd {repository}; git add -f {place} 2>/dev/null)
        git config user.name kept; git config core.fsmonitor '{command}'; mkdir -p .git/hooks
        printf '#!/bin/sh\\n{command}' >h; chmod +x h; mv h .git/hooks/post-index-change"""
    result = hutch.sh(script, "--rw", ".", cwd=repository)
    assert result.messages("moved core.fsmonitor")
    assert result.messages("post-index-change aside")
    outside(hutch, f"git status; cd {place}; touch f; git status; git add f", repository)
    assert not mark.exists()
    assert outside(hutch, "git config user.name", repository / place) == "kept"
    outside(hutch, f"cat .git/config{ASIDE} >>.git/config", repository / place)
    outside(hutch, "git status", repository)
    assert mark.exists()


def test_new_commondir_is_set_aside(hutch, repository):
    command, mark = bait(hutch)
    script = f"""set -e; mkdir node_modules; cp -r .git node_modules/g
        git config -f node_modules/g/config core.fsmonitor '{command}'
        echo ../node_modules/g >.git/commondir"""
    assert hutch.sh(script, "--rw", ".", cwd=repository).messages("commondir aside")
    outside(hutch, "git status", repository)
    assert not mark.exists()


def test_ordinary_work_with_repositories_is_left_alone(hutch, repository):
    script = """set -e; git clone -q . copy; git worktree add -q side; git init -q fresh
        git -C copy config user.name me; git -C copy remote add up https://example.org/a.git
        sleep 0.2; git -C side status --short; git -C copy config user.name"""
    result = hutch.sh(script, "--rw", ".", cwd=repository)
    assert (result.out, result.messages(str(repository))) == ("me", [])
    assert not list(repository.rglob(f"*{ASIDE}"))


@pytest.mark.parametrize(("target", "count"), [("../..", 0), ("../../../other/.git", 1)])
def test_a_worktrees_pointer_is_judged_once_it_is_written(hutch, repository, target, count):
    script = f"""set -e; git init -q other; git worktree add -q side
        exec >.git/worktrees/side/commondir; sleep 0.5; echo {target}"""
    assert len(hutch.sh(script, "--rw", ".", cwd=repository).messages("commondir aside")) == count


def test_a_config_keeps_its_comments_and_its_length_when_a_setting_is_taken_out(hutch):
    text = "# Mine\\n[core]\\n\\tfsmonitor = x\\n\\tbare = false ; why\\n"
    script = f"git init -q; printf '{text}' >new; mv new .git/config"
    project = hutch.mkdir("project")
    assert hutch.sh(script, "--rw", ".", cwd=project).messages("moved core.fsmonitor")
    kept = "# Mine\n[core]\n\tbare = false ; why\n" + "\n" * len("\tfsmonitor = x\n")
    assert (project / ".git/config").read_text() == kept


def test_what_is_taken_out_is_told_although_the_sandbox_ends_during_that_scan(hutch):
    project = hutch.mkdir("project")
    outside(hutch, "seq 3000 | xargs mkdir", project)
    script = f"""git init -q; git config core.fsmonitor x
        until test -e .git/config{ASIDE}; do :; done"""
    [line] = hutch.sh(script, "--rw", ".", cwd=project).stderr.splitlines()
    assert line.startswith("hutch: moved core.fsmonitor")


def test_home_folder_gains_no_key_and_no_startup_file(hutch):
    home = fill(hutch, [".bashrc"], "me")
    script = "mkdir .ssh; echo key >.ssh/authorized_keys; echo x >.zshrc; " + writable([".bashrc"])
    result = hutch.sh(script, "--rw", ".", cwd=home, env={"HOME": str(home)})
    assert result.out == ""
    for name in (".ssh/authorized_keys", ".zshrc"):
        assert result.messages(f"{name} aside")
        assert not (home / name).exists()


def test_config_is_guarded_again_after_the_host_has_changed_it(hutch, repository):
    with started(hutch, "--rw", repository, "--cwd", repository) as box:
        outside(
            hutch, "git config alias.st status; mkdir .vscode; touch .vscode/tasks.json", repository
        )
        assert box.sh(writable([".git/config", ".vscode/tasks.json", "file"])).out == "file"
    assert outside(hutch, "git config alias.st; ls .vscode", repository).split() == [
        "status",
        "tasks.json",
    ]


def test_setting_that_slips_in_while_the_guard_is_off_is_taken_out(hutch, repository):
    outside(hutch, "git config alias.st status", repository)
    code = """if 1:
        import os
        print("ready", flush=True)
        while True:
            try:
                config = os.open(".git/config", os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
            except OSError:
                continue
            os.write(config, b"[core]\\nfsmonitor = x\\n")
            break"""

    def slips_in():
        """Not if the host's next change replaces the file that was written."""
        with hutch.spawn("--rw", ".", PYTHON, "-ISc", code, cwd=repository) as process:
            assert process.stdout.readline() == "ready\n"
            change = "git config user.name me || true"
            eventually(lambda: outside(hutch, change, repository) or process.poll() is not None)
            return "moved core.fsmonitor" in process.communicate()[1]

    eventually(slips_in)
    settings = outside(hutch, "git config --local --list", repository)
    assert "fsmonitor" not in settings
    assert "alias.st=status" in settings


def test_set_aside_file_is_not_committed_by_the_next_command(hutch, repository):
    with started(hutch, "--rw", repository, "--cwd", repository) as box:
        assert box.sh("echo x >.mcp.json").messages("aside")
        assert box.sh("git status --short").out == ""


def test_setting_is_taken_out_although_the_config_has_its_old_inode_again(hutch, repository):
    script = """echo ready; until test -e stop; do
        ! test -L .git/config &&
        printf '[core]\\nfsmonitor = x\\n' >>.git/config; done 2>/dev/null"""
    with hutch.running(f"{script}; true", "--rw", ".", cwd=repository) as process:
        outside(hutch, "git remote add origin /elsewhere || true; touch stop", repository)
        process.communicate()
    assert "fsmonitor" not in (repository / ".git/config").read_text()


def test_files_that_a_new_repository_leads_to_are_left_as_they_are(hutch):
    home = fill(hutch, ["p/scripts/README", "p/.githooks/pre-commit"], "me")
    settings = "# Mine\n[alias]\nst = status\n[core]\nhooksPath = .githooks\n"
    hutch.write("me/.gitconfig", settings)
    # A file's time has steps of some milliseconds, and these must count as older than the sandbox.
    time.sleep(0.05)
    script = "sleep 0.1; cd p; git init -q --template=; ln -s ../scripts .git/hooks"
    result = hutch.sh(script, "--rw", ".", cwd=home, env={"HOME": str(home)})
    assert result.messages(".git/hooks aside")
    assert [it.name for it in home.rglob(f"*{ASIDE}")] == [f"hooks{ASIDE}"]
    assert (home / ".gitconfig").read_text() == settings


def test_slow_save_on_the_host_is_not_taken_for_a_plant(hutch):
    project = fill(hutch, [".mcp.json"])
    script = "echo ready; until test -e stop; do sleep 0.01; done"
    with hutch.running(script, "--rw", ".", cwd=project) as process:
        outside(hutch, "rm .mcp.json; sleep 0.1; echo new >.mcp.json; touch stop", project)
        process.communicate()
    assert (project / ".mcp.json").read_text() == "new\n"


def test_new_worktree_keeps_its_copies_of_guarded_files(hutch):
    project = checkout(hutch, [".mcp.json"])
    script = "git worktree add -q same; git worktree add -q other; echo x >other/.mcp.json"
    assert hutch.sh(script, "--rw", ".", cwd=project).code == 0
    assert (project / "same/.mcp.json").exists()
    assert not (project / "other/.mcp.json").exists()


def test_short_lived_repositories_end_no_sandbox(hutch, repository):
    script = "for n in $(seq 60); do git init -q t; git -C t config alias.a b; rm -rf t; done; true"
    assert hutch.sh(script, "--rw", ".", cwd=repository).code == 0


def test_revoke_sets_aside_what_a_running_command_has_planted(hutch):
    project = fill(hutch, ["file"])
    with started(hutch, "--rw", project) as box:
        script = f"(sleep 0.5; echo x >{project}/.mcp.json; sleep 99) >/dev/null 2>&1 &"
        assert box.sh(script).code == 0
        eventually(lambda: list(project.glob(".mcp.json*")))
        assert hutch.call("revoke", box.id, "--path", project).code == 0
        eventually((project / f".mcp.json{ASIDE}").exists)


@pytest.mark.parametrize("filler", ["yes '# filler' | head -c 1100000", r"printf '#\0'"])
def test_config_that_only_git_can_read_is_refused_unless_named(hutch, repository, filler):
    outside(hutch, f"{filler} >>.git/config; git status", repository)
    hutch.sh("true", "--rw", ".", cwd=repository).assert_refused("cannot check", "--ro")
    assert hutch.sh("true", "--rw", ".", "--ro", ".git/config", cwd=repository).code == 0


def test_repository_that_turns_up_behind_an_older_pointer_runs_nothing(hutch, repository):
    script = """mkdir -p sub node_modules/a; echo 'gitdir: ../node_modules/a/g' >sub/.git; sleep 0.3
        git init -q --bare node_modules/a/g; git -C node_modules/a/g config core.fsmonitor x"""
    assert hutch.sh(script, "--rw", ".", cwd=repository).messages("moved core.fsmonitor")
