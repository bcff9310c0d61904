"""`--rootfs` replaces the host's system, and its links lead to nothing of the host's."""

from pathlib import Path

import pytest


@pytest.fixture
def image(hutch):
    """A root file system around a static busybox."""
    busybox = Path("/bin/busybox")
    if not busybox.exists():
        pytest.skip("needs busybox-static")
    hutch.write("image/usr/bin/busybox", busybox.read_bytes(), 0o755)
    image = hutch.folder / "image"
    (image / "usr/bin/sh").symlink_to("/bin/busybox")
    (image / "bin").symlink_to("usr/bin")
    return image


def test_programs_and_settings_come_from_the_image(hutch, image):
    hutch.write("image/etc/os-release", "ID=image\n")
    hutch.write("image/etc/shadow")
    result = hutch.sh("cat /etc/os-release; ls /usr/bin /etc; whoami", "--rootfs", image)
    settings = "group hosts mtab nsswitch.conf os-release passwd resolv.conf"
    assert result.out.split() == f"ID=image /etc: {settings} /usr/bin: busybox sh user".split()
    assert hutch.run("--rootfs", image, "python3", "-V").code == 127


def test_image_is_read_only(hutch, image):
    result = hutch.sh("touch /tmp/new && echo ok; touch /usr/new", "--rootfs", image)
    assert result.stdout == "ok\n"
    assert "Read-only" in result.stderr


@pytest.mark.parametrize("climb", ["", "../" * 20])
@pytest.mark.parametrize("link", ["etc", "etc/ssl", "etc/fonts", "lib"])
def test_links_in_the_image_expose_nothing(hutch, image, link, climb):
    for name in ("os-release", "cert.pem"):
        hutch.write(f"private/{name}", "secret")
    private = hutch.folder / "private"
    hutch.mkdir((image / link).parent)
    (image / link).symlink_to(f"{climb}{private}")
    script = f"cat /{link}/os-release /{link}/cert.pem {private}/cert.pem; true"
    assert "secret" not in hutch.sh(script, "--rootfs", image).out
    assert "secret" in hutch.sh(script, "--rootfs", image, "--ro", private).out


def test_absolute_link_leads_to_the_images_own_folder(hutch, image):
    hutch.write("image/usr/settings/os-release", "ID=image")
    (image / "etc").symlink_to("/usr/settings")
    assert hutch.sh("cat /etc/os-release", "--rootfs", image).out == "ID=image"


@pytest.mark.once
@pytest.mark.parametrize("path", ["missing", "."])
def test_folder_without_a_system_is_refused(hutch, path):
    hutch.run("--rootfs", path, "true").assert_refused(f"--rootfs {path}")


@pytest.mark.once
def test_image_is_refused_without_namespaces(hutch, image):
    hutch.run("--without", "namespaces", "--rootfs", image, "sh").assert_refused("--rootfs")


def test_a_kept_home_is_the_same_under_an_image(hutch, image):
    assert hutch.sh("echo kept > note", "--home", "h", "--rootfs", image).code == 0
    assert hutch.sh("cat note", "--home", "h").out == "kept"
