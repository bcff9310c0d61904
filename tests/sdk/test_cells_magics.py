"""`!` and `%` lines do what they do in IPython, or say why not."""

import random
import re

import pytest

from cell_users import in_a_sandbox, value
from hutchbox._inside.kernel_magic import expand

SCOPE = {"n": 2, "names": ["a", "b"]}


@in_a_sandbox()
def test_writefile_appends_and_takes_quoted_names(box):
    for cell in ["%%writefile w.txt\none", "%%writefile -a w.txt\ntwo\n", "name = 'w.txt'"]:
        value(box, cell)
    value(box, "\n  %%writefile $name --append\n  three\n    four")
    value(box, '%%writefile "~/a b"\n{name}')
    for line, named in [("-x w.txt", "-x"), ("a b", "b"), ("", "filename"), ("'a", "quotation")]:
        error = box.run_python(f"%%writefile {line}\nlost").error
        assert (error.name, named in error.value) == ("UsageError", True), error
    assert {entry.name: box.files.read(entry.path) for entry in box.files.list()} == {
        "a b": "{name}\n",
        "w.txt": "one\ntwo\nthree\n  four\n",
    }


@in_a_sandbox()
def test_a_script_takes_ipythons_options_and_the_shells(box):
    cell = box.run_python("%%bash --out x --err y\necho a; echo b >&2; exit 3")
    assert (cell.stdout, cell.stderr, cell.error.name) == ("", "", "CalledProcessError")
    assert value(box, "x, y") == r"('a\n', 'b\n')"
    value(box, "%%sh --no-raise-error\nexit 3")
    assert box.run_python("%%bash -s 'a b' {len(x)}\necho $1,$2").stdout == "a b,2\n"
    assert box.run_python("%%bash -e\nfalse\necho on").stdout == ""
    assert box.run_python("%%bash\ncat\nfalse\necho on").stdout == "on\n"
    assert "--bg" in box.run_python("%%bash --bg\ntouch ran").error.value
    assert not box.files.exists("ran")


@in_a_sandbox()
def test_shell_lines_give_their_errors_their_status_and_their_bytes(box):
    assert value(box, "n = 2\nlines = !echo $n; echo {n + 1} >&2\nlines") == "['2', '3']"
    assert value(box, "!exit 3\n_exit_code") == "3"
    assert value(box, "!touch $(printf 'caf\\351')\nfound = !ls\nopen(found[0]).read()") == "''"


@in_a_sandbox()
def test_cd_and_env_do_what_is_asked_or_fail(box):
    assert "no previous" in box.run_python("%cd -").error.value
    assert value(box, "%cd -q /tmp\n%cd /usr\n%cd -\n%pwd") == "'/tmp'"
    assert value(box, "!mkdir gone\n%cd gone\n!rmdir ../gone\n%cd\n%pwd") == "'/home/user'"
    assert "-b" in box.run_python("%cd -b tmp").error.value
    assert "ABSENT" in box.run_python("%env ABSENT").error.value
    code = "n = 2\n%env API_KEY=$n\none = %env API_KEY\nevery = %env\none, every['API_KEY']"
    assert value(box, code) == "('2', '<hidden>')"


@in_a_sandbox()
def test_pips_line_is_the_shells_but_for_a_bound_on_a_version(box):
    box.files.write("pip.py", "import sys; print(*sys.argv[1:], sep='|')")
    value(box, "%pip install *.py a>=2,<3 'b<4' > said  # a comment")
    assert box.files.read("said") == "install|pip.py|a>=2,<3|b<4\n"


@in_a_sandbox()
def test_time_runs_its_code_as_a_cell_does(box):
    times = r"CPU times: user .+s, sys: .+s, total: .+s\nWall time: .+s\n"
    cell = box.run_python("n = 2\n%time kept = {n}\na, b = %time 1, 2\nkept, b")
    assert cell.text == "({2}, 2)"
    assert re.fullmatch(times * 2, cell.stdout)
    code = "%%time\nimport asyncio\ndef fail(): 1 / 0\n!echo a\nawait asyncio.sleep(0, 7)"
    cell = box.run_python(code)
    assert cell.text == "7"
    assert re.fullmatch("a\n" + times, cell.stdout)
    assert value(box, "def twice(k):\n    r = %time 2 * k\n    return r\ntwice(4)") == "8"
    traceback = box.run_python("%time fail()").error.traceback
    assert "line 3, in fail\n    def fail(): 1 / 0" in traceback
    assert "hutch" not in traceback


