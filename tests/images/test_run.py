"""`hutch run --image`: the root, its users and its settings."""

import json
import os
import signal
import tarfile
from pathlib import Path

import pytest

import host
import images
from images import entry, layer
from live import started
from terminal import PROMPT, shell_on_terminal


def image_with(hutch, *layers, **config):
    """busybox, under layers of the given entries."""
    folder = hutch.reports / f"image-{len(list(hutch.reports.glob('image-*')))}"
    return images.layout(folder, [images.busybox_layer(), *map(layer, layers)], **config)


@pytest.fixture
def alone(contained):
    """With a store of its own, in which no other test has a root."""
    return contained.within("env", f"XDG_STATE_HOME={contained.mkdir('state')}")


def roots(hutch):
    (folder,) = hutch.folder.glob("state/hutch/images/trees/*/roots")
    return os.listdir(folder)


def test_the_image_is_a_writable_root_that_is_dropped(contained, busybox):
    script = """
        ls -A / | xargs; id
        echo x > /new; echo x > /tmp/new; rm /bin/vi; sed -i s/localhost/other/ /etc/hosts
        cat /new /etc/hostname; grep -c other /etc/hosts
    """
    first = contained.sh(script, "--image", busybox)
    assert first.out.splitlines() == [
        "bin dev etc home proc root sys tmp var",
        "uid=0(root) gid=0(root) groups=0(root)",
        *("x", "hutch", "2"),
    ]
    assert first.stderr == ""
    later = "ls /new /tmp/new /bin/vi 2>/dev/null; head -1 /etc/hosts"
    assert contained.sh(later, "--image", busybox).out == "/bin/vi\n127.0.0.1 localhost"


def test_the_report_names_the_image(contained, busybox):
    index = json.loads(Path(busybox.split(":")[1], "index.json").read_text())
    enforced = contained.run("--image", busybox, "true").report["enforced"]
    assert (enforced["image"], enforced["vm"]) == (index["manifests"][0]["digest"], None)
    assert (enforced["limits"]["disk"], enforced["limited_by"]["disk"]) == (10 << 30, "supervisor")
    assert enforced["landlock_abi"]
    assert enforced["seccomp"] == "default"
    assert contained.run("true").report["enforced"]["image"] is None


def test_the_images_settings_apply_and_options_replace_them(contained):
    image = image_with(
        contained,
        Env=["A=1", "odd name=a=b", "PATH=/bin", "no value"],
        WorkingDir="/work/new",
        User="app",
        Entrypoint=["sh", "-c"],
        Cmd=["echo $A $PWD $USER $HOME $(id -u)"],
    )
    assert contained.run("--image", image).out == "1 /work/new app /home/app 1000"
    changed = ("--env", "A=2", "--env", "HOME=/h", "--cwd", "/made", "--user", "root")
    assert contained.run("--image", image, *changed).out == "2 /made root /h 0"
    variables = contained.run("--image", image, "env", env={"SECRET": "x"}).out.splitlines()
    assert sorted(variables) == ["A=1", "HOME=/home/app", "PATH=/bin", "USER=app", "odd name=a=b"]


def test_the_log_has_the_images_own_command(contained):
    image, log = image_with(contained, Cmd=["echo", "hi"]), contained.reports / "log"
    assert contained.run("--image", image, "--audit", log).out == "hi"
    assert json.loads(log.read_text().splitlines()[0])["argv"] == ["echo", "hi"]


def test_a_config_names_a_layout_beside_it(contained):
    images.layout(contained.mkdir("sub") / "image", [images.busybox_layer()], Cmd=["id", "-un"])
    config = contained.write("sub/box.toml", 'image = "oci:image:latest"\nuser = "app"\n')
    assert contained.run("--config", config).out == "app"
    contained.run("--config", contained.write("empty.toml", "pids = 9")).assert_refused("command")


def test_the_start_is_the_callers_granted_folder_unless_the_image_has_one(contained, busybox):
    assert contained.run("--image", busybox, "pwd").out == "/"
    assert contained.run("--image", busybox, "--ro", ".:/p", "pwd").out == "/p"
    image = image_with(contained, WorkingDir="/root", User="app")
    assert contained.run("--image", image, "--ro", ".:/p", "pwd").out == "/root"
    assert contained.run("--image", image, "--ro", ".:/p", "--cwd", ".", "pwd").out == "/p"


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("app", "1000 1000 1000 50 /home/app app"),
        ("1000", "1000 1000 1000 50 /home/app app"),
        ("app:staff", "1000 50 50 /home/app app"),
        ("4321", "4321 0 0 / 4321"),
        ("65535:65535", "65535 65535 65535 / 65535"),
    ],
)
def test_users_are_found_as_docker_finds_them(contained, busybox, user, expected):
    script = (
        "echo $(id -u) $(id -g) $(id -G) $HOME $USER > /dev/stdout; grep CapPrm /proc/$$/status"
    )
    lines = contained.sh(script, "--image", busybox, "--user", user).out.splitlines()
    assert lines == [expected, "CapPrm:\t0000000000000000"]


