"""`--cow`: the command may do anything to a folder, and the host's copy stays as it was."""

import json
import os
import shutil
import stat
import subprocess

import pytest

from harness import PYTHON
from live import eventually, started

KEPT = ("--cow", "project", "--workspace", "try")
STORE = ".local/state/hutch/workspaces"
both_kinds = pytest.mark.parametrize("options", [KEPT[:2], KEPT], ids=["unnamed", "workspace"])


@pytest.fixture
def project(hutch):
    hutch.write("project/notes", "old\n")
    hutch.write("project/src/main.c", "int main(void) { return 7; }\n")
    hutch.write("project/src/deep/data", "data\n")
    return hutch.folder / "project"


def inside(hutch, script, *options, **how):
    return hutch.sh(f"set -e; {script}", "--cwd", "project", *options, **how)


def state(folder):
    """All that a run could change about a tree."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        facts = path.lstat()
        contents = path.read_bytes() if stat.S_ISREG(facts.st_mode) else None
        found[path] = (facts.st_mode, facts.st_uid, facts.st_mtime_ns, facts.st_ctime_ns, contents)
    return found


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name, path="/usr/bin:/bin")]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.mark.guest
@both_kinds
def test_the_command_changes_everything_and_the_host_keeps_its_copy(hutch, project, options):
    before = state(project)
    script = """echo new >> notes; chmod 600 notes; ln notes twin; ln -s notes link
        rm -r src; mkdir src; touch src/other; cat link; ls src; rm -r ./*; ls -A"""
    assert inside(hutch, script, *options).out.split() == ["old", "new", "other"]
    assert state(project) == before


@pytest.mark.guest
def test_a_workspace_continues_and_an_unnamed_folder_starts_afresh(hutch, project):
    for number in range(8):
        assert inside(hutch, f"echo {number} >> notes; rm -rf src", *KEPT).code == 0
    assert inside(hutch, "cat notes; ls", *KEPT).out.split() == ["old", *"01234567", "notes"]
    inside(hutch, "echo lost >> notes", "--cow", "project")
    assert inside(hutch, "cat notes", "--cow", "project").out == "old"


def test_one_line_says_that_changes_were_dropped(hutch, project):
    [line] = inside(hutch, "rm notes", "--cow", "project").messages("dropped")
    assert str(project) in line
    assert "--workspace" in line
    assert not inside(hutch, "cat notes; touch a; rm a", "--cow", "project").messages("dropped")
    assert not inside(hutch, "rm notes", *KEPT).messages("dropped")


@pytest.mark.guest
@both_kinds
def test_the_folder_keeps_its_mode_and_is_one_plain_file_system(hutch, project, options):
    project.chmod(0o750)
    script = """touch new; stat -c %a .; stat -c %d . notes new src | sort -u | wc -l
        grep " $PWD " /proc/self/mountinfo | cut -d' ' -f6"""
    mode, devices, flags = inside(hutch, script, *options).out.split()
    assert (mode, devices) == ("750", "1")
    assert {"nosuid", "nodev"} <= set(flags.split(","))


@pytest.mark.guest
def test_odd_characters_in_paths_do_no_harm(hutch):
    odd = hutch.write("a:b,c\\d e/file", "old\n").parent
    env = {"XDG_STATE_HOME": str(hutch.mkdir("st:a,t\\e"))}
    options = ("--cow", f"{odd}:/work", "--workspace", "try")
    assert hutch.sh("echo new >> /work/file", *options, env=env).code == 0
    assert hutch.sh("cat /work/file", *options, env=env).out == "old\nnew"


def test_several_folders_and_grants_inside_them(hutch, project):
    out, other = hutch.mkdir("project/out"), hutch.write("other/file", "old").parent
    options = ("--cow", other, "--rw", out, "--ro", project / "src", *KEPT)
    script = f"echo new > {other}/file; echo real > out/result; ! touch src/x; cat {other}/file"
    assert inside(hutch, script, *options).out == "new"
    assert (out / "result").read_text() == "real\n"
    assert (other / "file").read_text() == "old"


@needs("git", "make", "cc")
@both_kinds
def test_git_and_make_work(hutch, project, options):
    hutch.write("project/Makefile", "app: src/main.c\n\tcc -o $@ $<\n")
    git = "git -c user.name=a -c user.email=a@example.com"
    assert (
        hutch.outside(
            "sh", "-c", f"git init -q && git add . && {git} commit -qm one", cwd=project
        ).code
        == 0
    )
    before = state(project)
    script = f"""git status --short; sed -i s/7/0/ src/main.c; make -s; ./app
        git mv notes README; git rm -qr src/deep; {git} commit -qam two
        git gc -q; git fsck; git checkout -q HEAD~; cat notes; git rev-list --all --count"""
    assert inside(hutch, script, *options).out.split() == ["old", "2"]
    assert state(project) == before


@both_kinds
def test_venv_sqlite_and_tar_work(hutch, project, options):
    hutch.write(
        "project/count.py",
        "import sqlite3\n"
        "with sqlite3.connect('db') as db:\n"
        "    db.execute('pragma journal_mode=wal')\n"
        "    db.execute('create table if not exists t(n)')\n"
        "    db.execute('insert into t values (1)')\n"
        "    print(*db.execute('select count(*) from t').fetchone())\n",
    )
    assert hutch.outside("/usr/bin/python3", "count.py", cwd=project).out == "1"
    script = """python3 -m venv --without-pip env; env/bin/python count.py; env/bin/python count.py
        tar cf /tmp/all.tar src; tar xf /tmp/all.tar; rm -r src; tar xf /tmp/all.tar
        tar df /tmp/all.tar; cat src/deep/data"""
    assert inside(hutch, script, *options).out.split() == ["2", "3", "data"]
    assert hutch.outside("/usr/bin/python3", "count.py", cwd=project).out == "2"


def test_two_runs_cannot_share_a_workspace(hutch, project):
    with hutch.running("echo ready; read _", *KEPT) as first:
        hutch.sh("true", *KEPT).assert_refused("try", "in use", first.pid)
        assert hutch.sh("true", "--cow", "project", "--workspace", "other").code == 0
        first.communicate("\n")
    assert hutch.sh("true", *KEPT).code == 0


def test_a_killed_run_leaves_its_changes_usable(hutch, project):
    with hutch.running(
        "echo new > project/notes; echo ready; read _", "--cwd", ".", "--ro", ".", *KEPT
    ):
        pass
    eventually(lambda: hutch.sh("true", *KEPT).code == 0)
    assert inside(hutch, "cat notes", *KEPT).out == "new"


@pytest.mark.parametrize("flag", ["--ro", "--rw", "--cow"])
def test_no_grant_shows_the_workspaces(hutch, project, flag):
    assert inside(hutch, "echo private > new", *KEPT).code == 0
    beside = hutch.write(".local/state/beside", "private\n")
    assert hutch.sh("grep -rl private .local", flag, ".").out == str(
        beside.relative_to(hutch.folder)
    )
    hutch.sh("true", flag, f"{STORE}/try").assert_refused("workspaces")


@pytest.mark.parametrize("flag", ["--ro", "--rw", "--cow", "later"])
def test_a_sandbox_that_is_older_than_the_first_workspace_cannot_reach_it(hutch, project, flag):
    with started(hutch, *(() if flag == "later" else (flag, "."))) as box:
        if flag == "later":
            assert hutch.call("grant", box.id, "--rw", ".").code == 0
        store = hutch.folder / STORE
        assert box.sh(f"mkdir -p {store}/planted").code != 0
        assert box.sh(f"cd {hutch.folder}; mv .local aside; mkdir -p {store}/planted").code != 0
        assert inside(hutch, "echo private > new", *KEPT).code == 0
        assert box.sh(f"cat {store}/try/layers/0/upper/new {project}/notes").stdout == "old\n"
    assert os.listdir(store) == ["try"]


def test_a_dry_run_shows_the_mask_of_a_state_folder_that_it_does_not_make(hutch):
    assert ".local/state/hutch" in hutch.call("run", "--dry-run", "--rw", ".", "true").out
    assert not (hutch.folder / ".local").exists()


def test_only_folders_with_changes_are_said_to_be_dropped(hutch, project):
    other = hutch.mkdir("other")
    options = ("--cow", project, "--cow", other)
    assert not inside(hutch, "cat notes", *options).messages("dropped")
    assert inside(hutch, "rm notes", *options).messages(f"dropped the changes to {project};")
    both = inside(hutch, f"touch new {other}/new", *options)
    [line] = both.messages("dropped")
    assert all(str(word) in line for word in (project, other, "--workspace"))


def test_a_running_sandbox_is_never_granted_the_workspaces(hutch, project):
    with started(hutch) as box:
        assert inside(hutch, "echo private > new", *KEPT).code == 0
        hutch.call("grant", box.id, "--ro", f"{STORE}/try").assert_refused("workspaces")
        hutch.call("grant", box.id, "--ro", ".local").assert_refused("workspaces")
        assert hutch.call("grant", box.id, "--ro", project).code == 0


def test_the_changes_show_nowhere_but_in_the_folder(hutch, project):
    script = "touch marker; find / -path /proc -prune -o -path /usr -prune -o -name marker"
    script += " -print"
    assert inside(hutch, script, "--cow", "project").stdout.split() == [f"{project}/marker"]


@pytest.mark.parametrize(
    "change", ["rm -r src", "rm -r src; ln -s . src", "rm -r src/deep; touch src/deep"]
)
def test_a_hidden_entry_may_be_gone_from_a_workspace(hutch, project, change):
    hide = ("--hide", "project/src/deep")
    assert inside(hutch, "ls src/deep", *hide, *KEPT).out == ""
    assert inside(hutch, change, *KEPT).code == 0
    assert inside(hutch, "cat notes; test ! -e src/deep/data", *hide, *KEPT).out == "old"


def test_a_link_out_of_the_folder_is_not_trusted(hutch, project):
    (project / "out").symlink_to(hutch.mkdir("private"))
    hutch.sh("true", "--cow", "project", "--rw", "project/out").assert_refused("planted")


def test_nor_is_it_trusted_behind_the_callers_own_link(hutch, project):
    (project / "out").symlink_to(hutch.mkdir("private"))
    (hutch.folder / "mine").symlink_to(project / "out")
    hutch.sh("true", "--cow", "project", "--ro", "mine:/data").assert_refused("planted")
    assert hutch.sh("true", "--ro", "mine:/data").code == 0


@pytest.mark.root
def test_root_changes_another_users_folder(hutch, project):
    subprocess.check_call(["chown", "-R", "4321:4321", project])
    os.chown(hutch.write("project/foreign"), 4322, 4322)
    result = inside(hutch, "echo new >> notes; cat notes; ! (echo x >> foreign)", *KEPT)
    assert result.out == "old\nnew"


class TestDisk:
    def test_unnamed_changes_stop_at_the_limit(self, hutch, project):
        script = "head -c 3M /dev/zero > /tmp/a; head -c 3M /dev/zero > b"
        assert inside(hutch, script, "--cow", "project", "--disk", "8M").code == 0
        result = inside(hutch, script, "--cow", "project", "--disk", "4M")
        assert "No space left" in result.stderr
        assert result.messages("--disk 4M")

    @pytest.mark.guest
    @pytest.mark.parametrize(
        "fill",
        [
            "head -c 8M /dev/zero > big",
            "mkdir -p a/b; exec 3> a/b/big; chmod 0 a/b a .; head -c 8M /dev/zero >&3",
            "exec 3> big; rm big; head -c 8M /dev/zero >&3",
            "seq 9000 | xargs touch",
            "python3 -c \"import os\nfor _ in range(300): os.mkdir('n' * 99); os.chdir('n' * 99)\n"
            "open('big', 'wb').write(bytes(8 << 20))\"",
        ],
        ids=["plain", "locked", "deleted", "empty-files", "deep"],
    )
    def test_a_workspace_that_passes_the_limit_ends_the_run(self, hutch, project, fill):
        result = inside(hutch, f"{fill}; sleep 100", *KEPT, "--disk", "4M")
        assert (result.code, result.report["status"]) == (137, "disk")
        assert len(result.messages("--disk 4M")) == 1
        assert hutch.call("workspace", "discard", "try").code == 0

    def test_the_changes_outlast_the_limit_and_count_in_the_next_run(self, hutch, project):
        script = "echo new > notes; head -c 8M /dev/zero > big; sleep 100"
        assert inside(hutch, script, *KEPT, "--disk", "4M").code == 137
        assert inside(hutch, "sleep 100", *KEPT, "--disk", "4M").code == 137
        assert inside(hutch, "cat notes", *KEPT).out == "new"

    def test_holes_links_and_the_hosts_files_are_not_counted(self, hutch, project):
        hutch.write("project/large", bytes(8 << 20))
        script = """truncate -s 1T sparse; head -c 2M /dev/zero > a; ln a b; ln a c
            cat large > /dev/null; sleep 1"""
        assert inside(hutch, script, *KEPT, "--disk", "4M").code == 0


class TestRefusals:
    @pytest.mark.parametrize(
        ("options", "named"),
        [
            (("--cow", "project/notes"), "folder"),
            (("--cow", "missing"), "--cow missing"),
            (("--workspace", "try"), "--cow"),
            (("--cow", "project", "--workspace", "../up"), "../up"),
            (("--cow", "project", "--rw", "project"), "both claim"),
            (("--cow", "project", "--cow", "project/src"), "overlaps"),
            (("--cow", ".", "--workspace", "try"), "XDG_STATE_HOME"),
            ((*KEPT, "--without", "namespaces"), "--cow needs a mount"),
        ],
    )
    def test_a_wrong_option_is_named_and_nothing_is_made(self, hutch, project, options, named):
        hutch.sh("true", *options).assert_refused(named)
        assert not (hutch.folder / ".local").exists()

    @pytest.mark.root
    def test_a_mount_inside_the_folder(self, hutch, project):
        script = 'mount -t tmpfs none project/src && exec "$@"'
        mounted = hutch.within("unshare", "-m", "sh", "-c", script, "sh")
        mounted.sh("true", *KEPT).assert_refused(project / "src", "mounted")

    @pytest.mark.root
    def test_a_state_folder_that_cannot_hold_a_layer(self, hutch, project):
        hutch.mkdir(".local")
        script = 'mount -t ramfs none .local && exec "$@"'
        mounted = hutch.within("unshare", "-m", "sh", "-c", script, "sh")
        mounted.sh("true", *KEPT).assert_refused("XDG_STATE_HOME")


def test_a_dry_run_shows_the_folder_and_makes_nothing(hutch, project):
    plan = hutch.call("run", "--dry-run", *KEPT, "true").out
    assert (
        f"{project} copy-on-write at {project}, with changes in {hutch.folder}/{STORE}/try" in plan
    )
    assert not (hutch.folder / ".local").exists()


class TestLive:
    @both_kinds
    def test_commands_share_the_changes_and_the_folder_stays(self, hutch, project, options):
        with started(hutch, *options) as box:
            assert box.sh(f"echo new > {project}/notes").code == 0
            assert [(it["kind"], it["path"]) for it in box.info()["grants"]] == [
                ("cow", str(project))
            ]
            hutch.call("revoke", box.id, "--path", project).assert_refused("--cow")
            for path in (project, project / "src"):
                hutch.call("grant", box.id, "--rw", path).assert_refused("--cow")
            assert box.sh(f"cat {project}/notes").out == "new"
        assert (project / "notes").read_text() == "old\n"
        assert hutch.sh("true", *options).code == 0

    def test_a_command_learns_that_the_disk_limit_ended_the_sandbox(self, hutch, project):
        with started(hutch, *KEPT, "--disk", "4M") as box:
            result = box.sh(f"head -c 8M /dev/zero > {project}/big; sleep 100")
        assert result.code == 137
        assert result.messages("--disk")

    @pytest.mark.parametrize(
        ("options", "dest"),
        [
            pytest.param(KEPT[:2], "/work", marks=pytest.mark.guest),
            *((KEPT[:2], dest) for dest in ["/srv/app", "/tmp/app", "/home/user"]),
            *((KEPT, dest) for dest in ["/work", "/srv/app", "/tmp/app", "/home/user"]),
        ],
    )
    def test_a_rollback_brings_back_the_files_and_what_lay_on_them(
        self, hutch, project, options, dest
    ):
        hutch.write("project/secret", "secret")
        hutch.mkdir("project/out")
        out, docs = hutch.mkdir("out"), hutch.write("docs/page", "page\n").parent
        grants = ("--rw", f"{out}:{dest}/out", "--ro", f"{docs}:{dest}/src/deep")
        cow = ("--cow", f"project:{dest}", *options[2:], "--hide", "project/secret")
        with started(hutch, *cow, *grants) as box:
            assert box.sh(f"echo marked > {dest}/notes").code == 0
            mark = ask(box, op="snapshot")["mark"]
            for number in range(2):
                assert (
                    box.sh(f"cd {dest} && rm notes src/main.c && touch later out/{number}").code
                    == 0
                )
                reply = ask(box, op="rollback", mark=mark)
                assert reply["event"] == "rolled_back", reply
                script = """cat notes src/deep/page; ls src; test ! -e later
                    ! cat secret && ! touch src/deep/x"""
                seen = box.sh(f"set -e; cd {dest}; {script}").out
                assert seen.split() == ["marked", "page", "deep", "main.c"]
        assert sorted(os.listdir(out)) == ["0", "1"]


def ask(box, **request):
    """Sends a request as the caller, who alone may."""
    client = """
import os, socket, sys
with socket.socket(socket.AF_UNIX) as client:
    client.connect(f"\\0hutch/{os.getuid()}/{sys.argv[1]}")
    client.sendall(sys.argv[2].encode() + b"\\n")
    print(client.makefile().readline())
"""
    line = json.dumps({"version": 1, **request})
    return json.loads(box.hutch.outside(PYTHON, "-ISc", client, box.id, line).out)
