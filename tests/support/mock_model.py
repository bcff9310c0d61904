"""A scripted model on loopback, with Anthropic's Messages and OpenAI's Responses.

A prompt with `RUN{command}` gets a call of the agent's shell tool, and any other gets "done".
"""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from api_server import event


def message_events(call):
    if call:
        block = {"type": "tool_use", "id": f"toolu_{call[0]}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": call[1]})}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "done"}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{id(block)}", "type": "message", "role": "assistant", "model": "mock"}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    return {
        "message_start": {"message": {**message, "content": [], "usage": usage}},
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": stop, "usage": usage},
        "message_stop": {},
    }


def response_events(call):
    if call:
        arguments = json.dumps({"cmd": call[1], "yield_time_ms": 30000})
        item = {"type": "function_call", "name": "exec_command", "arguments": arguments}
        item["call_id"] = f"call_{call[0]}"
    else:
        text = {"type": "output_text", "text": "done"}
        item = {"type": "message", "role": "assistant", "content": [text]}
    return {
        "response.created": {"response": {"id": "r"}},
        "response.output_item.done": {"item": item},
        "response.completed": {"response": {"id": "r"}},
    }


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        key = self.headers["X-Api-Key"] or self.headers.get("Authorization", "").split()[-1]
        self.server.seen.append((key, body))
        commands = list(dict.fromkeys(re.findall(r"RUN\{(.*?)\}", body)))
        is_due = commands and not re.search(f'"(toolu|call)_{len(commands)}"', body)
        call = is_due and (len(commands), json.loads(f'"{commands[-1]}"'))
        events = message_events(call) if "/messages" in self.path else response_events(call)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for name, fields in events.items():
            self.wfile.write(event({"type": name, **fields}, name).encode())

    def do_GET(self):
        # Codex then goes without a WebSocket.
        self.protocol_version = "HTTP/1.1"
        self.send_error(426)

    def log_message(self, *_):
        pass


@contextmanager
def mock_model():
    """Gives the server, whose `seen` has the key and the body of each request."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
