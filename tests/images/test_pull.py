"""A pull from a registry that wants a login, redirects, fails, lies, or is behind a proxy."""

import base64
import gzip
import json
import os
import random
import socket
import threading
from contextlib import suppress

import pytest

from harness import PATIENCE_SECONDS
from images import ARCHITECTURE, OCI, busybox_layer, digest, entry, layer, layout
from registries import LOGIN, PASSWORD, USER, Reply, log_in, make_certificates, stand_in

pytestmark = pytest.mark.once
MANIFEST, INDEX = f"{OCI}.manifest.v1+json", f"{OCI}.index.v1+json"
AT_ONCE = {"retry-after": "0"}


@pytest.fixture(scope="module")
def certificates(public_folder):
    return make_certificates(public_folder / "pull-certificates").parent


@pytest.fixture
def puller(contained, certificates):
    """With an empty store and no logins."""
    store, logins = contained.mkdir("state"), contained.folder / "podman.json"
    trust = f"SSL_CERT_FILE={certificates}/authority.pem"
    return contained.within("env", f"XDG_STATE_HOME={store}", f"REGISTRY_AUTH_FILE={logins}", trust)


@pytest.fixture
def registry(certificates, tmp_path):
    """Holds `manifest`, of three layers, as `name`."""
    with stand_in(certificates) as server:
        noise = random.Random(0).randbytes(50_000)
        layout(tmp_path / "image", [layer([entry(it, noise)]) for it in "abc"])
        server.manifest = server.hold_layout(tmp_path / "image")
        server.name, server.digest = f"{server.host}/team/app", digest(server.content["latest"])
        server.layers = [it["digest"] for it in server.manifest["layers"]]
        yield server


@pytest.fixture
def other(certificates):
    with stand_in(certificates) as server:
        yield server


def pull(hutch, name, *options, **how):
    return hutch.call("image", "pull", *options, name, **how)


def assert_refused(hutch, name, *named, **how):
    result = pull(hutch, name, **how)
    result.assert_refused(*named)
    assert name not in hutch.call("image", "list").out
    assert PASSWORD not in result.stderr
    assert LOGIN not in result.stderr
    return result


def wants_basic(request):
    if request.headers["authorization"] != f"Basic {LOGIN}":
        return Reply(401, headers={"www-authenticate": 'Basic realm="tests"'})
    return None


def wants_token(realm, is_good=lambda token: token == "Bearer good"):
    challenge = {"www-authenticate": f'Bearer realm="{realm}",service="a service"'}
    return lambda it: None if is_good(it.headers["authorization"]) else Reply(401, b"", challenge)


def on_blobs(script, otherwise=lambda _: None):
    return lambda it: otherwise(it) or (script(it) if "/blobs/" in it.path else None)


def in_turn(wanted, *replies):
    """Gives the replies to the first GETs of `wanted`."""
    left = list(replies)
    return lambda it: left.pop(0) if left and it.method == "GET" and wanted in it.path else None


def test_a_second_pull_only_asks_whether_the_tag_has_moved(puller, registry, tmp_path):
    first = pull(puller, registry.name)
    assert first.out == registry.digest
    assert first.stderr == f"hutch: pulling {registry.name}:latest (0.2 MB)\n"
    registry.seen.clear()
    again = pull(puller, registry.name)
    assert (again.out, again.stderr) == (registry.digest, "")
    assert [it.method for it in registry.seen] == ["HEAD"]

    shared = gzip.decompress(registry.content[registry.layers[0]])
    layout(tmp_path / "next", [shared, layer([entry("new")])])
    moved = registry.hold_layout(tmp_path / "next")
    assert pull(puller, registry.name).out == digest(registry.content["latest"]) != registry.digest
    fetched = {it.path.rpartition("/")[2] for it in registry.gets("/blobs/")}
    assert fetched == {moved["config"]["digest"], moved["layers"][1]["digest"]}


def test_layers_come_several_at_once_and_a_repeated_one_once(puller, registry, tmp_path):
    layout(tmp_path / "repeats", [layer([entry(it)]) for it in "abac"])
    layers = {it["digest"] for it in registry.hold_layout(tmp_path / "repeats")["layers"]}
    all_asked = threading.Barrier(3, timeout=PATIENCE_SECONDS)

    def wait_for_the_others(request):
        if request.path.rpartition("/")[2] in layers:
            all_asked.wait()

    registry.script = wait_for_the_others
    assert pull(puller, registry.name).out
    assert len(registry.gets("/blobs/")) == 4


