"""Installed in the private layer as `sitecustomize`, where it shows pip the layer as its virtual
environment. pip then counts the read-only packages as installed, and shadows one to upgrade it.

Run as a program, with its own text as the argument, it installs itself.
"""

import os
import sys

# In a kept home, it is also run by commands that have none of the layer's variables.
LAUNCHER = '#!/bin/sh\nexec "${HUTCH_PYTHON:-python3}" -m pip "$@"\n'


def install(text: str) -> None:
    layer, site = os.environ["PIP_PREFIX"], os.environ["PYTHONPATH"].split(":")[-2]
    os.makedirs(site, exist_ok=True)
    os.makedirs(f"{layer}/bin", exist_ok=True)
    # The host named the folder before it could know this Python's version.
    expected = "{}/lib/python{}.{}".format(layer, *sys.version_info)
    if not os.path.lexists(expected):
        os.symlink(os.path.dirname(site), expected)
    write(f"{site}/sitecustomize.py", text, 0o644)
    for name in ("pip", "pip3"):
        write(f"{layer}/bin/{name}", LAUNCHER, 0o755)


def is_outdated(path: str, text: str) -> bool:
    """Whether another version of hutch wrote it. What pip or the user put there stays."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        found = file.read(1 << 16)
    return b"HUTCH_PYTHON" in found and found != text.encode()


def write(path: str, text: str, mode: int) -> None:
    if not os.path.lexists(path) or is_outdated(path, text):
        draft = f"{path}.{os.getpid()}"
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
        os.chmod(draft, mode)
        os.rename(draft, path)


def is_pip() -> bool:
    if sys.argv[0] == "-m":
        original: list[str] = getattr(sys, "orig_argv", [])  # Python 3.9 does not tell.
        return bool(original) and original[-len(sys.argv)] in ("pip", "-mpip")
    return os.path.basename(sys.argv[0]).rstrip("0123456789.") == "pip"


def redirect_pip() -> None:
    layer = os.environ.get("PIP_PREFIX", "")
    if not layer or not __file__.startswith(layer + "/"):
        return  # Someone has chosen another place.
    del os.environ["PIP_PREFIX"]
    if os.path.dirname(sys.executable) != os.path.dirname(os.environ.get("HUTCH_PYTHON", "")):
        return  # This is an environment made inside the sandbox, and pip may write to it.
    import glob
    import importlib.util
    import sysconfig

    sys.prefix = sys.exec_prefix = layer
    sysconfig.get_config_vars().update(base=layer, platbase=layer)
    sys.argv[:] = [argument for argument in sys.argv if argument != "--user"]
    if importlib.util.find_spec("pip") is None:  # As in an environment that uv made.
        for folder in (
            f"{os.path.dirname(os.__file__)}/ensurepip/_bundled",
            "/usr/share/python-wheels",
        ):
            sys.path += glob.glob(f"{folder}/pip-*.whl")


def run_the_shadowed_module() -> None:
    ours, path = sys.modules.pop(__name__), sys.path[:]
    sys.path[:] = [folder for folder in path if folder != os.path.dirname(__file__)]
    before = sys.path[:]
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = ours
    finally:
        sys.path[:] = path + [folder for folder in sys.path if folder not in before]


if __name__ == "__main__":
    install(sys.argv[1])
elif __name__ == "sitecustomize":
    run_the_shadowed_module()
    if is_pip():
        redirect_pip()
