"""Each layer holds by itself: one act that it alone stops, and that succeeds without it."""

import pytest

import outer

KEYRING = "libc('syscall', {'x86_64': 250, 'aarch64': 219}[os.uname().machine], 0, -2, 1)"


def without(*layers):
    return [f"--without={layer}" for layer in layers]


@pytest.mark.guest
def test_landlock_alone_keeps_a_file_on_input_from_being_written(hutch):
    file = hutch.write("input", "original", mode=0o666)

    def overwrite(*layers):
        with file.open() as stdin:
            code = "os.write(os.open('/proc/self/fd/0', os.O_WRONLY), b'replaced')"
            return hutch.attempt(code, *without(*layers), stdin=stdin), file.read_text()

    assert overwrite("seccomp", "cgroup") == ("EACCES", "original")
    assert overwrite("landlock") == ("ok", "replaced")


@pytest.mark.guest
def test_seccomp_alone_keeps_the_kernels_keyring_closed(hutch):
    assert hutch.attempt(KEYRING, *without("landlock", "cgroup")) in {"EPERM", "ENOSYS"}
    assert hutch.attempt(KEYRING, *without("seccomp")) == "ok"


@pytest.mark.cgroup
@pytest.mark.slow
def test_cgroup_alone_holds_memory_to_the_default(hutch):
    hog = "print(len(b'x' * (2100 << 20)) >> 20)"
    fenced = outer.with_own_processes(hutch)
    assert fenced.python(hog, *without("landlock", "seccomp")).report["status"] == "memory"
    assert fenced.python(hog, *without("cgroup"), "--memory=none").out == "2100"


def test_namespaces_alone_hide_the_hosts_files(hutch):
    file = hutch.write("file")
    others = without("landlock", "seccomp", "cgroup")
    assert hutch.attempt(f"open('{file}')", *others) == "ENOENT"
    assert hutch.attempt_outside(f"open('{file}')") == "ok"


@pytest.mark.cgroup
@pytest.mark.parametrize("layer", ["landlock", "seccomp", "cgroup"])
def test_report_says_which_layer_was_left_out(hutch, layer):
    enforced = hutch.run(*without(layer), "true").report["enforced"]
    layers = {"landlock": "landlock_abi", "seccomp": "seccomp", "cgroup": "cgroup"}
    assert [name for name, key in layers.items() if enforced[key] is None] == [layer]
