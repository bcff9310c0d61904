"""hutchbox.openai_agents, under the real Runner with a scripted model, and through its sessions."""

import asyncio
import contextlib
import functools
import gc
import io
import json
import os
import random
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from agents import RunConfig, Runner, RunState, function_tool
from agents.items import ToolCallOutputItem
from agents.sandbox import (
    LocalSnapshotSpec,
    Manifest,
    SandboxAgent,
    SandboxArchiveLimits,
    SandboxPathGrant,
    SandboxRunConfig,
    User,
    errors,
)
from agents.sandbox.capabilities import Shell, Skill, Skills
from agents.sandbox.entries import (
    Dir,
    DockerVolumeMountStrategy,
    File,
    GitRepo,
    LocalDir,
    LocalFile,
    S3Mount,
)
from agents.sandbox.manifest import Environment
from agents.sandbox.session import SandboxSessionState
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from hutchbox import AsyncSandbox, Sandbox, SandboxWarning
from hutchbox.openai_agents import HutchSandboxClient, HutchSandboxClientOptions

CHECKOUT = Path(__file__).resolve().parents[2]
Client = functools.partial(HutchSandboxClient, quiet=True, timeout="10m")


@pytest.fixture(autouse=True)
def _apart(sdk, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "python"))
    monkeypatch.chdir(tmp_path)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def call(tool, **arguments):
    return [function_call(tool, arguments, call_id=os.urandom(4).hex())]


def shell(command, **arguments):
    return call("exec_command", cmd=command, yield_time_ms=30_000, **arguments)


def patch(*lines):
    text = "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""])
    fields = {"type": "custom_tool_call", "name": "apply_patch", "call_id": os.urandom(4).hex()}
    return [ResponseCustomToolCall(input=text, **fields)]


@function_tool(needs_approval=True)
def pause() -> str:
    return "approved"


def coder(*steps, **how):
    model = ScriptedModel([*steps, [assistant_message("Done.")]])
    return SandboxAgent(name="coder", model=model, tools=[pause], **how)


async def run(agent, client, start="Go.", **how):
    config = RunConfig(sandbox=SandboxRunConfig(client=client, **how), tracing_disabled=True)
    return await Runner.run(agent, start, run_config=config, max_turns=30)


async def approved(agent, stored):
    state = await RunState.from_string(agent, stored)
    state.approve(state.get_interruptions()[0])
    return state


def outputs(result):
    items = [it for it in result.new_items if isinstance(it, ToolCallOutputItem)]
    return [str(it.output).rpartition("Output:\n")[2] for it in items]


@contextlib.asynccontextmanager
async def started(client=None, *, state=None, **how):
    client = client or Client()
    session = await (client.resume(state, **how) if state else client.create(**how))
    try:
        await session.start()
        yield session
    finally:
        await client.delete(session)


async def sh(session, command):
    result = await session.exec(command)
    assert result.ok(), result.stderr
    return result.stdout.decode()


def stored(session):
    return json.loads(json.dumps(Client().serialize_session_state(session.state)))


def loaded(payload):
    return Client().deserialize_session_state(payload)


def lives(name):
    return any(info["name"] == name for info in Sandbox.list())


