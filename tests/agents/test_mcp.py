"""`hutch mcp`, through the official client, and as a bare process where its streams matter."""

import asyncio
import base64
import functools
import json
import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pip_order
import pytest
from mcp import Client, MCPError, StdioServerParameters

import host
from harness import PATIENCE_SECONDS, PYTHON

pytestmark = pytest.mark.once

CHECKOUT = Path(__file__).resolve().parents[2]
STUBBORN = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)"


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), PATIENCE_SECONDS))

    return run


class Tools:
    def __init__(self, client):
        self.client = client

    async def ok(self, tool, **arguments):
        return await self._text(tool, arguments, is_error=False)

    async def error(self, tool, **arguments):
        return await self._text(tool, arguments, is_error=True)

    async def _text(self, tool, arguments, is_error):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error == is_error, result
        return result.content[0].text.strip()

    async def cancel_once_started(self, tool, **arguments):
        """The call must make the file `started`."""
        call = asyncio.create_task(self.client.call_tool(tool, {**arguments, "timeout": 600}))
        await self.ok("run_command", command="until rm started; do sleep 0.02; done")
        assert not call.done()
        call.cancel()
        await asyncio.wait([call])


@asynccontextmanager
async def served(hutch, *options, python=PYTHON, mode="auto"):
    args = ["mcp", "--python", python, *map(str, options)]
    server = StdioServerParameters(command=str(hutch.binary), args=args, cwd=hutch.folder)
    async with Client(server, mode=mode) as client:
        yield Tools(client)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@in_loop
async def test_the_client_lists_and_calls_every_tool(hutch, mode):
    async with served(hutch, mode=mode) as tools:
        listed = (await tools.client.list_tools()).tools
        steps = [
            ("write_file", {"path": "a/b.txt", "content": "é\n2\n3\n"}, "/home/user/a/b.txt"),
            ("read_file", {"path": "a/b.txt", "offset": 2, "limit": 1}, r"^2\n.*offset=3"),
            ("list_files", {"depth": 2}, r"^a/\na/b.txt \(7 bytes\)$"),
            ("run_python", {"code": "x = [1]; print('out'); 6 * 7"}, "^out\n42$"),
            ("snapshot", {}, "^Snapshot 1 "),
            ("run_python", {"code": "x.append(2); x"}, r"^\[1, 2\]$"),
            ("run_command", {"command": "head -1 a/b.txt; rm -r a"}, "^é$"),
            ("rollback", {"snapshot": 1}, "snapshot 1"),
            ("run_python", {"code": "x, open('a/b.txt').read(1)"}, r"^\(\[1\], 'é'\)$"),
            ("forget_snapshot", {"snapshot": 1}, "forgotten"),
        ]
        for tool, arguments, expected in steps:
            assert re.search(expected, await tools.ok(tool, **arguments)), tool
        assert {tool.name for tool in listed} == {tool for tool, *_ in steps}
        read_only = {tool.name for tool in listed if tool.annotations.read_only_hint}
        assert read_only == {"read_file", "list_files"}
        assert "no snapshot 1" in await tools.error("rollback", snapshot=1)


@in_loop
async def test_charts_and_image_files_come_back_as_png(hutch):
    async with served(hutch, python=sys.executable) as tools:
        code = "import matplotlib.pyplot as plt; plt.plot([1, 3]); plt.savefig('chart.png')"
        for call in [("run_python", {"code": code}), ("read_file", {"path": "chart.png"})]:
            image = (await tools.client.call_tool(*call)).content[-1]
            assert image.mime_type == "image/png"
            data = base64.b64decode(image.data)
            assert (data[:4], data[-8:-4]) == (b"\x89PNG", b"IEND")


@in_loop
async def test_a_cancelled_call_ends_and_the_next_one_works(hutch):
    async with served(hutch) as tools:
        start = "open('started', 'w').close()"
        await tools.cancel_once_started("run_python", code=f"x = 5; {start}\nwhile True: pass")
        assert await tools.ok("run_python", code="x") == "5"

        await tools.cancel_once_started("run_python", code=f"{STUBBORN}; {start}; time.sleep(600)")
        assert "variables are lost" in await tools.ok("run_python", code="1")

        line = "setsid sleep 600 & echo $! > pid; touch started; wait"
        await tools.cancel_once_started("run_command", command=line)
        await tools.ok("run_command", command="while kill -0 $(cat pid); do sleep 0.02; done")


@in_loop
async def test_a_timeout_ends_the_call_and_keeps_its_output(hutch):
    async with served(hutch, "--call-timeout", "30s") as tools:
        said = await tools.error("run_python", code="x = 1; print('a')\nwhile 1: pass", timeout=3)
        assert said.startswith("a\n")
        assert "timeout of 3 s; variables are kept" in said
        assert await tools.ok("run_python", code="x") == "1"
        assert "timeout" in await tools.error("run_command", command="sleep 600", timeout=0.2)
        assert "at most 30" in await tools.error("run_command", command="true", timeout=31)


