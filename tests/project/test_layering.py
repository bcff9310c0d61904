"""Imports between a crate's top-level modules go one way: down its table in docs/design.md."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
INNER_CRATES = {"isolate", "launch"}
# A comment, or a test module with a body, which rustfmt closes at the start of a line.
NOT_BUILT = re.compile(
    r"(?:^|(?<= ))//[^\n]*|^#\[cfg\(test\)\]\n(?:\S+ )?mod \w+ \{\n.*?^\}", re.M | re.S
)


def documented_order(crate):
    table = (CHECKOUT / "docs/design.md").read_text().split(f"| In `{crate}/` |")[1]
    cells = re.findall(r"^\| (`.*?) \|", table.split("\n\n")[0], re.M)
    return re.findall(r"`(\w+)(?:/|\.rs)`", " ".join(cells))


def first_names(tree):
    """The first name of each path in the `a::b` or `{a::{b, c}, d}` that `tree` starts with."""
    names, depth, previous = [], 0, "{"
    for token in re.finditer(r"\w+|[{},*]", tree):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth <= 1 and previous in "{," and token[0] not in "{},":
            names.append(token[0])
        if depth == 0:
            break
        previous = token[0]
    return names


def imports(text, depth):
    """What a module `depth` levels below the crate's root takes from that root."""
    text = NOT_BUILT.sub("", text)
    # A macro's `$crate` is resolved where the macro is used.
    roots = re.finditer(rf"(?<![\w$:])(?:crate::|(?:super::){{{depth}}})", text)
    return {name for root in roots for name in first_names(text[root.end() :])}


@pytest.mark.parametrize("crate", ["src", "src/launch"])
def test_no_import_goes_up_the_table(crate):
    source, order, upward = CHECKOUT / crate, documented_order(crate), []
    for path in sorted(source.rglob("*.rs")):
        module = [name for name in path.relative_to(source).with_suffix("").parts if name != "mod"]
        if {"tests", "fuzz"} & set(module) or module[0] in INNER_CRATES:
            continue
        # A name that lib.rs exports is not in here, so it can't hide where an import goes.
        below = order[order.index(module[0]) :]
        names = imports(path.read_text(), len(module)).difference(below)
        upward += [f"{path.relative_to(CHECKOUT)} imports {name}" for name in sorted(names)]
    assert upward == []


def test_each_spelling_of_an_import_is_seen():
    text = """use crate::{a::{self, no}, b, c::{no::{no, no}, no}};
use super::super::d::No;
use super::no;
/// [`No`](crate::no)
#[cfg(test)]
mod tests {
    use crate::no;
}
fn last() { crate::e::no("http://", crate::F, $crate::no) }
"""
    assert imports(text, depth=2) == {"a", "b", "c", "d", "e", "F"}
