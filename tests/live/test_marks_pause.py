"""A pause holds a workload that continues itself, or the work is refused."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

import host
from live import ask, eventually, refusal, reply, started
from marks import WAKE_BY_TIMER, background, rollback, snapshot, stalled_apply

# Fills a file with one letter after another, in a single call each time.
REWRITE = """
file = os.open("file", os.O_WRONLY)
for turn in range(10**9):
    os.pwrite(file, bytes([97 + turn % 26]) * (1 << 20), 0)
    if turn == 0:
        ready()
    time.sleep(0.0001)
"""

# It is continued whenever the host opens "bell", by a means that /proc does not show.
WAKE_BY_BELL = """
import ctypes, fcntl
signal.signal(signal.SIGCONT, lambda *_: None)
watch = ctypes.CDLL(None).inotify_init()
ctypes.CDLL(None).inotify_add_watch(watch, b"/bell", 0x30)
fcntl.fcntl(watch, fcntl.F_SETFL, os.O_ASYNC)
fcntl.fcntl(watch, fcntl.F_SETOWN, os.getpid())
fcntl.fcntl(watch, fcntl.F_SETSIG, signal.SIGCONT)
"""


@pytest.fixture
def project(hutch):
    return hutch.write("project/file", "host").parent


@pytest.fixture
def box(hutch, project):
    bell, data = hutch.write("bell"), hutch.write("data/.env", "secret").parent
    options = ("--cow", project, "--cwd", project, "--ro", f"{bell}:/bell", "--ro", f"{data}:/data")
    with started(hutch, *options) as box:
        yield box


def rewriter(box):
    """Its pid inside, and on the host."""
    inside = background(box, WAKE_BY_TIMER + REWRITE)
    return inside, host.descendant_named(box.info()["pid"], "python3")


def is_gone(pid):
    return host.status(pid).get("State", "Z").startswith("Z")


def written(pid):
    """A signal wakes a process that cgroup v2 has frozen, although none of its code runs then."""
    return next(it for it in Path(f"/proc/{pid}/io").read_text().splitlines() if "wchar" in it)


@pytest.mark.guest
@pytest.mark.cgroup
def test_the_freezer_holds_a_process_that_continues_itself(box, project):
    inside, outside = rewriter(box)
    cgroups, folders = Path(f"/proc/{outside}/cgroup").read_text(), host.sandbox_cgroups()
    with stalled_apply(box, project) as client:
        before = written(outside)
        assert not host.eventually(lambda: written(outside) != before, seconds=0.3)
    with client:
        assert len(reply(client)["applied"]) == 1
    assert len(set((project / "file").read_bytes())) == 1
    assert rollback(box, snapshot(box), spare=[inside])["ended"] == []
    assert Path(f"/proc/{outside}/cgroup").read_text() == cgroups
    assert not {it for it in host.sandbox_cgroups() - folders if box.id in it.name}
    before = written(outside)
    eventually(lambda: written(outside) != before)


@pytest.mark.no_cgroup
def test_without_a_freezer_such_work_is_refused_and_changes_nothing(box, project):
    mark = snapshot(box)
    inside, _ = rewriter(box)
    bystander = background(box, "open('/tmp/later', 'w'); ready(); time.sleep(600)")
    with tempfile.TemporaryFile() as output:
        for message in [
            refusal(box, "snapshot"),
            refusal(box, "diff", [output.fileno()], format="json"),
            refusal(box, "apply"),
            refusal(box, "rollback", mark=mark, spare=[inside]),
        ]:
            assert f'"python3" (pid {inside}) has a timer' in message
    assert (project / "file").read_text() == "host"
    assert box.sh(f"kill -0 {inside} {bystander} && test -e /tmp/later").code == 0
    assert len(rollback(box, mark)["ended"]) == 2
    assert box.sh("cat file").out == "host"


def test_a_pause_that_breaks_unforeseen_is_made_firm_or_refused(hutch, box, project):
    drain = "open('file', 'w').write('inside'); ready()\nwhile os.read(watch, 4096): pass"
    background(box, WAKE_BY_BELL + drain)
    has_freezer = box.info()["enforced"]["cgroup"] is not None

    def ring():
        (hutch.folder / "bell").read_text()

    with stalled_apply(box, project) as client:
        supervisor = box.info()["pid"]
        outside = host.descendant_named(supervisor, "python3")
        cgroups = Path(f"/proc/{outside}/cgroup").read_text()
        if has_freezer:
            ring()
            eventually(lambda: Path(f"/proc/{outside}/cgroup").read_text() != cgroups)
        else:
            eventually(lambda: ring() or box.info()["commands"] == 0)
    with client:
        answer = reply(client)
    if has_freezer:
        assert (answer["event"], (project / "file").read_text()) == ("applied", "inside")
    else:
        assert "did not stay paused" in answer["message"]
        assert (project / "file").read_text() == "host"


@pytest.mark.cgroup
def test_a_revoke_ends_a_frozen_holder_and_no_other(hutch, box, project):
    inside, _ = rewriter(box)
    holder = background(box, "os.chdir('/data'); ready(); time.sleep(600)")
    with stalled_apply(box, project) as client:
        ended = ask(box, "revoke", path=str(hutch.folder / "data"))["ended"]
        assert [process["pid"] for process in ended] == [holder]
        assert box.info()["commands"] == 1
    with client:
        assert reply(client)["event"] == "applied"
    eventually(lambda: box.sh(f"kill -0 {inside} && ! kill -0 {holder}").code == 0)


@pytest.mark.guest
@pytest.mark.cgroup
@pytest.mark.parametrize("end", ["stop", "timeout", "kill"])
def test_a_frozen_sandbox_still_dies(hutch, box, project, end):
    _, outside = rewriter(box)
    supervisor = box.info()["pid"]
    with stalled_apply(box, project) as client, client:
        assert len(host.cgroups_holding(outside)) > 1
        {
            "stop": lambda: ask(box, "stop"),
            "timeout": lambda: ask(box, "limit", timeout="100ms"),
            "kill": lambda: os.kill(supervisor, signal.SIGKILL),
        }[end]()
        eventually(lambda: is_gone(outside) and is_gone(supervisor))
    assert (project / "file").read_text() == "host"

    def is_cleared():
        return not [it for it in host.sandbox_cgroups() if box.id in it.name]

    def is_cleared_by_next():
        """A launch and a freeze clear away what a killed supervisor has left, once it is empty."""
        with started(hutch) as later:
            background(later, WAKE_BY_TIMER + "ready(); time.sleep(600)")
            snapshot(later)
        return is_cleared()

    assert host.eventually(is_cleared_by_next) if end == "kill" else is_cleared()
