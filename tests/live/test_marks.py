"""Snapshots and rollbacks of a live sandbox's scratch folders, through its control socket."""

import json
import os
import tempfile
from contextlib import suppress

import pytest

from live import ask, connect, eventually, refusal, send, started
from marks import background, python, rollback, snapshot, survey

SCRATCH = ("/home/user", "/tmp", "/var/tmp", "/dev/shm")


def is_alive(box, pid):
    return box.sh(f"grep -q '^State:.[RSD]' /proc/{pid}/status").code == 0


def bytes_in_marks(box):
    fds = f"/proc/{box.info()['pid']}/fd"
    blocks = 0
    for number in os.listdir(fds):
        with suppress(FileNotFoundError):
            if "hutch-marks" in os.readlink(f"{fds}/{number}"):
                blocks += os.stat(f"{fds}/{number}").st_blocks
    return blocks * 512


@pytest.fixture
def box(hutch):
    with started(hutch) as box:
        yield box


def test_a_rollback_restores_every_kind_of_entry_in_every_scratch_folder(box):
    furnish = """
        import contextlib, os, socket, sys
        for folder in sys.argv[1:]:
            os.chdir(folder)
            os.makedirs("locked/inner")
            for name in ["plain", "locked/inner/file", "secret", b"odd\\n\\xff"]:
                open(name, "w").write(repr(name))
            os.link("plain", "locked/twin")
            os.symlink("/etc/passwd", "link")
            os.mkfifo("fifo", 0o640)
            socket.socket(socket.AF_UNIX).bind("socket")
            with contextlib.suppress(OSError):  # A tmpfs has them since Linux 6.6.
                os.setxattr("plain", "user.note", b"kept")
            os.utime("plain", ns=(1, 123456789))
            os.chmod("secret", 0)
            os.chmod("locked", 0)
    """
    python(box, furnish, *SCRATCH)
    before, mark = survey(box, "--times", *SCRATCH), snapshot(box)
    for change in [
        "chmod 700 locked; rm -r ./*",
        "chmod 700 locked; rm plain link; echo new > plain; mkdir link; chmod 600 secret fifo",
        "echo more >> plain; mkdir -p new/er; chmod 0 new/er new .",
    ]:
        for folder in SCRATCH[1:] if change.endswith(".") else SCRATCH:
            assert box.sh(f"set -e; cd {folder}; {change}").code == 0
        assert survey(box, "--times", *SCRATCH) != before
        assert rollback(box, mark)["warnings"] == []
        assert survey(box, "--times", *SCRATCH) == before


def test_marks_are_gone_back_to_in_any_order_until_they_are_forgotten(box):
    marks = {}
    for word in ["one", "two", "six"]:
        box.sh(f"echo same > same; echo {word} > word; touch -d 2020-01-01 word")
        marks[word] = snapshot(box)
    for word in ["one", "six", "two", "two", "one"]:
        rollback(box, marks[word])
        assert box.sh("cat word").out == word
    assert ask(box, "forget", mark=marks["one"]) == {"event": "forgotten"}
    for op in ["rollback", "forget"]:
        assert f"no mark {marks['one']}" in refusal(box, op, mark=marks["one"])
    box.sh("rm same")
    rollback(box, marks["six"])
    assert box.sh("cat same word").out == "same\nsix"


def test_a_file_that_did_not_change_is_neither_copied_again_nor_rewritten(box):
    identity = "stat -c '%i %z' big"
    before = box.sh(f"head -c 4M /dev/urandom > big; {identity}").out
    marks = [snapshot(box) for _ in range(3)]
    assert 4 << 20 <= bytes_in_marks(box) < 5 << 20
    rollback(box, marks[0])
    assert box.sh(identity).out == before
    for mark in marks:
        ask(box, "forget", mark=mark)
    assert bytes_in_marks(box) == 0


