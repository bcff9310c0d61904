"""`hutch audit show` and `verify`, on logs that are whole, cut, forged or huge."""

import hashlib
import json

import pytest

from audit_log import rechained, records, sealed

pytestmark = pytest.mark.once

SCRIPT = "/bin/echo one; /bin/echo two; /usr/sbin/chroot / true"


@pytest.fixture
def log(hutch):
    hutch.sh(SCRIPT, "--audit", "log", "--label", "user=ada")
    return hutch.folder / "log"


def verify(hutch, log, *options):
    """The status, and the problems with their lines."""
    result = hutch.call("audit", "verify", "--json", *options, log)
    found = json.loads(result.stdout)
    assert result.code == ["intact", "tampered", "unfinished"].index(found["status"])
    notes = found["tampered"]["first"] + found["unfinished"]["first"]
    return found["status"], [(note["line"], note["problem"]) for note in notes]


def chosen(hutch, log, *options):
    shown = hutch.call("audit", "show", "--json", *options, log).out
    return [json.loads(line) for line in shown.splitlines()]


def test_timeline_has_a_readable_line_for_each_record(hutch, log):
    first, lines = records(log)[0], hutch.call("audit", "show", log).out.splitlines()
    time = first["timestamp"][:23].replace("T", " ")
    assert (
        lines[0] == f'{time}  {first["sandbox"]}  start           /bin/sh -c "{SCRIPT}" [user=ada]'
    )
    assert len(lines) == len(records(log))
    assert lines[2].endswith(" one")
    assert lines[-2].endswith("chroot refused with EPERM")
    assert "exited with 125 after" in lines[-1]


def test_filters_choose_records(hutch, log):
    older = records(log)
    hutch.run("--audit", log, "--label", "user=bob", "--", "true")
    newer = records(log)[len(older) :]
    border = newer[0]["timestamp"]
    assert chosen(hutch, log) == chosen(hutch, log, "--since", "1h") == older + newer
    assert chosen(hutch, log, "--sandbox", newer[0]["sandbox"]) == newer
    assert chosen(hutch, log, "--label", "user=ada") == older
    assert chosen(hutch, log, "--since", border) == newer
    assert chosen(hutch, log, "--until", border.removesuffix("Z")) == older
    assert chosen(hutch, log, "--until", older[0]["timestamp"][:10]) == []
    assert chosen(hutch, log, "--event", "start,exit") == records(log, "start", "exit")
    assert chosen(hutch, log, "--refused") == records(log, "denied_syscall") != []
    assert chosen(hutch, log, "--refused", "--label", "user=bob") == []
    hutch.call("audit", "show", "--event", "exce", log).assert_refused("exec, open")
    hutch.call("audit", "show", "--since", "2026", log).assert_refused("2026-01-31")


@pytest.mark.parametrize(
    ("tamper", "line", "problem"),
    [
        (lambda it: [*it[:2], it[2].replace(b"one", b"uno"), *it[3:]], 3, "edited"),
        (lambda it: [*it[:-1], it[-1].replace(b'code":125', b'code":0')], 7, "edited"),
        (lambda it: it[:2] + it[3:], 3, "record 3 was removed"),
        (lambda it: it[2:], 1, "records 1 to 2 were removed"),
        (lambda it: [*it[:2], it[3], it[2], *it[4:]], 3, "moved"),
        (lambda it: it[:3] + it[2:], 4, "repeated"),
        (lambda it: it + it, 8, "after the exit"),
        (lambda it: [*it[:2], b"a note\n", *it[2:]], 3, "no record"),
        (lambda it: [*it[:2], it[2][:50] + b"\n", *it[3:]], 4, "record 3 was removed"),
        (lambda it: [*it[:2], sealed(json.loads(it[2]) | {"argv": []}), *it[3:]], 4, "rewritten"),
    ],
)
def test_tampering_is_found_at_its_line(hutch, log, tamper, line, problem):
    assert verify(hutch, log) == ("intact", [])
    log.write_bytes(b"".join(tamper(log.read_bytes().splitlines(keepends=True))))
    status, problems = verify(hutch, log)
    assert (status, problems[0][0]) == ("tampered", line)
    assert problem in problems[0][1]
    assert hutch.call("audit", "verify", log).stdout.startswith(f"line {line}: ")


