"""Each request on a connection is judged, counted and logged, however it is spelled."""

import json

import pytest

from api_server import KEY, PLAIN_PORT, TLS_PORT
from audit_log import records
from lab import ALLOWED, API, CURL, OTHER, told
from live import started
from policies import held, policy

pytestmark = [pytest.mark.network, pytest.mark.once]

SECRET = ("--secret", f"KEY@{API}")
RULE = ("--allow-http", f"GET,POST {API}/open/*")
STATUS = "curl -s -o /dev/null -w '%{http_code} '"
# Sends each text on a connection of its own, and prints the statuses of its answers.
SEND = r"""
import contextlib, json, os, re, socket, ssl, sys
host, port = sys.argv[1].split(":")
for text in json.load(sys.stdin):
    server, got = socket.create_connection((host, int(port))), b""
    if port == "8443":
        server = ssl.create_default_context().wrap_socket(server, server_hostname=host)
    server.sendall(text.replace("$KEY", os.environ.get("KEY", "")).encode("latin-1"))
    with contextlib.suppress(OSError):
        while piece := server.recv(65536):
            got += piece
    print(*(it.decode() for it in re.findall(rb"HTTP/1.. (\d+) ", got)) or "-")
"""


def request(line, *headers, host=API, body="", last=True):
    own = [f"Host: {host}", "X-Api-Key: $KEY", *["Connection: close"] * last]
    return "\r\n".join([f"{line} HTTP/1.1", *own, *headers, "", body])


def send(hutch, texts, *options, to=API):
    result = hutch.run(*options, "python3", "-ISc", SEND, to, input=json.dumps(texts))
    return result.stdout.split("\n")[:-1], result


SMUGGLED = request("GET /closed")
CHUNKED, LENGTH = "Transfer-Encoding: chunked", f"Content-Length: {len(SMUGGLED) + 5}"
TRICKS = [
    *(
        (request(f"GET {path}"), "400")
        for path in [
            r"/open/../closed",
            r"/open/%2e%2e/closed",
            r"/open/.%2E/closed",
            r"/open/%252e%252e/closed",
            r"/open/..%2fclosed",
            r"/open/..;/closed",
            r"/open/..\closed",
            r"/open/%c0%ae%c0%ae/closed",
            r"/open/%u002e/x",
            r"/open/a%00",
            r"/open/./a",
            r"/open/%",
            r"*",
        ]
    ),
    *(
        (request(f"GET {path}"), "403")
        for path in [
            "/closed",
            "/open",
            "/opener/a",
            "/OPEN/a",
            "//open/a",
            "/open%2fa",
            "/closed?/open/a",
            "/closed#/open/a",
            "/closed;/open/a",
        ]
    ),
    (request("DELETE /open/a"), "403"),
    (request("get /open/a"), "400"),
    (request("TRACE /open/a"), "400"),
    (request(f"CONNECT {OTHER}:443"), "400"),
    (request(f"GET https://{OTHER}/open/a"), "400"),
    (request(f"GET https://{API}@{OTHER}/open/a"), "400"),
    (request(f"GET https://{API}/closed"), "403"),
    (request("GET /open/a", host="neighbour.test"), "400"),
    (request("GET /open/a", host=f"{ALLOWED}:1"), "400"),
    (request("GET /open/a", host=f"{API}@{OTHER}"), "400"),
    (request("GET /open/a", "Host: neighbour.test"), "400"),
    (request("GET /open/a", "Host : neighbour.test"), "400"),
    (request("GET /open/a", "X: y", " Host: neighbour.test"), "400"),
    (request("GET /open/a", "X-Forwarded-Host: neighbour.test"), "400"),
    (request("POST /open/a", "X-HTTP-Method-Override: DELETE"), "400"),
    (request("GET /open/a", "X_Original_URL: /closed"), "400"),
    (request("POST /open/a?%5Fmethod=DELETE"), "400"),
    (request("POST /open/a", "Content-Length: 0", LENGTH, body=SMUGGLED), "400"),
    (request("POST /open/a", "Content-Length: +0", body=SMUGGLED), "400"),
    (request("POST /open/a", CHUNKED, CHUNKED, body="0\r\n\r\n"), "400"),
    (request("POST /open/a", "Transfer-Encoding: gzip, chunked", body="0\r\n\r\n"), "400"),
    (request("POST /open/a", "Transfer-Encoding: xchunked", body=SMUGGLED), "400"),
    (request("GET /open/a /closed"), "400"),
]


def test_no_tricky_request_reaches_the_host(keyed, lab):
    texts, statuses = zip(*TRICKS, strict=True)
    got, _ = send(keyed, [*texts, request("GET /open/%61")], *SECRET, *RULE)
    assert list(zip(texts, got, strict=False)) == TRICKS
    assert got[len(statuses) :] == ["200"]
    assert [(it["path"], it["key"]) for it in lab.requests()] == [("/open/%61", KEY)]


def test_each_request_of_a_connection_is_judged(keyed, lab):
    first = request("GET /open/a", last=False)
    h2c = request("GET /open/a", "Connection: Upgrade", "Upgrade: h2c", last=False)
    refused = request("PUT /open/a", "Content-Length: 3", body="abc", last=False)
    texts = [first + SMUGGLED, h2c + SMUGGLED, refused + request("GET /open/a")]
    assert send(keyed, texts, *SECRET, *RULE)[0] == ["200 403", "200 403", "403 200"]
    assert [it["path"] for it in lab.requests()] == ["/open/a"] * 3
    assert "h2c" not in str(lab.requests())


