"""The bytes between the server and the kernel. `src/control/notebook/wire.rs` mirrors this.

Requests arrive on a pipe of their own. Replies travel within the output streams, as frames that
start with a random mark: so output and replies keep their order, garbage is only output, and an
interpreter costs the server no further descriptor. A frame fits one atomic write to a pipe.
"""

# A request is a kind, a 4-byte size and the code. After a cell that it signalled, the server sends
# SIGURG and then FENCED_CELL, so that the kernel can let late interrupts pass before it starts.
CELL, FENCED_CELL = b"c", b"f"
# In place of code, this has a step of a snapshot or a rollback and its address, marshalled.
MARKS = b"m"
# The marshalled environment variables of the cell that follows. It has no reply.
VARIABLES = b"e"
# The kernel ends as a script does. Its process's end is the only reply.
EXIT = b"x"
REQUEST_HEADER = 5

# A frame is the mark, a kind, flags, a 2-byte size and a part of a message.
DISPLAY, DONE, MISSED_INTERRUPT = b"vdm"
FIRST, LAST = 1, 2
MARK_SIZE = 8
FRAME_HEADER = MARK_SIZE + 4
MAX_PART = 4096 - FRAME_HEADER

MAX_MESSAGE = 16 << 20
MAX_FIELDS = 32
LOST_DESCRIPTORS_EXIT = 119


def pack(fields: "dict[str, bytes]") -> bytes:
    pieces = []
    for name, value in fields.items():
        for piece in (name.encode(), value):
            pieces += [len(piece).to_bytes(4, "little"), piece]
    return b"".join(pieces)


def frames(mark: bytes, kind: int, message: bytes) -> "list[bytes]":
    made = []
    for at in range(0, len(message) or 1, MAX_PART):
        part = message[at : at + MAX_PART]
        flags = (FIRST if at == 0 else 0) | (LAST if at + MAX_PART >= len(message) else 0)
        made.append(mark + bytes((kind, flags)) + len(part).to_bytes(2, "little") + part)
    return made
