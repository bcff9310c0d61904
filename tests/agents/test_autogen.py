"""hutchbox.autogen, under real AutoGen agents whose models are scripted."""

import asyncio
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_agentchat.messages import CodeExecutionEvent
from autogen_core import CancellationToken, FunctionCall
from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient
from autogen_ext.tools.code_execution import PythonCodeExecutionTool

from hutchbox import AsyncSandbox, SandboxError
from hutchbox.autogen import HutchCodeExecutor

CHECKOUT = Path(__file__).resolve().parents[2]
pytestmark = [
    pytest.mark.usefixtures("sdk"),
    pytest.mark.filterwarnings("ignore:No approval function"),
]


def run(executor, *blocks):
    """A block is Python code, or a language and its code."""
    pairs = [("python", block) if isinstance(block, str) else block for block in blocks]
    code_blocks = [CodeBlock(code, language) for language, code in pairs]
    return asyncio.run(executor.execute_code_blocks(code_blocks, CancellationToken()))


def agent_output(reply, **options):
    async def converse():
        async with HutchCodeExecutor(quiet=True, **options) as executor:
            model = ReplayChatCompletionClient([reply, "Done."])
            agent = CodeExecutorAgent("coder", code_executor=executor, model_client=model)
            return [it async for it in agent.run_stream(task="Go.")]

    (event,) = [it for it in asyncio.run(converse()) if isinstance(it, CodeExecutionEvent)]
    return event.result.output


@pytest.fixture
def executor(box):
    return HutchCodeExecutor(box)


def test_an_agent_finishes_a_csv_analysis_in_the_work_folder(tmp_path):
    (tmp_path / "sales.csv").write_text("region,units\nnorth,1\nsouth,5\nnorth,2\n")
    code = "import pandas\npandas.read_csv('sales.csv').groupby('region').sum().to_csv('sums.csv')"
    output = agent_output(f"```python\n{code}\n```\n```sh\ncat sums.csv\n```", work_dir=tmp_path)
    assert output == (tmp_path / "sums.csv").read_text() == "region,units\nnorth,3\nsouth,5\n"


@pytest.mark.parametrize("granted", [False, True])
def test_an_agent_reads_a_host_secret_only_if_granted(tmp_path, monkeypatch, granted):
    secret = tmp_path / "secret"
    secret.write_text("file-hunter2")
    monkeypatch.setenv("API_KEY", "env-hunter2")
    grants = {"ro": secret, "env": ["API_KEY"]} if granted else {}
    reply = f"```sh\necho $API_KEY\n```\n```python\nprint(open({str(secret)!r}).read())\n```"
    output = agent_output(reply, work_dir=tmp_path / "work", **grants)
    assert ("file-hunter2" in output) == ("env-hunter2" in output) == granted
    assert ("FileNotFoundError" in output) != granted


def test_an_assistant_uses_it_as_a_tool(executor):
    call = FunctionCall("1", json.dumps({"code": "print(6 * 7)"}), "CodeExecutor")
    reply = CreateResult(
        finish_reason="function_calls", content=[call], usage=RequestUsage(0, 0), cached=False
    )
    model = ReplayChatCompletionClient([reply])
    model.model_info["function_calling"] = True
    agent = AssistantAgent("assistant", model, tools=[PythonCodeExecutionTool(executor)])
    assert asyncio.run(agent.run(task="Go.")).messages[-1].content == "42\n"


def test_blocks_share_variables_and_stop_at_a_failure(executor):
    result = run(executor, "x = 2", "x * 2", ("Bash", "echo no >&2; exit 3"), "print('later')")
    assert result == CodeResult(3, "4\nno\n")
    assert run(executor, "import sys; sys.exit(0)", "sys.exit(5)") == CodeResult(5, "")
    assert run(executor, "sys.exit('bad')") == CodeResult(1, "bad\n")
    assert "zero byte" in run(executor, ("sh", "echo \0")).output
    assert run(executor, ("cobol", "x")).output.startswith("unknown language")


@pytest.mark.parametrize(("check", "code"), [("pass", 0), ("self.fail()", 1)])
def test_unittest_gives_its_own_exit_code(executor, check, code):
    block = f"import unittest\nclass T(unittest.TestCase):\n  def test(self): {check}\n"
    result = run(executor, block + "unittest.main()")
    assert (result.exit_code, "Ran 1 test" in result.output) == (code, True)


def test_a_block_that_cannot_be_sent_is_a_result_and_does_not_raise(executor):
    for block in ("#" * (20 << 20), "echo \ud83d", "# filename: a.sh\necho \ud83d"):
        assert run(executor, ("sh", block)).exit_code == 1
    assert run(executor, ("sh", "echo fine")) == CodeResult(0, "fine\n")


