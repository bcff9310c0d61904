"""Connections before a policy, before a person, and in the audit log."""

import json
import os
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import PYTHON
from lab import ALLOWED, CURL, ENDLESS_URL, HELLO_URL, OTHER, told
from lab_servers import (
    ALLOWED_ADDRESS,
    BANNER_PORT,
    COUNT_PORT,
    ECHO_PORT,
    IPV6_ADDRESS,
    OTHER_ADDRESS,
    PRIVATE_ADDRESS,
)
from live import eventually, started
from policies import held, pending, policy

pytestmark = pytest.mark.network

OTHER_URL = f"https://{OTHER}/hello"
BOTH = ("--allow-net", ALLOWED, "--allow-net", OTHER)
AUDIT = ("--audit", "audit.jsonl")
ALLOW_ALL = 'allow if input.action == "connect"'
ASK_OTHER = f'ask if input.host == "{OTHER}"'
ECHOES = f"""
for _ in range(50):
    with socket.create_connection(({ALLOWED_ADDRESS!r}, {ECHO_PORT})) as client:
        client.sendall(b".")
        assert client.recv(1)
"""


def children(process):
    listing = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return list(map(int, listing.read_text().split()))


def records(hutch, *events):
    lines = (hutch.folder / "audit.jsonl").read_text().split("\n")[:-1]
    return [record for record in map(json.loads, lines) if record["event"] in events]


def answer(box, verb, request, *options):
    assert box.hutch.call(verb, box.id, request["id"], *options).code == 0


def test_policy_narrows_the_hosts_and_no_query_leaves_for_a_refused_one(online, lab):
    rules = policy(online, f'allow if [input.host, input.port] == ["{ALLOWED}", 443]')
    refused = online.run(*BOTH, *rules, *CURL, OTHER_URL)
    assert refused.code not in (0, 125)
    assert told(refused, f"{OTHER}:443")
    assert online.run(*BOTH, *rules, *CURL, f"http://{ALLOWED}/hello").code not in (0, 125)
    assert lab.seen("query") == lab.seen("request") == []
    assert online.run(*BOTH, *rules, *CURL, HELLO_URL).out == "hello"


def test_policy_cannot_widen_the_options(online, lab):
    options = ("--allow-net", ALLOWED, *policy(online, ALLOW_ALL))
    for url in (OTHER_URL, f"http://{OTHER_ADDRESS}/hello", f"http://{ALLOWED}:8080/hello"):
        assert told(online.run(*options, *CURL, url), "add --allow-net")
    assert lab.seen("request") == []
    assert online.run(*options, *CURL, HELLO_URL).out == "hello"


def test_policy_sees_addresses_and_the_hosts_loopback(online):
    hosts = (ALLOWED_ADDRESS, f"[{IPV6_ADDRESS}]", "localhost")
    options = [f"--allow-net={host}:8080" for host in hosts]
    urls = [f"http://{host}:8080/hello" for host in hosts]
    assert online.run(*options, *AUDIT, *policy(online, ALLOW_ALL), *CURL, *urls).out == "hello" * 3
    inputs = [record["input"] for record in records(online, "decision")]
    asked = [(it["host"], it["port"]) for it in inputs if it["action"] == "connect"]
    assert asked == [(host.strip("[]"), 8080) for host in hosts]


def test_error_in_the_policy_refuses_the_connection(online, lab):
    conflict = ('x := 1 if input.action == "connect"', "x := 2 if input.port == 443", "allow if x")
    options = (*BOTH, *AUDIT, *policy(online, *conflict))
    assert online.run(*options, *CURL, HELLO_URL).code not in (0, 125)
    [error] = [it["error"] for it in records(online, "decision") if it["error"]]
    [connection] = records(online, "connect", "connection")
    assert error[:40] in connection["refused"]
    assert lab.seen("query") == []
    assert online.run(*options, *CURL, f"http://{ALLOWED}/hello").out == "hello"


def test_refused_connections_do_not_use_up_the_limit(online):
    rules = policy(online, f'allow if input.host == "{ALLOWED}"')
    urls = (OTHER_URL, OTHER_URL, HELLO_URL, HELLO_URL)
    result = online.run(*BOTH, *rules, "--max-connections", "1", *CURL, *urls)
    assert result.stdout == "hello"
    assert told(result, "--max-connections 1")


