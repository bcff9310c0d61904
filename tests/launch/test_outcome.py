"""The exit status and the report tell the program's failures from hutch's."""

import json
import signal

import pytest

from harness import PATIENCE_SECONDS


@pytest.mark.parametrize("code", [0, 1, 42, 124, 125, 137, 255])
def test_exit_status_is_the_commands_own(hutch, code):
    result = hutch.sh(f"exit {code}", "--quiet")
    assert (result.code, result.stderr) == (code, "")
    report = result.report
    assert (report["status"], report["exit_code"], report["signal"]) == ("exited", code, None)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
def test_death_by_signal_is_128_plus_its_number(hutch, number):
    result = hutch.sh(f"kill -{number.value} $$")
    assert result.code == 128 + number
    report = result.report
    assert (report["status"], report["exit_code"], report["signal"]) == ("signaled", None, number)


@pytest.mark.parametrize("command", ["no-such-program", "/usr/bin/no-such-program"])
def test_missing_command_is_127(hutch, command):
    result = hutch.run(command)
    assert result.code == 127
    assert result.messages(command)


def test_command_that_cannot_be_executed_is_126(hutch):
    script = hutch.write("script", "#!/bin/sh\n")
    for command in (script, "/tmp"):
        result = hutch.run("--ro", ".", command)
        assert result.code == 126
        assert result.messages(str(command))
    script.chmod(0o755)
    assert hutch.run("--ro", ".", script).code == 0


@pytest.mark.guest
@pytest.mark.cgroup
def test_report_holds_what_was_measured_and_enforced(hutch):
    report = hutch.run("sleep", "0.2").report
    assert report["version"] == 1
    assert report["id"] != hutch.run("true").report["id"]
    assert report["wall_ms"] >= 200
    assert report["cpu_ms"] > 0
    assert report["peak_memory_bytes"] > 0
    enforced = report["enforced"]
    assert (enforced["namespaces"], enforced["seccomp"]) == (True, "default")
    assert enforced["landlock_abi"] >= 2
    with open("/proc/self/cgroup") as memberships:
        assert enforced["cgroup"] == ("v1" if "memory:" in memberships.read() else "v2")


def test_failed_setup_is_reported_too(hutch):
    result = hutch.run("--ro", "missing", "echo", "ran")
    result.assert_refused("missing")
    assert (result.report["status"], result.report["exit_code"]) == ("setup_failed", None)
    assert "missing" in result.report["error"]


def test_report_replaces_what_its_file_held_and_keeps_the_file(hutch):
    report = hutch.write("out/report.json", "stale" * 1000)
    script = 'wc -c <"$0"; head -c 5000 /dev/zero >"$0"'
    with report.open() as held_open:
        result = hutch.call("run", "--rw", "out", "--report", report, "sh", "-c", script, report)
        assert result.out == "0"
        assert json.load(held_open)["exit_code"] == 0


def test_report_does_not_follow_a_link_that_the_workload_made(hutch):
    victim = hutch.write("victim", "kept")
    report = hutch.mkdir("out") / "report.json"
    result = hutch.call("run", "--rw", "out", "--report", report, "ln", "-sfv", victim, report)
    assert "victim" in result.stdout
    assert victim.read_text() == "kept"


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "WINCH"])
def test_signal_is_forwarded(hutch, name):
    script = f"trap 'echo caught; exit 7' {name}; echo ready; while :; do sleep 0.05; done"
    with hutch.running(script, preexec_fn=restore_keyboard_signals) as process:
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert process.communicate(timeout=PATIENCE_SECONDS)[0] == "caught\n"
        assert process.returncode == 7


def test_forwarded_signal_ends_a_command_with_no_handler(hutch):
    with hutch.running("echo ready; exec sleep 600") as process:
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 128 + signal.SIGTERM


def restore_keyboard_signals():
    """A shell starts its background jobs, maybe this suite, with these ignored."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def test_report_is_not_forged_by_replacing_its_folder(hutch):
    private = hutch.mkdir("private")
    hutch.mkdir("project/out")
    options = ("run", "--rw", "project", "--cwd", "project", "--report", "project/out/r.json")
    assert hutch.call(*options, "/bin/true").code == 0
    forged = hutch.call(*options, "/bin/sh", "-c", "mv out old; mkdir out; echo {} > out/r.json")
    forged.assert_refused("folder was replaced")
    hutch.call(*options, "/bin/sh", "-c", f"rm -r out; ln -s {private} out")
    hutch.call(*options, "/bin/true").assert_refused("planted")
    assert not list(private.iterdir())


def test_command_cannot_make_its_run_look_like_a_failed_set_up(hutch):
    cripple_init = "import resource; resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))"
    assert hutch.attempt(cripple_init) == "EPERM"
    script = "prlimit --pid 1 --nofile=0:0 && (true &) && sleep 60"
    assert hutch.sh(script, "--without", "seccomp").report["status"] == "signaled"
