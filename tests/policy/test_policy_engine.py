"""The embedded engine: what a policy means, its mistakes, its bounds, and changes to its file."""

import hashlib
import json
import os
import signal
from contextlib import suppress

import pytest

import host
from live import started
from opa import EXAMPLES, tried
from outer import with_own_processes

HEAD = "package agent.sandbox\n"
READ = {"action": "read_file", "path": "/data/agent/a.csv"}
# Both end by themselves, after a billion steps and at 1 GiB.
SLOW = """
thousand := numbers.range(1, 1000)
slow if { every a in thousand { every b in thousand { every c in thousand { a + b + c > 0 } } } }
"""
GREEDY = """
times32(text) := replace(text, "x", "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx")
kibibyte := times32(times32("x"))
greedy if count(replace(kibibyte, "x", times32(times32(kibibyte)))) > 0
"""


def holding(result):
    return " ".join(rule for rule in ("allow", "ask", "deny") if result[rule])


def refusing(word):
    """A policy whose first three lines are a valid one that refuses nothing."""
    return f'{HEAD}\nallow := true\ndeny contains "no {word}" if "{word}" in input.argv\n'


def refused_words(box):
    return [word for word in ("red", "blue") if box.exec("/bin/echo", word).stdout != f"{word}\n"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("rules", "holds", "reasons"),
    [
        ('allow[true] { input.action == "read_file" }', "allow", []),
        ('allow[true] { input.action == "connect" }', "", []),
        ('allow[true] if { input.action == "read_file" }', "allow", []),
        ("allow[false] { true }", "", []),
        ('allow contains "yes"', "", []),
        ("allow contains false\nallow contains true", "allow", []),
        ("default allow = false\nallow { input.port }", "", []),
        ("default allow := false\nallow if input.path", "allow", []),
        ("import future.keywords\nallow if input.path\nask { true }", "allow ask", []),
        ('deny[why] { why := "b" }\ndeny["a"] { true }\nask["c"] { true }', "ask deny", ["a", "b"]),
        ('deny[why] if why := "a"', "deny", ["a"]),
        ('deny contains {"code": 7}\nask := false', "deny", []),
        ('deny := set()\nask contains "why"', "ask", ["why"]),
    ],
)
def test_a_rule_holds_when_it_is_true_or_a_set_with_members(hutch, rules, holds, reasons):
    [result] = tried(hutch, hutch.write("p.rego", HEAD + rules), [READ])
    assert (holding(result), result["reasons"]) == (holds, reasons)


@pytest.mark.once
@pytest.mark.parametrize(
    ("rules", "why"),
    [
        ('deny := "no"', "`deny` is a string"),
        ("allow := 1", "`allow` is a number"),
        ("ask := null", "`ask` is null"),
        ('deny.reason := "no"', "`deny` is an object"),
        ("allow := true if input.path\nallow := false if input.action", "line "),
        ("allow := true\ndeny if to_number(input.path) > 1", "line 3"),
        ('allow if count({input.action: 1, "read_file": 2}) == 1', "two values"),
    ],
)
def test_a_value_that_makes_no_sense_is_an_error(hutch, rules, why):
    [result] = tried(hutch, hutch.write("p.rego", HEAD + rules), [READ])
    assert why in result["error"]
    assert "allow" not in result


