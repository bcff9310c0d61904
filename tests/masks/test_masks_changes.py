"""Masks and granted files follow what the host does while a sandbox runs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness import PATIENCE_SECONDS, PYTHON
from hutchbox import Pool, Sandbox
from live import connect, eventually, post, reply, started
from projects import GIT, KEY, SECRET, checkout, fill, outside

SAVES = {
    "rename": "echo {text} >.new; mv .new {name}",
    "backup": "mv {name} {name}~; echo {text} >{name}; rm {name}~",
    "recreate": "rm {name}; echo {text} >{name}",
    "in place": "echo {text} >{name}",
}
# Runs each line that it is sent, and is still in between.
OBEY = 'echo ready; while read -r line; do echo "$(eval "$line" 2>/dev/null)"; done'
# Saves each file in every way, with pauses of about the time that a mount takes.
STORM = """
import os, random, sys, time
random.seed(1)
def write(name):
    with open(name, "w") as file:
        file.write(sys.argv[1])
    os.chmod(name, random.choice([0o600, 0o640, 0o644]))
def pause():
    time.sleep(random.random() ** 3 / 100)
for _ in range(400):
    name, way = random.choice(sys.argv[2:]), random.randrange(3)
    if way == 0:
        write(".new"); os.rename(".new", name)
    elif way == 1:
        os.rename(name, name + "~"); write(name); pause(); os.remove(name + "~")
    else:
        os.remove(name); write(name)
    pause()
