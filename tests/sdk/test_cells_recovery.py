"""However a cell ends, and whatever it writes, the caller goes on and the next cell runs."""

import os
import resource
import signal
import threading
import time

import pytest

from cell_users import in_a_sandbox, value
from hutchbox import Pool, SandboxError

KEEP = "import os, signal, sys, time\nx = 1\nopen('kept', 'w').close()"
DESCRIPTORS = """
fds = [int(name) for name in os.listdir('/proc/self/fd')]
def write_to_all(data):
    for fd in fds:
        try: os.write(fd, data)
        except OSError: pass
"""


def assert_restarted(box, cell, why):
    assert cell.restarted == why, cell
    assert "variables are lost" in str(cell.error)
    assert value(box, "import os; 'x' in dir(), os.path.exists('kept')") == "(False, True)"
    value(box, KEEP)


@in_a_sandbox()
def test_timeout_keeps_the_variables(box):
    value(box, KEEP + "\nimport asyncio, subprocess")
    for code in (
        "while True: pass",
        "time.sleep(999)",
        "await asyncio.sleep(999); x = 2",
        "os.system('sleep 999'); os.system('sleep 999')",
        "!sleep 999",
        "while True: print('x' * 9999)",
    ):
        cell = box.run_python(code, timeout=0.3)
        assert (cell.status, cell.error.name, cell.restarted) == ("timeout", "TimeoutError", None)
        assert value(box, "await asyncio.sleep(0.01); x") == "1"


@in_a_sandbox()
def test_interrupt_never_misses_its_cell_or_hits_the_next(box):
    value(box, KEEP)
    for _ in range(30):
        cell = box.run_python("time.sleep(999)", timeout=1e-6)
        assert (cell.status, cell.restarted) == ("timeout", None)
        assert box.run_python("x", timeout=1e-6).restarted is None
        assert value(box, "time.sleep(0.002); x") == "1"


@in_a_sandbox()
def test_interrupt_tells_where_the_cell_was(box):
    def from_another_thread(_):
        threading.Thread(target=box.interrupt).start()

    value(box, KEEP)
    cell = box.run_python("y = 2\nprint(end='a'); time.sleep(999)", on_stdout=from_another_thread)
    assert (cell.status, cell.stdout, cell.error.name) == ("interrupted", "a", "KeyboardInterrupt")
    assert "time.sleep(999)" in cell.error.traceback
    box.interrupt()
    assert value(box, "time.sleep(0.1); x + y") == "3"


@in_a_sandbox()
def test_code_that_cannot_be_interrupted_restarts_the_interpreter(box):
    value(box, KEEP)
    cell = box.run_python("print(end='a'); sum(range(10**18))", timeout=3)
    assert (cell.status, cell.stdout) == ("timeout", "a")
    assert_restarted(box, cell, "uninterruptible")


@in_a_sandbox()
def test_exit_and_crash_restart_the_interpreter(box):
    value(box, KEEP)
    cell = box.run_python("print('last words'); os._exit(3)")
    assert (cell.stdout, cell.status) == ("last words\n", "error")
    assert "status 3" in cell.error.value
    assert_restarted(box, cell, "exit")
    cell = box.run_python("os.system('sleep 999 &'); import ctypes; ctypes.string_at(0)")
    assert "SIGSEGV" in cell.error.value
    assert_restarted(box, cell, "crash")


@pytest.mark.cgroup
@in_a_sandbox(memory="64M")
def test_running_out_of_memory_restarts_the_interpreter(box):
    value(box, KEEP)
    cell = box.run_python("big = b'x' * (256 << 20)")
    assert cell.error.name == "MemoryError"
    assert_restarted(box, cell, "memory")


@in_a_sandbox(max_output="1M")
def test_output_limit_restarts_the_interpreter(box):
    value(box, KEEP)
    assert_restarted(box, box.run_python("while True: print('x' * 9999)", timeout=20), "output")


@pytest.mark.once
def test_restart_imports_the_preload_again(hutch, monkeypatch):
    monkeypatch.setenv("HUTCH", str(hutch.binary))
    with Pool(preload=["decimal"], size=1, quiet=True) as pool, pool.sandbox() as box:
        assert box.run_python("import os; os._exit(0)").restarted == "exit"
        assert value(box, "import sys; 'decimal' in sys.modules") == "True"
    with pytest.raises(SandboxError, match=r"cannot preload.*No module named 'absent'"):
        Pool(preload=["absent"], size=1, quiet=True)


@in_a_sandbox()
def test_death_between_cells_is_told_by_the_next(box):
    pid = value(box, KEEP + "\nos.getpid()")
    box.run(f"kill -9 {pid}; while kill -0 {pid}; do sleep 0.01; done")
    cell = box.run_python("'x' in dir()")
    assert (cell.text, cell.restarted) == ("False", "crash")
    assert "variables are lost" in cell.stderr