def test_pulls_of_one_image_at_once_all_succeed(puller, registry):
    script = 'for n in 1 2 3 4; do hutch image pull "$0" & done; wait'
    assert puller.outside("sh", "-c", script, registry.name).out.split() == [registry.digest] * 4


def test_a_terminal_gets_a_bar_that_is_taken_away(puller, registry):
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen:
        with open(theirs, "wb") as stderr:
            assert pull(puller, registry.name, stderr=stderr).out == registry.digest
        shown = b""
        with suppress(OSError):
            while piece := screen.read(4096):
                shown += piece
    assert b"[" + b" " * 20 + b"] 0.0 MB" in shown
    assert shown.endswith(b"[" + b"#" * 20 + b"] unpacking\r\x1b[K")


def test_an_index_gives_this_machines_image(puller, registry):
    def of(platform, content):
        os_name, architecture = platform.split("/")
        return registry.hold(content, MANIFEST) | {
            "platform": {"os": os_name, "architecture": architecture}
        }

    others = [of(it, b"{}") for it in ("unknown/unknown", f"windows/{ARCHITECTURE}", "linux/s390x")]
    registry.hold({"schemaVersion": 2, "mediaType": INDEX, "manifests": others}, tag="foreign")
    assert_refused(puller, f"{registry.name}:foreign", f"linux/{ARCHITECTURE}", "linux/s390x")

    manifests = [*others, of(f"linux/{ARCHITECTURE}", registry.content["latest"])]
    index = registry.hold({"schemaVersion": 2, "manifests": manifests}, tag="all")
    for methods in ({"GET"}, {"HEAD"}):
        registry.seen.clear()
        assert pull(puller, f"{registry.name}:all").out == registry.digest
        assert {it.method for it in registry.seen} == methods
    assert pull(puller, f"{registry.name}:no-such-tag@{index['digest']}").out == registry.digest


# Logins


@pytest.mark.parametrize("file", [".docker/config.json", "elsewhere/config.json", "podman.json"])
def test_a_saved_login_is_sent_once_it_is_asked_for(puller, registry, file):
    env = {"DOCKER_CONFIG": str(puller.folder / "elsewhere")} if "elsewhere" in file else {}
    registry.script = wants_basic
    log_in(puller, "another.test", file)
    assert_refused(puller, registry.name, "401", f"docker login {registry.host}", env=env)
    assert not any(it.headers["authorization"] for it in registry.seen)
    log_in(puller, registry.host, file)
    assert pull(puller, registry.name, env=env).out == registry.digest


def test_a_wrong_login_is_named_and_tried_once(puller, registry):
    log_in(puller, registry.host)
    registry.script = lambda _: Reply(401, headers={"www-authenticate": "Basic"})
    assert_refused(puller, registry.name, "401", puller.folder / ".docker/config.json")
    assert len([it for it in registry.seen if it.headers["authorization"]]) == 1


def with_helper(hutch, config, script):
    hutch.write(".docker/config.json", json.dumps(config))
    folder = hutch.write("bin/docker-credential-made-up", f"#!/bin/sh\n{script}\n", 0o755).parent
    return {"PATH": f"{folder}:/usr/bin:/bin"}


@pytest.mark.parametrize("key", ["credsStore", "credHelpers"])
def test_a_credential_helper_is_asked_once_and_only_if_needed(puller, registry, key):
    config = {key: "made-up" if key == "credsStore" else {registry.host: "made-up"}}
    answer = json.dumps({"Username": USER, "Secret": PASSWORD}, ensure_ascii=False)
    env = with_helper(puller, config, f"echo $1 $(cat) >>~/asked; echo '{answer}'")
    registry.script = lambda _: Reply(404)
    assert_refused(puller, registry.name, "404", "check the name", env=env)
    assert not (puller.folder / "asked").exists()
    registry.script = wants_basic
    assert pull(puller, registry.name, env=env).out == registry.digest
    assert (puller.folder / "asked").read_text() == f"get {registry.host}\n"


