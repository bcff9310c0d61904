"""A detached sandbox outlives its maker, and any number of clients can use it."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import host
from cell_users import as_caller, in_a_sandbox, value
from harness import PYTHON
from hutchbox import AsyncSandbox, NameTakenError, Pool, Sandbox, SandboxError, SandboxWarning
from live import held_up, started
from sdk import programs, run_script


@pytest.fixture
def name(hutch, sdk):
    name = f"test-{uuid.uuid4().hex}"
    yield name
    hutch.call("stop", name)


def assert_gone(name, why="no live sandbox"):
    with pytest.raises(SandboxError, match=why) as caught:
        Sandbox.connect(name)
    assert caught.value.kind == "not_found"


def test_it_outlives_its_maker_and_is_whole_for_another_process(hutch, name):
    hutch.write("data/n", "6")
    make = f"""
        import pickle
        box = Sandbox(name={name!r}, detached=True, env={{"PYTHONPATH": "/tmp/lib"}}, quiet=True)
        box.files.write("/tmp/lib/mine.py", "n = 7")
        box.run_python("x = 41")
        mark = box.snapshot()
        open("mark", "wb").write(pickle.dumps((mark, mark.id, box.id)))
        os.killpg(0, 9)
    """
    assert run_script(hutch, make, start_new_session=True).code == -signal.SIGKILL

    def check(_):
        mark, mark_id, sandbox_id = pickle.loads(Path("mark").read_bytes())
        with Sandbox.connect(name) as box, Sandbox.connect(sandbox_id) as same:
            assert (box.id, same.name) == (sandbox_id, name)
            for saved in (mark, mark_id):
                assert value(box, "x += 1; x") == "42"
                same.rollback(saved)
            assert box.run("python3 -c 'import mine; print(mine.n)'").stdout == "7\n"
            box.grant(ro="data")
            assert same.files.read(os.path.abspath("data/n")) == "6"
            box.forget(mark_id)
            with pytest.raises(SandboxError, match="forgotten"):
                same.rollback(mark)
        assert box.closed
        with pytest.raises(SandboxError, match="detached"):
            box.run_python("x")
        watcher = Sandbox.connect(name)
        assert value(watcher, "x") == "41"
        box.close()
        assert watcher.closed
        with pytest.raises(SandboxError, match="ended"):
            watcher.run_python("x")
        watcher.close()
        assert_gone(name)

    as_caller(hutch, check)


def test_it_holds_nothing_of_its_maker(hutch, name):
    code = f"""
        import gc, select, socket
        ours, theirs = socket.socketpair()
        theirs.set_inheritable(True)
        before = os.listdir("/proc/self/fd")
        box = Sandbox(name={name!r}, detached=True, timeout="1h", quiet=True)
        box.run_python("1")
        print(os.getsid(box.info()["pid"]) != os.getsid(0))
        del box
        gc.collect()
        print(os.listdir("/proc/self/fd") == before)
        theirs.close()
        print(ours.recv(1))
        try:
            os.wait()
        except ChildProcessError:
            print("no child")
    """
    # This returns only once nothing holds the script's output.
    assert run_script(hutch, code).out.splitlines() == ["True", "True", "b''", "no child"]
    assert hutch.call("exec", name, "--", "true").code == 0


@pytest.mark.once
def test_cells_use_the_makers_python_whoever_comes_first(name):
    Sandbox(name=name, detached=True, quiet=True).detach()
    with Sandbox.connect(name) as box:
        assert value(box, "import pytest; pytest.__file__") == repr(pytest.__file__)


def test_one_from_hutch_start_can_be_joined_and_its_end_is_told(hutch):
    project, log = hutch.mkdir("project"), hutch.reports / "audit.jsonl"

    def check(_):
        box = Sandbox.connect(live.id)
        value(box, "open('/project/new', 'w').close()")
        assert [it.change for it in box.diff().changes] == ["added"]
        with pytest.warns(SandboxWarning, match=f"dropped the changes to {project}"):
            box.close()
        Path("head").write_text(box.audit_head)

    with started(hutch, "--cow", f"{project}:/project", "--audit", log) as live:
        as_caller(hutch, check)
        assert live.info() is None
    head = (hutch.folder / "head").read_text()
    assert hutch.call("audit", "verify", log, "--head", head).code == 0


def test_a_client_that_dies_in_a_cell_harms_nothing(hutch, name):
    die = f"""
        box = Sandbox.connect({name!r})
        box.run("sleep 999", background=True)
        code = "x += 1; print(); time.sleep(999)"
        box.run_python(code, on_stdout=lambda _: os.kill(os.getpid(), 9))
    """

    def check(box):
        value(box, "import time; x = 41")
        assert run_script(hutch, die).code == -signal.SIGKILL
        assert value(box, "x") == "42"
        assert host.eventually(lambda: "sleep" not in programs(box))

    run_script(hutch, "")  # Copies the package, which the checkout may keep from the caller.
    as_caller(hutch, check, name=name)


@in_a_sandbox()
def test_clients_take_turns_and_can_interrupt_each_other(box):
    value(box, "import time; seen = []")
    clients = [Sandbox.connect(box.id) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        code = "seen += [{0}]; time.sleep(0.001); seen += [{0}]; {0}"
        texts = threads.map(lambda n: value(clients[n % 4], code.format(n)), range(40))
        assert list(texts) == [str(n) for n in range(40)]
    assert value(box, "len(seen), seen[::2] == seen[1::2]") == "(80, True)"
    cell = box.run_python("print(); time.sleep(999)", on_stdout=lambda _: clients[0].interrupt())
    assert (cell.status, cell.restarted) == ("interrupted", None)


@in_a_sandbox()
def test_a_forked_child_has_a_connection_of_its_own(box):
    value(box, "x = 0")
    child = os.fork()
    try:
        for n in range(50):
            assert value(box, f"x += 1; {n}, {child}") == f"({n}, {child})"
    finally:
        if not child:
            os._exit(sys.exc_info()[0] is not None)
    assert os.waitpid(child, 0)[1] == 0
    assert value(box, "x") == "100"


@pytest.mark.once
def test_of_those_that_race_for_a_name_one_wins_and_the_rest_join_it(name):
    def start(_):
        try:
            return Sandbox(name=name, detached=True, quiet=True).id, "made"
        except NameTakenError:
            return Sandbox.connect(name).id, "joined"

    with ThreadPoolExecutor(4) as threads:
        ids, ways = zip(*threads.map(start, range(4)), strict=True)
    assert (len(set(ids)), sorted(ways)) == (1, ["joined"] * 3 + ["made"])
    with pytest.raises(NameTakenError, match=f"Sandbox.connect.*{name}"):
        Sandbox(name=name)


@pytest.mark.once
def test_the_list_has_labels_and_a_lifetime_that_can_change(name):
    def listed():
        return [info for info in Sandbox.list() if info["name"] == name]

    box = Sandbox(name=name, detached=True, label={"user": "ann"}, quiet=True)
    [info] = listed()
    assert (info["id"], info["labels"]) == (box.id, {"user": "ann"})
    assert (info["idle_timeout_ms"], info["ends_in_ms"]) == (3600_000, None)
    box.limit(timeout="1d")
    assert 86_000_000 < box.info()["ends_in_ms"] <= 86_400_000
    with contextlib.suppress(SandboxError):  # The end may overtake the reply.
        box.limit(timeout=0.1)
    assert host.eventually(lambda: box.closed)
    assert listed() == []
    with Sandbox(name=name + "2", detached=True, idle_timeout="none", quiet=True) as box:
        idle_timeout = box.info()["idle_timeout_ms"]
        box.close()
    assert idle_timeout is None


@pytest.mark.slow
@pytest.mark.once
def test_an_idle_end_comes_after_a_cell_and_tells_later_clients_what_it_kept(
    hutch, name, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(hutch.folder / "state"))
    project = hutch.mkdir("project")
    how = {"detached": True, "cow": f"{project}:/project", "idle_timeout": 2, "quiet": True}
    box, hold = held_up(hutch, lambda: Sandbox(name=name, **how))
    with hold:
        value(box, "left_open = open('/project/new', 'w'); left_open.write('work')")
    assert host.eventually(lambda: box.closed)
    named = f"hutch workspace diff idle-{box.id}"
    assert_gone(name, named)
    with pytest.raises(SandboxError, match=named):
        box.run_python("1")
    state = {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    assert hutch.call("workspace", "apply", f"idle-{box.id}", env=state).code == 0
    assert (project / "new").read_text() == "work"


@pytest.mark.once
def test_approvals_go_to_whoever_is_attached(hutch, name):
    rules = hutch.write("policy.rego", "package agent.sandbox\nask := true\n")
    asked = []

    def approver(who):
        return lambda request: not asked.append((who, request.action))

    how = {"policy": rules, "rw": hutch.mkdir("out"), "detached": True, "quiet": True}
    with pytest.raises(SandboxError) as caught:
        Sandbox(name=name, on_approval=lambda _: False, **how)
    assert caught.value.kind == "refused"
    Sandbox(name=name, on_approval=approver("maker"), **how).detach()
    with Sandbox.connect(name, on_approval=approver("guest")) as box:
        assert value(box, "6 * 7") == "42"
    assert asked == [("maker", "grant"), ("guest", "run_code")]
    assert host.eventually(lambda: "hutch-approver" not in [t.name for t in threading.enumerate()])


@pytest.mark.once
def test_ctrl_c_ends_a_launch_that_is_held(hutch, name):
    hutch.write("policy.rego", "package agent.sandbox\nask := true\n")
    hutch.mkdir("out")
    code = f"""
        import time
        def press_ctrl_c(_):
            os.kill(os.getpid(), 2)
            time.sleep(999)
        try:
            Sandbox(name={name!r}, detached=True, policy="policy.rego", rw="out",
                    ask_timeout="none", on_approval=press_ctrl_c)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_script(hutch, code).out == "interrupted"
    assert_gone(name)


