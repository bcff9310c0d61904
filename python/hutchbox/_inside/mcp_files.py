"""The file tools of `hutch mcp`, which run in a bare interpreter with the sandbox's own rights.

The answer is "T" and text, or "I" and an image. A failure is a line on standard error.
"""

import codecs
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

# The server refuses an answer that is much longer than these.
MAX_TEXT = 30_000
MAX_IMAGE = 32 << 20


def opened(path: str, flags: int) -> int:
    """Refuses a pipe or a device, which could block or never end."""
    fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        raise ValueError("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
    return fd


def is_image(start: bytes) -> bool:
    is_webp = start[:4] == b"RIFF" and start[8:12] == b"WEBP"
    return is_webp or start.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a"))


def lines(file: "BinaryIO") -> "Iterator[tuple[bytes, int]]":
    """The start of each line, and how many bytes follow that."""
    while line := file.readline(MAX_TEXT):
        cut, rest = 0, line
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(1 << 20)
            cut += len(rest)
        yield line, cut


def as_text(number: int, line: bytes, cut: int) -> bytes:
    """A model would write back whatever stood in for a byte, so none does."""
    try:
        whole = codecs.utf_8_decode(line, "strict", not cut)[1]
    except UnicodeDecodeError as error:
        raise ValueError(f"line {number} is not UTF-8 ({error}); use run_python") from None
    cut += len(line) - whole
    return line[:whole] + b"[hutch: %d more bytes in this line]\n" % cut if cut else line


def read(path: str, offset: int, limit: int) -> bytes:
    with open(opened(path, os.O_RDONLY), "rb") as file:
        start = file.peek(1)
        if is_image(start):
            image = file.read(MAX_IMAGE + 1)
            if len(image) > MAX_IMAGE:
                raise ValueError(f"the image exceeds {MAX_IMAGE} bytes; scale it down first")
            return b"I" + image
        if b"\0" in start:
            raise ValueError("it is neither text nor an image; use run_python")
        text, number = b"", 0
        for number, (line, cut) in enumerate(lines(file), 1):
            if number >= offset + limit or (text and len(text) + len(line) > MAX_TEXT):
                return b"T%s[hutch: there is more; go on with offset=%d]" % (text, number)
            if number >= offset:
                text += as_text(number, line, cut)
    if offset > max(number, 1):
        raise ValueError(f"the offset is past its last line, which is {number}")
    return b"T" + (text or b"[hutch: the file is empty]")


def write(path: str, size: int) -> bytes:
    content = sys.stdin.buffer.read()
    if len(content) != size:
        raise ValueError("the content did not arrive whole")
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        file.write(content)
    return b"TWrote %d bytes to %s" % (size, os.fsencode(os.path.abspath(path)))


def shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def entries(folder: str, prefix: str, depth: int) -> "Iterator[str]":
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        name = prefix + shown(entry.name)
        try:
            if entry.is_symlink():
                yield f"{name} -> {shown(os.readlink(entry.path))}"
            elif entry.is_dir():
                yield f"{name}/"
                if depth > 1:
                    yield from entries(entry.path, f"{name}/", depth - 1)
            else:
                yield f"{name} ({entry.stat().st_size} bytes)"
        except OSError as error:
            yield f"{name} [{error.strerror}]"


def tree(path: str, depth: int) -> bytes:
    text = b""
    for entry in entries(path, "", depth):
        line = f"{entry}\n".encode()
        if len(text) + len(line) > MAX_TEXT:
            return b"T%s[hutch: there is more; list less, or use run_command]" % text
        text += line
    return b"T" + (text or b"[hutch: the folder is empty]")


def main(action: str, path: str, *numbers: str) -> None:
    tool = globals()["tree" if action == "list" else action]
    try:
        answer = tool(os.path.expanduser(path), *map(int, numbers))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot {action} {shown(path)}: {getattr(error, 'strerror', None) or error}")
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
