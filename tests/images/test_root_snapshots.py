"""Snapshots and rollbacks of a sandbox in an image, which cover its root."""

import json
import random
import tarfile

import pytest

import images
from images import entry
from live import ask, eventually, refusal, started
from marks import python, rollback, snapshot
from sdk import run_script

# All that a snapshot promises to keep. In an overlay, a folder's size and link count mean nothing.
SURVEY = """
    cd /; top=$(ls -A | grep -vxE 'proc|sys|dev|.hutch')
    find . -maxdepth 0 -exec stat -c '%n %a %u:%g %y' {} +
    find $top dev/shm -xdev -type d -exec stat -c '%n %a %u:%g %y' {} + | sort
    find $top dev/shm -xdev ! -type d -exec stat -c '%N %F %a %u:%g %h %y' {} + | sort
    find $top dev/shm -xdev -type f -exec md5sum {} + | sort
"""
CHANGES = [
    "echo more >> /srv/a/file",
    "echo same > /srv/a/file; touch -r /srv/a/b/file /srv/a/file",
    "rm /srv/a/file",
    "rm -r /srv",
    "rm -r /srv/a; mkdir /srv/a; echo new > /srv/a/other",
    "rm -r /srv/a; echo no folder > /srv/a",
    "rm /srv/a/file; mkdir -p /srv/a/file/below",
    "rm -r /srv/a/b; ln -s /etc /srv/a/b",
    "mv /srv/a /srv/moved",
    "mv /srv/a/b/file /srv/file",
    "ln /srv/a/file /srv/twin",
    "chown -hR app:staff /srv/a /srv/link /srv/setuid",
    "chmod -R 0 /srv/a; chmod 700 /",
    "chmod 755 /srv/setuid /srv/shared; chown 7:8 /srv/private",
    "rm /srv/link /srv/fifo /srv/setuid; mkfifo /srv/link",
    "echo 10.0.0.1 far >> /etc/hosts; rm /etc/hostname",
    "su app -c 'mkdir -m 700 /dev/shm/own /tmp/own; echo mine > /home/app/own'",
]


@pytest.fixture(scope="module")
def image(public_folder):
    """Three layers, of which the last removes a part of the second."""
    furniture = [
        *(entry(f"srv/{it}", mtime=1000) for it in ("", "a/", "a/b/", "a/gone/")),
        *(entry(f"srv/a/{it}", f"{it:4}\n", mtime=2000) for it in ("file", "b/file", "gone/file")),
        entry("srv/setuid", "#!/bin/sh\n", mode=0o6755, uid=1000, gid=50),
        entry("srv/shared/", mode=0o2770, gid=50),
        entry("srv/private/", mode=0o700, uid=1000, gid=1000),
        entry("srv/private/secret", "secret", mode=0, uid=1000, gid=1000),
        entry("srv/link", linkname="a/file", uid=1000),
        entry("srv/one", "linked"),
        entry("srv/two", linkname="srv/one", type=tarfile.LNKTYPE, mode=0o644),
        entry("srv/fifo", type=tarfile.FIFOTYPE),
    ]
    last = [entry("srv/a/.wh.gone"), entry("srv/a/b/late", "late")]
    layers = images.busybox_layer(), images.layer(furniture), images.layer(last)
    return images.layout(public_folder / "furnished", layers)


@pytest.fixture
def box(contained, image):
    with started(contained, "--image", image) as box:
        yield box


def survey(box):
    return box.sh(SURVEY).out.splitlines()


@pytest.mark.parametrize("first", range(0, len(CHANGES), 6))
def test_each_change_to_the_image_is_undone_and_done_again(box, first):
    before, start = survey(box), snapshot(box)
    for change in CHANGES[first : first + 6]:
        assert box.sh(f"set -e; {change}").code == 0, change
        after, changed = survey(box), snapshot(box)
        assert after != before, change
        for mark, expected in (start, before), (changed, after), (start, before):
            assert rollback(box, mark)["warnings"] == []
            assert survey(box) == expected, change


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_changes_and_rollbacks_gives_what_was_saved(box, seed):
    dice, saved = random.Random(seed), [(snapshot(box), survey(box))]
    for _ in range(12):
        # A change that has lost its files fails, which is as good as any other.
        box.sh("; ".join(dice.sample(CHANGES, 3)))
        saved.append((snapshot(box), survey(box)))
        mark, expected = dice.choice(saved)
        rollback(box, mark)
        assert survey(box) == expected


@pytest.mark.guest
def test_a_rollback_brings_back_a_system_that_removed_itself(contained, busybox):
    look = "stat -c '%a %U' /home/app /root; cat /note; su app -c 'id -un'"
    with started(contained, "--image", busybox) as box:
        before, mark = box.sh(f"echo kept > /note; {look}").out, snapshot(box)
        box.sh("rm -rf /*")
        assert box.sh("true").code == 127
        assert rollback(box, mark)["warnings"] == []
        assert box.sh(look).out == before == "755 app\n700 root\nkept\napp"


def test_a_rollback_leaves_the_image_and_the_unchanged_files_alone(box, image):
    identity = "stat -c '%i %z' /bin/busybox /srv/a/b/file /big"
    before, mark = box.sh(f"head -c 1M /dev/urandom > /big; {identity}").out, snapshot(box)
    box.sh("rm /srv/a/file; touch /bin/new")
    rollback(box, mark)
    assert box.sh(identity).out == before
    box.sh("echo changed > /srv/a/file")
    assert box.hutch.sh("cat /srv/a/file; ls /big", "--image", image).stdout == "file\n"


