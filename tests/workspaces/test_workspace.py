"""`hutch workspace` shows, marks and drops what runs changed, whatever they left in the layer."""

import ctypes
import fcntl
import json
import os
import pty
import shutil
import signal
import struct

import pytest

from live import eventually, started
from random_edits import describe

DEEP = """
import os
for _ in range(900):
    os.mkdir("deep")
    os.chdir("deep")
open("bottom", "w").write("x\\n")
os.link("bottom", "twin")
os.chmod("bottom", 0)
os.chmod(".", 0)
"""


@pytest.fixture
def project(hutch):
    for name in ("keep", "edit", "gone", "dir/one", "dir/sub/two"):
        hutch.write(f"project/{name}", f"{name}\n")
    return hutch.folder / "project"


@pytest.fixture
def stored(hutch):
    return hutch.folder / ".local/state/hutch/workspaces/w"


def inside(hutch, project, script, *options):
    return hutch.sh(script, "--cow", project, "--workspace", "w", *options, cwd=project).out


def workspace(hutch, *args, **how):
    return hutch.call("workspace", *args, **how)


def changed(hutch, *paths):
    changes = json.loads(workspace(hutch, "diff", "w", "--json", *paths).out)
    return {change["path"]: change["change"] for change in changes}


def listed(hutch):
    return json.loads(workspace(hutch, "list", "--json").out)


def git_apply(hutch, folder, options=""):
    script = f"hutch workspace diff w --patch >~/patch && git apply {options} ~/patch"
    return hutch.outside("sh", "-c", script, cwd=folder, env={"GIT_DIR": "/nonexistent"})


def on_terminal(hutch, *args, **how):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb", buffering=0) as terminal:
        assert workspace(hutch, *args, stdout=terminal, **how).out == ""
        terminal.write(b"END")
        shown = b""
        while not shown.endswith(b"END"):
            shown += screen.read(4096)
    return shown.removesuffix(b"END").decode().replace("\r\n", "\n")


def test_summary_lists_changes_and_leaves_out_equal_contents(hutch, project):
    inside(hutch, project, "touch keep; cp edit e; mv e edit")
    assert workspace(hutch, "diff", "w").out == "no changes"
    inside(hutch, project, "echo EDIT >edit; rm gone; chmod +x keep; ln -s /etc l; rm -r dir; >dir")
    assert workspace(hutch, "diff", "w").out.splitlines() == [
        str(project),
        "  M dir (was a folder)",
        "  D dir/one",
        "  D dir/sub/",
        "  D dir/sub/two",
        "  M edit",
        "  D gone",
        "  M keep (mode 644 to 755)",
        "  A l -> /etc",
        "1 added, 3 modified, 4 deleted",
    ]


def test_json_describes_both_sides(hutch, project):
    inside(hutch, project, r"rm edit; ln -s keep edit; mkfifo -m 600 $(printf '\377')")
    common = {"folder": str(project)}
    assert json.loads(workspace(hutch, "diff", "w", "--json").out) == [
        {
            **common,
            "path": "edit",
            "change": "modified",
            "before": {"kind": "file", "mode": 0o644, "size": 5},
            "after": {"kind": "link", "mode": 0o777, "size": 0, "target": "keep"},
        },
        {
            **common,
            "path": "\ufffd",
            "path_base64": "/w==",
            "change": "added",
            "before": None,
            "after": {"kind": "fifo", "mode": 0o600, "size": 0},
        },
    ]


def test_remade_folder_hides_the_hosts_files_at_every_depth(hutch, project):
    inside(hutch, project, "rm -r dir; mkdir -p dir/sub; echo dir/one >dir/one")
    assert changed(hutch) == {"dir/sub/two": "deleted"}


def test_whiteout_may_be_an_extended_attribute(hutch, project, stored):
    inside(hutch, project, ": >gone")
    assert changed(hutch) == {"gone": "modified"}
    os.setxattr(stored / "layers/0/upper/gone", "user.overlay.whiteout", b"")
    assert changed(hutch) == {"gone": "deleted"}