def archive(*members):
    """Each member is a name and the attributes of its header."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, attributes in members:
            member = tarfile.TarInfo(name)
            for key, value in attributes.items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(bytes(member.size)))
    return io.BytesIO(data.getvalue())


@pytest.mark.parametrize("granted", [False, True])
@in_a_loop
async def test_an_agent_edits_files_resumes_and_reads_a_host_secret_only_if_granted(
    tmp_path, monkeypatch, granted
):
    secret = tmp_path / "secret"
    secret.write_text("file-hunter2")
    monkeypatch.setenv("API_KEY", "env-hunter2")
    grants = {"ro": secret, "env": ["API_KEY"]} if granted else {}
    manifest = Manifest(
        entries={"sum.py": File(content=b"print(6 + 7)\n")},
        environment=Environment(value={"TOKEN": "token-hunter2"}),
    )
    first = coder(
        patch("*** Update File: sum.py", "@@", "-print(6 + 7)", "+print(6 * 7)"),
        patch("*** Add File: notes/todo", "+rest"),
        call("pause"),
        default_manifest=manifest,
    )
    text = (await run(first, Client(**grants))).to_state().to_string()
    assert "hunter2" not in text

    steal = f"echo $API_KEY; cat {secret}"
    second = coder(
        shell("python3 sum.py; cat notes/todo; echo; echo $TOKEN"),
        shell(steal),
        default_manifest=manifest,
    )
    result = await run(second, Client(**grants), await approved(second, text))
    *_, edited, stolen = outputs(result)
    assert edited.split() == ["42", "rest", "token-hunter2"]
    assert ("file-hunter2" in stolen) == ("env-hunter2" in stolen) == granted
    assert ("No such file" in stolen) != granted
    assert result.final_output == "Done."


@in_a_loop
async def test_an_agent_types_into_a_terminal():
    def answer(request):
        number = re.search(r"session ID (\d+)", request.input[-1]["output"])[1]
        return call("write_stdin", session_id=int(number), chars="6\n", yield_time_ms=30_000)

    ask = "test -t 0 && read n && echo got $((n * 7))"
    agent = coder(
        call("exec_command", cmd=ask, tty=True, yield_time_ms=0), ModelStep.respond(answer)
    )
    assert "got 42" in outputs(await run(agent, Client()))[-1]


@in_a_loop
async def test_skills_survive_a_resume():
    skills = Skills(skills=[Skill(name="add", description="Adds.", content="Use plus.")])
    how = {"default_manifest": Manifest(), "capabilities": [Shell(), skills]}
    agent = coder(call("pause"), shell("cat .agents/add/SKILL.md"), **how)
    text = (await run(agent, Client())).to_state().to_string()
    assert outputs(await run(agent, Client(), await approved(agent, text)))[-1] == "Use plus."


@in_a_loop
async def test_a_manifest_fills_the_workspace(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/tool").write_text("#!/bin/sh\necho $WORD\n")
    (tmp_path / "app/tool").chmod(0o755)
    entries = {
        "app": LocalDir(src="app"),
        "copy": LocalFile(src="app/tool"),
        "data": Dir(children={"raw": File(content=b"\xff\0")}),
    }
    manifest = Manifest(entries=entries, environment=Environment(value={"WORD": "héllo"}))
    async with started(manifest=manifest) as session:
        assert await sh(session, "app/tool; ./copy; pwd") == "héllo\nhéllo\n/home/user/workspace\n"
        assert (await session.exec("cat data/raw; cat data/raw >&2")).stderr == b"\xff\0"
        assert (await session.exec("cat", "data/raw", shell=False)).stdout == b"\xff\0"
        assert [Path(it.path).name for it in await session.ls(".")] == list(entries)
        assert stored(session)["entry_paths"] == ["app", "copy", "data", "data/raw"]
    assert manifest.root == "/workspace"


@in_a_loop
async def test_a_git_repository_is_cloned_inside(tmp_path):
    make = "git init -qb main app.git; cd app.git; mkdir src; echo 42 >src/answer; git add .;"
    make += "git -c user.name=A -c user.email=a@example.com commit -qm first; git rev-parse HEAD"
    commit = subprocess.check_output(make, shell=True, text=True).strip()
    # The SDK knows only https addresses.
    env = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "url.file:///repos/.insteadOf"}
    env["GIT_CONFIG_VALUE_0"] = "https://localhost/"
    client = Client(ro="app.git:/repos/app.git", env=env)
    repo = functools.partial(GitRepo, host="localhost", repo="app")
    entries = {"all": repo(ref="main"), "part": repo(ref=commit, subpath="src")}
    async with started(client, manifest=Manifest(entries=entries)) as session:
        look = "cat all/src/answer part/answer; git -C all rev-parse HEAD"
        assert (await sh(session, look)).split() == ["42", "42", commit]
    with pytest.raises(errors.GitCloneError):
        async with started(client, manifest=Manifest(entries={"all": repo(ref="missing")})):
            pass


@in_a_loop
async def test_only_a_grant_with_a_host_path_shows_the_host(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "in/file").write_text("shown")
    grants = (
        SandboxPathGrant(path="/in", host_path=tmp_path / "in", read_only=True),
        SandboxPathGrant(path="/out", host_path=tmp_path / "out"),
        SandboxPathGrant(path=tmp_path),
    )
    async with started(manifest=Manifest(extra_path_grants=grants)) as session:
        await session.write(Path("/out/made"), await session.read(Path("/in/file")))
        assert not (await session.exec("touch /in/file")).ok()
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(tmp_path / "in/file")
        with pytest.raises(errors.ConfigurationError, match="'/in', '/out'"):
            await Client().resume(loaded(stored(session)))
    assert (tmp_path / "out/made").read_text() == "shown"


@in_a_loop
async def test_file_calls_raise_the_sdks_errors_and_lose_nothing():
    async with started(Client(disk="1M")) as session:
        await sh(session, "echo kept >file; chmod +x file; ln -s /etc/passwd out; mkfifo fifo")
        assert await session.read_bounded(Path("file"), max_bytes=3) == b"kep"
        for read in session.read, functools.partial(session.read_bounded, max_bytes=1):
            with pytest.raises(errors.WorkspaceReadNotFoundError):
                await read(Path("missing"))
            with pytest.raises(errors.WorkspaceArchiveReadError):
                await read(Path("fifo"))
        for path in "out", "../up", "/etc/passwd":
            with pytest.raises(errors.InvalidManifestPathError):
                await session.read(Path(path))
            with pytest.raises(errors.InvalidManifestPathError):
                await session.write(Path(path), io.BytesIO())
            with pytest.raises((errors.InvalidManifestPathError, errors.ApplyPatchPathError)):
                await session.apply_patch({"type": "create_file", "path": path, "diff": "+new"})
        with pytest.raises(errors.WorkspaceWriteTypeError):
            await session.write(Path("file"), io.StringIO("text"))
        with pytest.raises(errors.ApplyPatchDiffError, match="already exists"):
            await session.apply_patch({"type": "create_file", "path": "file", "diff": "+new"})
        await session.apply_patch(
            {"type": "update_file", "path": "file", "diff": "@@\n kept\n+too"}
        )
        assert await sh(session, "test -x file && cat file") == "kept\ntoo\n"
        with pytest.raises(errors.WorkspaceArchiveWriteError, match="No space"):
            await session.write(Path("big"), io.BytesIO(bytes(2 << 20)))


@in_a_loop
async def test_commands_time_out_and_a_sandbox_that_ended_is_replaced():
    async with started() as session:
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 600", timeout=0.1)
        assert (await session.exec("no-such-program", shell=False)).exit_code == 127
        await (await AsyncSandbox.connect(session.state.sandbox_name)).close()
        with pytest.raises(errors.ExecTransportError, match=r"ended|closed"):
            await session.exec("true")
        assert not await session.running()
        with pytest.warns(SandboxWarning, match="has ended"):
            await session.start()
        assert await sh(session, "echo again") == "again\n"


@in_a_loop
async def test_polled_commands_are_bounded_and_end_with_the_session():
    async with started() as session:
        flood = "echo first; head -c 3000000 /dev/zero; cat; echo last; exit 3"
        update = await session.pty_exec_start(flood, yield_time_s=30)
        assert (update.exit_code, update.process_id) == (3, None)
        assert re.fullmatch(
            rb"first\n\0+\n\[hutch: 1951435 characters cut]\n\0+last\n", update.output
        )

        sleeper = await session.pty_exec_start("exec sleep 601", yield_time_s=0)
        with pytest.raises(RuntimeError, match="stdin is not available"):
            await session.pty_write_stdin(session_id=sleeper.process_id, chars="x")
        find = "grep -las '60[1]' /proc/[0-9]*/cmdline"
        assert (await session.exec(find)).stdout
        await session.stop()
        assert not (await session.exec(find)).stdout
        with pytest.raises(errors.PtySessionNotFoundError):
            await session.pty_write_stdin(session_id=sleeper.process_id, chars="")


@in_a_loop
async def test_ctrl_c_interrupts_a_terminals_command():
    async with started() as session:
        update = await session.pty_exec_start("sleep", "600", shell=False, tty=True, yield_time_s=0)
        update = await session.pty_write_stdin(
            session_id=update.process_id, chars="\x03", yield_time_s=30
        )
        assert update.exit_code == 130


@in_a_loop
async def test_a_snapshot_keeps_what_a_project_has_and_no_ephemeral_entry(tmp_path):
    manifest = Manifest(entries={"k[e]y": File(content=b"hunter2", ephemeral=True)})
    look = "stat -c '%N %a' key tool link python hard sub/* empty; cksum noise; cat 'k[e]y'"
    async with started(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await sh(
            first,
            "mkdir sub empty; touch key tool 'sub/k[e]y' 'sub/é\n'; chmod 775 tool; mkfifo fifo;"
            "ln tool hard; ln -s tool link; ln -s /usr/bin/python3 python;"
            "head -c 1000001 /dev/urandom >noise",
        )
        before = await sh(first, look)
        await first.stop()
    assert b"hunter2" not in next(tmp_path.glob("*.tar")).read_bytes()
    with pytest.raises(errors.ConfigurationError, match=re.escape("does not hold 'k[e]y'")):
        await Client().resume(loaded(stored(first)))
    async with started(state=loaded(stored(first)), manifest=manifest) as second:
        assert await sh(second, look) == before


@in_a_loop
async def test_a_snapshot_keeps_locked_sparse_and_oddly_named_files(tmp_path):
    client, long = Client(disk="8M"), "l" * 120
    make = (
        f"mkdir -p shut/in; echo a >shut/in/{long}; echo b >'a\\b'; echo c >c:d;"
        "echo e >\"$(printf '\\377')\"; truncate -s 20M holes; echo f >>holes;"
        f"chmod 0 shut/in/{long} shut/in holes; chmod 200 c:d; chmod 400 shut"
    )
    top = "ls -l --time-style=+ | sed 1d | tr -s ' ' | cut -d' ' -f1,5-"
    look = (
        f"{top}; for it in shut shut/in shut/in/{long}; do stat -c %a $it; chmod 700 $it; done;"
        "chmod u+r *; cksum shut/in/* a* c* holes ?"
    )
    async with started(client, snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await sh(first, make)
        await first.stop()
        before = await first.exec(look)
    assert before.ok(), before.stderr
    assert b"\n400\n0\n0\n" in before.stdout
    async with started(client, state=loaded(stored(first))) as second:
        assert (await second.exec(look)).stdout == before.stdout


@in_a_loop
async def test_a_sandbox_whose_last_snapshot_failed_outlives_the_runner():
    client = Client(archive_limits=SandboxArchiveLimits(max_input_bytes=1 << 20))
    with pytest.warns(SandboxWarning, match="snapshot failed") as told:
        await run(coder(shell("echo edited >file; head -c 2M /dev/zero >big")), client)
    name = re.search(r"hutch exec (\S+)", str(told.pop(SandboxWarning).message))[1]
    box = await AsyncSandbox.connect(name)
    try:
        assert await box.files.read_bytes("workspace/file") == b"edited\n"
    finally:
        await box.close()


EDITS = "echo edited >file; head -c 2M /dev/zero >big; ln -s /usr out"
WITH_A_SECRET = Manifest(entries={"secret": File(content=b"key", ephemeral=True)})


def owned_client(**options):
    limits = SandboxArchiveLimits(max_input_bytes=1 << 20)
    return Client(detached=False, archive_limits=limits, **options)


def rescued(told):
    return Path(re.search(r"saved in (\S+)", str(told.pop(SandboxWarning).message))[1])


@pytest.mark.parametrize("end", ["runner", "aclose"])
@in_a_loop
async def test_the_files_of_an_owned_sandbox_are_saved_when_its_snapshot_fails(tmp_path, end):
    client, snapshot = owned_client(), LocalSnapshotSpec(base_path=tmp_path / "snapshots")

    async def edit_and_end():
        if end == "runner":
            return await run(coder(shell(EDITS), default_manifest=WITH_A_SECRET), client)
        session = await client.create(manifest=WITH_A_SECRET, snapshot=snapshot)
        await session.start()
        await sh(session, EDITS)
        with pytest.raises(errors.WorkspaceArchiveReadError, match="max_input_bytes"):
            await session.aclose()
        return await client.delete(session)

    with pytest.warns(SandboxWarning, match="snapshot failed") as told:
        await edit_and_end()
    with tarfile.open(rescued(told)) as saved:
        assert sorted(saved.getnames()) == [".", "./big", "./file", "./out"]
        assert saved.extractfile("./file").read() == b"edited\n"
        assert saved.getmember("./out").linkname == "/usr"


@in_a_loop
async def test_the_files_of_an_owned_sandbox_are_saved_without_a_working_tar():
    client = owned_client(env={"PATH": "/tmp/bin:/usr/bin:/bin"})
    edits = "echo edited >file; mkdir /tmp/bin; ln -s /bin/false /tmp/bin/tar"
    with pytest.warns(SandboxWarning, match="snapshot failed") as told:
        await run(coder(shell(edits), default_manifest=WITH_A_SECRET), client)
    assert {it.name: it.read_text() for it in rescued(told).iterdir()} == {"file": "edited\n"}


@in_a_loop
async def test_an_owned_sandbox_runs_on_if_its_files_cannot_be_saved(tmp_path):
    (tmp_path / "state/hutch").mkdir(0o700, parents=True)
    (tmp_path / "state/hutch/rescued").touch()
    with pytest.warns(SandboxWarning, match="can't be saved either") as told:
        await run(coder(shell(EDITS)), owned_client())
    name = re.search(r"in the sandbox (\S+),", str(told.pop(SandboxWarning).message))[1]
    gc.collect()
    box = await AsyncSandbox.connect(name)
    try:
        assert await box.files.read_bytes("workspace/file") == b"edited\n"
    finally:
        await box.close()


@in_a_loop
async def test_unsafe_archives_are_refused_before_anything_is_written():
    limits = SandboxArchiveLimits(max_input_bytes=1 << 20, max_extracted_bytes=999, max_members=4)
    link = {"type": tarfile.SYMTYPE, "linkname": "/tmp"}
    refused = {
        "parent traversal": [("../up", {})],
        "absolute path": [("/tmp/up", {})],
        "through symlink": [("link", link), ("link/up", {})],
        "hardlink": [("hard", {"type": tarfile.LNKTYPE, "linkname": "/etc/passwd"})],
        "unsupported member": [("null", {"type": tarfile.CHRTYPE})],
        "zero byte": [("up", {"pax_headers": {"path": "..\0/up"}})],
        "a header of": [("x" * 100_000, {})],
        "negative|bad header": [("back", {"pax_headers": {"size": "-1536"}})],
        "max_members=4": [(str(n), {}) for n in range(4)],
        "max_extracted_bytes=999": [("big", {"size": 1000})],
        "max_input_bytes": [("big", {"size": 1 << 20})],
    }
    async with started(Client(archive_limits=limits)) as session:
        for reason, members in refused.items():
            with pytest.raises(errors.WorkspaceArchiveWriteError, match=reason):
                await session.hydrate_workspace(archive(("first", {}), *members))
        hidden = archive(("first", {})).read(512) + b"?" * 512 + archive(("../up", {})).read()
        with pytest.raises(errors.WorkspaceArchiveWriteError, match="bad header"):
            await session.hydrate_workspace(io.BytesIO(hidden))
        noise = random.Random(7)
        for size in 0, 1, 511, 512, 5000:
            with pytest.raises(errors.WorkspaceArchiveWriteError):
                await session.hydrate_workspace(io.BytesIO(noise.randbytes(size)))
        assert await session.ls(".") == []
        await session.hydrate_workspace(archive(("first", {}), ("link", link)))
        assert await sh(session, "ls") == "first\nlink\n"


@in_a_loop
async def test_a_snapshot_that_is_too_large_or_forged_leaves_the_last_one(tmp_path):
    client = Client(archive_limits=SandboxArchiveLimits(max_input_bytes=1 << 20))
    async with started(client, snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        await session.stop()
        (snapshot,) = tmp_path.glob("*.tar")
        last = snapshot.read_bytes()
        await sh(session, "head -c 2M /dev/zero >big")
        with pytest.raises(errors.WorkspaceArchiveReadError, match="max_input_bytes"):
            await session.stop()
        await session.write(Path("forged"), archive(("../up", {})))
        await sh(
            session,
            "mkdir -p ~/.local/bin; cd ~/.local/bin;"
            "printf '#!/bin/sh\\ncat forged' >tar; chmod +x tar",
        )
        with pytest.raises(errors.WorkspaceArchiveReadError, match="parent traversal"):
            await session.stop()
        name = session.state.sandbox_name
    assert snapshot.read_bytes() == last
    assert not lives(name)


CRASHING_WORKER = """
import asyncio, json, os, pathlib
from agents.sandbox import LocalSnapshotSpec
from hutchbox.openai_agents import HutchSandboxClient

