"""OpenTelemetry: what a collector gets, and that a bad one costs the workload nothing."""

import os
import signal
import socket
import ssl
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import host
from collector import collecting, values
from hutchbox import Pool, Sandbox
from lab import certify
from odd_hosts import installed

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
ALLOW_READS = 'package agent.sandbox\nallow if input.action == "read_file"\n'
tracer = TracerProvider().get_tracer("tests")


@pytest.fixture
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture
def traced(sdk, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    return collector


def ids(span):
    context = span.get_span_context()
    return context.trace_id.to_bytes(16), context.span_id.to_bytes(8)


def exporters(ancestor=None):
    def is_exporter(pid):
        try:
            return b"\0export-traces" in Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return False

    return list(filter(is_exporter, host.descendants(ancestor or os.getpid())))


def test_a_run_is_a_child_of_a_span_of_the_real_sdk(hutch, collector):
    carrier = {}
    with tracer.start_as_current_span("agent") as agent:
        TraceContextTextMapPropagator().inject(carrier)
    env = {**collector.env, "TRACEPARENT": carrier["traceparent"], "TRACESTATE": "team=blue"}
    result = hutch.sh("exit 3", "--label", "user=ann", "--timeout", "90", "--name", "job", env=env)
    assert result.code == 3
    span = collector.sandbox()
    assert (span.trace_id, span.parent_span_id) == ids(agent)
    assert span.trace_state == "team=blue"
    assert (span.status.code, span.status.message) == (Status.STATUS_CODE_ERROR, "exit code 3")
    assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6 >= result.report["wall_ms"]
    expected = {
        "hutch.sandbox.id": result.report["id"],
        "hutch.sandbox.name": "job",
        "hutch.label.user": "ann",
        "hutch.status": "exited",
        "hutch.limit.timeout_ms": 90000.0,
        "hutch.enforced.seccomp": "default",
        "hutch.dropped_spans": 0,
        "process.command_line": "/bin/sh -c exit 3",
        "process.exit.code": 3,
    }
    assert expected.items() <= values(span.attributes).items()


def test_a_plain_run_is_traced_and_sees_nothing_of_it(hutch, collector):
    env = {**collector.env, "OTEL_EXPORTER_OTLP_HEADERS": "key=hush", "TRACEPARENT": "garbled"}
    look = ("run", "--", "/bin/sh", "-c", "env; ls /proc/self/fd")
    assert hutch.call(*look, env=env).out == hutch.call(*look).out
    span = collector.sandbox()
    assert (span.parent_span_id, span.status.code) == (b"", Status.STATUS_CODE_UNSET)
    [post] = collector.posts
    assert (post.path, post.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
    assert values(post.request.resource_spans[0].resource.attributes) == {"service.name": "hutch"}


@pytest.mark.once
def test_the_standard_variables_shape_the_request(hutch, collector):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/general",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/own/path",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Basic%20a2V5==, x-team = blue",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=loses,region=a%2Cb",
        "OTEL_SERVICE_NAME": "agents",
        "OTEL_TRACES_EXPORTER": "console,otlp",
    }
    assert not hutch.run("/bin/true", env=env).messages("OTEL")
    collector.sandbox()
    [post] = collector.posts
    assert post.path == "/own/path"
    headers = {"authorization": "Basic a2V5==", "x-team": "blue", "content-encoding": "gzip"}
    assert headers.items() <= post.headers.items()
    resource = values(post.request.resource_spans[0].resource.attributes)
    assert resource == {"service.name": "agents", "region": "a,b"}


@pytest.mark.once
@pytest.mark.parametrize(
    ("variables", "is_traced", "warning"),
    [
        ({"TRACEPARENT": f"00-{TRACE}-{PARENT}-01"}, True, None),
        ({"TRACEPARENT": f"00-{TRACE}-{PARENT}-00"}, False, None),
        (
            {"TRACEPARENT": f"00-{TRACE}-{PARENT}-00", "OTEL_TRACES_SAMPLER": "always_on"},
            True,
            None,
        ),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, False, None),
        ({"OTEL_SDK_DISABLED": "TRUE"}, False, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, False, None),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False, None),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, False, "http/protobuf"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1"}, False, "http://"),
        ({"OTEL_EXPORTER_OTLP_HEADERS": "Bearer hush"}, False, "name=value"),
        ({"OTEL_EXPORTER_OTLP_CERTIFICATE": "missing.pem"}, False, "missing.pem"),
        ({"OTEL_EXPORTER_OTLP_TIMEOUT": "5s"}, True, "milliseconds"),
    ],
)
def test_a_setting_turns_it_off_or_is_one_warning(hutch, collector, variables, is_traced, warning):
    with hutch.running("echo ready; cat", env={**collector.env, **variables}) as process:
        assert host.eventually(lambda: bool(exporters(process.pid)) == is_traced)
        _, stderr = process.communicate("")
    assert process.returncode == 0
    said = [line for line in stderr.splitlines() if "OTEL_" in line]
    assert [warning in line for line in said] == ([True] if warning else [])
    assert "hush" not in stderr
    if is_traced:
        collector.sandbox()