def test_a_request_with_chunks_and_a_length_goes_out_with_its_chunks_alone(keyed, lab):
    body = f"0\r\n\r\n{SMUGGLED}"
    orders = (LENGTH, CHUNKED), (CHUNKED, LENGTH)
    texts = [request("POST /open/a", *it, body=body, last=False) for it in orders]
    assert {*send(keyed, texts, *SECRET, *RULE)[0]} <= {"200", "200 403"}
    assert [(it["path"], it["body"]) for it in lab.requests()] == [("/open/a", "")] * 2
    assert LENGTH[-2:] not in [dict(it["headers"]).get("Content-Length") for it in lab.requests()]


def test_a_redirect_passes_no_rule_and_takes_no_key_along(keyed, lab):
    other = f"{OTHER}:{TLS_PORT}"
    follow = f'{STATUS} --location-trusted -H "X-Api-Key: $KEY" https://{API}/redirect?to='
    script = f"{follow}/closed; {follow}https://{other}/%3Fkey=$KEY"
    options = ("--allow-http", f"{API}/redirect", "--allow-net", other)
    assert keyed.sh(script, *SECRET, *options).out == "403 200"
    *_, last = lab.requests()
    assert "key=sk-hutch" in last["path"]
    assert KEY[3:12] not in str(last)


def test_a_refusal_names_the_rule_that_would_allow_it_and_no_option_widens_one(keyed):
    command = ("curl", "-s", "-X", "PUT", f"https://{API}/closed/it's")
    result = keyed.run(*RULE, "--allow-net", API, *command)
    rule = f"PUT {API}/closed/it*"
    assert f"add --allow-http '{rule}'" in result.out
    assert told(result, rule)
    assert keyed.run(*RULE, "--allow-http", rule, *command).out == "hello"


def test_plain_http_to_any_name_has_each_host_checked(keyed, lab):
    host = f"{ALLOWED}:{PLAIN_PORT}"
    code = f"""
        import http.client
        client = http.client.HTTPConnection("{host}")
        for name in "{ALLOWED}", "{ALLOWED}", "neighbour.test":
            client.request("POST", "/", iter([b"GET / HTTP/1.1"]), {{"Host": name}})
            print(client.getresponse().read().decode())
    """
    result = keyed.python(code, "--allow-net", host)
    assert result.stdout.split() == ["hello", "hello"]
    assert told(result, '"neighbour.test" differs')
    assert len(lab.requests()) == 2


def test_a_budget_stops_a_runaway_loop_and_a_rate_says_when_to_come_back(keyed, lab):
    loop = f"while {' '.join(CURL)} https://{API}/open/[1-2]; do :; done"
    result = keyed.sh(loop, *RULE, "--max-requests=5")
    assert told(result, "--max-requests 5")
    assert len(lab.requests()) == 5
    replies = keyed.run(*SECRET, "--max-requests=1/1h", "curl", "-si", f"https://{API}/[1-2]").out
    assert "HTTP/1.1 429" in replies
    assert "Retry-After: 3" in replies


def test_a_policy_narrows_requests_and_the_log_has_each(keyed):
    rules = policy(
        keyed,
        'allow if input.action == "connect"',
        'deny if { input.action == "http_request"; input.method == "DELETE" }',
        'deny if startswith(input.path, "/closed/")',
    )
    script = f"""{STATUS} -H "X-Api-Key: $KEY" https://{API}/%61?token=abc
        {STATUS} -X DELETE https://{API}/a; {STATUS} https://{API}/closed%2Fa
        {STATUS} --path-as-is https://{API}/../a"""
    assert keyed.sh(script, *SECRET, *rules, "--audit=log").out == "200 403 403 400"
    logged = records(keyed.folder / "log", "http_request")
    assert [(it["method"], it["path"], it["secrets"], not it["refused"]) for it in logged] == [
        ("GET", "/a", ["KEY"], True),
        ("DELETE", "/a", [], False),
        ("GET", "/closed%2Fa", [], False),
        ("GET", "/../a", [], False),
    ]
    assert [it["number"] for it in logged] == [1, 2, 3, 4]
    assert f"GET {API}/a with KEY" in keyed.call("audit", "show", "log").out


@pytest.mark.parametrize(("answer", "status"), [("approve", "200"), ("deny", "403")])
def test_a_request_that_no_rule_allows_can_be_held_for_a_person(keyed, lab, answer, status):
    with started(keyed, *RULE, "--ask") as box:
        box.sh(f"{STATUS} -X DELETE https://{API}/a >/tmp/status 2>&1 &")
        asked = held(box)
        fields = [asked["input"][it] for it in ("action", "method", "path", "risk")]
        assert fields == ["http_request", "DELETE", "/a", "high"]
        assert lab.requests() == []
        assert keyed.call(answer, box.id, asked["id"]).code == 0
        assert box.sh("until grep . /tmp/status; do sleep 0.02; done").out == status


def test_learn_keeps_only_the_requests_and_secrets_that_were_used(keyed):
    script = f"""{STATUS} -H "X-Api-Key: $KEY" https://{API}/open/a
        {STATUS} https://{API}/closed"""
    options = (*RULE, "--secret", f"KEY@{API},{OTHER}", "--allow-net", API)
    assert keyed.sh(script, *options, "--audit=log").out == "200 403"
    learned = json.loads(keyed.call("policy", "learn", "--json", "log").out)
    assert learned["allow_http"] == [f"GET {API}/open/a"]
    assert learned["secret"] == [f"KEY@{API}"]
    assert "allow_net" not in learned
    assert keyed.sh(script, "--config", keyed.write("c.json", json.dumps(learned))).out == "200 403"
