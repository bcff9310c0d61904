"""Pulls from the real docker-registry, of images that skopeo has pushed."""

import base64
import json
import shutil
import ssl
import subprocess
import time

import pytest

from images import busybox_layer, entry, layer, layout
from registries import (
    LOGIN,
    PASSWORD,
    USER,
    Reply,
    docker_registry,
    htpasswd,
    log_in,
    make_certificates,
    push,
    stand_in,
)

pytestmark = pytest.mark.slow
FORMS = {
    "oci": [],
    "docker": ["--format=v2s2"],
    "zstd": ["--dest-compress-format=zstd"],
}


@pytest.fixture(scope="module")
def folder(public_folder):
    if missing := [it for it in ("docker-registry", "skopeo", "htpasswd") if not shutil.which(it)]:
        pytest.skip(f"needs {', '.join(missing)}")
    return make_certificates(public_folder / "registry").parent


@pytest.fixture(scope="module")
def plain(folder):
    """With no TLS and no login. Each other registry here serves the same storage."""
    layers = [busybox_layer(), layer([entry("note", "pulled"), entry("etc/.wh.group")])]
    image = layout(folder / "image", layers)
    with docker_registry(folder / "storage") as host:
        for form, options in FORMS.items():
            # With its own cache, skopeo can't reuse the layers of another form.
            push(image, f"{host}/{form}/app", folder / form, *options)
        yield host


@pytest.fixture(scope="module")
def private(folder, plain):
    with docker_registry(folder / "storage", folder, htpasswd(folder)) as host:
        yield host


@pytest.fixture
def puller(contained, folder):
    """With an empty store."""
    trust = f"SSL_CERT_FILE={folder}/authority.pem"
    return contained.within("env", f"XDG_STATE_HOME={contained.mkdir('state')}", trust)


def assert_runs(hutch, name):
    assert hutch.sh("test ! -e /etc/group && cat /note", "--image", name).out == "pulled"


@pytest.mark.once
@pytest.mark.parametrize(
    ("form", "kind"), [("oci", "tar+gzip"), ("docker", "diff.tar.gzip"), ("zstd", "tar+zstd")]
)
def test_each_form_of_an_image_runs(puller, folder, plain, form, kind):
    digest = puller.call("image", "pull", f"{plain}/{form}/app").out.removeprefix("sha256:")
    [manifest] = folder.glob(f"storage/**/blobs/sha256/*/{digest}/data")
    assert all(it["mediaType"].endswith(kind) for it in json.loads(manifest.read_text())["layers"])
    assert_runs(puller, f"{plain}/{form}/app")


def test_the_login_that_skopeo_saves_opens_a_private_registry(puller, private):
    name = f"{private}/oci/app"
    puller.run("--image", name, "true").assert_refused("401", f"skopeo login {private}")
    puller = puller.within("env", f"XDG_RUNTIME_DIR={puller.mkdir('run')}")
    assert puller.outside("skopeo", "login", "-u", USER, "-p", PASSWORD, private).out
    puller.call("image", "pull", f"{name}:absent").assert_refused("404", "manifest unknown")
    assert puller.call("image", "pull", name).out
    log_in(puller, private, login=base64.b64encode(f"{USER}:wrong".encode()).decode())
    puller.call("image", "pull", name).assert_refused("401", ".docker/config.json")


def signed_token(folder, claims):
    def encoded(part):
        data = part if isinstance(part, bytes) else json.dumps(part).encode()
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    certificate = ssl.PEM_cert_to_DER_cert((folder / "signer.pem").read_text())
    head = {"typ": "JWT", "alg": "RS256", "x5c": [base64.b64encode(certificate).decode()]}
    text = encoded(head) + b"." + encoded(claims)
    sign = ["openssl", "dgst", "-sha256", "-sign", folder / "signer.key"]
    return (text + b"." + encoded(subprocess.check_output(sign, input=text))).decode()


@pytest.mark.once
def test_a_token_opens_what_its_server_grants(puller, folder, plain):
    def grant(request):
        kind, name, actions = request.fields["scope"][0].split(":")
        is_open = name == "oci/app" or request.headers["authorization"] == f"Basic {LOGIN}"
        access = [{"type": kind, "name": name, "actions": [actions] if is_open else []}]
        claims = {"iss": "tests", "aud": request.fields["service"][0], "access": access}
        return Reply(
            200, {"token": signed_token(folder, claims | {"exp": int(time.time()) + 3600})}
        )

    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -keyout signer.key -out signer.pem"
    )
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    with stand_in(folder) as tokens:
        tokens.script = grant
        token = {"realm": tokens.url, "service": "images", "issuer": "tests"}
        auth = {"token": token | {"rootcertbundle": str(folder / "signer.pem")}}
        with docker_registry(folder / "storage", folder, auth) as host:
            assert_runs(puller, f"{host}/oci/app")
            puller.call("image", "pull", f"{host}/docker/app").assert_refused("401", "docker login")
            log_in(puller, host)
            assert_runs(puller, f"{host}/docker/app")
