"""A guest's files behave as those of any other sandbox."""

import resource
import tarfile
from pathlib import Path

import pytest

import images
from harness import PATIENCE_SECONDS
from host import descendant_named, descendants, open_files
from live import eventually
from projects import outside
from vms import MONITOR

pytestmark = [pytest.mark.slow, pytest.mark.ordinary]

# It prints the same wherever files behave.
WORKOUT = r"""
import fcntl, os, stat, time
from pathlib import Path

def attempt(call, *arguments):
    try:
        print(call(*arguments))
    except OSError as error:
        print(error.strerror)

def replaced(name):
    Path(name).write_text("old")
    file = open(name, "r+b", 0)
    Path("new").write_text("new and longer")
    os.rename("new", name)
    return file

with replaced("cut") as file:
    file.truncate(1)
    os.fchmod(file.fileno(), 0o400)
    print(os.fstat(file.fileno()).st_size, file.read(), Path("cut").read_text())
    print(oct(os.stat("cut").st_mode))
with replaced("crowded") as file:
    others = [open("cut") for _ in range(150)]
    file.write(b"xx")
    print(Path("crowded").read_text())
    del others
with open(os.open("gone", os.O_CREAT | os.O_RDWR, 0o400), "r+b", 0) as file:
    file.truncate(9)
    os.unlink("gone")
    file.truncate(5)
    print(Path(f"/proc/self/fd/{file.fileno()}").read_bytes())

os.makedirs("a/b", 0o750)
os.symlink("../nowhere", "a/b/link")
os.rename("a", "c")
print(len(set(os.listdir("many"))), os.readlink("c/b/link"), oct(os.stat("c/b").st_mode))
attempt(os.rmdir, "c")
attempt(os.mkdir, "c")
attempt(os.stat, "c/missing")
os.link("cut", "same")
os.mkfifo(b"\xff pipe")
os.utime("same", (5, 1234567890.25))
print(os.path.samefile("cut", "same"), os.stat("cut").st_nlink, os.stat("cut").st_mtime)
print(sorted((it.name, it.is_dir(), it.inode() == it.stat().st_ino) for it in os.scandir(b".")))
print(stat.S_ISFIFO(os.stat(b"\xff pipe").st_mode), os.statvfs(".").f_blocks > 0)
attempt(os.setxattr, "cut", "user.a", b"1" * 999)
attempt(lambda: (os.listxattr("cut"), len(os.getxattr("cut", "user.a"))))
attempt(os.removexattr, "cut", "user.a")
attempt(os.getxattr, "cut", "user.a")
with open("big", "w+b") as one, open("big") as two:
    data = os.urandom(3_000_000)
    one.write(data)
    os.fsync(one.fileno())
    print(Path("big").read_bytes() == data)
    fcntl.flock(one, fcntl.LOCK_EX)
    attempt(fcntl.flock, two, fcntl.LOCK_EX | fcntl.LOCK_NB)
with open("log", "a+b", 0) as file:
    file.write(b"0123")
    fcntl.fcntl(file, fcntl.F_SETFL, 0)
    os.pwrite(file.fileno(), b"x", 0)
    print(Path("log").read_text(), os.stat("log").st_mtime <= time.time())
with open(os.open(".", os.O_TMPFILE | os.O_RDWR), "w+b", 0) as file:
    os.posix_fallocate(file.fileno(), 0, 7)
    print(os.fstat(file.fileno()).st_size)
Path("twice").write_text("aaaa")
with open("twice", "r+b", 0) as writer, open("twice", "rb", 0) as reader:
    reader.read()
    writer.write(b"bbbb")
    os.fchmod(writer.fileno(), 0o600)
    print(os.pread(reader.fileno(), 4, 0))
with open("first", "w") as one:
    fcntl.lockf(one, fcntl.LOCK_EX)
    os.link("first", "second")
    with open("first", "w") as two:
        attempt(fcntl.lockf, two, fcntl.LOCK_EX | fcntl.LOCK_NB)
with open("lower") as file:
    Path("twin").write_text("written")
    print(Path("lower").read_text(), Path("twin").read_text())
os.system("for who in a b; do for n in $(seq 50); do echo $who; done >>log & done; wait")
print(len(Path("log").read_text()))
"""
UNCLOSED = """
import mmap, os
file = open("file", "r+b", buffering=0)
try:
    mmap.mmap(file.fileno(), 4)
except OSError:
    file.write(b"abcd")
    os.write(1, bytes(2000))
    os.read(os.pipe()[0], 1)
"""


@pytest.mark.parametrize(
    ("each_vm", "grant"), [("kernel", "--rw=."), ("new_kernel", "--cow=.")], indirect=["each_vm"]
)
def test_a_grant_behaves_as_without_a_guest(hutch, each_vm, grant):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    caller = hutch.within("prlimit", f"--nofile=200:{most}")

    def workout(name, *options):
        # One reply can't list them all.
        for number in range(2500):
            hutch.write(f"{name}/many/{number:0200}")
        (hutch.folder / name / "twin").hardlink_to(hutch.write(f"{name}/lower", "old"))
        return caller.python(WORKOUT, grant, *options, cwd=hutch.folder / name).out

    wanted = workout("plain")
    assert wanted.startswith("1 b'o' new and longer\n")
    assert workout("guest", *each_vm) == wanted


def test_a_write_outlasts_the_guest_and_a_shared_map_is_refused(hutch, each_vm):
    file = hutch.write("project/file", "....")
    result = hutch.python(UNCLOSED, *each_vm, "--rw=.", "--max-output=1K", cwd=file.parent)
    assert (file.read_text(), result.report["status"]) == ("abcd", "output"), result


