"""Seeded policies that use all of the language, and inputs for them in which fields are missing."""

import json
from collections.abc import Callable
from random import Random
from typing import Any

# Of each type: text, number, boolean, array of texts, set of texts, and object of texts.
FIELDS = {
    "t": ["input.path", "input.host", "input.action", "input.sandbox.labels.a", 'input["code"]'],
    "n": ["input.port"],
    "b": ["input.sandbox.name"],
    "a": ["input.argv"],
    "s": [],
    "o": ["input.sandbox.labels", "labels"],
}
CONSTANTS = {
    "t": ['"a"', '"b"', "`ab`", '""'],
    "n": ["0", "1", "2", "-1"],
    "b": ["true", "false"],
    "a": ['["a", "b"]', '["b"]', '["ab", "a", "a"]'],
    "s": ['{"a"}', '{"a", "ab"}'],
    "o": ['{"a": "b"}', '{"a": "a", "b": "ab"}'],
}
# A capital in angle brackets is a term of that type. <C> is any collection, and <X> anything.
TERMS = {
    "t": [
        *("lower(<T>)", 'concat("", [<T>, <T>])', "<A>[<N>]", "<A>[0]", "<O>[<T>]", "<S>[<T>]"),
        *('object.get(<O>, <T>, "b")', '{"a": <T>}.a', "max(<S>)", 'split(<T>, "b")[0]'),
    ],
    "n": ["count(<C>)", "count(<T>)", "(<N> + <N>)", "(<N> - <N> * <N>)", "(2 % <N>)"],
    "b": ["startswith(<T>, <T>)", "(<T> == <T>)", "(<N> < <N>)", "(<T> in <C>)", "is_string(<X>)"],
    "a": ["[<T>, <T>]", "[<T>]", "sort(<S>)", "array.concat(<A>, <A>)"],
    "s": ["{<T>, <T>}", "[(<S> | <S>)][0]", "[<S> & <S> - <S>][0]", "object.keys(<O>)"],
    "o": ["{<T>: <T>}", '{"a": <T>, "b": <T>}', "object.union(<O>, <O>)"],
}
TESTS = [
    *("<B>", "<B>", "<X>", "<T> == <T>", "<T> = <T>", "<T> != <T>", "<N> >= <N>", "<A> == <A>"),
    *("<T> in <C>", "<N>, <T> in <A>", "startswith(<T>, <T>)", "<S>[<T>]", "<O>[<T>]"),
    *('input.action == "a"', 'input.action in {"a", "b"}', "lower(<T>, <T>)", "[<T>] = <A>"),
]
# Each binds a text <t>, and some a number <n> or another text <u>.
BINDINGS = [
    *("<t> := <T>", "<t> = <T>", "<T> = <t>", "some <t> in <C>", "some <n>, <t> in <A>"),
    *("some <u>, <t> in <O>", "<t> := <A>[_]", "<t> := <A>[<n>]", "<S>[<t>]", "<O>[<u>] = <t>"),
    *("some <t>; <O>[<t>] == <T>", "[<t>, _] := <A>", "[<t>, <T>] = [<T>, <u>]", "lower(<T>, <t>)"),
    *('{"a": <t>} := <O>', "some [<t>, <u>] in [<A>, <A>]", "<t> := lower(<A>[_])"),
    *("{[<T>, <T>], <A>}[[<t>, _]]", "<t> := [<A>, <A>][_][<n>]", "walk(<A>, [[<n>], <t>])"),
]
LOOPS = [
    *("<A>[_] == <T>", "startswith(<A>[_], <T>)", "not lower(<A>[_]) == <T>", "<A>[_] = <S>[_]"),
    *("[<B>, <B>][_]", "print(<X>)"),
]


