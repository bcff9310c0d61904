"""A command runs from the installation that the caller's shell would use, and sees only that.

Each test's folder is the caller's home. Managers' layouts are built there around real programs.
"""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest

from harness import PYTHON

STDLIB = Path("/usr/lib") / Path(PYTHON).resolve().name
SECRET = "the-private-words"
WHERE = "import sys, mine; print(sys.prefix, sys.base_prefix)"


def on_path(*folders, **variables):
    return {"PATH": ":".join([*map(str, folders), "/usr/bin", "/bin"]), **variables}


def link(hutch, name, target):
    path = hutch.folder / name
    hutch.mkdir(path.parent)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
    return path


def script(hutch, name, body):
    return hutch.write(name, f"#!/bin/sh\n{body}\n", 0o755)


def install_python(hutch, name):
    """A working Python with a prefix of its own, and a module `mine`."""
    program = hutch.write(f"{name}/bin/{STDLIB.name}", Path(PYTHON).read_bytes(), 0o755)
    for alias in ("python", "python3"):
        link(hutch, program.with_name(alias), STDLIB.name)
    library = hutch.mkdir(f"{name}/lib/{STDLIB.name}")
    for entry in STDLIB.iterdir():
        if entry.name not in ("os.py", "__pycache__"):
            (library / entry.name).symlink_to(entry)
    hutch.write(library / "os.py", (STDLIB / "os.py").read_bytes())
    hutch.write(library / "mine.py")
    return hutch.folder / name


def make_venv(hutch, name, *options, python=PYTHON):
    assert hutch.outside(python, "-m", "venv", "--without-pip", *options, name).out == ""
    hutch.write(f"{name}/lib/{STDLIB.name}/site-packages/mine.py")
    return hutch.folder / name


def readable(hutch, files, *options, **how):
    """Which of the files a sandbox can read."""
    loop = 'for file; do if [ -r "$file" ]; then echo "$file"; fi; done'
    found = hutch.run(*options, "/bin/sh", "-c", loop, "sh", *files, **how).out
    return [Path(line) for line in found.splitlines()]


@pytest.fixture
def pyenv(hutch):
    for version in ("3.1.9", "3.1.10", "3.2.0"):
        install_python(hutch, f".pyenv/versions/{version}")
    script(hutch, ".pyenv/shims/python3", 'export PYENV_ROOT="$HOME/.pyenv"; exit 99')
    hutch.write(".pyenv/version", "3.2.0\n")
    return hutch.folder / ".pyenv"


def test_an_active_venv_runs_with_its_packages(hutch):
    venv = make_venv(hutch, "project/.venv")
    assert hutch.run("python3", "-c", WHERE, env=on_path(venv / "bin")).out == f"{venv} /usr"
    assert hutch.run("python3", "-c", WHERE).code == 1


@pytest.mark.parametrize("options", [(), ("--copies",)])
def test_a_venv_brings_its_base(hutch, options):
    base = install_python(hutch, ".pyenv/versions/3.1.0")
    venv = make_venv(hutch, ".venv", *options, python=base / "bin/python")
    for grant in ((), ("--rw", venv)):
        assert hutch.run(*grant, venv / "bin/python", "-c", WHERE).out == f"{venv} {base}"
    assert hutch.run(".venv/bin/python", "-c", WHERE).out == f"{venv} {base}"


def test_a_uv_venv_on_a_managed_python_runs(hutch):
    uv = Path(sysconfig.get_path("scripts")) / "uv"
    if not uv.exists():
        pytest.skip("needs uv")
    uv = hutch.write("uv", uv.read_bytes(), 0o755)
    base = install_python(hutch, ".local/share/uv/python/cpython-3.1.2-linux")
    series = link(hutch, base.with_name("cpython-3.1-linux"), base)
    assert hutch.outside(uv, "venv", "-q", "--offline", "-p", series / "bin/python").out == ""
    assert hutch.run(".venv/bin/python", "-c", WHERE).out == (
        hutch.outside(".venv/bin/python", "-c", WHERE).out
    )
    uv.unlink()


