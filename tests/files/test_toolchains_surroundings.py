"""With a folder granted, any command has the toolchains of the project and of the caller's shell.

Each test's folder is the caller's home, and `project` in it is what they grant.
"""

import json
import os
import shutil
import sysconfig
import uuid
from pathlib import Path

import pytest

from harness import PYTHON
from sdk import run_script
from test_toolchains import (
    SECRET,
    STDLIB,
    WHERE,
    install_python,
    link,
    make_venv,
    on_path,
    readable,
    script,
)

PROGRAM = Path("/usr/bin/echo").read_bytes()
RUST = f".rustup/toolchains/stable-{os.uname().machine}-unknown-linux-gnu"


def both(hutch, line, env=None):
    """What a shell prints in the project, which must be the same outside and inside."""
    how = {"cwd": hutch.mkdir("project"), "env": env or {}}
    outside, inside = hutch.outside("sh", "-c", line, **how), hutch.sh(line, "--rw", ".", **how)
    assert (inside.out, inside.messages()) == (outside.out, [])
    return inside.out


def install_node(hutch, prefix):
    hutch.write(f"{prefix}/include/node/node_api.h")
    return script(hutch, f"{prefix}/bin/node", f"echo {Path(prefix).name}").parent


def install_rust(hutch):
    hutch.write(f"{RUST}/lib/rustlib/components")
    script(hutch, f"{RUST}/bin/cargo", "echo stable")
    hutch.write(".rustup/settings.toml", 'default_toolchain = "stable"\n')
    rustup = script(hutch, ".cargo/bin/rustup", f'exec "$HOME/{RUST}/bin/cargo"')
    return link(hutch, ".cargo/bin/cargo", rustup).parent


@pytest.fixture
def uv(hutch):
    """uv where its installer puts it, with one Python of its own. Gives the caller's variables."""
    program = Path(sysconfig.get_path("scripts")) / "uv"
    if not program.exists():
        pytest.skip("needs uv")
    program = hutch.write(".local/bin/uv", program.read_bytes(), 0o755)
    yield on_path(program.parent)
    program.unlink()


def uv_project(hutch, name):
    hutch.write(f"{name}/pyproject.toml", '[project]\nname = "p"\nversion = "1"\n')
    return hutch.folder / name


@pytest.mark.parametrize("place", [".", "packages/api"])
def test_uv_run_keeps_the_hosts_venv(hutch, uv, place):
    base = install_python(hutch, "pythons/3.1.0")
    folder = uv_project(hutch, f"project/{place}")
    made = hutch.outside("uv", "sync", "--offline", "-p", base / "bin/python", cwd=folder, env=uv)
    assert made.code == 0, made
    mine = hutch.write(folder / f".venv/lib/{STDLIB.name}/site-packages/kept.py")
    line = f"cd {place} && uv run --offline python -c '{WHERE}, __import__(\"kept\")'"
    assert both(hutch, line, uv) == f"{folder}/.venv {base}"
    command = ("uv", "run", "--offline", "python", "-c", WHERE)
    assert hutch.run("--rw", ".", *command, cwd=folder, env=uv).out == f"{folder}/.venv {base}"
    assert mine.exists()


def test_uv_cannot_replace_a_venv_whose_python_stays_out(hutch, uv):
    folder = uv_project(hutch, "project")
    assert hutch.outside("uv", "venv", "--offline", "../other", cwd=folder, env=uv).code == 0
    (folder / ".venv").symlink_to("../other")
    line = "uv sync --offline; uv venv --offline --clear; rm .venv"
    assert hutch.sh(line, "--rw", ".", cwd=folder, env=uv).messages("left out a toolchain")
    assert (folder / ".venv").is_symlink()
    assert hutch.outside("rm", ".venv", cwd=folder).code == 0


def test_a_venv_that_uv_makes_inside_works_outside(hutch, uv):
    version = hutch.outside(PYTHON, "-V").out.split()[1]
    name = f"cpython-{version}-linux-{os.uname().machine}-gnu"
    base = install_python(hutch, f".local/share/uv/python/{name}")
    for mark in (".lock", ".gitignore"):
        hutch.write(base.with_name(mark))
    token = hutch.write(".local/share/uv/credentials/credentials.toml", SECRET)
    folder = uv_project(hutch, "project")
    assert hutch.sh("uv sync --offline", "--rw", ".", cwd=folder, env=uv).code == 0
    assert both(hutch, f".venv/bin/python -c '{WHERE}'", uv) == f"{folder}/.venv {base}"
    assert readable(hutch, [token], "--rw", "project", env=uv) == []


@pytest.mark.parametrize("place", ["project/.venv", ".virtualenvs/work"])
def test_a_shell_has_the_active_venv(hutch, place):
    base = install_python(hutch, ".pyenv/versions/3.1.0")
    venv = make_venv(hutch, place, python=base / "bin/python")
    hutch.write(venv / "bin/pytest", f"#!{venv}/bin/python\n{WHERE}", 0o755)
    env, line = on_path(venv / "bin", VIRTUAL_ENV=str(venv)), "pytest && echo $VIRTUAL_ENV"
    assert both(hutch, line, env) == f"{venv} {base}\n{venv}"
    assert hutch.sh(line, env=env).out == f"{venv} {base}\n{venv}"
    assert hutch.sh(line, "--rw", "project", "--env", "PATH=/usr/bin", env=env).code == 127


