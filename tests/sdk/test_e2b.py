"""Programs in E2B's style, run through `hutchbox.e2b`."""

import asyncio
import base64
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from harness import PATIENCE_SECONDS
from hutchbox import SandboxWarning, e2b
from hutchbox.e2b import AsyncSandbox, Sandbox

CHECKOUT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.usefixtures("sdk")


@pytest.fixture
def sandbox(sdk):
    with Sandbox.create(envs={"KEPT": "sandbox"}, quiet=True) as sandbox:
        yield sandbox


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_cell_gives_results_logs_and_errors_and_calls_back(sandbox):
    out, err, results, errors = [], [], [], []
    code = """
import sys
class Picture:
    def _repr_png_(self): return b"\\x89PNG"
    def _repr_json_(self): return {"n": 1}
print("out"); print("err", file=sys.stderr); display(Picture()); x = 41
x + 1"""
    done = sandbox.run_code(code, None, None, out.append, err.append, results.append, errors.append)
    assert (done.text, done.error, done.execution_count, errors) == ("42", None, 1, [])
    assert (done.logs.stdout, done.logs.stderr) == (["out\n"], ["err\n"])
    assert ("".join(map(str, out)), out[0].error, err[0].error) == ("out\n", False, True)
    assert results == done.results
    picture, main = done.results
    assert (picture.is_main_result, main.is_main_result) == (False, True)
    assert (base64.b64decode(picture.png), picture.json) == (b"\x89PNG", {"n": 1})
    assert json.loads(done.to_json())["results"][0].keys() == {"text", "png", "json"}

    failed = sandbox.run_code("x / 0", on_error=errors.append)
    assert (errors, failed.error.name) == ([failed.error], "ZeroDivisionError")
    assert "x / 0" in failed.error.traceback


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.getenv('KEPT'), os.getenv('ONCE', '-'))"),
        ("bash", "echo $KEPT ${ONCE:--}"),
    ],
)
def test_envs_last_for_one_cell(sandbox, language, code):
    def said(**envs):
        return sandbox.run_code(code, language, envs=envs).logs.stdout

    assert said() == ["sandbox -\n"]
    assert said(KEPT="cell", ONCE="it's") == ["cell it's\n"]
    assert said(ONCE="2") == ["sandbox 2\n"]
    assert said() == ["sandbox -\n"]


def test_a_cells_envs_stay_out_of_the_audit_log(tmp_path):
    with Sandbox.create(audit=tmp_path / "log", quiet=True) as sandbox:
        assert sandbox.run_code("%env TOKEN", envs={"TOKEN": "hunter2"}).text == "hunter2"
    log = (tmp_path / "log").read_text()
    assert "%env TOKEN" in log
    assert "hunter2" not in log


def test_bash_cells_keep_their_state(sandbox):
    sandbox.run_code("a=1; export B=2; list=(x y); f() { echo f$1; }; cd /tmp", language="bash")
    done = sandbox.run_code("echo $a $(printenv B) ${list[1]} $PWD; f 3; exit 4", language="bash")
    assert (done.logs, done.error.value) == (e2b.Logs(["1 2 y /tmp\nf3\n"]), "4")
    assert "line 2: nope" in sandbox.run_code("true\nnope", language="bash").logs.stderr[0]
    sandbox.restart_code_context(sandbox.list_code_contexts()[1])
    assert sandbox.run_code("echo $a$PWD", language="bash").logs.stdout == ["/home/user\n"]


def test_a_late_cell_raises_and_keeps_its_variables(sandbox):
    sandbox.run_code("x = 1")
    for language, code in (("python", "while True: pass"), ("bash", "sleep 100")):
        with pytest.raises(e2b.TimeoutException, match="timed out"):
            sandbox.run_code(code, language, timeout=0.2)
    assert sandbox.run_code("x", timeout=0).text == "1"


