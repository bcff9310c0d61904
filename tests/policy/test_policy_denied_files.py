"""A policy's `deny` of a read holds below a writable grant, for the files that are there."""

import json

import pytest

import opa
from live import started
from policies import ANY_GRANT, policy

NO_NOTES = 'deny if { input.action == "read_file"; endswith(input.path, ".note") }'
# It fails for any file that is asked about.
TRIPWIRE = 'ask if { input.action == "read_file"; to_number(input.path) }'


@pytest.fixture
def project(hutch):
    hutch.write("project/plain", "public")
    hutch.write("project/deep/er/a.note", "secret")
    return hutch.folder / "project"


@pytest.mark.parametrize("access", ["--rw", "--cow"])
def test_denied_file_is_hidden_and_the_rest_is_not(hutch, project, access):
    hutch.write("project/[odd] *.note", "secret")
    (project / "link").symlink_to("deep/er/a.note")
    (project / "alias.note").symlink_to("plain")
    script = "cd /work; cat plain alias.note link deep/er/a.note ./*odd*; mv deep x; cat x/er/*"
    script += "; printf ! >new.note; cat new.note"
    grant = (access, f"{project}:/work")
    rule = 'deny if glob.match("/work/**.note", ["/"], input.path)'
    result = hutch.sh(script, *policy(hutch, ANY_GRANT, rule), *grant)
    assert result.out == "publicpublic!"
    assert result.messages("deny hides")
    assert (project / "deep/er/a.note").read_text() == "secret"
    assert hutch.sh("cat /work/link", *policy(hutch, ANY_GRANT), *grant).out == "secret"


def test_read_only_part_under_another_name_is_searched_too(hutch, project):
    rules = policy(hutch, ANY_GRANT, 'deny if input.path == "/part/er/a.note"')
    grants = ("--rw", project, "--ro", f"{project}/deep:/part")
    assert hutch.sh("ls /part/er; cat /part/er/*; true", *rules, *grants).out == "a.note"


def test_search_follows_no_link_and_records_only_denials(hutch, project):
    (project / "out").symlink_to(hutch.write("elsewhere/b.note", "other").parent)
    (project / "loop").symlink_to(".")
    log = hutch.reports / "audit.jsonl"
    rules = policy(hutch, ANY_GRANT, NO_NOTES)
    assert hutch.run(*rules, "--audit", log, "--rw", project, "/bin/true").code == 0
    asked = [json.loads(line).get("input", {}) for line in log.read_text().splitlines()]
    paths = [it["path"] for it in asked if it.get("action") == "read_file"]
    assert paths == [f"{project}/deep/er/a.note"]


@pytest.mark.ordinary
def test_folder_that_cannot_be_listed_is_hidden(hutch, project):
    read = ("--rw", project, "cat", project / "deep/er/a.note")
    assert hutch.run(*policy(hutch, ANY_GRANT), *read).out == "secret"
    (project / "deep/er").chmod(0o300)
    assert hutch.run(*policy(hutch, ANY_GRANT, NO_NOTES), *read).stdout == ""


def test_launch_is_refused_where_a_deny_cannot_hold(hutch, project):
    def refusal(*options, rule=""):
        result = hutch.run(*policy(hutch, ANY_GRANT, NO_NOTES, rule), *options, "/bin/echo", "ran")
        assert (result.code, result.stdout) == (126, "")
        return result.stderr

    assert "drop the grant" in refusal("--rw", project / "deep/er/a.note")
    assert "takes a mount" in refusal("--rw", project, "--without", "namespaces")
    assert "to_number" in refusal("--rw", project, rule=TRIPWIRE)
    for number in range(256):
        hutch.write(f"project/deep/{number}.note", "secret")
    assert "at most 256" in refusal("--rw", project)
    advised = ("--rw", project, "--hide", project / "deep", "cat", project / "plain")
    assert hutch.run(*policy(hutch, ANY_GRANT, NO_NOTES), *advised).out == "public"


@pytest.mark.once
@pytest.mark.parametrize(
    ("rules", "is_searched"),
    [
        ("", False),
        ("default deny := false", False),
        ('deny if input.action == "connect"', False),
        ('deny contains "no" if input.action in {"connect", "apply_change"}', False),
        ('deny[word] if { some word in input.argv; word == "sudo" }', False),
        ('deny if not endswith(input.host, ".org")', False),
        ('deny if is_cell\nis_cell if input.action = "run_code"', False),
        ('deny if input.path == "/x"', True),
        ('deny if { input.action in {"read_file", "connect"}; input.path == "/x" }', True),
        ('deny if { input.action != "connect"; input.path == "/x" }', True),
        ('deny if { not input.host; input.path == "/x" }', True),
        ('deny if input.port == 1\ndeny if input.sandbox.name == "x"', True),
        ('deny := true if input.port else := input.path == "/x"', True),
        ('deny if { x; input.path == "/x" }\ndefault x := true\nx := false if input.port', True),
        ('deny if { x with input.port as 1; input.path == "/x" }\nx if input.port', True),
    ],
)
def test_grant_is_only_searched_if_a_deny_may_hold_for_a_read(hutch, project, rules, is_searched):
    result = hutch.run(*policy(hutch, ANY_GRANT, TRIPWIRE, rules), "--rw", project, "/bin/true")
    assert (result.code, "to_number" in result.stderr) == (126 * is_searched, is_searched)


def test_later_grant_with_a_denied_file_is_refused(hutch, project):
    other = hutch.write("other/plain", "public")
    with started(hutch, *policy(hutch, ANY_GRANT, NO_NOTES)) as box:
        assert hutch.call("grant", box.id, "--rw", project).messages("a.note")
        assert box.exec("ls", project).code != 0
        assert hutch.call("grant", box.id, "--rw", other.parent).code == 0
        assert box.exec("cat", other).out == "public"


@pytest.mark.once
@pytest.mark.skipif(not opa.PROGRAM, reason="needs opa; run tests/install-opa")
def test_a_server_is_asked_about_each_file(hutch, project):
    _, file = policy(hutch, ANY_GRANT, NO_NOTES)
    with opa.loopback_only(hutch.folder) as network, opa.serving(network, file):
        near = network.admit(hutch, trusting=False)
        files = (project / "plain", project / "deep/er/a.note")
        assert near.run("--policy", opa.URL, "--rw", project, "cat", *files).stdout == "public"
