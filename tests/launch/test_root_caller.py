"""A workload that root starts is no stronger than anyone else's."""

import os
import stat

import pytest

import host

pytestmark = pytest.mark.root

SET_SPECIAL_MODE = {
    "chmod": "os.chmod('file', MODE)",
    "fchmod": "os.fchmod(os.open('file', os.O_RDONLY), MODE)",
    "fchmodat": "os.chmod('file', MODE, dir_fd=os.open('.', os.O_RDONLY))",
    "fchmodat2": "libc('syscall', 452, -100, b'file', MODE, 0)",
    "open": "os.open('new', os.O_CREAT | os.O_WRONLY, MODE)",
    "creat": "libc('creat', b'new', MODE)",
    "mknod": "os.mknod('new', 0o100000 | MODE)",
    "openat2": """libc('syscall', 437, -100, b'new',
        (ctypes.c_uint64 * 3)(os.O_CREAT | os.O_WRONLY, MODE, 0), ctypes.c_size_t(24))""",
    "tmpfile": """
        fd = os.open('.', os.O_TMPFILE | os.O_WRONLY, MODE)
        libc('linkat', -100, b'/proc/self/fd/%d' % fd, -100, b'new', 0x400)
    """,
}


def test_workload_is_not_root_on_the_host(hutch):
    with hutch.running("echo ready; exec cat", extra_groups=[0, 4]) as process:
        status = host.status(host.descendant_named(process.pid, "cat"))
    assert "0" not in status["Uid"].split()
    assert "0" not in status["Gid"].split()
    assert status["Groups"] == ""


def test_roots_system_files_are_not_the_workloads(hutch):
    assert os.stat("/usr/bin/env").st_uid == 0
    assert hutch.run("stat", "-c", "%u", "/usr/bin/env").out != hutch.run("id", "-u").out


def test_kernel_settings_cannot_be_opened_for_writing(hutch):
    probe = "os.open('/proc/sys/kernel/core_pattern', os.O_WRONLY)"
    assert hutch.attempt(probe, "--without", "landlock") in {"EACCES", "EROFS", "ENOENT"}
    assert hutch.attempt_outside(probe) == "ok"


def test_grant_acts_as_its_owner_and_no_one_else(hutch):
    mine = hutch.write("project/mine", "mine", mode=0o600)
    theirs = hutch.write("project/theirs", "theirs", mode=0o600)
    for path in (mine, mine.parent):
        os.chown(path, 4321, 4321)
    grant = ("--rw", mine.parent)

    assert hutch.sh(f"cat {mine} && touch {mine.parent}/new", *grant).out == "mine"
    assert hutch.attempt(f"open('{theirs}')", *grant) == "EACCES"
    made = (mine.parent / "new").stat()
    assert (made.st_uid, made.st_gid) == (4321, 4321)


@pytest.mark.parametrize("mode", [0o4755, 0o2755], ids=["setuid", "setgid"])
@pytest.mark.parametrize("call", SET_SPECIAL_MODE)
def test_no_setuid_file_can_be_left_in_a_grant(hutch, call, mode):
    hutch.write("file")
    code = SET_SPECIAL_MODE[call].replace("MODE", oct(mode))
    assert hutch.attempt(code, "--rw", ".") in {"EPERM", "ENOSYS"}
    for path in hutch.folder.iterdir():
        assert not path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID)
    assert hutch.attempt(code, "--rw", ".", "--without", "seccomp") == "ok"
    assert any(stat.S_IMODE(path.stat().st_mode) == mode for path in hutch.folder.iterdir())


@pytest.mark.parametrize("call", ["chmod", "fchmod", "fchmodat", "open", "creat", "tmpfile"])
def test_plain_modes_can_be_set_in_a_grant(hutch, call):
    hutch.write("file")
    assert hutch.attempt(SET_SPECIAL_MODE[call].replace("MODE", "0o755"), "--rw", ".") == "ok"
    assert 0o755 in {stat.S_IMODE(path.stat().st_mode) for path in hutch.folder.iterdir()}


def test_no_file_capability_can_be_left_in_a_grant(hutch):
    file = hutch.write("file")
    code = """
        import struct
        os.setxattr('file', 'security.capability', struct.pack('<5I', 0x2000000, 1 << 10, 0, 0, 0))
    """
    assert hutch.attempt(code, "--rw", ".") != "ok"
    assert "security.capability" not in os.listxattr(file)
    assert hutch.attempt_outside(code) == "ok"


def test_no_device_can_be_made_or_used_in_a_grant(hutch):
    make = "os.mknod('null', 0o20666, os.makedev(1, 3))"
    assert hutch.attempt(make, "--rw", ".") in {"EPERM", "EACCES"}
    assert hutch.attempt_outside(make) == "ok"
    assert hutch.attempt("open('null')", "--rw", ".") == "EACCES"
    assert hutch.attempt_outside("open('null')") == "ok"
