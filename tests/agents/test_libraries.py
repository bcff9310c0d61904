"""Real libraries show in a cell what they show in Jupyter, with IPython installed and without."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from hutchbox import Sandbox

PACKAGES = Path(sysconfig.get_path("purelib"))
pytestmark = pytest.mark.usefixtures("sdk")


@pytest.fixture(params=["with IPython", "without"])
def either(request, sdk, tmp_path):
    python, linked = sys.executable, []
    if request.param == "without":
        subprocess.run([python, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
        python, folder = tmp_path / "venv/bin/python", next(tmp_path.glob("venv/lib/*/site-*"))
        linked = [PACKAGES]
        for package in PACKAGES.iterdir():
            if package.name != "IPython" and package.suffix != ".pth":
                (folder / package.name).symlink_to(package)
    with Sandbox(python=python, ro=linked, quiet=True) as box:
        yield box


def run(box, code):
    cell = box.run_python(code)
    assert cell.error is None, cell.error
    return cell


def test_plotly_shows_its_figure(either):
    code = "import plotly.graph_objects as go; fig = go.Figure(go.Bar(y=[3, 17]))\n"
    cell = run(either, code + "fig.show(); fig.show('browser'); display(fig); fig")
    assert ([it.is_main for it in cell.results], cell.stdout) == ([False] * 3 + [True], "")
    for result in cell.results:
        assert json.loads(result.data["application/vnd.plotly.v1+json"])["data"][0]["y"] == [3, 17]
        assert "Plotly.newPlot" in result.html
        assert result.text.startswith("Figure(")


def test_printed_text_and_progress_bars_stay_text(either):
    code = """
import IPython.display, rich, tqdm.auto, tqdm.notebook
rich.print('[b]bold')
list(tqdm.auto.tqdm(range(3))), list(tqdm.notebook.trange(4));"""
    cell = run(either, code)
    assert (cell.stdout, cell.results) == ("bold\n", [])
    assert ("3/3" in cell.stderr, "4/4" in cell.stderr, "Warning" in cell.stderr) == (1, 1, 0)


def test_ipythons_display_gives_results(either):
    code = """
from IPython.display import HTML, Image, clear_output, display, update_display
import matplotlib.pyplot as plt
display('dropped'); clear_output()
display(Image(b'\\x89PNG\\r\\n\\x1a\\n'), 1, display_id=None)
display(2, display_id='a'); update_display(HTML('<b>'), display_id='a')
plt.plot([1]); display(plt.gcf())"""
    image, one, html, figure = run(either, code).results
    assert (image.png, one.text, html.html) == (b"\x89PNG\r\n\x1a\n", "1", "<b>")
    assert figure.png.startswith(b"\x89PNG")


def test_a_library_takes_the_shell_for_jupyters_without_importing_ipython(box):
    asks = "s = get_ipython(); said = type(s).__name__, 'IPKernelApp' in s.config, bool(s.kernel)"
    box.files.write("asks.py", asks)
    code = "import asks, sys; asks.said, 'IPython' in sys.modules"
    assert run(box, code).text == "(('ZMQInteractiveShell', True, True), False)"
    box.files.write("imports.py", "from IPython import get_ipython\n" + asks)
    assert run(box, "import imports; imports.said == asks.said").text == "True"


def test_printers_events_and_extensions_register_with_the_shell(box):
    run(box, "ends = []; 'last'")
    code = """
shell = get_ipython()
shell.display_formatter.formatters['text/html'].for_type(list, lambda it: f'<{len(it)}>')
shell.events.register('post_run_cell', ends.append)
shell.register_magic_function(lambda line, body: line + body, 'cell', 'join')
[_]"""
    [result] = run(box, code).results
    assert (result.text, result.html) == ("['last']", "<1>")
    assert run(box, "%%join a\nb").text == r"'ab\n'"
    assert run(box, "len(ends)").text == "2"
    assert box.run_python("%absent").error.name == "UsageError"

    box.files.write("mine.py", "def f(): return 1")
    run(box, "%load_ext autoreload\n%autoreload 2\nfrom mine import f")
    box.files.write("mine.py", "def f(): return 22")
    box.run("touch -d '1 minute' mine.py")
    assert run(box, "f()").text == "22"


def test_the_shell_leaves_snapshots_and_the_variables_alone(box):
    run(box, "import IPython; n = 1")
    mark = box.snapshot()
    run(box, "n = 2")
    box.rollback(mark)
    cell = run(box, "IPython.display.display(n); [name for name in dir() if name[0] != '_']")
    assert [result.text for result in cell.results] == ["1", "['IPython', 'n']"]
