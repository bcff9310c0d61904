"""A Python `Sandbox`: its options, its warnings and how long it lives."""

import gc
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import host
from harness import PYTHON
from hutchbox import Sandbox, SandboxError
from sdk import programs, run_script

pytestmark = pytest.mark.usefixtures("sdk")
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_cells_commands_and_files_share_one_sandbox(hutch):
    hutch.write("data/n", "6")
    code = """
        with Sandbox(ro=["data:/data"], env={"FACTOR": "7"}) as box:
            box.files.write("a", box.files.read("/data/n"))
            assert box.run("echo $(($(cat a) * FACTOR)) > b; echo > /dev/stdout").ok
            cell = box.run_python("x = int(open('b').read()); print(x); x + 1")
            print(cell.stdout.strip(), cell.text, cell.error)
    """
    assert run_script(hutch, code).out == "42 43 None"


def test_interpreter_is_the_callers_unless_another_is_named():
    with Sandbox() as own, Sandbox(python=PYTHON) as other:
        prefix = os.path.realpath(sys.prefix)
        assert own.run_python("import sys, pytest; sys.prefix").text == repr(prefix)
        assert own.run("python -c 'import sys; print(sys.prefix)'").stdout == prefix + "\n"
        assert other.run_python("import sys; sys.prefix").text == "'/usr'"


@pytest.mark.once
@pytest.mark.parametrize("way", ["other/../real/venv", "link/../venv", "winding", "link"])
def test_an_interpreter_is_found_through_dots_and_links(hutch, monkeypatch, way):
    venv = hutch.folder / "real/venv"
    assert hutch.outside(PYTHON, "-m", "venv", "--without-pip", venv).code == 0
    monkeypatch.chdir(hutch.mkdir("other").parent)
    os.symlink("real/venv", "link")
    os.symlink("other/../real/venv", "winding")
    # Inside, the folders on the way to this grant take the place of the link.
    [packages] = Path("link").glob("lib/*/site-packages")
    (packages / "mine.py").write_text("n = 42")
    with Sandbox(python=f"{way}/bin/python", ro=packages) as box:
        assert box.run_python("import mine, sys; mine.n, sys.prefix").text == repr((42, str(venv)))
        assert box.run("python -c 'import mine; print(mine.n)'").stdout == "42\n"


def test_search_paths_in_env_are_kept():
    with Sandbox(env={"PYTHONPATH": "/tmp/lib", "PATH": "/tmp/bin:/usr/bin"}) as box:
        box.files.write("/tmp/lib/mine.py", "n = 5")
        box.files.write("/tmp/bin/tool", "#!/bin/sh\necho found")
        assert box.run_python("import mine; mine.n").text == "5"
        assert box.run("chmod +x /tmp/bin/tool; tool").stdout == "found\n"


def test_other_toolchains_stay_on_the_path():
    with Sandbox(toolchain="cargo") as box:
        assert box.run("cargo --version").stdout.startswith("cargo 1.")


@pytest.mark.once
def test_grants_take_text_paths_and_tables(hutch, monkeypatch):
    file = hutch.write("data/n", "6")
    monkeypatch.chdir(hutch.folder)
    table = {"path": Path("data"), "dest": "/in"}
    for grant, path in [("data", file), ([Path("data")], file), ([table], "/in/n")]:
        with Sandbox(ro=grant) as box:
            assert box.files.read(path) == "6"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"memroy": "1G"}, "memroy"),
        ({"memory": "lots"}, "lots"),
        ({"quiet": True, "label": {"job": 7}, "pids": 9}, "label=: .*expected a string$"),
        ({"ro": ["/no/such/folder"]}, "/no/such/folder"),
        ({"rw": [""]}, "--rw"),
        ({"python": "no-such-python"}, "no-such-python"),
    ],
)
def test_bad_option_is_named_and_leaves_nothing(options, named):
    with pytest.raises(SandboxError, match=named):
        Sandbox(**options)
    assert not host.descendants(os.getpid())


@pytest.mark.no_cgroup
def test_missing_default_limit_is_warned_of_once(hutch):
    loud = run_script(hutch, "for _ in range(3): Sandbox(without='namespaces').close()")
    assert loud.stderr.count("SandboxWarning") == 1
    quiet = run_script(hutch, "print(len(Sandbox(without='namespaces', quiet=True).warnings))")
    assert (quiet.out, quiet.stderr) == ("1", "")


