"""`!` and `%` lines do what they do in IPython, or say why not."""

import random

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
