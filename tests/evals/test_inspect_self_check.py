"""Inspect AI's own checks of a sandbox type, every one of them."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from hutchbox.inspect_ai import HutchSandboxEnvironment

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def sandbox_env(debian, tmp_path_factory):
    """The checks of permissions need a default user who is not root."""
    dockerfile = tmp_path_factory.mktemp("task") / "Dockerfile"
    dockerfile.write_text(f"FROM {debian}\nRUN useradd -m app\nUSER app\nWORKDIR /home/app\n")
    environments = await HutchSandboxEnvironment.sample_init("check", str(dockerfile), {})
    yield environments["default"]
    await HutchSandboxEnvironment.sample_cleanup("check", None, environments, False)
