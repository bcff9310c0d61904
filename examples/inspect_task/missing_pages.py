"""An Inspect AI task whose sandbox is built from the Dockerfile beside it.

inspect eval missing_pages.py --model PROVIDER/MODEL
inspect eval missing_pages.py --model none --solver reference     # needs no key
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, Target, accuracy, scorer
from inspect_ai.solver import Generate, TaskState, generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox


@task
def missing_pages():
    question = "Write the paths that got a 404 in access.log to missing.txt, sorted, one a line."
    return Task(
        dataset=[Sample(question, target="/favicon.ico\n/old.html\n")],
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=file_matches("missing.txt"),
        sandbox=("hutch", "Dockerfile"),
    )


@scorer(metrics=[accuracy()])
def file_matches(path: str):
    async def score(state: TaskState, target: Target) -> Score:
        found = (await sandbox().exec(["cat", path])).stdout
        return Score(value=CORRECT if found == target.text else INCORRECT, answer=found)

    return score


@solver
def reference():
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        await sandbox().exec(["sh", "-c", "sed -n 's/^404 //p' access.log | sort > missing.txt"])
        return state

    return solve
