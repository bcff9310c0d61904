"""Many sandboxes, many cells and large files cost the caller a bounded amount."""

import os
import resource

import pytest

import host
from hutchbox import Sandbox
from sdk import run_script

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sdk")]
MEGABYTE = 1 << 20


def footprint(*pids):
    """Descriptors, and resident bytes. Only root may list those of init and the keepers."""
    folders = [f"/proc/{pid}/fd" for pid in pids]
    descriptors = [len(os.listdir(folder)) for folder in folders if os.access(folder, os.R_OK)]
    return descriptors, sum(int(host.status(pid)["VmRSS"].split()[0]) << 10 for pid in pids)


def test_200_sandboxes_are_live_within_1024_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    boxes = []
    try:
        for n in range(200):
            boxes.append(Sandbox())
            boxes[-1].run_python(f"n = {n}")
        assert [box.run_python("n").text for box in boxes] == [str(n) for n in range(200)]
        assert all(box.run(["true"]).ok for box in boxes)
    finally:
        for box in boxes:
            box.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_10_000_cells_leak_nothing(box):
    def work(cells):
        for n in range(cells):
            assert box.run_python(f"print({n}); {n} + 1").text == str(n + 1)

    work(1000)
    processes = host.descendants(os.getpid())
    descriptors, memory = footprint(os.getpid(), *processes)
    work(10_000)
    assert host.descendants(os.getpid()) == processes
    after = footprint(os.getpid(), *processes)
    assert after[0] == descriptors
    assert after[1] - memory < 2 * MEGABYTE


@pytest.mark.usefixtures("orphans")
def test_1_000_sandboxes_leak_nothing():
    ids = set()

    def work(sandboxes):
        for _ in range(sandboxes):
            with Sandbox() as box:
                assert box.run_python("1").text == "1"
                ids.add(box.id)

    def cgroups():
        return [path for path in host.sandbox_cgroups() if any(id in path.name for id in ids)]

    with Sandbox() as box:
        ids.add(box.id)
        assert bool(cgroups()) == bool(box.info()["enforced"]["cgroup"])
    work(20)
    descriptors, memory = footprint(os.getpid())
    work(1000)
    after = footprint(os.getpid())
    assert after[0] == descriptors
    assert after[1] - memory < 2 * MEGABYTE
    assert not host.descendants(os.getpid())
    assert not cgroups()


@pytest.mark.once
def test_1_gb_file_goes_in_and_out_in_bounded_memory(hutch):
    with hutch.write("in").open("wb") as file:
        for n in range(1024):
            file.seek(n * MEGABYTE + MEGABYTE - 8)
            file.write(os.urandom(8))
    hutch.mkdir("work")
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))
        with Sandbox(rw="work:/work") as box:
            print(box.files.upload("in", "/work/file").size)
            box.files.download("/work/file", "out")
    """
    # The limit is inherited, so it binds the process inside too.
    assert run_script(hutch, code).out == str(1 << 30)
    assert hutch.outside("cmp", "in", "out").code == 0
    for name in ("in", "out", "work/file"):
        (hutch.folder / name).unlink()
