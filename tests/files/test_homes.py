"""`--home` keeps a home folder, within its quota, and what it holds can't harm the host."""

import json
import os
import stat
import time

import pytest

from harness import PATIENCE_SECONDS
from live import eventually, started

STORE = ".local/state/hutch/homes"
HOME = ("--home", "h")
WAIT = "echo ready; read _; "
DAY = 86400


def files(hutch, name="h"):
    return hutch.folder / STORE / name / "files"


def listed(hutch):
    return {home["name"]: home for home in json.loads(hutch.call("home", "list", "--json").out)}


def finish(process):
    return process.communicate("\n", timeout=PATIENCE_SECONDS)[0].strip()


def test_files_last_under_their_name_and_nothing_in_them_is_masked(hutch):
    save = "mkdir .ssh; echo key > .ssh/id_rsa; echo A=1 > .env; echo new > t; mv t .claude.json"
    first = hutch.sh(f"{save}; echo seen > note; touch /tmp/lost", *HOME)
    assert (first.code, first.stderr) == (0, "")
    show = "cat .ssh/id_rsa .env .claude.json; mv .ssh keys; ls /tmp; pwd; stat -c %U note"
    again = hutch.sh(show, *HOME, "--ro", hutch.mkdir("data"))
    assert again.out.split() == ["key", "A=1", "new", "/home/user", "user"]
    assert hutch.sh("ls").out == hutch.sh("ls", "--home", "other").out == ""
    assert (files(hutch) / "note").stat().st_uid == hutch.caller.uid
    assert stat.S_IMODE(files(hutch).parent.stat().st_mode) == 0o700


@pytest.mark.once
def test_bad_uses_are_refused_and_make_nothing(hutch):
    for name in "", "../x", ".temporary-1", "a/b", "x" * 65:
        hutch.run(f"--home={name}", "true").assert_refused("cannot name a home")
        hutch.call("home", "discard", name).assert_refused("cannot name a home")
    hutch.call("home", "discard", "h").assert_refused("no home named h")
    hutch.run(*HOME, "--without", "namespaces", "true").assert_refused("--home", "namespaces")
    cover = f"{hutch.mkdir('data')}:/home/user"
    hutch.run(*HOME, "--rw", cover, "true").assert_refused("--rw", "--home h")
    plan = hutch.call("run", *HOME, "--dry-run", "true").out
    assert f"mount {files(hutch)} writable at /home/user" in plan
    assert hutch.call("home", "prune", "--older-than", "0s").out == ""
    assert listed(hutch) == {}
    assert not (hutch.folder / STORE).exists()


def test_two_sandboxes_share_a_home_which_is_not_removed_under_them(hutch):
    data = hutch.write("data/file", "granted").parent
    script = f"echo first > a; {WAIT} cat b in/data/file"
    with hutch.running(script, *HOME, "--ro", f"{data}:/home/user/in/data") as first:
        assert hutch.sh("cat a; ls in/data; echo second > b", *HOME).out == "first"
        assert listed(hutch)["h"]["in_use"]
        hutch.call("home", "discard", "h").assert_refused("in use")
        assert hutch.call("home", "prune", "--older-than", "0s").out == ""
        assert finish(first) == "second\ngranted"
    assert hutch.call("home", "discard", "h").code == 0
    assert os.listdir(hutch.folder / STORE) == []


def test_many_first_runs_at_once_get_the_same_home(hutch):
    script = 'for n in 1 2 3 4 5 6; do hutch run --home h -- touch "$n" & done; wait'
    assert hutch.outside("sh", "-c", script).stderr == ""
    assert hutch.sh("ls", *HOME).out.split() == list("123456")


FILL = "head -c 6M /dev/zero"


@pytest.mark.parametrize(
    "script",
    [f"mkdir d; {FILL} > d/big; chmod 0 d", f"exec 3> big; rm big; {FILL} >&3"],
    ids=["locked folder", "deleted file"],
)
def test_the_quota_ends_a_sandbox(hutch, script):
    ended = hutch.sh(f"{script}; sleep {PATIENCE_SECONDS}", *HOME, "--disk", "4M")
    assert (ended.code, ended.report["status"]) == (137, "disk")


def test_the_quota_counts_earlier_runs_before_anything_starts(hutch):
    assert hutch.sh(f"mkdir d; {FILL} > d/big; chmod 0 d .", *HOME).code == 0
    small = (*HOME, "--disk", "4M")
    hutch.sh("touch more", *small).assert_refused("home h", "--disk 4M", "hutch home discard h")
    hutch.call("start", *small).assert_refused("home h", "--disk 4M")
    assert 6 << 20 <= listed(hutch)["h"]["size_bytes"] < 7 << 20
    assert hutch.sh("ls; chmod 700 d; rm d/big", *HOME, "--disk", "8M").out == "d"
    assert hutch.sh("touch more", *small).code == 0


def test_mount_points_come_and_go_and_hide_nothing_for_good(hutch):
    file = hutch.write("data/file", "granted")
    assert hutch.sh("echo own > both", *HOME).code == 0
    grants = [f"--ro={file}:/home/user/{name}" for name in ("both", "new", "a/b/new", "c/new")]
    script = "cat both new a/b/new; echo mine > c/mine"
    assert hutch.sh(script, *HOME, *grants).out == "granted" * 3
    assert hutch.sh("find *; cat both", *HOME).out.split() == ["both", "c", "c/mine", "own"]


