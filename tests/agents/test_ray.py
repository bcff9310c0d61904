"""`hutchbox.ray` on a real cluster of two nodes, both on this machine."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

import host
from batches import MEMORY, PATIENCE_SECONDS, mixed, outcomes
from hutchbox import BatchError, Job, SandboxError
from hutchbox.ray import Pool

ROOT = Path(__file__).parents[2]
NODE = {"num_cpus": 2, "memory": 4 << 30, "object_store_memory": 80 << 20}
SLEEP = Job(command=["sleep", "600"])


@pytest.fixture(scope="module")
def cluster(binary):
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(prefix="ray-") as folder,  # Short: it holds sockets.
        host.adopting_orphans(),
    ):
        for name, value in {
            "HUTCH": binary,
            "PYTHONPATH": ROOT / "python",
            "RAY_TMPDIR": folder,
            "XDG_STATE_HOME": folder,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # Use loopback, and seek no other address.
            "RAY_AUTH_MODE": "disabled",
            # A slow machine, or one whose memory others use, must not pass for a lost node.
            "RAY_memory_monitor_refresh_ms": 0,
            "RAY_health_check_timeout_ms": PATIENCE_SECONDS * 1000,
            "RAY_health_check_period_ms": 500,
            "RAY_raylet_start_wait_time_s": PATIENCE_SECONDS,
            "RAY_worker_register_timeout_seconds": PATIENCE_SECONDS,
        }.items():
            patch.setenv(name, str(value))
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        cluster = Cluster(enable_token_auth=False)
        try:
            cluster.add_node(wait=False, include_dashboard=False, **NODE)
            cluster.connect()
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def add_node(cluster, **more):
    node = cluster.add_node(wait=False, **NODE, **more)
    cluster.wait_for_nodes(PATIENCE_SECONDS)
    return node


def running(prefix):
    states = {pid: host.status(pid) for pid in host.descendants(os.getpid())}
    live = {pid: state for pid, state in states.items() if state and state["State"][0] != "Z"}
    return [pid for pid, state in live.items() if state["Name"].startswith(prefix)]


def assert_ended_in_order(audit):
    """No supervisor was killed. Cgroups can't show that: any launch sweeps the stale ones."""
    assert host.eventually(lambda: not running(("hutch", "sleep")))
    records = [json.loads(line) for line in audit.read_text().splitlines()]
    ended = {record["sandbox"] for record in records if record["event"] == "exit"}
    assert {record["sandbox"] for record in records} == ended != set()


def reserved(name):
    return ray.cluster_resources()[name] - ray.available_resources().get(name, 0)


@pytest.mark.cgroup
@pytest.mark.parametrize(
    ("count", "every"), [(40, 5), pytest.param(2000, 40, marks=pytest.mark.slow)]
)
def test_a_batch_is_whole_though_a_node_is_killed_half_way(hutch, cluster, count, every):
    doomed = add_node(cluster)
    programs, expected = zip(*mixed(count, every), strict=True)
    cgroups = set()

    def kill_half_way(progress):
        if progress.done == count // 2:
            cgroups.update(host.cgroups_below(os.getpid()))
            cluster.remove_node(doomed, allow_graceful=False)

    with Pool(memory=MEMORY) as pool:
        # A short batch could be half done before the second node's workers are up.
        assert host.eventually(
            lambda: doomed.node_id in {result.node for result in pool.map(["1"] * 8)},
            PATIENCE_SECONDS,
        )
        results = pool.map(programs, timeout=PATIENCE_SECONDS, progress=kill_half_way)
    assert outcomes(results) == list(expected)
    assert {result.node for result in results} == {doomed.node_id, cluster.head_node.node_id}
    assert {result.node for result in results if result.attempts > 1} == {cluster.head_node.node_id}
    assert host.eventually(lambda: not running("hutch"))
    assert cgroups
    assert not cgroups & host.sandbox_cgroups()


def test_each_job_gets_a_fresh_root_from_the_image(cluster, busybox):
    with Pool(size=1, image=busybox, single_user=True) as pool:
        results = pool.map([Job(command="id -un >>/etc/seen; cat /etc/seen")] * 2)
    assert [result.stdout for result in results] == ["root\n"] * 2


@pytest.mark.cgroup
def test_workers_reserve_the_limits_and_an_abandoned_batch_leaves_nothing(hutch, cluster):
    with Pool(size=2, cpus=0.5, memory="0.25GiB") as pool:
        results = pool.imap([Job(command="cat in", files={"in": "42"}), *[SLEEP] * 9], timeout=None)
        assert next(results).stdout == "42"
        assert host.eventually(lambda: (reserved("CPU"), reserved("memory")) == (1, 512 << 20))
        assert host.eventually(lambda: running("sleep"))
        with pytest.raises(SandboxError, match="running a batch"):
            pool.map(["1"])
        results.close()
        assert running("sleep") == []
        assert pool.map(["6 * 7"])[0].text == "42"
    assert host.eventually(lambda: not running("hutch") and reserved("CPU") == 0)
    with pytest.raises(BatchError, match="closed"):
        pool.map(["1"])


