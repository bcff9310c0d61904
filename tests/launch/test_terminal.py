"""The command gets a terminal of its own, and the caller's stays the caller's."""

import os
import pty
import signal
import termios

import pytest

from harness import PYTHON
from live import started
from terminal import PROMPT, shell_on_terminal

INNER = "inner> "
# The quotes keep the echo of the typed line from looking like the prompt.
BASH = "hutch run -q --env PS1=inner'> ' bash --norc"
READY = "echo rea''dy"


@pytest.fixture
def screen(hutch):
    with shell_on_terminal(hutch) as screen:
        yield screen


def test_shell_has_job_control(screen):
    assert "no job control" not in screen.enter(BASH, INNER)
    screen.enter(f'sh -c "{READY}; exec sleep 100"', "ready")
    screen.type("\x1a")
    screen.expect(f"(?s)Stopped.*{INNER}")
    screen.enter("bg; jobs", "Running")
    screen.enter("kill %1; wait; tty", "/dev/pts/0")
    screen.enter("exit 3", PROMPT)
    assert screen.status() == 3


def test_ctrl_c_reaches_the_program(screen):
    screen.enter(f'hutch run -q sh -c "{READY}; exec sleep 100"', "ready")
    screen.type("\x03")
    screen.expect(PROMPT)
    assert screen.status() == 130


def test_resize_reaches_the_program(screen):
    script = f"trap 'stty size; exit' WINCH; stty size; {READY}; while :; do sleep 0.1; done"
    assert "24 200" in screen.enter(f'hutch run -q sh -c "{script}"', "ready")
    screen.resize(50, 111)
    screen.expect("50 111")


def test_python_prompt_works_and_ctrl_z_suspends_it(screen):
    modes = termios.tcgetattr(screen.master)
    screen.enter(f"hutch run -q {PYTHON}", ">>> ")
    screen.enter("x = 6 * 7", ">>> ")
    screen.type("\x1a")
    screen.expect(f"(?s)Stopped.*{PROMPT}")
    assert termios.tcgetattr(screen.master) == modes
    screen.enter("fg", "hutch run")
    screen.enter("x + 1", "43")
    screen.enter("exit()", PROMPT)
    assert termios.tcgetattr(screen.master) == modes


def test_command_cannot_suspend_its_supervisor(screen):
    screen.enter("hutch run -q --timeout 1 sh -c 'kill -STOP $$'", PROMPT)
    assert screen.status() == 124


def test_vim_edits_a_granted_file(hutch, screen):
    screen.enter("hutch run -q --rw . vim.tiny -u NONE note", r"\[New")
    screen.enter("ihello\x1b:wq", PROMPT)
    assert (hutch.folder / "note").read_text() == "hello\n"


@pytest.mark.parametrize("ending", ["exit", "timeout", "not-found", "SIGTERM", "SIGXCPU"])
def test_terminal_is_restored(screen, ending):
    modes = termios.tcgetattr(screen.master)
    spoil = f"stty raw -echo; {READY}"
    if ending == "exit":
        screen.enter(f'hutch run -q sh -c "{spoil}"', "ready")
    elif ending == "timeout":
        screen.enter(f'hutch run -q --timeout 1 sh -c "{spoil}; sleep 100"', "time limit")
    elif ending == "not-found":
        screen.enter("hutch run -q /no/such/program", "not found")
    else:
        screen.enter(f'hutch run -q sh -c "{spoil}; exec sleep 100"', "ready")
        assert termios.tcgetattr(screen.master) != modes
        os.kill(os.tcgetpgrp(screen.master), signal.Signals[ending])
    screen.expect(PROMPT)
    assert termios.tcgetattr(screen.master) == modes


@pytest.mark.parametrize("options", ["", "--without seccomp"])
def test_callers_terminal_cannot_be_typed_into(hutch, screen, options):
    hutch.write(
        "inject.py",
        "import contextlib, fcntl, os, termios\n"
        "print('device', os.fstat(0).st_dev, os.fstat(0).st_rdev, '.')\n"
        "for key in b'touch typed\\n':\n"
        "    with contextlib.suppress(OSError): fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))\n",
    )

    def device(prefix):
        seen = screen.enter(f"{prefix} {PYTHON} inject.py", r"device \d+ \d+ \.")
        screen.expect(PROMPT)
        screen.status()
        return seen.split()[-3:]

    inside = device(f"hutch run -q --ro . {options}")
    assert not (hutch.folder / "typed").exists()
    assert device("") != inside
    # Newer kernels keep the call to root unless a sysctl says otherwise.
    if hutch.caller.uid == 0:
        assert (hutch.folder / "typed").exists()


def test_background_job_leaves_the_keyboard_alone(screen):
    modes = termios.tcgetattr(screen.master)
    screen.enter(f'hutch run -q sh -c "{READY}; read line; echo got:\\$line" &', "ready")
    assert "got:" not in screen.enter("echo $((6 * 7))", "42")
    assert termios.tcgetattr(screen.master) == modes
    screen.enter("fg", "hutch run")
    screen.enter("mine", "got:mine")


def test_pipeline_gets_whole_lines_and_an_end_of_file(screen):
    screen.enter(f'hutch run -q sh -c "{READY} >&2; rev" | tr a-z A-Z', "ready")
    screen.type("stressed\r\x04")
    screen.expect("DESSERTS")


