"""A host that gives a secret back gives the sandbox its placeholder, and nothing is held up."""

import base64
import hashlib
from urllib.parse import quote

import pytest

from api_server import KEY, MEGABYTE
from lab import API, CURL, told

pytestmark = [pytest.mark.network, pytest.mark.once]

SECRET = ("--secret", f"KEY@{API}")
GET = " ".join(CURL) + ' --compressed -H "X-Api-Key: $KEY"'


@pytest.mark.parametrize("how", ["plain", "gzip", "deflate", "split", "split-gzip", "closed"])
def test_an_echo_is_scrubbed(keyed, how):
    script = f"{GET} https://{API}/echo/{how}"
    assert keyed.outside("sh", "-c", script).out == f"<{KEY}>"
    result = keyed.sh(f"echo $KEY; {script}", *SECRET)
    placeholder, echo = result.out.split()
    assert echo == f"<{placeholder}>" != f"<{KEY}>"
    assert told(result, "held the secret KEY")


def test_headers_a_query_and_a_login_are_scrubbed(keyed):
    script = f"""{GET} -i https://{API}/echo/head
        curl -s --user "me:$KEY" "https://{API}/echo/request?key=$KEY" """
    forms = KEY, quote(KEY, safe=""), base64.b64encode(f"me:{KEY}".encode()).decode()[4:-4]
    outside, inside = keyed.outside("sh", "-c", script).out, keyed.sh(script, *SECRET).out
    assert [it in outside for it in forms[::2]] == [True, True]
    assert "Location: /?key=sk-hutch" in inside
    assert [it for it in forms if it in inside] == []


def test_a_reply_that_cannot_be_read_is_dropped(keyed):
    result = keyed.sh(f'curl -si -H "X-Api-Key: $KEY" https://{API}/echo/br', *SECRET)
    assert result.out.startswith("HTTP/1.1 502")
    assert told(result, "neither gzip nor deflate")


def test_a_reply_that_was_cut_does_not_look_whole(keyed):
    assert keyed.run(*SECRET, *CURL, f"https://{API}/cut").code in (18, 56)


def test_a_download_arrives_unchanged_and_counts_as_traffic(keyed):
    script = f"{GET} https://{API}/quiet/8 | sha256sum"
    assert keyed.sh(script, *SECRET).out[:64] == hashlib.sha256(MEGABYTE * 8).hexdigest()
    assert told(keyed.sh(script, *SECRET, "--max-net-bytes=4M"), "--max-net-bytes 4M")


@pytest.mark.slow
def test_a_reply_that_swells_is_passed_on_as_it_is_unpacked(keyed):
    assert keyed.sh(f"{GET} https://{API}/bomb | wc -c", *SECRET).out == str(200 << 20)


def test_an_event_arrives_before_the_next_is_sent(keyed):
    code = f"""
        from urllib.request import urlopen
        events = urlopen("https://{API}/events/one")
        print(events.readline() + events.readline())
        urlopen("https://{API}/go/one")
        print(events.read())
    """
    assert keyed.python(code, *SECRET).out == r"b'data: task-1 sk-\n\n'" "\n" r"b'data: done\n\n'"
