"""A guest's file locks hold against the host, and the host's against the guest."""

import fcntl
import inspect
import sqlite3
import time
from contextlib import closing

import pytest

from harness import PYTHON
from live import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ordinary]

OBEY = """
import fcntl, os, signal, struct, sys
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock, lockf
def record(file, order, kind):
    return fcntl.fcntl(file, order, struct.pack("hhqqi", kind, 0, 0, 0, 0))[0]
def wake(*_):
    raise OSError(0, "woken")
signal.signal(signal.SIGALRM, wake)
for line in sys.stdin:
    try:
        exec(line)
        print("ok", flush=True)
    except OSError as error:
        print(error.strerror, flush=True)
"""
BUSY = "Resource temporarily unavailable"


def count(path):
    with closing(sqlite3.connect(path, timeout=240, isolation_level=None)) as database:
        database.execute("pragma synchronous = off")
        database.execute("begin immediate")
        (last,) = database.execute("select max(n) from numbers").fetchone()
        database.execute("insert into numbers values (?, zeroblob(3000))", [last + 1])
        database.execute("commit")


def is_free(path, take, *part):
    with open(path, "r+") as file:
        try:
            take(file, fcntl.LOCK_EX | fcntl.LOCK_NB, *part)
        except BlockingIOError:
            return False
    return True


def test_each_side_sees_the_others_locks(hutch, each_vm):
    path = hutch.write("project/file")
    command = (*each_vm, "--rw=.", PYTHON, "-ISc", OBEY)
    with hutch.spawn(*command, cwd=path.parent) as guest:

        def tell(line):
            print(line, file=guest.stdin, flush=True)
            return guest.stdout.readline().strip()

        def is_held(take):
            return not is_free(path, take)

        assert tell("one, two = open('file', 'r+'), open('file', 'r+')") == "ok"
        for take, other in ((fcntl.flock, fcntl.lockf), (fcntl.lockf, fcntl.flock)):
            call = take.__name__
            with open(path, "r+") as file:
                take(file, fcntl.LOCK_SH)
                assert tell(f"{call}(one, LOCK_EX | LOCK_NB)") == BUSY
                assert tell(f"signal.alarm(1); {call}(one, LOCK_EX)") == "woken"
                print(f"{call}(one, LOCK_EX)", file=guest.stdin, flush=True)
            assert guest.stdout.readline() == "ok\n"
            assert (is_held(take), is_held(other)) == (True, False)
            assert (tell(f"{call}(one, LOCK_UN)"), is_held(take)) == ("ok", False)

        # As in a script: the program that takes the lock ends, and its caller holds it.
        assert tell("os.dup2(one.fileno(), 9); os.system('flock 9'); os.close(9)") == "ok"
        assert (tell("open('file').close()"), is_held(fcntl.flock)) == ("ok", True)
        assert tell("lockf(two, LOCK_EX, 5, 10); lockf(two, LOCK_UN, 1, 12)") == "ok"
        bytes_free = [is_free(path, fcntl.lockf, 1, at) for at in range(9, 16)]
        assert bytes_free == [True, False, False, True, False, False, True]
        assert (tell("one.close()"), is_held(fcntl.lockf)) == ("ok", False)
        eventually(lambda: not is_held(fcntl.flock))

        with open(path, "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            assert tell("assert record(two, fcntl.F_GETLK, 1) == 1") == "ok"
        assert tell("flock(two, LOCK_EX); lockf(two, LOCK_EX)") == "ok"
        guest.stdin.close()
        assert guest.wait(60) == 0
    assert is_free(path, fcntl.flock)
    assert is_free(path, fcntl.lockf)


def test_both_sides_write_one_sqlite_database(hutch, each_vm):
    path = hutch.write("project/numbers.db")
    with closing(sqlite3.connect(path)) as database:
        database.executescript("create table numbers (n, pad); insert into numbers values (0, 0)")
    code = f"{inspect.getsource(count)}\nfor _ in range(20): count('numbers.db')"
    code = f"import sqlite3\nfrom contextlib import closing\n{code}"
    rounds = 0
    with hutch.spawn(*each_vm, "--rw=.", PYTHON, "-ISc", code, cwd=path.parent) as guest:
        while guest.poll() is None:
            count(path)
            rounds += 1
            time.sleep(0.05)
        assert guest.returncode == 0, guest.stderr.read()
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        numbers = [n for (n,) in database.execute("select n from numbers order by n")]
    assert numbers == list(range(rounds + 21))


def test_a_guest_shares_its_kept_home_and_the_locks_in_it(hutch, vm):
    holder = "exec 9>~/lock; flock 9; echo ready; sleep 100"
    for first, second in ((vm, ()), ((), vm)):
        with hutch.running(holder, "--home=h", *first):
            script = "flock -n ~/lock echo taken; flock -n ~/other echo free"
            assert hutch.sh(script, "--home=h", *second).out == "free"