def test_the_hard_links_of_a_removed_folder_come_back(box):
    mark = snapshot(box)
    box.sh("rm -r /srv")
    rollback(box, mark)
    assert box.sh("echo ' twice' >> /srv/one; cat /srv/two").out == "linked twice"


def test_a_rollback_that_would_pass_the_disk_limit_is_refused_and_changes_nothing(contained):
    layers = images.busybox_layer(), images.layer([entry("large", b"x" * (6 << 20))])
    large = images.layout(contained.folder / "large", layers)
    with started(contained, "--image", large, "--disk", "4M") as box:
        whole = snapshot(box)
        box.sh("rm /large; echo kept > /note; sleep 600 > /dev/null 2>&1 &")
        without = snapshot(box)
        assert "--disk 4M" in refusal(box, "rollback", mark=whole)
        assert box.sh("cat /note; pidof sleep > /dev/null").out == "kept"
        rollback(box, without)


def test_another_users_process_is_paused_for_a_snapshot_and_ended_by_a_rollback(box):
    count = "n=0; while :; do n=$((n + 1)); echo $n >> /dev/shm/count; echo $n >> ~/count; done"
    box.sh(f"({count}) > /dev/null 2>&1 &", "--user", "app")
    eventually(lambda: box.sh("test -s /home/app/count").code == 0)
    mark = snapshot(box)
    assert [it["name"] for it in rollback(box, mark)["ended"]] == ["sh"]
    first, second = map(int, box.sh("tail -qn 1 /dev/shm/count /home/app/count").out.split())
    assert first - second in (0, 1)


def test_a_tree_too_deep_for_a_snapshot_is_rolled_back(box):
    before, mark = survey(box), snapshot(box)
    nest = "for n in $(seq 90); do mkdir outer; mv deep outer/$long; mv outer deep; done"
    assert box.sh(f"set -e; cd /srv; long={'x' * 200}; mkdir deep; {nest}").code == 0
    assert "nested too deeply" in refusal(box, "snapshot")
    rollback(box, mark)
    assert survey(box) == before


def test_grants_stay_and_are_never_touched(contained, image):
    early, late = (contained.write(f"{it}/file", it).parent for it in ("early", "late"))
    with started(contained, "--image", image, "--rw", f"{early}:/srv/a/b") as box:
        mark = snapshot(box)
        assert contained.call("grant", box.id, "--rw", late).code == 0
        box.sh(f"rm /srv/a/file; touch {late}/../other /srv/a/b/written")
        [warning] = rollback(box, mark)["warnings"]
        assert "not rolled back" in warning
        seen = box.sh(f"cat /srv/a/file /srv/a/b/file {late}/file; ls {late.parent}").out
        assert seen == "file\nearlylatelate"
    assert sorted(it.name for it in early.iterdir()) == ["file", "written"]


def test_a_single_user_has_snapshots_too(contained, image):
    with started(contained, "--image", image, "--single-user") as box:
        before, mark = survey(box), snapshot(box)
        box.sh("rm -r /srv /home; touch /new")
        rollback(box, mark)
        assert survey(box) == before
        assert ask(box, "forget", mark=mark) == {"event": "forgotten"}


@pytest.mark.slow
def test_attributes_and_holes_come_back(contained, debian):
    furnish = """
        import os, struct
        open("/sparse", "w").truncate(1 << 40)
        os.setxattr("/etc/issue", "user.note", b"kept")
        rules = [(1, 6, -1), (2, 4, 33), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
        acl = struct.pack("I", 2) + b"".join(struct.pack("HHi", *it) for it in rules)
        os.setxattr("/etc/issue", "system.posix_acl_access", acl)
    """
    look = """
        import os
        print({it: os.getxattr("/etc/issue", it) for it in sorted(os.listxattr("/etc/issue"))})
        print(os.listxattr("/etc/motd"), os.stat("/sparse").st_size, os.stat("/sparse").st_blocks)
    """
    with started(contained, "--image", debian) as box:
        python(box, furnish)
        before, mark = python(box, look), snapshot(box)
        assert "kept" in before
        assert before.endswith(f"[] {1 << 40} 0")
        python(box, "import os; os.setxattr('/etc/motd', 'user.note', b'new')")
        box.sh("rm /etc/issue /sparse")
        rollback(box, mark)
        assert python(box, look) == before


@pytest.mark.slow
def test_variables_and_the_root_go_back_together(contained, debian):
    script = f"""
        import json
        with Sandbox(image={debian!r}) as box:
            box.run_python("import sqlite3; count = 1")
            mark = box.snapshot()
            box.run_python("count = 2")
            box.run("useradd extra; rm -r /usr/lib/python3*/sqlite3 /usr/lib/*/libsqlite3*")
            box.rollback(mark)
            query = "sqlite3.connect(':memory:').execute('select ?', [count]).fetchone()[0]"
            fresh = box.run("python3 -c 'import sqlite3' && ! id extra")
            print(json.dumps([box.run_python(query).text, fresh.exit_code]))
    """
    assert json.loads(run_script(contained, script).out) == ["1", 0]
