"""A server that takes OTLP over HTTP, and keeps the spans or passes them on to Zipkin's API."""

import json
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _plain(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


def _spans(body):
    for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
        for span in (span for scope in batch.scope_spans for span in scope.spans):
            yield SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                started=span.start_time_unix_nano / 1e9,
                ended=span.end_time_unix_nano / 1e9,
                error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
                attributes=_plain(span.attributes),
                resource=_plain(batch.resource.attributes),
            )


def _for_zipkin(span):
    tags = span.resource | span.attributes | ({"error": span.error} if span.error else {})
    return {
        "traceId": span.trace,
        "id": span.id,
        **({"parentId": span.parent} if span.parent else {}),
        "name": span.name,
        "timestamp": int(span.started * 1e6),
        "duration": max(1, int((span.ended - span.started) * 1e6)),
        "localEndpoint": {"serviceName": span.resource["service.name"]},
        "tags": {key: str(value) for key, value in tags.items()},
    }


@contextmanager
def collector(zipkin=None):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            server.spans += (spans := list(_spans(self.rfile.read(int(self.headers["content-length"])))))
            if zipkin:
                body = json.dumps(list(map(_for_zipkin, spans))).encode()
                headers = {"content-type": "application/json"}
                urllib.request.urlopen(urllib.request.Request(f"{zipkin}/api/v2/spans", body, headers)).close()
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
