"""hutchbox.inspect_ai, under `inspect eval` and call by call."""

import asyncio
import json
import random
import shlex
import subprocess
from contextlib import asynccontextmanager

# Also compiles it, which a caller who can't write to the venv would do at every start.
import inspect_ai._cli.main  # noqa: F401
import pytest
from inspect_ai import util
from inspect_ai.log import read_eval_log
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from psutil import process_iter

from harness import PATIENCE_SECONDS
from hutchbox import SandboxError
from hutchbox.inspect_ai import HutchSandboxEnvironment as Hutch

pytestmark = pytest.mark.anyio

FETCH = ["wget", "-qO-", "http://example.org/page"]
TASKS = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import match
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor

def scripted(*calls):
    '''A model that makes these calls, and then answers with what the last one gave.'''
    def reply(messages, *_):
        results = [it for it in messages if it.role == "tool"]
        if len(results) < len(calls):
            output = ModelOutput.for_tool_call("mock", *calls[len(results)])
        else:
            output = ModelOutput.from_content("mock", str(results[-1].error or results[-1].text))
        output.usage = ModelUsage()
        return output
    return get_model("mockllm/model", custom_outputs=reply, memoize=False)

def make(samples, sandbox, *calls):
    solver = [use_tools(bash(), text_editor()), generate()]
    model = scripted(*calls)
    return Task(samples, solver=solver, scorer=match("exact"), sandbox=sandbox, model=model)

@task
def dockerfile():
    '''The editor runs from the tools that Inspect installs, as root, for the image's user.'''
    edit = {"command": "str_replace", "path": "/home/app/word", "old_str": "or", "new_str": "our"}
    return make(
        [Sample("Go.", target="app colour", files={"word": "color"}, setup="echo >> word")],
        ("docker", "editor/Dockerfile"),
        ("text_editor", edit),
        ("bash", {"command": "echo $(stat -c %U word) $(cat word)"}),
    )

@task
def compose():
    '''The second sample's target is wrong, and must be scored so.'''
    samples = [Sample("Go.", target="got red", metadata={"colour": it}) for it in ("red", "blue")]
    call = ("bash", {"command": "curl -s localhost/index.html"})
    return make(samples, ("docker", "server/compose.yaml"), call)

@task
def own_config():
    call = ("bash", {"command": "(apt-get update; apt-get install -y hello) &>/dev/null; hello -t"})
    return make([Sample("Go.", target="hello, world")], ("hutch", "apt/hutch.toml"), call)
"""
EDITOR = "FROM debian:bookworm-slim\nRUN useradd -m app\nUSER app\nWORKDIR /home/app\n"
SERVER = """
services:
  default:
    image: debian:bookworm-slim
    command: sh -c 'echo "got $$COLOUR" > index.html && exec python3 -m http.server 80'
    working_dir: /srv
    environment: {COLOUR: "${SAMPLE_METADATA_COLOUR}"}
    healthcheck: {test: curl -f localhost/index.html, interval: 1m}
    network_mode: none
    mem_limit: 0.5gb
    init: true
