"""Control never waits for work on a live sandbox's files, and that work can be cancelled."""

import os
import select
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from host import descendant_named, status
from live import Live, ask, connect, eventually, post, refusal, reply, started
from marks import background, endless_diff, rollback, snapshot, stalled_apply, workers


@pytest.fixture
def project(hutch):
    return hutch.write("project/file", "host").parent


def is_unanswered(client):
    return not select.select([client], [], [], 0)[0]


def has_ended(pid):
    return not status(pid).get("State", "Z").startswith(("R", "S", "D", "T"))


@pytest.mark.parametrize("end", ["stop", "timeout", "signal", "owner"])
@pytest.mark.parametrize("work", [endless_diff, stalled_apply])
def test_the_end_of_a_sandbox_cancels_its_work(hutch, project, work, end):
    with subprocess.Popen(["sleep", "1000"]) as owner:
        argv = [hutch.binary, "start", "--quiet", "--owner", str(owner.pid), "--cow", project]
        how = {"stdout": subprocess.PIPE, "text": True, **hutch.caller.popen_options()}
        with subprocess.Popen(argv, env={"HOME": str(hutch.folder)}, **how) as supervisor:
            box = Live(hutch, supervisor.stdout.read().strip())
            try:
                box.sh(f"echo inside > {project}/file")
                with work(box, project) as client, client, connect(box) as other:
                    [worker] = workers(supervisor.pid)
                    {
                        "stop": lambda: post(other, "stop"),
                        "timeout": lambda: post(other, "limit", timeout="10ms"),
                        "signal": supervisor.terminate,
                        "owner": owner.kill,
                    }[end]()
                    assert supervisor.wait(20) == (124 if end == "timeout" else 0)
                    assert reply(client)["event"] == "error"
                assert has_ended(worker)
                assert (project / "file").read_text() == "host"
            finally:
                owner.kill()
                supervisor.kill()


@pytest.mark.parametrize("work", [endless_diff, stalled_apply])
def test_a_client_that_leaves_cancels_its_work_and_its_wait(hutch, project, work):
    with started(hutch, "--cow", project) as box:
        box.sh(f"echo inside > {project}/file")
        sleeper = background(box, "ready(); time.sleep(600)")
        with work(box, project) as client:
            with connect(box) as waiting:
                post(waiting, "snapshot")
                eventually(lambda: box.info()["commands"] == 2)
            eventually(lambda: box.info()["commands"] == 1)
            client.close()
            seen = box.sh(f"cat {project}/file /proc/{sleeper}/status", "--timeout", "20").out
        assert seen.startswith("inside")
        assert "stopped" not in seen
        assert (project / "file").read_text() == "host"
        assert snapshot(box) == 1


@pytest.mark.slow
def test_a_cancelled_apply_leaves_the_host_whole(hutch, project):
    names = [str(number) for number in range(600)]
    for name in names:
        hutch.write(f"project/{name}", "old")
    with started(hutch, "--cow", project, "--cwd", project) as box:
        box.sh("for name in [0-9]*; do printf new > $name; done")
        supervisor = box.info()["pid"]
        try:
            with stalled_apply(box, project) as client:
                [worker] = workers(supervisor)
                # The worker can't finish without it, however long one of the turns below lasts.
                os.kill(supervisor, signal.SIGSTOP)
                eventually(lambda: status(supervisor)["State"].startswith("T"))
            with client:
                # The worker runs in short turns, and is caught with its first copies on the host.
                while not any(name.startswith(".hutch-") for name in os.listdir(project)):
                    os.kill(worker, signal.SIGCONT)
                    os.kill(worker, signal.SIGSTOP)
        finally:
            os.kill(supervisor, signal.SIGCONT)
        eventually(lambda: box.info()["commands"] == 0)
        assert sorted(os.listdir(project)) == sorted([*names, "file"])
        assert {(project / name).read_text() for name in names} == {"old"}
        assert len(ask(box, "apply")["applied"]) == len(names)
        assert {(project / name).read_text() for name in names} == {"new"}


def test_an_apply_moves_nothing_without_a_last_check_and_a_cancelled_one_keeps_the_marks(
    hutch, project
):
    with started(hutch, "--cow", project) as box:
        mark, supervisor = snapshot(box), box.info()["pid"]
        box.sh(f"echo inside > {project}/file")
        try:
            with stalled_apply(box, project) as client, client:
                [worker] = workers(supervisor)
                os.kill(supervisor, signal.SIGSTOP)
                eventually(lambda: status(supervisor)["State"].startswith("T"))
            waits_in = Path(f"/proc/{worker}/wchan")
            eventually(lambda: has_ended(worker) or "unix" in waits_in.read_text())
        finally:
            os.kill(supervisor, signal.SIGCONT)
        eventually(lambda: box.info()["commands"] == 0)
        assert (os.listdir(project), (project / "file").read_text()) == (["file"], "host")
        rollback(box, mark)
        assert box.sh(f"cat {project}/file").out == "host"


