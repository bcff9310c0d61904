"""Snapshots, rollbacks, diffs and applies of a live sandbox's --cow folders."""

import fcntl
import json
import os
import random
import select
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from harness import PYTHON
from live import ask, eventually, refusal, started
from marks import SURVEY, background, python, rollback, snapshot, survey


@pytest.fixture(params=["scratch", "workspace"])
def keeping(request):
    """The options that choose where a --cow folder's changes lie."""
    return ("--workspace", "kept") if request.param == "workspace" else ()


@pytest.fixture
def project(hutch):
    for name in ["a", "b/a", "b/b/c", "c/a"]:
        hutch.write(f"project/{name}", f"host {name}\n")
    return hutch.folder / "project"


def survey_host(hutch, folder):
    return json.loads(hutch.outside(PYTHON, "-ISc", SURVEY, folder).out)


def diff(box, form):
    with tempfile.TemporaryFile() as output:
        reply = ask(box, "diff", [output.fileno()], format=form)
        assert reply["event"] == "diffed", reply
        output.seek(0)
        return output.read().decode()


def changed(box):
    return sorted(change["path"] for change in json.loads(diff(box, "json")))


# Makes the random changes of a seed in each folder, and prints how each of them ended.
SCRAMBLE = """
import os, random, shutil, sys

for folder in sys.argv[2:]:
    os.chdir(folder)
    dice, ends = random.Random(sys.argv[1]), []
    def path():
        depth = dice.choice([1, 1, 2, 3])
        return b"/".join(dice.choices([b"a", b"b", b"c", b"\\xff \\n"], k=depth))
    def write(name, mode):
        data = dice.randbytes(dice.choice([0, 5, 5000]))
        with open(name, mode) as file:
            file.write(data)
    for _ in range(25):
        one, other, mode = path(), path(), dice.choice([0o700, 0o751, 0o777])
        change = dice.choice([
            lambda: write(one, "wb"),
            lambda: write(one, "ab"),
            lambda: os.truncate(one, 100_000),
            lambda: os.makedirs(one),
            lambda: os.remove(one),
            lambda: shutil.rmtree(one),
            lambda: os.path.isdir(one) or os.replace(one, other),
            lambda: os.link(one, other, follow_symlinks=False),
            lambda: os.symlink(b"nowhere/" + other, one),
            lambda: os.chmod(one, mode),
        ])
        try:
            ends.append(change() is None)
        except OSError:
            ends.append(False)
    print(ends)
"""


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_random_changes_and_rollbacks_match_a_plain_folder(hutch, project, keeping, seed):
    dice, model, saved = random.Random(seed), hutch.folder / "model", {}
    untouched = survey_host(hutch, project)
    assert hutch.outside("cp", "-a", project, model).code == 0
    with started(hutch, "--cow", project, *keeping) as box:
        assert box.exec("cp", "-a", project, "/var/tmp/copy").code == 0
        folders = [project, "/var/tmp/copy"]
        for step in range(7):
            ends = hutch.outside(PYTHON, "-ISc", SCRAMBLE, f"{seed}.{step}", model).out
            assert python(box, SCRAMBLE, f"{seed}.{step}", *folders).splitlines() == [ends] * 2
            mark = snapshot(box)
            saved[mark] = survey(box, "--times", *folders)
            assert hutch.outside("cp", "-a", model, f"{model}{mark}").code == 0
            if step % 2 or step == 6:
                mark = dice.choice([other for other in saved if other != mark])
                rollback(box, mark)
                assert hutch.outside("sh", "-c", f"rm -r model; cp -a model{mark} model").code == 0
                assert survey(box, "--times", *folders) == saved[mark]
                assert survey(box, *folders) == survey_host(hutch, model) * 2
    assert survey_host(hutch, project) == untouched


