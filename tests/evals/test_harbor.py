"""hutchbox.harbor, under `harbor run` and call by call."""

import asyncio
import json
import os
import shutil
from contextlib import asynccontextmanager

# Also compiles it, which a caller who can't write to the venv would do at every start.
import harbor.cli.main  # noqa: F401
import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from hutchbox import SandboxError
from hutchbox.harbor import HutchEnvironment

pytestmark = pytest.mark.anyio

REWARD = "#!/bin/bash\nif {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
TWO_USERS = {
    "task.toml": """agent = { user = "dev", network_mode = "no-network" }
        environment.env.WORD = 'set'""",
    "environment/Dockerfile": "FROM debian:bookworm-slim\nRUN useradd -m dev\nWORKDIR /home/dev",
    "solution/solve.sh": """#!/bin/bash
        curl -sf deb.debian.org/Packages || echo offline $WORD > seen
        touch /etc/mine; echo kept > /logs/artifacts/note""",
    "tests/test.sh": REWARD.format(
        '[[ "$(stat -c %U seen) $(<seen)" = "dev offline set" && ! -e /etc/mine ]]'
        " && curl -sfo /dev/null deb.debian.org/Packages"
    ),
}
SERVICE = {
    "task.toml": "",
    "environment/Dockerfile": """FROM debian:bookworm-slim
        WORKDIR /srv
        ENTRYPOINT ["sh", "-c", "python3 -m http.server 80 & exec \\"$@\\"", "-"]""",
    "environment/docker-compose.yaml": """services:
          main:
            build: {context: "${CONTEXT_DIR}"}
            image: ${MAIN_IMAGE_NAME}
            healthcheck: {test: [CMD, curl, -f, localhost], interval: 1m}
            volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]""",
    "solution/solve.sh": "#!/bin/bash\necho served > page",
    "tests/test.sh": REWARD.format("[[ $(curl -s localhost/page) = served ]]"),
}


@pytest.mark.ordinary
def test_harbor_scores_three_tasks_and_a_wrong_solution(evaluator):
    wrong = SERVICE | {"solution/solve.sh": "#!/bin/bash\necho other > page"}
    for name, files in {"two-users": TWO_USERS, "service": SERVICE, "wrong": wrong}.items():
        for path, text in {"instruction.md": "Go.", **files}.items():
            evaluator.write(f"tasks/{name}/{path}", text)
    shutil.copytree(evaluator.folder / "examples/harbor_task", evaluator.folder / "tasks/apt")
    options = ("--agent", "oracle", "--env", "hutchbox.harbor:HutchEnvironment")
    assert evaluator.outside("harbor", "run", "--path", "tasks", "--job-name", "job", *options).out
    job = evaluator.folder / "jobs/job"
    trials = [json.loads(it.read_text()) for it in job.glob("*/result.json")]
    assert [it["exception_info"] for it in trials] == [None] * 4
    rewards = {it["task_name"]: it["verifier_result"]["rewards"]["reward"] for it in trials}
    assert rewards == {"apt": 1, "two-users": 1, "service": 1, "wrong": 0}
    assert [it.read_text() for it in job.glob("two-users*/artifacts/**/note")] == ["kept\n"]
    assert evaluator.call("ps", "--json").out == "[]"


@pytest.fixture
def make(tmp_path, busybox):
    """An environment for a task with these files, whose image is the tiny one."""
    (folder := tmp_path / "task/environment").mkdir(parents=True)

    def environment(files=None, config=None, **options):
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        config = EnvironmentConfig(**{"docker_image": busybox, **(config or {})})
        paths = TrialPaths(tmp_path / "trial")
        return HutchEnvironment(folder, "task", "session", paths, config, **options)

    return environment


@asynccontextmanager
async def running(environment, force_build=False):
    await environment.start(force_build)
    try:
        yield environment
    finally:
        await environment.stop(delete=True)


async def output(environment, command, **how):
    return (await environment.exec(command, **how)).stdout.strip()


@pytest.mark.parametrize("services", ["main: {}, db: {image: db}", "db: {image: db}"])
def test_several_services_are_refused_before_anything_starts(make, services):
    """Harbor adds `main` itself, so a file may name only the others."""
    with pytest.raises(SandboxError, match=r"one service, and this task has 2 \(main, db\)"):
        make({"docker-compose.yaml": f"services: {{{services}}}"})


