"""Writes a test's policy, and waits for a request that it holds."""

import json
from pathlib import Path
from typing import Any

from harness import Hutch
from live import Live, eventually

ANY_GRANT = 'allow if input.action == "grant"'


def policy(hutch: Hutch, *rules: str, name: str = "policy.rego") -> tuple[str, Path]:
    return "--policy", hutch.write(name, "\n".join(["package agent.sandbox", *rules, ""]))


def pending(box: Live) -> Any:
    return json.loads(box.hutch.call("pending", "--json", box.id).out)


def held(box: Live) -> Any:
    eventually(lambda: pending(box))
    [request] = pending(box)
    return request