def test_held_connection_holds_up_no_other_and_goes_on_once_approved(online, lab):
    rules = policy(online, ALLOW_ALL, ASK_OTHER)
    with ThreadPoolExecutor() as pool, started(online, *BOTH, *rules) as box:
        waiting = pool.submit(box.exec, *CURL, OTHER_URL)
        request = held(box)
        assert box.exec(*CURL, HELLO_URL).out == "hello"
        assert OTHER not in lab.seen("query")
        answer(box, "approve", request)
        assert waiting.result().out == "hello"


@pytest.mark.parametrize("end", ["deny", "revoke", "stop"])
def test_held_connection_never_leaves_without_approval(online, lab, end):
    options = (*BOTH, *AUDIT, *policy(online, ASK_OTHER))
    with ThreadPoolExecutor() as pool, started(online, *options) as box:
        waiting = pool.submit(box.exec, *CURL, OTHER_URL)
        request = held(box)
        if end == "deny":
            answer(box, "deny", request)
        elif end == "revoke":
            assert online.call("revoke", box.id, "--host", OTHER).code == 0
            eventually(lambda: not pending(box))
        else:
            online.call("stop", box.id)
        assert waiting.result().code != 0
    eventually(lambda: records(online, "exit"))
    [connection] = records(online, "connect", "connection")
    assert (connection["host"], connection["number"]) == (OTHER, None)
    assert {"deny": "denied", "revoke": "revoked", "stop": ""}[end] in connection["refused"] != ""
    assert lab.seen("query") == []


def test_client_that_gives_up_withdraws_its_request(online, lab):
    code = f"""
import os, socket, time
with socket.create_connection(({OTHER!r}, {BANNER_PORT})) as client:
    client.sendall(b"too late")
    while not os.path.exists("/tmp/leave"):
        time.sleep(0.02)
"""
    with ThreadPoolExecutor() as pool, started(online, "--ask", *AUDIT) as box:
        waiting = pool.submit(box.exec, PYTHON, "-ISc", code)
        request = held(box)
        box.exec("touch", "/tmp/leave")
        assert waiting.result().code == 0
        eventually(lambda: records(online, "connection") and not pending(box))
        online.call("approve", box.id, request["id"]).assert_refused("no request")
    assert "gave up" in records(online, "connection")[0]["refused"]
    assert lab.seen("query") == lab.seen("heard") == []


def test_no_answer_in_time_is_a_refusal(online, lab):
    result = online.run("--ask", "--ask-timeout", "200ms", *CURL, HELLO_URL)
    assert result.code not in (0, 125)
    assert told(result, "--ask-timeout")
    assert lab.seen("query") == []


def test_killed_supervisor_lets_no_held_connection_go(online, lab):
    def has_gone(pid):
        try:
            with open(f"/proc/{pid}/stat") as stat:
                return ") Z " in stat.read()
        except (FileNotFoundError, ProcessLookupError):
            return True

    with online.spawn("--ask", "--", *CURL, HELLO_URL) as process:
        assert any("hutch approve" in line for line in process.stderr)
        init_and_relay = children(process)
        assert len(init_and_relay) >= 2
        process.kill()
        eventually(lambda: all(map(has_gone, init_and_relay)))
    assert lab.seen("query") == []


@pytest.mark.parametrize("host", [OTHER, PRIVATE_ADDRESS, f"[{IPV6_ADDRESS}]"])
def test_ask_holds_an_unlisted_host_on_any_port(online, lab, host):
    url = f"http://{host}:8080/hello"
    with ThreadPoolExecutor() as pool, started(online, "--ask", "--allow-net", ALLOWED) as box:
        waiting = pool.submit(box.exec, *CURL, url)
        request = held(box)
        assert (request["input"]["host"], request["input"]["port"]) == (host.strip("[]"), 8080)
        assert lab.seen("query") == lab.seen("request") == []
        assert box.exec(*CURL, HELLO_URL).out == "hello"
        answer(box, "approve", request, "--for", "1h")
        assert waiting.result().out == box.exec(*CURL, url).out == "hello"


