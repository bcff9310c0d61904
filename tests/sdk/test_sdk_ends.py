"""A job, an interpreter and a sandbox end in order, and an end says what it drops."""

import asyncio
import gzip
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import host
from batches import PATIENCE_SECONDS
from cell_users import as_caller, in_a_sandbox, value
from harness import PYTHON
from hutchbox import AsyncSandbox, Job, Pool, Sandbox, SandboxError, SandboxWarning
from live import held_up
from marks import workers
from sdk import programs, run_script

LEAVE_OPEN = "file = open('/out/left', 'w'); file.write('kept')\ndef in_a_cycle(): pass"
ENDLESS_THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[999]).start()"
HOLES = "cd /project; truncate -s 500M $(seq 1000)"
SPIN = "print('began')\nwhile True: pass"


@pytest.fixture
def out(hutch):
    return hutch.mkdir("out")


def test_a_job_gives_what_the_same_script_would(hutch):
    script = hutch.write(
        "script.py",
        """if True:
        import atexit, concurrent.futures, gzip, sys, threading, time
        class Last:
            def __del__(self): print("collected")
        last = Last()
        atexit.register(print, "at exit", file=sys.stderr)
        threading.Timer(0.2, print, ["thread"]).start()
        threading.Thread(target=time.sleep, args=[999], daemon=True).start()
        idle = concurrent.futures.ThreadPoolExecutor(); idle.submit(int)
        plain, packed = open("plain", "w"), gzip.open("packed", "wt")
        plain.write("a"), packed.write("b")\n""",
    )
    plain = hutch.outside(PYTHON, script)
    assert (plain.stdout, plain.stderr) == ("thread\ncollected\n", "at exit\n")

    def check(_):
        code = script.read_text()
        jobs = [code + end for end in ("6 * 7", "sys.exit(0)", "1 / 0")]
        with Pool(size=1, python=PYTHON) as pool:
            results = pool.map(Job(job, collect=["plain", "packed"]) for job in jobs)
        assert [(it.status, it.text) for it in results] == [
            ("ok", "42"),
            ("ok", None),
            ("error", None),
        ]
        for result in results:
            assert (result.stdout, result.stderr) == (plain.stdout, plain.stderr)
            assert (result.files["plain"], gzip.decompress(result.files["packed"])) == (b"a", b"b")

    as_caller(hutch, check)


@pytest.mark.usefixtures("sdk")
def test_a_job_whose_end_goes_wrong_is_not_ok():
    jobs = [Job(ENDLESS_THREAD, timeout=0.5), "import atexit, os; atexit.register(os.abort)"]
    with Pool(size=2, quiet=True) as pool:
        assert [result.status for result in pool.map(jobs)] == ["timeout", "crash"]


@pytest.mark.parametrize(
    "script",
    [
        "with Sandbox(**how) as box: box.run_python(code)",
        "Sandbox(**how).run_python(code)",
        "box = Sandbox(**how); box.run_python(code); atexit = True",
        "box = Sandbox(**how); box.run_python('1'); box.rollback(box.snapshot())\n"
        "box.run_python(code); box.close()",
        "pool = Pool(size=1, **how)\nwith pool.sandbox() as box: box.run_python(code)",
        "pool = Pool(size=1, quiet=True)\nwith pool.sandbox() as box:\n"
        " box.grant(rw='out'); box.run_python(code.replace('/out', os.path.abspath('out')))",
    ],
    ids=["with", "collected", "exit", "rolled-back", "lease", "later-grant"],
)
def test_a_cells_open_file_is_written_by_the_end(hutch, out, script):
    setup = f"how, code, atexit = dict(rw='out:/out', quiet=True), {LEAVE_OPEN!r}, False\n"
    # Nothing else gets the chance to write it.
    done = run_script(hutch, f"{setup}{script}\nif not atexit: os._exit(0)")
    assert (done.code, done.stderr, (out / "left").read_text()) == (0, "", "kept")


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
def test_an_async_lease_ends_in_order_too(out):
    async def main():
        async with Pool(size=1, rw=f"{out}:/out", quiet=True) as pool:
            async with pool.sandbox() as box:
                await box.run_python(LEAVE_OPEN)
            assert (out / "left").read_text() == "kept"

    asyncio.run(main())


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
def test_a_thread_that_never_ends_is_named_and_costs_no_file(out):
    box = Sandbox(rw=f"{out}:/out")
    value(box, f"{LEAVE_OPEN}\n{ENDLESS_THREAD}")
    with pytest.warns(SandboxWarning, match="had not exited after 2 s"):
        box.close()
    assert (out / "left").read_text() == "kept"


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
def test_a_limit_gives_no_grace_and_neither_does_an_unused_interpreter(hutch, out):
    hutch.write("out/marker.py", "import atexit; atexit.register(open, '/out/exited', 'w')")
    how = {"rw": f"{out}:/out", "env": {"PYTHONPATH": "/out"}, "quiet": True}
    with Pool(size=1, preload="marker", **how) as pool:
        results = pool.map([Job(SPIN, timeout=0.1), Job(command="true")])
        assert [result.status for result in results] == ["timeout", "ok"]
        with pool.sandbox() as box:
            box.run("true")
        assert not (out / "exited").exists()
        pool.map(["1"])
        assert (out / "exited").exists()


