"""`Pool`: each job has a fresh sandbox, as isolated as any other."""

import ast
import gc
import os
import threading
from dataclasses import dataclass

import pytest

import host
import test_isolation
from harness import Hutch, Result
from hutchbox import Pool, Sandbox, SandboxError
from sdk import programs

pytestmark = pytest.mark.usefixtures("sdk")


def test_jobs_share_no_file_variable_process_or_random_sequence():
    draw = "import random, numpy; random.random(), numpy.random.rand(), hash('a')"
    with Pool(preload=["random", "numpy.random"], size=2) as pool, pool.sandbox() as first:
        first.run_python("x = 1")
        first.run("touch a /tmp/a /dev/shm/a; sleep 600 >/dev/null 2>&1 &")
        assert host.eventually(lambda: "sleep" in programs(first))
        draws = list(ast.literal_eval(first.run_python(draw).text))
        for _ in range(3):
            with pool.sandbox() as box:
                assert box.run_python("import sys; 'numpy.random' in sys.modules").text == "True"
                assert box.run_python("x").error.name == "NameError"
                assert box.run("find ~ /tmp /dev/shm -name a").stdout == ""
                assert "sleep" not in programs(box)
                draws += ast.literal_eval(box.run_python(f"x = 1; {draw}").text)
    assert len(set(draws)) == 12


@dataclass(frozen=True)
class ThroughCells(Hutch):
    """Runs each command as a child of a pool job's interpreter, which it inherits all from."""

    box: Sandbox = None

    def run(self, *args, **how):
        argv = [str(arg) for arg in args[args[0] == "--" :]]
        cell = self.box.run_python(f"import subprocess; subprocess.call({argv!r})")
        return Result(int(cell.text), cell.stdout, cell.stderr)


@pytest.mark.once
def test_each_job_passes_the_isolation_tests(hutch):
    with Pool(size=2) as pool, pool.sandbox() as first, pool.sandbox() as second:
        for box in (first, second):
            job = ThroughCells(**vars(hutch), box=box)
            test_isolation.test_every_namespace_is_new(job)
            test_isolation.test_server_on_the_hosts_loopback_is_out_of_reach(job)
            test_isolation.test_hosts_unix_socket_is_out_of_reach(job, "abstract")
            test_isolation.test_hosts_unix_socket_is_out_of_reach(job, "path")
            (hutch.folder / "socket").unlink()
            test_isolation.test_loopback_is_the_only_interface_with_an_address_or_route(job)
            test_isolation.test_workload_has_no_capabilities_and_can_gain_none(job)
            test_isolation.test_no_further_user_namespace_can_be_made(job, ())
            test_isolation.test_host_mounts_are_gone_rather_than_covered(job)
            for folder in ("/", "/etc", "/usr", "/dev"):
                test_isolation.test_system_is_read_only(job, folder, ())
            test_isolation.test_scratch_is_private_to_each_run(job)
            test_isolation.test_workload_cannot_kill_init(job)
            assert job.attempt(f"os.kill({os.getpid()}, 0)") == "ESRCH"
            assert box.info()["enforced"] == hutch.run("true").report["enforced"]


def test_returned_sandbox_is_closed_and_replaced():
    with Pool(size=2) as pool:
        assert pool.ready == 2
        with pool.sandbox() as box:
            supervisor = box.info()["pid"]
        with pytest.raises(SandboxError, match="closed"):
            box.run_python("1")
        assert host.eventually(lambda: pool.ready == 2 and not host.status(supervisor))


def test_sandbox_that_ended_while_waiting_is_not_handed_out():
    with Pool(size=1) as pool:
        waiting = pool._stock.ready[0]
        os.kill(waiting.info()["pid"], 15)
        assert host.eventually(lambda: waiting.closed)
        with pool.sandbox() as box:
            assert box.run_python("1").text == "1"


def test_an_idle_timeout_is_refused():
    with pytest.raises(SandboxError, match="timeout= limits each lease"):
        Pool(idle_timeout=5)


def test_bad_preload_fails_at_once_and_leaves_nothing():
    with pytest.raises(SandboxError, match="no_such_module"):
        Pool(preload=["no_such_module"])
    assert not host.descendants(os.getpid())


@pytest.mark.parametrize("how", ["close", "collect"])
def test_shutdown_leaves_no_process_or_thread(how):
    threads = set(threading.enumerate())
    pool = Pool(size=2)
    for _ in range(3):
        with pool.sandbox():
            pass
    if how == "close":
        pool.close()
        with pytest.raises(SandboxError, match="closed"), pool.sandbox():
            pass
    del pool
    gc.collect()
    assert not host.descendants(os.getpid())
    assert set(threading.enumerate()) <= threads