@pytest.mark.parametrize(
    ("config", "script", "named"),
    [
        ({"credsStore": "made-up"}, "cat; echo credentials not found; exit 1", "docker login"),
        ({"credsStore": "made-up"}, "cat; echo it is locked >&2; exit 1", "it is locked"),
        ({"credsStore": "gone"}, "", "not on PATH"),
        ([[]], "", "not JSON"),
    ],
)
def test_logins_that_cant_be_read_only_stop_a_private_image(
    puller, registry, other, config, script, named
):
    env = with_helper(puller, config, script)
    registry.script = wants_token(other.url)
    other.script = lambda _: Reply(200, {"token": "weak"})
    assert_refused(puller, registry.name, "401", named, env=env)
    other.script = lambda _: Reply(200, {"token": "good"})
    assert pull(puller, registry.name, env=env).out == registry.digest


def test_the_password_buys_a_token_which_is_renewed_when_it_runs_out(puller, registry, other):
    def is_good(token):
        return token == "Bearer 2" or (
            token == "Bearer 1" and not registry.gets(registry.layers[0])
        )

    log_in(puller, f"https://{registry.host}/v2/")
    other.script = lambda it: wants_basic(it) or Reply(200, {"access_token": f"{len(other.seen)}"})
    registry.script = wants_token(f"{other.url}/token?a=b", is_good)
    assert pull(puller, registry.name).out == registry.digest
    fields = {"a": ["b"], "service": ["a service"], "scope": ["repository:team/app:pull"]}
    assert [it.fields for it in other.seen] == [fields] * 2
    assert not any(LOGIN in str(it.headers) for it in registry.seen)


def test_an_identity_token_is_exchanged_as_oauth_has_it(puller, registry, other):
    saved = {"auth": base64.b64encode(b"0000:").decode(), "identitytoken": "a&b"}
    puller.write(".docker/config.json", json.dumps({"auths": {registry.host: saved}}))
    registry.script = wants_token(other.url)
    other.script = lambda _: Reply(200, {"access_token": "good"})
    assert pull(puller, registry.name).out == registry.digest
    [asked] = other.seen
    assert (asked.method, asked.target) == ("POST", "/")
    assert asked.fields["grant_type"] + asked.fields["refresh_token"] == ["refresh_token", "a&b"]


@pytest.mark.parametrize("body", [b"<html>", {"token": ""}, {"token": "a\r\nb: c"}])
def test_a_token_server_that_gives_no_token_is_named(puller, registry, other, body):
    registry.script, other.script = wants_token(other.url), lambda _: Reply(200, body)
    assert_refused(puller, registry.name, "gave no token")


# Redirects, TLS and proxies


def test_a_redirect_keeps_the_login_only_on_the_same_origin(puller, registry, other):
    def redirect(request):
        if "hop" not in request.fields:
            return Reply(302, headers={"location": f"{request.path}?hop=1"})
        return Reply(307, headers={"location": f"{other.url}{request.path}?signed=secret"})

    log_in(puller, registry.host)
    registry.script = on_blobs(redirect, wants_basic)
    assert "signed" not in assert_refused(puller, registry.name, other.url, "404").stderr
    other.content = registry.content
    assert pull(puller, registry.name).out == registry.digest
    assert {it.headers["authorization"] for it in other.seen} == {None}


def test_a_host_that_a_redirect_leads_to_cant_ask_for_the_login(puller, registry, other):
    log_in(puller, registry.host)
    registry.script = lambda it: Reply(307, headers={"location": other.url + it.path})
    other.script = wants_token(f"{other.url}/token")
    assert_refused(puller, registry.name, other.url, "401")
    assert {it.headers["authorization"] for it in other.seen} == {None}
    assert not other.gets("/token")


@pytest.mark.parametrize("way", ["redirect", "token"])
def test_a_registry_with_tls_cant_lead_to_plain_http(puller, registry, way):
    log_in(puller, registry.host)
    with stand_in() as plain:
        redirect = Reply(307, headers={"location": plain.url})
        registry.script = wants_token(plain.url) if way == "token" else lambda _: redirect
        assert_refused(puller, registry.name, plain.url, "not HTTPS")
        assert plain.seen == []


@pytest.mark.parametrize(
    ("location", "named"), [("/again", "more than 10"), ("file:///a", "not an HTTP address")]
)
def test_a_redirect_that_leads_nowhere_is_named(puller, registry, location, named):
    registry.script = lambda _: Reply(302, headers={"location": location})
    assert_refused(puller, registry.name, named)


def test_an_unknown_authority_is_refused_on_loopback_too(puller, registry):
    assert_refused(puller.within("env", "-u", "SSL_CERT_FILE"), registry.name, "SSL_CERT_FILE")
    assert registry.seen == []


