"""hutch as a user installs it, far from the checkout. These build the last commit, not the tree."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import outer
from harness import PYTHON

pytestmark = [pytest.mark.install, pytest.mark.once]
CHECKOUT = Path(__file__).resolve().parents[2]
# Builds share one target folder, so that dependencies are compiled once.
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", CHECKOUT / "target")).resolve() / "install"

# Four optimised builds would take longer than all other lanes, which test the optimised one.
UNOPTIMISED = {
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
}

MAIN_JOB = '''
from hutchbox import Sandbox

with Sandbox() as box:
    box.files.write("canary", "expendable")
    assert box.files.exists("canary")
    cell = box.run_python("""
import os, subprocess
print(os.environ.get("AWS_SECRET_KEY", "Key not found!"))
subprocess.run("rm -rf /*", shell=True, capture_output=True)
""")
    print(cell.stdout, cell.error, box.files.exists("/home/user/canary"))
'''


def build(*argv, cwd):
    env = {**os.environ, **UNOPTIMISED, "CARGO_TARGET_DIR": str(TARGET)}
    env.pop("PYTHONPATH", None)
    subprocess.run(argv, cwd=cwd, env=env, check=True, stdin=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def repository(public_folder):
    # Cargo can take a crate that it built from an earlier clone for fresh.
    for record in list(TARGET.glob("**/.fingerprint/hutchbox*")):
        shutil.rmtree(record)
    clone = public_folder / "repository"
    clone.mkdir()
    # One commit of its own, because cargo can't fetch from a checkout that is shallow.
    build("git", "archive", "-o", public_folder / "source.tar", "HEAD", cwd=CHECKOUT)
    build("tar", "xf", public_folder / "source.tar", cwd=clone)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init", "-q"), ("add", "-A"), ("commit", "-qm", "Snapshot")):
        build("git", *identity, *step, cwd=clone)
    return clone


def install_and_run_the_main_job(hutch, requirement):
    venv = hutch.folder.parent / "venv"
    build(PYTHON, "-m", "venv", venv, cwd=hutch.folder)
    install = (venv / "bin/pip", "install", "-q", requirement)
    if isinstance(requirement, Path):
        # With an empty PATH there is no Rust.
        subprocess.run([*install, "--no-index"], env={"PATH": ""}, check=True)
    else:
        build(*install, cwd=hutch.folder)
    assert hutch.outside(venv / "bin/hutch", "run", "echo", "42").out == "42"
    assert list(venv.glob("lib/*/site-packages/hutchbox/py.typed"))
    [entry_points] = venv.glob("lib/*/site-packages/hutchbox-*.dist-info/entry_points.txt")
    assert "hutchbox.inspect_ai" in entry_points.read_text().partition("[inspect_ai]")[2]

    canary = hutch.write("canary", "precious")
    fenced = outer.with_read_only_host(hutch)
    assert fenced.attempt_outside(f"open('{canary}', 'a')") == "ok"
    env = {"AWS_SECRET_KEY": "made-up", "PATH": "/usr/bin:/bin"}
    result = fenced.outside(venv / "bin/python", "-c", MAIN_JOB, env=env)
    assert result.out == "Key not found!\n None False"
    assert canary.read_text() == "precious"


def test_wheel_keeps_a_hostile_cell_from_the_host(hutch, repository):
    wheels = hutch.folder.parent / "wheels"
    build(repository / "packaging/wheel", wheels, cwd=hutch.folder)
    (wheel,) = wheels.iterdir()
    assert "manylinux_2_17" in wheel.name
    assert "musllinux_1_1" in wheel.name
    install_and_run_the_main_job(hutch, wheel)


@pytest.mark.sweep
def test_pip_installs_from_a_git_url(hutch, repository):
    install_and_run_the_main_job(hutch, f"git+{repository.as_uri()}")


@pytest.mark.sweep
def test_cargo_installs_from_a_git_url(hutch, repository):
    root = hutch.folder.parent / "cargo"
    source = ("--git", repository.as_uri())
    build("cargo", "install", "-q", "--locked", "--root", root, *source, cwd=hutch.folder)
    env = {"AWS_SECRET_KEY": "made-up", "PATH": f"{root}/bin:/usr/bin:/bin"}
    code = "import os; print(os.environ.get('AWS_SECRET_KEY', 'Key not found!'))"
    assert hutch.outside(root / "bin/hutch", "run", PYTHON, "-c", code, env=env).out == (
        "Key not found!"
    )
    assert hutch.outside(root / "bin/hutch", "ps", env=env).code == 0
    for program in ("hutch", "hutch-services", "hutch-relay"):
        headers = subprocess.check_output(["readelf", "-lW", root / "bin" / program], text=True)
        assert f"type is {'DYN' if program == 'hutch-relay' else 'EXEC'}" in headers
        assert "INTERP" not in headers


@pytest.mark.sweep
def test_the_packaged_crate_holds_all_that_its_build_needs(hutch, repository):
    build("cargo", "package", "-q", "--locked", "--workspace", "--no-verify", cwd=repository)
    unpacked = {}
    for crate in (TARGET / "package").glob("hutchbox-*.crate"):
        build("tar", "xf", crate, cwd=hutch.folder)
        crate.unlink()
        unpacked[crate.stem.rpartition("-")[0]] = hutch.folder / crate.stem
    source, root = unpacked.pop("hutchbox"), hutch.folder.parent / "cargo"
    # The inner crates come from their packages too, in place of a registry's copies.
    with (source / "Cargo.toml").open("a") as manifest:
        for name, folder in unpacked.items():
            manifest.write(f'\n[patch.crates-io.{name}]\npath = "{folder}"\n')
    build("cargo", "update", "-q", "--workspace", cwd=source)
    build("cargo", "install", "-q", "--locked", "--root", root, "--path", source, cwd=hutch.folder)
    assert hutch.outside(root / "bin/hutch", "run", "--env", "N=42", "printenv", "N").out == "42"


def test_no_dependency_needs_a_newer_rust_than_the_readme_names():
    argv = ["cargo", "metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"]
    packages = json.loads(subprocess.check_output(argv, cwd=CHECKOUT))["packages"]
    needs = {it["name"]: it["rust_version"] for it in packages if it["rust_version"]}
    newest = max(needs.values(), key=lambda version: [int(it) for it in version.split(".")[:2]])
    assert newest.split(".")[:2] == needs["hutchbox"].split(".")
    assert f"Rust {needs['hutchbox']} to build" in (CHECKOUT / "README.md").read_text()
