"""`hutch policy learn` writes a config that repeats a run, and allows no more than the run had."""

import json
import tomllib
from pathlib import Path

import pytest

from lab import ALLOWED, CURL, HELLO_URL, OTHER, told

AUDIT = ("--audit", "log", "--audit-files")
LEARNED = ("--config", "learned.toml")


def learn(hutch):
    """Writes learned.toml, and returns it with the caller's folder left out of its paths."""
    text = hutch.call("policy", "learn", "log").out
    hutch.write("learned.toml", text)
    return tomllib.loads(text.replace(f"{hutch.folder}/", ""))


def learn_from(hutch, script, *options):
    assert hutch.sh(script, *AUDIT, *options).code == 0
    return learn(hutch)


def grants(config):
    return {kind: config[kind] for kind in ("ro", "rw", "cow") if kind in config}


@pytest.mark.network
def test_a_learned_config_repeats_the_run_and_refuses_one_more_file_and_host(online, lab):
    used, unused = online.write("data/used", "read\n"), online.write("data/unused", "more\n")
    out, spare = online.mkdir("work/out"), online.mkdir("spare")
    curl = " ".join(CURL)
    script = f"cat {used}; {curl} {HELLO_URL} -o {out}/got; cat {out}/got; echo $TOKEN"
    wide = ("--rw", used.parent, "--rw", out.parent, "--ro", spare, "--allow-net", "*.test")
    wide += ("--env", "TOKEN=hunter2", "--timeout", "200s")
    trusted = online.sh(script, *wide, *AUDIT).out
    config = learn(online)
    assert grants(config) == {"ro": ["data/used"], "rw": ["work/out"]}
    assert (config["allow_net"], config["env"]) == ([f"{ALLOWED}:443"], ["TOKEN"])
    assert set(config) == {"version", "ro", "rw", "allow_net", "env", "timeout"}

    (out / "got").unlink()
    assert online.sh(script, *LEARNED, env={"TOKEN": "hunter2"}).out == trusted
    for more in (f"cat {unused}", f"{curl} https://{OTHER}/hello", f"echo >>{used}"):
        assert online.sh(more, *wide).code == 0
        result = online.sh(more, *LEARNED, env={"TOKEN": "x"})
        assert (result.code not in (0, 125), result.stdout) == (True, ""), result
        assert OTHER not in more or told(result, f"--allow-net {OTHER}")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cat a/one; echo >>b/two", {"ro": ["top/p/a/one"], "rw": ["top/p/b/two"]}),
        ("ls a; cat a/one", {"ro": ["top/p/a"]}),
        ("mkdir a/new; rmdir a/new", {"rw": ["top/p/a"]}),
        ("cat b/link", {"ro": ["top/p/a/one", "top/p/b"]}),
        ("a/script", {"ro": ["top/p/a/script", "top/p/b/shell"]}),
        ("ln a/one b/new; rm b/new", {"rw": ["top/p"]}),
    ],
)
def test_grants_narrow_to_what_was_used(hutch, script, expected):
    project = hutch.write("top/p/a/one", "1").parents[1]
    hutch.write("top/p/b/two")
    hutch.write("top/p/b/shell", Path("/usr/bin/true").read_bytes(), 0o755)
    hutch.write("top/p/a/script", f"#!{project}/b/shell\n", 0o755)
    (project / "b/link").symlink_to("../a/one")
    script = f"set -e; {script}"
    assert grants(learn_from(hutch, script, "--rw", "top", "--cwd", project)) == expected
    assert hutch.sh(script, *LEARNED).code == 0


def test_a_dest_is_kept_and_a_cow_folder_stays_one(hutch):
    hutch.write("data/in", "text")
    hutch.write("tree/sub/file")
    script = "cat /in/in >/tree/sub/file; cat /tree/sub/file"
    config = learn_from(hutch, script, "--ro", "data:/in", "--cow", "tree:/tree")
    assert grants(config) == {"ro": ["data/in:/in/in"], "cow": ["tree:/tree"]}
    assert hutch.sh(script, *LEARNED).out == "text"


