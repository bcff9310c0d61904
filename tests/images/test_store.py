"""The store of images: what it lists and removes, and that it stays whole whatever happens."""

import fcntl
import gzip
import json
import os
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import host
import image_store
from image_store import Store, blob, folder_of, index_of, manifest_of, set_config
from images import entry, layer

FIXTURES = Path(__file__).parents[1] / "fixtures/1"
BASE = [entry("t/base/", uid=5, mode=0o700), entry("t/base/file", "base", uid=5)]
IN_BASE = {"base": "/", "base/file": "base"}


@pytest.fixture
def store(contained):
    store = Store.of(contained)
    yield store
    store.let_go()


def is_empty(store):
    """A sandbox's root is removed a moment after its end."""
    return host.eventually(lambda: store.call("prune").code == 0 and not store.contents())


def test_an_image_is_listed_by_its_full_name_and_runs_by_its_digest(store):
    assert store.listed() == {}
    assert not store.top.exists()
    image = store.layout(BASE)
    digest = store.call("pull", "oci:./layout-1/:latest").out
    assert digest == index_of(image)["manifests"][0]["digest"]
    size = manifest_of(image)["layers"][0]["size"]
    described = {"name": image, "digest": digest, "size_bytes": size, "layers": 1, "in_use": False}
    assert store.listed() == {image: described}
    assert store.call("list").out.splitlines()[1].split() == [image, digest[:19], "0.0M"]
    assert store.texts(digest) == IN_BASE
    store.call("pull", "sha256:" + "0" * 64).assert_refused("no image", "hutch image list")
    store.call("pull", digest[:19]).assert_refused("whole digest")


def test_only_its_owner_can_enter_the_store_whatever_the_umask(store):
    image = store.layout(BASE)
    store.hutch.mkdir(store.top).chmod(0o2777)
    assert store.call("pull", image, umask=0o077).code == 0
    assert stat.S_IMODE(store.top.stat().st_mode) == 0o700
    assert store.texts(image) == IN_BASE


@pytest.mark.root
def test_another_users_store_is_refused(store):
    image = store.layout(BASE)
    assert store.call("pull", image).code == 0
    os.chown(store.top, 12345, 12345)
    store.hutch.call("run", "--image", image, "--", "true").assert_refused("another user")


@pytest.mark.parametrize("is_moved", [False, True], ids=["in place", "behind a link"])
def test_no_grant_shows_the_store(store, is_moved):
    if is_moved:
        store.hutch.mkdir(store.top.parent)
        store.top.symlink_to(store.hutch.mkdir("disk/images"))
    assert store.call("pull", store.layout(BASE)).code == 0
    control = store.hutch.write("disk/shown", "{}")
    script = f"cat {control} {store.top.resolve()}/store.json"
    assert store.hutch.sh(script, "--rw", store.hutch.folder).stdout == "{}"


def test_a_changed_source_is_loaded_again(store):
    image, other = store.layout([entry("t/file", "one")]), store.layout([entry("t/file", "two")])
    assert store.texts(image) == {"file": "one"}
    old = store.listed()[image]["digest"]
    folder_of(image).rename(store.hutch.folder / "gone")
    store.hutch.call("run", "--image", image, "--", "true").assert_refused("no image", image)
    folder_of(other).rename(folder_of(image))
    assert store.texts(image) == {"file": "two"}
    assert host.eventually(lambda: store.call("prune").out == old)
    assert len(store.layers()) == 1


def test_a_stored_image_is_unpacked_for_other_ids_without_its_source(store):
    image = store.layout(BASE)
    assert store.files(image)["base"].owner == (5, 0)
    blob(image, manifest_of(image)["layers"][0]).unlink()
    assert store.files(image, "--single-user")["base"].owner == (0, 0)
    assert len(store.layers()) == 2
    assert store.call("remove", image).code == 0
    assert is_empty(store)


