"""Plain HTTP behind a real Squid with its stock rules, which give tunnels only to port 443."""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import host
from lab import ALLOWED, CURL, HELLO_URL, OTHER, told
from odd_hosts import installed

PORT = 3129
PROXY = {"http_proxy": f"http://127.0.0.1:{PORT}", "https_proxy": f"http://127.0.0.1:{PORT}"}
QUIET = """
pid_filename none
access_log none
cache_log /dev/null
netdb_filename none
pinger_enable off
shutdown_lifetime 0 seconds
visible_hostname squid.test
"""
SEND = """
import socket, sys
with socket.create_connection((sys.argv[1], 80)) as server:
    server.sendall(sys.argv[2].encode())
    print(server.makefile().read())
"""


@pytest.fixture(scope="module", autouse=True)
def squid(shared_lab):
    program, config = installed("squid"), shared_lab.folder / "squid.conf"
    stock = Path("/etc/squid/squid.conf").read_text()
    config.write_text(re.sub(r"(?m)^http_port .*", f"http_port 127.0.0.1:{PORT}", stock) + QUIET)
    command = (program, "-N", "-n", f"lab{shared_lab.pid}", "-f", config)
    probe = f"import socket; print(socket.socket().connect_ex(('127.0.0.1', {PORT})))"
    with subprocess.Popen(command, preexec_fn=shared_lab.enter) as process:
        try:
            assert host.eventually(lambda: shared_lab.run(sys.executable, "-ISc", probe) == "0\n")
            yield
        finally:
            process.terminate()


def send(online, text, env=PROXY):
    command = ("python3", "-ISc", SEND, ALLOWED, text)
    return online.run("--allow-net", ALLOWED, "--", *command, env=env)


@pytest.mark.parametrize("port", [80, 8080])
def test_plain_http_goes_through(online, port):
    url = f"http://{ALLOWED}:{port}/hello"
    assert "403" in online.outside(*CURL, "--proxytunnel", url, env=PROXY).stderr
    result = online.run("--allow-net", f"{ALLOWED}:{port}", *CURL, "-i", url, url, env=PROXY)
    assert result.out.count("hello") == result.out.count("Via: ") == 2
    assert not result.messages("proxy")


def test_tls_and_long_downloads_go_through(online):
    curl = " ".join(CURL)
    script = f"{curl} {HELLO_URL}; {curl} http://{ALLOWED}/megabytes/8 | wc -c"
    assert online.sh(script, "--allow-net", ALLOWED, env=PROXY).out == f"hello{8 << 20}"


@pytest.mark.parametrize("header", ["Expect:", "Transfer-Encoding: chunked"])
def test_an_upload_arrives_whole(online, header):
    body = bytes(range(256)) * 8000
    file = online.write("body", body)
    upload = (*CURL, "-H", header, "--data-binary", f"@{file}", f"http://{ALLOWED}/digest")
    result = online.run("--ro", file, "--allow-net", ALLOWED, *upload, env=PROXY)
    assert result.out == hashlib.sha256(body).hexdigest()


def test_only_the_first_request_reaches_the_proxy(online, lab):
    first = f"GET /hello HTTP/1.1\r\nHost: {ALLOWED}\r\n\r\n"
    assert send(online, first * 2).out.count("hello") == 1
    assert lab.seen("request") == [f"{ALLOWED}/hello"]
    second = f"GET http://{OTHER}/hello HTTP/1.1\r\nHost: {OTHER}\r\n\r\n"
    assert send(online, first + second).messages("differs from")
    assert f"{OTHER}/hello" not in lab.seen("request")
    assert online.outside(*CURL, f"http://{OTHER}/hello", env=PROXY).out == "hello"


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("TRACE / HTTP/1.1\r\nMax-Forwards: 0\r\n\r\n", "no tunnel"),
        ("POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", "unclear"),
        ("SSH-2.0-client\r\n", "not HTTP"),
    ],
)
def test_what_cannot_be_forwarded_is_refused(online, lab, text, why):
    result = send(online, text)
    assert result.code != 0
    assert told(result, why)
    assert lab.seen("request") == []


@pytest.mark.once
def test_another_protocol_is_told_that_there_is_no_tunnel(online):
    banner = ("bash", "-c", f"cat </dev/tcp/{ALLOWED}/25")
    assert told(online.run("--allow-net", f"{ALLOWED}:25", *banner, env=PROXY), "answered 403")


@pytest.mark.once
def test_the_proxys_error_page_stays_out_if_it_could_quote_a_login(online):
    fetch = ("--allow-net", "gone.test", "curl", "--silent", "http://gone.test/")
    assert "could not be retrieved" in online.run(*fetch, env=PROXY).out
    result = online.run(*fetch, env={"http_proxy": f"http://me:secret@127.0.0.1:{PORT}"})
    assert result.stdout == ""
    assert told(result, "answered 5")


@pytest.mark.parametrize("place", [f"http://{ALLOWED}:8080", f"https://{ALLOWED}"])
def test_spans_go_through(online, lab, place):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": place, "OTEL_LOG_LEVEL": "debug"}
    env["OTEL_EXPORTER_OTLP_CERTIFICATE"] = str(lab.authority)
    assert not online.run("true", env=env | PROXY).messages("not exported")
    assert lab.seen("request") == [f"{place.partition('//')[2]}/v1/traces"]
    # A proxy that is down is not bypassed.
    down = dict.fromkeys(PROXY, "http://127.0.0.1:1") | {"OTEL_EXPORTER_OTLP_TIMEOUT": "200"}
    online.run("true", env=env | down)
    assert len(lab.seen("request")) == 1