def test_root_manages_other_users_and_they_manage_nothing(contained, busybox):
    script = """
        echo new:x:7:7::/:/bin/sh >> /etc/passwd; touch /tmp/f; chown new /tmp/f; chmod 600 /tmp/f
        su app -c 'cat /tmp/f; touch /etc/f; su root -c id' 2>&1 | wc -l
        su new -c 'exec httpd -f -p 80' &
        until netstat -ltn | grep -q ':80 '; do kill -0 $! || exit; sleep 0.01; done
        ps -o user,args | grep -c '^new.*httpd'; kill $!; wait $!; echo $?
    """
    assert contained.sh(script, "--image", busybox).out.split() == ["3", "1", "143"]


def test_the_callers_umask_does_not_close_files_to_other_users(contained, busybox):
    closed = contained.within("sh", "-c", 'umask 077; exec "$@"', "sh")
    script = "touch /tmp/f; stat -c %a / /etc /etc/hosts /tmp/f"
    result = closed.sh(script, "--image", busybox, "--user", "app")
    assert result.out.split() == ["755", "755", "644", "644"]


def test_the_callers_command_line_and_the_kernels_settings_are_out_of_reach(contained, busybox):
    script = """
        cat /proc/1/cmdline /proc/1/environ 2>/dev/null | tr -d '\\0'; echo
        cat /proc/sys/kernel/shmmni; echo 1 > /proc/sys/kernel/shmmni
    """
    result = contained.sh(script, "--image", busybox)
    assert result.stdout.split() == ["init", "4096"]
    assert "Read-only file system" in result.stderr


def test_another_user_can_open_the_terminal_anew(contained, busybox):
    with shell_on_terminal(contained) as screen:
        hutch = " ".join(map(str, [*contained.wrapper, "hutch"]))
        script = "'echo $((6 * 7)) > $(tty)'"
        screen.enter(f"{hutch} run --image {busybox} --user app sh -c {script}", r"42\r")
        screen.expect(PROMPT)
        assert screen.status() == 0


def test_another_user_can_open_a_private_input_anew(contained, busybox):
    with contained.write("private", "text", mode=0o600).open() as file:
        result = contained.run("--image", busybox, "--user", "app", "cat", "/dev/stdin", stdin=file)
    assert result.out == "text"


def test_users_come_from_the_layers_as_the_overlay_shows_them(contained):
    new = "new:x:7:7::/:/bin/sh\n"
    cases = {
        "replaced": [[entry("etc/passwd", new)], [entry("etc/other")]],
        "linked": [[entry("lib/users", new), entry("etc/passwd", linkname="../../../lib/users")]],
        "removed": [[entry("etc/.wh.passwd")]],
        "opaque": [[entry("etc/"), entry("etc/.wh..wh..opq")], [entry("etc/other")]],
    }
    for case, layers in cases.items():
        image = image_with(contained, *layers)
        contained.run("--image", image, "--user", "app", "true").assert_refused("no such user")
        user = "new" if case in ("replaced", "linked") else "7"
        assert contained.run("--image", image, "--user", user, "id", "-u").out == "7", case


def test_a_live_sandbox_knows_its_users_as_they_are_now(contained, busybox):
    with started(contained, "--image", busybox) as box:
        assert box.sh("id -G; sed -i 's/:app$/:root/' /etc/group").out == "0"
        assert box.sh("id -G; rm /etc/passwd; mkfifo /etc/passwd").out == "0 50"
        assert box.sh("echo $USER").out == "root"


def test_a_grant_follows_the_images_links_and_keeps_its_folders_as_they_are(contained):
    image = image_with(
        contained,
        [
            entry("run/"),
            entry("var/run", linkname="/run"),
            entry("home/app/", uid=1000, gid=1000, mode=0o700),
            entry("home/app/src/", uid=1000, gid=50, mode=0o750),
        ],
    )
    file = contained.write("p/file", "text\n")
    grants = ("--ro", "p:/var/run/a/b", "--ro", f"{file}:/home/app/src/new/file")
    script = "cat /run/a/b/file ~/src/new/file; stat -c %u:%g:%a ~ ~/src ~/src/new"
    result = contained.sh(script, "--image", image, "--user", "app", *grants)
    assert result.out.split() == ["text", "text", "1000:1000:700", "1000:50:750", "1000:50:755"]


