"""An option is declared once, and is then a flag, a config key, a keyword and part of the log."""

import json
import re

import pytest

from audit_log import records
from hutchbox import Sandbox, SandboxError

pytestmark = pytest.mark.once

# A value for each placeholder of the help. Any other takes a word, or a path that is not there.
SAMPLES = {
    "": True,
    "N": "7",
    "N[/DURATION]": "7/1s",
    "SIZE": "7M",
    "DURATION": "7s",
    "RANGE": "10.0.0.0/8",
    "HOST[:PORT]": "localhost:7",
    "LAYER": "cgroup",
    "KEY=VALUE": "key=value",
    "PROGRAM": "./missing",
}
NOT_LOGGED = {"audit", "etc", "label", "name", "quiet", "report"}


def test_every_flag_is_a_config_key_and_a_keyword_and_is_logged(hutch, sdk, monkeypatch):
    declared = re.findall(
        r"(?m)^ +(?:-\w, )?--([a-z-]+)(?: <(.+)>)?$", hutch.call("run", "--help").out
    )
    options = {
        flag.replace("-", "_"): SAMPLES.get(placeholder, flag.replace("-", "_"))
        for flag, placeholder in declared
        if flag not in ("config", "dry-run", "help")
    }
    options |= {"preset": "pypi", "secret": "PATH@a.test"}
    assert {"ro", "max_net_bytes", "ask", "quiet"} < options.keys()
    flags = [
        "--" + key.replace("_", "-") + ("" if value is True else f"={value}")
        for key, value in options.items()
    ]
    config = options | {key: [options[key]] for key in ("env", "etc", "label")}
    file = hutch.write("box.json", json.dumps(config))

    # None of these starts, as the paths are missing, and each is logged all the same.
    for line in ("start", *flags), ("start", "--config", file), ("mcp", *flags):
        assert hutch.call(*line).code == 125
    monkeypatch.chdir(hutch.folder)
    with pytest.raises(SandboxError):
        Sandbox(**config)

    first, *others = (start["options"] for start in records(hutch.folder / "audit", "start"))
    assert first.keys() == options.keys() - NOT_LOGGED
    assert first["rootfs"] == str(hutch.folder / "rootfs")
    assert others == [first] * 3