@pytest.mark.once
def test_https_needs_a_trusted_certificate_and_can_show_its_own(hutch):
    folder = hutch.folder
    certify(folder, "authority", "-addext", "keyUsage=keyCertSign")
    signed = ("-CA", "authority.pem", "-CAkey", "authority.key")
    leaf = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    certify(folder, "peer", *signed, *leaf)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "authority.pem")
    tls.load_cert_chain(folder / "peer.pem", folder / "peer.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    with collecting(tls) as collector:
        env = {
            **collector.env,
            "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": "peer.pem",
            "OTEL_EXPORTER_OTLP_CLIENT_KEY": "peer.key",
            "OTEL_LOG_LEVEL": "debug",
        }
        assert "certificate" in hutch.run("/bin/true", env=env).messages("not exported")[0]
        assert not collector.posts
        hutch.run("/bin/true", env={**env, "OTEL_EXPORTER_OTLP_CERTIFICATE": "authority.pem"})
        collector.sandbox()


@pytest.mark.once
def test_only_a_passing_failure_is_tried_again(hutch, collector):
    env = {**collector.env, "OTEL_LOG_LEVEL": "debug"}
    collector.statuses = [400]
    assert hutch.run("/bin/true", env=env).messages("400")
    assert not collector.posts
    collector.statuses = [503]
    assert not hutch.run("/bin/true", env=env).messages("not exported")
    collector.sandbox()


def test_a_date_in_retry_after_is_waited_for(hutch, collector):
    date = int(time.time()) + 3
    collector.statuses, collector.retry_after = [429], formatdate(date, usegmt=True)
    hutch.run("/bin/true", env=collector.env)
    collector.sandbox()
    assert len(collector.arrivals) == 2
    assert collector.arrivals[1] >= date


def test_a_collector_on_this_machine_is_not_left_to_a_proxy(hutch, collector):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"), url)
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://localhost:{collector.server_port}"
        hutch.run("/bin/true", env=env)
        collector.sandbox()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_the_exporter_loads_no_name_service_of_the_host(hutch, collector):
    """A real one, such as nss-myhostname, may or may not crash a static program. This one does."""
    source = hutch.write("module.c", "__attribute__((constructor)) void f() { __builtin_trap(); }")
    assert hutch.outside("gcc", "-shared", "-o", "libnss_crash.so.2", source).code == 0
    order = hutch.write("nsswitch.conf", "hosts: crash files\n")
    binds = ("--dev-bind", "/", "/", "--bind", order, "/etc/nsswitch.conf")
    odd = hutch.within(installed("bwrap"), *binds, "env", f"LD_LIBRARY_PATH={hutch.folder}")
    assert odd.outside("getent", "hosts", "localhost").code > 128
    url = f"http://localhost:{collector.server_port}"
    odd.run("/bin/true", env={"OTEL_EXPORTER_OTLP_ENDPOINT": url})
    collector.sandbox()


@pytest.mark.once
def test_a_silent_collector_holds_up_neither_the_exit_nor_a_stream(hutch, collector, orphans):
    collector.answering.clear()
    env = {**collector.env, "OTEL_EXPORTER_OTLP_TIMEOUT": "0"}
    ours, theirs = os.pipe()
    assert hutch.run("/bin/echo", "done", env=env, pass_fds=[theirs]).out == "done"
    os.close(theirs)
    with open(ours, "rb") as pipe:
        assert pipe.read() == b""
    collector.sandbox()
    assert exporters()
    collector.answering.set()
    assert host.eventually(lambda: not exporters())


@pytest.mark.once
@pytest.mark.parametrize("listens", [True, False], ids=["silent", "absent"])
def test_the_exporter_gives_up_by_itself(hutch, orphans, listens):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "700",
        }
        with hutch.running("echo ready; cat", env=env) as process:
            assert host.eventually(exporters)
            process.communicate("")
        assert process.returncode == 0
        assert host.eventually(lambda: not exporters())


