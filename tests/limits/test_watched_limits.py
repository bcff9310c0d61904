"""Without a cgroup, the supervisor holds a sandbox to its memory and CPU time.

Every hog has an end of its own, in case the limit fails.
"""

import textwrap

import pytest

import outer
from harness import PYTHON
from live import ask, started

MIB = 1 << 20
WATCHED = ("--without", "cgroup")
WEAK = ("--without", "cgroup,namespaces")
TIERS = pytest.mark.parametrize("tier", [WATCHED, WEAK], ids=["full", "weak"])
START = """
import ctypes, mmap, os, signal, subprocess, threading, time
libc, MIB = ctypes.CDLL(None), 1 << 20
def fill(file, mebibytes):
    for _ in range(mebibytes):
        file.write(b"x" * MIB)
def burn(seconds):
    while time.process_time() < seconds:
        pass
"""
HOLD = "\ntime.sleep(20)"
UNDUMPABLE = "libc.prctl(4, 0); "
MEMFD = "fill(file := open(os.memfd_create('x'), 'wb'), 96)"
HOGS = {
    "heap": "held = b'x' * (96 * MIB)",
    "undumpable": UNDUMPABLE + "os.fork(); held = b'x' * (40 * MIB)",
    "children": "os.fork(); os.fork(); held = b'x' * (24 * MIB)",
    "copies": """
        held = bytearray(b'x') * (24 * MIB)
        os.fork(); os.fork(); held[::4096] = bytes(6144)
    """,
    "orphan": "os.fork() or os.fork() and os._exit(0) or (held := b'x' * (96 * MIB))",
    "without its first thread": """
        def hog():
            time.sleep(0.1); held = b'x' * (96 * MIB); time.sleep(20)
        threading.Thread(target=hog).start(); libc.pthread_exit(0)
    """,
    "shared mapping": "fill(held := mmap.mmap(-1, 96 * MIB), 96)",
    "memfd": MEMFD,
}
IN_NAMESPACES = {
    "scratch file": "fill(open('/tmp/file', 'wb'), 96)",
    "deleted file": "file = open('/dev/shm/f', 'wb'); os.remove(file.name); fill(file, 96)",
    "undumpable memfd": UNDUMPABLE + MEMFD,
    "detached segments": """
        libc.shmat.restype = ctypes.c_void_p
        for _ in range(12):
            at = libc.shmat(libc.shmget(0, 8 * MIB, 0o600), None, 0)
            ctypes.memset(at, 1, 8 * MIB); libc.shmdt(ctypes.c_void_p(at))
    """,
}
FITTING = {
    "forking server": """
        held = b'x' * (40 * MIB)
        for _ in range(10):
            for _ in range(8):
                if os.fork() == 0:
                    time.sleep(0.03); os._exit(0)
            for _ in range(8):
                os.wait()
    """,
    "spawner": """
        held = b'x' * (40 * MIB)
        for _ in range(200):
            os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)
    """,
    "mapped scratch file": """
        file = open('/dev/shm/f', 'w+b'); file.truncate(40 * MIB)
        fill(held := mmap.mmap(file.fileno(), 0), 40); time.sleep(0.2)
    """,
    "mapped memfd": """
        os.ftruncate(file := os.memfd_create('x'), 40 * MIB)
        fill(held := mmap.mmap(file, 0), 40); time.sleep(0.2)
    """,
    "untouched reserve": "held = mmap.mmap(-1, 4096 * MIB); time.sleep(0.2)",
}


def python(hutch, code, *options, hold=""):
    program = START + textwrap.dedent(code) + hold
    return outer.with_own_processes(hutch).python(program, *options)


def assert_struck(result, status):
    assert (result.code, result.report["status"]) == (137, status), result
    assert result.report["enforced"]["limited_by"][status] == "supervisor"
    assert len(result.messages(f"--{status.replace('_', '-')}")) == 1, result


@TIERS
@pytest.mark.parametrize("name", HOGS)
def test_hog_is_killed(hutch, tier, name):
    result = python(hutch, HOGS[name], "--memory", "64M", *tier, hold=HOLD)
    assert_struck(result, "memory")
    assert result.report["peak_memory_bytes"] > 64 * MIB


@pytest.mark.parametrize("name", IN_NAMESPACES)
def test_memory_that_no_process_maps_counts(hutch, name):
    result = python(hutch, IN_NAMESPACES[name], "--memory", "64M", *WATCHED, hold=HOLD)
    assert_struck(result, "memory")


@pytest.mark.parametrize("name", FITTING)
def test_shared_pages_count_once(hutch, name):
    result = python(hutch, FITTING[name], "--memory", "64M", *WATCHED)
    assert (result.code, result.stderr) == (0, "")
    assert result.report["peak_memory_bytes"] < 64 * MIB


