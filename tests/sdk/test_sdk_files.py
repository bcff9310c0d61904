"""File calls through the Python package, and what a download may do to the host."""

import errno
import io
import os
import stat

import pytest

import host
from cell_users import as_caller, in_a_sandbox
from harness import PYTHON
from hutchbox import FileError, Sandbox, SandboxError, SandboxWarning, _trees
from sdk import programs


def test_files_are_written_read_listed_moved_and_removed(bare_box):
    box = bare_box
    data = os.urandom(700_000)
    box.files.write("a/b/text", "é\r\n")
    box.files.write("a/data", io.BytesIO(data))
    assert box.files.read("a/b/text") == "é\r\n"
    assert box.files.read_bytes("a/data") == data
    assert [entry[:3] for entry in box.files.list("a")] == [
        ("b", "a/b", "folder"),
        ("data", "a/data", "file"),
    ]
    box.files.move("a", "/tmp/moved")
    assert box.files.stat("/tmp/moved/data").size == len(data)
    assert not box.files.exists("a")
    with pytest.raises(FileError, match="not empty"):
        box.files.remove("/tmp/moved")
    box.files.remove("/tmp/moved", recursive=True)
    assert box.files.list("/tmp") == []


@in_a_sandbox(cwd="/tmp", python=PYTHON)
def test_a_tilde_is_the_home_folder_on_each_side(box):
    os.environ["HOME"] = os.path.abspath("home")
    box.files.write("~/t", "text")
    box.files.move("~/t", "~/a/u")
    assert box.run("cat ~/a/u; ls /tmp; pwd", cwd="~/a").stdout == "text/home/user/a\n"
    box.files.download("~/a", "~/copy")
    box.files.upload("~/copy/u", "~/back")
    assert (box.files.read("/home/user/back"), os.listdir()) == ("text", ["home"])
    box.files.write("./~/file", "")
    (entry,) = box.files.list()
    box.files.remove(entry.path, recursive=True)
    assert (box.files.list(), box.files.exists("~/back")) == ([], True)


@in_a_sandbox()
def test_text_in_another_encoding_is_an_error_until_that_is_named(box):
    box.files.write("latin", "café".encode("latin-1"))
    with pytest.raises(UnicodeDecodeError, match="0xe9 in position 3"):
        box.files.read("latin")
    assert box.files.read("latin", encoding="latin-1") == "café"


def test_failure_is_both_a_sandbox_error_and_the_built_in_one(box):
    with pytest.raises(FileNotFoundError, match="cannot read 'missing': No such file") as raised:
        box.files.read("missing")
    assert isinstance(raised.value, SandboxError)
    with pytest.raises(IsADirectoryError):
        box.files.read("/tmp")


@pytest.mark.once
@pytest.mark.usefixtures("sdk")
def test_calls_have_the_workloads_rights(hutch):
    secret, shown = hutch.write("secret", "s"), hutch.write("shown/file", "x")
    with Sandbox(ro=[shown.parent], disk="1M") as box:
        assert box.files.read(shown) == "x"
        box.run(["ln", "-s", secret, "link"])
        with pytest.raises(FileNotFoundError):
            box.files.read("link")
        with pytest.raises(FileError, match="Read-only"):
            box.files.write(shown, bytes(1 << 22))
        with pytest.raises(FileError, match="No space"):
            box.files.write("large", bytes(1 << 22))
    assert shown.read_text() == "x"


@pytest.mark.usefixtures("sdk")
def test_calls_work_under_the_strict_profile_while_a_cell_runs():
    with Sandbox(seccomp="strict") as box:
        code = "import os\nprint('waiting')\nwhile not os.path.exists('go'): pass"
        cell = box.run_python(code, timeout=60, on_stdout=lambda _: box.files.write("go", ""))
        assert cell.error is None


