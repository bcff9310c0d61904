"""Tiny wheels for pip to install without an index."""

import io
import zipfile
from pathlib import Path

from harness import Hutch

INSTALL = "install --no-index --find-links /wheels"


def add_wheel(hutch: Hutch, name: str, version: int, requires: str | None = None) -> Path:
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"version = {version}\ndef main(): print(version)",
        f"{info}/METADATA": metadata + (f"Requires-Dist: {requires}\n" if requires else ""),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        f"{info}/RECORD": "",
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return hutch.write(f"wheels/{name}-{version}-py3-none-any.whl", content.getvalue())
