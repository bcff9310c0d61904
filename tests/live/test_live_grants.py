"""Paths that are granted and revoked while code runs, and limits that change."""

import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from harness import ATTEMPT, PYTHON
from host import descendant_named, status
from hutchbox import Sandbox, SandboxError
from live import eventually, started

# Each takes hold of the grant in its own way, and keeps nothing else of it.
HOLDERS = {
    "file": "held = open(path)",
    "map": (
        "libc = ctypes.CDLL(None); fd = os.open(path, os.O_RDONLY)\n"
        "libc.mmap(None, 1, 1, 1, fd, 0); os.close(fd)"
    ),
    "folder": "os.chdir(os.path.dirname(path))",
    "descriptor-in-a-socket": (
        "a, b = socket.socketpair(); fd = os.open(path, os.O_RDONLY)\n"
        "socket.send_fds(a, [b'x'], [fd]); os.close(fd)"
    ),
    "undumpable": "held = open(path); ctypes.CDLL(None).prctl(4, 0)",
}


@pytest.fixture(params=["in-scratch", "elsewhere"])
def place(request, hutch):
    """The caller's folder, once below a scratch folder of the sandbox and once not."""
    if request.param == "in-scratch":
        yield hutch
        return
    parent = "/srv" if os.geteuid() == 0 else Path.home()
    folder = Path(tempfile.mkdtemp(prefix="sandbox-tests-", dir=parent))
    folder.chmod(0o755)
    os.chown(folder, hutch.caller.uid, hutch.caller.gid)
    yield replace(hutch, folder=folder)
    shutil.rmtree(folder)


def attempt(box, code):
    return box.exec(PYTHON, "-ISc", ATTEMPT, code).out


def in_background(box, code, path):
    """Leaves Python running after `code`, and returns its pid."""
    program = (
        f"import ctypes, os, socket, time\npath = {str(path)!r}\n{code}\n"
        "print(os.getpid(), flush=True); time.sleep(1000)"
    )
    return int(
        box.sh(f'({PYTHON} -ISc "$CODE" 2>&1 &) | head -n 1', "--env", f"CODE={program}").out
    )


def gather_a_crowd(box, size):
    assert box.sh(f"cd /; for _ in $(seq {size}); do sleep 1000 >/dev/null 2>&1 & done").code == 0


def is_alive(box, pid):
    return box.sh(f"kill -0 {pid}").code == 0


def revoke(box, path):
    return json.loads(box.hutch.call("revoke", "--json", box.id, "--path", path).out)


def grant(box, *options):
    return box.hutch.call("grant", box.id, *options)


@pytest.mark.guest
def test_path_appears_under_its_own_name_and_vanishes(place):
    note = place.write("data/deep/note", "text")
    place.write("data/private")
    with started(place) as box:
        for _ in range(2):
            assert attempt(box, f"os.stat('{note.parent}')") == "ENOENT"
            assert grant(box, "--ro", "data/deep").code == 0
            assert box.exec("cat", note).out == "text"
            assert box.exec("ls", note.parent.parent).out == "deep"
            assert revoke(box, "data/deep")["ended"] == []
        assert "note" not in box.sh("find /.hutch /var/tmp /srv -name note").stdout


@pytest.mark.parametrize("options", [(), ("--without", "landlock")], ids=["all", "no-landlock"])
def test_read_only_grant_cannot_be_written(place, options):
    closed, opened = place.write("closed/file", "old"), place.write("open/file", "old")
    with started(place, *options) as box:
        grant(box, "--ro", closed.parent)
        grant(box, "--rw", opened.parent)
        for change in ("open('{}', 'w').write('new')", "os.chmod('{}', 0o600)"):
            assert attempt(box, change.format(closed)) == "EROFS"
            assert attempt(box, change.format(opened)) == "ok"
    assert (closed.read_text(), opened.read_text()) == ("old", "new")


def test_single_file_can_be_granted(place):
    file = place.write("a b.csv", "n")
    with started(place) as box:
        grant(box, "--ro", file)
        assert box.exec("cat", file).out == "n"
        revoke(box, file)
        assert attempt(box, f"os.stat('{file}')") == "ENOENT"