def test_paths_narrow_the_diff(hutch, project):
    inside(hutch, project, "rm -r dir/sub edit; >dirt")
    assert set(changed(hutch, "./dir/")) == {"dir/sub", "dir/sub/two"}
    assert set(changed(hutch, project / "edit", "dirt")) == {"edit", "dirt"}
    assert changed(hutch, "keep") == {}
    for path in ("/etc", "../project"):
        workspace(hutch, "diff", "w", path).assert_refused(path)


def test_diff_does_not_read_unchanged_folders(hutch, project):
    inside(hutch, project, "echo more >>edit")
    trace = hutch.folder / "trace"
    assert "+more" in workspace(hutch.within("strace", "-fyo", trace), "diff", "w", "--patch").out
    assert f"{project}/edit" in trace.read_text()
    assert f"{project}/dir" not in trace.read_text()


def test_terminal_gets_colour_and_no_control_characters(hutch, project):
    inside(hutch, project, r"printf '\033]0;x\a\302\233\n' >$(printf 'a\033c\302\233')")
    assert "\x1b[32m  A a\\u001bc\\u009b\x1b[0m" in on_terminal(hutch, "diff", "w")
    for form in ([], ["--patch"], ["--json"]):
        shown = on_terminal(hutch, "diff", "w", *form, env={"NO_COLOR": "1"})
        assert shown.replace("\n", "").isprintable()
    assert json.loads(shown)[0]["path"] == "a\x1bc\x9b"
    assert "\x1b" not in workspace(hutch, "diff", "w").out
    assert "+\x1b]0;x\a\x9b" in workspace(hutch, "diff", "w", "--patch").out


def test_no_output_holds_a_character_that_hides_or_reorders_text(hutch):
    odd, spelled = "\u202e\x9b\u200b\U000e0041", r"\u202e\u009b\u200b\udb40\udc41"
    project = hutch.write(f"p{odd}/file").parent
    inside(hutch, project, f"mkdir -p {odd}/.git hollow{odd}; >{odd}/.git/config; echo in >file")
    (project / "file").write_text("host")
    jobs = ("list", "list --json", "diff w", "diff w --json", "diff w --patch", "apply w")
    for job in (*jobs, "apply w --json", f"apply w {odd}", f"apply --json w hollow{odd}"):
        result = workspace(hutch, *job.split())
        assert spelled in result.stdout + result.stderr, job
        assert (result.stdout + result.stderr).replace("\n", "").isprintable(), job
    assert json.loads(result.stdout)["applied"][0]["path"] == f"hollow{odd}"


@pytest.mark.parametrize("start", ["repository", "repository/deep/sub"])
def test_patch_of_a_subfolder_applies_in_its_repository(hutch, start):
    sub = hutch.write("repository/deep/sub/edit", "old\n").parent
    assert hutch.outside("git", "init", "-q", "repository").out == ""
    inside(hutch, sub, "echo new | tee edit added")
    script = "hutch workspace diff w --patch > ../w.patch && git apply ../w.patch"
    assert hutch.outside("sh", "-c", script, cwd=hutch.folder / start).out == ""
    assert [(sub / name).read_text() for name in ("edit", "added")] == ["new\n", "new\n"]


