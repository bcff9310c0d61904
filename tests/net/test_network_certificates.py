"""The caller's certificate settings hold inside, and bring nothing but certificates along."""

import pytest

from lab import ALLOWED, CURL, HELLO_URL
from live import started

pytestmark = pytest.mark.network

ALLOW = ("--allow-net", ALLOWED)
FETCH = f"import urllib.request as web; print(web.urlopen('{HELLO_URL}').read().decode())"


@pytest.fixture
def wary(hutch, lab):
    """A caller in the lab who has no certificate settings."""
    return lab.admit(hutch, trusting=False)


def test_without_a_setting_the_authority_is_unknown(wary):
    assert "CERTIFICATE_VERIFY_FAILED" in wary.python(FETCH, *ALLOW).stderr


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_a_key_beside_the_certificate_stays_outside(wary, lab, variable):
    key = (lab.folder / "authority.key").read_text()
    both = wary.write("trust/both.pem", key + lab.authority.read_text(), 0o600)
    wary.write("trust/alone.key", key)
    assert wary.outside("openssl", "rehash", both.parent).code == 0
    env = {variable: str(both if variable == "SSL_CERT_FILE" else both.parent)}
    assert wary.python(FETCH, *ALLOW, env=env).out == "hello"
    shown = wary.sh(f'grep -rh "" "${variable}"', *ALLOW, env=env).out
    assert set(shown.splitlines()) == set(lab.authority.read_text().splitlines())


def test_a_sandbox_that_can_never_connect_gets_no_settings(online):
    assert "CERT" not in online.run("env").out


def test_a_live_sandbox_is_ready_for_a_later_grant(online, lab):
    with started(online) as box:
        assert box.sh('cat "$SSL_CERT_FILE"').stdout == lab.authority.read_text()


def test_env_has_the_last_word(online):
    assert online.sh("echo $PIP_CERT", *ALLOW, "--env", "PIP_CERT=/mine").out == "/mine"


def test_the_systems_own_bundle_keeps_its_path(wary):
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    assert wary.sh("ls $PIP_CERT", *ALLOW, env={"PIP_CERT": bundle}).out == bundle


@pytest.mark.parametrize("path", ["/missing.pem", "/etc/passwd", "/dev/zero"])
def test_a_useless_setting_is_reported(wary, lab, path):
    env = {"PIP_CERT": path, "CURL_CA_BUNDLE": str(lab.authority)}
    result = wary.sh(f"{' '.join(CURL)} {HELLO_URL}; echo $PIP_CERT", *ALLOW, env=env)
    assert result.out == "hello"
    assert result.messages(f"PIP_CERT is not passed on: {path}"), result
