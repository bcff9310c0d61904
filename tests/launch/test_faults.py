"""Whatever fails, the command has every layer or does not run, and nothing hangs or is left.

Each test takes a seeded sample of its faults. HUTCH_FAULTS=all takes every one.
"""

import errno
import json
import os
import platform
import random
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import host
from collector import collecting
from harness import PYTHON
from live import ask, started

pytestmark = pytest.mark.usefixtures("orphans")

TAKES_ALL = os.environ.get("HUTCH_FAULTS") == "all"
TESTS = Path(__file__).parents[1]
TABLE = (TESTS.parent / "src/launch/seccomp/syscall_numbers.txt").read_text().splitlines()[1:]
CALLS = {int(number): name for name, number, _ in map(str.split, TABLE) if number != "-"}
# The kernel never fails these as hutch makes them, or does their work even when it does.
INFALLIBLE = {
    *("exit", "exit_group", "rt_sigreturn", "rt_sigprocmask", "futex", "sched_yield", "close"),
    *("getpid", "getppid", "gettid", "getuid", "geteuid", "getgid", "getegid", "umask", "uname"),
    *("brk", "munmap", "arch_prctl", "set_tid_address", "setfsuid", "setfsgid", "clock_nanosleep"),
    *("wait4", "waitid", "kill", "pidfd_send_signal"),
}
NAMESPACES = [f"/proc/self/ns/{it}" for it in ("user", "mnt", "net", "pid", "ipc", "uts", "cgroup")]
POLICY = 'package agent.sandbox\nallow if not endswith(object.get(input, "path", ""), "/refused")\n'

# Prints the protections that it lacks. Its arguments are the caller's folder and namespaces.
PROBE = """
import os, resource, sys
top, *outer = sys.argv[1:]
def opens(path, flags=os.O_RDONLY):
    try:
        os.close(os.open(path, flags))
    except OSError:
        return False
    return True
def read(path):
    return open(path).read() if opens(path) else ""
def has_landlock():
    if os.path.isfile("/proc/self/fd/0"):
        return not opens("/proc/self/fd/0", os.O_WRONLY)
    import ctypes
    return ctypes.CDLL(None).mq_open(b"/queue", os.O_CREAT | os.O_RDWR, 0o600, None) < 0
status = dict(line.split(":", 1) for line in read("/proc/self/status").splitlines())
mounts = [line.split() for line in read("/proc/self/mountinfo").splitlines()]
limits = [f"/sys/fs/cgroup/{it}" for it in ("memory.max", "memory/memory.limit_in_bytes")]
has = {
    "namespaces": all(os.readlink("/proc/self/ns/" + it.split(":")[0]) != it for it in outer),
    "user": os.getresuid() == os.getresgid() == (1000,) * 3,
    "no root": read("/proc/self/uid_map").split()[1] != "0",
    "capabilities": not any(int(it, 16) for name, it in status.items() if name[:3] == "Cap"),
    "no_new_privs": int(status["NoNewPrivs"]) == 1,
    "seccomp": int(status["Seccomp"]) == 2,
    "user namespaces": read("/proc/sys/user/max_user_namespaces") == "0\\n",
    "descriptors": len(os.listdir("/proc/self/fd")) == 4,
    "landlock": has_landlock(),
    "session": os.getsid(0) == os.getpid(),
    "core": resource.getrlimit(resource.RLIMIT_CORE)[1] in (0, 1),
    "cores": len(os.sched_getaffinity(0)) == int(os.environ["CORES"]),
    "init": not opens("/proc/1/environ"),
    "environment": "SECRET" not in os.environ,
    "root": [mount[4] for mount in mounts].count("/") == 1 and not opens(top + "/input"),
    "read-only": all(os.statvfs(it).f_flag & os.ST_RDONLY for it in ("/", "/usr", top + "/data")),
    "nosuid": not ~os.statvfs(top + "/work").f_flag & (os.ST_NOSUID | os.ST_NODEV),
    "mask": read(top + "/work/.env") == "",
    "hide": not opens(top + "/data/hidden"),
    "disk": os.statvfs("/tmp").f_blocks * os.statvfs("/tmp").f_frsize == 8 << 20,
    "tasks": "CGROUP" in os.environ or resource.getrlimit(resource.RLIMIT_NPROC)[1] < 100,
    "cgroup": "CGROUP" not in os.environ or f"{256 << 20}\\n" in map(read, limits),
    "policy": "POLICY" not in os.environ or not opens(top + "/data/refused"),
}
open(top + "/work/made", "w").close()
print("lacks", [name for name in has if not has[name]])
"""
WHOLE = "lacks []\n"


