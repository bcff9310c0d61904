"""`Pool.map`: results come in order, and a failure stays with its own job."""

import itertools
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import host
from batches import FRESH, MEMORY, PATIENCE_SECONDS, mixed, outcomes
from hutchbox import BatchError, Job, Pool, Sandbox, SandboxError
from sdk import run_script, script_environment

pytestmark = pytest.mark.usefixtures("sdk")


@pytest.fixture
def pool(sdk):
    with Pool(size=2, quiet=True) as pool:
        yield pool


def sleepers():
    return [p for p in host.descendants(os.getpid()) if host.status(p).get("Name") == "sleep"]


@pytest.mark.cgroup
@pytest.mark.parametrize(
    ("count", "every"), [(40, 5), pytest.param(2000, 40, marks=pytest.mark.slow)]
)
def test_each_job_gives_its_own_result_and_nothing_is_left(hutch, orphans, count, every):
    programs, expected = zip(*mixed(count, every), strict=True)
    descriptors, seen, cgroups = len(os.listdir("/proc/self/fd")), [], set()

    def watch(progress):
        seen.append(progress)
        if progress.done % (count // 8) == 0:
            cgroups.update(host.cgroups_below(os.getpid()))

    with Pool(size=3, memory=MEMORY) as pool:
        results = pool.map(programs, timeout=PATIENCE_SECONDS, progress=watch)
    assert outcomes(results) == list(expected)
    assert [progress.done for progress in seen] == list(range(1, count + 1))
    assert seen[-1][:3] == (count, count // every, count)
    assert host.survivors() == []
    assert cgroups
    assert not cgroups & host.sandbox_cgroups()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_jobs_take_files_and_input_and_give_files_back(pool):
    double = {"src/main.py": "print(2 * int(input()))"}
    command, code, failed, missing = pool.map(
        [
            Job(command="python src/main.py | tee out", files=double, stdin="21", collect="out"),
            Job("open('in', 'rb').read()", files={"in": b"\xff"}, collect=["in", "absent", "/tmp"]),
            Job(command=["sh", "-c", "echo no >&2; exit 3"]),
            Job(command=["no-such-program"]),
        ]
    )
    assert (command.ok, command.stdout, command.files) == (True, "42\n", {"out": b"42\n"})
    assert (code.text, code.files) == (r"b'\xff'", {"in": b"\xff"})
    assert "'/tmp' was not collected" in code.stderr
    assert (failed.status, failed.exit_code, failed.stderr) == ("error", 3, "no\n")
    assert (missing.status, missing.exit_code) == ("error", 127)


def test_a_script_that_exits_with_zero_has_succeeded(pool):
    codes = ["", "0", "False", "1", "True", "'bad'"]
    results = pool.map(f"import sys; sys.exit({code})" for code in codes)
    assert [result.ok for result in results] == [True] * 3 + [False] * 3


def test_floods_and_unusable_jobs_fail_alone(pool):
    flood, large, unwritable, garbled, deaf, last = pool.map(
        [
            "for _ in range(64): print('x' * (1 << 20))",
            Job(command="truncate -s 17M big", collect=["big"]),
            Job("1", files={"/usr/file": ""}),
            Job(command="echo \ud800\0"),
            Job("import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass", timeout=0.5),
            "6 * 7",
        ]
    )
    assert flood.truncated
    assert len(flood.stdout) < 2 << 20
    assert (large.files, large.truncated) == ({}, True)
    assert (unwritable.status, garbled.status) == ("sandbox_error", "sandbox_error")
    assert "/usr/file" in str(unwritable.error)
    assert (deaf.status, deaf.error.value) == ("timeout", "the cell ran past its timeout of 0.5 s")
    assert last.text == "42"


def test_the_time_limit_is_the_jobs_or_else_the_batchs(pool):
    slow = Job(command="sleep 0.5", timeout=PATIENCE_SECONDS)
    results = pool.map([slow, Job(command="sleep 600"), "while True: pass"], timeout=0.1)
    assert [result.status for result in results] == ["ok", "timeout", "timeout"]


def test_a_sandbox_that_fails_to_start_costs_one_job_at_most(monkeypatch):
    start, calls = Sandbox._from_options, itertools.count()

    def flaky(*args):
        if next(calls) in (1, 3, 4, 5):
            raise SandboxError("no room just now")
        return start(*args)

    monkeypatch.setattr(Sandbox, "_from_options", flaky)
    with Pool(size=1, quiet=True) as pool:
        results = pool.map(str(n) for n in range(4))
    assert outcomes(results) == [("ok", "0"), ("ok", "1"), ("sandbox_error", None), ("ok", "3")]
    assert "no room just now" in str(results[2].error)


def test_a_host_that_can_start_no_more_stops_the_batch_and_keeps_its_results(public_folder):
    granted, numbers = public_folder / "going", itertools.count()
    granted.mkdir()

    def programs():
        for n in numbers:
            if n == 2:
                granted.rmdir()
            yield str(n)

    with Pool(size=1, ro=granted, quiet=True) as pool, pytest.raises(BatchError) as stopped:
        pool.map(programs())
    assert "no longer start" in str(stopped.value)
    assert str(granted) in str(stopped.value)
    assert outcomes(stopped.value.results[:2]) == [("ok", "0"), ("ok", "1")]
    assert next(numbers) < 10


def test_imap_reads_only_so_far_past_a_slow_job_and_closing_it_ends_the_jobs(pool, monkeypatch):
    monkeypatch.setattr("hutchbox._batch._LOOKAHEAD", 3)
    numbers = itertools.count()

    def release(progress):
        if progress.done == 5:
            assert host.eventually(sleepers)
            os.kill(sleepers()[0], signal.SIGKILL)

    endless = (f"{FRESH}{n}" if 0 < n < 6 else Job(command=["sleep", "600"]) for n in numbers)
    results = pool.imap(endless, timeout=None, progress=release)
    assert next(results).status == "crash"
    assert repr(numbers) == "count(6)"
    assert [next(results).text for _ in range(5)] == list("12345")
    assert host.eventually(lambda: len(sleepers()) == 2)
    results.close()
    assert sleepers() == []
    assert pool.map(["1"])[0].ok


def test_closing_the_pool_stops_its_batch(pool):
    began = []
    closer = threading.Thread(
        target=lambda: (began.append(host.eventually(sleepers)), pool.close())
    )
    closer.start()
    with pytest.raises(BatchError, match="closed"):
        pool.map([Job(command=["sleep", "600"])] * 9, timeout=None)
    closer.join()
    assert began == [True]


@pytest.mark.once
def test_ctrl_c_ends_the_running_jobs(hutch, orphans):
    script = """if True:
        import signal
        from hutchbox import Job, Pool
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Pool(size=2, quiet=True) as pool:
            try:
                pool.map([Job(command="sleep 600"), "import os; os.system('sleep 600')"] * 99)
            except KeyboardInterrupt:
                print("interrupted", flush=True)
                input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, **script_environment(hutch)}
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as caller:
        assert host.eventually(lambda: len(sleepers()) == 2)
        cgroups = host.cgroups_below(caller.pid)
        caller.send_signal(signal.SIGINT)
        assert caller.stdout.readline() == "interrupted\n"
        assert sleepers() == []
        caller.communicate("\n", timeout=PATIENCE_SECONDS)
    assert (caller.returncode, host.survivors()) == (0, [])
    assert not cgroups & host.sandbox_cgroups()


def test_the_bar_is_drawn_on_a_terminal_and_elsewhere_only_if_asked(hutch):
    def run(how, **streams):
        batch = f"Pool(size=1, quiet=True).map(['print(\"inside\")', '1 / 0']{how})"
        return run_script(hutch, batch, **streams)

    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        assert run("", stderr=terminal).code == 0
        shown = b""
        while not shown.endswith(b"\n"):
            shown += screen.read(1 << 16)
    assert b"\r[" + b"#" * 24 + b"] 2/2, 1 failed" in shown
    assert b"inside" not in shown
    assert run("").stderr == ""
    logged = run(", progress=True").stderr
    assert "2/2, 1 failed" in logged
    assert "\x1b" not in logged


def test_bad_input_is_refused_before_anything_runs(pool):
    seen = []
    for programs, complaint in [("print(1)", "in a list"), (["1", "2", "3", None], "program 3")]:
        with pytest.raises(TypeError, match=complaint):
            pool.map(programs, progress=seen.append)
    with pytest.raises(ValueError, match="positive"):
        pool.imap(["1"], timeout=0)
    for fields in [{}, {"code": "1", "command": "true"}, {"code": "1", "stdin": "x"}]:
        with pytest.raises(ValueError, match="code"):
            Job(**fields)
    for fields in [{"command": ["seq", 3]}, {"files": {3: ""}}, {"collect": [3]}]:
        with pytest.raises(TypeError, match="3 is not"):
            Job(**{"command": "true", **fields})
    assert seen == pool.map([]) == []


@pytest.mark.slow
def test_the_example_scores_its_solutions():
    root = Path(__file__).parents[2]
    shown = subprocess.check_output(
        [sys.executable, root / "examples/score_solutions.py"],
        env={**os.environ, "PYTHONPATH": str(root / "python")},
        text=True,
    )
    assert shown.splitlines() == ["right: ok", "wrong: error", "endless: timeout", "fatal: crash"]
