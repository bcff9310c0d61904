"""Root in an image is as isolated as any command, and its capabilities open nothing of the host."""

import os
import stat
import uuid

import pytest

import host
import outer
import test_isolation
import test_profiles
import test_secrets
from harness import PYTHON
from live import started
from policies import policy

CAPABILITIES = 0b100_1111_1011
OPEN_FILES = 'allow if { input.action == "read_file"; contains(input.path, "/open/") }'
KEY = "-----BEGIN PRIVATE KEY-----\nsecret\n"


def test_namespaces_hold(in_image):
    assert in_image.run("id", "-u").out == "0"
    links = [f"/proc/self/ns/{name}" for name in test_isolation.NAMESPACES]
    inside = in_image.sh("; ".join(f"readlink {it}" for it in links)).out.split()
    assert len(inside) == len(links)
    assert set(inside).isdisjoint(in_image.outside("readlink", *links).out.split())
    test_isolation.test_server_on_the_hosts_loopback_is_out_of_reach(in_image)
    test_isolation.test_hosts_unix_socket_is_out_of_reach(in_image, "abstract")
    test_isolation.test_hosts_unix_socket_is_out_of_reach(in_image, "path")
    test_isolation.test_loopback_is_the_only_interface_with_an_address_or_route(in_image)


def test_nothing_is_brought_along_or_won_back(in_image):
    test_isolation.test_no_further_user_namespace_can_be_made(in_image, ())
    test_isolation.test_no_further_user_namespace_can_be_made(in_image, ("--without", "seccomp"))
    test_isolation.test_only_the_standard_descriptors_are_inherited(in_image)
    test_isolation.test_init_reaps_orphans(in_image)
    test_isolation.test_workload_cannot_kill_init(in_image)


def test_secrets_stay_hidden(in_image):
    secret = uuid.uuid4().hex
    test_secrets.test_host_environment_is_hidden(in_image, secret)
    test_secrets.test_secret_is_nowhere_under_proc(in_image, secret, ())
    test_secrets.test_dotenv_and_home_are_hidden(in_image, secret)
    test_secrets.test_init_cannot_be_traced_even_under_the_debug_profile(in_image)
    names = ["environ", "mem", "maps", "fd/0", "root/etc/passwd"]
    cases = [(f"open('/proc/1/{name}')", "EACCES") for name in names]
    cases += [(f"open('/proc/self/{name}')", "ok") for name in names]
    # The deputy has every capability, and follows such links for its caller.
    cases += [("os.chown('/proc/1/root/etc/passwd', 7, 7)", "EACCES")]
    cases += [(f"answer = {secret!r} in open('/proc/1/cmdline').read()", "False")]
    in_image.check(cases)


def test_root_has_eight_capabilities_and_another_user_none(in_image):
    root, app = (
        host.parse_status(in_image.run("--user", user, "cat", "/proc/self/status").out)
        for user in ("root", "app")
    )
    sets = ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb")
    assert [int(root[name], 16) for name in sets] == [0, *[CAPABILITIES] * 3, 0]
    assert [int(app[name], 16) for name in sets] == [0, 0, 0, CAPABILITIES, 0]
    assert [(it["NoNewPrivs"], it["Seccomp"]) for it in (root, app)] == [("1", "2")] * 2


def test_no_id_inside_is_root_or_another_user_on_the_host(in_image):
    with in_image.running("echo ready; exec cat") as process:
        inside = host.descendant_named(process.pid, "cat")
        for name in "uid_map", "gid_map":
            with open(f"/proc/{inside}/{name}") as ranges:
                firsts = {int(line.split()[1]) for line in ranges}
            assert all(it > 65535 or it == in_image.caller.uid != 0 for it in firsts)


def test_other_processes_and_roots_are_out_of_sight_and_reach(in_image):
    script = "touch /file /tmp/file /dev/shm/file; echo ready; exec cat"
    with in_image.running(script) as neighbour:
        probe = f"os.kill({neighbour.pid}, 0)"
        assert in_image.attempt_outside(probe) == "ok"
        cases = [(f"os.stat('{it}/file')", "ENOENT") for it in ("", "/tmp", "/dev/shm")]
        cases += [(probe, "ESRCH"), ("os.chown('/etc/passwd', 7, 7)", "ok")]
        # These are init, the parent and this one. The deputy is not among them.
        cases += [("answer = sum(map(str.isdigit, os.listdir('/proc')))", "3")]
        cases += [("answer = os.listdir('/..') == os.listdir('/')", "True")]
        in_image.check(cases)
    assert in_image.run("stat", "-c", "%u", "/etc/passwd").out == "0"


