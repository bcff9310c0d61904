"""The owner sees the real edits: while the agent runs, past what git ignores, and past an index
that `git status` has refreshed."""

import json
import random
import subprocess

import pytest

from applying import Project
from hutchbox import ConflictError, Sandbox

GIT = "git -c user.name=A -c user.email=a@example.org"
INSTALL = "mkdir -p node_modules/a && for n in $(seq 40); do echo $n >node_modules/a/$n.js; done"
COMMIT = f"echo new >app.js && {GIT} commit -qam edit"
REFRESH = "touch -d 2001-01-01 other.js && git status --short"


@pytest.fixture
def project(hutch):
    ignored = "node_modules/\n*.o\n/build\n"
    project = Project.of(hutch, {".gitignore": ignored, "app.js": "old\n", "other.js": "1\n"})
    project.on_host(f"git init -q && git add -A && {GIT} commit -qm first")
    return project


def diff(project, *args):
    return project.hutch.call("workspace", "diff", "w", *args)


def paths(project, *args):
    listed = json.loads(diff(project, "--json", *args).out)
    return [it["path"] for it in listed if not it["path"].startswith(".git/")]


def test_diff_works_while_the_agent_runs(project):
    churn = (
        "while :; do mkdir -p t/a/b/c/d/e; echo 1 >t/a/b/c/d/e/f; : >t/g; ln -s g t/l; "
        "echo 2 >other.js; rm -r t; done"
    )
    script = f"echo new >app.js; echo ready; {churn}"
    with project.hutch.running(script, *project.options, cwd=project.path) as run:
        for _ in range(5):
            summary = diff(project)
            assert "  M app.js" in summary.out
            assert summary.messages("in use")
            assert "-old\n+new" in diff(project, "--patch").out
        project.call().assert_refused("in use")
        assert run.poll() is None
    assert (project.path / "app.js").read_text() == "old\n"


def test_what_git_ignores_is_folded_and_can_be_left_out(project):
    project.run(f"{INSTALL}; touch a.o b.o c.o d.o; echo new >app.js")
    assert diff(project).out.splitlines()[1:] == [
        "  M app.js",
        "  and 4 that git ignores under the rule *.o, such as a.o",
        "  and 42 that git ignores in node_modules/",
        "46 added, 1 modified, 0 deleted",
    ]
    assert "node_modules/a/7.js" in diff(project, "node_modules").out
    assert "node_modules" in diff(project, "--patch").out
    assert diff(project, "--patch", "--skip-ignored").out.count("diff --git") == 1
    assert project.paths(project.apply("--skip-ignored")["applied"]) == ["app.js"]
    assert project.on_host("git status --short --ignored") == "M app.js"
    assert len(project.apply()["applied"]) == 46


def test_the_sandbox_cannot_hide_an_edit_with_ignore_rules(project):
    project.on_host(
        "mkdir node_modules; cd node_modules; touch 1 2 3 4 kept; git add -f kept; touch ../one.o"
    )
    project.run(
        "mkdir src; touch src/1 src/2 src/3 src/4; echo '*' | tee src/.gitignore >>.gitignore; "
        "echo '*' >.git/info/exclude; git config core.excludesFile .gitignore; "
        "git rm -q --cached node_modules/kept; touch forced.o; git add -f forced.o; "
        "echo x | tee app.js one.o node_modules/*"
    )
    added = ["src", "src/.gitignore", "src/1", "src/2", "src/3", "src/4"]
    shown = [".gitignore", "app.js", "forced.o", "node_modules/kept", *added]
    assert paths(project, "--skip-ignored") == shown
    summary = diff(project).out
    assert all(f" {path}" in summary for path in [*shown, "one.o"])
    assert "and 4 that git ignores in node_modules/ (4 modified, 0 deleted)" in summary


def test_skipping_what_git_ignores_loses_no_file(project):
    project.on_host("mkdir lib; echo source >lib/a.c; echo object >lib/a.o")
    project.run("mv lib pkg; mv app.js app.o")
    withheld = project.paths(project.apply("--skip-ignored")["withheld"])
    assert withheld == ["app.js", "lib"]
    assert project.on_host("cat app.js lib/* pkg/*").split() == ["old", "object", "source"]


