"""The example backend holds its conversations while its workers are killed."""

import base64
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import host
from harness import PATIENCE_SECONDS
from hutchbox import Sandbox

CHECKOUT = Path(__file__).resolve().parents[2]
SALES = b"region,units\nnorth,3\nsouth,5\n"


class Worker:
    """It has a port of its own, so that the test chooses who gets each request."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/conversations"
        self.start()

    def start(self):
        fd = self.listener.fileno()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "chat_backend:app", "--fd", str(fd)],
            env={**os.environ, "PYTHONPATH": f"{CHECKOUT}/python:{CHECKOUT}/examples"},
            pass_fds=[fd],
            start_new_session=True,
        )

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def call(self, method, path, **how):
        url = f"{self.url}/{path}"
        return httpx.request(method, url, timeout=PATIENCE_SECONDS, trust_env=False, **how)

    def cell(self, conversation, code):
        reply = self.call("POST", f"{conversation}/cells", json={"code": code})
        cell = reply.raise_for_status().json()
        assert cell["error"] is None
        return cell


@pytest.fixture
def workers(sdk, binary, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(binary.parent), prepend=":")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    pair = [Worker(), Worker()]
    yield pair
    for worker in pair:
        worker.kill()
        worker.listener.close()
    for info in Sandbox.list():  # The network namespace is this run's, and so are its sandboxes.
        if (info["name"] or "").startswith("chat-"):
            Sandbox.connect(info["id"], quiet=True).close()


def test_conversations_outlast_either_worker(workers):
    first, second = workers
    with ThreadPoolExecutor() as threads:
        # Both may try to start the sandbox, and they must end up in the same one.
        count = "turns = globals().get('turns', 0) + 1; turns"
        cells = threads.map(lambda worker: worker.cell("ann", count), workers)
        assert sorted(cell["text"] for cell in cells) == ["1", "2"]
        first.call("PUT", "ann/files/sales.csv", content=SALES).raise_for_status()
        second.cell("ann", "import pandas, time; sales = pandas.read_csv('sales.csv')")
        first.cell("bob", "turns = 'bob'")
        assert second.call("GET", "bob/files/sales.csv").status_code == 404

        for turn, (victim, other) in enumerate([(first, second), (second, first)], 3):
            code = f"turns += 1; open('began{turn}', 'w').close(); time.sleep(999)"
            lost = threads.submit(victim.cell, "ann", code)
            began = f"ann/files/began{turn}"
            assert host.eventually(lambda: other.call("GET", began).is_success)  # noqa: B023
            victim.kill()
            assert isinstance(lost.exception(), httpx.TransportError)
            assert other.cell("ann", "turns, int(sales.units.sum())")["text"] == f"({turn}, 8)"
            victim.start()
            [chart] = victim.cell("ann", "sales.plot.bar(x='region');")["charts"]
            assert base64.b64decode(chart).startswith(b"\x89PNG")
            assert victim.cell("bob", "turns")["text"] == "'bob'"
            assert victim.call("GET", "ann/files/sales.csv").content == SALES

    Sandbox.connect("chat-ann").close()  # As its idle timeout would.
    assert first.cell("ann", "'turns' in dir()")["text"] == "False"
    assert second.call("GET", "ann/files/sales.csv").content == SALES
    second.call("DELETE", "ann").raise_for_status()
    assert first.call("GET", "ann/files/sales.csv").status_code == 404
