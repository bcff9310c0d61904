"""A guest's files behave as those of any other sandbox."""

import resource

import pytest

from harness import PYTHON
from live import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ordinary]

# It prints the same wherever files behave.
WORKOUT = r"""
import fcntl, os, stat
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
os.utime("same", (5, 1234567890))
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
        return caller.python(WORKOUT, grant, *options, cwd=hutch.folder / name).out

    wanted = workout("plain")
    assert wanted.startswith("1 b'o' new and longer\n")
    assert workout("guest", *each_vm) == wanted


def test_a_write_outlasts_the_guest_and_a_shared_map_is_refused(hutch, each_vm):
    file = hutch.write("project/file", "....")
    result = hutch.python(UNCLOSED, *each_vm, "--rw=.", "--max-output=1K", cwd=file.parent)
    assert (file.read_text(), result.report["status"]) == ("abcd", "output"), result


def test_a_read_ends_when_the_host_has_cut_the_file_short(hutch, each_vm):
    log = hutch.write("project/log", "0123456789")
    code = """if 1:
        import os
        file = os.open("log", os.O_RDONLY)
        open("go", "w").close()
        while os.path.exists("go"):
            pass
        try:
            assert os.pread(file, 9, 5) == b""
        except OSError as error:
            assert error.strerror == "No data available" """
    with hutch.spawn(*each_vm, "--rw=.", PYTHON, "-ISc", code, cwd=log.parent) as process:
        eventually(log.with_name("go").exists)
        log.write_text("0")
        log.with_name("go").unlink()
        assert process.wait(60) == 0


def test_an_images_root_truncates_the_file_that_is_open(in_image, vm):
    script = """echo old >/a; exec 3<>/a; echo new >/b; mv /b /a
        truncate -s 2 /proc/self/fd/3; cat /a - <&3"""
    assert in_image.sh(script, *vm).out == "new\nol"


def test_an_image_can_have_more_files_than_the_caller_may_open(in_image, vm):
    script = "mkdir /many; cd /many; for n in $(seq 1300); do : >$n; done; ls | wc -l"
    assert in_image.within("prlimit", "--nofile=2400").sh(script, *vm).out == "1300"
