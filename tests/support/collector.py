"""An OTLP/HTTP receiver on loopback, which decodes with the `opentelemetry-proto` package."""

import gzip
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

import host


@dataclass(frozen=True)
class Post:
    path: str
    headers: dict[str, str]
    request: ExportTraceServiceRequest


def values(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {it.key: getattr(it.value, str(it.value.WhichOneof("value"))) for it in attributes}


class Collector(ThreadingHTTPServer):
    """Answers with each of `statuses` first, and not at all while `answering` is clear."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}
        self.posts: list[Post] = []
        self.statuses: list[int] = []
        self.retry_after = ""
        self.arrivals: list[float] = []
        self.answering = threading.Event()
        self.answering.set()

    def spans(self, name: str = "") -> list[Span]:
        return [
            span
            for post in list(self.posts)
            for resource in post.request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if name in ("", span.name)
        ]

    def sandbox(self) -> Span:
        """Waits for the span of the one sandbox, which is in its last batch."""
        assert host.eventually(lambda: self.spans("hutch.sandbox")), self.spans()
        [span] = self.spans("hutch.sandbox")
        return span

    def handle_error(self, *_: object) -> None:
        """An exporter that has given up is no fault."""


class _Handler(BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.arrivals.append(time.time())
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = ExportTraceServiceRequest.FromString(body)
            self.server.posts.append(Post(self.path, headers, request))
        self.server.answering.wait()
        self.send_response(status)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def collecting(tls: ssl.SSLContext | None = None) -> Iterator[Collector]:
    with Collector(tls) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            collector.shutdown()
