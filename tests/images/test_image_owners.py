"""Owners and setuid bits work on an image's own files, and never reach the host's."""

import json
import os
import signal
import stat
import subprocess
from dataclasses import replace

import pytest

import host
import images
from audit_log import records
from harness import PYTHON
from in_image import python_layers
from live import started
from odd_hosts import with_a_listener
from test_root_caller import SET_SPECIAL_MODE

SET_MODE = {name: code for name, code in SET_SPECIAL_MODE.items() if name != "openat2"}
SET_OWNER = [
    "os.chown('file', UID, GID)",
    "os.lchown('file', UID, GID)",
    "os.fchown(os.open('file', os.O_RDONLY), UID, GID)",
    "os.chown('file', UID, GID, dir_fd=os.open('.', os.O_RDONLY))",
    "libc('fchownat', os.open('file', os.O_PATH), b'', UID, GID, 0x1000)",
    "os.chown(f'/dev/fd/{os.open(\"file\", os.O_PATH)}', UID, GID)",
    "os.chown('/proc/thread-self/cwd/file', UID, GID)",
]
CREATE = [
    "open('new', 'w')",
    "libc('creat', b'new', 0o644)",
    "os.open('.', os.O_TMPFILE | os.O_WRONLY)",
    "os.mkdir('new/')",
    "os.mkdir('new', dir_fd=os.open('.', os.O_RDONLY))",
    "os.mkfifo('new')",
    "os.symlink('target', 'new')",
    "socket.socket(socket.AF_UNIX).bind('new')",
    "open('/proc/self/cwd/new', 'w')",
    "link = f'/tmp/{os.getpid()}~'; os.symlink(os.getcwd() + '/new', link); open(link, 'w')",
]
WRITABLE = [("--rw", "project:/work"), ("--cow", "project:/work", "--workspace", "owners")]

# Another thread keeps changing where the path leads.
RACE = """
import ctypes, os, threading
libc, path = ctypes.CDLL(None), ctypes.create_string_buffer(b"/work/file", 64)
open("/tmp/file", "w").close()

def rewrite():
    while True:
        for target in b"/tmp//file", b"/work/file":
            ctypes.memmove(path, target, len(target))

threading.Thread(target=rewrite, daemon=True).start()
results = []
while min(results.count(0), results.count(-1)) < 20:
    results += [libc.chown(path, 7, 7), libc.chmod(path, 0o6755)]
os._exit(0)
"""


def in_new_folder(top, code):
    return (
        f"os.mkdir(top := f'{top}/{{os.getpid()}}'); os.chdir(top); open('file', 'w')\n"
        + "\n".join(line.strip() for line in code.splitlines())
    )


def strangers(caller, folder):
    """What the caller does not own there, and what has a setuid or setgid bit."""
    return [
        path
        for path, status in ((it, it.lstat()) for it in folder.rglob("*"))
        if (status.st_uid, status.st_gid) != (caller.uid, caller.gid) or status.st_mode & 0o6000
    ]


def state_of(hutch):
    return hutch.folder.parents[1] / f"state-{hutch.caller.name}" / "hutch"


def test_every_call_sets_the_bits_in_the_root_and_none_in_a_grant(in_image):
    project, cases = in_image.mkdir("project"), []
    for name, code in SET_MODE.items():
        for mode in 0o4755, 0o2755:
            made = "file" if "chmod" in name else "new"
            code_with = code.replace("MODE", oct(mode)) + f"\nanswer = facts('{made}')"
            cases += [
                (in_new_folder(it, code_with), f"0:0 {mode:o}") for it in ("/var", "/dev/shm")
            ]
            cases += [(in_new_folder("/work", code_with), "EPERM")]
    in_image.check(cases, "--rw", "project:/work")
    assert strangers(in_image.caller, project) == []


