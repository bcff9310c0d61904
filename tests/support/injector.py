"""Runs a program under ptrace, and tampers with the system calls of its threads and children.

strace counts calls in each process alike, so it can't fail init's third `write` without failing
the supervisor's first. This can. It lets go of a child that executes another program.

    injector.py LOG FAULT PROGRAM [ARG]...

FAULT is JSON. `call` is a call's number. `task`, `nth` and `first` (the first argument) narrow it.
So does `bits`: an offset from where the first argument points, and bits that must be set there.
The call is skipped and gives `result`, or its process is killed if there is none. `also` lists
further calls in the same form, with the same result unless they have one.
LOG gets each call as [task, call, nth], and those that were hit.
A task is named by its line of descent: 0, 0.1, 0.1.1. Threads are counted apart, as 0t1, since
how many the supervisor starts depends on the machine's load.
"""

import ctypes
import json
import os
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

TRACEME, PEEKDATA, POKEUSER, CONTINUE, DETACH, SYSCALL = 0, 2, 6, 7, 17, 24
SETOPTIONS, GETEVENTMSG, GET_SYSCALL_INFO = 0x4200, 0x4201, 0x420E
# Marked stops, following fork, vfork, clone and exec. All are killed if the tracer ends.
OPTIONS = 0x10001F
HANG_SECONDS, CATCH_UP_SECONDS = 60, 0.1
BIRTHS, EXEC, ENTRY, WAIT_ALL = (1, 2, 3), 4, 1, 0x40000000
# These are x86_64's. A skipped call becomes getpid, which no filter minds.
RESULT_REGISTER, CALL_REGISTER, GETPID = 80, 120, 39
WRITE, IOCTL, ANSWER_HELD_CALL = 1, 16, 0xC0182101

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes = [ctypes.c_long] * 4
answer = (ctypes.c_uint64 * 11)()


def is_wake_up(pid, call, fd, request):
    """Whether the call only wakes another task. Those need no memory, and never fail."""
    if call == IOCTL:
        return request == ANSWER_HELD_CALL
    with suppress(OSError):
        return call == WRITE and os.readlink(f"/proc/{pid}/fd/{fd}") == "anon_inode:[eventfd]"
    return False


def is_helper(pid):
    """Whether the program is one of hutch's own. Some start only when the command has ended."""
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read().startswith(b"hutch-services\0")


def matches(fault, pid, facts):
    offset, bits = fault.get("bits", (0, 0))
    return all(fault.get(key, fact) == fact for key, fact in facts.items()) and (
        not bits or ptrace(PEEKDATA, pid, facts["first"] + offset, 0) & bits == bits
    )


class Tracer:
    def __init__(self, root, fault):
        self.root, self.fault, self.code = root, fault, None
        self.names = {root: "0"}
        self.started, self.unnamed, self.skipping = {root}, set(), {}
        self.counts = Counter()
        self.calls, self.hit = [], []
        # How many calls came before the command was executed.
        self.set_up = 0

    def count(self, *key):
        self.counts[key] += 1
        return self.counts[key]

    def at_call(self, pid):
        if ptrace(GET_SYSCALL_INFO, pid, ctypes.sizeof(answer), ctypes.addressof(answer)) < 0:
            return
        if answer[0] & 0xFF != ENTRY:
            if pid in self.skipping:
                ptrace(POKEUSER, pid, RESULT_REGISTER, self.skipping.pop(pid))
            return
        task, call = self.names[pid], answer[3]
        nth = self.count(task, call)
        self.calls.append((task, call, nth))
        facts = {"task": task, "call": call, "nth": nth, "first": answer[4]}
        wanted = [self.fault, *self.fault.get("also", [])] if self.fault else []
        if fault := next((it for it in wanted if matches(it, pid, facts)), None):
            if "result" in self.fault and is_wake_up(pid, *answer[3:6]):
                return
            self.hit.append((task, call, nth))
            if "result" in self.fault:
                self.skipping[pid] = fault.get("result", self.fault["result"])
                ptrace(POKEUSER, pid, CALL_REGISTER, GETPID)
            else:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def at_birth(self, pid):
        if ptrace(GETEVENTMSG, pid, 0, ctypes.addressof(answer)) < 0:
            return
        child, parent = answer[0], self.names[pid]
        kind = "t" if os.path.exists(f"/proc/{pid}/task/{child}") else "."
        self.names[child] = f"{parent}{kind}{self.count(parent, kind)}"
        if child in self.unnamed:
            self.unnamed.remove(child)
            ptrace(SYSCALL, child, 0, 0)

    def catch_up(self):
        """Holds the command until the supervisor, which runs beside it, has met the fault."""
        end = time.monotonic() + CATCH_UP_SECONDS
        while {"task", "nth"} <= self.fault.keys() and not self.hit and time.monotonic() < end:
            self.step(os.WNOHANG)

    def step(self, flags=0):
        pid, status = os.waitpid(-1, WAIT_ALL | flags)
        if os.WIFSTOPPED(status):
            self.at_stop(pid, status)
        elif pid == self.root:
            self.code = os.waitstatus_to_exitcode(status)

    def at_stop(self, pid, status):
        event, stop, passed_on = status >> 16, os.WSTOPSIG(status), 0
        if pid not in self.started:
            self.started.add(pid)
            # A child can stop before its parent has told of it.
            if pid not in self.names:
                self.unnamed.add(pid)
                return
        elif stop == signal.SIGTRAP | 0x80:
            self.at_call(pid)
        elif event in BIRTHS:
            self.at_birth(pid)
        elif event == EXEC and self.names[pid] != "0":
            if not is_helper(pid):
                self.set_up = len(self.calls)
                self.catch_up()
            ptrace(DETACH, pid, 0, 0)
            return
        elif not event:
            passed_on = stop
        is_over = self.hit and {"task", "nth"} <= self.fault.keys() and pid not in self.skipping
        ptrace(CONTINUE if is_over else SYSCALL, pid, 0, passed_on)


def main(log, fault, *argv):
    root = os.fork()
    if root == 0:
        ptrace(TRACEME, 0, 0, 0)
        os.execv(argv[0], argv)
    signal.alarm(HANG_SECONDS)
    os.waitpid(root, 0)
    ptrace(SETOPTIONS, root, 0, OPTIONS)
    ptrace(SYSCALL, root, 0, 0)
    tracer = Tracer(root, json.loads(fault))
    with suppress(ChildProcessError):
        while True:
            tracer.step()
    with open(log, "w") as file:
        json.dump({"calls": tracer.calls, "hit": tracer.hit, "set_up": tracer.set_up}, file)
    return tracer.code if tracer.code >= 0 else 128 - tracer.code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
