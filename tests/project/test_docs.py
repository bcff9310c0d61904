"""The manual is true: its examples run, its links resolve, and its reference matches `--help`.

A page's blocks run in order in one small project, but for those below `<!-- not run: REASON -->`.
"""

import json
import re
import threading
import tomllib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple

import pytest

from sdk import script_environment

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
FENCE = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
RUNNABLE = ("sh", "console", "python")
MESSAGE = re.compile(r"hutch: .*\n?")
SERVER = "localhost:8000"

PROJECT = {
    ".env": "KEY=secret\n",
    "Makefile": "test:\n\ttrue\n",
    "README.md": "A project\n",
    "agent.rego": "package agent.sandbox\n\nallow := true\n",
    "data/agent/notes.txt": "notes\n",
    "models/small": "",
    "out/.keep": "",
    "plot.py": "open('out/plot.svg', 'w').close()\n",
    "project/Makefile": "test:\n\ttrue\n",
    "project/notes.md": "colour\n",
}
AGENT = '#!/bin/sh\nmkdir -p src && echo "$@" | tee -a src/cart.py README.md notes.txt\n'

# Fragments leave out their imports, and may await.
PYTHON_RUNNER = """
import ast, sys
from hutchbox import *
if waiting := eval(compile(sys.argv[1], "block", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
    import asyncio
    asyncio.run(waiting)
"""


class Block(NamedTuple):
    language: str
    text: str


def examples(page):
    """The blocks that do something. One with no language is a synopsis or an output."""
    found = FENCE.findall(page.read_text())
    return [Block(kind, text) for exempt, kind, text in found if kind and not exempt]


def name_of(page):
    return str(page.relative_to(CHECKOUT).with_suffix(""))


def pages_that_run(with_cgroup):
    for page in PAGES:
        if "<!-- tests/evals runs" in page.read_text():
            continue
        code = "".join(text for language, text in examples(page) if language in RUNNABLE)
        if code and with_cgroup == bool(re.search(r"--memory(?! none)|memory=", code)):
            yield pytest.param(page, id=name_of(page))


def in_general(text):
    """Without the ids, times and spacing that differ from run to run.

    hutch's own lines come last, as they race with the command's.
    """
    text = " ".join([MESSAGE.sub("", text), *MESSAGE.findall(text)])
    return " ".join(re.sub(r"\b[0-9a-f]{12,16}\b|[\d.:-]{5,}|pid \d+", "N", text).split())


def run_shell(hutch, script, **how):
    return hutch.outside("bash", "-eo", "pipefail", "-c", script, **how).out


def run_console(hutch, text, **how):
    for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
        printed = run_shell(hutch, f"exec 2>&1; {command}", **how)
        assert in_general(printed.replace(str(hutch.folder), "/home/ada")) == in_general(shown)


def run_python(hutch, python, text, **how):
    printed = hutch.outside(python, "-c", PYTHON_RUNNER, text, **how).out
    for promised in re.findall(r"print\(.*\)  # (.*)", text):
        assert promised in printed.splitlines()


def serve(folder, request):
    """Stands in for the reader's web server, on a free port."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever).start()
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)
    return f"localhost:{server.server_port}"


def run_examples(hutch, page, request):
    for name, content in PROJECT.items():
        hutch.write(f"shop/{name}", content)
    shop = hutch.write("shop/agent", AGENT, 0o755).parent
    for policy in CHECKOUT.glob("examples/policies/*"):
        hutch.write(shop / policy.relative_to(CHECKOUT), policy.read_text())
    how = {"cwd": shop, "env": script_environment(hutch)}
    run_shell(hutch, "git init -q", **how)
    server = serve(shop, request) if SERVER in page.read_text() else SERVER

    for language, written in examples(page):
        text = written.replace(SERVER, server)
        print(text)
        if language == "sh":
            run_shell(hutch, text, **how)
        elif language == "console":
            run_console(hutch, text, **how)
        elif language == "python":
            prefix = request.getfixturevalue("venv") if "pandas" in text else Path("/usr")
            run_python(hutch, prefix / "bin/python3", text, **how)
        elif language == "rego":
            hutch.write(shop / "agent.rego", text)
        elif language == "toml" and text.startswith("version"):
            hutch.write(shop / "sandbox.toml", text)


@pytest.mark.ordinary
@pytest.mark.parametrize("page", list(pages_that_run(with_cgroup=False)))
def test_examples_run_for_an_ordinary_user(hutch, page, request):
    run_examples(hutch, page, request)


@pytest.mark.cgroup
@pytest.mark.parametrize("page", list(pages_that_run(with_cgroup=True)))
def test_examples_with_a_memory_limit_run(hutch, page, request):
    run_examples(hutch, page, request)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_data_blocks_parse(page):
    for language, text in examples(page):
        assert language in (*RUNNABLE, "rego", "toml", "json"), "mark it as not run"
        if language == "toml":
            tomllib.loads(text)
        while language == "json" and (text := text.lstrip()):
            text = text[json.JSONDecoder().raw_decode(text)[1] :]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:|mailto:)([^)\s]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{path.name}#{anchor}"


def test_index_leads_to_every_page():
    index = CHECKOUT / "docs/README.md"
    assert set(CHECKOUT.glob("docs/*/*.md")) <= {path for path, _ in links(index)}


def test_readme_leads_to_every_page_of_the_guide():
    assert set(CHECKOUT.glob("docs/guide/*")) <= {path for path, _ in links(CHECKOUT / "README.md")}


@pytest.mark.parametrize("crate", ["src", "src/launch"])
def test_design_names_every_part_of_the_source(crate):
    table = (CHECKOUT / "docs/design.md").read_text().split(f"| In `{crate}/` |")[1]
    first_cells = "".join(re.findall(r"^\| (.*?) \|", table.split("\n\n")[0], re.MULTILINE))
    named = {name.rstrip("/") for name in re.findall(r"`(.*?)`", first_cells)}
    parts = {path.name for path in (CHECKOUT / crate).iterdir()}
    assert named == parts - {"isolate", "launch", "Cargo.toml"}


def commands(hutch, *words):
    """Each command, with the options that its help lists."""
    shown = hutch.call(*words, "-h").out
    listed = shown.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (?!help)(\w+)", listed, re.MULTILINE):
        yield from commands(hutch, *words, name)
    if not listed:
        options = re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", shown, re.MULTILINE)
        yield " ".join(words), set(options) - {"--help"}


@pytest.mark.once
def test_reference_has_every_command_and_option(hutch):
    reference = (CHECKOUT / "docs/reference/command.md").read_text()
    table = reference.partition("## Options")[2].partition("###")[0]
    shared = set(re.findall(r"^\| `(--[a-z-]+)", table, re.MULTILINE))
    rows = re.findall(r"^\| `hutch ([a-z ]*[a-z])(.*?)` \|", reference, re.MULTILINE)
    documented = {
        name: set(re.findall(r"--[a-z-]+", usage)) | (shared if "OPTIONS" in usage else set())
        for name, usage in rows
    }
    assert documented == dict(commands(hutch))
