"""Cells behave as in a notebook."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cell_users import in_a_sandbox, value
from hutchbox import SandboxError
from hutchbox._notebook import _COMPILED


@in_a_sandbox()
def test_variables_persist_and_the_last_expression_is_the_value(box):
    cell = box.run_python("x = 6 * 7; print(x); x + 1", timeout=200)
    assert (cell.stdout, cell.stderr, cell.text, cell.error) == ("42\n", "", "43", None)
    assert value(box, "str(x)") == "'42'"
    assert value(box, "_ + '!'  # no silence;") == "'42!'"
    for silent in ("", "# comment", "None", "y = 1", "'é' ; # hush", "if x:\n    x"):
        assert value(box, silent) is None
    assert value(box, f"len('{'a' * 1_000_000}')") == "1000000"


@in_a_sandbox()
def test_cells_are_an_ordinary_main_module(box):
    assert value(box, "[name for name in dir() if name[0] != '_'], __name__") == "([], '__main__')"
    value(box, "from __future__ import annotations\ndef square(n):\n    return n * n")
    value(box, "def later(n: Undefined): pass")
    assert value(box, "import inspect; inspect.getsource(square)[:14]") == "'def square(n):'"
    code = "import multiprocessing as mp\nwith mp.get_context('fork').Pool(2) as p:\n"
    assert value(box, code + "    r = p.map(square, [2, 3])\nr") == "[4, 9]"
    assert value(box, "open('mine.py', 'w').write('n = 5')\nimport mine; mine.n") == "5"


@in_a_sandbox()
def test_start_imports_nothing_slow(box):
    listing = "import sys; print(*sys.modules)"
    bare = box.run([box.run_python("import sys; sys.executable").text.strip("'"), "-c", listing])
    added = set(box.run_python(listing).stdout.split()) - set(bare.stdout.split())
    assert added <= {"_ast", "_hutch", "_hutch.kernel", "_hutch.kernel_wire"}


@in_a_sandbox()
def test_top_level_await_shares_one_loop(box):
    value(box, "import asyncio\ntask = asyncio.create_task(asyncio.sleep(0.01, 7)); await task;")
    assert value(box, "later = asyncio.create_task(asyncio.sleep(0.01, 8))\nawait task") == "7"
    assert value(box, "await later") == "8"
    assert value(box, "asyncio.run(asyncio.sleep(0, 9))") == "9"
    error = box.run_python("await asyncio.sleep(0)\n1 / 0").error
    assert error.traceback.count("File ") == 1
    assert "1 / 0" in error.traceback


@in_a_sandbox()
def test_shell_escapes_and_magics(box):
    code = 'for n in (1, 2):\n    !echo "it\'s" {n} \\\n      ${HOME}\ns = """\n!kept\n"""\n'
    cell = box.run_python(code + "lines = !printf 'a\\nb'\n(7\n%n, s, lines)")
    assert cell.stdout == "it's 1 /home/user\nit's 2 /home/user\n"
    assert cell.text == r"(1, '\n!kept\n', ['a', 'b'])"
    assert value(box, "%matplotlib inline\n%cd /tmp\n%env A=b c\n!false\n%pwd") == "'/tmp'"
    value(box, "%%writefile note\nhello\n")
    assert box.run_python("%%bash\ncat /tmp/note\necho $A").stdout == "hello\nb c\n"
    assert box.run_python("%%sh\nexit 3").error.name == "CalledProcessError"
    assert "%pip" in box.run_python("%unknown").error.value
    assert "line 2" in box.run_python("!true\n1 +").error.traceback


@in_a_sandbox()
def test_tracebacks_show_the_users_lines_and_none_of_ours(box):
    value(box, "def divide(n):\n    return 1 / n")
    error = box.run_python("try:\n    divide(0)\nexcept Exception:\n    input()").error
    files = [line.strip() for line in error.traceback.splitlines() if "File " in line]
    assert files == [
        'File "<cell 2>", line 2, in <module>',
        'File "<cell 1>", line 2, in divide',
        'File "<cell 2>", line 4, in <module>',
    ]
    assert "return 1 / n" in str(error)
    cell = box.run_python("print('never')\ndef (")
    assert (cell.status, cell.stdout, cell.error.name) == ("error", "", "SyntaxError")
    assert cell.error.traceback.count("File ") == 1
    for unusual in ("'\0'", "'\ud800'", "class A:\n    __repr__ = None\nA()"):
        assert box.run_python(unusual).error
    assert value(box, "divide(2)") == "0.5"


@in_a_sandbox()
def test_files_named_like_the_library_do_not_break_tracebacks(box):
    value(box, "for name in ('traceback', 'token', 'shlex'): open(name + '.py', 'w').close()")
    assert "1 / 0" in box.run_python("!true\n1 / 0").error.traceback


@in_a_sandbox()
def test_output_of_c_code_and_children_keeps_its_order(box):
    cell = box.run_python(
        "import ctypes, os, subprocess, sys\n"
        "print(1, end=''); ctypes.CDLL(None).printf(b'2'); os.system('printf 3; printf a >&2')\n"
        "print('b', file=sys.stderr); subprocess.run(['sh', '-c', 'printf 4 >/dev/stdout'])\n"
        "print(5)"
    )
    assert (cell.stdout, cell.stderr) == ("12345\n", "ab\n")


@in_a_sandbox()
def test_output_is_streamed_while_the_cell_runs(box):
    out, err = [], []

    def on_stdout(text):
        out.append(text)
        box.run("touch seen")

    cell = box.run_python(
        "import os, time\nos.write(1, b'a\\xc3')\n"
        "while not os.path.exists('seen'): time.sleep(0.01)\n"
        "os.write(1, b'\\xa9'); os.write(2, b'e')",
        on_stdout=on_stdout,
        on_stderr=err.append,
    )
    assert (out, err, cell.stdout) == (["a", "é"], ["e"], "aé")


@in_a_sandbox()
def test_long_output_is_cut_with_a_mark(box):
    seen = []
    cell = box.run_python("print('start' + 'x' * 5_000_000 + 'end')", on_stdout=seen.append)
    assert sum(map(len, seen)) == 5_000_009
    head, mark, tail = cell.stdout.splitlines()
    assert (head[:5], tail[-3:], cell.truncated) == ("start", "end", True)
    assert mark == f"[hutch: {5_000_009 - 2**20} bytes cut]"
    assert not box.run_python("print('x' * (2**20 - 1))").truncated
    assert value(box, "'x' * 5_000_000").endswith("characters cut]")


@in_a_sandbox()
def test_bytes_that_are_not_utf8_are_replaced(box):
    cell = box.run_python(r"import os; os.write(1, b'a\xffb\xff'); os.write(2, b'\xff')")
    assert (cell.stdout, cell.stderr) == ("a\ufffdb\ufffd", "\ufffd")
    cell = box.run_python(r"print('\udc80'); raise ValueError('\udc80')")
    assert (cell.stdout, cell.error.value) == ("\\udc80\n", "\\udc80")


@in_a_sandbox()
def test_input_and_exit_are_errors_that_keep_the_variables(box):
    error = box.run_python("x = 1; input('name? ')").error
    assert error.name == "EOFError"
    assert "no standard input" in error.value
    for code in ("import sys; sys.exit(3)", "exit(3)"):
        cell = box.run_python(code)
        assert (cell.error.name, cell.error.value, cell.restarted) == ("SystemExit", "3", None)
    assert value(box, "x, sys.stdin.read()") == "(1, '')"


@in_a_sandbox()
def test_objects_offer_rich_forms(box):
    cell = box.run_python(
        "class Rich:\n"
        "    def _repr_html_(self): return '<b>' * 10_000\n"
        "    def _repr_json_(self): return {'a': [1]}\n"
        "    def _repr_latex_(self): raise ValueError('broken')\n"
        "    def _repr_png_(self): return bytes(20 << 20)\n"
        "display(1, Rich)\nRich()"
    )
    one, kind, rich = cell.results
    assert (one.text, one.is_main, kind.html, rich.is_main) == ("1", False, None, True)
    assert (rich.html, rich.json, rich.latex, rich.png) == ("<b>" * 10_000, {"a": [1]}, None, None)
    assert "broken" in cell.stderr
    assert "image/png form is left out" in cell.stderr


@pytest.mark.once
@in_a_sandbox()
def test_dataframes_give_html_and_pictures_give_png(box):
    def pictures(code):
        cell = box.run_python(code)
        assert cell.error is None, cell.error
        assert "non-interactive" not in cell.stderr
        return [result.png[:4] for result in cell.results if result.png]

    (table,) = box.run_python("import pandas; pandas.DataFrame({'n': [17]})").results
    assert "<td>17</td>" in table.html
    assert "17" in table.text
    assert pictures("from PIL import Image; Image.new('RGB', (4, 4))") == [b"\x89PNG"]
    assert pictures("import matplotlib.pyplot as plt; plt.plot([1, 2])") == [b"\x89PNG"]
    assert pictures("1") == []
    assert len(pictures("plt.plot([1]); plt.show(); plt.bar([1], [2]); plt.show()")) == 2
    assert len(pictures("figure, axes = plt.subplots(); figure")) == 1
    assert len(pictures("figure")) == 1


@in_a_sandbox()
def test_cells_from_many_threads_get_their_own_results(box):
    with ThreadPoolExecutor(8) as threads:
        cells = list(threads.map(lambda n: box.run_python(f"print({n}); {n}"), range(200)))
    assert [(cell.stdout, cell.text) for cell in cells] == [(f"{n}\n", f"{n}") for n in range(200)]


@in_a_sandbox()
def test_closing_ends_a_cell_in_another_thread(box):
    begun = threading.Event()
    with ThreadPoolExecutor(1) as threads:
        cell = threads.submit(
            box.run_python, "print()\nwhile 1: 0", on_stdout=lambda _: begun.set()
        )
        begun.wait()
        box.close()
        assert cell.exception().kind == "ended"


@in_a_sandbox()
def test_bad_calls_are_refused(box):
    with pytest.raises(TypeError, match="str"):
        box.run_python(b"1")
    for timeout in (0, -1, float("nan")):
        with pytest.raises(ValueError, match="positive"):
            box.run_python("1", timeout=timeout)
    with pytest.raises(SandboxError, match="callback"):
        box.run_python("print()", on_stdout=lambda _: box.run_python("1"))
    assert box.run_python("1", timeout=1e300).text == "1"


@in_a_sandbox(python="/usr/bin/false")
def test_interpreter_that_cannot_start_is_a_fault_of_the_sandbox(box):
    with pytest.raises(SandboxError, match=r"cannot start /usr/bin/false.*status 1"):
        box.run_python("1")


@pytest.mark.once
@in_a_sandbox()
def test_nothing_is_compiled_on_the_way_to_the_first_result(box):
    code = "import sys; {name for name in sys.modules if name.startswith('_hutch.')} <= "
    assert value(box, code + repr({f"_hutch.{name}" for name in _COMPILED})) == "True"
    assert value(box, "__hutch__.serve.__code__.co_filename").endswith("kernel.py'")


@pytest.mark.once
@in_a_sandbox()
def test_another_python_at_the_callers_path_gets_no_bytecode(box):
    sys.version = "3.0"
    assert value(box, "__hutch__.serve.__code__.co_filename") == "'<hutch>'"
