"""The LangChain tool and the deepagents backend, alone and under real agents with a script."""

import asyncio
import base64
import runpy
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

from hutchbox import AsyncSandbox, SandboxError
from hutchbox.langchain import HutchPythonTool, HutchSandbox

pytestmark = pytest.mark.usefixtures("sdk")

CHECKOUT = Path(__file__).resolve().parents[2]
EXAMPLE = CHECKOUT / "examples" / "langgraph_time_travel.py"
PNG = b"\x89PNG\r\n\x1a\n"
SHOW_PNG = f"display(type('Chart', (), {{'_repr_png_': lambda _: {PNG!r}}})())"
THREAD = {"configurable": {"thread_id": "1"}}

both_ways = pytest.mark.parametrize("way", ["sync", "async"])


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def call(name="python", **args):
    return {"type": "tool_call", "name": name, "args": args, "id": uuid.uuid4().hex}


def scripted(*calls):
    return Scripted(messages=iter([*(AIMessage("", tool_calls=[c]) for c in calls), "Done."]))


def invoke(runnable, request, way="sync"):
    if way == "async":
        return asyncio.run(runnable.ainvoke(request, THREAD))
    return runnable.invoke(request, THREAD)


def tool_messages(agent, way="sync"):
    messages = invoke(agent, {"messages": [("user", "Go on.")]}, way)["messages"]
    assert messages[-1].content == "Done."
    return [message for message in messages if isinstance(message, ToolMessage)]


@pytest.fixture
def data(public_folder):
    """Open to all, so that it is never the host's permissions that keep it from a sandbox."""
    folder = public_folder / uuid.uuid4().hex
    folder.mkdir()
    (folder / "sales.csv").write_text("region,units\nnorth,3\nsouth,5\nnorth,4\n")
    return folder


@pytest.fixture
def secret(data):
    (data / "secret").write_text("swordfish")
    return data / "secret"


def test_an_agent_analyses_a_csv_and_draws_a_chart(data):
    model = scripted(
        call(code=f"import pandas as pd; sales = pd.read_csv('{data}/sales.csv')"),
        call(code="totals = sales.groupby('region').units.sum(); totals.to_dict()"),
        call(code="totals.plot.bar();"),
    )
    with HutchPythonTool(ro=[data], quiet=True) as tool:
        agent = create_agent(model, tools=[tool], checkpointer=InMemorySaver())
        loaded, totals, chart = tool_messages(agent)
    assert (loaded.content, loaded.status) == ("[hutch: no output]", "success")
    assert totals.content == "{'north': 7, 'south': 5}"
    assert "1 image(s) kept for the user" in chart.content
    assert base64.b64decode(chart.artifact["images"][0]["base64"]).startswith(PNG)
    assert agent.get_state(THREAD).values["messages"][-2].artifact == chart.artifact


@both_ways
def test_an_agent_reads_a_host_secret_only_if_it_is_granted(secret, way):
    def attempt(**options):
        model = scripted(call(code=f"print(open('{secret}').read())"))
        with HutchPythonTool(quiet=True, **options) as tool:
            return tool_messages(create_agent(model, tools=[tool]), way)[0]

    denied, granted = attempt(), attempt(ro=[secret])
    assert denied.status == "error"
    assert "FileNotFoundError" in denied.content
    assert "swordfish" not in denied.content
    assert (granted.status, granted.content) == ("success", "swordfish")


def test_a_flood_is_cut_and_its_error_is_kept(box):
    code = "print('first', 'x' * 3_000_000, 'last'); 1 / 0"
    content = HutchPythonTool(box, max_chars=1000).invoke(code)
    assert 1000 < len(content) < 1100
    for kept in ("first", "the middle is cut", "last\nTraceback", "ZeroDivisionError"):
        assert kept in content


def test_a_timeout_keeps_the_variables_and_a_restart_says_that_they_are_gone(box):
    tool = HutchPythonTool(box)
    tool.invoke("kept = 42")
    late = HutchPythonTool(box, cell_timeout=0.2).invoke(call(code="while True: pass"))
    assert late.status == "error"
    assert "TimeoutError" in late.content
    assert tool.invoke("kept") == "42"
    assert "variables and imports are gone" in tool.invoke("import os; os._exit(1)")


