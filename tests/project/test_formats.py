"""What an earlier hutch stored still opens, a later format is refused, and editors do no harm."""

import json
import tomllib
from pathlib import Path

import pytest

from applying import Project
from audit_log import records

pytestmark = pytest.mark.once

FIXTURES = Path(__file__).parents[1] / "fixtures/1"
STATE = ".local/state/hutch"


def copy(hutch, name, folder="."):
    return hutch.write(Path(folder, name), (FIXTURES / name).read_bytes())


def make_newer(path):
    """A later format has keys that this one lacks."""
    stored = {"novelty": True, **json.loads(path.read_text()), "version": 2}
    path.write_text(json.dumps(stored))


@pytest.fixture
def folder(hutch):
    """The files that the configs name, where a path needs quotes."""
    hutch.write("a b/my data/file", "shown")
    hutch.write("a b/my data/private", "hidden")
    hutch.mkdir("a b/out")
    hutch.mkdir("a b/project")
    for name in "config.toml", "config.json", "profile.json", "policy.rego":
        copy(hutch, name, "a b")
    return hutch.folder / "a b"


def logged_options(hutch, config):
    script = 'cat file; cat "$0/my data/private"; echo " $WORD"; touch /out/made'
    result = hutch.run("--config", config, "--", "sh", "-c", script, config.parent)
    assert result.out == "shown héllo"
    start = records(config.parent / "run.jsonl", "start")[-1]
    assert start["labels"] == {"job": "7"}
    return start["options"]


@pytest.mark.parametrize("name", ["config.toml", "config.json"])
def test_config_is_read_whole(hutch, folder, name):
    written = tomllib.loads((FIXTURES / "config.toml").read_text())
    for key in "version", "audit", "label", "quiet":
        del written[key]
    assert logged_options(hutch, folder / name) == written | {
        "ro": [f"{folder}/my data", f"{folder}/my data:/data"],
        "rw": [f"{folder}/out:/out"],
        "cow": [f"{folder}/project"],
        "hide": [f"{folder}/my data/private"],
        "seccomp": f"{folder}/profile.json",
        "policy": f"{folder}/policy.rego",
        "env": ["WORD"],
        "pids": "64",
        "timeout": "600s",
    }
    assert (folder / "out/made").exists()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-16-le", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r")]
)
def test_files_mean_the_same_however_they_were_saved(hutch, folder, encoding, newline):
    clean = logged_options(hutch, folder / "config.toml")
    for name in "config.toml", "profile.json", "policy.rego":
        text = (folder / name).read_text().replace(" = ", "\t=\t").replace("  ", "\t")
        (folder / name).write_bytes(f"\ufeff{text}".replace("\n", newline).encode(encoding))
    assert logged_options(hutch, folder / "config.toml") == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("quiet = true".encode("utf-16-be"), "byte-order mark"),
        ("quiet = true".encode("utf-16") + b"\0\xd8", "not valid UTF-16"),
        ("# é".encode("latin-1"), "not Unicode"),
    ],
    ids=["no mark", "half a pair", "latin-1"],
)
def test_an_encoding_is_never_guessed(hutch, content, cause):
    hutch.run("--config", hutch.write("box.toml", content), "true").assert_refused(cause, "UTF-8")


def test_tilde_in_a_config_is_the_home_folder(hutch):
    file = hutch.write("my data/file", "at home")
    config = hutch.write("elsewhere/box.toml", 'ro = ["~/my data"]')
    assert hutch.run("--config", config, "cat", file).out == "at home"


def test_size_in_a_config_has_many_spellings_but_needs_a_unit(hutch):
    for size in "8m", "8 MB", "8MiB", "8192k":
        config = hutch.write("box.toml", f'disk = "{size}"')
        assert hutch.run("--config", config, "true").report["enforced"]["limits"]["disk"] == 8 << 20
    for size in "8", "1,5G", "8 megs":
        config = hutch.write("box.toml", f'disk = "{size}"')
        hutch.run("--config", config, "true").assert_refused("line 1", size, "such as 512M")


@pytest.mark.parametrize("text", ["// Limits\n{}", "```json\n{}\n```"])
def test_config_that_was_pasted_with_its_wrapping_says_so(hutch, text):
    hutch.run("--config", hutch.write("box.json", text), "true").assert_refused("comment", "fence")


@pytest.mark.parametrize("option", ["--seccomp", "--policy", "--config"])
def test_file_past_the_limit_is_refused(hutch, option):
    big = hutch.write("big", " " * ((1 << 20) + 1))
    for file in big, "/dev/zero":
        hutch.run(option, file, "echo", "ran").assert_refused(file, "1 MiB")


def test_profile_is_read_whole(hutch):
    profile = ("--seccomp", copy(hutch, "profile.json"))
    for code, with_it, without in [
        ("os.getpriority(os.PRIO_PROCESS, 0)", "EROFS", "ok"),
        ("libc('ptrace', 17, 99999, 0, 0)", "ESRCH", "EPERM"),
        ("socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)", "EACCES", "ok"),
        ("socket.socket(socket.AF_UNIX)", "ok", "ok"),
    ]:
        assert (hutch.attempt(code, *profile), hutch.attempt(code)) == (with_it, without)
    assert hutch.python("import os; os.sync()", *profile).report["signal"] == 31


def test_newer_config_or_profile_is_refused_for_its_version(hutch, folder):
    (folder / "config.toml").write_text("novelty = true\nversion = 2\n")
    make_newer(folder / "config.json")
    make_newer(folder / "profile.json")
    for name in "config.toml", "config.json", "profile.json":
        option = "--config" if name.startswith("config") else "--seccomp"
        hutch.run(option, folder / name, "true").assert_refused(name, "version 2", "upgrade")