def test_links_in_a_home_are_not_followed_on_the_host(hutch):
    victim, data = hutch.mkdir("victim"), hutch.write("data/file", "granted").parent
    plant = f"rm -r .config .gitconfig; for n in .config in; do ln -s {victim} $n; done"
    assert (
        hutch.sh(f"{plant}; ln -s {victim}/new .gitconfig; ln -s {victim}/new f", *HOME).code == 0
    )
    grants = ("--ro", f"{data}:/home/user/in/data", "--ro", f"{data}/file:/home/user/f")
    result = hutch.sh("cat in/data/file f; readlink in.aside-*", *HOME, *grants)
    assert result.out == f"grantedgranted{victim}"
    assert len(result.messages("was in the way")) == 3
    assert os.listdir(victim) == []

    # Now the links stand where hutch is about to remove what it made.
    hutch.mkdir("victim/data")
    with hutch.running(f"{WAIT} mv in moved; ln -s {victim} in", *HOME, *grants) as process:
        finish(process)
    assert hutch.sh("readlink in", *HOME).out == str(victim)
    assert hutch.call("home", "discard", "h").code == 0
    assert os.listdir(victim) == ["data"]


@pytest.mark.slow
def test_a_locked_and_deep_home_starts_and_is_discarded(hutch):
    code = """
        import os
        for _ in range(1500):
            os.mkdir("deep"); os.chdir("deep"); os.chmod("..", 0o100)
        os.chmod("/home/user/.config", 0); os.chmod("/home/user", 0)
    """
    assert hutch.python(code, *HOME).code == 0
    assert hutch.sh("touch new; ls", *HOME).out.split() == ["deep", "new"]
    assert listed(hutch)["h"]["size_bytes"] is not None
    assert hutch.call("home", "discard", "h").code == 0
    assert os.listdir(hutch.folder / STORE) == []


def test_no_setuid_file_or_device_gets_into_a_home(hutch):
    assert hutch.attempt("open('f', 'w'); os.chmod('f', 0o755)", *HOME) == "ok"
    for code in (
        "os.chmod('f', 0o4755)",
        "os.open('g', os.O_CREAT, 0o4755)",
        "os.mknod('null', 0o20666, os.makedev(1, 3))",
    ):
        assert hutch.attempt(code, *HOME) in ("EPERM", "EACCES")
    modes = [path.lstat().st_mode for path in files(hutch).iterdir()]
    assert not any(mode & 0o6000 or stat.S_ISCHR(mode) for mode in modes)


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "moved"])
def test_no_grant_shows_a_home_or_lets_anything_be_planted_there(hutch, moved):
    if moved:
        (hutch.mkdir(os.path.dirname(STORE)) / "homes").symlink_to(hutch.mkdir("disk"))
    assert hutch.sh("echo secret > note", *HOME).code == 0
    real = files(hutch).resolve()
    script = f"cat {real}/note; mkdir {real.parents[1]}/planted; echo control > shown; cat shown"
    assert hutch.sh(script, "--rw", ".").out == "control"
    assert list(listed(hutch)) == ["h"]
    hutch.run("--ro", real, "true").assert_refused("state")
    with started(hutch) as box:
        assert hutch.call("grant", box.id, "--ro", real).code == 125
        hutch.call("grant", box.id, "--rw", hutch.folder)
        assert "secret" not in box.exec("cat", real / "note").stdout


def age(top, days):
    for path in top, *top.rglob("*"):
        os.utime(path, (time.time() - days * DAY,) * 2, follow_symlinks=False)


def test_prune_takes_only_what_has_long_been_unused(hutch):
    for name in "old", "read", "changed", "young":
        assert hutch.sh("touch note", "--home", name).code == 0
        age(files(hutch, name).parent, 2 if name == "young" else 40)
    assert hutch.sh("cat note", "--home", "read").code == 0
    age(files(hutch, "read"), 40)
    # As by a sandbox that ran for long, and was killed.
    os.utime(files(hutch, "changed") / "note")
    table = [line.split(None, 2) for line in hutch.call("home", "list").out.splitlines()]
    assert {"NAME": "LAST USED", "old": "40d ago", "young": "2d ago"}.items() <= {
        row[0]: row[2] for row in table
    }.items()
    assert hutch.call("home", "prune", "--older-than", "30d").out == "old"
    assert hutch.call("home", "prune", "--older-than", "1d", "--json").out == '["young"]'
    assert list(listed(hutch)) == ["changed", "read"]


def test_a_killed_sandbox_leaves_its_files_and_no_lock(hutch):
    grant = f"{hutch.write('file')}:/home/user/mounted"
    with hutch.running(f"echo saved > note; {WAIT}", *HOME, "--ro", grant) as process:
        process.kill()
    assert hutch.sh("cat note", *HOME).out == "saved"
    eventually(lambda: not listed(hutch)["h"]["in_use"])
    assert hutch.sh("ls", *HOME).out == "note"


@pytest.mark.ordinary
@pytest.mark.slow
@pytest.mark.parametrize("call", ["mkdirat", "flock", "rename", "symlinkat", "unlinkat"])
def test_a_kill_at_any_step_leaves_a_usable_home_or_none(hutch, call):
    def killed_at(count, *line):
        calls = f"/^{call}"
        inject = f"--inject={calls}:signal=KILL:when={count}"
        traced = hutch.within("strace", "-o/dev/null", f"--trace={calls}", inject)
        return traced.call(*line).code == -9

    kills = 0
    for count in range(1, 30):
        was_killed = killed_at(count, "run", *HOME, "true")
        assert hutch.sh("mkdir d; touch d/a d/b", *HOME).stderr == ""
        was_killed |= killed_at(count, "run", *HOME, "true")
        was_killed |= killed_at(count, "home", "discard", "h")
        assert hutch.sh("ls d || echo new", *HOME).out in ("a\nb", "new")
        assert hutch.call("home", "discard", "h").code == 0
        assert os.listdir(hutch.folder / STORE) == []
        if not was_killed:
            break
        kills += 1
    assert 0 < kills < 29
