"""E2B's sandboxes, commands and terminals outlive the process that started them."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import hutchbox
from harness import PATIENCE_SECONDS
from hutchbox import e2b
from hutchbox.e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture
def ours(sdk):
    """Metadata that tells this test's sandboxes from all others. They are killed at its end."""
    metadata = {"test": uuid.uuid4().hex}
    yield metadata
    for found in listed(metadata):
        Sandbox.kill(found)


def listed(metadata, **query):
    return [it.sandbox_id for it in Sandbox.list(SandboxQuery(metadata, **query)).next_items()]


def elsewhere(metadata, code):
    """Runs code in another process, and returns the JSON that it prints."""
    start = f"""
import json, os
from hutchbox.e2b import *
def create(**options): return Sandbox.create(metadata={metadata!r}, quiet=True, **options)
def say(*values): print(json.dumps(values), flush=True)
"""
    env = {**os.environ, "PYTHONPATH": str(CHECKOUT / "python")}
    done = subprocess.run([sys.executable, "-c", start + code], env=env, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_until(handle, wanted):
    seen = b""
    for _, _, piece in handle:
        if wanted in (seen := seen + piece):
            return
    pytest.fail(f"it ended after {seen!r}")


def test_another_process_finds_the_variables_contexts_and_commands_of_a_killed_one(ours):
    code = """
s = create(envs={'KEPT': 'k'})
context = s.create_code_context(cwd='/tmp')
s.run_code('x = 1'); s.run_code('x = 2', context=context); s.run_code('x=3', 'bash')
cat = s.commands.run('cat; exit 4', True, {'A': '1'}, stdin=True, timeout=0)
shell = s.pty.create(PtySize(24, 80), timeout=0)
s.pty.send_stdin(shell.pid, b'x=5\\n')
say(s.sandbox_id, context.id, cat.pid, shell.pid)
os.kill(os.getpid(), 9)"""
    name, context, cat, shell = elsewhere(ours, code)
    assert listed(ours) == [name]
    sandbox = Sandbox.connect(name)
    _, other, bash = sandbox.list_code_contexts()
    assert (other.id, other.cwd, bash.language) == (context, "/tmp", "bash")
    code = "import os; [x, os.getenv('KEPT'), os.getenv('ONCE'), os.getcwd()]"
    done = sandbox.run_code(code, context=other, envs={"ONCE": "o"})
    assert (done.results[0].json, done.execution_count) == ([2, "k", "o", "/tmp"], 2)
    assert sandbox.run_code(code).results[0].json == [1, "k", None, "/home/user"]
    assert sandbox.run_code("echo $x $KEPT", "bash").logs.stdout == ["3 k\n"]

    running = sandbox.commands.list()
    assert ([it.pid for it in running], running[0].envs) == ([cat, shell], {"A": "1"})
    handle = sandbox.commands.connect(cat)
    handle.send_stdin("é" * 500_000)
    handle.close_stdin()
    with pytest.raises(e2b.CommandExitException) as end:
        handle.wait()
    assert (end.value.exit_code, end.value.stdout == "é" * 500_000) == (4, True)
    handle = sandbox.pty.connect(shell)
    sandbox.pty.send_stdin(shell, b"echo $x$KEPT\n")
    read_until(handle, b"5k")

    code = f"s = Sandbox.connect({name!r}); s.remove_code_context({context!r})\n"
    elsewhere(ours, code + "say(s.create_code_context().id)")
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=other)
    assert sandbox.run_code("1", context=sandbox.list_code_contexts()[-1]).text == "1"
    assert elsewhere(ours, f"say(Sandbox.kill({name!r}))") == [True]
    assert (sandbox.is_running(), listed(ours)) == (False, [])
    with pytest.raises(e2b.SandboxNotRunningException):
        sandbox.run_code("1")


