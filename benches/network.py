"""Traffic through the allowlist's relay beside the same traffic without a sandbox.

It prints its table as JSON. Clients and servers run in the tests' lab, which has no way out.
"""

import functools
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import lab
from harness import PYTHON, Caller, Hutch
from lab_servers import ECHO_PORT
from sections import Table, interleaved

CROWD = f"""
import resource, socket, time
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
began = time.perf_counter()
address = socket.gethostbyname("{lab.ALLOWED}"), {ECHO_PORT}
servers = [socket.create_connection(address) for _ in range(1000)]
for number, server in enumerate(servers):
    server.sendall(b"%3d" % number)
assert [int(server.recv(3, socket.MSG_WAITALL)) for server in servers] == list(range(1000))
print(time.perf_counter() - began)
"""


def download(scheme: str) -> list[str]:
    url = f"{scheme}://{lab.ALLOWED}/megabytes/1024"
    return [*lab.CURL, "--output", os.devnull, "--write-out", "%{time_total}", url]


# Each times itself, which leaves the launch out, and fails unless all of its data arrived.
JOBS = {
    "1 GiB over HTTP": download("http"),
    "1 GiB over TLS": download("https"),
    "1,000 connections at once": [PYTHON, "-ISc", CROWD],
}


def measure(hutch: Hutch, rounds: int) -> Table:
    def milliseconds(*argv: str) -> float:
        return float(hutch.outside(*argv).out) * 1e3

    rules = ("--allow-net", lab.ALLOWED, "--allow-net", f"{lab.ALLOWED}:{ECHO_PORT}")
    ways = {"direct": (), "hutch": (str(hutch.binary), "run", *rules, "--")}
    table = [["job", "direct, median ms", "hutch, median ms", "share of direct speed"]]
    for job, argv in JOBS.items():
        trials = {way: functools.partial(milliseconds, *ways[way], *argv) for way in ways}
        direct, relayed = map(statistics.median, interleaved(trials, rounds).values())
        table.append([job, f"{direct:.0f}", f"{relayed:.0f}", f"{direct / relayed:.2f}"])
    return table


def main() -> None:
    if missing := lab.missing_programs():
        raise SystemExit(f"the network section needs {', '.join(missing)}")
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-") as name:
        folder, caller = Path(name), Caller(os.geteuid(), os.getegid())
        with lab.opened(folder / "lab") as network:
            hutch = network.admit(Hutch(Path(os.environ["HUTCH"]), caller, folder, folder))
            print(json.dumps(measure(hutch, rounds=int(sys.argv[1]))))


if __name__ == "__main__":
    main()
