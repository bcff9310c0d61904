"""A kept home with each other feature: the pair works, or is refused by name."""

import json
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from audit_log import records
from harness import PYTHON
from hutchbox import Pool, Sandbox, SandboxError
from live import ask, connect, eventually, post, refusal, started
from marks import workers
from outer import with_mount
from wheels import add_wheel

HOME = ("--home", "h")


@pytest.fixture
def state(hutch, sdk, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(hutch.folder / ".local/state"))


@pytest.mark.parametrize("layers", [(), ("--workspace", "w")], ids=["in memory", "on disk"])
def test_a_rollback_covers_the_home_and_leaves_its_grants(hutch, layers):
    project = hutch.write("project/file", "host\n").parent
    assert hutch.sh("echo earlier > note; mkdir d; touch d/f; chmod 0 d", *HOME).code == 0
    with started(hutch, *HOME, "--cow", f"{project}:/home/user/project", *layers) as box:
        mark = ask(box, "snapshot")["mark"]
        change = "echo later | tee note new project/file /tmp/new; chmod 700 d; rm -r d .config"
        assert box.sh(change).code == 0
        assert ask(box, "rollback", mark=mark)["warnings"] == []
        shown = box.sh("cat note project/file; ls . /tmp .config/git/").out.split()
        assert shown == ["earlier", "host", ".:", "d", "note", "project", ".config/git/:", "/tmp:"]
    assert hutch.sh("ls; cat note; stat -c %a d", *HOME).out.split() == [
        "d",
        "note",
        "earlier",
        "0",
    ]


def test_a_rollback_never_undoes_another_sandboxs_work(hutch):
    with started(hutch, *HOME) as box:
        mark = ask(box, "snapshot")["mark"]
        with started(hutch, *HOME) as other:
            assert other.exec("touch", "theirs").code == 0
            for op, fields in ("snapshot", {}), ("rollback", {"mark": mark}):
                assert "another sandbox uses the home h" in refusal(box, op, **fields)
        assert "has since used the home h" in refusal(box, "rollback", mark=mark)
        mark = ask(box, "snapshot")["mark"]
        assert box.exec("touch", "ours").code == 0
        assert ask(box, "rollback", mark=mark)["event"] == "rolled_back"
        assert box.exec("ls").out == "theirs"


@pytest.mark.slow
@pytest.mark.parametrize("end", ["stop", "kill", "kill_with_worker"])
def test_an_end_during_a_rollback_leaves_the_home_whole(hutch, end):
    folder = hutch.folder / ".local/state/hutch/homes/h/files/d"
    with started(hutch, *HOME) as box, connect(box) as client:
        assert box.sh("mkdir d; cd d; seq 5000 | xargs touch").code == 0
        mark, pid = ask(box, "snapshot")["mark"], box.info()["pid"]
        assert box.sh("rm -r d").code == 0
        post(client, "rollback", mark=mark)
        eventually(folder.exists)
        if end == "stop":
            assert hutch.call("stop", box.id).code == 0
        else:
            for process in [pid, *(workers(pid) if end == "kill_with_worker" else [])]:
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
    after = hutch.sh("ls d | wc -l", *HOME)
    is_told = bool(after.messages("rollback of the home h was cut short"))
    assert (after.out == "5000" and not is_told) or (is_told and end == "kill_with_worker"), after
    assert hutch.sh("true", *HOME).stderr == ""


@pytest.mark.once
@pytest.mark.parametrize("kept", ["home", "workspace"])
def test_little_memory_shrinks_scratch_space_and_not_what_is_kept(hutch, kept):
    project = hutch.mkdir("project")
    options = HOME if kept == "home" else ("--cow", project, "--cwd", project, "--workspace", "w")
    assert hutch.sh("fallocate -l 40M big", *options).code == 0
    with started(hutch, *options, "--memory", "64M") as box:
        assert box.info()["enforced"]["limits"]["disk"] == 1 << 30
        assert box.sh("ls; df -BM --output=size /tmp").out.split() == ["big", "1M-blocks", "32M"]


def test_the_quota_covers_the_home_and_a_workspace_together(hutch):
    options = (*HOME, "--cow", hutch.mkdir("project"), "--workspace", "w")
    fill = f"head -c 3M /dev/zero | tee a > {hutch.folder}/project/b"
    assert hutch.sh(fill, *options).code == 0
    hutch.run(*options, "--disk", "5M", "true").assert_refused("home h", "--cow", "--disk 5M")
    assert hutch.run(*HOME, "--disk", "5M", "true").code == 0