"""


@pytest.mark.ordinary
def test_inspect_eval_scores_a_task_for_each_kind_of_config(evaluator):
    evaluator.write("tasks.py", TASKS)
    evaluator.write("editor/Dockerfile", EDITOR)
    evaluator.write("server/compose.yaml", SERVER)
    evaluator.write("apt/hutch.toml", 'image = "debian:bookworm-slim"\nallow_net = "*.debian.org"')
    options = ("--sandbox", "hutch", "--display", "plain", "--max-tasks", "3")
    assert evaluator.outside("inspect", "eval", "tasks.py", *options).out
    logs = [read_eval_log(it) for it in evaluator.folder.glob("logs/*.eval")]
    assert [it.error and it.error.traceback for it in logs] == [None] * 3
    assert {it.eval.sandbox.type for it in logs} == {"hutch"}
    scores = {
        log.eval.task: [
            (it.output.completion.strip(), it.scores["match"].value) for it in log.samples
        ]
        for log in logs
    }
    assert scores == {
        "dockerfile": [("app colour", "C")],
        "compose": [("got red", "C"), ("got blue", "I")],
        "own_config": [("hello, world", "C")],
    }
    assert evaluator.call("ps", "--json").out == "[]"


@asynccontextmanager
async def sample(config, **metadata):
    config = config if config is None or isinstance(config, util.ComposeConfig) else str(config)
    await Hutch.task_init("task", config)
    environments = await Hutch.sample_init("task", config, metadata)
    try:
        yield environments["default"]
    finally:
        await Hutch.sample_cleanup("task", config, environments, False)
        await Hutch.task_cleanup("task", config, True)


@pytest.fixture
def compose(tmp_path, busybox):
    def write(dockerfile=None, **keys):
        if dockerfile is not None:
            (tmp_path / "Dockerfile").write_text(f"FROM {busybox}\n{dockerfile}")
        source = {"image": busybox} if dockerfile is None else {"build": "."}
        (path := tmp_path / "compose.yaml").write_text(
            json.dumps({"services": {"default": source | keys}})
        )
        return path

    return write


async def output(environment, *argv, **how):
    return (await environment.exec(list(argv), **how)).stdout.strip()


async def test_without_a_config_the_sandbox_has_the_hosts_programs_and_one_user():
    async with sample(None) as it:
        assert await output(it, "python3", "-c", "print(6 * 7)") == "42"
        with pytest.raises(util.SandboxUserUnsupportedError):
            await it.exec(["id"], user="root")
        with pytest.raises(util.SandboxUserUnsupportedError):
            await it.read_file("/etc/passwd", user="root")


async def test_hutch_reads_its_own_config_with_paths_that_start_at_it(tmp_path):
    (tmp_path / "notes").write_text("shared")
    (config := tmp_path / "box.toml").write_text('ro = [{ path = "notes", dest = "/notes" }]')
    async with sample(config) as it:
        assert await it.read_file("/notes") == "shared"
    config.write_text("\nmemroy = '1G'")
    with pytest.raises(SandboxError, match=r"box\.toml: line 2.*memroy"):
        await Hutch.task_init("task", str(config))


async def test_compose_config_object_works(busybox):
    service = util.ComposeService(image=busybox, user="app", environment=["A=1"], mem_limit="64m")
    async with sample(util.ComposeConfig(services={"default": service})) as it:
        assert await output(it, "sh", "-c", "echo $A $(id -un)") == "1 app"


async def test_several_services_are_refused_before_any_sample(tmp_path):
    (path := tmp_path / "compose.yaml").write_text("services: {web: {image: a}, db: {image: b}}")
    with pytest.raises(SandboxError, match=r"one service, and this task has 2 \(web, db\)"):
        await Hutch.task_init("task", str(path))


@pytest.mark.parametrize(
    ("keys", "page"),
    [({}, "reached"), ({"network_mode": "none"}, ""), ({"x-hutch": {"allow_net": "a.org"}}, "")],
)
async def test_compose_file_decides_the_network(compose, internet, keys, page):
    async with sample(compose(**keys)) as it:
        assert await output(it, *FETCH) == page


async def test_dockerfile_has_the_network_for_its_build_alone(compose, internet):
    dockerfile = compose(f"RUN {shlex.join(FETCH)} > /built").with_name("Dockerfile")
    async with sample(dockerfile) as it:
        assert await it.read_file("/built") == "reached"
        assert await output(it, *FETCH) == ""


async def test_the_keys_beside_a_task_stay_out_of_its_image(compose, tmp_path):
    (tmp_path / ".env").write_text("OPENAI_API_KEY=made-up")
    path = compose("COPY . /app")
    with pytest.raises(SandboxError, match=r"secret: \.env; add each to \.dockerignore"):
        await Hutch.task_init("task", str(path))
    (tmp_path / ".dockerignore").write_text(".env")
    async with sample(path) as it:
        assert ".env" not in (await output(it, "ls", "-A", "/app")).split()


async def test_failed_build_shows_its_output(compose):
    path = compose(r"RUN printf 'no \033[2J%s\n' luck; exit 3")
    with pytest.raises(SandboxError, match=r"cannot build .*Dockerfile") as failure:
        await Hutch.task_init("task", str(path))
    assert "luck" in str(failure.value)
    assert "\033" not in str(failure.value)


async def test_each_run_builds_what_the_dockerfile_then_says(compose):
    for word in ("first", "second"):
        build = {"context": ".", "args": {"END": "${SAMPLE_METADATA_END}"}}
        path = compose(f"ARG END\nRUN echo {word}$END > /word", build=build)
        async with sample(path, end="!") as it:
            assert await it.read_file("/word") == f"{word}!\n"


async def test_samples_that_start_together_share_one_build_and_no_files(compose):
    path = str(compose("RUN head -c 9 /dev/urandom | base64 > /id", build={"no_cache": True}))
    started = await asyncio.gather(*(Hutch.sample_init("task", path, {}) for _ in range(3)))
    boxes = [it["default"] for it in started]
    assert len({await it.read_file("/id") for it in boxes}) == 1
    await boxes[0].write_file("/mine", "")
    assert [(await it.exec(["ls", "/mine"])).success for it in boxes] == [True, False, False]
    for environments in started:
        await Hutch.sample_cleanup("task", path, environments, False)
    assert all(it.box.closed for it in boxes)


@pytest.mark.parametrize(
    ("keys", "ran"),
    [
        ({}, "image cmd"),
        ({"command": "other 'one word'"}, "image other one word"),
        ({"entrypoint": ["/note", "own"]}, "own"),
    ],
)
async def test_main_process_is_the_one_that_docker_would_run(compose, keys, ran):
    dockerfile = 'COPY --chmod=755 <<"E" /note\n#!/bin/sh\necho "$@" > /x; mv /x /ran\nE\n'
    dockerfile += 'ENTRYPOINT ["/note", "image"]\nCMD ["cmd"]'
    async with sample(compose(dockerfile, healthcheck={"test": "ls /ran"}, **keys)) as it:
        assert await it.read_file("/ran") == f"{ran}\n"


async def test_failed_service_is_an_error_and_not_a_low_score(compose):
    path = compose(command="sh -c 'echo bad config; exit 3'", healthcheck={"test": "false"})
    with pytest.raises(SandboxError, match="main process exited with 3\nbad config"):
        await Hutch.sample_init("task", str(path), {})
    path = compose(healthcheck={"test": "echo not yet; false", "interval": "1ms"})
    with pytest.raises(SandboxError, match=r"did not become healthy.*\nnot yet"):
        await Hutch.sample_init("task", str(path), {})


async def test_writable_mount_leaves_the_hosts_copy_alone(compose, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("host")
    async with sample(compose(volumes=["./data:/data", "./data:/fixed:ro", "/state"])) as it:
        await it.write_file("/data/file", "changed")
        assert await output(it, "cat", "/data/file", "/fixed/file") == "changedhost"
        assert not (await it.exec(["touch", "/fixed/file"])).success
        assert (await it.exec(["touch", "/state/file"])).success
    assert (tmp_path / "data/file").read_text() == "host"


async def test_mistakes_of_a_model_are_results_or_errors_that_inspect_tells_it(compose):
    async with sample(compose(working_dir="/made/for/it")) as it:
        await it.write_file("~/name", "text")
        assert await output(it, "cat", "name", cwd="~") == "text"
        assert await output(it, "cat", "/made/for/it/~/name") == "text"
        with pytest.raises(FileNotFoundError) as missing:
            await it.read_file("absent")
        assert missing.value.filename == "absent"
        with pytest.raises(ValueError, match="embedded null byte"):
            await it.exec(["echo", "\0"])
        assert (await it.exec(["absent"])).returncode == 127
        assert (await it.exec(["sh", "-c", "exit 126"])).returncode == 126
        for user in (None, "app"):
            assert "/absent" in (await it.exec(["true"], cwd="/absent", user=user)).stderr
        with pytest.raises(util.SandboxTimeoutError) as late:
            await it.exec(["sleep", "600"], timeout=1)
        assert late.value.reason == "command"


async def test_long_output_keeps_its_end(compose):
    async with sample(compose()) as it:
        with override_max_exec_output_size(9):
            assert await output(it, "seq", "8") == "5\n6\n7\n8"
            assert await output(it, "seq", "1000") == "999\n1000"


async def test_connection_opens_a_shell_until_the_sandbox_has_ended(compose):
    async with sample(compose()) as it:
        command = (await it.connection(user="app")).command
        shell = subprocess.run(command, shell=True, input=b"id -un", capture_output=True)
        assert shell.stdout == b"app\n"
    with pytest.raises(ConnectionError):
        await it.connection()
    with pytest.raises(util.SandboxUnavailableError):
        await it.exec(["true"])


async def test_image_that_is_marked_as_local_is_never_pulled(compose, binary):
    keys = {"image": "localhost/mine", "x-local": True}
    with pytest.raises(SandboxError, match="marked as local"):
        await Hutch.task_init("task", str(compose(**keys)))
    build = [binary, "image", "build", "-qt", keys["image"], compose("ENV MINE=1").parent]
    subprocess.run(build, check=True)
    async with sample(compose(**keys)) as it:
        assert await output(it, "sh", "-c", "echo $MINE") == "1"


async def test_cancelled_build_is_ended(compose):
    seconds = str(random.randrange(10**8, 10**9))

    def is_running():
        return any(it.info["cmdline"] == ["sleep", seconds] for it in process_iter(["cmdline"]))

    build = asyncio.create_task(
        Hutch.task_init("task", str(compose(f'RUN ["sleep", "{seconds}"]')))
    )
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not is_running():
            assert not build.done(), build.exception()
            await asyncio.sleep(0.05)
        build.cancel()
        await asyncio.wait([build])
        while is_running():
            await asyncio.sleep(0.05)
    assert build.cancelled()