def test_trying_a_path_does_not_grant_it(hutch):
    project = hutch.write("p/.env", "secret").parent
    outside = hutch.write("outside", "secret")
    for name in ("sub/hidden", "frozen/file", ".git/config", ".git/HEAD", ".git/hooks/h"):
        hutch.write(f"p/{name}", "secret" if "hidden" in name else "")
    (project / "sub/link").symlink_to(outside)
    reads = f"cat .env sub/link sub/hidden {outside} ../outside"
    writes = "for f in frozen/file .git/hooks/h .git/hooks/new; do echo secret >>$f && cat $f; done"
    options = ("--rw", "p", "--ro", "p/frozen", "--hide", "p/sub/hidden", "--cwd", project)
    for start in ("", "touch new; "):
        (hutch.folder / "log").unlink(missing_ok=True)
        script = f"{start}{reads}; {writes}; echo done"
        config = learn_from(hutch, script, *options)
        assert config.get("rw") == (["p"] if start else None)
        assert hutch.sh(script, *LEARNED).out == "done"
    assert hutch.sh(f"{reads}; {writes}", "--rw", ".", "--cwd", project).stdout.count("secret") > 3


def test_odd_names_stay_names(hutch):
    names = ["p/a:/etc", 'p/quote"\\\x1b\n']
    for name in names:
        hutch.write(name, "x")
    code = f"for name in {names!r}: print(open(name).read())"
    assert hutch.python(code, *AUDIT, "--ro", "p", "--cwd", hutch.folder).out == "x\nx"
    assert learn(hutch)["ro"] == [{"path": names[0]}, names[1]]
    assert "\x1b" not in (hutch.folder / "learned.toml").read_text()
    hutch.write("learned.json", hutch.call("policy", "learn", "log", "--json").out)
    for config in ("learned.toml", "learned.json"):
        assert hutch.python(code, "--config", config).out == "x\nx"


def test_a_name_that_is_not_utf8_is_granted_through_its_folder(hutch):
    for name in ("p/bytes/a\udcff", r"p/text/a\xff", "p/unused"):
        hutch.write(name, "x")
    script = f"cd {hutch.folder}/p; cat bytes/a$(printf '\\377') 'text/a\\xff'"
    assert learn_from(hutch, script, "--ro", "p")["ro"] == ["p/bytes", r"p/text/a\xff"]
    assert hutch.sh(script, *LEARNED).out == "xx"


def test_a_secret_that_was_used_is_not_masked_by_the_narrower_grant(hutch):
    folder = hutch.write("p/testdata/app/.env", "used").parent
    script = f"ls {folder}; cat {folder}/.env"
    learn_from(hutch, script, "--ro", "p")
    assert hutch.sh(script, *LEARNED).out == "used"


@pytest.mark.once
def test_too_many_files_give_way_to_their_folder(hutch):
    paths = [hutch.write(f"p/many/{number}") for number in range(300)]
    script = f"cat {' '.join(map(str, paths))}"
    assert learn_from(hutch, script, "--ro", "p")["ro"] == ["p/many"]


def test_several_sandboxes_are_merged(hutch):
    one, two = hutch.write("p/a/one"), hutch.write("p/two")
    hutch.sh(f"cat {one} {two}", *AUDIT, "--ro", "p", "--env", "A=1")
    config = learn_from(hutch, f"touch {one}.new", "--rw", "p", "--env", "B=2")
    assert grants(config) == {"ro": ["p/two"], "rw": ["p/a"]}
    assert config["env"] == ["A", "B"]


@pytest.mark.once
def test_a_log_that_falls_short_is_said_to_and_a_broken_one_is_refused(hutch):
    file, log = hutch.write("p/file"), hutch.folder / "log"
    assert hutch.sh(f"cat {file}", "--audit", "log", "--ro", "p").code == 0
    result = hutch.call("policy", "learn", "log", "--json")
    assert json.loads(result.out)["ro"] == [str(file.parent)]
    assert result.messages("--audit-files")
    assert not result.messages("unfinished")

    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:-1]))
    assert hutch.call("policy", "learn", "log").messages("unfinished")
    log.write_text("".join(lines).replace('"ro"', '"rw"'))
    hutch.call("policy", "learn", "log").assert_refused("line 1", "edited")
    log.write_text("")
    hutch.call("policy", "learn", "log").assert_refused("no sandbox")
