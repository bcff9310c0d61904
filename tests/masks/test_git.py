"""git inside behaves as the caller's git, without the caller's logins."""

import pytest

from live import started
from projects import GIT, SECRET, checkout, fill, outside

IDENTITY = "[user]\nname = Ada\nemail = ada@example.org\n"
COMMIT = "git add -A; git commit -qm second; git log -1 --format='%an %ae'; git ls-files --eol"


@pytest.fixture
def project(hutch):
    project = checkout(hutch)
    hutch.write(".gitconfig", IDENTITY)
    return project


@pytest.fixture
def cloned(hutch, project):
    """The options for a project whose remote has a branch that it has not checked out."""
    script = """git clone -q --bare . ../remote; git remote add origin ../remote
        git push -q origin main:theirs; git fetch -q; echo '# Mine' >>.git/config"""
    outside(hutch, script, project)
    return ("--rw", ".", "--rw", "../remote")


def both(hutch, script, project, *options):
    """What the script prints outside, in a copy beside the project, and inside."""
    outside(hutch, f"cp -a {project} {project}-copy")
    inside = hutch.sh(f"set -e; {script}", *options, cwd=project)
    return outside(hutch, script, f"{project}-copy"), inside.out


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(("--rw", "."), marks=pytest.mark.guest),
        ("--cow", "."),
        ("--rw", ".", "--without", "namespaces"),
    ],
)
def test_commit_has_the_callers_name(hutch, project, options):
    control, inside = both(hutch, f"touch new; {COMMIT}", project, *options)
    assert inside == control
    assert inside.startswith("Ada ada@example.org")


@pytest.mark.parametrize("named", [False, True])
def test_settings_that_decide_what_is_stored_hold(hutch, project, named):
    ignore = "dotfiles/gitignore" if named else ".config/git/ignore"
    hutch.write(ignore, "*.private")
    hutch.write(".config/git/attributes", "*.up filter=upper\n")
    hutch.write("dotfiles/more", '[core]\nautocrlf = input\n[filter "upper"]\nclean = tr a-z A-Z\n')
    settings = "[include]\npath = dotfiles/more\n[init]\ndefaultBranch = trunk\n"
    if named:
        (hutch.folder / ".ignore-link").symlink_to(ignore)
        settings += "[core]\nexcludesFile = ~/.ignore-link\n"
    hutch.write(".gitconfig", IDENTITY + settings)
    fill(hutch, ["notes.private", "a.up"])
    hutch.write("project/dos.txt", "a\r\n")
    script = f"{COMMIT}; git show :a.up; git init -q new; git -C new branch --show-current"
    control, inside = both(hutch, script, project, "--rw", ".")
    assert inside == control
    assert inside.endswith("A.UP\ntrunk")
    assert "private" not in inside
    assert "i/lf    w/crlf" in inside


@pytest.mark.parametrize("dest", ["", ":/app"])
def test_conditional_include_holds_where_it_does_outside(hutch, project, dest):
    hutch.write("work.inc", "[user]\nemail = ada@work.example\n[core]\nexcludesFile = ~/skip\n")
    hutch.write("skip", "*.work\n")
    hutch.write(".gitconfig", IDENTITY + '[includeIf "gitdir:~/work/"]\npath = work.inc\n')
    work = checkout(hutch, folder="work/app")
    script = "touch a.work; git config user.email; git status --short"
    fill(hutch, [".env"], "work/app")
    assert hutch.sh(script, "--rw", f".{dest}", cwd=work).out == "ada@work.example"
    assert hutch.sh(script, "--rw", f".{dest}", cwd=project).out == "ada@example.org\n?? a.work"


def test_logins_helpers_and_keys_stay_out(hutch, project):
    settings = f"""[user]\nsigningKey = {SECRET}\n[commit]\ngpgSign = true\n# {SECRET}
        [credential]\nhelper = !echo {SECRET}\n[github]\ntoken = {SECRET}\n[mine]\nx = {SECRET}
        [http]\nextraHeader = X: {SECRET}\n[url "https://{SECRET}@example.org/"]\ninsteadOf = e:
        [alias]\nup = !curl -u me:{SECRET}\n[sendemail]\nsmtpPass = {SECRET}
        [filter "crypt"]\nclean = openssl enc -aes-256-cbc -k {SECRET}
        [core]\nsshCommand = ssh -i {SECRET}\nexcludesFile = ~/ignore-link\n"""
    hutch.write("included", settings)
    hutch.write(".ssh/id", SECRET)
    (hutch.folder / "ignore-link").symlink_to(".ssh/id")
    hutch.write(".gitconfig", f'{IDENTITY}{settings}[includeIf "onbranch:main"]\npath = included\n')
    search = f"git config --list | grep {SECRET}; grep -rs {SECRET} ~ /etc; true"
    assert hutch.sh(f"{search}; touch a; {COMMIT} >/dev/null", "--rw", ".", cwd=project).out == (
        "Ada ada@example.org"
    )
    assert SECRET in outside(hutch, "git config --list", project)
    encrypted = "echo '*.c filter=crypt' >.gitattributes; echo plain >a.c; git add a.c"
    assert "filter 'crypt' failed" in hutch.sh(encrypted, "--rw", ".", cwd=project).stderr


def test_name_comes_in_only_with_a_folder(hutch, project):
    with started(hutch) as box:
        assert box.sh("git config user.name; true").out == ""
        assert hutch.call("grant", box.id, "--rw", project).code == 0
        assert box.sh(f"cd {project}; git config user.name; git branch -t side main").code == 0
    assert outside(hutch, "git config branch.side.remote", project) == "."


