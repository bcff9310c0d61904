"""`hutch image build`: what each instruction does, the cache, and what is refused."""

import codecs
import json
import signal
import socket
import subprocess
import threading

import pytest

import images
from builds import Builder
from harness import PATIENCE_SECONDS


@pytest.fixture
def builder(contained, busybox):
    return Builder(contained, busybox)


def test_a_built_image_runs_with_its_files_and_settings(builder):
    builder.write("greet.sh", 'echo "$GREETING, $1, from $(id -un) in $PWD: $(cat made)"\n')
    built = builder.build("""
        FROM $BASE
        ENV GREETING="Good day"
        WORKDIR /srv
        WORKDIR app
        COPY greet.sh .
        RUN echo loud && echo $(id -u) > made && rm /bin/vi
        USER app
        ENTRYPOINT ["sh", "greet.sh"]
        CMD ["Ada"]
    """)
    assert built.out.startswith("sha256:")
    assert "\nloud\n" in built.stderr
    printed = builder.hutch.run("--image", builder.tag).out
    assert printed == "Good day, Ada, from app in /srv/app: 0"
    assert builder.sh("ls /bin/vi /bin/sh 2>/dev/null; true") == "/bin/sh"


@pytest.mark.once
def test_settings_are_recorded_as_docker_records_them(builder):
    builder.make("""
        FROM $BASE
        MAINTAINER Ada <ada@example.com>
        ARG PORT=80 SECRET=hush
        ENV A=1 B="two words" C=${A:-unset}
        ENV OLD style $A
        LABEL "a b"=c port=$PORT
        EXPOSE $PORT 53/UDP 8000-8001
        VOLUME ["/data"]
        STOPSIGNAL SIGINT
        HEALTHCHECK --interval=1m30s --retries=2 CMD true
        SHELL ["/bin/ash", "-ec"]
        ENTRYPOINT exec $A
    """)
    config = builder.config()
    assert config["author"] == "Ada <ada@example.com>"
    assert config["config"]["Env"].pop(0).startswith("PATH=")
    assert config["config"] == {
        "Env": ["A=1", "B=two words", "C=unset", "OLD=style 1"],
        "Labels": {"a b": "c", "port": "80"},
        "ExposedPorts": {"80/tcp": {}, "53/udp": {}, "8000/tcp": {}, "8001/tcp": {}},
        "Volumes": {"/data": {}},
        "StopSignal": "SIGINT",
        "Healthcheck": {"Test": ["CMD-SHELL", "true"], "Interval": 90 * 10**9, "Retries": 2},
        "Shell": ["/bin/ash", "-ec"],
        "Entrypoint": ["/bin/ash", "-ec", "exec $A"],
    }
    assert len(config["rootfs"]["diff_ids"]) == 1


@pytest.mark.once
def test_arguments_reach_a_run_but_not_the_image(builder):
    dockerfile = """
        ARG GLOBAL=outer UNDECLARED=no
        FROM $BASE
        ARG GLOBAL GIVEN=default PASSED TARGETARCH
        RUN echo "$GLOBAL $GIVEN $PASSED $TARGETARCH [$UNDECLARED$SLIP] $no_proxy" > /seen
    """
    given = ["GIVEN=a=b", "PASSED", "SLIP=1", "no_proxy=here"]
    built = builder.build(
        dockerfile, *(f"--build-arg={it}" for it in given), env={"PASSED": "hush"}
    )
    assert len(built.messages("no ARG")) == len(built.messages("SLIP")) - 1 == 1
    assert builder.sh("cat /seen") == f"outer a=b hush {images.ARCHITECTURE} [] here"
    assert "hush" not in json.dumps(builder.config())


@pytest.mark.once
def test_heredocs_are_scripts_input_and_files(builder):
    builder.make("""
        FROM $BASE
        WORKDIR /out
        ARG WHO=Ada
        RUN <<EOF
        # Not a comment of the Dockerfile's.
        echo "$WHO" > script
        EOF
        RUN cat > first <<'A' && cat << B > second
        $WHO
        A
        $WHO
        B
        RUN <<EOF
        #!/bin/awk -f
        BEGIN { print 6 * 7 > "awk" }
        EOF
        COPY <<expanded <<-"plain" ./
        "$WHO" \\$WHO \\n
        expanded
        \t$WHO
        \tplain
    """)
    assert builder.sh("grep . *").splitlines() == [
        "awk:42",
        'expanded:"Ada" $WHO \\n',
        "first:$WHO",
        "plain:$WHO",
        "script:Ada",
        "second:Ada",
    ]
    assert builder.layer_names()[4] == ["out", "out/awk"]


