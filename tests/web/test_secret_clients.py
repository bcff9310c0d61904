"""Real clients log in with a placeholder and no setting, and the key is nowhere inside."""

import base64
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import host
from api_server import KEY, PLAIN_PORT, TLS_PORT
from lab import ALLOWED, API, CURL, OTHER, told
from lab_servers import ALLOWED_ADDRESS, PROXY_PORT
from wheels import add_wheel

pytestmark = pytest.mark.network

SECRET = ("--secret", f"KEY@{API}")
GET = " ".join(CURL)
HELLO = f"https://{API}/private/hello"
BEARER = '-H "Authorization: Bearer $KEY"'
# Each prints "hello" if it was let in.
CLIENTS = {
    "curl": f"{GET} {BEARER} {HELLO}",
    "curl-basic": f'{GET} --user "me:$KEY" {HELLO}',
    "curl-query": f'{GET} "{HELLO}?key=$KEY"',
    "curl-http2": f"{GET} --http2 {BEARER} {HELLO}",
    "requests": f"""python3 -c "import requests
print(requests.get('{HELLO}', headers={{'X-Api-Key': '$KEY'}}).text)" """,
    "strict-python": f"""python3 -c "import ssl, urllib.request
tls = ssl.create_default_context(); tls.verify_flags |= ssl.VERIFY_X509_STRICT
print(urllib.request.urlopen('{HELLO}?key=$KEY', context=tls).read().decode())" """,
    "node": f"""node -e "fetch('{HELLO}', {{headers: {{authorization: 'Bearer $KEY'}}}})
.then(it => it.text()).then(console.log)" """,
    "pip": "python3 -m pip install -q --no-input --retries 0 --disable-pip-version-check"
    f" --target lib --index-url https://me:$KEY@{API}/private/simple greeting && echo hello",
    "git": f"git clone -q https://me:$KEY@{API}/git/pushed.git && cd pushed"
    " && git -c user.name=me -c user.email=me@lab.test commit -q --allow-empty -m More"
    " && git push -q origin HEAD && echo hello",
}
# Prints every file but the system's programs, and all that /proc gives of each process.
EVERYTHING = """
import contextlib, glob, os, sys
def show(path, start=0, size=-1):
    with contextlib.suppress(OSError, ValueError, OverflowError), open(path, "rb", 0) as file:
        file.seek(start)
        sys.stdout.buffer.write(file.read(size))
for folder, folders, files in os.walk("/"):
    if folder == "/":
        folders[:] = {*folders} - {"usr", "opt", "var", "proc", "sys", "dev"}
    for path in (os.path.join(folder, it) for it in files):
        if not os.path.islink(path) and os.path.isfile(path):
            show(path)
for process in glob.glob("/proc/[0-9]*"):
    for name in "environ", "cmdline":
        show(f"{process}/{name}")
    with contextlib.suppress(OSError):
        for line in open(f"{process}/maps").readlines():
            start, end = (int(it, 16) for it in line.split()[0].split("-"))
            if " rw" in line:
                show(f"{process}/mem", start, end - start)
"""


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_logs_in_with_the_placeholder(keyed, lab, client):
    if client == "pip":
        project = lab.folder / "www/private/simple/greeting"
        project.mkdir(parents=True, exist_ok=True)
        shutil.copy(add_wheel(keyed, "greeting", 1), project)
    if client == "git":
        subprocess.run(["git", "init", "-q", "--bare", lab.folder / "www/pushed.git"], check=True)
    tools = ("--toolchain", "node") if client == "node" else ()
    path = {"PATH": f"{os.defpath}:{Path(shutil.which('node') or '/').parent}"}
    assert keyed.sh(CLIENTS[client], *SECRET, *tools, env=path).out == "hello"
    assert lab.requests()[-1]["key"] == KEY

    wrong = keyed.sh(CLIENTS[client], *SECRET, *tools, env={**path, "KEY": "another-key"})
    assert "hello" not in wrong.stdout.split()


@pytest.mark.guest
def test_another_allowed_host_gets_only_the_placeholder(keyed, lab):
    others = [f"{OTHER}:{TLS_PORT}", f"neighbour.test:{TLS_PORT}"]
    script = f"echo $KEY; {GET} {BEARER} " + " ".join(f"https://{it}/" for it in [API, *others])
    result = keyed.sh(script, *SECRET, *(f"--allow-net={it}" for it in others))
    placeholder = result.out.split()[0]
    assert (placeholder[:3], len(placeholder)) == ("sk-", len(KEY))
    assert [it["key"] for it in lab.requests()] == [KEY, placeholder, placeholder]


def test_tls_is_only_read_for_the_secrets_hosts_and_each_sandbox_has_its_own_authority(keyed):
    script = f"""for host in {API} {OTHER}:443; do
        openssl s_client -verify_return_error -connect $host </dev/null 2>/dev/null | grep ^issuer
    done; ! grep -r PRIVATE /.hutch && head -3 $SSL_CERT_FILE"""
    first, second = (keyed.sh(script, *SECRET, "--allow-net", OTHER).out.split("\n") for _ in "12")
    assert ["hutch" in it for it in first[:2]] == [True, False]
    assert first[2:] != second[2:]


