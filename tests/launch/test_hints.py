"""When hutch is why a command failed, or a habit from another tool does not fit, it says so."""

import json

import pytest

from harness import PYTHON
from hutchbox import Sandbox, SandboxError
from terminal import PROMPT, shell_on_terminal

SLIPS = [
    ("run -v a:b true", "--rw PATH"),
    ("run --volume=a:b true", "--rw PATH"),
    ("run -e A=1 true", "--env NAME=VALUE"),
    ("exec -e A=1 box true", "--env NAME=VALUE"),
    ("run --env-file .env true", "--config"),
    ("run -it sh", "leave it out"),
    ("start --network none", "--allow-net"),
    ("run -w /tmp true", "--cwd"),
    ("run --timeout 1h30 true", "1h30m"),
    ("run 'echo hi'", "sh -c"),
    ("run cd /tmp", "sh -c"),
    ("run A=1 true", "--env"),
    ("run debian:12 true", "--image"),
    ("run --config box.yaml true", "YAML"),
    ("python3 x.py", "hutch run -- PROGRAM"),
]


def test_a_habit_from_another_tool_gets_the_option_for_it(hutch):
    hutch.write("box.yaml", "# The project\nrw:\n  - .\n")
    for line, fix in SLIPS:
        result = hutch.outside("sh", "-c", f"hutch {line}")
        assert result.code in (125, 127), (line, result)
        assert result.messages(fix), (line, result)
        assert "as a value" not in result.stderr


def test_a_duration_may_have_several_parts(hutch):
    plans = [hutch.run("--timeout", it, "true").report["enforced"] for it in ("1m30s", "90", "91")]
    assert plans[0] == plans[1] != plans[2]


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(hutch):
    file, elsewhere = hutch.write("x/file", "home"), hutch.mkdir("elsewhere")
    hutch.write("box.json", json.dumps({"ro": ["x"]}))
    for options in (["--ro=~/x"], ["--ro", "~/x"], ["--config=~/box.json"]):
        assert hutch.call("run", *options, "cat", file, cwd=elsewhere).out == "home"
    hutch.write("elsewhere/~/x/file", "literal")
    assert hutch.call("run", "--ro=~/x:/x", "cat", "/x/file", cwd=elsewhere).out == "literal"


def test_dry_run_in_the_sdk_names_the_command_for_it(sdk):
    with pytest.raises(SandboxError, match="--dry-run"):
        Sandbox(dry_run=True)


def test_a_refused_call_is_named(hutch):
    trace = ("strace", "-o", "/dev/null", "true")
    assert hutch.outside(*trace).code == 0
    assert hutch.run(*trace).messages("add --seccomp debug")
    allowed = hutch.run("--seccomp", "debug", *trace)
    assert (allowed.code, allowed.messages("--seccomp")) == (0, [])
    assert hutch.outside("unshare", "-U", "true").code == 0
    assert hutch.sh("cd /; unshare -U true").messages("unshare needs namespaces")
    assert hutch.sh("/bin/true; /bin/true", "--seccomp", "strict").messages("--seccomp default")


def test_a_kill_by_the_filter_is_named(hutch):
    group = {"reason": "A test.", "action": "kill_process", "syscalls": ["uname"]}
    profile = json.dumps({"version": 1, "extends": "default", "groups": [group]})
    assert hutch.run("--seccomp", hutch.write("p.json", profile), "uname").messages("SIGSYS")
    assert hutch.run("uname").out == "Linux"


def test_a_missing_grant_is_named_and_the_advice_works(hutch):
    hutch.write("Makefile", "all:\n\t@true\n")
    data, out = hutch.write("data.txt"), hutch.mkdir("out")
    for script, given, advice, mended in (
        ("make", (), "add --rw .", ("--rw", ".")),
        (f"cat {data} && true", (), f"add --ro {data}", ("--ro", data)),
        (f"echo 1 >{out}/new", (), f"add --rw {out}", ("--rw", out)),
        ("touch made", ("--ro", "."), "--rw or --cow", ("--rw", ".")),
    ):
        assert hutch.sh(script, *given).messages(advice), script
        assert hutch.sh(script, *mended).code == hutch.outside("sh", "-c", script).code == 0
    assert hutch.run("curl", "-s", "http://127.0.0.1:1").messages("--allow-net")


def test_an_ordinary_failure_gets_no_hint(hutch):
    hutch.write("Makefile", "all:\n\t@false\n")
    assert not hutch.sh("echo mount >/tmp/a; cat missing /etc/passwd").messages()
    assert not hutch.run("--ro", ".", "make").messages()


def test_on_a_terminal_the_error_itself_is_the_clue(hutch):
    hutch.write("write.py", "open('new', 'w')")
    hutch.write("call.py", "import os; os.chroot('/')")
    with shell_on_terminal(hutch) as screen:
        assert "--rw and --cow" in screen.enter(f"hutch run --ro . {PYTHON} write.py", PROMPT)
        assert "--audit FILE" in screen.enter(f"hutch run --ro . {PYTHON} call.py", PROMPT)
        assert "--rw and" not in screen.enter(f"hutch run --rw . {PYTHON} write.py", PROMPT)


@pytest.mark.parametrize("is_full_screen", [True, False])
def test_lines_wait_until_a_full_screen_program_has_ended(hutch, is_full_screen):
    enter, leave = ("\\033[?1049h", "\\033[?1049l") if is_full_screen else ("", "")
    connect = "true 2>/dev/null </dev/tcp/refused.invalid/80; echo tried"
    hutch.write("app", f"printf '{enter}ready'; read; {connect}; read; printf '{leave}'")
    with shell_on_terminal(hutch) as screen:
        screen.enter("hutch run --ro . --allow-net localhost:1 bash app", "ready")
        seen = screen.enter("", "tried" if is_full_screen else "refused.invalid")
        seen += screen.enter("", PROMPT)
    assert seen.count("hutch: refused") == 1
    assert seen.find("\x1b[?1049l") < seen.index("refused.invalid")
