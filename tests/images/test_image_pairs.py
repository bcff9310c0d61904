"""An image with each feature of a live sandbox: the pair works, or is refused by name."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import tomllib

import pytest

import images
from cell_users import as_contained, value
from collector import collecting, values
from harness import PATIENCE_SECONDS, PYTHON
from hutchbox import Job, Pool, Sandbox, SandboxError, e2b
from live import eventually, started
from mcp_client import served
from policies import ANY_GRANT, policy
from sdk import script_environment
from wheels import INSTALL, add_wheel


def test_an_image_without_python_runs_all_but_cells(contained, busybox):
    def check(box):
        with pytest.raises(SandboxError, match="need Python, and python3 is not"):
            box.run_python("1")
        with pytest.raises(SandboxError, match="in image=, and python9 is not there"):
            Sandbox(image=busybox, python="python9")

    as_contained(contained, check, image=busybox)


@pytest.mark.slow
@pytest.mark.parametrize("user", ["root", "tester"])
def test_cells_use_the_images_python_and_import_what_pip_installs(contained, debian, user):
    wheels = add_wheel(contained, "one", 1).parent
    place = "/usr/local/lib/" if user == "root" else "/tmp/.local/lib/"
    who = {} if user == "root" else {"user": "1234", "env": {"HOME": "/tmp"}}

    def check(box):
        facts = "import os, sys; os.getuid(), sys.executable"
        assert value(box, facts) == repr((1234 if who else 0, "/usr/bin/python3"))
        assert box.run_python("import one").error.name == "ModuleNotFoundError"
        found = value(box, f"%pip {INSTALL} one\nimport one; one.__file__")
        assert found.startswith(f"'{place}")
        assert box.run("python3 -c 'import one; one.main()'").stdout == "1\n"

    as_contained(contained, check, image=debian, ro=f"{wheels}:/wheels", **who)


@pytest.mark.slow
@pytest.mark.ordinary
def test_a_rollback_takes_back_variables_and_what_pip_put_in_the_image(contained, debian):
    wheels = add_wheel(contained, "one", 1).parent

    def check(box):
        value(box, "x = 1")
        mark = box.snapshot()
        assert value(box, f"%pip {INSTALL} one\nimport one; x = 2; one.version") == "1"
        box.rollback(mark)
        assert box.run_python("import one").error.name == "ModuleNotFoundError"
        assert value(box, "x") == "1"

    as_contained(contained, check, image=debian, ro=f"{wheels}:/wheels")


def test_a_detached_sandbox_is_joined_with_its_users(contained, busybox):
    def check(box):
        try:
            box.detach()
            with Sandbox.connect(box.id) as joined:
                assert joined.run("id -un", user="app").stdout == "app\n"
        finally:
            box.close()
        with pytest.raises(SandboxError, match="nowhere"):
            Sandbox(image="oci:nowhere", detached=True)

    as_contained(contained, check, image=busybox, detached=True, timeout="10m")


@pytest.mark.once
@pytest.mark.parametrize("client", ["command", "owned", "detached"])
def test_ctrl_c_during_a_pull_ends_it(contained, client):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE_SECONDS)
        image = f"127.0.0.1:{silent.getsockname()[1]}/slow"
        code = f"import hutchbox; hutchbox.Sandbox(image={image!r}, detached={client != 'owned'})"
        argv = (PYTHON, "-c", code)
        if client == "command":
            argv = (contained.binary, "start", "--image", image)
        how = {"env": script_environment(contained), "start_new_session": True}
        with subprocess.Popen(**contained._popen_options(argv, how)) as process:
            with silent.accept()[0] as pull:
                os.killpg(process.pid, signal.SIGINT)
                assert process.wait(PATIENCE_SECONDS) == -signal.SIGINT
                pull.settimeout(PATIENCE_SECONDS)
                with contextlib.suppress(ConnectionResetError):
                    while pull.recv(1 << 16):
                        pass
            process.communicate(timeout=PATIENCE_SECONDS)
        # A pull that went on would have tried again.
        assert select.select([silent], [], [], 0)[0] == []


def test_a_named_run_takes_commands_of_any_user(contained, busybox):
    name = contained.folder.parent.name
    with contained.running("echo ready; read _", "--image", busybox, "--name", name):
        assert contained.call("exec", "--user", "app", name, "id", "-un").out == "app"


def test_a_pools_jobs_each_get_a_fresh_root(contained):
    images.layout(contained.folder / "image", [images.busybox_layer()], WorkingDir="/var")

    def check(_):
        job = Job(command="cat in >>/etc/out; cp /etc/out .", files={"in": "a"}, collect=["out"])
        with Pool(size=1, image="oci:image") as pool:
            os.chdir("/")
            assert [it.files for it in pool.map([job] * 3)] == [{"out": b"a"}] * 3
        os.chdir(contained.folder)
        with pytest.raises(SandboxError, match="fork=True can't be combined with image="):
            Pool(size=1, image="oci:image", fork=True)

    as_contained(contained, check, image="oci:image")


def test_a_path_is_granted_and_revoked_anywhere_in_the_root(contained, busybox):
    data, out = contained.write("data/note", "read").parent, contained.mkdir("out")
    with started(contained, "--image", busybox) as box:
        assert box.sh(f"cat {data}/note").code == 1
        # The way there is another user's, and closed.
        above = contained.folder
        assert box.sh(f"mkdir -p {above} && chown app {above} && chmod 700 {above}").code == 0
        assert contained.call("grant", box.id, "--ro", data).code == 0
        assert contained.call("grant", box.id, "--rw", out).code == 0
        assert box.sh(f"cat {data}/note", "--user", "app").out == "read"
        assert box.sh(f"echo x >{data}/note").code == 1
        assert box.sh(f"echo made >{out}/new").code == 0
        for path in data, out:
            assert contained.call("revoke", box.id, "--path", path).code == 0
        assert box.sh(f"ls -A {above}").out == ""
    assert (out / "new").stat().st_uid == contained.caller.uid
    assert (data / "note").read_text() == "read"


def test_a_revoke_removes_only_what_its_grant_has_added(contained, busybox):
    data, above = contained.write("in/deep/data/note", "read").parent, contained.folder
    with started(contained, "--image", busybox, "--user", "app") as box:
        for own in "in", "in/deep/data":
            assert box.sh(f"mkdir -p {above}/{own}", "--user", "root").code == 0
            assert contained.call("grant", box.id, "--rw", data).messages("only root can write")
            assert box.sh(f"cat {data}/note").out == "read"
            assert contained.call("revoke", box.id, "--path", data).code == 0
            assert box.sh(f"find {above}").out.split()[-1] == f"{above}/{own}"


def test_commands_go_on_after_their_folder_is_revoked(contained, busybox):
    data = contained.mkdir("data")
    with started(contained, "--image", busybox, "--rw", data, "--cwd", data) as box:
        assert contained.call("revoke", box.id, "--path", data).code == 0
        assert box.sh("pwd; ls /var", "--user", "app").out == "/"


def test_a_later_grant_has_its_masks_and_outlasts_a_rollback(contained, busybox):
    data = contained.write("data/note", "read").parent
    contained.write("data/.env", "TOKEN=secret")

    def check(box):
        mark = box.snapshot()
        box.grant(ro=data)
        box.rollback(mark)
        assert box.run(f"cat {data}/note {data}/.env").stdout == "read"
        box.revoke(path=data)
        assert box.run("ls /var").stdout == ""

    as_contained(contained, check, image=busybox)


def test_under_a_policy_later_grants_are_judged_and_written(contained, busybox):
    first, out = contained.mkdir("first"), contained.mkdir("out")
    data = contained.write("data/open", "read").parent
    contained.write("data/closed", "unread")
    rule = 'allow if { input.action == "read_file"; endswith(input.path, "/open") }'
    options = "--image", busybox, "--ro", f"{first}:/first", *policy(contained, ANY_GRANT, rule)
    with started(contained, *options) as box:
        assert contained.call("grant", box.id, "--ro", data).code == 0
        assert contained.call("grant", box.id, "--rw", out).code == 0
        for user in "root", "app":
            assert box.sh(f"cat {data}/open {data}/closed", "--user", user).stdout == "read"
        assert box.sh(f"echo made >{out}/new").code == 0
        for path in data, out:
            assert contained.call("revoke", box.id, "--path", path).code == 0
        assert box.sh("ls /var").out == ""
    assert (out / "new").read_text() == "made\n"


def test_a_later_grant_follows_no_link_of_the_image(contained, busybox):
    data = contained.write("data/note", "read").parent
    with started(contained, "--image", busybox) as box:
        above = contained.folder
        assert box.sh(f"mkdir -p {above.parent} && ln -s /etc {above}").code == 0
        contained.call("grant", box.id, "--ro", data).assert_refused("link", "DEST")
        contained.call("grant", box.id, "--ro", "/etc").assert_refused("its own")
        assert box.sh("ls /etc/data").code == 1


def test_a_revoke_ends_another_users_holder_and_spares_the_rest(contained, busybox):
    data = contained.write("data/note").parent
    # With a mask in the folder, the kernel can't tell who holds it.
    contained.write("data/.env", "TOKEN=secret")
    count = "ps -o args | grep '^sleep' || true"
    with started(contained, "--image", busybox, "--ro", data, "--cwd", "/") as box:
        line = f"exec >/dev/null 2>&1; sleep 600 3<{data}/note & sleep 601 &"
        assert box.sh(line, "--user", "app").code == 0
        eventually(lambda: len(box.sh(count, "--user", "app").out.splitlines()) == 2)
        assert contained.call("revoke", box.id, "--path", data).code == 0
        assert box.sh(count, "--user", "app").out == "sleep 601"


def test_mcp_serves_an_image_and_says_what_it_is(contained, busybox):
    with served(contained, "--image", busybox, python=None) as server:
        assert "container image oci:" in server.instructions
        assert "commands run as root" in server.instructions
        server.call("write_file", path="/etc/note", content="hi")
        assert server.call("run_command", command="id -un; cat /etc/note") == "root\nhi"
        assert "cells need Python" in server.call("run_python", code="1")


def test_e2bs_template_is_an_image_and_its_users_are_real(contained, busybox):
    def check(_):
        with e2b.Sandbox.create(busybox, detached=False) as box:
            assert box.get_info().template_id == busybox
            assert box.commands.run("id -un").stdout == "root\n"
            assert box.commands.run("id -un; pwd", user="app", cwd="~").stdout == "app\n/home/app\n"
            assert box.files.write("~/a", "mine", user="app").path == "/home/app/a"
            assert box.files.rename("~/a", "~/b", user="app").path == "/home/app/b"
            assert box.commands.run("stat -c %U /home/app/b").stdout == "app\n"
            with pytest.raises(e2b.SandboxException, match="Permission denied"):
                box.files.list("/root", user="app")
            with pytest.raises(e2b.InvalidArgumentException, match="ann"):
                box.commands.run("id", user="ann")
            shell, shown = box.pty.create(e2b.PtySize(24, 80), user="app", timeout=0), []
            box.pty.send_stdin(shell.pid, b"echo uid-$(id -u); exit\n")
            shell.wait(on_pty=shown.append)
            assert b"uid-1000" in b"".join(shown)

    as_contained(contained, check, image=busybox)


def test_a_learned_config_keeps_the_image_and_only_the_files_that_were_used(contained, busybox):
    used = contained.write("data/used", "read")
    contained.write("data/unused")
    options = "--image", busybox, "--user", "app", "--ro", used.parent, "--cwd", "/"
    assert contained.run(*options, "--audit", "log", "--audit-files", "cat", used).out == "read"
    text = contained.call("policy", "learn", "log").out
    config = tomllib.loads(text)
    assert (config["image"], config["user"], config["ro"]) == (busybox, "app", [str(used)])
    learned = "--config", contained.write("learned.toml", text)
    assert contained.sh(f"id -un; ls {used.parent}", *learned).out == "app\nused"


@pytest.mark.once
def test_a_trace_names_the_image_and_the_user(contained, busybox):
    with collecting() as collector:
        traced = contained.within("env", *map("=".join, collector.env.items()))
        with started(traced, "--image", busybox) as box:
            assert box.sh("true", "--user", "app").code == 0
            digest = box.info()["image"]["digest"]
        assert digest in values(collector.sandbox().attributes).values()
        [command] = collector.spans("hutch.command")
        assert values(command.attributes)["hutch.user"] == "app"