def test_exec_and_the_sdk_have_them_too(hutch):
    env, name = on_path(install_node(hutch, ".nvm/versions/node/v20.1.0")), uuid.uuid4().hex
    hutch.mkdir("project")
    assert hutch.call("start", "--name", name, "--rw", "project", env=env).code == 0
    try:
        assert hutch.call("exec", name, "node").out == "v20.1.0"
    finally:
        hutch.call("stop", name)
    code = f"""
        import os
        os.environ["PATH"] = "{env["PATH"]}:" + os.environ["PATH"]
        with Sandbox(rw="project") as box:
            print(box.run("node").stdout)
    """
    assert run_script(hutch, code).out == "v20.1.0"


def test_a_launch_without_a_folder_looks_for_nothing(hutch):
    venv = make_venv(hutch, "venv")
    env = on_path(venv / "bin", install_rust(hutch), VIRTUAL_ENV=str(venv))
    assert "Toolchains" not in hutch.call("run", "--dry-run", "true", env=env).out
    assert RUST not in hutch.call("run", "--dry-run", "sh", env=env).out
    hutch.mkdir("project")
    assert RUST in hutch.call("run", "--dry-run", "--ro", "project", "true", env=env).out


def test_the_managers_on_the_path_come_in_its_order(hutch):
    hutch.write(".pyenv/version", "3.2.0\n")
    python = install_python(hutch, ".pyenv/versions/3.2.0") / "bin/python3"
    shims = script(hutch, ".pyenv/shims/python3", f'PYENV_ROOT= exec {python} "$@"').parent
    new, old = (install_node(hutch, f".nvm/versions/node/v{it}.1.0") for it in (22, 20))
    late = install_node(hutch, "late/1.0")
    script(hutch, late / "uname", "echo shadowed")
    script(hutch, late / "only-here", "echo last")
    env = on_path(shims, new, old, install_rust(hutch))
    env["PATH"] += f":{late}"
    found = both(hutch, f"python3 -c '{WHERE}'; node; cargo; uname; only-here", env)
    assert found.split()[1:] == [str(python.parents[1]), "v22.1.0", "stable", "Linux", "last"]
    named = hutch.sh("command -v python3", "--rw", "project", "--toolchain", PYTHON, env=env)
    assert named.out == PYTHON
    agent = script(hutch, old / "agent", "node")
    assert hutch.run("--rw", "project", agent.name, env=env).out == "v22.1.0"


@pytest.mark.parametrize("manager", ["asdf", "mise", "volta"])
def test_a_managers_shims_give_the_projects_version(hutch, manager):
    store = {
        "asdf": ".asdf/installs/nodejs",
        "mise": ".local/share/mise/installs/node",
        "volta": ".volta/tools/image/node",
    }[manager]
    for version in ("20.1.0", "22.1.0"):
        install_node(hutch, f"{store}/{version}")
    if manager == "asdf":
        shim = script(hutch, ".asdf/shims/node", "# asdf-plugin: nodejs 20.1.0")
        hutch.write(".tool-versions", "nodejs 22.1.0\n")
        pin = (".tool-versions", "nodejs 20.1.0\n")
    elif manager == "mise":
        shim = link(hutch, ".local/share/mise/shims/node", script(hutch, "mise", "exit 99"))
        link(hutch, f"{store}/latest", "22.1.0")
        hutch.write(".config/mise/config.toml", '[tools]\nnode = ["latest"]\n')
        pin = ("mise.toml", '[tools]\nnode = { version = "20" }\n')
    else:
        shim = link(hutch, ".volta/bin/node", script(hutch, ".volta/bin/volta-shim", "exit 99"))
        hutch.write(".volta/tools/user/platform.json", json.dumps({"node": {"runtime": "22.1.0"}}))
        pin = ("package.json", json.dumps({"volta": {"node": "20.1.0"}}))
    how = {"cwd": hutch.mkdir("project"), "env": on_path(shim.parent)}
    assert hutch.sh("node", "--rw", ".", **how).out == "22.1.0"
    file = hutch.write(f"project/{pin[0]}", pin[1])
    assert hutch.sh("node", "--rw", ".", **how).out == hutch.run("node", **how).out == "20.1.0"
    assert hutch.sh("node", "--rw", "project", "--cwd", "project", env=how["env"]).out == "20.1.0"
    hutch.write(file, pin[1].replace("20", "../../../../.ssh"))
    hutch.mkdir(".ssh")
    result = hutch.sh("echo ran", "--rw", ".", **how)
    assert (result.out, len(result.messages(f"{file} names a version"))) == ("ran", 1)


