"""Spans to an OpenTelemetry collector, over HTTP."""

import functools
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

_SCOPE, _UNSET = InstrumentationScope("longrein"), Status()
_PER_REQUEST = 2048


class Collector:
    def __init__(self, url: str, run: str, service: str | None = None) -> None:
        """With a `service`, it is another tool's collector, for which the environment's headers are not meant."""
        logging.getLogger(OTLPSpanExporter.__module__).disabled = True  # It would report each retry.
        self._url = url.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        given = ",".join(
            filter(None, (os.environ.get(f"OTEL_EXPORTER_OTLP_{name}HEADERS") for name in ("", "TRACES_")))
        )
        blanked = dict.fromkeys(parse_env_headers(given, liberal=True), "") if service else None
        self._exporter = OTLPSpanExporter(self._url, headers=blanked)
        self._ids = random.Random()  # Not the shared generator, which a user's code may have seeded.
        self._resource = functools.cache(
            lambda process: Resource.create({"service.name": service or f"longrein-{process}", "longrein.run": run})
        )

    def send(self, spans: Iterable[tuple[str, Span]]) -> None:
        """Each with its trace's id, in hex. This blocks."""
        ready = [self._converted(int(trace, 16), span) for trace, span in spans]
        for start in range(0, len(ready), _PER_REQUEST):
            if self._exporter.export(ready[start : start + _PER_REQUEST]) != SpanExportResult.SUCCESS:
                raise Fault(f"{self._url} took no spans. It must speak OTLP over HTTP, which is often on port 4318.")

    def _converted(self, trace: int, span: Span) -> ReadableSpan:
        return ReadableSpan(
            span.name,
            SpanContext(trace, int(span.id, 16) if span.id else self._ids.getrandbits(64), False),
            SpanContext(trace, int(span.parent, 16), False) if span.parent else None,
            self._resource(span.process),
            span.attributes,
            status=Status(StatusCode.ERROR, span.error) if span.error else _UNSET,
            start_time=int(span.started * 1e9),
            end_time=int(span.ended * 1e9),
            instrumentation_scope=_SCOPE,
        )