"""


def tell(process, line):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def is_mounted_on(process, path):
    """Asks the kernel, as a question to the command would make it run."""
    with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
        (init,) = children.read().split()
    with open(f"/proc/{init}/mountinfo") as table:
        return f" {path} " in table.read()


@pytest.mark.guest
@pytest.mark.parametrize("flag", ["--ro", "--rw", "--cow"])
def test_secret_is_masked_before_the_next_command_however_it_is_saved(hutch, flag):
    project = fill(hutch, [".env", "api/.env", "file"])
    with started(hutch, flag, project, "--cwd", project) as box:
        for save in SAVES.values():
            for name in (".env", "api/.env"):
                outside(hutch, save.format(name=name, text=SECRET), project)
            assert box.sh("cat .env api/.env file").out == "file"
        hutch.write("project/new/deep/.env.local", SECRET)
        hutch.write("project/deploy", KEY)
        result = box.sh(f"grep -r {SECRET} .; true")
        assert result.out == ""
        assert result.messages("masked")


@pytest.mark.once
def test_command_that_is_yet_to_start_is_not_taken_for_a_secrets_author(hutch):
    project = fill(hutch, ["file"])
    with started(hutch, "--rw", project, "--cwd", project) as box, ExitStack() as stack:
        owner, *clients = (stack.enter_context(connect(box)) for _ in range(9))
        for number in range(60):
            hutch.write(f"project/{number}.env", SECRET)
            # A terminal makes the process that a command would run under. A grant calls for a scan.
            post(owner, "grant", ro=str(hutch.mkdir(f"other/{number}")))
            for client in clients:
                post(client, "terminal")
            assert reply(owner)["event"] == "granted"
            assert all(reply(client)["event"] == "terminal" for client in clients)
        assert box.sh("cat *.env file").out == "file"


@pytest.mark.parametrize("flag", ["--ro", "--rw"])
def test_secret_is_masked_again_while_the_command_runs(hutch, flag):
    project = fill(hutch, [".env"])
    with hutch.running(OBEY, flag, ".", cwd=project) as process:
        for save in SAVES.values():
            outside(hutch, save.format(name=".env", text=SECRET), project)
            eventually(lambda: tell(process, "cat .env") == "")
        new = hutch.write("project/api/.env", SECRET)
        eventually(lambda: is_mounted_on(process, new))
        assert tell(process, "cat api/.env; echo done") == "done"


def storm(hutch, project, *names):
    assert hutch.outside(PYTHON, "-ISc", STORM, SECRET, *names, cwd=project).code == 0


@pytest.mark.guest
def test_quick_saves_end_no_sandbox_and_leave_nothing_open(hutch):
    # A mask moves with its file to the backup's name, and there a new one goes on top of it.
    names = [".env", "api/.env", ".envrc", ".mcp.json"]
    project = fill(hutch, [*names, "file"])
    with started(hutch, "--rw", project, "--cwd", project) as box:
        storm(hutch, project, *names)
        assert box.sh("cat .env api/.env .envrc file && ! echo >>.mcp.json").out == "file"


@pytest.mark.guest
@pytest.mark.parametrize("beside", [(), ("--rw", "project")])
def test_granted_file_follows_quick_saves(hutch, beside):
    project = fill(hutch, ["file"])
    with started(hutch, *beside, "--ro", project / "file", "--cwd", project) as box:
        storm(hutch, project, "file")
        outside(hutch, SAVES["rename"].format(name="file", text="last"), project)
        assert box.sh("cat file && ! echo >>file").out == "last"


def test_saved_secret_is_the_hosts_however_late_the_next_look_is(hutch):
    project = fill(hutch, [".env"])
    work = "until test -e stop; do mktemp -p . | xargs cp /etc/passwd; sleep 0.01; done"
    script = f"echo ready; {work}; read _; cat .env"
    with hutch.running(script, "--rw", ".", cwd=project) as process:
        outside(hutch, "rm .env; sleep 0.3", project)
        os.kill(process.pid, signal.SIGSTOP)
        outside(hutch, f"echo {SECRET} >.env; sleep 2.2; touch stop", project)
        os.kill(process.pid, signal.SIGCONT)
        eventually(lambda: is_mounted_on(process, project / ".env"))
        assert process.communicate("\n")[0] == ""


def flood(project):
    """More secrets than can be masked, all at once."""
    folder = project.with_name("flood")
    folder.mkdir(0o755)
    for number in range(4100):
        (folder / f"{number}.env").write_text(SECRET)
    folder.rename(project / "flood")


@pytest.mark.once
def test_cause_of_an_end_reaches_the_running_command_and_later_ones(hutch):
    project, out = fill(hutch, ["file"]), hutch.mkdir("out")
    with (
        started(hutch, "--ro", project, "--rw", out, "--cwd", out) as box,
        ThreadPoolExecutor() as threads,
    ):
        running = threads.submit(box.sh, "touch ready; exec sleep 99")
        eventually((out / "ready").exists)
        flood(project)
        assert running.result().messages("over 4096 paths")
        eventually(lambda: box.info() is None)
        box.sh("true").assert_refused("no live sandbox", "over 4096 paths")


def test_later_grant_is_masked_again_too(hutch):
    project = fill(hutch, [".env"])
    with started(hutch) as box:
        assert hutch.call("grant", box.id, "--rw", project).messages("masked")
        outside(hutch, f"sed -i s/env/{SECRET}/ .env", project)
        assert box.sh(f"cat {project}/.env").out == ""
        assert hutch.call("revoke", box.id, "--path", project).code == 0


def test_mask_follows_a_grant_that_the_sandbox_has_moved(hutch):
    project = fill(hutch, [".env", "file"])
    with started(hutch, "--ro", f"{project}:/tmp/a/project") as box:
        assert box.sh("mv /tmp/a /tmp/b").code == 0
        outside(hutch, f"sed -i s/env/{SECRET}/ .env", project)
        assert box.sh("cat /tmp/b/project/.env /tmp/b/project/file").out == "file"


def test_hidden_file_stays_hidden_when_it_is_replaced(hutch):
    project = fill(hutch, ["notes"])
    with started(hutch, "--rw", project, "--hide", project / "notes", "--hide", "*.db") as box:
        outside(hutch, f"sed -i s/notes/{SECRET}/ notes; echo {SECRET} >new.db", project)
        assert box.sh(f"cat {project}/*; true").out == ""


def test_secret_that_the_sandbox_makes_is_its_own_until_the_host_fills_it(hutch):
    project = fill(hutch, [".env.example", "template"])
    with started(hutch, "--rw", project, "--cwd", project) as box:
        script = "cp .env.example .env; mv template prod.env; sleep 0.2; cat .env prod.env"
        assert box.sh(script).out.split() == [".env.example", "template"]
        script = "for n in 1 2; do echo $n >>.env; sleep 0.2; done; cat .env"
        assert box.sh(script).out.split() == [".env.example", "1", "2"]
        outside(hutch, f"echo {SECRET} >>.env", project)
        assert box.sh("cat .env prod.env").out == "template"


def test_tracked_file_is_masked_once_the_host_adds_to_it(hutch):
    project = checkout(hutch, [".env.test"])
    with started(hutch, "--rw", project, "--cwd", project) as box:
        outside(hutch, f"echo {SECRET} >>.env.test; echo {SECRET} >.env", project)
        script = f"cat .env.test .env; git add -A; {GIT} status --short"
        assert box.sh(script).out == ".env.test"


@pytest.mark.parametrize("has_list", [True, False])
def test_new_secret_is_not_staged_although_the_ignore_file_cannot_be_written(hutch, has_list):
    project = checkout(hutch)
    outside(hutch, "rm -rf .git/info", project)
    if has_list:
        hutch.write("project/.git/info/exclude")
    with started(hutch, "--rw", project, "--cwd", project) as box:
        assert box.sh("rm -rf ~/.config; touch ~/.config").code == 0
        hutch.write("project/.env", SECRET)
        result = box.sh("git add -A; git status --short")
        assert result.out == ("" if has_list else "A  .env")
        assert bool(result.messages("can stage the stand-ins")) != has_list


@pytest.mark.once
def test_cell_and_lease_see_no_secret_that_was_made_while_they_waited(hutch, sdk):
    project = fill(hutch, ["file"])
    with Sandbox(rw=project, cwd=project) as box:
        box.run_python("import glob")
        (project / ".env").write_text(SECRET)
        assert box.run_python("print(open('.env').read())").stdout == "\n"
    with Pool(size=1, ro=project, cwd=project) as pool:
        eventually(lambda: pool.ready == 1)
        (project / "prod.env").write_text(SECRET)
        with pool.sandbox() as leased:
            assert leased.files.read(f"{project}/prod.env") == ""


@pytest.mark.once
def test_rollback_brings_back_no_secret(hutch, sdk):
    project = fill(hutch, ["file", ".env"])
    with Sandbox(cow=project, cwd=project) as box:
        mark = box.snapshot()
        (project / "prod.env").write_text(SECRET)
        box.run("echo more >>file")
        box.rollback(mark)
        assert box.run("cat .env prod.env file").stdout == "file\n"


def test_without_namespaces_a_new_secret_ends_the_sandbox(hutch):
    project = fill(hutch, ["file"])
    with hutch.running(OBEY, "--without", "namespaces", "--ro", ".", cwd=project) as process:
        hutch.write("project/.env", SECRET)
        assert process.wait(PATIENCE_SECONDS) != 0
        assert f"masking {project}/.env" in process.stderr.read()


@pytest.mark.guest
@pytest.mark.parametrize("beside", [(), ("--ro", "project"), ("--ro", "project/src")])
def test_granted_file_follows_its_path(hutch, beside):
    project = fill(hutch, ["in", "out", "src/main"])
    options = (*beside, "--ro", project / "in", "--rw", project / "out")
    with started(hutch, *options, "--cwd", project) as box:
        for kind, save in SAVES.items():
            for name in ("in", "out"):
                outside(hutch, save.format(name=name, text=kind), project)
            assert box.sh("cat in >>out; ! echo x >>in && ! echo x >>src/main").code == 0
            assert (project / "out").read_text() == f"{kind}\n" * 2


def test_granted_file_follows_while_the_command_runs(hutch):
    file = hutch.write("project/file", "old\n")
    with hutch.running(OBEY, "--rw", file) as process:
        outside(hutch, f"sed -i s/old/new/ {file}")
        eventually(lambda: tell(process, f"cat {file}") == "new")
        tell(process, f"echo more >>{file}")
    assert file.read_text() == "new\nmore\n"


def test_read_only_part_of_a_writable_folder_stays_so_when_it_is_replaced(hutch):
    project = fill(hutch, ["file", "docs/page"])
    options = ("--rw", project, "--ro", project / "file", "--ro", project / "docs")
    with started(hutch, *options, "--cwd", project) as box:
        outside(hutch, "sed -i s/file/new/ file; rm -r docs; mkdir docs", project)
        assert box.sh("echo x >>file; touch docs/x; cat file; ls docs").out == "new"


def test_later_file_grant_follows_and_can_be_revoked(hutch):
    file = hutch.write("project/file", "old\n")
    with started(hutch) as box:
        assert hutch.call("grant", box.id, "--ro", file).code == 0
        outside(hutch, f"sed -i s/old/new/ {file}")
        assert box.sh(f"cat {file}").out == "new"
        assert hutch.call("revoke", box.id, "--path", file).code == 0
        assert box.sh(f"cat {file}").code == 1


def test_replaced_folder_is_never_taken_for_the_new_one(hutch):
    project = fill(hutch, ["file"])
    with started(hutch, "--rw", project) as box:
        outside(hutch, "mv project old; mkdir project")
        box.sh(f"touch {project}/lost").assert_refused("has been replaced", "revoke")
        assert hutch.call("revoke", box.id, "--path", project).code == 0
        assert hutch.call("grant", box.id, "--rw", project).code == 0
        assert box.sh(f"touch {project}/kept").code == 0
    assert [it.name for it in project.iterdir()] == ["kept"]