async def test_build_keeps_its_arguments_off_the_command_line(make, busybox, monkeypatch):
    started, start = [], asyncio.create_subprocess_exec
    monkeypatch.setattr(
        asyncio,
        "create_subprocess_exec",
        lambda *it, **how: started.extend(it) or start(*it, **how),
    )
    files = {
        "Dockerfile": f'FROM {busybox}\nARG KEY\nCOPY . /app\nRUN echo "$KEY" > /seen',
        "docker-compose.yaml": 'services: {main: {build: {args: {KEY: "${TOKEN}\\n="}}}}',
        ".env": "TOKEN=made-up",
    }
    async with running(make(files)) as it:
        assert await output(it, "cat /seen") == "made-up\n="
    assert "build" in started
    assert not [it for it in started if "made-up" in it]


@pytest.mark.parametrize(
    "keys",
    [
        "volumes: ['../..:/host:ro']",
        "volumes: ['./link:/host']",
        "env_file: ../../secrets",
        "build: ../..",
        "build: {dockerfile: ../../Dockerfile}",
        "x-hutch: {rw: ../..}",
        "build: {x-hutch: {allow_net: 'localhost:80'}}",
    ],
)
def test_task_reaches_nothing_of_the_host_but_its_own_folder(make, tmp_path, keys):
    (tmp_path / "secrets").write_text("KEY=made-up")
    (tmp_path / "task/environment/link").symlink_to(tmp_path)
    make({"docker-compose.yaml": "services: {main: {volumes: ['..:/task:ro'], build: ..}}"})
    with pytest.raises(SandboxError, match=r"outside the task's folder|can't set x-hutch"):
        make({"docker-compose.yaml": f"services: {{main: {{{keys}}}}}"})


async def test_prebuilt_image_gets_the_tasks_files_in_its_workdir(make):
    async with running(make({"data": "given"}, {"workdir": "/new/work"})) as it:
        assert await output(it, "pwd; cat data") == "/new/work\ngiven"


async def test_force_build_takes_the_dockerfile_over_the_prebuilt_image(make, busybox):
    for force_build in (False, True):
        async with running(make({"Dockerfile": f"FROM {busybox}\nENV BUILT=1"}), force_build) as it:
            assert await output(it, "echo $BUILT") == "1" * force_build


async def test_exec_has_harbors_users_variables_and_callbacks(make):
    heard = []

    async def listen(text, stream):
        heard.append((stream, text))

    async with running(make(config={"env": {"A": "task", "B": "task"}})) as it:
        with it.with_default_user("app"), it.scoped_exec_env({"C": "scope"}):
            assert await output(it, "echo $A $B $C", env={"B": "own"}) == "task own scope"
            assert [await output(it, "id -un", user=who) for who in (None, 0)] == ["app", "root"]
        with it.scoped_output_callback(listen):
            done = await it.exec("printf 1; printf 2 >&2; exit 3", cwd="/tmp")
        assert (done.stdout, done.stderr, done.return_code) == ("1", "2", 3)
        assert sorted(heard) == [("stderr", "2"), ("stdout", "1")]
        assert (await it.exec("true", cwd="/absent")).return_code
        with pytest.raises(SandboxError, match="absent"):
            await it.exec("true", user="absent")
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await it.exec("sleep 600", timeout_sec=1)
    with pytest.raises(SandboxError, match="not running"):
        await it.exec("true")


async def test_cancelled_agent_is_ended_and_the_verifier_can_go_on(make):
    async with running(make()) as it:
        await it.exec("sleep 601 >/dev/null 2>&1 &")
        agent = asyncio.create_task(it.exec("touch /begun; sleep 600"))
        while not await it.is_file("/begun"):
            await asyncio.sleep(0.02)
        agent.cancel()
        await asyncio.wait([agent])
        assert await output(it, "ps -o args | grep '^sleep 60'") == "sleep 601"


