"""`Pool(fork=True)` and `setup=`: with the other options, and when a part of the pool dies."""

import _ctypes
import asyncio
import bz2
import gc
import gzip
import os
import shutil
import signal
import subprocess
import threading

import pytest

import host
from harness import PYTHON
from hutchbox import Job, Pool, SandboxError
from sdk import run_script, script_environment

pytestmark = pytest.mark.usefixtures("sdk")


def template_of(pool):
    """The pids of its supervisor and of its interpreter."""
    supervisor = pool._stock.forker._template.box.info()["pid"]
    below = host.descendants(supervisor)
    return supervisor, next(it for it in below if "python" in host.status(it).get("Name", ""))


@pytest.mark.parametrize("fork", [False, True])
def test_setup_runs_before_every_job_and_only_once_when_forked(fork):
    setup = "import os; token = os.urandom(8); os.chdir('/tmp'); print('of the setup')"
    with Pool(preload=["colorsys"], setup=setup, fork=fork, size=1) as pool:
        job = "import sys; print(os.getcwd(), 'colorsys' in sys.modules); token"
        results = pool.map([job] * 3)
    assert [it.stdout for it in results] == ["/tmp True\n"] * 3
    assert len({it.text for it in results}) == (1 if fork else 3)


@pytest.mark.parametrize("fork", [False, True])
def test_a_setup_that_fails_raises_and_leaves_nothing(fork):
    with pytest.raises(SandboxError, match=r"(?s)setup= failed.*line 2.*ZeroDivisionError"):
        Pool(setup="x = 1\n1 / 0", fork=fork)
    assert not host.descendants(os.getpid())


@pytest.mark.parametrize(
    ("setup", "named"),
    [
        ("import mmap; m = mmap.mmap(-1, 4096)", "memory is mapped shared"),
        (
            "import mmap; f = open('/tmp/f', 'wb+'); f.truncate(1)\n"
            "m = mmap.mmap(f.fileno(), 1, access=mmap.ACCESS_READ); f.close()",
            "'/tmp/f' is mapped shared",
        ),
        ("f = open('/etc/passwd')", "'/etc/passwd' is open"),
        ("import socket; s = socket.socket()", "a socket is open"),
        (
            "import threading as t; t.Thread(target=t.Event().wait, name='waiter').start()",
            r"threads are running \(waiter\)",
        ),
        ("import subprocess; p = subprocess.Popen(['sleep', '600'])", "child processes.*sleep"),
        ("import signal; signal.alarm(600)", "an alarm or timer is set"),
        ("import os; os.mkdir('own'); os.chdir('own')", "No such file.*/home/user/own"),
    ],
)
def test_a_template_that_holds_what_jobs_would_share_or_miss_is_refused(setup, named):
    with pytest.raises(SandboxError, match=named):
        Pool(setup=setup, fork=True, size=1)
    assert not host.descendants(os.getpid())


def test_a_template_may_have_awaited_and_may_hold_a_device():
    setup = "import asyncio; await asyncio.sleep(0); source = open('/dev/urandom', 'rb', 0)"
    with Pool(setup=setup, fork=True, size=1) as pool:
        assert pool.map(["await asyncio.sleep(0); len(source.read(3))"])[0].text == "3"