def test_stages_give_files_and_settings_and_unused_ones_are_left_out(builder):
    dockerfile = """
        FROM $BASE AS Tools
        ENV FROM_TOOLS=yes
        RUN mkdir -m 700 /made && echo one > /made/a && ln /made/a /made/b && chown -R app /made
        FROM tools AS unused
        RUN false
        FROM tools AS more
        RUN echo $FROM_TOOLS > /said && ln -s /said /link
        FROM scratch
        COPY --from=$BASE /bin /bin
        COPY --from=0 /made /kept
        COPY --from=MORE link /
    """.replace("--from=$BASE", f"--from={builder.base}")
    builder.make(dockerfile)
    assert builder.sh("stat -c '%u %h' /kept/*; cat /link") == "1000 2\n1000 2\nyes"
    builder.make(dockerfile, "--target", "tools")
    assert builder.sh("cat /made/a /said; true") == "one"
    assert builder.build(dockerfile, "--target", "unused").code == 1
    builder.build(dockerfile, "--target", "toolz").assert_refused("toolz", "tools, unused, more")


def test_a_step_runs_again_only_if_what_it_depends_on_has_changed(builder):
    dockerfile = """
        FROM $BASE
        LABEL version=1
        RUN echo ran first | tee /first
        COPY data /data/
        ARG FLAVOUR
        RUN echo ran second
    """

    def ran(*options):
        built = builder.build(dockerfile, *options)
        return built.out, [it[4:] for it in built.stderr.splitlines() if it.startswith("ran ")]

    builder.hutch = builder.hutch.within("env", f"XDG_STATE_HOME={builder.hutch.mkdir('state')}")
    builder.write("data/a", "one")
    digest, steps = ran()
    assert steps == ["first", "second"]
    builder.write("data/a", "one")
    builder.write("unrelated")
    assert ran() == (digest, [])
    builder.write("data/a", "two")
    assert ran()[1] == ["second"]
    builder.write("data/a", "two", 0o755)
    assert ran()[1] == ["second"]
    assert builder.sh("stat -c %a /data/a; cat /data/a") == "755\ntwo"
    assert ran("--build-arg", "FLAVOUR=mint")[1] == ["second"]
    dockerfile = dockerfile.replace("version=1", "version=2")
    assert ran()[1] == []
    assert ran("--no-cache")[1] == ["first", "second"]
    assert "step" not in builder.hutch.call("image", "list").out
    assert builder.hutch.call("image", "prune").code == 0
    assert builder.sh("cat /first") == "ran first"
    assert ran()[1] == ["first", "second"]


def test_a_failed_step_is_named_and_leaves_the_old_image_and_the_cache(builder):
    start = f"FROM $BASE\nRUN echo ran {builder.tag} | tee /old\n"
    builder.make(start)
    failed = builder.build(start + "RUN rm /old && exit 3\nRUN echo never")
    assert (failed.code, failed.stdout) == (3, "")
    assert failed.messages("Dockerfile line 4")
    assert "never" not in failed.stderr
    assert "\nran" not in failed.stderr
    assert builder.sh("cat /old") == f"ran {builder.tag}"
    assert builder.build(start + "RUN rm /old && exit 3").code == 3
    missing = builder.build(start + 'RUN ["absent"]')
    assert missing.code == 127
    assert missing.messages("line 4: the image lacks absent")


@pytest.mark.once
def test_quiet_shows_only_the_output_of_a_step_that_fails(builder):
    assert builder.build("FROM $BASE\nRUN echo a; echo b >&2", "-q", "--no-cache").stderr == ""
    failed = builder.build("FROM $BASE\nRUN echo $((6 * 7)); false", "-q")
    assert failed.code == 1
    assert "42" in failed.stderr