def test_a_sandbox_that_nobody_holds_ends_at_its_timeout(ours):
    code = "s = create(timeout=1000); s.commands.run('sleep 1000', True, timeout=0)\n"
    [name] = elsewhere(ours, code + "say(s.sandbox_id)")
    info = Sandbox.get_info(name)
    assert (info.metadata, round((info.end_at - info.started_at).total_seconds())) == (ours, 1000)
    assert Sandbox.connect(name, 10).get_info() == info
    longer = Sandbox.connect(name, 5000)
    assert longer.get_info().end_at > info.end_at + timedelta(seconds=3999)
    assert 4000_000 < longer.hutch.info()["ends_in_ms"] <= 5000_000
    elsewhere(ours, f"say(Sandbox.set_timeout({name!r}, 0.1))")
    until(lambda: not longer.is_running())
    for call in (Sandbox.get_info, Sandbox.connect, lambda it: Sandbox.set_timeout(it, 5)):
        with pytest.raises(e2b.SandboxNotFoundException):
            call(name)


def test_a_sandbox_that_writes_to_the_host_ends_with_its_creator_unless_detached(ours, tmp_path):
    code = f"""
tied = create(rw={str(tmp_path)!r}, cwd={str(tmp_path)!r})
tied.run_code("file = open('a', 'w'); file.write('kept')")
other = create(detached=False)
say(create(rw={str(tmp_path)!r}, detached=True).sandbox_id, len(Sandbox.list(
    SandboxQuery({ours!r})).next_items()))"""
    lasting, count = elsewhere(ours, code)
    assert (count, listed(ours), (tmp_path / "a").read_text()) == (3, [lasting], "kept")


def test_the_list_is_filtered_ordered_and_paged(ours):
    a, b, c = (Sandbox.create(metadata={**ours, "n": n}, quiet=True) for n in "001")
    names = [it.sandbox_id for it in (a, b, c)]
    assert (listed(ours), listed({**ours, "n": "1"})) == (names[::-1], names[2:])
    assert listed(ours, started_after=b.get_info().started_at) == [names[2], names[1]]
    assert listed(ours, started_after=datetime.now() + timedelta(minutes=5)) == []
    assert listed(ours, state=[e2b.SandboxState.PAUSED]) == listed(ours, template="other") == []

    pages = Sandbox.list(SandboxQuery(ours), limit=2, order="asc")
    assert (pages.next_items(), pages.has_next) == ([a.get_info(), b.get_info()], True)
    b.kill()
    rest = AsyncSandbox.list(SandboxQuery(ours), 2, pages.next_token, "asc")
    assert asyncio.run(rest.next_items()) == pages.next_items() == [c.get_info()]
    assert (pages.has_next, pages.next_token) == (False, None)
    for bad in (pages, Sandbox.list(order="up"), Sandbox.list(limit=-1)):
        with pytest.raises(e2b.SandboxException):
            bad.next_items()


def test_only_e2bs_sandboxes_are_found(box):
    assert box.id in [it["id"] for it in hutchbox.Sandbox.list()]
    assert box.id not in listed({})
    for name in (box.id, "../no name"):
        with pytest.raises(e2b.SandboxNotFoundException):
            Sandbox.connect(name)
        assert not Sandbox.kill(name)
    assert not box.closed


def test_clients_that_race_lose_no_context_and_no_count(ours):
    [name] = elsewhere(ours, "say(create().sandbox_id)")

    def work(_):
        sandbox = Sandbox.connect(name)
        sandbox.create_code_context(language="bash")
        return sandbox.run_code("true", "bash").execution_count

    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(work, range(16))) == list(range(1, 17))
    assert len(Sandbox.connect(name).list_code_contexts()) == 18


