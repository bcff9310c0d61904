"""The namespaces, and what the workload may not bring along or win back."""

import os
import socket
import uuid

import pytest

import host

NAMESPACES = ["user", "mnt", "net", "pid", "ipc", "uts", "cgroup"]
NEW_USER_NAMESPACE = "libc('unshare', 0x10000000)"


@pytest.mark.guest
def test_every_namespace_is_new(hutch):
    links = [f"/proc/self/ns/{name}" for name in NAMESPACES]
    inside = hutch.run("readlink", *links).out.split()
    assert len(inside) == len(NAMESPACES)
    assert set(inside).isdisjoint(hutch.outside("readlink", *links).out.split())


@pytest.mark.guest
def test_server_on_the_hosts_loopback_is_out_of_reach(hutch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.socket().connect({server.getsockname()})"
        assert hutch.attempt(connect) in {"ECONNREFUSED", "EACCES"}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert hutch.attempt_outside(connect) == "ok"


@pytest.mark.parametrize("kind", ["abstract", "path"])
def test_hosts_unix_socket_is_out_of_reach(hutch, kind):
    address = f"\0{uuid.uuid4()}" if kind == "abstract" else str(hutch.folder / "socket")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        if kind == "path":
            os.chmod(address, 0o777)
        connect = f"socket.socket(socket.AF_UNIX).connect({address!r})"
        assert hutch.attempt(connect) in {"ECONNREFUSED", "ENOENT"}
        assert hutch.attempt_outside(connect) == "ok"


def test_loopback_is_the_only_interface_with_an_address_or_route(hutch):
    assert hutch.sh("tail -n +2 /proc/net/route").out == ""
    addresses = hutch.sh("cat /proc/net/if_inet6; true").out.splitlines()
    assert {line.split()[-1] for line in addresses} <= {"lo"}


def test_host_processes_are_out_of_sight_and_reach(hutch):
    with hutch.running("echo ready; exec cat") as neighbour:
        probe = f"os.kill({neighbour.pid}, 0)"
        assert hutch.attempt(probe) == "ESRCH"
        assert hutch.attempt_outside(probe) == "ok"
        assert len(hutch.sh("echo /proc/[0-9]*").out.split()) == 1


@pytest.mark.guest
def test_workload_has_no_capabilities_and_can_gain_none(hutch):
    status = host.parse_status(hutch.run("cat", "/proc/self/status").out)
    for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"):
        assert int(status[name], 16) == 0, name
    assert status["NoNewPrivs"] == "1"
    assert status["Seccomp"] == "2"


@pytest.mark.guest
@pytest.mark.parametrize("without", [(), ("--without", "seccomp")])
def test_no_further_user_namespace_can_be_made(hutch, without):
    assert hutch.attempt(NEW_USER_NAMESPACE, *without) in {"EPERM", "ENOSPC"}
    assert hutch.attempt_outside(NEW_USER_NAMESPACE) == "ok"


def test_only_the_standard_descriptors_are_inherited(hutch):
    code = "import os; print([n for n in range(1024) if os.path.lexists(f'/proc/self/fd/{n}')])"
    with hutch.write("private").open() as file:
        how = {"pass_fds": [file.fileno()]}
        assert hutch.python(code, **how).out == "[0, 1, 2]"
        assert hutch.attempt_outside(f"os.fstat({file.fileno()})", **how) == "ok"


def test_host_mounts_are_gone_rather_than_covered(hutch):
    mounts = [line.split() for line in hutch.run("cat", "/proc/self/mountinfo").out.splitlines()]
    assert [fields[fields.index("-") + 1] for fields in mounts if fields[4] == "/"] == ["tmpfs"]
    assert hutch.sh("ls -A /..").out == hutch.sh("ls -A /").out


@pytest.mark.parametrize("folder", ["/", "/etc", "/usr", "/usr/bin", "/dev"])
@pytest.mark.parametrize("without", [(), ("--without", "landlock")])
def test_system_is_read_only(hutch, folder, without):
    create = "open('{}/made-by-a-test', 'x'); os.unlink('{}/made-by-a-test')"
    assert hutch.attempt(create.replace("{}", folder), *without) in {"EROFS", "EACCES"}
    assert hutch.attempt(create.replace("{}", "/tmp"), *without) == "ok"


def test_scratch_is_private_to_each_run(hutch):
    paths = [f"{folder}/{uuid.uuid4()}" for folder in ("/tmp", "/dev/shm", "/home/user")]
    with hutch.running(f"touch {' '.join(paths)} && echo ready && exec cat"):
        assert not any(os.path.exists(path) for path in paths)
        assert hutch.sh("find /tmp /dev/shm /home/user -type f").out == ""
    assert hutch.sh("find /tmp /dev/shm /home/user -type f").out == ""


def test_init_reaps_orphans(hutch):
    code = """
        import os, subprocess, time
        orphan = subprocess.check_output(["sh", "-c", "true & echo $!"], text=True).strip()
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.01)
        print("reaped")
    """
    assert hutch.python(code, "--timeout", "60").out == "reaped"


def test_workload_cannot_kill_init(hutch):
    assert hutch.sh("kill -KILL 1; kill -STOP 1; sleep 0.1; echo alive").out == "alive"
