"""What `COPY` and `ADD` take from a build's context, and where they put it."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import stat
import struct
import subprocess

import pytest

from builds import Builder
from images import busybox_layer, entry, layer

LIST = "find . -mindepth 1 | sort | cut -c3-"


@pytest.fixture
def builder(contained, busybox):
    return Builder(contained, busybox)


@pytest.mark.once
def test_sources_land_where_docker_puts_them(builder):
    for name in ("a.txt", "b.txt", ".c.txt", "with space", "[id].js", "src/x", "src/deep/y"):
        builder.write(name, name)
    builder.make("""
        FROM $BASE
        WORKDIR /out
        COPY a.txt renamed
        COPY a.txt new/folder/
        COPY b.txt new
        COPY src contents
        COPY src/* starred/
        COPY *.txt absent* [[]id].js globbed/
        COPY ["with space", "../../src/./x", "/out/listed/"]
    """)
    assert builder.sh(f'{LIST} | while read f; do [ -d "$f" ] || echo $f; done').splitlines() == [
        *("contents/deep/y", "contents/x"),
        *("globbed/.c.txt", "globbed/[id].js", "globbed/a.txt", "globbed/b.txt"),
        *("listed/with space", "listed/x", "new/b.txt", "new/folder/a.txt", "renamed"),
        *("starred/x", "starred/y"),
    ]
    builder.build("FROM $BASE\nCOPY *.txt /one").assert_refused("line 3", "/one/")
    builder.build("FROM $BASE\nCOPY missing /").assert_refused("line 3", "missing")
    builder.build("FROM $BASE\nCOPY src /etc/passwd").assert_refused("line 3", "/etc/passwd")


def test_owners_and_modes_are_roots_and_the_files_own_unless_given(builder):
    os.utime(builder.write("tree/run", mode=0o750), (0, 86400))
    builder.make("""
        FROM $BASE
        WORKDIR /out
        COPY tree plain
        COPY --chown=app:staff --chmod=4711 tree/run named/
        COPY --chown=7 --chmod=go+rX,u-w tree/run number
        COPY --chown=app tree /out/
        USER app
        WORKDIR own
    """)
    assert builder.sh(f"cd /out; stat -c '%n %u:%g %a' . $({LIST})").splitlines() == [
        ". 0:0 755",
        "named 1000:50 755",
        "named/run 1000:50 4711",
        "number 7:7 555",
        "own 1000:1000 755",
        "plain 0:0 755",
        "plain/run 0:0 750",
        "run 1000:1000 750",
    ]
    assert builder.sh("stat -c %Y /out/run") == "86400"
    for flag in ("--chown=nobody", "--chown=0:nogroup", "--chown=70000", "--chmod=999"):
        value = flag.replace(":", "=").split("=")[-1]
        builder.build(f"FROM $BASE\nCOPY {flag} tree /").assert_refused("line 3", value)


@pytest.mark.once
def test_a_contexts_acls_stay_out_of_the_image(builder):
    """They name the host's users, whose ids on a cluster are past an image's."""
    file, nobody = builder.write("shared/file", "text"), 0xFFFFFFFF
    rules = (1, 7, nobody), (2, 7, 1_500_000), (4, 5, nobody), (0x10, 5, nobody), (0x20, 5, nobody)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *it) for it in rules)
    os.setxattr(file, "system.posix_acl_access", acl)
    os.setxattr(file.parent, "system.posix_acl_default", acl)
    builder.make("FROM $BASE\nCOPY . /out")
    assert builder.sh("stat -c %a /out/shared/file; cat /out/shared/file") == "755\ntext"


@pytest.mark.once
def test_sources_past_the_disk_limit_are_refused_before_they_are_copied(builder):
    os.truncate(builder.write("huge"), 100 << 30)
    os.link(file := builder.write("twins/a", bytes(600 << 10)), file.with_name("b"))
    # Without the limit on a file's size, a fault would fill the disk.
    builder.hutch = builder.hutch.within("prlimit", f"--fsize={16 << 20}")
    builder.build("FROM $BASE\nCOPY huge /").assert_refused("line 3", "huge", "--disk 10G")
    builder.make("FROM $BASE\nCOPY twins /", "--disk=1M")
    builder.build("FROM $BASE\nCOPY twins twins /", "--disk=1M").assert_refused("--disk 1M")
    stages = f"FROM $BASE\nRUN truncate -s 9M /a\nFROM scratch\nCOPY --from=0 {'/a ' * 9} /"
    builder.build(stages, "--disk=10M").assert_refused("line 5", "--disk 10M")


def test_no_link_leads_out_of_the_context_or_the_image(builder):
    secret, outside = builder.hutch.write("secret", "hush"), builder.hutch.mkdir("outside")
    context = builder.write("real/file", "inside").parent.parent
    links = {"absolute": secret, "relative": "../secret", "up": "..", "own": "/real/file"}
    for name, target in links.items():
        (context / name).symlink_to(target)
    for source in ("absolute", "relative", "up/secret", "../secret", secret):
        builder.build(f"FROM $BASE\nCOPY {source} /got").assert_refused("line 3", "context")
    builder.make(f"""
        FROM $BASE
        COPY . /all/
        COPY own up/sec* /got/
        RUN ln -s {outside} /way && mkdir /store && ln -s store /real
        COPY real /way/
        COPY . /
    """)
    script = f"readlink /all/absolute; ls /got {outside} /store | grep -v : | xargs; cat /got/own"
    assert builder.sh(script) == f"{secret}\nown file file\ninside"
    assert not any(outside.iterdir())
    (context / ".dockerignore").symlink_to(secret)
    builder.build("FROM $BASE").assert_refused(".dockerignore")
    (context / "Dockerfile").unlink()
    (context / "Dockerfile").symlink_to(secret)
    result = builder.hutch.call("image", "build", "-t", "a", "context")
    result.assert_refused("Dockerfile")
    assert "hush" not in result.stderr.lower()


@pytest.mark.once
def test_dockerignore_keeps_files_from_every_source(builder):
    for name in ("a.log", "keep", "src/b.log", "src/c.pyc", "deps/x/big", "deps/x/LICENSE"):
        context = builder.write(name).parents[name.count("/")]
    builder.hutch.mkdir("context/locked").chmod(0)
    (context / "link").symlink_to("a.log")
    rules = "# a note\r\n*.log\r\n**/*.pyc\r\n/deps/\r\n!deps/*/LICENSE\r\nlocked\r\n*ocker*\r\n"
    builder.write(".dockerignore", rules)
    builder.make("FROM $BASE\nWORKDIR /out\nCOPY . .\nCOPY *.log .")
    kept = ["deps", "deps/x", "deps/x/LICENSE", "keep", "link", "src", "src/b.log"]
    assert builder.sh(LIST).split() == kept
    for source in ("a.log", "link", "deps/x/big"):
        builder.build(f"FROM $BASE\nCOPY {source} /").assert_refused(source, ".dockerignore")
    builder.write("Dockerfile.dockerignore", "keep\n")
    builder.make("FROM $BASE\nCOPY a.log /")
    builder.build("FROM $BASE\nCOPY keep /").assert_refused(".dockerignore")


@pytest.mark.once
def test_no_secret_comes_along_with_a_folder_unasked(builder):
    for name in (".env", "deploy/id_rsa", ".env.example", "main.py"):
        builder.write(name, "KEY=1\n")
    for step in ("COPY . /app", "ADD . /app", "RUN --mount=type=bind,target=/app true"):
        refused = builder.build(f"FROM $BASE\n{step}")
        refused.assert_refused("line 3", "secret: .env, deploy/id_rsa;", "--copy-secrets")
    builder.build("FROM $BASE\nCOPY deploy/* /app/").assert_refused("deploy/id_rsa")
    builder.make("FROM $BASE\nCOPY . /app", "--copy-secrets")
    assert builder.sh("cat /app/.env") == "KEY=1"
    builder.write(".dockerignore", "deploy")
    builder.make("FROM $BASE\nCOPY . .env /app/")
    assert builder.sh("cat /app/.env; ls /app/deploy || echo none") == "KEY=1\nnone"


@pytest.mark.once
def test_a_file_with_the_value_of_a_secret_is_not_copied_unasked(builder):
    token = builder.write("token.txt", "made-up-key")
    config = builder.write(
        "build.toml",
        f"""secret = [{{name = "A", hosts = "a.test", file = "{token}"}},
        {{name = "B", hosts = "a.test", value = "another-key"}}]""",
    )
    refused = builder.build("FROM scratch\nCOPY . /app", "--config", config)
    refused.assert_refused("token.txt")
    assert "build.toml" in refused.stderr
    builder.make("FROM scratch\nCOPY . /app")


@pytest.mark.once
def test_hutchs_own_state_is_never_copied(builder):
    builder.write("file")
    state = builder.hutch.mkdir("context/state")
    builder.hutch = builder.hutch.within("env", f"XDG_STATE_HOME={state}")
    for source in (".", "state/hutch/images"):
        builder.build(f"FROM scratch\nCOPY {source} /").assert_refused("state/hutch")
    builder.write(".dockerignore", "state")
    builder.make("FROM scratch\nCOPY . /")


@pytest.mark.once
def test_odd_files_are_copied_and_never_block(builder):
    long = "d" * 200 + "/" + "f" * 200
    context = builder.write("odd/" + long, "long").parents[1]
    builder.write(os.fsdecode(b"odd/caf\xe9"), "latin")
    os.mkfifo(context / "pipe")
    (context / "link").symlink_to("./" + long.replace("/", "//"))
    builder.make("FROM $BASE\nCOPY odd /odd")
    printed = builder.sh("cd /odd; cat link caf*; stat -c %F pipe; readlink link")
    assert printed == "longlatinfifo\n./" + long.replace("/", "//")
    builder.write("odd/.wh.link")
    builder.build("FROM $BASE\nCOPY odd /odd").assert_refused(".wh.link")


def test_add_unpacks_archives_and_copies_the_rest(builder):
    archive = layer(
        [
            entry("top/file", "packed", uid=1000, gid=50, mode=0o640),
            entry("top/hard", linkname="top/file", type=b"1"),
            entry("../../up", "kept in"),
        ]
    )
    packers = {"tar": bytes, "gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    for name, pack in packers.items():
        builder.write(name, pack(archive))
    builder.write("text.tar.gz", gzip.compress(b"no archive" * 100))
    steps = "".join(f"ADD {it} {it}\n" for it in packers)
    builder.make(f"FROM $BASE\nWORKDIR /out\n{steps}ADD text.tar.gz .\nCOPY gz whole")
    assert builder.sh("stat -c '%u:%g %a %h' */top/file").splitlines() == ["1000:50 640 2"] * 4
    assert (
        builder.sh("cat xz/up; stat -c %F whole text.tar.gz") == "kept inregular file\nregular file"
    )
    builder.write("cut", gzip.compress(layer([entry("a", os.urandom(99999))]))[:50000])
    builder.build("FROM $BASE\nADD cut /").assert_refused("line 3", "cut")
    builder.write("large", gzip.compress(layer([entry("a", bytes(2 << 20))])))
    builder.build("FROM $BASE\nADD large /", "--disk", "1M").assert_refused("--disk")


