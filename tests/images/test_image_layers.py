"""A layer unpacks as it does in Docker, and one that is hostile or damaged gets nowhere."""

import gzip
import os
import random
import shutil
import stat
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest

import registries
from image_store import Store, folder_of, items_in, set_last_layer
from images import entry, layer


@pytest.fixture
def store(contained):
    store = Store.of(contained)
    yield store
    store.let_go()


def hard_link(name, target):
    return entry(name, linkname=target, type=tarfile.LNKTYPE, mode=0o644)


def device(name, major, minor):
    return entry(name, type=tarfile.CHRTYPE, devmajor=major, devminor=minor)


def test_modes_owners_times_and_links_are_kept(store):
    long = "t/" + "n" * 200 + "/a\nb é"
    entries = [
        entry("./t/shared/", mode=0o2775, uid=7, gid=8, mtime=100),
        entry("./t/shared/roots", "r", mtime=200),
        entry("/t/setuid", "s", mode=0o6755, uid=65535, gid=65535, mtime=300.5),
        hard_link("t/same", "./t/setuid"),
        entry("t/link", linkname="/" + "x" * 200, uid=3, gid=4, mtime=400),
        entry("t/fifo", type=tarfile.FIFOTYPE, mode=0o622, uid=5, mtime=500),
        entry(long, "l", uid=9, pax_headers={"SCHILY.xattr.user.lines": "a\n\nb"}),
    ]
    files = store.files(store.layout(entries, [entry("t/shared/later")]))
    assert files["shared"][:5] == (tarfile.DIRTYPE, 0o2775, (7, 8), "", 100)
    assert files["shared/roots"][1:5] == (0o644, (0, 0), b"r", 200)
    assert files["shared/later"].owner == (0, 0)
    assert files["setuid"][1:] == (0o6755, (65535, 65535), b"s", 300, {"setuid", "same"})
    assert files["link"][2:5] == ((3, 4), "/" + "x" * 200, 400)
    assert files["fifo"][:5] == (tarfile.FIFOTYPE, 0o622, (5, 0), "", 500)
    assert files[long[2:]][2:4] == ((9, 0), b"l")


