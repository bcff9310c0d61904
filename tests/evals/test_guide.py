"""The guide to images is true, and its two evaluations get full marks."""

import json

import pytest
from inspect_ai.log import read_eval_log

from project.test_docs import CHECKOUT, run_examples


@pytest.mark.ordinary
def test_examples_of_the_guide_run(evaluator, request):
    shop = evaluator.mkdir("shop")
    (evaluator.folder / "examples").rename(shop / "examples")
    run_examples(evaluator, CHECKOUT / "docs/guide/images.md", request)
    [log] = map(read_eval_log, shop.glob("logs/*.eval"))
    assert [it.scores["file_matches"].value for it in log.samples] == ["C"]
    [trial] = shop.glob("jobs/*/*/result.json")
    assert json.loads(trial.read_text())["verifier_result"]["rewards"] == {"reward": 1}