@in_a_sandbox()
def test_a_restart_closes_files_ends_children_and_keeps_marks(box):
    for with_mark in (False, True):
        value(box, "x = 1")
        mark = with_mark and box.snapshot()
        value(box, "import subprocess; file = open('left', 'w'); file.write('kept')")
        value(box, "subprocess.Popen(['setsid', 'sleep', '999']);")
        assert host.eventually(lambda: "sleep" in programs(box))
        box._restart()
        assert "sleep" not in programs(box)
        assert value(box, "'x' in dir(), open('left').read()") == "(False, 'kept')"
    box.rollback(mark)
    assert value(box, "x") == "1"


@in_a_sandbox()
@pytest.mark.slow
def test_a_pools_timeout_counts_from_the_lease_and_is_the_status(box):
    with Pool(size=2, timeout=3, python=PYTHON) as pool:
        waiting = list(pool._stock.ready)
        time.sleep(3.1)
        assert not any(box.closed for box in waiting)
        with pool.sandbox() as box:
            assert value(box, "1") == "1"
            results = pool.map([SPIN, Job(command="echo began; sleep 999")], timeout=None)
            with pytest.raises(SandboxError, match="timeout limit"):
                box.run_python("import time; time.sleep(999)")
    assert [(result.status, result.stdout) for result in results] == [("timeout", "began\n")] * 2


@pytest.mark.cgroup
@pytest.mark.usefixtures("sdk")
@pytest.mark.slow
def test_a_pools_cpu_time_leaves_out_the_preload_and_is_the_status(hutch):
    hutch.write("lib/slow.py", "import time\nwhile time.process_time() < 0.6: pass")
    how = {"ro": f"{hutch.folder}/lib:/lib2", "env": {"PYTHONPATH": "/lib2"}}
    with Pool(size=2, cpu_time=0.5, preload="slow", **how) as pool:
        jobs = ["1", SPIN, Job(command="while :; do :; done")]
        results = pool.map(jobs, timeout=PATIENCE_SECONDS)
    assert [result.status for result in results] == ["ok", "cpu_time", "cpu_time"]


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
@pytest.mark.parametrize("report", [None, "report.json"])
def test_a_sandbox_that_met_its_timeout_says_so_and_has_its_audit_head(hutch, report):
    log = hutch.reports / "audit.jsonl"
    with Sandbox(timeout=1, audit=log, report=report and hutch.reports / report) as box:
        assert host.eventually(lambda: box.closed)
        with pytest.raises(SandboxError, match="timeout limit"):
            box.run("true")
        assert hutch.call("audit", "verify", "--head", box.audit_head, log).code == 0


def test_a_rollback_names_the_folders_that_did_not_go_back(hutch, out):
    def check(box):
        mark = box.snapshot()
        box.run("touch /out/new")
        with pytest.warns(SandboxWarning, match="/out"):
            box.rollback(mark)
        assert Path("out/new").exists()

    as_caller(hutch, check, rw="out:/out")


