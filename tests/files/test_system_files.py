"""Installed programs find their files in /etc and /var, and the host's secrets there stay out.

A test that changes the system does so in a mount namespace of its own, on overlays.
"""

import hashlib
import os
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from harness import PATIENCE_SECONDS, Caller, Hutch

TIER = ("--without", "namespaces")
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
OVERLAYS = """set -e; mount -t tmpfs none "$1"; cd "$1"; mkdir -m 711 cache; chown "$2" cache
for top in etc var/lib var/cache usr/share usr/bin; do
    mkdir -p $top/upper $top/work
    mount -t overlay -o lowerdir=/$top,upperdir=$top/upper,workdir=$top/work none /$top
done
mount --bind cache "$3"; mount -t tmpfs none /dev/shm; echo ready; read _"""


@dataclass
class System:
    """A changeable view of the host's system, with an empty cache."""

    hutch: Hutch
    pid: int
    cache: Path

    def path(self, name):
        return Path(f"/proc/{self.pid}/root{name}")

    def write(self, name, content, mode=0o644):
        path = self.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(mode)

    def sh(self, script):
        subprocess.run(["nsenter", f"-t{self.pid}", "-m", "sh", "-ec", script], check=True)

    def install(self, conffiles):
        """Adds files, with the record that dpkg would make."""
        with self.path("/var/lib/dpkg/status").open("a") as status:
            status.write(f"Package: p{uuid.uuid4().hex}\nConffiles:\n")
            for name, text in conffiles.items():
                self.write(name, text)
                status.write(f" {name} {hashlib.md5(text.encode()).hexdigest()}\n")

    def trees(self):
        return list(self.path(self.cache).iterdir())