def test_audit_log_is_read_whole_and_can_be_added_to(hutch):
    log = copy(hutch, "audit.jsonl")
    stored = records(log)
    verified = hutch.call("audit", "verify", "--head", stored[-1]["hash"], log)
    assert verified.out == "intact: 46 records of 4 sandboxes"
    shown = hutch.call("audit", "show", log)
    assert [line.split()[3] for line in shown.out.splitlines()] == [it["event"] for it in stored]
    assert "refused read_file /srv/data/refused (it is off limits)" in shown.out
    assert hutch.run("--audit", log, "true").code == 0
    assert hutch.call("audit", "verify", log).out.endswith("of 5 sandboxes")


@pytest.fixture
def project(hutch):
    """The stored workspace, moved to a new copy of its folder."""
    names = ("edited", "gone/file", "remade/file", "same")
    project = Project.of(hutch, dict.fromkeys(names, "old\n"))
    store = hutch.mkdir(f"{STATE}/workspaces")
    archive = copy(hutch, "workspace.tar.gz")
    unpacked = hutch.outside("tar", "--xattrs", "--no-same-owner", "-C", store, "-xf", archive)
    assert unpacked.code == 0, unpacked
    manifest = (store / "kept").rename(store / "w") / "workspace.json"
    manifest.write_text(manifest.read_text().replace("/srv/project", str(project.path)))
    return project


def test_workspace_and_its_snapshot_are_read_whole(hutch, project):
    assert hutch.call("workspace", "diff", "w").out.endswith("2 added, 1 modified, 3 deleted")
    assert project.run("ls . remade; cat link remade/*").splitlines() == [
        *(".:", "edited", "link", "remade", "same", ""),
        *("remade:", "100% é", "second", "new"),
    ]
    assert hutch.call("workspace", "rollback", "w", "early").code == 0
    assert project.run("ls; cat edited remade/file") == "edited\nremade\nsame\nfirst\nold"


def test_workspaces_records_tell_that_the_host_has_changed_since(project):
    assert "edited" in project.conflicts()
    # Without them, the changes would count from the unpacking, which came after the host's files.
    (project.upper().parent / "first-changes.json").unlink()
    project.apply()
    assert project.texts()["edited"] == "second\n"


@pytest.mark.parametrize("name", ["workspace.json", "layers/0/first-changes.json"])
def test_newer_workspace_is_refused_and_left_alone(hutch, project, name):
    path = hutch.folder / STATE / "workspaces/w" / name
    make_newer(path)
    before = path.read_text(), project.texts(), project.pending()
    project.call().assert_refused("version 2", "newer hutch")
    assert (path.read_text(), project.texts(), project.pending()) == before


def test_newer_workspace_keeps_its_lock_file(hutch, project):
    stored = hutch.folder / STATE / "workspaces/w"
    make_newer(stored / "workspace.json")
    (stored / "lock").write_text("in a later format")
    project.call().assert_refused("version 2")
    hutch.run(*project.options, "true").assert_refused("version 2")
    assert (stored / "lock").read_text() == "in a later format"


@pytest.fixture
def journal(hutch, project):
    """The stored journal, under the FNV-1a hash of its folder, and what its apply left there."""
    key = 0xCBF29CE484222325
    for byte in bytes(project.path):
        key = (key ^ byte) * 0x100000001B3 % (1 << 64)
    stored = (FIXTURES / "journal.json").read_text()
    token = json.loads(stored)["contents"]["token"]
    hutch.write(f"project/remade/.hutch-{token}-3", "displaced")
    return hutch.write(f"{STATE}/journals/{key:016x}.open", stored)


def test_journal_is_replayed_and_loses_nothing(hutch, project, journal):
    assert hutch.call("workspace", "discard", "w").code == 0
    assert not journal.exists()
    assert project.texts()["remade/100% é"] == "displaced"
    assert not list(project.path.rglob(".hutch-*"))


def test_newer_journal_is_refused_and_left_alone(project, journal):
    make_newer(journal)
    before = journal.read_text(), project.texts()
    project.call().assert_refused("version 2", "newer hutch")
    assert (journal.read_text(), project.texts()) == before


@pytest.fixture
def home(hutch):
    store, archive = hutch.mkdir(f"{STATE}/homes"), copy(hutch, "home.tar.gz")
    assert hutch.outside("tar", "--no-same-owner", "-C", store, "-xf", archive).code == 0
    return store / "kept"


@pytest.mark.usefixtures("home")
def test_home_is_read_whole_and_loses_its_old_mount_point(hutch):
    shown = hutch.sh("ls; cat link; git config user.name", "--home", "kept")
    assert shown.out.splitlines() == ["folder", "link", "stored", "Ada"]


def test_newer_home_is_refused_and_left_alone(hutch, home):
    make_newer(home / "home.json")
    before = {path: path.lstat().st_mtime_ns for path in home.rglob("*")}
    for line in (
        ("run", "--home", "kept", "true"),
        ("home", "discard", "kept"),
        ("home", "prune", "--older-than", "0s"),
    ):
        hutch.call(*line).assert_refused("version 2", "newer hutch")
    assert "version 2" in json.loads(hutch.call("home", "list", "--json").out)[0]["error"]
    assert {path: path.lstat().st_mtime_ns for path in home.rglob("*")} == before


def test_damaged_home_is_refused_and_can_be_discarded(hutch, home):
    (home / "home.json").write_text("{")
    hutch.run("--home", "kept", "true").assert_refused("home.json is damaged")
    assert hutch.call("home", "discard", "kept").code == 0
    assert not home.exists()
