"""`snapshot` and `rollback` bring variables and files back together, or refuse with the reason."""

import asyncio
import signal

import pytest

from cell_users import in_a_sandbox, value
from hutchbox import AsyncSandbox, Pool, Sandbox, SandboxError, SandboxWarning
from sdk import programs

STATE = "x, open('note').read(), open('/tmp/note').read()"


def put(box, n):
    value(box, f"x = {n}\nfor p in ('note', '/tmp/note'): print(x, end='', file=open(p, 'w'))")


def assert_at(box, n):
    assert value(box, STATE) == repr((n, str(n), str(n)))


def pythons(box):
    return sum(name.startswith("python") for name in programs(box))


@in_a_sandbox()
def test_any_mark_comes_back_many_times(box):
    marks = {}
    for n in range(3):
        put(box, n)
        marks[n] = box.snapshot()
    for n in (0, 2, 1, 1, 0):
        box.rollback(marks[n])
        assert_at(box, n)
        assert not box.files.exists("later")
        put(box, 10 + n)
        box.files.write("later", "")
    branch = box.snapshot()
    box.rollback(marks[2])
    assert_at(box, 2)
    box.rollback(branch)
    assert_at(box, 10)


@in_a_sandbox()
def test_a_resumed_interpreter_has_its_output_errors_and_timeouts(box):
    value(box, "import os, sys\nlog = os.dup(2)\ndef fail(): return 1 / 0")
    box.rollback(box.snapshot())
    cell = box.run_python("print('a'); os.system('echo b'); os.write(log, b'c'); fail()")
    assert (cell.stdout, cell.stderr) == ("a\nb\n", "c")
    assert "return 1 / 0" in cell.error.traceback
    for code in ("while True: pass", "import subprocess; subprocess.run(['sleep', '100'])"):
        cell = box.run_python(code, timeout=0.2)
        assert (cell.status, cell.restarted) == ("timeout", None)
    assert value(box, "log > 2") == "True"


def test_frames_and_native_thread_pools_work_after_a_rollback(box):
    value(box, "import numpy as np, pandas as pd; frame = pd.DataFrame({'n': [1, 2, 3]})")
    product = "int((np.ones((400, 400)) @ np.ones((400, 400)))[0, 0])"
    value(box, f"frame.to_csv('f.csv'); {product}")
    mark = box.snapshot()
    for _ in range(2):
        value(box, "frame['n'] *= 10; frame.to_csv('f.csv')")
        box.rollback(mark)
        sums = "int(frame.n.sum()), int(pd.read_csv('f.csv').n.sum())"
        assert value(box, f"{sums}, {product}") == "(6, 6, 400)"


@pytest.mark.slow
def test_plots_work_after_a_rollback(box):
    plot = "import matplotlib.pyplot as plt; plt.plot([1, 2]);"
    before = box.run_python(plot).results[0].png
    box.rollback(box.snapshot())
    assert box.run_python(plot).results[0].png == before


def test_openmp_works_after_a_rollback(box):
    value(box, "import ctypes; omp = ctypes.CDLL('libgomp.so.1')")
    parallel = "omp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 3, 0);"
    value(box, parallel)
    box.rollback(box.snapshot())
    assert box.run_python(parallel, timeout=20).status == "ok"


@in_a_sandbox()
def test_files_open_for_reading_and_the_folder_come_back(box):
    box.files.write("deep/data", "abcdef")
    value(box, "import os; os.chdir('deep'); f = open('data', 'rb', 0); f.read(1)")
    value(box, "twin = os.dup(f.fileno())")
    mark = box.snapshot()
    for _ in range(2):
        assert value(box, "f.read(1), os.read(twin, 1), os.listdir()") == "(b'b', b'c', ['data'])"
        assert box.run("echo spoilt > deep/data; rm -r deep").ok
        box.rollback(mark)
    box.files.write("deep/data", "uvwxyz")
    assert value(box, "f.read()") == "b'vwxyz'"


@in_a_sandbox()
def test_random_numbers_and_timers_repeat(box):
    value(box, "import random, signal; signal.alarm(1000)")
    mark = box.snapshot()
    draw = "random.random(), signal.alarm(0) > 0"
    first = value(box, draw)
    box.rollback(mark)
    assert value(box, draw) == first


@in_a_sandbox()
def test_the_event_loop_and_its_tasks_come_back(box):
    value(box, "import asyncio; go = asyncio.Event(); await asyncio.to_thread(int)")
    value(box, "task = asyncio.create_task(go.wait()); await asyncio.sleep(0)")
    mark = box.snapshot()
    for _ in range(3):
        assert value(box, "task.done()") == "False"
        assert value(box, "go.set(); await task, await asyncio.to_thread(int)") == "(True, 0)"
        value(box, "asyncio.get_event_loop().close()")
        box.rollback(mark)


