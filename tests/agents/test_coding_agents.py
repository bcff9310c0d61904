"""The real Claude Code and Codex work in a project with their preset, and Vite serves a browser."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from api_server import KEY
from live import eventually
from mock_model import mock_model

pytestmark = pytest.mark.ordinary

WORK = "sed -i s/-/+/ sums.py && python3 -m unittest -q && git commit -qam Add && env"
TEST = """import unittest, sums
class Sums(unittest.TestCase):
    def test_add(self): self.assertEqual(sums.add(1, 2), 3)
"""
BROWSE = """
const [modules, chromium, url, source] = process.argv.slice(1);
(async () => {
  const playwright = require(`${modules}/playwright-core`);
  const browser = await playwright.chromium.launch({executablePath: chromium});
  const page = await browser.newPage();
  page.setDefaultTimeout(200000);
  const connected = page.waitForEvent("console", it => it.text().includes("[vite] connected"));
  await Promise.all([page.goto(url), connected]);
  await page.getByText("first").waitFor();
  await page.evaluate("window.kept = 'kept'");
  const fs = require("fs");
  fs.writeFileSync(source, fs.readFileSync(source, "utf8").replace("first", "second"));
  console.log(await page.getByText("second").innerText(), await page.evaluate("window.kept"));
  await browser.close();
})();
"""


@pytest.fixture(scope="module")
def modules(public_folder):
    """What npm has installed, where every caller can reach it, with a copy of Node."""
    folder = public_folder / "node"
    source = Path(__file__).parents[2] / ".node"
    is_near = source.stat().st_dev == public_folder.stat().st_dev
    subprocess.run(["cp", "-al" if is_near else "-a", source, folder], check=True)
    shutil.copy(shutil.which("node"), folder / "bin")
    return folder / "lib/node_modules"


@pytest.fixture
def developer(hutch, modules):
    path = f"{modules.parents[1]}/bin:{hutch.binary.parent}:{os.defpath}"
    hutch.write(".gitconfig", "[user]\nname = Me\nemail = me@lab.test\n")
    return hutch.with_variables(PATH=path)


def claude(port):
    options = ["--secret", f"ANTHROPIC_API_KEY@localhost:{port}"]
    options += ["--env", f"ANTHROPIC_BASE_URL=http://localhost:{port}"]
    start = [*options, "--", "claude", "--dangerously-skip-permissions", "--print"]
    return start, [*start, "--continue"]


def codex(port):
    options = ["--secret", f"CODEX_API_KEY@localhost:{port}"]
    start = [*options, "--", "codex", "-c", f"openai_base_url=http://localhost:{port}/v1", "exec"]
    return start, [*start, "resume", "--last"]


@pytest.mark.parametrize("agent", [claude, codex])
def test_an_agent_edits_tests_commits_and_resumes(developer, agent):
    project = developer.write("project/sums.py", "def add(a, b): return a - b\n").parent
    developer.write("project/test_sums.py", TEST)
    developer.write("project/.claude/settings.json", '{"sandbox": {"enabled": true}}')
    setup = "git init -q && git add . && git commit -qm Start"
    assert developer.outside("sh", "-c", setup, cwd=project).code == 0
    how = {"cwd": project, "env": {"ANTHROPIC_API_KEY": KEY, "CODEX_API_KEY": KEY}}
    options = ("--preset", agent.__name__, "--rw", ".")

    with mock_model() as model:
        start, resume = agent(model.server_port)
        first = developer.run(*options, *start, f"RUN{{{WORK}}}", **how)
        assert first.out == "done"
        log = developer.outside("git", "log", "--format=%an %s", "-1", "--stat", cwd=project).out
        assert log.startswith("Me Add\n\n sums.py"), first
        assert "Ran 1 test" in model.seen[-1][1]

        second = developer.run(*options, *resume, "RUN{touch again}", **how)
        assert second.out == "done"
        assert (project / "again").exists()
        assert "Ran 1 test" in model.seen[-1][1]
    assert {key for key, _ in model.seen} == {KEY}
    assert not any(KEY in body for _, body in model.seen)


def test_vite_reloads_a_module_in_a_browser_on_the_host(developer, modules):
    developer.write("app/index.html", '<script type="module" src="main.js"></script>')
    code = 'document.body.textContent = "first"; import.meta.hot.accept()'
    source = developer.write("app/main.js", code)
    line = ("--rw=.", "--publish=0:5173", "--", "vite")
    with developer.spawn(*line, cwd=source.parent) as server:
        said = (re.search(r"published at (\S+)", it) for it in server.stderr)
        url = "http://" + next(filter(None, said))[1]
        eventually(lambda: developer.outside("curl", "-sf", url).code == 0)
        browsed = developer.outside(
            "node", "-e", BROWSE, modules, shutil.which("chromium"), url, source
        )
    assert browsed.out == "second kept"