def test_a_rollback_keeps_the_masks_and_grants_in_a_cow_folder(hutch, project, keeping):
    hutch.write("project/.env", "secret")
    options = ["--cow", project, "--ro", project / "c", "--hide", project / "a", *keeping]
    with started(hutch, *options) as box:
        mark = snapshot(box)
        assert box.sh(f"rm -r {project}/b").code == 0
        rollback(box, mark)
        assert box.sh(f"cd {project}; cat .env a b/a c/a").stdout == "host b/a\nhost c/a\n"
        assert [box.sh(f"touch {project}/{name}/new").code for name in "bc"] == [0, 1]


def test_a_killed_sandbox_leaves_its_rolled_back_workspace_and_no_marks(hutch, project):
    with started(hutch, "--cow", project, "--workspace", "kept") as box:
        box.sh(f"echo first > {project}/a")
        mark = snapshot(box)
        box.sh(f"head -c 4M /dev/urandom > {project}/big")
        snapshot(box)
        rollback(box, mark)
        os.kill(box.info()["pid"], signal.SIGKILL)
    eventually(lambda: hutch.call("workspace", "diff", "kept").code == 0)
    changes = json.loads(hutch.call("workspace", "diff", "--json", "kept").out)
    assert [change["path"] for change in changes] == ["a"]
    assert int(hutch.outside("du", "-sk", ".local").stdout.split()[0]) < 1024


def test_diff_and_apply_work_while_the_sandbox_goes_on(hutch, project, keeping):
    with started(hutch, "--cow", f"{project}:/tmp/work", "--cwd", "/tmp/work", *keeping) as box:
        early = snapshot(box)
        box.sh("echo edited > a; rm -r c; mkdir new; echo 1 > new/one; echo 2 > new/two")
        assert changed(box) == ["a", "c", "c/a", "new", "new/one", "new/two"]
        assert "-host a\n+edited\n" in diff(box, "patch")
        seen = survey(box, ".")
        reply = ask(box, "apply", paths=["/tmp/work/a"])
        assert [note["path"] for note in reply["applied"]] == ["a"], reply
        assert (project / "c").exists()
        assert ask(box, "apply")["conflicts"] == []
        assert survey_host(hutch, project) == survey(box, ".") == seen
        assert changed(box) == []
        assert "an apply has since" in refusal(box, "rollback", mark=early)

        late = snapshot(box)
        box.sh("rm new/one; echo again > a")
        assert changed(box) == ["a", "new/one"]
        rollback(box, late)
        assert survey(box, ".") == seen
        box.sh("echo last > a")
        assert len(ask(box, "apply")["applied"]) == 1
        assert (project / "a").read_text() == "last\n"


def test_a_conflict_applies_nothing_and_keeps_the_marks(hutch, project, keeping):
    with started(hutch, "--cow", project, *keeping) as box:
        mark = snapshot(box)
        box.sh(f"cd {project}; echo inside | tee a new")
        (project / "a").write_text("outside")
        reply = ask(box, "apply")
        assert (reply["applied"], [note["path"] for note in reply["conflicts"]]) == ([], ["a"])
        assert not (project / "new").exists()
        assert "one descriptor" in refusal(box, "diff", [1, 2], format="json")
        rollback(box, mark)
        assert changed(box) == []


def test_commands_that_arrive_meanwhile_wait(hutch, project):
    with started(hutch, "--cow", project) as box, ThreadPoolExecutor() as pool:
        box.sh(f"echo early > {project}/early")
        # An apply waits for this lock.
        held = os.open(project, os.O_DIRECTORY)
        try:
            fcntl.flock(held, fcntl.LOCK_EX)
            applying = pool.submit(ask, box, "apply")
            inode = f":{project.stat().st_ino} "
            eventually(lambda: Path("/proc/locks").read_text().count(inode) == 2)
            command = pool.submit(box.sh, f"echo late > {project}/late")
            assert not wait([command], timeout=0.5).done
        finally:
            os.close(held)
        assert [note["path"] for note in applying.result()["applied"]] == ["early"]
        assert command.result().code == 0
        assert changed(box) == ["late"]