async def test_transfers_act_as_root_and_merge_folders(make, tmp_path):
    (tmp_path / "up/deep").mkdir(parents=True)
    (tmp_path / "up/deep/run").write_text("#!/bin/sh\necho ran")
    (tmp_path / "up/deep/run").chmod(0o755)
    (tmp_path / "down").mkdir()
    (tmp_path / "down/old").write_text("")
    async with running(make(user="app")) as it:
        await it.exec("touch /tmp/there")
        await it.upload_dir(tmp_path / "up", "/tmp")
        for target in ("/root", "/new/", "/other/name"):
            await it.upload_file(tmp_path / "up/deep/run", target)
        assert (
            await output(it, "/tmp/deep/run; ls /tmp; stat -c %a /tmp") == "ran\ndeep\nthere\n1777"
        )
        assert await output(it, "/root/run; /new/run; /other/name", user="root") == "ran\nran\nran"
        await it.exec("ln -s /etc/passwd /root/link", user="root")
        with pytest.warns(match="links that lead out"):
            await it.download_dir("/root", tmp_path / "down")
        await it.download_file("/root/run", tmp_path / "made/file")
    assert sorted(os.listdir(tmp_path / "down")) == ["old", "run"]
    assert (tmp_path / "made/file").read_text() == "#!/bin/sh\necho ran"


async def reachable(environment):
    fetch = "for it in a.org www.b.org c.org; do wget -qO/dev/null $it/page && echo $it; done"
    return (await output(environment, fetch)).split()


async def test_network_follows_each_phase(make, internet):
    closed, public = NetworkPolicy(network_mode="no-network"), NetworkPolicy()
    hosts = ["a.org", "*.b.org", "192.0.2.1", "192.0.2.0/24", "2001:db8::1", "2001:db8::/32"]
    listed = NetworkPolicy(network_mode="allowlist", allowed_hosts=hosts)
    async with running(make(network_policy=closed)) as it:
        assert await reachable(it) == []
        for policy, count in (public, 3), (listed, 2), (closed, 0):
            await it.set_network_policy(policy)
            assert await reachable(it) == ["a.org", "www.b.org", "c.org"][:count]


async def test_allow_net_says_what_is_public_and_opens_no_closed_task(make, internet):
    async with running(make(allow_net="c.org")) as it:
        assert await reachable(it) == ["c.org"]
        await it.set_network_policy(NetworkPolicy(network_mode="no-network"))
        assert await reachable(it) == []
    closed = {"docker-compose.yaml": "services: {main: {network_mode: none}}"}
    async with running(make(closed, allow_net="c.org")) as it:
        assert await reachable(it) == []


async def test_limits_are_the_tasks_unless_the_runner_sets_others(make):
    async with running(make(config={"memory_mb": 300, "storage_mb": 2000}, pids=77)) as it:
        limits = (await it.box.info())["enforced"]["limits"]
    assert limits == {"memory": 300 << 20, "disk": 2000 << 20, "pids": 77}


async def test_cpus_need_a_cgroup_only_if_the_runner_insists(make, caplog):
    how = {"config": {"cpus": 0.5}, "without": "cgroup"}
    async with running(make(**how)):
        assert "not held to 0.5 CPUs" in caplog.text
    with pytest.raises(SandboxError, match="cgroup"):
        await make(cpu_enforcement_policy="limit", **how).start(False)


@pytest.mark.cgroup
async def test_cpus_are_limited_where_there_is_a_cgroup(make, hutch):
    async with running(make(config={"cpus": 0.5})) as it:
        assert (await it.box.info())["enforced"]["limits"]["cpus"] == 0.5


async def test_runners_mounts_are_granted(make, tmp_path):
    (tmp_path / "out").mkdir(mode=0o755)
    mount = {"type": "bind", "source": str(tmp_path / "out"), "target": "/out"}
    async with running(make(mounts=[mount, mount | {"target": "/in", "read_only": True}])) as it:
        assert await output(it, "touch /out/a /in/b; ls /in") == "a"
    assert os.listdir(tmp_path / "out") == ["a"]
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o755


async def test_misspelt_option_is_named(make):
    with pytest.raises(SandboxError, match="memroy"):
        await make(memroy="1G").start(False)


async def test_trial_that_passed_its_storage_is_told_why_it_has_ended(make):
    async with running(make(config={"storage_mb": 2})) as it:
        assert (await it.exec("head -c 8000000 /dev/zero > /big; sleep 200")).return_code == 137
        with pytest.raises(SandboxError, match="disk limit"):
            await it.exec("true")


async def test_volume_over_a_part_of_a_mount_hides_that_part(make, tmp_path):
    for name in ("solution", "data"):
        (tmp_path / "task" / name).mkdir()
        (tmp_path / "task" / name / "file").write_text(name)
    compose = "services: {main: {volumes: ['${CONTEXT_DIR}/..:/task:ro', /task/solution]}}"
    async with running(make({"docker-compose.yaml": compose})) as it:
        assert await output(it, "cat /task/*/file") == "data"