def test_only_a_registry_on_loopback_may_speak_plain_http(puller, registry):
    with stand_in() as plain, stand_in() as proxy:
        plain.content, proxy.tunnels = registry.content, {"registry.test:443": plain.server_port}
        env = {"ALL_PROXY": proxy.url}
        assert_refused(puller, "registry.test/app", "does not speak TLS", env=env)
        assert plain.seen == []
        assert pull(puller, f"{plain.host}/app", env=env).out == registry.digest


def test_docker_hub_is_reached_through_the_proxy_with_dockers_login(puller, registry):
    log_in(puller, "https://index.docker.io/v1/")
    registry.script = wants_basic
    with stand_in() as proxy:
        proxy.tunnels = {"registry-1.docker.io:443": registry.server_port}
        env = {"HTTPS_PROXY": f"http://a:b@{proxy.host}"}
        assert pull(puller, "made-up", env=env).out == registry.digest
    assert registry.seen[0].path == "/v2/library/made-up/manifests/latest"
    assert {it.headers["proxy-authorization"] for it in proxy.seen} == {"Basic YTpi"}
    assert not any(LOGIN in str(it.headers) for it in proxy.seen)


def test_a_registry_or_a_proxy_that_is_not_there_is_named(puller):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        assert_refused(puller, f"{host}/app", host, "refused")
        assert_refused(
            puller, "registry.test/app", "proxy in HTTPS_PROXY", env={"HTTPS_PROXY": host}
        )


# Failures


def test_a_failure_that_may_pass_is_tried_again(puller, registry):
    manifest = registry.content["latest"]
    blob = in_turn(registry.layers[1], *(Reply(it, b"", AT_ONCE) for it in (429, 500, 502, 503)))
    registry.script = on_blobs(blob, in_turn("latest", Reply(cut=-1), Reply(200, manifest, cut=9)))
    assert pull(puller, registry.name).out == registry.digest
    assert (len(registry.gets("latest")), len(registry.gets(registry.layers[1]))) == (3, 5)


@pytest.mark.parametrize(
    ("status", "pause", "tries", "named"),
    [(503, "0", 5, "try again"), (429, "21600", 1, "log in"), (404, "0", 1, "check the name")],
)
def test_a_failure_that_lasts_is_told_in_the_registrys_words(
    puller, registry, status, pause, tries, named
):
    words = {"errors": [{"message": "no\x1b[2J" + "!" * 10_000}]}
    refusal = Reply(status, words, {"retry-after": pause})
    registry.script = lambda it: refusal if registry.layers[1] in it.path else None
    told = assert_refused(puller, registry.name, status, registry.layers[1], "[2J!!", named).stderr
    assert "\x1b" not in told
    assert len(told) < 1000
    assert len(registry.gets(registry.layers[1])) == tries


def test_a_pull_that_has_failed_does_not_wait_to_try_its_other_layers_again(puller, registry):
    busy, absent = registry.layers[:2]
    has_asked = threading.Event()

    def answer(request):
        if busy in request.path:
            has_asked.set()
            return Reply(503, headers={"retry-after": "60"})
        return Reply(404) if absent in request.path and has_asked.wait(PATIENCE_SECONDS) else None

    registry.script = answer
    assert_refused(puller, registry.name, absent, "404")
    assert len(registry.gets(busy)) == 1


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_goes_on_where_it_broke(puller, registry, takes_ranges):
    broken = registry.layers[2]
    whole = registry.content[broken]
    rest = [] if takes_ranges else [Reply(200, whole)]
    second = Reply(206, whole[1000:], cut=2000) if takes_ranges else Reply(200, whole, cut=3000)
    registry.script = in_turn(broken, Reply(200, whole, cut=1000), second, *rest)
    assert pull(puller, registry.name).out == registry.digest
    ranges = [it.headers["range"] for it in registry.gets(broken)]
    assert ranges == [None, "bytes=1000-", "bytes=3000-"]


@pytest.mark.parametrize("lie", ["changed", "longer"])
@pytest.mark.parametrize("part", ["config", "layer"])
def test_a_blob_that_is_not_what_its_digest_says_is_not_kept(puller, registry, part, lie):
    name = registry.layers[1] if part == "layer" else registry.manifest["config"]["digest"]
    true = registry.content[name]
    registry.content[name] = true[:-1] + b" " if lie == "changed" else true + bytes(1 << 20)
    assert_refused(puller, registry.name, name)
    registry.content[name] = true
    assert pull(puller, registry.name).out == registry.digest