def sample(faults, size):
    faults = list(faults)
    if TAKES_ALL:
        return faults
    return random.Random(9).sample(faults, min(size, len(faults)))


class Trial:
    """A launch of the probe that asks for every layer, and for the services if given a port."""

    def __init__(self, hutch, port=None):
        self.hutch, self.has_services = hutch, port is not None
        for name in "input", "data/hidden", "data/refused", "work/.env":
            hutch.write(name, "text", mode=0o666)
        self.options = ["--ro=data", "--hide=data/hidden", "--disk=8M", "--pids=64"]
        self.options += [f"--env=CORES={len(os.sched_getaffinity(0))}"]
        self.cgroup_parents = set()
        if hutch.run("true").report["enforced"]["cgroup"]:
            self.options += ["--memory=256M", "--env=CGROUP=1"]
            with hutch.running("echo ready; exec cat", "--cpus=1") as process:
                self.cgroup_parents = {it.parent for it in host.cgroups_below(process.pid)}
            assert self.cgroup_parents
        if self.has_services:
            hutch.write("policy.rego", POLICY)
            self.options += ["--cow=work", "--policy=policy.rego", "--env=POLICY=1", "--audit=log"]
            self.options += [f"--allow-net=localhost:{port}"]
        else:
            self.options += ["--rw=work"]
        self.probe = [PYTHON, "-ISc", PROBE, hutch.folder, *map(os.readlink, NAMESPACES)]
        self.mounts = host.mount_points()
        assert self.run().out == WHOLE.strip()

    def run(self, *wrapper, options=()):
        (self.hutch.folder / "log").unlink(missing_ok=True)
        with (self.hutch.folder / "input").open() as stdin:
            args = ("run", *self.options, *options, "--", *self.probe)
            return self.hutch.within(*wrapper).call(*args, stdin=stdin, env={"SECRET": "1"})

    def inject(self, **fault):
        log = self.hutch.reports / "calls"
        injector = (TESTS / "support/injector.py").read_text()
        result = self.run(PYTHON, "-ISc", injector, log, json.dumps(fault))
        hangs = result.code == -signal.SIGALRM
        return result, None if hangs else json.loads(log.read_text())

    def is_sound(self, result):
        """The probe found all in place, or it never began and the caller can tell."""
        if self.has_services and (self.hutch.folder / "work/made").exists():
            return False
        if result.stdout:
            return result.stdout == WHOLE
        return result.code != 0 and 'File "<string>"' not in result.stderr

    def assert_nothing_is_left(self):
        def stale_cgroups():
            # On v1 a launch clears only the hierarchies that it uses.
            assert self.hutch.run("--cpus=1", "true").code == 0
            cgroups = (it for above in self.cgroup_parents for it in above.glob("hutch-*"))
            return host.vacant(it for it in cgroups if "anchor" not in it.name)

        assert host.eventually(lambda: not host.survivors()), host.survivors()
        assert host.mount_points() == self.mounts
        if self.cgroup_parents:
            assert host.eventually(lambda: not stale_cgroups()), stale_cgroups()
        state = self.hutch.folder / ".local/state/hutch"
        assert not [path for path in state.rglob("*") if not path.is_dir()]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture(params=["plain", "services"])
def trial(request, hutch, port):
    trial = Trial(hutch, port if request.param == "services" else None)
    yield trial
    trial.assert_nothing_is_left()


def assert_sound_at_each_call(trial, size, skipped, **fault):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86_64 host")
    result, log = trial.inject()
    assert result.stdout == WHOLE, result
    # What the services do for a running command has tests of its own.
    calls = log["calls"][: log["set_up"] if trial.has_services or not TAKES_ALL else None]
    # The sample is of init, its helper and the command, whose calls are the same in every run.
    calls = [call for call in calls if TAKES_ALL or call[0].startswith("0.")]
    calls = sorted(call for call in calls if CALLS[call[1]] not in skipped)
    unsound, hits, stopped = [], 0, 0
    for task, call, nth in sample(calls, size):
        result, log = trial.inject(task=task, call=call, nth=nth, **fault)
        hits += bool(log and log["hit"])
        stopped += not result.stdout
        if not log or not trial.is_sound(result):
            how = "weakens it" if log else "hangs"
            unsound.append(f"{CALLS[call]} {nth} of task {task} {how}: {result}")
            print(unsound[-1])
    print(f"{hits} faults of {len(calls)}, and {stopped} stopped the command")
    assert not unsound, "\n".join(unsound)
    assert hits