def test_nothing_that_the_sandbox_can_read_holds_the_key(keyed):
    def search(*options):
        script = f"""{GET} --user "me:$KEY" {HELLO} https://{API}/echo/request >~/replies
            python3 -ISc "$0" """
        own = ("--seccomp=debug", "--rw=.", "--audit=log", "--audit-files")
        result = keyed.run(*options, *own, "sh", "-c", script, EVERYTHING)
        assert "Authorization: Basic" in result.out
        seen = (
            result.stdout + result.stderr + str(result.report) + (keyed.folder / "log").read_text()
        )
        return [it in seen for it in (KEY[3:], base64.b64encode(f"me:{KEY}".encode()).decode()[8:])]

    keyed.write("box.toml", f'secret = [{{name = "KEY", hosts = "{API}", value = "{KEY}"}}]')
    assert search("--config=box.toml") == [False, False]
    keyed.write("key.txt", f"\ufeff{KEY}\r\n")
    keyed.write("box.toml", f'secret = [{{name = "KEY", hosts = ["{API}"], file = "key.txt"}}]')
    assert search("--config=box.toml") == [False, False]
    (keyed.folder / "key.txt").unlink()
    assert search(*SECRET) == [False, False]
    assert search("--env=KEY", f"--allow-net={API}") == [True, True]


def test_a_body_keeps_the_placeholder(keyed, lab):
    placeholder = keyed.sh(f'{GET} {BEARER} -o /dev/null -d "$KEY" {HELLO}; echo $KEY', *SECRET).out
    assert [(it["key"], it["body"]) for it in lab.requests()] == [(KEY, placeholder)]


def test_a_key_only_goes_over_verified_tls_or_to_the_hosts_loopback(keyed, hutch, lab):
    def ask(caller, place, url):
        return caller.sh(f"curl -s {BEARER} {url}/private/hello", "--secret", f"KEY@{place}")

    plain, local = f"{ALLOWED}:{PLAIN_PORT}", f"localhost:{PLAIN_PORT}"
    assert "without TLS" in ask(keyed, plain, f"http://{plain}").out
    doubting = lab.admit(hutch, trusting=False).with_variables(KEY=KEY)
    unknown = ask(doubting, API, f"https://{API}")
    assert "could not be verified" in unknown.out
    assert told(unknown, "SSL_CERT_FILE")
    unnamed = f"{ALLOWED_ADDRESS}:{TLS_PORT}"
    assert "could not be verified" in ask(keyed, unnamed, f"https://{unnamed}").out
    assert lab.requests() == []
    assert ask(keyed, local, f"http://127.0.0.1:{PLAIN_PORT}").out == "hello"


def test_a_secret_works_behind_a_company_proxy(keyed, lab):
    place = f"behind-proxy.test:{TLS_PORT}"
    env = {"https_proxy": f"http://me:p%40ss@proxy.test:{PROXY_PORT}"}
    script = f"{GET} {BEARER} https://{place}/private/hello"
    assert keyed.sh(script, "--secret", f"KEY@{place}", env=env).out == "hello"
    assert lab.seen("tunnel") == [place]


@pytest.mark.parametrize("how", ["--data-binary @file", "-T - <file"])
def test_a_large_upload_arrives_whole(keyed, how):
    data = os.urandom(1 << 20) * 30
    keyed.write("file", data)
    script = f"{GET} {BEARER} https://{API}/upload {how}"
    assert keyed.sh(script, *SECRET, "--ro=.").out == hashlib.sha256(data).hexdigest()


def test_a_request_goes_out_although_its_sender_has_ended(keyed, lab):
    code = f"""
        import http.client, os
        http.client.HTTPSConnection("{API}").request("PUT", "/last", bytes(3_000_000))
        os._exit(0)
    """
    result = keyed.python(code, *SECRET)
    assert (result.code, result.stderr) == (0, "")
    assert host.eventually(lambda: [it["path"] for it in lab.requests()] == ["/last"])


def test_a_client_keeps_its_connection_when_the_host_hangs_up(keyed):
    code = f"""
        import http.client
        client = http.client.HTTPSConnection("{API}")
        for _ in range(3):
            client.request("GET", "/once")
            print(client.getresponse().read().decode())
            other = http.client.HTTPSConnection("{API}")
            other.request("GET", "/hung_up")
            other.getresponse().read()
    """
    assert keyed.python(code, *SECRET).out.split() == ["hello"] * 3


def test_a_client_that_cannot_go_on_is_told_why(keyed):
    only_h2 = f"openssl s_client -alpn h2 -connect {API} </dev/null"
    assert told(keyed.sh(only_h2, *SECRET), "insists on HTTP/2")
    local = f"localhost:{PLAIN_PORT}"
    plain = keyed.run("--secret", f"KEY@{local}", *CURL, "--http2-prior-knowledge", local)
    assert told(plain, "insists on HTTP/2")
    own_trust = keyed.run(*SECRET, *CURL, "--cacert", "/etc/ssl/certs/ca-certificates.crt", HELLO)
    assert told(own_trust, "did not trust hutch's certificate")


@pytest.mark.slow
def test_clients_trust_it_in_an_image_whoever_runs_them(visitor, lab, api, debian):
    script = f"""{GET} {BEARER} {HELLO}; echo
        python3 -c "import urllib.request as it; print(it.urlopen('{HELLO}?key=$KEY').status)"
        /usr/lib/apt/apt-helper -qq download-file https://me:$KEY@{API}/private/hello /tmp/got
        cat /tmp/got"""
    caller = lab.admit(visitor).within("sh", "-c", 'umask 077; exec "$@"', "-")
    for user in "root", "nobody":
        options = ("--image", debian, "--user", user, *SECRET)
        result = caller.sh(script, *options, env={"KEY": KEY})
        assert result.out.split() == ["hello", "200", "hello"]