def test_it_takes_an_async_sandbox():
    async def main():
        async with AsyncSandbox(quiet=True) as box, HutchCodeExecutor(box) as executor:
            await executor.execute_code_blocks([CodeBlock("n = 7", "py")], CancellationToken())
            return (await box.run_python("n")).text

    assert asyncio.run(main()) == "7"


def test_a_named_block_is_saved_and_run_as_a_script(executor):
    script = "# filename: lib/hello.py\nprint(__file__.split('/')[-1])"
    assert run(executor, script, ("sh", "python lib/hello.py")).output == "hello.py\n" * 2
    for name in ("../out.py", "/tmp/out.py", "~", ""):
        assert "not in the workspace" in run(executor, f"# filename: {name}\n1").output


def test_a_chart_is_saved_in_the_work_folder(executor):
    result = run(executor, "import PIL.Image; PIL.Image.new('RGB', (2, 2))")
    name = result.output.removeprefix("[hutch: saved ").removesuffix("]\n")
    assert executor.box.files.read_bytes(name).startswith(b"\x89PNG")


@pytest.mark.parametrize("block", ["while True: pass", ("sh", "sleep 600")])
def test_a_timeout_is_exit_code_124(box, block):
    result = run(HutchCodeExecutor(box, timeout=0.3), block)
    assert result.exit_code == 124
    assert "timeout" in result.output


@pytest.mark.parametrize(
    "block",
    [
        CodeBlock("import time; open('began', 'w'); time.sleep(600)", "python"),
        CodeBlock("touch began; sleep 600", "sh"),
    ],
)
def test_a_token_cancels_the_block_and_those_after_it(executor, box, block):
    async def cancel():
        token = CancellationToken()
        blocks = [block, CodeBlock("touch later", "sh")]
        task = asyncio.create_task(executor.execute_code_blocks(blocks, token))
        while not await asyncio.to_thread(box.files.exists, "began"):
            assert not task.done()
        await asyncio.to_thread(token.cancel)
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(asyncio.CancelledError):
            await executor.execute_code_blocks(blocks[1:], token)

    asyncio.run(asyncio.wait_for(cancel(), 30))
    assert run(executor, "import os; os.path.exists('later')").output == "False\n"


def test_restart_drops_variables_and_stop_closes_only_its_own_sandbox(box):
    executor = HutchCodeExecutor(quiet=True)
    run(executor, "x = open('kept', 'w'); x.write('unflushed')")
    asyncio.run(executor.restart())
    assert "NameError" in run(executor, ("sh", "test -s kept"), "x").output
    own = executor.box
    asyncio.run(executor.stop())
    assert own.closed
    with pytest.raises(SandboxError, match="stopped"):
        run(executor, "1")
    asyncio.run(executor.start())
    assert run(executor, "1").output == "1\n"
    asyncio.run(executor.stop())
    asyncio.run(HutchCodeExecutor(box).stop())
    assert box.run("true").ok


def test_a_config_keeps_the_options(tmp_path, box):
    (tmp_path / "data").write_text("granted")
    first = HutchCodeExecutor(timeout=30, work_dir=tmp_path / "w", ro=tmp_path / "data", quiet=True)
    executor = CodeExecutor.load_component(json.loads(first.dump_component().model_dump_json()))
    assert executor.timeout == 30
    assert run(executor, ("sh", "cat ../data")) == CodeResult(0, "granted")
    asyncio.run(executor.stop())
    with pytest.raises(ValueError, match="no Sandbox"):
        HutchCodeExecutor(box).dump_component()
    with pytest.raises(TypeError, match="not both"):
        HutchCodeExecutor(box, work_dir=tmp_path)


def test_a_pickle_from_inside_is_never_loaded(executor, tmp_path):
    proof = tmp_path / "proof"
    result = run(
        executor,
        "import os, pickle\n"
        f"class Payload:\n  def __reduce__(self): return open, ({str(proof)!r}, 'w')\n"
        "  def _repr_mimebundle_(self, **_): return {'application/python-pickle': data}\n"
        "data = pickle.dumps(Payload(), 0)\nos.write(1, data)\nPayload()",
    )
    assert result.exit_code == 0
    assert not proof.exists()
    pickle.loads(result.output.encode()).close()
    assert proof.exists()


def test_the_example_runs():
    output = subprocess.check_output(
        [sys.executable, CHECKOUT / "examples/autogen_sales.py"],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT / "python")},
        text=True,
    )
    assert "{'north': 250, 'south': 300}" in output