@pytest.mark.parametrize("name", ["private.test", "loopback.test"])
def test_approved_name_must_still_be_public(online, lab, name):
    with ThreadPoolExecutor() as pool, started(online, "--ask") as box:
        waiting = pool.submit(box.exec, *CURL, f"http://{name}/hello")
        answer(box, "approve", held(box))
        assert told(waiting.result(), "not a public address")
    assert lab.seen("request") == []


def test_ask_leaves_loopback_and_udp_as_they_are(online):
    code = f"""
        with socket.create_server(("127.0.0.1", 8080)) as own:
            socket.create_connection(("localhost", 8080)).sendall(b"own")
            assert own.accept()[0].recv(3) == b"own"
        assert socket.socket().connect_ex(("127.0.0.1", 8080))
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.connect(({OTHER_ADDRESS!r}, 5353))
        udp.send(b"?")
        udp.recv(1)
    """
    assert online.attempt(code, "--ask") == "ECONNREFUSED"


def test_policys_deny_refuses_an_unlisted_host_without_asking(online, lab):
    rules = policy(online, f'deny if input.host == "{OTHER}"')
    assert told(online.run("--ask", *rules, *CURL, OTHER_URL), "denies it")
    assert lab.seen("query") == []


def test_approved_connection_outlives_the_revoke_of_another_host(online, lab):
    with ThreadPoolExecutor() as pool, started(online, "--ask", "--allow-net", OTHER) as box:
        download = pool.submit(box.exec, *CURL, "--output", "/dev/null", ENDLESS_URL)
        answer(box, "approve", held(box))
        eventually(lambda: lab.seen("request"))
        revoked = online.call("revoke", box.id, "--json", "--host", OTHER)
        assert json.loads(revoked.out)["connections"] == 0
        assert not download.done()


def test_ask_is_refused_where_it_could_hold_nothing(online):
    online.run("--ask", "--without", "namespaces", "true").assert_refused("--ask", "namespace")
    online.run("--ask", "--seccomp", "strict", "true").assert_refused("--ask", "strict")


def test_log_has_exact_counts_of_bytes(online):
    code = f"""
        import socket
        with socket.create_connection(({ALLOWED_ADDRESS!r}, {COUNT_PORT})) as client:
            client.sendall(bytes(5_000_000))
            client.shutdown(socket.SHUT_WR)
            assert client.makefile().read() == "5000000"
        client = socket.create_connection(({ALLOWED_ADDRESS!r}, {ECHO_PORT}))
        client.sendall(b"ping")
        assert client.recv(4) == b"ping"
    """
    options = [f"--allow-net={ALLOWED_ADDRESS}:{port}" for port in (COUNT_PORT, ECHO_PORT)]
    assert online.python(code, *options, *AUDIT).out == ""
    begun = [(it["number"], it["host"], it["port"]) for it in records(online, "connect")]
    assert begun == [(1, ALLOWED_ADDRESS, COUNT_PORT), (2, ALLOWED_ADDRESS, ECHO_PORT)]
    fields = ("number", "sent_bytes", "received_bytes", "refused")
    ended = sorted(tuple(map(it.get, fields)) for it in records(online, "connection"))
    assert ended == [(1, 5_000_000, 7, None), (2, 4, 4, None)]
    assert records(online, "connection", "exit")[-1]["event"] == "exit"


@pytest.mark.parametrize("end", ["revoke", "stop"])
def test_log_counts_a_connection_that_is_cut(online, end):
    rule = f"{ALLOWED_ADDRESS}:{ECHO_PORT}"
    code = f"""
import socket
client = socket.create_connection(({ALLOWED_ADDRESS!r}, {ECHO_PORT}))
client.sendall(b"ping")
open("/tmp/heard", "wb").write(client.recv(4))
client.recv(1)
"""
    with ThreadPoolExecutor() as pool, started(online, "--allow-net", rule, *AUDIT) as box:
        pool.submit(box.exec, PYTHON, "-ISc", code)
        eventually(lambda: box.exec("cat", "/tmp/heard").stdout == "ping")
        if end == "revoke":
            online.call("revoke", box.id, "--host", rule)
    eventually(lambda: records(online, "exit"))
    [it] = records(online, "connection")
    assert (it["sent_bytes"], it["received_bytes"]) == (4, 4)
    assert it["refused"] == (f"{rule} was revoked" if end == "revoke" else None)