def test_a_manifest_must_have_the_digest_that_names_it(puller, registry):
    changed = registry.content["latest"] + b" "
    platform = {"platform": {"os": "linux", "architecture": ARCHITECTURE}}
    listed = registry.hold(registry.content["latest"], MANIFEST) | platform
    registry.hold({"schemaVersion": 2, "manifests": [listed]}, tag="index")
    registry.content[registry.digest] = changed
    registry.script = in_turn(
        "latest", Reply(200, changed, {"docker-content-digest": registry.digest})
    )
    for version in (f"@{registry.digest}", ":index", ":latest"):
        assert_refused(puller, registry.name + version, registry.digest)
    assert not registry.gets("/blobs/")


def with_layer(**changes):
    return lambda it: it | {"layers": [it["layers"][0] | changes, *it["layers"][1:]]}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda _: b"<html>", "manifest"),
        (lambda _: b" " * (9 << 20), "8 MiB"),
        (lambda _: {"schemaVersion": 1, "fsLayers": []}, "schema 1"),
        (lambda it: it | {"config": it["config"] | {"mediaType": "text/chart"}}, "text/chart"),
        (lambda it: it | {"layers": it["layers"] * 100}, "127"),
        (with_layer(digest="sha256:../../../escape"), "manifest"),
        (with_layer(digest="sha512:" + "0" * 128), "sha256"),
        (with_layer(size=-1), "manifest"),
        (with_layer(size=1 << 60), "limit"),
        (with_layer(mediaType=f"{OCI}.layer.v1.tar+gzip+encrypted"), "encrypted"),
    ],
)
def test_a_bad_manifest_is_refused_before_any_layer_is_fetched(puller, registry, change, named):
    registry.hold(change(registry.manifest), tag="latest")
    assert_refused(puller, registry.name, named)
    assert not any(registry.gets(it) for it in registry.layers)


def test_a_manifest_cant_send_the_client_to_an_address_of_its_own(puller, registry, other):
    registry.hold(with_layer(urls=[other.url])(registry.manifest), tag="latest")
    assert pull(puller, registry.name).out
    assert other.seen == []


def test_a_run_pulls_what_is_missing_and_then_needs_no_registry(puller, registry, tmp_path):
    layout(tmp_path / "system", [busybox_layer(), layer([entry("note", "pulled")])])
    registry.hold_layout(tmp_path / "system")
    first = puller.sh("cat /note", "--image", registry.name)
    assert first.out == "pulled"
    assert first.messages(f"pulling {registry.name}")
    registry.seen.clear()
    assert puller.sh("cat /note", "--image", f"{registry.name}:latest").out == "pulled"
    assert registry.seen == []


def test_a_quiet_run_shows_no_progress_but_says_why_a_pull_failed(puller, registry, tmp_path):
    layout(tmp_path / "system", [busybox_layer()])
    registry.hold_layout(tmp_path / "system")
    result = puller.sh("echo ran", "--quiet", "--image", registry.name)
    assert (result.out, result.stderr) == ("ran", "")
    puller.sh(":", "--quiet", "--image", f"{registry.name}:absent").assert_refused("404")


def test_a_build_pulls_its_base(puller, registry):
    puller.write("context/Dockerfile", f"FROM {registry.name}\nCOPY Dockerfile /\n")
    assert puller.call("image", "build", "-t", "built", "context").out
    assert all(registry.gets(it) for it in registry.layers)


def test_a_pull_replaces_a_build_of_the_same_name(puller, registry):
    assert pull(puller, registry.name).out == registry.digest
    puller.write("context/Dockerfile", f"FROM {registry.name}\nENV A=1\n")
    assert puller.call("image", "build", "-t", registry.name, "context").out != registry.digest
    assert pull(puller, registry.name).out == registry.digest


def test_a_pulled_image_is_unpacked_for_a_single_user_with_no_registry(puller, registry, tmp_path):
    layout(tmp_path / "system", [busybox_layer()])
    registry.hold_layout(tmp_path / "system")
    assert pull(puller, registry.name).out
    registry.seen.clear()
    assert puller.sh("stat -c %u /home/app", "--single-user", "--image", registry.name).out == "0"
    assert registry.seen == []
