"""Each other feature works around a guest as it does without one."""

import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_server import KEY
from harness import PYTHON
from hutchbox import Job, Pool
from lab import ALLOWED, API, CURL, HELLO_URL
from live import eventually, started
from mcp_client import served
from policies import held

pytestmark = [pytest.mark.slow, pytest.mark.ordinary]


def test_a_policy_judges_each_read_and_the_home_is_kept(hutch, vm):
    data = hutch.write("data/open", "open ").parent
    hutch.write("data/closed", "closed")
    policy = hutch.write("p.rego", 'package agent.sandbox\nallow if input.path == "/data/open"\n')
    options = ("--home=h", "--policy", policy, f"--ro={data}:/data")
    assert hutch.sh("cat /data/open /data/closed >~/seen", *vm, *options).code == 1
    script = "cat seen; echo $GOMEMLIMIT $CODEX_SQLITE_HOME"
    assert hutch.sh(script, *vm, "--home=h").out == "open 181193931 /tmp"


@pytest.mark.network
def test_a_running_guest_is_given_hosts_and_secrets_and_loses_them(keyed, vm):
    with started(keyed, *vm, "--ask") as box:
        curl = " ".join(CURL)

        def assert_held():
            with ThreadPoolExecutor() as pool:
                asking = pool.submit(box.sh, f"{curl} {HELLO_URL}")
                assert keyed.call("deny", box.id, str(held(box)["id"])).code == 0
                assert asking.result().code != 0

        assert_held()
        assert keyed.call("grant", box.id, "--allow-net", ALLOWED).code == 0
        assert box.sh(f"{curl} {HELLO_URL}").out == "hello"
        assert keyed.call("grant", box.id, "--secret", f"KEY@{API}").code == 0
        private = f'{curl} -H "X-Api-Key: $KEY" https://{API}/private/hello; echo " $KEY"'
        answer, placeholder = box.sh(private).out.split()
        assert (answer, placeholder != KEY) == ("hello", True)
        assert keyed.call("revoke", box.id, "--host", ALLOWED).code == 0
        assert_held()


def test_a_port_is_published_later_and_changes_show_meanwhile(hutch, vm):
    project = hutch.mkdir("project")
    with started(hutch, *vm, "--cow", project, "--cwd", project, "--workspace=w") as box:
        script = f"echo new >a; {PYTHON} -m http.server -b 127.0.0.1 8000 >/tmp/log 2>&1 &"
        assert box.sh(script).code == 0
        assert "A a" in hutch.call("workspace", "diff", "w").stdout
        eventually(lambda: ":1F40" in box.exec("cat", "/proc/net/tcp").out)
        port = hutch.call("grant", box.id, "--publish=0:8000").out
        assert urllib.request.urlopen(f"http://127.0.0.1:{port}/a", timeout=60).read() == b"new\n"


def test_a_model_is_offered_only_what_a_guest_has(hutch, vm):
    with served(hutch, *vm) as server:
        tools = {it["name"] for it in server.ask("tools/list")["tools"]}
        assert tools == {"run_python", "run_command", "read_file", "write_file", "list_files"}
        assert re.search(r"Limits: (\d+) MiB", server.instructions)[1] == "192"


def test_a_jobs_peak_memory_is_unknown(in_vm):
    with Pool(size=1, python=PYTHON, quiet=True, **in_vm) as pool:
        [result] = pool.map([Job(command="cat f >g", files={"f": "x"}, collect=["g"])])
    assert (result.files, result.peak_memory_bytes) == ({"g": b"x"}, None)
    assert result.cpu_seconds > 0
