"""Each promise of docs/reference/security.md names tests that exist."""

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_each_promise_names_its_tests():
    page = (TESTS.parent / "docs/reference/security.md").read_text()
    section = page.split("\n## Promises\n")[1].strip()
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    rows = [line.split("|")[1:-1] for line in table.splitlines()][2:]
    assert rows
    for promise, file, tests in rows:
        (path,) = TESTS.rglob(file.strip(" `"))
        source = path.read_text()
        defined = re.findall(r"^\s*(?:def (?=test_)|fn )(\w+)\(", source, re.MULTILINE)
        names = re.findall(r"`(\w+)`", tests)
        assert names, promise
        for name in names:
            is_family = tests.startswith(" The ")
            assert any(name in it if is_family else name == it for it in defined), (promise, name)
