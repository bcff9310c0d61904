"""A policy on the real OPA's server, which is also the oracle for the embedded engine."""

import json
import os
import signal
import subprocess
from collections import Counter

import pytest

import opa
from harness import PYTHON
from live import started
from opa import URL, serving, tried

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(not opa.PROGRAM, reason="needs opa; run tests/install-opa"),
]

HEAD = "package agent.sandbox\nimport rego.v1\n"
PATHS = (
    *("/data/agent/a.csv", "/data/agent/é 😀/b", "/data/agent", "/data/agents/a", "/data/other"),
    *("/p/.github/workflows/ci.yml", "/p/.github/workflows.md", "/p/.gitlab-ci.yml", "/p/TLS.Key"),
    *("/p/Cargo.toml", "/p/my-package.json", "/p/.github/workflows/package.json", '/p/"\n\\'),
)
HOSTS = ("pypi.org", "a.crates.io", "evilpypi.org", "pastebin.com", "x.transfer.sh", "::1")
COMMANDS = (
    *(["ls"], ["/usr/bin/sudo", "ssh"], ["git", "push"], ["git", "status"], ["echo", "", "sshd"]),
    *(["sh", "-c", "make&&git push"], ["sh", "-c", "git push;(nc\tx)"], ["sh", "-c", "a\u2003nc"]),
)
CELLS = (
    *("1 + 1", "import subprocess", "os.system('x')", "my_subprocess", "ésubprocess", ""),
    *("if a:\n  b = !ls", "%%bash\nls", "(a\n != b)"),
)
REQUESTS = [
    *(
        {"action": action, "path": path}
        for action in ("read_file", "apply_change")
        for path in PATHS
    ),
    *({"action": "grant", "path": "/p", "access": access} for access in ("rw", "cow")),
    *({"action": "connect", "host": host, "port": port} for host in HOSTS for port in (22, 443)),
    *({"action": "run_command", "argv": argv} for argv in COMMANDS),
    *({"action": "run_code", "code": code} for code in CELLS),
]
INPUTS = [
    {**request, "risk": risk, "sandbox": {"id": "0123456789ab", "name": None, "labels": labels}}
    for request in REQUESTS
    for risk, labels in [("low", {}), ("medium", {}), ("medium", {"trust": "high"}), ("high", {})]
]
# It shares no code with hutch's client, nor with its reading of an answer.
ASK_DIRECTLY = f"""
import http.client, json, sys
server = http.client.HTTPConnection("127.0.0.1", {opa.PORT})
for request in json.load(sys.stdin):
    server.request("POST", "/v1/data/agent/sandbox", json.dumps({{"input": request}}).encode())
    print(json.dumps(json.load(server.getresponse())["result"]))
"""


@pytest.fixture
def network(hutch):
    with opa.loopback_only(hutch.folder) as network:
        yield network


@pytest.fixture
def near(hutch, network):
    """`hutch`, called where the server is."""
    return network.admit(hutch, trusting=False)


def untimed(results):
    return [{key: value for key, value in it.items() if key != "wall_ms"} for it in results]


def opas_own(near, inputs):
    def read(document):
        allow, ask, deny = (document.get(rule) for rule in ("allow", "ask", "deny"))
        holds = {"allow": allow in (True, [True]), "ask": bool(ask), "deny": bool(deny)}
        return {**holds, "reasons": sorted(deny or ask or []), "error": None}

    printed = near.outside(PYTHON, "-ISc", ASK_DIRECTLY, input=json.dumps(inputs)).out
    return [read(json.loads(line)) for line in printed.splitlines()]


def test_the_embedded_engine_agrees_with_opa_on_the_examples(near, network):
    assert len({json.dumps(it) for it in INPUTS}) >= 200
    verdicts = Counter()
    for policy in opa.EXAMPLES:
        with serving(network, *opa.syntax_of(policy), policy):
            expected = opas_own(near, INPUTS)
            assert untimed(tried(near, policy, INPUTS)) == expected, policy
            assert untimed(tried(near, URL, INPUTS)) == expected, policy
        found = [next(filter(it.get, ("deny", "ask", "allow")), "none") for it in expected]
        assert len(set(found)) > 1, policy
        verdicts.update(found)
    assert min(verdicts[verdict] for verdict in ("deny", "ask", "allow", "none")) >= 20


def test_patterns_mean_what_they_mean_to_opa(near, network):
    patterns = [r"^\w+@\w+\.\w{2,20}$", r"\d", r"^\S+\s\D", r"[^\W\d]$", r"\bb", r"\<a\>", r"\\d"]
    patterns += ["[a&&b]", "[[a]", "[]a]$", "^[^]a]", "[[:upper:]~~]", "(?i)^É|A@", r"\p{Greek}"]
    texts = [
        "a@b.org",
        "é@b.org",
        "٣",
        "7",
        "a b",
        "a\xa0b",
        "éb",
        "<a>",
        "&",
        "[",
        "]",
        "λ",
        r"\d",
    ]
    inputs = [{"code": pattern, "path": text} for pattern in patterns for text in texts]
    policy = near.write("p.rego", f"{HEAD}allow if regex.match(input.code, input.path)")
    with serving(network, policy):
        assert untimed(tried(near, policy, inputs)) == opas_own(near, inputs)


