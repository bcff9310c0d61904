"""Finds the functions that a run of a static x86-64 program executes, in all of its processes.

Each function starts with a breakpoint, which is taken out where it is hit.
"""

import ctypes
import os
import signal
import struct
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

TRACEME, PEEKUSER, POKEUSER, CONT, DETACH, SETOPTIONS = 0, 3, 6, 7, 17, 0x4200
EVENT_EXEC = 4
# Follow fork, vfork and clone, stop at exec, and kill them all if the tracer ends.
OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x100000
WALL = 0x40000000
RIP, RSP = 16 * 8, 19 * 8
INT3 = 0xCC

LIBC = ctypes.CDLL(None)
LIBC.ptrace.restype = ctypes.c_long
LIBC.ptrace.argtypes = [ctypes.c_long] * 4


@dataclass
class Executed:
    """The addresses of functions, by where they ran."""

    first_process: set[int] = field(default_factory=set)
    others: set[int] = field(default_factory=set)


def ptrace(request: int, task: int, address: int = 0, data: int = 0) -> int:
    """A failure means that the task was killed meanwhile, which the next wait reports."""
    return int(LIBC.ptrace(request, task, address, data))


def write_code(task: int, address: int, code: bytes) -> None:
    with suppress(ProcessLookupError), open(f"/proc/{task}/mem", "wb", buffering=0) as memory:
        os.pwrite(memory.fileno(), code, address)


def callers(task: int, functions: Sequence[int]) -> set[int]:
    """The nearest functions that a new process returns into, and so runs without a call."""
    words = [ptrace(PEEKUSER, task, RIP)]
    with suppress(OSError, struct.error), open(f"/proc/{task}/mem", "rb", buffering=0) as memory:
        words += struct.unpack("32Q", os.pread(memory.fileno(), 256, ptrace(PEEKUSER, task, RSP)))
    places = (bisect_right(functions, word) for word in words)
    return {functions[it - 1] for it in places if 0 < it < len(functions)}


def start_stopped(argv: Sequence[str], env: Mapping[str, str], streams: Sequence[int]) -> int:
    if (first := os.fork()) == 0:
        try:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            if ptrace(TRACEME, 0) == 0:
                os.execve(argv[0], list(argv), env)
        finally:
            os._exit(127)
    if not os.WIFSTOPPED(os.waitpid(first, 0)[1]):
        raise SystemExit(f"cannot start {argv[0]} under ptrace")
    ptrace(SETOPTIONS, first, 0, OPTIONS)
    return first


def trace(
    argv: Sequence[str], env: Mapping[str, str], streams: Sequence[int], functions: Collection[int]
) -> Executed:
    """Follows each process until it executes another program. The caller has no other child."""
    first = start_stopped(argv, env, streams)
    base = min(functions)
    with open(f"/proc/{first}/mem", "rb", buffering=0) as memory:
        code = os.pread(memory.fileno(), max(functions) + 1 - base, base)
    armed = bytearray(code)
    for address in functions:
        armed[address - base] = INT3
    write_code(first, base, bytes(armed))
    ptrace(CONT, first)

    found = Executed()
    hits = {first: found.first_process}
    while True:
        try:
            task, status = os.waitpid(-1, WALL)
        except ChildProcessError:
            return found
        if not os.WIFSTOPPED(status):
            if task == first and status:
                raise SystemExit(f"wait status {status} from: {' '.join(argv)}")
            continue
        passed = os.WSTOPSIG(status)
        if task not in hits:
            is_thread = Path(f"/proc/{first}/task/{task}").exists()
            hits[task], passed = found.first_process if is_thread else found.others, 0
            if not is_thread:  # It maps again what its parent has already run.
                write_code(task, base, bytes(armed))
                found.others |= callers(task, sorted(functions))
        elif status >> 16 == EVENT_EXEC:
            ptrace(DETACH, task)
            continue
        elif status >> 16:
            passed = 0
        elif passed == signal.SIGTRAP and (address := ptrace(PEEKUSER, task, RIP) - 1) in functions:
            hits[task].add(address)
            write_code(task, address, code[address - base : address - base + 1])
            ptrace(POKEUSER, task, RIP, address)
            passed = 0
        ptrace(CONT, task, 0, passed)