def test_cells_commands_and_decisions_lie_below_the_sandbox(traced, tmp_path):
    policy = tmp_path / "policy.rego"
    policy.write_text('package agent.sandbox\ndeny if input.argv[0] == "rm"\n')
    with (
        tracer.start_as_current_span("agent") as agent,
        Sandbox(policy=policy, env={"TOKEN": "hush"}, quiet=True) as box,
    ):
        box.run_python("password = 'hush'")
        box.run_python("raise KeyError(password)")
        box.files.write("file", "hush")
        box.run(["echo", "x" * 300, "hush"], env={"OTHER": "hush"})
        box.run(["rm", "file"])
    sandbox = traced.sandbox()
    assert (sandbox.trace_id, sandbox.parent_span_id) == ids(agent)
    below = [span for span in traced.spans() if span != sandbox]
    assert {(it.trace_id, it.parent_span_id) for it in below} == {(ids(agent)[0], sandbox.span_id)}
    assert [span.status.message for span in traced.spans("hutch.cell")] == ["", "KeyError"]
    lines = [values(it.attributes)["process.command_line"] for it in traced.spans("hutch.command")]
    assert lines == ["echo " + "x" * 251 + "…"]
    decisions = [values(span.attributes) for span in traced.spans("hutch.decision")]
    actions = [decision["hutch.request.action"] for decision in decisions]
    assert actions == ["run_code", "run_code", "run_command", "run_command"]
    assert decisions[-1]["hutch.request.argv"] == "rm file"
    assert "hutch.policy" in [event.name for event in sandbox.events]
    assert not any(b"hush" in post.request.SerializeToString() for post in traced.posts)


def test_a_connection_is_a_span_with_its_bytes(traced):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with Sandbox(allow_net=f"localhost:{port}", quiet=True) as box:
            box.run_python(f"import socket; s = socket.create_connection(('localhost', {port}))")
            box.run_python("s.sendall(b'hello'); s.close()")
            with server.accept()[0] as peer:
                assert peer.makefile("rb").read() == b"hello"
    sandbox = traced.sandbox()
    [span] = traced.spans("hutch.connection")
    assert (span.parent_span_id, span.kind) == (sandbox.span_id, Span.SPAN_KIND_CLIENT)
    assert {"server.port": port, "hutch.sent_bytes": 5}.items() <= values(span.attributes).items()


def test_a_cell_links_to_the_span_that_asked_for_it(traced):
    with (
        tracer.start_as_current_span("agent"),
        Sandbox(quiet=True) as box,
        tracer.start_as_current_span("step") as step,
    ):
        box.run_python("1")
    sandbox = traced.sandbox()
    [cell] = traced.spans("hutch.cell")
    assert cell.parent_span_id == sandbox.span_id
    assert [(link.trace_id, link.span_id) for link in cell.links] == [ids(step)]


def test_a_pooled_job_joins_the_trace_of_its_caller(traced):
    with (
        Pool(size=1, quiet=True) as pool,
        pool.sandbox() as box,
        tracer.start_as_current_span("request") as request,
    ):
        box.run_python("1")
        box.run("true")

    def sandboxes():
        spans = traced.spans("hutch.sandbox")
        return [it for it in spans if values(it.attributes)["hutch.sandbox.id"] == box.id]

    assert host.eventually(sandboxes)
    [sandbox], [cell], [command] = sandboxes(), *map(traced.spans, ("hutch.cell", "hutch.command"))
    for job in cell, command:
        assert (job.trace_id, job.parent_span_id) == ids(request)
        assert [link.span_id for link in job.links] == [sandbox.span_id]


def test_spans_are_sent_while_the_sandbox_runs(traced, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    with Sandbox(quiet=True) as box:
        box.run("true")
        assert host.eventually(lambda: traced.spans("hutch.command"))
        assert not traced.spans("hutch.sandbox")


def test_a_killed_supervisor_leaves_its_open_spans_as_errors(traced):
    with Sandbox(quiet=True) as box:
        box.run("sleep 600", background=True)
        os.kill(box.info()["pid"], signal.SIGKILL)
        sandbox = traced.sandbox()
    for span in sandbox, *traced.spans("hutch.command"):
        assert span.status.code == Status.STATUS_CODE_ERROR
        assert "supervisor" in span.status.message
    assert len(traced.spans()) == 2


@pytest.mark.once
def test_a_stuck_exporter_costs_only_spans_and_they_are_counted(hutch, collector):
    opens, data = 3000, hutch.write("data/file")
    options = ("--ro", data.parent, "--policy", hutch.write("policy.rego", ALLOW_READS))
    script = f"echo ready; read go; for i in $(seq {opens}); do : < {data}; done; echo done"
    with hutch.running(script, *options, env=collector.env) as process:
        assert host.eventually(lambda: exporters(process.pid))
        [exporter] = exporters(process.pid)
        assert host.eventually(lambda: host.status(exporter)["Threads"] != "1")
        os.kill(exporter, signal.SIGSTOP)
        try:
            assert process.communicate("go\n")[0] == "done\n"
        finally:
            os.kill(exporter, signal.SIGCONT)
    facts = values(collector.sandbox().attributes)
    assert facts["process.exit.code"] == 0
    assert facts["hutch.dropped_spans"] > 0
    assert host.eventually(
        lambda: len(collector.spans("hutch.decision")) + facts["hutch.dropped_spans"] >= opens
    )
