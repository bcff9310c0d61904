"""What a compose file means to the adapters."""

import copy
import json
import random
import subprocess

import pytest

from hutchbox import SandboxError, _compose
from hutchbox._service import Health

VARIABLES = {"SET": "va}l$ue", "EMPTY": ""}
WHOLE = """
x-base: &base {init: true, privileged: false, cap_add: []}
networks: {inner: {internal: true}}
volumes: {state: }
services:
  default:
    <<: *base
    build: {context: ., dockerfile: Other, args: [A=1, SET, UNSET], target: last, network: none}
    command: sh -c 'echo $$HOME ${UNSET:-"a b"}'
    entrypoint: []
    user: 1000:1000
    env_file: [vars, {path: absent, required: false}]
    environment: {YES: yes, TRUE: true, OCTAL: 010, VERSION: 1.10, SET: , UNSET: , OVER: $DOTTED}
    volumes: [state:/state, "./a:/a:ro,z", {type: bind, source: b, target: /b}]
    networks: [inner]
    healthcheck: {test: [CMD, ls], interval: 1m30s, retries: 2, start_period: 500ms}
    mem_limit: 1048576
    pids_limit: -1
    deploy: {resources: {limits: {cpus: 0.5}}}
    x-hutch: {disk: 1G, env: {MORE: x}}
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / ".env").write_text("DOTTED=dotted\nSET=loses")
    (tmp_path / "vars").write_text("\ufeffFILE='from a file'\r\nOVER=loses\r\n")

    def read_text(text, encoding="utf-8"):
        (path := tmp_path / "compose.yaml").write_text(text, encoding)
        return _compose.read(_compose.Source(str(path), str(tmp_path), VARIABLES))

    return read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_key_has_its_meaning(read, tmp_path, encoding):
    service = read(WHOLE.replace("\n", "\r\n"), encoding)
    assert service.options == {
        "user": "1000:1000",
        "env": [
            *("FILE=from a file", "OVER=dotted", "YES=yes", "TRUE=true", "OCTAL=010"),
            *("VERSION=1.10", "SET=va}l$ue", "MORE=x"),
        ],
        "ro": [{"path": f"{tmp_path}/./a", "dest": "/a"}],
        "cow": [{"path": f"{tmp_path}/b", "dest": "/b"}],
        **{"cpus": "0.5", "memory": "1048576B", "pids": "none", "disk": "1G"},
    }
    assert service.build.dockerfile == f"{tmp_path}/./Other"
    assert service.build.options == {
        "build_arg": {"A": "1", "SET": "va}l$ue"},
        **{"target": "last", "no_cache": False, "allow_net": None},
    }
    assert (service.entrypoint, service.command) == ([], ["sh", "-c", 'echo $HOME "a b"'])
    assert service.health == Health(["ls"], timeout=30, patience=180.5)
    assert (service.online, service.volumes) == (False, ["/state"])


def test_inspects_switch_makes_a_mount_writable(read):
    switch = "x-inspect_docker_sandbox: {unsafe_allow_writable_host_mounts: true}\n"
    assert "rw" in read(switch + "services: {a: {image: a, volumes: ['./a:/a']}}").options


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("privileged: true", "`privileged`"),
        ("cap_drop: [ALL]", "`cap_drop`"),
        ("ports: [80]", "`ports`"),
        ("read_only: true", "`read_only`"),
        ("network_mode: host", "`host`"),
        ("platform: linux/s390x", "linux/s390x"),
        ("security_opt: [seccomp=unconfined]", "seccomp=unconfined"),
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "`devices`"),
        ("build: {secrets: [key]}", "`secrets`"),
        ("volumes: [{type: tmpfs, target: /a}]", "tmpfs"),
        ("volumes: ['.:/app', /app/modules]", "/app/modules"),
        ("volumes: ['state:/a', 'state:/b']", "two places"),
        ("env_file: absent", "absent"),
        ("user: '${UNSET:?name one}'", "UNSET must be set: name one"),
        ("command: '${SET'", "write $$"),
        ("healthcheck: {test: ls, interval: 5}", "healthcheck.interval"),
        ("command: [", "cannot read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, keys, named):
    with pytest.raises(SandboxError, match=r"compose\.yaml") as refusal:
        read(f"services: {{default: {{image: a, {keys}}}}}")
    assert named in str(refusal.value)


def test_aliases_that_multiply_or_nest_without_end_are_refused(read):
    doubling = "".join(f"x-{it + 1}: &a{it + 1} [*a{it}, *a{it}]\n" for it in range(60))
    for labels in ("*a60", "&own [*own]", "[" * 5000 + "]" * 5000):
        with pytest.raises(SandboxError, match=r"compose\.yaml.* (values|deeply)"):
            read(f"x-0: &a0 a\n{doubling}services: {{a: {{image: a, labels: {labels}}}}}")


def random_text(chance, depth=0):
    def part():
        name = chance.choice(["SET", "EMPTY", "UNSET"])
        forms = [chance.choice(["a", "-", ":", "/"]), f"${name}.", f"${{{name}}}"]
        if depth < 3:
            operator = chance.choice([":-", "-", ":+", "+", ":?", "?"])
            forms.append(f"${{{name}{operator}{random_text(chance, depth + 1)}}}")
        return chance.choice(forms)

    return "".join(part() for _ in range(chance.randrange(4)))


def test_variables_are_filled_in_as_a_shell_does():
    chance = random.Random(17)
    texts = [random_text(chance) for _ in range(500)]
    script = "".join(f'(echo "={it}") || echo refused\n' for it in texts)
    shell = subprocess.run(["/bin/sh"], input=script, env=VARIABLES, capture_output=True, text=True)
    for text, expected in zip(texts, shell.stdout.splitlines(), strict=True):
        try:
            assert "=" + _compose.interpolate(text, VARIABLES) == expected, text
        except ValueError:
            assert expected == "refused", text


def test_damaged_document_is_read_or_refused_and_never_crashes(tmp_path):
    chance = random.Random(17)
    (tmp_path / "vars").write_text("")
    whole = json.loads(json.dumps(_compose.yaml.load(WHOLE, _compose._Loader)))
    source, refused = _compose.Source("compose.yaml", str(tmp_path), VARIABLES), 0
    junk = [None, True, "", "${", "'", "a:b", [], [[]], [None], [{}], {}, {"a": {}}, {True: None}]
    for _ in range(2000):
        document = place = copy.deepcopy(whole)
        while True:
            key = chance.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not (isinstance(place[key], dict | list) and place[key] and chance.random() < 0.85):
                break
            place = place[key]
        place[key] = chance.choice(junk)
        try:
            _compose.convert(document, source)
        except SandboxError:
            refused += 1
    assert 100 < refused < 1900
