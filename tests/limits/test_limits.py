"""Each limit stops or throttles the whole process tree, and is named when it strikes.

Every flood has an end of its own, in case the limit fails.
"""

import pytest

import outer

MIB = 1 << 20
HOG = "print(len(b'x' * (128 << 20)) >> 20)"
FORK_FLOOD = """
    import errno, os, signal
    for started in range(60):
        try:
            if os.fork() == 0:
                signal.pause()
        except OSError as error:
            print(errno.errorcode[error.errno], started)
            break
    else:
        print("ok", 60)
"""


def assert_struck(result, status, option, code=137):
    assert (result.code, result.report["status"]) == (code, status), result
    assert len(result.messages(option)) == 1, result


def assert_warned(result, option):
    assert result.report["status"] == "exited", result
    assert len(result.messages(option)) == 1, result
    assert any(option in warning for warning in result.report["warnings"]), result


@pytest.mark.guest
@pytest.mark.cgroup
class TestMemory:
    def test_hog_is_killed(self, hutch):
        result = outer.with_own_processes(hutch).python(HOG, "--memory", "64M")
        assert_struck(result, "memory", "--memory")
        assert result.stdout == ""
        assert result.report["enforced"]["limits"]["memory"] == 64 * MIB
        assert 48 * MIB <= result.report["peak_memory_bytes"] <= 66 * MIB

    def test_same_program_fits_a_higher_limit(self, hutch):
        result = hutch.python(HOG, "--memory", "256M")
        assert result.out == "128"
        assert 128 * MIB <= result.report["peak_memory_bytes"] <= 256 * MIB

    def test_hog_in_a_child_ends_the_whole_run(self, hutch):
        script = f'python3 -ISc "{HOG}"; sleep 200'
        result = outer.with_own_processes(hutch).sh(script, "--memory", "64M")
        assert_struck(result, "memory", "--memory")

    def test_scratch_files_count(self, hutch):
        result = hutch.sh("head -c 128M /dev/zero >/tmp/file", "--memory", "32M")
        assert_struck(result, "memory", "--memory")

    def test_plain_sigkill_is_not_blamed_on_memory(self, hutch):
        result = hutch.sh("kill -KILL $$", "--memory", "64M")
        assert (result.code, result.report["status"]) == (137, "signaled")


@pytest.mark.guest
class TestTasks:
    def test_fork_flood_is_held(self, hutch):
        fenced = outer.with_own_processes(hutch)
        verdict, started = fenced.python(FORK_FLOOD, "--pids", "16").out.split()
        assert verdict == "EAGAIN"
        assert 12 <= int(started) < 16
        assert fenced.python(FORK_FLOOD, "--pids", "100").out == "ok 60"

    @pytest.mark.cgroup
    def test_limit_is_named(self, hutch):
        result = outer.with_own_processes(hutch).python(FORK_FLOOD, "--pids", "16")
        assert_warned(result, "--pids")
        assert result.report["enforced"]["limits"]["pids"] == 16


@pytest.mark.guest
@pytest.mark.cgroup
class TestProcessor:
    def test_busy_loop_is_killed(self, hutch):
        result = hutch.sh("while :; do :; done", "--cpu-time", "500ms", "--timeout", "200")
        assert_struck(result, "cpu_time", "--cpu-time")
        assert result.report["cpu_ms"] >= 500

    def test_time_of_short_lived_children_counts(self, hutch):
        script = "while :; do /bin/true; done"
        result = hutch.sh(script, "--cpu-time", "500ms", "--timeout", "200")
        assert_struck(result, "cpu_time", "--cpu-time")

    def test_sleeping_costs_nothing(self, hutch):
        assert hutch.run("--cpu-time", "2s", "sleep", "2.2").code == 0

    def test_busy_tree_is_throttled(self, hutch):
        code = """
            import os, time
            child = os.fork()
            while time.process_time() < 0.3:
                pass
            if child:
                os.wait()
        """
        report = hutch.python(code, "--cpus", "0.25").report
        assert report["exit_code"] == 0
        # A loaded machine only lowers the share. The slack covers a part-used quota period.
        assert 550 <= report["cpu_ms"] <= 0.25 * report["wall_ms"] * 1.2 + 100