def test_output_limit_counts_what_goes_to_the_terminal(screen):
    screen.enter("hutch run -q --max-output 10K yes", "output limit")
    assert screen.status() == 137


def test_streams_can_be_reopened_on_a_terminal(screen):
    screen.enter("hutch run -q sh -c 'expr 40 + 2 >/dev/stdout; expr 40 + 3 >/dev/tty'", r"42\s+43")


@pytest.mark.parametrize(
    "script",
    [
        f"{PYTHON} -c 'import pty; pty.spawn([\"tty\"])'",
        "script -qec tty /dev/null",
        "tmux new -d 'tty >/tmp/t; tmux wait -S done' \\; wait done; cat /tmp/t",
    ],
    ids=["pty.spawn", "script", "tmux"],
)
def test_pseudo_terminals_can_be_opened_inside(hutch, script):
    assert "/dev/pts/" in hutch.sh(script).out


@pytest.fixture(params=["run", "exec"])
def inside(request, hutch):
    """The start of a line that runs a command in a sandbox with the caller's folder."""
    if request.param == "run":
        yield "hutch run -q --ro ."
    else:
        with started(hutch, "--ro", ".") as box:
            yield f"hutch exec {box.id}"


CLIPBOARD = [
    b"\x1b]52;c;aGk=\x07",
    b"\x1b]052;c;?\x1b\\",
    b"\x1b]5\n2;c;aGk=\x07",
    b"\x1b]5522;type=read;aGk=\x1b\\",
    b"\x1b]1337;Copy=:aGk=\x07",
    b"\x1b]1337;CopyToClipboard=\x07",
    b"\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
    b"\x1bP\x1b]52;c;aGk=\x07\x1b\\",
    b'\x1bP@kitty-cmd{"cmd":"get-text"}\x1b\\',
]


def test_clipboard_is_out_of_reach(hutch, screen, inside):
    hutch.write("sent", b"<" + b"".join(CLIPBOARD) + b"\x9d52;\xc2\x9d52;\x1b]2;title\x07>")
    assert "\x1b]52;c;aGk=\x07" in screen.enter("cat sent", PROMPT)
    for command in ("cat sent", "dd if=sent bs=1 status=none"):
        seen = screen.enter(f"{inside} {command}", PROMPT)
        assert seen.endswith(f"<\ufffd52;\ufffd52;\x1b]2;title\x07>{PROMPT}")
    assert screen.enter(f"{inside} cat sent | cmp - sent; echo same=$?", PROMPT).count("same=0")


def test_second_terminal_is_filtered_and_reset_too(hutch):
    (first, output), (second, errors) = pty.openpty(), pty.openpty()
    hutch.sh(r"printf '\033]52;c;aGk=\007\033[?25l' >&2", "-q", stdout=output, stderr=errors)
    os.write(errors, b".")
    seen = b""
    while not seen.endswith(b"."):
        seen += os.read(second, 100)
    for fd in (first, output, second, errors):
        os.close(fd)
    assert seen == b"\x1b[?25l\x1b[?25h."


MODES_ON = "\x1b[?1049h\x1b[>1u\x1b[?1003;2004h\x1b[?25l"
MODES_OFF = "\x1b[<u\x1b[?1049l\x1b[?1003l\x1b[?2004l\x1b[?25h"


@pytest.mark.parametrize("ending", ["exit", "kill -9 $$", "sleep 100"])
def test_modes_are_reset_at_the_end(hutch, screen, inside, ending):
    hutch.write("modes", MODES_ON + "ready")
    screen.enter(f"{inside} sh -c 'cat modes; {ending}'", "ready")
    if "sleep" in ending:
        os.kill(os.tcgetpgrp(screen.master), signal.SIGHUP)
    assert MODES_OFF in screen.expect(PROMPT)


def test_modes_are_off_while_hutch_is_suspended(hutch, screen, inside):
    hutch.write("modes", MODES_ON + "ready")
    screen.enter(f"{inside} sh -c 'cat modes; read line'", "ready")
    screen.type("\x1a")
    assert MODES_OFF in screen.expect(PROMPT)
    assert "\x1b[?1003h" in screen.enter("fg", r"\?25l")
    assert MODES_OFF in screen.enter("", PROMPT)


def test_full_screen_program_draws_the_same_as_outside(hutch, screen):
    hutch.write(
        "draw.py",
        "import curses, locale\n"
        "locale.setlocale(locale.LC_ALL, 'C.UTF-8')\n"
        "def draw(window):\n"
        "    curses.curs_set(0); curses.mousemask(-1); curses.init_pair(1, 2, 3); window.box()\n"
        "    window.addstr(3, 4, 'gr\\u00fc\\u201d', curses.color_pair(1) | curses.A_BOLD)\n"
        "    window.refresh()\n"
        "curses.wrapper(draw); print('done')\n",
    )

    def drawn(prefix):
        return screen.enter(f"{prefix} {PYTHON} draw.py", "done").split("\n", 1)[1]

    outside = drawn("")
    screen.expect(PROMPT)
    assert "grü”" in outside
    assert drawn("hutch run -q --ro .") == outside
