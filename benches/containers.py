"""Times a pull of a Debian image and launches from it, and prints the table as JSON.

Run by root, it measures an ordinary user too. Each peer gets its fastest setting: no network, no
cgroups, no logs, and overlayfs. crun is given an unpacked root, and so has no overlay to make.
"""

import functools
import json
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import images
import launch
import launchers
import lines
import registries
from harness import Caller
from launchers import Launcher
from sections import Table, interleaved

NEEDED = ("bwrap", "crun", "docker-registry", "mmdebstrap", "podman", "skopeo", "umoci")
ORDINARY = Caller(43209, 43209)
SHARERS = 200
# A pull takes seconds.
LAUNCHES_FOR_EACH_PULL = 20
OURS = "hutch `--image`"
PODMAN = "--storage-driver overlay --events-backend none --cgroup-manager cgroupfs --runtime crun"
# Its default limits are higher than some hosts let root set.
PODMAN_RUN = """run --rm --network none --cgroups disabled --log-driver none --pull never
    --ulimit nofile=1024:1024 --ulimit nproc=1024:1024"""


def tool(name: str, *prefix: str | Path, env: dict[str, str]) -> Launcher:
    return replace(launchers.prefixed(name, *map(str, prefix)), env=env)


def then(launcher: Launcher, name: str, *words: str) -> Launcher:
    """The same, with `words` before the command."""
    return replace(launcher, name=name, argv=lambda it, slot: launcher.argv([*words, *it], slot))


@contextmanager
def opened_podman(folder: Path, env: dict[str, str]) -> Iterator[Launcher]:
    # As on any host, what it writes at each launch lies in memory.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as runtime:
        places = [f"--root={folder}/podman", f"--runroot={runtime}/run", f"--tmpdir={runtime}/tmp"]
        env = env | {"XDG_RUNTIME_DIR": runtime, "TMPDIR": str(folder)}
        podman = tool("podman", shutil.which("podman") or "", *PODMAN.split(), *places, env=env)
        # conmon starts another podman to clean up, which must not slow the next rival.
        podman = replace(podman, mounts=launchers.private_mounts(), lingers=0.2)
        if podman.mounts is not None:
            # Root's podman keeps locks and caches in these, whatever it is told.
            with podman.in_its_mounts():
                for place in ("/run", "/var/lib", "/dev/shm"):
                    subprocess.run(["mount", "-t", "tmpfs", "none", place], check=True)
                os.mkdir(runtime)
        try:
            yield podman
        finally:
            podman.output(["rmi", "--all", "--force"])
            # An ordinary user's podman leaves a process that holds its namespace.
            for file in Path(runtime).glob("**/pause.pid"):
                os.kill(int(file.read_text()), signal.SIGKILL)


def crun(folder: Path, image: str) -> Launcher:
    rootless = ["--rootless"] if os.geteuid() else []
    unpack = ["umoci", "unpack", *rootless, "--image", image.removeprefix("oci:"), "bundle"]
    subprocess.run(unpack, cwd=folder, check=True, capture_output=True)
    return launchers.oci_runtime(
        shutil.which("crun") or "", folder, False, folder / "bundle/rootfs"
    )


def median_row(job: str, times: list[float], against: str = "", target: str = "") -> list[str]:
    return [job, f"{statistics.median(times):.2f}", against, target]


def verdict(words: str, is_met: bool) -> str:
    return f"{words}, {'met' if is_met else 'missed'}"


