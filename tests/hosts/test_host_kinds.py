"""Common hosts that lack something, simulated on this kernel. What can work there does, and the
rest gets advice that helps there."""

import errno
import json
import os
import re
from pathlib import Path

import pytest

from harness import PYTHON
from odd_hosts import examine, failing, installed, with_a_listener

INJECTOR = (Path(__file__).parents[1] / "support/injector.py").read_text()
CREATE_RULESET, SCOPE_SIGNAL = 444, 2
NEW_LISTENER, WAIT_KILLABLE_RECV = 1 << 3, 1 << 5
FEATURES = ("cow", "network", "held calls")
WSL = "Linux version 6.6.87.2-microsoft-standard-WSL2 (root@build) #1 SMP"
GVISOR = "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016"
RENAME = "import os; os.rename('lib', 'vendor')"
ALLOW_ALL = "package agent.sandbox\nallow := true\n"


def showing(hutch, version=None, sysctls=None):
    """To hutch, /proc says this. A whole /proc stays in view, or no other could be mounted."""
    binds = ["--dev-bind", "/", "/", "--bind", "/proc", hutch.mkdir("whole-proc")]
    if version:
        if os.geteuid() != 0:
            pytest.skip("needs root")
        # hutch takes the owner of this file for root.
        os.chown(fake := hutch.write("version", version), 0, 0)
        binds += ["--bind", fake, "/proc/version"]
    if sysctls is not None:
        binds += ["--bind", hutch.mkdir("sysctls"), "/proc/sys/kernel"]
        for name, value in sysctls.items():
            hutch.write(f"sysctls/{name}", f"{value}\n")
    return hutch.within(installed("bwrap"), *binds)


def without_flag(hutch, flag):
    return failing(hutch, "seccomp", errno.EINVAL, (1, "masked", flag, flag))


def project(hutch):
    hutch.write("project/lib/file", "old")
    return ("--cow", "project:/project", "--cwd", "/project")


def events(hutch):
    return [json.loads(line) for line in (hutch.folder / "log").read_text().splitlines()]


def working(hutch):
    return {name for name, check in examine(hutch).items() if check["works"] and name in FEATURES}


def test_doctor_tries_each_feature_and_leaves_nothing(hutch):
    temporary = hutch.mkdir("tmp")
    assert working(hutch.within("env", f"TMPDIR={temporary}")) == set(FEATURES)
    assert not list(temporary.iterdir())


def test_cow_works_beside_another_listener(hutch):
    wsl, cow = with_a_listener(showing(hutch, WSL)), project(hutch)
    result = wsl.sh("mv lib vendor && echo new >vendor/file && cat vendor/file", *cow)
    assert result.out == "new"
    assert (hutch.folder / "project/lib/file").read_text() == "old"
    assert result.messages("networkingMode=nat")
    assert result.report["enforced"]["held_calls"] is False
    assert result.report["enforced"]["seccomp"] == "default"
    assert wsl.attempt(RENAME, *cow) == "EXDEV"
    control = hutch.python(RENAME, *cow)
    assert (control.code, control.messages("listener")) == (0, [])
    assert "held_calls" not in control.report["enforced"]


def test_audit_log_beside_another_listener_says_what_it_lacks(hutch):
    result = with_a_listener(hutch).sh("/bin/true; unshare -U true", "--audit", "log")
    assert "not permitted" in result.stderr
    assert result.messages("no record of execs")
    assert "WSL" not in result.stderr
    assert events(hutch)[0]["enforced"]["held_calls"] is False
    assert hutch.call("audit", "verify", "log").code == 0


def test_policy_beside_another_listener_refuses_only_what_it_cannot_judge(hutch):
    taken, policy = with_a_listener(hutch), ("--policy", hutch.write("all.rego", ALLOW_ALL))
    data = hutch.write("data/file", "text").parent
    assert taken.run(*policy, "--rw", data, "cat", data / "file").out == "text"
    taken.run(*policy, "--ro", data, "true").assert_refused("seccomp listener", "--cow")
    assert hutch.run(*policy, "--ro", data, "cat", data / "file").out == "text"
    nothing = hutch.write("none.rego", "package agent.sandbox\ndeny := true\n")
    assert taken.run("--policy", nothing, "true").messages("the policy denies it")


@pytest.mark.parametrize("options", ["--audit log --audit-files", "--without namespaces"])
def test_what_needs_a_listener_names_the_fix(hutch, options):
    wsl = with_a_listener(showing(hutch, WSL))
    wsl.run(*options.split(), "true").assert_refused(options.split()[-1], "networkingMode=nat")
    assert hutch.run(*options.split(), "true").code == 0


def test_doctor_sees_another_listener(hutch):
    checks = examine(with_a_listener(showing(hutch, WSL)))
    assert [checks[name]["works"] for name in FEATURES] == [True, True, False]
    assert "renaming" in checks["cow"]["detail"]
    assert "networkingMode=nat" in checks["held calls"]["detail"]