@pytest.mark.once
def test_asyncio_has_the_same_calls(name):
    async def main():
        async with AsyncSandbox(name=name, detached=True, quiet=True) as box:
            await box.run_python("x = 41")
        async with AsyncSandbox.connect(name) as box:
            assert ((await box.run_python("x + 1")).text, box.name) == ("42", name)
        box = await AsyncSandbox.connect(name)
        await box.detach()
        joining = asyncio.ensure_future(AsyncSandbox.connect(name))
        await asyncio.sleep(0)
        joining.cancel()
        await asyncio.wait([joining])
        assert name in [info["name"] for info in await AsyncSandbox.list()]
        await AsyncSandbox.connect(name).close()

    asyncio.run(main())
    assert_gone(name)


@pytest.mark.once
def test_what_cannot_work_is_refused(box, name):
    for call, why in [
        (box.detach, "detached=True"),
        (lambda: Sandbox.connect("../x"), "can't be a sandbox's name"),
        (lambda: Sandbox(name=name, detached=True, memory="lots"), "memory=: "),
        (lambda: Pool(detached=True), "detached"),
        (lambda: box.rollback("yesterday"), "not the id of a mark"),
    ]:
        with pytest.raises(SandboxError, match=why):
            call()
    assert_gone(name)
    assert value(box, "1") == "1"


@pytest.mark.once
@pytest.mark.parametrize("config", ["", "{", '{"memory": "1G"'])
def test_a_config_that_was_cut_off_starts_nothing(hutch, config):
    def run(text):
        return hutch.call("run", "--config", "/dev/stdin", "--", PYTHON, "-V", input=text)

    run(config).assert_refused("/dev/stdin")
    assert run("{}").code == 0
