"""Spans to an OpenTelemetry collector, over HTTP."""

import logging
import os
import random
from collections.abc import Iterable

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode
from opentelemetry.util.re import parse_env_headers

from longrein.types.errors import Fault
from longrein.types.spans import Span

_SCOPE = InstrumentationScope("longrein")
_NO_ERROR = Status()
_SPANS_PER_REQUEST = 2048
_HEADER_VARIABLES = ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")


class Collector:
    """A client of one OpenTelemetry collector. It blocks, so it belongs behind an `ExportQueue`."""

    def __init__(self, url: str, run: str, service: str | None = None) -> None:
        """Send the spans of the run named `run`.

        Give `service` for another tool's collector, such as RL-Insight's. All spans then go under that service name,
        and without the headers in the environment, which may hold a key that is meant for the user's own collector.
        """
        logging.getLogger(OTLPSpanExporter.__module__).disabled = True  # It would report each retry.
        self._url = url.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._run = run
        self._service = service
        self._exporter = OTLPSpanExporter(self._url, headers=_blanked_headers() if service else None)
        self._random = random.Random()  # Not the shared generator, which a user's code may have seeded.
        self._resources: dict[str, Resource] = {}

    def send(self, spans: Iterable[tuple[str, Span]]) -> None:
        """Send spans, each of which is paired with its trace's id in hex."""
        converted = [self._convert(int(trace_id, 16), span) for trace_id, span in spans]
        for start in range(0, len(converted), _SPANS_PER_REQUEST):
            if self._exporter.export(converted[start : start + _SPANS_PER_REQUEST]) != SpanExportResult.SUCCESS:
                raise Fault(f"{self._url} took no spans. It must speak OTLP over HTTP, which is often on port 4318.")

    def _convert(self, trace_id: int, span: Span) -> ReadableSpan:
        span_id = int(span.id, 16) if span.id else self._random.getrandbits(64)
        return ReadableSpan(
            name=span.name,
            context=SpanContext(trace_id, span_id, is_remote=False),
            parent=SpanContext(trace_id, int(span.parent, 16), is_remote=False) if span.parent else None,
            resource=self._resource(span.process),
            attributes=span.attributes,
            status=Status(StatusCode.ERROR, span.error) if span.error else _NO_ERROR,
            start_time=int(span.started * 1e9),
            end_time=int(span.ended * 1e9),
            instrumentation_scope=_SCOPE,
        )

    def _resource(self, process: str) -> Resource:
        if process not in self._resources:
            service = self._service or f"longrein-{process}"
            self._resources[process] = Resource.create({"service.name": service, "longrein.run": self._run})
        return self._resources[process]


def _blanked_headers() -> dict[str, str]:
    """Return an empty value for each header that the environment sets, which the exporter would otherwise send."""
    given = ",".join(os.environ[name] for name in _HEADER_VARIABLES if os.environ.get(name))
    return dict.fromkeys(parse_env_headers(given, liberal=True), "")