def tree(root):
    """All that matters of each entry, but for what buildah mounts while a step runs."""
    found = {}
    for path in root.rglob("*"):
        it = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        links = 0 if stat.S_ISDIR(it.st_mode) else it.st_nlink
        found[str(path.relative_to(root))] = (oct(it.st_mode), it.st_uid, it.st_gid, links, content)
    mounted = ("dev", "proc", "run", "sys", "etc/hostname", "etc/hosts", "etc/resolv.conf")
    return {name: it for name, it in found.items() if name not in mounted}


@pytest.mark.root
@pytest.mark.slow
def test_buildah_makes_the_same_image(builder):
    if not all(map(shutil.which, ("buildah", "skopeo", "umoci"))):
        pytest.skip("needs buildah, skopeo and umoci")
    for name in ("src/main.sh", "src/lib/a.txt", "src/lib/a.tmp", "b.txt", "c.txt"):
        builder.write(name, name, 0o750 if name.endswith("sh") else 0o644)
    builder.write("data.tgz", gzip.compress(layer([entry("d/"), entry("d/f", "packed", uid=7)])))
    builder.write(".dockerignore", "**/*.tmp\nc.txt\n")
    folder = builder.hutch.folder
    (folder / "context/src/link").symlink_to("lib/a.txt")
    builder.write("base.tar", busybox_layer())
    dockerfile = """
        FROM scratch AS base
        ADD base.tar /
        ENV PATH=/bin
        FROM base AS tools
        ARG WORD=default
        RUN mkdir /made && echo $WORD > /made/a && ln /made/a /made/b && chown app /made/a
        FROM base
        ENV HOME_OF=/home/app GREETING="good day"
        WORKDIR /srv/app
        COPY src src
        COPY --chown=app:staff --chmod=600 *.txt notes/
        COPY --from=tools /made ./made
        ADD data.tgz /opt/
        RUN rm -r /var /bin/vi && mkdir /var && mv src/lib moved && chmod 4755 src/main.sh \\
            && mkfifo pipe && echo "$GREETING" > greeting
        USER app
        RUN ["sh", "-c", "id -u > $HOME_OF/id"]
        EXPOSE 80
        ENTRYPOINT ["sh"]
        CMD ["src/main.sh"]
    """
    builder.make(dockerfile, "--build-arg", "WORD=given")
    buildah = f"buildah --root {folder}/root --runroot {folder}/run --storage-driver vfs"
    script = f"""
        {buildah} build -q --isolation chroot --build-arg WORD=given -t oci:theirs:it context
        skopeo --insecure-policy copy -q oci-archive:{builder.export()} oci:ours:it
        for side in ours theirs; do umoci unpack --image $side:it $side-bundle; done
    """
    subprocess.run(["unshare", "-m", "sh", "-ec", script], cwd=folder, check=True)
    ours, theirs = (tree(folder / f"{it}-bundle/rootfs") for it in ("ours", "theirs"))
    assert ours["srv/app/made/b"] == ("0o100644", 1000, 0, 2, b"given\n")
    assert ours == theirs
    ours, theirs = (
        json.loads((folder / f"{it}-bundle/config.json").read_text())["process"]
        for it in ("ours", "theirs")
    )
    assert ours | {"env": sorted(ours["env"])} == theirs | {"env": sorted(theirs["env"])}
