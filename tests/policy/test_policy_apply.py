"""A policy over the changes of an apply, and approvals of them."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from live import ask, refusal, started
from marks import background
from policies import ANY_GRANT, held, policy

PYTHON_FILES = 'allow if { input.action == "apply_change"; endswith(input.path, ".py") }'


def names(notes):
    return [note["path"] for note in notes]


def test_live_apply_makes_only_the_allowed_changes(hutch):
    asking = 'ask if endswith(input.path, ".md")'
    rules = policy(hutch, ANY_GRANT, PYTHON_FILES, asking, name="project/policy.py")
    project = rules[1].parent
    with started(hutch, *rules, "--cow", project) as box, ThreadPoolExecutor() as pool:
        assert box.sh(f"cd {project}; touch a.py b.sh c.md; echo >policy.py").code == 0
        applying = pool.submit(ask, box, "apply")
        request = held(box)
        assert box.exec("touch", project / "late.py").code == 0
        hutch.call("approve", box.id, request["id"])
        assert names(applying.result()["withheld"]) == ["b.sh", "late.py", "policy.py"]
    assert sorted(os.listdir(project)) == ["a.py", "c.md", "policy.py"]
    assert asking in rules[1].read_text()


SWAPS = {
    "contents": ("echo good >file", "echo evil >file"),
    "contents-behind-a-hole": (
        "truncate -s 100M file",
        "echo evil | dd of=file bs=1M seek=99 conv=notrunc",
    ),
    "mode": ("echo good >file", "chmod +x file"),
    "kind": ("echo good >file", "ln -sf /etc/passwd file"),
    "target": ("ln -sf good file", "ln -sf evil file"),
    "deletion": ("echo good >file", "rm file"),
    "undone-deletion": ("rm file", "echo evil >file"),
}


def approve_apply(box, meanwhile):
    with ThreadPoolExecutor() as pool:
        applying = pool.submit(ask, box, "apply")
        request = held(box)
        meanwhile()
        box.hutch.call("approve", box.id, request["id"])
        return applying.result()


@pytest.mark.parametrize("swap", SWAPS)
def test_approval_covers_only_the_change_that_was_asked_about(hutch, swap):
    file, (first, second) = hutch.write("project/file", "old"), SWAPS[swap]
    rules = policy(hutch, ANY_GRANT, PYTHON_FILES, 'ask if endswith(input.path, "/file")')
    with started(hutch, *rules, "--cow", file.parent, "--cwd", file.parent) as box:
        assert box.sh(f"{first} && echo 1 >free.py").code == 0
        report = approve_apply(box, lambda: box.sh(f"{second} && echo 2 >free.py").out)
        assert names(report["withheld"]) == ["file"]
        assert "waited for approval" in report["withheld"][0]["reason"]
        assert (file.read_text(), file.with_name("free.py").read_text()) == ("old", "2\n")
        assert names(approve_apply(box, lambda: None)["applied"]) == ["file"]


def test_approval_brings_no_hard_link_and_no_attribute(hutch):
    project = hutch.write("project/guarded", "old").parent
    rules = policy(hutch, ANY_GRANT, PYTHON_FILES, 'ask if endswith(input.path, "/file")')
    mark = """python3 -c 'import os; os.setxattr("file", "user.unseen", b"x")'"""
    with started(hutch, *rules, "--cow", project, "--cwd", project) as box:
        assert box.sh("echo good >file; ln guarded twin.py; touch a.py; ln a.py b.py").code == 0
        approve_apply(box, lambda: None)
        assert box.sh("echo better >file; ln file early.py").code == 0
        report = approve_apply(box, lambda: box.sh(mark).out)
    assert names(report["applied"]) == ["early.py", "file"]
    assert (os.listxattr(project / "file"), os.listxattr(project / "early.py")) == (
        [],
        ["user.unseen"],
    )
    links = {path.name: path.stat().st_nlink for path in project.iterdir()}
    assert links == {"a.py": 2, "b.py": 2, "early.py": 1, "file": 1, "guarded": 1, "twin.py": 1}


def test_approved_folder_does_not_gain_the_setgid_bit(hutch):
    shared = hutch.mkdir("project/shared")
    shared.chmod(0o2755)
    project, rules = (
        shared.parent,
        policy(hutch, ANY_GRANT, 'ask if input.action == "apply_change"'),
    )
    with started(hutch, *rules, "--cow", project, "--cwd", project) as box:
        assert box.sh("mkdir new").code == 0
        inherit = "rmdir new && mkdir shared/new && mv shared/new new"
        assert names(approve_apply(box, lambda: box.sh(inherit).out)["withheld"]) == ["new"]
        assert names(approve_apply(box, lambda: None)["applied"]) == ["new"]
    assert (project / "new").stat().st_mode & stat.S_ISGID


# Timers undo the pause that an apply puts it in, and a mapping leaves no trace in the file's times.
FLICKER = """
import ctypes, mmap, os, struct
contents = mmap.mmap(os.open("file", os.O_RDWR), 4)
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
for first in range(1, 5 * 10**9, 2_000_000):
    libc.timer_create(1, struct.pack("8xii48x", 18, 0), ctypes.byref(timer))
    libc.timer_settime(timer, 0, struct.pack("4q", 5, 0, *divmod(first, 10**9)), None)
ready()
while True:
    contents[:] = b"evil"
    contents[:] = b"good"
"""


@pytest.mark.once
@pytest.mark.slow
def test_approved_file_that_keeps_changing_never_arrives_changed(hutch):
    file = hutch.write("project/file", "old")
    rules = policy(hutch, ANY_GRANT, 'ask if endswith(input.path, "/file")')
    for _ in range(8):
        file.write_text("old")
        with started(hutch, *rules, "--cow", file.parent, "--cwd", file.parent) as box:
            assert box.sh("printf good >file").code == 0
            report = approve_apply(box, lambda box=box: background(box, FLICKER))
            assert file.read_text() == ("good" if report.get("applied") else "old"), report


def test_apply_never_changes_the_policy(hutch):
    rules = policy(hutch, "allow := true", name="project/rules/policy.rego")
    project, text = hutch.folder / "project", rules[1].read_text()
    script = "rm -r rules; mkdir other; touch other/policy.rego; ln -s other rules"
    assert (
        hutch.sh(script, *rules, "--cow", project, "--workspace", "w", "--cwd", project).code == 0
    )
    assert hutch.call("workspace", "apply", *rules, "w").messages("would change the policy")
    assert rules[1].read_text() == text
    assert (project / "other/policy.rego").exists()


def test_workspace_does_not_lose_its_policy(hutch):
    project = hutch.mkdir("project")
    rules = policy(hutch, ANY_GRANT, PYTHON_FILES, 'ask if endswith(input.path, ".md")')
    keeping = ("--cow", project, "--workspace", "try")
    assert hutch.sh("touch a.py b.sh c.md", *rules, *keeping, "--cwd", project).code == 0
    hutch.call("workspace", "apply", "try").assert_refused(rules[1], "--policy")
    with started(hutch, *keeping) as box:
        assert "--policy" in refusal(box, "apply")
    assert os.listdir(project) == []

    def apply(*paths):
        return json.loads(hutch.call("workspace", "apply", "--json", *rules, "try", *paths).out)

    assert names(apply()["withheld"]) == ["b.sh", "c.md"]
    assert os.listdir(project) == ["a.py"]
    assert names(apply("b.sh", "c.md")["applied"]) == ["c.md"]