LOWER = [
    entry("t/file", "old"),
    entry("t/other", "other"),
    entry("t/dir/deep/file", "deep"),
    entry("t/link", linkname="/t/dir"),
]
AS_BEFORE = {
    "file": "old",
    "other": "other",
    "dir": "/",
    "dir/deep": "/",
    "dir/deep/file": "deep",
    "link": "-> /t/dir",
}
EMPTIED = {"dir/deep": None, "dir/deep/file": None}
CHANGES = {
    "whiteouts": (
        [entry("t/.wh.file"), entry("t/.wh.dir"), entry("t/.wh.never"), entry("t/no/.wh.such")],
        EMPTIED | {"file": None, "dir": None},
    ),
    "a whiteout of a link": ([entry("t/.wh.link")], {"link": None}),
    "a whiteout as a hard link": (
        [entry("t/.wh.file"), hard_link("t/.wh.other", "t/.wh.file")],
        {"file": None, "other": None},
    ),
    "the overlay's whiteout, and a hard link to it": (
        [device("t/file", 0, 0), hard_link("t/other", "t/file")],
        {"file": None, "other": None},
    ),
    "a whiteout spares its own layer": (
        [entry("t/file", "new"), entry("t/.wh.file"), entry("t/dir/new"), entry("t/.wh.dir")],
        EMPTIED | {"file": "new", "dir/new": ""},
    ),
    "an opaque folder, marked between its entries": (
        [entry("t/dir/deep/a"), entry("t/dir/.wh..wh..opq"), entry("t/dir/z")],
        {"dir/deep/file": None, "dir/deep/a": "", "dir/z": ""},
    ),
    "an opaque root": (
        [entry(".wh..wh..opq"), entry("t/new")],
        dict.fromkeys(AS_BEFORE) | {"new": ""},
    ),
    "a folder that is made anew": ([entry("t/.wh.dir"), entry("t/dir/")], EMPTIED),
    "a change of kind": (
        [entry("t/dir", "now a file"), entry("t/file/"), entry("t/link/")],
        EMPTIED | {"dir": "now a file", "file": "/", "link": "/"},
    ),
    "a link for a folder, with whiteouts of what that held": (
        [entry("t/dir", linkname="."), entry("t/dir/.wh.file")],
        EMPTIED | {"dir": "-> ."},
    ),
    "a hard link over an existing path": (
        [entry("t/new", "new"), hard_link("t/file", "t/new"), hard_link("t/dir", "t/new")],
        EMPTIED | {"new": "new", "file": "new", "dir": "new"},
    ),
    "a hard link to a lower file, and to itself": (
        [hard_link("t/new", "t/link/deep/file"), hard_link("t/file", "t/file")],
        {"new": "deep"},
    ),
    "a hard link of AUFS": (
        [entry(".wh..wh.plnk/1.2", "aufs"), hard_link("t/new", ".wh..wh.plnk/1.2")],
        {"new": "aufs"},
    ),
    "no parent entry": ([entry("t/a/b/c", "c")], {"a": "/", "a/b": "/", "a/b/c": "c"}),
    "a parent that is a link": ([entry("t/link/new", "new")], {"dir/new": "new"}),
    "a parent that is a dangling link": (
        [entry("t/to", linkname="a/b"), entry("t/to/c", "c")],
        {"to": "-> a/b", "a": "/", "a/b": "/", "a/b/c": "c"},
    ),
    "one name twice": ([entry("t/new", "first"), entry("t/new", "last")], {"new": "last"}),
    "a device": ([device("t/null", 1, 3)], {}),
    "no entries": ([], {}),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_layer_changes_those_below_it_as_in_docker(store, case):
    entries, changed = CHANGES[case]
    expected = {name: it for name, it in (AS_BEFORE | changed).items() if it is not None}
    assert store.texts(store.layout(LOWER, entries)) == expected


@pytest.mark.parametrize("options", [(), ("--single-user",)], ids=["ids", "single"])
def test_read_only_folders_and_foreign_attributes_unpack_and_can_be_removed(store, options):
    selinux = {"SCHILY.xattr.security.selinux": "system_u:object_r:bin_t:s0\0"}
    lower = [
        entry("t/shut/", mode=0, uid=5),
        entry("t/shut/gone", mode=0),
        entry("t/shut/ro/", mode=0o555, pax_headers=selinux),
        entry("t/shut/ro/file", "x", mode=0o444, uid=6, pax_headers=selinux),
    ]
    image = store.layout(lower, [entry("t/shut/.wh.gone"), entry("t/shut/ro/more")])
    found = {name: (it.mode, it.owner[0]) for name, it in store.files(image, *options).items()}
    assert found == {
        "shut": (0, 0 if options else 5),
        "shut/ro": (0o555, 0),
        "shut/ro/file": (0o444, 0 if options else 6),
        "shut/ro/more": (0o644, 0),
    }
    assert store.call("remove", image).code == 0
    assert store.call("prune").code == 0
    assert store.layers() == []


def test_only_an_owners_attributes_are_kept(store):
    capability = struct.pack("<5I", 0x2000001, 0x0A, 0, 0, 0).decode()
    given = {
        "user.note": "a\n\nb",
        "user.overlay.opaque": "y",
        "user.overlay.redirect": "/t/dir",
        "trusted.overlay.opaque": "y",
        "security.capability": capability,
    }
    records = {f"SCHILY.xattr.{name}": value for name, value in given.items()}
    entries = [entry("t/", pax_headers=records), entry("t/new", pax_headers=records)]
    assert store.texts(store.layout(LOWER, entries)) == AS_BEFORE | {"new": ""}
    [file] = store.top.glob("trees/*/layers/*/t/new")
    kept = {name: os.getxattr(file, name) for name in given.keys() & os.listxattr(file)}
    assert kept == {"user.note": b"a\n\nb"}


def test_a_file_gets_no_acl_but_its_own(store):
    rules = [(1, 7, 0), (2, 7, 9), (4, 5, 0), (16, 7, 0), (32, 0, 0)]
    acl = (struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *it) for it in rules)).decode()
    folder = entry("t/", pax_headers={"SCHILY.xattr.system.posix_acl_default": acl})
    own = entry("t/own", mode=0o770, pax_headers={"SCHILY.xattr.system.posix_acl_access": acl})
    assert store.call("pull", store.layout([folder, own, entry("t/plain")])).code == 0
    [top] = store.layers()
    assert "system.posix_acl_access" in os.listxattr(top / "t/own")
    assert "system.posix_acl_access" not in os.listxattr(top / "t/plain")
    assert stat.S_IMODE((top / "t/plain").stat().st_mode) == 0o644


