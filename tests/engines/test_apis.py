"""What vLLM says reaches the SDKs whole, and is charged as vLLM counts it."""

import collections
import json
import uuid

import openai
import pytest

from tests.engines.observed import charged, logged
from tests.engines.sdks import every_api, every_chat_api, streamed_or_not
from tests.engines.vllm import BLOCK_SIZE, KEY, say
from tests.gateway.harness import CHAT, chat

TEXT = "High tide at Århus: 潮 🌊"
WEATHER = {"weather": {"type": "object", "properties": {"city": {"type": "string"}}}}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def calling(city):
    return f"<tool_call>{json.dumps({'name': 'weather', 'arguments': {'city': city}})}</tool_call>"


@pytest.fixture
def ask(front, connect, vllm):
    """Asks through a gateway, and checks the reply and the charge against vLLM's direct answer."""

    async def both(*request, **options):
        gw, sdks = await front(vllm)
        reply = await sdks.ask(*request, **options)
        assert reply == await connect(vllm, KEY).ask(*request, **options)
        record = await logged(gw)
        assert (record.outcome, record.executions) == ("delivered", 1)
        assert charged(record) == reply.usage
        return reply

    return both


@every_api
@streamed_or_not
async def test_text(ask, api, stream):
    reply = await ask(api, say(TEXT), stream=stream)
    assert reply.text == TEXT
    assert reply.finish == {"responses": "completed", "messages": "end_turn"}.get(api, "stop")


@every_api
@streamed_or_not
async def test_a_reply_that_reaches_its_limit(ask, api, stream):
    reply = await ask(api, say("One two three four"), stream=stream, limit=2)
    assert (reply.text, reply.usage[1]) == ("One two", 2)
    assert reply.finish == {"responses": "incomplete", "messages": "max_tokens"}.get(api, "length")


async def test_the_models_own_words(ask):
    reply = await ask("completions", "The capital of France is", limit=1, temperature=0)
    assert reply.text == " Paris"


@every_chat_api
@streamed_or_not
async def test_tool_calls(ask, api, stream):
    reply = await ask(api, say(calling("Oslo") + calling("Lima")), stream=stream, tools=WEATHER)
    assert reply.tool_calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]


@every_chat_api
@streamed_or_not
async def test_reasoning(ask, api, stream):
    reply = await ask(api, say("<think>Add them.</think>Four"), stream=stream, **THINKING)
    assert (reply.reasoning, reply.text) == ("Add them.", "Four")


@streamed_or_not
async def test_a_grammar(front, vllm, stream):
    _, sdks = await front(vllm)
    grammar = {"choice": ["ebb", "flood"]}
    reply = await sdks.ask("chat", "Which tide?", stream=stream, structured_outputs=grammar)
    assert reply.text in grammar["choice"]


@pytest.mark.parametrize("api", ["chat", "completions"])
@streamed_or_not
async def test_several_samples(front, vllm, api, stream):
    gw, sdks = await front(vllm)
    options = {"n": 3, "stream": stream}
    options |= {"stream_options": {"include_usage": True}} if stream else {}
    if api == "chat":
        answer = await sdks.openai.chat.completions.create(**chat(say("One two")), **options)
    else:
        answer = await sdks.openai.completions.create(model="m", prompt=say("One two"), **options)
    parts = [chunk.to_dict() async for chunk in answer] if stream else [answer.to_dict()]
    texts, finishes = collections.defaultdict(str), []
    for choice in (choice for part in parts for choice in part["choices"]):
        said = choice.get("delta") or choice.get("message") or {}
        texts[choice["index"]] += choice.get("text") or said.get("content") or ""
        finishes += filter(None, [choice["finish_reason"]])
    assert (texts, finishes) == (dict.fromkeys(range(3), "One two"), ["stop"] * 3)
    assert charged(await logged(gw)) == (parts[-1]["usage"]["prompt_tokens"], 9)


async def test_counting_tokens(front, vllm):
    _, sdks = await front(vllm)
    count = await sdks.anthropic.messages.count_tokens(**chat(say("One")))
    assert count.input_tokens == (await sdks.ask("messages", say("One"))).usage[0]


@streamed_or_not
async def test_a_stored_response_is_its_tenants_alone(front, connect, vllm, stream):
    gw, sdks = await front(vllm)
    first = await sdks.openai.responses.create(model="m", input=say("One"), stream=stream)
    if stream:
        first = [event async for event in first][-1].response
    assert (await sdks.openai.responses.retrieve(first.id)).output_text == "One"
    follow_up = await sdks.ask("responses", say("Two"), previous_response_id=first.id)
    assert follow_up.text == "Two"
    assert follow_up.usage[0] > first.usage.total_tokens  # the first turn is in its prompt
    with pytest.raises(openai.NotFoundError) as refused:
        await connect(gw, "other").openai.responses.retrieve(first.id)
    assert refused.value.code == "unknown_response"


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_stream_that_does_not_ask_for_usage_is_charged_exactly(front, vllm, path):
    gw, _ = await front(vllm)
    prompt = say(TEXT)
    request = chat(prompt) if path == CHAT else {"model": "m", "prompt": prompt}
    request["max_tokens"] = 100
    answer = await gw.post(path, request | {"stream": True}, key="app")
    assert all(event["choices"] and not event.get("usage") for event in answer.events)
    usage = (await gw.post(vllm.url + path, request, key=KEY)).json["usage"]
    assert charged(await logged(gw)) == (usage["prompt_tokens"], usage["completion_tokens"])


@every_api
@streamed_or_not
async def test_a_prompt_is_charged_whole_as_it_is_cached_and_reused(front, vllm, api, stream):
    gw, sdks = await front(vllm)
    prompt = str(uuid.uuid4()) + " tide" * BLOCK_SIZE + say("One")
    for count in (1, 2):
        reply = await sdks.ask(api, prompt, stream=stream)
        assert reply.usage[0] > BLOCK_SIZE
        assert charged(await logged(gw, count)) == reply.usage
