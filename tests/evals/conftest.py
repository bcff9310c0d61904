"""Gives the frameworks a store, a Debian image and its mirror, and never a network."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import images
from sdk import script_environment

CHECKOUT = Path(__file__).resolve().parents[2]
# The kernel gives every new namespace these, switched off, once their modules are loaded.
IDLE_TUNNELS = ("erspan", "gre", "ip6", "ip_vti", "sit", "tunl")
COMMANDS = {"inspect": "inspect_ai._cli.main:main", "harbor": "harbor.cli.main:app"}
QUIET = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
# The examples' base image is ours under Debian's name, so nothing is pulled.
STAND_IN = """FROM {}
RUN echo 'deb [trusted=yes] http://deb.debian.org/ ./' > /etc/apt/sources.list
"""

if any(name != "lo" and not name.startswith(IDLE_TUNNELS) for _, name in socket.if_nameindex()):
    pytest.exit("run these tests with tests/evals/run, which leaves them only loopback", 1)
os.environ.update(QUIET)


class Mirror(SimpleHTTPRequestHandler):
    """A proxy that is itself the far end of every tunnel."""

    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.close_connection = False

    def log_message(self, *_):
        pass


def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Mirror, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def mirror(debian):
    yield from serving(images.debian() / "mirror")


@pytest.fixture
def internet(tmp_path, monkeypatch):
    """Any host that a sandbox may reach serves /page."""
    (tmp_path / "page").write_text("reached")
    for proxy in serving(tmp_path):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        yield


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def own_store(binary, public_folder):
    """For the tests that call an adapter in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUTCH", str(binary))
        for name in ("XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
            patch.setenv(name, str(public_folder / name.lower()))
        for name in [it for it in os.environ if it.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield


@pytest.fixture
def evaluator(contained, debian, mirror):
    """A caller with `inspect` and `harbor` on the PATH, and `debian:bookworm-slim` in the store."""
    hutch, installed = contained, script_environment(contained)
    register(Path(installed["PYTHONPATH"]))
    with ExitStack() as mounts:
        prefix = Path(sys.prefix)
        if hutch.caller.uid != os.geteuid():  # The checkout may be out of the caller's reach.
            prefix = hutch.mkdir(hutch.reports / "venv")
            subprocess.run(["mount", "--bind", "-o", "ro", sys.prefix, prefix], check=True)
            mounts.callback(subprocess.run, ["umount", "--lazy", prefix], check=True)
        for name, place in COMMANDS.items():
            module, function = place.split(":")
            script = f"#!{prefix}/bin/python\nfrom {module} import {function}\n{function}()\n"
            programs = hutch.write(hutch.reports / "bin" / name, script, 0o755).parent
        path = f"{programs}:{hutch.binary.parent}:/usr/bin:/bin"
        variables = {**installed, **QUIET, "PATH": path, "HTTP_PROXY": mirror}
        hutch = hutch.within("env", *(f"{name}={value}" for name, value in variables.items()))
        context = hutch.write(hutch.reports / "base/Dockerfile", STAND_IN.format(debian)).parent
        assert hutch.call("image", "build", "-t", "debian:bookworm-slim", context).out
        for example in ("inspect_task", "harbor_task"):
            shutil.copytree(CHECKOUT / "examples" / example, hutch.mkdir("examples") / example)
        yield hutch


def register(library):
    """Declares the project's entry points beside a copy of the package, as an installer would."""
    groups = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["entry-points"]
    (record := library / "hutchbox-0.dist-info").mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: hutchbox\nVersion: 0\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
