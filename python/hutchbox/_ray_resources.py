"""Turns a sandbox's limits into a request to Ray, and tells how many such fit a cluster."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ._errors import SandboxError
from ._job import SIZE

Resources = Mapping[str, float]

# hutch's own default. The driver can't ask hutch for it, as it may be unable to run a sandbox.
_DEFAULT_MEMORY = "2G"


def request_for(options: Mapping[str, object], custom: Resources) -> dict[str, float]:
    if custom.keys() & {"CPU", "GPU", "memory"}:
        raise ValueError("resources= is for custom resources; set cpus= and memory= instead")
    request = {"CPU": _cpus(options.get("cpus")), "memory": _bytes(options.get("memory")), **custom}
    return {name: amount for name, amount in request.items() if amount}


def room(request: Resources, nodes: Sequence[Resources]) -> int:
    # Rounded first, because 1 / 0.1 must be ten workers and 0.3 / 0.1 three.
    return sum(
        min(math.floor(round(node.get(name, 0) / amount, 6)) for name, amount in request.items())
        for node in nodes
    )


def no_room(request: Resources, nodes: Sequence[Resources]) -> str:
    offers = sorted({describe({name: node.get(name, 0) for name in request}) for node in nodes})
    return (
        f"a worker needs {describe(request)}, and no node has that (they have "
        f"{'; '.join(offers[:5]) or 'nothing'}); lower cpus= or memory=, add a node, "
        "or pass autoscale=True to wait for one"
    )


def describe(resources: Resources) -> str:
    return " and ".join(
        f"{amount / (1 << 20):.0f}M of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _cpus(limit: object) -> float:
    if limit is None or limit == "none":
        return 1
    try:
        cpus = float(str(limit))
    except ValueError:
        cpus = math.nan
    if not 0.01 <= cpus < math.inf:
        raise SandboxError(f"cpus={limit!r} is not a number from 0.01 up", "invalid_input")
    return cpus if cpus < 1 else math.ceil(cpus)  # Ray takes fractions only below one.


def _bytes(limit: object) -> int:
    if limit == "none":
        return 0
    text = f"{limit}b" if isinstance(limit, int) else str(limit or _DEFAULT_MEMORY)
    if not (size := SIZE.fullmatch(text.strip())):
        raise SandboxError(
            f"memory={limit!r} is not a size; write a number and a unit, such as 512M",
            "invalid_input",
        )
    return int(float(size[1]) * 1024 ** "bkmgt".index((size[2] or "b").lower()))