def test_images_are_shown_on_request_within_bounds_and_outlast_an_error(box):
    not_an_image = SHOW_PNG.replace(repr(PNG), "b'text'")
    code = f"for _ in range(10): {SHOW_PNG}\n{not_an_image}\n1 / 0"
    message = HutchPythonTool(box, show_images=True).invoke(call(code=code))
    text, *images = message.content_blocks
    assert message.status == "error"
    assert "2 image(s) kept" in text["text"]
    assert [base64.b64decode(image["base64"]) for image in images] == [PNG] * 8
    assert len(message.artifact["images"]) == 10


def test_cancelling_ends_the_cell_or_the_command():
    async def cancel_once_started(box, work):
        task = asyncio.ensure_future(work)
        while not await box.files.exists("started"):
            assert not task.done(), task.result()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await box.files.remove("started")

    async def main():
        async with AsyncSandbox(quiet=True) as box:
            tool = HutchPythonTool(box, cell_timeout=None)
            backend = HutchSandbox(box, command_timeout=None)
            code = "import time; n = 7; open('started', 'w').close(); time.sleep(600)"
            await cancel_once_started(box, tool.ainvoke(code))
            assert await tool.ainvoke("n") == "7"
            await cancel_once_started(box, backend.aexecute("echo $$ >pid; >started; sleep 600"))
            look = "p=$(cat pid); while grep -qs zombie /proc/$p/status; do :; done; kill -0 $p"
            assert "No such process" in (await backend.aexecute(look)).output

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize("adapter", [HutchPythonTool, HutchSandbox])
def test_an_adapter_closes_only_its_own_sandbox_and_ignores_no_option(box, adapter):
    with adapter(box), adapter(quiet=True) as own:
        assert not own.box.closed
    assert own.box.closed
    assert not box.closed
    with pytest.raises(TypeError, match="memory can't apply"):
        adapter(box, memory="64M")
    with pytest.raises(SandboxError, match="memroy"):
        adapter(memroy="64M")


@pytest.mark.parametrize(
    ("missing", "printed"), [("langchain_core", ""), ("deepagents", "42\n")], ids=["core", "deep"]
)
def test_a_missing_package_names_the_extra_and_the_tool_needs_only_the_core(missing, printed):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["{missing}", "langchain", "langgraph"]))
from hutchbox.langchain import HutchPythonTool
print(HutchPythonTool(quiet=True).invoke("6 * 7"))
from hutchbox.langchain import HutchSandbox
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=CHECKOUT / "python", capture_output=True, text=True
    )
    assert done.stdout == printed
    assert done.stderr.endswith("pip install 'hutchbox[langchain]'\n")


def test_a_deep_agent_writes_edits_and_runs_a_program(data):
    program = (
        f"import csv\nprint(max(int(r['units']) for r in csv.DictReader(open('{data}/sales.csv'))))"
    )
    model = scripted(
        call("write_file", file_path="/home/user/total.py", content=program),
        call("edit_file", file_path="/home/user/total.py", old_string="max", new_string="sum"),
        call("execute", command="python total.py"),
        call("write_file", file_path=f"{data}/sales.csv", content="spoilt"),
    )
    with HutchSandbox(ro=[data], quiet=True) as backend:
        *_, total, spoilt = tool_messages(create_deep_agent(model, backend=backend))
    assert total.content.startswith("12\n")
    assert "permission_denied" in spoilt.content
    assert (data / "sales.csv").read_text().startswith("region")


def test_a_deep_agent_reads_a_host_secret_only_if_it_is_granted(secret):
    def leaks(**options):
        model = scripted(
            call("execute", command=f"cat {secret}"),
            call("read_file", file_path=str(secret)),
            call("grep", pattern="sword", path=str(secret.parent), output_mode="content"),
        )
        with HutchSandbox(quiet=True, **options) as backend:
            seen = tool_messages(create_deep_agent(model, backend=backend), "async")
            seen += backend.download_files([str(secret)])
        return ["swordfish" in str(each.content) for each in seen]

    assert leaks() == [False] * 4
    assert leaks(ro=[secret.parent]) == [True] * 4