def test_each_context_has_its_own_variables_and_folder(sandbox):
    sandbox.run_code("x = 'default'")
    other = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("x", context=other).error.name == "NameError"
    assert sandbox.run_code("x = 2\n%pwd", context=other).text == "/tmp"
    assert sandbox.list_code_contexts()[1:] == [other]
    sandbox.restart_code_context(other.id)
    assert sandbox.run_code("x", context=other).error.name == "NameError"
    assert sandbox.run_code("%pwd", context=other).text == "/tmp"
    sandbox.remove_code_context(other)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=other)
    assert sandbox.run_code("x").text == "default"
    until(lambda: sandbox.hutch.info()["commands"] == 1)


def test_every_contexts_open_files_are_written_at_a_restart_and_at_the_end(tmp_path):
    with Sandbox.create(rw=tmp_path, cwd=tmp_path, quiet=True) as sandbox:
        contexts = [None, sandbox.create_code_context(), sandbox.create_code_context()]
        for n, context in enumerate(contexts):
            sandbox.run_code(f"file = open('{n}', 'w'); file.write('kept')", context=context)
        sandbox.restart_code_context(contexts[1])
        assert [sandbox.files.read(name) for name in "012"] == ["", "kept", ""]
    assert [(tmp_path / name).read_text() for name in "012"] == ["kept"] * 3


def test_a_root_file_system_runs_cells_commands_and_file_calls():
    with Sandbox.create(rootfs="/", quiet=True) as sandbox:
        sandbox.files.write("latin", b"caf\xe9")
        assert sandbox.run_code("len(open('latin', 'rb').read())").text == "4"
        assert sandbox.commands.run("ls").stdout == "latin\n"
        with pytest.raises(UnicodeDecodeError):
            sandbox.files.read("latin")


def test_commands_give_their_output_or_raise(sandbox):
    seen = []
    done = sandbox.commands.run(
        "cat; echo $KEPT $A $PWD", envs={"A": "1"}, cwd="/tmp", on_stdout=seen.append
    )
    assert (done, seen) == (e2b.CommandResult("", "sandbox 1 /tmp\n", 0, None), [done.stdout])
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("echo bad >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "bad\n")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 100", timeout=0.1)
    assert sandbox.commands.run("echo $0", shell=["/bin/sh", "-c"]).stdout == "/bin/sh\n"


def test_a_callback_gets_all_of_a_long_output_and_can_end_it(sandbox):
    sizes = []
    flood = "head -c 40000000 /dev/zero"
    done = sandbox.commands.run(
        flood, on_stdout=lambda s: sizes.append(len(s)), retain_output=False
    )
    assert (sum(sizes), done.stdout) == (40_000_000, None)
    with pytest.raises(ZeroDivisionError):
        sandbox.commands.run("yes", on_stdout=lambda _: 1 / 0)
    assert sandbox.commands.list() == []

    unread = sandbox.commands.run(flood, background=True)
    until(lambda: not sandbox.commands.list())
    assert "characters cut" in next(iter(unread))[1]


def test_background_commands_are_listed_fed_joined_and_killed(sandbox):
    cat = sandbox.commands.run("cat", background=True, stdin=True)
    sleeper = sandbox.commands.run("sleep 100", background=True)
    listed = [(each.pid, each.args[-1]) for each in sandbox.commands.list()]
    assert listed == [(cat.pid, "cat"), (sleeper.pid, "sleep 100")]
    second = sandbox.commands.connect(cat.pid)
    sandbox.commands.send_stdin(cat.pid, "hello")
    cat.close_stdin()
    assert (list(second), cat.wait().stdout) == ([("hello", None, None)], "hello")

    with pytest.raises(e2b.InvalidArgumentException, match="stdin=True"):
        sleeper.send_stdin("x")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.connect(sleeper.pid, timeout=0.05).wait()
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    assert not sandbox.commands.kill(sleeper.pid)
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(sleeper.pid)


