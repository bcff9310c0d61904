"""A forked job is as isolated as a command of `hutch run`, also from its template and its peers."""

import ast
import json
import os
import subprocess
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

import host
import test_isolation
from harness import PYTHON, Hutch, Result
from sdk import run_script, script_environment

# Holds two jobs of a forked pool, and runs each line of its input as a cell of one.
HOLDER = """
import json, sys
from hutchbox import Pool
with Pool(fork=True, size=1, quiet=True, **json.loads(sys.argv[1])) as pool:
    with pool.sandbox() as first, pool.sandbox() as second:
        # The template has children and descriptors of its own while it refills the pool.
        pool._stock.await_full(1)
        print(json.dumps([pool._stock.forker._template.box.info(), first.info()]), flush=True)
        for number, code in map(json.loads, sys.stdin):
            cell = (first, second)[number].run_python(code)
            error = cell.error and cell.error.traceback
            print(json.dumps([cell.text, cell.stdout, cell.stderr, error]), flush=True)
"""


@dataclass(frozen=True)
class ForkedJob(Hutch):
    """An exec would drop privileges by itself, so what can be tried without one is."""

    holder: subprocess.Popen = None
    number: int = 0

    def cell(self, code):
        print(json.dumps([self.number, textwrap.dedent(code)]), file=self.holder.stdin, flush=True)
        text, stdout, stderr, error = json.loads(self.holder.stdout.readline())
        assert error is None, error
        return text and ast.literal_eval(text), stdout, stderr

    def run(self, *args, **how):
        match [str(arg) for arg in args[args.index("--") + 1 if "--" in args else 0 :]]:
            case [_, "-ISc", code, *rest]:
                cell = f"import sys; sys.argv = {['-c', *rest]!r}; exec({code!r}, {{}}); 0"
            case ["cat", path]:
                cell = f"print(open({path!r}).read(), end=''); 0"
            case argv:
                cell = f"import subprocess; subprocess.call({argv!r})"
        return Result(*self.cell(cell))


@contextmanager
def forked_jobs(hutch, **options) -> Iterator[tuple[ForkedJob, ForkedJob, dict, dict]]:
    """Two jobs, and the `info` of the template and of the first."""
    how = {"stdin": subprocess.PIPE, "stderr": None, "env": script_environment(hutch)}
    argv = (PYTHON, "-c", HOLDER, json.dumps(options))
    with subprocess.Popen(**hutch._popen_options(argv, how)) as holder:
        infos = json.loads(holder.stdout.readline())
        yield *(ForkedJob(**vars(hutch), holder=holder, number=it) for it in (0, 1)), *infos


@pytest.mark.guest
def test_forked_job_passes_the_isolation_tests(hutch):
    with forked_jobs(hutch) as (job, _, _, info):
        test_isolation.test_every_namespace_is_new(job)
        test_isolation.test_server_on_the_hosts_loopback_is_out_of_reach(job)
        test_isolation.test_hosts_unix_socket_is_out_of_reach(job, "abstract")
        test_isolation.test_hosts_unix_socket_is_out_of_reach(job, "path")
        test_isolation.test_loopback_is_the_only_interface_with_an_address_or_route(job)
        test_isolation.test_workload_has_no_capabilities_and_can_gain_none(job)
        test_isolation.test_no_further_user_namespace_can_be_made(job, ())
        test_isolation.test_host_mounts_are_gone_rather_than_covered(job)
        for folder in ("/", "/etc", "/usr", "/usr/bin", "/dev"):
            test_isolation.test_system_is_read_only(job, folder, ())
        test_isolation.test_init_reaps_orphans(job)
        test_isolation.test_workload_cannot_kill_init(job)
        assert job.attempt(f"os.kill({job.holder.pid}, 0)") == "ESRCH"
        assert hutch.attempt_outside(f"os.kill({job.holder.pid}, 0)") == "ok"
        assert info["enforced"] == hutch.run("true").report["enforced"]


def test_no_user_namespace_can_be_made_without_seccomp_either(hutch):
    with forked_jobs(hutch, without=["seccomp"]) as (job, *_):
        test_isolation.test_no_further_user_namespace_can_be_made(job, ())


@pytest.mark.guest
@pytest.mark.once
def test_forked_job_is_under_landlock_and_its_own_filter(hutch):
    """The template is the control. Landlock refuses a device before a capability is missed."""
    probe = """
import ctypes, errno, os
def refusals():
    libc = ctypes.CDLL(None, use_errno=True)
    libc.setns(-1, 0)
    try:
        os.mknod("/tmp/device", 0o20600, 1)
    except OSError as error:
        return errno.errorcode[ctypes.get_errno()], errno.errorcode[error.errno]
in_template = refusals()
"""
    with forked_jobs(hutch, setup=probe) as (job, *_):
        assert job.cell("in_template, refusals()")[0] == (("EBADF", "EPERM"), ("EPERM", "EACCES"))