def over(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


def pulls(hutch: Launcher, podman: Launcher, name: str, rounds: int) -> Table:
    """Each into an empty store, which then keeps the image."""

    def milliseconds(client: Launcher) -> float:
        if name in client.output(["image", "list"]):
            client.output(["image", "remove" if client is hutch else "rm", name])
        if client is hutch:
            client.output(["image", "prune"])
        os.sync()
        return launch.milliseconds(client, client.argv(["image", "pull", name], 0))

    trials = {it.name: functools.partial(milliseconds, it) for it in (hutch, podman)}
    ours, theirs = interleaved(trials, rounds).values()
    target = verdict("at most 1", over(ours, theirs) <= 1)
    return [
        median_row("`hutch image pull`", ours, f"{launch.ratio(ours, theirs)} of podman", target),
        median_row("`podman pull`", theirs),
    ]


def launches(rivals: list[Launcher], rounds: int) -> Table:
    for rival in rivals:
        if rival.output(["/bin/echo", "works"]) != "works\n":
            raise SystemExit(f"{rival.name} does not run the command that it is given")
    samples = launch.sample(rivals, rounds)
    ours, bubblewrap = samples[OURS], samples["bubblewrap"]
    most = 1.7 if os.geteuid() else 1.25
    targets = {
        OURS: verdict(f"at most {most}", over(ours, bubblewrap) <= most),
        "crun": verdict("above 1", over(samples["crun"], ours) > 1),
        "`podman run`": verdict("at least 25", over(samples["`podman run`"], ours) >= 25),
    }
    table = []
    for name, times in samples.items():
        base = (bubblewrap, "bubblewrap") if name.startswith("hutch") else (ours, "hutch")
        against = f"{launch.ratio(times, base[0])} of {base[1]}"
        table.append(median_row(name, times, against, targets.get(name, "")))
    return table


def sharing(run: Launcher, store: Path) -> Table:
    """All are alive at once. Each writes the same path, and later reads back what it wrote."""

    def kibibytes() -> int:
        # An ordinary caller can't look into every folder, so the file system is asked.
        os.sync()
        return shutil.disk_usage(store).used // 1024

    before, began = kibibytes(), time.perf_counter()
    script = "echo $0 >/etc/own && echo ready && read _; cat /etc/own"
    with ExitStack() as stack:
        sandboxes = []
        for number in range(SHARERS):
            argv, pipe = run.argv(["/bin/sh", "-c", script, str(number)], number), subprocess.PIPE
            process = subprocess.Popen(argv, env=run.env, stdin=pipe, stdout=pipe, stderr=pipe)
            sandboxes.append(stack.enter_context(process))
        for process in sandboxes:
            if not process.stdout or process.stdout.readline() != b"ready\n":
                raise SystemExit(f"a sandbox did not start: {process.communicate()}")
        elapsed, grown = (time.perf_counter() - began) * 1e3, kibibytes() - before
        said = [process.communicate()[0] for process in sandboxes]
    apart = verdict("each its own root", said == [b"%d\n" % it for it in range(SHARERS)])
    each = f"{grown / SHARERS:.0f} KiB of disk each"
    return [[f"{SHARERS} sandboxes, until all run", f"{elapsed:.2f}", each, apart]]


def become(caller: Caller) -> None:
    """It sees no cgroups: it could make none, and crun refuses to start beside both versions."""
    mounts = launchers.private_mounts()
    assert mounts is not None
    launchers.enter_mounts(mounts)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/dev/shm"], check=True)
    os.environ.clear()
    os.environ["PATH"] = "/usr/bin:/bin"
    os.setgroups([])
    os.setgid(caller.gid)
    os.setuid(caller.uid)


def measure(caller: Caller, shared: Path, image: str, name: str, rounds: int) -> Table:
    """Runs in a process of its own, which becomes the caller."""
    (folder := shared / caller.name).mkdir()
    if caller.uid != os.geteuid():
        os.chown(folder, caller.uid, caller.gid)
        become(caller)
    os.chdir(folder)
    (folder / "home").mkdir()
    env = lines.environment(folder) | {"SSL_CERT_FILE": str(shared / "tls/authority.pem")}
    hutch = tool("hutch", shared / "hutch", env=env)
    in_image = then(hutch, OURS, "run", "--image", name, "--")
    bubblewrap = [shutil.which("bwrap") or "", *launchers.BUBBLEWRAP_OPTIONS.split()]
    with opened_podman(folder, env) as podman:
        table = pulls(hutch, podman, name, max(2, rounds // LAUNCHES_FOR_EACH_PULL))
        without = ["run", "--without", "cgroup", "--image", name, "--"]
        rivals = [
            in_image,
            then(hutch, "hutch `--image --without cgroup`", *without),
            then(hutch, "hutch, no image", "run", "--"),
            tool("bubblewrap", *bubblewrap, env=env),
            crun(folder, image),
            then(podman, "`podman run`", *PODMAN_RUN.split(), name),
        ]
        os.sync()
        table += launches(rivals, rounds) + sharing(in_image, folder)
    hutch.output(["image", "remove", name])
    hutch.output(["image", "prune"])
    return [[f"{job}, as {caller.name}", *figures] for job, *figures in table]


def main(rounds: int) -> Table:
    if missing := [it for it in NEEDED if not shutil.which(it)]:
        return [["Job"], [f"not measured, for want of {', '.join(missing)}"]]
    table = [["Job", "Median, ms", "Ratio", "Target"]]
    parent = os.environ.get("HUTCH_BENCH_DIR", "/var/tmp")
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-", dir=parent) as scratch:
        (shared := Path(scratch)).chmod(0o755)
        # An ordinary user may be unable to reach the originals.
        for program in lines.PROGRAMS:
            lines.evict(shutil.copy(Path(os.environ["HUTCH"]).with_name(program), shared))
        image = f"oci:{images.debian()}/image:latest"
        tls = registries.make_certificates(shared / "tls").parent
        with registries.docker_registry(shared / "registry", tls) as host:
            registries.push(image, name := f"{host}/debian", shared / "skopeo")
            own = Caller(os.geteuid(), os.getegid())
            for caller in [own] if own.uid else [own, ORDINARY]:
                worker = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
                with images.subordinate_ids(caller, shared), worker:
                    table += worker.submit(measure, caller, shared, image, name, rounds).result()
    return table


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