def rhel(hutch, rejects=True):
    """The kernel claims Landlock ABI 6, and rejects a ruleset with the scope on signals."""
    fault = {"call": CREATE_RULESET, "first": 0, "result": 6}
    if rejects:
        scoped = {"call": CREATE_RULESET, "bits": [16, SCOPE_SIGNAL], "result": -errno.EINVAL}
        fault["also"] = [scoped]
    return hutch.within(PYTHON, "-ISc", INJECTOR, hutch.reports / "calls", json.dumps(fault))


def test_kernel_that_rejects_the_signal_scope_runs_and_reports_what_holds(hutch):
    result = rhel(hutch).sh("ls /proc | grep -c '^[0-9]'")
    assert int(result.out) <= 4
    assert result.report["enforced"]["landlock_abi"] == 5
    assert rhel(hutch, rejects=False).run("true").report["enforced"]["landlock_abi"] == 6


def test_signal_scope_is_never_dropped_without_namespaces(hutch):
    rhel(hutch).run("--without", "namespaces", "true").assert_refused("has ABI 5")
    assert rhel(hutch, rejects=False).run("--without", "namespaces", "true").code == 0


def test_calls_are_held_without_a_killable_wait(hutch):
    old = without_flag(hutch, WAIT_KILLABLE_RECV)
    result = old.python(RENAME, *project(hutch), "--without", "landlock", "--audit", "log")
    assert (result.code, result.messages("listener")) == (0, [])
    assert "exec" in {it["event"] for it in events(hutch)}


@pytest.mark.root
@pytest.mark.parametrize(("release", "is_old"), [("5.15.0-91-generic", True), ("6.1.0", False)])
def test_roots_overlay_names_a_kernel_that_is_too_old(hutch, release, is_old):
    sets_a_flag = (1, "masked", 0xFF, 0)
    host = failing(
        showing(hutch, f"Linux version {release}"), "fsconfig", errno.EINVAL, sets_a_flag
    )
    result = host.run(*project(hutch), "true")
    result.assert_refused("overlay")
    assert ("Linux 5.19" in result.stderr) == is_old


def test_rename_that_a_signal_interrupts_there_loses_nothing(hutch):
    cow = project(hutch)
    for number in range(200):
        hutch.write(f"project/lib/{number % 20}/{number}", "text")
    code = """
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        pause = 0.001
        while not os.path.exists("vendor"):
            signal.setitimer(signal.ITIMER_REAL, pause := pause * 2)
            try:
                os.rename("lib", "vendor")
            except InterruptedError:
                pass
        signal.alarm(0)
        print(os.listdir(), sum(len(files) for _, _, files in os.walk("vendor")))
    """
    assert without_flag(hutch, WAIT_KILLABLE_RECV).python(code, *cow).out == "['vendor'] 201"


@pytest.mark.parametrize(
    ("sysctls", "advice"),
    [
        ({}, "takes no modules"),
        ({"modules_disabled": 1}, "modules-load.d"),
        ({"modules_disabled": 0}, "modprobe nft_tproxy"),
    ],
    ids=["built-in", "locked", "modular"],
)
def test_advice_on_tproxy_fits_the_kernel(hutch, sysctls, advice):
    # The rules are the only long message that is sent this way.
    host = showing(hutch, sysctls=sysctls)
    lacking = failing(host, "sendto", errno.ENOENT, (2, "above", 400, 0))
    result = lacking.run("--allow-net", "a.test", "true")
    result.assert_refused(advice)
    assert ("modprobe" in result.stderr) == ("modprobe" in advice)
    assert host.run("--allow-net", "a.test", "true").code == 0


def test_gvisor_gets_no_advice_that_is_meant_for_linux(hutch):
    netfilter = (2, "masked", 0xFF, 12)
    host = failing(showing(hutch, GVISOR), "socket", errno.EPROTONOSUPPORT, netfilter)
    host = failing(without_flag(host, NEW_LISTENER), "landlock_create_ruleset", errno.ENOSYS)
    checks = examine(host)
    for name in ("landlock", "network", "held calls"):
        assert not checks[name]["works"]
        assert "gVisor" in checks[name]["detail"]
        assert not re.search("modprobe|CONFIG_", checks[name]["detail"])
    assert checks["cow"]["works"]
    assert host.run("--without", "landlock", "whoami").out == "user"


@pytest.mark.root
@pytest.mark.slow
def test_real_gvisor_is_named(hutch):
    """Debian's is from 2022. Later ones are simulated above."""
    runsc = (installed("runsc"), "--root", hutch.mkdir("state"), "--ignore-cgroups")
    gvisor = hutch.within("unshare", "--net", "--mount", *runsc, "--network=none", "do")
    assert gvisor.outside("/bin/echo", "outside").out == "outside"
    said = gvisor.call("run", "--without", "landlock", "true")
    assert (said.code, "this host is gVisor" in said.stdout + said.stderr) == (125, True), said
    assert re.search(r"^landlock +no +this host is gVisor", gvisor.call("doctor").stdout, re.M)
