"""The ways to start a command that the benchmark compares.

Each shows the host's /usr read-only. A launch that fails ends the benchmark: it is never timed.
"""

import atexit
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

BUBBLEWRAP_OPTIONS = """--unshare-all --die-with-parent --new-session --ro-bind /usr /usr
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64
    --proc /proc --dev /dev --tmpfs /tmp"""
KERN_SLICE = Path("/sys/fs/cgroup/kern.slice")
SILENCE = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]

Argv = Sequence[str]


def small_environment() -> dict[str, str]:
    names = ("PATH", "HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
    return {name: os.environ[name] for name in names if name in os.environ}


@dataclass(frozen=True)
class Launcher:
    name: str
    # The command line for a command. Sandboxes that run at once get different slot numbers.
    argv: Callable[[Argv, int], Argv]
    env: Mapping[str, str] = field(default_factory=small_environment)

    def launch(self, argv: Argv) -> None:
        """Runs a line from `argv` to its end, with the least work of our own."""
        pid = os.posix_spawn(argv[0], list(argv), self.env, file_actions=SILENCE)
        if status := os.waitpid(pid, 0)[1]:
            code = os.waitstatus_to_exitcode(status)
            raise SystemExit(f"exit status {code} from: {' '.join(argv)}")

    def output(self, command: Argv) -> str:
        argv = self.argv(command, 0)
        done = subprocess.run(argv, env=self.env, capture_output=True, text=True, input="")
        if done.returncode != 0:
            raise SystemExit(f"{self.name} cannot run {command[0]}: {done.stderr.strip()}")
        return done.stdout


def prefixed(name: str, *prefix: str) -> Launcher:
    return Launcher(name, lambda command, _slot: [*prefix, *command])


def empty_root(folder: Path) -> Path:
    root = Path(tempfile.mkdtemp(dir=folder))
    root.chmod(0o755)
    for name in ("usr", "proc", "dev", "tmp", "sys", "etc"):
        (root / name).mkdir()
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    return root


def remove_kern_slice() -> None:
    with suppress(OSError):
        KERN_SLICE.rmdir()


def kern(program: str, folder: Path) -> Launcher:
    # kern makes this folder and leaves it, even where /sys/fs/cgroup is only a tmpfs.
    if not KERN_SLICE.exists():
        atexit.register(remove_kern_slice)
    root, state = empty_root(folder), tempfile.mkdtemp(dir=folder)
    options = ["--rootfs", str(root), "-v", "/usr:/usr:ro", "-q", "--rm", "--bind-rootfs", "--"]
    return Launcher(
        "kern",
        lambda command, slot: [program, "box", f"b{slot}", *options, *command],
        {"XDG_RUNTIME_DIR": state, **small_environment(), "HOME": state},
    )


def runc(program: str, folder: Path) -> Launcher:
    """runc with the configuration that `runc spec` writes."""
    rootless = ["--rootless"] if os.geteuid() else []
    subprocess.run([program, "spec", *rootless], cwd=folder, check=True)
    config = json.loads((folder / "config.json").read_text())
    config["root"]["path"] = str(empty_root(folder))
    config["mounts"].append({"destination": "/usr", "source": "/usr", "options": ["rbind", "ro"]})

    def argv(command: Argv, slot: int) -> Argv:
        bundle = tempfile.mkdtemp(dir=folder)
        config["process"].update(terminal=False, args=list(command))
        Path(bundle, "config.json").write_text(json.dumps(config))
        name = f"bench-{os.getpid()}-{slot}"
        return [program, "--root", str(folder / "runc"), "run", "--bundle", bundle, name]

    return Launcher("runc", argv)


def available(hutch: str, folder: Path) -> list[Launcher]:
    """Bare first, then hutch, then each peer that is installed. Their files go in `folder`."""
    launchers = [
        prefixed("bare"),
        prefixed("hutch", hutch, "run", "--"),
        prefixed("hutch --without cgroup", hutch, "run", "--without", "cgroup", "--"),
    ]
    peers: dict[str, Callable[[str, Path], Launcher]] = {
        "bwrap": lambda program, _: prefixed("bubblewrap", program, *BUBBLEWRAP_OPTIONS.split()),
        "kern": kern,
        "runc": runc,
    }
    for name, make in peers.items():
        if program := shutil.which(name):
            launchers.append(make(program, folder))
        else:
            print(f"{name} is not installed, so it is not measured")
    return launchers