@pytest.mark.guest
class TestWallTime:
    def test_timeout_ends_a_tree_that_ignores_signals(self, hutch):
        script = "trap '' TERM INT HUP; setsid sleep 600 & while :; do :; done"
        result = hutch.sh(script, "--timeout", "500ms")
        assert_struck(result, "timeout", "--timeout", code=124)
        assert result.report["wall_ms"] >= 500

    def test_timeout_ends_a_stopped_command(self, hutch):
        assert hutch.sh("kill -STOP $$", "--timeout", "500ms").code == 124

    def test_quick_command_does_not_wait_for_the_timeout(self, hutch):
        assert hutch.run("--timeout", "1h", "echo", "hi").out == "hi"


@pytest.mark.guest
class TestDisk:
    @pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/home/user"])
    def test_filler_runs_out_of_space(self, hutch, folder):
        result = hutch.sh(f"head -c 8M /dev/zero >{folder}/f; wc -c <{folder}/f", "--disk", "4M")
        assert "No space left" in result.stderr
        assert 3 * MIB <= int(result.out) <= 4 * MIB
        assert result.report["enforced"]["limits"]["disk"] == 4 * MIB
        assert_warned(result, "--disk")

    def test_scratch_folders_share_the_limit(self, hutch):
        script = "for d in /tmp /dev/shm ~; do head -c 2M /dev/zero >$d/f || exit 9; done"
        assert hutch.sh(script, "--disk", "4M").code == 9
        roomy = hutch.sh(script, "--disk", "16M")
        assert (roomy.code, roomy.messages("--disk")) == (0, [])

    def test_empty_files_run_out_too(self, hutch):
        code = "for n in range(50_000): os.close(os.open(f'/tmp/{n}', os.O_CREAT))"
        assert hutch.attempt(code, "--disk", "1M") == "ENOSPC"


@pytest.mark.guest
class TestOutput:
    def test_flood_is_cut_at_the_limit(self, hutch):
        result = hutch.sh("yes | head -c 50M", "--max-output", "64K")
        assert_struck(result, "output", "--max-output")
        assert result.stdout == "y\n" * (32 << 10)

    def test_both_streams_count_together(self, hutch):
        script = "yes | head -c 600; yes | head -c 600 >&2"
        assert_struck(hutch.sh(script, "--max-output", "1K"), "output", "--max-output")

    def test_output_of_exactly_the_limit_passes(self, hutch):
        result = hutch.sh("yes | head -c 1024", "--max-output", "1K")
        assert (result.code, len(result.stdout)) == (0, 1024)


@pytest.mark.guest
@pytest.mark.cgroup
def test_defaults_are_enforced_without_a_word(hutch):
    result = hutch.run("true")
    limits = result.report["enforced"]["limits"]
    assert (limits["memory"], limits["pids"], limits["disk"]) == (2 << 30, 1024, 1 << 30)
    assert (result.stderr, result.report["warnings"]) == ("", [])


@pytest.mark.parametrize("name", ["memory", "pids", "disk"])
def test_none_lifts_a_limit(hutch, name):
    result = hutch.run(f"--{name}", "none", "true")
    assert (result.code, result.report["enforced"]["limits"][name]) == (0, None)


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "size"), [("512M", 512 * MIB), ("512mb", 512 * MIB), ("1.5 GiB", 1536 * MIB)]
)
def test_sizes_are_binary_in_any_spelling(hutch, text, size):
    assert hutch.run("--disk", text, "true").report["enforced"]["limits"]["disk"] == size


@pytest.mark.no_cgroup
def test_with_no_cgroup_to_be_had_only_a_quota_is_refused(hutch):
    result = hutch.run("--memory=256M", "--cpu-time=5s", "echo", "hi")
    assert (result.out, result.stderr) == ("hi", "")
    hutch.run("--cpus=0.5", "echo", "ran").assert_refused("--cpus", "cgroup")
