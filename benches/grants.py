"""How long a change to a running sandbox takes, as its owner waits for it in the SDK.

It prints its table as JSON. No connection is made: a host is only allowed and revoked.
"""

import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from hutchbox import Sandbox
from sections import Table


def measure(rounds: int, folder: str) -> Table:
    samples: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, change: Callable[[], object]) -> None:
        time.sleep(0.01)
        began = time.perf_counter()
        change()
        samples[name].append((time.perf_counter() - began) * 1e3)

    for _ in range(rounds):
        with Sandbox() as box:
            for turn in ("first", "later"):
                timed(f"grant a path, {turn}", partial(box.grant, ro=folder))
                timed("revoke a path", partial(box.revoke, path=folder))
                timed(f"grant a host, {turn}", partial(box.grant, allow_net="example.test"))
                timed("revoke a host", partial(box.revoke, host="example.test"))
    rows = [[name, f"{statistics.median(times):.2f}"] for name, times in sorted(samples.items())]
    return [["change", "median ms"], *rows]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(int(sys.argv[1]), folder)))
