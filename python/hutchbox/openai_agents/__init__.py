"""A sandbox client for the OpenAI Agents SDK.

config = RunConfig(sandbox=SandboxRunConfig(client=HutchSandboxClient(ro="data")))
result = await Runner.run(SandboxAgent(name="coder"), "Go.", run_config=config)
"""

try:
    from ._client import HutchSandboxClient, HutchSandboxClientOptions
    from ._state import HutchSandboxSessionState
except ModuleNotFoundError as error:
    raise ImportError(
        'hutchbox.openai_agents needs: pip install "hutchbox[openai-agents]"'
    ) from error

__all__ = ["HutchSandboxClient", "HutchSandboxClientOptions", "HutchSandboxSessionState"]
