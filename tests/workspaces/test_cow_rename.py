"""A folder of the host can be renamed in a `--cow` folder, which a plain overlay refuses."""

import json
import os
from pathlib import Path

import pytest

from harness import Hutch
from live import eventually, started

# Python for the inside. `facts` is all about a tree that a rename keeps.
PRELUDE = """
import ctypes, errno, os, stat

def facts(path):
    s = os.lstat(path)
    if stat.S_ISDIR(s.st_mode):
        content = {name: facts(f"{path}/{name}") for name in os.listdir(path)}
    elif stat.S_ISLNK(s.st_mode):
        content = os.readlink(path)
    else:
        content = s.st_size, stat.S_ISREG(s.st_mode) and open(path, "rb").read()
    return s.st_mode, s.st_mtime_ns, content

def rename(old, new, flags=0):
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.renameat2(-100, old.encode(), -100, new.encode(), flags)
    return errno.errorcode[ctypes.get_errno()] if failed else "ok"

def used():
    space = os.statvfs(".")
    return (space.f_blocks - space.f_bfree) * space.f_frsize

NOREPLACE, EXCHANGE = 1, 2
"""


@pytest.fixture
def project(hutch: Hutch) -> Path:
    hutch.write("project/dir/file", "one")
    hutch.write("project/dir/sub/deep/script", "two", mode=0o755)
    hutch.write("project/other/file", "three")
    return hutch.folder / "project"


def inside(hutch: Hutch, project: Path, code: str, *options: str | Path) -> str:
    program = f"{PRELUDE}\nif True:\n{code}"
    return hutch.python(program, "--cow", project, "--cwd", project, *options).out


def listing(folder: Path) -> list[tuple[Path, int, int]]:
    return [(path, path.lstat().st_mode, path.lstat().st_ctime_ns) for path in folder.rglob("*")]


@pytest.mark.guest
def test_a_renamed_folder_keeps_everything_and_the_host_is_untouched(hutch, project):
    hutch.write("project/dir/locked/inner/file", "four", mode=0o400)
    hutch.mkdir("project/dir/empty")
    script = """
        ln -s /etc/passwd dir/link; ln -s ../other dir/up; mkfifo dir/fifo
        ln dir/file dir/locked/again; chmod 555 dir/locked/inner dir/locked dir
        find . -exec touch -h -d 2001-02-03 {} +
    """
    assert hutch.outside("sh", "-ec", script, cwd=project).out == ""
    before = listing(project)
    code = """
        before = facts("dir"), facts("other")
        os.rename("dir", "new")
        assert (facts("new"), facts("other")) == before
        assert os.path.samefile("new/file", "new/locked/again")
        print(*sorted(os.listdir()))
    """
    assert inside(hutch, project, code) == "new other"
    assert listing(project) == before


def test_without_the_filter_the_overlay_refuses(hutch, project):
    code = " print(rename('dir', 'new'))"
    assert inside(hutch, project, code, "--without", "seccomp") == "EXDEV"


def test_git_mv_moves_a_folder(hutch, project):
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first"
    assert hutch.outside("sh", "-c", commit, cwd=project).out == ""
    result = hutch.sh("git mv dir/ new && git status --short", "--cow", project, "--cwd", project)
    assert result.out.splitlines() == [
        "R  dir/file -> new/file",
        "R  dir/sub/deep/script -> new/sub/deep/script",
    ]


def test_changes_and_open_files_move_along(hutch, project):
    code = """
        os.remove("dir/file")
        os.mkdir("dir/made")
        log = open("dir/sub/log", "w", buffering=1)
        os.rename("dir", "other/new")
        log.write("later\\n")
        os.rename("other", "dir")
        print(*sorted(os.listdir("dir/new")), open("dir/new/sub/log").read())
    """
    assert inside(hutch, project, code) == "made sub later"