def test_closing_names_the_changes_that_it_drops_and_no_scratch_file(hutch, out):
    def check(_):
        warnings.simplefilter("error")
        with Sandbox(cow="out:/out", python=PYTHON) as box:
            box.run_python("open('scratch', 'w')")
        with Pool(size=1, cow="out:/out", python=PYTHON) as pool:
            assert pool.map(["open('/out/new', 'w')"])[0].ok
            for dropping in (Sandbox(cow="out:/out", python=PYTHON), pool.sandbox()):
                named = pytest.warns(SandboxWarning, match=f"dropped the changes to {out}")
                with named, dropping as box:
                    box.files.write("/out/new", "work")
                assert str(out) in box.warnings[-1]

    as_caller(hutch, check)
    unclosed = run_script(hutch, "box = Sandbox(cow='out:/out'); box.run('touch /out/new')")
    assert f"dropped the changes to {out}" in unclosed.stderr


def test_closing_cancels_a_diff_and_still_ends_in_order(hutch, out):
    hutch.mkdir("project")

    def check(box):
        value(box, LEAVE_OPEN)
        box.run(HOLES)
        with ThreadPoolExecutor() as pool:
            diff = pool.submit(box.diff)
            assert host.eventually(lambda: workers(box.info()["pid"]))
            box.close()
            assert isinstance(diff.exception(), SandboxError)
        assert "had not exited" not in "".join(box.warnings)

    as_caller(hutch, check, rw="out:/out", cow="project:/project")
    assert (out / "left").read_text() == "kept"


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
def test_cancelling_a_task_cancels_its_diff(out):
    async def main():
        async with AsyncSandbox(cow=f"{out}:/project", quiet=True) as box:
            await box.run(HOLES)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(box.diff(), 0.3)
            assert (await box.run("true", timeout=PATIENCE_SECONDS)).ok

    asyncio.run(main())


def test_a_diff_is_not_made_past_max_bytes(hutch, out):
    def check(box):
        box.run("cd /out; seq 400000 > 0; for name in $(seq 400); do ln 0 $name; done")
        # Had it gone on, it would have met the larger limit of what is held for a reader.
        with pytest.raises(SandboxError, match="exceeds max_bytes=1048576"):
            box.diff(max_bytes=1 << 20)

    as_caller(hutch, check, cow="out:/out", disk="16M")


@pytest.mark.slow
def test_an_idle_end_waits_for_a_cell_and_names_the_workspace_that_it_kept(hutch, out):
    def check(_):
        os.environ["HOME"] = str(hutch.folder)
        box, hold = held_up(hutch, lambda: Sandbox(cow="out:/out", idle_timeout=2, python=PYTHON))
        value(box, "open('/out/new', 'w').write('work')")
        box.rollback(box.snapshot())
        code = "import select; print(flush=True); select.select([], [], [], 2.5)"
        assert box.run_python(code, on_stdout=lambda _: hold.close()).status == "ok"
        assert host.eventually(lambda: box.closed)
        named = f"hutch workspace diff idle-{box.id}"
        with pytest.raises(SandboxError, match=named):
            box.run_python("1")
        with pytest.warns(SandboxWarning, match=named):
            box.close()
        assert not [text for text in box.warnings if "dropped" in text or "running" in text]
        Path("name").write_text(f"idle-{box.id}")

    as_caller(hutch, check)
    assert hutch.call("workspace", "apply", (hutch.folder / "name").read_text()).code == 0
    assert (out / "new").read_text() == "work"


@in_a_sandbox()
def test_closing_names_what_was_running_and_none_of_its_own_helpers(box):
    value(box, "1")
    box.rollback(box.snapshot())
    box.run("sleep 999", background=True)
    assert host.eventually(lambda: "sleep" in programs(box))
    with pytest.warns(SandboxWarning, match=r'still running: "sleep" \(pid \d+\)$'):
        box.close()


@in_a_sandbox()
def test_closing_does_not_name_an_interpreter_that_is_already_exiting(box):
    # Freeing this keeps each interpreter exiting for a while.
    box.run_python("x = bytearray(b'1') * (200 << 20)")
    box.rollback(box.snapshot())
    value(box, "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error", SandboxWarning)
        box.close()


@in_a_sandbox()
def test_a_granted_folder_does_not_limit_a_cells_size(box):
    os.mkdir("data")
    box.grant(ro="data")
    assert value(box, f"len('{'a' * (5 << 20)}')") == str(5 << 20)