def test_a_grant_in_place_of_scratch_space_is_not_taken_for_it(hutch):
    covering = [f"--rw={hutch.mkdir('big')}:{place}" for place in ("/dev/shm", "/home/user")]
    options = ("--memory", "64M", *covering, *WATCHED)
    assert python(hutch, "fill(open('/dev/shm/f', 'wb'), 96); time.sleep(0.1)", *options).code == 0
    assert_struck(python(hutch, IN_NAMESPACES["scratch file"], *options, hold=HOLD), "memory")


@pytest.mark.no_cgroup
@pytest.mark.slow
def test_default_limit_holds_for_a_user_with_no_cgroup(hutch):
    assert_struck(python(hutch, "held = b'x' * (2600 * MIB)", hold=HOLD), "memory")


def test_short_command_has_a_peak(hutch):
    report = python(hutch, "held = b'x' * (32 * MIB)", *WATCHED).report
    assert 32 * MIB < report["peak_memory_bytes"] < 64 * MIB


SPENDERS = {
    "itself": "burn(20)",
    "undumpable": UNDUMPABLE + "burn(20)",
    "exited children": "for _ in range(5000): subprocess.run('/bin/true')",
    "orphans": """
        for _ in range(200):
            if os.fork() == 0:
                os.fork() or burn(0.02); os._exit(0)
            os.wait(); time.sleep(0.03)
    """,
    "children that nobody waits for": """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(200):
            if os.fork() == 0:
                burn(0.03); os._exit(0)
            time.sleep(0.04)
    """,
}


@TIERS
@pytest.mark.parametrize("name", SPENDERS)
def test_cpu_time_of_the_whole_tree_counts(hutch, tier, name):
    result = python(hutch, SPENDERS[name], "--cpu-time", "300ms", *tier)
    assert_struck(result, "cpu_time")
    assert result.report["cpu_ms"] >= 300


def test_time_of_children_counts_once(hutch):
    code = """
        for _ in range(10):
            if os.fork() == 0:
                burn(0.05); os._exit(0)
            os.wait()
    """
    assert python(hutch, code, "--cpu-time", "900ms", *WATCHED).code == 0


@TIERS
def test_live_sandbox_loses_only_its_largest_process(hutch, tier):
    hog = (PYTHON, "-ISc", START + HOGS["heap"] + HOLD)
    with started(hutch, "--memory", "64M", *tier) as box:
        daemon = box.sh("sleep 600 >/dev/null 2>&1 & echo $!").out
        result = box.exec(*hog)
        assert (result.code, len(result.messages("--memory"))) == (137, 1)
        assert box.sh(f"test -e /proc/{daemon}").code == 0


@TIERS
def test_memory_limit_of_a_live_sandbox_can_change(hutch, tier):
    hog = (PYTHON, "-ISc", START + HOGS["heap"] + "; time.sleep(float(os.environ['HOLD']))")
    with started(hutch, "--memory", "none", *tier) as box:
        assert box.info()["enforced"]["limited_by"]["memory"] is None
        assert hutch.call("limit", box.id, "--memory", "64M").code == 0
        assert box.info()["enforced"]["limited_by"]["memory"] == "supervisor"
        assert box.exec(*hog, options=("--env", "HOLD=20")).code == 137
        assert hutch.call("limit", box.id, "--memory", "256M").code == 0
        assert box.exec(*hog, options=("--env", "HOLD=0.2")).code == 0


def test_change_that_cannot_hold_is_refused_whole(hutch):
    with started(hutch, *WATCHED) as box:
        assert box.sh("head -c 32M /dev/zero >/tmp/file").code == 0
        assert 32 * MIB <= ask(box, "info")["memory_bytes"] < 40 * MIB
        hutch.call("limit", box.id, "--memory", "16M").assert_refused("free some")
        hutch.call("limit", box.id, "--memory", "1G", "--cpus", "1").assert_refused("no cgroup")
        assert box.info()["enforced"]["limits"]["memory"] == 2048 * MIB


def test_without_cgroup_keeps_the_defaults_and_refuses_a_quota(hutch):
    result = hutch.run(*WATCHED, "true")
    means = {"memory": "supervisor", "pids": "rlimit", "disk": "tmpfs"}
    assert (result.stderr, result.report["enforced"]["limited_by"]) == ("", means)
    hutch.run(*WATCHED, "--cpus", "1", "true").assert_refused("--cpus", "--cpu-time")


@pytest.mark.root
def test_proc_that_hides_processes_is_no_silent_gap(hutch):
    stranger = "setpriv --reuid 43210 --regid 43210 --clear-groups"
    script = f'mount -t proc -o hidepid=2 proc /proc; {stranger} "$@"'
    hidden = hutch.within("unshare", "--mount", "--pid", "--fork", "sh", "-ec", f"{script}; :", "-")
    hidden.call("run", "--memory", "64M", "true").assert_refused("--memory", "hidepid")
    assert hidden.call("run", "true").messages("memory is not limited")
