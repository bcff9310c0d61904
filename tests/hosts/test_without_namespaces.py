"""`--without namespaces`: Landlock and seccomp alone keep the host out of reach.

Every target is a file, socket or process that the test made.
"""

import json
import os
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest

import host
import outer
from harness import PATIENCE_SECONDS, PYTHON
from live import started

TIER = "--without=namespaces"
X86_64 = os.uname().machine == "x86_64"

# Like a stock container, it refuses new namespaces, clone3, pidfd_getfd and the mount API.
CONTAINER = f"""
import ctypes, os, struct, sys
clone, unshare, mount = {(56, 272, 165) if X86_64 else (220, 97, 40)}
code = [(0x20, 0, 0, 0), (0x15, 0, 1, 435), (6, 0, 0, 0x50026)]
for number in (unshare, mount, 428, 429, 430, 431, 432, 433, 438, 442):
    code += [(0x15, 0, 1, number), (6, 0, 0, 0x50001)]
code += [(0x15, 0, 3, clone), (0x20, 0, 0, 16), (0x45, 0, 1, 0x7E020000), (6, 0, 0, 0x50001)]
code += [(6, 0, 0, 0x7FFF0000)]
body = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(body)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def bystander(hutch):
    """Another process of the same caller."""
    with subprocess.Popen(["sleep", "600"], **hutch.caller.popen_options()) as process:
        yield process
        process.kill()


@pytest.fixture
def temporary(hutch):
    """Where hutch is told to make its scratch space."""
    return hutch.mkdir("temporary")


@pytest.mark.guest
def test_runs_from_landlock_abi_6_on_and_is_refused_below(hutch):
    script = "touch $TMPDIR/f; chmod 640 $TMPDIR/f; stat -c %a $TMPDIR/f; kill -0 $PPID || echo no"
    result = hutch.sh(script, TIER)
    if hutch.run("true").report["enforced"]["landlock_abi"] < 6:
        result.assert_refused("ABI 6", "6.12")
    else:
        assert result.out.split() == ["640", "no"]
        assert result.report["enforced"]["namespaces"] is False
        assert result.report["enforced"]["limits"]["disk"] is None


def test_runs_where_a_container_forbids_namespaces(hutch):
    contained = hutch.within(PYTHON, "-ISc", CONTAINER)
    contained.run("--without=cgroup", "true").assert_refused("namespaces")
    script = "touch f; chmod 600 f; stat -c %a f"
    assert contained.sh(script, TIER, "--without=cgroup").out == "600"


def test_command_has_no_capabilities(hutch):
    status = host.parse_status(hutch.run(TIER, "cat", "/proc/self/status").out)
    assert [int(status[name], 16) for name in ("CapEff", "CapPrm", "NoNewPrivs")] == [0, 0, 1]


def test_files_are_reached_only_as_granted(hutch):
    file = hutch.write("data/file")
    for mode, grant, expected in [
        ("r", (), "EACCES"),
        ("r", ("--ro", file.parent), "ok"),
        ("w", ("--ro", file.parent), "EACCES"),
        ("w", ("--rw", file.parent), "ok"),
    ]:
        assert hutch.attempt(f"open('{file}', '{mode}')", TIER, *grant) == expected


@pytest.mark.parametrize("folder", ["/", "/etc", "/dev", "/dev/shm", "/proc", "/tmp"])
def test_hosts_folders_cannot_be_listed(hutch, folder):
    assert hutch.attempt(f"os.listdir('{folder}')", TIER) == "EACCES"
    assert hutch.attempt_outside(f"os.listdir('{folder}')") == "ok"


@pytest.mark.parametrize(
    "act",
    [
        "open('/proc/{}/cmdline')",
        "open('/proc/{}/environ')",
        "os.kill({}, 0)",
        "import resource; resource.prlimit({}, resource.RLIMIT_NOFILE, (64, 64))",
        "os.setpriority(os.PRIO_PROCESS, {}, 19)",
        "os.sched_setaffinity({}, os.sched_getaffinity(0))",
        "os.sched_setscheduler({}, os.SCHED_BATCH, os.sched_param(0))",
        f"libc('syscall', {251 if X86_64 else 30}, 1, {{}}, 3 << 13)",
    ],
)
def test_process_can_act_on_itself_and_not_on_the_callers_others(hutch, bystander, act):
    assert hutch.attempt(act.format(bystander.pid), TIER) in {"EPERM", "EACCES"}
    assert hutch.attempt_outside(act.format(bystander.pid)) == "ok"
    itself = "' + str(os.getpid()) + '" if "/proc" in act else "os.getpid()"
    assert hutch.attempt(act.format(itself), TIER) == "ok"


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
@pytest.mark.parametrize("place", ["loopback", "path", "abstract"])
def test_hosts_sockets_are_out_of_reach(hutch, place, kind):
    family = socket.AF_INET if place == "loopback" else socket.AF_UNIX
    path = hutch.folder / "socket"
    with socket.socket(family, getattr(socket, kind)) as server:
        server.bind({"loopback": ("127.0.0.1", 0), "path": str(path), "abstract": ""}[place])
        if kind == "SOCK_STREAM":
            server.listen()
        if place == "path":
            path.chmod(0o777)
        address = server.getsockname()
        acts = [f"socket.socket({family:d}, socket.{kind}).connect({address!r})"]
        if (family, kind) == (socket.AF_UNIX, "SOCK_DGRAM"):
            acts += [f"socket.socketpair(type=socket.{kind})[0].sendto(b'x', {address!r})"]
        for act in acts:
            assert hutch.attempt(act, TIER, "--rw", hutch.folder) == "EACCES"
            assert hutch.attempt_outside(act) == "ok"


@pytest.mark.parametrize(
    "act",
    [
        "libc('shmctl', libc('shmget', 0, 4096, 0o600), 0, None)",
        "libc('semctl', libc('semget', 0, 1, 0o600), 0, 0)",
        "libc('msgctl', libc('msgget', 0, 0o600), 0, None)",
        "libc('mq_open', b'/q', os.O_CREAT, 0o600, None); libc('mq_unlink', b'/q')",
        "libc('inotify_add_watch', libc('inotify_init'), b'.', 1)",
    ],
)
def test_ipc_and_watches_that_would_be_the_hosts_are_absent(hutch, act):
    assert hutch.attempt(act, TIER) == "ENOSYS"
    assert hutch.attempt(act, "--without=landlock") == "ok"


@pytest.mark.parametrize(
    "act",
    [
        "os.chmod(path, 0o600)",
        "os.chmod(path, 0o600, follow_symlinks=False)",
        "os.fchmod(os.open(path, os.O_RDONLY), 0o600)",
        "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o600)",
        "os.symlink(path, 'link'); os.chmod('link', 0o600)",
        "os.chmod(os.path.relpath(path), 0o600)",
        "os.chmod('file', 0o600, dir_fd=os.open(os.path.dirname(path), os.O_PATH))",
        "os.utime(path, (1, 2))",
        "os.utime(os.open(path, os.O_RDONLY), (1, 2))",
        "os.chown(path, os.getuid(), os.getgid()); os.chmod(path, 0o600)",
    ],
)
def test_modes_times_and_owners_change_only_in_writable_places(hutch, act):
    file = hutch.write("data/file")
    before, code = file.stat(), f"path = '{file}'; {act}"
    assert hutch.attempt(code, TIER, "--ro", file.parent) == "EPERM"
    assert file.stat().st_ctime_ns == before.st_ctime_ns
    assert hutch.attempt(code, TIER, "--rw", file.parent) == "ok"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 or file.stat().st_mtime == 2


def test_change_to_a_link_does_not_reach_its_target(hutch):
    file = hutch.write("file")
    before = file.stat().st_ctime_ns
    script = f"ln -s {file} link; touch -hd @7 link; chown -h $(id -u) link; stat -c %Y link"
    assert hutch.sh(script, TIER).out == "7"
    assert file.stat().st_ctime_ns == before


def test_link_swapped_during_a_change_does_not_lead_out(hutch):
    file = hutch.write("file")
    code = f"""
        import os
        open("own", "w")
        os.symlink("own", "link")
        is_swapper = os.fork() == 0
        while is_swapper:
            for target in ("own", "{file}"):
                os.symlink(target, "next")
                os.rename("next", "link")
        done = refused = 0
        while min(done, refused) < 100:
            try:
                os.chmod("link", 0o600)
                done += 1
            except OSError:
                refused += 1
    """
    assert hutch.python(code, TIER).code == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o644


@pytest.mark.parametrize(
    ("act", "refusal"),
    [
        ("os.chmod('file', 0o4755)", "EPERM"),
        ("os.setxattr('file', 'user.note', b'x')", "ENOTSUP"),
    ],
)
def test_setuid_bits_and_extended_attributes_are_never_set(hutch, act, refusal):
    hutch.write("file")
    assert hutch.attempt(act, TIER, "--rw", ".") == refusal
    assert hutch.attempt_outside(act) == "ok"


@pytest.mark.root
def test_root_cannot_give_a_file_away(hutch):
    hutch.write("file")
    assert hutch.attempt("os.chown('file', 5, 5)", TIER, "--rw", ".") == "EPERM"
    assert hutch.attempt_outside("os.chown('file', 5, 5)") == "ok"


def test_custom_profile_cannot_open_what_the_namespaces_would_guard(hutch):
    group = {"reason": "test", "action": "allow", "syscalls": ["keyctl"]}
    profile = {"version": 1, "extends": "default", "groups": [group]}
    options = ("--seccomp", hutch.write("profile.json", json.dumps(profile)))
    act = f"libc('syscall', {250 if X86_64 else 219}, 0, -2, 1)"
    assert hutch.attempt(act, TIER, *options) == "ENOSYS"
    assert hutch.attempt(act, *options) == "ok"


def test_command_of_a_live_sandbox_can_signal_only_its_own_processes(hutch):
    with started(hutch, TIER) as box:
        earlier = box.sh("sleep 600 >/dev/null 2>&1 & kill -0 $! && echo $!").out
        assert "not permitted" in box.sh(f"kill -0 {earlier}").stderr


def test_real_programs_work(hutch):
    script = f"""
        set -e
        echo 'int main() {{ return 0; }}' > a.c; gcc a.c; ./a.out
        git init -q .; git add a.c; git -c user.name=a -c user.email=a@b commit -qm a
        touch -d @1000 a.out; tar cf a.tar a.out; mkdir out; tar xf a.tar -C out; cp -a out copy
        {PYTHON} -c 'import asyncio, shutil; asyncio.new_event_loop(); shutil.copy2("a.c", "b")'
        stat -c '%a %Y' copy/a.out
    """
    result = hutch.sh(script, TIER, "--quiet")
    assert (result.out, result.stderr) == ("755 1000", "")


@pytest.mark.once
@pytest.mark.slow
def test_venv_gets_its_pip(hutch):
    assert hutch.sh(f"{PYTHON} -m venv venv && venv/bin/pip --version", TIER).out.startswith("pip")


@pytest.mark.slow
def test_scratch_is_private_and_removed_however_it_was_left(hutch, temporary):
    kept = hutch.write("kept/file")
    code = f"""
        import os
        print(oct(os.stat("..").st_mode), os.environ["HOME"], os.environ["TMPDIR"])
        os.mkdir("tree")
        for _ in range(3000):
            os.mkdir("top")
            os.symlink("{kept.parent}", "top/link")
            os.rename("tree", "top/1")
            os.chmod("top/1", 0)
            os.rename("top", "tree")
        os.chmod(".", 0)
    """
    result = outer.with_own_processes(hutch).python(code, TIER, env={"TMPDIR": str(temporary)})
    mode, *folders = result.out.split()
    assert mode == "0o40700"
    assert [Path(folder).parent.parent for folder in folders] == [temporary, temporary]
    assert list(temporary.iterdir()) == []
    assert kept.exists()
    assert stat.S_IMODE(kept.parent.stat().st_mode) == 0o755


@pytest.mark.usefixtures("orphans")
@pytest.mark.parametrize("end", ["exit", "supervisor", "warden", "init"])
def test_nothing_is_left_after_an_exit_or_a_kill(hutch, temporary, end):
    script = "touch file; (setsid sh -c 'sleep 600 & sleep 600' &); echo ready; read line"
    with hutch.running(script, TIER, env={"TMPDIR": str(temporary)}) as process:
        host.descendant_named(process.pid, "sleep")
        warden, init, *_ = host.descendants(process.pid)
        assert list(temporary.iterdir())
        if end == "exit":
            process.stdin.close()
        else:
            victims = {"supervisor": process.pid, "warden": warden, "init": init}
            os.kill(victims[end], signal.SIGKILL)
        if end == "warden":
            process.kill()
        process.wait(PATIENCE_SECONDS)
        assert host.eventually(lambda: not host.survivors())
    assert list(temporary.iterdir()) == []


def test_suspending_hutch_stops_the_whole_tree_and_nothing_else(hutch, bystander):
    script = "(setsid sleep 600 &); echo ready; read line"
    with hutch.running(script, TIER, process_group=0) as process:
        sleeper = host.descendant_named(process.pid, "sleep")
        process.send_signal(signal.SIGTSTP)
        for pid in (sleeper, process.pid):
            assert host.eventually(lambda pid=pid: host.status(pid)["State"].startswith("T"))
        assert not host.status(bystander.pid)["State"].startswith("T")
        process.send_signal(signal.SIGCONT)
        assert host.eventually(lambda: host.status(sleeper)["State"].startswith("S"))


def test_timeout_ends_a_process_that_keeps_changing_its_id_and_spares_others(hutch):
    hopper = """
