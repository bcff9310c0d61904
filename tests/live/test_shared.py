"""What a sandbox's clients share through the control protocol: commands, and stored texts."""

import json
from contextlib import ExitStack, closing

import pytest
from test_notebook import Client

from live import eventually, started


@pytest.fixture
def client(hutch):
    """Each call gives a new connection to one sandbox."""
    with ExitStack() as stack:
        box = stack.enter_context(started(hutch))
        yield lambda: stack.enter_context(closing(Client(box)))


def test_a_shared_command_outlasts_its_client_and_survives_bad_orders(client):
    first = client()
    assert first.ask("exec", argv=["cat"], more=True, shared="a")["event"] == "started"
    first.close()
    assert "is running" in client().ask("exec", argv=["true"], shared="a")["message"]
    [listed] = client().ask("shared")["commands"]
    assert (listed["shared"], listed["argv"]) == ("a", ["cat"])
    for bad in ({"resize": {"rows": 1, "columns": 1}}, "dance"):
        assert client().ask("order", shared="a", order=bad)["kind"] == "invalid_input"

    followers, giver = [client(), client()], client()
    assert [it.ask("follow", shared="a")["event"] for it in followers] == ["noted"] * 2
    giver.post("order", shared="a", order="input", bytes=2)
    giver.socket.sendall(b"hi")
    assert giver.receive()["event"] == "noted"
    assert giver.ask("order", shared="a", order="close_input")["event"] == "noted"
    for follower in followers:
        assert (follower.receive()["bytes"], follower.receive()["exit_code"]) == (b"hi", 0)
    assert client().ask("shared")["commands"] == []
    assert client().ask("follow", shared="a")["kind"] == "not_found"


def test_a_follower_that_does_not_read_holds_up_neither_a_kill_nor_the_stop(client):
    deaf = client()
    assert deaf.ask("exec", argv=["yes"], shared="a")["event"] == "started"
    assert deaf.receive()["event"] == "output"
    client().post("order", shared="a", order="kill")
    watcher = client()
    eventually(lambda: watcher.ask("info")["commands"] == 0)
    assert watcher.ask("stop")["event"] == "stopped_sandbox"


def test_a_stored_text_is_replaced_only_by_one_who_has_seen_it(client):
    def store(**fields):
        asker, request = client(), {"version": 1, "op": "store", "key": "k", **fields}
        asker.socket.sendall(json.dumps(request).encode() + b"\n")
        reply = asker.receive()
        return reply.get("kind") or (reply["value"], reply["changed"])

    assert (store(), store(value="1"), store(value="2")) == (
        (None, False),
        ("1", True),
        ("1", False),
    )
    assert (store(value="2", replaces="1"), store()) == (("2", True), ("2", False))
    assert store(value="x" * (1 << 20), replaces="2") == "invalid_input"
    assert [store(key=str(n), value="") for n in range(64)][-2:] == [("", True), "invalid_input"]
    assert store() == ("2", False)
