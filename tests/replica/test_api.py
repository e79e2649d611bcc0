import asyncio
import io

import openai
import pytest

from gateway.upstream.dialects import read_load, recognise
from replica.api import MAX_BODY
from replica.blocks import BlockPool
from replica.engine import Shedding
from replica.metrics import Detail
from replica.script import directive, reply
from replica.text import ASSISTANT, END, USER
from tests.replica.support import CHAT, COMPLETIONS, CONTINUE, events, serving, until, user

PROMPT = f"Héllo {directive(20)}"
PROMPT_BYTES = len(PROMPT.encode())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK discourages /v1/completions
async def test_the_openai_sdk_reads_every_kind_of_reply(sim):
    async with openai.AsyncOpenAI(base_url=f"{sim.url}/v1", api_key="any") as sdk:
        parts = [user([{"type": "text", "text": PROMPT}])]
        chat = await sdk.chat.completions.create(model="any", messages=parts)
        assert chat.choices[0].message.content == reply(PROMPT)
        assert (chat.model, chat.usage.prompt_tokens) == ("test-model", PROMPT_BYTES + 3)

        async with sdk.chat.completions.stream(model="any", messages=parts) as stream:
            assert (await stream.get_final_completion()).choices[0].message.content == reply(PROMPT)

        text = await sdk.completions.create(model="any", prompt=PROMPT, max_tokens=99)
        assert (text.choices[0].text, text.usage.prompt_tokens) == (reply(PROMPT), PROMPT_BYTES)

        stream = await sdk.completions.create(model="x", prompt=PROMPT, max_tokens=99, stream=True)
        assert [chunk.choices[0].text async for chunk in stream] == list(reply(PROMPT))

        (model,) = (await sdk.models.list()).data
        assert (model.id, model.owned_by) == ("test-model", "tinygpt")


async def test_tokenize_answers_as_vllm_does(sim):
    answer = await sim.answer("/tokenize", prompt="hé", add_special_tokens=False)
    assert answer == {"count": 3, "max_model_len": 4096, "tokens": [104, 195, 169]}
    for body in ({}, {"prompt": "x" * 4097}, {"messages": [user("x" * 4097)]}):
        assert (await sim.post("/tokenize", **body)).status == 400


@pytest.mark.parametrize(
    ("options", "ending"),
    [({}, [END, ASSISTANT]), ({"add_generation_prompt": False}, [END]), (CONTINUE, [])],
)
async def test_tokenize_shows_how_a_chat_ends(sim, options, ending):
    answer = await sim.answer("/tokenize", messages=[user("a")], **options)
    assert answer["tokens"] == [USER, 97, *ending]


@pytest.mark.parametrize("continuous", [False, True])
async def test_a_stream_is_a_role_then_tokens_then_usage_then_done(sim, continuous):
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    response = await sim.post(CHAT, messages=[user(PROMPT)], stream=True, stream_options=options)
    role, *tokens, usage, done = await events(response)
    assert role["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [chunk["choices"][0]["finish_reason"] for chunk in tokens] == [None] * 19 + ["stop"]
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 20, "[DONE]")
    assert len({chunk["id"] for chunk in (role, *tokens, usage)}) == 1
    counts = [chunk["usage"]["completion_tokens"] for chunk in tokens if "usage" in chunk]
    assert counts == (list(range(1, 21)) if continuous else [])


async def test_a_chat_sends_its_headers_at_once_and_its_role_only_with_a_token(sim):
    await sim.fault("hang")
    response = await sim.post(CHAT, messages=[user(PROMPT)], stream=True)
    await sim.fault("device")
    error, _ = await events(response)
    assert (response.status, error["error"]["code"]) == (200, 500)