def test_a_layer_stays_until_its_last_image_goes(store):
    one, two = store.layout(BASE, [entry("t/one")]), store.layout(BASE, [entry("t/two")])
    alias = two.removesuffix(":latest")
    for image in one, two, alias:
        assert store.call("pull", image).code == 0
    assert len(store.layers()) == 3
    assert store.call("remove", one, alias).code == 0
    assert (list(store.listed()), len(store.layers())) == ([two], 2)
    assert store.call("prune", "--json").out == "[]"
    digest = store.call("pull", alias).out
    store.call("remove", "absent", digest).assert_refused("docker.io/library/absent:latest")
    assert store.contents() == set()


def test_the_same_layer_over_another_base_is_unpacked_anew(store):
    top = [entry("t/link/file")]
    for target in "ab":
        image = store.layout([entry(f"t/{target}/"), entry("t/link", linkname=target)], top)
        assert f"{target}/file" in store.files(image)


def test_a_running_sandbox_keeps_its_image(store, busybox):
    script = "echo ready; read line; cat /etc/group"
    with store.hutch.running(script, "--image", busybox) as sandbox:
        listed = store.listed()[busybox]
        assert listed["in_use"]
        removal = store.call("remove", busybox)
        assert (removal.code, len(removal.messages("hutch image prune"))) == (0, 1)
        assert (store.listed(), store.call("prune").out) == ({}, "")
        assert "staff" in sandbox.communicate("\n")[0]
    assert len(store.layers()) == 1
    assert is_empty(store)


def test_prune_removes_a_dead_sandboxs_root(store):
    assert store.call("pull", store.layout(BASE)).code == 0
    [base] = store.layers()
    base.rename(base.parents[1] / "roots/0123456789ab")
    assert store.call("prune").code == 0
    assert os.listdir(base.parents[1] / "roots") == []


def test_a_layer_that_was_lost_is_unpacked_again(store):
    image = store.layout(BASE, [entry("t/top")])
    assert store.call("pull", image).code == 0
    [base] = [it for it in store.layers() if (it / "t/base").exists()]
    base.rename(base.parents[1] / "drafts/lost")
    assert store.texts(image) == IN_BASE | {"top": ""}


def inodes(store):
    return {it.name: it.stat().st_ino for it in store.layers()}


def restart(store):
    """To the store, the host has been restarted."""
    for seal in store.top.glob("trees/*/seals/*"):
        boot, fingerprint = seal.readlink().parts
        seal.unlink()
        seal.symlink_to(f"{boot if boot == 'proven' else 'earlier'}/{fingerprint}")


@pytest.mark.parametrize("lose", [os.unlink, lambda it: os.truncate(it, 0)], ids=["name", "bytes"])
def test_a_layer_that_a_loss_of_power_harmed_is_unpacked_again(store, lose):
    image = store.layout(BASE, [entry("t/top", "top")])
    assert store.call("pull", image).code == 0
    [top] = [it for it in store.layers() if (it / "t/top").exists()]
    before = inodes(store)
    lose(top / "t/top")
    restart(store)
    assert store.texts(image) == IN_BASE | {"top": "top"}
    assert [name for name, it in inodes(store).items() if it != before[name]] == [top.name]
    restart(store)
    assert store.texts(image) == IN_BASE | {"top": "top"}
    assert {it.readlink().parts[0] for it in store.top.glob("trees/*/seals/*")} == {"proven"}


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def change_manifest(image, **fields):
    image_store.set_manifest(image, manifest_of(image) | fields)


def with_config(image, **fields):
    change_manifest(image, config=manifest_of(image)["config"] | fields)


def make_fifo(path):
    path.unlink()
    os.mkfifo(path)


def last_layer(image):
    return blob(image, manifest_of(image)["layers"][-1])