def random_input(random: Random) -> dict[str, Any]:
    def word() -> str:
        return random.choice(["a", "a", "b", "ab", "A", ""])

    labels = {key: word() for key in "ab" if random.random() < 0.7}
    fields = {
        **{name: word() for name in ("action", "path", "host", "code")},
        "port": random.choice([0, 1, 1, 2, 443]),
        "argv": [word() for _ in range(random.randint(0, 3))],
        "sandbox": {"labels": labels, "name": random.choice([True, False, None])},
    }
    if random.random() < 0.1:
        fields[random.choice(list(fields))] = random.choice([None, False, 1, "a", [], {}])
    share = random.choice([0.5, 0.8, 1])
    return {name: value for name, value in fields.items() if random.random() < share}


class Writer:
    """Writes one policy. Its `deny` shows the value of each other rule."""

    def __init__(self, random: Random, *, is_old: bool) -> None:
        self.random, self.is_old = random, is_old
        self.rules: dict[str, list[str]] = {kind: [] for kind in FIELDS}
        self.variables: list[tuple[str, str]] = []
        self.count = 0

    def policy(self) -> str:
        lines = ["package agent.sandbox", "import input.sandbox.labels"]
        lines += ["import future.keywords.in", "import future.keywords.every"] * self.is_old
        for number in range(self.random.randint(2, 5)):
            name = self.random.choice([f"r{number}"] * 4 + [f"tree.r{number}", f"tree.a.r{number}"])
            name = f"r{number}" if self.is_old else name
            kind, use, definitions = self.rule(name)
            shown = f'sprintf("{name} %v", [[{self.fill(use, 0)}]])'
            lines += [*definitions, self.member("deny", shown) + self.condition(["true"])]
            self.rules[kind] += [use, f"data.agent.sandbox.{use}"]
        if any("tree." in line for line in lines) and not any("<" in it for it in self.uses()):
            lines.append('deny contains sprintf("%v", [tree])')
        for name in ("allow", "ask"):
            lines += self.clauses(lambda name=name: name)  # type: ignore[misc]
        # OPA mishandles `not true`, so the embedded engine refuses it.
        return "\n".join(lines).replace("not true", "false") + "\n"

    def uses(self) -> list[str]:
        return [use for uses in self.rules.values() for use in uses if "tree." in use]

    def rule(self, name: str) -> tuple[str, str, list[str]]:
        """Its type, how it is used, and its lines."""
        random = self.random
        kind, form = random.choice("ttnbaso"), random.randrange(7)
        default = random.choice(CONSTANTS[kind])
        if form == 0:
            return "s", name, self.clauses(lambda: self.member(name, self.term("t", 1)))
        if form == 1:
            value = random.choice(['"a"', "<T>"])
            return "o", name, self.clauses(lambda: self.fill(f"{name}[<T>] = {value}", 1))
        if form == 2:
            lines = self.clauses(lambda: name)
            return "b", name, lines + [f"default {name} = false"] * random.randint(0, 1)
        if form == 3:
            return kind, name, [f"{name} := {self.term(kind, 2)}"]
        if form == 4:
            lines = self.chain(name, kind)
            return kind, name, lines + [f"default {name} = {default}"] * random.randint(0, 1)
        lines = [f"default {name}(_, _) = {default}"] * (random.random() < 0.2)
        for first in random.choice([["x"], ["x"], ['"a"', '"b"'], ["x", "_"], ["y"]]):
            self.variables = [("t", it) for it in (first, "y") if it.isalpha()]
            head = f"{name}({first}, y)"
            is_test = kind == "b" and form == 5
            lines += self.clauses(head.__str__) if is_test else self.chain(head, kind)
        self.variables = []
        return kind, f"{name}(<T>, <T>)", lines

    def member(self, name: str, term: str) -> str:
        return f"{name}[{term}]" if self.is_old else f"{name} contains {term}"

    def condition(self, statements: list[str]) -> str:
        # The embedded engine refuses a line that could be the arguments of a call.
        lines = "\n\t".join(statements).replace("\n\t(", ";\n\t(")
        return f" {'' if self.is_old else 'if '}{{\n\t{lines}\n}}"

    def clauses(self, head: Callable[[], str]) -> list[str]:
        found = (self.body(2, head) for _ in range(self.random.choice([1, 1, 2])))
        return [text + self.condition(statements) for text, statements in found]

    def chain(self, head: str, kind: str) -> list[str]:
        heads = [head] + ["else"] * self.random.randint(0, 2)
        links = [self.body(1, lambda: self.term(kind, 1)) for _ in heads]
        pairs = zip(heads, links, strict=True)
        return [" ".join(f"{it} = {value}{self.condition(body)}" for it, (value, body) in pairs)]

    def body(self, depth: int, head: Callable[[], str]) -> tuple[str, list[str]]:
        """A head that may use the body's variables, and the statements."""
        outer = list(self.variables)
        statements = [self.statement(depth) for _ in range(self.random.choice([1, 1, 2, 2, 3]))]
        if not any(":=" in it or "some" in it for it in statements):
            self.random.shuffle(statements)
        text = head()
        self.variables = outer
        return text, statements

    def statement(self, depth: int) -> str:
        random, form = self.random, self.random.random()
        if form < 0.35:
            text, new = random.choice(BINDINGS), []
            for kind, mark in [("t", "<t>"), ("t", "<u>"), ("n", "<n>")]:
                if mark in text:
                    new.append((kind, self.fresh()))
                    text = text.replace(mark, new[-1][1])
            text = self.fill(text, depth)
            self.variables += new
            return text + "".join(f"; {it} == {it}" for _, it in new if "some" in text)
        if form < 0.42:
            return self.fill(random.choice(LOOPS), depth)
        if form < 0.5 and depth:
            domain, names = self.fill("<C>", depth - 1), [self.fresh()]
            self.variables.append(("t", names[0]))
            _, statements = self.body(depth - 1, str)
            self.variables.pop()
            # OPA rejects a variable that is not used.
            statements.append(f"{names[0]} == {names[0]}")
            names = ["_"] * random.randint(0, 1) + names
            return f"every {', '.join(names)} in {domain} {{ {'; '.join(statements)} }}"
        text = random.choice(["", "not "]) + random.choice(TESTS)
        if random.random() < 0.1:
            whole = f"input as {json.dumps(random_input(random))}"
            text += " with " + random.choice(
                [whole, "input.path as <T>", "input.sandbox.labels.a as <T>"]
            )
        return self.fill(text, depth)

    def fresh(self) -> str:
        """A name is used again wherever it is out of scope."""
        taken = {name for _, name in self.variables}
        self.count += 1
        names = [f"v{self.count % 7}", f"w{self.count}"]
        return next(name for name in names if name not in taken)

    def fill(self, text: str, depth: int) -> str:
        for mark, kinds in [*((it.upper(), it) for it in FIELDS), ("C", "aaso"), ("X", "tnbaso")]:
            first, *rest = text.split(f"<{mark}>")
            text = first + "".join(self.term(self.random.choice(kinds), depth) + it for it in rest)
        return text

    def term(self, kind: str, depth: int) -> str:
        random, form = self.random, self.random.random()
        variables = [name for its_kind, name in self.variables if its_kind == kind]
        if form < 0.1 and depth and kind in "aso":
            shape = {"a": "[<T> | @]", "s": "{<T> | @}", "o": '{<T>: "a" | @}'}[kind]
            head, statements = self.body(depth - 1, lambda: self.fill(shape, 0))
            return head.replace("@", "; ".join(statements))
        if form < 0.3 and depth:
            return self.fill(random.choice(TERMS[kind]), depth - 1)
        rules = [use for use in self.rules[kind] if depth or "<" not in use]
        pools = [pool for pool in (variables, variables, rules, FIELDS[kind]) if pool]
        return self.fill(random.choice(random.choice([*pools, CONSTANTS[kind]])), depth - 1)