def test_endless_files_are_refused(box):
    box.run("mkfifo pipe; truncate -s 1T sparse")
    for path in ("pipe", "/dev/zero"):
        with pytest.raises(FileError, match="Not a regular file"):
            box.files.read(path)
    with pytest.raises(FileError):
        box.files.write("pipe", "x")
    with pytest.raises(FileError, match="max_bytes"):
        box.files.read_bytes("sparse", max_bytes=1 << 20)


@pytest.mark.parametrize(("signal", "kind"), [("STOP", "timeout"), ("KILL", "protocol")])
def test_process_that_is_stopped_or_killed_cannot_hang_the_caller(box, signal, kind):
    class Source(io.BytesIO):
        def read(self, size):
            if self.tell() and not hit:
                hit.append(host.eventually(lambda: "hutch-file" in programs(box), timeout))
                box.run(f"pkill -{signal} -x hutch-file")
            return super().read(size)

    hit, timeout = [], 2 if kind == "timeout" else 60
    box.files.write("a", "")
    with pytest.raises(SandboxError) as raised:
        box.files.write("a", Source(bytes(8 << 20)), timeout=timeout)
    assert raised.value.kind == kind
    assert host.eventually(lambda: box.info()["commands"] == 0)
    assert "hutch-file" not in programs(box)


def test_calls_work_in_an_empty_root(hutch):
    def check(box):
        assert box.run(["/bin/sh"]).exit_code == 127
        box.files.write("a/b", b"\xff")
        box.files.download("a", "copy")
        box.files.upload("copy", "/tmp/back")
        assert box.files.read_bytes("/tmp/back/b") == b"\xff"

    as_caller(hutch, check, rootfs=hutch.mkdir("empty/usr").parent, python=None)


@in_a_sandbox()
def test_the_program_of_a_call_is_a_copy_that_cannot_be_changed(box):
    class Source(io.BytesIO):
        def read(self, size):
            if self.tell():
                assert host.eventually(lambda: "hutch-file" in programs(box))
                script = "cd /proc/$(pgrep -x hutch-file); readlink exe; echo >> fd/3 || echo no"
                seen.append(box.run(script).stdout)
            return super().read(size)

    seen = []
    box.files.write("a", Source(b"x"))
    assert seen == ["/memfd:hutch (deleted)\nno\n"]


@in_a_sandbox()
def test_a_move_between_file_systems_keeps_modes_times_and_links(box):
    box.run("mkdir -p a/b; echo x > a/b/f; chmod 764 a/b/f; touch -d @1000 a/b/f; ln -s b a/l")
    assert box.run("ln a/b/f /tmp/f").exit_code == 1
    box.files.move("a/l", "/tmp/new/link")
    box.files.move("a", "/tmp/new/a")
    assert box.files.stat("/tmp/new/a/b/f")[2:6] == ("file", 2, 0o764, 1000)
    assert box.files.stat("/tmp/new/link").link_target == "b"
    assert box.files.list() == []
    box.run("mkdir a; touch a/file; mkfifo a/pipe")
    with pytest.raises(FileError, match="Not a regular file: 'pipe'"):
        box.files.move("a", "/tmp/a")
    assert len(box.files.list("a")) == 2


@in_a_sandbox()
def test_remove_takes_any_depth_and_follows_no_link(box):
    box.run("mkdir kept; touch kept/f; ln -s kept link; mkdir -p a/$(printf 'd/%.0s' {1..1500})")
    box.run("ln -s ../kept a/link")
    box.files.remove("link/", recursive=True)
    box.files.remove("a", recursive=True)
    assert box.run("find . -mindepth 1").stdout == "./kept\n./kept/f\n"


@in_a_sandbox(disk="1M")
def test_an_upload_that_fails_keeps_the_old_file(box):
    box.files.write("old", "kept")
    with open("large", "wb") as file:
        file.truncate(1 << 22)
    with pytest.raises(FileError, match="No space"):
        box.files.upload("large", "old")
    assert ([it.name for it in box.files.list()], box.files.read("old")) == (["old"], "kept")


