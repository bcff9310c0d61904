"""A mask makes no tool fail, drop a file or store a secret."""

import tarfile

import pytest

from live import started
from projects import GIT, SECRET, checkout, outside

WORK = f"""set -e; echo more >>file; git diff --name-only; git stash -qu; git stash pop -q
    echo new >new; git add -A; {GIT} commit -qam second; git status --short
    git show --name-status --format= HEAD; cp -r . /tmp/copy; git gc -q"""


@pytest.fixture
def project(hutch):
    """Its `.env.test` is as committed, `.env.ci` is not, and nothing ignores the other secrets."""
    project = checkout(hutch, ["file", ".env.test", ".env.ci", ".aws/config", "api/main.py"])
    for name in (".env", "api/.env", ".env.ci", ".aws/credentials", "odd name [1]/#.env"):
        hutch.write(f"project/{name}", f"{SECRET}\n")
    return project


def stored(hutch, project):
    return outside(hutch, "git cat-file --batch-all-objects --batch | tr -cd '[:print:]'", project)


@pytest.mark.guest
@pytest.mark.parametrize("flag", ["--rw", "--cow"])
def test_git_records_only_the_work(hutch, project, flag):
    lines = hutch.sh(WORK, flag, ".", cwd=project).out.splitlines()
    assert lines == ["file", "M\tfile", "A\tnew"]
    assert SECRET not in stored(hutch, project)
    assert outside(hutch, f"grep -rl {SECRET} . | wc -l", project) == "5"


@pytest.mark.parametrize("setting", ["HOME", "excludesFile"])
def test_git_does_so_with_an_ignore_file_of_its_own(hutch, project, setting):
    hutch.write("project/.git/info/exclude", "*.mine\n")
    hutch.write("project/a.mine")
    options = ("--env", "HOME=/tmp")
    if setting == "excludesFile":
        options = ()
        outside(hutch, "git config core.excludesFile /dev/null", project)
    lines = hutch.sh(WORK, "--rw", ".", *options, cwd=project).out.splitlines()
    assert lines == ["file", "M\tfile", "A\tnew"]


@pytest.mark.parametrize("packed", [False, True])
def test_tracked_file_reads_as_history_shows_it(hutch, project, packed):
    outside(hutch, "git gc -q" if packed else "true", project)
    script = "cat .env.test .env.ci .aws/config; echo more >>.env.test"
    assert hutch.sh(script, "--rw", ".", cwd=project).out.split() == [
        ".env.test",
        ".env.ci",
        ".aws/config",
    ]


def test_tracked_file_is_masked_where_history_is_not_shown(hutch):
    project = checkout(hutch, ["api/.env.test"])
    assert hutch.sh("cat api/.env.test", "--ro", ".", cwd=project).out == "api/.env.test"
    assert hutch.sh("cat api/.env.test", "--ro", "api", "--cwd", project, cwd=project).out == ""


def test_index_that_calls_a_secret_unchanged_is_not_believed(hutch, project):
    outside(hutch, "git update-index --assume-unchanged .env.ci", project)
    assert hutch.sh("cat .env.ci", "--ro", ".", cwd=project).out == ".env.ci"


def test_stand_in_goes_when_the_host_commits_the_file(hutch, project):
    with started(hutch, "--rw", project, "--cwd", project) as box:
        assert box.sh("cat .env.ci").out == ".env.ci"
        outside(hutch, f"{GIT} commit -qm public .env.ci", project)
        assert box.sh("git status --short; cat .env.ci").out == SECRET


def test_archive_holds_plain_empty_files(hutch, project):
    out = hutch.mkdir("out")
    (project / ".env").chmod(0o600)
    options = ("--ro", ".", "--rw", out)
    assert hutch.sh(f"tar cf {out}/all.tar .", *options, cwd=project).code == 0
    assert SECRET.encode() not in (out / "all.tar").read_bytes()
    with tarfile.open(out / "all.tar") as archive:
        assert all(it.isfile() or it.isdir() for it in archive)
        entry = archive.getmember("./.env")
    assert (entry.size, entry.mode) == (0, 0o600)
    assert entry.mtime == int((project / ".env").stat().st_mtime)


def test_hidden_folder_is_not_committed_as_deleted(hutch):
    project = checkout(hutch, ["file", "private/notes"])
    script = f"echo more >>file; git add -A; {GIT} commit -qam second; cat private/notes"
    assert hutch.sh(script, "--rw", ".", "--hide", "private", cwd=project).stdout == ""
    assert outside(hutch, "git show --name-status --format= HEAD", project) == "M\tfile"


@pytest.mark.parametrize("flag", ["--ro", "--rw", "--cow"])
def test_logins_in_gits_config_are_not_shown(hutch, flag):
    project = checkout(hutch)
    script = f"""git remote add origin https://me:{SECRET}@example.org/a.git
        git config http.https://example.org/.extraheader 'AUTHORIZATION: basic {SECRET}'
        git config include.path more; git config -f .git/more remote.b.url https://{SECRET}@b/"""
    outside(hutch, script, project)
    script = f"grep -r {SECRET} .git; git remote get-url origin; git log --format=%s"
    lines = hutch.sh(script, flag, ".", cwd=project).out.split()
    assert lines == ["https://example.org/a.git", "first"]
    assert SECRET in hutch.sh(script, flag, ".", "--ro", ".git/config", cwd=project).out


def test_renamed_folder_commits_no_stand_in_and_a_forced_one_is_named(hutch, project):
    script = "git mv api backend; git add -A; git ls-files backend"
    assert hutch.sh(script, "--rw", ".", cwd=project).out == "backend/main.py"
    assert hutch.sh("git add -f .env", "--rw", ".", cwd=project).messages("git rm --cached")


def test_masked_file_with_a_common_name_hides_no_other_from_git(hutch):
    project = checkout(hutch, folder="all/app")
    for name in ("all/.kube/config", "all/app/config/db.yml"):
        hutch.write(name, "x")
    assert hutch.sh("git status --short", "--rw", "..", cwd=project).out == "?? config/"


def test_next_run_can_remove_a_copy_of_a_stand_in(hutch, project):
    for _ in range(2):
        assert (
            hutch.sh("rm -rf dist && mkdir dist && cp .env dist", "--rw", ".", cwd=project).code
            == 0
        )
