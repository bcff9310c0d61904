"""The real Open Policy Agent, as a server in a network namespace that has nothing but loopback."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import Arg, Hutch
from host import eventually
from lab import ADMIN_PATH, Lab

CHECKOUT = Path(__file__).resolve().parents[2]
EXAMPLES = sorted((CHECKOUT / "examples" / "policies").glob("*.rego"))
PROGRAM = shutil.which("opa", path=f"{CHECKOUT / '.opa' / 'bin'}:{os.environ.get('PATH', '')}")
PORT = 8181
URL = f"http://127.0.0.1:{PORT}"


@contextmanager
def loopback_only(folder: Path) -> Iterator[Lab]:
    """A lab without servers, whose `admit` lets hutch in."""
    user = ("--map-current-user", "--keep-caps") if os.geteuid() else ()
    hold = ("sh", "-c", "ip link set lo up && echo ready && exec cat")
    pipe = subprocess.PIPE
    argv = ["unshare", *user, "--net", "--mount", *hold]
    with subprocess.Popen(argv, env={"PATH": ADMIN_PATH}, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout
        assert holder.stdout.readline() == b"ready\n", "no network namespace could be made"
        yield Lab(folder, holder.pid)


@contextmanager
def serving(network: Lab, *arguments: Arg) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `opa run --server ARGUMENTS` at URL until the block ends."""
    assert PROGRAM
    argv = [PROGRAM, "run", "--server", "--addr", f"127.0.0.1:{PORT}", "--skip-version-check"]
    argv += ["--log-level", "error", *map(str, arguments)]
    with subprocess.Popen(argv, env={}, preexec_fn=network.enter) as server:
        try:
            assert eventually(lambda: server.poll() is not None or "0A" in sockets(network))
            assert server.poll() is None, "opa did not start"
            yield server
        finally:
            server.kill()


def sockets(network: Lab) -> list[str]:
    """The state of each TCP socket at either end of the server's port. 0A is a listener."""
    rows = (row.split() for row in Path(f"/proc/{network.pid}/net/tcp").read_text().splitlines())
    return [row[3] for row in rows if f"0100007F:{PORT:04X}" in row[1:3]]


def syntax_of(policy: Path) -> list[str]:
    """OPA has to be told of the old syntax."""
    return [] if "import rego.v1" in policy.read_text() else ["--v0-compatible"]


def tried(
    hutch: Hutch, policy: Arg, inputs: Sequence[Mapping[str, Any]], **how: Any
) -> list[dict[str, Any]]:
    """What one judge finds for each of the inputs in turn."""
    options = (f"--input={json.dumps(it)}" for it in inputs)
    result = hutch.call("policy", "check", "--json", policy, *options, **how)
    results: list[dict[str, Any]] = json.loads(result.stdout or "{}").get("results", [])
    assert len(results) == len(inputs), result
    return results
