"""Policy, approvals and the audit log, through the Python SDK."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import host
from harness import PATIENCE_SECONDS, PYTHON
from hutchbox import (
    Approve,
    AsyncSandbox,
    Pool,
    RefusedError,
    Sandbox,
    SandboxError,
    SandboxWarning,
)
from lab import ALLOWED, HELLO_URL
from sdk import run_script

pytestmark = pytest.mark.once

ASK_FOR_CELLS = 'ask if input.action == "run_code"'
ASK_FOR_COMMANDS = 'ask if input.action == "run_command"'


@pytest.fixture
def policy(hutch, sdk):
    def write(*rules):
        return hutch.write("policy.rego", "\n".join(["package agent.sandbox", *rules, ""]))

    return write


def records(log, event):
    lines = map(json.loads, log.read_text().splitlines())
    return [record for record in lines if record["event"] == event]


def test_a_refused_cell_or_command_is_a_result_and_does_not_run(policy):
    rules = policy(
        'deny contains "no spoiling" if contains(input.code, "spoil")',
        'deny contains "no spoiling" if contains(input.argv[_], "spoil")',
    )
    with Sandbox(policy=rules, quiet=True) as box:
        box.run_python("x = 1")
        cell = box.run_python("x = 2  # spoil")
        assert (cell.status, cell.error.name) == ("refused", "PermissionError")
        assert "no spoiling" in cell.error.value
        assert box.run_python("x").text == "1"
        done = box.run("touch spoil")
        assert (done.status, done.exit_code, done.ok) == ("refused", 126, False)
        assert "no spoiling" in done.stderr
        assert box.run("touch spoil", background=True).wait().status == "refused"
        assert box.run("touch fine").ok
        assert [entry.name for entry in box.files.list(".")] == ["fine"]


def test_the_sdks_own_helpers_are_not_put_to_the_policy(policy):
    with Sandbox(policy=policy('deny if input.action == "run_command"'), quiet=True) as box:
        assert box.run("true").status == "refused"
        box.files.write("n", "6")
        box.run_python("n = int(open('n').read())  # no pip needed")
        mark = box.snapshot()
        box.run_python("n = 0")
        box.rollback(mark)
        assert box.run_python("n * 7").text == "42"


def test_a_policy_sees_the_labels_and_narrows_the_reads(hutch, policy):
    own, other = hutch.write("data/ann/n", "1"), hutch.write("data/bob/n", "2")
    rules = policy('allow if contains(input.path, sprintf("/%s/", [input.sandbox.labels.user]))')
    with Sandbox(policy=rules, ro=hutch.folder / "data", label={"user": "ann"}, quiet=True) as box:
        assert box.run_python(f"open('{own}').read()").text == "'1'"
        assert box.run_python(f"open('{other}').read()").error.name == "PermissionError"
        assert box.files.read(own) == "1"
        with pytest.raises(PermissionError):
            box.files.read(other)


def test_a_refused_grant_raises_at_launch_and_later(hutch, policy):
    good, bad = hutch.mkdir("good"), hutch.mkdir("bad")
    rules = policy('allow if endswith(input.path, "/good")')
    with pytest.raises(RefusedError, match="bad"):
        Sandbox(policy=rules, rw=bad, quiet=True)
    with Sandbox(policy=rules, quiet=True) as box:
        with pytest.raises(RefusedError, match="bad") as caught:
            box.grant(rw=bad)
        assert caught.value.kind == "refused"
        box.grant(rw=good)
        assert box.run(["touch", good / "file"]).ok


def test_the_callback_gets_a_typed_request_and_decides(policy):
    seen = []

    def on_approval(request):
        seen.append(request)
        return request.risk != "high"

    rules = policy('ask contains "all is asked" if true')
    with Sandbox(policy=rules, on_approval=on_approval, quiet=True) as box:
        assert box.run_python("6 * 7").text == "42"
        assert box.run(["rm", "-f", "file"]).status == "refused"
    assert [(it.action, it.risk, it.code, it.argv) for it in seen] == [
        ("run_code", "medium", "6 * 7", None),
        ("run_command", "high", None, ["rm", "-f", "file"]),
    ]
    assert seen[0].reasons == ["all is asked"]
    assert seen[0].input["sandbox"]["id"] == box.id
    assert 0 < seen[0].expires_in <= 60
    assert host.eventually(lambda: "hutch-approver" not in [t.name for t in threading.enumerate()])


@pytest.mark.parametrize("seconds", [600, 1e18])
def test_an_approval_for_a_time_covers_only_the_same_request(policy, seconds):
    seen = []

    def on_approval(request):
        seen.append(request.code)
        return Approve(seconds=seconds)

    with Sandbox(policy=policy(ASK_FOR_CELLS), on_approval=on_approval, quiet=True) as box:
        assert [box.run_python(code).text for code in "1121"] == list("1121")
    assert seen == ["1", "2"]


@pytest.mark.parametrize(
    "fault", [lambda: 1 / 0, lambda: "no", lambda: None, lambda: Approve(0), lambda: Approve(1e30)]
)
def test_a_faulty_callback_refuses_and_is_asked_again(policy, fault):
    def on_approval(request):
        return request.code == "2" or fault()

    with Sandbox(policy=policy(ASK_FOR_CELLS), on_approval=on_approval, quiet=True) as box:
        with pytest.warns(SandboxWarning, match="on_approval"):
            assert box.run_python("1").status == "refused"
        assert box.run_python("2").text == "2"


def test_a_late_answer_is_a_refusal_and_the_next_one_counts(policy):
    too_late = threading.Event()

    def on_approval(_):
        return too_late.wait()

    rules = policy(ASK_FOR_CELLS)
    with Sandbox(policy=rules, on_approval=on_approval, ask_timeout=2, quiet=True) as box:
        assert box.run_python("1").status == "refused"
        too_late.set()
        assert box.run_python("2").text == "2"


def test_the_callback_answers_a_request_that_holds_up_the_launch(hutch, policy):
    folder, rules = hutch.mkdir("out"), policy('ask if input.action == "grant"')
    with pytest.raises(RefusedError):
        Sandbox(policy=rules, rw=folder, on_approval=lambda _: False, quiet=True)
    with Sandbox(
        policy=rules, rw=folder, on_approval=lambda it: it.path == str(folder), quiet=True
    ) as box:
        box.files.write(folder / "file", "kept")
    assert (folder / "file").read_text() == "kept"


def test_the_callback_decides_each_held_connection(policy):
    answers, seen = [False, True], []

    def on_approval(request):
        seen.append((request.action, request.port))
        return answers.pop(0)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE_SECONDS)
        port = server.getsockname()[1]
        options = {"policy": policy("ask if input.host"), "allow_net": f"localhost:{port}"}
        with Sandbox(**options, on_approval=on_approval, quiet=True) as box:
            connect = f"import socket; s = socket.create_connection(('localhost', {port}))"
            box.run_python(f"{connect}; s.send(b'refused'); s.recv(1)")
            box.run_python(f"{connect}; s.send(b'approved')")
            with server.accept()[0] as peer:
                assert peer.recv(100) == b"approved"
    assert seen == [("connect", port)] * 2


@pytest.mark.network
def test_ask_holds_a_connection_that_no_option_allows(online):
    script = f"""
        from hutchbox import Sandbox

        answers = [False, True]

        def on_approval(request):
            print(request.host, request.port)
            return answers.pop(0)

        fetch = "import urllib.request as r; r.urlopen({HELLO_URL!r}).read().strip()"
        with Sandbox(python={PYTHON!r}, ask=True, on_approval=on_approval, quiet=True) as box:
            print(box.run_python(fetch).status)
            print(box.run_python(fetch).text)
    """
    lines = run_script(online, script).out.splitlines()
    assert lines == [f"{ALLOWED} 443", "error", f"{ALLOWED} 443", "b'hello'"]


def test_held_requests_can_be_listed_and_answered_by_hand(policy):
    with ThreadPoolExecutor() as threads, Sandbox(policy=policy(ASK_FOR_CELLS), quiet=True) as box:
        assert box.pending() == []
        for answer, status in (
            (box.approve, "ok"),
            (lambda request: box.deny(request.id), "refused"),
            (lambda _: box.interrupt(), "interrupted"),
        ):
            cell = threads.submit(box.run_python, "1")
            assert host.eventually(box.pending)
            [request] = box.pending()
            answer(request)
            assert cell.result().status == status
        with pytest.raises(SandboxError):
            box.approve(999)


def test_a_coroutine_answers_on_the_callers_loop(policy):
    loops = []

    async def on_approval(request):
        loops.append(asyncio.get_running_loop())
        return request.code == "1"

    options = {"policy": policy(ASK_FOR_CELLS), "on_approval": on_approval, "quiet": True}

    async def main():
        async with AsyncSandbox(**options) as box:
            assert (await box.run_python("1")).text == "1"
            assert (await box.run_python("2")).status == "refused"
        async with Pool(size=1, **options) as pool, pool.sandbox() as box:
            assert (await box.run_python("1")).text == "1"
        assert loops == [asyncio.get_running_loop()] * 3

    asyncio.run(main())
    with Sandbox(**options) as box:
        assert box.run_python("1").text == "1"


def test_a_held_call_can_be_cancelled(policy):
    async def main():
        rules = policy('ask if input.argv[0] == "touch"')
        async with AsyncSandbox(policy=rules, ask_timeout="none", quiet=True) as box:
            call = asyncio.create_task(box.run(["touch", "file"]))
            while not await box.pending():
                assert not call.done()
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            async with asyncio.timeout(PATIENCE_SECONDS):
                while await box.pending():
                    await asyncio.sleep(0.01)
            assert not await box.files.exists("file")

    asyncio.run(main())


def test_a_cancelled_apply_withdraws_its_held_changes(hutch, policy):
    folder = hutch.mkdir("project")
    rules = policy("allow := true", 'ask if endswith(input.path, "/held")')

    async def main():
        options = {"cow": folder, "cwd": folder, "ask_timeout": PATIENCE_SECONDS, "quiet": True}
        async with AsyncSandbox(policy=rules, **options) as box:
            await box.run("touch held plain")
            call = asyncio.create_task(box.apply())
            while not await box.pending():
                assert not call.done()
            call.cancel()
            await asyncio.wait([call], timeout=PATIENCE_SECONDS / 2)
            assert call.cancelled()
            assert await box.pending() == []

    asyncio.run(main())
    assert [path.name for path in folder.iterdir()] == ["plain"]


def test_a_held_launch_can_be_cancelled(hutch, policy):
    options = {"policy": policy("ask := true"), "ask_timeout": PATIENCE_SECONDS}

    async def main():
        loop, over = asyncio.get_running_loop(), threading.Event()

        def give_up(_):
            loop.call_soon_threadsafe(launch.cancel)
            return not over.wait(PATIENCE_SECONDS)

        box = AsyncSandbox(rw=hutch.mkdir("project"), on_approval=give_up, **options)
        launch = asyncio.create_task(box.info())
        await asyncio.wait([launch], timeout=PATIENCE_SECONDS / 2)
        assert launch.cancelled()
        over.set()

    asyncio.run(main())


def test_pending_lists_more_than_fits_a_message(policy):
    with (
        ThreadPoolExecutor(5) as threads,
        Sandbox(policy=policy(ASK_FOR_COMMANDS), quiet=True) as box,
    ):
        for n in range(5):
            threads.submit(box.run, ["true", str(n), *["x" * 100_000] * 9])
        assert host.eventually(lambda: len(box.pending()) == 5)


def test_a_callback_that_could_never_be_called_is_an_error(sdk):
    with pytest.raises(SandboxError, match="policy= or ask=True"):
        Sandbox(on_approval=lambda _: True)
    with pytest.raises(TypeError, match="on_approval"):
        Sandbox(ask=True, on_approval=True)


def test_cells_are_in_the_log_and_its_head_verifies(hutch, sdk):
    log, data = hutch.folder / "audit.jsonl", hutch.write("data/n")
    with Sandbox(audit=log, audit_files=True, ro=data.parent, label="job=7", quiet=True) as box:
        cells = [f"open('{data}').read()", "1 / 0", "while True: pass"]
        for code in cells:
            box.run_python(code, timeout=0.2 if "while" in code else None)
        assert box.audit_head is None
    recorded = records(log, "cell")
    assert [(it["code"], it["labels"]) for it in recorded] == [(it, {"job": "7"}) for it in cells]
    ends = {it["number"]: (it["status"], it["error"]) for it in records(log, "finished")}
    assert [ends[it["number"]] for it in recorded] == [
        ("exited", None),
        ("exited", "ZeroDivisionError"),
        ("timeout", "TimeoutError"),
    ]
    assert str(data) in [record["path"] for record in records(log, "open")]
    assert hutch.call("audit", "verify", log, "--head", box.audit_head).code == 0
    assert hutch.call("audit", "verify", log, "--head", box.audit_head[::-1]).code != 0


def test_a_pools_sandboxes_share_a_log_and_each_has_its_head(hutch, sdk):
    log, heads = hutch.folder / "audit.jsonl", []
    with Pool(size=2, audit=log, quiet=True) as pool:
        for _ in range(2):
            with pool.sandbox() as box:
                box.run_python("1")
            heads.append(box.audit_head)
    assert len(set(heads)) == len(records(log, "cell")) == 2
    for head in heads:
        assert hutch.call("audit", "verify", log, "--head", head).code == 0