@in_a_sandbox()
def test_closed_descriptors_leave_a_usable_sandbox(box):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    value(box, KEEP)
    for code in ("os.closerange(0, 3)", "sys.stdout.close(); sys.stderr = None; sys.stdin.close()"):
        value(box, code)
        cell = box.run_python(
            "print(x, sys.stdin.read()); print(2, file=sys.stderr); os.system('cat')"
        )
        assert (cell.stdout, cell.stderr, cell.text) == ("1 \n", "2\n", "0")
    assert_restarted(box, box.run_python("os.closerange(0, 4096)"), "descriptors")


@in_a_sandbox()
def test_fork_that_returns_does_not_become_a_second_kernel(box):
    value(box, KEEP)
    for ending, status in (("pass", 0), ("sys.exit(5)", 5), ("1 / 0", 1)):
        code = f"if pid := os.fork(): status = os.waitpid(pid, 0)[1] >> 8\nelse: {ending}\nx"
        assert value(box, code) == "1"
        assert value(box, "status") == str(status)


@in_a_sandbox()
def test_garbage_on_every_descriptor_is_only_output(box):
    value(box, KEEP + DESCRIPTORS)
    assert value(box, "for n in range(300): write_to_all(os.urandom(n) + b'\\xff')\nx") == "1"
    cell = box.run_python("print(x)")
    assert (cell.stdout, cell.stderr) == ("1\n", "")


@in_a_sandbox()
def test_floods_take_bounded_memory(box):
    value(box, KEEP + DESCRIPTORS)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cell = box.run_python("for _ in range(100): write_to_all(bytes(1 << 20))\nx")
    assert (cell.text, cell.truncated) == ("1", True)
    # A message without an end, with the kernel's own mark.
    cell = box.run_python(
        "mark = __hutch__.link.mark\n"
        "start, more = (mark + b'v%c\\xff\\xff' % n + bytes(65535) for n in (1, 0))\n"
        "os.write(2, start)\nfor _ in range(4000): os.write(2, more)\nx"
    )
    assert cell.text == "1"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 << 10
    cell = box.run_python("display(*range(1500))")
    assert (len(cell.results), cell.stderr) == (1000, "[hutch: 500 results cut]\n")
    value(box, "os.system('yes & yes >&2 &');")
    for _ in range(5):
        assert value(box, "x") == "1"


@in_a_sandbox()
def test_forged_frames_cannot_hang_or_crash_the_caller(box):
    forge = """import os, random
random.seed({})
for _ in range(50):
    body = random.randbytes(random.randrange(40))
    head = bytes((random.choice(b'vdmx'), random.randrange(4), len(body), 0))
    os.write(random.choice((1, 2)), __hutch__.link.mark + head + body)
os._exit(0)"""
    for seed in range(20):
        cell = box.run_python(forge.format(seed), timeout=5)
        assert all(result.json is None and repr(result) for result in cell.results)
    # Forged endings may still be on their way.
    while not box.run_python("import os; os._exit(0)", timeout=5).restarted:
        pass
    assert value(box, "1") == "1"


@in_a_sandbox()
def test_kernel_that_does_not_read_cannot_hang_the_caller(box):
    pid = value(box, KEEP + "\nos.getpid()")
    box.run(f"kill -STOP {pid}")
    assert_restarted(box, box.run_python("#" * 1_000_000, timeout=0.1), "uninterruptible")


@in_a_sandbox()
def test_exception_in_the_caller_stops_the_cell_and_keeps_the_variables(box):
    def press_ctrl_c(_):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    value(box, KEEP)
    code = "print(end='a'); time.sleep(999)"
    with pytest.raises(KeyboardInterrupt):
        box.run_python(code, on_stdout=press_ctrl_c)
    assert value(box, "x") == "1"
    with pytest.raises(ZeroDivisionError):
        box.run_python(code, on_stdout=lambda _: 1 / 0)
    cell = box.run_python("x")
    assert (cell.text, cell.stdout, cell.restarted) == ("1", "", None)


@in_a_sandbox()
def test_slow_callback_does_not_cost_the_variables(box):
    value(box, KEEP)
    cell = box.run_python("while 1: print(x)", timeout=0.1, on_stdout=lambda _: time.sleep(0.6))
    assert (cell.status, cell.restarted) == ("timeout", None)


@in_a_sandbox()
def test_cells_and_restarts_leak_nothing(box):
    def usage():
        code = "len(os.listdir('/proc/self/fd')), int(open('/proc/self/statm').read().split()[1])"
        fds, pages = map(int, value(box, code).strip("()").split(","))
        return len(os.listdir("/proc/self/fd")), fds, pages

    value(box, KEEP)
    before = usage()
    for _ in range(5):
        box.run_python("import os; os._exit(0)")
    value(box, KEEP + "\nimport linecache")
    for _ in range(3000):
        value(box, "x += 1")
    middle = usage()
    for _ in range(7000):
        value(box, "x += 1")
    after = usage()
    assert after[:2] == before[:2]
    assert after[2] - middle[2] < 128
    assert value(box, "x") == "10001"
