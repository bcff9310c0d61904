"""Only what the allowlist names gets out, and a refusal says how to allow it."""

import json
import os

import pytest

import lab_servers as servers
from harness import PYTHON
from lab import ALLOWED, CURL, HELLO_URL, OTHER, told
from live import started
from sdk import run_script

pytestmark = pytest.mark.network

PROXY = f"http://me:p%40ss@proxy.test:{servers.PROXY_PORT}"


def fetch(hutch, url, *options, curl=(), **how):
    return hutch.run(*options, "--", *CURL, *curl, url, **how)


def assert_stopped(result, *texts):
    """The program ran and failed, and hutch's message holds each of the given texts."""
    assert (result.code not in (0, 125), result.stdout) == (True, ""), result
    for text in texts:
        assert told(result, text), result


@pytest.mark.guest
def test_an_allowed_name_works_over_tls_and_another_is_not_even_looked_up(online, lab):
    curl = " ".join(CURL)
    script = f"{curl} {HELLO_URL} && ! {curl} https://{OTHER}/hello"
    result = online.sh(script, "--allow-net", ALLOWED)
    assert result.out == "hello"
    assert told(result, f"--allow-net {OTHER}"), result
    assert set(lab.seen("query")) == {ALLOWED}
    assert lab.seen("request") == [f"{ALLOWED}/hello"]


@pytest.mark.parametrize(
    ("rule", "url"),
    [
        ("ALLOWED.Test.", "https://allowed.test"),
        ("allowed.test", "http://Allowed.TEST."),
        ("allowed.test:8080", "http://allowed.test:8080"),
        ("*.allowed.test", "https://www.allowed.test"),
        ("*", "https://other.test"),
        ("Bücher.test", "https://xn--bcher-kva.test"),
        ("six.test", "https://six.test"),
        ("in-hosts-file.test", "https://in-hosts-file.test"),
        (servers.ALLOWED_ADDRESS, f"http://{servers.ALLOWED_ADDRESS}"),
        ("10.9.0.0/16", f"http://{servers.PRIVATE_ADDRESS}"),
        (f"[{servers.IPV6_ADDRESS}]", f"http://[{servers.IPV6_ADDRESS}]"),
        ("localhost:8080", "http://localhost:8080"),
    ],
)
def test_a_rule_opens_its_host(online, rule, url):
    assert fetch(online, f"{url}/hello", "--allow-net", rule).out == "hello"


@pytest.mark.parametrize(
    ("rule", "url"),
    [
        ("allowed.test", "http://allowed.test:8080"),
        ("allowed.test:8080", "http://allowed.test"),
        ("allowed.test", "http://www.allowed.test"),
        ("*.allowed.test", "http://allowed.test"),
        ("allowed.test", f"http://{servers.ALLOWED_ADDRESS}"),
        ("six.test", f"http://[{servers.IPV6_ADDRESS}]"),
        ("*", f"http://{servers.PRIVATE_ADDRESS}"),
        ("*", "http://localhost"),
        ("localhost:8080", "http://localhost"),
    ],
)
def test_a_rule_opens_nothing_beside_its_host(online, lab, rule, url):
    assert_stopped(fetch(online, f"{url}/hello", "--allow-net", rule))
    assert lab.seen("request") == []
    assert online.outside(*CURL, f"{url}/hello").out == "hello"


def test_a_refused_port_is_named(online):
    result = fetch(online, f"http://{ALLOWED}:8080/hello", "--allow-net", ALLOWED)
    assert_stopped(result, f"--allow-net {ALLOWED}:8080")


@pytest.mark.parametrize("name", ["private.test", "loopback.test"])
def test_a_name_with_a_private_address_needs_allow_private(online, lab, name):
    url, address = f"https://{name}/hello", servers.ZONE[name]
    for elsewhere in ((), ("--allow-private", "192.168.0.0/16")):
        result = fetch(online, url, "--allow-net", name, *elsewhere)
        assert_stopped(result, f"--allow-private {address}")
    assert lab.seen("request") == []
    assert fetch(online, url, "--allow-net", name, "--allow-private", address).out == "hello"


def test_search_domains_are_never_tried(online, lab):
    assert_stopped(fetch(online, "http://gone.test", "--allow-net", "gone.test"), "gone.test")
    assert set(lab.seen("query")) == {"gone.test"}
    online.outside(*CURL, "http://gone.test")
    assert "gone.test.corp.test" in lab.seen("query")


