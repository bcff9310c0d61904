"""A helper that starts while the sandbox runs is never a program that the sandbox has written."""

import shutil
from dataclasses import replace

import pytest

from live import Live
from policies import policy

# In place if that is allowed, and else by a rename.
REWRITE = """
    cd /programs; printf '#!/bin/sh\\ntouch "$MARK"\\n' > new; chmod +x new
    cat new > hutch-services || mv new hutch-services
"""
USE_DEPUTIES = """
    chown 7 /tmp; stat -c %u /tmp
    before=$(stat -c %i /bin/busybox); mv /bin /moved; /moved/busybox stat -c %i /moved/busybox
    echo $before
"""


@pytest.fixture
def exposed(contained, busybox):
    """A caller whose copy of both programs lies in a grant, and the options for that."""
    folder, mark = contained.mkdir("programs"), contained.folder / "mark"
    for name in "hutch", "hutch-services", "hutch-relay":
        copy = shutil.copy(contained.binary.with_name(name), folder)
        shutil.chown(copy, contained.caller.uid, contained.caller.gid)
    hutch = replace(contained, binary=folder / "hutch").within("env", f"MARK={mark}")
    yield hutch, ("--image", busybox, "--rw", f"{folder}:/programs")
    assert not mark.exists()
    hutch.outside(folder / "hutch-services")
    assert mark.exists()


def test_the_deputies_of_a_run(exposed):
    hutch, options = exposed
    owner, moved, before = hutch.sh(REWRITE + USE_DEPUTIES, *options).out.split()
    # After a failed rename, mv would have made a copy.
    assert (owner, moved) == ("7", before)


def test_the_deputies_the_engine_and_the_relay_of_a_live_sandbox(contained, exposed):
    hutch, options = exposed
    # The client's own program is about to be replaced.
    box = Live(contained, hutch.call("start", *options, *policy(hutch, "allow := true")).out)
    try:
        assert box.sh(REWRITE).code == 0
        policy(hutch, "allow := true", 'deny if input.argv[0] == "id"')
        assert box.exec("id").messages("the policy denies it")
        assert box.sh(USE_DEPUTIES).out.split()[0] == "7"
        assert contained.call("grant", box.id, "--allow-net", "localhost:9").code == 0
    finally:
        contained.call("stop", box.id)