@pytest.mark.parametrize("is_lower", [False, True], ids=["own layer", "lower layer"])
def test_no_link_leads_out(store, is_lower):
    victim = store.hutch.write("victim/file", "kept", 0o666)
    victim.parent.chmod(0o777)
    links = [
        entry("t/absolute", linkname=str(victim.parent)),
        entry("t/relative", linkname="../" * 30 + str(victim.parent)),
        entry("t/direct", linkname=str(victim)),
    ]
    attacks = [
        entry("t/relative/.wh.file"),
        entry("t/relative/.wh..wh..opq"),
        entry("t/absolute/new", "in"),
        entry("t/relative/file", "in", mode=0o4777),
        entry("t/direct", "in"),
    ]
    image = store.layout(links, attacks) if is_lower else store.layout(links + attacks)
    inside = store.files(image, below=str(victim.parent)[1:])
    assert {name: it.content for name, it in inside.items()} == {"new": b"in", "file": b"in"}
    assert os.listdir(victim.parent) == ["file"]
    assert (victim.read_text(), stat.S_IMODE(victim.stat().st_mode)) == ("kept", 0o666)
    theft = store.layout(links, [hard_link("t/stolen", "t/absolute/file")])
    store.call("pull", theft).assert_refused("t/stolen", "no file in the image")


def only_header(name, **fields):
    return entry(name, **fields)[0].tobuf()