def test_risky_calls_are_refused(in_image):
    cases = [
        it for name, it in test_profiles.DENIED.items() if name not in ("setuid bit", "ptrace")
    ]
    cases += [("libc('ptrace', 0, 0, 0, 0)", "EPERM"), ("libc('syscall', 425, 1, None)", "ENOSYS")]
    in_image.check(cases)
    in_image.check([(cases[-2][0], "ok")], "--seccomp", "debug")
    assert in_image.attempt("os.fork() or os._exit(0)", "--seccomp", "strict") == "EPERM"


def test_administration_fails_without_the_other_layers_too(in_image):
    cases = [
        ("libc('mount', b'none', b'/tmp', b'tmpfs', 0, None)", "EPERM"),
        ("libc('umount2', b'/proc', 2)", "EPERM"),
        ("os.chroot('/tmp')", "EPERM"),
        ("socket.sethostname('other')", "EPERM"),
        ("socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)", "EPERM"),
        ("os.mknod('/tmp/null', 0o20666, os.makedev(1, 3))", "EPERM"),
        ("os.mkfifo('/tmp/pipe')", "ok"),
    ]
    in_image.check(cases, "--without", "seccomp", "--without", "landlock")


def test_no_setting_of_the_kernel_or_of_the_cgroup_can_be_opened_for_writing(in_image):
    code = """
        import os
        tried = 0
        for top in "/proc/sys", "/sys":
            for folder, _, names in os.walk(top):
                for name in names:
                    tried += 1
                    try:
                        os.close(os.open(f"{folder}/{name}", os.O_WRONLY))
                        print(f"{folder}/{name}")
                    except OSError:
                        pass
        os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        assert tried > 100
    """
    assert in_image.python(code, "--without", "landlock").out == ""


def test_read_only_grant_holds_against_root(in_image):
    file = in_image.write("shown/file", "precious")
    os.mkfifo(pipe := file.with_name("pipe"))
    pipe.chmod(0o666)
    changes = [
        "open('/shown/file', 'a')",
        "os.truncate('/shown/file', 0)",
        "os.mkdir('/shown/new')",
    ]
    changes += ["os.chmod('/shown/file', 0o600)", "os.chown('/shown/file', 0, 0)"]
    changes += ["os.setxattr('/shown/file', 'user.name', b'')", "os.unlink('/shown/file')"]
    use_pipe = "os.open('/shown/pipe', os.O_RDWR)"
    refused = [(it, "EROFS") for it in changes] + [(use_pipe, "EACCES")]
    in_image.check(refused, "--ro", "shown:/shown")
    assert file.read_text() == "precious"
    in_image.check([(it, "ok") for it in (*changes, use_pipe)], "--rw", "shown:/shown")


def test_device_or_pipe_cannot_be_granted_read_only(in_image):
    os.mkfifo(in_image.folder / "pipe")
    for path in "/dev/zero:/zero", "pipe":
        in_image.run("--ro", path, "true").assert_refused("--rw", "image")
    assert in_image.sh("head -c 1 /zero | wc -c", "--rw", "/dev/zero:/zero").out == "1"


@pytest.mark.root
def test_deleting_everything_harms_only_the_writable_grant(in_image):
    kept = [in_image.write(name, "precious") for name in (".env", "shown/file")]
    given = in_image.write("given/file", "expendable")
    script = "rm -rf /* 2>/dev/null; echo done"
    grants = ("--ro", "shown", "--rw", "given", "--without", "cgroup")
    # bubblewrap would keep an ordinary caller from newuidmap.
    fenced = outer.with_read_only_host(in_image).within("env", f"XDG_STATE_HOME={in_image.reports}")
    assert fenced.sh(script, *grants).out == "done"
    assert [path.read_text() for path in kept] == ["precious"] * 2
    assert not given.exists()
    assert in_image.run(PYTHON, "-ISc", "print(6*7)").out == "42"


@pytest.mark.parametrize("flag", ["--ro", "--rw"])
def test_masks_hold_against_roots_capabilities(in_image, flag):
    for name in ".env", "hidden", "locked/more/.env":
        in_image.write(f"project/{name}", "secret")
    in_image.write("project/server.key", KEY, mode=0)
    in_image.write("project/plain.md", "public", mode=0)
    (in_image.folder / "project/locked").chmod(0)
    cases = [
        ("answer = open('plain.md').read()", "public"),
        ("answer = repr(open('.env').read() + open('server.key').read())", "''"),
        # Read as empty, it would be committed as empty.
        ("open('hidden')", "EACCES"),
        ("answer = 'secret' in os.popen('cat locked/more/.env 2>&1').read()", "False"),
        ("os.chmod('.env', 0o666)", "EROFS"),
        ("os.chown('.env', 7, 7)", "EROFS"),
        ("os.rename('.env', 'moved')", "EBUSY" if flag == "--rw" else "EROFS"),
    ]
    options = (flag, "project:/work", "--hide", "project/hidden", "--cwd", "/work")
    in_image.check(cases, *options)
    (in_image.folder / "project/locked").chmod(0o700)


