"""A host that can't give a layer gets the true cause and the fix, from a run and from `doctor`."""

import json
import os
import re
import shutil
import subprocess
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from odd_hosts import examine, failing, installed

PROFILE = Path(__file__).parents[2] / "packaging/apparmor/hutch"
CLONE_NEWUSER = 0x10000000


def with_sysctl(hutch, name, value):
    """To hutch, the kernel has this sysctl. Only the file is there: nothing enforces it."""
    fake = hutch.write(f"kernel/{name}", f"{value}\n").parent
    bind = ("--dev-bind", "/", "/", "--bind", fake, "/proc/sys/kernel")
    return hutch.within(installed("bwrap"), *bind)


def assert_diagnosed(hutch, *signs):
    result = hutch.run("true")
    result.assert_refused(*signs, "--without namespaces")
    checks = examine(hutch)
    assert not checks["default run"]["works"]
    assert all(sign in checks["namespaces"]["detail"] for sign in signs)
    assert checks["landlock"]["works"]
    assert checks["seccomp"]["works"]
    return result.stderr


@pytest.mark.guest
def test_doctor_agrees_with_a_run(hutch):
    enforced, checks = hutch.run("true").report["enforced"], examine(hutch)
    assert all(checks[name]["works"] for name in ("namespaces", "seccomp", "default run"))
    assert checks["landlock"]["detail"] == f"ABI {enforced['landlock_abi']}"
    assert checks["cgroup"]["works"] == (enforced["cgroup"] is not None)
    assert re.search(r"^default run +yes ", hutch.call("doctor").out, re.MULTILINE)


@pytest.mark.once
@pytest.mark.parametrize(
    ("layer", "call"), [("landlock", "landlock_create_ruleset"), ("seccomp", "seccomp")]
)
def test_doctor_blames_only_the_missing_layer(hutch, layer, call):
    checks = examine(failing(hutch, call))
    works = {name: checks[name]["works"] for name in ("namespaces", "landlock", "seccomp")}
    assert works == {name: name != layer for name in works}
    assert f"--without {layer}" in checks[layer]["detail"]
    assert not checks["default run"]["works"]


@pytest.mark.ordinary
@pytest.mark.parametrize("kind", ["user", "mnt", "net"])
def test_sysctl_that_switches_a_namespace_off_is_named(hutch, kind):
    # Each user namespace has these sysctls of its own.
    script = f'echo 0 >/proc/sys/user/max_{kind}_namespaces && exec "$@"'
    limited = hutch.within("unshare", "--map-root-user", "sh", "-c", script, "sh")
    assert_diagnosed(limited, f"sysctl -w user.max_{kind}_namespaces=")


@pytest.mark.ordinary
def test_debians_sysctl_is_named(hutch):
    faked = with_sysctl(hutch, "unprivileged_userns_clone", 0)
    assert_diagnosed(failing(faked, "clone"), "kernel.unprivileged_userns_clone=1")


def assert_parses(profile):
    # An AppArmor 3 parser knows neither this ABI nor the rule, so there it checks the rest.
    if not Path("/etc/apparmor.d/abi/4.0").exists():
        profile = profile.replace("abi/4.0", "abi/3.0").replace("userns,", "")
    check = [installed("apparmor_parser"), "--skip-kernel-load", "--skip-cache", "--quiet"]
    subprocess.run(check, input=profile, text=True, check=True)


@pytest.mark.ordinary
def test_ubuntus_apparmor_rule_is_diagnosed(hutch):
    """Only the diagnosis: the sysctl is faked, and a filter fails the mount as AppArmor would."""
    name = "apparmor_restrict_unprivileged_userns"
    message = assert_diagnosed(failing(with_sysctl(hutch, name, 1), "mount"), "AppArmor", name)
    (profile,) = re.findall(r"echo '(.*)' \| sudo tee", message)
    assert str(hutch.binary) in profile
    assert "userns," in profile
    assert_parses(profile)
    assert "AppArmor" not in assert_diagnosed(failing(with_sysctl(hutch, name, 0), "mount"))


