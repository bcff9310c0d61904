"""What shows in Jupyter shows in a cell, here without IPython. tests/agents has it with."""

import pytest

from cell_users import in_a_sandbox, value


def shown(box, code):
    cell = box.run_python(code)
    assert (cell.error, cell.stderr) == (None, ""), cell
    return cell.results


def texts(box, code):
    return [result.text for result in shown(box, code)]


@in_a_sandbox()
def test_ipythons_display_module_is_there_without_ipython(box):
    box.files.write("a.png", b"\x89PNG and more")
    code = """
from IPython.display import HTML, JSON, Image, Markdown, Math, display, display_html
display(HTML('<b>'), Markdown('# a'), Math('x'), JSON('[1]'), Image('a.png'), Image(b'GIF89a'))
display_html('<i>', raw=True)
import IPython.display as ipd
ipd.Image(filename='a.png', width=10)"""
    html, markdown, math, json, png, gif, raw, main = shown(box, code)
    assert (html.html, markdown.markdown, math.latex) == ("<b>", "# a", r"$\displaystyle x$")
    assert (json.json, png.png, gif.data["image/gif"]) == ([1], b"\x89PNG and more", b"GIF89a")
    assert (raw.data, main.png, main.is_main) == ({"text/html": b"<i>"}, png.png, True)
    assert box.run_python("Image('absent.png')").error.name == "FileNotFoundError"
    assert "pip install ipython" in box.run_python("from IPython.display import Audio").error.value


@in_a_sandbox()
def test_a_library_gets_the_display_module_and_does_not_take_ipython_for_installed(box):
    box.files.write("shows.py", "from IPython.display import HTML, display; display(HTML('<b>'))")
    box.files.write("wants_all.py", "import IPython")
    box.files.write("asks.py", "get_ipython()")
    assert [result.html for result in shown(box, "import shows")] == ["<b>"]
    error = box.run_python("from IPython import display; import wants_all").error
    assert (error.name, "wants_all.py" in error.traceback) == ("ModuleNotFoundError", True)
    assert value(box, "import importlib.util as u; u.find_spec('IPython')") is None
    assert box.run_python("get_ipython().system('echo a')").stdout == "a\n"
    assert value(box, "get_ipython().run_line_magic('pwd', '')") == "'/home/user'"
    assert box.run_python("import asks").error.name == "NameError"


@in_a_sandbox()
def test_a_value_can_display_itself(box):
    code = """
class Own:
    def _ipython_display_(self): display(1); display({'text/html': '<b>'}, raw=True)
    def __repr__(self): return 'own'
display(Own()); Own()"""
    assert [(it.text, it.html, it.is_main) for it in shown(box, code)] == [
        ("1", None, False),
        (None, "<b>", False),
        ("1", None, False),
        ("own", "<b>", True),
    ]
    cell = box.run_python("Own._ipython_display_ = lambda _: 1 / 0\nOwn()")
    assert (cell.text, "ZeroDivisionError" in cell.stderr) == ("own", True)


@in_a_sandbox()
def test_a_wrappers_forms_count_and_a_mocks_do_not(box):
    code = """
from types import SimpleNamespace
from unittest.mock import Mock
display(SimpleNamespace(_repr_html_=lambda: '<b>'), Mock())"""
    assert [list(it.data)[1:] for it in shown(box, code)] == [["text/html"], []]


@in_a_sandbox()
def test_raw_bundles_are_checked_and_forms_can_be_chosen(box):
    [result] = shown(box, "display({'image/png': 'aGk=', 'a/b+json': {'n': 1}}, raw=True)")
    assert result.data == {"image/png": b"hi", "a/b+json": b'{"n": 1}'}
    assert box.run_python("display('<b>', raw=True)").error.name == "TypeError"
    code = "from IPython.display import HTML; display(HTML('<b>'), exclude=['text/plain'])"
    assert shown(box, code)[0].data == {"text/html": b"<b>"}


@in_a_sandbox()
def test_a_result_can_be_updated_and_cleared(box):
    code = "display(0); h = display(1, display_id=True); display(2); h.update(3); 4"
    assert texts(box, code) == ["0", "3", "2", "4"]
    assert texts(box, "for n in range(5000): h.update(n)") == ["4999"]
    value(box, "from IPython.display import clear_output")
    assert texts(box, "for n in range(3): display(n); clear_output(wait=True)") == ["2"]
    assert texts(box, "display(1); clear_output()") == []
    failed = box.run_python("display(1, display_id='a'); 1 / 0")
    assert ([it.text for it in failed.results], texts(box, "pass")) == (["1"], [])
    many = box.run_python("for n in range(2500): display(n, display_id=True)")
    assert ([it.text for it in many.results[:2]], many.truncated) == (["0", "1"], True)


@in_a_sandbox()
def test_a_local_page_that_is_opened_in_the_browser_is_a_result(box):
    box.files.write("a b.html", "<p>")
    code = (
        "import pathlib, webbrowser; webbrowser.open(pathlib.Path('a b.html').resolve().as_uri())"
    )
    assert [(it.html, it.is_main) for it in shown(box, code)] == [("<p>", False), (None, True)]


@pytest.mark.once
@in_a_sandbox()
def test_an_image_that_is_shown_is_a_result(box):
    [result] = shown(box, "from PIL import Image; Image.new('RGB', (4, 4)).show()")
    assert result.png[:4] == b"\x89PNG"
