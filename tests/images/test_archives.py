"""Images come from layouts and archives, and go into archives that other tools accept."""

import gzip
import json
import os
import shutil
import subprocess

import pytest

import image_store
from image_store import Store, folder_of, index_of, manifest_of, put, set_index
from images import ARCHITECTURE, digest, entry, layer

pytestmark = pytest.mark.once

TAG = "org.opencontainers.image.ref.name"
DOCKER = "application/vnd.docker"


@pytest.fixture
def store(contained):
    store = Store.of(contained)
    yield store
    store.let_go()


def saying(word):
    return layer([entry("t/word", word)])


def word_in(store, image):
    return store.texts(image)["word"]


def several(store, *words):
    """One layout with the blobs of an image for each word, and the entries for its index."""
    images = [store.layout(saying(it)) for it in words]
    for other in images[1:]:
        shutil.copytree(
            folder_of(other) / "blobs", folder_of(images[0]) / "blobs", dirs_exist_ok=True
        )
    entries = [index_of(it)["manifests"][0] | {"annotations": {}} for it in images]
    return images[0].removesuffix(":latest"), entries


def test_a_tag_picks_one_of_a_layouts_images(store):
    image, [one, two] = several(store, "one", "two")
    full = {TAG: "2", "io.containerd.image.name": "docker.io/library/word:2"}
    set_index(image, [one | {"annotations": {TAG: "1"}}, two | {"annotations": full}])
    assert [word_in(store, f"{image}:{it}") for it in ("1", "2", "word:2")] == ["one", "two", "two"]
    store.call("pull", image).assert_refused("exactly one", "1, docker.io/library/word:2")
    store.call("pull", f"{image}:3").assert_refused("the tag 3")


def test_an_index_gives_the_image_for_this_host(store):
    image, entries = several(store, "foreign", "later", "ours")
    platforms = [{"architecture": "s390x"}, {"variant": "v9"}, {}]
    for it, platform in zip(entries, platforms, strict=True):
        it["platform"] = {"os": "linux", "architecture": ARCHITECTURE} | platform
    set_index(image, [put(image, {"manifests": entries})])
    assert word_in(store, image) == "ours"
    set_index(image, [put(image, {"manifests": entries[:1]})])
    store.call("pull", image).assert_refused("linux/s390x", f"linux/{ARCHITECTURE}")


def saved(layers, tag):
    """The entries that `docker save` wrote before version 25, and its line for their table."""
    rootfs = {"type": "layers", "diff_ids": [digest(it) for it in layers]}
    settings = {"Env": None, "Cmd": None, "Entrypoint": None, "User": ""}
    config = json.dumps({"os": "linux", "config": settings, "rootfs": rootfs}).encode()
    names = [f"{tag}-{number}/layer.tar" for number in range(len(layers))]
    line = {"Config": f"{digest(config)[7:]}.json", "RepoTags": [f"{tag}:latest"], "Layers": names}
    entries = [entry(line["Config"], config)]
    for name, data in zip(names, layers, strict=True):
        first = names[layers.index(data)]
        entries.append(entry(name, data) if name == first else entry(name, linkname=f"../{first}"))
    return entries, line


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_archive_of_docker_save_is_loaded(store, pack):
    first, one = saved([saying("one"), saying("between"), saying("one")], "first")
    second, two = saved([saying("two")], "second")
    table = entry("manifest.json", json.dumps([one, two]))
    store.hutch.write("saved.tar", pack(layer([*first, *second, table])))
    assert word_in(store, "docker-archive:saved.tar:first") == "one"
    assert word_in(store, "docker-archive:saved.tar:docker.io/library/second:latest") == "two"
    store.call("pull", "docker-archive:saved.tar").assert_refused("first:latest, second:latest")
    store.call("pull", "oci-archive:saved.tar").assert_refused("name it with docker-archive:")


def test_an_archive_gives_only_its_own_verified_files(store):
    secret = store.hutch.write("secret.tar", saying("secret"))
    [config, packed], line = saved([saying("secret")], "thief")
    table = entry("manifest.json", json.dumps([line]))
    for entries, reason in [
        ([config, entry(line["Layers"][0], linkname=str(secret))], "no such file"),
        ([config, entry(line["Layers"][0], saying("other"))], "config says"),
        ([entry(line["Config"], config[1] + b" "), packed], "has the digest"),
    ]:
        store.hutch.write("saved.tar", layer([*entries, table]))
        store.call("pull", "docker-archive:saved.tar").assert_refused(reason)
    store.hutch.write("saved.tar", layer([table, config, packed])[:5000])
    store.call("pull", "docker-archive:saved.tar").assert_refused("ends in the middle")
    store.call("pull", "docker-archive:.").assert_refused("not a regular file")
    assert store.contents() == set()