@pytest.mark.ordinary
def test_each_installation_gets_an_apparmor_profile_of_its_own(hutch):
    second = shutil.copytree(hutch.binary.parent, hutch.folder / "venv/bin") / "hutch"
    name = "apparmor_restrict_unprivileged_userns"
    ubuntu = failing(with_sysctl(hutch, name, 1), "mount")

    def advice(binary):
        message = replace(ubuntu, binary=binary).run("true").stderr
        return re.search(r">, profile (\S+) .* tee (\S+) .* -r \2`", message).groups()

    first, other = advice(hutch.binary), advice(second)
    assert advice(second.with_name("hutch-services")) == other
    assert len({*first, *other, "hutch", "/etc/apparmor.d/hutch"}) == 6


def test_shipped_apparmor_profile_parses():
    assert_parses(PROFILE.read_text())


def in_container(hutch, *argv, masked=False, denied=None):
    """Runs hutch as an ordinary user of a runc container, which is on its own network."""
    bundle = hutch.mkdir(f"bundle-{uuid.uuid4()}")
    root = hutch.mkdir(bundle / "rootfs")
    mounts = [
        {"destination": "/proc", "type": "proc", "source": "proc"},
        {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
        {"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"},
    ]
    shown = {"/opt": hutch.binary.parent}
    for folder in map(Path, ("/usr", "/bin", "/lib", "/lib64")):
        if folder.is_symlink():
            (root / folder.name).symlink_to(os.readlink(folder))
        elif folder.exists():
            shown[str(folder)] = folder
    for dest, source in shown.items():
        mounts.append({"destination": dest, "source": str(source), "options": ["rbind", "ro"]})
    linux = {"namespaces": [{"type": kind} for kind in ("pid", "mount", "network", "ipc", "uts")]}
    if masked:
        linux |= {"maskedPaths": ["/proc/kcore", "/proc/keys"], "readonlyPaths": ["/proc/sys"]}
    if denied:
        rule = {"action": "SCMP_ACT_ERRNO", **denied}
        linux["seccomp"] = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
    process = {"user": {"uid": 1234, "gid": 1234}, "cwd": "/", "args": ["/opt/hutch", *argv]}
    config = {"ociVersion": "1.0.2", "root": {"path": "rootfs"}, "mounts": mounts}
    config |= {"process": process | {"env": ["PATH=/usr/bin:/bin"]}, "linux": linux}
    hutch.write(bundle / "config.json", json.dumps(config))
    # It mounts its own program for a moment, and other tests compare the host's mounts.
    runc = ("unshare", "--mount", installed("runc"), "--root", bundle / "state")
    return hutch.outside(*runc, "run", "--bundle", bundle, bundle.name)


@pytest.mark.root
def test_container_with_no_obstacle_runs_a_sandbox(hutch):
    assert in_container(hutch, "run", "whoami").out == "user"


@pytest.mark.root
def test_masked_proc_is_named_and_never_worked_around(hutch):
    result = in_container(hutch, "run", "ls", "/proc", masked=True)
    result.assert_refused("masked", "systempaths=unconfined", "--without namespaces")
    weaker = ("run", "--without", "namespaces", "sh", "-c", "ls /proc || echo closed")
    assert in_container(hutch, *weaker, masked=True).out == "closed"
    doctor = in_container(hutch, "doctor", masked=True)
    assert doctor.code == 1
    assert "systempaths=unconfined" in doctor.stdout


@pytest.mark.root
@pytest.mark.parametrize("call", ["clone", "pivot_root"])
def test_containers_seccomp_filter_is_named(hutch, call):
    new_user = {"index": 0, "value": CLONE_NEWUSER, "valueTwo": CLONE_NEWUSER}
    conditions = [new_user | {"op": "SCMP_CMP_MASKED_EQ"}] if call == "clone" else []
    result = in_container(hutch, "run", "true", denied={"names": [call], "args": conditions})
    result.assert_refused("seccomp=unconfined", "--without namespaces")
    assert "sysctl" not in result.stderr