async def test_a_stop_string_ends_the_reply_and_the_work(sim):
    stop = reply(PROMPT)[5:9]
    *chunks, _ = await events(await sim.post(COMPLETIONS, prompt=PROMPT, stop=stop, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == reply(PROMPT)[:5]
    last = chunks[-1]["choices"][0]
    assert (last["finish_reason"], last["stop_reason"]) == ("stop", stop)
    assert (await sim.metrics())["generation_tokens_total"] == 9
    assert await sim.chat(user(PROMPT), stop=["!", stop]) == reply(PROMPT)[:5]


@pytest.mark.parametrize(
    ("path", "body", "status", "clue"),
    [
        (CHAT, b"{", 400, "truncated"),
        (CHAT, b"[]", 400, "object"),
        (CHAT, b'{"x":' + b"[" * 10_000_000, 400, "Invalid request"),
        (CHAT, b'{"messages":[]}', 400, "messages"),
        (
            CHAT,
            b'{"messages":[{"role":"user","content":[{"type":"image_url"}]}]}',
            400,
            "image_url",
        ),
        (CHAT, b'{"messages":[{"role":"user"}],"continue_final_message":true}', 400, "add_gen"),
        (COMPLETIONS, b'{"prompt":"\xff"}', 400, "UTF-8"),
        (COMPLETIONS, b'{"prompt":"\\ud800 and on"}', 400, "surrogate"),
        (COMPLETIONS, b'{"prompt":""}', 400, "empty"),
        (COMPLETIONS, b'{"prompt":"a","max_tokens":0}', 400, "max_tokens"),
        (COMPLETIONS, b'{"prompt":"a","max_tokens":4096}', 400, "maximum context length is 4096"),
        (COMPLETIONS, b'{"prompt":"%b"}' % (b"a" * 4096), 400, "maximum context length"),
        (COMPLETIONS, b'{"prompt":"%b"}' % (b"a" * 4097), 400, "the prompt alone"),
        (COMPLETIONS, b'{"prompt":"a","top_p":0}', 400, "top_p"),
        (COMPLETIONS, b'{"prompt":"a","stop":""}', 400, "stop"),
        (COMPLETIONS, b'{"prompt":"a","n":0}', 400, "$.n"),
        (COMPLETIONS, b'{"prompt":["a","b"],"n":513}', 400, "at most 1024"),
        (COMPLETIONS, b'{"prompt":"a","n":2,"temperature":0}', 400, "`n` must be 1"),
        (COMPLETIONS, b'{"prompt":[]}', 400, "$.prompt"),
        (COMPLETIONS, b'{"prompt":["a",""]}', 400, "empty"),
        (COMPLETIONS, b'{"prompt":"a","stream_options":{}}', 400, "stream: true"),
        (COMPLETIONS, b" " * (MAX_BODY + 1), 413, str(MAX_BODY)),
        ("/v1/embeddings", b"{}", 404, "Not Found"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
async def test_bad_input_gets_a_clear_error_and_costs_nothing(sim, path, body, status, clue):
    response = await sim.session.post(path, data=io.BytesIO(body))
    error = (await response.json())["error"]
    assert response.status == error["code"] == status
    assert clue in error["message"]
    assert (await sim.metrics())["executions_total"] == 0


async def test_a_chat_without_a_limit_fills_the_context(sim):
    answer = await sim.answer(CHAT, messages=[user("a" * 4000)])
    assert answer["usage"]["total_tokens"] == 4096


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("abort", "generated"), [(True, 1), (False, 20)])
async def test_a_disconnect_aborts_unless_told_not_to(stream, abort, generated):
    async with serving(abort_on_disconnect=abort) as sim:
        await sim.fault("hang")
        body = {"messages": [user(PROMPT)], "stream": stream}

        async def read():
            async with sim.session.post(CHAT, json=body) as response:
                await response.read()

        call = asyncio.create_task(read())
        await until(lambda: sim.engine.scheduler.running)
        call.cancel()
        await until(lambda: not (abort and sim.engine.scheduler.running))
        await sim.fault("none")
        await sim.engine.idle.wait()
        metrics = await sim.metrics()
        assert metrics["generation_tokens_total"] == generated
        assert metrics["prompt_tokens_computed_total"] == PROMPT_BYTES + 3
        assert metrics["kv_cache_usage_perc"] == metrics["num_requests_running"] == 0


@pytest.mark.parametrize(
    ("shedding", "accepted"), [(Shedding(waiting=2), 3), (Shedding(kv=0.5), 1)]
)
async def test_the_engine_can_shed_load_itself(shedding, accepted):
    async with serving(pool=BlockPool(4), max_seqs=1, shedding=shedding) as sim:
        await sim.fault("hang")
        body = {"prompt": "a" * 32, "stream": True}
        responses = [await sim.post(COMPLETIONS, **body) for _ in range(4)]
        assert [each.status for each in responses] == [200] * accepted + [503] * (4 - accepted)
        metrics = await sim.metrics()
        assert metrics["num_requests_waiting"] == accepted - 1
        assert (metrics["kv_cache_usage_perc"], metrics["kv_cache_capacity_tokens"]) == (0.5, 64)


@pytest.mark.parametrize(("detail", "shown"), list(zip(Detail, (4, 3, 2, 0), strict=False)))
async def test_quieter_engines_hide_gauges_but_not_counters(detail, shown):
    gauges = ["num_requests_waiting", "num_requests_running"]
    gauges += ["kv_cache_usage_perc", "kv_cache_capacity_tokens"]
    counters = ["executions", "num_preemptions", "generation_tokens"]
    counters += ["prompt_tokens", "prompt_tokens_cached", "prompt_tokens_computed"]
    counters += ["prefix_cache_queries", "prefix_cache_hits", "schedule_slip_seconds"]
    async with serving(metrics=detail) as sim:
        assert set(await sim.metrics()) == {*gauges[:shown], *(f"{c}_total" for c in counters)}


async def test_the_gateway_reads_the_vllm_page_as_vllms():
    async with serving(metrics=Detail.VLLM, pool=BlockPool(8)) as sim:
        await sim.fault("hang")
        stream = await sim.post(COMPLETIONS, prompt="a" * 32, stream=True)
        page = await (await sim.session.get("/metrics")).read()
        stream.close()
    load = read_load(page)
    assert (recognise(page).name, load.kv_capacity, load.kv_usage) == ("vllm", 128, 0.25)
    assert b'\nvllm:num_requests_running{engine="0",model_name="test-model"} 1.0\n' in page
    assert b'block_size="16"' in page and b'num_gpu_blocks="8"' in page


@pytest.mark.parametrize(("given", "status"), [("Bearer k", 200), ("Bearer é", 401), ("", 401)])
async def test_the_api_key_covers_v1_only(given, status):
    async with serving(api_key="k") as sim:
        response = await sim.session.get("/v1/models", headers={"Authorization": given})
        assert (response.status, await sim.status("/metrics")) == (status, 200)