@pytest.mark.once
@pytest.mark.parametrize(
    ("text", "line", "why"),
    [
        ("", None, "empty"),
        ("package other\nallow := true", 1, "agent.sandbox"),
        (HEAD + "permit := true", None, "no rule named"),
        (HEAD + "allow if {\n  input.port ==\n}\n", 4, "expecting"),
        (HEAD + "allow { true }\n\ndeny {\n  input.host\n  input.port ==\n}\n", 7, "expecting"),
        (HEAD + "allow if { input.port == 1 }\ndeny { input.port == 2 }", 3, "`if`"),
        (HEAD + "allow", 2, ""),
        (HEAD + "allow(x) := true", 2, "not a function"),
        (HEAD + 'deny if {\n  input.port == 1\n  crypto.md5("a")\n}', 4, "crypto.md5"),
        (HEAD + "deny if [x | x := http.send({})]", 2, "http.send"),
        (HEAD + "deny if startswith(input.path)", 2, "takes 2 arguments"),
        (HEAD + 'deny if regex.match("(", input.path)', 2, "pattern"),
        (HEAD + "deny if {\n  input.port == limit\n}", 3, "limit"),
        (HEAD + "deny if ask\nask if deny", 3, "recurs"),
        (HEAD + 'deny if glob.match("/a/{*.pem,b}", ["/"], input.path)', 2, "in the glob"),
        (HEAD + 'bad := ["a", "(?x)b"]\ndeny if regex.match(bad[_], input.path)', 3, "pattern"),
        (HEAD + "deny if input.port * 1.5 > 1", 2, "whole number"),
        (HEAD + "deny if input.port / 3 > 1", 2, "multiply"),
        (HEAD + "deny contains input.path if not true", 2, "`false`"),
        (HEAD + "deny if input.port with data.a as 1", 2, "`with`"),
    ],
)
def test_a_mistake_is_found_with_its_line_and_nothing_runs(hutch, text, line, why):
    policy = hutch.write("p.rego", text)
    checked = hutch.call("policy", "check", "--json", policy)
    [problem] = json.loads(checked.stdout)["problems"]
    assert (checked.code, problem["severity"], problem["line"]) == (1, "error", line)
    assert why in problem["message"]
    place = f"{policy}:{line}:" if line else f"{policy}: "
    hutch.run("--policy", policy, "/bin/echo", "ran").assert_refused(place, why)


@pytest.mark.once
@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ('glob.match("/data/**.csv", ["/"], input.path)', True),
        ('glob.match("/data/*.csv", ["/"], input.path)', False),
        ('glob.match("**agent**", ["/"], input.path)', True),
        ('glob.match("/data/*.csv", [], input.path)', True),
        ('glob.match("/data/*", [], input.path)', False),
        ('glob.match(glob.quote_meta("/data/agent/?.csv"), ["/"], input.path)', False),
        ('regex.template_match("/data/{.*}.csv", input.path, "{", "}")', True),
        ('not startswith(input.path, "/secret")', True),
        ('not startswith(input.host, "secret")', False),
        ('not input.host == "secret"', True),
    ],
)
def test_globs_and_missing_fields_mean_what_they_mean_to_opa(hutch, condition, holds):
    [result] = tried(hutch, hutch.write("p.rego", f"{HEAD}deny if {condition}"), [READ])
    assert result["deny"] is holds


@pytest.mark.once
def test_a_name_that_no_input_has_is_a_warning(hutch):
    rules = 'deny if input.hots\ndeny if input.action == "read"\ndeny if data.blocked[input.host]'
    policy = hutch.write("p.rego", HEAD + rules)
    lines = hutch.call("policy", "check", "p.rego").out.splitlines()
    assert [line.split(":")[1] for line in lines] == ["2", "3", "4"]
    assert lines[0].startswith("p.rego:2:9: warning: input has no field hots")
    result = hutch.run("--policy", policy, "/bin/echo", "ran")
    assert result.out == "ran"
    assert result.messages("no field hots")


@pytest.mark.once
def test_the_examples_draw_no_warning(hutch):
    assert len(EXAMPLES) >= 5
    for policy in EXAMPLES:
        assert hutch.call("policy", "check", policy).out == f"{policy}: ok"


@pytest.mark.once
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_from_windows_reads_as_a_clean_one(hutch, encoding):
    text = f"\ufeff{HEAD}deny contains `é\nè` if input.path\n".replace("\n", "\r\n")
    [result] = tried(hutch, hutch.write("p.rego", text.encode(encoding)), [READ])
    assert result["reasons"] == ["é\nè"]


@pytest.mark.once
def test_reasons_are_bounded_and_stay_text(hutch):
    policy = hutch.write("p.rego", f"{HEAD}deny contains word if some word in input.argv")
    [result] = tried(hutch, policy, [{"argv": [f"{n}{'é' * 400}" for n in range(30)]}])
    assert len(result["reasons"]) == 10
    assert all(len(reason.encode()) < 510 for reason in result["reasons"])
    shown = hutch.call("policy", "check", policy, "--input", json.dumps({"argv": ["\x1b[2J\n"]}))
    assert shown.out == r"deny: \u001b[2J\n"


