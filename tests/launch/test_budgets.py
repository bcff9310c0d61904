"""A launch's page faults and system calls are counted, since its time is too noisy to test."""

import os
import shutil
from pathlib import Path

import pytest

import counts
import lines

# Each is about a tenth above what a failure, or `pytest -s`, prints. If the faults alone have
# grown, first run benches/order.py.
PAGE_FAULTS = {"plain": 100, "real": 155}
SYSTEM_CALLS = {"plain": 515, "real": 1160}

pytestmark = [
    pytest.mark.root,
    pytest.mark.cgroup,
    pytest.mark.skipif(
        Path(os.environ.get("HUTCH", "")).parent.name == "debug", reason="needs a release build"
    ),
]


@pytest.mark.parametrize("name", ["plain", "real"])
def test_a_launch_keeps_to_its_budget(hutch, name):
    # Programs of its own, as the pages of one that another test is running can't be evicted.
    own = hutch.mkdir("bin")
    lines.evict(*(shutil.copy(hutch.binary.with_name(it), own) for it in lines.PROGRAMS))
    lines.prepare(hutch.folder)
    argv, env = lines.LINES[name].argv(own / "hutch", hutch.folder), lines.environment(hutch.folder)

    # The counts are then the same whether or not other tests are running.
    with lines.neighbour(hutch.binary):
        faults, calls = counts.page_faults(argv, env), counts.system_calls(argv, env)

    found = f"{name}: {faults} page faults and {calls.total()} system calls, {dict(calls)}"
    print(found)
    # The lower bounds fail if the counting misses a process, or a budget has gone slack.
    assert PAGE_FAULTS[name] * 0.7 < faults <= PAGE_FAULTS[name], found
    assert SYSTEM_CALLS[name] * 0.7 < calls.total() <= SYSTEM_CALLS[name], found