def test_a_running_commands_timeout_ends_it_during_work(hutch, project):
    with started(hutch, "--cow", project) as box, ThreadPoolExecutor() as pool:
        command = pool.submit(box.sh, "sleep 600", "--timeout", "2s")
        eventually(lambda: command.done() or box.info()["commands"] == 1)
        with endless_diff(box, project) as client:
            assert command.result().code == 124
            assert is_unanswered(client)


@pytest.mark.parametrize("work", [endless_diff, stalled_apply])
def test_control_is_answered_during_work(hutch, project, work):
    timed, masked = hutch.write("timed/note"), hutch.write("masked/note")
    hutch.write("masked/.env", "secret")
    with started(hutch, "--cow", project, "--ro", timed.parent, "--ro", masked.parent) as box:
        ask(box, "revoke", path=str(timed.parent))
        ask(box, "grant", ro=str(timed.parent))
        late, early, bystander = (
            background(box, f"held = open('{path}'); ready(); time.sleep(600)")
            for path in (timed, masked, "/dev/null")
        )
        with work(box, project) as client, client:
            assert len(box.info()["grants"]) == 3
            assert box.sh("touch /tmp/started", "--timeout", "100ms").code == 124
            ended = ask(box, "revoke", path=str(masked.parent))["ended"]
            assert [process["pid"] for process in ended] == [early]
            ask(box, "grant", ro=str(timed.parent), seconds=0.1)
            ask(box, "grant", allow_net="localhost:9", seconds=0.1)
            eventually(lambda: len(box.info()["grants"]) == 1)
            assert f"(pid {late})" in ask(box, "notes")["notes"][0]
            assert is_unanswered(client)
        assert box.sh(f"kill -0 {bystander} && test ! -e /tmp/started").code == 0


def test_a_command_that_waits_for_work_is_withdrawn_by_a_signal(hutch, project):
    with started(hutch, "--cow", project) as box, open(os.devnull) as null:
        with endless_diff(box, project), connect(box) as client, client.makefile() as replies:
            post(client, "exec", [null.fileno()] * 3, argv=["touch", "/tmp/started"])
            post(client, "signal", signal=signal.SIGINT, target="group")
            assert '"started"' in replies.readline()
            assert '"signal":2' in replies.readline()
        assert box.sh("ls /tmp").out == ""


def test_snapshots_and_rollbacks_come_out_whole_among_grants_and_revokes(hutch, project):
    data = hutch.write("data/deep/note").parent
    with started(hutch, "--cow", project) as box, ThreadPoolExecutor() as pool:
        box.sh(f"cd /var/tmp; seq 300 | xargs touch; echo inside > {project}/file")

        def churn():
            for _ in range(25):
                assert ask(box, "grant", ro=str(data))["event"] == "granted"
                assert ask(box, "revoke", path=str(data))["event"] == "revoked"

        churning = pool.submit(churn)
        while not churning.done():
            mark = snapshot(box)
            box.sh(f"rm /var/tmp/[0-9]* {project}/file")
            rollback(box, mark)
            assert box.sh(f"ls -d /var/tmp/[0-9]* | wc -l; cat {project}/file").out == "300\ninside"
        churning.result()


@pytest.mark.once
@pytest.mark.slow
def test_work_is_refused_beside_a_command_that_is_still_starting(hutch, project):
    with started(hutch, "--cow", project) as box, ThreadPoolExecutor() as pool:
        snapshot(box)
        init = descendant_named(box.info()["pid"], "hutch-services")
        os.kill(init, signal.SIGSTOP)
        try:
            command = pool.submit(box.sh, "true")
            eventually(lambda: box.info()["commands"] == 1)
            assert "still starting" in refusal(box, "snapshot")
        finally:
            os.kill(init, signal.SIGCONT)
        assert command.result().code == 0
        snapshot(box)


@pytest.mark.root
def test_a_grant_on_a_file_system_that_hangs_holds_up_nothing(hutch):
    if not Path("/dev/fuse").exists():
        pytest.skip("needs FUSE")
    data, hanging = hutch.mkdir("data"), hutch.mkdir("hanging")
    # Nobody answers for this mount, which only the supervisor's own namespace has.
    fuse = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fuse},rootmode=40000,user_id=0,group_id=0"
    mount = f'mount -i -t fuse -o {options} none {hanging} && exec "$@" {fuse}>&-'
    apart = hutch.within("unshare", "--mount", "bash", "-c", mount, "-")
    box = Live(hutch, apart.call("start", "--idle-timeout", "2m", pass_fds=[fuse]).out)
    try:
        assert ask(box, "grant", ro=str(data))["event"] == "granted"
        tasks = Path(f"/proc/{box.info()['pid']}/task")

        def is_hanging():
            with suppress(FileNotFoundError, ProcessLookupError):
                return any("fuse" in (task / "wchan").read_text() for task in tasks.iterdir())

        with connect(box) as client:
            post(client, "grant", ro=str(hanging))
            eventually(is_hanging)
            ask(box, "grant", ro=str(data), seconds=0.1)
            eventually(lambda: box.info()["grants"] == [])
            assert is_unanswered(client)
            assert ask(box, "stop")["event"] == "stopped_sandbox"
    finally:
        os.close(fuse)
        hutch.call("stop", box.id)
