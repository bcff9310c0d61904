"""The embedded engine gives the real OPA's verdict, or refuses the policy when it loads.

The policies are generated. HUTCH_SEEDS=50 tries so many seeds instead of one.
"""

import json
import os
import re
import subprocess
from random import Random

import pytest

import opa
from harness import PYTHON
from random_calls import FUNCTIONS, OPERATORS, Arguments
from random_policies import Writer, random_input

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(not opa.PROGRAM, reason="needs opa; run tests/install-opa"),
]
seeded = pytest.mark.parametrize("seed", range(int(os.environ.get("HUTCH_SEEDS", "1"))))

HEAD = "package agent.sandbox\n"
RULES = ("allow", "ask", "deny")
# The server would otherwise evaluate rules that none of the three needs.
QUERY = "[" + ", ".join(f"[v | v := data.agent.sandbox.{rule}]" for rule in RULES) + "]"
# For each policy: None if OPA rejects it, or else for each input the values with
# strict-builtin-errors and without. A value is None if the evaluation failed.
ASK = f"""
import http.client, json, sys
server = http.client.HTTPConnection("127.0.0.1", {opa.PORT})
def send(method, path, body):
    server.request(method, path, body.encode())
    answer = server.getresponse()
    body = json.load(answer)
    return body.get("result", body) if answer.status == 200 else None
def ask(request):
    question = json.dumps({{"input": request}})
    strict = send("POST", "/v1/data/oracle/values?strict-builtin-errors=true", question)
    return [strict, strict or send("POST", "/v1/data/oracle/values", question)]
send("PUT", "/v1/policies/oracle", "package oracle\\nvalues := {QUERY}")
for policy, inputs in json.load(sys.stdin):
    is_loaded = send("PUT", "/v1/policies/tried", policy) is not None
    print(json.dumps(list(map(ask, inputs)) if is_loaded else None))
"""
# Values that the engine says it can't treat as OPA does. A constant one is refused at load.
BEYOND = re.compile(
    "a whole number|64 bits|in the (glob|pattern)|lacks a verb|given a fraction|can't read"
    "|not empty|too small or large"
    # A debug build on a busy machine may be that slow to compile a pattern.
    "|no answer within"
)


def opas_answers(hutch, trials, *options):
    with opa.loopback_only(hutch.folder) as network, opa.serving(network, *options):
        near = network.admit(hutch, trusting=False)
        printed = near.outside(PYTHON, "-ISc", ASK, input=json.dumps(trials)).out
    return [json.loads(line) for line in printed.split("\n")]


def shortened(reason):
    return reason.encode()[:490]


def opas_verdict(values):
    if values is None:
        return "error"
    allow, ask, deny = (found and found[0] for found in values)
    reasons = sorted(map(shortened, deny))[:10] if deny and deny is not True else []
    return [allow is True, bool(ask), bool(deny), reasons]


def verdict(result):
    if result["error"]:
        return "error"
    return [*(result[rule] for rule in RULES), list(map(shortened, result["reasons"]))]


def checked(hutch, policy, inputs=()):
    options = (f"--input={json.dumps(it)}" for it in inputs)
    printed = hutch.call("policy", "check", "--json", hutch.write("p.rego", policy), *options)
    found = json.loads(printed.stdout)
    return [it for it in found["problems"] if it["severity"] == "error"], found["results"]


def call_policy(form, cases):
    """The arguments come through a function, so neither engine judges them at load."""
    table = ",\n".join(f'"{n}": [{", ".join(case)}]' for n, case in enumerate(cases))
    arguments = [f"object.get(cases, [input.code, {n}], 0)" for n in range(len(cases[0]))]
    if form == "walk":
        call = f"{{[path, node] | walk({arguments[0]}, [path, node])}}"
    elif form == "time.now_ns":
        call = "[time.now_ns() == time.now_ns(), time.date(time.now_ns())[0] > 2024]"
    elif form in FUNCTIONS:
        call = f"{form}({', '.join(arguments)})"
    else:
        call = form.format(*arguments)
    return f'{HEAD}cases := {{{table}}}\ndeny contains sprintf("%v", [[x]]) if x := {call}\n'


