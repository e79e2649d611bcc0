import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE, PARENT = "ab" * 16, "cd" * 8
SAMPLED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.fixture
async def collector():
    async def receive(request):
        assert request.path == "/v1/traces"
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            server.service = attributes(resource.resource)["service.name"]
        return web.Response()

    async with RawTestServer(receive) as server:
        server.spans, server.endpoint = [], str(server.make_url("/"))
        yield server


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


async def test_spans_are_children_of_the_callers(collector, gateway, engine):
    gw = await gateway(engine, tracing={"endpoint": collector.endpoint, "sample": 0})
    answer = await gw.chat(headers=SAMPLED)
    await gw.chat(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    await gw.chat()
    await gw.stop()

    queue, execution, attempt = collector.spans
    assert [span.name for span in collector.spans] == ["queue", "execution", "attempt"]
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert attempt.parent_span_id.hex() == PARENT
    assert queue.parent_span_id == execution.parent_span_id == attempt.span_id
    assert attempt.start_time_unix_nano == queue.start_time_unix_nano
    assert queue.end_time_unix_nano == execution.start_time_unix_nano
    assert execution.start_time_unix_nano < execution.end_time_unix_nano
    assert attributes(attempt)["tidegate.request_id"] == answer.headers["x-request-id"]
    assert attributes(attempt)["gen_ai.usage.output_tokens"] == 8
    operation = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai"}
    assert (operation | {"gen_ai.request.model": "m"}).items() <= attributes(attempt).items()
    replica = {"server.address": "127.0.0.1", "server.port": engine.port}
    assert attributes(execution) == operation | replica | {"tidegate.replica": engine.url}
    assert engine.calls[0].headers["traceparent"] == SAMPLED["traceparent"]


async def test_a_replay_and_a_refusal_have_no_children(collector, gateway, engine):
    gw = await gateway(engine, tracing={"endpoint": collector.endpoint + "v1/traces"})
    await gw.chat(idempotency="k")
    await gw.chat(idempotency="k", headers={"traceparent": "nonsense"})
    await gw.chat("other", idempotency="k")
    await gw.stop()

    *_, opener, replay, refusal = collector.spans
    assert len(collector.spans) == 5
    assert attributes(replay)["tidegate.call_id"] == attributes(opener)["tidegate.call_id"]
    assert attributes(refusal)["tidegate.reason"] == "key_reused"
    assert replay.parent_span_id == b""


@pytest.mark.parametrize(
    ("variable", "setting", "name"),
    [("", None, "tidegate"), ("edge", None, "edge"), ("edge", "mine", "mine")],
)
async def test_the_service_is_named_by_the_policy_or_the_environment(
    collector, gateway, engine, monkeypatch, variable, setting, name
):
    monkeypatch.setenv("OTEL_SERVICE_NAME", variable)
    gw = await gateway(engine, tracing={"endpoint": collector.endpoint, "service": setting})
    await gw.chat()
    await gw.stop()
    assert collector.service == name