@pytest.mark.once
@pytest.mark.parametrize(
    ("rules", "why"),
    [
        (SLOW + "bad if slow", "no answer within 2s"),
        (GREEDY + "bad if greedy", "more than 256 MiB"),
        ("bad if 1 % 0", "divide by zero"),
    ],
    ids=["time", "memory", "error"],
)
def test_the_decision_after_a_failed_one_works(hutch, rules, why):
    text = f"{HEAD}{rules}\nallow := true\ndeny if {{\n input.port\n bad\n}}"
    inputs = [READ, {"port": 1}, READ]
    before, failed, after = tried(with_own_processes(hutch), hutch.write("p.rego", text), inputs)
    assert why in failed["error"]
    assert holding(before) == holding(after) == "allow"


def judge_of(supervisor):
    def is_judge(pid):
        with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/cmdline") as words:
            return "\0judge-" in words.read()

    [judge] = filter(is_judge, host.descendants(supervisor))
    return judge


@pytest.mark.once
def test_the_judge_takes_no_terminal_signals_and_dies_with_its_supervisor(hutch, orphans):
    policy = hutch.write("p.rego", f'{HEAD}{SLOW}deny if {{\n "stall" in input.argv\n slow\n}}')
    with hutch.running(
        "echo ready; cat", "--policy", policy, "--name", hutch.folder.parent.name
    ) as run:
        judge = judge_of(run.pid)
        assert os.getpgid(judge) != os.getpgid(run.pid)
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
            os.kill(judge, number)
        assert hutch.call("exec", hutch.folder.parent.name, "/bin/echo", "ran").out == "ran"
        assert judge_of(run.pid) == judge
        # Like one that is busy, a stopped judge does not see its socket close.
        os.kill(judge, signal.SIGSTOP)
        run.kill()
        run.wait()
        assert host.eventually(lambda: not host.survivors())


def test_a_changed_file_counts_from_the_next_decision(hutch):
    policy = hutch.write("p.rego", refusing("red"))
    with started(hutch, "--policy", policy) as box:
        assert refused_words(box) == ["red"]
        hutch.write("new.rego", refusing("blue")).rename(policy)
        assert refused_words(box) == ["blue"]
        policy.write_text(refusing("red"))
        assert refused_words(box) == ["red"]
        (hutch.folder / "link").symlink_to(hutch.write("other.rego", refusing("blue")))
        (hutch.folder / "link").rename(policy)
        assert refused_words(box) == ["blue"]


def test_a_half_written_file_loosens_nothing(hutch):
    policy = hutch.write("p.rego", refusing("red"))
    first, deny, rest = refusing("blue").partition("deny")
    with started(hutch, "--policy", policy) as box:
        with policy.open("w") as file:
            assert refused_words(box) == ["red"]
            print(first, end="", file=file, flush=True)
            assert refused_words(box) == ["red"]
            file.write(deny + rest)
        assert refused_words(box) == ["blue"]
        policy.write_text(first)
        assert refused_words(box) == []


@pytest.mark.once
def test_a_broken_file_is_rejected_and_the_last_good_one_survives_a_crash(hutch):
    policy, log = hutch.write("p.rego", refusing("red")), hutch.reports / "audit.jsonl"
    with started(hutch, "--policy", policy, "--audit", log) as box:
        for text, why in [("", "empty"), (None, "gone"), (HEAD + "allow if {", "p.rego:2:")]:
            policy.unlink() if text is None else policy.write_text(text)
            told = box.exec("/bin/true").messages("the previous policy stays")
            assert [why in line for line in told] == [True]
            assert refused_words(box) == ["red"]
        os.kill(judge_of(box.info()["pid"]), signal.SIGKILL)
        assert box.exec("/bin/true").messages("crashed")
        assert refused_words(box) == ["red"]
    records = map(json.loads, log.read_text().splitlines())
    loads = [record for record in records if record["event"] == "policy"]
    assert [bool(load["error"]) for load in loads] == [False, True, True, True]
    assert loads[0]["revision"] == hashlib.sha256(refusing("red").encode()).hexdigest()
