"""The inside looks enough like a Linux machine that ordinary programs work."""

import os
import signal

import pytest

import host
from live import started


@pytest.mark.guest
def test_python_runs(hutch):
    assert hutch.run("--", "python3", "-c", "print(6*7)").out == "42"


def test_user_and_host_have_names(hutch):
    script = "whoami; id -u; id -g; id -gn; echo $HOME; pwd; uname -n"
    expected = ["user", "1000", "1000", "user", "/home/user", "/home/user", "hutch"]
    assert hutch.sh(script).out.split() == expected


def test_name_services_answer(hutch):
    code = """
        import getpass, os, pwd, socket
        print(getpass.getuser(), pwd.getpwuid(os.getuid()).pw_dir)
        print(socket.gethostbyname("localhost"), socket.gethostbyname(socket.gethostname())[:4])
        print(socket.getservbyname("https"))
    """
    assert hutch.python(code).out.split() == ["user", "/home/user", "127.0.0.1", "127.", "443"]


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/home/user/.cache"])
def test_scratch_folders_are_writable(hutch, folder):
    script = f"mkdir -p {folder}/a {folder}/b && cd {folder} && echo hi >a/f && ln a/f b && cat b/f"
    assert hutch.sh(script).out == "hi"


def test_program_written_to_scratch_runs(hutch):
    assert hutch.sh("cp /bin/echo /tmp/echo && /tmp/echo hi").out == "hi"


def test_dev_holds_the_harmless_devices_alone(hutch):
    needed = {"null", "zero", "full", "random", "urandom", "tty", "shm", "pts", "ptmx", "fd"}
    assert set(hutch.run("ls", "/dev").out.split()) == needed | {"stdin", "stdout", "stderr"}


def test_devices_work(hutch):
    script = "echo >/dev/null && for d in zero random urandom; do head -c 4 /dev/$d; done | wc -c"
    assert hutch.sh(script).out == "12"
    assert hutch.attempt("os.write(os.open('/dev/full', os.O_WRONLY), b'x')") == "ENOSPC"


def test_pseudo_terminal_can_be_opened(hutch):
    assert hutch.python("import pty; pty.spawn(['tty'])").out.startswith("/dev/pts/")


def test_commands_run_on_all_the_callers_cores_and_no_others(hutch):
    show = ("grep", "Cpus_allowed_list", "/proc/self/status")
    for caller in hutch, hutch.within("taskset", "-c", str(max(os.sched_getaffinity(0)))):
        cores = caller.outside(*show).out
        # A launch moves between cores, and how depends on timing.
        assert {caller.run(*show).out for _ in range(20)} == {cores}
        with started(caller) as box:
            assert box.exec(*show).out == cores


def test_multiprocessing_and_threads_work(hutch):
    code = """
        import concurrent.futures, multiprocessing
        with multiprocessing.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
        queue = multiprocessing.Queue()
        multiprocessing.Process(target=queue.put, args=[3]).start()
        print(queue.get(), concurrent.futures.ThreadPoolExecutor().submit(abs, -4).result())
    """
    assert hutch.python(code).out == "[1, 2]\n3 4"


@pytest.mark.guest
def test_local_sockets_work(hutch):
    code = """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname()).send(b"tcp")
        left, right = socket.socketpair()
        left.send(b"pair")
        print(server.accept()[0].recv(9).decode(), right.recv(9).decode())
    """
    assert hutch.python(code).out == "tcp pair"


def test_asyncio_runs_a_subprocess(hutch):
    code = """
        import asyncio
        async def main():
            print(await (await asyncio.create_subprocess_shell("exit 3")).wait())
        asyncio.run(main())
    """
    assert hutch.python(code).out == "3"


def test_everyday_file_tools_work(hutch):
    script = """set -e; mkdir a b; echo 6 7 >a/f; cp -a a c; tar czf t.tgz c; tar xzf t.tgz -C b
        sed -i s/6/06/ b/c/f; awk '{ print $1 * $2 }' b/c/f"""
    assert hutch.sh(script).out == "42"


def test_processors_certificates_and_time_zone_match_the_hosts(hutch):
    script = """cat /sys/devices/system/cpu/online; date -d @0
        cksum /etc/ssl/certs/ca-certificates.crt"""
    assert hutch.sh(script).out == hutch.outside("sh", "-c", script).out


def test_signals_start_at_their_defaults(hutch):
    def disturb():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    def masks(result):
        status = host.parse_status(result.out)
        return [int(status[name], 16) for name in ("SigIgn", "SigBlk")]

    assert masks(hutch.run("cat", "/proc/self/status", preexec_fn=disturb)) == [0, 0]
    assert all(masks(hutch.outside("cat", "/proc/self/status", preexec_fn=disturb)))


def test_callers_strict_umask_does_not_break_the_inside(hutch):
    assert hutch.sh("whoami && touch /tmp/f ~/f", umask=0o077).out == "user"


def test_arguments_arrive_unchanged(hutch):
    arguments = ["", "two words", "--quiet", "--", "é\n$HOME", os.fsdecode(b"\xff")]
    expected = hutch.outside("printf", "<%s>", *arguments).out
    assert hutch.run("printf", "<%s>", *arguments).out == expected


def test_ssh_accepts_its_configuration(hutch):
    # -G prints the settings and connects to nothing.
    result = hutch.run("--quiet", "ssh", "-G", "example.com")
    assert {"user user", "hostname example.com"} <= set(result.out.splitlines())
