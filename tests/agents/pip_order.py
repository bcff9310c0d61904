"""A module on the user's PYTHONPATH, and wheels for pip: one with the same name, and one more."""

from wheels import INSTALL as FROM_WHEELS
from wheels import add_wheel

INSTALL = f"pip {FROM_WHEELS} both added"
CHECK = "import both, added; print(both.version, added.version)"
EXPECTED = "mine 1"


def prepare(hutch):
    """The grants, with the user's module in /mine."""
    add_wheel(hutch, "both", 1)
    wheels = add_wheel(hutch, "added", 1).parent
    mine = hutch.write("mine/both.py", "version = 'mine'").parent
    return [f"{wheels}:/wheels", f"{mine}:/mine"]