def test_an_export_loads_again_with_the_same_digest(store):
    image = store.layout(saying("one"), saying("two"), saying("one"))
    store.call("export", image, "out.tar").assert_refused("no image")
    stored = store.call("pull", image).out
    assert store.call("export", image, "out.tar").out == ""
    assert store.call("remove", image).code == 0
    assert store.call("pull", "oci-archive:out.tar").out == stored
    piped = store.hutch.outside(
        "sh", "-c", f"hutch image export {stored} /dev/stdout | cmp out.tar"
    )
    assert piped.code == 0, piped


def test_an_export_to_a_descriptor_reaches_it_whatever_file_that_is(store):
    image = store.layout(saying("one"))
    assert store.call("pull", image).code == store.call("export", image, "out.tar").code == 0
    # It stands for /dev/stdout, which a fault would replace.
    (link := store.hutch.folder / "stdout").symlink_to("/proc/self/fd/1")
    for unlink in ("true", "rm file"):
        script = f"exec 3<>file; {unlink}; hutch image export {image} stdout >&3 && cmp out.tar <&3"
        assert store.hutch.outside("sh", "-c", script).out == ""
        assert link.is_symlink()


@pytest.mark.once
@pytest.mark.parametrize("kind", ["application/octet-stream", "application/json", "text/html"])
def test_a_config_may_have_the_wrong_types_that_docker_accepts(store, kind):
    image = store.layout(saying("old"))
    manifest = manifest_of(image)
    manifest["config"]["mediaType"] = kind
    image_store.set_manifest(image, manifest)
    assert word_in(store, image) == "old"


def test_a_failed_export_keeps_the_old_file(store):
    image, old = store.layout(saying("one")), store.hutch.write("out/image.tar", "old")
    assert store.call("pull", image).code == 0
    packed = manifest_of(image)["layers"][0]
    (store.top / "blobs" / packed["digest"].replace(":", "/")).write_bytes(bytes(packed["size"]))
    store.call("export", image, old).assert_refused("damaged")
    assert (os.listdir(old.parent), old.read_text()) == (["image.tar"], "old")


def tool(name, *args):
    program = shutil.which(name) or pytest.skip(f"needs {name}")
    return subprocess.check_output([program, *args], text=True)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["oci-archive", "docker-archive", "zstd"])
def test_what_skopeo_writes_is_loaded(store, form, tmp_path):
    text = "".join(f"line {number % 977}\n" for number in range(200_000))
    source, target = store.layout(saying("lower"), saying(text)), f"{form}:{tmp_path}/image"
    options = []
    if form == "zstd":
        target, options = f"oci:{tmp_path}/image", ["--dest-compress-format", form]
        # skopeo keeps a packing that it finds.
        image_store.set_last_layer(source, saying(text))
        manifest = manifest_of(source)
        manifest["layers"][-1]["mediaType"] = "application/vnd.oci.image.layer.v1.tar"
        image_store.set_manifest(source, manifest)
    tool("skopeo", "--insecure-policy", "copy", "--quiet", *options, source, target)
    if options:
        assert manifest_of(target)["layers"][-1]["mediaType"].endswith("+zstd")
    assert word_in(store, target) == text


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["oci", "docker"])
def test_skopeo_and_umoci_accept_an_export(store, dialect, tmp_path):
    image = store.layout([entry("t/gone")], [entry("t/.wh.gone"), entry("t/word", "word")])
    if dialect == "docker":
        manifest = manifest_of(image) | {"mediaType": f"{DOCKER}.distribution.manifest.v2+json"}
        manifest["config"]["mediaType"] = f"{DOCKER}.container.image.v1+json"
        for it in manifest["layers"]:
            it["mediaType"] = f"{DOCKER}.image.rootfs.diff.tar.gzip"
        image_store.set_manifest(image, manifest)
    assert store.call("pull", image).code == 0
    assert store.call("export", image, tmp_path / "out.tar").code == 0
    copy = (f"oci-archive:{tmp_path}/out.tar:latest", f"docker-archive:{tmp_path}/docker.tar")
    tool("skopeo", "--insecure-policy", "copy", "--quiet", *copy)
    tool("tar", "-xf", tmp_path / "out.tar", "-C", layout := store.hutch.mkdir("layout"))
    unpack = ("--rootless", "--image", f"{layout}:latest", tmp_path / "root")
    tool("umoci", "raw", "unpack", *unpack)
    assert {it.name: it.read_text() for it in (tmp_path / "root/t").iterdir()} == {"word": "word"}
