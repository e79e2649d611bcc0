"""The official SDKs, unmodified, on each API."""

import anthropic
import openai
import pytest
from aiohttp import web

from tests.gateway.engine import TEXT, answers
from tests.gateway.harness import pool, tenants

HELLO = [{"role": "user", "content": "hello"}]
REPLY = TEXT[:8]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions


@pytest.fixture
async def gw(gateway, engine):
    return await gateway(engine, tenants=tenants(a={}, b={}))


@pytest.fixture
async def oa(gw):
    async with openai.AsyncOpenAI(base_url=f"{gw.url}/v1", api_key="a", max_retries=0) as client:
        yield client


@pytest.fixture
async def ant(gw):
    async with anthropic.AsyncAnthropic(base_url=gw.url, api_key="a", max_retries=0) as client:
        yield client


def usage(gw):
    return {(record.prompt_tokens, record.output_tokens) for record in gw.records}


async def test_chat_and_completions(gw, oa):
    counted = {"model": "m", "stream": True, "stream_options": {"include_usage": True}}
    chat = await oa.chat.completions.create(model="m", messages=HELLO)
    assert chat.choices[0].message.content == REPLY
    chunks = await oa.chat.completions.create(messages=HELLO, **counted)
    assert "".join([c.choices[0].delta.content or "" async for c in chunks if c.choices]) == REPLY
    assert (await oa.completions.create(model="m", prompt="hello")).choices[0].text == REPLY
    chunks = await oa.completions.create(prompt="hello", **counted)
    assert "".join([c.choices[0].text async for c in chunks if c.choices]) == REPLY
    await gw.shows(running=0)
    assert usage(gw) == {(5, 8)}
    assert {record.outcome for record in gw.records} == {"delivered"}


async def test_embeddings_and_models(gw, oa, ant):
    assert (await oa.embeddings.create(model="m", input="hello")).data[0].embedding == [0.25, 0.5]
    assert usage(gw) == {(5, 0)}
    assert [model.id async for model in oa.models.list()] == ["m"]
    assert [model.display_name async for model in ant.models.list()] == ["m"]


async def test_responses(gw, oa):
    assert (await oa.responses.create(model="m", input="hello")).output_text == REPLY
    events = [
        event async for event in await oa.responses.create(model="m", input="hello", stream=True)
    ]
    assert (events[0].type, events[-1].response.output_text) == ("response.created", REPLY)
    await gw.shows(running=0)
    assert usage(gw) == {(5, 8)}


async def test_messages(gw, ant):
    request = {"model": "m", "max_tokens": 8, "messages": HELLO}
    assert (await ant.messages.create(**request)).content[0].text == REPLY
    async with ant.messages.stream(**request) as stream:
        assert await stream.get_final_text() == REPLY
    await gw.shows(running=0)
    assert usage(gw) == {(5, 8)}


@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
async def test_a_broken_stream_raises_with_its_reason(oa, ant, engine, api):
    engine.hold_at = 3
    create, prompt = {
        "chat": (oa.chat.completions.create, {"messages": HELLO}),
        "completions": (oa.completions.create, {"prompt": "hello"}),
        "responses": (oa.responses.create, {"input": "hello"}),
        "messages": (ant.messages.create, {"messages": HELLO, "max_tokens": 8}),
    }[api]
    stream = await create(model="m", stream=True, **prompt)
    engine.calls[0].cut()
    with pytest.raises((openai.APIError, anthropic.APIError), match="The replica failed"):
        _ = [event async for event in stream]


async def test_refusals_have_each_sdks_shape(gw, oa, ant):
    with pytest.raises(openai.AuthenticationError) as raised:
        await oa.with_options(api_key="wrong").chat.completions.create(model="m", messages=HELLO)
    assert (raised.value.code, raised.value.request_id) == (
        "unauthorized",
        gw.records[0].request_id,
    )
    gw.reconfigure(defaults={"limits": {"requests_per_minute": 1}})
    await ant.messages.create(model="m", max_tokens=1, messages=HELLO)
    with pytest.raises(anthropic.RateLimitError) as raised:
        await ant.messages.create(model="m", max_tokens=1, messages=HELLO)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "rate_limit_error")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_stays_with_its_tenant_and_replica(gw, oa, engines, stream):
    gw.reconfigure(pools={"m": pool(*engines)})
    first = await oa.responses.create(model="m", input="hello", stream=stream)
    stored = ([event async for event in first][-1].response if stream else first).id
    for _ in range(6):
        await oa.responses.create(model="m", input="more", previous_response_id=stored)
    assert sorted(len(engine.calls) for engine in engines) == [0, 7]
    other = oa.with_options(api_key="b").responses
    for theft in (other.create(input="x", previous_response_id=stored), other.retrieve(stored)):
        with pytest.raises(openai.NotFoundError, match="No stored response"):
            await theft


async def test_a_stored_response_is_read_and_deleted_free_of_charge(gw, oa, engine):
    async def deleted(call):
        return web.Response(status=204, content_type="application/json")

    stored = (await oa.responses.create(model="m", input="hello")).id
    engine.script = answers(200, {"id": stored, "usage": {"input_tokens": 5, "output_tokens": 8}})
    assert (await oa.responses.retrieve(stored)).id == stored
    assert gw.records[-1].output_tokens == 0
    engine.script = deleted
    await oa.responses.delete(stored, extra_headers={"Content-Type": "application/json"})
    assert [call.request.method for call in engine.calls] == ["POST", "GET", "DELETE"]


async def test_background_responses_and_unknown_ids_are_refused(oa, engine):
    with pytest.raises(openai.BadRequestError, match="background"):
        await oa.responses.create(model="m", input="hello", background=True)
    with pytest.raises(openai.NotFoundError):
        await oa.responses.create(model="m", input="hello", previous_response_id="resp_1")
    assert not engine.calls