def test_secret_and_hidden_file_that_the_host_replaces_are_masked_again(in_image):
    project = in_image.write("project/hidden", "secret").parent
    options = ("--image", in_image.image, "--rw", project, "--hide", project / "hidden")
    with started(in_image, *options) as box:
        for name in "hidden", ".env":
            in_image.write("project/draft", "secret").rename(project / name)
        result = box.sh(f"cd {project}; cat .env hidden; echo done")
        assert result.out == "done"
        assert "Permission denied" in result.stderr


def test_guarded_files_hold_against_roots_capabilities(in_image):
    assert in_image.outside("git", "init", "--quiet", "project").code == 0
    hook = in_image.write("project/.git/hooks/pre-commit", "kept", mode=0o555)
    cases = [
        ("open('.git/hooks/pre-commit', 'w')", "EROFS"),
        ("open('.git/hooks/new', 'w')", "EROFS"),
        ("os.chmod('.git/hooks', 0o777)", "EROFS"),
        ("os.rename('.git', 'moved')", "EBUSY"),
        (
            "open('file', 'w'); os.mkdir('.vscode'); open('.vscode/tasks.json', 'w').write('{}')",
            "ok",
        ),
    ]
    in_image.check(cases, "--rw", "project:/work", "--cwd", "/work")
    assert (hook.read_text(), stat.S_IMODE(hook.stat().st_mode)) == ("kept", 0o555)
    assert not (in_image.folder / "project/.vscode/tasks.json").exists()


@pytest.mark.parametrize("dest", ["/data", "/var/data"])
def test_policy_judges_the_reads_of_every_user(in_image, dest):
    in_image.write("data/open/file", "public")
    in_image.write("data/open/private", "private", mode=0o600)
    in_image.write("data/shut/file", "secret")
    in_folder = f"os.open('file', os.O_RDONLY, dir_fd=os.open('{dest}/open', os.O_RDONLY))"
    cases = [(f"answer = open('{dest}/open/private').read()", "private")]
    cases += [(f"become(1000); open('{dest}/open/private')", "EACCES")]
    for user in "", "become(1000); ":
        cases += [
            (f"{user}answer = open('{dest}/open/file').read()", "public"),
            (f"{user}{in_folder}", "ok"),
            (f"{user}open('{dest}/shut/file')", "EACCES"),
            # The policy is not asked about this way, so only Landlock stands in it.
            (f"{user}open('/proc/self/root{dest}/shut/file')", "EACCES"),
            (f"{user}os.open('{dest}/shut/file', os.O_CREAT, 0o4755)", "EROFS"),
            (f"{user}answer = open(f'/tmp/{{os.getpid()}}', 'w+').write('x')", "1"),
        ]
    cases += [("os.mkdir('/etc/new'); os.chown('/etc/new', 7, 7)", "ok")]
    cases += [("os.mkdir('/new')", "EACCES")]
    in_image.check(cases, *policy(in_image, OPEN_FILES), "--ro", f"data:{dest}")


def test_policy_refuses_a_grant_that_it_could_not_judge(in_image):
    data, rules = in_image.write("data/shut/file").parents[1], policy(in_image, OPEN_FILES)
    in_image.run(*rules, "--ro", "data:/usr/bin", "true").assert_refused("/usr/bin", "DEST")
    with started(in_image, "--image", in_image.image, *policy(in_image, "allow := true")) as box:
        assert box.sh("mkdir /new").code == 0
        in_image.call("grant", box.id, "--ro", data).assert_refused("image", "--ro")


def test_policy_judges_a_later_grant(in_image):
    first, later = in_image.mkdir("first"), in_image.mkdir("later")
    in_image.write("later/open/file", "public")
    in_image.write("later/shut/file", "secret")
    rules = policy(in_image, OPEN_FILES, 'allow if input.action != "read_file"')
    with started(in_image, "--image", in_image.image, *rules, "--ro", first) as box:
        assert in_image.call("grant", box.id, "--ro", later).code == 0
        script = f"cat {later}/*/file /proc/self/root{later}/shut/file; true"
        assert box.sh(script).out == "public"
        assert in_image.call("grant", box.id, "--rw", in_image.mkdir("written")).code == 0
        assert box.sh(f"cd {in_image.folder}/written; echo own > file; cat file").out == "own"
