"""apt installs real services in an image, from a mirror on the host's loopback."""

import functools
import http.server
import threading

import pytest

import images

pytestmark = pytest.mark.slow

INSTALL = """
set -e
echo "deb [trusted=yes] http://$MIRROR/ ./" > /etc/apt/sources.list
export DEBIAN_FRONTEND=noninteractive
apt-get -qq -o Acquire::Languages=none update >&2
apt-get -qq install --no-install-recommends $PACKAGES >&2
dpkg-query --show --showformat '${db:Status-Status}\\n' $PACKAGES | uniq
"""


@pytest.fixture
def mirror(debian):
    """The options that open it to a sandbox."""
    files = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=images.debian() / "mirror"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"localhost:{server.server_port}"
        yield "--allow-net", address, "--env", f"MIRROR={address}"
        server.shutdown()


def test_postgresql_and_nginx_are_installed_and_serve_as_their_own_users(contained, debian, mirror):
    script = """
        service postgresql start >&2
        su postgres -c "cd; psql -Atc 'select current_user, 6 * 7'"
        ps -o user= -C postgres | sort -u
        service nginx start >&2
        curl -sSf localhost | grep -o -m 1 'Welcome to nginx'
        # A worker has its master's title at first.
        while ps -o args= -C nginx | grep -c master | grep -qvx 1; do sleep 0.05; done
        ps -o user=,args= -C nginx | awk '{ print $1, $3 }' | sort -u
        sudo -u postgres id -un
        stat -c '%a %U:%G %n' /usr/bin/sudo /usr/bin/ssh-agent /etc/ssl/private
        ssh-keygen -q -t ed25519 -N '' -f /tmp/key && cut -d ' ' -f 1 /tmp/key.pub
    """
    packages = "--env", "PACKAGES=postgresql nginx sudo openssh-client"
    result = contained.sh(INSTALL + script, "--image", debian, *packages, *mirror)
    assert result.out.splitlines() == [
        "installed",
        "postgres|42",
        "postgres",
        "Welcome to nginx",
        "root master",
        "www-data worker",
        "postgres",
        "4755 root:root /usr/bin/sudo",
        "2755 root:_ssh /usr/bin/ssh-agent",
        "710 root:ssl-cert /etc/ssl/private",
        "ssh-ed25519",
    ], result.stderr


@pytest.mark.guest
@pytest.mark.ordinary
def test_a_small_package_is_installed_and_run_by_a_new_user(contained, mirror):
    script = """
        useradd --create-home guest
        su guest -c 'cd; hello > greeting; cat greeting; stat -c %U greeting'
        chmod u+s /usr/bin/hello; stat -c %a /usr/bin/hello
        mv /usr/share/base-files /moved; ls /moved/profile
    """
    image = "--image", f"oci:{images.debian()}/slim:latest"
    result = contained.sh(INSTALL + script, *image, "--env", "PACKAGES=hello", *mirror)
    expected = ["installed", "Hello, world!", "guest", "4755", "/moved/profile"]
    assert result.out.splitlines() == expected, result.stderr
