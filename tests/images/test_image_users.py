"""A live sandbox in an image: commands and file calls of any user, and control over them all."""

import asyncio
import signal
import time
from types import SimpleNamespace

import pytest

import images
from audit_log import records
from cell_users import as_contained
from hutchbox import AsyncSandbox, SandboxError
from live import ask, connect, eventually, held_up, send, started
from policies import policy

WHO = 'echo "$(id -u):$(id -G):$HOME:$USER"'
ROOT, APP = "0:0:/root:root", "1000:1000 50:/home/app:app"
SLEEPERS = "ps -o comm | grep -c '^sleep' || true"


def test_each_command_has_its_own_user(contained, busybox):
    with started(contained, "--image", busybox) as box:
        assert box.sh(WHO).out == ROOT
        assert box.sh(WHO, "--user", "app").out == APP
        assert box.sh(WHO, "--user", "1000", "--env", "HOME=/x").out == "1000:1000 50:/x:app"
        assert box.sh("id -u; id -g", "--user", "app:staff").out == "1000\n50"
        assert box.sh("grep CapEff /proc/self/status", "--user", "app").out.endswith("0" * 16)
        box.sh("true", "--user", "late").assert_refused("late")
        box.sh("echo late:x:1234:1234::/tmp:/bin/sh >>/etc/passwd")
        assert box.sh(WHO, "--user", "late").out == "1234:1234:/tmp:late"
        assert box.sh(WHO).out == ROOT


def test_the_images_user_is_only_the_default(contained):
    config = {"User": "app", "Env": ["PATH=/bin"], "Entrypoint": ["env"], "Cmd": ["sh"]}
    image = images.layout(contained.folder / "image", [images.busybox_layer()], **config)

    def check(box):
        assert box.run(WHO).stdout.strip() == APP
        assert box.run(WHO, user="root").stdout.strip() == ROOT
        assert box.run("echo pip $PATH $PYTHONPATH $PIP_PREFIX").stdout == "pip /bin\n"
        facts = box.info()["image"]
        assert (facts["user"], facts["entrypoint"], facts["cmd"]) == ("app", ["env"], ["sh"])
        assert facts["digest"].startswith("sha256:")

    as_contained(contained, check, image=image)


def test_a_user_is_refused_where_there_is_only_one(contained, busybox):
    with started(contained) as box:
        box.sh("true", "--user", "root").assert_refused("--image")
        assert "image" not in box.info()
    with started(contained, "--image", busybox, "--single-user") as box:
        assert box.sh("id -u", "--user", "root").out == "0"
        box.sh("true", "--user", "app").assert_refused("--single-user")


def test_file_calls_have_their_users_rights_and_home(contained, busybox):
    contained.write("tree/inner/note", "up")

    def check(box):
        files = box.files
        files.write("/root/secret", "root's")
        assert files.read("~/secret") == "root's"
        for call in files.read, files.stat, files.exists, files.remove, files.mkdir:
            with pytest.raises(PermissionError):
                call("/root/secret", user="app")
        files.write("~/made/own", "app's", user="app")
        files.upload("tree", "~/tree", user="app")
        files.move("~/made/own", "~/moved", user="app")
        assert [it.name for it in files.list("~", user="app")] == ["made", "moved", "tree"]
        assert files.stat("~", user="app").name == "app"
        owners = box.run("stat -c %u:%g made moved tree/inner/note", cwd="~", user="app")
        assert owners.stdout.split() == ["1000:1000"] * 3
        assert files.download("~/tree", "back", user="app").files == 1
        for user in "nobody-at-all", "", ":staff", "app:none":
            with pytest.raises(SandboxError) as caught:
                files.exists("/", user=user)
            assert caught.value.kind == "invalid_input"
            with pytest.raises(SandboxError, match=r"user|group"):
                box.run("true", user=user)

        async def twin():
            async with AsyncSandbox.connect(box.id) as joined:
                done = await joined.run("id -un", user="app")
                return done.stdout, await joined.files.read("~/moved", user="app")

        assert asyncio.run(twin()) == ("app\n", "app's")

    as_contained(contained, check, image=busybox)
    assert (contained.folder / "back/inner/note").read_text() == "up"


def test_another_users_streams_and_terminal_are_its_own(contained, busybox):
    def check(box):
        done = box.run("cat /dev/stdin >/dev/stdout; echo b >/dev/stderr", stdin="a", user="app")
        assert (done.stdout, done.stderr) == ("a", "b\n")
        line = 'stat -c %u "$(tty)" >"$(tty)"; stty size >/dev/tty'
        assert box.run(line, user="app", pty=(7, 9)).stdout.split() == ["1000", "7", "9"]

    as_contained(contained, check, image=busybox)