def test_every_call_gives_a_file_away_in_the_root_and_none_in_a_grant(in_image):
    project, cases = in_image.mkdir("project"), []
    for code in SET_OWNER:
        for uid, gid, owner in (7, 8, "7:8"), (-1, 8, "0:8"), (7, 0, "7:0"), (0, -1, "0:0"):
            code_with = f"UID, GID = {uid}, {gid}\n{code}\nanswer = facts('file')"
            cases += [(in_new_folder("/var", code_with), f"{owner} 644")]
            cases += [(in_new_folder("/work", code_with), "EPERM" if gid + uid > 0 else "0:0 644")]
    in_image.check(cases, "--rw", "project:/work")
    assert strangers(in_image.caller, project) == []


def test_each_user_may_change_what_the_kernel_would_let_it(in_image):
    in_image.check(
        [
            ("open('/tmp/roots', 'w'); open('/root/apps', 'w')", "ok"),
            ("os.chown('/root/apps', 1000, 1000); os.symlink('roots', '/tmp/link')", "ok"),
            ("become(1000); open('/tmp/apps', 'w'); os.chmod('/tmp/apps', 0o6755)", "ok"),
            ("answer = facts('/tmp/apps')", "1000:1000 6755"),
            ("become(1000); os.chmod('/tmp/roots', 0o4755)", "EPERM"),
            ("become(1000); os.chown('/tmp/roots', 1000, 1000)", "EPERM"),
            ("become(1000); os.chown('/tmp/apps', 7, -1)", "EPERM"),
            ("become(1000); os.chown('/tmp/apps', -1, 50)", "EPERM"),
            ("become(1000, groups=[50]); os.chown('/tmp/apps', -1, 50)", "ok"),
            ("answer = facts('/tmp/apps')", "1000:50 755"),
            (
                "become(1000); os.chmod('/tmp/apps', 0o2755); answer = facts('/tmp/apps')",
                "1000:50 755",
            ),
            ("become(1000); os.chmod('/root/apps', 0o4755)", "EACCES"),
            ("become(1000); os.open('/etc/new', os.O_CREAT, 0o4755)", "EACCES"),
            ("become(1000); os.open('/etc/passwd', os.O_CREAT | os.O_WRONLY, 0o4755)", "EACCES"),
            ("become(1000); os.umask(0o77); os.open('/tmp/new', os.O_CREAT, 0o4755)", "ok"),
            ("answer = facts('/tmp/new')", "1000:1000 4700"),
            ("os.open('/tmp/new', os.O_CREAT | os.O_EXCL, 0o4755)", "EEXIST"),
            ("os.write(os.open('/tmp/roots', os.O_CREAT | os.O_WRONLY, 0o4755), b'x')", "ok"),
            ("answer = facts('/tmp/roots') + open('/tmp/roots').read()", "0:0 644x"),
            ("os.lchown('/tmp/link', 7, 7); os.chown('/../tmp/./link', 8, 8)", "ok"),
            ("answer = facts('/tmp/link'), facts('/tmp/roots')", "('7:7 777', '8:8 644')"),
            ("os.chown('/tmp/missing', 7, 7)", "ENOENT"),
            ("os.chown('/tmp/roots/', 7, 7)", "ENOTDIR"),
            ("os.symlink('loop', '/tmp/loop'); os.chown('/tmp/loop', 7, 7)", "ELOOP"),
            ("os.chown('/tmp/roots', 65536, 7)", "EINVAL"),
            ("os.fchown(99, 7, 7)", "EBADF"),
            ("libc('chown', None, 7, 7)", "EFAULT"),
            ("os.fchown(os.pipe()[0], 7, 7); os.fchown(os.openpty()[1], 7, 5)", "ok"),
            ("os.chown('/dev/null', 7, 7)", "EPERM"),
        ]
    )


def test_setuid_program_gives_no_rights(in_image):
    script = f"""
        cp {PYTHON} /usr/bin/lender && chmod 6755 /usr/bin/lender && stat -c %a /usr/bin/lender
        su app -c '/usr/bin/lender -ISc "import os; print(os.geteuid(), os.getegid())"'
    """
    assert in_image.sh(script).out.split() == ["6755", "1000", "1000"]


