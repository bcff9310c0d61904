"""Commands through the Python package."""

import io
import signal

import pytest

import host
from hutchbox import Sandbox, SandboxError
from sdk import programs


def test_result_tells_how_it_ended(box):
    assert box.run("echo a; echo b >&2; exit 3")[:4] == ("a\n", "b\n", 3, "exited")
    assert box.run("kill -TERM $$")[2:5] == (143, "signaled", signal.SIGTERM)
    assert box.run(["printf", "%s", "$HOME; x"]).stdout == "$HOME; x"
    assert box.run(r"printf '\377'").stdout == "\ufffd"


def test_missing_program_is_a_result_and_missing_folder_an_error(box):
    done = box.run(["no-such-program"])
    assert done.exit_code == 127
    assert "no-such-program" in done.stderr
    assert box.run(["/etc/passwd"]).exit_code == 126
    with pytest.raises(SandboxError, match="nowhere"):
        box.run("true", cwd="/nowhere")


def test_variables_and_folder_hold_for_one_command(box):
    assert box.run("echo $A $PWD", env={"A": "1"}, cwd="/tmp").stdout == "1 /tmp\n"
    assert box.run("echo $A $PWD").stdout == "/home/user\n"


@pytest.mark.parametrize("kind", [bytes.decode, bytes, io.BytesIO])
def test_input_larger_than_a_pipe_comes_back(box, kind):
    data = b"0123456789" * 50_000
    assert box.run("cat", stdin=kind(data)).stdout == data.decode()


def test_input_is_empty_by_default_and_need_not_be_read(box):
    assert box.run("wc -c").stdout == "0\n"
    assert box.run("true", stdin=bytes(1 << 22)).ok


def test_timeout_ends_the_whole_tree_and_not_the_sandbox(box):
    box.run_python("x = 1")
    done = box.run("(setsid sleep 600 &); sleep 600", timeout=1)
    assert (done.status, done.exit_code) == ("timeout", 124)
    assert "sleep" not in programs(box)
    assert box.run_python("x").text == "1"


def test_timeout_and_close_answer_under_full_load(box):
    load = box.run("for n in {1..16}; do yes & done; wait", background=True)
    assert host.eventually(lambda: load.stdout)
    assert box.run("while :; do :; done", timeout=0.3).status == "timeout"
    box.close()
    with pytest.raises(SandboxError):
        load.wait(60)


def test_output_is_cut_in_the_middle_but_streamed_whole(box):
    chunks = []
    done = box.run("seq 100000", output_limit=12, on_stdout=chunks.append)
    whole = "".join(f"{n}\n" for n in range(1, 100_001))
    assert "".join(chunks) == whole
    assert done.stdout == f"1\n2\n3\n\n[hutch: {len(whole) - 12} bytes cut]\n00000\n"
    assert done.truncated


def test_callback_that_raises_ends_the_command(box):
    with pytest.raises(ZeroDivisionError):
        box.run("echo; exec sleep 600", on_stdout=lambda _: 1 / 0)
    assert host.eventually(lambda: "sleep" not in programs(box))


def test_process_left_running_can_keep_writing(box):
    script = "(until [ -e go ]; do sleep 0.02; done; seq 100000 && touch wrote) & echo left"
    assert box.run(script).stdout == "left\n"
    box.files.write("go", "")
    assert host.eventually(lambda: box.files.exists("wrote"))
    assert host.eventually(lambda: programs(box).count("cat") <= 1)


def test_background_command_converses(box):
    process = box.run("cat", background=True)
    process.write("one\n")
    assert host.eventually(lambda: process.stdout == "one\n")
    with pytest.raises(TimeoutError):
        process.wait(0.01)
    process.close_stdin()
    assert process.wait()[:3] == ("one\n", "", 0)
    with pytest.raises(SandboxError):
        process.write("late")


def test_background_command_is_signalled_or_killed(box):
    process = box.run(["sleep", "600"], background=True)
    process.signal(signal.SIGTERM)
    assert process.wait().signal == signal.SIGTERM
    with box.run("sleep 600 & wait", background=True) as process:
        assert host.eventually(lambda: "sleep" in programs(box))
        with pytest.raises(TimeoutError):
            process.write(bytes(1 << 20), timeout=0.1)
    assert process.wait().signal == signal.SIGKILL
    assert "sleep" not in programs(box)


@pytest.mark.usefixtures("sdk")
def test_one_program_runs_under_the_strict_profile():
    with Sandbox(seccomp="strict") as box:
        assert box.run(["echo", "a"]).stdout == box.run("echo a").stdout == "a\n"
