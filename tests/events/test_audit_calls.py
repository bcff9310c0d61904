"""The audit log's records of programs, denied system calls and files."""

import json
import os
import uuid

import pytest

from harness import PYTHON

NO_NAMESPACES = ("--without", "namespaces")
BOTH_MODES = pytest.mark.parametrize("mode", [(), NO_NAMESPACES], ids=["namespaces", "fenced"])
# The older guest kernel can't run a sandbox without namespaces.
BOTH_MODES_AND_GUEST = pytest.mark.parametrize(
    "mode", [pytest.param((), marks=pytest.mark.guest), NO_NAMESPACES], ids=["namespaces", "fenced"]
)
AUDIT = ("--audit", "log")

# Prints the errno of calls that the shipped profiles refuse, each in another way.
REFUSED_CALLS = """
import ctypes, errno, fcntl, os, socket
libc = ctypes.CDLL(None, use_errno=True)
def c(name, *args):
    if getattr(libc, name)(*args) == -1:
        raise OSError(ctypes.get_errno(), name)
for attempt in (
    lambda: c("chroot", b"/"),
    lambda: c("unshare", 0x10000000),
    lambda: c("syscall", 425, 0, 0),
    lambda: c("syscall", 435, 0, 0),
    lambda: c("syscall", 999),
    lambda: socket.socket(socket.AF_VSOCK),
    lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, 1),
    lambda: fcntl.ioctl(0, 0x1234),
    lambda: os.open("new", os.O_CREAT, 0o4755),
):
    try:
        attempt()
        print("ok")
    except OSError as error:
        print(errno.errorcode[error.errno])
"""


def records(hutch, event, *fields):
    lines = map(json.loads, (hutch.folder / "log").read_text().splitlines())
    return [tuple(line.get(field) for field in fields) for line in lines if line["event"] == event]


def profile(hutch, action, *syscalls):
    group = {"reason": "A test.", "action": action, "syscalls": syscalls}
    text = json.dumps({"version": 1, "extends": "default", "groups": [group]})
    return ("--seccomp", hutch.write("profile.json", text))


@BOTH_MODES_AND_GUEST
def test_every_program_is_recorded_once_without_the_misses_of_a_search(hutch, mode):
    script = "echo $$; env A=$TOKEN true 'a b'; cd /usr/bin; ./env -i"
    path = ("--env", "PATH=/none:/usr/none:/usr/bin", "--env", "TOKEN=x", "--env", "KEY=hunter2")
    pid = int(hutch.run(*AUDIT, *mode, *path, "--", "sh", "-c", script).out)
    assert records(hutch, "exec", "path", "argv") == [
        ("/usr/bin/sh", ["sh", "-c", script]),
        ("/usr/bin/env", ["env", "A=x", "true", "a b"]),
        ("/usr/bin/true", ["true", "a b"]),
        ("/usr/bin/env", ["./env", "-i"]),
    ]
    assert records(hutch, "exec", "pid")[0] == (pid,)
    assert "hunter2" not in (hutch.folder / "log").read_text()


def test_a_program_is_named_through_links_descriptors_and_proc(hutch):
    code = """
        import os, subprocess
        os.symlink("/usr/bin/true", "/tmp/link")
        subprocess.run(["/tmp/link"], check=True)
        subprocess.run(["/proc/self/exe", "-ISc", ""], check=True)
        os.execve(os.open("/usr/bin/echo", os.O_RDONLY), ["echo", "last"], {})
    """
    assert hutch.python(code, *AUDIT).out == "last"
    assert records(hutch, "exec", "path", "target")[1:] == [
        ("/tmp/link", "/usr/bin/true"),
        ("/proc/self/exe", os.path.realpath(PYTHON)),
        ("/usr/bin/echo", None),
    ]


@BOTH_MODES
def test_an_undumpable_process_still_runs_programs_and_leaves_a_record(hutch, mode):
    code = "import ctypes, os; ctypes.CDLL(None).prctl(4, 0); os.execv('/usr/bin/echo', ['e', 'x'])"
    assert hutch.python(code, *AUDIT, *mode).out == "x"
    expected = ("", []) if mode else ("/usr/bin/echo", ["e", "x"])
    assert records(hutch, "exec", "path", "argv")[1:] == [expected]


def test_long_arguments_are_cut_visibly(hutch):
    script = "/usr/bin/true $(seq 1000); /usr/bin/true $(printf %9000s | tr ' ' a) end"
    assert hutch.sh(script, *AUDIT).out == ""
    many, long = (argv for (argv,) in records(hutch, "exec", "argv") if "true" in argv[0])
    assert (len(many), many[-2:]) == (257, ["255", "…"])
    assert long[1:] == ["a" * 4096 + "…", "end"]


def test_parallel_jobs_all_run_and_are_all_recorded(hutch):
    script = "seq 200 | xargs -P 16 -n 1 /usr/bin/echo | wc -l"
    assert hutch.sh(script, *AUDIT).out == "200"
    echoes = [argv[1] for (argv,) in records(hutch, "exec", "argv") if argv[0] == "/usr/bin/echo"]
    assert sorted(map(int, echoes)) == list(range(1, 201))