@pytest.mark.once
@pytest.mark.parametrize("seed", range(4))
def test_ignore_rules_mean_what_they_mean_to_git(hutch, seed):
    pick = random.Random(seed).choice
    names = ["a", "b", "c", "d"]
    parts = ["a", "b", "c", "x.o", "*.o", "[xy]*", "**/b", "a/**", "?/y", "{a,d}", "z"]

    def rules():
        return "".join(
            pick(["", "", "!", "/"]) + pick(parts) + pick(["", "", "/"]) + "\n" for _ in range(3)
        )

    ignore_files = (".gitignore", "sub/.gitignore", "sub/d/.gitignore")
    project = Project.of(hutch, {name: rules() for name in ignore_files})
    project.on_host("git init -q")
    hutch.write("project/.git/info/exclude", rules())
    hutch.write(".gitconfig", "[core]\nexcludesFile = ~/ignored\n")
    hutch.write("ignored", rules())
    files = [f"{a}/{b}/{c}" for a in names for b in names for c in ("x.o", "y", "z")]
    make = f"for f in {' '.join(files)}; do mkdir -p ${{f%/*}}; : >$f; done"
    assert hutch.sh(make, "--cow", ".", "--workspace", "w", cwd=project.path / "sub").code == 0
    kept = set(paths(project, "--skip-ignored")) & set(files)
    by_git = project.on_host(f"cd sub; {make}; git ls-files --others --exclude-standard").split()
    assert kept == set(by_git) & set(files)


@pytest.mark.parametrize("when", ["during", "after"])
def test_a_refreshed_index_is_no_conflict(project, when):
    index = project.path / ".git/index"
    before, script = index.read_bytes(), f"{COMMIT}; echo ready; cat"
    with project.hutch.running(script, *project.options, cwd=project.path) as run:
        if when == "during":
            project.on_host(REFRESH)
        run.communicate()
    project.on_host(REFRESH)
    assert index.read_bytes() != before
    project.run("true")
    assert ".git/index" in project.paths(project.apply()["applied"])
    assert project.on_host("git status --short; git log -1 --format=%s") == "edit"


def test_a_refreshed_index_of_a_nested_repository_is_no_conflict(project):
    project.on_host("git clone -q . inner")
    project.run(f"cd inner; {COMMIT}")
    project.on_host(f"cd inner; {REFRESH}")
    assert "inner/.git/index" in project.paths(project.apply()["applied"])


@pytest.mark.parametrize("staging", ["git add -N new", "git update-index --chmod=+x other.js"])
def test_what_the_host_staged_is_a_conflict(project, staging):
    project.run(COMMIT)
    project.on_host(f"touch new; {staging}")
    project.run("true")
    assert project.conflicts() == [".git/index"]


def test_a_refresh_inside_is_no_change_and_undoes_no_staging(project):
    project.run(f"{REFRESH}; echo new >app.js")
    assert (project.upper() / ".git/index").exists()
    project.on_host("touch staged; git add staged")
    assert project.paths(project.apply()["applied"]) == ["app.js"]
    assert project.on_host("git diff --cached --name-only") == "staged"


def test_the_sdk_skips_what_git_ignores_and_takes_a_refreshed_index(sdk, tmp_path):
    def on_host(script):
        return subprocess.check_output(script, shell=True, cwd=tmp_path, text=True)

    on_host("git init -q; echo node_modules >.gitignore; touch app.js other.js; git add -A")
    with Sandbox(cow=tmp_path, cwd=tmp_path, quiet=True) as box:
        assert box.run(f"{INSTALL} && {COMMIT}").exit_code == 0
        assert "node_modules/a" in box.diff().patch
        assert "node_modules/a" not in repr(box.diff(skip_ignored=True))
        on_host(REFRESH)
        box.apply(skip_ignored=True)
        assert on_host("git status --short --ignored") == ""
        for message, is_staged in (("second", False), ("third", True)):
            assert box.run(f"echo {message} >app.js; {GIT} commit -qam {message}").exit_code == 0
            on_host("touch new; git add new" if is_staged else f"touch other.js; {REFRESH}")
            if is_staged:
                with pytest.raises(ConflictError, match=r"\.git/index"):
                    box.apply(skip_ignored=True)
            else:
                box.apply(skip_ignored=True)
        assert on_host("git log -1 --format=%s") == "second\n"
