"""The relay carries any TCP protocol faithfully, keeps to its budgets, and fails closed."""

import dataclasses
import os
import shutil
import signal
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

import host
from harness import PYTHON, Result
from lab import ALLOWED, CURL, ENDLESS_URL, HELLO_URL, told
from lab_servers import BANNER_PORT, COUNT_PORT, ECHO_PORT

pytestmark = pytest.mark.network

GET = " ".join(CURL)
ALLOW = ("--allow-net", ALLOWED)


def talk(hutch, port, code, *options):
    """Runs Python inside, where `dial()` connects to that port of the allowed host."""
    start = f"import os, socket; dial = lambda: socket.create_connection(('{ALLOWED}', {port}))"
    return hutch.python(f"{start}\nif True:{code}", "--allow-net", f"{ALLOWED}:{port}", *options)


def relays_of(process):
    found = []
    for pid in host.descendants(process.pid):
        with suppress(OSError):
            found += [pid] if "\0relay-" in Path(f"/proc/{pid}/cmdline").read_text() else []
    return found


def relay_of(process):
    [relay] = relays_of(process)
    return relay


def test_the_relay_starts_on_first_use(online):
    script = f"echo ready; read _; {GET} {HELLO_URL}; echo; read _"
    with online.running(script, *ALLOW) as process:
        assert not relays_of(process)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "hello\n"
        assert relays_of(process)


@pytest.fixture
def installed(online):
    """A copy of the programs that a test may grant or damage."""
    folder = online.mkdir("bin")
    for name in ("hutch", "hutch-services", "hutch-relay"):
        shutil.copy(online.binary.with_name(name), folder)
    return dataclasses.replace(online, binary=folder / "hutch")


@pytest.mark.parametrize("grant", ["--ro", "--rw"])
def test_the_relay_starts_at_once_if_the_sandbox_could_rewrite_it(installed, grant):
    # A mount or a hard link could put the program in any folder.
    with installed.running("echo ready; read _", *ALLOW, grant, installed.mkdir("any")) as process:
        assert bool(relays_of(process)) == (grant == "--rw")


def test_if_the_relay_cannot_start_the_network_is_off_and_the_user_is_told(installed, lab):
    with installed.running(f"echo ready; read _; {GET} {HELLO_URL} || echo off", *ALLOW) as process:
        installed.binary.with_name("hutch-relay").unlink()
        stdout, stderr = process.communicate("\n", timeout=120)
    assert (stdout, process.returncode) == ("off\n", 125)
    assert told(Result(process.returncode, stdout, stderr), "cannot start the network relay")
    assert not lab.seen("request")


def test_a_server_may_speak_first_and_close_its_half_first(online, lab):
    code = textwrap.dedent(f"""
        import socket
        server = socket.create_connection(("{ALLOWED}", {BANNER_PORT}))
        print(server.makefile().read().strip(), flush=True)
        server.sendall(b"still here")
        server.close()
        input()
    """)
    with online.spawn("--allow-net", f"{ALLOWED}:{BANNER_PORT}", "--", PYTHON, "-c", code) as it:
        assert it.stdout.readline() == "220 welcome\n"
        assert host.eventually(lambda: lab.seen("heard") == ["still here"])


@pytest.mark.guest
def test_a_client_that_closes_its_half_gets_its_answer(online):
    code = """
        server = dial()
        server.sendall(bytes(3_000_000))
        server.shutdown(socket.SHUT_WR)
        print(server.makefile().read())
    """
    assert talk(online, COUNT_PORT, code).out == "3000000"


def test_what_follows_an_urgent_byte_arrives(online):
    code = """
        server = dial()
        server.sendall(bytes(3_000_000))
        server.send(b"!", socket.MSG_OOB)
        server.sendall(bytes(1000))
        server.shutdown(socket.SHUT_WR)
        print(server.makefile().read())
    """
    assert talk(online, COUNT_PORT, code).out == "3001000"


def test_bytes_arrive_unchanged_in_both_directions_at_once(online):
    code = """
        import threading
        server, sent = dial(), b"\\0" + os.urandom(30_000_000)
        threading.Thread(target=server.sendall, args=(sent,)).start()
        print(server.makefile("rb").read(len(sent)) == sent)
    """
    assert talk(online, ECHO_PORT, code).out == "True"


def test_many_connections_are_open_at_once(online):
    code = """
        servers = [dial() for _ in range(300)]
        for number, server in enumerate(servers):
            server.sendall(b"%3d" % number)
        print([int(it.recv(3, socket.MSG_WAITALL)) for it in servers] == list(range(300)))
    """
    assert talk(online, ECHO_PORT, code).out == "True"


