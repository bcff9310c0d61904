"""Reads and forges audit logs by the rules in docs/reference/audit.md, without hutch's help."""

import hashlib
import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]

SEAL = len(',"hash":""}') + 64


def records(log: Path, *events: str) -> list[Record]:
    """Checks every chain, and returns the records of the given events, or all."""
    tips: dict[str, Record] = {}
    found = []
    for line in log.read_bytes().splitlines():
        record = json.loads(line)
        tip = tips.get(record["sandbox"], {"seq": 0, "hash": None})
        assert record["hash"] == hashlib.sha256(line[:-SEAL]).hexdigest()
        assert (record["seq"], record["prev"]) == (tip["seq"] + 1, tip["hash"])
        tips[record["sandbox"]] = record
        found.append(record)
    return [record for record in found if not events or record["event"] in events]


def sealed(record: Record) -> bytes:
    """The line of a record, whose hash is brought up to date."""
    record.pop("hash", None)
    start = json.dumps(record, separators=(",", ":")).encode()[:-1]
    record["hash"] = hashlib.sha256(start).hexdigest()
    return b'%s,"hash":"%s"}\n' % (start, record["hash"].encode())


def rechained(chain: list[Record]) -> bytes:
    """What a forger who can write the log makes of one sandbox's records."""
    lines, previous = [], None
    for seq, record in enumerate(chain, 1):
        record |= {"seq": seq, "prev": previous}
        lines.append(sealed(record))
        previous = record["hash"]
    return b"".join(lines)