def test_folder_goes_in_and_out_unchanged(box, tmp_path):
    source = tmp_path / "project"
    (source / "sub/empty").mkdir(parents=True)
    odd = os.fsdecode(b"\xff\n name")
    (source / odd).write_bytes(data := os.urandom(600_000))
    (source / "run").write_text("#!/bin/sh\necho ran")
    (source / "run").chmod(0o755)
    (source / "sub/link").symlink_to("../run")
    assert box.files.upload(source).files == 2
    assert box.run("project/sub/link").stdout == "ran\n"
    copy = tmp_path / "new/copy"
    assert box.files.download("project", copy) == (2, 600_018, ())
    assert (copy / odd).read_bytes() == data
    assert os.readlink(copy / "sub/link") == "../run"
    assert os.access(copy / "run", os.X_OK)
    assert (copy / "sub/empty").is_dir()


def test_upload_does_not_follow_links_in_the_folder(box, tmp_path):
    (tmp_path / "secret").write_text("s")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/link").symlink_to(tmp_path / "secret")
    assert box.files.upload(tmp_path / "folder").size == 0
    assert box.files.stat("folder/link").link_target == str(tmp_path / "secret")


def test_download_plants_no_link_that_leads_out(box, tmp_path):
    target = tmp_path / "target"
    target.mkdir()
    (target / "mine").symlink_to(tmp_path)
    links = {"absolute": "/tmp", "up": "..", "here": ".", "twist": "here/..", "via": "mine/x"}
    box.run("mkdir out; mkfifo out/pipe")
    for name, destination in links.items():
        box.run(["ln", "-s", destination, f"out/{name}"])
    with pytest.warns(SandboxWarning, match="left out 5"):
        done = box.files.download("out", target)
    assert set(done.skipped) == {"absolute", "up", "twist", "via", "pipe"}
    assert sorted(os.listdir(target)) == ["here", "mine"]


def test_download_follows_no_link_in_its_target(box, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    target.mkdir()
    (outside / "file").write_text("kept")
    (target / "file").symlink_to(outside / "file")
    (target / "sub").symlink_to(outside)
    box.run("mkdir -p out/sub; echo new | tee out/file out/sub/file")
    with pytest.raises(FileError, match="link"):
        box.files.download("out", target)
    assert (target / "file").read_text() == "new\n"
    assert (outside / "file").read_text() == "kept"


def test_download_is_bounded_and_keeps_the_old_file(box, tmp_path):
    box.run("truncate -s 1T sparse; mkdir many; touch many/{1..20}")
    (tmp_path / "old").write_text("kept")
    with pytest.raises(FileError, match="max_bytes") as raised:
        box.files.download("sparse", tmp_path / "old", max_bytes=1 << 20)
    assert raised.value.errno == errno.EFBIG
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "kept"}
    with pytest.raises(FileError, match="max_files"):
        box.files.download("many", tmp_path / "many", max_files=10)


def receive_mock_file(target, name, mode):
    entries = [("", "folder"), (name, "file")]
    messages = ({"event": "entry", "path": at, "kind": kind, "mode": mode} for at, kind in entries)
    _trees.Receiver(messages, bytes(target), max_bytes=1, max_files=1).receive()


def test_download_drops_special_mode_bits(tmp_path):
    receive_mock_file(tmp_path / "target", "file", stat.S_IFCHR | 0o7777)
    assert (tmp_path / "target/file").stat().st_mode & ~0o755 == stat.S_IFREG
    assert (tmp_path / "target").stat().st_mode & ~0o755 == stat.S_IFDIR


@pytest.mark.parametrize("name", ["..", "../escaped", "{}/escaped", ""])
def test_download_refuses_a_name_that_is_a_path(tmp_path, name):
    with pytest.raises(OSError, match="garbled"):
        receive_mock_file(tmp_path / "target", name.format(tmp_path), 0o644)
    assert list(tmp_path.rglob("*")) == [tmp_path / "target"]
