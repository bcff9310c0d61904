"""--config takes the same options as the flags, from TOML or JSON."""

import json

import pytest

pytestmark = pytest.mark.once

FILES = {
    "toml": 'disk = "8M"\nmax_output = "1M"\nenv = ["WORD=hi"]\ncwd = "/tmp"\n',
    "json": json.dumps(
        {"disk": "8M", "max_output": "1M", "env": ["WORD=hi"], "cwd": "/tmp"}, indent=1
    ),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "bom"])
@pytest.mark.parametrize("kind", FILES)
def test_options_are_read_whatever_editor_wrote_them(hutch, kind, mark, newline):
    config = hutch.write(f"box.{kind}", mark + FILES[kind].replace("\n", newline))
    result = hutch.sh('echo "<$WORD>"; pwd', "--config", config)
    assert result.out == "<hi>\n/tmp"
    assert result.report["enforced"]["limits"]["disk"] == 8 << 20


def test_paths_are_relative_to_the_file(hutch):
    beside = hutch.write("project/data/file", "beside")
    hutch.write("data/file", "decoy")
    out = hutch.mkdir("project/out")
    hutch.write("project/box.toml", 'ro = ["data"]\nrw = [{ path = "out", dest = "/out" }]\n')
    assert hutch.run("--config", "project/box.toml", "cp", beside, "/out").code == 0
    assert (out / "file").read_text() == "beside"


def test_list_flags_add_and_other_flags_replace(hutch):
    first, second = hutch.write("a/file", "a"), hutch.write("b/file", "b")
    config = hutch.write("box.toml", 'ro = ["a"]\nenv = ["C=c", "D=old"]\ndisk = "8M"\n')
    flags = ("--ro", "b", "--env", "D=d", "--disk", "16M")
    result = hutch.sh(f"cat {first} {second}; echo $C$D", *flags, "--config", config)
    assert result.out == "abcd"
    assert result.report["enforced"]["limits"]["disk"] == 16 << 20


def test_numbers_need_no_quotes(hutch):
    config = hutch.write("box.toml", "timeout = 0.3\npids = 50\n")
    result = hutch.run("--config", config, "sleep", "600")
    assert (result.code, result.report["enforced"]["limits"]["pids"]) == (124, 50)


def test_file_is_never_looked_for(hutch):
    for name in ("hutch.toml", ".hutch.toml", ".config/hutch/config.toml"):
        hutch.write(name, 'env = ["WORD=hi"]\n')
    assert hutch.sh("echo $WORD").out == ""
    assert hutch.sh("echo $WORD", "--config", "hutch.toml").out == "hi"


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("box.toml", 'memroy = "1G"', ["memroy", "memory"]),
        ("box.json", '{"memroy": "1G"}', ["memroy", "memory"]),
        ("box.toml", '\n\ndisk = "lots"', ["lots", "3"]),
        ("box.toml", "\nro = [", ["2"]),
        ("box.json", '{\n"ro": [,]}', ["2"]),
        ("box.toml", 'ro = [{ path = ".", dset = "/x" }]', ["dset"]),
        ("box.toml", "disk = 512", ["512"]),
        ("box.toml", b'env = ["A=\xff"]', ["UTF-8"]),
    ],
)
def test_broken_file_is_refused_with_the_place(hutch, name, content, named):
    hutch.write(name, content)
    result = hutch.run("--config", name, "echo", "ran")
    result.assert_refused(name)
    message = result.stderr.replace(str(hutch.folder), "")
    assert all(word in message for word in named), message


def test_one_mebibyte_is_the_largest_file(hutch):
    fits = hutch.write("fits.toml", "#" * (1 << 20))
    assert hutch.run("--config", fits, "echo", "ran").out == "ran"
    big = hutch.write("big.toml", "#" * ((1 << 20) + 1))
    hutch.run("--config", big, "echo", "ran").assert_refused(big, "MiB")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"ro": [{"path": "a", "path": "/usr"}]}', "duplicate field `path`"),
        ('{"memory": "1G", "memory": "2G"}', "duplicate field `memory`"),
        ("memory = inf", "finite"),
    ],
)
def test_no_value_is_dropped_in_silence(hutch, text, why):
    hutch.run("--config", hutch.write("box", text), "true").assert_refused(why)


def test_a_config_in_a_pipe_is_whole_for_a_named_run(hutch):
    config = f'name = "{hutch.folder.parent.name}"\nenv = ["A=1"]'
    script = '"$0" run --config <(echo "$1") printenv A'
    assert hutch.outside("/bin/bash", "-c", script, hutch.binary, config).out == "1"