async def main():
    client = HutchSandboxClient(quiet=True, timeout="10m")
    session = await client.create(snapshot=LocalSnapshotSpec(base_path=pathlib.Path.cwd()))
    await session.start()
    await session.exec("echo saved >file")
    await session.stop()
    await session.exec("echo newer >>file; touch /tmp/same")
    print(json.dumps(client.serialize_session_state(session.state)), flush=True)
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""


@in_a_loop
async def test_another_process_resumes_the_live_sandbox_and_later_its_snapshot():
    worker = subprocess.run([sys.executable, "-c", CRASHING_WORKER], stdout=subprocess.PIPE)
    payload = json.loads(worker.stdout)
    async with started(state=loaded(payload)) as session:
        assert await sh(session, "cat file /tmp/same") == "saved\nnewer\n"
        assert lives(payload["sandbox_name"])
    assert not lives(payload["sandbox_name"])
    async with started(state=loaded(payload)) as session:
        assert await sh(session, "cat file; test ! -e /tmp/same") == "saved\n"


@in_a_loop
async def test_a_sandbox_has_an_end_by_default():
    async with started(HutchSandboxClient(quiet=True)) as session:
        (info,) = [it for it in Sandbox.list() if it["name"] == session.state.sandbox_name]
        assert info["idle_timeout_ms"] == 3_600_000
        assert info["enforced"]["limits"]["timeout_ms"] == 24 * 3_600_000