def test_global_hooks_that_would_be_skipped_are_named(hutch, project):
    hooks = hutch.write("hooks/pre-commit", "#!/bin/sh\necho checked\n", 0o755).parent
    hutch.write(".gitconfig", IDENTITY + "[core]\nhooksPath = ~/hooks\n")
    script = "git commit -q --allow-empty -m x 2>&1"
    assert hutch.sh(script, "--rw", ".", cwd=project).messages(f"add --ro {hooks}")
    assert hutch.sh(script, "--rw", ".", "--ro", hooks, cwd=project).out == "checked"


@pytest.mark.guest
@pytest.mark.parametrize("login", [False, True])
def test_tracking_is_saved(hutch, project, cloned, login):
    if login:
        outside(hutch, f"git remote add up https://{SECRET}@example.org/", project)
    script = """git switch -qc mine; git push -qu origin mine; git switch -q theirs
        git branch -m ours; git push -qu origin main; git branch -qD main"""
    result = hutch.sh(f"set -e; {script}; grep -r {SECRET} .git || true", *cloned, cwd=project)
    assert (result.out, result.messages("only holds")) == ("", [])
    assert outside(hutch, "git config --get-regexp ^branch | sort", project).splitlines() == [
        "branch.mine.merge refs/heads/mine",
        "branch.mine.remote origin",
        "branch.ours.merge refs/heads/theirs",
        "branch.ours.remote origin",
    ]
    config = (project / ".git/config").read_text()
    assert "# Mine" in config
    assert (SECRET in config) == login
    assert [it.name for it in (project / ".git").glob("config*")] == ["config"]


@pytest.mark.parametrize(
    "change",
    [
        "config core.fsmonitor x",
        "remote set-url origin /elsewhere",
        "config branch.main.remote /elsewhere",
        "config branch.main.mergeOptions -sx",
        "remote remove origin",
    ],
)
def test_other_settings_hold_only_inside(hutch, project, cloned, change):
    before = (project / ".git/config").read_text()
    result = hutch.sh(f"git {change}; cat .git/config", *cloned, cwd=project)
    assert result.out != before.strip()
    assert result.messages(f"add --rw {project}/.git/config")
    assert (project / ".git/config").read_text() == before
    assert hutch.sh(f"git {change}", *cloned, "--rw", ".git/config", cwd=project).code == 0
    assert (project / ".git/config").read_text() != before


def test_changes_on_both_sides_are_merged(hutch, project, cloned):
    with started(hutch, "--rw", project, "--cwd", project) as box:
        assert box.sh("git config mine.x 1; git branch -qt a origin/theirs").code == 0
        outside(hutch, "git config theirs.y 2; git branch -qt b origin/theirs", project)
        script = "git config mine.x; git config theirs.y; git config --get-regexp ^branch | wc -l"
        assert box.sh(script).out.split() == ["1", "2", "4"]
        assert hutch.outside("sh", "-c", script, cwd=project).out.split() == ["2", "4"]


def test_copy_of_the_project_keeps_its_config(hutch, project, cloned):
    out = hutch.mkdir("out")
    script = f"cp -r . {out}/copy; mkdir {out}/tar; tar c . | tar xC {out}/tar"
    assert hutch.sh(script, *cloned, "--rw", out, cwd=project).code == 0
    for copy in ("copy", "tar"):
        assert outside(hutch, "git remote", out / copy) == "origin"


def test_draft_of_a_killed_run_goes_with_the_next(hutch, project):
    with hutch.running("echo ready; read x", "--rw", ".", cwd=project):
        assert len(list((project / ".git").glob("config*"))) > 1
    assert hutch.run("--rw", ".", "true", cwd=project).code == 0
    assert [it.name for it in (project / ".git").glob("config*")] == ["config"]


@pytest.mark.parametrize("change", ["echo new >.githooks/check", "git rm -q .githooks/check"])
def test_switch_that_cannot_change_a_hook_names_it(hutch, change):
    project = checkout(hutch, [".githooks/check", ".githooks/other"])
    script = f"""git config core.hooksPath .githooks; git switch -qc side; {change}
        {GIT} commit -qam side; git switch -q main"""
    outside(hutch, script, project)
    assert not hutch.sh("git switch -qc same", "--rw", ".", cwd=project).messages("git could not")
    (line,) = hutch.sh("git switch -q side", "--rw", ".", cwd=project).messages("git could not")
    assert f"{project}/.githooks/check" in line
    assert f"add --rw {project}/.githooks " in line
    outside(hutch, "git checkout -qf main", project)
    script = "git switch -q side; git status --short"
    assert hutch.sh(script, "--rw", ".", "--rw", ".githooks", cwd=project).out == ""


def test_failure_at_a_guard_names_it(hutch, project):
    fill(hutch, ["pkg/.mcp.json", "notes"])
    for script, hint in {
        "echo x >.git/hooks/pre-commit": f"add --rw {project}/.git/hooks",
        "rm -r pkg": f"add --rw {project}/pkg/.mcp.json",
        "cat notes": "notes is hidden",
    }.items():
        assert hutch.sh(script, "--rw", ".", "--hide", "notes", cwd=project).messages(hint)
    assert not hutch.sh("ls pkg; false", "--rw", ".", cwd=project).messages("add --rw")
