"""Whoever owns the guest's kernel has no more than the options grant, and can't harm the caller."""

import random
import time
from pathlib import Path

import pytest

from host import descendant_named
from lab import ALLOWED, CURL, HELLO_URL
from lab_servers import OTHER_ADDRESS
from live import eventually
from vms import MONITOR

pytestmark = pytest.mark.slow


@pytest.mark.ordinary
@pytest.mark.network
def test_root_in_the_guest_has_only_what_is_granted(online, vm):
    project = online.write("project/a", "granted").parent
    online.write("project/.env", "masked")
    outside = online.write("outside", "ungranted")
    curl = " ".join(CURL)
    # /tmp/raw is the monitor's own view, without the guest's mounts on it.
    script = f"""id -u; mkdir /tmp/raw
        mount --bind / /tmp/raw; cd /tmp/raw; cat .{project}/a; echo
        cat .{project}/.env .{outside}
        for file in .{project}/a ./usr/new ./.hutch/vm/qemu ./proc/[0-9]*/mem; do
            echo x | dd of=$file conv=notrunc 2>&1 | grep -c 'Read-only'
        done | sort -u
        {curl} {HELLO_URL}; echo; {curl} http://{OTHER_ADDRESS} || echo refused"""
    result = online.sh(script, *vm, "--user=root", "--ro", project, "--allow-net", ALLOWED)
    assert result.out.split() == ["0", "granted", "1", "hello", "refused"]
    assert (project / "a").read_text() == "granted"


@pytest.mark.ordinary
def test_root_in_the_guest_cannot_pass_the_limits(hutch, vm):
    script = """echo 0 >/sys/fs/cgroup/cgroup.procs; awk '/MemTotal/ {print $2}' /proc/meminfo
        head -c 9M /dev/zero 2>&1 >~/big | grep -c 'No space'; while :; do :; done"""
    result = hutch.sh(script, *vm, "--user=root", "--disk=8M", "--cpu-time=6s")
    memory, refusals = map(int, result.stdout.split())
    assert (memory < 512 << 10, refusals, result.report["status"]) == (True, 1, "cpu_time")


# The agent is still closing descriptors, so each is copied first and looked at then.
GARBLE = """
import contextlib, ctypes, os, stat, time
agent, libc = os.pidfd_open(os.getppid()), ctypes.CDLL(None)
for number in range(3, 20):
    copy = libc.syscall(438, agent, number, 0)
    if copy >= 0 and stat.S_ISSOCK(os.fstat(copy).st_mode):
        with contextlib.suppress(OSError):
            os.write(copy, GARBAGE)
time.sleep(100)
"""


@pytest.mark.ordinary
@pytest.mark.parametrize(
    "garbage", [r"b'\xff\x1b[2J\n'", "b'x' * 5_000_000", r"""b'{"bytes":1e99}\n'"""]
)
def test_garbage_from_the_guest_is_an_error(hutch, vm, garbage):
    result = hutch.python(GARBLE.replace("GARBAGE", garbage), *vm, "--user=root")
    assert (result.code, result.messages("makes no sense") != []) == (125, True), result
    assert "\x1b" not in result.stderr


@pytest.mark.ordinary
@pytest.mark.parametrize(
    ("script", "message"),
    [("kill -STOP $PPID; sleep 100", "stopped answering"), ("kill -KILL $PPID", "guest stopped")],
)
def test_a_guest_that_falls_silent_is_an_error(hutch, vm, script, message):
    result = hutch.sh(f"sleep 1; {script}", *vm, "--user=root")
    assert (result.code, message in result.report["error"]) == (125, True), result


def processes_of(uid):
    owners = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            owners[(folder / "cmdline").read_bytes()] = folder.stat().st_uid
        except OSError:
            continue
    return [line for line, owner in owners.items() if owner == uid and b"vm" in line]


@pytest.mark.ordinary
def test_a_kill_at_any_moment_leaves_nothing(hutch, vm):
    def files():
        return sorted(Path(f"/var/tmp/hutch-system-{hutch.caller.uid}").glob("vm-*/*/*"))

    assert hutch.run(*vm, "true").code == 0
    before, dice = files(), random.Random(1)
    for _ in range(12):
        with hutch.spawn(*vm, "sleep", "100"):
            time.sleep(dice.random() ** 2)
        eventually(lambda: not processes_of(hutch.caller.uid))
    assert (files(), list(hutch.folder.iterdir())) == (before, [])


def runnable_places(pid):
    mounts = map(str.split, Path(f"/proc/{pid}/mountinfo").read_text().splitlines())
    return {it[4] for it in mounts if "noexec" not in it[5].split(",")}


@pytest.mark.root
def test_the_monitor_can_run_nothing_that_the_guest_writes(hutch, vm):
    project = hutch.mkdir("project")
    script = f"cp /bin/echo {project}/echo; {project}/echo ready; sleep 100"

    def places(program, *options):
        with hutch.running(script, *options, "--rw", project) as process:
            return runnable_places(descendant_named(process.pid, program))

    assert str(project) in places("sleep")
    assert places(MONITOR, *vm) == {"/.hutch/vm"}


@pytest.mark.root
def test_kvm_either_boots_or_is_a_clear_error(hutch, vm):
    result = hutch.run("--vm", *vm[2:], "true")
    if result.code == 0:
        assert result.report["enforced"]["vm"] == "kvm"
    else:
        result.assert_refused("/dev/kvm", "--vm-emulated")
