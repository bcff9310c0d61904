"""A granted folder keeps back its secrets, unless they are named."""

import os
import socket

import pytest

from live import started
from projects import KEY, SECRET, checkout, fill, read, writable

SECRETS = (".env", ".env.local", ".env.odd-one", ".envrc", ".netrc", ".npmrc", ".aws/credentials")
OPEN = (".env.example", ".env.local.sample", ".environment", "main.py")
IN_HOME = (".ssh/id", ".config/gh/hosts.yml", ".cargo/credentials.toml", ".bash_history")


@pytest.fixture
def repository(hutch):
    checkout(hutch)
    return fill(hutch, [".env"])


@pytest.mark.guest
@pytest.mark.parametrize("flag", ["--ro", "--rw", "--cow"])
def test_secrets_are_empty_unless_named(hutch, flag):
    project = fill(hutch, SECRETS + OPEN)
    before = sorted(project.rglob("*"))
    script = read(SECRETS + OPEN)
    assert hutch.sh(script, flag, ".", cwd=project).out.split() == [*OPEN]
    named = hutch.sh(script, flag, ".", "--ro", ".env", "--ro", ".aws", cwd=project)
    assert named.out.split() == [".env", ".aws/credentials", *OPEN]
    assert hutch.sh("cat /app/.env", flag, ".:/app", cwd=project).out == ""
    assert sorted(project.rglob("*")) == before


@pytest.mark.parametrize("grant", ["project", "."])
def test_secrets_are_found_at_any_depth(hutch, grant):
    by_name = ["api/.env", "web/.env.local", "prod.env", "deploy/id_rsa", "infra/.aws/credentials"]
    by_name += ["infra/terraform.tfstate", "a/b/c/d/.env", "tests/.env"]
    by_contents = [
        "certs/server.pem",
        "ops/github_key",
        "ops/bastion",
        "gcp/my-service-account.json",
    ]
    test_data = ["tests/server.key", "pkg/testdata/.env", "node_modules/x/.env"]
    for name in by_name:
        hutch.write(f"project/{name}", f"{SECRET}\n")
    for name in by_contents + test_data:
        hutch.write(f"project/{name}", KEY)
    script = f"cd {hutch.folder}/project; grep -rl {SECRET} . | cut -c3-"
    assert sorted(hutch.sh(script, "--ro", grant).out.split()) == sorted(test_data)
    assert len(hutch.outside("sh", "-c", script).out.split()) == 15


def test_certificate_and_public_key_stay_open(hutch):
    project = fill(hutch, ["certs/ca.pem", "deploy/id_rsa.pub", "keys.json", "Makefile"])
    result = hutch.sh("cat certs/* deploy/* keys.json Makefile | wc -l", "--ro", ".", cwd=project)
    assert (result.out, result.messages("masked")) == ("4", [])


def test_masked_state_is_no_empty_state(hutch):
    project = fill(hutch, ["terraform.tfstate"])
    assert "hutch has masked" in hutch.sh("cat *.tfstate", "--ro", ".", cwd=project).out


@pytest.mark.parametrize("flag", ["--ro", "--rw"])
def test_socket_in_a_granted_folder_is_masked_where_landlock_would_let_it_be(hutch, flag):
    folder = hutch.mkdir("project/run")
    connect = "socket.socket(socket.AF_UNIX).connect('run/s')"
    options, how = ("--without", "landlock", flag, "."), {"cwd": folder.parent}
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(folder / "s"))
        server.listen()
        os.chown(folder / "s", hutch.caller.uid, hutch.caller.gid)
        assert hutch.attempt(connect, *options, **how) == "EACCES"
        assert hutch.attempt(connect, *options, "--rw", "run/s", **how) == "ok"
    if flag == "--rw":
        assert hutch.attempt("os.unlink('run/s')", *options, **how) == "ok"


def test_hide_works_inside_a_masked_folder(hutch):
    project = fill(hutch, [".aws/config", "notes", "file"])
    options = ("--rw", ".", "--hide", ".aws/config", "--hide", "notes")
    assert hutch.sh(read([".aws/config", "notes", "file"]), *options, cwd=project).out == "file"


def test_secret_cannot_be_changed_unless_named(hutch):
    project = fill(hutch, [".env"])
    hutch.sh("echo x >.env; mv .env moved; rm -f .env", "--rw", ".", cwd=project)
    assert (project / ".env").read_text() == ".env\n"
    assert hutch.sh("sed -i s/env/new/ .env", "--rw", ".", "--rw", ".env", cwd=project).code == 0
    assert (project / ".env").read_text() == ".new\n"


