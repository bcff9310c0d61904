"""The ways to start a command that the benchmark compares.

Each shows the host's /usr read-only. A launch that fails ends the benchmark: it is never timed.
"""

import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import lines

BUBBLEWRAP_OPTIONS = """--unshare-all --die-with-parent --new-session --ro-bind /usr /usr
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64
    --proc /proc --dev /dev --tmpfs /tmp"""
CLONE_FS, CLONE_NEWNS = 0x200, 0x20000
CGROUPS = "/sys/fs/cgroup"
SILENCE = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]

Argv = Sequence[str]


def small_environment() -> dict[str, str]:
    names = ("PATH", "HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
    return {name: os.environ[name] for name in names if name in os.environ}


def libc(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def enter_mounts(namespace: int) -> None:
    libc("unshare", CLONE_FS)  # The kernel refuses while another thread shares the working folder.
    libc("setns", namespace, CLONE_NEWNS)


@contextmanager
def back_afterwards() -> Iterator[None]:
    """Returns this process to its mount namespace and its working folder."""
    folder = os.getcwd()
    with open("/proc/self/ns/mnt") as own:
        try:
            yield
        finally:
            enter_mounts(own.fileno())
            os.chdir(folder)


@dataclass(frozen=True)
class Launcher:
    name: str
    # The command line for a command. Sandboxes that run at once get different slot numbers.
    argv: Callable[[Argv, int], Argv]
    env: Mapping[str, str] = field(default_factory=small_environment)
    # The descriptor of a mount namespace to start it in.
    mounts: int | None = None
    # Seconds for which its helpers may work on after it has exited.
    lingers: float = 0

    @contextmanager
    def in_its_mounts(self) -> Iterator[None]:
        """This process enters them itself, as a wrapper would add to the launcher's time."""
        if self.mounts is None:
            yield
            return
        with back_afterwards():
            enter_mounts(self.mounts)
            yield

    def launch(self, argv: Argv) -> None:
        """Runs a line from `argv` to its end, with the least work of our own."""
        pid = os.posix_spawn(argv[0], list(argv), self.env, file_actions=SILENCE)
        if status := os.waitpid(pid, 0)[1]:
            code = os.waitstatus_to_exitcode(status)
            raise SystemExit(f"exit status {code} from: {' '.join(argv)}")

    def output(self, command: Argv) -> str:
        argv = self.argv(command, 0)
        with self.in_its_mounts():
            done = subprocess.run(argv, env=self.env, capture_output=True, text=True, input="")
        if done.returncode != 0:
            raise SystemExit(f"{self.name} cannot run {command[0]}: {done.stderr.strip()}")
        return done.stdout


def prefixed(name: str, *prefix: str) -> Launcher:
    return Launcher(name, lambda command, _slot: [*prefix, *command])


def of_line(name: str, hutch: str, folder: Path) -> Launcher:
    prefix = lines.LINES[name].argv(hutch, folder)
    label = f"hutch `{name}`" if name.startswith("-") else f"hutch, {name}"
    return Launcher(label, lambda command, _slot: [*prefix, *command], lines.environment(folder))


def empty_root(folder: Path) -> Path:
    root = Path(tempfile.mkdtemp(dir=folder))
    root.chmod(0o755)
    for name in ("usr", "proc", "dev", "tmp", "sys", "etc"):
        (root / name).mkdir()
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    return root


def private_mounts(*binds: tuple[str, str]) -> int | None:
    """Makes root a mount namespace with `binds` in it, read-only, and no cgroups in sight.

    kern and crun would otherwise write at the top of the host's cgroups.
    """
    if os.geteuid() != 0:
        return None
    with back_afterwards():
        libc("unshare", CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "none", CGROUPS], check=True)
        for source, place in binds:
            subprocess.run(["mount", "--bind", "-o", "ro,X-mount.mkdir", source, place], check=True)
        return os.open("/proc/self/ns/mnt", os.O_RDONLY)


def kern(program: str, folder: Path) -> Launcher:
    root, state, usr = empty_root(folder), tempfile.mkdtemp(dir=folder), "/usr"
    binds = []
    # Finding no cgroup, kern would start systemd-run in vain at each launch, so that is covered.
    if os.geteuid() == 0 and (systemd_run := shutil.which("systemd-run")):
        # kern refuses a volume with a mount below it, so it gets a second view of /usr. That lies
        # on the namespace's own tmpfs, and never in a folder that is removed.
        usr = f"{CGROUPS}/usr"
        binds = [("/usr", usr), (os.devnull, systemd_run)]
    options = ["--rootfs", str(root), "-v", f"{usr}:/usr:ro", "-q", "--rm", "--bind-rootfs", "--"]
    return Launcher(
        "kern",
        lambda command, slot: [program, "box", f"b{slot}", *options, *command],
        {"XDG_RUNTIME_DIR": state, **lines.environment(folder), "HOME": state},
        private_mounts(*binds),
    )


def oci_runtime(
    program: str, folder: Path, has_cgroups: bool, root: Path | None = None
) -> Launcher:
    """runc or crun, with the configuration that its own `spec` writes. `root` is a whole system."""
    name, state = Path(program).name, Path(tempfile.mkdtemp(dir=folder))
    rootless = ["--rootless"] if os.geteuid() else []
    subprocess.run([program, "spec", *rootless], cwd=state, check=True)
    config = json.loads((state / "config.json").read_text())
    config["root"]["path"] = str(root or empty_root(folder))
    if not root:
        usr = {"destination": "/usr", "source": "/usr", "options": ["rbind", "ro"]}
        config["mounts"].append(usr)
    options = ["--root", str(state / "root")]
    if not has_cgroups:
        options.append("--cgroup-manager=disabled")
        config["mounts"] = [it for it in config["mounts"] if it.get("type") != "cgroup"]

    def argv(command: Argv, slot: int) -> Argv:
        bundle = tempfile.mkdtemp(dir=folder)
        config["process"].update(terminal=False, args=list(command))
        Path(bundle, "config.json").write_text(json.dumps(config))
        return [program, *options, "run", "--bundle", bundle, f"bench-{os.getpid()}-{slot}"]

    return Launcher(name, argv, mounts=None if has_cgroups else private_mounts())


def available(hutch: str, folder: Path) -> list[Launcher]:
    """No sandbox, then hutch, then each peer that is installed. Their files go in `folder`."""
    launchers = [
        prefixed("no sandbox"),
        prefixed("hutch", hutch, "run", "--"),
        prefixed("hutch `--without cgroup`", hutch, "run", "--without", "cgroup", "--"),
    ]
    peers: dict[str, Callable[[str], Launcher]] = {
        "bwrap": lambda program: prefixed("bubblewrap", program, *BUBBLEWRAP_OPTIONS.split()),
        "kern": lambda program: kern(program, folder),
        "crun": lambda program: oci_runtime(program, folder, has_cgroups=False),
        "runc": lambda program: oci_runtime(program, folder, has_cgroups=True),
    }
    for name, make in peers.items():
        if program := shutil.which(name):
            launchers.append(make(program))
            lines.evict(program)
        else:
            print(f"{name} is not installed, so it is not measured")
    return launchers