def test_a_toolchain_is_read_only_unless_it_is_granted(hutch):
    venv = make_venv(hutch, "project/.venv")
    write, new = f"open('{venv}/lib/new', 'w')", venv / "lib/new"
    assert hutch.attempt(write, "--toolchain", venv / "bin/python") == "EROFS"
    assert not new.exists()
    assert hutch.attempt(write, "--toolchain", venv / "bin/python", "--rw", "project") == "ok"
    assert new.exists()


def test_a_project_at_another_place_still_finds_its_base(hutch):
    base = install_python(hutch, "pythons/3.1.0")
    make_venv(hutch, "project/.venv", python=base / "bin/python")
    options = ("--rw", "project:/work", "--cwd", "/work")
    assert hutch.run(*options, ".venv/bin/python", "-c", WHERE).out == f"/work/.venv {base}"


def test_a_script_gets_the_interpreter_that_it_names(hutch):
    venv = make_venv(hutch, "venv")
    exact = hutch.write("project/exact", f"#!{venv}/bin/python\n{WHERE}", 0o755)
    by_name = hutch.write("project/by-name", f"#!/usr/bin/env python3\n{WHERE}", 0o755)
    assert hutch.run("--ro", "project", exact).out == f"{venv} /usr"
    assert hutch.run("--ro", "project", by_name, env=on_path(venv / "bin")).out == f"{venv} /usr"


def test_a_linked_tool_runs_from_its_venv(hutch):
    venv = make_venv(hutch, ".local/share/pipx/venvs/tool")
    tool = hutch.write(venv / "bin/tool", f"#!{venv}/bin/python\n{WHERE}", 0o755)
    entry = link(hutch, ".local/bin/tool", tool)
    assert hutch.run("tool", env=on_path(entry.parent)).out == f"{venv} /usr"


def test_pyenv_picks_the_version_without_running_the_shim(hutch, pyenv):
    def version(**variables):
        env = on_path(pyenv / "shims", **variables)
        code = "import sys; print(sys.prefix)"
        return Path(hutch.run("python3", "-c", code, env=env, cwd=hutch.mkdir("a/b")).out).name

    assert version() == "3.2.0"
    hutch.write("a/.python-version", "# the series\n3.1\n")
    assert version() == "3.1.10"
    assert version(PYENV_VERSION="3.1.9") == "3.1.9"
    assert version(PYENV_VERSION="system") == "usr"


@pytest.mark.parametrize("version", ["3.9", "../../.ssh", SECRET])
def test_a_missing_version_is_an_error(hutch, pyenv, version):
    hutch.mkdir(".ssh")
    file = hutch.write(".python-version", version)
    result = hutch.run("python3", "-V", env=on_path(pyenv / "shims"))
    result.assert_refused(file, pyenv / "versions")
    assert SECRET not in result.stderr


def test_the_option_serves_a_shell_and_a_config_file(hutch, pyenv):
    env, expected = on_path(pyenv / "shims"), f"{pyenv}/versions/3.2.0/bin/python3"
    assert hutch.sh("command -v python3", "--toolchain", "python3", env=env).out == expected
    config = hutch.write("conf/box.toml", 'toolchain = ["../.pyenv/shims/python3"]')
    assert hutch.sh("command -v python3", "--config", config).out == expected
    hutch.sh("true", "--toolchain", "no-such-tool").assert_refused("--toolchain no-such-tool")


def test_dry_run_says_what_is_exposed_and_why(hutch, pyenv):
    plan = hutch.call("run", "--dry-run", "python3", env=on_path(pyenv / "shims")).out
    prefix = pyenv / "versions/3.2.0"
    assert f"{prefix}/lib: part of the Python at {prefix}, for python3" in plan
    assert "Toolchains" not in hutch.call("run", "--dry-run", "python3").out