def test_the_sandboxs_own_servers_and_socket_pairs_still_work(online):
    code = """
        import asyncio
        asyncio.run(asyncio.to_thread(int))
        own = socket.create_server(("0.0.0.0", 8080))
        socket.create_connection(("localhost", 8080)).sendall(b"mine")
        print(own.accept()[0].recv(4).decode())
        server = dial()
        server.sendall(b"GET /hello HTTP/1.0\\r\\n\\r\\n")
        print(server.makefile().read().split()[-1])
    """
    assert talk(online, 8080, code).out.split() == ["mine", "hello"]


@pytest.mark.guest
def test_localhost_reaches_one_port_of_the_host(online, lab):
    script = f"{GET} http://localhost:8080/hello && ! {GET} http://localhost/hello"
    assert online.sh(script, "--allow-net", "localhost:8080").out == "hello"
    assert lab.seen("request") == ["localhost:8080/hello"]


@pytest.mark.parametrize("budget", ["3", "3/1h"])
def test_max_connections_stops_a_request_loop(online, lab, budget):
    script = f"for _ in 1 2 3 4 5 6; do {GET} {HELLO_URL}; done; true"
    result = online.sh(script, *ALLOW, "--max-connections", budget)
    assert result.out == "hello" * 3
    assert len(lab.seen("request")) == 3
    assert told(result, "--max-connections"), result


def test_a_rate_lets_connections_through_again(online):
    script = f"for _ in 1 2 3; do until {GET} {HELLO_URL}; do sleep 0.05; done; done"
    options = ("--max-connections", "1/300ms", "--timeout", "2m")
    assert online.sh(script, *ALLOW, *options).out == "hello" * 3


def test_max_net_bytes_cuts_a_download_and_refuses_the_next(online):
    download = f"{GET} -o /dev/null -w '%{{size_download}} %{{exitcode}} ' http://{ALLOWED}"
    script = "; ".join(f"{download}/megabytes/{count}" for count in (2, 100, 1)) + "; true"
    result = online.sh(script, *ALLOW, "--max-net-bytes", "5M")
    numbers = [int(word) for word in result.out.split()]
    sizes, failures = numbers[::2], [bool(code) for code in numbers[1::2]]
    assert failures == [False, True, True]
    assert (sizes[0], sizes[2]) == (2 << 20, 0)
    assert sum(sizes) <= 5 << 20
    assert told(result, "--max-net-bytes"), result


def test_max_net_bytes_counts_what_is_sent(online):
    code = """
        server = dial()
        server.sendall(bytes(3_000_000))
        server.shutdown(socket.SHUT_WR)
        print(int(server.recv(99)))
    """
    assert talk(online, COUNT_PORT, code, "--max-net-bytes", "4M").out == "3000000"
    result = talk(online, COUNT_PORT, code, "--max-net-bytes", "1M")
    assert (result.code, result.stdout) == (1, "")
    assert told(result, "--max-net-bytes"), result


def test_the_relay_holds_little_for_a_slow_reader_and_lets_go_afterwards(online):
    slow = f"{GET} -o /dev/null --limit-rate 1M -m 1 http://{ALLOWED}/megabytes/1000"
    script = f"getent hosts {ALLOWED} >/dev/null; echo ready; read _; "
    script += f"for _ in $(seq 20); do {slow} & done; wait; echo over; read _"
    with online.running(script, *ALLOW) as process:
        relay = relay_of(process)
        descriptors = len(os.listdir(f"/proc/{relay}/fd"))
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "over\n"
        assert int(host.status(relay)["VmHWM"].split()[0]) < 32 << 10
        assert host.eventually(lambda: len(os.listdir(f"/proc/{relay}/fd")) <= descriptors)


def test_if_the_relay_dies_the_network_is_off_and_the_user_is_told(online, lab):
    script = f"echo ready; {GET} -o /dev/null {ENDLESS_URL} || echo cut; {GET} {HELLO_URL}"
    with online.running(script + " || echo off", *ALLOW) as process:
        assert host.eventually(lambda: lab.seen("request"))
        os.kill(relay_of(process), signal.SIGKILL)
        stdout, stderr = process.communicate(timeout=120)
    assert stdout.split() == ["cut", "off"]
    assert told(Result(process.returncode, stdout, stderr), "relay")
    assert lab.seen("request") == [f"{ALLOWED}/endless"]


def test_the_relay_does_not_outlive_a_killed_hutch(online, lab):
    with online.running(f"echo ready; {GET} -o /dev/null {ENDLESS_URL}", *ALLOW) as process:
        assert host.eventually(lambda: lab.seen("request"))
        relay = relay_of(process)
    assert host.eventually(lambda: host.status(relay).get("State", "Z").startswith("Z"))
    assert host.eventually(lambda: lab.seen("cut"))
