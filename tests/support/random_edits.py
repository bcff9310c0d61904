"""Seeded random file operations in the working folder, and a description of a tree.

As a program it takes a seed, a count and a mix, and prints the outcomes and the tree as JSON.
"""

import errno
import hashlib
import json
import os
import random
import stat
import sys
from collections.abc import Iterator, Sequence

NAMES = [
    *(b"a", b"b", b"c.txt", b"lib", b"with space", b"trailing ", b"-dash", b".hidden"),
    *(b'quo"te', b"back\\slash", b"new\nline", b"tab\t", b"\x1b[31m", b"\xff\xfe", b"n" * 255),
    "żółw".encode(),
]
LINES = [b"one\n", b"two\n", b"\n", b"crlf\r\n", b"--- a/x\n", b"\\ odd\n", b"\xe9\n", b"@@\n"]


def paths(top: bytes = b".") -> Iterator[bytes]:
    for name in sorted(os.listdir(top)):
        path = os.path.join(top, name)
        yield path
        if stat.S_ISDIR(os.lstat(path).st_mode):
            yield from paths(path)


def read(path: bytes) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def describe(folder: str | os.PathLike[str]) -> dict[str, list[object]]:
    """Maps each path to its kind, its mode, and its contents' hash or its target."""
    top, tree = os.fsencode(folder), {}
    for path in paths(top):
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            entry = ["link", 0o777, os.readlink(path).hex()]
        elif stat.S_ISDIR(mode):
            entry = ["folder", stat.S_IMODE(mode), ""]
        else:
            entry = ["file", stat.S_IMODE(mode), hashlib.sha256(read(path)).hexdigest()]
        tree[path[len(top) + 1 :].decode(errors="surrogateescape")] = entry
    return tree


class Editor:
    """It follows no link, so it never leaves the working folder."""

    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)

    def pick(self, *kinds: int, top: Sequence[bytes] = ()) -> bytes:
        found = [it for it in paths() if not kinds or stat.S_IFMT(os.lstat(it).st_mode) in kinds]
        if not found and not top:
            raise OSError(errno.ENOENT, "nothing to pick")
        return self.random.choice([*top, *found])

    def place(self) -> bytes:
        return os.path.join(self.pick(stat.S_IFDIR, top=[b"."]), self.random.choice(NAMES))

    def contents(self) -> bytes:
        text = b"".join(self.random.choices(LINES, k=self.random.randrange(60)))
        binary = b"\0" + self.random.randbytes(self.random.randrange(3000))
        return self.random.choice([text, text, text + b"no newline", binary, b""])

    def put(self, path: bytes, contents: bytes, flag: int = os.O_TRUNC) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flag, 0o644), "wb") as f:
            f.write(contents)

    def erase(self, path: bytes) -> None:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            return os.unlink(path)
        for name in sorted(os.listdir(path)):
            self.erase(os.path.join(path, name))
        return os.rmdir(path)

    def create(self) -> None:
        self.put(self.place(), self.contents())

    def make_folder(self) -> None:
        path = self.place()
        os.mkdir(path)
        self.put(os.path.join(path, self.random.choice(NAMES)), self.contents())

    def symlink(self) -> None:
        targets = [b"/etc/passwd", b"../..", b"a", self.random.choice(NAMES)]
        os.symlink(self.random.choice(targets), self.place())

    def hard_link(self) -> None:
        os.link(self.pick(stat.S_IFREG), self.place())

    def append(self) -> None:
        self.put(self.pick(stat.S_IFREG), self.contents(), os.O_APPEND)

    def edit_lines(self) -> None:
        path = self.pick(stat.S_IFREG)
        lines = read(path).splitlines(keepends=True)
        for _ in range(self.random.randrange(4)):
            at = self.random.randint(0, len(lines))
            new = self.random.choices(LINES, k=self.random.randrange(3))
            lines[at : at + self.random.randrange(3)] = new
        self.put(path, b"".join(lines))

    def truncate(self) -> None:
        os.truncate(self.pick(stat.S_IFREG), self.random.choice([0, 5, 70_000]))

    def touch(self) -> None:
        os.utime(self.pick(), follow_symlinks=False)

    def chmod_file(self) -> None:
        os.chmod(self.pick(stat.S_IFREG), self.random.choice([0o644, 0o755, 0o600, 0o444, 0o700]))

    def chmod_folder(self) -> None:
        os.chmod(self.pick(stat.S_IFDIR), self.random.choice([0o755, 0o700, 0o750, 0o555]))

    def rename(self) -> None:
        os.rename(self.pick(), self.place())

    def rename_and_edit(self) -> None:
        path = self.place()
        os.rename(self.pick(stat.S_IFREG), path)
        self.put(path, b"edited\n", os.O_APPEND)

    def rename_to_withheld(self) -> None:
        folder = self.pick(stat.S_IFDIR, top=[b"."])
        os.rename(self.pick(stat.S_IFREG, stat.S_IFLNK), os.path.join(folder, b".mcp.json"))

    def delete(self) -> None:
        self.erase(self.pick())

    def replace(self) -> None:
        path = self.pick(self.random.choice([stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK]))
        self.erase(path)
        kind = self.random.choice(["file", "link", "folder"])
        if kind == "link":
            return os.symlink(self.random.choice(NAMES), path)
        if kind == "folder":
            os.mkdir(path)
            path = os.path.join(path, self.random.choice(NAMES))
        return self.put(path, self.contents())

    def run(self, count: int, names: list[str]) -> list[str]:
        outcomes = []
        for name in self.random.choices(names, k=count):
            try:
                getattr(self, name)()
                outcomes.append(name)
            except OSError as error:
                outcomes.append(f"{name} failed" + " (EXDEV)" * (error.errno == errno.EXDEV))
        return outcomes


GROWING = ["create", "create", "make_folder", "make_folder", "symlink"]
CHANGING = [
    *("create", "make_folder", "symlink", "hard_link", "append", "edit_lines", "edit_lines"),
    *("truncate", "touch", "chmod_file", "chmod_folder", "rename", "rename", "delete", "replace"),
]
# No hard links: an overlay splits those that an apply has put on the host.
MOVING = [
    *("rename", "rename", "rename", "rename", "rename_and_edit", "rename_to_withheld"),
    *("create", "make_folder", "append", "touch", "chmod_file", "delete", "replace"),
]
MIXES = {"grow": GROWING, "change": CHANGING, "move": MOVING}

if __name__ == "__main__":
    os.umask(0o022)
    seed, count, mix = sys.argv[1:]
    outcomes = Editor(seed).run(int(count), MIXES[mix])
    print(json.dumps({"outcomes": outcomes, "tree": describe(".")}))
