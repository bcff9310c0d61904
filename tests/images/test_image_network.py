"""The network in an image: names, the allowlist, and the caller's certificates."""

import shutil

import pytest

import images
from lab import ALLOWED, CURL, HELLO_URL, OTHER, told
from live import started

pytestmark = pytest.mark.network

ALLOW = ("--allow-net", ALLOWED)


def fetch(host):
    return f"wget -qO- http://{host}/hello"


@pytest.mark.parametrize("user", ["root", "app"])
def test_every_user_reaches_the_allowed_host_and_no_other(visitor, lab, busybox, user):
    script = f"{fetch(ALLOWED)}; {fetch(OTHER)}"
    result = visitor.sh(script, "--image", busybox, "--user", user, *ALLOW)
    assert (result.code, result.stdout) == (1, "hello")
    assert told(result, f"--allow-net {OTHER}")
    assert lab.seen("request") == [f"{ALLOWED}/hello"]


def test_a_server_inside_keeps_its_port_beside_a_later_grant(visitor, busybox):
    with started(visitor, "--image", busybox) as box:
        assert box.sh("echo own >/var/hello; httpd -h /var", "--user", "root").code == 0
        assert box.sh(fetch(ALLOWED)).code == 1
        assert visitor.call("grant", box.id, *ALLOW).code == 0
        assert box.sh(f"{fetch('127.0.0.1')}; {fetch(ALLOWED)}").out == "own\nhello"
        assert visitor.call("revoke", box.id, "--host", ALLOWED).code == 0
        assert box.sh(fetch(ALLOWED)).code == 1


def test_a_grant_names_the_ports_that_it_needs_and_works_once_they_are_free(visitor, busybox):
    with started(visitor, "--image", busybox) as box:
        assert box.sh("httpd -p 53").code == 0
        visitor.call("grant", box.id, *ALLOW).assert_refused("53")
        assert box.sh("killall httpd; while pidof httpd; do sleep 0.1; done").code == 0
        assert visitor.call("grant", box.id, *ALLOW).code == 0
        assert box.sh(fetch(ALLOWED)).out == "hello"


def test_certificates_come_in_beside_the_root_and_yield_to_the_images_own(visitor, lab):
    image = images.layout(visitor.folder / "image", [images.busybox_layer()], Env=["PIP_CERT=/its"])
    env = dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT"], str(lab.authority))
    script = 'echo $SSL_CERT_FILE $PIP_CERT; ls -d /etc/hutch; cat "$SSL_CERT_FILE"'
    places, text = visitor.sh(script, "--image", image, *ALLOW, env=env).stdout.split("\n", 1)
    assert places == "/.hutch/certificates/0 /its"
    assert text == lab.authority.read_text()


@pytest.mark.slow
@pytest.mark.ordinary
def test_apt_installs_by_name_and_trusts_the_callers_authority(visitor, lab, debian):
    served = lab.folder / "www/debian"
    served.mkdir(exist_ok=True)
    for file in (mirror := images.debian() / "mirror") / "Packages", *mirror.glob("hello_*"):
        shutil.copy(file, served)
    update = (
        f"echo deb [trusted=yes] $1://{ALLOWED}/debian ./ >/etc/apt/sources.list; "
        "apt-get -qq -o Acquire::Retries=0 --error-on=any update"
    )
    run = "--image", debian, *ALLOW, "--", "sh", "-ec"
    wary = visitor.run(*run, f"{update}; set -- https; {update}", "sh", "http")
    assert (wary.code, wary.stderr.count("Failed to fetch https")) == (100, 1), wary
    assert f"{ALLOWED}/debian/./Packages" in lab.seen("request")
    script = f"{update}; apt-get -qq install hello >&2; hello; {' '.join(CURL)} {HELLO_URL}"
    trust = {"SSL_CERT_FILE": str(lab.authority)}
    assert visitor.run(*run, script, "sh", "https", env=trust).out == "Hello, world!\nhello"
