"""Gives each fork of a template its own random numbers.

A generator that was given a seed must keep its sequence, and nothing in it shows whether it was. So
a template imports this first, and it notes which ones take their seed from the system.
"""

import os
import sys

from . import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

TWISTER_WORDS = 624
# How far a twister that has been used is followed from its seed.
MOST_TWISTS = 2000

# Weak references to Python's generators by their ids, and the seeds that numpy has drawn.
unseeded: "dict[int, Any]" = {}
drawn: "set[int]" = set()
originals: "list[tuple[object, str, object]]" = []


def replace(owner: object, name: str, new: object) -> None:
    originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, new)


def watch_python(random: "Any") -> None:
    plain_seed, plain_setstate = random.Random.seed, random.Random.setstate

    def seed(self: object, a: object = None, *more: object, **named: object) -> None:
        plain_seed(self, a, *more, **named)
        unseeded.pop(id(self), None)
        if a is None:
            unseeded[id(self)] = kernel.load("_weakref").ref(self)

    def setstate(self: object, state: object) -> None:
        plain_setstate(self, state)
        unseeded.pop(id(self), None)

    replace(random.Random, "seed", seed)
    replace(random.Random, "setstate", setstate)


def watch_numpy(module: "Any") -> None:
    plain = module.randbits

    def randbits(count: int) -> int:
        drawn.add(seed := int(plain(count)))
        return seed

    replace(module, "randbits", randbits)


def is_unseeded(source: "Any") -> bool:
    """A copy or a jump also draws a seed, and is then given another generator's state."""
    entropy = getattr(source._seed_seq, "entropy", None)
    if type(entropy) is not int or entropy not in drawn:
        return False
    state, fresh = source.state["state"], type(source)(source._seed_seq)
    part = next(it for it in ("inc", "key", "state") if it in state)
    for _ in range(MOST_TWISTS):
        if sys.modules["numpy"].array_equal(state[part], fresh.state["state"][part]):
            return True
        fresh.random_raw(TWISTER_WORDS)
    return False


def numpy_reseeders(numpy: "Any") -> "Iterator[Callable[[], object]]":
    instances, memmove = kernel.part("holdings").instances, kernel.load("ctypes").memmove
    sources = instances("numpy.random", "BitGenerator")
    sources = [it for it in sources if type(it).__module__.startswith("numpy.") and is_unseeded(it)]
    sources = {*sources, numpy.mtrand._rand._bit_generator}
    for legacy in instances("numpy.random", "RandomState"):
        if (source := legacy._bit_generator) in sources and isinstance(source, numpy.MT19937):
            sources.remove(source)
            legacy.seed()  # This also drops what it has drawn ahead.
            # Its own way copies 150 pages, which is a twentieth of a small job.
            key, size = source.ctypes.state, 4 * TWISTER_WORDS
            yield lambda key=key, size=size: memmove(key, os.urandom(size), size)  # type: ignore[misc]
    yield from (source.__init__ for source in sources)


def reseeders() -> "list[Callable[[], object]]":
    """Ends the watch. `random`'s own reseeds at a fork, and OpenSSL and `tempfile` at a new pid."""
    for name in WATCHES:
        kernel.running().imports.actions.pop(name)
    for original in originals:
        setattr(*original)
    alive = [it for it in (ref() for ref in unseeded.values()) if it is not None]
    found = [sys.modules["random"].Random.seed.__get__(it) for it in alive]
    if numpy := sys.modules.get("numpy.random"):
        found += numpy_reseeders(numpy)
    if torch := sys.modules.get("torch"):
        found.append(torch.default_generator.seed)
    return found


WATCHES = {"random": watch_python, "numpy.random.bit_generator": watch_numpy}
kernel.running().imports.actions.update(WATCHES)
for name in WATCHES.keys() & sys.modules.keys():
    WATCHES[name](sys.modules[name])
