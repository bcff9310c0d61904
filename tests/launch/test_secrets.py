"""Code in the sandbox learns none of the caller's secrets and harms none of their files."""

import uuid

import pytest

import outer
from harness import PYTHON

# The secret comes reversed on standard input, so that the search can't find itself.
SEARCH_PROC = """
import os, sys
secret = sys.stdin.read()[::-1].encode()
tops = ["/proc/1"] + [f"/proc/{name}" for name in os.listdir("/proc") if name.isdigit()]
paths = [entry.path for entry in os.scandir("/proc") if entry.is_file()]
paths += [f"/proc/1/{name}" for name in ("environ", "cmdline", "task/1/environ")]
paths += [f"{top}/{name}" for pid in tops for top, _, names in os.walk(pid) for name in names]
for path in paths:
    if "/fd/" in path or path == "/proc/kmsg":
        continue
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            if secret in (file.read(1 << 16) or b""):
                print(path)
    except OSError:
        pass
"""


@pytest.fixture
def secret():
    return uuid.uuid4().hex


@pytest.mark.guest
def test_host_environment_is_hidden(hutch, secret):
    env = {"AWS_SECRET_KEY": secret}
    assert secret not in hutch.run("env", env=env).out
    assert secret in hutch.run("--env", "AWS_SECRET_KEY", "env", env=env).out


@pytest.mark.parametrize("without", [(), ("--without", "landlock", "--without", "seccomp")])
def test_secret_is_nowhere_under_proc(hutch, secret, without):
    def search(*options):
        how = {"env": {"AWS_SECRET_KEY": secret}, "input": secret[::-1]}
        return hutch.python(SEARCH_PROC, *without, *options, **how).out

    assert search() == ""
    assert "/environ" in search("--env", "AWS_SECRET_KEY")


@pytest.mark.guest
def test_dotenv_and_home_are_hidden(hutch, secret):
    dotenv = hutch.write(".env", secret)
    key = hutch.write(".ssh/id_ed25519", secret)
    script = f"cat .env ~/.env ~/.ssh/* {dotenv} {key} /proc/1/cwd/.env /proc/1/root{key}; true"
    assert hutch.sh(script).out == ""
    assert secret in hutch.sh(script, "--ro", dotenv, "--ro", key).out


@pytest.mark.parametrize("name", ["environ", "mem", "maps", "fd/0", "root/etc/passwd"])
def test_init_cannot_be_inspected(hutch, name):
    assert hutch.attempt(f"open('/proc/1/{name}')") in {"ENOENT", "EACCES", "EPERM"}
    assert hutch.attempt(f"open('/proc/self/{name}')") == "ok"


def test_init_cannot_be_traced_even_under_the_debug_profile(hutch):
    assert hutch.attempt("libc('ptrace', 0x4206, 1, 0, 0)", "--seccomp", "debug") == "EPERM"


@pytest.mark.parametrize("path", ["/etc/shadow", "/root", "/var/log", "/sys/class"])
def test_private_parts_of_the_system_are_absent(hutch, path):
    assert hutch.attempt(f"os.stat('{path}')") == "ENOENT"


def test_deleting_everything_harms_only_the_writable_grant(hutch):
    kept = [hutch.write(name, "precious") for name in (".env", "other/file", "shown/file")]
    given = hutch.write("given/file", "expendable")
    fenced = outer.with_read_only_host(hutch)
    assert fenced.attempt_outside(f"open('{kept[0]}', 'a')") == "ok"

    result = fenced.sh(
        f"rm -rf --no-preserve-root {hutch.folder} / 2>/dev/null; echo done",
        *("--ro", "shown", "--rw", "given", "--without", "cgroup"),
    )

    assert result.out == "done"
    assert [path.read_text() for path in kept] == ["precious"] * 3
    assert not given.exists()
    assert hutch.run(PYTHON, "-c", "print(6*7)").out == "42"
