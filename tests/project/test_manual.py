"""The completions work in a shell, and the manual page in `man`."""

import re

import pytest

pytestmark = pytest.mark.once


def test_bash_completes_an_option(hutch):
    script = """source <(hutch completions bash)
        COMP_WORDS=(hutch run --roo) COMP_CWORD=2; _hutch hutch --roo run; echo "${COMPREPLY[@]}"
    """
    assert hutch.outside("bash", "-c", script).out == "--rootfs"


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script(hutch, shell):
    assert "max-output" in hutch.call("completions", shell).out


def test_unknown_shell_is_refused(hutch):
    hutch.call("completions", "csh").assert_refused("csh", "bash")


def test_manual_holds_every_option(hutch):
    shown = hutch.outside("man", "--warnings", "--nh", "-l", "-", input=hutch.call("manual").stdout)
    assert shown.stderr == ""
    options = set(
        re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", hutch.call("run", "-h").out, re.MULTILINE)
    )
    assert "--hide" in options
    assert options <= set(re.findall(r"--[a-z-]+", shown.out))
    assert "HUTCH DOCTOR" in shown.out