@pytest.mark.once
def test_the_network_is_off_unless_it_is_allowed(builder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        fetch = f"wget -qO /got http://localhost:{port}/"
        allowed = ("--allow-net", f"localhost:{port}")
        refused = builder.build(f"FROM $BASE\nRUN {fetch}")
        assert refused.code == 1
        assert refused.messages("--allow-net")
        assert builder.build(f"FROM $BASE\nRUN --network=none {fetch}", *allowed).code == 1

        def answer():
            with server.accept()[0] as client:
                client.recv(4096)
                client.sendall(b"HTTP/1.0 200 OK\r\n\r\nhello")

        threading.Thread(target=answer, daemon=True).start()
        builder.make(f"FROM $BASE\nRUN {fetch}", *allowed)
    assert builder.sh("cat /got") == "hello"
    assert builder.layer_names()[1:] == [["got"]]


@pytest.mark.once
def test_a_step_that_may_have_gone_without_something_runs_again_under_other_rules(builder):
    """`apt-get update` and `curl URL | sh` both succeed without a network."""
    dockerfile = f"""
        FROM $BASE
        RUN --network=none echo ran offline; : {builder.tag}
        RUN echo ran online
    """

    def ran(*options):
        built = builder.build(dockerfile, *options)
        assert built.code == 0, built
        return [it[4:] for it in built.stderr.splitlines() if it.startswith("ran ")]

    one, two = "--allow-net=localhost:1", "--allow-net=localhost:2"
    assert ran() == ["offline", "online"]
    assert ran(one) == ran(one, two) == ran(one, "--max-net-bytes=1K") == ["online"]
    assert ran(two, one, "--memory=1G") == []
    for note in ("first", "second"):
        builder.hutch.write("rules.rego", f"package agent.sandbox\n# {note}\nallow := true\n")
        assert ran("--policy=rules.rego") == ["offline", "online"]
    assert ran("--policy=rules.rego") == []


@pytest.mark.once
def test_each_run_has_the_limits_and_is_audited(builder):
    late = builder.build("FROM $BASE\nRUN sleep 200", "--timeout", "100ms")
    assert late.code == 124
    assert late.messages("--timeout")
    builder.make("FROM $BASE\nRUN echo one\nRUN echo two", "--audit", "log", "--no-cache")
    log = (builder.hutch.folder / "log").read_text()
    assert "echo one" in log
    assert "echo two" in log
    assert builder.hutch.call("audit", "verify", "log").code == 0


def test_what_a_run_mounts_stays_out_of_the_image(builder):
    builder.write("lock", "pinned\n")
    builder.make("""
        FROM $BASE AS tools
        RUN mkdir /tools && echo tool > /tools/t
        FROM $BASE
        RUN mkdir /var/cache && touch /var/cache/before && ln -s cache /var/link
        WORKDIR /app
        RUN --mount=type=cache,target=/var/link --mount=type=cache,target=/root/.cache/pip,uid=7 \\
            --mount=type=bind,source=lock,target=lock --mount=from=tools,src=/tools,dst=/t \\
            --mount=type=tmpfs,target=/scratch \\
            (ls /var/cache; stat -c %u /root/.cache/pip; cat lock /t/t) > seen \\
            && touch /var/cache/new /root/.cache/pip/new /scratch/new
    """)
    assert builder.sh("cat seen; ls /var/cache") == "7\npinned\ntool\nbefore"
    assert set(builder.layer_names()[-1]) - {"root", "var"} == {"app", "app/seen"}


@pytest.mark.once
def test_an_interrupt_ends_the_build_even_if_the_step_would_exit_with_0(builder):
    builder.write(
        "Dockerfile", f"FROM {builder.base}\nRUN trap 'exit 0' INT; echo ready; sleep 200\n"
    )
    argv = (builder.hutch.binary, "image", "build", "-t", builder.tag, "context")
    with subprocess.Popen(**builder.hutch._popen_options(argv, {})) as build:
        assert "ready\n" in iter(build.stderr.readline, "")
        build.send_signal(signal.SIGINT)
        assert build.wait(PATIENCE_SECONDS) == 130
    assert builder.tag not in builder.hutch.call("image", "list").out


def test_single_user_builds_with_no_subordinate_ids(hutch, busybox):
    builder = Builder(hutch, busybox)
    builder.write("file")
    dockerfile = "FROM $BASE\nCOPY --chown=app file /\nRUN touch /made\n"
    builder.make(dockerfile, "--single-user")
    assert builder.sh("stat -c %u /file /made", "--single-user") == "0\n0"
    builder.build(dockerfile + "USER app\nRUN true", "--single-user").assert_refused("line 6")


@pytest.mark.once
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("ONBUILD RUN true", "ONBUILD"),
        ("apt-get install x", "APT-GET is not an instruction"),
        ("RUN --mount=type=secret,id=a true", "type=secret"),
        ("RUN --security=insecure true", "--security"),
        ("RUN --network=host true", "--allow-net"),
        ("ADD http://localhost:1/a /", "URL"),
        ("COPY --parents a /", "--parents"),
        ("COPY --chown app a /", "--chown=VALUE"),
        ("COPY a", "a source and a destination"),
        ("COPY a /b # why", "comment"),
        ("COPY --from=last a /", "comes later"),
        ("ENV A=1 B", "B has no value"),
        ('ENV A="open', 'closing "'),
        ("WORKDIR ${A:1:2}", "${A:1"),
        ("SHELL bash -c", "JSON"),
        ("RUN <<EOF", "never ends"),
        ("FROM --platform=linux/s390x scratch AS last2\nFROM last2", "linux/s390x"),
    ],
)
def test_a_mistake_is_refused_by_line_before_any_step_runs(builder, line, named):
    target = "last2" if "last2" in line else "first"
    dockerfile = f"FROM $BASE AS first\nRUN echo started\n{line}\nFROM scratch AS last\n"
    result = builder.build(dockerfile, "--target", target)
    result.assert_refused("Dockerfile line 4", named)
    assert "started" not in result.stderr


