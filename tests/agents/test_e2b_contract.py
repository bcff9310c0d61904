"""`hutchbox.e2b` beside the installed `e2b_code_interpreter`: names, signatures and results."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import e2b_code_interpreter as theirs
import pytest
from e2b.sandbox_async.commands.command import Commands as AsyncCommands
from e2b.sandbox_async.commands.pty import Pty as AsyncPty
from e2b.sandbox_async.filesystem.filesystem import Filesystem as AsyncFilesystem
from e2b.sandbox_sync.commands.command import Commands
from e2b.sandbox_sync.commands.pty import Pty
from e2b.sandbox_sync.filesystem.filesystem import Filesystem
from e2b_code_interpreter import charts as their_charts

from hutchbox import e2b as ours
from hutchbox.e2b import _async, _commands, _errors, _files, _pty, charts

CHECKOUT = Path(__file__).resolve().parents[2]
TABLED = set(
    re.findall(
        r"`([\w.]+)`",
        "".join(
            row.split("|")[1]
            for row in (CHECKOUT / "docs/reference/e2b.md")
            .read_text()
            .split("## Not supported")[1]
            .split("\n")
            if row.startswith("|")
        ),
    )
)
VALUES = [
    *("CommandExitException", "CommandResult", "Context", "EntryInfo", "Execution"),
    *("ExecutionError", "Logs", "OutputMessage", "ProcessInfo", "Result", "SandboxInfo"),
    *("PtySize", "SandboxQuery", "WriteInfo"),
]
SAME_NAME = [
    *("Sandbox", "CommandHandle", "SandboxPaginator"),
    *("AsyncSandbox", "AsyncCommandHandle", "AsyncSandboxPaginator"),
    *VALUES,
]
CLASSES = [
    *((getattr(theirs, name), getattr(ours, name), "") for name in SAME_NAME),
    (Commands, _commands.Commands, "commands."),
    (AsyncCommands, _async.AsyncCommands, "commands."),
    (Pty, _pty.Pty, "pty."),
    (AsyncPty, _async.AsyncPty, "pty."),
    (Filesystem, _files.Filesystem, "files."),
    (AsyncFilesystem, _async.AsyncFilesystem, "files."),
]


def shape(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


def is_async(owner, name):
    """Methods that the class also offers by id are kept in a wrapper, on both sides."""
    member = inspect.getattr_static(owner, name)
    return inspect.iscoroutinefunction(getattr(member, "method", None) or getattr(owner, name))


@pytest.mark.parametrize(("model", "copy", "prefix"), CLASSES, ids=[c[1].__name__ for c in CLASSES])
def test_each_member_has_their_signature_or_is_in_the_table(model, copy, prefix):
    for name in dir(model):
        if name.startswith("_") and not name.startswith("_repr_"):
            continue
        member = inspect.getattr_static(copy, name)
        if isinstance(member, _errors.Unsupported):
            assert prefix + name in TABLED
            with pytest.raises(ours.NotSupportedException, match=name):
                getattr(object.__new__(copy), name)()
            continue
        assert prefix + name not in TABLED
        expected = getattr(model, name)
        if isinstance(expected, property):
            assert isinstance(member, property), name
        elif not callable(expected):
            assert getattr(copy, name) == expected, name
        elif not inspect.ismethoddescriptor(expected) and not inspect.isbuiltin(expected):
            assert shape(getattr(copy, name)) == shape(expected), name
            assert is_async(copy, name) == is_async(model, name), name


@pytest.mark.parametrize("name", VALUES)
def test_values_have_their_fields(name):
    def fields(module):
        return [(f.name, f.default, f.kw_only) for f in dataclasses.fields(getattr(module, name))]

    assert fields(ours) == fields(theirs)


def test_exceptions_and_enums_match_theirs():
    assert set(ours.__all__) - set(dir(theirs)) == {"NotSupportedException"}
    for name in set(ours.__all__) & set(dir(theirs)):
        model, copy = getattr(theirs, name), getattr(ours, name)
        if name.endswith("Exception"):
            bases = [base.__name__ for base in model.__mro__]
            assert [base.__name__ for base in copy.__mro__] == bases
        elif name in ("FileType", "SandboxState"):
            assert [(e.name, e.value) for e in copy] == [(e.name, e.value) for e in model]
    missing = {name for name in dir(theirs) if name.endswith("Exception")} - set(ours.__all__)
    assert all(re.match("Build|FileUpload|Git|Secret|Volume", name) for name in missing), missing


def test_an_execution_prints_and_serialises_as_theirs_does():
    def views(module):
        results = [module.Result(png="aGk="), module.Result("1", "<b>", is_main_result=True)]
        error = module.ExecutionError("E", "bad", "line 1")
        execution = module.Execution(results, module.Logs(["a\n"], ["b"]), error, 3)
        each = [(str(r), r.formats(), r["png"], r._repr_png_(), r._repr_html_()) for r in results]
        failure = module.CommandExitException("err", "out", 2, None)
        message = module.OutputMessage("a", 1)
        return (
            repr(execution),
            execution.to_json(),
            execution.text,
            each,
            str(failure),
            str(module.CommandExitException[None](None, None, 2, None)),
            module.CommandResult[str]("err", "out", 0, None).stdout,
            str(message),
        )

    assert views(ours) == views(theirs)


def test_the_types_of_charts_have_their_bases_and_fields():
    models = [it for it in vars(their_charts).values() if isinstance(it, type)]
    models = [it for it in models if it.__module__ == their_charts.__name__]
    assert len(models) > 10
    for model in models:
        copy = getattr(charts, model.__name__)
        if model.__name__.endswith("Type"):
            assert [(e.name, e.value) for e in copy] == [(e.name, e.value) for e in model]
        else:
            assert list(copy.__annotations__) == list(model.__annotations__)
            bases = [base.__name__ for base in copy.__mro__ if base.__name__[0] != "_"]
            assert bases == [base.__name__ for base in model.__mro__]


def test_their_client_reads_our_charts_as_we_do(sdk):
    def fields(value):
        if isinstance(value, list):
            return list(map(fields, value))
        if not hasattr(value, "label") and not hasattr(value, "elements"):
            return value
        public = {name: fields(it) for name, it in vars(value).items() if name[0] != "_"}
        return type(value).__name__, public

    code = """
import matplotlib.pyplot as plt
figure, axes = plt.subplots(1, 6)
for each, kind in zip(axes, ('plot', 'scatter', 'bar')): getattr(each, kind)([1, 2], [3, 4])
axes[3].pie([1, 3]); axes[4].boxplot([1, 2, 3, 40]); axes[5].imshow([[1]]);"""
    with ours.Sandbox.create(quiet=True) as sandbox:
        execution = sandbox.run_code(code)
    [sent] = json.loads(execution.to_json())["results"]
    read = theirs.Result(**sent)
    assert [each.type for each in read.chart.elements] == [
        *("line", "scatter", "bar", "pie", "box_and_whisker", "unknown")
    ]
    assert fields(execution.results[0].chart) == fields(read.chart)
    assert json.loads(theirs.Execution([read]).to_json())["results"] == [sent]


@pytest.mark.parametrize("name", ["E2B", "Git", "Secret", "Template", "Volume"])
def test_a_class_of_the_cloud_says_so(name):
    assert name in TABLED
    with pytest.raises(ours.NotSupportedException, match=name):
        getattr(ours, name)


def test_e2b_need_not_be_installed():
    code = "import hutchbox.e2b, importlib.util as u; assert not u.find_spec('e2b')"
    subprocess.run([sys.executable, "-Sc", code], cwd=CHECKOUT / "python", check=True)