def test_log_cut_anywhere_is_unfinished_and_the_head_proves_the_cut(hutch, log):
    whole, head = log.read_bytes(), records(log)[-1]["hash"]
    assert verify(hutch, log, "--head", head.upper()) == ("intact", [])
    for length in [*range(0, len(whole) - 1, 97), whole.rindex(b"\n", 0, -1) + 1, len(whole) - 2]:
        log.write_bytes(whole[:length])
        assert verify(hutch, log)[0] == "unfinished", length
        assert verify(hutch, log, "--head", head)[0] == "tampered", length
    shown = hutch.call("audit", "show", log)
    assert len(shown.out.splitlines()) == whole.count(b"\n") - 1
    assert shown.messages("left out")


def test_only_the_head_finds_a_log_that_was_rewritten_whole(hutch, log):
    chain = records(log)
    head = chain[-1]["hash"]
    log.write_bytes(rechained(chain[:2] + chain[3:]))
    assert verify(hutch, log) == ("intact", [])
    status, [(_, problem)] = verify(hutch, log, "--head", head)
    assert (status, "cut or rewritten" in problem) == ("tampered", True)
    hutch.call("audit", "verify", "--head", head[:12], log).assert_refused("64 hex digits")


def test_log_that_an_editor_saved_reads_the_same_or_names_the_cause(hutch, log):
    text, before = log.read_text(), records(log)
    log.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert verify(hutch, log, "--head", before[-1]["hash"]) == ("intact", [])
    assert chosen(hutch, log) == before
    log.write_bytes(text.encode("utf-16"))
    for job in ("show", "verify"):
        hutch.call("audit", job, log).assert_refused("UTF-16")


def test_file_that_is_no_log_of_this_version_is_refused(hutch, log):
    log.write_bytes(sealed(records(log)[0] | {"version": 2}))
    for job in ("show", "verify"):
        hutch.call("audit", job, log).assert_refused("version 2", "upgrade")
        hutch.call("audit", job, "absent").assert_refused("absent", "no such file")
        hutch.call("audit", job, ".").assert_refused("directory")
    hutch.call("audit", "show", hutch.write("notes", "text\n")).assert_refused("no audit records")


def test_forged_text_cannot_act_on_the_terminal(hutch, log):
    forged = records(log)[1] | {"sandbox": "\x1b[2J\x9b", "timestamp": "\x1b[2J" * 9}
    log.write_text(json.dumps(forged, ensure_ascii=False))
    for words in (["show"], ["show", "--json"], ["verify"], ["verify", "--json"]):
        printed = hutch.call("audit", *words, log).stdout
        assert "\\u001b[2J\\u009b" in printed
        assert not {"\x1b", "\x9b"} & set(printed)


def write_chains(log, sandboxes, events):
    with log.open("wb") as file:
        for sandbox in range(sandboxes):
            previous = b"null"
            for seq, event in enumerate(events, 1):
                line = (
                    b'{"version":1,"timestamp":"2026-01-31T14:00:00.000000Z","sandbox":"%012x",'
                    b'"labels":{},"seq":%d,"event":"%s","mark":1,"prev":%s'
                ) % (sandbox, seq, event, previous)
                previous = b'"%s"' % hashlib.sha256(line).hexdigest().encode()
                file.write(b'%s,"hash":%s}\n' % (line, previous))


@pytest.fixture
def cramped(hutch):
    """hutch with 64 MiB for its data, which is a fraction of each log below."""
    yield hutch.within("prlimit", f"--data={64 << 20}")
    (hutch.folder / "huge").unlink()


@pytest.mark.slow
@pytest.mark.parametrize(("sandboxes", "length"), [(1, 1_000_000), (500_000, 2)])
def test_million_records_verify_in_bounded_memory(cramped, sandboxes, length):
    write_chains(cramped.folder / "huge", sandboxes, [b"snapshot"] * (length - 1) + [b"exit"])
    verified = cramped.call("audit", "verify", "huge").out
    assert verified.startswith(f"intact: 1000000 records of {sandboxes} sandbox")


@pytest.mark.slow
def test_countless_unfinished_sandboxes_are_checked_one_at_a_time(cramped):
    write_chains(cramped.folder / "huge", 150_000, [b"snapshot"])
    cramped.call("audit", "verify", "huge").assert_refused("--sandbox")
    assert verify(cramped, "huge", "--sandbox", f"{149_999:012x}")[0] == "unfinished"


def test_endless_line_takes_bounded_memory(cramped, log):
    with (cramped.folder / "huge").open("wb") as file:
        file.seek(256 << 20)
        file.write(b"\n" + log.read_bytes())
    assert verify(cramped, "huge") == ("tampered", [(1, "this is no record")])
    assert chosen(cramped, "huge") == records(log)
    cramped.call("audit", "verify", "/dev/zero").assert_refused("longer than any record")
