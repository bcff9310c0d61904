"""Real clients, with no proxy settings, reach an allowed name over TLS and fail on another."""

import base64
import hashlib
import json
import os
import pwd
import shutil
import signal
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from host import eventually
from lab import ALLOWED, OTHER, Visitor, told

pytestmark = pytest.mark.network

# Each prints "hello" if it got what it wanted from $HOST.
CLIENTS = {
    "curl": "curl -fsS https://$HOST/hello",
    "requests": "python3 -c "
    """ "import requests; print(requests.get('https://$HOST/hello').text)" """,
    "node": """node -e "fetch('https://$HOST/hello').then(r => r.text()).then(console.log)" """,
    "pip": "python3 -m pip install -q --retries 0 --disable-pip-version-check --target lib"
    " --index-url https://$HOST/simple greeting && cd lib && python3 -m greeting",
    "npm": "npm install --loglevel error --no-audit --no-update-notifier --fetch-retries 0"
    " --globalconfig /dev/null --registry https://$HOST/npm greeting >&2"
    " && node node_modules/greeting",
    "git": "git clone -q https://$HOST/greeting.git && cat greeting/text",
    "psql": "PGSSLMODE=verify-full "
    """psql -h $HOST -U lab postgres -Atc "select 'hello'" """,
}


@pytest.fixture(scope="module")
def pip(shared_lab):
    project = shared_lab.folder / "www/simple/greeting"
    project.mkdir(parents=True)
    with zipfile.ZipFile(project / "greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('hello')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"greeting-1.dist-info/{name}", text)


@pytest.fixture(scope="module")
def npm(shared_lab, tmp_path_factory):
    source, registry = tmp_path_factory.mktemp("npm"), shared_lab.folder / "www/npm"
    registry.mkdir()
    manifest = {"name": "greeting", "version": "1.0.0"}
    (source / "package.json").write_text(json.dumps(manifest))
    (source / "index.js").write_text("console.log('hello')")
    with tarfile.open(registry / "greeting.tgz", "w:gz") as archive:
        archive.add(source, "package")
    digest = base64.b64encode(hashlib.sha512((registry / "greeting.tgz").read_bytes()).digest())
    manifest["dist"] = {
        "tarball": f"https://{ALLOWED}/npm/greeting.tgz",
        "integrity": f"sha512-{digest.decode()}",
    }
    listing = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}}
    (registry / "greeting").write_text(json.dumps({**listing, "versions": {"1.0.0": manifest}}))


@pytest.fixture(scope="module")
def git(shared_lab, tmp_path_factory):
    source = tmp_path_factory.mktemp("git")
    script = """
        git init -q && echo hello >text && git add text
        git -c user.name=lab -c user.email=lab@lab.test commit -qm Greet && git update-server-info
    """
    subprocess.run(["sh", "-ec", script], cwd=source, env={"PATH": os.defpath}, check=True)
    shutil.copytree(source / ".git", shared_lab.folder / "www/greeting.git")


@pytest.fixture(scope="module")
def psql(shared_lab):
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=None)
    if not programs:
        pytest.skip("needs PostgreSQL")
    # The server refuses to run as root.
    user = pwd.getpwuid(os.geteuid() or pwd.getpwnam("nobody").pw_uid)
    home = shared_lab.folder / "postgres"
    home.mkdir()
    for path in (home, shutil.copy(shared_lab.folder / "server.key", home)):
        os.chown(path, user.pw_uid, user.pw_gid)
    how = {"cwd": home, "env": {}, **Visitor(user.pw_uid, user.pw_gid, shared_lab).popen_options()}
    subprocess.run([programs.with_name("initdb"), "-NU", "lab", "data"], check=True, **how)
    (home / "data/pg_hba.conf").write_text("hostssl all all all trust\n")
    options = [
        *("-D", "data", "-h", "*", "-k", "", "--ssl=on", f"--ssl_key_file={home}/server.key"),
        f"--ssl_cert_file={shared_lab.folder}/server.pem",
    ]
    ready = [programs.with_name("pg_isready"), "-qh", "localhost"]
    with subprocess.Popen([programs, *options], **how) as server:
        try:
            assert eventually(lambda: subprocess.call(ready, **how) == 0)
            yield
        finally:
            server.send_signal(signal.SIGQUIT)


@pytest.mark.parametrize(
    "client", [pytest.param(it, marks=[pytest.mark.slow] if it == "psql" else []) for it in CLIENTS]
)
def test_a_client_reaches_the_allowed_name_and_no_other(online, lab, request, client):
    if client in ("pip", "npm", "git", "psql"):
        request.getfixturevalue(client)
    port = ":5432" if client == "psql" else ""
    tools = ("--toolchain", "node") if client in ("node", "npm") else ()

    def visit(host, allowed):
        options = ("--allow-net", allowed + port, "--env", f"HOST={host}", *tools)
        path = {"PATH": f"{os.defpath}:{Path(shutil.which('node') or '/').parent}"}
        return online.sh(CLIENTS[client], *options, env=path)

    assert visit(ALLOWED, allowed=ALLOWED).out == "hello"

    lab.forget()
    refused = visit(ALLOWED, allowed=OTHER)
    assert refused.code not in (0, 125), refused
    assert "hello" not in refused.stdout
    assert told(refused, f"--allow-net {ALLOWED}"), refused
    assert lab.seen("query") + lab.seen("request") == []
