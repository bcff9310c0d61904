"""Makes this host look like one that lacks something, and asks `hutch doctor` about it."""

import errno
import json
import shutil
from typing import Any

import pytest

from harness import PYTHON, Hutch

# Makes one system call fail for the command that follows, if its arguments pass the tests.
FAILING = """
import ctypes, json, os, struct, sys
name, errno, tests = json.loads(sys.argv[1])
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
call = seccomp.seccomp_syscall_resolve_name(name.encode())
kinds = {"above": 6, "masked": 7}
packed = b"".join(struct.pack("IIQQ", index, kinds[kind], a, b) for index, kind, a, b in tests)
assert seccomp.seccomp_rule_add_array(rules, 0x50000 | errno, call, len(tests), packed) == 0
assert seccomp.seccomp_load(rules) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""

# Holds a listener for a call that nobody makes, while the command that follows runs.
LISTENING = """
import ctypes, subprocess, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
call = seccomp.seccomp_syscall_resolve_name(b"acct")
assert seccomp.seccomp_rule_add(rules, 0x7FC00000, call, 0) == 0
assert seccomp.seccomp_load(rules) == 0
sys.exit(subprocess.call(sys.argv[1:]))
"""


def installed(name: str) -> str:
    return shutil.which(name, path="/usr/sbin:/usr/bin:/sbin") or pytest.skip(f"needs {name}")


def failing(hutch: Hutch, call: str, error: int = errno.EPERM, *tests: object) -> Hutch:
    return hutch.within(PYTHON, "-ISc", FAILING, json.dumps([call, error, tests]))


def with_a_listener(hutch: Hutch) -> Hutch:
    return hutch.within(PYTHON, "-ISc", LISTENING)


def examine(hutch: Hutch) -> dict[str, Any]:
    result = hutch.call("doctor", "--json")
    answer = json.loads(result.stdout)
    assert result.code == (0 if answer["ok"] else 1)
    return {check["name"]: check for check in answer["checks"]}
