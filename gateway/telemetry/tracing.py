"""Spans, made from an attempt's log record once it has ended, so that streaming pays nothing.

This module needs the `otel` extra, and is imported only when the policy has `tracing`.
"""

import msgspec
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.config.schema import Tracing
from gateway.telemetry.access_log import Record

EXPORT_WITHIN = 3.0  # seconds, which is also all that a dead collector adds to a shutdown

# OpenTelemetry's names where it has them. The other fields are `tidegate.FIELD`.
_CONVENTIONS = {
    "path": "url.path",
    "status": "http.response.status_code",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}
_IN_THE_SPAN_ITSELF = ("time", "seconds", "traceparent")


class Spans:
    def __init__(self, settings: Tracing) -> None:
        self._provider = TracerProvider(
            sampler=ParentBasedTraceIdRatio(settings.sample),
            resource=Resource.create({SERVICE_NAME: settings.service}),
            shutdown_on_exit=False,
        )
        url = settings.endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        exporter = OTLPSpanExporter(url, timeout=EXPORT_WITHIN)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tidegate")
        self._parents = TraceContextTextMapPropagator()

    def add(self, record: Record) -> None:
        start = round(record.time.timestamp() * 1e9)
        end = start + round((record.seconds or 0) * 1e9)
        caller = self._parents.extract({"traceparent": record.traceparent or ""})
        attempt = self._tracer.start_span("attempt", caller, SpanKind.SERVER, start_time=start)
        if not attempt.is_recording():
            return
        for field, value in msgspec.to_builtins(record).items():
            if field not in _IN_THE_SPAN_ITSELF:
                attempt.set_attribute(_CONVENTIONS.get(field, f"tidegate.{field}"), value)
        if record.outcome == "failed" or (record.status or 0) >= 500:
            attempt.set_status(StatusCode.ERROR, record.reason)
        # The wait and the execution of a call that it joined began before this attempt did.
        if record.wait is not None and not record.joined:
            inside, sent = set_span_in_context(attempt), min(start + round(record.wait * 1e9), end)
            self._tracer.start_span("queue", inside, start_time=start).end(sent)
            if record.replica:
                replica = {"tidegate.replica": record.replica}
                self._tracer.start_span(
                    "execution", inside, SpanKind.CLIENT, replica, start_time=sent
                ).end(end)
        attempt.end(end)

    def close(self) -> None:
        """Blocks until what is left has been exported."""
        self._provider.shutdown()