@pytest.mark.once
def test_bad_options_and_bases_are_refused(builder):
    for option in ("--rw=.", "--env=A=1", "--image=a", "--name=a"):
        builder.build("FROM $BASE", option).assert_refused(option.split("=")[0])
    builder.hutch.write("grants.toml", 'rw = ["."]\n')
    builder.build("FROM $BASE", "--config", "grants.toml").assert_refused("--rw")
    builder.hutch.call("image", "build", "-t", "Not A Name", "context").assert_refused("Not A Name")
    builder.hutch.call("image", "build", "-t", "a", ".").assert_refused("Dockerfile", "-f")
    builder.build("# nothing").assert_refused("no FROM")
    builder.build("FROM $UNSET").assert_refused("line 2", "--build-arg")
    doubling = "FROM scratch\nENV A=a\n" + "ENV A=$A$A\n" * 60
    builder.build(doubling).assert_refused("4 MiB")
    builder.build("FROM scratch\nEXPOSE" + " 1-65535" * 9999).assert_refused("4 MiB")
    many = " ".join(f"A{it}=1" for it in range(5000))
    builder.build(f"FROM scratch\nENV {many}").assert_refused("4096")
    triggers = images.layout(builder.hutch.folder / "base", [images.layer([])], OnBuild=["RUN a"])
    builder.build(f"FROM {triggers}").assert_refused("ONBUILD")


@pytest.mark.once
def test_a_dockerfile_is_read_however_it_was_saved_and_wherever_it_lies(builder):
    text = f"from {builder.base}\n\n  run echo a \\ \n  # b\n  c > /f\nCOPY <<E /g\nd\nE"
    digest = builder.build(text).out
    assert builder.sh("cat /f /g") == "a c\nd"
    build = ("image", "build", "-t", builder.tag, "context", "-f")
    for saved in (
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
        ("# escape=`\n" + text.replace("\\", "`")).encode(),
    ):
        assert builder.hutch.call(*build, builder.hutch.write("other", saved)).out == digest
    assert builder.hutch.call(*build, "-", input=text).out == digest


@pytest.mark.once
def test_a_policy_rules_on_each_run(builder):
    rule = 'deny contains "no" if contains(json.marshal(input), "forbidden")'
    builder.hutch.write("agent.rego", f"package agent.sandbox\n\n{rule}\n")
    builder.make("FROM $BASE\nRUN touch /permitted", "--policy", "agent.rego")
    refused = builder.build("FROM $BASE\nRUN touch /forbidden", "--policy", "agent.rego")
    assert refused.code == 126
    assert refused.messages("line 3")
