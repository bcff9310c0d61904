"""Hosts that only a guest can be. tests/lanes.py boots one for each class, and names this file."""

import json
import os
import pwd
from pathlib import Path

import pytest

from host import sandbox_cgroups
from odd_hosts import failing

pytestmark = pytest.mark.once

# Far more than the limit below, and far less than the guest has.
FLOOD = ("dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1")


def assert_limits_hold(hutch):
    fits = hutch.run("--cpus", "1", *FLOOD, "status=none")
    assert (fits.code, fits.stderr, fits.report["enforced"]["cgroup"]) == (0, "", "v2")
    assert hutch.run("--memory", "32M", *FLOOD).report["status"] == "memory"
    assert not [it for it in sandbox_cgroups() if it.suffix == ".sandbox"]


def layers_that_work(hutch):
    result = hutch.call("doctor", "--json")
    works = {check["name"] for check in json.loads(result.stdout)["checks"] if check["works"]}
    works -= {"cow", "network", "held calls", "images", "single user"}
    assert result.code == ("default run" not in works)
    return works


def in_service(hutch, *options):
    folder = f"--working-directory={hutch.folder}"
    return hutch.within("systemd-run", "--quiet", "--pipe", "--wait", "--collect", folder, *options)


class TestSystemdLogin:
    def test_login_gets_limits(self, hutch):
        assert "/session-" in Path("/proc/self/cgroup").read_text()
        assert_limits_hold(hutch)

    def test_desktop_scope_gets_limits(self, hutch):
        scope = ("systemd-run", "--user", "--quiet", "--scope", "--slice=app.slice")
        assert_limits_hold(hutch.within(*scope))

    def test_delegated_user_service_gets_limits(self, hutch):
        assert_limits_hold(in_service(hutch, "--user", "-p", "Delegate=yes"))

    def test_doctor_finds_a_cgroup(self, hutch):
        assert {"cgroup", "default run"} <= layers_that_work(hutch)


class TestSystemdRoot:
    def test_root_gets_limits(self, hutch):
        assert_limits_hold(hutch)

    def test_delegated_service_gets_limits(self, hutch):
        os.chmod(hutch.reports, 0o777)
        assert_limits_hold(in_service(hutch, "--uid=tester", "-p", "Delegate=yes"))

    def test_plain_service_is_told_to_delegate(self, hutch):
        result = in_service(hutch, "--uid=tester").call("run", "--cpus", "1", "true")
        result.assert_refused("Delegate=yes")

    def test_plain_service_of_a_lingering_user_gets_limits(self, hutch):
        """As on GitHub's runners."""
        os.chmod(hutch.reports, 0o777)
        manager = f"user@{pwd.getpwnam('tester').pw_uid}.service"
        service = in_service(hutch, "--uid=tester")
        try:
            assert hutch.outside("systemctl", "start", manager).code == 0
            service.call("run", "--cpus", "1", "true").assert_refused("enable-linger")
            assert hutch.outside("loginctl", "enable-linger", "tester").code == 0
            assert_limits_hold(service)
        finally:
            hutch.outside("loginctl", "disable-linger", "tester")
            hutch.outside("systemctl", "stop", manager)

    def test_controller_that_was_not_handed_down_is_named(self, hutch):
        inner = Path("/sys/fs/cgroup/system.slice/bare.service/inner/main")
        script = f'mkdir -p {inner} && echo 0 >{inner}/cgroup.procs && exec "$@"'
        bare = in_service(hutch, "--unit=bare", "-p", "Delegate=yes", "sh", "-c", script, "sh")
        bare.call("run", "--cpus", "1", "true").assert_refused("controller")

    def test_hidden_clone3_is_not_blamed_on_the_namespaces(self, hutch):
        filtered = failing(hutch, "clone3")
        filtered.run("true").assert_refused("clone3", "--without cgroup")
        assert filtered.run("--without", "cgroup", "whoami").out == "user"

    def test_java_and_node_see_the_limits(self, hutch):
        limits = ("--memory", "512M")
        flags = hutch.run(*limits, "java", "-XX:+PrintCommandLineFlags", "--version").out
        assert f"-XX:MaxHeapSize={128 << 20} " in flags
        heap = hutch.run(*limits, "node", "-p", "v8.getHeapStatistics().heap_size_limit").out
        assert int(heap) < 512 << 20


class TestNoLandlock:
    def test_run_is_refused_until_the_layer_is_left_out(self, hutch):
        hutch.run("true").assert_refused("lsm=", "--without landlock")
        result = hutch.run("--without", "landlock", "whoami")
        assert (result.out, result.report["enforced"]["landlock_abi"]) == ("user", None)

    def test_doctor_blames_landlock_alone(self, hutch):
        assert layers_that_work(hutch) == {"namespaces", "seccomp", "cgroup", "cpu quota"}


class TestNoUserNamespaces:
    def test_refusal_names_the_sysctl(self, hutch):
        hutch.run("true").assert_refused("user.max_user_namespaces is 0", "--without namespaces")

    def test_doctor_blames_the_namespaces_alone(self, hutch):
        working = {"landlock", "seccomp", "cgroup", "cpu quota", "weaker run"}
        assert layers_that_work(hutch) == working

    def test_weaker_sandbox_runs_and_keeps_the_file_allowlist(self, hutch):
        hutch.write("secret", "granted")
        command = ("--without", "namespaces", "cat", hutch.folder / "secret")
        assert hutch.run("--ro", "secret", *command).out == "granted"
        assert "Permission denied" in hutch.run(*command).stderr