def test_a_terminal_is_fed_resized_and_ended(ours):
    sandbox = Sandbox.create(metadata=ours, quiet=True)
    shell = sandbox.pty.create(PtySize(rows=30, cols=100), cwd="/tmp", envs={"A": "a"})
    sandbox.pty.send_stdin(shell.pid, b"echo $(stty size) $PWD $A $TERM; printf '\\377'\n")
    read_until(shell, b"30 100 /tmp a xterm-256color\r\n\xff")
    sandbox.pty.resize(shell.pid, PtySize(rows=5, cols=70))
    sandbox.pty.send_stdin(shell.pid, b"stty size; exit 0\n")
    seen = []
    assert shell.wait(on_pty=seen.append) == e2b.CommandResult("", "", 0, None)
    assert b"5 70\r\n" in b"".join(seen)
    assert not sandbox.pty.kill(shell.pid)
    with pytest.raises(e2b.NotFoundException):
        sandbox.pty.resize(shell.pid, PtySize(5, 5))

    sleeper = sandbox.commands.run("sleep 100", background=True)
    for bad in (
        lambda: sandbox.pty.create(PtySize(0, 80)),
        lambda: sandbox.pty.resize(sleeper.pid, PtySize(5, 5)),
    ):
        with pytest.raises(e2b.InvalidArgumentException):
            bad()
    assert sleeper.kill()


def test_input_that_is_not_read_times_out_and_holds_up_no_kill(ours):
    sandbox = Sandbox.create(metadata=ours, quiet=True)
    deaf = sandbox.commands.run("sleep 100", background=True, stdin=True)
    with pytest.raises(e2b.TimeoutException):
        deaf.send_stdin(bytes(8 << 20), request_timeout=0.3)
    assert deaf.kill()
    with pytest.raises(e2b.CommandExitException, match="137"):
        deaf.wait()


def test_an_async_program_connects_and_uses_a_terminal(ours):
    async def program(name):
        sandbox, first, second = await AsyncSandbox.connect(name), [], []
        shell = await sandbox.pty.create(PtySize(24, 80), first.append)
        other = await sandbox.pty.connect(shell.pid, second.append)
        await sandbox.pty.resize(shell.pid, PtySize(7, 90))
        await sandbox.pty.send_stdin(shell.pid, b"stty size\n")
        while not all(b"7 90" in b"".join(it) for it in (first, second)):
            await asyncio.sleep(0.01)
        await other.disconnect()
        assert await sandbox.pty.kill(shell.pid)
        with pytest.raises(e2b.CommandExitException):
            await shell.wait()
        await AsyncSandbox.set_timeout(name, 77)
        assert (await AsyncSandbox.get_info(name)).metadata == ours
        assert await AsyncSandbox.kill(name)

    [name] = elsewhere(ours, "say(create().sandbox_id)")
    asyncio.run(asyncio.wait_for(program(name), PATIENCE_SECONDS))


def test_the_policy_holds_commands_and_one_that_is_given_up_is_withdrawn(ours, tmp_path):
    (policy := tmp_path / "p.rego").write_text(
        'package agent.sandbox\nask if input.action == "run_command"\n'
    )

    async def held(sandbox, line):
        task = asyncio.create_task(sandbox.commands.run(line))
        while not (requests := sandbox.hutch.pending()):
            await asyncio.sleep(0.01)
        assert requests[0].argv[-1] == line
        return task, requests[0]

    async def program():
        sandbox = await AsyncSandbox.create(metadata=ours, policy=policy, quiet=True)
        task, request = await held(sandbox, "touch approved")
        sandbox.hutch.approve(request)
        await task
        task, request = await held(sandbox, "touch denied")
        sandbox.hutch.deny(request)
        with pytest.raises(e2b.CommandExitException, match="126"):
            await task
        task, _ = await held(sandbox, "touch withdrawn")
        task.cancel()
        while sandbox.hutch.pending() or await sandbox.commands.list():
            await asyncio.sleep(0.01)
        assert [entry.name for entry in await sandbox.files.list(".")] == ["approved"]

    asyncio.run(asyncio.wait_for(program(), PATIENCE_SECONDS))