def test_git_applies_and_reverses_the_patch(hutch, project):
    hutch.write("project/binary", b"\0old")
    hutch.write("project/dropped", b"\0\1")
    hutch.write("project/empty")
    before = describe(project)
    script = r"""printf 'no newline' >>edit; chmod +x keep; rm empty dropped gone; ln -s /etc gone
        head -c 100000 /dev/urandom >binary; >new; echo x >"$(printf 'a "b"\n\377')"
        seq -f %0999g 4300 >long; rm -r dir/sub dir/one; >dir/sub; mkdir dir/one; >dir/one/in"""
    inside(hutch, project, script + "; cp -a . ../seen/", "--rw", hutch.mkdir("seen"))
    assert hutch.outside("cp", "-a", project, "copy").out == ""
    applied = git_apply(hutch, hutch.folder / "copy")
    assert (applied.out, applied.messages()) == ("", [])
    assert describe(hutch.folder / "copy") == describe(hutch.folder / "seen")
    assert (
        git_apply(hutch, hutch.folder / "copy", "--reverse --exclude 'dir/*' --exclude gone").out
        == ""
    )
    after = describe(hutch.folder / "copy")
    for name in ("binary", "dropped", "empty", "edit", "keep", "long", "new"):
        assert after.get(name) == before.get(name)


def test_patch_says_what_it_leaves_out(hutch, project):
    script = "mkdir -p hollow .git/objects/ab; >.git/config; mkfifo pipe; chmod 600 keep; >new"
    inside(hutch, project, script)
    assert "  A .git/config\n" in workspace(hutch, "diff", "w").out
    assert "  and 2 in .git/objects/\n" in workspace(hutch, "diff", "w").out
    assert ".git/objects/ab" in changed(hutch)
    applied = git_apply(hutch, project)
    assert applied.out == ""
    for name in (".git and 3 more", "hollow", "pipe", "keep"):
        assert applied.messages(f": {name}"), applied
    assert (project / "new").exists()
    assert not (project / ".git").exists()


def test_huge_sparse_file_is_neither_read_nor_filled_in(hutch, project):
    inside(hutch, project, "truncate -s 1T edit; echo end >>edit")
    assert workspace(hutch, "snapshot", "w", "t").out == ""
    assert workspace(hutch, "rollback", "w", "t").out == ""
    assert listed(hutch)[0]["size_bytes"] < 1 << 20
    assert inside(hutch, project, "head -c 5 edit; tail -c 4 edit") == "edit\nend"
    applied = git_apply(hutch, project)
    assert applied.messages("over 512M")
    assert applied.code != 0
    assert (project / "edit").read_text() == "edit\n"


def test_patch_of_a_large_file_takes_little_memory(hutch, project):
    inside(hutch, project, "truncate -s 6M large")
    limited = hutch.within("prlimit", f"--data={5 << 20}")
    assert f"literal {6 << 20}" in workspace(limited, "diff", "w", "--patch").out


@pytest.mark.guest
def test_rollback_restores_links_modes_times_and_deletions(hutch, project):
    script = """rm gone; rm -r dir; mkdir dir; echo x >a; ln a dir/b; mkfifo p; ln -s /etc l
        chmod 4750 a; touch -hd 2001-02-03 a l p dir; chmod 750 ."""
    view = r"find . -printf '%p %y %m %U %T@ %l\n' | sort; stat -c %h a"
    inside(hutch, project, script)
    marked = inside(hutch, project, view)
    assert workspace(hutch, "snapshot", "w", "first").out == ""
    for _ in range(2):
        inside(hutch, project, "echo y >>a; rm -r dir l keep; >gone; chmod 755 .")
        assert inside(hutch, project, view) != marked
        assert workspace(hutch, "rollback", "w", "first").out == ""
        assert inside(hutch, project, view) == marked


def test_snapshot_carries_records_but_not_the_work_folder(hutch, project, stored):
    inside(hutch, project, ">new")
    record = hutch.write(stored / "layers/0/record", "old")
    assert workspace(hutch, "snapshot", "w", "t").out == ""
    record.write_text("new")
    assert workspace(hutch, "rollback", "w", "t").out == ""
    assert record.read_text() == "old"
    assert not (stored / "snapshots/t/0/work").exists()