def test_user_packages_follow_an_interpreter_but_not_a_venv(hutch):
    package = hutch.write(f".local/lib/{STDLIB.name}/site-packages/own.py", "print('own')")
    assert hutch.run("--toolchain", PYTHON, PYTHON, "-c", "import own").out == "own"
    assert readable(hutch, [package], "--toolchain", make_venv(hutch, "v") / "bin/python") == []


def test_conda_shows_one_environment_and_no_settings(hutch):
    prefix = install_python(hutch, "miniforge")
    data = hutch.write("miniforge/share/data")
    private = [".condarc", "conda-meta/history", "envs/other/file", "etc/conda/activate.d/key.sh"]
    files = [data, *(hutch.write(prefix / name) for name in private)]
    assert hutch.run(prefix / "bin/python", "-c", WHERE).out == f"{prefix} {prefix}"
    assert readable(hutch, files, "--toolchain", "python", env=on_path(prefix / "bin")) == [data]


@pytest.mark.parametrize(
    ("prefix", "way"),
    [
        (".nvm/versions/node/v20.1.0", "path"),
        (".local/share/fnm/node-versions/v20.1.0/installation", "link"),
        (".local/share/mise/installs/node/20.1.0", "link"),
        (".asdf/installs/nodejs/20.1.0", "shim"),
    ],
)
def test_node_comes_from_a_version_manager(hutch, prefix, way):
    system_node = shutil.which("node", path="/usr/local/bin:/usr/bin") or pytest.skip("needs node")
    node = hutch.write(f"{prefix}/bin/node", Path(system_node).read_bytes(), 0o755)
    hutch.write(f"{prefix}/include/node/node_api.h")
    token = hutch.write(".npmrc", SECRET)
    code = f"console.log(process.execPath, require('fs').existsSync('{token}'))"
    hutch.write(f"{prefix}/lib/node_modules/tool/cli.js", f"#!/usr/bin/env node\n{code}", 0o755)
    link(hutch, f"{prefix}/bin/tool", "../lib/node_modules/tool/cli.js")
    folder = node.parent
    if way == "link":
        folder = link(hutch, "shell/current", hutch.folder / prefix) / "bin"
    if way == "shim":
        hutch.write(".tool-versions", "nodejs 20.1.0 # pinned\n")
        for name in ("node", "tool"):
            folder = script(hutch, f".asdf/shims/{name}", "# asdf-plugin: nodejs 20.1.0").parent
    assert hutch.run("node", "-e", code, env=on_path(folder)).out == f"{node} false"
    assert hutch.run("tool", env=on_path(folder)).out == f"{node} false"
    assert hutch.run("--ro", token, "tool", env=on_path(folder)).out == f"{node} true"
    node.unlink()


@pytest.mark.parametrize(("manager", "target"), [("volta", "volta-shim"), ("mise", "mise")])
def test_a_shim_that_cannot_be_read_names_the_way_round(hutch, manager, target):
    shim = link(hutch, "tools/node", script(hutch, target, "exit 99"))
    hutch.run("node", env=on_path(shim.parent)).assert_refused(f"{manager} which node")


