"""--seccomp: what the shipped profiles deny and allow, and profiles that users write."""

import json
import signal

import pytest

TRACE_A_CHILD = """
    import signal
    child = os.fork() or signal.pause()
    libc("ptrace", 0x4206, child, 0, 0)  # PTRACE_SEIZE
"""
# Each has the answer of the default profile. The kernel itself gives another.
DENIED = {
    "ptrace": (TRACE_A_CHILD, "EPERM"),
    "terminal injection": ("libc('ioctl', os.pipe()[0], 0x5412, b'x')", "EPERM"),
    "terminal injection with high bits": (
        "libc('ioctl', os.pipe()[0], ctypes.c_ulong(1 << 32 | 0x5412), b'x')",
        "EPERM",
    ),
    "setuid bit": ("open('/tmp/f', 'w'); os.chmod('/tmp/f', 0o4755)", "EPERM"),
    "clone3": ("libc('syscall', 435, None, 0)", "ENOSYS"),
}
NO_MKDIR = {"reason": "A test.", "action": {"errno": "EROFS"}, "syscalls": ["mkdir", "mkdirat"]}
MKDIR = "os.mkdir('/tmp/new')"


def profile(*groups, **keys):
    return json.dumps({"version": 1, "extends": "default", "groups": groups, **keys}, indent=1)


@pytest.mark.parametrize("act", DENIED)
def test_default_denies(hutch, act):
    code, answer = DENIED[act]
    assert hutch.attempt(code) == answer
    assert hutch.attempt(code, "--without", "seccomp") != answer


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("os.fork() or os._exit(0)", "EPERM"),
        ("os.posix_spawn('/bin/true', ['true'], {})", "EPERM"),
        ("socket.socket()", "EACCES"),
        ("socket.socket(socket.AF_UNIX)", "EACCES"),
    ],
)
def test_strict_denies_processes_and_sockets(hutch, code, answer):
    assert hutch.attempt(code, "--seccomp", "strict") == answer
    assert hutch.attempt(code) == "ok"


def test_strict_allows_threads_and_asyncio(hutch):
    code = "import asyncio; print(asyncio.run(asyncio.to_thread(abs, -42)))"
    result = hutch.python(code, "--seccomp", "strict")
    assert (result.out, result.report["enforced"]["seccomp"]) == ("42", "strict")


def test_debug_allows_tracing_and_keeps_the_other_denials(hutch):
    assert hutch.attempt(TRACE_A_CHILD, "--seccomp", "debug") == "ok"
    assert hutch.attempt(DENIED["setuid bit"][0], "--seccomp", "debug") == "EPERM"


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")], ids=["unix", "dos"])
def test_users_profile_is_enforced(hutch, mark, newline):
    file = hutch.write("mine.json", mark + profile(NO_MKDIR).replace("\n", newline))
    assert hutch.attempt(MKDIR, "--seccomp", file) == "EROFS"
    assert hutch.attempt(MKDIR) == "ok"


def test_users_profile_can_kill(hutch):
    file = hutch.write("mine.json", profile({**NO_MKDIR, "action": "kill_process"}))
    result = hutch.run("--seccomp", file, "mkdir", "/tmp/new")
    assert (result.code, result.report["signal"]) == (128 + signal.SIGSYS, signal.SIGSYS)


@pytest.mark.once
def test_profile_in_a_config_file_is_relative_to_it(hutch):
    hutch.write("project/mine.json", profile(NO_MKDIR))
    config = hutch.write("project/box.toml", 'seccomp = "mine.json"')
    assert hutch.attempt(MKDIR, "--config", config) == "EROFS"


BROKEN = {
    "unknown syscall": (profile({**NO_MKDIR, "syscalls": ["mkdri"]}), ["mkdri", "line"]),
    "unknown key": (profile(gruops=[]), ["gruops", "line"]),
    "unknown base": (profile(extends="lenient"), ["lenient", "default"]),
    "later version": (profile(version=99), ["99"]),
    "cut short": (profile(NO_MKDIR)[:-9], ["line"]),
    "cannot start anything": (profile(NO_MKDIR, extends=None), ["execve"]),
    "too large": (profile().ljust((1 << 20) + 1), ["MiB"]),
}


@pytest.mark.once
@pytest.mark.parametrize("fault", BROKEN)
def test_broken_profile_is_refused(hutch, fault):
    text, named = BROKEN[fault]
    hutch.write("mine.json", text)
    hutch.run("--seccomp", "./mine.json", "echo", "ran").assert_refused("mine.json", *named)
