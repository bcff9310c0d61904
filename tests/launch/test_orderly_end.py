"""What a command has written is delivered before it counts as ended, and nothing waits for ever."""

import contextlib
import signal
import subprocess

import pytest

from harness import PATIENCE_SECONDS
from live import eventually, started
from terminal import shell_on_terminal

# The loop keeps it at work until well after the shell has gone.
LATE = "while kill -0 $$ 2>/dev/null; do :; done"
LATE_TEE = f"exec > >({LATE}; tee /dev/null); echo hi"
TIERS = pytest.mark.parametrize("tier", [(), ("--without", "namespaces")], ids=["full", "weak"])


def bash(hutch, script, *options):
    return hutch.run(*options, "--", "bash", "-c", script)


@TIERS
def test_output_of_a_process_substitution_arrives(hutch, tier):
    result = bash(hutch, LATE_TEE, *tier)
    assert (result.out, result.messages("left at work")) == ("hi", [])


@TIERS
def test_so_it_does_under_exec(hutch, tier):
    with started(hutch, *tier) as box, hutch.write("log").open("w") as log:
        assert box.exec("bash", "-c", LATE_TEE, stdout=log).code == 0
        assert (hutch.folder / "log").read_text() == "hi\n"


def test_so_it_does_in_the_sdk(box):
    assert box.run(LATE_TEE).stdout == "hi\n"


def test_so_it_does_on_a_terminal(hutch):
    hutch.write("late", LATE_TEE.replace("echo hi", "echo $((6*7))"))
    with started(hutch, "--ro", ".") as box, shell_on_terminal(hutch) as screen:
        for launcher in ("run -q --ro .", f"exec {box.id}"):
            seen = screen.enter(f"hutch {launcher} bash late; echo end$?", r"end\d")
            assert seen.split()[-2:] == ["42", "end0"]


@TIERS
def test_file_that_a_process_substitution_writes_is_whole(hutch, tier):
    script = f"seq 1000 > >({LATE}; gzip >out.gz)"
    assert bash(hutch, script, "--rw", ".", *tier).code == 0
    assert hutch.outside("zcat", "out.gz").out.split()[-1] == "1000"


def test_reader_that_only_starts_after_the_end_gets_it_all(hutch):
    script = "exec > >(tee /dev/null); head -c 100000 /dev/zero"
    with hutch.spawn("--", "bash", "-c", script) as process:
        # Where hutch copies the output, it waits for the reader.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        assert len(process.stdout.read()) == 100_000
        assert process.wait(PATIENCE_SECONDS) == 0


def test_sleeping_daemon_is_ended_without_a_word(hutch):
    result = hutch.sh("sleep 600 & echo hi")
    assert (result.out, result.messages("left at work")) == ("hi", [])


def test_work_that_outlasts_the_grace_is_ended_with_a_warning(hutch):
    result = hutch.sh("while :; do :; done & exit 3")
    assert (result.code, len(result.messages("left at work"))) == (3, 1)


def test_timeout_cuts_the_grace_short_and_leaves_the_status(hutch):
    with started(hutch) as box:
        script = "(while [ ! -e /tmp/stop ]; do :; done; touch /tmp/alive) & exit 3"
        unread = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        assert box.sh(script, "--timeout", "1500ms", **unread).code == 3
        box.sh("touch /tmp/stop")
        eventually(lambda: box.sh("test -e /tmp/alive").code == 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_command_that_is_killed_leaves_no_grace(hutch, number):
    script = f"(while kill -0 $$; do :; done; sleep 0.2; echo late) & kill -{number} $$"
    result = hutch.sh(script, stderr=subprocess.DEVNULL)
    assert (result.code, result.stdout) == (128 + number, "")