@in_a_sandbox()
def test_imports_follow_the_files(box):
    value(box, "import os")
    layer = box.run("echo -n ${PYTHONPATH%%:*}").stdout
    before = box.snapshot()
    box.files.write(f"{layer}/added.py", "n = 1")
    box.files.write(f"{layer}/unused.py", "n = 2")
    value(box, "import added")
    after = box.snapshot()
    box.rollback(before)
    assert box.run_python("import added").error.name == "ModuleNotFoundError"
    box.rollback(after)
    assert value(box, "import unused; added.n + unused.n") == "3"


THREAD = "e = threading.Event(); it = threading.Thread(target=e.wait, name='poller'); it.start()"
OBSTACLES = [
    (THREAD, "threads .*poller", "e.set(); it.join()"),
    ("it = subprocess.Popen(['sleep', '99'])", "child .*sleep", "it.kill(); it.wait()"),
    ("it = open('log', 'a')", "log' is open for writing", "it.close()"),
    ("it = open('log'); fcntl.flock(it, fcntl.LOCK_SH)", "log' is locked", "it.close()"),
    ("it = open('log'); os.remove('log')", "deleted", "it.close()"),
    ("it = mmap.mmap(-1, 10)", "mapped shared and writable", "it.close()"),
    ("it = socket.socket(socket.AF_UNIX)", "a socket", "it.close()"),
    ("it = os.pipe()", "a pipe", "os.close(it[0]); os.close(it[1])"),
    ("os.mkdir('d'); os.chdir('d'); os.rmdir('../d')", "working folder", "os.chdir('/tmp')"),
]


@in_a_sandbox()
def test_what_cannot_come_back_is_refused_by_name(box):
    value(box, "import fcntl, mmap, os, socket, subprocess, threading")
    for cause, named, cure in OBSTACLES:
        value(box, cause)
        with pytest.raises(SandboxError, match=f"{named}.*variables=False"):
            box.snapshot()
        box.forget(box.snapshot(variables=False))
        value(box, cure)
        box.forget(box.snapshot())


@in_a_sandbox()
def test_a_child_that_has_ended_keeps_its_status(box):
    value(box, "import os, subprocess; child = subprocess.Popen('exit 7', shell=True)")
    value(box, "os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)")
    box.rollback(box.snapshot())
    assert value(box, "child.poll()") == "7"


@in_a_sandbox()
def test_a_background_command_stops_a_snapshot_and_is_ended_by_a_rollback(box):
    put(box, 1)
    mark = box.snapshot()
    process = box.run(["sleep", "100"], background=True)
    with pytest.raises(SandboxError, match="sleep"):
        box.snapshot()
    assert pythons(box) == 2
    box.rollback(mark)
    assert process.wait(30).signal == signal.SIGKILL


@in_a_sandbox()
def test_a_mark_of_files_alone_leaves_the_variables(box):
    put(box, 1)
    mark = box.snapshot(variables=False)
    put(box, 2)
    value(box, "log = open('note', 'a', 1); new = open('new', 'wb', 0)")
    with pytest.warns(SandboxWarning, match="new' can't be used"):
        box.rollback(mark)
    assert value(box, f"print('+', file=log); {STATE}") == repr((2, "1+\n", "1"))
    assert box.run_python("new.write(b'lost')").error.name == "OSError"


@in_a_sandbox()
def test_a_mark_from_before_the_first_cell_has_no_variables(box):
    mark = box.snapshot()
    put(box, 1)
    later = box.snapshot()
    box.rollback(mark)
    assert value(box, "import os; 'x' in dir(), os.path.exists('note')") == "(False, False)"
    box.rollback(later)
    assert_at(box, 1)


STUBBORN = """
import signal, subprocess
subprocess.Popen(['sleep', '100'], start_new_session=True)
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(flush=True)
while True: signal.pause()
"""


@pytest.mark.parametrize(
    ("code", "restarted"),
    [
        ("import os; os._exit(3)", "exit"),
        ("import ctypes; ctypes.string_at(0)", "crash"),
        (STUBBORN, "uninterruptible"),
    ],
    ids=["exit", "crash", "stubborn"],
)
@pytest.mark.slow
def test_marks_outlive_the_interpreter(box, code, restarted):
    put(box, 1)
    mark = box.snapshot()
    for _ in ("the first interpreter", "a resumed one"):
        cell = box.run_python(code, on_stdout=lambda _: box.interrupt())
        assert cell.restarted == restarted
        assert "sleep" not in programs(box)
        put(box, 2)
        box.rollback(mark)
        assert_at(box, 1)


@pytest.mark.cgroup
@in_a_sandbox(memory="128M")
def test_marks_outlive_a_cell_that_runs_out_of_memory(box):
    put(box, 1)
    mark = box.snapshot()
    for _ in range(2):
        cell = box.run_python("hoard = [b'x' * 2**20 for _ in range(400)]")
        assert cell.error.name == "MemoryError"
        box.rollback(mark)
        assert_at(box, 1)