@pytest.mark.parametrize(
    "option",
    [{"ask": True}, {"audit": "log"}, {"policy": "p.rego"}, {"without": "namespaces"}],
    ids=lambda it: next(iter(it)),
)
def test_an_option_that_cannot_hold_for_the_template_is_refused(option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [name] = option
    with pytest.raises(SandboxError, match=f"fork=True can't be combined with {name}="):
        Pool(fork=True, **option)


def test_grants_and_masks_hold_for_the_template_and_its_jobs(hutch):
    for name in ("ro/data", "ro/.env", "cow/folder/file"):
        hutch.write(name, "text")
    hutch.mkdir("rw")
    script = """
        setup = "seen = open('/ro/data').read(), open('/ro/.env').read()"
        job = '''
        import os
        open("/rw/made", "a").write("+")
        os.rename("/cow/folder", "/cow/moved")
        is_masked = open("/ro/.env").read() == ""
        print(seen, is_masked, os.access("/ro/data", os.W_OK), os.listdir("/cow"))
        '''
        grants = {name: [f"{name}:/{name}"] for name in ("ro", "rw", "cow")}
        with Pool(fork=True, size=1, setup=setup, quiet=True, **grants) as pool:
            for result in pool.map([job] * 2):
                print(result.stdout or result.error, end="")
            with pool.sandbox() as box:
                box.grant(ro="ro")
                print(box.run_python(f"open({os.path.abspath('ro/data')!r}).read()").text)
                box.run_python("open('/cow/new', 'w').close()")
                box.apply()
    """
    lines = ["('text', '') True False ['moved']"] * 2 + ["'text'"]
    assert run_script(hutch, script).out.splitlines() == lines
    assert (hutch.folder / "rw/made").read_text() == "++"
    assert sorted(os.listdir(hutch.folder / "cow")) == ["folder", "new"]


def test_no_job_can_change_a_template_through_a_writable_grant(tmp_path):
    (tmp_path / "lib").mkdir()
    shutil.copy(_ctypes.__file__, tmp_path / "lib/native.so")
    setup = "import ctypes; ctypes.CDLL('/shared/lib/native.so')"
    options = {"rw": f"{tmp_path}:/shared", "setup": setup, "fork": True, "size": 1}
    with pytest.raises(SandboxError, match=r"writing to '/shared/lib/native\.so'"):
        Pool(**options)
    with Pool(ro=f"{tmp_path}/lib:/shared/lib", **options) as pool:
        assert pool.map(["1"])[0].ok
        _, interpreter = template_of(pool)
        os.kill(interpreter, signal.SIGKILL)
        assert host.eventually(lambda: not host.status(interpreter))
        assert "what jobs have written through rw=" in pool.map(["1"])[0].error.value


def test_the_allowlist_holds_for_the_template_and_its_jobs(hutch):
    script = """
        import socket
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        ports = [it.getsockname()[1] for it in servers]
        setup = f'''
        import socket
        def send(word):
            for port in {ports}:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        client.sendall(word)
        send(b"template")
        '''
        with Pool(fork=True, size=1, setup=setup, allow_net=f"localhost:{ports[0]}") as pool:
            [result] = pool.map(["send(b'job')"])
            assert result.ok, result
            print(sorted(servers[0].accept()[0].recv(100) for _ in range(2)))
        import select
        print(select.select(servers, [], [], 0)[0])
    """
    assert run_script(hutch, script).out.splitlines() == ["[b'job', b'template']", "[]"]


@pytest.mark.parametrize(
    ("options", "job", "status"),
    [
        ({"seccomp": "strict"}, "import os; os.fork()", "error"),
        ({"seccomp": "debug", "without": ["landlock", "cgroup"]}, "import os; os.fork()", "ok"),
        ({"max_output": "1K"}, "while True: print('x')", "output"),
        ({"timeout": 2}, "import time; time.sleep(600)", "timeout"),
        ({"disk": "1M"}, "open('a', 'wb').write(bytes(2 << 20))", "error"),
        (
            {"env": {"A": "1"}},
            Job("import os; os.environ['A'] + os.environ['B']", env={"B": "2"}),
            "ok",
        ),
    ],
    ids=["strict", "debug", "max_output", "timeout", "disk", "env"],
)
def test_other_options_apply_to_each_forked_job(options, job, status):
    with Pool(fork=True, size=2, **options) as pool:
        assert [it.status for it in pool.map([job, job])] == [status] * 2


def test_a_forked_job_ends_as_a_script_does():
    ending = """
import atexit, gzip, threading, time
atexit.register(print, "handler")
threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
packed = gzip.open("packed", "wb"); packed.write(b"text")
plain = open("plain", "w"); plain.write("text")
"""
    # It recurses in C, and needs about a megabyte of stack.
    deep = "import sys; sys.setrecursionlimit(9999); x = []\nfor _ in range(5000): x = [x]\nrepr(x)"
    jobs = [Job(ending, collect=["packed", "plain"]), "import os; os.abort()", "1 / 0", deep]
    with Pool(fork=True, size=1) as pool:
        ended, crashed, failed, recursed = pool.map(jobs)
    assert (ended.status, ended.stdout) == ("ok", "thread\nhandler\n")
    assert gzip.decompress(ended.files["packed"]) == ended.files["plain"] == b"text"
    assert (crashed.status, "SIGABRT" in crashed.error.value) == ("crash", True)
    assert 'File "<cell 1>", line 1' in failed.error.traceback
    assert "1 / 0" in failed.error.traceback
    assert recursed.status == "ok"


LATE_OUTPUT = """
import atexit, sys
sys.stdout = open(1, "w", closefd=False)
atexit.register(print, "late")
"""
FINALIZER = """
class Last:
    def __del__(self): print(word)
last = Last()
word = "last"
"""
DAEMON = """
import threading, time
class Slow:
    def __del__(self, sleep=time.sleep): sleep(0.1)
slow = Slow()
def count():
    global n
    while True: n += 1; time.sleep(0.001)
n = 0
threading.Thread(target=count, daemon=True).start()
"""
DEPTH = """
def depth(n):
    try: return depth(n + 1)
    except RecursionError: return n
print(depth(0) > 985)
"""


@pytest.mark.parametrize("fork", [False, True])
def test_a_job_gives_the_same_result_forked_or_not(fork):
    solution = "import bz2; packed = bz2.open('packed', 'wb'); packed.write(b'text')"
    importer = Job("import solution", files={"solution.py": solution}, collect=["packed"])
    with Pool(fork=fork, size=1) as pool:
        *results, imported = pool.map([LATE_OUTPUT, FINALIZER, DAEMON, DEPTH, importer])
    assert [it.stdout + it.stderr for it in results] == ["late\n", "last\n", "", "True\n"]
    assert bz2.decompress(imported.files["packed"]) == b"text"


@pytest.mark.parametrize(
    ("options", "threads"),
    [({}, None), ({"pids": 7}, "1"), ({"pids": 7, "env": {"OMP_NUM_THREADS": "5"}}, "5")],
)
def test_the_templates_libraries_size_their_threads_for_a_jobs_limits(options, threads):
    setup = "import os; threads = os.environ.get('OMP_NUM_THREADS')"
    with Pool(fork=True, size=1, setup=setup, **options) as pool:
        assert pool.map(["print(threads)"])[0].stdout == f"{threads}\n"


def test_what_a_cell_left_in_the_background_outlasts_a_command_that_is_killed():
    with Pool(fork=True, size=1, quiet=True) as pool, pool.sandbox() as box:
        box.run_python("import subprocess as s; pid = s.getoutput('sleep 600 >&- 2>&- & echo $!')")
        assert box.run("sleep 600", timeout=0.1).status == "timeout"
        assert box.run_python("open(f'/proc/{pid}/stat').read().split()[2] != 'Z'").text == "True"


@pytest.mark.slow
def test_a_lease_has_commands_interrupts_and_a_restart_without_the_setup():
    pool = Pool(preload=["colorsys"], setup="x = 1", fork=True, size=1)
    with pool, pool.sandbox() as box:
        box.run_python(
            "import subprocess; child = subprocess.Popen(['sleep', '600'], start_new_session=True)"
        )
        assert box.run("sleep 600", timeout=0.1).status == "timeout"
        assert box.run_python("while True: pass", timeout=0.1).status == "timeout"
        assert box.run_python("x, child.poll()").text == "(1, None)"
        with pytest.raises(SandboxError, match="drop fork=True"):
            box.snapshot()
        mark = box.snapshot(variables=False)
        box.files.write("later", "text")
        box.rollback(mark)
        assert box.run_python("import os; x, os.listdir()").text == "(1, [])"
        stubborn = "import signal; signal.signal(2, signal.SIG_IGN); print()\nwhile True: pass"
        cell = box.run_python(stubborn, on_stdout=lambda _: box.interrupt())
        assert cell.restarted == "uninterruptible"
        assert box.run_python("import sys; 'colorsys' in sys.modules, 'x' in dir()").text == (
            "(True, False)"
        )


def test_a_forked_pool_works_under_asyncio():
    async def job(pool, number):
        async with pool.sandbox() as box:
            return (await box.run_python(f"x + {number}")).text

    async def main():
        async with Pool(setup="x = 10", fork=True, size=2) as pool:
            return await asyncio.gather(*(job(pool, number) for number in range(3)))

    assert asyncio.run(main()) == ["10", "11", "12"]


@pytest.mark.parametrize("part", ["interpreter", "template's supervisor", "job's supervisor"])
def test_a_part_that_dies_is_replaced(part):
    with Pool(setup="x = 1", fork=True, size=1) as pool:
        supervisor, interpreter = template_of(pool)
        with pool.sandbox() as box:
            assert host.eventually(lambda: pool.ready == 1)
            waiting = pool._stock.ready[0]
            victims = {"interpreter": interpreter, "template's supervisor": supervisor}
            victim = victims.get(part) or waiting.info()["pid"]
            os.kill(victim, signal.SIGKILL)
            assert host.eventually(lambda: host.status(victim).get("State", "Z")[0] == "Z")
            assert part == "interpreter" or host.eventually(lambda: waiting.closed)
            assert [it.text for it in pool.map(["x"] * 3)] == ["1"] * 3
            if part != "template's supervisor":
                assert box.run_python("x").text == "1"
    assert not host.descendants(os.getpid())


@pytest.mark.parametrize("how", ["close", "collect"])
def test_shutdown_leaves_no_process_thread_or_descriptor(how):
    before = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    pool = Pool(fork=True, size=2)
    assert all(it.ok for it in pool.map(["1"] * 5))
    if how == "close":
        pool.close()
    del pool
    gc.collect()
    assert not host.descendants(os.getpid())
    assert set(threading.enumerate()) <= before[0]
    assert len(os.listdir("/proc/self/fd")) <= before[1]


def test_a_supervisor_keeps_nothing_of_the_jobs_that_it_has_served():
    def held_after(jobs):
        assert all(it.ok for it in pool.map(["1"] * jobs))
        [supervisor] = pool._stock.forker._idle
        pid = supervisor.process.pid
        assert host.eventually(lambda: host.status(pid)["Threads"] == "1")
        return pid, host.descendants(pid), len(os.listdir(f"/proc/{pid}/fd"))

    with Pool(fork=True, size=1) as pool:
        pid, children, descriptors = held_after(1)
        assert children == []
        assert held_after(10) == (pid, [], descriptors)


@pytest.mark.guest
def test_nothing_is_left_when_the_caller_is_killed(hutch, orphans):
    script = """
from hutchbox import Pool
with Pool(fork=True, size=1) as pool, pool.sandbox() as box:
    box.run_python("print()\\nwhile True: pass", on_stdout=lambda _: print(flush=True))
"""
    how = {"env": script_environment(hutch), "stderr": None}
    with subprocess.Popen(**hutch._popen_options((PYTHON, "-c", script), how)) as caller:
        try:
            assert caller.stdout.readline() == "\n"
            cgroups = host.cgroups_below(caller.pid)
        finally:
            caller.kill()
    assert host.eventually(lambda: not host.survivors())
    assert not [it for it in cgroups if it.exists()]