def test_no_other_way_leads_to_a_file_of_the_host(in_image):
    file, shown = in_image.write("project/file"), in_image.write("shown/file")
    ways = {"'/tmp/link'": "EPERM", "'/proc/self/root/work/file'": "EPERM", "0": "EPERM"}
    ways |= {"'/dev/shm/file'": "EPERM", "'/shown/file'": "EROFS", "'/tmp/own'": "ok"}
    cases = [("os.symlink('/work/file', '/tmp/link'); open('/tmp/own', 'w')", "ok")]
    for way, answer in ways.items():
        cases += [(f"os.chown({way}, 7, 7)", answer), (f"os.chmod({way}, 0o6755)", answer)]
    cases += [("os.rename('/tmp/own', '/work/own')", "EXDEV")]
    cases += [("os.link('/tmp/own', '/work/own')", "EXDEV")]
    grants = ("--rw", "project:/work", "--rw", "project:/dev/shm", "--ro", "shown:/shown")
    with file.open() as stdin:
        in_image.check(cases, *grants, stdin=stdin)
    assert strangers(in_image.caller, file.parent) + strangers(in_image.caller, shown.parent) == []


def test_path_that_keeps_changing_never_changes_a_grant(in_image):
    file = in_image.write("project/file")
    assert in_image.python(RACE, "--rw", "project:/work").out == ""
    assert strangers(in_image.caller, file.parent) == []


def test_write_takes_the_bit_from_a_setuid_file_of_the_host(in_image):
    file = in_image.write("project/file", mode=0o4755)
    assert in_image.sh("echo x >> /work/file", "--rw", "project:/work").out == ""
    assert stat.S_IMODE(file.stat().st_mode) == 0o755


@pytest.mark.parametrize("grant", WRITABLE, ids=["rw", "cow"])
def test_other_users_create_nothing_in_a_writable_folder(in_image, grant):
    project = in_image.write("project/open", mode=0o666).parent
    # The mount of root's own grant maps no other id, and the kernel says so.
    refusal = "EOVERFLOW" if in_image.caller.uid == 0 and "--rw" in grant else "EACCES"
    cases = [("os.chmod('/work', 0o777)", "ok")]
    for code in CREATE:
        cases += [(f"become(1000); {in_new_folder('/tmp', code)}", "ok")]
        cases += [(f"os.chdir('/work'); become(1000); {code}", refusal)]
    cases += [
        ("os.setgid(50); os.mkdir('/work/new')", refusal),
        ("os.chown('/work/open', 7, 7)", "EPERM"),
        ("os.chmod('/work/open', 0o4755)", "EPERM"),
        ("become(1000); open('/work/open', 'w').write('x'); open('/dev/null', 'w')", "ok"),
        ("become(1000); open(f'/dev/fd/{os.pipe()[1]}', 'w'); open('/dev/shm/new', 'w')", "ok"),
        ("become(1000); socket.socket().bind(('127.0.0.1', 0))", "ok"),
        ("os.mkdir('/work/roots'); answer = sorted(os.listdir('/work'))", "['open', 'roots']"),
    ]
    in_image.check(cases, *grant)
    assert strangers(in_image.caller, project) == []
    if "--cow" in grant:
        assert in_image.call("workspace", "discard", "owners").code == 0


def test_kept_home_gets_no_other_owner_and_no_bit(in_image):
    cases = [
        ("os.chmod(os.environ['HOME'], 0o777); open(os.environ['HOME'] + '/file', 'w')", "ok"),
        ("os.chown(os.environ['HOME'] + '/file', 7, 7)", "EPERM"),
        ("os.chmod(os.environ['HOME'] + '/file', 0o4755)", "EPERM"),
        (
            "become(1000); os.mkdir(os.environ['HOME'] + '/new')",
            "EACCES" if in_image.caller.uid else "EOVERFLOW",
        ),
    ]
    in_image.check(cases, "--home", "owners")
    assert strangers(in_image.caller, state_of(in_image) / "homes/owners") == []
    assert in_image.call("home", "discard", "owners").code == 0