@in_a_sandbox(max_output="1M")
def test_marks_outlive_a_flood_of_output(box):
    put(box, 1)
    mark = box.snapshot()
    for _ in range(2):
        assert box.run_python("while True: print('x' * 9999)").restarted == "output"
        box.rollback(mark)
        assert_at(box, 1)


@pytest.mark.cgroup
@in_a_sandbox(pids=12)
def test_marks_can_be_forgotten_at_the_limit_of_processes(box):
    put(box, 1)
    marks = []
    with pytest.raises(SandboxError, match="forget a mark"):
        marks.extend(box.snapshot() for _ in range(12))
    for mark in marks[1:]:
        box.forget(mark)
    box.rollback(marks[0])
    assert_at(box, 1)


@in_a_sandbox(seccomp="strict")
def test_a_profile_without_forks_leaves_marks_of_files(box):
    put(box, 1)
    with pytest.raises(SandboxError, match="seccomp"):
        box.snapshot()
    mark = box.snapshot(variables=False)
    put(box, 2)
    box.rollback(mark)
    assert value(box, STATE) == repr((2, "1", "1"))


KILL_THE_PARKED = """
for pid in map(int, filter(str.isdigit, os.listdir('/proc'))):
    if pid != os.getpid() and open(f'/proc/{pid}/comm').read().startswith('python'):
        os.kill(pid, 9)
        while os.path.exists(f'/proc/{pid}'): os.sched_yield()
"""


@in_a_sandbox()
def test_a_killed_mark_is_an_error_that_changes_nothing(box):
    value(box, "import os")
    mark = box.snapshot()
    put(box, 2)
    value(box, KILL_THE_PARKED)
    with pytest.raises(SandboxError, match=r"nothing has changed.*was killed"):
        box.rollback(mark)
    assert_at(box, 2)
    box.forget(mark)


@in_a_sandbox()
def test_a_mapped_file_comes_back_unless_it_was_overwritten(box):
    box.files.write("data", "old")
    value(box, "import mmap")
    value(box, "with open('data') as f: m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)")
    mark = box.snapshot()
    assert box.run("echo newer > data").ok
    with pytest.raises(SandboxError, match="data', which has been overwritten"):
        box.rollback(mark)
    mark = box.snapshot()
    assert box.run("rm data").ok
    for _ in range(2):
        box.rollback(mark)
        assert value(box, "m[:]") == "b'new'"


def test_a_private_map_that_lost_its_pages_is_noticed(box):
    box.files.write("data", "old")
    files = box.snapshot(variables=False)
    value(box, "import ctypes, os; libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p")
    value(box, "fd = os.open('data', 0); at = libc.mmap(None, 3, 3, 2, fd, 0); os.close(fd)")
    value(box, "ctypes.memmove(at, b'own', 3)")
    mark = box.snapshot()
    box.rollback(mark)
    assert value(box, "ctypes.string_at(at, 3)") == "b'own'"
    assert box.run("echo newer > data").ok
    box.rollback(files)
    with pytest.raises(SandboxError, match="overwritten"):
        box.rollback(mark)


def test_a_mark_works_only_in_its_sandbox_and_until_it_is_forgotten(box):
    put(box, 1)
    mark = box.snapshot()
    with Sandbox() as other:
        other.snapshot()
        for call in (other.rollback, other.forget):
            with pytest.raises(SandboxError, match="only in the sandbox that made it"):
                call(mark)
    with pytest.raises(TypeError, match="snapshot"):
        box.rollback(1)
    box.rollback(mark)
    held = pythons(box)
    box.forget(mark)
    box.forget(mark)
    assert pythons(box) < held
    with pytest.raises(SandboxError, match="forgotten"):
        box.rollback(mark)
    assert_at(box, 1)


def test_a_garbled_answer_is_an_error(box):
    value(box, "import sys")
    mark = box.snapshot()
    value(box, "sys.modules['_hutch.kernel_marks'].answer = lambda *_: {'parked': b'-1'}")
    with pytest.raises(SandboxError, match="garbled"):
        box.snapshot()
    box.rollback(mark)
    box.snapshot()


@pytest.mark.usefixtures("sdk")
def test_async_and_pooled_sandboxes_have_marks():
    async def check(box):
        await box.run_python("x = 1")
        mark = await box.snapshot()
        await box.run_python("x = 2")
        await box.rollback(mark)
        await box.forget(mark)
        assert (await box.run_python("x")).text == "1"

    async def main():
        async with AsyncSandbox() as box:
            await check(box)
        async with Pool(size=1, preload=["json"]) as pool, pool.sandbox() as box:
            await check(box)

    asyncio.run(main())
