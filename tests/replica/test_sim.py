import asyncio

import aiohttp
import pytest

from replica.script import directive, reply
from tests.replica.support import (
    CHAT,
    COMPLETIONS,
    CONTINUE,
    assistant,
    events,
    until,
    user,
)

PROMPT = f"Tell me {directive(30)} about tides."


@pytest.mark.parametrize("cut", [0, 1, 17, 30])
async def test_a_continued_reply_is_the_remainder(sim, cut):
    said, rest = reply(PROMPT)[:cut], reply(PROMPT)[cut:]
    assert await sim.complete(PROMPT + said, max_tokens=99) == rest
    assert await sim.chat(user(PROMPT), assistant(said), **CONTINUE) == rest


async def test_a_later_turn_is_answered_from_its_own_text_and_finds_the_history_cached(sim):
    first, second = user(PROMPT), f"Go on. {directive(7)}"
    history = [first, assistant(await sim.chat(first))]
    answer = await sim.answer(CHAT, messages=[*history, user(second)])
    assert answer["choices"][0]["message"]["content"] == reply(second)
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 48}
    assert len(await sim.chat(*history, user("More."))) == 30


@pytest.mark.parametrize(
    ("options", "length", "finish"),
    [
        ({"max_tokens": 30}, 30, "stop"),
        ({"max_tokens": 29}, 29, "length"),
        ({"max_tokens": 40, "ignore_eos": True}, 40, "length"),
        ({"max_tokens": 40, "max_completion_tokens": 3}, 3, "length"),
        ({}, 16, "length"),
    ],
)
async def test_where_a_completion_ends(sim, options, length, finish):
    answer = await sim.answer(COMPLETIONS, prompt=PROMPT, **options)
    assert len(answer["choices"][0]["text"]) == answer["usage"]["completion_tokens"] == length
    assert answer["choices"][0]["finish_reason"] == finish


async def test_a_hung_replica_answers_probes_and_resumes_when_healed(sim):
    await sim.fault("hang")
    call = asyncio.create_task(sim.chat(user(PROMPT)))
    await until(lambda: sim.engine.scheduler.running)
    assert await sim.status("/health") == 200
    assert (await sim.metrics())["generation_tokens_total"] == 0
    await sim.fault("none")
    assert await call == reply(PROMPT)


async def test_slow_lasts_until_healed(sim):
    await sim.fault("slow", factor=3)
    assert sim.engine.runner.slowdown == 3
    await sim.fault("none")
    assert sim.engine.runner.slowdown == 1


async def test_cut_breaks_only_the_streams_that_are_open(sim):
    await sim.fault("hang")
    unstreamed = asyncio.create_task(sim.chat(user(PROMPT)))
    await until(lambda: sim.engine.scheduler.running)
    stream = await sim.post(CHAT, messages=[user(PROMPT)], stream=True)
    await sim.fault("cut")
    with pytest.raises(aiohttp.ClientPayloadError):
        await events(stream)
    await sim.fault("none")
    assert await unstreamed == reply(PROMPT)


async def test_stalled_metrics_do_not_stall_generation(sim):
    await sim.fault("stall_metrics")
    scrape = asyncio.create_task(sim.metrics())
    assert await sim.chat(user(PROMPT)) == reply(PROMPT)
    assert not scrape.done()
    await sim.fault("none")
    assert (await scrape)["executions_total"] == 1


async def test_a_device_fault_fails_every_request_and_both_probes(sim):
    await sim.fault("hang")
    unstreamed = asyncio.create_task(sim.post(COMPLETIONS, prompt=PROMPT))
    await until(lambda: sim.engine.scheduler.running)
    stream = await sim.post(COMPLETIONS, prompt=PROMPT, stream=True)
    await sim.fault("device")
    error, done = await events(stream)
    assert (error["error"]["code"], done, (await unstreamed).status) == (500, "[DONE]", 500)
    assert (await sim.status("/health"), await sim.status("/ready")) == (503, 503)
    assert (await sim.post(COMPLETIONS, prompt=PROMPT)).status == 503
    await sim.fault("none")
    assert await sim.chat(user(PROMPT)) == reply(PROMPT)


async def test_an_unknown_fault_is_refused(sim):
    assert (await sim.post("/sim/fault", fault="melt")).status == 400