def test_git_has_the_callers_settings_of_today_and_keeps_its_own(hutch):
    project = hutch.mkdir("project")
    assert hutch.outside("git", "init", "-q", project).code == 0
    hutch.write("project/.env", "secret")
    options, show = (*HOME, "--rw", project), f"git config user.name; git -C {project} status -s"
    hutch.write(".gitconfig", "[user]\nname = First")
    with hutch.running(f"echo ready; read _; {show}", *options) as first:
        assert hutch.sh("git config --global pull.rebase true", *HOME).code == 0
        hutch.write(".gitconfig", "[user]\nname = Second")
        assert hutch.sh(f"{show}; git config pull.rebase", *options).out == "Second\ntrue"
        assert first.communicate("\n")[0] == "First\n"
    with started(hutch, *HOME) as box:
        assert box.sh("git config user.name").stdout == ""
        assert hutch.call("grant", box.id, "--rw", project).code == 0
        assert box.sh(show).out == "Second"


def test_a_home_follows_when_a_grant_takes_its_usual_place(hutch):
    assert hutch.sh("echo kept > note", *HOME).code == 0
    homes = hutch.write("homes/ada/file", "granted").parents[1]
    result = hutch.sh("echo ~; cat ~/note /home/ada/file", *HOME, "--ro", f"{homes}:/home")
    assert result.out.split() == ["/run/home", "kept", "granted"]


def test_a_policy_judges_a_grant_in_the_home_and_the_log_names_the_home(hutch):
    data = hutch.write("data/open", "read").parent
    hutch.write("data/shut")
    rule = 'package agent.sandbox\nallow if not endswith(object.get(input, "path", ""), "shut")'
    options = ("--policy", hutch.write("p.rego", rule), "--audit", "log", "--audit-files")
    script = "cat data/open data/shut; touch own; cat own"
    result = hutch.sh(script, *HOME, *options, "--ro", f"{data}:/home/user/data")
    assert result.out == "read"
    assert "Permission denied" in result.stderr
    assert records(hutch.folder / "log", "start")[0]["options"]["home"] == "h"
    assert json.loads(hutch.call("policy", "learn", "log", "--json").out)["home"] == "h"
    assert hutch.sh("ls", *HOME).out == "own"


def test_the_network_starts_with_a_home(hutch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        code = f"socket.create_connection(('127.0.0.1', {port}))"
        assert hutch.attempt(code, *HOME, "--allow-net", f"localhost:{port}") == "ok"


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.usefixtures("state")
def test_packages_last_and_a_snapshot_has_both_variables_and_files(hutch):
    package = add_wheel(hutch, "lasting", 1)
    with Sandbox(home="h", ro=package.parent, quiet=True) as box:
        assert box.info()["kept_home"] == "h"
        assert box.run(f"pip install --no-index {package}").ok
        box.run_python("x = 1")
        box.files.write("note", "first")
        mark = box.snapshot()
        box.run_python("x = 2; open('note', 'w').write('second')")
        box.rollback(mark)
        assert box.run_python("x").text == "1"
    with Sandbox(home="h", quiet=True) as box:
        assert box.run_python("import lasting; open('note').read()").text == "'first'"


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.usefixtures("state")
def test_pips_helpers_are_renewed_and_also_work_in_a_plain_run(hutch):
    ours = ".local/bin/pip .local/lib/*/site-packages/sitecustomize.py"
    with Sandbox(home="h", python=PYTHON, quiet=True) as box:
        current = box.run(f"cat {ours}").stdout
    older = f"echo 'exit(3) # HUTCH_PYTHON' | tee {ours}; echo own > .local/bin/pip3"
    assert hutch.sh(older, *HOME).code == 0
    with Sandbox(home="h", python=PYTHON, quiet=True) as box:
        assert box.run(f"cat {ours} .local/bin/pip3").stdout == f"{current}own\n"
    stand_in = "echo 'print(42)' > pip.py"
    assert hutch.sh(f"{stand_in}; .local/bin/pip", *HOME).out == "42"


@pytest.mark.once
@pytest.mark.usefixtures("state")
def test_a_pool_is_refused_a_home(hutch):
    with pytest.raises(SandboxError, match="can't have a home"):
        Pool(home="h", python=PYTHON)
    assert not os.path.exists(hutch.folder / ".local")


@pytest.fixture
def namesake(hutch):
    """A caller whose real home has the path of the sandbox's."""
    hutch.write("homes/user/project/file", "granted")
    return with_mount(hutch, hutch.folder / "homes", Path("/home")), {"HOME": "/home/user"}


def test_toolchains_and_later_grants_below_the_real_home_leave_nothing(hutch, namesake):
    venv = hutch.folder / "homes/user/venv"
    assert hutch.outside(PYTHON, "-m", "venv", "--without-pip", venv).code == 0
    (hutch.mkdir("homes/user/bin") / "python").symlink_to("/home/user/venv/bin/python")
    script = """set -e
        hutch run --home h -- /home/user/bin/python -c 'open("/home/user/own", "w")'
        id=$(hutch start --home h --idle-timeout 10m); trap "hutch stop $id" EXIT
        hutch grant $id --ro /home/user/project/file; hutch exec $id -- cat project/file
    """
    caller, env = namesake
    assert caller.outside("sh", "-c", script, env=env).out == "granted"
    assert caller.sh("ls", *HOME, env=env).out == "own"
