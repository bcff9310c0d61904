"""The providers' Python clients stream with a secret, and a WebSocket is carried and scrubbed."""

import sys
import textwrap

import pytest

from api_server import KEY
from lab import API

pytestmark = [pytest.mark.network, pytest.mark.root]

# The model only ends its answer once the first part has arrived.
STREAMS = f"""
import anthropic, openai, urllib.request
def show(parts):
    print(next(parts), end="")
    urllib.request.urlopen("https://{API}/go/model")
    print(*parts)
asked = dict(model="m", messages=[dict(role="user", content="Hi")], max_tokens=9)
chunks = openai.OpenAI(base_url="https://{API}/v1").chat.completions.create(stream=True, **asked)
show(it.choices[0].delta.content for it in chunks)
with anthropic.Anthropic(base_url="https://{API}").messages.stream(**asked) as stream:
    show(stream.text_stream)
"""


def test_the_clients_of_openai_and_anthropic_stream(keyed, lab):
    names = "OPENAI_API_KEY", "ANTHROPIC_API_KEY"
    options = [f"--secret={it}@{API}" for it in names]
    result = keyed.run(*options, sys.executable, "-c", STREAMS, env=dict.fromkeys(names, KEY))
    assert result.out == "hello\nhello"
    assert [it["key"] for it in lab.requests()] == [KEY, None, KEY, None]


def test_a_websocket_logs_in_and_is_scrubbed(keyed, lab):
    code = textwrap.dedent(f"""
        import os, websockets.sync.client as it
        key = os.environ["KEY"]
        with it.connect("wss://{API}/socket", additional_headers={{"X-Api-Key": key}}) as socket:
            for word in "one", "two":
                socket.send(word)
                print(socket.recv().replace(key, "-placeholder"))
    """)
    result = keyed.run(f"--secret=KEY@{API}", sys.executable, "-c", code)
    assert result.out == "one-placeholder\ntwo-placeholder"
    assert [it["key"] for it in lab.requests()] == [KEY]
