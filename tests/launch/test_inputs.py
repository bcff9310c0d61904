"""Habits from other tools are refused, long lists stay cheap, and odd names stay text."""

import json

import pytest

from hutchbox import Sandbox, SandboxError
from live import refusal, started

HABITS = [
    ("rw", ".:/b:ro", "--ro"),
    ("rw", ".:/b:z,RO", "--ro"),
    ("rw", ".:/b,readonly=true", "--ro"),
    ("rw", ".:ro", "--ro"),
    ("ro", ".:/b:rw", "--rw"),
    ("cow", ".:/b:cached", "--ro"),
    ("allow_net", "all", "'*'"),
    ("allow_net", "ANY:443", "'*:PORT'"),
    ("allow_net", "none", "no network"),
    ("allow_net", "host", "localhost:PORT"),
    ("allow_net", "tcp:22", "HOST:PORT"),
    *(
        ("env", slip, "NAME=VALUE")
        for slip in ("A:1", "A,B", "AWS_*", ".env", "$A", "A = 1", "export A=1", "A+=1", "A:=1")
    ),
]
NAME, SPELLED = "a\u202eb\x9bc\nd", r"a\u202eb\u009bc\nd"


def test_habit_is_refused_as_a_flag_and_in_a_config(hutch):
    for key, value, fix in HABITS:
        flag = "--" + key.replace("_", "-")
        hutch.call("run", flag, value, "echo", "ran").assert_refused(flag, fix)
        config = hutch.write("box.json", json.dumps({key: [value]}))
        hutch.call("run", "--config", config, "echo", "ran").assert_refused(flag, fix)


def test_habit_is_refused_in_the_sdk(box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for key, value, fix in HABITS:
        with pytest.raises(SandboxError) as caught:
            Sandbox(**{key: [value]}).close()
        assert fix in str(caught.value)
    with pytest.raises(SandboxError, match="host named all"):
        box.grant(allow_net="all")
    with pytest.raises(SandboxError, match="NAME=VALUE"):
        box.run("true", env={"A ": "1"})


def test_habit_is_refused_in_a_live_sandbox(hutch):
    with started(hutch) as box:
        hutch.call("grant", box.id, "--allow-net", "all").assert_refused("'*'")
        assert "'*'" in refusal(box, "grant", allow_net="all")
        hutch.call("grant", box.id, "--rw", ".:/b:ro").assert_refused("--ro")
        hutch.call("grant", box.id, "--rw", ".:/b").assert_refused("only at launch")
        box.sh("echo ran", "--env", "A:1").assert_refused("NAME=VALUE")
        box.sh("echo ran", "--timeout", "0").assert_refused("--timeout")
        assert box.info()["grants"] == []
    hutch.call("start", "--idle-timeout", "0").assert_refused("none")


def test_names_that_only_look_like_a_habit_work(hutch):
    hutch.write("data:ro/file", "x")
    grants = ("--ro", "data:ro", "--ro", "data:ro:/b:ro/", "--ro", "data:ro:/node:alpine")
    assert hutch.run(*grants, "cat", "/b:ro/file", "/node:alpine/file").out == "xx"
    options = ("--env", "Logging:Level=a, b", "--env", "my.name", "--env", "UNSET")
    shown = hutch.run(*options, "env", env={"my.name": "1"}).out.splitlines()
    assert {"Logging:Level=a, b", "my.name=1"} < set(shown)
    assert hutch.call("run", "--dry-run", "--allow-net", "all.test", "true").code == 0


def test_value_in_a_mistyped_variable_is_not_repeated(hutch):
    result = hutch.run("--audit", "log", "--env", "TOKEN:hush", "true")
    result.assert_refused("TOKEN")
    assert "hush" not in f"{result}{(hutch.folder / 'log').read_text()}"


def test_eighty_thousand_variables_arrive(hutch):
    names = [f"V{number}" for number in range(80_000)]
    config = {"env": ["V7=old", *(f"{name}=" for name in names)]}
    hutch.write("box.json", json.dumps(config, separators=(",", ":")))
    # A second would do. Comparing each name with every other takes minutes.
    limited = hutch.within("prlimit", "--cpu=15")
    shown = limited.run("--config", "box.json", "env").out.splitlines()
    assert [line for line in shown if line[0] == "V"] == [f"{name}=" for name in names]


@pytest.mark.parametrize(
    ("key", "form", "limit"),
    [
        ("allow_net", "h{}.test", 1024),
        ("allow_private", "[fd00::{}]", 1024),
        ("toolchain", "sh", 256),
    ],
)
def test_list_works_up_to_its_limit(hutch, key, form, limit):
    def run(count):
        hutch.write("box.json", json.dumps({key: [form.format(n) for n in range(count)]}))
        return hutch.run("--config", "box.json", "echo", "ran")

    assert run(limit).out == "ran"
    run(limit + 1).assert_refused(key.replace("_", "-"), limit)


def assert_spelled(text):
    assert SPELLED in text
    assert text.replace("\n", "").isprintable()


def test_odd_name_is_spelled_out_in_errors_warnings_hints_and_the_report(hutch):
    missing = hutch.run("--ro", NAME, "true")
    file = hutch.write(NAME)
    hinted = hutch.run("sh", "-c", "exit 1", file)
    (hutch.folder / "link").hardlink_to(file)
    warned = hutch.run("--ro", ".", "--hide", NAME, "true")
    for result in (missing, hinted, warned):
        assert_spelled(result.stderr)
        assert_spelled(" ".join([result.report.get("error", ""), *result.report["warnings"]]))
    assert "\u202e" not in hutch.call("run", f"--{NAME}").stderr


@pytest.mark.parametrize("options", [(), ("--without", "namespaces")], ids=["plain", "fenced"])
def test_odd_name_is_spelled_out_in_a_dry_run(hutch, options):
    folder = hutch.mkdir(NAME)
    plan = hutch.call("run", "--dry-run", *options, "--ro", ".", "true", cwd=folder).out
    assert_spelled(plan)
    assert "c\nd" not in plan


def test_odd_name_keeps_its_meaning_in_json(hutch):
    folder = hutch.mkdir(NAME)
    with started(hutch, "--ro", folder) as box:
        assert_spelled(hutch.call("ps", "--json").out)
        assert box.info()["grants"][0]["path"] == str(folder)


def test_odd_name_is_spelled_out_in_the_sdk(sdk, tmp_path):
    file = tmp_path / NAME
    with pytest.raises(SandboxError) as caught:
        Sandbox(ro=file)
    assert_spelled(str(caught.value))
    file.touch()
    (tmp_path / "link").hardlink_to(file)
    with Sandbox(ro=tmp_path, hide=file, quiet=True) as box:
        assert_spelled(" ".join(box.warnings))
