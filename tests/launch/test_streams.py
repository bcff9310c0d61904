"""The standard streams pass through whole, and open no other door."""

import os
import socket
from pathlib import Path

import pytest

BY_NAME = "hutch run --quiet -- sh -c 'echo one >/dev/stdout; echo two >/dev/stderr; echo three'"


def test_streams_stay_apart(hutch):
    result = hutch.sh("cat; echo err >&2", "--quiet", input="in\n")
    assert (result.code, result.stdout, result.stderr) == (0, "in\n", "err\n")


@pytest.mark.guest
@pytest.mark.parametrize("sink", ["2>&1 | cat", ">log 2>&1; cat log"], ids=["pipe", "file"])
def test_output_can_be_opened_by_name(hutch, sink):
    assert hutch.outside("sh", "-c", f"{BY_NAME} {sink}").out.split() == ["one", "two", "three"]


def test_piped_input_can_be_opened_by_name(hutch):
    assert hutch.outside("sh", "-c", "echo hi | hutch run cat /dev/stdin").out == "hi"


def test_file_on_input_is_read(hutch):
    with hutch.write("input", "hi").open() as file:
        assert hutch.run("cat", stdin=file).out == "hi"


def test_a_memfd_on_input_cannot_be_written(hutch):
    script = "cat; echo new >/dev/stdin"
    with open(os.memfd_create("input"), "w+") as memory:
        print("old", file=memory, flush=True)
        path = Path(f"/proc/self/fd/{memory.fileno()}")
        with path.open() as stdin:
            assert hutch.sh(script, stdin=stdin).stdout == "old\n"
        assert path.read_text() == "old\n"
        with path.open() as stdin:
            hutch.outside("sh", "-c", script, stdin=stdin)
        assert path.read_text() == "new\n"


def test_output_appends_to_a_file_and_cannot_erase_it(hutch):
    log = hutch.write("log", "earlier\n")
    with log.open("a") as file:
        assert hutch.sh("echo later >/dev/stdout", stdout=file).code == 0
    assert log.read_text() == "earlier\nlater\n"
    with log.open("a") as file:
        assert hutch.outside("sh", "-c", "echo later >/dev/stdout", stdout=file).code == 0
    assert log.read_text() == "later\n"


def test_socket_on_output_is_not_handed_in(hutch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert hutch.run("readlink", "/proc/self/fd/1", stdout=theirs).code == 0
        assert ours.recv(100).startswith(b"pipe:")


@pytest.mark.parametrize("sink", ["| cat >copy", ">copy"], ids=["pipe", "file"])
@pytest.mark.parametrize("options", ["", "--max-output 1G"])
def test_large_binary_output_arrives_whole(hutch, sink, options):
    data = os.urandom(5_000_000)
    hutch.write("data", data)
    assert hutch.outside("sh", "-c", f"cat data | hutch run {options} cat {sink}").code == 0
    assert (hutch.folder / "copy").read_bytes() == data


@pytest.mark.parametrize("options", ["", "--max-output 100G"])
def test_run_ends_when_its_reader_leaves(hutch, options):
    script = f"(hutch run --timeout 100 {options} yes; echo $? >status) | head -n 1; cat status"
    assert hutch.outside("sh", "-c", script).out.split() == ["y", "141"]


def test_timeout_strikes_while_nobody_reads_the_output(hutch):
    with hutch.spawn("--timeout", "500ms", "--max-output", "1G", "yes") as process:
        assert process.wait(60) == 124


def test_closed_streams_do_not_become_hutchs_own_descriptors(hutch):
    script = "hutch run --quiet readlink /proc/self/fd/0 /proc/self/fd/2 <&- 2>&-; true"
    assert set(hutch.outside("sh", "-c", script).out.split()) <= {"/dev/null"}
    assert hutch.outside("sh", "-c", "hutch run echo hi <&- 2>&-").out == "hi"


def test_folder_as_a_stream_is_refused(hutch):
    hutch.outside("sh", "-c", "hutch run echo ran <.").assert_refused("input")


def test_output_that_cannot_be_written_fails_the_run(hutch):
    with open("/dev/full", "w") as full:
        result = hutch.sh("echo hi", "--quiet", "--max-output", "1M", stdout=full)
    assert result.code == 125
    assert result.messages("no space left")


def test_file_on_input_is_not_writable_even_if_the_caller_opened_it_so(hutch):
    with hutch.write("input", "text").open("r+") as file:
        assert hutch.sh("cat; echo changed >&0", stdin=file).stdout == "text"
    assert (hutch.folder / "input").read_text() == "text"


def test_timeout_ends_hutch_while_its_own_error_stream_is_stalled(hutch):
    with hutch.spawn("--quiet", "--timeout", "1", "--", "/bin/sh", "-c", "yes >&2") as process:
        assert process.wait(timeout=60) == 124
