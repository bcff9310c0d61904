"""`--hide` masks a path wherever it shows, leaves the host alone and can't be undone."""

import pytest

from hutchbox import Sandbox

READ = "open({!r}).read()"


@pytest.mark.guest
@pytest.mark.parametrize("grant", ["--ro", "--rw"])
def test_hidden_file_fails_to_open_and_hidden_folder_is_empty(hutch, grant):
    for name in ("token", "keys/id", "notes"):
        hutch.write(name, f"{name}\n")
    script = "cat token keys/id notes; ls -A keys"
    assert hutch.sh(script, grant, ".").out.split() == ["token", "keys/id", "notes", "id"]
    result = hutch.sh(script, grant, ".", "--hide", "token", "--hide", "keys", "--hide", "keys/id")
    assert result.out == "notes"
    assert "token: Permission denied" in result.stderr


def test_hiding_creates_and_changes_nothing(hutch):
    hutch.mkdir(".local/state/hutch")  # A grant of home would make it, to mask it.
    files = [hutch.write("token", "secret"), hutch.write("keys/id", "secret")]
    before = sorted(hutch.folder.rglob("*"))
    script = "echo x >token; echo x >keys/new; rm -f token keys/id; echo done"
    assert hutch.sh(script, "--rw", ".", "--hide", "token", "--hide", "keys").out == "done"
    hutch.run("--rw", ".", "--hide", ".bashrc", "true").assert_refused("--hide .bashrc")
    assert sorted(hutch.folder.rglob("*")) == before
    assert [file.read_text() for file in files] == ["secret", "secret"]


def test_hidden_link_is_masked_with_its_target(hutch):
    hutch.write("real/env", "secret")
    for name, target in {"link": "real/env", "out": "/etc/passwd", "dangling": "gone"}.items():
        (hutch.folder / name).symlink_to(target)
    hidden = ("--hide", "link", "--hide", "out", "--hide", "dangling")
    for name in ("link", "real/env", "out"):
        assert hutch.attempt(READ.format(name), "--rw", ".") == "ok"
        assert hutch.attempt(READ.format(name), "--rw", ".", *hidden) == "EACCES"


@pytest.mark.parametrize("name", ["a", "a/b", "a/b/secret", "via"])
def test_way_to_a_hidden_path_cannot_be_moved(hutch, name):
    hutch.write("a/b/secret")
    (hutch.folder / "via").symlink_to("a/b")
    move = f"open('via/new', 'w'); os.rename({name!r}, {name + '2'!r})"
    assert hutch.attempt(move, "--rw", ".", "--hide", "via/secret") == "EBUSY"
    assert hutch.attempt(move, "--rw", ".") == "ok"


def test_mask_cannot_be_unmounted_even_without_the_other_layers(hutch):
    hutch.write("secret")
    options = ("--rw", ".", "--hide", "secret", "--without", "seccomp,landlock")
    assert hutch.attempt("libc('umount2', b'secret', 2)", *options) == "EPERM"


@pytest.mark.parametrize("spelling", ["app/secret", "/one/app/secret", "/two/secret"])
def test_path_is_hidden_in_every_grant_that_shows_it(hutch, spelling):
    hutch.write("app/secret", "x")
    grants = ("--ro", ".:/one", "--rw", "app:/two")
    script = "cat /one/app/secret /two/secret; true"
    assert hutch.sh(script, *grants).out == "xx"
    assert hutch.sh(script, *grants, "--hide", spelling).out == ""


@pytest.mark.once
def test_config_file_hides_and_the_plan_shows_it(hutch):
    secret = hutch.write("app/token")
    config = hutch.write("app/box.toml", 'ro = ["."]\nhide = ["token"]\n')
    assert f"hide {secret}\n" in hutch.call("run", "--config", config, "--dry-run", "true").stdout


@pytest.mark.once
def test_pointless_or_contradictory_mask_is_refused(hutch):
    hutch.write("a/b/file")
    hutch.run("--hide", "a", "true").assert_refused("no granted folder")
    hutch.run("--ro", ".", "--ro", "a/b", "--hide", "a", "true").assert_refused("cover the grant")


@pytest.mark.once
def test_other_hard_links_are_mentioned(hutch):
    (hutch.folder / "twin").hardlink_to(hutch.write("secret"))
    assert hutch.run("--ro", ".", "--hide", "secret", "true").messages("hard links")


@pytest.mark.once
def test_mask_is_refused_without_namespaces(hutch):
    hutch.write("secret")
    options = ("--without", "namespaces", "--ro", ".", "--hide", "secret")
    hutch.run(*options, "cat", "secret").assert_refused("--hide")


def test_glob_hides_at_any_depth_or_below_its_folder(hutch):
    names = ["a.db", "x/b.db", "node_modules/c.db", "x/d.log", "x/y/e.log", "f.log", "[id].txt"]
    for name in names:
        hutch.write(f"project/{name}", f"{name}\n")
    hutch.write("project/*.db", "a decoy")
    script = "cat " + " ".join(f"'{name}'" for name in names) + "; true"
    how = {"cwd": hutch.folder / "project"}
    for globs, shown in {
        ("*.db",): names[3:],
        ("x/*.log", "[id].*"): [*names[:3], "x/y/e.log", "f.log"],
        ("x/**/*.log",): [*names[:3], "f.log", "[id].txt"],
    }.items():
        options = [word for glob in globs for word in ("--hide", glob)]
        assert hutch.sh(script, "--ro", ".", *options, **how).out.split() == shown


@pytest.mark.once
def test_glob_in_a_config_or_the_sdk_is_relative_to_no_folder(hutch, sdk):
    secret = hutch.write("project/deep/a.db", "secret")
    config = hutch.write("elsewhere/box.toml", 'ro = ["../project"]\nhide = ["*.db"]\n')
    assert hutch.attempt(READ.format(str(secret)), "--config", config) == "EACCES"
    with Sandbox(ro=secret.parent.parent, hide="*.db") as box:
        assert "Permission denied" in box.run(["cat", str(secret)]).stderr