def test_later_grant_is_kept_from_the_users_of_an_earlier_command(in_image):
    project = in_image.mkdir("project")
    project.chmod(0o777)
    script = f"""
        until [ -d {project} ]; do sleep 0.02; done
        mkdir /tmp/own {project}/apps; touch /tmp/done
    """
    with started(in_image, "--image", in_image.image, "--user", "app") as box:
        argv = (in_image.binary, "exec", box.id, "--", "sh", "-c", "echo" + script)
        how = in_image._popen_options(argv, {"stdin": subprocess.DEVNULL})
        with subprocess.Popen(**how) as earlier:
            assert earlier.stdout.readline() == "\n"
            assert in_image.call("grant", box.id, "--rw", project).code == 0
            assert "apps" in earlier.communicate()[1]
        assert box.sh("ls /tmp/own /tmp/done").code == 0
        assert list(project.iterdir()) == []


@pytest.mark.ordinary
@pytest.mark.parametrize("end", ["exit", "kill"])
def test_what_a_race_lets_through_is_handed_back(in_image, end):
    if os.geteuid() != 0:
        pytest.skip("needs root, to give a file to a subordinate id")
    project = in_image.mkdir("project")
    script = "su app -c 'touch /tmp/file; echo ready; exec cat'"
    with in_image.running(script, "--rw", "project:/work") as process:
        app = int(host.status(host.descendant_named(process.pid, "cat"))["Uid"].split()[0])
        # No test can count on winning that race, so this stands in for it.
        stray = in_image.write("project/deep/closed/file")
        others = in_image.write("project/another-containers")
        for path in stray, stray.parent:
            os.chown(path, app, app)
            path.chmod(0o700)
        os.chown(others, app + 1, app + 1)
        if end == "kill":
            process.send_signal(signal.SIGKILL)
            assert host.eventually(lambda: strangers(in_image.caller, project) == [others])
        else:
            assert "made you the owner" in process.communicate()[1]
            assert strangers(in_image.caller, project) == [others]


def test_no_file_capability_or_device_can_be_made_anywhere(in_image):
    project = in_image.mkdir("project")
    capability = "struct.pack('<5I', 0x2000000, 1 << 10, 0, 0, 0)"
    cases = []
    for top in "/work", "/var":
        for code, answer in [
            (f"os.setxattr('file', 'security.capability', {capability})", "EPERM"),
            ("os.setxattr('file', 'trusted.name', b'')", "EPERM"),
            ("os.setxattr('file', 'user.name', b'')", "ok"),
            ("os.mknod('new', 0o20666, os.makedev(1, 3))", "EPERM"),
            ("os.mknod('new', 0o20666, 0)", "EPERM"),
            ("os.mknod('new', 0o24666, 0)", "EPERM"),
            ("libc('renameat2', -100, b'file', -100, b'new', 4)", "EPERM"),
            ("libc('renameat2', -100, b'file', -100, b'new', 0)", "ok"),
        ]:
            cases += [(in_new_folder(top, code), answer)]
    in_image.check(cases, "--rw", "project:/work")
    assert not any(it.is_char_device() for it in project.rglob("*"))


def test_folder_of_the_image_is_renamed_with_its_owners_and_bits(in_image):
    entries = [
        images.entry("srv/"),
        images.entry("srv/old/", uid=7, gid=8, mode=0o2750),
        images.entry("srv/old/closed/", uid=9, gid=9, mode=0o500),
        images.entry("srv/old/closed/tool", "text", uid=9, gid=8, mode=0o6711),
        images.entry("srv/old/link", linkname="closed/tool", uid=5, gid=5),
        images.entry("home/app/private/", uid=1000, gid=1000, mode=0o700),
        images.entry("home/app/private/old/", uid=1000, gid=1000),
        images.entry("home/app/private/old/file", "text", uid=1000, gid=1000),
    ]
    layers = [*python_layers(), images.layer(entries)]
    in_image = replace(in_image, image=images.layout(in_image.folder / "image", layers))
    look = "answer = [facts(it) for it in ('.', 'closed', 'closed/tool', 'link')]"
    facts = "['7:8 2750', '9:9 500', '9:8 6711', '5:5 777']"
    in_image.check(
        [
            (f"os.chdir('/srv/old'); {look}", facts),
            ("become(1000); os.rename('/srv/old', '/srv/new')", "EACCES"),
            ("os.rename('/srv/old', '/etc')", "ENOTEMPTY"),
            ("os.rename('/srv/old', '/var/new')", "ok"),
            (f"os.chdir('/var/new'); {look}", facts),
            ("answer = open('/var/new/link').read(), os.listdir('/srv')", "('text', [])"),
            ("become(1000); os.chdir('/home/app/private'); os.rename('old', 'new')", "ok"),
            ("answer = facts('/home/app/private/new/file')", "1000:1000 644"),
        ]
    )


