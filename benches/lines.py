"""The `hutch run` lines that the benchmark times, a test counts and the code is ordered for."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

TRUE = "/bin/true"
PROGRAMS = ("hutch", "hutch-services", "hutch-relay")
FOLDERS = 30


@dataclass(frozen=True)
class Line:
    # {project} is the repository, and {scratch} a folder beside it.
    options: str
    # The most that it should take, as a ratio to bubblewrap, as root and with every layer.
    target: float

    def argv(self, hutch: str | Path, folder: Path) -> list[str]:
        """All but the command, for a `folder` that `prepare` has filled."""
        places = {"project": folder / "project", "scratch": folder / "scratch"}
        return [str(hutch), "run", *(it.format(**places) for it in self.options.split()), "--"]


LINES = {
    "plain": Line("", 0.72),
    "--env": Line("--env A=1", 0.75),
    "real": Line(
        "--rw {project} --cwd {project} --env A=1 --memory 512M --pids 128 --cpus 1 --timeout 30s"
        " --report {scratch}/report.json",
        1.0,
    ),
    "--cow": Line("--cow {project}", 1.05),
    "--audit": Line("--audit {scratch}/audit.jsonl", 1.05),
    # No connection is made.
    "--allow-net": Line("--allow-net localhost:8000", 1.15),
}


def environment(folder: Path) -> dict[str, str]:
    """The same on every machine, as a grant also brings the toolchains that are on PATH."""
    # These lead to the user's systemd, which may be the one to hand out cgroups.
    systemd = os.environ.keys() & {"XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"}
    fixed = {"PATH": "/usr/bin:/bin", "HOME": str(folder / "home")}
    return fixed | {name: os.environ[name] for name in systemd}


def prepare(folder: Path) -> None:
    """Makes a git repository with one commit, FOLDERS folders beside .git, and an ignored .env."""
    project = folder / "project"
    for name in ("project", "scratch", "home"):
        (folder / name).mkdir()
    packages = [project / f"package_{number}" for number in range(FOLDERS // 5)]
    for package in packages:
        for place in (package, *(package / f"part_{number}" for number in range(4))):
            place.mkdir()
            for name in ("__init__.py", "api.py", "model.py", "test_api.py", "README.md"):
                (place / name).write_text(f"# {place.relative_to(project)}/{name}\n")
    (project / ".gitignore").write_text(".env\n")
    (project / ".env").write_text("API_KEY=not-a-real-key\n")
    author = ["-c", "user.name=A", "-c", "user.email=a@example.test"]
    for job in (["init", "-q", "-b", "main"], ["add", "."], [*author, "commit", "-qm", "Begin"]):
        subprocess.run(["git", *job], cwd=project, env=environment(folder), check=True)


@contextmanager
def neighbour(hutch: str | Path) -> Iterator[None]:
    """Keeps one sandbox running. Beside any other, a launch also looks for stale cgroups."""
    argv = [str(hutch), "run", "--cpus", "1", "--", "/bin/sh", "-c", "echo; read _"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        if not process.stdout.readline():
            raise RuntimeError(f"{hutch} cannot start a sandbox")
        yield


def evict(*programs: str | Path) -> None:
    """Drops programs from the page cache, so that their next start reads them back.

    A file that was just written is cached in large pieces, which take far fewer faults to map
    than those of a program that was installed before the last boot.
    """
    for program in programs:
        with open(program, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
