"""A job's own limits, variables and figures, with a cgroup and without one."""

import pytest

from batches import PATIENCE_SECONDS
from harness import PYTHON
from hutchbox import Job, Pool
from live import connect, refusal, send, started

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("sdk")]

MIB = 1 << 20
# Its peak is far above what it keeps, and both are far above a small job's.
HEAVY = """
import time
len(b"x" * (200 << 20))
kept = b"x" * (60 << 20)
while time.process_time() < 1: pass
"""
SPEND = (
    "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: pass\n"
    "print(len(b'x' * (40 << 20)))"
)


def both(code, **fields):
    return [Job(code, **fields), Job(command=[PYTHON, "-ISc", code], **fields)]


@pytest.fixture(params=[[], ["cgroup"]], ids=["as it comes", "no cgroup"])
def options(request):
    return {"size": 1, "python": PYTHON, "quiet": True, "without": request.param}


@pytest.mark.slow
def test_limits_and_figures_leave_out_what_was_preloaded(hutch, options):
    modules = hutch.write("modules/heavy.py", HEAVY).parent
    options |= {"ro": modules, "env": {"PYTHONPATH": str(modules)}, "preload": "heavy"}
    with Pool(**options) as pool:
        jobs = [*both(SPEND, memory="56M", cpu_time=0.9), Job("pass")]
        *spent, idle = pool.map(jobs, timeout=PATIENCE_SECONDS)
    for result in spent:
        assert result.ok, result
        assert 0.25 < result.cpu_seconds < 0.9
        assert 36 * MIB < result.peak_memory_bytes < 58 * MIB
    assert idle.cpu_seconds < 0.25
    assert idle.peak_memory_bytes < 16 * MIB


@pytest.mark.slow
def test_a_limit_ends_only_its_own_job_which_still_has_figures(options):
    hog = "import time; hog = b'x' * (150 << 20); time.sleep({})"
    jobs = [
        *both(hog.format(PATIENCE_SECONDS), memory="50M"),
        *both("hog = b'x' * (20 << 20)\nwhile True: pass", cpu_time=0.5),
        *both("while True: pass", timeout=0.2),
        *both(hog.format(0)),
    ]
    with Pool(**options) as pool:
        results = pool.map(jobs, timeout=PATIENCE_SECONDS)
    statuses = [result.status for result in results]
    assert statuses == ["memory"] * 2 + ["cpu_time"] * 2 + ["timeout"] * 2 + ["ok"] * 2
    assert all(result.peak_memory_bytes > 45 * MIB for result in results[:2] + results[6:])
    assert all(0.45 < result.cpu_seconds < 5 for result in results[2:4])
    assert None not in [(it.cpu_seconds, it.peak_memory_bytes)[n] for it in results for n in (0, 1)]


@pytest.mark.slow
def test_a_job_that_outlives_a_kill_for_its_memory_is_not_ok(hutch, options):
    modules = hutch.write("modules/large.py", "kept = b'x' * (150 << 20)").parent
    options |= {"ro": modules, "env": {"PYTHONPATH": str(modules)}, "preload": "large"}
    # The idle interpreter is the largest process, and so the one that is killed.
    hog = """
import os, time
hog = b'x' * (100 << 20)
sizes = lambda: [open(f'/proc/{it}/statm').read() for it in os.listdir('/proc') if it.isdigit()]
while True:
    try:
        if all(int(it.split()[1]) * os.sysconf('SC_PAGESIZE') < 150 << 20 for it in sizes()): break
    except OSError:
        pass
    time.sleep(0.05)
"""
    jobs = [Job(command=[PYTHON, "-ISc", code], memory="50M") for code in (hog, "pass")]
    with Pool(**options) as pool:
        results = pool.map(jobs, timeout=PATIENCE_SECONDS)
    assert [it.status for it in results] == ["memory", "ok"], results


@pytest.mark.slow
def test_a_templates_memory_is_not_the_jobs(options):
    take = "import time; held = b'x' * ({} << 20); time.sleep({})".format
    jobs = [*both(take(20, 0.2), memory="50M"), Job(take(90, PATIENCE_SECONDS), memory="50M")]
    with Pool(fork=True, setup="kept = b'x' * (150 << 20)", **options) as pool:
        results = pool.map(jobs, timeout=PATIENCE_SECONDS)
    assert [it.status for it in results] == ["ok", "ok", "memory"], results
    assert all(16 * MIB < it.peak_memory_bytes < 45 * MIB for it in results[:2]), results