def test_every_way_of_naming_a_folder_works(hutch, project):
    for name in "abcde":
        hutch.write(f"project/dir/{name}/file", name)
    hutch.mkdir("project/empty")
    code = """
        top = os.getcwd()
        os.symlink(f"{top}/dir", "link")
        os.rename(f"{top}/dir/a/", f"{top}/a//")
        os.rename("link/b", "b")
        os.rename("c", "c", src_dir_fd=os.open("dir", os.O_PATH), dst_dir_fd=os.open(".", 0))
        os.rename("dir/d", "empty")
        os.chdir("other")
        os.rename("../dir/e", "../e")
        print(*(open(f"../{name}/file").read() for name in ["a", "b", "c", "empty", "e"]))
    """
    assert inside(hutch, project, code) == "a b c d e"


def test_two_entries_can_be_exchanged(hutch, project):
    hutch.write("project/plain", "four")
    hutch.write("project/third/file", "five")
    code = """
        for one, other in ("dir", "other"), ("plain", "third"):
            before = facts(one), facts(other)
            print(rename(one, other, EXCHANGE), (facts(other), facts(one)) == before)
    """
    assert inside(hutch, project, code).split() == ["ok", "True"] * 2


def test_folder_attributes_are_kept(hutch, project):
    os.setxattr(project / "dir/sub", "user.colour", b"red")
    code = " os.rename('dir', 'new'); print(os.getxattr('new/sub', 'user.colour').decode())"
    assert inside(hutch, project, code) == "red"


def test_a_rename_that_must_fail_copies_nothing(hutch, project):
    hutch.write("project/dir/big", os.urandom(4 << 20))
    hutch.mkdir("project/locked").chmod(0o555)
    code = """
        for target in "other", "other/file", "missing/new", "dir/sub/new", "locked/new", "/tmp/new":
            print(rename("dir", target))
        print(rename("dir", "other", NOREPLACE), rename("dir", "dir"), used() < 1 << 20)
        print(rename("dir", "new"), used() > 4 << 20)
    """
    assert inside(hutch, project, code, "--disk", "32M").split() == [
        *("ENOTEMPTY", "ENOTDIR", "ENOENT", "EINVAL", "EACCES", "EXDEV", "EEXIST", "ok", "True"),
        *("ok", "True"),
    ]


def test_a_folder_that_is_larger_than_the_disk_is_not_copied(hutch, project):
    for number in range(6):
        hutch.write(f"project/dir/big{number}", os.urandom(1 << 20))
    code = " print(rename('dir', 'new'), used() < 1 << 20)"
    assert inside(hutch, project, code, "--disk", "4M") == "ENOSPC True"


def test_a_disk_that_fills_half_way_leaves_the_tree_as_it_was(hutch, project):
    for number in range(6):
        hutch.write(f"project/dir/part{number}/big", os.urandom(1 << 20)).parent.chmod(0o555)
    code = """
        with open("/tmp/ballast", "wb") as ballast:
            ballast.write(bytes(5 << 20))
        before = facts("dir")
        print(rename("dir", "new"), facts("dir") == before, *sorted(os.listdir()))
        os.remove("/tmp/ballast")
        print(rename("dir", "new"), facts("new") == before)
    """
    assert inside(hutch, project, code, "--disk", "8M") == "ENOSPC True dir other\nok True"


def test_a_mask_inside_stays_where_it_is(hutch, project):
    secret = hutch.write("project/dir/sub/secret", "key")
    code = """
        print(rename("dir", "new"), rename("other", "moved"), *sorted(os.listdir("dir/sub")))
        print(rename("dir/sub/deep", "dir/sub/moved"), os.popen("cat dir/sub/secret").read())
    """
    assert inside(hutch, project, code, "--hide", secret) == "EBUSY ok deep secret\nok"


def test_a_grant_inside_is_not_entered(hutch, project):
    granted = hutch.write("granted/file").parent
    before = listing(granted), granted.stat().st_ctime_ns
    code = """
        before = facts("dir")
        print(rename("dir", "new"), facts("dir") == before, *os.listdir("dir/sub/deep"))
    """
    option = f"{granted}:{project}/dir/sub/deep"
    assert inside(hutch, project, code, "--rw", option) == "EXDEV True file"
    assert (listing(granted), granted.stat().st_ctime_ns) == before