@pytest.mark.guest
def test_no_job_can_reach_the_template_or_another_job(hutch):
    setup = """
import os
names = ["user", "mnt", "net", "pid", "ipc", "uts", "cgroup"]
def namespaces():
    return {os.readlink(f"/proc/self/ns/{name}") for name in names}
template = namespaces(), os.getpid()
open("/tmp/of-template", "w").close()
"""
    with forked_jobs(hutch, setup=setup) as (first, second, template, _):
        (theirs, pid), ours = first.cell("template, namespaces()")[0]
        assert len(theirs | ours | second.cell("namespaces()")[0]) == 21
        assert first.attempt(f"os.kill({pid}, 0)") == "ESRCH"
        assert first.attempt("open('/tmp/of-template')") == "ENOENT"
        own, parent, seen = first.cell("os.getpid(), os.getppid(), os.listdir('/proc')")[0]
        assert (parent, [name for name in seen if name.isdigit()]) == (1, [str(own)])
        held = first.cell("""
            folder = "/proc/self/fd/"
            numbers = [it for it in os.listdir(folder) if os.path.lexists(folder + it)]
            {int(it): os.readlink(folder + it) for it in numbers}
        """)[0]
        assert sorted(held) == [0, 1, 2, 60, 61, 62]
        of_template = [
            it
            for it in host.descendants(template["pid"])
            if "python" in host.status(it).get("Name", "")
        ]
        assert [host.status(it)["NSpid"].split()[-1] for it in of_template] == [str(pid)]
        if os.geteuid() in (0, hutch.caller.uid):
            folder = f"/proc/{of_template[0]}/fd/"
            shared = {os.readlink(folder + it) for it in os.listdir(folder)} & {*held.values()}
            assert shared == {"/dev/null"}
        for name in ("CapPrm", "CapBnd"):
            assert int(host.status(of_template[0])[name], 16) == 0


@pytest.mark.guest
def test_two_jobs_share_no_file_variable_or_memory(hutch):
    setup = """
import mmap, os
items, page = [], mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
paths = ["/tmp/a", "/dev/shm/a", "/var/tmp/a", "a"]
def traces():
    found = [items, page[0], "x" in globals(), os.environ.get("A"), *map(os.path.exists, paths)]
    return list(map(bool, found))
"""
    with forked_jobs(hutch, setup=setup) as (first, second, *_):
        first.cell("""
            items.append(1); page[0] = x = 1; os.environ["A"] = "1"
            for path in paths: open(path, "w").close()
        """)
        assert first.cell("traces()")[0] == [True] * 8
        assert second.cell("traces()")[0] == [False] * 8


def test_jobs_share_no_random_sequence(hutch, venv):
    """Each generator has been used before the fork. Those that got a seed are the control."""
    setup = """
import copy, random, ssl, tempfile, uuid
import numpy.random as np
own = random.Random(), np.default_rng(), np.Generator(np.MT19937())
legacy = np.RandomState()
seeded = [random.Random(1), np.default_rng(1), np.RandomState(1)]
seeded += [*copy.deepcopy(seeded), np.Generator(np.PCG64(1).jumped())]
def draw():
    values = [random.random(), np.randn(), ssl.RAND_bytes(8), tempfile.mktemp(), str(uuid.uuid4())]
    return [*values, *(it.random() for it in own), own[1].spawn(1)[0].random(), legacy.randn()]
random.seed(0); np.seed(0); draw(); own[2].random(5000)
"""
    job = "[it.random() for it in seeded], draw()"
    script = f"""
        with Pool(fork=True, size=2, python={str(venv / "bin/python")!r}, setup={setup!r}) as pool:
            print([eval(it.text) for it in pool.map([{job!r}] * 4)])
    """
    controls, draws = zip(*ast.literal_eval(run_script(hutch, script).out), strict=True)
    assert controls == (controls[0],) * 4
    assert len({value for draw in draws for value in draw}) == 40


@pytest.mark.guest
def test_each_forked_job_has_its_own_limits_and_figures(hutch):
    script = """
        from hutchbox import Job
        hog = "data = bytearray(b'x') * (%d << 20); import time; time.sleep(%d)"
        flood = '''
        import os, signal
        count = 0
        try:
            while count < 100:
                os.fork() or signal.pause()
                count += 1
        except BlockingIOError:
            print(count)
        '''
        jobs = [hog % (200, 600), hog % (30, 0), flood, "1", Job("while 1: 0", cpu_time=0.2)]
        setup = "held = b'x' * (30 << 20)"
        with Pool(fork=True, size=1, memory="128M", pids=8, setup=setup) as pool:
            results = pool.map(jobs, timeout=200)
        print([(r.status, r.stdout, r.peak_memory_bytes >> 20, r.cpu_seconds) for r in results])
    """
    killed, fits, flood, small, busy = ast.literal_eval(run_script(hutch, script).out)
    assert [it[0] for it in (killed, fits, flood, small, busy)] == [
        "memory",
        "ok",
        "ok",
        "ok",
        "cpu_time",
    ]
    assert flood[1] == "7\n"
    assert 29 <= fits[2] < 45
    assert small[2] < 10
    assert busy[3] > 0.15


def test_a_fork_that_is_not_confined_gets_no_job(hutch):
    """This setup stands for a library that gets in the way: one call of the order is left out."""
    script = """
        from hutchbox import SandboxError
        setup = '''
        from _hutch.kernel_fork import Template
        make = Template.make
        Template.make = lambda self, calls: make(self, [it for it in calls if it is not %s])
        '''
        network, capability, profile = "self.calls[0][3]", "self.calls[1][9]", "self.calls[1][-1]"
        for skipped in (network, capability, profile, "None"):
            try:
                Pool(fork=True, size=1, setup=setup % skipped).close()
                print("started")
            except SandboxError as error:
                print(str(error).partition("is not confined as ordered ")[2].partition(",")[0])
    """
    assert run_script(hutch, script).out.splitlines() == [
        "(its namespaces)",
        "(its capabilities)",
        "(its seccomp filter)",
        "started",
    ]