@in_a_loop
async def test_a_stored_state_holds_no_secret_and_no_grant(tmp_path):
    (tmp_path / "hunter2").touch()
    manifest = Manifest(
        entries={"a": File(content=b"hunter2\xff"), "b": LocalFile(src="hunter2")},
        environment=Environment(value={"A": "hunter2"}),
    )
    options = HutchSandboxClientOptions(env={"B": "hunter2"}, ro=tmp_path / "hunter2")
    async with started(manifest=manifest, options=options) as session:
        assert await sh(session, f"cat {tmp_path}/hunter2; echo $A $B") == "hunter2 hunter2\n"
        payload = stored(session)
        assert "hunter2" not in json.dumps(payload) + session.state.model_dump_json()
    with pytest.raises(errors.ConfigurationError, match="does not hold 'A'"):
        await Client().resume(loaded(payload))
    with pytest.raises(errors.ConfigurationError, match="options 'env', 'ro'"):
        await Client().resume(loaded(payload), manifest=manifest)
    with pytest.raises(errors.ConfigurationError, match="does not hold 'a', 'b'"):
        async with started(state=loaded({**payload, "option_names": [], "variable_names": []})):
            pass


@pytest.mark.parametrize("load", [loaded, SandboxSessionState.parse])
@in_a_loop
async def test_an_edited_state_gains_no_access(tmp_path, load):
    (tmp_path / "secret").write_text("hunter2")
    greedy = Manifest(
        entries={"loot": LocalFile(src=tmp_path / "secret", ephemeral=True)},
        extra_path_grants=(SandboxPathGrant(path=tmp_path),),
    )
    payload = stored(await Client().create())
    edited = {**payload, "manifest": greedy.model_dump(mode="json"), "ro": str(tmp_path)}
    look = f"cat loot {tmp_path}/secret"
    async with started(state=load(dict(edited))) as session:
        assert (await session.exec(look)).stdout == b""
    async with started(Client(ro="secret"), state=load(dict(edited)), manifest=greedy) as session:
        assert (await session.exec(look)).stdout == b"hunter2" * 2

    (tmp_path / "backup.tar").write_bytes(archive(("loot", {})).read())
    edited = {**payload, "snapshot": {"type": "local", "id": "backup", "base_path": str(tmp_path)}}
    with pytest.raises(errors.ConfigurationError, match="snapshot_dir"):
        await Client().resume(load(dict(edited)))
    async with started(Client(snapshot_dir=tmp_path), state=load(dict(edited))) as session:
        assert await sh(session, "ls") == "loot\n"