def test_a_job_that_ends_before_its_cpu_time_is_looked_at_is_not_ok(options):
    with Pool(**options) as pool:
        results = pool.map([Job(command=["true"], cpu_time=0.001)] * 5)
    assert all(it.status == "cpu_time" for it in results if it.cpu_seconds > 0.001), results


@pytest.mark.guest
@pytest.mark.slow
def test_a_peak_is_the_jobs_own_below_and_above_an_earlier_one(hutch):
    """cgroup v2 resets its peak only since Linux 6.12."""
    # A guest's first launch fills the system cache, for longer than the SDK would wait.
    assert hutch.run("true").code == 0
    modules = hutch.write("modules/spike.py", "len(b'x' * (32 << 20))").parent
    options = {"ro": modules, "env": {"PYTHONPATH": str(modules)}, "preload": "spike"}
    take = "len(b'x' * ({} << 20))".format
    jobs = [Job(take(12)), Job(take(40)), Job(take(40), memory="8M")]
    with Pool(size=1, python=PYTHON, quiet=True, **options) as pool:
        below, above, ended = results = pool.map(jobs, timeout=PATIENCE_SECONDS)
    assert [it.status for it in results] == ["ok", "ok", "memory"], results
    assert 8 * MIB < below.peak_memory_bytes < 28 * MIB
    assert 35 * MIB < above.peak_memory_bytes < 60 * MIB
    assert ended.peak_memory_bytes > 4 * MIB
    assert all(it.cpu_seconds > 0 for it in (below, above))


def test_the_pools_limits_are_the_ceiling():
    asked = [{"memory": "257M"}, {"cpu_time": 61}, {"memory": "256M", "cpu_time": 60}]
    with Pool(size=1, python=PYTHON, quiet=True, memory="256M", cpu_time=60) as pool:
        memory, time, equal = pool.map([Job("print(1)", **limits) for limits in asked])
    for result, words in (memory, ("257M", "256M")), (time, ("61s", "60s")):
        assert (result.status, result.stdout, result.cpu_seconds) == ("sandbox_error", "", None)
        assert all(word in result.error.value for word in words), result
    assert equal.stdout == "1\n"


def test_variables_and_the_output_limit_are_each_jobs_own():
    show = "import os; print(os.environ.get('A'), os.environ['B'])"
    flood = "print('x' * (2 << 20))"
    jobs = [
        *both(show, env={"A": "1", "B": "job"}),
        *both(show),
        *both(flood, output_limit=3 * MIB),
        *both(flood, output_limit=100),
    ]
    with Pool(size=2, python=PYTHON, quiet=True, env={"B": "pool"}) as pool:
        results = pool.map(jobs)
    assert [it.stdout for it in results[:4]] == ["1 job\n"] * 2 + ["None pool\n"] * 2
    assert [(len(it.stdout), it.truncated) for it in results[4:6]] == [(2 * MIB + 1, False)] * 2
    assert all(it.ok and it.truncated and 100 <= len(it.stdout) < 200 for it in results[6:])


@pytest.mark.parametrize(
    "fields",
    [
        {"memory": 256},
        {"memory": "none"},
        {"cpu_time": 0},
        {"cpu_time": float("nan")},
        {"output_limit": -1},
        {"env": {"A": 1}},
        {"env": {"A=B": "1"}},
    ],
    ids=str,
)
def test_a_bad_field_is_refused_before_the_batch(fields):
    with pytest.raises((TypeError, ValueError), match=r"memory|cpu_time|output_limit|variable"):
        Job("pass", **fields)


def test_the_sandbox_has_its_own_limits_back_after_a_job(hutch):
    with started(hutch, "--memory", "512M") as box, connect(box) as client:
        assert "measure" in refusal(box, "usage")
        assert send(client, "measure", memory="64M", cpu_time=60)["event"] == "noted"
        limits = box.info()["enforced"]["limits"]
        assert 64 * MIB <= limits["memory"] < 128 * MIB
        assert limits["cpu_time_ms"] == 60_000
        assert "another job" in refusal(box, "measure")
        assert send(client, "usage").keys() >= {"cpu_ms", "peak_memory_bytes"}
        limits = box.info()["enforced"]["limits"]
        assert (limits["memory"], limits.get("cpu_time_ms")) == (512 * MIB, None)