def test_the_hosts_changes_show_also_while_the_guest_holds_the_files(hutch, each_vm):
    project = hutch.mkdir("project")
    for name in ("saved", "removed", "moved", "cut", "build/a"):
        hutch.write(project / name, "old\n")
    alone = hutch.write("alone", "old\n")
    script = """exec 3<saved 4<removed 5<moved 6<cut 7<build/a 8</tmp/alone; read -r line <cut
        echo ready; read -r line
        for name in saved removed moved build/b /tmp/alone; do echo guest >>$name; done
        cat <&3; cat <&6; ls build"""
    options = (*each_vm, "--rw=.", f"--rw={alone}:/tmp/alone")
    with hutch.running(script, *options, cwd=project) as process:
        changes = "sed -i s/old/new/ saved ../alone; rm -r removed build; mkdir build"
        outside(hutch, f"{changes}; mv moved away; echo >cut", project)
        eventually(lambda: is_shown_inside(process, "/tmp/alone", "new\n"))
        assert process.communicate("\n", PATIENCE_SECONDS) == ("old\n\nb\n", "")
    names = ["saved", "removed", "moved", "away", "../alone"]
    texts = [(project / name).read_text().split() for name in names]
    assert texts == [["new", "guest"], ["guest"], ["guest"], ["old"], ["new", "guest"]]


def is_shown_inside(process, path, text):
    """To the monitor, once hutch has mounted a granted file's successor."""
    root = Path(f"/proc/{descendant_named(process.pid, MONITOR)}/root")
    return (root / path[1:]).read_text() == text


def test_a_granted_file_and_its_successor_are_not_mixed(hutch, each_vm):
    alone = hutch.write("alone", "old and longer\n")
    script = """exec 3</tmp/alone 4</tmp/alone; echo ready; read -r line
        cat <&3; exec 5</tmp/alone; cat <&4; cat <&5; cat /tmp/alone"""
    with hutch.running(script, *each_vm, f"--ro={alone}:/tmp/alone") as process:
        outside(hutch, "echo new >next; mv next alone", hutch.folder)
        eventually(lambda: is_shown_inside(process, "/tmp/alone", "new\n"))
        seen = process.communicate("\n", PATIENCE_SECONDS)
    assert seen == ("old and longer\nnew\nnew\n", "cat: -: Stale file handle\n")


def test_hard_links_that_the_host_touches_under_cow_are_not_mixed(hutch, each_vm):
    first = hutch.write("project/first", "old and longer\n")
    first.with_name("twin").hardlink_to(first)
    script = """echo ready; read -r line
        exec 3<first 4<first; echo new >twin; cat <&3; cat twin; cat <&4; cat first"""
    with hutch.running(script, *each_vm, "--cow=.", cwd=first.parent) as process:
        (hutch.folder / "third").hardlink_to(first)
        seen = process.communicate("\n", PATIENCE_SECONDS)[0]
    assert seen == "old and longer\nnew\n" + 2 * "old and longer\n"


def test_more_files_are_read_than_the_caller_may_open(hutch, vm):
    for number in range(1500):
        hutch.write(f"project/{number}", "x")
    caller, project = hutch.within("prlimit", "--nofile=1024"), hutch.folder / "project"
    assert caller.sh("cat * | wc -c", *vm, "--ro=.", cwd=project).out == "1500"


def test_a_file_that_the_host_deletes_is_let_go_of(hutch, vm):
    file = hutch.write("project/big")
    with hutch.running("stat big >&2; echo ready; sleep 300", *vm, "--ro=.", cwd=file.parent) as it:
        file.unlink()
        pids = descendants(it.pid)
        eventually(lambda: all(f"{file} (deleted)" not in open_files(pid) for pid in pids))


def test_an_images_root_has_its_modes_as_without_a_guest(in_image, vm):
    code = """if 1:
        import os, struct
        open("/a", "w").close()
        os.chmod("/a", 0o666)
        # As GNU's cp and sed set a mode.
        rights = (struct.pack("<HHi", who, may, -1) for who, may in ((1, 6), (4, 0), (32, 0)))
        os.setxattr("/a", "system.posix_acl_access", b"".join([b"\\2\\0\\0\\0", *rights]))
        open("/b", "w").close()
        os.chmod("/b", 0o4777)
        os.setuid(1000)
        open("/b", "ab", 0).write(b"x")
        print(os.access("/a", os.R_OK), oct(os.stat("/b").st_mode))"""
    assert in_image.python(code).out == in_image.python(code, *vm).out == "False 0o100777"


def test_an_images_own_files_change_as_without_a_guest(contained, vm):
    twin = images.entry("twin", linkname="first", type=tarfile.LNKTYPE)
    own = images.layer([images.entry("tmp/seed"), images.entry("first", "old"), twin])
    image = images.layout(contained.folder / "image", [images.busybox_layer(), own])
    script = "mv /tmp/seed /tmp/sown; ls /tmp; cat /twin /first; echo new >/twin; cat /first /twin"
    for options in ((), vm):
        assert contained.sh(script, "--image", image, *options).out == "sown\noldoldoldnew"


def test_an_images_root_truncates_the_file_that_is_open(in_image, vm):
    script = """echo old >/a; exec 3<>/a; echo new >/b; mv /b /a
        truncate -s 2 /proc/self/fd/3; cat /a - <&3"""
    assert in_image.sh(script, *vm).out == "new\nol"


def test_an_image_can_have_more_files_than_the_caller_may_open(in_image, vm):
    script = "mkdir /many; cd /many; for n in $(seq 1300); do : >$n; done; ls | wc -l"
    assert in_image.within("prlimit", "--nofile=2400").sh(script, *vm).out == "1300"
