"""Times `hutch run --vm -- /bin/true` beside a bare boot of its kernel, and prints a JSON table.

Both are emulated, with the same processor and memory. The bare kernel has no initramfs and no
device, and ends when it finds no root.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import vms
from sections import interleaved

BARE = """qemu-system-x86_64 -M microvm,rtc=on,pic=off -accel tcg -m 320 -nodefaults
    -no-user-config -cpu max,la57=off,smap=off,erms=off,fsrm=off -display none -no-reboot
    -serial stdio"""
KERNEL_LINE = """console=ttyS0 quiet panic=-1 reboot=t cryptomgr.notests no_timer_check
    tsc=reliable tsc_early_khz=2000000"""
# It can't open /dev/kvm, so nothing is spent on trying that.
USER = 43209


def milliseconds(*argv: str, last_words: bytes = b"") -> float:
    began, user = time.perf_counter(), USER if os.geteuid() == 0 else None
    said = subprocess.check_output(argv, user=user, group=user, cwd="/", stdin=subprocess.DEVNULL)
    # QEMU also exits with 0 when its kernel has crashed early.
    if last_words not in said:
        raise SystemExit(f"the boot did not reach its end: {said[-2000:]!r}")
    return (time.perf_counter() - began) * 1e3


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-", dir="/var/tmp") as name:
        os.chmod(name, 0o755)
        kernel, built = str(vms.kernel_in(Path(name))), Path(os.environ["HUTCH"])
        subprocess.run(["cp", built, built.with_name("hutch-services"), name], check=True)
        run = (f"{name}/hutch", "run", "--vm", "--vm-emulated", "--vm-kernel", kernel)
        bare = (*BARE.split(), "-kernel", kernel, "-append", KERNEL_LINE)
        trials = {
            "a bare boot": functools.partial(milliseconds, *bare, last_words=b"mount root"),
            "hutch": functools.partial(milliseconds, *run, "--memory=512M", "/bin/true"),
        }
        trials["hutch"]()
        rounds = int(sys.argv[1])
        samples = interleaved(trials, rounds)
        first = [milliseconds(*run, f"--memory={size}M", "/bin/true") for size in (513, 514, 515)]
        samples["hutch, the first launch of a size"] = first
        vms.forget_guests(USER)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    rows = [
        [name, f"{it:.0f}", f"{it / medians['a bare boot']:.2f}"] for name, it in medians.items()
    ]
    print(json.dumps([["start", "median, ms", "ratio"], *rows]))


if __name__ == "__main__":
    main()
