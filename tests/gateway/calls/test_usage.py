"""A call has one count of its tokens: exact where the engine can give it, and else marked."""

import json

import pytest

from tests.gateway.engine import answers, streams
from tests.gateway.harness import CHAT, chat
from tests.gateway.shapes import DONE, chunk, event, typed
from tests.gateway.waiting import until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
STOP = chunk(finish="stop")


async def logged(gw, number=0):
    await until(lambda: len(gw.records) > number)
    record = gw.records[number]
    return record.prompt_tokens, record.output_tokens, bool(record.estimated)


@pytest.mark.parametrize(
    ("path", "usage"),
    [
        (MESSAGES, {"input_tokens": 4, "cache_creation_input_tokens": 6000, "output_tokens": 7}),
        (MESSAGES, {"input_tokens": 0, "cache_read_input_tokens": 6004, "output_tokens": 7}),
        (CHAT, {"prompt_tokens": 6004, "cache_read_input_tokens": 6000, "completion_tokens": 7}),
        (CHAT, {"prompt_tokens": 6004, "completion_tokens": 2, "total_tokens": 6011}),
        (RESPONSES, {"input_tokens": 6004, "cache_read_input_tokens": 6000, "output_tokens": 7}),
    ],
)
async def test_each_apis_usage_adds_up_and_binds_the_quota(gateway, engine, path, usage):
    engine.script = answers(200, {"usage": usage})
    gw = await gateway(engine, defaults={"limits": {"tokens_per_minute": 5000}})
    await gw.post(path, chat())
    assert await logged(gw) == (6004, 7, False)
    assert await gw.metric("delivered_tokens_total") == 6011
    assert (await gw.post(path, chat("more"))).reason == "tokens_per_minute"


async def test_a_reranker_gives_only_a_total(gateway, engine):
    engine.script = answers(200, {"usage": {"total_tokens": 77}})
    gw = await gateway(engine)
    await gw.post("/v1/rerank", {"query": "a", "documents": ["b"]})
    assert await logged(gw) == (77, 0, False)


@pytest.mark.parametrize("last", [{}, {"input_tokens": 4, "cache_read_input_tokens": 60}])
async def test_a_messages_stream_counts_nothing_twice(gateway, engine, last):
    first = {"input_tokens": 4, "cache_read_input_tokens": 60, "output_tokens": 1}
    engine.script = streams(
        typed("message_start", message={"usage": first}),
        typed("content_block_delta", delta={"text": "a"}),
        typed(
            "message_delta", delta={"stop_reason": "end_turn"}, usage=last | {"output_tokens": 7}
        ),
        typed("message_stop"),
    )
    gw = await gateway(engine)
    await gw.post(MESSAGES, chat(stream=True))
    assert await logged(gw) == (64, 7, False)


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}])
async def test_usage_is_asked_for_and_taken_out_again(gateway, engine, options):
    gw = await gateway(engine)
    answer = await gw.chat("hello", stream=True, stream_options=options)
    assert (b"usage" in answer.body, all(e["choices"] for e in answer.events)) == (False, True)
    assert await logged(gw) == (5, 8, False)


async def test_a_stream_arrives_as_if_nobody_had_asked(gateway, engine):
    def compact(**fields):
        return b"data: %s\n\n" % json.dumps(fields, separators=(",", ":")).encode()

    text, finish = [{"delta": {"content": "a"}}], [{"delta": {}, "finish_reason": "stop"}]
    engine.script = streams(
        compact(choices=text, usage=None),
        compact(choices=finish, usage=None),
        compact(choices=[], usage={"prompt_tokens": 1}, system_fingerprint="v1"),
        DONE,
    )
    answer = await (await gateway(engine)).chat(stream=True)
    unasked = compact(choices=text) + compact(choices=finish, system_fingerprint="v1") + DONE
    assert answer.body == unasked


async def test_an_engine_that_refuses_to_be_asked_is_not_asked_again(gateway, engine):
    async def script(call):
        refuse = answers(400, {"error": "unknown field stream_options"})
        return await (refuse if "stream_options" in call.json else engine.answer)(call)

    del engine.pages["/metrics"]
    engine.script = script
    gw = await gateway(engine)
    assert [(await gw.chat(prompt, stream=True)).status for prompt in "ab"] == [200, 200]
    assert len(engine.calls) == 3


@pytest.mark.parametrize(
    "script",
    [
        streams(chunk("four" * 100), STOP, DONE),
        streams(chunk(tool_calls=[{"id": "x", "function": {"arguments": "four" * 100}}]), STOP),
        answers(
            200, {"choices": [{"message": {"content": "four" * 100}, "finish_reason": "stop"}]}
        ),
    ],
)
async def test_without_usage_the_text_is_measured_and_marked(gateway, engine, script):
    engine.script = script
    gw = await gateway(engine)
    await gw.chat("four" * 1000, stream=True)
    assert await logged(gw) == (pytest.approx(1000, abs=15), 100, True)
    assert await gw.metric("estimated_calls_total") == 1


async def test_an_abandoned_stream_is_charged_for_its_output(gateway, engine):
    async def script(call):
        await call.send(
            typed("message_start", message={"usage": {"input_tokens": 9, "output_tokens": 1}}),
            typed("content_block_delta", delta={"text": "four" * 1000 + "last"}),
        )
        await call.released.wait()

    engine.script = script
    gw = await gateway(engine, defaults={"limits": {"tokens_per_minute": 1000}})
    await (await gw.post(MESSAGES, chat(stream=True)).heard(b"last")).hang_up()
    assert await logged(gw) == (9, 1002, True)
    assert (await gw.chat()).reason == "tokens_per_minute"


async def test_an_abandoned_unstreamed_call_is_charged_by_the_engines_pace(gateway, engine):
    def working():
        engine.generated += 50 * len(engine.running)
        return engine.vllm_page()

    engine.hold_at, engine.pages["/metrics"] = 0, working
    gw = await gateway(engine, defaults={"coalesce": {"grace": 0}})
    attempt = gw.chat()
    await until(lambda: engine.generated >= 400)
    await attempt.hang_up()
    _, output, estimated = await logged(gw)
    assert (output >= 100, estimated) == (True, True)


async def test_a_replay_is_not_new_usage(gateway, engine):
    gw = await gateway(engine)
    for _ in range(2):
        await gw.chat("hello", idempotency="k")
    assert [await logged(gw, n) for n in range(2)] == [(5, 8, False), (None, None, False)]
    assert await gw.metric("delivered_tokens_total") == 13


async def test_padding_does_not_make_prompts_cheap(gateway, engine):
    gw = await gateway(engine)
    for _ in range(2):
        await gw.post(CHAT, b'{"messages": [%s{"content": "hi"}]}' % (b" " * 100_000))
    engine.script = streams(event({"choices": [{"text": "a", "finish_reason": "stop"}]}))
    await gw.chat("four" * 1000, stream=True)
    assert (await logged(gw, 2))[0] == pytest.approx(1000, abs=15)


@pytest.mark.parametrize("index", [0, 1])
async def test_output_that_comes_with_hidden_usage_is_not_dropped(gateway, engine, index):
    choice = {"index": index, "delta": {"content": "b"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 3, "completion_tokens": 2}
    engine.script = streams(chunk("a", "stop"), event({"choices": [choice], "usage": usage}), DONE)
    gw = await gateway(engine)
    assert ((await gw.chat(stream=True)).text, await logged(gw)) == ("ab", (3, 2, False))