def test_the_sandbox_goes_on_while_a_diff_lies_unread(hutch, project):
    with started(hutch, "--cow", project) as box, ThreadPoolExecutor() as pool:
        box.sh(f"seq 50000 > {project}/long")
        whole, (reader, writer) = diff(box, "patch"), os.pipe()
        reply = pool.submit(ask, box, "diff", [writer], format="patch")
        with open(reader) as pipe:
            eventually(lambda: select.select([pipe], [], [], 0)[0])
            os.close(writer)
            assert box.sh(f"rm {project}/long").code == 0
            assert not reply.done()
            assert pipe.read(len(whole)) == whole
        assert reply.result()["event"] == "diffed"


def test_a_diff_stops_at_its_limit_and_at_the_hosts(hutch, project):
    with started(hutch, "--cow", project, "--cwd", project, "--disk", "4M") as box:
        box.sh("echo short > a")
        size = len(diff(box, "patch"))
        with tempfile.TemporaryFile() as output:
            for limit, event in [(size, "diffed"), (size - 1, "error")]:
                reply = ask(box, "diff", [output.fileno()], format="patch", max_bytes=limit)
                assert reply["event"] == event
            box.sh("yes $(seq 999) | head -c 3M > big; for n in $(seq 400); do ln big $n; done")
            message = refusal(box, "diff", [output.fileno()], format="patch", max_bytes=1 << 20)
            assert "max_bytes=1048576" in message
            assert os.fstat(output.fileno()).st_size <= size + (1 << 20)
        reader, writer = os.pipe()
        with open(reader) as pipe:
            with open(writer, "w"):
                message = refusal(box, "diff", [writer], format="patch", max_bytes=1 << 40)
            assert ("exceeds 16M" in message, pipe.read()) == (True, "")


def test_a_removal_counts_in_a_folder_that_was_in_use_when_it_was_applied(hutch, project, keeping):
    with started(hutch, "--cow", project, "--cwd", project, *keeping) as box:
        box.sh("mkdir -p new/inner; touch new/one new/inner/two")
        background(box, "os.chdir('new/inner'); ready(); time.sleep(600)")
        assert ask(box, "apply")["conflicts"] == []
        assert box.sh("rm new/one new/inner/two").code == 0
        assert changed(box) == ["new/inner/two", "new/one"]
        assert ask(box, "apply")["conflicts"] == []
        assert box.sh("find new").out == "new\nnew/inner"
    assert list((project / "new").rglob("*")) == [project / "new/inner"]


def test_folders_are_renamed_during_and_after_a_rollback(hutch, project, keeping):
    for number in range(150):
        hutch.write(f"project/many/{number}/file", "x")
    with started(hutch, "--cow", project, "--cwd", project, *keeping) as box:
        before, mark = survey(box, "."), snapshot(box)
        background(box, "ready(); os.rename('many', 'moved'); time.sleep(600)")
        rollback(box, mark)
        assert survey(box, ".") == before
        python(box, "import os; os.rename('b', 'other')")
        renamed = snapshot(box)
        rollback(box, mark)
        assert changed(box) == []
        rollback(box, renamed)
        assert box.sh("echo *; cat other/b/c").out == "a c many other\nhost b/b/c"


def test_several_cow_folders_roll_back_and_apply_together(hutch, project, keeping):
    other = hutch.write("other/a", "other\n").parent
    hutch.write("other/.env", "secret")
    with started(hutch, "--cow", project, "--cow", f"{other}:/other", *keeping) as box:
        box.sh(f"echo marked | tee {project}/a /other/a")
        mark = snapshot(box)
        box.sh(f"rm {project}/a /other/a; touch /other/later")
        rollback(box, mark)
        assert box.sh(f"cat /other/.env {project}/a /other/*").stdout == "marked\n" * 2
        assert len(ask(box, "apply")["applied"]) == 2
    assert [(it / "a").read_text() for it in (project, other)] == ["marked\n"] * 2