def test_run_may_add_a_folder_and_rollback_empties_it(hutch, project):
    other = hutch.write("other/file", "old\n").parent
    inside(hutch, project, ">first")
    assert workspace(hutch, "snapshot", "w", "t").out == ""
    inside(hutch, other, "echo new >file")
    assert listed(hutch)[0]["folders"] == [str(project), str(other)]
    patch = workspace(hutch, "diff", "w", "--patch").out
    assert "a/project/first" in patch
    assert "a/other/file" in patch
    assert workspace(hutch, "rollback", "w", "t").out == ""
    assert changed(hutch) == {"first": "added"}
    assert inside(hutch, other, "cat file") == "old"
    nested = hutch.run("--cow", project / "dir", "--workspace", "w", "true")
    nested.assert_refused(project / "dir", "one holds the other")


@pytest.mark.parametrize("job", ["snapshot", "rollback", "discard"])
@pytest.mark.slow
def test_kill_midway_leaves_the_old_state_or_the_new(hutch, project, stored, job):
    other = hutch.mkdir("other")
    inside(hutch, project, f">one; >{other}/two", "--cow", other)
    assert workspace(hutch, "snapshot", "w", "early").out == ""
    inside(hutch, project, f">three; >{other}/four", "--cow", other)
    early, late = {"one", "two"}, {"one", "two", "three", "four"}
    arguments = {"snapshot": ["late"], "rollback": ["early"], "discard": []}[job]
    # An overlay leaves a folder of mode 000 there, which an ordinary user's cp can't read.
    assert (
        hutch.outside(
            "sh", "-c", f"chmod -R u+rwx {stored}/layers/*/work && cp -a {stored} saved"
        ).out
        == ""
    )
    kills = 0
    for calls in ("mkdirat", "/^rename", "unlinkat"):
        for count in (1, 2, 3, 5, 9, 14, 20):
            assert hutch.outside("sh", "-c", f"rm -rf {stored} && cp -a saved {stored}").out == ""
            inject = f"inject={calls}:signal=KILL:when={count}"
            killer = hutch.within("strace", "-fo/dev/null", "-e", inject)
            if workspace(killer, job, "w", *arguments).code == 0:
                break
            kills += 1
            if not (found := listed(hutch)):
                assert job == "discard"
                continue
            assert set(changed(hutch)) in ([early, late] if job == "rollback" else [late])
            tag = found[0]["snapshots"][-1]
            assert workspace(hutch, "rollback", "w", tag).out == ""
            assert set(changed(hutch)) == {"early": early, "late": late}[tag]
    assert kills >= 3


@pytest.mark.slow
def test_deep_and_closed_trees_are_shown_copied_and_discarded(hutch, project, stored):
    assert hutch.python(DEEP, "--cow", project, "--workspace", "w", cwd=project).out == ""
    few_files = hutch.within("prlimit", "--nofile=32")
    assert workspace(few_files, "snapshot", "w", "t").out == ""
    assert workspace(few_files, "rollback", "w", "t").out == ""
    assert "deep/" * 900 + "bottom" in changed(few_files)
    assert workspace(few_files, "diff", "w", "--patch").out.count("\n+x") == 2
    assert listed(few_files)[0]["size_bytes"] is not None
    assert workspace(few_files, "discard", "w").out == ""
    assert list(stored.parent.iterdir()) == []


@pytest.mark.slow
def test_changes_past_the_stated_depths_are_refused(hutch, project):
    def nest(name, depth):
        code = f"import os\nfor _ in range({depth}): os.mkdir('{name}'); os.chdir('{name}')"
        assert hutch.python(code, "--cow", project, "--workspace", "w", cwd=project).out == ""

    for name, depth in ("a", 256), ("b", 257):
        nest(name, depth)
    assert len(changed(hutch)) == 256 + 257
    workspace(hutch, "apply", "w", "a", "b").assert_refused(project / "b/b/b", "over 256 folders")
    assert not (project / "a").exists()
    assert workspace(hutch, "apply", "w", "a").out == "applied 256 changes"
    nest("d", 1001)
    for job in "diff", "apply":
        workspace(hutch, job, "w").assert_refused(project / "d/d/d", "over 1000 folders")
    assert workspace(hutch, "discard", "w").out == ""


