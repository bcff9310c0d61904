"""A policy over files: reads of read-only grants, and writable grants."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import outer
from harness import PYTHON
from live import ask, started
from policies import ANY_GRANT, held, policy

AGENT_ONLY = """
package agent.sandbox

allow[true] {
    input.action == "read_file"
    startswith(input.path, "/data/agent/")
}
"""
OPEN_FILES = 'allow if { input.action == "read_file"; contains(input.path, "/open/") }'

PANDAS = """
import os, sys, pandas

os.symlink("/data/agent/sales.csv", "/tmp/allowed")
os.symlink("/data/wages.csv", "/tmp/refused")
os.chdir("/data/agent")
for path in sys.argv[1:]:
    try:
        print(pandas.read_csv(path).units.sum())
    except PermissionError:
        print("refused")
"""

# Opens a path that changes meanwhile, until it has seen each of its meanings often. One of them is
# a file that is not judged, whose open the supervisor leaves to the kernel.
RACE = """
import collections, ctypes, errno, json, os, sys, threading

libc, (top, way) = ctypes.CDLL(None, use_errno=True), sys.argv[1:]
with open("/dev/shm/file", "w") as own:
    own.write("own")
folders = (f"{top}/open", f"{top}/shut", "/dev/shm", f"{top}/shut")
targets = [f"{folder}/file".encode() for folder in folders]
path = ctypes.create_string_buffer(b"/dev/shm/link", 4096)

def rewrite():
    while True:
        for target in targets:
            ctypes.memmove(path, target, len(target) + 1)

def swap():
    while True:
        for target in targets:
            os.symlink(target, "/dev/shm/next")
            os.rename("/dev/shm/next", "/dev/shm/link")

threading.Thread(target=globals()[way], daemon=True).start()
seen = collections.Counter()
while min(seen["public"], seen["own"], seen["secret"] + seen["refused"]) < 50:
    fd = libc.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if fd >= 0:
        buffer = ctypes.create_string_buffer(9)
        libc.read(fd, buffer, 8)
        seen[buffer.value.decode()] += 1
        libc.close(fd)
    elif ctypes.get_errno() == errno.EACCES:
        seen["refused"] += 1
