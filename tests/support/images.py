"""Container images for the tests, a mirror of Debian's packages, and subordinate ids for a caller.

Debian's image and the mirror take a minute to make, so they are kept between runs.
"""

import ctypes
import fcntl
import gzip
import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from harness import Caller

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OCI = "application/vnd.oci.image"
IN_DEBIAN = "adduser,ca-certificates,curl,procps,python3,python3-venv"
IN_MIRROR = "busybox hello nginx openssh-client postgresql sudo"
# What apt can do without. An emulated guest takes long over each byte.
NOT_IN_SLIM = re.compile(r"python|perl|gconv|/man/|debconf|ssl|libcrypto|sqlite|\.md5sums")
PASSWD = "root:x:0:0:root:/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"
GROUP = "root:x:0:\napp:x:1000:\nstaff:x:50:app\n"
CLONE_NEWNS = 0x20000

Entry = tuple[tarfile.TarInfo, bytes]


def entry(name: str, data: str | bytes = b"", **fields: Any) -> Entry:
    """A folder if the name ends in a slash, and a link with `linkname`. `fields` are TarInfo's."""
    info, data = tarfile.TarInfo(name), data.encode() if isinstance(data, str) else data
    info.size, info.mode = len(data), 0o644
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    elif "linkname" in fields:
        info.type, info.mode = tarfile.SYMTYPE, 0o777
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def layer(entries: Iterable[Entry]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def layout(folder: Path, layers: Iterable[bytes], **config: Any) -> str:
    """Writes an OCI layout with the tag "latest", and gives its name for `--image`."""
    (folder / "blobs/sha256").mkdir(parents=True)

    def blob(kind: str, content: bytes | dict[str, Any]) -> dict[str, Any]:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / "blobs" / digest(data).replace(":", "/")).write_bytes(data)
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}

    layers = list(layers)
    rootfs = {"type": "layers", "diff_ids": [digest(it) for it in layers]}
    settings = {"architecture": ARCHITECTURE, "os": "linux", "config": config, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": blob("config.v1+json", settings),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(it, 1, mtime=0)) for it in layers],
    }
    tag = {"annotations": {"org.opencontainers.image.ref.name": "latest"}}
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest) | tag]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{folder}:latest"


def busybox_layer() -> bytes:
    """A whole system in 2 MB, with the users root and app."""
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    return layer(
        [
            *(entry(it) for it in ("bin/", "etc/", "home/", "var/")),
            entry("root/", mode=0o700),
            entry("tmp/", mode=0o1777),
            entry("home/app/", uid=1000, gid=1000),
            entry("etc/passwd", PASSWD),
            entry("etc/group", GROUP),
            entry("bin/busybox", Path("/bin/busybox").read_bytes(), mode=0o755),
            *(entry(f"bin/{it}", linkname="busybox") for it in applets if it != "busybox"),
        ]
    )


def debian() -> Path:
    """A folder with the layouts `image` and `slim`, and `mirror`, a flat repository for them."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    recipe = hashlib.sha256(f"{release} {IN_DEBIAN} {IN_MIRROR}".encode()).hexdigest()[:8]
    roots, folder = (
        Path(f"/var/tmp/sandbox-tests-debian-{uid}-{recipe}") for uid in (0, os.geteuid())
    )
    # A guest has no network, and finds what root has made on its host.
    if (roots / "slim/oci-layout").exists() and roots.lstat().st_uid == 0:
        return roots
    folder.mkdir(exist_ok=True)
    assert folder.lstat().st_uid == os.geteuid()
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "image/oci-layout").exists():
            make_debian(folder, release)
        if not (folder / "slim/oci-layout").exists():
            make_slim(folder)
    return folder


def make_debian(folder: Path, release: str) -> None:
    for part in ("image", "mirror"):
        shutil.rmtree(folder / part, ignore_errors=True)
    (mirror := folder / "mirror").mkdir()
    apt = 'APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get -qq'
    hooks = [
        f'{apt} -o Dir::State::status="$1/var/lib/dpkg/status" clean',
        f"{apt} install --download-only --no-install-recommends {IN_MIRROR}",
        f"sync-out /var/cache/apt/archives {mirror}",
        'rm -f "$1"/etc/apt/sources.list "$1"/etc/apt/sources.list.d/*',
    ]
    command = ["mmdebstrap", "--quiet", "--variant=apt", f"--include={IN_DEBIAN}"]
    command += [f"--dpkgopt=path-exclude=/usr/share/{it}/*" for it in ("doc", "info", "locale")]
    command += [f"--customize-hook={it}" for it in hooks]
    root = subprocess.check_output([*command, release, "-"], stdin=subprocess.DEVNULL)
    shutil.rmtree(mirror / "partial")
    with (mirror / "Packages").open("wb") as index:
        subprocess.run(["apt-ftparchive", "packages", "."], cwd=mirror, stdout=index, check=True)
    layout(folder / "image", [root], Cmd=["bash"])


def make_slim(folder: Path) -> None:
    shutil.rmtree(folder / "slim", ignore_errors=True)
    whole = max((folder / "image/blobs/sha256").iterdir(), key=lambda it: it.stat().st_size)
    with tarfile.open(whole, "r|gz") as archive:
        kept = (it for it in archive if not NOT_IN_SLIM.search(it.name + it.linkname))
        files = ((it, archive.extractfile(it) if it.isfile() else None) for it in kept)
        slim = layer((it, file.read() if file else b"") for it, file in files)
    layout(folder / "slim", [slim])


@contextmanager
def subordinate_ids(caller: Caller, folder: Path) -> Iterator[None]:
    """Gives an ordinary caller a name and ids, as useradd would, in a private mount namespace."""
    if caller.uid == os.geteuid():
        yield
        return
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(CLONE_NEWNS) == 0, os.strerror(ctypes.get_errno())
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    ids = f"tester:{1_000_000 + caller.uid % 1000 * 65536}:65536\n"
    user = f"tester:x:{caller.uid}:{caller.gid}::/nonexistent:/bin/sh\n"
    with ExitStack() as mounts:
        for name, line in ("passwd", user), ("subuid", ids), ("subgid", ids):
            (folder / name).write_text(Path("/etc", name).read_text() + line)
            subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)
            mounts.callback(subprocess.run, ["umount", "--lazy", f"/etc/{name}"], check=True)
        yield


if __name__ == "__main__":
    debian()