def test_discard_follows_no_link_and_frees_the_name(hutch, project):
    before = describe(project)
    inside(hutch, project, f"ln -s {project} link; rm keep")
    assert workspace(hutch, "discard", "w").out == ""
    assert (listed(hutch), describe(project)) == ([], before)
    assert inside(hutch, project, "cat keep") == "keep"


def test_list_shows_folders_snapshots_and_size(hutch, project):
    assert listed(hutch) == []
    inside(hutch, project, "head -c 1M /dev/urandom >new")
    for tag in ("z", "a"):
        assert workspace(hutch, "snapshot", "w", tag).out == ""
    (found,) = listed(hutch)
    assert 3 << 20 <= found.pop("size_bytes") < 4 << 20
    assert sorted(found.pop("snapshots")) == ["a", "z"]
    assert found == {"name": "w", "folders": [str(project)], "in_use": False, "error": None}
    row = workspace(hutch, "list").out.splitlines()[1].split()
    assert (row[0], row[2], row[-1]) == ("w", "no", str(project))


def test_workspace_in_use_names_its_holder(hutch, project):
    with hutch.running("echo ready; cat", "--cow", project, "--workspace", "w") as run:
        assert listed(hutch)[0]["in_use"]
        for job in (["apply", "w"], ["discard", "w"], ["snapshot", "w", "t"]):
            workspace(hutch, *job).assert_refused("in use", f"process {run.pid} (hutch run)")
        run.communicate()
    assert not listed(hutch)[0]["in_use"]
    assert workspace(hutch, "discard", "w").out == ""


@pytest.mark.once
@pytest.mark.parametrize("name", ["", "..", "a/b", ".hidden", "a b", "x" * 65])
def test_bad_name_or_tag_is_refused(hutch, project, name):
    inside(hutch, project, "true")
    workspace(hutch, "discard", name).assert_refused("cannot name a workspace")
    for job in ("snapshot", "rollback"):
        workspace(hutch, job, "w", name).assert_refused("cannot name a snapshot")


def test_unknown_and_repeated_names_are_refused(hutch, project):
    workspace(hutch, "diff", "w").assert_refused("no workspace named w")
    inside(hutch, project, "true")
    assert workspace(hutch, "snapshot", "w", "first").out == ""
    workspace(hutch, "snapshot", "w", "first").assert_refused("already has")
    workspace(hutch, "rollback", "w", "second").assert_refused("no snapshot second", "first")


@pytest.mark.parametrize(
    ("text", "named"), [('{"version": 2}', "format version 2"), ("{", "is damaged")]
)
def test_unreadable_format_is_refused_and_kept(hutch, project, stored, text, named):
    inside(hutch, project, ">new")
    (stored / "workspace.json").write_text(text)
    for job in ("diff", "discard"):
        workspace(hutch, job, "w").assert_refused(named)
    hutch.run("--cow", project, "--workspace", "w", "true").assert_refused(named)
    assert named in listed(hutch)[0]["error"]
    assert (stored / "layers/0/upper/new").exists()


def test_vanished_folder_is_named_and_can_be_discarded(hutch, project):
    inside(hutch, project, ">new")
    shutil.rmtree(project)
    workspace(hutch, "diff", "w").assert_refused(project, "no longer a folder")
    assert workspace(hutch, "discard", "w").out == ""


