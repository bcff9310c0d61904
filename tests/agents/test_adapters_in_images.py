"""The frameworks' adapters, each on a sandbox in an image."""

import asyncio
import io
from pathlib import Path

import pytest
from agents.sandbox import Group, LocalSnapshotSpec, Manifest, User, errors
from agents.sandbox.entries import File
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock

from hutchbox.autogen import HutchCodeExecutor
from hutchbox.langchain import HutchPythonTool, HutchSandbox
from hutchbox.openai_agents import HutchSandboxClient
from hutchbox.smolagents import HutchExecutor

pytestmark = [pytest.mark.slow, pytest.mark.root]

UID = "import os; print(os.getuid())"


@pytest.fixture(autouse=True)
def _store(sdk, contained, monkeypatch):
    monkeypatch.setenv(*contained.wrapper[1].split("=", 1))


def test_langchain_runs_cells_and_file_tools_in_the_image(debian):
    with HutchSandbox(image=debian, quiet=True) as backend:
        assert backend.write("/app/note", "written\n").error is None
        assert backend.edit("/app/note", "written", "edited").error is None
        assert backend.execute("id -un; cat /app/note").output == "root\nedited\n"
        assert HutchPythonTool(backend.box).invoke({"code": UID}).strip() == "0"


def test_autogen_saves_to_its_work_folder_from_the_image(debian, tmp_path):
    async def run():
        async with HutchCodeExecutor(image=debian, work_dir=tmp_path, quiet=True) as executor:
            blocks = [CodeBlock(UID, "python"), CodeBlock("id -un >who", "bash")]
            return await executor.execute_code_blocks(blocks, CancellationToken())

    assert asyncio.run(run()).output == "0\n"
    assert (tmp_path / "who").read_text() == "root\n"


def test_smolagents_runs_code_in_the_image(debian):
    with HutchExecutor(image=debian, quiet=True) as executor:
        assert executor("import os; os.getuid()").output == "0"


def test_openai_agents_has_its_users_and_groups_and_resumes_with_them(debian, tmp_path):
    ann = User(name="ann")
    team = Group(name="team", users=[ann])
    manifest = Manifest(users=[ann], groups=[team], entries={"a": File(content=b"a", group=team)})
    client = HutchSandboxClient(image=debian, quiet=True, detached=False)

    async def check(session):
        said = await session.exec("pwd; id -Gn; stat -c %U:%G a open/mine", user=ann)
        assert said.stdout == b"/workspace\nann team\nroot:team\nann:ann\n", said

    async def run():
        snapshot = LocalSnapshotSpec(base_path=tmp_path)
        async with await client.create(manifest=manifest, snapshot=snapshot) as session:
            assert (await session.exec("mkdir -m 777 open; umask 77; echo >closed")).ok()
            await session.write(Path("open/mine"), io.BytesIO(b"mine"), user=ann)
            assert (await session.read(Path("closed"))).read() == b"\n"
            with pytest.raises(errors.WorkspaceArchiveReadError, match="Permission denied"):
                await session.read(Path("closed"), user="ann")
            await check(session)
        async with await client.resume(session.state) as resumed:
            await check(resumed)

    asyncio.run(run())