print(json.dumps(seen))
"""


@pytest.fixture
def data(hutch):
    hutch.write("data/open/file", "public")
    hutch.write("data/shut/file", "secret")
    return hutch.folder / "data"


@pytest.fixture
def judged(hutch, data):
    return (*policy(hutch, OPEN_FILES), "--ro", f"{data}:/data")


def test_pandas_reads_below_data_agent_and_nothing_else(hutch, venv):
    hutch.write("data/agent/sales.csv", "units\n40\n2\n")
    hutch.write("data/wages.csv", "units\n7\n")
    (hutch.folder / "data/agent/out.csv").symlink_to("../wages.csv")
    (hutch.folder / "data/in.csv").symlink_to("/data/agent/sales.csv")
    allowed = ["/data/agent/sales.csv", "sales.csv", "../in.csv", "/tmp/allowed"]
    refused = ["/data/wages.csv", "../wages.csv", "/data/agent/../wages.csv", "out.csv"]
    refused += ["/tmp/refused"]
    command = ("--ro", "data:/data", venv / "bin/python", "-c", PANDAS)
    result = hutch.run("--policy", hutch.write("p.rego", AGENT_ONLY), *command, *allowed, *refused)
    assert result.out.split() == ["42"] * 4 + ["refused"] * 5
    assert result.messages("/data/wages.csv")
    assert hutch.run(*command, *refused).out.split() == ["7"] * 5


@pytest.mark.parametrize("way", ["rewrite", "swap"])
@pytest.mark.parametrize("dest", ["/data", "/tmp/data"])
def test_path_that_keeps_changing_never_reads_a_refused_file(hutch, data, dest, way):
    def race(*options):
        command = ("--ro", f"{data}:{dest}", PYTHON, "-ISc", RACE, dest, way)
        return json.loads(hutch.run(*options, *command).out)

    assert "secret" not in race(*policy(hutch, OPEN_FILES))
    assert "secret" in race()


@pytest.mark.guest
def test_only_allowed_files_are_read_and_names_stay_visible(hutch, judged):
    script = "cat /data/open/file /data/shut/file; ls /data/shut; stat -c %s /data/shut/file"
    result = hutch.sh(script, *judged)
    assert result.out == "publicfile\n6"
    assert "Permission denied" in result.stderr


@pytest.mark.parametrize("dest", ["/data", "/tmp/a/b", "/home/user/d", "/etc/app", "/srv/data"])
def test_landlock_refuses_what_the_supervisor_does_not_open(hutch, data, dest):
    # The supervisor follows no link in /proc, so this open is left to the kernel.
    code = f"open('/proc/self/fd/%d' % os.open('{dest}/shut/file', os.O_PATH))"
    grants = ("--ro", f"{data}:{dest}", "--cow", f"{hutch.mkdir('work')}:/srv/work")
    rules = policy(hutch, OPEN_FILES, ANY_GRANT)
    assert hutch.attempt(code, *grants) == "ok"
    assert hutch.attempt(code, *grants, *rules) == "EACCES"
    assert hutch.run(*grants, *rules, "cat", f"{dest}/open/file").out == "public"


@pytest.mark.parametrize(
    "code",
    [
        "os.waitpid(os.posix_spawn('/data/shut/true', ['true'], {}), 0)",
        "libc('prctl', 4, 0); open('/data/shut/file')",
        "libc('syscall', 437, -100, b'/data/shut/file', bytes(24), ctypes.c_size_t(24))",
        "open('/proc/self/root/data/shut/file')",
        "os.open('shut/file', os.O_CREAT, dir_fd=os.open('/data', os.O_PATH))",
    ],
    ids=["exec", "undumpable", "openat2", "proc", "dirfd"],
)
def test_no_other_way_leads_to_a_refused_file(hutch, data, judged, code):
    with open("/bin/true", "rb") as program:
        hutch.write("data/shut/true", program.read(), 0o755)
    rule = {"reason": "A call that is not judged.", "action": "allow", "syscalls": ["openat2"]}
    profile = json.dumps({"version": 1, "extends": "default", "groups": [rule]})
    wide = ("--seccomp", hutch.write("wide.json", profile))
    assert hutch.attempt(code, *wide, "--ro", f"{data}:/data") == "ok"
    assert hutch.attempt(code, *wide, *judged) == "EACCES"


@pytest.mark.parametrize("call", ["link", "rename"])
def test_refused_file_cannot_be_brought_into_scratch(hutch, data, call):
    code = f"os.{call}('/tmp/data/shut/file', '/tmp/mine')"
    assert hutch.attempt(code, *policy(hutch, OPEN_FILES), "--ro", f"{data}:/tmp/data") == "EXDEV"
    assert hutch.attempt(f"open('/tmp/a', 'w'); os.{call}('/tmp/a', '/tmp/mine')") == "ok"


def test_allowed_open_behaves_like_the_kernels(hutch, data, judged):
    (data / "open/link").symlink_to("file")
    hutch.write("data/open/locked", mode=0)
    code = """
        import ctypes, errno, os, resource
        libc = ctypes.CDLL(None, use_errno=True)
        def show(name, flags=0):
            fd = libc.openat(folder, name, flags, 0)
            if fd < 0:
                return print(errno.errorcode[ctypes.get_errno()])
            print(fd, os.get_inheritable(fd), os.get_blocking(fd), os.read(fd, 9))
        folder = os.open("/data/open", os.O_RDONLY)
        for flags in ("RDONLY CLOEXEC NONBLOCK CREAT NOFOLLOW DIRECTORY RDWR TRUNC").split():
            show(b"link", getattr(os, "O_" + flags))
        show(b"locked"), show(b"missing"), show(b"file/"), show(b"../../../data/open/file")
        resource.setrlimit(resource.RLIMIT_NOFILE, (4, 4))
        show(b"file")
    """
    assert hutch.python(code, *judged).out == hutch.python(code, "--ro", f"{data}:/data").out


def test_fifo_is_refused_and_holds_nothing_up(hutch, data, judged):
    os.mkfifo(data / "open/pipe")
    result = hutch.sh("cat /data/open/pipe /data/open/file; true", *judged)
    assert result.out == "public"
    assert "pipe: Permission denied" in result.stderr


def test_grants_in_scratch_keep_their_neighbours(hutch, data):
    out, inner = hutch.mkdir("out"), hutch.mkdir("data/shut/inner")
    single = hutch.write("open/single", "!")
    grants = ("--ro", data, "--rw", out, "--rw", inner, "--ro", single, "--cwd", data)
    script = "cat open/file ../open/single | tee ../out/a >shut/inner/b; ! cat shut/file"
    result = hutch.sh(script, *policy(hutch, OPEN_FILES, ANY_GRANT), *grants)
    assert result.out == ""
    assert (out / "a").read_text() == (inner / "b").read_text() == "public!"
    assert result.messages(f"not asked about reads below the writable {out}")


def test_read_only_part_of_a_writable_grant_is_not_judged(hutch, data):
    grants = ("--rw", data, "--ro", data / "shut")
    result = hutch.run(*policy(hutch, ANY_GRANT), *grants, "cat", data / "shut/file")
    assert result.out == "secret"
    assert result.messages("not asked about reads")


def test_grant_that_cannot_be_judged_is_refused(hutch, data, venv):
    rules, out = policy(hutch, OPEN_FILES, ANY_GRANT), hutch.mkdir("out/data").parent
    for options, named in [
        (("--ro", data, "--without", "landlock"), "--without landlock"),
        (("--ro", data, "--without", "seccomp"), "--without seccomp"),
        (("--ro", data, "--without", "namespaces"), "--without namespaces"),
        (("--ro", "/usr/share:/data"), "/usr"),
        (("--ro", f"{data}:/usr/share"), "/usr"),
        (("--ro", f"{data}:/tmp"), "/tmp"),
        (("--ro", f"{data}:/out/data", "--rw", f"{out}:/out"), "/out"),
        (("--ro", f"{venv}/lib:/data", "--toolchain", venv / "bin/python"), venv),
        (("--ro", "/dev/zero:/data"), "plain files"),
    ]:
        hutch.run(*rules, *options, "/bin/true").assert_refused("could not be enforced", named)
    assert hutch.run(*rules, "--without", "landlock", "/bin/true").code == 0


@pytest.mark.root
def test_supervisor_has_no_more_rights_than_the_workload(hutch, data, judged):
    os.chown(hutch.write("data/open/others", "theirs", 0o600), 1234, 1234)
    assert hutch.attempt("open('/data/open/others')", *judged) == "EACCES"
    (data / "open/others").chmod(0o604)
    assert hutch.attempt("open('/data/open/others')", *judged) == "ok"


@pytest.mark.ordinary
def test_proc_in_a_grant_does_not_show_the_supervisor(hutch, data, judged):
    with_proc = outer.with_mount(hutch, "/proc", hutch.mkdir("data/open/proc"))
    assert with_proc.attempt("os.stat('/data/open/proc/1')", *judged) == "ok"
    assert with_proc.attempt("open('/data/open/proc/self/environ')", *judged) == "EACCES"


def test_held_open_blocks_no_other_call(hutch, data):
    rules = policy(hutch, OPEN_FILES, 'ask if contains(input.path, "/shut/")')
    with started(hutch, *rules, "--ro", data) as box, ThreadPoolExecutor() as pool:
        for answer, expected in [("approve", "secret"), ("deny", "")]:
            waiting = pool.submit(box.exec, "cat", data / "shut/file")
            request = held(box)
            assert request["input"]["path"] == f"{data}/shut/file"
            assert box.exec("cat", data / "open/file").out == "public"
            assert hutch.call(answer, box.id, request["id"]).code == 0
            assert waiting.result().stdout == expected


@pytest.mark.parametrize("when", ["launch", "later"])
def test_live_grant_is_judged_until_it_is_revoked(hutch, data, when):
    reopen = f"import os; open('/proc/self/fd/%d' % os.open('{data}/shut/file', os.O_PATH))"
    at_launch = ("--ro", data) if when == "launch" else ()
    with started(hutch, *policy(hutch, OPEN_FILES), *at_launch) as box:
        for _ in range(2):
            mark = ask(box, "snapshot")["mark"]
            assert hutch.call("grant", box.id, "--ro", data).code == 0
            ask(box, "rollback", mark=mark)
            assert box.exec("cat", data / "open/file", data / "shut/file").stdout == "public"
            assert "PermissionError" in box.exec(PYTHON, "-ISc", reopen).stderr
            assert hutch.call("revoke", box.id, "--path", data).code == 0
            assert "No such file" in box.exec("cat", data / "open/file").stderr


def test_rule_that_outlasts_a_revoke_never_lies_in_a_judged_grant(hutch, data):
    rules = policy(hutch, OPEN_FILES, ANY_GRANT)
    with started(hutch, *rules, "--rw", data / "shut") as box:
        assert hutch.call("revoke", box.id, "--path", data / "shut").code == 0
        hutch.call("grant", box.id, "--ro", data).assert_refused("keeps that rule")
        assert hutch.call("grant", box.id, "--ro", data / "open").code == 0
    with started(hutch, *rules, "--ro", data, "--rw", data / "shut") as box:
        hutch.call("revoke", box.id, "--path", data / "shut").assert_refused("stay in reach")


@pytest.mark.parametrize("access", ["rw", "cow"])
def test_writable_grant_needs_the_policy(hutch, data, access):
    wanted = json.dumps(["grant", f"{data}/open", access])
    rules = policy(hutch, f"allow if [input.action, input.path, input.access] == {wanted}")
    assert hutch.run(*rules, f"--{access}", "data/open:/work", "touch", "/work/new").code == 0
    refused = hutch.run(*rules, f"--{access}", "data/shut:/work", "touch", "/work/new")
    assert refused.code == 126
    assert refused.messages(f"{data}/shut")
    assert not (data / "shut/new").exists()


def test_later_writable_grant_needs_the_policy(hutch, data):
    rules = policy(hutch, 'ask if endswith(input.path, "/open")')
    with started(hutch, *rules) as box, ThreadPoolExecutor() as pool:
        assert hutch.call("grant", box.id, "--rw", data / "shut").messages("no rule")
        assert box.exec("ls", data / "shut").code != 0
        granting = pool.submit(hutch.call, "grant", box.id, "--rw", data / "open")
        request = held(box)
        assert box.exec("ls", data / "open").code != 0
        hutch.call("approve", box.id, request["id"])
        assert granting.result().code == 0
        assert box.exec("touch", data / "open/new").code == 0


def test_policy_file_is_never_in_a_writable_grant(hutch, data):
    rules = policy(hutch, ANY_GRANT, name="rules/policy.rego")
    (data / "link").symlink_to(rules[1])
    for source, grant in [(rules[1], "rules"), (rules[1], rules[1]), (data / "link", data)]:
        hutch.run("--policy", source, "--rw", grant, "true").assert_refused("its own policy")
    with started(hutch, *rules, "--rw", data) as box:
        hutch.call("grant", box.id, "--rw", rules[1].parent).assert_refused("its own policy")
