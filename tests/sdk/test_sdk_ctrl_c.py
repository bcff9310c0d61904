"""Ctrl-C at a random moment of a call loses no variable and leaks nothing.

$HUTCH_TEST_CTRL_C sets how many there are in all, such as 1000, and $HUTCH_TEST_SEED their seed.
"""

import contextlib
import faulthandler
import gc
import operator
import os
import random
import signal
import sys
import time
from functools import partial

import pytest

import host
from cell_users import in_a_sandbox, value
from harness import PATIENCE_SECONDS, PYTHON
from hutchbox import Sandbox
from sdk import programs

pytestmark = [pytest.mark.slow, pytest.mark.ordinary]

# Five tests share them.
EACH = int(os.environ.get("HUTCH_TEST_CTRL_C", "60")) // 5
SEED = int(os.environ.get("HUTCH_TEST_SEED", "1"))


class Keyboard:
    """A timer presses the key: unlike a thread, it needs no GIL, and so can strike at any line."""

    def __init__(self):
        self._dice = random.Random(SEED)
        self._is_pressed = False
        signal.alarm(0)
        signal.signal(signal.SIGALRM, self._press)

    def _press(self, *_):
        self._is_pressed = True
        raise KeyboardInterrupt

    def interrupt(self, call, prepare=lambda: None):
        """Repeats the call until the key is pressed. Returns the results of the whole ones."""
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True, file=sys.__stderr__)
        began = time.monotonic()
        results = [call()]
        self._is_pressed, delay = False, self._dice.uniform(1e-6, time.monotonic() - began)
        prepare()
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while not self._is_pressed:
                # No line of ours comes between a call's return and the keeping of its result.
                results.extend(map(operator.call, [call]))
        return results


@contextlib.contextmanager
def leaking_nothing(box):
    def holdings():
        value(box, "1")  # So the connection for cells is open.
        gc.collect()
        inside = sum(name.startswith("python") for name in programs(box))
        return len(os.listdir("/proc/self/fd")), len(host.descendants(os.getpid())), inside

    def is_as_before():
        return all(map(operator.le, holdings(), before))

    before = holdings()
    yield Keyboard()
    assert host.eventually(is_as_before, PATIENCE_SECONDS / 2), (holdings(), before)


@in_a_sandbox()
def test_in_a_cell(box):
    value(box, "import time; kept = 42; count = 0")
    cells = ["count += 1", "count += 1; print('x' * 99_999); time.sleep(0.002)"]
    cells.append("count += 1 #" + "x" * 500_000)
    with leaking_nothing(box) as keyboard:
        for turn in range(EACH):
            value(box, "count = 0")
            whole = len(keyboard.interrupt(partial(box.run_python, cells[turn % 3])))
            cell = box.run_python("kept, count")
            assert (cell.stdout, cell.stderr, cell.restarted) == ("", "", None)
            assert cell.text in (f"(42, {whole})", f"(42, {whole + 1})")


@in_a_sandbox()
def test_in_a_snapshot(box):
    value(box, "kept = 42")
    with leaking_nothing(box) as keyboard:
        for _ in range(EACH):
            marks = keyboard.interrupt(box.snapshot)
            assert value(box, "kept") == "42"
            for mark in marks:
                box.forget(mark)


@in_a_sandbox()
def test_in_a_rollback(box):
    def move_on():
        value(box, "step = 'later'; print(step, end='', file=open('step', 'w'))")

    value(box, "kept, step = 42, 'saved'; print(step, end='', file=open('step', 'w'))")
    mark = box.snapshot()
    box.rollback(mark)
    with leaking_nothing(box) as keyboard:
        for _ in range(EACH):
            keyboard.interrupt(partial(box.rollback, mark), prepare=move_on)
            assert value(box, "kept, step == open('step').read()") == "(42, True)"


@in_a_sandbox()
def test_in_a_forget(box):
    value(box, "kept = 42")
    with leaking_nothing(box) as keyboard:
        for _ in range(EACH):
            marks = [box.snapshot(), box.snapshot()]
            waiting = iter(marks)
            keyboard.interrupt(lambda: box.forget(next(waiting, marks[-1])))  # noqa: B023
            assert value(box, "kept") == "42"
            for mark in marks:
                box.forget(mark)


@in_a_sandbox()
def test_in_the_start_of_a_sandbox(box):
    with leaking_nothing(box) as keyboard:
        for turn in range(EACH):
            start = partial(Sandbox, python=PYTHON, detached=bool(turn % 2), label={"of": box.id})
            for made in keyboard.interrupt(start):
                made.close()
    assert [info for info in Sandbox.list() if info["labels"].get("of") == box.id] == []
