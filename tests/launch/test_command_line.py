"""Bad input is refused before anything runs; --dry-run, --quiet, --help and `hutch bench`."""

import json
import shutil
import struct
import tomllib
from pathlib import Path

import pytest

PT_INTERP = 3


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--ro", "/no/such/path"], ["/no/such/path"]),
        (["--rw", "/no/such/path"], ["/no/such/path"]),
        (["--ro", ".:relative"], ["relative"]),
        (["--ro", ""], ["--ro"]),
        (["--memory", "512"], ["--memory", "512M"]),
        (["--memory", "lots"], ["--memory", "lots"]),
        (["--memory", "99999999999999999999G"], ["--memory"]),
        (["--disk=-1M"], ["--disk"]),
        (["--disk", "0M"], ["--disk"]),
        (["--pids", "0"], ["--pids"]),
        (["--pids", "1.5"], ["--pids"]),
        (["--cpus", "0"], ["--cpus"]),
        (["--cpus", "nan"], ["--cpus"]),
        (["--timeout", "soon"], ["--timeout", "soon"]),
        (["--cpu-time", "5 parsecs"], ["--cpu-time"]),
        (["--max-output", "10"], ["--max-output"]),
        (["--env", "=value"], ["--env"]),
        (["--without", "gravity"], ["gravity", "landlock"]),
        (["--seccomp", "strcit"], ["strcit", "strict"]),
        (["--config", "missing.toml"], ["missing.toml"]),
        (["--report", "/no/such/folder/report.json"], ["/no/such/folder"]),
        (["--memroy", "1G"], ["--memroy", "--memory"]),
    ],
    ids=" ".join,
)
def test_bad_option_is_refused_with_its_name(hutch, options, named):
    hutch.call("run", *options, "--", "echo", "ran").assert_refused(*named)


@pytest.mark.once
@pytest.mark.parametrize("args", [["run"], ["run", "--"], ["frobnicate"]], ids=" ".join)
def test_incomplete_call_is_refused(hutch, args):
    hutch.call(*args).assert_refused()


@pytest.mark.ordinary
def test_path_that_the_caller_cannot_reach_is_refused(hutch):
    file = hutch.write("locked/file")
    file.parent.chmod(0)
    hutch.run("--ro", file, "echo", "ran").assert_refused(file, "denied")


def test_dry_run_prints_the_plan_and_runs_nothing(hutch):
    out = hutch.mkdir("out")
    command = ("--rw", "out:/results", "touch", "/results/file")
    plan = hutch.call("run", "--dry-run", *command).out
    assert all(word in plan for word in (str(out), "/results", "/usr", "touch"))
    assert list(out.iterdir()) == []
    assert hutch.call("run", *command).code == 0
    assert (out / "file").exists()


@pytest.mark.once
def test_dry_run_checks_the_options(hutch):
    hutch.call("run", "--dry-run", "--ro", "missing", "true").assert_refused("missing")


def test_quiet_drops_warnings_but_not_errors(hutch):
    fill = "head -c 2M /dev/zero >/tmp/file 2>/dev/null"
    assert hutch.sh(fill, "--disk", "1M").messages("--disk")
    assert hutch.sh(fill, "--disk", "1M", "--quiet").stderr == ""
    hutch.run("--quiet", "--ro", "missing", "true").assert_refused("missing")


@pytest.mark.once
@pytest.mark.parametrize("args", [["--help"], ["run", "--help"]], ids=" ".join)
def test_help_has_examples(hutch, args):
    _, heading, examples = hutch.call(*args).out.partition("Examples")
    assert heading
    assert "hutch run " in examples


def test_bench_prints_the_cost_of_each_layer(hutch):
    table = hutch.call("bench", "--runs", "3").out.lower()
    data = json.dumps(json.loads(hutch.call("bench", "--runs", "3", "--json").out)).lower()
    for layer in ("namespaces", "landlock", "seccomp"):
        assert layer in table
        assert layer in data


@pytest.mark.once
def test_bench_does_not_time_a_command_that_cannot_start(hutch):
    result = hutch.call("bench", "--runs", "3", "--", "no-such-program")
    assert result.code != 0
    assert result.messages("no-such-program")


def test_the_program_that_cargo_run_builds_works_alone(hutch):
    manifest = tomllib.loads((Path(__file__).parents[2] / "Cargo.toml").read_text())
    name = manifest["package"]["default-run"]
    alone = shutil.copy(hutch.binary.with_name(name), hutch.folder)
    env = {"PATH": "/usr/bin:/bin"}
    assert hutch.outside(alone, "doctor", env=env).code == 0
    assert hutch.outside(alone, "run", "--name", "box", "echo", 1, env=env).out == "1"
    online = hutch.outside(alone, "run", "--allow-net", "localhost:1", "true", env=env)
    online.assert_refused("hutch-relay")


@pytest.mark.once
def test_hutch_does_a_run_itself_unless_it_has_a_control_socket(hutch):
    alone = shutil.copy(hutch.binary, hutch.folder)
    config = hutch.write("box.toml", 'env = ["A=1"]')
    line = ("run", "-q", "--timeout=30s", "--config", config, "--audit", "log", "printenv", "A")
    assert hutch.outside(alone, *line).out == "1"
    hutch.outside(alone, "run", "--memroy", "1G", "true").assert_refused("--memory")
    hutch.outside(alone, "run", "--name", "box", "true").assert_refused("hutch-services")
    hutch.outside(alone, "ps").assert_refused("hutch-services")


@pytest.mark.once
def test_binary_is_static_and_under_three_megabytes(hutch):
    elf = hutch.binary.read_bytes()
    (table,) = struct.unpack_from("<Q", elf, 32)
    size, count = struct.unpack_from("<HH", elf, 54)
    assert PT_INTERP not in {
        struct.unpack_from("<I", elf, table + n * size)[0] for n in range(count)
    }
    assert len(elf) < 3_000_000
