"""A project folder with a workspace on it, for the tests of `hutch workspace apply`."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from harness import PATIENCE_SECONDS, PYTHON, Arg, Hutch, Result

# Prints the mode and the contents of all below the working folder, inside a sandbox or out.
DESCRIBE = """
import hashlib, json, os, stat
tree = {}
for folder, folders, files in os.walk("."):
    for name in folders + files:
        path = os.path.join(folder, name)[2:]
        mode = os.lstat(path).st_mode
        tree[path] = stat.filemode(mode)
        if stat.S_ISLNK(mode):
            tree[path] += os.readlink(path)
        if stat.S_ISREG(mode):
            tree[path] += hashlib.sha256(open(path, "rb").read()).hexdigest()
print(json.dumps(tree))
"""


def contents(folder: Path) -> Any:
    return json.loads(subprocess.check_output([PYTHON, "-ISc", DESCRIBE], cwd=folder))


@dataclass(frozen=True)
class Project:
    hutch: Hutch
    path: Path

    @classmethod
    def of(cls, hutch: Hutch, files: dict[str, str]) -> Self:
        for name, text in files.items():
            hutch.write(Path("project", name), text)
        return cls(hutch, hutch.folder / "project")

    @property
    def options(self) -> tuple[Arg, ...]:
        return ("--cow", self.path, "--workspace", "w")

    def run(self, script: str) -> str:
        return self.hutch.sh(f"set -e; {script}", *self.options, cwd=self.path).out

    def seen_after(self, script: str) -> Any:
        """Runs `script` inside, and returns the `contents` that the sandbox then sees."""
        return json.loads(self.run(f"{script} && {PYTHON} -ISc '{DESCRIBE}'"))

    def on_host(self, script: str) -> str:
        return self.hutch.outside("/bin/sh", "-c", script, cwd=self.path).out

    def call(self, *args: Arg) -> Result:
        return self.hutch.call("workspace", "apply", "w", *args, cwd=self.path)

    def apply(self, *paths: Arg) -> Any:
        return json.loads(self.call("--json", *paths).out)

    def conflicts(self) -> list[str]:
        result = self.call("--json")
        assert result.code == 125, result
        return self.paths(json.loads(result.stdout)["conflicts"])

    def paths(self, entries: list[dict[str, str]]) -> list[str]:
        return sorted(entry["path"] for entry in entries)

    def texts(self) -> dict[str, str]:
        files = (path for path in self.path.rglob("*") if path.is_file())
        return {str(path.relative_to(self.path)): path.read_text() for path in files}

    def upper(self) -> Path:
        [upper] = self.hutch.folder.glob(".local/state/hutch/workspaces/w/*/*/upper")
        return upper

    def pending(self) -> str:
        """The names that are still in the workspace's layer."""
        return " ".join(path.name for path in self.upper().iterdir())

    def wait_until_free(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.hutch.call("workspace", "diff", "w").messages("in use"):
            assert time.monotonic() < deadline