def test_a_mark_never_changes_under_a_process_that_holds_a_file(box):
    holder = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        log, mapped = open("log", "ab", buffering=0), open("mapped", "w+b")
        log.write(b"old ")
        mapped.truncate(3)
        memory = mmap.mmap(mapped.fileno(), 3)
        memory[:] = b"old"
        ready()
        while signal.sigwait([signal.SIGUSR1]):
            log.write(b"new ")
            memory[:] = b"new"
    """
    pid = background(box, holder)
    mark = snapshot(box)
    for _ in range(2):
        box.sh(f"kill -USR1 {pid}")
        eventually(lambda: box.sh("cat log mapped").out == "old new new")
        assert rollback(box, mark, spare=[pid])["ended"] == []
        assert box.sh("cat log mapped").out == "old old"


def test_a_snapshot_sees_one_moment_of_a_busy_workload(box):
    counter = """
        files = [os.open(f"{folder}/count", os.O_CREAT | os.O_WRONLY) for folder in (".", "/tmp")]
        for count in range(10**12):
            for file in files:
                os.pwrite(file, b"%012d " % count, 0)
            if count == 0:
                ready()
    """
    pid = background(box, counter)
    marks = [snapshot(box) for _ in range(3)]
    assert is_alive(box, pid)
    for mark in marks:
        rollback(box, mark)
        first, second = map(int, box.sh("cat count /tmp/count").out.split())
        assert first - second in (0, 1)


def test_a_rollback_ends_and_names_all_but_the_spared(box):
    spared, other = (background(box, "ready(); time.sleep(600)") for _ in range(2))
    assert f'"python3" (pid {other})' in refusal(box, "snapshot", spare=[spared], alone=True)
    mark = snapshot(box, spare=[spared, other], alone=True)
    assert rollback(box, mark, spare=[spared])["ended"] == [{"pid": other, "name": "python3"}]
    assert (is_alive(box, spared), is_alive(box, other)) == (True, False)


def test_sparse_files_stay_sparse_and_depth_is_no_obstacle(box):
    dig = """
        import os, sys
        for _ in range(int(sys.argv[2])):
            os.makedirs(sys.argv[1], exist_ok=True)
            os.chdir(sys.argv[1])
        print(os.path.exists("floor"))
        open("floor", "w")
    """
    measure = "stat -c '%s %b' sparse; tail -c 4 sparse"
    before = box.sh(f"echo a > sparse; truncate -s 1P sparse; echo end >> sparse; {measure}").out
    assert python(box, dig, "d" * 100, 100) == "False"
    mark = snapshot(box)
    assert bytes_in_marks(box) < 1 << 20
    box.sh("rm -r ./*")
    python(box, dig, "deeper", 3000)
    assert "nested too deeply" in refusal(box, "snapshot")
    rollback(box, mark)
    assert box.sh(f"test ! -e deeper && {measure}").out == before
    assert python(box, dig, "d" * 100, 100) == "True"


def test_marks_are_bounded_and_a_refused_one_leaves_nothing(hutch):
    with started(hutch, "--disk", "8M") as box:
        sums = {}
        for name in "abcd":
            total = box.sh(f"rm -f ./*; head -c 7M /dev/urandom > {name}; cksum *").out
            sums[snapshot(box)] = total
        taken = bytes_in_marks(box)
        box.sh("rm d; cd /tmp; for name in e f; do head -c 3M /dev/urandom > $name; done")
        assert "limit of 32M" in refusal(box, "snapshot")
        assert bytes_in_marks(box) == taken
        ask(box, "forget", mark=sums.popitem()[0])
        snapshot(box)
        for mark, total in sums.items():
            rollback(box, mark)
            assert box.sh("cksum *").out == total


def test_the_number_of_marks_is_bounded(box):
    with connect(box) as client:
        marks = [send(client, "snapshot")["mark"] for _ in range(256)]
    assert "limit of 256 marks" in refusal(box, "snapshot")
    ask(box, "forget", mark=marks[0])
    assert snapshot(box) not in marks


def test_a_rollback_that_fails_half_way_ends_the_sandbox_with_the_reason(hutch):
    report = hutch.reports / "ended.json"
    with started(hutch, "--disk", "8M", "--report", report) as box:
        box.sh("head -c 6M /dev/zero > big")
        mark = snapshot(box)
        hoard = "os.remove('big'); held = open('x', 'wb', 0); held.write(bytes(6 << 20)); "
        pid = background(box, hoard + "os.remove('x'); ready(); time.sleep(600)")
        message = refusal(box, "rollback", mark=mark, spare=[pid])
        assert "the sandbox was ended" in message
        assert "no space left" in message
        eventually(lambda: box.info() is None and report.read_text())
        assert message in json.loads(report.read_text())["warnings"]


def test_grants_in_scratch_folders_are_neither_copied_nor_touched(hutch):
    shared = hutch.write("shared/big", bytes(2 << 20)).parent
    note = hutch.write("note", "host")
    with started(hutch, "--rw", f"{shared}:/tmp/a/rw", "--ro", f"{note}:/tmp/a/note") as box:
        mark = snapshot(box)
        assert bytes_in_marks(box) < 1 << 20
        box.sh("cd /tmp/a; rm rw/big; echo kept > rw/new; touch beside")
        [warning] = rollback(box, mark)["warnings"]
        assert "not rolled back, as --rw writes straight to the host: /tmp/a/rw;" in warning
        assert box.sh("cd /tmp/a; echo *; cat rw/* note").out == "note rw\nkept\nhost"
        box.sh("mv /tmp/a /tmp/moved")
        rollback(box, mark)
        assert box.sh("cat /tmp/moved/rw/*").out == "kept"
    assert os.listdir(shared) == ["new"]


def test_a_grant_that_covers_a_scratch_folder_is_left_alone(hutch):
    shared = hutch.mkdir("shared")
    with started(hutch, "--rw", f"{shared}:/var/tmp") as box:
        mark = snapshot(box)
        box.sh("touch /var/tmp/kept /tmp/dropped")
        rollback(box, mark)
        assert box.sh("ls /tmp").out == ""
    assert os.listdir(shared) == ["kept"]


def test_a_rollback_keeps_later_grants_and_brings_no_revoked_one_back(hutch):
    early, late = (hutch.write(f"{name}/way/file", name).parent for name in ["early", "late"])
    alias = hutch.folder / "alias"
    alias.symlink_to(late)
    with started(hutch, "--ro", early) as box:
        mark = snapshot(box)
        assert box.sh(f"cat {early}/file").out == "early"
        assert ask(box, "revoke", path=str(early))["event"] == "revoked"
        assert ask(box, "grant", rw=str(alias))["event"] == "granted"
        rollback(box, mark)
        assert box.sh(f"cat {early}/file {late}/file {alias}/file").stdout == "latelate"
        assert ask(box, "revoke", path=str(late))["event"] == "revoked"
        assert box.sh(f"cat {late}/file").code == 1
        assert str(late) in rollback(box, mark)["warnings"][0]
        assert rollback(box, snapshot(box))["warnings"] == []


def test_bad_requests_are_refused_and_change_nothing(box):
    box.sh("touch kept")
    assert "no mark 1" in refusal(box, "rollback", mark=1)
    for op, fields in [("rollback", {}), ("forget", {"mark": -1}), ("snapshot", {"spar": []})]:
        assert "malformed" in refusal(box, op, **fields)
    assert box.sh("ls").out == "kept"


def test_snapshots_are_refused_without_namespaces(hutch):
    with started(hutch, "--without", "namespaces") as box:
        assert "--without namespaces" in refusal(box, "snapshot")


def test_diff_and_apply_need_a_cow_folder(box):
    assert "no --cow folder" in refusal(box, "apply")
    with tempfile.TemporaryFile() as output:
        assert "no --cow folder" in refusal(box, "diff", [output.fileno()], format="json")
