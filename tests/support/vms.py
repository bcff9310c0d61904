"""Debian's kernel for `--vm`, and what tests and the benchmark need around it."""

import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hutch/guest")
PREPARE = Path(__file__).resolve().parent.parent / "guest/prepare"
MEMORY = "512M"
# QEMU is started through its loader, and so has that name.
MONITOR = "loader"


def kernel_in(folder: Path, suite: str = "stable") -> Path:
    """A copy that every caller can read, with the modules that a guest needs."""
    subprocess.run([PREPARE, CACHE, suite, "root"], check=True)
    [modules] = (CACHE / suite / "modules").iterdir()
    file_systems = ("fs/9p", "fs/fscache", "fs/fuse", "fs/netfs")
    for part in (*file_systems, "net/9p", "net/core", "drivers/virtio", "lib"):
        if (modules / "kernel" / part).exists():
            shutil.copytree(modules / "kernel" / part, folder / "modules" / part)
    for name in ("virtio_net", "net_failover"):
        for module in modules.glob(f"kernel/drivers/net/{name}.ko*"):
            shutil.copy(module, folder / "modules")
    (folder / "release").write_text(modules.name)
    return Path(shutil.copy(CACHE / suite / "vmlinux", folder))


def forget_guests(uid: int) -> None:
    for cache in Path(f"/var/tmp/hutch-system-{uid}").glob("vm-*"):
        shutil.rmtree(cache, ignore_errors=True)