def test_log_counts_no_byte_beyond_the_traffic_limit(online):
    options = ("--allow-net", ALLOWED, "--max-net-bytes", "2M", *AUDIT)
    result = online.run(*options, *CURL, f"http://{ALLOWED}/megabytes/10")
    [it] = records(online, "connection")
    assert "--max-net-bytes" in it["refused"]
    assert 0 < len(result.stdout) < it["received_bytes"] <= (2 << 20) - it["sent_bytes"]


def test_log_has_each_kind_of_refusal(online):
    urls = (
        OTHER_URL,
        f"http://{OTHER_ADDRESS}/",
        f"http://{ALLOWED}:8080/",
        "http://private.test/",
    )
    online.run("--allow-net", ALLOWED, "--allow-net", "private.test", *AUDIT, *CURL, *urls)
    found = records(online, "connection")
    assert {(it["host"], it["port"], it["number"]) for it in found} == {
        (OTHER, None, None),
        (OTHER_ADDRESS, 80, None),
        (ALLOWED, 8080, None),
        ("private.test", 80, 1),
    }
    assert len(found) == 4
    assert all(it["refused"] and not it["sent_bytes"] for it in found)


def test_log_shows_a_connection_although_hutch_is_killed(online, lab):
    download = (*CURL, "--output", "/dev/null", ENDLESS_URL)
    with online.spawn("--allow-net", ALLOWED, *AUDIT, "--", *download) as process:
        eventually(lambda: lab.seen("request"))
        process.kill()
        eventually(lambda: lab.seen("cut"))
    [it] = records(online, "connect", "connection", "exit")
    assert (it["event"], it["host"], it["port"]) == ("connect", ALLOWED, 443)


def flood(hutch, stalled, code):
    """Runs the code while the "supervisor" or the "relay" stands still."""
    # A supervisor that stands still copies no output, so the end is told by a file.
    say, done = "print(flush=True)", hutch.mkdir("work") / "done"
    mark = f"open({str(done)!r}, 'w')"
    script = "\n".join(("import socket", say, "input()", textwrap.dedent(code), mark, ECHOES))
    options = (f"--allow-net={ALLOWED_ADDRESS}:{ECHO_PORT}", "--rw", done.parent, *AUDIT)
    with hutch.spawn(*options, "--", PYTHON, "-ISc", script) as process:
        assert process.stdout.readline() == "\n"
        [relay] = [
            pid for pid in children(process) if "relay" in Path(f"/proc/{pid}/cmdline").read_text()
        ]
        pid = relay if stalled == "relay" else process.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            print(file=process.stdin, flush=True)
            eventually(done.exists)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert process.wait(60) == 0
    found = records(hutch, "connection")
    assert len(records(hutch, "connect")) == sum(it["sent_bytes"] for it in found) == 50
    dropped = sum(it["count"] for it in records(hutch, "dropped") if it["kind"] == "connection")
    assert dropped
    return dropped + sum(bool(it["refused"]) for it in found)


def test_flood_of_look_ups_is_counted_and_hides_no_allowed_connection(online):
    code = r"""
        resolver = socket.socket(type=socket.SOCK_DGRAM)
        resolver.connect(("127.0.0.1", 53))
        for number in range(3000):
            resolver.send(b"\0\0\1\0\0\1" + bytes(6) + b"\4%04d\4test\0\0\1\0\1" % number)
            resolver.recv(512)
    """
    assert flood(online, "supervisor", code) == 3000


def test_flood_of_refused_addresses_is_counted(online):
    code = f"""
        for _ in range(3000):
            with socket.socket() as client:
                assert client.connect_ex(({OTHER_ADDRESS!r}, 80))
    """
    assert flood(online, "relay", code) >= 3000
