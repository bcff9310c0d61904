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
from api_server import KEY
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


REQUESTS = f"""
import http.client, os, time
client, times = http.client.HTTPSConnection("{lab.API}"), []
for _ in range(2000):
    began = time.perf_counter()
    client.request("GET", "/quiet/0", headers={{"X-Api-Key": os.environ["KEY"]}})
    reply = client.getresponse()
    assert (reply.status, reply.read()) == (200, b"")
    times.append(time.perf_counter() - began)
print(sorted(times)[1000])
"""
NAMES = ("--allow-net", lab.ALLOWED, "--allow-net", f"{lab.ALLOWED}:{ECHO_PORT}")
SECRET = ("--secret", f"KEY@{lab.ALLOWED},{lab.API}")


def download(scheme: str) -> list[str]:
    url = f"{scheme}://{lab.ALLOWED}/megabytes/1024"
    return [*lab.CURL, "--output", os.devnull, "--write-out", "%{time_total}", url]


# Each times itself, which leaves the launch out, and fails unless all of its data arrived.
JOBS = {
    "1 GiB over HTTP": (NAMES, download("http")),
    "1 GiB over TLS": (NAMES, download("https")),
    "1,000 connections at once": (NAMES, [PYTHON, "-ISc", CROWD]),
    "1 GiB over TLS, with a secret": (SECRET, download("https")),
    "a request on an open connection, with a secret": (SECRET, [PYTHON, "-ISc", REQUESTS]),
}


def measure(hutch: Hutch, rounds: int) -> Table:
    def milliseconds(*argv: str) -> float:
        return float(hutch.outside(*argv, env={"KEY": KEY}).out) * 1e3

    table = [["job", "direct, median ms", "hutch, median ms", "share of direct speed"]]
    for job, (options, argv) in JOBS.items():
        ways = {"direct": (), "hutch": (str(hutch.binary), "run", *options, "--")}
        trials = {way: functools.partial(milliseconds, *ways[way], *argv) for way in ways}
        direct, relayed = map(statistics.median, interleaved(trials, rounds).values())
        table.append([job, f"{direct:.2f}", f"{relayed:.2f}", f"{direct / relayed:.2f}"])
    return table


def main() -> None:
    if missing := lab.missing_programs():
        raise SystemExit(f"the network section needs {', '.join(missing)}")
    with tempfile.TemporaryDirectory(prefix="sandbox-bench-") as name:
        folder, caller = Path(name), Caller(os.geteuid(), os.getegid())
        with lab.opened(folder / "lab") as network, network.with_api():
            hutch = network.admit(Hutch(Path(os.environ["HUTCH"]), caller, folder, folder))
            print(json.dumps(measure(hutch, rounds=int(sys.argv[1]))))


if __name__ == "__main__":
    main()
