"""However a run ends, no process, mount or cgroup outlives it for long."""

import random
import subprocess
import time

import pytest

import host

pytestmark = [pytest.mark.guest, pytest.mark.usefixtures("orphans")]

TREE = "trap '' TERM HUP; setsid sleep 600 & sleep 600 & echo ready"


def test_background_processes_end_with_the_command(hutch):
    assert hutch.sh(TREE).out == "ready"
    assert host.eventually(lambda: not host.survivors())


@pytest.mark.slow
def test_200_kills_at_random_moments_leave_nothing(hutch):
    mounts, cgroups = host.mount_points(), host.sandbox_cgroups()
    script, grant = f"{TREE}; wait", ("--rw", ".")
    with hutch.running("echo ready; exec cat", *grant) as process:
        parents = {it.parent for it in host.cgroups_below(process.pid)}

    def start_up_seconds():
        with hutch.spawn(*grant, "sh", "-c", script) as process:
            began = time.monotonic()
            assert process.stdout.readline() == "ready\n"
            return time.monotonic() - began

    # The moments follow this machine's pace, so that most fall inside the start-up.
    span = 1.5 * sorted(start_up_seconds() for _ in range(5))[2]
    for _ in range(200):
        with hutch.spawn(*grant, "sh", "-c", script, stderr=subprocess.DEVNULL) as process:
            time.sleep(random.uniform(0, span))
        assert process.returncode == -9

    assert host.eventually(lambda: not host.survivors()), host.survivors()
    assert host.mount_points() == mounts
    # A grant of home makes the state folder, to mask it.
    state = hutch.folder / ".local/state/hutch"
    assert set(hutch.folder.rglob("*")) <= {state, *state.parents}
    # Other tests' sandboxes come and go beside these, and in other hierarchies.
    stale = host.vacant(it for it in host.sandbox_cgroups() - cgroups if it.parent in parents)
    assert host.eventually(lambda: hutch.run("true").code == 0 and not host.vacant(stale)), stale


@pytest.mark.cgroup
def test_next_run_clears_the_cgroup_of_a_killed_one(hutch):
    with hutch.running("echo ready; exec cat") as process:
        cgroups = host.cgroups_holding(host.descendant_named(process.pid, "cat"))
        assert cgroups
    assert host.eventually(lambda: not host.survivors())
    # Among many cgroups, a launch looks only at a few.
    assert host.eventually(
        lambda: hutch.run("true").code == 0 and not cgroups & host.sandbox_cgroups()
    )


@pytest.mark.cgroup
def test_cgroup_lasts_as_long_as_its_run(hutch):
    with hutch.running("echo ready; exec cat") as process:
        workload = host.descendant_named(process.pid, "cat")
        cgroups = host.cgroups_holding(workload)
        assert cgroups
        assert not host.cgroups_holding(process.pid), "the supervisor must outlive every limit"
        assert hutch.run("true").code == 0
        assert host.cgroups_holding(workload) == cgroups
        assert process.communicate("alive")[0] == "alive"
    assert host.eventually(lambda: not cgroups & host.sandbox_cgroups())