def test_a_missing_command_fails_as_without_a_log(hutch):
    audited, plain = hutch.run(*AUDIT, "--", "no-such"), hutch.run("--", "no-such")
    assert (audited.code, audited.stderr) == (127, plain.stderr)
    assert records(hutch, "exec") == []


def test_each_command_of_a_live_sandbox_is_recorded(hutch):
    name = uuid.uuid4().hex
    assert hutch.call("start", "--name", name, *AUDIT).code == 0
    try:
        for word in ("one", "two"):
            assert hutch.call("exec", name, "--", "env", "echo", word).out == word
    finally:
        hutch.call("stop", name)
    assert [" ".join(argv) for (argv,) in records(hutch, "exec", "argv")] == [
        *("env echo one", "echo one", "env echo two", "echo two")
    ]


@BOTH_MODES_AND_GUEST
@pytest.mark.parametrize("name", ["default", "strict", "debug"])
def test_denied_calls_fail_as_without_a_log_and_are_recorded(hutch, mode, name):
    options = (*mode, "--seccomp", name)
    errnos = hutch.python(REFUSED_CALLS, *options).out.split()
    assert "ok" not in errnos
    assert hutch.python(REFUSED_CALLS, *AUDIT, "--audit-files", *options).out.split() == errnos
    # clone3 is left out: libc tries it for every thread.
    names = ["chroot", "unshare", "io_uring_setup", "clone3", "999"]
    names += ["socket", "socket", "ioctl", "openat"]
    expected = {pair for pair in zip(names, errnos, strict=True) if pair[0] != "clone3"}
    denied = set(records(hutch, "denied_syscall", "syscall", "errno"))
    assert denied >= expected
    assert "clone3" not in dict(denied)


@BOTH_MODES
def test_a_users_profile_keeps_its_own_errno(hutch, mode):
    # hutch itself makes the last two, just before it installs the profile.
    own = profile(hutch, {"errno": 4000}, "getsid", "sendmsg", "chdir")
    code = """
        import os
        for call in (lambda: os.getsid(0), lambda: os.chdir("/"), lambda: os.getpgid(0)):
            try:
                call()
                print("ok")
            except OSError as error:
                print(error.errno)
    """
    assert hutch.python(code, *AUDIT, *mode, *own).out.split() == ["4000", "4000", "ok"]
    assert ("getsid", "4000") in records(hutch, "denied_syscall", "syscall", "errno")


def test_a_kill_stays_a_kill(hutch):
    own = profile(hutch, "kill_process", "getsid")
    assert hutch.python("print(1)", *AUDIT, *own).out == "1"
    assert hutch.python("import os; os.getsid(0)", *AUDIT, *own).report["signal"] == 31


def test_a_flood_of_one_denial_is_counted_in_a_few_records(hutch):
    code = "import ctypes\nfor _ in range(2000): assert ctypes.CDLL(None).chroot(b'/') == -1"
    assert hutch.python(code, *AUDIT).out == ""
    counts = [("chroot", count) for count in (1, 10, 100, 1000)]
    assert records(hutch, "denied_syscall", "syscall", "count") == counts


@BOTH_MODES
def test_opens_and_changes_are_recorded_with_absolute_paths(hutch, mode):
    work = hutch.write("work/in", "text").parent
    script = "cat in; cat none; echo >>in; mkdir d; echo >d/a; ln -s in l; cat l; mv d/a b; rm b"
    options = (*AUDIT, *mode, "--rw", work, "--cwd", work)
    assert hutch.sh(script, *options, "--audit-files").code == 0

    def own(*query):
        found = records(hutch, *query)
        return [(path[len(f"{work}/") :], *rest) for path, *rest in found if f"{work}/" in path]

    assert own("open", "path", "write", "target") == [
        ("in", False, None),
        ("in", True, None),
        ("d/a", True, None),
        ("l", False, f"{work}/in"),
    ]
    assert own("file_change", "path", "change") == [
        *(("d", "create"), ("d/a", "create"), ("l", "create")),
        *(("d/a", "rename_from"), ("b", "rename_to"), ("b", "remove")),
    ]
    (hutch.folder / "log").unlink()
    assert hutch.sh("cat in", *options).code == 0
    assert records(hutch, "open") == []


def test_a_cow_folder_can_still_be_renamed(hutch):
    work = hutch.write("work/old/file").parents[1]
    code = f"os.rename('{work}/old', '{work}/new')"
    assert hutch.attempt(code, *AUDIT, "--audit-files", "--cow", work) == "ok"
    assert (f"{work}/new", "rename_to") in records(hutch, "file_change", "path", "change")


@pytest.mark.once
def test_what_cannot_be_recorded_is_refused_or_said(hutch):
    hutch.sh("echo ran", "--audit-files").assert_refused("--audit-files", "--audit FILE")
    bare = (*AUDIT, "--without", "seccomp")
    hutch.sh("echo ran", *bare, "--audit-files").assert_refused("--without seccomp")
    result = hutch.sh("echo ran", *bare)
    assert result.out == "ran"
    assert result.messages("no record of the programs")