PROBES = f"""
import contextlib, socket
def datagram(host, port):
    question = b"id\\1\\0\\0\\1" + bytes(6) + b"\\5other\\4test\\0\\0\\1\\0\\1"
    socket.socket(type=socket.SOCK_DGRAM).sendto(question, (host, port))
def request(host, port):
    stream = socket.create_connection((host, port))
    stream.sendall(b"GET /hello HTTP/1.0\\r\\n\\r\\n")
    stream.recv(1)
for host in ("{OTHER}", "{servers.OTHER_ADDRESS}", "{ALLOWED}"):
    for probe, port in ((datagram, 53), (datagram, 443), (request, 80)):
        with contextlib.suppress(OSError):
            probe(host, port)
"""


def test_an_unlisted_host_sees_no_packet_and_no_host_sees_udp(online, lab):
    if os.geteuid():
        pytest.skip("needs root, to count packets")
    rules = f"""
        flush ruleset
        table ip lab {{
            chain out {{
                type filter hook output priority 0
                ip daddr {servers.OTHER_ADDRESS} counter
                ip daddr {servers.ALLOWED_ADDRESS} meta l4proto udp counter
            }}
        }}
    """
    lab.run("nft", rules)

    def packets():
        entries = json.loads(lab.run("nft", "--json", "list", "ruleset"))["nftables"]
        return [it["rule"]["expr"][-1]["counter"]["packets"] for it in entries if "rule" in it]

    assert online.python(PROBES, "--allow-net", ALLOWED).out == ""
    assert len(lab.seen("request")) == 1
    assert packets() == [0, 0]
    assert set(lab.seen("query")) == {ALLOWED}

    assert online.outside(PYTHON, "-c", PROBES).out == ""
    assert all(packets())
    assert OTHER in lab.seen("query")


@pytest.mark.parametrize(
    ("url", "curl"),
    [
        ("https://neighbour.test/hello", ("--connect-to", f"::{ALLOWED}:")),
        (f"http://{ALLOWED}/hello", ("--header", "Host: neighbour.test")),
    ],
    ids=["tls", "http"],
)
def test_a_neighbour_on_the_same_address_is_refused(online, lab, url, curl):
    assert_stopped(fetch(online, url, "--allow-net", ALLOWED, curl=curl), "neighbour.test")
    assert lab.seen("request") == []
    assert online.outside(*CURL, *curl, url).out == "hello"


def test_the_hosts_proxy_is_used_and_stays_unseen(online, lab):
    script = f"{' '.join(CURL)} https://behind-proxy.test/hello {HELLO_URL}; cat /proc/*/environ"
    options = ("--allow-net", "behind-proxy.test", "--allow-net", ALLOWED)
    output = online.sh(script, *options, env={"HTTPS_PROXY": PROXY, "NO_PROXY": ALLOWED}).stdout
    assert output.startswith("hellohello")
    assert "PATH=" in output
    assert "_PROXY" not in output.upper()
    assert lab.seen("tunnel") == ["behind-proxy.test:443"]


def test_the_allowlist_holds_behind_a_proxy(online, lab):
    result = fetch(online, HELLO_URL, "--allow-net", OTHER, env={"HTTPS_PROXY": PROXY})
    assert_stopped(result, f"--allow-net {ALLOWED}")
    assert lab.seen("tunnel") == []


@pytest.mark.parametrize("proxy", [PROXY.replace("p%40ss", "s3cret"), "socks5://proxy.test"])
def test_a_proxy_that_fails_is_named_and_not_bypassed(online, lab, proxy):
    result = fetch(online, HELLO_URL, "--allow-net", ALLOWED, env={"HTTPS_PROXY": proxy})
    assert_stopped(result, "HTTPS_PROXY")
    assert "s3cret" not in result.stderr
    assert lab.seen("request") == []


def test_a_config_file_allows_hosts(online):
    text = 'allow_net = ["private.test"]\nallow_private = ["10.0.0.0/8"]\n'
    config = online.write("hutch.toml", text)
    assert fetch(online, "https://private.test/hello", "--config", config).out == "hello"


def test_a_live_sandbox_keeps_its_allowlist(online):
    with started(online, "--allow-net", ALLOWED) as box:
        assert box.exec(*CURL, HELLO_URL).out == "hello"
        assert_stopped(box.exec(*CURL, f"https://{OTHER}/hello"), f"--allow-net {OTHER}")
        assert box.exec(*CURL, HELLO_URL).out == "hello"


def test_the_sdk_takes_an_allowlist(online):
    script = f"""
        with Sandbox(allow_net=["{ALLOWED}"]) as box:
            for host in ("{ALLOWED}", "{OTHER}"):
                print(repr(box.run(f"curl -fs https://{{host}}/hello").stdout))
    """
    assert run_script(online, script).out.split() == ["'hello'", "''"]
