"""`hutch image commit` and `box.commit`: a live sandbox's root becomes an image."""

import json
import tarfile
import uuid

import pytest

import images
from live import started
from marks import rollback, snapshot
from sdk import run_script

CHANGES = """
    set -e
    rm /bin/yes; rm -r /home; mkdir /home /srv
    echo made > /srv/file; ln /srv/file /srv/twin; ln -s file /srv/link
    chown app:staff /srv/file; chmod 4750 /srv/file
    su app -c 'umask 77; mkdir /tmp/own; echo mine > /tmp/own/secret'
"""
LOOK = """
    find /bin /home /srv /tmp ! -type d -exec stat -c '%N %a %U:%G %h' {} + | sort
    find /home /srv /tmp -type d -exec stat -c '%n %a %U:%G' {} + | sort
    cat /srv/twin /tmp/own/secret
"""


@pytest.fixture
def name():
    return f"saved:{uuid.uuid4().hex}"


def commit(box, name):
    return box.hutch.call("image", "commit", box.id, name)


def last_layer(hutch, name):
    """The names in the top layer of an image."""
    assert hutch.call("image", "export", name, "image.tar").code == 0
    with tarfile.open(hutch.folder / "image.tar") as archive:

        def blob(descriptor):
            return archive.extractfile("blobs/" + descriptor["digest"].replace(":", "/"))

        manifest = json.load(blob(json.load(archive.extractfile("index.json"))["manifests"][0]))
        with tarfile.open(fileobj=blob(manifest["layers"][-1])) as layer:
            return sorted(layer.getnames())


def test_a_commit_has_the_files_of_that_moment_and_the_sandbox_goes_on(contained, busybox, name):
    with started(contained, "--image", busybox) as box:
        seen = box.sh(f"{CHANGES}{LOOK} sleep 600 > /dev/null 2>&1 &").out
        digest = commit(box, name).out
        assert box.sh("echo later > /srv/file; grep State:.[RS] /proc/$(pidof sleep)/status").out
    assert "/srv/twin 4750 app:staff 2" in seen
    assert "/bin/yes" not in seen
    result = contained.sh(LOOK, "--image", name)
    assert (result.out, result.report["enforced"]["image"]) == (seen, digest)


def test_a_commit_keeps_the_images_settings_and_none_of_the_sandboxs(contained, name):
    settings = {"Env": ["OWN=kept"], "WorkingDir": "/var", "Cmd": ["sh", "-c", "pwd; env"]}
    image = images.layout(contained.folder / "image", [images.busybox_layer()], **settings)
    with started(contained, "--image", image, "--env", "TOKEN=secret", "--cwd", "/tmp") as box:
        assert commit(box, name).code == 0
    folder, *environment = contained.run("--image", name).out.splitlines()
    assert folder == "/var"
    assert "OWN=kept" in environment
    assert "TOKEN=secret" not in environment


def test_a_commit_has_no_grant_and_nothing_that_hutch_made(contained, busybox, name):
    ro, rw, cow, late = (contained.write(f"{it}/file", "the host's").parent for it in "abcd")
    contained.write(".gitconfig", "[user]\nname = Somebody\n")
    grants = "--ro", f"{ro}/file:/in/file", "--rw", f"{rw}:/out/rw", "--cow", f"{cow}:/cow"
    with started(contained, "--image", busybox, *grants) as box:
        assert contained.call("grant", box.id, "--ro", late).code == 0
        write = "for file in /out/kept /out/rw/new /cow/new /dev/shm/new /etc/hosts; do"
        assert box.sh(f"set -e; {write} echo text >> $file; done").code == 0
        assert commit(box, name).code == 0
    # A folder of the image is in the layer if hutch has made something in it.
    assert set(last_layer(contained, name)) - {"etc", "root", "tmp", "var"} == {"out", "out/kept"}


@pytest.mark.parametrize("when", ["launch", "later"])
def test_a_commit_has_the_sandboxs_git_settings_and_not_the_callers(contained, busybox, name, when):
    project = contained.write("project/.env", "secret").parent
    contained.write(".gitconfig", "[user]\nname = Somebody\n")
    with started(contained, "--image", busybox, *["--ro", project] * (when == "launch")) as box:
        assert contained.call("grant", box.id, "--ro", project).code == 0
        assert box.sh("cd ~/.config/git; grep -c Somebody config; cat ignore").out == "1\n.env"
        assert commit(box, name).code == 0
        assert not [it for it in last_layer(contained, name) if it.startswith("root/")]
        # If this file exists, it is where `git config --global` writes.
        assert box.sh("test -f ~/.gitconfig && echo own >> ~/.gitconfig").code == 0
        assert commit(box, name).code == 0
    assert contained.sh("ls -A ~; cat ~/.gitconfig", "--image", name).out == ".gitconfig\nown"


def test_a_commit_after_a_rollback_has_the_files_of_the_snapshot(contained, busybox, name):
    with started(contained, "--image", busybox) as box:
        seen, mark = box.sh(CHANGES + LOOK).out, snapshot(box)
        box.sh("touch /home/new; rm -r /srv /tmp /bin")
        rollback(box, mark)
        assert commit(box, name).code == 0
    assert contained.sh(LOOK, "--image", name).out == seen


def test_a_sandbox_whose_image_was_removed_can_still_be_committed(contained, busybox, name):
    with started(contained, "--image", busybox) as box:
        box.sh(f"echo {name} > /first")
        assert commit(box, name + "-first").code == 0
    with started(contained, "--image", name + "-first") as box:
        assert contained.call("image", "remove", name + "-first").code == 0
        box.sh("echo second > /second")
        assert commit(box, name).code == 0
    assert contained.sh("cat /first /second", "--image", name).out == f"{name}\nsecond"


def test_a_commit_that_is_refused_names_no_image_and_leaves_the_sandbox(contained, busybox, name):
    with started(contained) as box:
        commit(box, name).assert_refused("no --image")
    with started(contained, "--image", busybox) as box:
        for bad in "Not A Name", "oci:folder", "sha256:" + "0" * 64, "task@sha256:" + "0" * 64:
            commit(box, bad).assert_refused(bad)
        box.sh("touch /.wh.bin")
        commit(box, name).assert_refused("/.wh.bin")
        assert name not in contained.call("image", "list").out
        box.sh("rm /.wh.bin")
        assert commit(box, name).code == 0
        assert name in contained.call("image", "list").out


def test_the_sdk_commits_and_the_audit_log_says_so(contained, busybox, name):
    script = f"""
        with Sandbox(image={busybox!r}, single_user=True, audit="log.jsonl") as box:
            box.run("echo saved > /note")
            print(box.commit({name!r}))
        with Sandbox(image={name!r}) as box:
            print(box.run("cat /note").stdout)
    """
    digest, note = run_script(contained, script).out.split()
    assert note == "saved"
    records = map(json.loads, (contained.folder / "log.jsonl").read_text().splitlines())
    [record] = (it for it in records if it["event"] == "commit")
    assert (record["image"], record["digest"]) == (name, digest)