def test_files_are_written_read_listed_moved_and_removed(sandbox):
    files = sandbox.files
    assert files.write("d/a", "é") == e2b.WriteInfo("a", e2b.FileType.FILE, "/home/user/d/a")
    files.write_files(
        [{"path": "~/d/e/b", "data": io.StringIO("b")}, {"path": "c", "data": iter([b"1", b"2"])}]
    )
    assert (files.read("d/a"), files.read("d/e/b", "bytes")) == ("é", bytearray(b"b"))
    with files.read("c", format="stream") as stream:
        assert b"".join(stream) == b"12"
    assert [(e.name, e.type.value) for e in files.list("d")] == [("a", "file"), ("e", "dir")]
    assert files.list("d", depth=2)[-1].path == "/home/user/d/e/b"
    assert (files.get_info("d/a").size, files.get_info("d").permissions[:4]) == (2, "drwx")
    assert (files.make_dir("x/y"), files.make_dir("x/y")) == (True, False)
    assert files.rename("c", "new/c").path == "/home/user/new/c"
    files.remove("d")
    assert (files.exists("d"), files.exists("c"), files.exists("new/c")) == (False, False, True)
    with pytest.raises(e2b.FileNotFoundException):
        files.read("d/a")


def test_a_sandbox_is_found_by_its_id_until_it_is_killed():
    made = Sandbox.create(metadata={"job": "1"}, api_key="unused", quiet=True)
    made.run_code("x = 5")
    found = Sandbox.connect(made.sandbox_id)
    assert (found.run_code("x").text, found.is_running()) == ("5", True)
    Sandbox.set_timeout(made.sandbox_id, 1000)
    info = made.get_info()
    assert (info.metadata, info.state) == ({"job": "1"}, "running")
    assert (info.end_at - info.started_at).total_seconds() >= 1000
    assert (Sandbox.kill(made.sandbox_id), Sandbox.kill(made.sandbox_id)) == (True, False)
    assert (made.kill(), made.is_running()) == (False, False)
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(made.sandbox_id)
    with pytest.raises(e2b.SandboxNotRunningException, match="was killed"):
        found.files.read("x")


@pytest.mark.cgroup
@pytest.mark.usefixtures("hutch")
def test_memory_mb_is_the_memory_limit():
    with Sandbox.create(memory_mb=256) as made:
        assert made.get_info().memory_mb == 256


def test_a_sandbox_ends_at_its_timeout_even_within_a_call(sandbox):
    short = Sandbox.create(timeout=0.1, quiet=True)
    until(lambda: not short.is_running())
    sleeper = sandbox.commands.run("sleep 100", background=True)
    with pytest.raises(e2b.TimeoutException, match="reached its timeout"):
        sandbox.run_code("print()\nwhile True: pass", on_stdout=lambda _: sandbox.set_timeout(0.1))
    with pytest.raises(e2b.TimeoutException, match="reached its timeout"):
        sleeper.wait()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda s: s.run_code("1", language="r"), e2b.NotSupportedException),
        (
            lambda s: s.run_code("1", "bash", s.list_code_contexts()[0]),
            e2b.InvalidArgumentException,
        ),
        (lambda s: s.run_code("1", envs={"A": 1}), e2b.InvalidArgumentException),
        (lambda s: s.create_code_context(cwd="/missing"), e2b.InvalidArgumentException),
        (lambda s: s.commands.run("id", user="root"), e2b.NotSupportedException),
        (lambda s: s.commands.run("id", timeout=-1), e2b.InvalidArgumentException),
        (lambda s: s.files.read("x", format="lines"), e2b.InvalidArgumentException),
        (lambda s: s.files.remove(""), e2b.InvalidArgumentException),
        (lambda _: Sandbox.create("oci:/a", image="oci:/b"), e2b.InvalidArgumentException),
        (lambda _: Sandbox.create(network={"deny_out": ["x"]}), e2b.NotSupportedException),
        (lambda _: Sandbox.create(memroy="1G"), e2b.SandboxException),
        (lambda _: Sandbox(), TypeError),
    ],
)
def test_bad_input_is_refused(sandbox, call, error):
    with pytest.raises(error):
        call(sandbox)


