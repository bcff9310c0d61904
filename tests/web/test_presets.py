"""Presets are plain config files, and an agent's keeps each project's home apart."""

import json
import re
import shutil

import pytest

from api_server import KEY
from hutchbox import Pool, SandboxError

pytestmark = pytest.mark.once

AGENTS = ["claude", "codex", "gemini", "opencode", "aider"]
REGISTRIES = ["pypi", "npm", "crates", "debian", "github"]


def plan(hutch, *options, **env):
    text = hutch.call("run", "--dry-run", *options, "true", env=env).out
    return dict(re.findall(r"(?m)^([a-z-]+) +(.*)$", text))


def test_each_preset_is_a_config_file_that_grants_no_folder(hutch):
    listed = json.loads(hutch.call("preset", "list", "--json").out)
    assert [it["name"] for it in listed] == AGENTS + REGISTRIES
    for name in AGENTS + REGISTRIES:
        copy = hutch.write(f"{name}.toml", hutch.call("preset", "show", name).out)
        env = {"OPENAI_API_KEY": KEY}
        assert plan(hutch, "--preset", name, **env) == plan(hutch, "--config", copy, **env)
        keys = json.loads(hutch.call("preset", "show", "--json", name).out).keys()
        assert ("home" in keys, keys & {"ro", "rw", "cow"}) == (name in AGENTS, set())
    hutch.run("--preset=cladue", "true").assert_refused("claude")


def test_options_go_over_presets(hutch):
    both = plan(hutch, "--preset=claude", "--preset=pypi", "--memory=1G")
    assert {"api.anthropic.com:443", "pypi.org:443"} < {*both["allow-net"].split()}
    assert (both["memory"], both["secret"]) == ("1G", "none")

    def secrets(*options):
        return plan(hutch, "--preset=claude", *options, ANTHROPIC_API_KEY=KEY)["secret"]

    assert secrets() == "ANTHROPIC_API_KEY@api.anthropic.com:443"
    assert secrets("--secret=ANTHROPIC_API_KEY@gateway.test") == "ANTHROPIC_API_KEY@gateway.test"
    assert secrets("--env=ANTHROPIC_API_KEY") == "none"


def test_a_login_lasts_and_no_other_project_sees_it(hutch):
    one, two = hutch.mkdir("one/app"), hutch.mkdir("two/app")
    # As Claude Code saves it.
    save = "echo in >~/.claude.json.new && mv ~/.claude.json.new ~/.claude.json"

    def login(*options, cwd):
        return hutch.sh("cat ~/.claude.json", "--preset=claude", *options, cwd=cwd).stdout

    assert hutch.sh(save, "--preset=claude", "--rw=.", cwd=one).code == 0
    assert login("--rw=.", cwd=one) == login("--cow=.", "--ro", two, cwd=one) == "in\n"
    assert login("--rw", one, cwd=hutch.folder) == "in\n"
    assert login("--rw=.", cwd=two) == login("--rw", two, cwd=one) == ""
    assert login("--rw", one, "--rw", two, cwd=hutch.folder) == ""
    results = ("--ro=.", "--rw", hutch.mkdir("results"))
    assert hutch.sh(save, "--preset=claude", *results, cwd=one).code == 0
    assert (login(*results, cwd=one), login(*results, cwd=two)) == ("in\n", "")
    shutil.rmtree(one)
    assert login("--rw=.", cwd=hutch.mkdir(one)) == ""


@pytest.mark.parametrize(
    ("agent", "program"),
    [
        ("claude", ".local/share/claude/versions/2.1.0"),
        ("codex", ".codex/packages/standalone/releases/0.1.0/bin/codex"),
        ("opencode", ".opencode/bin/opencode"),
    ],
)
def test_an_agent_runs_from_where_its_installer_put_it(hutch, agent, program):
    login = hutch.write(f".{agent}/auth.json", "secret")
    path = hutch.write(program, f"#!/bin/sh\necho ran; cat {login} || true\n", 0o755)
    if agent == "codex":
        path.parents[3].joinpath("current").symlink_to(path.parents[1])
        path = path.parents[3] / "current/bin/codex"
    if agent != "opencode":
        assert hutch.outside("ln", "-s", path, hutch.mkdir(".local/bin") / agent).code == 0
    env = {"PATH": f"{hutch.folder}/.local/bin:{hutch.folder}/.opencode/bin:/usr/bin"}
    assert hutch.outside(agent, env=env).out == "ran\nsecret"
    project = hutch.mkdir("project")
    assert hutch.run("--preset", agent, "--rw=.", agent, cwd=project, env=env).out == "ran"


def test_a_file_for_etc_is_there_and_read_only(hutch):
    script = "cat /etc/app/a.conf; test -s /etc/passwd"
    assert hutch.sh(script, "--etc=app/a.conf=1", "--etc=app/a.conf=2").out == "2"
    assert hutch.attempt("open('/etc/a', 'w')", "--etc=a=1") in ("EROFS", "EACCES")
    for entry in "../usr/a=1", "/etc/a=1", "a":
        hutch.run("--etc", entry, "true").assert_refused("app/app.conf=TEXT")


def test_a_pool_refuses_an_agents_home(hutch, sdk, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(hutch.folder))
    with pytest.raises(SandboxError, match="can't have a home"):
        Pool(size=1, preset="claude")
