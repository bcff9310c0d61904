"""What a client or a reader of reports has been written against still holds."""

import json
import os
import socket
from pathlib import Path

import pytest

from live import connect, started

pytestmark = pytest.mark.once

FIXTURES = Path(__file__).parents[1] / "fixtures/1"
KINDS = {"<number>": int | float, "<string>": str, "<array>": list, "<object>": dict}


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def as_expected(found, expected):
    """`found` without the fields that were added since, and with a kind where only that matters."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {key: as_expected(found[key], it) for key, it in expected.items() if key in found}
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return list(map(as_expected, found, expected))
    is_kind = isinstance(expected, str) and isinstance(found, KINDS.get(expected, ()))
    return expected if is_kind else found


def receive(replies, size):
    """Output may come in pieces. Raw bytes are Latin-1 in a fixture."""
    message = json.loads(replies.readline())
    raw = replies.read(message.get("bytes", 0))
    while raw and len(raw) < size:
        raw += replies.read(json.loads(replies.readline())["bytes"])
    return message | {"bytes": raw.decode("latin-1")}


@pytest.mark.parametrize("name", ["protocol.jsonl", "protocol-stream.jsonl"])
def test_a_conversation_goes_as_it_did(hutch, name):
    project = hutch.write("project/note", "old\n").parent
    options = "--cow", f"{project}:/project", "--cwd", "/project", "--audit", "log.jsonl"
    converse(hutch, name, options)


def test_a_conversation_in_an_image_goes_as_it_did(contained, busybox):
    converse(contained, "protocol-image.jsonl", ("--image", busybox))


def converse(hutch, name, options):
    steps = lines((FIXTURES / name).read_text().replace("$DATA", str(hutch.mkdir("data"))))
    reading, writing = os.pipe()
    with (
        started(hutch, *options) as box,
        connect(box) as client,
        client.makefile("rb") as replies,
        open(reading, "rb", 0) as piped,
        open(writing, "wb", 0) as pipe,
        open(os.devnull) as null,
    ):
        for step in steps:
            if request := step.get("send"):
                raw = request.pop("bytes", "").encode("latin-1")
                line = json.dumps(request | ({"bytes": len(raw)} if raw else {})).encode()
                files = [{"null": null, "pipe": pipe}[it] for it in step.get("attach", ())]
                socket.send_fds(client, [line + b"\n" + raw], [it.fileno() for it in files])
            elif expected := step.get("expect"):
                found = receive(replies, len(expected.get("bytes", "")))
                assert as_expected(found, expected) == expected, found
            else:
                assert piped.read(1 << 16).decode() == step["piped"]


def assert_same_shape(new, old, name):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_same_shape(new[key], value, key)
    # What a host does not enforce or measure is null.
    elif None not in (new, old):
        assert type(new) is type(old), name


@pytest.mark.parametrize("case", lines((FIXTURES / "report.jsonl").read_text()))
def test_a_report_has_what_it_had(hutch, case):
    hutch.call("run", "--report", "report.json", *case["args"])
    new, old = json.loads((hutch.folder / "report.json").read_text()), case["report"]
    assert_same_shape(new, old, "report")
    for key in "version", "status", "exit_code":
        assert new[key] == old[key]
