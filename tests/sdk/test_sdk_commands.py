"""Commands through the Python package."""

import asyncio
import io
import pickle
import signal

import pytest

import host
from cell_users import in_a_sandbox
from hutchbox import AsyncSandbox, Sandbox, SandboxError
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


def test_bytes_are_kept_and_streamed_and_the_result_is_still_a_tuple_of_six(box):
    data, chunks = bytes(range(256)) * 1000, []
    done = box.run(r"cat; printf '\377' >&2", stdin=data, on_stdout_bytes=chunks.append)
    assert (done.stdout_bytes, done.stderr_bytes, b"".join(chunks)) == (data, b"\xff", data)
    assert pickle.loads(pickle.dumps(done)).stdout_bytes == data
    done = box.run("printf é")
    assert (done, done.stdout_bytes) == (("é", "", 0, "exited", None, False), "é".encode())


def test_a_callback_may_write_more_than_is_ever_on_its_way(box):
    def answer(_):
        process.write(bytes(3 << 20))
        process.close_stdin()

    process = box.run("read; echo >&2; wc -c", background=True, on_stderr=answer)
    process.write("\n")
    assert process.wait(60).stdout == f"{3 << 20}\n"


@in_a_sandbox()
def test_a_callbacks_write_has_its_timeout(box):
    def flood(_):
        process.write(bytes(8 << 20), timeout=0.1)

    process = box.run("read line; echo; sleep 600", background=True, on_stdout=flood)
    process.write("\n")
    with pytest.raises(TimeoutError, match="did not read"):
        process.wait(60)


def test_the_standard_streams_can_be_opened_by_name(box):
    done = box.run("cat /dev/stdin > /dev/stdout; echo b > /dev/stderr", stdin="a")
    assert done[:3] == ("a", "b\n", 0)


@in_a_sandbox()
def test_a_command_runs_on_a_terminal(box):
    script = "stty size; echo $TERM >&2; echo own > /dev/tty; cat"
    assert box.run(script, pty=True)[:3] == ("24 80\r\nxterm-256color\r\nown\r\n", "", 0)
    assert box.run(script, pty=(5, 9), env={"TERM": "a"}).stdout == "5 9\r\na\r\nown\r\n"
    assert box.run("wc -c", pty=True, stdin="abc").stdout == "abc3\r\n"
    assert box.run("seq 50000", pty=True).stdout.split() == [str(n + 1) for n in range(50_000)]
    assert not box.run("test -t 0 || test -t 1").ok
    with pytest.raises(ValueError, match="rows and columns"):
        box.run("true", pty=(0, 80))
    with pytest.raises(ValueError, match="pty=True"):
        box.run("true", background=True).resize(rows=1, columns=1)


@in_a_sandbox()
def test_a_shell_on_a_terminal_is_resized_and_interrupted(box):
    shell = box.run(["bash", "--norc"], pty=True, background=True)
    shell.write("echo $((6 * 7)); sleep 600\n")
    assert host.eventually(lambda: "42" in shell.stdout and "sleep" in programs(box))
    shell.resize(rows=40, columns=120)
    shell.write(b"\x03")
    assert host.eventually(lambda: "sleep" not in programs(box))
    shell.write("stty size; exit 3\n")
    assert shell.wait().exit_code == 3
    assert b"40 120\r\n" in shell.stdout_bytes


@pytest.mark.usefixtures("sdk")
def test_a_terminal_works_from_asyncio():
    async def main():
        async with AsyncSandbox() as box:
            how = {"pty": True, "background": True, "on_stdout_bytes": chunks.append}
            process = await box.run("read; stty size", **how)
            await process.resize(rows=7, columns=11)
            await process.write("\n")
            await process.wait()
            return process.stdout_bytes

    chunks = []
    assert asyncio.run(main()) == b"".join(chunks) == b"\r\n7 11\r\n"


@pytest.mark.parametrize("pty", [False, True])
@pytest.mark.usefixtures("sdk")
def test_the_sandboxs_output_limit_ends_a_command(pty):
    with Sandbox(max_output="1K") as box:
        for script, status in [
            ("yes", "output"),
            ("printf %1025s", "output"),
            ("printf %1024s", "exited"),
        ]:
            done = box.run(script, pty=pty)
            assert (done.status, len(done.stdout)) == (status, 1024)