def test_rustup_picks_the_toolchain_and_keeps_its_credentials(hutch):
    for name in ("stable", "beta", "nightly", "1.2.3"):
        prefix = f".rustup/toolchains/{name}-{os.uname().machine}-unknown-linux-gnu"
        hutch.write(f"{prefix}/lib/rustlib/components")
        script(hutch, f"{prefix}/bin/cargo", f'echo {name} "$@"')
    proxy = link(hutch, ".cargo/bin/cargo", script(hutch, ".cargo/bin/rustup", "exit 99"))
    settings = hutch.write(".rustup/settings.toml", 'default_toolchain = "stable"\n')
    env, inner = on_path(proxy.parent), hutch.mkdir("project/src")
    assert hutch.run("cargo", "build", env=env, cwd=inner).out == "stable build"
    hutch.write("project/rust-toolchain.toml", '[toolchain]\nchannel = "1.2.3"\n')
    assert hutch.run("cargo", env=env, cwd=inner).out == "1.2.3"
    hutch.write(settings, f'[overrides]\n"{inner}" = "beta"\n')
    assert hutch.run("cargo", env=env, cwd=inner).out == "beta"
    env["RUSTUP_TOOLCHAIN"] = "stable"
    assert hutch.run("cargo", env=env, cwd=inner).out == "stable"
    assert hutch.run("cargo", "+nightly", "test", env=env).out == "nightly test"
    hutch.run("cargo", "+1.0", env=env).assert_refused("toolchains")

    names = ("registry/cache/own-1/a.crate", "credentials.toml", "config.toml")
    _, *private = (hutch.write(f".cargo/{name}") for name in names)
    at_home = Path("/home/user/.cargo/registry/cache/own-1/a.crate")
    assert readable(hutch, [at_home, *private], "--toolchain", "cargo", env=env) == [at_home]


def test_a_plain_prefix_on_path_brings_its_code_only(hutch):
    tool = script(hutch, "apps/x/bin/tool", 'cat "${0%/*}/../share/greeting"')
    files = [hutch.write("apps/x/share/greeting", "hello"), hutch.write("apps/x/etc/key")]
    assert hutch.run("tool", env=on_path(tool.parent)).out == "hello"
    assert readable(hutch, files, "--toolchain", tool) == files[:1]


@pytest.mark.parametrize("prefix", [".", ".local"])
def test_a_program_in_a_personal_folder_comes_alone(hutch, prefix):
    tool = script(hutch, f"{prefix}/bin/tool", "echo ran")
    private = [hutch.write(f"{prefix}/{part}/key") for part in ("bin", "lib", "share")]
    assert hutch.run("tool", env=on_path(tool.parent)).out == "ran"
    assert readable(hutch, [tool, *private], "--toolchain", tool) == [tool]


@pytest.mark.parametrize("folder", [".ssh", ".", ".local", "apps"])
@pytest.mark.parametrize("plant", ["home", "python", "tool", "bin", "lib", "venv", "shebang"])
def test_what_a_sandbox_planted_exposes_nothing_private(hutch, folder, plant):
    target = hutch.folder / folder
    if folder != ".ssh":
        install_python(hutch, folder)
    names = ("key", "bin/tool", "lib/key", "share/key", "include/key")
    private = [script(hutch, target / name, f"echo {SECRET}") for name in names]
    venv = make_venv(hutch, "project/.venv")
    tool = script(hutch, venv / "bin/tool", "true")
    if plant == "home":
        hutch.write(venv / "pyvenv.cfg", f"home = {target}/bin\nhome = {target}\n")
    elif plant == "python":
        link(hutch, venv / "bin/python", target / "bin/python")
    elif plant == "tool":
        link(hutch, tool, target / "bin/tool")
    elif plant == "shebang":
        hutch.write(tool, f"#!{target}/bin/tool\n", 0o755)
    else:
        replaced = venv if plant == "venv" else venv / plant
        shutil.rmtree(replaced)
        link(hutch, replaced, target if plant == "venv" else target / plant)

    env = on_path(venv / "bin")
    assert readable(hutch, private, "--ro", target, "--toolchain", "tool", env=env) == private
    for grant in ((), ("--rw", "project")):
        options = (*grant, "--toolchain", "tool")
        if plant in ("home", "python", "lib"):
            assert readable(hutch, private, *options, env=env) == []
        else:
            result = hutch.sh("echo ran", *options, env=env)
            assert (result.code, result.stdout) == (127, "")
            assert result.messages("no part of an installation")