traced_launches = pytest.mark.parametrize(
    "trial", ["plain", "services"] if TAKES_ALL else ["plain"], indirect=True
)


@pytest.mark.once
@pytest.mark.parametrize("layer", ["landlock", "seccomp"])
def test_the_probe_notices_a_missing_layer(hutch, layer):
    trial = Trial(hutch)
    assert trial.run(options=["--without", layer]).out == f"lacks ['{layer}']"
    on_a_pipe = ("sh", "-c", 'true | "$@"', "sh")
    assert trial.run(*on_a_pipe).stdout == WHOLE
    assert trial.run(*on_a_pipe, options=["--without", layer]).out == f"lacks ['{layer}']"


@traced_launches
def test_failed_system_call_never_weakens_the_sandbox(trial):
    assert_sound_at_each_call(trial, 8, INFALLIBLE, result=-errno.ENOMEM)


@traced_launches
def test_death_at_any_system_call_never_weakens_the_sandbox(trial):
    assert_sound_at_each_call(trial, 4, {"sched_yield", "rt_sigaction"})


def test_shortage_of_descriptors_never_weakens_the_sandbox(trial):
    results = {most: trial.run("prlimit", f"--nofile={most}") for most in sample(range(3, 64), 8)}
    assert not {most: it for most, it in results.items() if not trial.is_sound(it)}
    trial.run("prlimit", "--nofile=4").assert_refused()
    assert trial.run("prlimit", "--nofile=256").stdout == WHOLE


@pytest.mark.ordinary
def test_shortage_of_tasks_never_weakens_the_sandbox(trial):
    results = {most: trial.run("prlimit", f"--nproc={most}") for most in range(1, 13)}
    assert not {most: it for most, it in results.items() if not trial.is_sound(it)}
    results[1].assert_refused()


@pytest.mark.root
@pytest.mark.parametrize(("limit", "unit"), [("size", 4096), ("nr_inodes", 1)])
def test_full_disk_never_weakens_the_sandbox(hutch, port, limit, unit):
    trial, disk = Trial(hutch, port), hutch.mkdir("disk")
    trial.options.remove("--audit=log")
    script = f'mount -t tmpfs -o "$0" tmpfs {disk} && XDG_STATE_HOME={disk} exec "$@"'

    def run(room):
        wrapper = ("unshare", "--mount", "sh", "-c", script, f"{limit}={room * unit}")
        return trial.run(*wrapper, options=["--workspace=kept", "--audit=disk/log"])

    for room in sample(range(1, 24), 4):
        result = run(room)
        # The probe's one write may be what finds the disk full.
        assert trial.is_sound(result) or "No space left" in result.stderr, result
    run(1).assert_refused()
    assert run(1000).stdout == WHOLE
    trial.assert_nothing_is_left()


def kill_service(subcommand):
    """Kills a process of this test's on the host's side, and says whether there was one."""
    for pid in host.descendants_at_once(os.getpid()):
        with suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            is_outside = len(host.status(pid).get("NSpid", "").split()) == 1
            if is_outside and words[1:] and words[1].startswith(subcommand):
                os.kill(pid, signal.SIGKILL)
                return True
    return False


@contextmanager
def taking_snapshots(box):
    done = threading.Event()

    def work():
        # The sandbox may end at any moment.
        with suppress(OSError, ValueError):
            while not done.is_set():
                ask(box, "forget", mark=ask(box, "snapshot").get("mark", 0))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.once
@pytest.mark.parametrize("victim", ["start", "relay", "judge", "export", "file-worker"])
def test_killed_service_never_weakens_the_sandbox(hutch, port, victim):
    trial = Trial(hutch, port)
    for milliseconds in sample(range(0, 60, 5), 1):
        with collecting() as collector:
            traced = hutch.within("env", f"OTEL_EXPORTER_OTLP_ENDPOINT={collector.url}")
            with started(traced, *trial.options) as box:
                assert box.sh("cd /tmp && seq 500 | xargs touch").code == 0
                with taking_snapshots(box):
                    time.sleep(milliseconds / 1000)
                    assert host.eventually(lambda: kill_service(victim))
                # The request that finds the judge dead is refused, and the next gets a new one.
                for _ in range(2):
                    with (hutch.folder / "input").open() as stdin:
                        result = box.exec(*trial.probe, stdin=stdin)
                    assert trial.is_sound(result), result
                assert result.stdout or victim == "start", result
            trial.assert_nothing_is_left()