def test_virtual_environment_and_plain_settings_stay_open(hutch):
    project = fill(hutch, [".env/pyvenv.cfg"])
    hutch.write("project/.npmrc", "save-exact=true\n")
    script = read([".env/pyvenv.cfg", ".npmrc"])
    assert hutch.sh(script, "--ro", ".", cwd=project).out == ".env/pyvenv.cfg\nsave-exact=true"
    for login in ("//example.org/:_authToken=x", "registry=https://me:x@example.org"):
        hutch.write("project/.npmrc", f"save-exact=true\n{login}\n")
        assert hutch.sh(script, "--ro", ".", cwd=project).out == ".env/pyvenv.cfg"


def test_links_are_masked_by_what_they_lead_to(hutch):
    project = fill(hutch, ["conf/real", ".env.example"])
    links = {
        ".env": "conf/real",
        ".env.a": "/etc/passwd",
        ".env.b": "gone",
        ".env.c": ".env.c",
        ".env.d": ".env.example",
        ".ssh": ".",
    }
    for name, target in links.items():
        (project / name).symlink_to(target)
    script = "rm .env; mv conf other; " + read([*links, "conf/real", "other/real"])
    assert hutch.sh(script, "--rw", ".", cwd=project).out == ".env.example"
    assert (project / ".env").is_symlink()
    assert not hutch.run("--ro", ".", "true", cwd=project).messages("--ro .env.a")
    assert hutch.run("--ro", ".", "--ro", ".env", "cat", ".env", cwd=project).out == "conf/real"


@pytest.mark.slow
@pytest.mark.once
def test_search_that_is_cut_short_says_so_and_still_masks_the_top(hutch):
    project = fill(hutch, [".env", "z/data/file"])
    for folder in range(9):
        first = hutch.write(f"project/z/{folder}/first")
        for number in range(60_000):
            os.link(first, first.with_name(f"{number}.x"))
    result = hutch.sh(read([".env"]), "--ro", ".", cwd=project)
    assert result.out == ""
    assert result.messages("the search for secrets stopped at")
    hutch.run("--ro", ".", "--hide", "*.y", "true", cwd=project).assert_refused("globs")


def test_search_follows_no_link(hutch):
    project, elsewhere = fill(hutch, ["file"]), fill(hutch, [".env"], "elsewhere")
    (project / "out").symlink_to(elsewhere)
    (project / "loop").symlink_to(".")
    assert "mask" not in hutch.call("run", "--ro", project, "--dry-run", "true").out


def test_closing_a_folder_does_not_shake_off_its_masks(hutch):
    project = fill(hutch, [".env"])
    project.chmod(0)
    script = f"chmod 700 {project}; cat {project}/.env"
    result = hutch.sh(script, "--rw", project)
    project.chmod(0o700)
    assert result.stdout == ""
    assert result.messages("chmod u+rx") or result.messages("masked")


def test_closing_an_inner_folder_does_not_either(hutch):
    project = fill(hutch, ["api/odd.env"])
    assert hutch.sh("chmod 0 api", "--rw", ".", cwd=project).code == 0
    result = hutch.sh("chmod 700 api; cat api/odd.env", "--rw", ".", cwd=project)
    (project / "api").chmod(0o700)
    assert result.stdout == ""


@pytest.mark.parametrize("move", ["mv api node_modules", "mv api fixtures", "mv .aws aws"])
def test_moving_a_folder_does_not_take_a_secret_out_of_the_search(hutch, move):
    for name in ("api/.env", ".aws/config"):
        project = hutch.write(f"project/{name}", SECRET).parent.parent
    assert hutch.sh(move, "--rw", ".", cwd=project).messages("back from")
    assert hutch.sh(f"grep -r {SECRET} .; true", "--rw", ".", cwd=project).out == ""
    assert hutch.outside("cat", "api/.env", ".aws/config", cwd=project).out == SECRET * 2


def test_no_secret_leaves_the_search_however_many_folders_have_one(hutch):
    for number in range(140):
        project = hutch.write(f"project/{number}/api/.env", SECRET).parents[2]
    script = """import os
os.mkdir('node_modules')
for n in range(140):
    for folder in (f'{n}/api', f'{n}'):
        try: os.rename(folder, 'node_modules/' + folder.replace('/', '-'))
        except OSError: pass"""
    assert hutch.python(script, "--rw", ".", cwd=project).messages("back from")
    assert len(list(project.glob("*/api/.env"))) == 140
    assert not list(project.glob("node_modules/**/.env"))


def test_folder_with_a_secret_can_be_renamed(hutch):
    project = fill(hutch, ["api/.env", "api/main.py"])
    script = "import os; os.rename('api/main.py', 'main.py'); os.rename('api', 'server')"
    assert not hutch.python(script, "--rw", ".", cwd=project).messages("back from")
    assert (project / "server/.env").read_text() == "api/.env\n"