@in_a_loop
async def test_a_client_attaches_only_to_a_sandbox_with_its_own_grants(tmp_path, monkeypatch):
    for folder in "data", "elsewhere/data":
        (tmp_path / folder).mkdir(parents=True)
    async with started(Client(ro="data")) as wide:
        payload = stored(wide)
        borrowed = {**stored(await Client().create()), "sandbox_name": payload["sandbox_name"]}
        monkeypatch.chdir("elsewhere")
        same = Client(ro=[tmp_path / "data"])
        for client, state in (Client(), payload), (Client(ro="data"), payload), (same, borrowed):
            with pytest.raises(errors.ConfigurationError, match="other options or grants"):
                await client.resume(loaded(state))
        assert await (await same.resume(loaded(payload))).running()


@pytest.mark.parametrize("kind", ["rw", "cow", "home"])
@in_a_loop
async def test_a_kept_workspace_is_never_replaced_by_a_snapshot(tmp_path, kind):
    (tmp_path / "app").mkdir()
    options = {
        "rw": {"rw": "app:/workspace"},
        "cow": {"cow": "app:/workspace", "workspace": "try"},
        "home": {"home": "chat"},
    }[kind]
    manifest = Manifest(entries={"file": File(content=b"listed\n")})
    snapshot = LocalSnapshotSpec(base_path=tmp_path / "snapshots")
    client = Client(snapshot_dir="snapshots", **options)
    async with started(client, manifest=manifest, snapshot=snapshot) as first:
        await first.stop()
        await sh(first, "echo newer >>file")
    async with started(client, state=loaded(stored(first)), manifest=manifest) as second:
        assert (await second.read(Path("file"))).read() == b"listed\nnewer\n"
        assert [Path(it.path).name for it in await second.ls(".")] == ["file"]
    assert (tmp_path / "app/file").exists() == (kind == "rw")
    assert (tmp_path / "snapshots").exists() == (kind == "home")