@seeded
@pytest.mark.parametrize("templates", [False, True])
@pytest.mark.slow
def test_each_function_gives_what_opas_gives(hutch, seed, templates):
    arguments, trials, ours = Arguments(Random(seed)), [], []
    for form, kinds in (FUNCTIONS | OPERATORS).items():
        # OPA has one cache for templates and patterns, so templates get a server of their own.
        if (form == "regex.template_match") != templates:
            continue
        count = 1500 if form == "glob.match" else 300 if form.startswith("regex") else 50
        cases = [arguments.for_call(kinds) for _ in range(count)]
        policy = call_policy(form, cases)
        errors, results = checked(hutch, policy, [{"code": str(n)} for n in range(count)])
        assert errors == []
        assert any(result.get("deny") for result in results), f"{form} never had a value"
        # Some of the globs that are left out here would bring OPA down.
        kept = [n for n, result in enumerate(results) if not BEYOND.search(result["error"] or "")]
        assert len(kept) > count / 10, form
        trials.append((policy, [{"code": str(n)} for n in kept]))
        ours += [(f"{form} {', '.join(cases[n])}", results[n]) for n in kept]
    theirs = [strict for answers in opas_answers(hutch, trials) for strict, _ in answers]
    differences = [
        f"{call}: {result['error'] or result['reasons']}, not {values and values[2]}"
        for (call, result), values in zip(ours, theirs, strict=True)
        if verdict(result) != opas_verdict(values)
    ]
    assert not differences, "\n".join(differences)


def test_each_function_that_is_accepted_is_compared_and_documented(hutch):
    printed = subprocess.check_output([opa.PROGRAM, "capabilities", "--current"])
    names = [builtin["name"] for builtin in json.loads(printed)["builtins"]]
    errors, _ = checked(hutch, HEAD + "\n".join(f"deny if {name}()" for name in names))
    refused = {names[it["line"] - 2] for it in errors if "has no function" in it["message"]}
    # The generated policies use `print`, which has no value.
    assert set(names) - refused == {*FUNCTIONS, "print"}
    page = (opa.CHECKOUT / "docs/reference/policy.md").read_text()
    table = page.partition("### Functions\n")[2].partition("\n#")[0]
    listed = {it for row in re.findall(r"^\|.*", table, re.M) for it in re.findall("`(.+?)`", row)}
    assert listed == set(names) - refused


# What the generator never writes: it has parentheses, and one way to spell each thing.
SPELLINGS = r"""
v := 10 - 3 - 2
v := 2 + 3 * 4 % 5 - 1
v := input.port -1
v := 0 - input.port * -1
v := {1} | {2} & {3}
v := ({1, 2} - {1} | {1})
v := ({1, 2} & {2} - {2})
v := 1 < 2 == true
v := 1 == 1 in [true]
v := 1 in [1] == true
v := 1 in [1] in [true]
v := 1 + 1 in [2]
v := [0, "a" in input.argv]
v := {0, "a" in input.argv}
v := count([1, 2 in [2]])
v if not "a" in input.argv
v if not input.port == 1
v if not input.host in {"a"}
v if not input.host != "a"
v if not {"a"}[input.host]
v if not count(input.host) > 0
v if { input.port¶ -1 }
v if { x := input.argv¶ [1] == [1]¶ x }
v if { x := input.port +¶ 1¶ x == 444 }
v if { input.port¶ == 443 }
v if { 443¶ in [1] }
v if { input.argv¶ {1} }
v if {true}
v if {false}
v if {input.host}
v if {x | some x in input.argv; x == "z"}
v if {"a": input.port}
v if {1, 2} == {3}
v if {1} & {2} == {1}
v := "\u00e9\ud83d\ude00\/\t"
v := `\n"`
v := input.argv[-1]
v := input.argv["0"]
v := input["argv"][0]
v := {"a": 1, "a": 2}
v := {input.argv[0]: 1, "a": 1}
v := {1: "a"}[1]
v := set()
v := count(set())
v := {}
v := 1 if false else := 2
v := 1 if { false } else if { true }
v := 1 if input.host else := 2 if input.port else := 3
v[x] if some x in input.argv
v[x] contains 1 if some x in input.argv
v.a.b := 1¶v.a.c := 2
v["a b"] := 1
v.a contains 1¶v.b contains 2
v[1] := 2
v := f(1)¶f(1) := 2¶f(2) := 3
v := f([1, 2])¶f([a, b]) := a + b
v := f(1, 2)¶f(a, a) := 1
v := f(1)¶f(_) := 1¶f(_) := 2
v := f()¶f() := 1
v := f¶f() := 1
v := f(input.host)¶default f(_) := 1¶f(2) := 2
v if not f(input.host)¶f(_) := false
v := w if w := 1¶w := 2
v := w if w = 1¶w := 2
v := count if count := 1
v := 1 if every k, x in input.argv { k < 1; x }
v if every x in input.host { x }
v if every x in input.port { x }
v := x if { some x; input.argv[x] == "b" }
v := x if { x = y; y = 1 }
v := x if { [x, 1] = [2, y]; y }
v := x if { {"a": x, "b": 1} = {"a": 2, "b": y}; y }
v := [x | x := input.argv[_]][1]
v := [x | x := w with input.port as 1]¶w := input.port
v if { false with input as input.host }
v if { not input.port with input as input.host }
default v := [1, {"a": null}]
default v := 1¶v := input.host
import input.argv as words¶v := words[0]
import data.agent.sandbox as own¶v := own.w¶w := 1
v := data.agent.sandbox["w"]¶w := 1
v := data.other
v := input.in
"""