def test_a_host_secret_is_out_of_reach_unless_it_is_granted(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("swordfish")
    code = f"open({str(secret)!r}).read()"
    with Sandbox.create(quiet=True) as sandbox:
        assert sandbox.run_code(code).error.name == "FileNotFoundError"
        with pytest.raises(e2b.CommandExitException):
            sandbox.commands.run(f"cat {secret}")
        with pytest.raises(e2b.FileNotFoundException):
            sandbox.files.read(str(secret))
    with Sandbox.create(ro=[tmp_path], quiet=True) as sandbox:
        assert sandbox.run_code(code).text == "swordfish"
        assert sandbox.commands.run(f"cat {secret}").stdout == "swordfish"
        assert sandbox.files.read(str(secret)) == "swordfish"


def test_only_allow_net_opens_the_network():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        port = server.server_address[1]
        code = f"import socket; socket.create_connection(('127.0.0.1', {port}), 10).close()"
        try:
            with pytest.warns(SandboxWarning, match="network stays off"):
                offline = Sandbox.create(allow_internet_access=True)
            with offline:
                assert offline.run_code(code).error.name == "ConnectionRefusedError"
            with Sandbox.create(allow_net=[f"127.0.0.1:{port}"], quiet=True) as online:
                assert online.run_code(code).error is None
            with pytest.raises(e2b.InvalidArgumentException):
                Sandbox.create(allow_internet_access=False, allow_net=[f"127.0.0.1:{port}"])
        finally:
            server.shutdown()


def test_an_async_program_runs(tmp_path):
    (secret := tmp_path / "secret").write_text("swordfish")

    async def program():
        seen = []

        async def note(value):
            await asyncio.sleep(0)
            seen.append(str(value))

        async def pieces():
            yield b"6 "
            yield b"7"

        async with await AsyncSandbox.create(quiet=True) as sandbox:
            await sandbox.files.write("n", pieces())
            await sandbox.files.write_files([{"path": "m", "data": pieces()}])
            assert [piece async for piece in await sandbox.files.read("m", "stream")] == [b"6 7"]
            context = await sandbox.create_code_context()
            code = "print(open('n').read(), end=''); 42"
            await sandbox.run_code(code, context=context, on_stdout=note, on_result=note)
            assert seen == ["6 7", "Result(42)"]
            assert (await sandbox.run_code(f"open({str(secret)!r})")).error
            sandbox.hutch.grant(ro=tmp_path)
            assert (await sandbox.commands.run(f"cat {secret}")).stdout == "swordfish"

            cat = await sandbox.commands.run("cat; exit 2", True, stdin=True, on_stdout=note)
            second = await sandbox.commands.connect(cat.pid, on_stdout=note)
            await cat.send_stdin("hi")
            while len(seen) < 4:
                await asyncio.sleep(0.01)
            assert (seen[2:], cat.stdout, cat.exit_code) == (["hi", "hi"], "hi", None)
            await second.disconnect()
            await cat.close_stdin()
            with pytest.raises(e2b.CommandExitException):
                await cat.wait()
            assert cat.exit_code == 2

            found = await AsyncSandbox.connect(sandbox.sandbox_id)
            assert (await found.get_info()).sandbox_id == sandbox.sandbox_id
        assert not await found.is_running()
        assert not await AsyncSandbox.kill(sandbox.sandbox_id)

    asyncio.run(asyncio.wait_for(program(), 60))


def test_cancelling_ends_a_cell_or_a_command():
    async def program():
        async with await AsyncSandbox.create(quiet=True) as sandbox:
            for call, code in (
                (sandbox.run_code, "print()\nwhile True: pass"),
                (sandbox.commands.run, "echo; sleep 100"),
            ):
                begun = asyncio.Event()
                task = asyncio.create_task(call(code, on_stdout=lambda _, e=begun: e.set()))
                await begun.wait()
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
            assert await sandbox.commands.list() == []
            assert (await sandbox.run_code("1")).text == "1"

    asyncio.run(asyncio.wait_for(program(), 60))


def test_the_example_draws_its_chart(tmp_path):
    said = subprocess.check_output(
        [sys.executable, CHECKOUT / "examples/e2b_chart.py", tmp_path / "chart.png"],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT / "python")},
        text=True,
    )
    assert said == "The best region is north\n"
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