import os, time
if os.fork():
    time.sleep(600)
end = time.time() + 60
while time.time() < end and not os.fork():
    os.setsid()
os._exit(0)
"""
    script = f"""
        sleep 600 &
        hutch run {TIER} --timeout 1s {PYTHON} -ISc "$0"
        echo $?; kill $! && echo spared; wait; echo /proc/[0-9]*
    """
    result = outer.with_own_processes(hutch).outside("sh", "-c", script, hopper)
    assert result.out.split() == ["124", "spared", "/proc/1"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--ro inner:/data", "DEST"),
        ("--disk 1M", "--disk"),
        ("--ro . --hide inner", "--hide"),
        ("--rootfs /", "--rootfs"),
        ("--rw . --ro inner", "inside --rw"),
        ("--without landlock", "landlock"),
        ("--without seccomp", "seccomp"),
        ("--without cgroup --pids 10", "--pids"),
        ("--cwd /tmp", "--cwd"),
    ],
)
def test_what_cannot_be_enforced_is_refused(hutch, temporary, options, named):
    hutch.mkdir("inner")
    refused = hutch.run(TIER, *options.split(), "echo", "ran", env={"TMPDIR": str(temporary)})
    refused.assert_refused(named, "--without namespaces")
    assert list(temporary.iterdir()) == []
    assert hutch.run(*options.split(), "echo", "ran").out == "ran"