def test_a_forgotten_snapshot_frees_its_tag_and_its_room(hutch, project, stored):
    inside(hutch, project, "mkdir locked; touch locked/file; chmod 0 locked")
    for tag in "one", "two":
        assert workspace(hutch, "snapshot", "w", tag).code == 0
    assert workspace(hutch, "forget", "w", "one").code == 0
    assert listed(hutch)[0]["snapshots"] == os.listdir(stored / "snapshots") == ["two"]
    assert not (stored / "staging").exists()
    for job in "forget", "rollback":
        workspace(hutch, job, "w", "one").assert_refused("no snapshot one", "it has two")
    assert workspace(hutch, "snapshot", "w", "one").code == 0
    assert list(changed(hutch)) == ["locked", "locked/file"]


@pytest.mark.parametrize("runs_again", [False, True])
def test_changes_that_a_crash_may_have_cut_short_are_applied_only_by_name(
    hutch, project, stored, runs_again
):
    with started(hutch, "--cow", project, "--workspace", "w") as box:
        box.sh(f"echo new > {project}/edit")
        os.kill(box.info()["pid"], signal.SIGKILL)
    eventually(lambda: not workspace(hutch, "diff", "w").messages("in use"))
    assert workspace(hutch, "diff", "w").stderr == ""
    (stored / "layers/0/run").write_text("another boot")
    if runs_again:
        inside(hutch, project, "true")
    assert workspace(hutch, "diff", "w").messages("incomplete")
    workspace(hutch, "apply", "w").assert_refused("incomplete", "name the paths")
    assert (project / "edit").read_text() == "edit\n"
    assert workspace(hutch, "apply", "w", project).code == 0
    assert (project / "edit").read_text() == "new\n"
    inside(hutch, project, "rm gone")
    assert workspace(hutch, "apply", "w").code == 0


def is_written_out(path):
    """Whether the file's first extent has its place on the disk, by `FS_IOC_FIEMAP`."""
    request = bytearray(struct.pack("=QQIIII", 0, 2**62, 0, 0, 1, 0) + bytes(56))
    with open(path) as file:
        fcntl.ioctl(file, 0xC020660B, request)
    delayed_or_unwritten = 0x804
    return not struct.unpack_from("=I", request, 32 + 40)[0] & delayed_or_unwritten


@pytest.mark.parametrize("count", [2, 100])
def test_runs_snapshots_and_rollbacks_end_with_their_files_on_disk(hutch, project, stored, count):
    inside(hutch, project, f"for name in $(seq {count}); do seq 2000 > dir/$name; done")
    assert is_written_out(stored / "layers/0/upper/dir/2")
    for job, place in ("snapshot", "snapshots/one"), ("rollback", "layers"):
        assert workspace(hutch, job, "w", "one").code == 0
        assert is_written_out(stored / place / "0/upper/dir/2")


@pytest.mark.root
def test_a_workspace_is_in_use_until_the_sandbox_of_a_killed_run_has_ended(hutch, project, stored):
    with started(hutch, "--cow", project, "--workspace", "w") as box:
        supervisor = box.info()["pid"]
        init = int((stored / "lock").read_text().split()[1])
        # A traced process stays stopped even when its process group is orphaned.
        libc, seize, interrupt, detach = ctypes.CDLL(None), 0x4206, 0x4207, 17
        assert libc.ptrace(seize, init, None, None) == libc.ptrace(interrupt, init, None, None) == 0
        os.waitpid(init, 0)
        try:
            os.kill(supervisor, signal.SIGKILL)
            eventually(lambda: not listed(hutch)[0]["in_use"])
            workspace(hutch, "discard", "w").assert_refused("killed run", str(init))
        finally:
            libc.ptrace(detach, init, None, None)
    assert workspace(hutch, "discard", "w").code == 0


def test_a_refused_launch_makes_no_workspace(hutch):
    options = ("--cow", hutch.mkdir("plain"), "--workspace", "never-made")
    hutch.run(*options, "--without", "cgroup", "--cpus", "1", "true").assert_refused("--cpus")
    assert "never-made" not in hutch.call("workspace", "list").out
    assert hutch.run(*options, "true").code == 0
    assert "never-made" in hutch.call("workspace", "list").out