def test_home_folder_keeps_its_keys(hutch):
    names = (*IN_HOME, ".ssh/known_hosts", ".config/editor")
    home = fill(hutch, names, "people/me")
    how = {"env": {"HOME": str(home)}}
    for folder in (home, home.parent):
        assert hutch.sh(read(names, home), "--ro", folder, **how).out == ".config/editor"
    assert hutch.sh(read(names, home), "--ro", home / ".config", **how).out == ".config/editor"
    part = hutch.sh(read(names, home), "--ro", home, "--ro", home / ".ssh/known_hosts", **how)
    assert part.out.split() == [".ssh/known_hosts", ".config/editor"]
    assert hutch.attempt("os.rename('.config', 'x')", "--rw", ".", cwd=home, **how) == "EBUSY"
    assert ".bash_history" in hutch.sh(read(names, home), "--ro", home).out


def test_state_folder_is_in_no_grant(hutch):
    names = ["hutch/workspaces/one/file", "other/file"]
    state = fill(hutch, names, "data/state")
    how = {"env": {"XDG_STATE_HOME": str(state)}}
    assert hutch.sh(read(names, state), "--rw", "data", **how).out == "other/file"
    assert hutch.sh(read(names, state), "--rw", "data").out.split() == names
    hutch.run("--ro", state / "hutch/workspaces", "true", **how).assert_refused("own state")


@pytest.mark.guest
@pytest.mark.parametrize("flag", ["--ro", "--rw"])
def test_later_grant_is_guarded_and_can_be_revoked(hutch, repository, flag):
    fill(hutch, [".ssh/id"])
    script = read([".env", ".ssh/id", "file"], repository)
    with started(hutch) as box:
        assert hutch.call("grant", box.id, flag, repository).out == ""
        assert box.sh(script).out == "file"
        changed = box.sh(writable([".git/config", ".git/hooks/new", ".git/HEAD"], repository))
        assert changed.out == (".git/HEAD" if flag == "--rw" else "")
        secret = repository / ".env"
        hutch.call("grant", box.id, flag, secret).assert_refused("grant this path first")
        assert hutch.call("revoke", box.id, "--path", repository).code == 0
        assert box.sh(script).out == ""
        assert str(repository) not in box.sh("cat /proc/self/mountinfo").out
        for path in (secret, repository):
            assert hutch.call("grant", box.id, flag, path).code == 0
        assert box.sh(script).out.split() == [".env", "file"]


def test_no_later_change_bares_a_secret(hutch):
    inner = fill(hutch, [".env", "file"], "outer/inner")
    with started(hutch, "--ro", inner) as box:
        assert hutch.call("grant", box.id, "--ro", inner.parent).code == 0
        assert box.sh(read([".env", "file"], inner)).out == "file"
    with started(hutch, "--ro", inner.parent, "--rw", inner) as box:
        hutch.call("revoke", box.id, "--path", inner).assert_refused("lies in the grant of")


def test_without_namespaces_a_secret_is_refused_until_named(hutch, repository):
    options = ("--without", "namespaces", "--rw", ".")
    hutch.run(*options, "true", cwd=repository).assert_refused(f"--rw {repository}/.env")
    result = hutch.run(*options, "--rw", ".env", "cat", ".env", cwd=repository)
    assert result.out == ".env"
    assert result.messages("hooks and config stay writable")


@pytest.mark.once
def test_plan_gives_each_reason_and_a_run_names_its_masks(hutch, repository):
    hutch.write("project/.env.\x1b[2J", "x")
    plan = hutch.call("run", "--rw", ".", "--dry-run", "true", cwd=repository).out
    assert f"mask {repository}/.env (an environment file)" in plan
    assert f"make {repository}/.git/hooks read-only (git's hooks)" in plan
    assert "\x1b" not in plan
    (line,) = hutch.run("--ro", ".", "true", cwd=repository).messages("masked .env, ")
    assert line.endswith("add --ro .env")
    assert "\x1b" not in line


def test_secret_whose_place_is_taken_comes_back_under_a_masked_name(hutch):
    project = hutch.write("project/api/id_rsa", SECRET).parent.parent
    script = "mv api fixtures; mkdir api; echo mine >api/id_rsa"
    assert hutch.sh(script, "--rw", ".", cwd=project).code == 0
    assert hutch.sh(f"grep -r {SECRET} .; true", "--rw", ".", cwd=project).out == ""
    assert hutch.outside("grep", "-rh", SECRET, "api", cwd=project).out == SECRET
