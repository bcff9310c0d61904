"""An agent of the OpenAI Agents SDK edits a file in hutch, waits for approval, and resumes.

The model is scripted, so this needs no key and no network.

pip install "hutchbox[openai-agents]"
python examples/openai_agents_resume.py
"""

import asyncio
import tempfile
from pathlib import Path

from agents import RunConfig, Runner, RunState, function_tool
from agents.items import ToolCallOutputItem
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

from hutchbox.openai_agents import HutchSandboxClient

REPLIES = [
    function_call("exec_command", {"cmd": "sed -i 's/6 + 7/6 * 7/' answer.py"}, call_id="1"),
    function_call("ask_to_run", {}, call_id="2"),
    function_call("exec_command", {"cmd": "python3 answer.py"}, call_id="3"),
    assistant_message("I fixed answer.py."),
]


@function_tool(needs_approval=True)
def ask_to_run() -> str:
    """Asks a person whether the program may run."""
    return "Go ahead."


async def main(snapshots: Path) -> None:
    agent = SandboxAgent(
        name="coder",
        model=ScriptedModel([[reply] for reply in REPLIES]),
        tools=[ask_to_run],
        default_manifest=Manifest(entries={"answer.py": File(content=b"print(6 + 7)\n")}),
    )
    sandbox = SandboxRunConfig(
        client=HutchSandboxClient(disk="100M"), snapshot=LocalSnapshotSpec(base_path=snapshots)
    )
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)

    paused = await Runner.run(agent, "Fix answer.py.", run_config=config)
    stored = paused.to_state().to_string()  # The sandbox has ended. Any process can go on.

    state = await RunState.from_string(agent, stored)
    state.approve(state.get_interruptions()[0])
    result = await Runner.run(agent, state, run_config=config)
    print([it.output for it in result.new_items if isinstance(it, ToolCallOutputItem)][-1])
    print(result.final_output)


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(Path(folder)))
