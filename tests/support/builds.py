"""Builds a Dockerfile with hutch, and looks into the image."""

import json
import tarfile
import textwrap
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from harness import Arg, Hutch, Result


@dataclass
class Builder:
    """Its context is the folder `context`."""

    hutch: Hutch
    base: str
    tag: str = field(default_factory=lambda: f"built-{uuid.uuid4().hex[:8]}")

    def write(self, name: str, content: str | bytes = "", mode: int = 0o644) -> Path:
        return self.hutch.write(f"context/{name}", content, mode)

    def build(self, dockerfile: str, *options: Arg, **how: Any) -> Result:
        """Puts one line in front, which sets $BASE."""
        self.write("Dockerfile", f"ARG BASE={self.base}\n{textwrap.dedent(dockerfile).lstrip()}")
        return self.hutch.call("image", "build", "-t", self.tag, *options, "context", **how)

    def make(self, dockerfile: str, *options: Arg) -> str:
        """A build that must succeed. Gives the digest."""
        return self.build(dockerfile, *options).out

    def sh(self, script: str, *options: Arg) -> str:
        return self.hutch.sh(script, "--image", self.tag, *options).out

    def export(self) -> Path:
        archive = self.hutch.folder / f"{uuid.uuid4()}.tar"
        assert self.hutch.call("image", "export", self.tag, archive).code == 0
        return archive

    def config(self) -> Any:
        with tarfile.open(self.export()) as archive:
            return json.load(blob(archive, manifest(archive)["config"]))

    def layer_names(self) -> list[list[str]]:
        """The entries of each layer."""
        names = []
        with tarfile.open(self.export()) as archive:
            for descriptor in manifest(archive)["layers"]:
                with tarfile.open(fileobj=blob(archive, descriptor)) as layer:
                    names.append(sorted(it for it in layer.getnames() if it != "."))
        return names


def member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    file = archive.extractfile(name)
    assert file
    return file


def blob(archive: tarfile.TarFile, descriptor: Any) -> IO[bytes]:
    return member(archive, f"blobs/{descriptor['digest'].replace(':', '/')}")


def manifest(archive: tarfile.TarFile) -> Any:
    return json.load(blob(archive, json.load(member(archive, "index.json"))["manifests"][0]))
