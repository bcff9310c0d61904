"""What `--audit` records, and that the log is whole and out of the sandbox's reach."""

import fcntl
import json
import os
import socket
import subprocess
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest

from applying import Project
from audit_log import records
from harness import PATIENCE_SECONDS, PYTHON
from live import ask, eventually, started
from marks import rollback, snapshot

AUDIT = ("--audit", "log.jsonl")
NO_NAMESPACES = ("--without", "namespaces")
ENVELOPE = {"version", "timestamp", "sandbox", "labels", "seq", "prev", "hash"}

# Prints each way of reaching the path in its argument that works.
MEDDLE = """
import os, sys
path = sys.argv[1]
for name, attempt in {
    "read": lambda: open(path).read(),
    "append": lambda: open(path, "a").close(),
    "link": lambda: os.link(path, path + ".link"),
    "truncate": lambda: os.truncate(path, 0),
    "move its folder": lambda: os.rename(os.path.dirname(path), "aside"),
    "move": lambda: os.rename(path, path + ".moved"),
    "remove": lambda: os.remove(path),
}.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""


@pytest.fixture
def log(hutch):
    return hutch.folder / "log.jsonl"


def story(log):
    """The records without the fields that differ from run to run."""
    varying = ENVELOPE | {"pid", "wall_ms", "cpu_ms", "peak_memory_bytes"}
    return [{key: it[key] for key in it.keys() - varying} for it in records(log)]


def test_script_of_known_actions_yields_exactly_the_expected_records(hutch, log):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        def answer():
            with server.accept()[0] as client:
                client.recv(5, socket.MSG_WAITALL)
                client.sendall(b"goodbye")

        threading.Thread(target=answer, daemon=True).start()
        script = hutch.write(
            "work/script.py",
            f"import os, socket, subprocess, sys\n"
            f"subprocess.run(['/usr/bin/true', 'one'])\n"
            f"try: os.chroot('/')\n"
            f"except OSError: pass\n"
            f"client = socket.create_connection(('127.0.0.1', {port}))\n"
            f"client.sendall(b'hello')\n"
            f"assert client.makefile().read() == 'goodbye'\n"
            f"sys.exit(3)\n",
        )
        argv = [PYTHON, "-IS", str(script)]
        options = ("--ro", "work", "--allow-net", f"localhost:{port}", "--label", "user=ada")
        result = hutch.run(*AUDIT, *options, "--", *argv)
    assert result.code == 3, result
    host = {"number": 1, "host": "localhost", "port": port}
    told = story(log)
    # Where the links to these programs lead is up to the host.
    for record in told[1:3]:
        record.pop("target", None)
    assert told == [
        {
            "event": "start",
            "name": None,
            "argv": argv,
            "cwd": "/home/user",
            "options": {"ro": [str(script.parent)], "allow_net": [f"localhost:{port}"]},
            "enforced": result.report["enforced"],
        },
        {"event": "exec", "path": PYTHON, "argv": argv},
        {"event": "exec", "path": "/usr/bin/true", "argv": ["/usr/bin/true", "one"]},
        {"event": "denied_syscall", "syscall": "chroot", "errno": "EPERM", "count": 1},
        {"event": "connect", **host},
        {"event": "connection", **host, "refused": None, "sent_bytes": 5, "received_bytes": 7},
        {"event": "exit", "status": "exited", "exit_code": 3, "signal": None, "error": None},
    ]
    for record in records(log):
        assert (record["version"], record["sandbox"]) == (1, result.report["id"])
        assert record["labels"] == {"user": "ada"}
    assert result.report["audit_head"] == records(log)[-1]["hash"]


def test_live_sandbox_records_its_commands_grants_and_marks(hutch, log):
    data = str(hutch.mkdir("data"))
    with started(hutch, *AUDIT) as box:
        assert box.sh("exit 4").code == 4
        assert box.exec("sleep", "60", options=("--timeout", "1s")).code == 124
        assert box.exec("absent").code == 127
        assert hutch.call("grant", box.id, "--rw", "data").code == 0
        assert hutch.call("revoke", box.id, "--path", data).code == 0
        assert hutch.call("grant", box.id, "--ro", "/proc").code == 125
        rollback(box, snapshot(box))
        assert hutch.call("grant", box.id, "--ro", data, "--for", "100ms").code == 0
        eventually(lambda: b'"expired":true' in log.read_bytes())
        report = json.loads(hutch.call("stop", "--json", box.id).out)
    told = [it for it in story(log) if it["event"] != "exec"]
    expected = [
        {"event": "start", "argv": []},
        {"event": "command", "number": 1, "argv": ["/bin/sh", "-c", "exit 4"]},
        {"event": "finished", "number": 1, "status": "exited", "exit_code": 4},
        {"event": "command", "number": 2},
        {"event": "limit", "limit": "timeout", "value": "1s", "struck": True},
        {"event": "finished", "number": 2, "status": "timeout"},
        {"event": "command", "number": 3},
        {"event": "finished", "number": 3, "status": "setup_failed"},
        {"event": "grant", "kind": "rw", "target": data, "seconds": None},
        {"event": "revoke", "target": data, "expired": False},
        {"event": "grant", "kind": "ro", "target": "/proc"},
        {"event": "failed", "action": "grant"},
        {"event": "snapshot", "mark": 1},
        {"event": "rollback", "mark": 1},
        {"event": "grant", "kind": "ro", "target": data, "seconds": 0.1},
        {"event": "revoke", "target": data, "expired": True},
        {"event": "exit", "status": "signaled"},
    ]
    assert [
        {key: it.get(key) for key in want} for it, want in zip(told, expected, strict=True)
    ] == expected
    assert report["audit_head"] == records(log)[-1]["hash"]
    assert len(hutch.call("audit", "show", log).out.splitlines()) == len(records(log))


@pytest.mark.cgroup
def test_limits_are_recorded_when_they_change_and_when_they_strike(hutch, log):
    with started(hutch, *AUDIT) as box:
        assert hutch.call("limit", box.id, "--memory", "64M").code == 0
        assert box.exec(PYTHON, "-ISc", "b'x' * (200 << 20)").code == 137
    assert hutch.sh("sleep 9 & sleep 9 & sleep 9", *AUDIT, "--pids", "2").code != 0
    assert hutch.run(*AUDIT, "--max-output", "1K", "--", "yes").code == 137
    assert [(it["limit"], it["value"], it["struck"]) for it in records(log, "limit")] == [
        ("memory", "64M", False),
        ("memory", "64M", True),
        ("pids", "2", True),
        ("max_output", "1K", True),
    ]


def test_applies_are_recorded_with_every_path(hutch, log):
    project = Project.of(hutch, {"old": "text"})
    project.run("rm old; touch $(seq 150)")
    project.apply("--audit", log, "--label", "by=ada")
    events = [it["event"] for it in records(log)]
    assert events == ["start", "applying", "apply", "apply", "exit"]
    written = {path for it in records(log, "apply") for path in it["paths"]}
    assert written == {f"{project.path}/{name}" for name in ("old", *range(1, 151))}

    project.run("echo inside > 1")
    project.on_host("echo outside > 1")
    assert project.call("--audit", log).code == 125
    refused = records(log, "apply")[-1]
    assert refused["paths"] == []
    assert "conflict" in refused["error"]

    with started(hutch, *AUDIT, "--cow", project.path) as box:
        assert box.exec("touch", project.path / "live").code == 0
        assert ask(box, "apply")["event"] == "applied"
    assert records(log, "apply")[-1]["paths"] == [f"{project.path}/live"]


@pytest.mark.once
def test_apply_cannot_replace_the_log_that_records_it(hutch):
    project = Project.of(hutch, {"log.jsonl": ""})
    project.run("echo forged > log.jsonl")
    assert project.call(*AUDIT).code == 125
    assert records(project.path / "log.jsonl")[-1]["exit_code"] == 125


@pytest.mark.once
@pytest.mark.parametrize(
    "words",
    [
        ("run", *AUDIT, "--ro", "absent", "--", "true"),
        ("run", *AUDIT, "--label", "bare", "--", "true"),
        ("run", *AUDIT, "--report", "absent/report", "--", "true"),
        ("run", *AUDIT, "--", "absent"),
        ("start", *AUDIT, "--ro", "absent"),
    ],
    ids=" ".join,
)
def test_failed_setup_is_recorded(hutch, log, words):
    result = hutch.call(*words)
    first, *_, last = records(log)
    assert (first["event"], last["event"], last["status"]) == ("start", "exit", "setup_failed")
    assert result.messages(last["error"])


@pytest.mark.once
def test_values_of_variables_and_credentials_are_never_logged(hutch, log):
    config = hutch.write("config.toml", "env = { FILED = 'hush-1' }")
    options = ("--config", config, "--env", "SET=hush-2", "--env", "PASSED")
    result = hutch.sh("env", *AUDIT, "--audit-files", *options, env={"PASSED": "hush-3"})
    assert result.out.count("hush") == 3
    with started(hutch, *AUDIT) as box:
        assert "hush-4" in box.sh("env", "--env", "LIVE=hush-4").out
    broken = hutch.write("broken.json", '{"env": "TOKEN=hush-5"}')
    hutch.run(*AUDIT, "--config", broken, "--", "true").assert_refused("broken.json")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        hutch.run(*AUDIT, "--policy", f"http://ada:hush-6@{address}/?key=hush-7", "--", "true")
        hutch.run(*AUDIT, "--policy", f"http://ada:hush-8@{address}", "--", "true")
    assert records(log)[0]["options"]["env"] == ["FILED", "SET", "PASSED"]
    assert records(log, "start")[-1]["options"]["policy"] == f"http://{address}"
    assert "hush" not in log.read_text()


@pytest.mark.once
@pytest.mark.parametrize(
    ("labels", "named"),
    [
        (["user"], "KEY=VALUE"),
        (["=ada"], "KEY=VALUE"),
        (["user=" + "a" * 257], "256"),
        (["user=\udcff"], "UTF-8"),
        ([f"key{number}=x" for number in range(33)], "32"),
    ],
    ids=["bare", "no key", "long", "bytes", "many"],
)
def test_bad_label_is_refused(hutch, labels, named):
    hutch.run(*(f"--label={label}" for label in labels), "--", "true").assert_refused(named)


@pytest.mark.once
def test_dry_run_names_the_log_and_writes_nothing(hutch, log):
    assert "log.jsonl" in hutch.call("run", "--dry-run", *AUDIT, "--rw", ".", "--", "true").out
    assert not log.exists()


@pytest.mark.parametrize("flag", ["--rw", "--ro", "--cow"])
def test_log_in_a_granted_folder_is_out_of_reach(hutch, flag):
    folder = hutch.write("work/logs/other", "text").parent
    meddle = (flag, ".", "--", PYTHON, "-ISc", MEDDLE)
    how = {"cwd": folder.parent}
    assert hutch.run("--audit", "logs/log", *meddle, "logs/log", **how).out == ""
    assert records(folder / "log")[-1]["exit_code"] == 0
    assert "read" in hutch.run("--audit", "logs/log", *meddle, "logs/other", **how).out


@pytest.mark.once
def test_no_hint_suggests_a_grant_of_the_log(hutch):
    hutch.write("work/.env", "text")
    cat = ("--audit", "work/log", "--ro", "work", "--cwd", hutch.folder / "work", "cat")
    (line,) = hutch.run(*cat, "log").messages("add --ro")
    assert "work/.env" in line
    assert "work/log" not in line


def test_later_grant_does_not_show_the_log(hutch):
    folder = hutch.write("work/other", "text").parent
    with started(hutch, "--audit", "work/first") as box:
        log = (folder / "first").rename(folder / "rotated")
        hutch.call("grant", box.id, "--ro", log).assert_refused("audit log")
        assert hutch.call("grant", box.id, "--rw", folder).code == 0
        assert box.exec(PYTHON, "-ISc", MEDDLE, log).out == ""
        assert "append" in box.exec(PYTHON, "-ISc", MEDDLE, folder / "other").out
    assert records(log)[-1]["event"] == "exit"


def test_without_namespaces_the_log_must_lie_outside_the_grants(hutch, log):
    hutch.run(*NO_NAMESPACES, *AUDIT, "--rw", ".", "--", "true").assert_refused("the audit log")
    other = hutch.write("work/other")
    meddle = (*NO_NAMESPACES, *AUDIT, "--rw", "work", "--", PYTHON, "-ISc", MEDDLE)
    assert hutch.run(*meddle, log).out == ""
    assert "append" in hutch.run(*meddle, other).out


def test_log_that_could_be_reached_another_way_is_refused(hutch, log):
    victim = hutch.write("private/victim", "text")
    work = hutch.mkdir("work")
    (work / "link").symlink_to(victim)
    (work / "folder").symlink_to(victim.parent)
    os.link(hutch.write("work/twin"), work / "hard")
    os.mkfifo(work / "pipe")
    for name, why in [
        ("link", "link"),
        ("folder/victim", "planted"),
        ("hard", "hard links"),
        ("pipe", "regular file"),
        ("absent/log", "no such file"),
    ]:
        hutch.run("--audit", work / name, "--rw", work, "--", "true").assert_refused(why)
    assert victim.read_text() == "text"
    hutch.run(*AUDIT, "--rw", log, "--", "true").assert_refused("it is the audit log")
    hutch.call("run", *AUDIT, "--report", log, "--", "true").assert_refused("overwrite")
    with log.open("a") as output:
        hutch.run(*AUDIT, "--", "echo", "forged", stdout=output).assert_refused("standard stream")
    assert len(records(log, "exit")) == 2


def test_nothing_runs_if_the_start_cannot_be_written(hutch, log):
    hutch.write(log, "\n" * 2000)
    cramped = hutch.within("prlimit", "--fsize=2048")
    cramped.run(*AUDIT, "--", "echo", "ran").assert_refused("log.jsonl", "too large")


def test_sandbox_stops_when_the_log_is_full(hutch, log):
    cramped = hutch.within("prlimit", "--fsize=20000")
    result = cramped.sh("for i in $(seq 200); do /bin/echo $i; done; while :; do :; done", *AUDIT)
    assert (result.code, result.report["status"]) == (125, "audit_failed")
    # The shell may be killed half way through a line of its own.
    assert "log.jsonl can't be written" in result.stderr
    logged = [it["argv"][1] for it in records(log, "exec") if it["argv"][0] == "/bin/echo"]
    assert logged
    assert set(result.stdout.split()) <= set(logged)
    assert result.report["audit_head"] == records(log)[-1]["hash"]


def test_live_sandbox_stops_when_its_log_is_deleted(hutch, log):
    with started(hutch, *AUDIT, "--report", "report") as box:
        assert box.exec("echo", "ran").out == "ran"
        log.unlink()
        box.exec("echo", "ran").assert_refused("deleted")
        eventually((hutch.folder / "report").read_text)
    assert json.loads((hutch.folder / "report").read_text())["status"] == "audit_failed"


def test_log_cut_by_sigkill_shows_and_verifies_up_to_the_cut(hutch, log):
    with hutch.running("/bin/echo ready; while :; do /bin/true; done", *AUDIT) as process:
        process.kill()
    assert "/bin/echo ready\n" in hutch.call("audit", "show", log).stdout
    result = hutch.call("audit", "verify", "--json", log)
    found = json.loads(result.stdout)
    assert (result.code, found["status"], found["tampered"]["count"]) == (2, "unfinished", 0)
    assert found["records"] == log.read_bytes().count(b"\n")


@pytest.mark.once
def test_torn_line_spoils_no_other_sandbox(hutch, log):
    def tear():
        with log.open("ab") as file:
            file.write(b'{"version":1,"timestamp":"20')

    tear()
    with started(hutch, *AUDIT) as box:
        tear()
        assert box.exec("true").code == 0
    found = json.loads(hutch.call("audit", "verify", "--json", log).stdout)
    assert (found["status"], found["records"]) == ("unfinished", 5)
    assert [note["line"] for note in found["unfinished"]["first"]] == [1, 3]
    assert hutch.call("audit", "verify", "--sandbox", box.id, log).code == 0


@pytest.mark.once
def test_many_sandboxes_share_one_log(hutch, log):
    def run(number):
        script = f"for i in $(seq 20); do /bin/true {'x' * 3000}; done"
        return hutch.sh(script, *AUDIT, "--label", f"job={number}").report["audit_head"]

    with ThreadPoolExecutor(8) as pool:
        heads = list(pool.map(run, range(8)))
    assert len(records(log, "exec")) == 8 * 22
    verified = hutch.call("audit", "verify", *(f"--head={head}" for head in heads), log)
    assert verified.out == f"intact: {8 * 24} records of 8 sandboxes"


@pytest.mark.once
def test_stopped_writer_does_not_hold_up_the_others(hutch, log):
    with hutch.write(log).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert hutch.sh("for i in $(seq 300); do /bin/true; done", *AUDIT).code == 0
    assert len(records(log, "exec")) == 302


@pytest.mark.once
def test_flood_is_bounded_and_counted_exactly(hutch, log):
    # Each unknown call is a denial of its own, and large records use up the allowance sooner.
    code = "import ctypes; [ctypes.CDLL(None).syscall(call) for call in range(1000, 4000)]"
    labels = [f"--label=key{number}={'x' * 256}" for number in range(32)]
    script = f"{PYTHON} -ISc '{code}'; /bin/true between; {PYTHON} -ISc '{code}'"
    assert hutch.sh(script, *AUDIT, *labels).code == 0
    kept, counts = records(log, "denied_syscall"), records(log, "dropped")
    assert {it["kind"] for it in counts} == {"denied_syscall"}
    assert len(kept) + sum(it["count"] for it in counts) == 6000
    assert len(kept) + len(counts) < 1000
    assert ["/bin/true", "between"] in [it["argv"] for it in records(log, "exec")]


@pytest.mark.once
def test_long_fields_are_cut_and_marked(hutch, log):
    assert hutch.run(*AUDIT, "--", "true", *["é" * 50_000] * 10).code == 0
    start = records(log)[0]
    assert start["cut"] == ["argv"]
    assert start["argv"][1].startswith("ééé")
    assert log.stat().st_size < 100_000
    assert "(cut)" in hutch.call("audit", "show", log).out


@pytest.mark.once
def test_control_characters_stay_text_in_the_log_and_on_the_terminal(hutch, log):
    nasty = "a\x1b[2J\r\n\x07\x7f\x9b\x85\u202e\u2066\u2028\U000e0041z"
    code = f"import os; os.execv('/bin/true', ['true', {nasty!a}, b'\\xff'])"
    assert hutch.python(code, *AUDIT, "--label", f"{nasty}={nasty}").code == 0
    assert hutch.run(*AUDIT, "--ro", nasty, "--", nasty, "\udcfe").code == 125
    assert records(log, "exec")[-1]["argv"] == ["true", nasty, "\\xff"]
    assert records(log, "start")[-1]["argv"] == [nasty, "\\xfe"]

    def show(*options):
        command = [hutch.binary, "audit", "show", *options, log]
        return subprocess.check_output(command, timeout=PATIENCE_SECONDS)

    for output in (log.read_bytes(), show(), show("--json")):
        text = output.decode()
        unseen = [it for it in text if unicodedata.category(it) in ("Cc", "Cf", "Zl", "Zp")]
        assert unseen == ["\n"] * len(records(log))
        assert "\\u001b[2J" in text