FAULTS = {
    "layer": (lambda it: flip(last_layer(it)), "has the digest"),
    "config": (lambda it: flip(blob(it, manifest_of(it)["config"])), "has the digest"),
    "manifest": (lambda it: flip(blob(it, index_of(it)["manifests"][0])), "has the digest"),
    "short": (lambda it: os.truncate(last_layer(it), 10), "has only 10"),
    "endless": (lambda it: os.truncate(last_layer(it), 1 << 36), "has more than"),
    "missing": (lambda it: last_layer(it).unlink(), "no such file"),
    "fifo": (lambda it: make_fifo(last_layer(it)), "not a regular file"),
    "diff id": (lambda it: image_store.set_last_layer(it, layer([])), "config says"),
    "count": (lambda it: change_manifest(it, layers=[]), "names 2 layers"),
    "path": (lambda it: with_config(it, digest="sha256:../../x"), "not a sha256 digest"),
    "large": (lambda it: with_config(it, size=1 << 30), "limit of 8 MiB"),
    "artifact": (lambda it: with_config(it, mediaType="x/helm"), "no container image"),
    "platform": (lambda it: set_config(it, architecture="s390x"), "linux/s390x"),
    "settings": (lambda it: set_config(it, config={"Env": 7}), "config is not valid"),
}


@pytest.mark.once
@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_image_is_refused_and_leaves_nothing(store, fault):
    damage, reason = FAULTS[fault]
    image = store.layout(BASE, [entry("t/top")])
    damage(image)
    store.hutch.call("run", "--image", image, "--", "true").assert_refused(image, reason)
    assert store.contents() == set()


@pytest.mark.once
def test_a_blob_is_verified_even_if_its_layer_is_there(store):
    first, honest, false = (store.layout(BASE) for _ in range(3))
    image_store.set_last_layer(honest, layer(BASE))
    image_store.set_last_layer(false, gzip.compress(layer([entry("t/evil")])))
    assert [store.call("pull", it).code for it in (first, honest)] == [0, 0]
    store.call("pull", false).assert_refused("config says")


@pytest.mark.root
def test_a_full_disk_leaves_the_store_as_it_was(store):
    small, large = store.layout(BASE), store.layout([entry("t/large", b"x" * (4 << 20))])
    script = """mount -t tmpfs -o size=1M none state; hutch image pull "$1" || du -sk state
        hutch image pull "$0" >/dev/null && echo pulled"""
    result = store.hutch.outside("unshare", "--mount", "sh", "-c", script, small, large)
    assert result.messages("no space left")
    assert result.out.split() == ["4", "state", "pulled"]


def test_pulls_runs_and_removals_at_once_all_work(store):
    images = [store.layout(BASE, [entry("t/own", str(number))]) for number in range(3)]
    cat = ("--ro", "/bin/busybox:/busybox", "--", "/busybox", "cat", "/t/base/file", "/t/own")

    def work(number):
        image = images[number % 3]
        for _ in range(2):
            assert store.hutch.call("run", "--image", image, *cat).out == f"base{number % 3}"
            removal = store.call("remove", image)
            assert removal.code == 0 or removal.messages("no image"), removal
            assert store.call("prune").code == 0

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert is_empty(store)


def test_a_removal_waits_for_whoever_is_adding(store):
    image = store.layout(BASE)
    assert store.call("pull", image).code == 0
    adder = os.open(store.top, os.O_RDONLY)
    fcntl.flock(adder, fcntl.LOCK_SH)
    with ThreadPoolExecutor(1) as pool, (store.hutch.reports / "said").open("w+") as said:
        try:
            removal = pool.submit(store.call, "remove", image, stderr=said)
            assert host.eventually(lambda: "waiting" in Path(said.name).read_text())
            assert store.texts(image) == IN_BASE
        finally:
            os.close(adder)
        assert removal.result().code == 0
    assert is_empty(store)


