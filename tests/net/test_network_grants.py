"""Hosts that are granted and revoked while code runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PYTHON
from lab import ALLOWED, CURL, ENDLESS_URL, HELLO_URL, OTHER, told
from live import eventually, started
from sdk import run_script

pytestmark = pytest.mark.network

WATCH = f"""
import time, urllib.request
seen = None
while True:
    try:
        now = urllib.request.urlopen({HELLO_URL!r}, timeout=30).read().decode().strip()
    except Exception:
        now = "refused"
    if now != seen:
        print(seen := now, file=open("/tmp/seen", "a"), flush=True)
    time.sleep(0.02)
"""


def change(box, verb, *options):
    return box.hutch.call(verb, box.id, *options)


def test_running_loop_sees_a_host_come_and_go(online):
    with started(online) as box:
        box.sh(f'touch /tmp/seen; {PYTHON} -c "$CODE" >/dev/null 2>&1 &', "--env", f"CODE={WATCH}")

        def has_seen(*states):
            eventually(lambda: tuple(box.exec("cat", "/tmp/seen").out.split()) == states)

        has_seen("refused")
        assert change(box, "grant", "--allow-net", ALLOWED).code == 0
        has_seen("refused", "hello")
        assert change(box, "revoke", "--host", ALLOWED).code == 0
        has_seen("refused", "hello", "refused")
        change(box, "grant", "--allow-net", ALLOWED, "--for", "1h")
        has_seen("refused", "hello", "refused", "hello")
        change(box, "grant", "--allow-net", ALLOWED, "--for", "100ms")
        has_seen("refused", "hello", "refused", "hello", "refused")
        assert box.info()["grants"] == []


@pytest.mark.parametrize("end", ["revoke", "expiry"])
def test_running_download_does_not_outlive_its_grant(online, lab, end):
    with ThreadPoolExecutor() as pool, started(online, "--allow-net", ALLOWED) as box:
        download = pool.submit(box.exec, *CURL, "--output", "/dev/null", ENDLESS_URL)
        eventually(lambda: lab.seen("request"))
        assert not download.done()
        if end == "revoke":
            assert json.loads(change(box, "revoke", "--json", "--host", ALLOWED).out)["connections"]
        else:
            change(box, "grant", "--allow-net", ALLOWED, "--for", "100ms")
        assert download.result().code not in (0, 125)
        eventually(lambda: lab.seen("cut"))
        assert told(box.exec(*CURL, HELLO_URL), f"--allow-net {ALLOWED}")


def test_revoke_leaves_other_rules_and_says_when_one_still_covers_the_name(online):
    with started(online, "--allow-net", ALLOWED, "--allow-net", "*.test") as box:
        assert [grant["host"] for grant in box.info()["grants"]] == [ALLOWED, "*.test"]
        assert change(box, "revoke", "--host", ALLOWED).messages("*.test is still allowed")
        assert box.exec(*CURL, HELLO_URL).out == "hello"
        change(box, "revoke", "--host", OTHER).assert_refused("not granted")


def test_sdk_grants_revokes_and_warns_of_a_refusal(online):
    script = f"""
        import warnings
        from hutchbox import Sandbox

        fetch = "import urllib.request as r; r.urlopen({HELLO_URL!r}).read().strip()"
        with warnings.catch_warnings(record=True) as caught, Sandbox(python={PYTHON!r}) as box:
            box.grant(allow_net={ALLOWED!r}, seconds=3600)
            print(box.run_python(fetch).text)
            box.revoke(host={ALLOWED!r})
            print(box.run_python(fetch).error.name)
        print("--allow-net {ALLOWED}" in str(caught[-1].message))
    """
    assert run_script(online, script).out.split() == ["b'hello'", "URLError", "True"]
