"""Seeded arguments for each built-in function and operator that the embedded engine accepts."""

# ruff: noqa: RUF001, SIM905

import json
from collections.abc import Callable, Sequence
from random import Random

# A letter for each argument, which `Arguments.of` reads.
FUNCTIONS = {
    name: kinds
    for kinds, names in {
        "n": "abs ceil floor round",
        "aa": "array.concat",
        "a": "array.reverse",
        "aii": "array.slice",
        "e": "base64.decode base64url.decode hex.decode",
        "s": "base64.encode base64url.encode base64url.encode_no_pad hex.encode lower upper "
        "strings.reverse trace trim_space",
        "II": "bits.and bits.or bits.xor",
        "Ii": "bits.lsh bits.rsh",
        "I": "bits.negate",
        "sl": "concat",
        "ss": "contains endswith indexof indexof_n split startswith strings.count trim trim_left "
        "trim_prefix trim_right trim_suffix",
        "*": "count is_array is_boolean is_null is_number is_object is_set is_string json.marshal "
        "type_name walk",
        "nb": "format_int",
        "gdp": "glob.match",
        "g": "glob.quote_meta",
        "Gl": "graph.reachable",
        "T": "intersection union",
        "c": "max min sort",
        "NN": "net.cidr_contains",
        "N": "net.cidr_is_valid",
        "ii": "numbers.range",
        "iii": "numbers.range_step",
        "ok": "object.filter object.remove",
        "ok*": "object.get",
        "o": "object.keys",
        "cc": "object.subset",
        "oo": "object.union",
        "O": "object.union_n",
        "m": "sum",
        "rpi": "regex.find_all_string_submatch_n regex.find_n",
        "rp": "regex.match regex.split",
        "pr$": "regex.replace",
        "Rp<>": "regex.template_match",
        "sss": "replace",
        "vv": "semver.compare",
        "fa": "sprintf",
        "ll": "strings.any_prefix_match strings.any_suffix_match",
        "Ms": "strings.replace_n",
        "sii": "substring",
        "w": "time.clock time.date time.weekday",
        "": "time.now_ns",
        "D": "time.parse_duration_ns",
        "W": "time.parse_rfc3339_ns",
        "#": "to_number",
        "u": "units.parse_bytes",
    }.items()
    for name in names.split()
}
OPERATORS = {
    **{f"{{}} {operator} {{}}": "**" for operator in ("==", "!=", "<", "<=", ">", ">=")},
    **{f"{{}} {operator} {{}}": "II" for operator in "+-*%"},
    **{f"({{}} {operator} {{}})": "tt" for operator in "-&|"},
    "{} in {}": "*c",
    "({}, {} in {})": "k*c",
    "[{}][0][{}]": "ck",
}

LETTERS = [*"aaabb/. ", *'A\n\t"\\<&%,\x00\x7f\x1c\x85\xa0\u2028éßİıŉΣǅᾳᾀᾈ😀']
REGEX = (
    *"aaabbb/.é^$||()()*+?{}[]-&~# ",
    *r"\d \w \s \W \S \D \b \B \A \z \. \/ \- \_ \< \n \x41 \x{e9} \Qa.\E \1 \Z \u00e9".split(),
    *r"\pL \p{Lu} \PL \p{^Greek} (?i) (?m) (?s) (?U) (?x) (?: (?i: (?P<n> (?= *? +? ??".split(),
    *r"{2} {1,} {0,2} {,2} {01} {2,1} {40} (a) (a|b) (a*) (|a) (a|ab) (b?) .* [ab] [^a]".split(),
    *r"[a-z] [^/] []a] [^]a] [a-] [\d-z] [a-\d] [a&&b] [a~~b] [+--] [[a] [[:upper:]]".split(),
    *r"[[:^alpha:]] [:alpha:] [[:x:]] [^\W\d] [\b]".split(),
)
GLOB = (
    *"aaabb///..**??é,}]-![{\\",
    *r"** ** ** * * ab /a \* \a [ab] [a-c] [!a] [!/] [!a-b] [a] [a-cx] [é] [\]a] [a/]".split(),
    *"{a,b} {a,bb} {ab,a} {,a} {a,b,} {a} {a,a} {/,.} {é,a} {a*,b} {a,{b,/}}".split(),
)
# What each of these kinds is made of, and from how many pieces.
PIECES: dict[str, tuple[int, int, list[str]]] = {
    "s": (0, 4, LETTERS),
    "p": (0, 6, [*"aaaaabbbb///..", *"éA1 \n-&]*λ😀\u212a"]),
    "r": (0, 5, [*REGEX]),
    "R": (0, 4, [*"ab/.<>", "<.*>", "<[ab]+>", "<a|b>", r"<\w*>", "<a<b>>", "<(>"]),
    "$": (0, 3, [*"a$é{}", *"$0 $1 ${1} $2 $n ${n} $$ $01 ${ $_".split()]),
    "e": (0, 4, ["YQ==", "YWI=", "YWJj", "YQ", "YR==", "w6k=", "Pz8/", "Pz8_", "61", "6A", *"=\n"]),
    "f": (0, 3, [*"a %", *"%s %v %v %d %q %x %f %.2f %5s %-4v %03d %% %t %+d".split()]),
    "#": (1, 2, [*"0 1 1 7 42 - + . .5 e2 _ 0x Inf a".split(), " "]),
}
CHOICES: dict[str, Sequence[object]] = {
    "i": [-2, -1, 0, 0, 1, 1, 2, 2, 3, 5, 13],
    "I": [-7, -1, 0, 1, 2, 3, 10, 443, 2**31, 2**53 + 1, 1_700_000_000_123_456_789, 2**63 - 1],
    "n": [-2.5, -1, -0.25, 0, 0.1, 0.5, 1, 1.5, 2, 255, 1234567.125],
    "b": [2, 8, 10, 16, 3],
    "d": [["/"], ["/"], ["/"], [], None, ["."], ["/", "."], ["ab"]],
    "u": [
        f"{number}{unit}"
        for number in ("0", "1", "10", "999999", "1.5", "2e2")
        for unit in ("", "K", "kb", "Ki", "MiB", "m", "GB", "tib", "b", " K", "x")
    ],
    "D": [
        f"{first}{second}"
        for first in ("1h", "-30m", "1.5s", "0.001ns", "999999.999h", "2d", "1µs", ".5h")
        for second in ("", "", "10ms", "1us", "7.123m", "5")
    ],
    "<": ["<"],
    ">": [">"],
    "v": "1.0.0 1.2.3 1.10.0 1.0.0-a 1.0.0-a.2 1.0.0-a.10 1.0.0-b 1.0.0+b v1.0.0".split(),
    "N": "10.0.0.0/8 10.1.2.3/16 10.1.2.3 11.0.0.1 0.0.0.0/0 ::/0 ::1 ::1/128 fd00::/8 fd00::1 "
    "::ffff:10.0.0.1 ::ffff:10.0.0.0/104 ::ffff:0:0/95 10.0.0.0/33 10.0.0.0/08 10.0.0.0/+8 "
    "010.0.0.1 fe80::1%lo ::/64 ::a00:1 example.com".split(),
    "w": [
        *(0, -1, 1_706_704_496_123_456_789, 1_709_164_800_000_000_000, 1_711_846_800_000_000_000),
        *([1_711_846_800_000_000_000, zone] for zone in ("Europe/Berlin", "UTC", "", "Mars")),
        *([1_700_000_000_000_000_000, "America/New_York"], [0], []),
    ],
    "W": [
        f"{day}{time}"
        for day in ("2024-02-29T", "2024-02-29T", "2023-02-29T", "2024-01-31 ", "9999-01-01T")
        for time in ("12:00:00Z", "23:59:59.5+02:00", "23:59:60Z", "12:00:00", "12:00:00z")
    ],
}