def test_each_spelling_is_read_as_opa_reads_it_or_refused(hutch):
    show = '\ndeny contains sprintf("%v", [[v]])'
    policies = [HEAD + it.replace("¶", "\n") + show for it in SPELLINGS.strip().split("\n")]
    inputs = [{"port": 443, "argv": ["a", "b"]}]
    answers = opas_answers(hutch, [(policy, inputs) for policy in policies])
    differences, compared = [], 0
    for policy, theirs in zip(policies, answers, strict=True):
        errors, results = checked(hutch, policy, inputs)
        if theirs and not errors:
            compared += 1
            if verdict(results[0]) != opas_verdict(theirs[0][0]):
                differences.append(f"{policy!r}: {verdict(results[0])}, not {theirs[0][0]}")
    assert not differences, "\n".join(differences)
    assert compared > len(policies) * 3 / 4


def fails_unoptimised(hutch, request, options):
    argv = [opa.PROGRAM, "eval", "--strict-builtin-errors", "--disable-indexing"]
    argv += ["--disable-early-exit", *options, "--stdin-input", "--data", hutch.folder / "p.rego"]
    done = subprocess.run([*argv, "data"], input=json.dumps(request).encode(), capture_output=True)
    return b'"code": "eval_' in done.stdout


@seeded
@pytest.mark.parametrize(
    ("options", "count"), [((), 200), (("--v0-compatible",), 50)], ids=["v1", "v0"]
)
@pytest.mark.slow
def test_generated_policies_get_opas_verdict(hutch, seed, options, count):
    random = Random(f"{seed}{options}")
    trials = [
        (Writer(random, is_old=bool(options)).policy(), [random_input(random) for _ in range(10)])
        for _ in range(count)
    ]
    differences, seen = [], []
    for (policy, inputs), answers in zip(
        trials, opas_answers(hutch, trials, *options), strict=True
    ):
        if answers is None:
            continue
        errors, results = checked(hutch, policy, inputs)
        if errors:
            differences.append(f"{policy}{errors}")
            continue
        for request, result, (strict, lenient) in zip(inputs, results, answers, strict=True):
            ours = verdict(result)
            seen.append(ours if ours == "error" else tuple(ours[:2]))
            if ours == opas_verdict(strict):
                continue
            # Whether a call that would fail is reached is up to OPA's optimiser.
            if ours == "error" and fails_unoptimised(hutch, request, options):
                seen.append("reached by us")
            elif ours != "error" and ours == opas_verdict(lenient):
                seen.append("reached by OPA")
            else:
                differences.append(f"{policy}{request}\n{result}\n{strict or lenient}")
                break
    assert not differences, f"{len(differences)}\n" + "\n\n".join(sorted(differences, key=len)[:4])
    assert len(seen) > 3 * count
    assert all(
        seen.count((allow, ask)) > count / 5 for allow in (False, True) for ask in (False, True)
    )
    assert seen.count("reached by us") + seen.count("reached by OPA") < len(seen) / 50