def test_a_job_brings_its_own_limits_and_takes_its_figures_back(cluster):
    jobs = [
        Job("import os; len(b'x' * (40 << 20)), os.environ['A']", env={"A": "1"}),
        Job("while True: pass", cpu_time=0.3),
        Job("pass", memory="1G"),
    ]
    with Pool(size=1, memory=MEMORY) as pool:
        fine, endless, greedy = pool.map(jobs, timeout=PATIENCE_SECONDS)
    assert fine.text == f"({40 << 20}, '1')"
    assert fine.peak_memory_bytes > 36 << 20
    assert (endless.status, greedy.status) == ("cpu_time", "sandbox_error")
    assert endless.cpu_seconds > 0.25


def test_each_worker_forks_its_jobs_from_a_template_of_its_own(cluster):
    with Pool(size=1, memory=MEMORY, setup="import os; token = os.urandom(8)", fork=True) as pool:
        results = pool.map(["token"] * 3 + ["os.abort()", "token"], timeout=PATIENCE_SECONDS)
    assert [it.status for it in results] == ["ok"] * 3 + ["crash", "ok"]
    assert len({it.text for it in results if it.ok}) == 1
    assert host.eventually(lambda: not running("hutch"))


def test_the_default_reservation_is_the_default_limit(cluster, box):
    with Pool(size=1, quiet=True) as pool:
        assert pool.map(["1"])[0].ok
        limit = box.info()["enforced"]["limits"].get("memory") or 2 << 30
        assert host.eventually(lambda: (reserved("CPU"), reserved("memory")) == (1, limit))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"cpus": 2.5}, "needs 3 CPU .* have 2 CPU"),
        ({"memory": "5G"}, "5120M of memory.* have .*4096M"),
        ({"resources": {"rare": 1}}, "1 rare"),
        ({"memory": "lots"}, "not a size"),
        ({"cpus": 0}, "not a number"),
    ],
)
def test_an_impossible_request_is_an_error(cluster, options, complaint):
    with pytest.raises(SandboxError, match=complaint):
        Pool(**options)


def test_waiting_for_a_node_has_an_end(cluster):
    pool = Pool(size=1, cpus=64, autoscale=True, start_timeout=0.5)
    with pool, pytest.raises(BatchError, match=r"no worker started .* 64 CPU"):
        pool.map(["1"])


def test_a_node_that_can_start_no_sandbox_stops_the_batch_at_once(cluster):
    with Pool(size=1, ro="/no/such/folder") as pool, pytest.raises(BatchError) as stopped:
        pool.map(["1"] * 2000)
    assert "/no/such/folder" in str(stopped.value)
    assert cluster.head_node.node_id in str(stopped.value)


def test_retries_run_out_and_losing_the_last_fit_node_is_an_error(cluster, tmp_path):
    only = add_node(cluster, resources={"rare": 1})

    with Pool(resources={"rare": 1}, retries=0, quiet=True, audit=tmp_path / "audit") as pool:
        results = pool.imap(["1", SLEEP, *["2"] * 9], timeout=None)
        assert next(results).node == only.node_id
        assert host.eventually(lambda: running("sleep"))
        cluster.remove_node(only, allow_graceful=False)
        seen = []
        with pytest.raises(BatchError, match="no node has that"):
            seen.extend(results)
    assert seen[0].status == "sandbox_error"
    assert "worker was lost" in str(seen[0].error)
    assert_ended_in_order(tmp_path / "audit")


@pytest.mark.cgroup
def test_a_killed_driver_leaves_no_sandbox_or_cgroup(hutch, cluster, tmp_path):
    script = f"""if True:
        import ray, hutchbox.ray
        ray.init({cluster.address!r})
        pool = hutchbox.ray.Pool(size=1, audit="{tmp_path}/audit")
        pool.map([hutchbox.Job(command=["sleep", "600"])], timeout=None)
    """
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        started = host.eventually(lambda: running("sleep"), PATIENCE_SECONDS)
        cgroups = host.cgroups_below(os.getpid())
        driver.kill()
    assert started
    assert_ended_in_order(tmp_path / "audit")
    assert cgroups
    assert not cgroups & host.sandbox_cgroups()


def test_the_example_gives_each_seeds_reward(cluster):
    shown = subprocess.check_output(
        [sys.executable, ROOT / "examples/ray_rollouts.py"],
        env={**os.environ, "RAY_ADDRESS": cluster.address},
        text=True,
    )
    walks = map(random.Random, range(8))
    rewards = [sum(walk.choice([-1, 1]) for _ in range(100)) for walk in walks]
    assert f"rewards: {rewards}" in shown