@in_a_sandbox()
def test_timeit_and_prun_run_their_code_as_often_as_is_asked(box):
    cell = box.run_python("runs = []\n%timeit -n 5 -r2 runs.append({1})\nlen(runs)")
    assert cell.text == "10"
    said = r"\S+ \w?s ± \S+ \w?s per loop \(mean ± std\. dev\. of 2 runs, 5 loops each\)\n"
    assert re.fullmatch(said, cell.stdout)
    value(box, "%%timeit -qo -n 3 -r 4 step = 2\nruns.append(step)")
    assert value(box, "_.loops, len(_.timings), runs.count(2)") == "(3, 4, 12)"
    assert value(box, "import time\nr = %timeit -o -r1 time.sleep(0.2)\nr.loops") == "1"
    for bad in ("%timeit", "%timeit -n 0 1", "%%time 1\n2"):
        assert box.run_python(bad).error.name == "UsageError"
    assert "(sought)" in box.run_python("def sought(): pass\n%prun sought()").stdout


@in_a_sandbox()
def test_capture_keeps_all_output_until_it_is_shown(box):
    cell = box.run_python("%%capture kept\nprint(1)\n!echo 2; echo 3 >&2\ndisplay(4); 5")
    assert (cell.stdout, cell.stderr, cell.results, cell.error) == ("", "", [], None)
    cell = box.run_python("kept.show()")
    assert (cell.stdout, cell.stderr) == ("1\n2\n", "3\n")
    assert [result.text for result in cell.results] == ["4", "5"]
    cell = box.run_python("%%capture --no-stdout\nprint(1); 1 / 0")
    assert (cell.stdout, cell.error.name) == ("1\n", "ZeroDivisionError")
    assert box.run_python("display(6)").results[0].text == "6"


@in_a_sandbox()
def test_run_keeps_a_scripts_variables_which_can_be_listed_and_deleted(box):
    box.files.write("d/near.py", "")
    box.files.write(
        "d/s.py", "import near, sys\ngot = __name__, sys.argv[1:], 'n' in dir()\nexit()"
    )
    assert value(box, "n = 1\n%run d/s.py -x $n\ngot") == "('__main__', ['-x', '1'], False)"
    assert value(box, "%run -i d/s\ngot[2], sys.argv") == "(True, [''])"
    assert value(box, "%who_ls int tuple") == "['got', 'n']"
    assert box.run_python("%whos int").stdout.split() == ["n", "int", "1"]
    assert "number of items" in box.run_python("len?").stdout
    assert value(box, "%reset -f\n%who_ls") == "[]"


@in_a_sandbox()
def test_the_small_commands_and_settings_work(box):
    assert box.run_python("%%html\n<b>{n}").results[0].html == "<b>{n}\n"
    assert box.run_python("%mkdir d\n%ls").stdout == "d\n"
    assert box.run_python("%%script tr a b\na").stdout == "b\n"
    assert box.run_python("%%python\nprint(6 * 7)").stdout == "42\n"
    assert value(box, "\n    n = 1\n    n + 1\n    ") == "2"
    cell = box.run_python("%load_ext autoreload\n%autoreload 2\n%config InlineBackend.rc = {}\n1")
    assert (cell.text, "importlib.reload" in cell.stderr) == ("1", True)
    assert box.run_python("%load_ext sql").error.name == "UsageError"


@pytest.mark.parametrize(
    ("line", "expanded"),
    [
        # As IPython 9 expands them.
        ("$n {n + 1} {names[:1]} {names[0]!r} $n.real", "2 3 ['a'] 'a' 2"),
        ("'$n' \"$n\" $$n {{n}}", "'$n' \"2\" $n {n}"),
        ("'{n}'", "'2'"),
        ("for n in 1; do echo $n $HOME; done", None),
        ('echo \'{"a": {"b": 1}}\'', None),
        ("find -exec rm {} ;", None),
        # Where it would spoil the line, or leave a variable in it.
        ("awk '{print}'", None),
        ("grep -E '[0-9]{2}' {1,2}", None),
        ("echo $1", None),
        ("echo ${n}", None),
        ("echo {n} $HOME", "echo 2 $HOME"),
    ],
)
def test_variables_in_a_line_are_expanded(line, expanded):
    assert expand(line, dict(SCOPE)) == (expanded or line)


def test_any_text_passes_through_a_variable_and_a_line_without_one_is_kept():
    for seed in range(2000):
        pick = random.Random(seed).choices
        text = "".join(pick("${}'\" .:!n\\", k=12))
        assert expand("a {text} $text", {"text": text}) == f"a {text} {text}"
        assert expand(f"$UNSET {text}".replace("'", ""), {}) == f"$UNSET {text}".replace("'", "")