@both_ways
def test_a_deep_agent_gets_a_long_result_as_a_file(box, way):
    flood = call("execute", command="seq 100000")
    saved = f"/large_tool_results/{flood['id']}"
    model = scripted(
        flood,
        call("read_file", file_path=saved, offset=54320, limit=1),
        call("grep", pattern="54321", path="/large_tool_results", output_mode="content"),
        call("execute", command=f"grep -x 54321 /tmp/.deepagents{saved}"),
    )
    preview, *lookups = tool_messages(create_deep_agent(model, backend=HutchSandbox(box)), way)
    assert len(preview.content) < 5000
    assert f"/tmp/.deepagents{saved}" in preview.content
    assert ["54321" in lookup.content for lookup in lookups] == [True] * 3


def test_a_file_that_deepagents_keeps_can_be_deleted_by_its_path(box):
    backend = HutchSandbox(box)
    backend.write("/large_tool_results/old", "text")
    assert asyncio.run(backend.adelete("/large_tool_results/old")).error is None
    assert box.files.list("/tmp/.deepagents/large_tool_results") == []


def test_glob_searches_the_starting_folder_unless_it_is_told_otherwise(bare_box):
    box = bare_box
    backend = HutchSandbox(box)
    for path in ("/home/user/src/mine.py", "/tmp/other.py"):
        box.files.write(path, "")
    for found, path in [
        (backend.glob("*.py"), "/home/user/src/mine.py"),
        (asyncio.run(backend.aglob("*.py")), "/home/user/src/mine.py"),
        (backend.glob("*.py", "/tmp"), "/tmp/other.py"),
    ]:
        assert [match["path"] for match in found.matches] == [path]


def test_a_refused_write_says_where_the_model_can_write(box):
    backend = HutchSandbox(box)
    for refused in (backend.write("/plan", ""), asyncio.run(backend.awrite("/notes/plan", ""))):
        assert refused.error.endswith("you can write below /home/user and /tmp]")


def test_a_granted_folder_is_not_taken_for_one_of_deepagents(data):
    with HutchSandbox(ro=[f"{data}:/blobs"], quiet=True) as backend:
        assert backend.download_files(["/blobs/sales.csv"])[0].content.startswith(b"region")


def test_a_failed_command_is_explained(box):
    backend = HutchSandbox(box)
    failed = backend.execute("printf out; echo err >&2; exit 3")
    assert (failed.output, failed.exit_code) == ("out\nerr\n", 3)
    late = HutchSandbox(box, command_timeout=0.2).execute("sleep 600", timeout=0)
    assert (late.output, late.exit_code) == (
        "[hutch: the command was ended: it ran for 0.2 s]",
        124,
    )
    assert backend.execute("head -c 5M /dev/zero").truncated
    assert "null byte" in backend.execute("echo \0").output
    too_long = backend.execute("#" * (20 << 20))
    assert too_long.exit_code == 126, too_long.output[:200]


def test_text_that_grows_when_it_is_escaped_is_edited_and_read(box):
    backend = HutchSandbox(box)
    backend.write("/tmp/text", "old")
    assert backend.edit("/tmp/text", "old", "я" * 24_000).error is None
    assert box.files.read("/tmp/text") == "я" * 24_000
    backend.write("/tmp/text", "я" * 240_000)
    assert backend.read("/tmp/text").file_data["content"] == "я" * 240_000


def test_going_back_and_forth_in_the_graph_takes_files_and_variables_along(bare_box):
    box = bare_box
    example = runpy.run_path(str(EXAMPLE))
    look = "n, os.listdir('/tmp')"
    model = example["scripted_model"](
        "import os; n = 1; os.mkdir('/tmp/one')",
        "n = 2; os.rename('/tmp/one', '/tmp/two')",
        *[look] * 3,
    )
    agent = example["build_agent"](model, HutchPythonTool(box))

    def ask(config):
        return agent.invoke({"messages": [("user", "Go on.")]}, config)["messages"][-2].content

    ask(THREAD)
    first = agent.get_state(THREAD).config
    ask(THREAD)
    second = agent.get_state(THREAD).config
    assert ask(first) == "(1, ['one'])"
    assert ask(second) == "(2, ['two'])"
    assert "NameError" in ask({"configurable": {"thread_id": "another"}})


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "Load the prices: [3, 5, 8] ['reports']",
        "Tidy up: [] []",
        "Look again, from the earlier checkpoint: [3, 5, 8] ['reports']",
    ]