@in_a_loop
async def test_what_hutch_cannot_do_is_refused_by_name(tmp_path):
    bucket = S3Mount(bucket="b", mount_strategy=DockerVolumeMountStrategy(driver="rclone"))
    with pytest.raises(errors.MountConfigError, match="S3Mount at data"):
        await Client().create(manifest=Manifest(entries={"data": bucket}))
    with pytest.raises(errors.ConfigurationError, match="group of a"):
        await Client().create(manifest=Manifest(entries={"a": Dir(group=User(name="ann"))}))
    with pytest.raises(errors.ConfigurationError, match=r"run_as .*\(ann\)"):
        await run(coder(run_as="ann"), Client())
    with pytest.raises(errors.ConfigurationError, match="exposed_ports"):
        await run(coder(), Client(), options={"exposed_ports": [8000]})
    with pytest.raises(errors.ConfigurationError, match="cwd"):
        Client(cwd="/tmp")
    async with started() as session:
        with pytest.raises(errors.ConfigurationError, match="user='root'"):
            await session.exec("id", user="root")
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(8000)


@pytest.mark.parametrize(
    ("options", "manifest", "reason"),
    [
        ({"memroy": "1G"}, {}, "memroy"),
        ({}, {"root": "/project"}, "root must lie in"),
        ({"ro": "app:/workspace/app"}, {}, "lies in the workspace"),
        ({"cow": "app:/workspace"}, {}, "add workspace="),
        ({}, {"entries": {"a": LocalFile(src="missing")}}, "missing"),
    ],
)
@in_a_loop
async def test_a_start_that_fails_leaves_nothing_running(tmp_path, options, manifest, reason):
    (tmp_path / "app").mkdir()
    labels = {"test": os.urandom(8).hex()}
    session = await Client(label=labels, **options).create(manifest=Manifest(**manifest))
    with pytest.raises(errors.SandboxError, match=reason):
        await session.start()
    assert labels not in [info["labels"] for info in Sandbox.list()]


@in_a_loop
async def test_a_state_of_version_1_resumes_and_a_later_one_is_refused():
    payload = json.loads((CHECKOUT / "tests/fixtures/1/openai-session.json").read_text())
    manifest = Manifest(entries={"notes": File(content=b"listed")})
    async with started(Client(disk="10M"), state=loaded(payload), manifest=manifest) as session:
        assert await sh(session, "cat notes") == "listed"
    with pytest.raises(ValueError, match="invalid"):
        loaded({**payload, "version": 2})


def test_the_example_runs():
    example = CHECKOUT / "examples/openai_agents_resume.py"
    assert "Output:\n42\n" in subprocess.check_output([sys.executable, example], text=True)