def test_root_writes_a_grant_as_the_caller_and_has_the_callers_git_settings(contained, busybox):
    contained.write(".gitconfig", "[user]\nname = Ada\n")
    project = contained.mkdir("p")
    script = "touch /p/new; grep -c Ada ~/.config/git/config"
    assert contained.sh(script, "--image", busybox, "--rw", "p:/p").out == "1"
    assert (project / "new").stat().st_uid == contained.caller.uid
    image = image_with(contained, [entry("root/.config/git/config", "its own")])
    assert contained.sh("cat ~/.config/git/config", "--image", image, "--rw", "p").out == "its own"


def test_no_link_of_an_image_leads_the_launch_to_the_host(contained):
    target = contained.mkdir("target")
    target.chmod(0o777)
    contained.write("target/passwd", "host:x:9:9::/:/bin/sh\n")
    contained.mkdir("p")
    links = [entry(it, linkname=str(target)) for it in ("etc", "dev", "proc", "sys", "root", "w")]
    image = image_with(contained, links, WorkingDir="/w/start", Env=["HOME=/root"])
    script = "pwd; cat /etc/hostname; ls /dev/null /proc/self/status"
    result = contained.sh(script, "--image", image, "--rw", "p:/w/p")
    assert result.out.split() == [f"{target}/start", "hutch", "/dev/null", "/proc/self/status"]
    contained.run("--image", image, "--user", "host", "true").assert_refused("no such user")
    assert os.listdir(target) == ["passwd"]


def test_an_image_cannot_send_a_grant_astray_or_hold_up_the_launch(contained):
    links = {"a": "/proc/self", "b": "/", "loop": "loop", "etc/hosts": "/dev/null"}
    pipes = [entry(it, type=tarfile.FIFOTYPE) for it in ("etc/passwd", "etc/resolv.conf", "pipe")]
    image = image_with(contained, [*pipes, *(entry(it, linkname=to) for it, to in links.items())])
    assert contained.sh("cat /etc/resolv.conf /etc/hosts | wc -l", "--image", image).out == "4"
    contained.run("--image", image, "--user", "app", "true").assert_refused("not a regular file")
    for dest in "/a", "/b", "/loop", "/pipe/below":
        contained.run("--image", image, "--ro", f".:{dest}", "true").assert_refused(dest[:5])


def test_an_etc_of_another_owner_keeps_it(contained):
    image = image_with(contained, [entry("etc/", uid=1000, mode=0o775), entry("etc/hosts", "old")])
    result = contained.sh("stat -c %u:%a /etc; head -1 /etc/hosts", "--image", image)
    assert result.out == "1000:775\n127.0.0.1 localhost"


@pytest.mark.once
@pytest.mark.slow
def test_an_image_may_have_no_layers_or_127(contained):
    empty = images.layout(contained.reports / "empty", [])
    granted = ("--ro", "/bin/busybox:/busybox", "--", "/busybox", "ls", "/")
    listed = contained.run("--image", empty, *granted).out.split()
    assert listed == ["busybox", "dev", "etc", "proc", "sys"]
    image = image_with(contained, *([entry(f"etc/n/{it}")] for it in range(126)), User="app")
    assert contained.sh("id -u; ls /etc/n | wc -l", "--image", image).out == "1000\n126"


def test_a_single_user_is_root_and_never_seems_to_be_another(hutch, busybox):
    single = ("--image", busybox, "--single-user")
    assert hutch.sh("id -u; stat -c %u /home/app; touch /new", *single).out == "0\n0"
    for script in "su app -c 'echo ran'", "chown app /tmp && echo ran":
        result = hutch.sh(script, *single)
        assert result.code != 0
        assert result.stdout == ""
        assert result.messages("under --single-user")
    hutch.run(*single, "--user", "app", "true").assert_refused("--single-user", "--user root")


@pytest.mark.ordinary
def test_a_caller_without_subordinate_ids_is_told_both_ways_on(hutch, busybox):
    if hutch.caller.uid == os.geteuid():
        pytest.skip("needs a caller who has no subordinate ids")
    hutch.run("--image", busybox, "true").assert_refused("/etc/subuid", "usermod", "--single-user")


@pytest.mark.parametrize(
    "script",
    [
        "cat /dev/zero | head -c 30000000 > /big",
        "su app -c 'mkdir -m 700 ~/d; head -c 30000000 /dev/zero > ~/d/big'",
        "su app -c 'exec 3> ~/big; rm ~/big; head -c 30000000 /dev/zero >&3; sleep 600'",
    ],
    ids=["root", "closed", "deleted"],
)
def test_the_root_is_held_to_the_disk_limit(contained, busybox, script):
    result = contained.sh(f"{script}; sleep 600", "--image", busybox, "--disk", "20M")
    assert (result.code, result.report["status"]) == (137, "disk")


def test_the_images_own_files_do_not_count_against_the_disk_limit(contained, busybox):
    script = "head -c 300000 /dev/zero > /file; sleep 0.3"
    assert contained.sh(script, "--image", busybox, "--disk", "1M").code == 0