def killed_at(store, call, number, *args):
    """Whether the command got as far as that system call. Its workers are not traced."""
    inject = f"inject={call}:signal=KILL:when={number}"
    tracer = store.hutch.within("strace", "-o", "/dev/null", "-e", call, "-e", inject)
    code = tracer.call("image", *args).code
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.slow
@pytest.mark.ordinary
@pytest.mark.parametrize("job", ["pull", "remove"])
def test_a_kill_at_any_step_leaves_the_image_whole_or_absent(store, job):
    image, kills = store.layout(BASE, [entry("t/top")]), 0
    for call in "/^rename(at)?$", "/^symlink", "linkat", "/^unlink(at)?$", "sendmsg":
        for number in range(1, 12):
            if job == "remove":
                assert store.call("pull", image).code == 0
            if not killed_at(store, call, number, job, image):
                store.call("remove", image)
                break
            kills += 1
            assert store.texts(image) == IN_BASE | {"top": ""}
            assert store.call("remove", image).code == 0
            assert is_empty(store)
    assert kills > 8


@pytest.fixture
def kept(store):
    """The store of version 1, whose layers are for the caller with --single-user."""
    assert store.call("pull", "--single-user", store.layout(BASE)).code == 0
    [key] = os.listdir(store.top / "trees")
    subprocess.run(["rm", "-r", store.top], check=True)
    subprocess.run(["tar", "-xpf", FIXTURES / "images.tar.gz", "-C", store.top.parent], check=True)
    [trees] = (store.top / "trees").iterdir()
    uid, gid = (it.partition("+")[0] for it in key.split("-"))
    caller = store.hutch.caller
    subprocess.run(["chown", "-hR", f"{caller.uid}:{caller.gid}", store.top], check=True)
    subprocess.run(["chown", "-hR", f"{uid}:{gid}", trees.rename(trees.with_name(key))], check=True)
    return store


def test_a_store_of_version_1_still_opens(kept):
    assert list(kept.listed()) == ["docker.io/library/kept:1"]
    layers = inodes(kept)
    assert kept.texts("kept:1", "--single-user") == {"file": "new", "link": "-> file"}
    assert inodes(kept) == layers
    assert kept.files("kept:1")["file"].owner == (5, 0)
    env = ("--ro", "/bin/busybox:/busybox", "--", "/busybox", "sh", "-c", "echo $WORD $PWD")
    assert kept.hutch.call("run", "--image", "kept:1", *env).out == "kept /t"
    assert kept.call("export", "kept:1", "kept.tar").code == 0


@pytest.mark.once
def test_a_newer_store_is_refused_and_left_alone(store):
    image = store.layout(BASE)
    assert store.call("pull", image).code == 0
    for path in store.top / "store.json", *store.top.glob("names/*"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    before = store.contents()
    for job in ("pull", image), ("remove", image), ("prune",), ("list",):
        store.call(*job).assert_refused("version 2", "newer hutch")
    store.hutch.call("run", "--image", image, "--", "true").assert_refused("version 2")
    assert store.contents() == before


@pytest.mark.ordinary
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a user other ids")
@pytest.mark.parametrize("count", [0, 1000])
def test_too_few_subordinate_ids_are_refused_with_the_fix(store, count):
    (store.hutch.reports / "subgid").write_text(f"tester:3000000:{count}\n")
    image = store.layout(BASE)
    words = (f"/etc/subgid gives tester {count};", "usermod", "--single-user")
    store.call("pull", image).assert_refused(*words)
    assert store.texts(image, "--single-user") == IN_BASE


@pytest.mark.ordinary
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a user other ids")
def test_ids_may_come_in_several_ranges(store):
    uid = store.hutch.caller.uid
    (store.hutch.reports / "subuid").write_text(f"tester:3000000:4\n{uid}:4000000:65536\n")
    assert store.files(store.layout(BASE))["base"].owner == (5, 0)
    assert (store.layers()[0] / "t/base").stat().st_uid == 4000000


@pytest.mark.ordinary
def test_a_newuidmap_without_its_privilege_is_explained(store):
    bound = store.hutch.within("setpriv", "--no-new-privs")
    result = bound.call("image", "pull", store.layout(BASE))
    result.assert_refused("newuidmap refused", "no_new_privs", "--single-user")
    assert store.contents() == set()