def test_single_user_sets_the_bits_and_no_other_owner(in_image):
    in_image.mkdir("project")
    cases = [
        (in_new_folder("/var", "os.chmod('file', 0o6755); answer = facts('file')"), "0:0 6755"),
        (in_new_folder("/var", "os.chown('file', 7, 7)"), "EINVAL"),
        (in_new_folder("/work", "os.chmod('file', 0o6755)"), "EPERM"),
        ("os.rename('/home', '/moved')", "ok"),
    ]
    in_image.check(cases, "--single-user", "--rw", "project:/work")


@pytest.mark.parametrize("log", [(), ("--audit", "log")], ids=["plain", "audited"])
def test_the_bits_open_no_call_that_a_profile_closes(in_image, log):
    in_image.mkdir("project")
    closed = {"reason": "A test.", "action": {"errno": "EROFS"}, "syscalls": ["fchmod"]}
    profile = {"version": 1, "extends": "default", "groups": [closed]}
    cases = [
        (in_new_folder("/var", SET_MODE["fchmod"].replace("MODE", "0o755")), "EROFS"),
        (in_new_folder("/var", SET_MODE["fchmod"].replace("MODE", "0o4755")), "EROFS"),
        (in_new_folder("/var", "os.chmod('file', 0o4755); answer = facts('file')"), "0:0 4755"),
        (in_new_folder("/work", "os.chmod('file', 0o4755)"), "EPERM"),
    ]
    options = ("--seccomp", in_image.write("profile.json", json.dumps(profile)), *log)
    in_image.check(cases, *options, "--rw", "project:/work")


def test_audit_log_follows_every_user_and_has_the_refusals(in_image):
    in_image.write("project/file")
    private = """
        become(1000); os.mkdir('/tmp/private', 0o700); open('/tmp/private/file', 'w')
        os.symlink('file', '/tmp/private/link'); os.symlink('/bin/true', '/tmp/private/true')
        os.open('link', os.O_RDONLY, dir_fd=os.open('/tmp/private', os.O_RDONLY))
        os.waitpid(os.posix_spawn('/tmp/private/true', ['true', 'as app'], {}), 0)
    """
    cases = [(private, "ok"), ("os.lchown('/work/file', 7, 7)", "EPERM")]
    cases += [("os.chmod('/tmp/private/file', 0o4755)", "ok")]
    in_image.check(cases, "--rw", "project:/work", "--audit", "log", "--audit-files")

    log = in_image.folder / "log"
    uses = {(it["event"], it["path"], it.get("target")) for it in records(log, "open", "exec")}
    assert ("open", "/tmp/private/link", "/tmp/private/file") in uses
    assert ("exec", "/tmp/private/true", "/bin/busybox") in uses
    denied = [(it["syscall"], it["errno"]) for it in records(log, "denied_syscall")]
    assert [it for it in denied if "ch" in it[0]] in (
        [("lchown", "EPERM")],
        [("fchownat", "EPERM")],
    )


@pytest.mark.root
def test_host_without_a_listener_allows_only_a_single_user(in_image):
    taken = with_a_listener(in_image)
    taken.run("true").assert_refused("--single-user", "listener")
    result = taken.sh("touch /file; chmod 4755 /file; stat -c %a /file", "--single-user")
    assert result.out == "644"
    assert result.messages("no setuid")


def test_without_its_deputy_a_sandbox_changes_no_owner_and_says_why(in_image):
    script = "touch /file; chown 7 /file; stat -c %u /file"
    assert in_image.sh(script).out == "7"
    alone = in_image.mkdir("alone") / "hutch"
    os.link(in_image.binary, alone)
    result = replace(in_image, binary=alone).sh(script)
    assert result.out == "0"
    assert result.messages("hutch-services")