@in_loop
async def test_a_snapshot_outlives_its_interpreter(hutch):
    async with served(hutch) as tools:
        await tools.ok("run_python", code="x = 1")
        await tools.ok("snapshot")
        for ending in [f"{STUBBORN}; time.sleep(600)", "import os; os._exit(3)"] * 2:
            assert "variables are lost" in await tools.error("run_python", code=ending, timeout=2)
            assert "NameError" in await tools.error("run_python", code="x")
            await tools.ok("rollback", snapshot=1)
            assert await tools.ok("run_python", code="x") == "1"


@in_loop
async def test_files_alone_can_be_saved_while_a_command_runs(hutch):
    async with served(hutch) as tools:
        await tools.ok("run_python", code="x = 1")
        await tools.ok("run_command", command="sleep 600 &")
        assert "sleep" in await tools.error("snapshot")
        number = int((await tools.ok("snapshot", variables=False)).split()[1])
        await tools.ok("run_python", code="x = 2; open('new', 'w').close()")
        await tools.ok("rollback", snapshot=number)
        assert await tools.ok("run_python", code="import os; x, os.listdir()") == "(2, [])"


@in_loop
async def test_faults_and_bad_arguments_are_tool_errors(hutch):
    async with served(hutch) as tools:
        await tools.ok("run_command", command="mkfifo pipe; head -c 9 /dev/zero > zeros")
        await tools.ok("run_command", command=r"printf 'a\ncaf\351\n' > latin")
        await tools.ok("write_file", path="wide", content="a" + "é" * 20_000)
        assert "é[hutch: 10002 more bytes" in await tools.ok("read_file", path="wide")
        for tool, arguments, expected in [
            ("run_python", {"code": "1 / 0"}, r"(?s)^Traceback.*1 / 0.*ZeroDivisionError"),
            ("run_python", {}, '"code" is missing'),
            ("run_python", {"code": 1}, '"code" is wrong'),
            ("run_python", {"code": "1", "timeout": -1}, "more than 0"),
            ("run_command", {"command": "echo no >&2; exit 3"}, r"(?s)stderr.*no.*status 3"),
            ("run_command", {"command": "true", "cwd": "/nowhere"}, "/nowhere"),
            ("run_command", {"command": "true", "rw": "/"}, 'no argument "rw"'),
            ("read_file", {"path": "absent"}, "absent: No such file"),
            ("read_file", {"path": "pipe"}, "not a regular file"),
            ("read_file", {"path": "zeros"}, "neither text nor an image"),
            ("read_file", {"path": "latin"}, "line 2 is not UTF-8.*0xe9"),
            ("read_file", {"path": "zeros", "offset": 0}, '"offset" is wrong'),
            ("list_files", {"path": "zeros"}, "Not a directory"),
        ]:
            assert re.search(expected, await tools.error(tool, **arguments)), arguments
        with pytest.raises(MCPError, match="no tool is called"):
            await tools.client.call_tool("grant", {})


@in_loop
async def test_long_output_keeps_its_ends_and_says_what_is_missing(hutch):
    whole = "".join(f"{number}\n" for number in range(1, 200_001))
    async with served(hutch) as tools:
        await tools.ok("write_file", path="long", content=whole)
        for said in [
            await tools.ok("run_command", command="cat long"),
            await tools.ok("run_python", code="print(open('long').read(), end='')"),
        ]:
            head, cut, tail = re.split(r"\[hutch: (\d+) bytes cut here\]\n", said + "\n")
            assert len(said) < 17_000
            assert (head, tail) == (whole[: len(head)], whole[len(head) + int(cut) :])
        page, offset = (await tools.ok("read_file", path="long", limit=10**9)).split("[hutch")
        assert whole.startswith(page)
        assert f"offset={len(page.splitlines()) + 1}]" in offset


@in_loop
async def test_no_tool_reaches_past_the_options(hutch):
    folder = hutch.mkdir(hutch.folder / "data")
    secret = hutch.write(folder / "secret", "hunter2")

    async def successes(*options):
        async with served(hutch, *options) as tools:
            await tools.ok("run_command", command=f"ln -s {secret} /tmp/link")
            calls = [
                ("read_file", {"path": str(secret)}),
                ("read_file", {"path": "/tmp/link"}),
                ("list_files", {"path": str(folder)}),
                ("run_python", {"code": f"open('{secret}').read()"}),
                ("run_command", {"command": "cat secret", "cwd": str(folder)}),
                ("write_file", {"path": str(secret), "content": "changed"}),
            ]
            return [not (await tools.client.call_tool(*call)).is_error for call in calls]

    # Where that path lies in a scratch folder, the write makes a file of the sandbox's own.
    assert (await successes())[:5] == [False] * 5
    assert secret.read_text() == "hunter2"
    config = hutch.write("hutch.toml", 'ro = ["data"]')
    assert await successes("--config", config) == [True] * 5 + [False]
    assert secret.read_text() == "hunter2"
    assert await successes("--rw", folder) == [True] * 6
    assert secret.read_text() == "changed"


