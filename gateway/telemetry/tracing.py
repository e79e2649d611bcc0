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
from yarl import URL

from gateway.config.schema import Tracing
from gateway.telemetry.access_log import Record
from gateway.wire.endpoints import ENDPOINTS, Api

EXPORT_WITHIN = 3.0  # seconds, which is also all that a dead collector adds to a shutdown

# OpenTelemetry's names where it has them. The other fields are `tidegate.FIELD`.
_CONVENTIONS = {
    "path": "url.path",
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}
_OPERATIONS = {
    Api.CHAT: "chat",
    Api.MESSAGES: "chat",
    Api.RESPONSES: "chat",
    Api.COMPLETIONS: "text_completion",
}
_IN_THE_SPAN_ITSELF = ("time", "seconds", "traceparent")


class Spans:
    def __init__(self, settings: Tracing) -> None:
        self._provider = TracerProvider(
            sampler=ParentBasedTraceIdRatio(settings.sample),
            resource=_resource(settings.service),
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
        operation = _operation(record.path or "")
        attempt.set_attributes(operation)
        if record.outcome == "failed" or (record.status or 0) >= 500:
            attempt.set_status(StatusCode.ERROR, record.reason)
            attempt.set_attribute("error.type", record.reason or str(record.status))
        # The wait and the execution of a call that it joined began before this attempt did.
        if record.wait is not None and not record.joined:
            inside, sent = set_span_in_context(attempt), min(start + round(record.wait * 1e9), end)
            self._tracer.start_span("queue", inside, start_time=start).end(sent)
            if record.replica:
                url = URL(record.replica)
                replica: dict[str, str | int] = {
                    **operation,
                    "tidegate.replica": record.replica,
                    "server.address": url.host or "",
                    "server.port": url.port or 0,
                }
                self._tracer.start_span(
                    "execution", inside, SpanKind.CLIENT, replica, start_time=sent
                ).end(end)
        attempt.end(end)

    def close(self) -> None:
        """Blocks until what is left has been exported."""
        self._provider.shutdown()


def _resource(service: str | None) -> Resource:
    """The policy's name comes first, then that of the SDK's environment variables."""
    resource = Resource.create()
    if service or str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: service or "tidegate"}))
    return resource


def _operation(path: str) -> dict[str, str]:
    """The conventions' provider is the flavour of the API. Other operations go by their paths."""
    if (api := ENDPOINTS.get(path)) is None:
        return {}
    return {
        "gen_ai.operation.name": _OPERATIONS.get(api, path.rpartition("/")[2]),
        "gen_ai.provider.name": "anthropic" if path.startswith("/v1/messages") else "openai",
    }