@pytest.fixture
def system(hutch):
    if os.geteuid() != 0 or not Path("/var/lib/dpkg/status").exists():
        pytest.skip("needs root and dpkg")
    uid = hutch.caller.uid
    cache = hutch.mkdir(f"/var/tmp/hutch-system-{uid}")
    setup = ["unshare", "-m", "sh", "-c", OVERLAYS, "-", hutch.mkdir("../layers"), str(uid), cache]
    with subprocess.Popen(setup, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        enter = ("nsenter", f"-t{holder.pid}", "-m", f"-S{uid}", f"-G{uid}", "env", "-C")
        inside = replace(hutch, caller=Caller(0, 0)).within(*enter, hutch.folder)
        yield System(inside, holder.pid, cache)


def needs(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


@pytest.mark.parametrize(
    ("script", "options"),
    [
        pytest.param("man -P cat ls", (), id="man"),
        pytest.param("mvn -B -v", (), id="maven", marks=pytest.mark.slow),
        pytest.param("mvn -B -v", TIER, id="maven without namespaces", marks=pytest.mark.slow),
    ],
)
def test_installed_program_runs_as_it_does_outside(hutch, script, options):
    needs(script.split()[0])
    expected = hutch.outside("sh", "-c", script, env={"LANG": "C.UTF-8"}).out
    assert expected
    assert hutch.sh(script, *options).out == expected


@pytest.mark.slow
def test_chromium_renders_a_page_with_no_option(hutch):
    hutch.write("page.html", "<script>document.write(6 * 7 + ' apples')</script>")
    line = (needs("chromium"), "--headless", "--dump-dom", "page.html")
    assert "42 apples" in hutch.run("--rw", ".", *line).out
    offline = hutch.within("unshare", "--map-current-user", "--net")
    assert "42 apples" in offline.outside(*line, "--no-sandbox").out


def test_sanitized_program_is_told_of_the_debug_profile(hutch):
    hutch.write("a.c", "int main(int count, char **words) { return count - 1; }")
    for name, flags in {"checked": ["-fsanitize=address"], "plain": []}.items():
        assert hutch.outside(needs("gcc"), *flags, "-o", name, "a.c").code == 0
    assert hutch.outside("./checked").code == 0
    assert hutch.run("--rw", ".", "./checked").messages("--seccomp debug")
    assert hutch.sh("true && ./checked", "--rw", ".").messages("--seccomp debug")
    assert hutch.run("--rw", ".", "--seccomp", "debug", "./checked").code == 0
    assert not hutch.run("--rw", ".", "./plain", "fail").messages("--seccomp")


def test_planted_secrets_are_found_nowhere(hutch, system):
    secret = uuid.uuid4().hex
    shipped = {f"/etc/app/{name}": f"{name}\n" for name in ("kept", "edited", "longer", "closed")}
    system.install(shipped)
    system.path("/etc/app/closed").chmod(0o640)
    new = """/etc/token /etc/app/new /etc/fonts/conf.d/99-new.conf /etc/alternatives/new
        /etc/profile.d/new.sh /etc/ssl/certs/key.pem /etc/app/edited /etc/maven/settings.xml
        /var/lib/app/key /var/lib/texmf/key /var/cache/fontconfig/key /var/lib/dpkg/key"""
    planted = dict.fromkeys(new.split(), secret)
    planted["/etc/app/longer"] = f"longer\n{secret}\n"
    planted["/etc/ssl/certs/both.pem"] = f"{secret}\n{CERTIFICATE}"
    planted["/etc/ssl/openssl.cnf"] = f"# {secret}\n[req]\ninput_password = {secret}\n{secret}\n"
    for name, text in planted.items():
        system.write(name, text)
    system.write(f"/etc/{secret}/{secret}", "")
    system.path("/etc/app/link").symlink_to("/var/lib/app/key")
    system.path("/etc/app/text").symlink_to(secret)
    names = [*planted, *(hutch.write(it, secret) for it in (".netrc", ".m2/settings.xml", "notes"))]
    project = hutch.mkdir("project")

    # The secret comes on standard input, so that the search can't find itself.
    search = """read secret; grep -ls "$secret" "$@"; grep -rls "$secret" /etc /var /home /tmp /run
        find /etc /var -name "*$secret*" -o -lname "*$secret*"; true"""
    how = {"input": f"{secret}\n"}
    found = system.hutch.outside("grep", "-lFf", "-", *names, **how).out
    assert found.split() == [str(name) for name in names]
    for options in [(), ("--ro", "/etc/passwd:/etc/app/own"), ("--without", "landlock")]:
        line = ("--rw", project, *options, "sh", "-c", search, "-", *names)
        assert system.hutch.run(*line, **how).out == ""
    fenced = system.hutch.run(*TIER, "cat", "/etc/app/closed", *names, "/etc/app/kept").stdout
    # With no mount there is no copy to take a login out of.
    assert fenced == planted["/etc/ssl/openssl.cnf"] + "kept\n"
    shown = system.hutch.sh("cat /etc/app/* /etc/ssl/openssl.cnf /etc/ssl/certs/both.pem").out
    assert shown == f"kept\nlonger\n[req]\n{CERTIFICATE}".strip()

    # An edit after the survey stays out too.
    system.write("/etc/app/kept", secret)
    assert system.hutch.run("cat", "/etc/app/kept").out == "kept"
    assert system.hutch.run(*TIER, "cat", "/etc/app/kept").stdout == ""
    assert system.hutch.run("--ro", "/etc/app/kept", "cat", "/etc/app/kept").out == secret


def test_what_a_package_copies_or_builds_at_install_is_shown(system):
    info = "/var/lib/dpkg/info/spell"
    system.write(f"{info}.md5sums", hashlib.md5(b"copied").hexdigest() + "  usr/share/template\n")
    system.write(f"{info}.list", "/etc/spell/empty.d\n/usr/share/words\n/var/lib/words\n")
    system.write("/var/lib/ucf/hashfile", hashlib.md5(b"made").hexdigest() + "  /etc/spell/made\n")
    files = {"/etc/spell/copied": "copied", "/etc/spell/made": "made", "/var/lib/words/en": "\0"}
    for name, text in {**files, "/var/lib/words/key": "text", "/var/lib/other/en": "\0"}.items():
        system.write(name, text)
    system.sh("mkdir /etc/spell/empty.d; ln -s /var/lib/words /usr/share/words")
    shown = system.hutch.sh("ls /etc/spell; ls /usr/share/words/; ls /var/lib/other; true").out
    assert shown.split() == ["copied", "empty.d", "made", "en"]


def test_certificates_that_are_links_into_var_are_trusted(system):
    """As on openSUSE, which has rpm."""
    digest = hashlib.sha256(b"shipped\n").hexdigest()
    lines = [f"/etc/{name} 8 0 {digest} 0100644 root root 1 0 0 X" for name in ("a b", "edited")]
    system.write("/usr/bin/rpm", "#!/bin/sh\n" + "".join(f"echo {it}\n" for it in lines), 0o755)
    system.write("/etc/a b", "shipped\n")
    system.write("/etc/edited", "secret\n")
    system.sh("""rm /var/lib/dpkg/status; store=/var/lib/ca-certificates; mkdir -p $store
        cp -a /etc/ssl/certs $store/pem; mv $store/pem/ca-certificates.crt $store/ca-bundle.pem
        rm -r /etc/ssl/certs; ln -s ../..$store/pem /etc/ssl/certs
        ln -s $store/ca-bundle.pem /etc/ssl/ca-bundle.pem""")
    script = """openssl verify /etc/ssl/certs/ISRG_Root_X1.pem; cksum /etc/ssl/ca-bundle.pem
        cat '/etc/a b'"""
    assert system.hutch.sh(script).out == system.hutch.outside("sh", "-ec", script).out
    assert system.hutch.run("test", "-e", "/etc/edited").code == 1


def test_config_files_of_pacman_are_shown(system):
    digest = hashlib.md5(b"shipped").hexdigest()
    record = f"%FILES%\netc/\n\n%BACKUP%\netc/app/a\t{digest}\netc/app/b\t{digest}\n"
    system.write("/var/lib/pacman/local/app-1/files", record)
    system.write("/etc/app/a", "shipped")
    system.write("/etc/app/b", "edited")
    system.path("/var/lib/dpkg/status").unlink()
    assert system.hutch.sh("ls /etc/app; ls /etc/ld.so.cache").out == "a\n/etc/ld.so.cache"


@pytest.mark.slow
def test_new_package_shows_at_once_and_a_running_sandbox_keeps_its_files(system):
    system.install({"/etc/app": "first"})
    with system.hutch.running("echo ready; read _; cat /etc/app") as old:
        # Without these lists a survey takes a fraction of the time.
        system.sh("rm /var/lib/dpkg/info/*.md5sums /var/lib/dpkg/info/*.list")
        for version in "12345":
            system.install({"/etc/app": version})
            assert system.hutch.run("cat", "/etc/app").out == version
        assert len(system.trees()) == 5
        assert old.communicate("\n", timeout=PATIENCE_SECONDS)[0] == "first"


def test_first_launches_share_one_copy_whatever_the_umask(system):
    def launch(_):
        return system.hutch.run("cat", "/etc/debian_version", umask=0o077).out

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(launch, range(6))) == {Path("/etc/debian_version").read_text().strip()}
    assert len(system.trees()) == 1


@pytest.mark.once
@pytest.mark.slow
def test_passing_failure_is_not_cached(system):
    fail = ("-P", "/etc/debian_version", "-e", "trace=read", "-e", "inject=read:error=EIO")
    faulty = system.hutch.within(needs("strace"), "-o", "/dev/null", *fail)
    faulty.run("true").assert_refused("the system's /etc")
    assert system.hutch.run("cat", "/etc/debian_version").out


@pytest.mark.slow
def test_launch_does_without_a_cache_that_is_foreign_or_read_only(system):
    script = "whoami; cat /etc/debian_version; head -n 1 /var/lib/dpkg/status; ls /etc | cksum"
    expected = system.hutch.sh(script).out
    (tree,) = system.trees()
    (tree / "etc/debian_version").write_text("planted")
    assert "planted" in system.hutch.sh(script).out
    os.chown(system.path(system.cache), 54321, 54321)
    assert system.hutch.sh(script).out == expected
    assert list(system.path("/dev/shm").glob("hutch-system-*/*/etc"))
    system.sh("mount -t tmpfs -o ro none /dev/shm")
    assert system.hutch.sh(script).out == expected


def test_no_sandbox_can_write_the_cache(system):
    spare = Path("/dev/shm") / system.cache.name
    script = f"touch /mnt/mine; touch /mnt/{spare.name}/x; mv /mnt/{spare.name} /mnt/moved"
    assert system.hutch.sh(script, "--rw", "/dev/shm:/mnt").code == 1
    assert {it.name for it in system.path("/dev/shm").rglob("*")} == {"mine", spare.name}
    system.hutch.run("--rw", system.cache, "true").assert_refused("hutch's own state")


def test_grant_below_etc_or_var_leaves_the_rest_in_place(hutch):
    file = hutch.write("file", "granted")
    listing = "find /etc /var/lib /var/cache | sort"
    plain = set(hutch.sh(listing).out.splitlines())
    places = ["/etc/ssl/certs/new", "/etc/new", "/etc/debian_version", "/var/lib/dpkg/new"]
    grants = [word for place in places for word in ("--ro", f"{file}:{place}")]
    assert set(hutch.sh(listing, *grants).out.splitlines()) == plain | set(places)
    result = hutch.run(*grants, "cat", *places, "/var/lib/dpkg/status")
    assert result.out.startswith("granted" * 4 + "Package:")


def test_image_shows_what_its_own_packages_shipped(hutch):
    hutch.write("image/bin/busybox", Path(needs("busybox")).read_bytes(), 0o755)
    digest = hashlib.md5(b"shipped").hexdigest()
    record = "".join(f" /etc/app/{name} {digest}\n" for name in ("kept", "edited", "out/file"))
    hutch.write("image/var/lib/dpkg/status", f"Package: app\nConffiles:\n{record}")
    hutch.write("image/etc/app/kept", "shipped")
    hutch.write("image/etc/app/edited", "secret")
    (hutch.folder / "image/etc/app/out").symlink_to(hutch.write("host/file", "shipped").parent)
    assert hutch.run("--rootfs", "image", "/bin/busybox", "ls", "/etc/app").out == "kept"
