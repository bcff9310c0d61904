"""A store of images that a test has to itself, and the files that an image has."""

import json
import os
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import images
from harness import Arg, Hutch, Result


class Item(NamedTuple):
    """`content` is a file's bytes or a link's target. `names` are all that a hard link has."""

    kind: bytes
    mode: int
    owner: tuple[int, int]
    content: bytes | str
    modified: int
    names: frozenset[str]


def items_in(path: Path) -> dict[str, Item]:
    found: dict[str, Item] = {}
    names: dict[str, list[str]] = {}
    with tarfile.open(path) as archive:
        for it in archive:
            name = os.path.normpath(it.name)
            if it.islnk():
                names[os.path.normpath(it.linkname)].append(name)
                continue
            file = archive.extractfile(it) if it.isfile() else None
            content = file.read() if file else it.linkname
            fields = (it.type, it.mode & 0o7777, (it.uid, it.gid), content, int(it.mtime))
            found[name], names[name] = Item(*fields, frozenset()), [name]
    return {
        name: found[first]._replace(names=frozenset(group))
        for first, group in names.items()
        for name in group
    }


@dataclass
class Store:
    hutch: Hutch
    top: Path
    layouts: int = 0

    @classmethod
    def of(cls, contained: Hutch) -> "Store":
        state = contained.mkdir("state")
        return cls(contained.within("env", f"XDG_STATE_HOME={state}"), state / "hutch/images")

    def let_go(self) -> None:
        """An ordinary user who runs the tests can't delete the files of subordinate ids."""
        if os.geteuid() != 0:
            self.hutch.outside("unshare", "--map-auto", "--map-root-user", "rm", "-rf", self.top)

    def call(self, *args: Arg, **how: Any) -> Result:
        """`hutch image ARGS`."""
        return self.hutch.call("image", *args, **how)

    def layout(self, *layers: bytes | Iterable[images.Entry], **config: Any) -> str:
        """The name of a new image of these layers alone."""
        self.layouts += 1
        packed = [it if isinstance(it, bytes) else images.layer(it) for it in layers]
        return images.layout(self.hutch.folder / f"layout-{self.layouts}", packed, **config)

    def listed(self) -> dict[str, Any]:
        return {it["name"]: it for it in json.loads(self.call("list", "--json").out)}

    def contents(self) -> set[str]:
        """Every blob, record, layer and draft."""
        patterns = ("blobs/*/*", "names/*", "incoming/*", "trees/*/*/*")
        return {str(it.relative_to(self.top)) for each in patterns for it in self.top.glob(each)}

    def layers(self) -> list[Path]:
        return list(self.top.glob("trees/*/layers/*"))

    def files(self, image: str, *options: Arg, below: str = "t") -> dict[str, Item]:
        """What a sandbox sees below a folder. The image needs no program for that."""
        archive = self.hutch.reports / "files.tar"
        with archive.open("wb") as output:
            tar = ("--ro", "/bin/busybox:/opt/busybox", "--", "/opt/busybox", "tar", "-c")
            arguments = ("run", "--image", image, *options, *tar, "-C", f"/{below}", ".")
            result = self.hutch.call(*arguments, stdout=output)
        assert result.code == 0, result
        return {name: it for name, it in items_in(archive).items() if name != "."}

    def texts(self, image: str, *options: Arg) -> dict[str, str]:
        """As `files`, with a file's text, "-> TARGET" for a link, and "/" for a folder."""
        return {name: in_short(it) for name, it in self.files(image, *options).items()}


def in_short(item: Item) -> str:
    if isinstance(item.content, bytes):
        return item.content.decode()
    return {tarfile.DIRTYPE: "/", tarfile.FIFOTYPE: "|"}.get(item.kind, f"-> {item.content}")


def folder_of(image: str) -> Path:
    return Path(image.split(":")[1])


def blob(image: str, descriptor: dict[str, Any]) -> Path:
    """A file of a layout."""
    return Path(folder_of(image), "blobs", *descriptor["digest"].split(":"))


def put(image: str, content: bytes | dict[str, Any]) -> dict[str, Any]:
    """Adds a blob to a layout."""
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    descriptor = {"digest": images.digest(data), "size": len(data)}
    blob(image, descriptor).write_bytes(data)
    return descriptor


def index_of(image: str) -> Any:
    return json.loads((folder_of(image) / "index.json").read_text())


def set_index(image: str, entries: list[dict[str, Any]]) -> None:
    (folder_of(image) / "index.new").write_text(
        json.dumps({"schemaVersion": 2, "manifests": entries})
    )
    (folder_of(image) / "index.new").rename(folder_of(image) / "index.json")


def manifest_of(image: str) -> Any:
    return json.loads(blob(image, index_of(image)["manifests"][0]).read_text())


def set_manifest(image: str, manifest: dict[str, Any]) -> None:
    set_index(image, [index_of(image)["manifests"][0] | put(image, manifest)])


def set_config(image: str, **fields: Any) -> None:
    manifest = manifest_of(image)
    config = json.loads(blob(image, manifest["config"]).read_text()) | fields
    set_manifest(image, manifest | {"config": manifest["config"] | put(image, config)})


def set_last_layer(image: str, packed: bytes) -> None:
    """Changes the blob and the manifest, but not the digest in the config."""
    manifest = manifest_of(image)
    manifest["layers"][-1] |= put(image, packed)
    set_manifest(image, manifest)
