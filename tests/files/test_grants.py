"""--ro and --rw show what they name, in the way they say, and nothing more."""

import pytest

import outer

WRITES = {
    "write": "open('data/file', 'w')",
    "create": "open('data/new', 'w')",
    "truncate": "os.truncate('data/file', 0)",
    "delete": "os.unlink('data/file')",
    "rename": "os.rename('data/file', 'data/new')",
    "chmod": "os.chmod('data/file', 0o600)",
    "mkdir": "os.mkdir('data/new')",
}


@pytest.mark.parametrize("change", WRITES)
def test_read_only_grant_refuses_what_a_writable_one_allows(hutch, change):
    file = hutch.write("data/file", "kept")
    assert hutch.attempt(WRITES[change], "--ro", ".") in {"EROFS", "EACCES"}
    assert file.read_text() == "kept"
    assert hutch.attempt(WRITES[change], "--rw", ".") == "ok"


@pytest.mark.guest
def test_grants_are_read_and_written_as_the_caller(hutch):
    source = hutch.write("in/private", "hi", mode=0o600)
    copy = hutch.mkdir("out") / "copy"
    assert hutch.run("--ro", "in", "--rw", "out", "cp", source, copy).code == 0
    assert copy.read_text() == "hi"
    assert (copy.stat().st_uid, copy.stat().st_gid) == (hutch.caller.uid, hutch.caller.gid)


@pytest.mark.parametrize("without", [(), ("--without", "landlock")])
def test_read_only_holds_for_submounts(hutch, without):
    file = hutch.write("volume/file", "kept")
    mounted = outer.with_mount(hutch, file.parent, hutch.mkdir("data/sub"))
    write = "open('/data/sub/file', 'w')"
    assert mounted.run("--ro", "data:/data", *without, "cat", "/data/sub/file").out == "kept"
    assert mounted.attempt(write, "--ro", "data:/data", *without) in {"EROFS", "EACCES"}
    assert file.read_text() == "kept"
    assert mounted.attempt(write, "--rw", "data:/data", *without) == "ok"
    assert file.read_text() == ""


@pytest.mark.parametrize("dest", ["/data", "/a/b/c", "/tmp/data", "/home/user/data"])
def test_grant_appears_at_its_destination_alone(hutch, dest):
    file = hutch.write("data/file", "hi")
    script = f"cat {dest}/file && ! test -e {file} && ! touch {dest}/new"
    assert hutch.sh(script, "--ro", f"data:{dest}").out == "hi"


def test_single_file_is_granted_without_its_neighbours(hutch):
    file = hutch.write("data/file", "one\n")
    hutch.write("data/neighbour")
    assert hutch.run("--ro", file, "cat", file).out == "one"
    assert hutch.sh(f"echo two >>{file}; ! test -e {file.parent}/neighbour", "--rw", file).code == 0
    assert file.read_text() == "one\ntwo\n"


@pytest.mark.parametrize("inner_first", [True, False])
@pytest.mark.parametrize(("around", "inner"), [("--rw", "--ro"), ("--ro", "--rw")])
def test_inner_grant_wins_in_any_order(hutch, around, inner, inner_first):
    hutch.mkdir("inner")
    grants = (inner, "inner", around, ".") if inner_first else (around, ".", inner, "inner")
    hutch.sh("touch new inner/new", *grants)
    assert (hutch.folder / "new").exists() == (around == "--rw")
    assert (hutch.folder / "inner/new").exists() == (inner == "--rw")


def test_links_and_dots_do_not_lead_out_of_a_grant(hutch):
    secret = hutch.write("secret", "secret")
    data = hutch.mkdir("data")
    (data / "absolute").symlink_to(secret)
    (data / "relative").symlink_to("../secret")
    script = f"cd {data}; cat absolute relative ../secret; true"
    assert hutch.sh(script, "--rw", data).out == ""
    assert hutch.sh(script, "--rw", ".").out == "secret" * 3


def test_grant_named_through_a_link_shows_its_target(hutch):
    hutch.write("real/file", "hi")
    (hutch.folder / "link").symlink_to("real")
    assert hutch.run("--ro", "link:/data", "cat", "/data/file").out == "hi"


def test_odd_names_can_be_granted(hutch):
    file = hutch.write("a folder, é\\\n/file", "hi")
    assert hutch.run("--ro", file.parent, "cat", file).out == "hi"


def test_hutch_creates_nothing_in_a_granted_folder(hutch):
    project, other = hutch.mkdir("project"), hutch.mkdir("other")
    assert hutch.run("--rw", project, "true").code == 0
    hutch.run("--rw", project, "--ro", f"{other}:{project}/missing", "true")
    assert list(project.iterdir()) == []


def test_256_grants_are_the_most(hutch):
    files = [hutch.write(f"{n}/file", "x") for n in range(257)]
    grants = [f"--ro={file.parent}" for file in files]
    assert hutch.run(*grants[:256], "cat", *files[:256]).out == "x" * 256
    hutch.run(*grants, "echo", "ran").assert_refused("256")


def test_one_missing_path_stops_the_run_instead_of_weakening_it(hutch):
    grants = ("--ro", hutch.mkdir("first"), "--ro", "absent", "--rw", hutch.mkdir("last"))
    hutch.run(*grants, "echo", "ran").assert_refused("absent")
    hutch.mkdir("absent")
    assert hutch.run(*grants, "echo", "ran").out == "ran"