def test_a_file_of_another_owner_is_not_moved(hutch, project):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    os.chown(project / "dir/sub/deep/script", 4242, 4242)
    code = """
        before = facts("dir")
        print(rename("dir", "new"), facts("dir") == before, *sorted(os.listdir()))
    """
    assert inside(hutch, project, code) == "EXDEV True dir other"


def test_depth_is_bounded(hutch, project):
    hutch.mkdir("project/dir" + "/d" * 140)
    hutch.mkdir("project/other" + "/d" * 120)
    code = " print(rename('dir', 'new'), rename('other', 'moved'))"
    assert inside(hutch, project, code) == "EXDEV ok"


@pytest.mark.root
def test_an_overlay_of_the_host_is_left_alone(hutch, project):
    lower, upper, work, merged = map(hutch.mkdir, ["lower", "upper", "work", "merged"])
    hutch.write("lower/dir/file")
    layers = f"lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=off"
    mount = f'mount -t overlay -o {layers} overlay {merged} && exec "$@"'
    outer = hutch.within("unshare", "--mount", "sh", "-c", mount, "sh")
    code = f" print(rename('{merged}/dir', '{merged}/new'), rename('dir', 'new'))"
    assert inside(outer, project, code, "--rw", merged) == "EXDEV ok"
    assert list(upper.iterdir()) == []


def test_each_command_of_a_live_sandbox_can_rename(hutch, project):
    with started(hutch, "--cow", project, "--cwd", project) as box:
        for old in "dir", "other":
            code = f"import os; os.rename('{old}', '{old}2')"
            assert box.exec("/usr/bin/python3", "-ISc", code).out == ""
        assert box.sh("cat dir2/file other2/file").out == "onethree"


# Starts a rename, and goes on once the folder `many` is split between two names.
HALF_WAY = """
    mv dir new &
    until set -- dir/many.hutch-rename-*/[0-9]*; [ -e "$1" ] || [ -e new ]; do :; done
"""


@pytest.fixture
def kept(hutch: Hutch, project: Path) -> tuple[str | Path, ...]:
    """The options for a workspace on a project with many numbered files."""
    for number in range(1500):
        hutch.write(f"project/dir/many/{number}", str(number))
    return ("--cow", project, "--cwd", project, "--workspace", "kept")


def test_a_sandbox_that_ends_half_way_leaves_the_folder_whole(hutch, kept):
    assert hutch.sh(HALF_WAY, *kept).code == 0
    assert hutch.sh("ls */many | wc -l; find . -name '*.hutch-*'", *kept).out == "1500"


@pytest.mark.parametrize("then", ["run", "apply"])
@pytest.mark.slow
def test_a_folder_that_a_kill_has_split_is_joined_again(hutch, project, kept, then):
    for number in range(30):
        hutch.write(f"project/dir/many/sub{number}/file", "in").parent.chmod(0o555)
    upper = hutch.folder / ".local/state/hutch/workspaces/kept/layers/0/upper"
    for _ in range(20):
        hutch.call("workspace", "discard", "kept")
        with hutch.running(f"{HALF_WAY} echo ready; sleep 600", *kept):
            pass
        # The workspace stays locked until the killed sandbox has gone.
        eventually(lambda: "in use" not in hutch.call("workspace", "forget", "kept", "x").stderr)
        if list(upper.glob("dir/many.hutch-rename-*/[0-9]*")):
            break
    else:
        pytest.fail("no kill came in time")
    if then == "run":
        script = "ls dir/many | wc -l; cat dir/many/*/file | wc -c; find . -name '*.hutch-*'"
        assert hutch.sh(script, *kept).out.split() == ["1530", "60"]
    # The kill may have come while one read-only folder was unlocked to be moved.
    changes = json.loads(hutch.call("workspace", "diff", "kept", "--json").out)
    modes = [
        [(it[side]["kind"], it[side]["mode"]) for side in ("before", "after")] for it in changes
    ]
    assert modes in ([], [[("folder", 0o555), ("folder", 0o755)]])
    assert hutch.call("workspace", "apply", "kept").out.startswith(f"applied {len(changes)} change")