def test_a_sandbox_is_refused_while_its_server_is_down(near, network):
    data = near.mkdir("data")
    near.write("data/open", "open\n")
    near.write("data/shut", "shut\n")
    policy = near.write("p.rego", f'{HEAD}allow if input.path == "{data}/open"')
    reader = "echo ready; while read name; do cat data/$name 2>/dev/null || echo refused; done"
    options = ("--policy", URL, "--ro", data, "--cwd", near.folder)

    with serving(network, policy) as server, near.running(reader, *options) as run:

        def read(name):
            print(name, file=run.stdin, flush=True)
            return run.stdout.readline().strip()

        assert [read("open"), read("shut")] == ["open", "refused"]
        server.kill()
        server.wait()
        assert read("open") == "refused"
        with serving(network, policy):
            assert [read("open"), read("shut")] == ["open", "refused"]
        _, errors = run.communicate("")
    assert "cannot reach the server: connection refused" in errors


def test_a_server_that_hangs_is_a_refusal(near, network):
    policy = near.write("p.rego", f"{HEAD}allow := true")
    with serving(network, policy) as server, started(near, "--policy", URL) as box:
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        refused = box.exec("/bin/echo", "ran")
        assert (refused.code, refused.stdout) == (126, "")
        assert refused.messages("no answer within 2s")
        server.send_signal(signal.SIGCONT)
        assert box.exec("/bin/echo", "ran").out == "ran"


def test_a_url_names_the_server_or_a_package_and_one_connection_serves(near, network):
    rules = "allow := true\ndeny if to_number(input.path)"
    other = near.write("other.rego", "package team.b\nask := true")
    with serving(network, near.write("p.rego", HEAD + rules), other):
        assert all(result["allow"] for result in tried(near, URL, [{}] * 20))
        assert len(opa.sockets(network)) <= 3, "the listener, and the ends of one connection"
        for path in ("/", "/v1/data", "/v1/data/agent/sandbox/"):
            assert tried(near, URL + path, [{}])[0]["allow"]
        assert tried(near, f"{URL}/v1/data/team/b", [{}])[0]["ask"]
        for path, request, why in [
            ("/v1/data/team/c", {}, "/v1/data/team/c is undefined"),
            ("/v1/data/agent/sandbox/allow", {}, "names a rule"),
            ("/elsewhere", {}, "404"),
            ("", {"path": "text"}, "to_number"),
        ]:
            assert why in tried(near, URL + path, [request])[0]["error"]


@pytest.mark.parametrize(
    "url",
    [
        *("ftp://s3cret@127.0.0.1", "http://s3cret@", "http://s3cret@127.0.0.1:99999"),
        *("http://127.0.0.1/?token=s3cret", "http://s3cret%0a@127.0.0.1", "http://s3cret@a b"),
    ],
)
def test_a_bad_url_is_refused_without_its_token(near, url):
    result = near.run("--policy", url, "/bin/true")
    result.assert_refused("policy")
    assert "s3cret" not in str(result)


def test_a_token_goes_over_tls_and_is_never_shown(near, network):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=opa"
    request += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    key, certificate = near.folder / "key.pem", near.folder / "certificate.pem"
    files = ("-keyout", key, "-out", certificate)
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    rules = 'default allow := false\nallow if input.identity == "s3cret/x"'
    guard = near.write("guard.rego", f"package system.authz\n{rules}")
    options = ("--tls-cert-file", certificate, "--tls-private-key-file", key, guard)
    options += ("--authentication=token", "--authorization=basic")
    place, trust = f"127.0.0.1:{opa.PORT}", {"SSL_CERT_FILE": str(certificate)}
    url, log = f"https://:s3cret%2Fx@{place}", near.reports / "audit.jsonl"

    with serving(network, near.write("p.rego", f'{HEAD}deny if "no" in input.argv'), *options):
        assert "certificate" in tried(near, url, [{}])[0]["error"]
        assert "401" in tried(near, f"https://{place}", [{}], env=trust)[0]["error"]
        env = {**trust, "HUTCH_OPA_TOKEN": "s3cret/x"}
        results = [
            near.run("--policy", f"https://{place}", "/usr/bin/env", env=env),
            near.run("--policy", url, "--audit", log, "/usr/bin/env", env=trust),
            near.run("--policy", url, "--dry-run", "/bin/true", env=trust),
            near.run("--policy", url, "--audit", log, "/bin/echo", "no", env=trust),
            near.run("--policy", f"https://s3cret@{place}", "/bin/true", env=trust),
        ]
    assert [result.code == 0 for result in results] == [True, True, True, False, False]
    assert place in log.read_text()
    assert "s3cret" not in f"{results}{log.read_text()}"
