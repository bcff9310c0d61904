"""What keeps a live sandbox from being idle, and what its end keeps or says that it drops."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import PYTHON
from host import descendant_named
from host import eventually as comes_to_hold
from live import Live, ask, connect, eventually, held_up, post, send, started
from marks import background, rollback, snapshot, survey

IDLE = ("--idle-timeout", "1s")


@pytest.fixture
def project(hutch):
    for name in ["edited", "removed", "both", "applied", "old/file"]:
        hutch.write(f"project/{name}", "host")
    return hutch.folder / "project"


def start(hutch, *options):
    """A sandbox with a short idle timeout, and what holds it up."""
    return held_up(hutch, lambda: Live(hutch, hutch.call("start", *IDLE, *options).out))


def final_warnings(box, report):
    eventually(lambda: box.info() is None and report.read_text())
    return "\n".join(json.loads(report.read_text())["warnings"])


@pytest.mark.parametrize(
    "work",
    ["time.sleep(3)", "end = time.time() + 3\nwhile time.time() < end: pass"],
    ids=["sleeping", "computing"],
)
@pytest.mark.slow
def test_a_left_over_process_at_work_is_activity(hutch, work):
    out = hutch.mkdir("out")
    box, hold = start(hutch, "--rw", out)
    with hold:
        background(box, f"ready()\n{work}\nopen('{out}/done', 'w')")
        snapshot(box)
    eventually(lambda: box.info() is None)
    assert (out / "done").exists()


def test_a_cell_is_activity_but_a_waiting_helper_or_server_is_not(hutch):
    report = hutch.reports / "idle.json"
    box, hold = start(hutch, "--report", report)
    with connect(box) as helper, open(os.devnull) as null:
        with hold:
            assert box.info()["watched"]
            argv = [PYTHON, "-ISc", "import os, signal; os.fork(); signal.pause()"]
            reply = send(helper, "exec", [null.fileno()] * 3, argv=argv, internal=True)
            assert reply["event"] == "started"
            server = background(box, "import select; ready(); select.poll().poll()")
            snapshot(box)
            assert not comes_to_hold(lambda: box.info() is None, seconds=2)
        warnings = final_warnings(box, report)
    assert warnings.endswith(f'ended what was still running: "python3" (pid {server})')


@pytest.mark.slow
def test_a_test_that_comes_too_late_for_its_sandbox_gets_another(hutch):
    boxes = []

    def late_at_first():
        boxes.append(Live(hutch, hutch.call("start", *IDLE).out))
        eventually(lambda: boxes[0].info() is None)
        return boxes[-1]

    box, hold = held_up(hutch, late_at_first)
    with hold:
        assert (box.exec("true").code, box.has_ended(), boxes[0].has_ended()) == (0, False, True)
    eventually(box.has_ended)


def test_an_idle_end_keeps_the_changes_as_a_workspace(hutch, project):
    report = hutch.reports / "idle.json"
    box, hold = start(hutch, "--cow", project, "--cwd", project, "--report", report)
    with hold:
        box.sh("echo first > applied")
        assert len(ask(box, "apply")["applied"]) == 1
        script = "for it in edited both applied; do echo inside > $it; done; rm -r removed old"
        box.sh(f"{script}; mkdir old; touch old/new; ln edited twin; mkdir -m 500 closed")
        seen = survey(box, ".")
        (project / "both").write_text("outside")
    warnings, name = final_warnings(box, report), f"idle-{box.id}"
    assert name in warnings
    assert "dropped" not in warnings
    assert name in hutch.call("workspace", "list").out
    with started(hutch, "--cow", project, "--cwd", project, "--workspace", name) as resumed:
        assert survey(resumed, ".") == seen
        rollback(resumed, snapshot(resumed))
    refused = json.loads(hutch.call("workspace", "apply", "--json", name).stdout)
    assert [note["path"] for note in refused["conflicts"]] == ["both"]
    assert hutch.call("workspace", "apply", name, "edited", "applied", "removed", "old").code == 0
    assert [(project / it).read_text() for it in ["edited", "applied"]] == ["inside\n"] * 2
    assert (os.listdir(project / "old"), (project / "removed").exists()) == (["new"], False)


def test_an_idle_end_keeps_a_policys_hold_on_the_changes(hutch, project):
    policy = hutch.write("policy.rego", "package agent.sandbox\nallow := true\n")
    box, hold = start(hutch, "--cow", project, "--policy", policy)
    with hold:
        box.sh(f"rm {project}/removed")
    apply = ("workspace", "apply", f"idle-{box.id}")
    # Until then it is missing, or still in use.
    eventually(lambda: "--policy" in hutch.call(*apply).stderr)
    hutch.call(*apply).assert_refused("--policy")


def test_an_idle_sandbox_stays_up_until_its_changes_can_be_kept(hutch, project):
    obstacle = hutch.write(".local/state/hutch/workspaces")
    box, hold = start(hutch, "--cow", project)
    with hold:
        box.sh(f"rm {project}/removed")
    eventually(lambda: "outlasts its idle timeout" in "".join(ask(box, "notes")["notes"]))
    obstacle.unlink()
    eventually(lambda: "removed" in hutch.call("workspace", "diff", f"idle-{box.id}").stdout)


def test_what_was_applied_is_neither_kept_nor_said_to_be_dropped(hutch, project):
    report = hutch.reports / "idle.json"
    box, hold = start(hutch, "--cow", project, "--report", report)
    with hold:
        box.sh(f"echo inside > {project}/edited")
        assert len(ask(box, "apply")["applied"]) == 1
    assert "changes" not in final_warnings(box, report)
    assert box.id not in hutch.call("workspace", "list").stdout


def test_stop_says_what_it_drops(hutch, project):
    untouched = hutch.mkdir("untouched")
    with started(hutch, "--cow", project, "--cow", untouched) as box, ThreadPoolExecutor() as pool:
        box.sh(f"echo inside > {project}/edited")
        left = background(box, "ready(); time.sleep(600)")
        pool.submit(box.exec, "sleep", "600")
        eventually(lambda: box.sh("grep -qx sleep /proc/[0-9]*/comm").code == 0)
        changes, processes = hutch.call("stop", box.id).messages()
    assert f"dropped the changes to {project};" in changes
    assert f'"python3" (pid {left})' in processes
    assert '"sleep"' in processes


@pytest.mark.parametrize("options", [(), ("--without", "namespaces")], ids=["plain", "fenced"])
def test_stop_is_silent_when_it_drops_nothing(hutch, options):
    with started(hutch, *options) as box, connect(box) as helper, open(os.devnull) as null:
        post(helper, "exec", [null.fileno()] * 3, argv=["sleep", "600"], internal=True)
        assert b"started" in helper.recv(99)
        # The kernel fills that in late in the exec.
        eventually(Path(f"/proc/{descendant_named(box.info()['pid'], 'sleep')}/cmdline").read_bytes)
        assert hutch.call("stop", box.id).stderr == ""


def test_a_signals_end_names_what_was_running_in_the_report(hutch):
    report = hutch.reports / "ended.json"
    with started(hutch, "--report", report) as box:
        left = background(box, "ready(); time.sleep(600)")
        os.kill(box.info()["pid"], signal.SIGTERM)
        assert f'"python3" (pid {left})' in final_warnings(box, report)
