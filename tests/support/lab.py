"""A network for tests: namespaces with no way out, which hold the servers and hutch alike.

The `online` fixture is `hutch` as called from inside the lab, and `lab` tells what the servers
saw during the test. lab_servers.py has the names, addresses and ports.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import api_server
import lab_servers
from harness import PYTHON, Caller, Hutch, Result

ALLOWED = "allowed.test"
OTHER = "other.test"
HELLO_URL = f"https://{ALLOWED}/hello"
# When its client is gone, `lab.seen("cut")` gains the host.
ENDLESS_URL = f"https://{ALLOWED}/endless"
# It is only there within `Lab.with_api`.
API = f"{ALLOWED}:{api_server.TLS_PORT}"
CURL = ("curl", "--silent", "--show-error", "--fail", "--globoff")
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO", "PGSSLROOTCERT"),
)
ADMIN_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Lab:
    folder: Path
    pid: int

    @property
    def authority(self) -> Path:
        """The certificate that vouches for every name in the lab."""
        return self.folder / "authority.pem"

    def admit(self, hutch: Hutch, trusting: bool = True) -> Hutch:
        """The same caller inside the lab, whose environment names the lab's authority."""
        inside = replace(hutch, caller=Visitor(hutch.caller.uid, hutch.caller.gid, self))
        trust = (f"{name}={self.authority}" for name in TRUST_VARIABLES)
        return inside.within("env", *trust) if trusting else inside

    def seen(self, kind: str) -> list[str]:
        """Each DNS "query", web "request", "cut" download, proxy "tunnel" or text "heard"."""
        events = (line.partition(" ") for line in (self.folder / "events").read_text().split("\n"))
        return [text for own, _, text in events if own == kind]

    def requests(self) -> list[dict[str, Any]]:
        """Those that the API has got."""
        return [json.loads(it) for it in self.seen("api")]

    @contextmanager
    def with_api(self) -> Iterator[None]:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = (PYTHON, "-IS", api_server.__file__)
        with subprocess.Popen(command, cwd=self.folder, preexec_fn=self.enter, **pipes) as process:
            try:
                assert process.stdout
                assert process.stdout.readline() == b"ready\n", "the API did not start"
                yield
            finally:
                process.kill()

    def forget(self) -> None:
        (self.folder / "events").write_text("")

    def enter(self) -> None:
        """Moves a freshly forked process into the lab."""
        folder, setns = os.getcwd(), ctypes.CDLL(None, use_errno=True).setns
        # A library's fork handler may have started a thread, and setns takes a process with one.
        deadline = time.monotonic() + 30
        while len(os.listdir("/proc/self/task")) > 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        kinds = ("user", "net", "mnt") if os.geteuid() else ("net", "mnt")
        for namespace in [os.open(f"/proc/{self.pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
            if setns(namespace, 0):
                raise OSError(ctypes.get_errno(), "cannot enter the lab")
        os.chdir(folder)

    def run(self, *argv: str) -> str:
        """Runs a command in the lab as the tests' own user."""
        env = {"PATH": ADMIN_PATH}
        return subprocess.check_output(argv, preexec_fn=self.enter, env=env, text=True)


@dataclass(frozen=True)
class Visitor(Caller):
    """A caller whose every process starts inside the lab."""

    lab: Lab

    def popen_options(self) -> dict[str, Any]:
        def arrive() -> None:
            self.lab.enter()
            if self.uid != os.geteuid():
                os.setgroups([])
                os.setgid(self.gid)
                os.setuid(self.uid)

        return {"preexec_fn": arrive}


def told(result: Result, text: str) -> bool:
    """Whether hutch said this. A refusal comes at once, even in the middle of a client's line."""
    return bool(re.search(f"hutch: .*{re.escape(text)}", result.stderr))


def missing_programs() -> list[str]:
    needed = ("unshare", "ip", "openssl", "curl")
    return [name for name in needed if not shutil.which(name, path=ADMIN_PATH)]


def certify(folder: Path, name: str, *options: str) -> None:
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    files = ("-keyout", f"{name}.key", "-out", f"{name}.pem")
    command = ["openssl", *request.split(), *files, *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


@contextmanager
def opened(folder: Path) -> Iterator[Lab]:
    """Makes a lab in a new folder. An ordinary user's lab has a user namespace too."""
    (folder / "www").mkdir(parents=True)
    (folder / "events").touch()
    certify(folder, "authority", "-addext", "keyUsage=keyCertSign")
    names = ",".join(f"DNS:{name}" for name in lab_servers.NAMES)
    signed = ("-CA", "authority.pem", "-CAkey", "authority.key")
    extensions = ("-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE")
    certify(folder, "server", *signed, *extensions)
    user = ("--map-current-user", "--keep-caps") if os.geteuid() else ()
    servers = (PYTHON, "-IS", lab_servers.__file__, os.readlink("/proc/self/ns/net"))
    with subprocess.Popen(
        ["unshare", *user, "--net", "--mount", *servers],
        cwd=folder,
        env={"PATH": ADMIN_PATH},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout
            assert process.stdout.readline() == b"ready\n", "the lab did not start"
            yield Lab(folder, process.pid)
        finally:
            process.kill()