def test_more_users_do_not_lift_the_task_limit_without_a_cgroup(contained, busybox):
    options = ("--image", busybox, "--without", "cgroup", "--pids", "10")
    # Each user's tasks are first root's, so they start one after another.
    script = """
        for user in {}; do
            echo u$user:x:$user:7::/:/bin/sh >> /etc/passwd
            su u$user -c 'for n in 1 2 3 4 5 6; do sleep 600 & done'
        done
        sleep {}
    """
    assert contained.sh(script.format("1 2", 0.3), *options).code == 0
    result = contained.sh(script.format("1 2 3 4", 600), *options)
    assert result.code == 137
    assert result.messages("--pids")


LITTER = """
    su app -c 'mkdir -p ~/a/b/c; touch ~/a/b/c/d; chmod 0 ~/a/b/c ~/a/b ~/a'
    ln -s {} /link; rm -r /var; echo ready; read _
"""


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_the_changes_go_with_the_sandbox(alone, busybox, orphans, end):
    kept = alone.write("kept/file")
    with alone.running(LITTER.format(kept.parent), "--image", busybox, process_group=0) as process:
        assert len(roots(alone)) == 1
        if end == "kill":
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate("\n")
    assert host.eventually(lambda: not host.survivors())
    assert roots(alone) == []
    assert kept.exists()


def test_a_later_sandbox_sweeps_what_a_crash_left_and_spares_the_living(alone, busybox, orphans):
    script = LITTER.format("/")
    with alone.running(f"{script}ls /link/home/app", "--image", busybox) as living:
        own = roots(alone)
        with alone.running(script, "--image", busybox) as crashed:
            children = Path(f"/proc/{crashed.pid}/task/{crashed.pid}/children").read_text()
            _init, sweeper, *_ = map(int, children.split())
            # It goes first, or it would do its work.
            os.kill(sweeper, signal.SIGKILL)
        (left,) = set(roots(alone)) - set(own)
        # Its lock goes with the last of its processes.
        assert host.eventually(
            lambda: alone.run("--image", busybox).code or left not in roots(alone)
        )
        assert host.eventually(lambda: roots(alone) == own)
        assert living.communicate("\n")[0] == "a\n"


def test_a_failed_launch_leaves_no_root(alone, busybox):
    result = alone.run("--image", busybox, "missing")
    assert result.code == 127
    assert result.messages("the image lacks it")
    alone.run("--image", busybox, "--user", "nobody", "true").assert_refused("nobody")
    alone.run("--image", busybox, "--cwd", "/bin/sh", "true").assert_refused("--cwd")
    assert host.eventually(lambda: roots(alone) == [])


def test_a_dry_run_shows_a_stored_image_and_stores_none(alone, busybox):
    dry = ("run", "--image", busybox, "--user", "app", "--dry-run")
    alone.call(*dry).assert_refused("hutch image pull")
    assert os.listdir(alone.folder / "state") == []
    digest = alone.run("--image", busybox, "true").report["enforced"]["image"]
    plan = alone.call(*dry).out
    assert all(it in plan for it in (digest, '["sh"]', "uid 1000 and gid 1000", "10G"))
    assert host.eventually(lambda: roots(alone) == [])


@pytest.mark.once
def test_pairs_that_cannot_work_are_refused(contained, busybox):
    contained.mkdir("p")
    for option in ["--user", "app"], ["--single-user"]:
        contained.run(*option, "true").assert_refused(option[0], "--image")
    for options, named in [
        (["--rootfs", "/"], "--rootfs"),
        (["--toolchain", "sh"], "--toolchain"),
        (["--without", "namespaces"], "--without namespaces"),
        (["--user", "app", "--rw", "p"], "--user root"),
        (["--user", "app", "--cow", "p"], "--user root"),
        (["--user", "app", "--home", "h"], "--user root"),
        (["--user", "app:none"], "no such group"),
        (["--user", "65536"], "65535"),
        (["--user", ""], "empty"),
        (["--user", ":staff"], "empty"),
        (["--hide", "/usr/bin/env"], "--hide"),
    ]:
        contained.run("--image", busybox, *options, "true").assert_refused(named)
    contained.run("--image", image_with(contained)).assert_refused("ENTRYPOINT or CMD")


@pytest.mark.once
def test_hints_suit_an_image(contained, busybox):
    def hints(script, *options):
        result = contained.sh(script, "--image", busybox, *options)
        assert result.code != 0
        return " ".join(result.messages())

    contained.write("data.txt")
    assert "--ro data.txt" in hints("cat data.txt")
    assert "--allow-net" in hints("apt-get update")
    assert hints("touch /opt/x; cat /usr/bin/python3; touch /sys/x") == ""
    assert "--image" in contained.run("debian:13", "sh").stderr