def test_another_users_processes_are_signalled_ended_and_named(contained, busybox):
    def check(box):
        with box.run("echo up; exec sleep 600", user="app", background=True) as sleeper:
            eventually(lambda: sleeper.stdout)
            sleeper.signal(signal.SIGTERM)
            assert sleeper.wait().signal == signal.SIGTERM
        with box.run("(setsid sleep 600 &); exec sleep 600", user="app", background=True):
            eventually(lambda: box.run(SLEEPERS, user="app").stdout == "2\n")
        eventually(lambda: box.run(SLEEPERS, user="app").stdout == "0\n")
        box.run("sleep 600 >/dev/null 2>&1 &", user="app")
        eventually(lambda: box.run(SLEEPERS, user="app").stdout == "1\n")
        box.close()
        assert any('still running: "sleep"' in it for it in box.warnings)

    as_contained(contained, check, image=busybox)


def test_another_users_process_is_paused_for_a_snapshot_and_ended_by_a_rollback(contained, busybox):
    def check(box):
        mark = box.snapshot(variables=False)
        box.run("while :; do echo $((n += 1)) >/tmp/log; done >/dev/null 2>&1 &", user="app")
        eventually(lambda: box.files.exists("/tmp/log"))
        box.snapshot(variables=False)
        seen = box.files.read("/tmp/log")
        eventually(lambda: box.files.read("/tmp/log") != seen)
        box.rollback(mark)
        eventually(lambda: "app" not in box.run("ps -o user").stdout)
        assert not box.files.exists("/tmp/log")

    as_contained(contained, check, image=busybox)


def test_another_users_command_is_offered_to_the_kernels_memory_killer(contained, busybox):
    def check(box):
        with box.run("echo $$; exec sleep 600", user="app", background=True) as sleeper:
            eventually(lambda: sleeper.stdout)
            assert box.files.read(f"/proc/{int(sleeper.stdout)}/oom_score_adj") == "1000\n"

    as_contained(contained, check, image=busybox)


def test_another_users_command_is_what_the_memory_limit_takes(contained, busybox):
    with started(contained, "--image", busybox, "--memory", "64M") as box:
        result = box.exec(
            "dd", "if=/dev/zero", "of=/dev/null", "bs=200M", options=("--user", "app")
        )
        assert result.messages("memory limit"), result
        # The root is on disk, so a low memory limit leaves it its room.
        assert box.info()["enforced"]["limits"]["disk"] == 10 << 30
        assert box.sh("echo alive").out == "alive"


@pytest.mark.slow
@pytest.mark.ordinary
def test_another_users_sleep_keeps_the_sandbox_from_being_idle(contained, busybox):
    def start():
        options = "--image", busybox, "--idle-timeout=1s", "--timeout=10m"
        return SimpleNamespace(id=contained.call("start", *options).out)

    found, hold = held_up(contained, start)
    inside = "exec", "--user", "app", found.id, "sh", "-c"
    try:
        with hold:
            assert contained.call(*inside, "sleep 600 >/dev/null 2>&1 &").code == 0
            eventually(lambda: contained.call(*inside, SLEEPERS).out == "1")
        time.sleep(3)
        assert contained.call(*inside, SLEEPERS).out == "1"
    finally:
        contained.call("stop", found.id)


def test_the_policy_and_the_log_see_who_runs_a_command(contained, busybox):
    rule = 'deny contains "not as root" if { input.action == "run_command"; input.user != "app" }'
    options = "--image", busybox, *policy(contained, rule)
    assert contained.run(*options, "true").code == 126
    assert contained.run(*options, "--user", "app", "true").code == 0
    with started(contained, *options, "--audit", "log") as box:
        assert box.sh("true", "--user", "app").code == 0
        assert "not as root" in box.sh("true").stderr
        assert ask(box, "user", user="app") == {
            "event": "user",
            "uid": 1000,
            "gid": 1000,
            "home": "/home/app",
        }
    assert [it["user"] for it in records(contained.folder / "log", "command")] == ["app"]


def test_a_rule_against_root_catches_each_of_its_spellings(contained, busybox):
    options = "--image", busybox, *policy(contained, 'deny if input.user == "root"')
    assert contained.run(*options, "--user", "0", "true").code == 126
    with started(contained, *options) as box:
        assert contained.call("exec", box.id, "--user", "app", "true").code == 0
        for user in "root", "0", "00", "root:staff":
            assert contained.call("exec", box.id, "--user", user, "true").code == 126


def test_a_permit_holds_only_for_its_user(contained, busybox):
    rule = 'deny contains "no" if { input.action == "run_command"; input.user != "app" }'
    with started(contained, "--image", busybox, *policy(contained, rule)) as box:
        for user, answer in ("app", "started"), ("root", "error"):
            with connect(box) as client:
                assert send(client, "permit", argv=["true"], user="app")["event"] == "permitted"
                assert send(client, "exec", argv=["true"], user=user)["event"] == answer