@in_loop
async def test_the_model_is_told_what_it_has(hutch):
    grants = [
        f"--{kind}={hutch.mkdir(hutch.folder / kind)}:/{kind}" for kind in ("ro", "rw", "cow")
    ]
    async with served(hutch, *grants, "--disk=64M", "--allow-net=localhost:9") as tools:
        told = tools.client.instructions
    for line in ["Read-only: /ro$", "^Writable.*: /rw$", "^Copy.*: /cow$", "localhost:9", "64 MiB"]:
        assert re.search(line, told, re.MULTILINE), told


@in_loop
async def test_the_users_pythonpath_comes_before_what_pip_installed(hutch):
    grants = [f"--ro={folder}" for folder in pip_order.prepare(hutch)]
    async with served(hutch, *grants, "--env=PYTHONPATH=/mine") as tools:
        await tools.ok("run_command", command=pip_order.INSTALL)
        assert await tools.ok("run_python", code=pip_order.CHECK) == pip_order.EXPECTED


@in_loop
async def test_the_network_is_only_what_was_allowed(hutch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        code = f"import socket; socket.create_connection(('localhost', {port})).close()"
        async with served(hutch) as tools:
            assert "Refused" in await tools.error("run_python", code=code)
        async with served(hutch, "--allow-net", f"localhost:{port}") as tools:
            await tools.ok("run_python", code=code)


@in_loop
async def test_the_policy_rules_on_cells_and_commands_and_the_log_has_them(hutch):
    rules = [
        "package agent.sandbox",
        'deny if contains(input.code, "forbidden")',
        'deny if contains(input.argv[2], "forbidden")',
        'ask if contains(input.code, "doubtful")',
    ]
    policy, log = hutch.write("p.rego", "\n".join(rules)), hutch.reports / "audit.jsonl"
    name = hutch.folder.parent.name
    async with served(hutch, "--policy", policy, "--audit", log, "--name", name) as tools:
        assert await tools.ok("run_python", code="'fine'") == "'fine'"
        assert await tools.ok("run_command", command="echo fine") == "fine"
        assert "policy" in await tools.error("run_python", code="'forbidden'")
        assert "policy" in await tools.error("run_command", command="echo forbidden")
        held = asyncio.create_task(tools.ok("run_python", code="'doubtful'"))
        while not (pending := json.loads(hutch.call("pending", "--json", name).out)):
            await asyncio.sleep(0.02)
        assert not held.done()
        assert hutch.call("approve", name, pending[0]["id"]).code == 0
        assert await held == "'doubtful'"
        assert "nobody approved" in await tools.error("run_python", code="'doubtful'", timeout=0.2)
    assert hutch.call("audit", "verify", log).code == 0
    assert all(text in log.read_text() for text in ["run_code", "'forbidden'", "echo fine"])


@contextmanager
def busy_server(hutch):
    """A server in the middle of a long command, whose only output so far was MCP."""
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    call = {"name": "run_command", "arguments": {"command": "echo noise; sleep 600"}}
    argv, pipe = [hutch.binary, "mcp", "--python", PYTHON], subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True) as server:
        try:
            for message in [
                {"id": 1, "method": "initialize", "params": hello},
                {"method": "notifications/initialized"},
                {"id": 2, "method": "tools/call", "params": call},
            ]:
                print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "hutch"
            host.descendant_named(server.pid, "sleep")
            yield server
        finally:
            server.kill()


@pytest.mark.parametrize("how", ["closed", "killed"])
def test_the_sandbox_ends_with_its_server(hutch, orphans, how):
    with busy_server(hutch) as server:
        server.stdin.close() if how == "closed" else server.kill()
        assert server.wait(PATIENCE_SECONDS) == (0 if how == "closed" else -9)
        assert all(json.loads(line)["jsonrpc"] == "2.0" for line in server.stdout)
    assert host.eventually(lambda: not host.survivors())


def test_a_wrong_option_is_refused_before_anything_is_served(hutch):
    hutch.call("mcp", "--memroy", "1G").assert_refused("--memroy")
    hutch.call("mcp", "--ro", "/nowhere").assert_refused("/nowhere")
    hutch.call("mcp", "--python", "python9").assert_refused("python9")
    hutch.call("mcp", "--python", "/bin/true").assert_refused("--python")
    done = hutch.call("mcp")
    assert (done.code, done.stdout) == (0, "")


def test_the_example_runs(hutch):
    example = CHECKOUT / "examples/mcp_client.py"
    said = hutch.outside(sys.executable, example, env={"HUTCH": str(hutch.binary)}).out
    assert "run_python: (42, True)" in said
    assert said.endswith("run_python: image/png")