@pytest.mark.parametrize("when", ["launch", "later"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_holder_does_not_outlive_the_revoke(place, holder, when):
    note = place.write("data/note", "text")
    with started(place, *(("--ro", note.parent) if when == "launch" else ())) as box:
        if when == "later":
            grant(box, "--ro", note.parent)
        holding = in_background(box, HOLDERS[holder], note)
        bystander = in_background(box, "open(path).read()", note)
        assert revoke(box, note.parent)["ended"] == [{"pid": holding, "name": "python3"}]
        eventually(lambda: not is_alive(box, holding))
        eventually(lambda: "(sleeping)" in box.sh(f"sleep 0.1; cat /proc/{bystander}/status").out)
        assert attempt(box, f"open('{note}')") == "ENOENT"


def test_revoke_finds_a_grant_that_the_workload_has_moved(hutch):
    data = hutch.write("data/note", "text").parent
    with started(hutch, "--ro", f"{data}:/tmp/a/data") as box:
        assert (
            box.sh("mv /tmp/a '/tmp/b c' && cat '/tmp/b c/data/note' && chmod 0 /tmp/b*").out
            == "text"
        )
        revoke(box, data)
        assert box.sh("chmod 700 /tmp/b*; find /tmp -name note").out == ""


def test_revoking_a_folder_with_a_mask_never_bares_it(hutch):
    secret = hutch.write("project/token", "secret")
    hutch.mkdir("project/out")
    with started(hutch, "--ro", "project", "--hide", secret, "--rw", "project/out") as box:
        holding = in_background(box, HOLDERS["folder"], secret)
        bystander = in_background(box, "", secret)
        revoked = revoke(box, "project")
        assert [process["pid"] for process in revoked["ended"]] == [holding]
        assert "out lay inside it" in revoked["warnings"][0]
        assert is_alive(box, bystander)
        assert box.info()["grants"] == []
        grant(box, "--ro", "project").assert_refused("hidden")


@pytest.mark.once
def test_revoking_a_folder_with_a_mask_spares_a_bystander_that_is_spawning(hutch):
    secret = hutch.write("project/.env", "secret")
    # The child waits at the FIFO before its exec, which keeps its parent inside vfork.
    spawn = (
        "os.mkfifo(gate := f'/tmp/{os.getpid()}'); print(os.getpid(), flush=True)\n"
        "wait = (os.POSIX_SPAWN_OPEN, 0, gate, os.O_RDONLY, 0)\n"
        "os.posix_spawn('/bin/true', ['true'], {}, file_actions=[wait])"
    )
    with started(hutch, "--ro", "project") as box:
        holding = in_background(box, f"{HOLDERS['file']}\n{spawn}", hutch.write("project/note"))
        bystander = in_background(box, spawn, secret)
        states = ("grep", "-h", "State:", f"/proc/{holding}/status", f"/proc/{bystander}/status")
        eventually(lambda: box.exec(*states).out.count("disk sleep") == 2)
        ended = [process["pid"] for process in revoke(box, "project")["ended"]]
        assert holding in ended
        assert bystander not in ended
        assert is_alive(box, bystander)


@pytest.mark.once
def test_a_process_that_wakes_itself_during_such_a_revoke_costs_every_process(hutch):
    secret = hutch.write("project/.env", "secret")
    # A stop cancels each timer whose signal is pending, so there are many. Their times are
    # absolute, or a busy machine would leave gaps between them that a whole revoke fits in.
    wake_by_timer = (
        "import signal, struct; signal.signal(18, lambda *_: None)\n"
        "libc, timer = ctypes.CDLL(None), ctypes.c_void_p()\n"
        "for first in range(now := time.monotonic_ns(), now + 5 * 10**9, 500_000):\n"
        "    libc.timer_create(1, struct.pack('8xii48x', 18, 0), ctypes.byref(timer))\n"
        "    libc.timer_settime(timer, 1, struct.pack('4q', 5, 0, *divmod(first, 10**9)), None)"
    )
    with started(hutch, "--ro", "project") as box:
        waker, bystander = (in_background(box, code, secret) for code in (wake_by_timer, ""))
        # Each is inspected, so that many timers fire during the pause.
        gather_a_crowd(box, 30)
        assert {it["pid"] for it in revoke(box, "project")["ended"]} > {waker, bystander}
        assert box.exec("true").code == 0


def pause_a_crowd(box, pool, call, size):
    """Starts `call`, and returns its future when it has paused `size` sleeping processes."""
    gather_a_crowd(box, size)
    first = descendant_named(box.info()["pid"], "sleep")
    future = pool.submit(call)
    while "stopped" not in status(first)["State"] and not future.done():
        time.sleep(0.001)
    return future


@pytest.mark.once
def test_a_command_waits_for_such_a_revoke_to_end(hutch):
    note = hutch.write("project/note", "text")
    hutch.write("project/.env", "secret")
    with (
        started(hutch, "--ro", "project", "--cwd", note.parent) as box,
        ThreadPoolExecutor() as pool,
    ):
        holding = in_background(box, f"os.chdir('/'); {HOLDERS['file']}", note)
        assert box.exec("cat", note).out == "text"
        # Each is inspected, which makes the revoke last.
        revoking = pause_a_crowd(box, pool, partial(revoke, box, "project"), size=200)
        late = box.sh(f"cat {note}; pwd; sleep 1")
        assert (late.code, late.stdout) == (0, box.sh("echo $HOME").out + "\n")
        assert [process["pid"] for process in revoking.result()["ended"]] == [holding]


def test_revoke_that_would_widen_or_change_nothing_is_refused(hutch):
    guarded = hutch.write("project/guarded/file")
    hutch.mkdir("project/other")
    with started(hutch, "--rw", "project", "--ro", guarded.parent) as box:
        for path in ("project/guarded", "project/other"):
            hutch.call("revoke", box.id, "--path", path).assert_refused("lies in the grant of")
        hutch.call("revoke", box.id, "--path", "/opt").assert_refused("not granted")
        assert attempt(box, f"open('{guarded}', 'w')") == "EROFS"


def test_wider_grant_covers_an_inner_one_until_it_is_revoked(place):
    inner, outer = place.write("project/in/file", "inner"), place.write("project/file", "outer")
    with started(place, "--ro", inner.parent) as box:
        assert grant(box, "--ro", "project").code == 0
        assert box.exec("cat", inner, outer).out == "innerouter"
        revoke(box, "project")
        assert box.exec("cat", inner, outer).stdout == "inner"


def test_bad_grants_are_refused(hutch):
    private, project = hutch.mkdir("private"), hutch.mkdir("project")
    hutch.mkdir("data/out")
    with started(hutch, "--rw", project, "--ro", "data") as box:
        box.exec("ln", "-s", private, project / "link")
        grant(box, "--ro", "project/link").assert_refused("planted")
        grant(box, "--ro", "missing").assert_refused("missing")
        grant(box, "--rw", "data/out").assert_refused("revoke it first")
        grant(box, "--ro", "/etc").assert_refused("its own /etc")
        grant(box, "--ro", private, "--rw", private).assert_refused()
        assert len(box.info()["grants"]) == 2
    with started(hutch, "--without", "namespaces") as box:
        grant(box, "--ro", private).assert_refused("--without namespaces")


def test_grant_does_not_follow_a_link_in_scratch_space(hutch):
    data, project = hutch.mkdir("sub/data"), hutch.mkdir("project")
    with started(hutch, "--rw", project) as box:
        box.exec("ln", "-s", project, data.parent)
        grant(box, "--ro", data).assert_refused(data)
    assert not list(project.iterdir())


def test_ps_lists_grants_and_expiry_names_what_it_ended(hutch):
    early, late = hutch.mkdir("early"), hutch.write("late/note")
    with started(hutch, "--rw", early) as box:
        grant(box, "--ro", late.parent, "--for", "1h")
        first, second = box.info()["grants"]
        assert first == {
            "kind": "rw",
            "path": str(early),
            "dest": str(early),
            "expires_in_ms": None,
        }
        assert second["kind"] == "ro"
        assert 0 < second["expires_in_ms"] <= 3_600_000
        holding = in_background(box, HOLDERS["file"], late)
        grant(box, "--ro", late.parent, "--for", "100ms")
        eventually(lambda: box.info()["grants"] == [first])
        assert box.exec("true").messages(f'expired, which ended "python3" (pid {holding})')


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
def test_running_loop_sees_a_folder_come_and_go(place):
    note = place.write("data/note", "text")
    watch = (
        f"import os, time\nseen = None\nwhile True:\n now = os.path.exists('{note}')\n"
        " if now != seen: print(seen := now, flush=True)\n time.sleep(0.005)"
    )
    with Sandbox(quiet=True) as box, box.run([PYTHON, "-c", watch], background=True) as loop:
        steps = [
            lambda: None,
            lambda: box.grant(ro=note.parent),
            lambda: box.revoke(path=note.parent),
            lambda: box.grant(ro=note.parent, seconds=3600),
            lambda: box.grant(ro=note.parent, seconds=0.1),
        ]
        for count, step in enumerate(steps, 1):
            step()
            eventually(lambda count=count: len(loop.stdout.split()) == count)
        assert loop.stdout.split() == ["False", "True", "False", "True", "False"]
        with pytest.raises(SandboxError, match="one path or one host"):
            box.grant()


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
def test_interpreter_that_holds_a_revoked_path_restarts(hutch):
    note = hutch.write("data/note", "text")
    with Sandbox(quiet=True, ro=[note.parent]) as box:
        box.run_python(f"held = open('{note}')")
        assert len(box.revoke(path=note.parent).ended) == 1
        cell = box.run_python("held.read()")
        assert cell.restarted
        assert cell.error.name == "NameError"


@pytest.mark.guest
@pytest.mark.cgroup
def test_limits_change_on_a_live_sandbox(hutch):
    hog = (PYTHON, "-ISc", "b'x' * (96 << 20)")
    forks = "for i in 1 2 3 4 5 6 7 8; do sleep 2 & done; wait"
    with started(hutch, "--memory", "64M") as box:

        def limit(*options):
            return hutch.call("limit", box.id, *options)

        assert box.exec(*hog).code == 137
        assert limit("--memory", "256M").code == 0
        assert box.exec(*hog).code == 0
        assert box.sh(forks).code == 0
        assert limit("--memory", "48M", "--pids", "4", "--cpus", "0.5").code == 0
        assert box.exec(*hog).code == 137
        quota = box.sh("cd /sys/fs/cgroup; cat cpu.max || cat cpu/cpu.cfs_quota_us").stdout
        assert quota.split()[0] == "50000"
        assert "fork" in box.sh(forks).stderr
        limit("--pids", "0").assert_refused("--pids")
        assert limit("--cpus", "none", "--pids", "none").code == 0
        limits = box.info()["enforced"]["limits"]
        assert (limits["memory"], limits["pids"], limits.get("cpus")) == (48 << 20, None, None)


@pytest.mark.no_cgroup
def test_task_limit_cannot_change_without_a_cgroup(hutch):
    with started(hutch) as box:
        hutch.call("limit", box.id, "--pids", "64").assert_refused("no cgroup")


def test_writable_grant_may_not_cover_a_read_only_one(hutch):
    guarded = hutch.write("project/git/config")
    with started(hutch, "--ro", guarded.parent) as box:
        grant(box, "--rw", "project").assert_refused("would cover", guarded.parent)
        assert attempt(box, f"open('{guarded}', 'w')") == "EROFS"


def test_link_can_be_granted_again_after_it_was_pointed_elsewhere(place):
    current = place.folder / "current"
    with started(place) as box:
        for version in ("v1", "v2"):
            current.unlink(missing_ok=True)
            current.symlink_to(place.write(f"{version}/file", version).parent)
            grant(box, "--ro", current)
            assert box.exec("cat", current / "file").out == version
            revoke(box, current)


def test_commands_start_at_home_once_their_folder_is_revoked(hutch):
    with started(hutch, "--rw", ".") as box:
        assert box.exec("pwd").out == str(hutch.folder)
        assert revoke(box, ".")["warnings"] == ["commands now start in /home/user"]
        assert box.exec("pwd").out == "/home/user"