def test_calls_raise_once_it_is_closed():
    box = Sandbox()
    box.run_python("1")
    assert not box.closed
    box.close()
    box.close()
    assert box.closed
    for call in (lambda: box.run("true"), lambda: box.run_python("1"), box.files.list):
        with pytest.raises(SandboxError, match="closed"):
            call()


def test_closing_ends_calls_in_other_threads():
    started = threading.Semaphore(0)
    how = {"on_stdout": lambda _: started.release()}
    with Sandbox() as box, ThreadPoolExecutor() as threads:
        calls = [
            threads.submit(box.run, "echo; sleep 600", **how),
            threads.submit(box.run_python, "print()\nwhile True: pass", **how),
        ]
        assert host.eventually(lambda: "sleep" in programs(box))
        assert all(started.acquire(timeout=60) for _ in calls)
        box.close()
        for call in calls:
            assert isinstance(call.exception(60), SandboxError)


def test_it_ends_when_collected():
    box = Sandbox()
    box.run_python("1")
    box.run("sleep 600", background=True)
    assert host.descendants(os.getpid())
    del box
    gc.collect()
    assert not host.descendants(os.getpid())


def test_it_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as threads:
        box = threads.submit(Sandbox).result()
    with box:
        assert box.run("sleep 0.2; echo alive").stdout == "alive\n"


@pytest.mark.usefixtures("orphans")
def test_it_ends_when_its_owner_is_killed(hutch):
    code = """
        box = Sandbox()
        box.run("setsid sleep 600 >/dev/null 2>&1 &")
        box.run_python("1")
        os.kill(os.getpid(), 9)
    """
    assert run_script(hutch, code).code == -signal.SIGKILL
    assert host.eventually(lambda: not host.survivors())


@pytest.mark.once
def test_forked_childs_exit_leaves_it_alone(hutch):
    code = """
        with Sandbox() as box, Pool(size=1) as pool:
            box.run_python("x = 42")
            sleeper = box.run("sleep 600", background=True)
            if not os.fork():
                sys.exit()
            os.wait()
            with pool.sandbox() as job:
                print(box.run_python("x").text, sleeper.running, job.run_python("1").text)
    """
    assert run_script(hutch, code).out == "42 True 1"


@pytest.mark.once
def test_callers_signals_and_session_are_left_alone(hutch):
    code = """
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, lambda *_: None)
        handlers = [signal.getsignal(number) for number in range(1, 32)]
        with Sandbox() as box:
            box.run_python("x = 42")
            os.killpg(0, signal.SIGINT)
            box.run("exec <&-; sleep 0.1", stdin=bytes(1 << 20))
            print(box.run_python("x").text, os.getsid(box.info()["pid"]) != os.getsid(0))
            print(handlers == [signal.getsignal(number) for number in range(1, 32)])
    """
    assert run_script(hutch, code, start_new_session=True).out == "42 True\nTrue"


def test_it_works_with_descriptors_above_1024():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)]
    try:
        with Sandbox() as box:
            box.files.write("a", box.run("echo 1").stdout)
            assert box.run_python("int(open('a').read())").text == "1"
    finally:
        for fd in held:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_threads_share_a_sandbox():
    with Sandbox() as box, ThreadPoolExecutor(8) as threads:

        def job(n):
            box.files.write(f"{n}", f"{n}")
            return box.run(["cat", f"{n}"]).stdout, box.run_python(f"{n}").text

        assert list(threads.map(job, range(24))) == [(f"{n}", f"{n}") for n in range(24)]


@pytest.mark.once
def test_importing_it_does_not_import_asyncio(hutch):
    assert run_script(hutch, "print('asyncio' in sys.modules)").out == "False"


@pytest.mark.once
@pytest.mark.slow
def test_example_ends_in_a_chart(hutch):
    env = {"PYTHONPATH": str(EXAMPLES.parent / "python")}
    result = hutch.outside(sys.executable, EXAMPLES / "analyse_sales.py", "chart.png", env=env)
    assert "5174.7" in result.out
    assert (hutch.folder / "chart.png").read_bytes().startswith(b"\x89PNG")
