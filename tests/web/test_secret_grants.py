"""Secrets and rules that come, change and go in a live sandbox, and the relay that holds them."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import host
from api_server import KEY
from lab import API
from live import eventually, started
from sdk import run_script

pytestmark = pytest.mark.network

SECRET = ("--secret", f"KEY@{API}")
ASK = f'curl -s -H "X-Api-Key: $KEY" https://{API}/private/hello'


def test_a_secret_is_granted_replaced_and_revoked(keyed, lab):
    with started(keyed, "--allow-net", API, "--audit=log") as box:
        assert box.sh(ASK).out == "log in"
        assert keyed.call("grant", box.id, *SECRET, env={"KEY": "an-older-key"}).code == 0
        placeholder = box.sh("echo $KEY").out
        assert box.sh(ASK).out == "log in"
        assert keyed.call("grant", box.id, *SECRET).code == 0
        assert box.sh(f"echo $KEY; {ASK}").out.split() == [placeholder, "hello"]
        assert {"kind": "secret", "host": f"KEY@{API}", "expires_in_ms": None} in box.info()[
            "grants"
        ]

        box.sh(f'curl -sN -H "X-Api-Key: $KEY" https://{API}/events/never >/tmp/got 2>&1 &')
        eventually(lambda: "data" in box.sh("cat /tmp/got").stdout)
        revoked = json.loads(keyed.call("revoke", box.id, "--secret=KEY", "--json").out)
        assert revoked["connections"] >= 1
        assert box.sh(ASK).out == "log in"
        keyed.call("revoke", box.id, "--secret=KEY").assert_refused("that name is not granted")
    assert [it["key"] for it in lab.requests()] == [None, "an-older-key", KEY, KEY, placeholder]
    assert KEY not in (keyed.folder / "log").read_text()


@pytest.mark.once
def test_revoking_a_hosts_last_rule_does_not_open_it(keyed):
    def status():
        return box.sh(f"curl -s -o /dev/null -w %{{http_code}} https://{API}/a").stdout

    with started(keyed, *SECRET) as box:
        assert status() == "200"
        keyed.call("grant", box.id, "--allow-http", f"{API}/b")
        assert status() == "403"
        keyed.call("grant", box.id, "--allow-http", f"get {API}/a", "--for=1h")
        assert status() == "200"
        for rule in f"GET {API}/a", f"{API}/b":
            assert keyed.call("revoke", box.id, "--allow-http", rule).code == 0
            assert status() == "403"


def test_cells_get_a_later_secret_and_its_file_stays_hidden(keyed):
    keyed.write("keys/key.txt", KEY)
    code = f"""
        from hutchbox import SandboxError
        ASK = '''import os, urllib.request as it
        it.urlopen("https://{API}/private/hello?key=" + os.environ["KEY"]).status'''
        ASK = ASK.replace("  ", "")
        from_file = {{"name": "KEY", "hosts": ["{API}"], "file": "keys/key.txt"}}
        with Sandbox(quiet=True) as box:
            box.run_python("1")
            box.grant(secret="KEY@{API}")
            print(box.run_python(ASK).text)
            box.grant(secret=from_file)
            box.grant(ro="keys")
            print(box.run(["cat", os.path.abspath("keys/key.txt")]).ok, box.run_python(ASK).text)
            box.revoke(secret="KEY")
            print(box.run_python(ASK).error.name)
        with Sandbox(ro="keys") as box:
            try:
                box.grant(secret=from_file)
            except SandboxError as error:
                print("lies in the grant" in str(error))
        for fork in False, True:
            with Pool(size=1, fork=fork, secret="KEY@{API}") as pool, pool.sandbox() as box:
                print(box.run_python(ASK).text)
    """
    assert run_script(keyed, code).out.replace("\n", " ") == "200 False 200 URLError True 200 200"


def relay_of(pid):
    [relay] = (it for it in host.descendants(pid) if name_of(it) == "hutch-relay\n")
    return Path(f"/proc/{relay}")


def name_of(pid):
    return Path(f"/proc/{pid}/comm").read_text()


def test_the_relay_is_confined(keyed):
    with keyed.running("echo ready; read _", *SECRET) as process:
        relay = relay_of(process.pid)
        status = dict(line.split(":\t", 1) for line in (relay / "status").read_text().splitlines())
        assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
        assert int(status["CapPrm"], 16) == 0
        assert (relay / "environ").read_bytes() == b""
        assert re.search(r"Max data size +2147483648", (relay / "limits").read_text())
        assert KEY not in (relay / "cmdline").read_text()
        if keyed.caller.uid:
            assert keyed.attempt_outside(f"open('{relay}/mem')") == "EACCES"


@pytest.mark.once
@pytest.mark.skipif("/debug/" in os.environ.get("HUTCH", ""), reason="needs a release build")
def test_the_relay_has_a_random_load_address(keyed):
    def address():
        with keyed.running("echo ready; read _", *SECRET) as process:
            maps = (relay_of(process.pid) / "maps").read_text().splitlines()
            return next(it for it in maps if it.endswith("hutch-relay")).split("-")[0]

    assert address() != address()


@pytest.mark.once
def test_a_relay_that_the_sandbox_could_have_changed_gets_no_secret(keyed):
    folder = shutil.copytree(keyed.binary.parent, keyed.folder / "bin")
    own = replace(keyed, binary=folder / "hutch")
    for is_changed in False, True:
        with started(own, "--rw", keyed.mkdir("any")) as box:
            if is_changed:
                with (folder / "hutch-relay").open("ab") as relay:
                    relay.write(b"more")
            granted = own.call("grant", box.id, *SECRET)
            assert bool(granted.messages("has changed")) == is_changed
            assert (box.sh(ASK).stdout == "hello") != is_changed