BAD = {
    "a name that climbs": ([entry("t/../../out")], "leads out of the image"),
    "a hard link that climbs": ([hard_link("t/in", "../out")], "leads out of the image"),
    "a hard link to a folder": ([hard_link("t/in", "t/dir")], "no file in the image"),
    "a whiteout of the parent": ([entry("t/.wh...")], "whiteout of no name"),
    "a link as the root": ([entry(".", linkname="/")], "only a folder can be the root"),
    "a file as a parent": ([entry("t/file/below")], "not a directory"),
    "a loop": ([entry("t/loop", linkname="loop"), entry("t/loop/a")], "symbolic links"),
    "a long path": ([entry("a/" * 2100 + "b")], "too long"),
    "a foreign owner": ([entry("t/new", uid=65536)], "--single-user"),
    "an unknown kind": ([entry("t/\x1b[2J", type=b"Z")], "t/\\u001b[2J has the unknown type"),
    "a huge file": (only_header("t/huge", size=129 << 30), "limit of 128 GiB"),
    "a huge name": (only_header("x", type=b"L", size=1 << 30), "limit of 1 MiB"),
    "a cut file": (layer([entry("t/cut", "x" * 2000)])[:1024], "ends in the middle"),
    "no archive": (b"<html>" * 200, "not a tar archive"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_layer_is_refused_and_leaves_the_store_as_it_was(store, case):
    bad, reason = BAD[case]
    assert store.call("pull", store.layout(LOWER)).code == 0
    before = store.contents()
    fine = [entry("t/fine/", uid=5, mode=0o700), entry("t/fine/file", uid=5)]
    store.call("pull", store.layout(LOWER, fine, bad)).assert_refused("layer 3", reason)
    assert store.contents() == before


def test_a_single_user_has_any_owners_files(store):
    image = store.layout([entry("t/file", uid=718322462, gid=70000)])
    assert store.files(image, "--single-user")["file"].owner == (0, 0)


@pytest.mark.once
@pytest.mark.parametrize("dialect", ["gnu", "pax"])
def test_a_sparse_file_keeps_its_holes(store, dialect):
    path = store.hutch.write("t/" + "sparse" * 30)
    with path.open("wb") as file:
        for number in range(1, 30):
            file.seek(number << 17)
            file.write(b"%d" % number)
        file.truncate(5 << 20)
    pack = ["tar", "--create", "--sparse", f"--format={dialect}", "t"]
    packed = subprocess.check_output(pack, cwd=store.hutch.folder)
    assert len(packed) < 1 << 20
    assert store.call("pull", store.layout(packed)).code == 0
    unpacked = store.layers()[0] / "t" / path.name
    assert unpacked.read_bytes() == path.read_bytes()
    assert unpacked.stat().st_blocks * 512 < 1 << 20


def zstd_frame(data):
    """One block, stored as it is."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


SKIPPED_FRAME = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
PACKINGS = {
    "plain": lambda it: it,
    "gzip members": lambda it: b"".join(map(gzip.compress, (it[:700], b"", it[700:]))),
    "zstd frames": lambda it: SKIPPED_FRAME.join(
        (b"", zstd_frame(it[:700]), zstd_frame(it[700:]), b"")
    ),
}


@pytest.mark.once
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_layer_is_read_in_any_packing_but_not_if_that_is_cut_short(store, packing):
    whole, cut = store.layout(LOWER), store.layout(LOWER)
    packed = PACKINGS[packing](layer(LOWER))
    set_last_layer(whole, packed)
    set_last_layer(cut, packed[:-20])
    store.call("pull", cut).assert_refused("layer 1")
    assert store.texts(whole) == AS_BEFORE


@pytest.mark.slow
@pytest.mark.once
def test_as_many_layers_run_as_docker_allows(store):
    layers = [[entry(f"t/{number}")] for number in range(128)]
    store.call("pull", store.layout(*layers)).assert_refused("128 layers", "127")
    assert store.files(store.layout(*layers[:127])).keys() == {str(it) for it in range(127)}


def by_umoci(image, folder, below):
    shutil.which("umoci") or pytest.skip("needs umoci")
    source = f"{folder_of(image)}:latest"
    subprocess.run(["umoci", "raw", "unpack", "--image", source, folder / "umoci"], check=True)
    pack = ["tar", "-cf", folder / "umoci.tar", "-C", folder / "umoci" / below, "."]
    subprocess.run(pack, check=True)
    return {name: it for name, it in items_in(folder / "umoci.tar").items() if name != "."}


def random_layers(dice, top):
    """As builders write them: each folder comes before what it holds, and no link is a parent."""
    layers = []
    for number in range(5):
        entries, files = [entry(f"{top}/")], []
        folders = [top]
        while folders:
            folder = folders.pop()
            if dice.random() < 0.15:
                entries.append(entry(f"{folder}/.wh..wh..opq"))
            for name in dice.sample("abcd", 3):
                path, kind = f"{folder}/{name}", dice.choice("//ffhlw")
                about = {"uid": dice.randrange(3), "gid": dice.randrange(3), "mtime": number}
                if kind == "/" and path.count("/") < 4:
                    entries.append(entry(f"{path}/", mode=dice.choice([0o755, 0o2770]), **about))
                    folders.append(path)
                elif kind == "w":
                    entries.append(entry(f"{folder}/.wh.{name}"))
                elif kind == "l":
                    entries.append(entry(path, linkname=dice.choice(["..", "a", "/t"]), **about))
                elif kind == "h" and files:
                    entries.append(hard_link(path, dice.choice(files)))
                else:
                    mode = dice.choice([0o644, 0o4711])
                    entries.append(entry(path, f"{number} {path}", mode=mode, **about))
                    files.append(path)
        layers.append(entries)
    return layers


@pytest.mark.slow
@pytest.mark.root
def test_random_layers_give_the_tree_that_umoci_makes(store, tmp_path):
    dice = random.Random(1)
    stacks = [random_layers(dice, f"t/{number}") for number in range(100)]
    layers = [[it for entries in level for it in entries] for level in zip(*stacks, strict=True)]
    image = store.layout(*layers)
    expected = by_umoci(image, tmp_path, "t")
    assert len(expected) > 500
    assert store.files(image) == expected


@pytest.mark.slow
@pytest.mark.ordinary
@pytest.mark.skipif(os.geteuid() != 0, reason="umoci needs root to keep owners")
def test_debian_from_a_private_registry_is_the_tree_that_umoci_makes(store, debian, tmp_path):
    shutil.which("docker-registry") or pytest.skip("needs docker-registry")
    tls = registries.make_certificates(store.hutch.folder / "tls").parent
    hutch = store.hutch.within("env", f"SSL_CERT_FILE={tls}/authority.pem")
    with registries.docker_registry(tmp_path / "pushed", tls, registries.htpasswd(tls)) as host:
        login = f"--dest-creds={registries.USER}:{registries.PASSWORD}"
        registries.push(debian, image := f"{host}/debian", tmp_path, login)
        hutch.call("image", "pull", image).assert_refused("401")
        registries.log_in(hutch, host)
        assert hutch.call("image", "pull", image).out
    shutil.rmtree(tmp_path / "pushed")
    expected = by_umoci(debian, tmp_path, ".")
    shutil.rmtree(tmp_path / "umoci")
    (tmp_path / "umoci.tar").unlink()
    # The rest is the sandbox's own.
    own = ("dev", "proc", "sys", "etc/hosts", "etc/hostname", "etc/resolv.conf", ".hutch")
    with (tmp_path / "ours.tar").open("wb") as output:
        tar = ["tar", "-c", *(f"--exclude=./{it}" for it in own), "-C", "/", "."]
        assert hutch.call("run", "--image", image, "--", *tar, stdout=output).code == 0
    found = items_in(tmp_path / "ours.tar")
    (tmp_path / "ours.tar").unlink()
    for name in [it for it in expected if any(Path(it).is_relative_to(top) for top in own)]:
        del expected[name]
    del found["."]
    found["etc"] = found["etc"]._replace(modified=expected["etc"].modified)
    assert len(expected) > 5000
    assert [it for it in found.keys() | expected.keys() if found.get(it) != expected.get(it)] == []