def test_planted_pipes_and_loops_do_not_hang_the_launch(hutch):
    venv = make_venv(hutch, "venv")
    (venv / "pyvenv.cfg").unlink()
    os.mkfifo(venv / "pyvenv.cfg")
    link(hutch, venv / "bin/python", "python")
    assert hutch.run(script(hutch, venv / "bin/tool", "echo ran")).out == "ran"
    assert hutch.run(hutch.write(venv / "bin/me", f"#!{venv}/bin/me\n", 0o755)).code == 126


def test_a_failure_names_the_option_for_a_hidden_argument(hutch):
    file = hutch.write("my data.txt", "rows")
    for argument in (file, file.name):
        (hint,) = hutch.run("cat", argument).messages("not in the sandbox")
        options = hint.split(", add ")[1]
        assert hutch.outside("sh", "-c", f'hutch run {options} cat "$0"', argument).out == "rows"
    assert hutch.run("sort", f"--files0-from={file}").messages("--ro")


def test_a_granted_argument_in_another_folder_names_cwd(hutch):
    hutch.write("data/file", "rows")
    assert hutch.run("--ro", "data", "cat", "data/file").messages(f"add --cwd {hutch.folder}")
    assert hutch.run("--ro", "data", "--cwd", hutch.folder, "cat", "data/file").out == "rows"


def test_a_moved_grant_keeps_its_own_links(hutch):
    script(hutch, "project/real/tool", "echo ran")
    link(hutch, "project/tools", "real")
    assert hutch.run("--ro", "project:/work", "/work/tools/tool").out == "ran"


@pytest.mark.ordinary
def test_toolchains_work_without_namespaces(hutch, pyenv):
    hutch.write(f".local/lib/{STDLIB.name}/site-packages/own.py")
    code = "import own, sys; print(sys.prefix)"
    result = hutch.run(
        "--without", "namespaces", "python3", "-c", code, env=on_path(pyenv / "shims")
    )
    assert result.out == f"{pyenv}/versions/3.2.0"


def test_there_is_no_hint_without_a_hidden_argument(hutch):
    file = hutch.write("project/file")
    planted = link(hutch, "project/planted", hutch.write(".ssh/key"))
    for command in (
        ("true", file),
        ("false", "missing", "/usr/bin/env", "/tmp", "/etc/passwd", "/dev/null"),
        ("--ro", "project", "false", file, planted),
        ("--quiet", "false", file),
    ):
        assert not hutch.run(*command).messages("--ro")


GIT = ("git", "-c", "user.name=A", "-c", "user.email=a@example.org")
COMMIT = (*GIT, "commit", "-q", "--allow-empty", "-m")


@pytest.fixture
def worktree(hutch):
    main = hutch.mkdir("main")
    for command in (("git", "init"), (*COMMIT, "first"), ("git", "worktree", "add", "../side")):
        assert hutch.outside(*command, cwd=main).code == 0
    return hutch.folder / "side"


def test_a_git_worktree_names_the_folder_to_grant(hutch, worktree):
    repository = hutch.folder / "main/.git"
    assert hutch.run("--rw", ".", "git", "status", cwd=worktree).messages(f"--rw {repository} ")
    assert hutch.run("--rw", ".", "--rw", repository, *COMMIT, "next", cwd=worktree).out == ""
    assert hutch.outside("git", "log", "-1", "--format=%s", cwd=worktree).out == "next"


@pytest.mark.parametrize("target", [".ssh", "main/.git/worktrees/side"])
def test_a_planted_git_file_is_neither_followed_nor_recommended(hutch, worktree, target):
    key = hutch.write(f"{target}/key")
    project = hutch.write("project/.git", f"gitdir: {key.parent}\n").parent
    result = hutch.run("--rw", ".", "git", "status", cwd=project)
    assert (result.code, result.messages("--rw")) == (128, [])
    assert readable(hutch, [key], "--rw", ".", "--toolchain", "git", cwd=project) == []
    assert readable(hutch, [key], "--ro", key.parent, cwd=project) == [key]