def text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Arguments:
    def __init__(self, random: Random) -> None:
        self.random = random

    def for_call(self, kinds: str) -> list[str]:
        """As they are written in Rego. Now and then one is of any type."""
        if kinds == "gdp" and self.random.random() < 0.9:
            return self.glob_and_near_match()
        # OPA caches a template without its delimiters, so those stay the same.
        is_odd = [self.random.random() < 0.06 and kind not in "<>" for kind in kinds]
        return [self.of("*" if odd else kind) for kind, odd in zip(kinds, is_odd, strict=True)]

    def of(self, kind: str, depth: int = 2) -> str:
        def some(kinds: str) -> list[str]:
            return [self.of(self.random.choice(kinds), depth - 1) for _ in range(size)]

        def pairs(keys: str, values: str) -> str:
            fields = dict(zip(some(keys), some(values), strict=True))
            return "{" + ", ".join(f"{key}: {value}" for key, value in fields.items()) + "}"

        def array(items: list[str]) -> str:
            return f"[{', '.join(items)}]"

        def set_of(items: list[str]) -> str:
            return "{" + ", ".join(items) + "}" if items else "set()"

        size, either = self.random.randint(0, 3), self.random.choice([array, set_of])
        makers: dict[str, Callable[[], str]] = {
            "*": lambda: self.of(self.random.choice("xxsin!" + "aot" * (depth > 0)), depth),
            "x": lambda: text(self.random.choice("abc")),
            "!": lambda: text(self.random.choice([None, True, False])),
            "a": lambda: array(some("*")),
            "t": lambda: set_of(some("xxi*")),
            "o": lambda: pairs("xxxxxi", "*"),
            "c": lambda: self.of(self.random.choice("aatto"), depth),
            "k": lambda: self.random.choice([self.of("x"), self.of("i"), either(some("xxi"))]),
            "l": lambda: either(some("xs")) if size != 1 else self.of("x"),
            "m": lambda: either(some("iiiI")),
            "g": lambda: text("".join(self.random.choices(GLOB, k=size + 1))),
            "T": lambda: set_of(some("t")),
            "O": lambda: array(some("o")),
            "M": lambda: pairs("xs", "xs"),
            "G": lambda: pairs("x", "l"),
        }
        if kind in PIECES:
            least, most, pieces = PIECES[kind]
            return text("".join(self.random.choices(pieces, k=self.random.randint(least, most))))
        return text(self.random.choice(CHOICES[kind])) if kind in CHOICES else makers[kind]()

    def glob_and_near_match(self) -> list[str]:
        """A text that is made up by itself would hardly ever match."""
        random = self.random

        def instance(piece: str) -> str:
            if random.random() < 0.07 or piece.startswith("*"):
                return "".join(random.choices("aab/.é", k=random.randint(0, 3)))
            if piece == "?" or piece.startswith("["):
                return random.choice("aabc/é")
            return random.choice(piece.strip("{}\\").split(","))

        globs = [random.choices(GLOB, k=random.randint(1, 5))]
        if random.random() < 0.2:
            simple = ["*", "**", "a", "/", "bb", "?"]
            globs = [random.choices(simple, k=random.randint(0, 3)) for _ in range(2)]
        glob = ",".join(map("".join, globs))
        near = "".join(map(instance, random.choice(globs)))
        return [text(f"{{{glob}}}" if len(globs) > 1 else glob), self.of("d"), text(near)]
