"""`apply` withholds, unless they are named, the files that the host would later run unasked."""

import pytest

from applying import Project
from live import ask, started

FILES = [
    ".claude/hooks/start.sh",
    ".claude/settings.json",
    ".envrc",
    ".mcp.json",
    ".vscode/tasks.json",
    "deep/.VSCode/Settings.json",
]


def writing(paths):
    return f"for f in {' '.join(paths)}; do mkdir -p $(dirname $f); echo '#new' >>$f; done"


@pytest.fixture
def project(hutch):
    files = {".vscode/tasks.json": "{}", ".mcp.json": "{}", "vendor/a/.mcp.json": "{}"}
    project = Project.of(hutch, files)
    project.on_host("git init -q && mkdir -p .git/hooks")
    return project


def withheld(project, *paths):
    return project.paths(project.apply(*paths)["withheld"])


def test_editors_and_agents_files_are_withheld_unless_named(project):
    project.run(writing([*FILES, ".vscode/notes", ".bashrc"]) + "; ln -s deep .cursor")
    for parents in [], [".", ".claude", ".vscode", "deep"]:
        assert withheld(project, *parents) == sorted([*FILES, ".cursor"])
    assert project.on_host("grep -rl '#new' . | sort").split() == ["./.bashrc", "./.vscode/notes"]
    assert project.call().messages("tasks.json (an editor runs what it names; name it")
    assert withheld(project, ".cursor", *FILES) == []
    assert all("#new" in (project.path / path).read_text() for path in FILES)


def test_a_homes_start_files_are_withheld(hutch):
    home = hutch.write("home/.bashrc", "old").parent
    environment = {"HOME": str(home), "XDG_STATE_HOME": str(hutch.mkdir("state"))}
    script = writing([".bashrc", ".ssh/authorized_keys", "notes"])
    assert hutch.sh(script, "--cow", home, "--workspace", "w", cwd=home, env=environment).code == 0
    result = hutch.call("workspace", "apply", "w", env=environment)
    assert len(result.messages("name it to apply it")) == 2
    assert [
        path.name for path in home.rglob("*") if path.is_file() and "#new" in path.read_text()
    ] == ["notes"]


def test_a_live_apply_withholds_them_too(hutch, project):
    with started(hutch, "--cow", project.path, "--cwd", project.path) as box:
        assert box.sh(writing(FILES)).code == 0
        assert project.paths(ask(box, "apply")["withheld"]) == FILES


def test_one_is_only_deleted_with_its_project(project):
    project.run("rm -r .vscode .mcp.json vendor")
    assert withheld(project) == [".mcp.json", ".vscode", ".vscode/tasks.json"]
    assert not (project.path / "vendor").exists()


def test_one_gets_no_second_name(project):
    project.run("ln .mcp.json twin; echo new >.envrc; ln .envrc other")
    assert withheld(project, ".", ".envrc") == []
    assert {(project.path / name).stat().st_nlink for name in ("twin", "other")} == {1}


# How the host names a file to git, and that file.
NAMED_BY_GIT = {
    "hooks": ("git config core.hooksPath 'my hooks'", "my hooks/pre-commit"),
    "hooks at the top": ("git config core.hooksPath .", "pre-commit"),
    "hooks, for all repositories": ("git config --global core.hooksPath ~/project/h", "h/pre-push"),
    "hooks of a repository above": (
        "git init -q ..; git -C .. config core.hooksPath project/h",
        "h/a",
    ),
    "hooks of one below": ("git init -q in; git -C in config core.hooksPath h", "in/h/pre-push"),
    "husky": ("git config core.hooksPath .husky/_", ".husky/pre-commit"),
    "linked hooks": ("rm -r .git/hooks; ln -s ../h .git/hooks", "h/pre-commit"),
    "linked hook": ("ln -s ../../tools/check .git/hooks/pre-commit", "tools/check"),
    "monitor": ("git config core.fsmonitor tools/watch", "tools/watch"),
    "filter": ("git config filter.a.clean 'python3 tools/clean.py . src %f'", "tools/clean.py"),
    "include": ("git config include.path ../settings", "settings"),
    "included hooks": ("git config include.path x; git config -f .git/x core.hooksPath h", "h/a"),
}


@pytest.mark.parametrize("case", NAMED_BY_GIT)
def test_what_gits_settings_name_is_withheld(project, case):
    setup, path = NAMED_BY_GIT[case]
    project.on_host(setup)
    project.run(f'f=\'{path}\'; mkdir -p src "$(dirname "$f")"; echo \'#new\' | tee src/a "$f"')
    assert withheld(project) == [path]
    assert (project.path / "src/a").exists()
    assert not (project.path / path).exists()
    assert withheld(project, path) == []


UNREADABLE = {
    "malformed": "echo '[oops' >>.git/config",
    "large": "yes '# filler' | head -c 1100000 >>.git/config",
    "many": "for n in $(seq 70); do touch .git/i$n; git config --add include.path i$n; done",
}


@pytest.mark.once
@pytest.mark.parametrize("case", UNREADABLE)
def test_settings_that_cannot_be_read_withhold_every_file(project, case):
    project.on_host("git config core.hooksPath h")
    project.run(writing(["h/pre-commit", "notes"]))
    project.on_host(UNREADABLE[case])
    assert withheld(project) == ["h/pre-commit", "notes"]
    assert withheld(project, "notes") == []
    assert not (project.path / "h/pre-commit").exists()


def test_the_modes_of_gits_folders_are_withheld_and_the_rest_arrives(project):
    project.run("chmod 777 .git .git/hooks .git/refs .vscode; chmod 700 vendor; echo x >.git/new")
    assert withheld(project) == [".git", ".git/hooks", ".git/refs", ".vscode"]
    assert project.on_host("stat -c %a .git/hooks vendor; cat .git/new").split() == [
        "755",
        "700",
        "x",
    ]
