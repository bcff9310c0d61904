"""A slip with a secret is refused, and neither the message nor a log repeats its value."""

import json

import pytest

from api_server import KEY
from hutchbox import Sandbox, SandboxError

pytestmark = pytest.mark.once

SECRET = ("--secret", "KEY@a.test")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("--secret", f"{KEY}@a.test"), "not its value"),
        (("--secret", f"KEY={KEY}@a.test"), "not its value"),
        (("--secret", "KEY"), "NAME@HOST"),
        (("--secret", "UNSET@a.test"), "export it"),
        (("--secret", "SHORT@a.test"), "8 to 8192"),
        (("--secret", "LINES@a.test"), "one line"),
        (("--secret", "KEY@*"), "name each host"),
        (("--secret", "KEY@*.com"), "name each host"),
        (("--secret", "KEY@10.0.0.0/8"), "name each host"),
        (("--secret", "KEY@https://a.test"), '"a.test"'),
        ((*SECRET, "--env", "KEY"), "drop the --env"),
        ((*SECRET, "--env", f"COPY={KEY}"), "the variable COPY"),
        ((*SECRET, "--", "echo", f"Bearer {KEY}"), "quote '$KEY'"),
        ((*SECRET, "--etc", f"token={KEY}"), "a file of --etc"),
        ((*SECRET, "--seccomp", "strict"), "strict"),
        ((*SECRET, "--without", "namespaces"), "--without namespaces"),
        (("--config", "both.json"), "not both"),
        (("--config", "typo.json"), "value or file"),
        (("--config", "file.json", "--ro", "key.txt"), "must not reach"),
        (("--max-requests", "5", "--allow-net", "a.test"), "--allow-http"),
        (("--allow-http", "a.test"), '"a.test/*"'),
    ],
)
def test_a_slip_is_refused_without_the_value(hutch, words, advice):
    hutch.write("key.txt", KEY)
    for name, more in {
        "both": {"value": KEY, "file": "key.txt"},
        "typo": {"vaule": KEY},
        "file": {"file": "key.txt"},
    }.items():
        secret = {"name": "KEY", "hosts": ["a.test"], **more}
        hutch.write(f"{name}.json", json.dumps({"secret": [secret]}))
    env = {"KEY": KEY, "SHORT": "abc", "LINES": f"{KEY}\nmore"}
    result = hutch.run("--audit", "log", *words, "true", env=env)
    result.assert_refused(advice)
    assert KEY not in result.stderr + json.dumps(result.report) + (hutch.folder / "log").read_text()


def test_the_plan_names_a_secret_without_its_value(hutch):
    plan = hutch.call("run", "--dry-run", *SECRET, "true", env={"KEY": KEY}).out
    assert "KEY@a.test" in plan
    assert KEY not in plan


def test_a_later_command_or_cell_cannot_carry_the_value_in(hutch, sdk):
    log, secret = hutch.folder / "log", {"name": "KEY", "hosts": ["a.test"], "value": KEY}
    with Sandbox(secret=secret, audit=log) as box:
        for slip in (
            lambda: box.run(f"echo {KEY}"),
            lambda: box.run("true", env={"COPY": KEY}),
            lambda: box.run_python(f"key = {KEY!r}"),
        ):
            with pytest.raises(SandboxError, match="holds the value of the secret KEY"):
                slip()
        assert box.run("echo $KEY").stdout.startswith("sk-hutch")
        assert KEY not in str(box.info())
    assert KEY not in log.read_text()
