"""What E2B's results have beyond Jupyter's: a chart's data, a frame's, and saved pictures."""

import json
import math
import os
import random

import pytest

from hutchbox.e2b import Result, Sandbox, charts


@pytest.fixture(scope="module")
def sandbox(binary):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "HUTCH", str(binary))
        made = Sandbox.create(timeout=3600, detached=False, quiet=True)
    with made:
        made.run_code("import datetime, matplotlib.pyplot as plt, numpy as np, pandas as pd")
        yield made


def results(sandbox, code):
    done = sandbox.run_code(code)
    assert done.error is None, done.error
    return done.results


def chart(sandbox, code):
    [result] = results(sandbox, code + "\nplt.show()")
    assert result.png
    return result.chart


def rows(found):
    return [tuple(vars(each).values()) for each in found.elements]


def test_bars_have_their_labels_groups_and_values(sandbox):
    code = "plt.bar(['a', 'b'], [7, 7], label='g'); plt.axhline(3); plt.title('T')\n"
    found = chart(sandbox, code + "plt.xlabel('Who'); plt.ylabel('Mass (kg)')")
    assert (type(found), found.type, found.title) == (charts.BarChart, "bar", "T")
    assert (found.x_label, found.x_unit, found.y_unit) == ("Who", None, "kg")
    assert rows(found) == [("a", "g", 7), ("b", "g", 7)]

    found = chart(sandbox, "plt.barh(['a', 'b'], [1, -2], xerr=0.1, capsize=2); plt.ylabel('Who')")
    assert (found.x_label, rows(found)) == ("Who", [("a", "Group 0", 1), ("b", "Group 0", -2)])
    code = "pd.DataFrame({'u': [1, 2], 'v': [3, 4]}, ['a', 'b']).plot.bar(stacked={})"
    for stacked in ("True", "False"):
        found = chart(sandbox, code.replace("{})", stacked + ")"))
        assert rows(found) == [("a", "u", 1), ("b", "u", 2), ("a", "v", 3), ("b", "v", 4)]
    found = chart(sandbox, "plt.bar([2020, 2021], [5, 6])")
    assert [bar.label for bar in found.elements] == ["2020", "2021"]


def test_lines_and_dots_have_their_points_and_scales(sandbox):
    code = "plt.plot([1, 2], [3, 3]); plt.plot([1], [10], label='b'); plt.axvline(1)\n"
    found = chart(sandbox, code + "plt.yscale('log')")
    assert (type(found), found.x_scale, found.y_scale) == (charts.LineChart, "linear", "log")
    assert rows(found) == [("Line 0", [(1, 3), (2, 3)]), ("b", [(1, 10)])]
    assert len(found.x_ticks) == len(found.x_tick_labels) > 1

    found = chart(sandbox, "plt.plot([datetime.date(2024, 1, d) for d in (1, 9)], ['a', 'b'])")
    assert (found.x_scale, found.y_scale) == ("datetime", "categorical")
    assert found.elements[0].points == [("2024-01-01", "a"), ("2024-01-09", "b")]
    assert found.x_ticks[0].startswith("2024-01-01T")
    found = chart(sandbox, "pd.Series([1, None], pd.date_range('2024-01-01', periods=2)).plot()")
    first, second = found.elements[0].points
    assert (first[0][:10], first[1], math.isnan(second[1])) == ("2024-01-01", 1, True)

    found = chart(sandbox, "plt.scatter([1, 2], [3, 4], label='s')")
    assert (type(found), rows(found)) == (charts.ScatterChart, [("s", [(1, 3), (2, 4)])])


def test_pies_boxes_and_several_axes_are_read(sandbox):
    found = chart(sandbox, "plt.pie([90, 10], labels=['a', 'b'], startangle=90, autopct='%d')")
    assert (type(found), rows(found)) == (charts.PieChart, [("a", 324, 1), ("b", 36, 1)])
    for how in ("", "patch_artist=True", "orientation='horizontal'"):
        code = f"plt.boxplot([[1, 2, 3, 4, 50], [5, 5]], tick_labels=['a', 'b'], {how})"
        found = chart(sandbox, code)
        assert rows(found) == [("a", 1, 2, 3, 4, 4, [50]), ("b", 5, 5, 5, 5, 5, [])]

    code = "f, (a, b) = plt.subplots(2); f.suptitle('S'); a.plot([1]); a.set_title('A')\n"
    found = chart(sandbox, code + "b.plot([1, 2, 4]); b.bar([1], [1])")
    assert (type(found), found.title) == (charts.SuperChart, "S")
    assert [(it.type, it.title) for it in found.elements] == [("line", "A"), ("unknown", None)]
    assert chart(sandbox, "plt.plot(np.zeros(100_001))") is None


def test_frames_lists_and_saved_pictures_are_results(sandbox):
    code = "pd.DataFrame({'n': pd.array([1, None]), 2: pd.to_datetime(['2024-01-01', None])})"
    assert results(sandbox, code)[0].data == {"n": [1, None], "2": ["2024-01-01T00:00:00", None]}
    assert results(sandbox, "{'a': np.arange(2)}")[0].json == {"a": [0, 1]}
    assert results(sandbox, "[object]")[0].formats() == ["text"]

    code = "import io, PIL.Image; image = PIL.Image.new('RGB', (2, 2))\n"
    [saved] = results(sandbox, code + "image.save('a.png'); image.save(io.BytesIO(), 'png')")
    assert saved.png
    for end in ("plt.close()", "plt.show()", "pass"):
        [saved] = results(sandbox, f"plt.bar(['a'], [1]); plt.savefig('b.png'); {end}")
        assert (bool(saved.png), rows(saved.chart)) == (True, [("a", "Group 0", 1)])


def test_other_sandboxes_compute_none_of_it(box):
    code = "import matplotlib.figure as m; f = m.Figure(); f.gca().plot([1]); f.savefig('a.png'); f"
    assert [list(it.data) for it in box.run_python(code).results] == [["text/plain", "image/png"]]


def test_a_chart_that_code_makes_up_is_dropped_or_has_its_types(sandbox):
    for made_up in ("'[' * 100_000", "b'\\xff'", "{'type': 'pie', 'elements': [0] * 5_000_000}"):
        code = f"display({{'text/plain': 'a', 'e2b/chart': {made_up}, 'e2b/data': [1]}}, raw=True)"
        assert results(sandbox, code)[0].formats() == ["text"]

    code = "for _ in 'abc': display({'e2b/data': {'a': 'x' * (3 << 20)}}, raw=True)"
    assert [bool(it.data) for it in results(sandbox, code)] == [True, True, False]

    code = "f, (a, b) = plt.subplots(2); a.plot([1, 2]); b.boxplot([1, 2, 3, 40])"
    good, chance = json.dumps(chart(sandbox, code).to_dict()), random.Random(1)
    junk = [None, 1, "pie", "superchart", [], [[]], [1, 2, 3], {}, {"self": 1}, json.loads(good)]
    kept = 0
    for _ in range(2000):
        parent = data = json.loads(good)
        while True:
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], list | dict) and parent[key] and chance.random() < 0.9):
                break
            parent = parent[key]
        parent[key] = chance.choice(junk)
        if isinstance(found := Result(chart=data).chart, charts.SuperChart):
            kept += 1
            for each in found.elements:
                assert isinstance(each.title, str | None)
                assert not isinstance(each, charts.SuperChart)
                for line in each.elements if isinstance(each, charts.LineChart) else ():
                    assert all(isinstance(v, str | int | float) for p in line.points for v in p)
                    assert {len(point) for point in line.points} <= {2}
    assert 0 < kept < 2000
