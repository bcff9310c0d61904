"""Projects with secrets and repositories, for the tests of masks and guards."""

from collections.abc import Sequence
from pathlib import Path

from harness import Hutch

GIT = "git -c user.name=A -c user.email=a@example.org -c protocol.file.allow=always"
SECRET = "s3cr3t-value"
KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}\n-----END OPENSSH PRIVATE KEY-----\n"


def fill(hutch: Hutch, names: Sequence[str], folder: str = "project") -> Path:
    """Each file holds its own name."""
    for name in names:
        hutch.write(f"{folder}/{name}", f"{name}\n")
    return hutch.folder / folder


def read(names: Sequence[str], folder: str | Path = ".") -> str:
    return f"cd {folder} && cat {' '.join(names)}; true"


def writable(names: Sequence[str], folder: str | Path = ".") -> str:
    """What is written to a link in a config's place only reaches a draft."""
    test = "! test -L $f && (: >>$f) && echo $f"
    return f"cd {folder}; for f in {' '.join(names)}; do {test}; done; true"


def outside(hutch: Hutch, script: str, folder: str | Path = ".") -> str:
    return hutch.outside("sh", "-ec", f"cd {folder}; {script}").out


def checkout(hutch: Hutch, tracked: Sequence[str] = ("file",), folder: str = "project") -> Path:
    """A repository in which `tracked` are committed."""
    project = fill(hutch, tracked, folder)
    hutch.mkdir(f"{folder}/.git/hooks")
    outside(hutch, f"git init -q -b main; git add -Af; {GIT} commit -qm first", project)
    return project