def test_go_runs_from_a_conda_environment(hutch):
    hutch.write("env/conda-meta/history")
    hutch.write("env/go/src/runtime/runtime.go", "package runtime")
    go = script(hutch, "env/go/bin/go", f"cat {hutch.folder}/env/go/src/runtime/runtime.go")
    prefix = link(hutch, "env/bin/go", "../go/bin/go").parents[1]
    env = on_path(prefix / "bin", CONDA_PREFIX=str(prefix))
    assert both(hutch, "go; echo $CONDA_PREFIX", env) == f"package runtime{prefix}"
    assert hutch.run("go", env=env).out == hutch.run(go).out == "package runtime"


def test_a_personal_folder_lends_only_its_build_tools(hutch):
    tool = hutch.write(".local/bin/pnpm", PROGRAM, 0o755)
    venv = make_venv(hutch, ".local/share/pipx/venvs/poetry")
    poetry = hutch.write(venv / "bin/poetry", f"#!{venv}/bin/python\n{WHERE}", 0o755)
    link(hutch, ".local/bin/poetry", poetry)
    private = [
        script(hutch, ".local/bin/npm", f"TOKEN={SECRET}"),
        hutch.write(".local/bin/deploy", PROGRAM, 0o755),
        script(hutch, "dotfiles/bin/backup", SECRET),
        hutch.write("dotfiles/lib/key"),
        hutch.write(".cargo/credentials.toml"),
        hutch.write(".cargo/registry/cache/crates.example.org-1/own.crate"),
    ]
    env = on_path(tool.parent, hutch.folder / "dotfiles/bin", install_rust(hutch))
    found = both(hutch, "pnpm ran; poetry; command -v python3", env)
    assert found.split() == ["ran", str(venv), "/usr", PYTHON]
    assert readable(hutch, private, "--rw", "project", env=env) == []
    assert hutch.outside("cat", *private).code == 0


def test_a_program_that_stays_out_names_the_option(hutch):
    env = on_path(script(hutch, "bin/deploy", "echo ran").parent, install_rust(hutch))
    options = ("--rw", hutch.mkdir("project"))
    (hint,) = hutch.sh("cargo >&2 && deploy", *options, env=env).messages()
    assert hutch.sh("deploy", *options, *hint.split(", add ")[1].split(), env=env).out == "ran"
    assert hutch.sh("cargo; no-such-program", *options, env=env).messages() == []


def test_cargo_can_download_from_a_registry_that_it_may_reach(hutch):
    env, cache = on_path(install_rust(hutch)), ".cargo/registry/cache"
    hutch.write(f"{cache}/index.crates.io-1/old.crate")
    hutch.mkdir("project")
    line = f"mkdir -p ~/{cache}/other-1 && cd ~/{cache} && mkdir -p index.crates.io-1 && "
    line += "{ true >index.crates.io-1/new.crate; ls index.crates.io-1/; }"
    assert hutch.sh(line, "--rw", "project", env=env).out == "old.crate"
    assert hutch.sh(line, "--rw", "project", "--allow-net", "*.crates.io", env=env).out == (
        "new.crate"
    )


@pytest.mark.parametrize("is_active", [False, True])
@pytest.mark.parametrize("victim", [".ssh", "other/.venv"])
@pytest.mark.parametrize("plant", ["venv", "python", "home", "shebang", "rust", "volta"])
def test_what_a_sandbox_planted_in_the_project_exposes_nothing(hutch, plant, victim, is_active):
    target, venv = hutch.folder / victim, hutch.folder / "project/.venv"
    for folder in (venv, target):
        private = [script(hutch, folder / name, SECRET) for name in ("bin/python", "lib/key")]
        hutch.write(folder / ("pyvenv.cfg" if folder.name == ".venv" else "config"))
    if plant == "venv":
        shutil.rmtree(venv)
        link(hutch, venv, target)
    elif plant == "python":
        link(hutch, venv / "bin/python", private[0])
    elif plant == "home":
        hutch.write(venv / "pyvenv.cfg", f"home = {target}/bin\n")
    elif plant == "shebang":
        hutch.write(venv / "bin/python", f"#!{private[0]}\n", 0o755)
    elif plant == "rust":
        link(hutch, "project/rust/bin/cargo", private[0])
        hutch.write("project/rust-toolchain.toml", f'[toolchain]\npath = "{venv.parent}/rust"\n')
    else:
        link(hutch, venv / "bin/node", "volta-shim")
        link(hutch, venv / "tools/image/node/1", target)
        hutch.write("project/package.json", json.dumps({"volta": {"node": "1"}}))
    env = on_path(*[venv / "bin"] * is_active, install_rust(hutch))
    how = {"cwd": venv.parent, "env": env}
    assert readable(hutch, private, "--rw", ".", **how) == []
    assert readable(hutch, private, "--rw", ".", "--ro", target, **how) == private


def test_a_venv_that_is_a_link_names_the_option(hutch):
    venv = make_venv(hutch, ".virtualenvs/work")
    project, line = link(hutch, "project/.venv", venv).parent, f".venv/bin/python -c '{WHERE}'"
    assert hutch.sh(line, "--rw", ".", cwd=project).messages("--toolchain")
    named = hutch.sh(line, "--rw", ".", "--toolchain", ".venv/bin/python", cwd=project)
    assert (named.out, named.messages()) == (hutch.outside("sh", "-c", line, cwd=project).out, [])
