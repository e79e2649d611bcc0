"""Requests of several sequences, and steps of several tokens."""

import pytest

from replica.blocks import BlockPool
from replica.scheduler import Policy, Scheduler
from replica.script import directive, reply
from tests.replica.support import CHAT, COMPLETIONS, events, serving, until, user

PROMPT = f"{'tide ' * 20}{directive(12)}"
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


async def test_every_choice_is_the_reply_and_the_prompt_counts_once(sim):
    answer = await sim.answer(CHAT, messages=[user(PROMPT)], n=3)
    said = [(choice["index"], choice["message"]["content"]) for choice in answer["choices"]]
    assert said == [(index, reply(PROMPT)) for index in range(3)]
    assert answer["usage"] == {
        "prompt_tokens": 111,
        "completion_tokens": 36,
        "total_tokens": 147,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    metrics = await sim.metrics()
    assert metrics["prompt_tokens_total"] == 3 * 111
    assert metrics["prompt_tokens_cached_total"] == metrics["prefix_cache_hits_total"] == 2 * 96
    assert metrics["prompt_tokens_computed_total"] == 111 + 2 * 15


async def test_streamed_choices_each_have_a_role_and_an_end(sim):
    *chunks, usage, _ = await events(await sim.post(CHAT, messages=[user(PROMPT)], n=3, **USAGE))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [each["index"] for each in choices if "role" in each["delta"]] == [0, 1, 2]
    for index in range(3):
        own = [each for each in choices if each["index"] == index]
        assert "".join(each["delta"]["content"] for each in own) == reply(PROMPT)
        assert [each["finish_reason"] for each in own] == [None] * 12 + ["stop"]
    assert usage["usage"]["completion_tokens"] == 36


@pytest.mark.parametrize("stream", [False, True])
async def test_choices_of_a_list_of_prompts_are_numbered_prompt_by_prompt(sim, stream):
    prompts = [directive(9), directive(4)]
    response = await sim.post(COMPLETIONS, prompt=prompts, n=2, **USAGE if stream else {})
    bodies = (await events(response))[:-1] if stream else [await response.json()]
    texts = [""] * 4
    for choice in [*body["choices"] for body in bodies]:
        texts[choice["index"]] += choice["text"]
    assert texts == [reply(prompt) for prompt in prompts for _ in range(2)]
    usage = bodies[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (14, 26)


async def test_gauges_count_sequences_and_a_disconnect_ends_them_all():
    async with serving(max_seqs=4) as sim:
        await sim.fault("hang")
        stream = await sim.post(COMPLETIONS, prompt=["a", "b"], n=3, stream=True)
        metrics = await sim.metrics()
        assert (metrics["num_requests_running"], metrics["num_requests_waiting"]) == (4, 2)
        assert metrics["executions_total"] == 1
        stream.close()
        await sim.engine.idle.wait()
        assert sim.engine.scheduler.pool.usage == 0


@pytest.mark.parametrize(
    ("options", "sizes", "finish", "tokens"),
    [
        ({}, [1, 3, 3, 3, 2], "stop", 12),
        ({"max_tokens": 6}, [1, 3, 2], "length", 6),
        ({"stop": reply(PROMPT)[3:6]}, [1, 2, 0], "stop", 6),
    ],
)
async def test_the_tokens_of_a_step_come_in_one_event(options, sizes, finish, tokens):
    async with serving(scheduler=Scheduler(BlockPool(64), tokens_per_step=3)) as sim:
        response = await sim.post(COMPLETIONS, prompt=PROMPT, **options, **USAGE)
        *chunks, usage, _ = await events(response)
    texts = [chunk["choices"][0]["text"] for chunk in chunks]
    assert ([*map(len, texts)], "".join(texts)) == (sizes, reply(PROMPT)[: sum(sizes)])
    assert chunks[-1]["choices"][0]["finish_reason"] == finish
    assert usage["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [2, 3, 4]), ("priority", [4, 3, 2])])
async def test_a_requests_priority_orders_the_queue_under_that_policy_only(policy, order):
    scheduler = Scheduler(BlockPool(64), max_seqs=1, policy=Policy(policy))
    async with serving(scheduler=scheduler) as sim:
        await sim.fault("hang")
        streams = [await sim.post(COMPLETIONS, prompt="a", priority=9, stream=True)]
        await until(lambda: scheduler.running)
        for length, body in (2, {"priority": 1}), (3, {}), (4, {"priority": -1}):
            streams.append(await sim.post(COMPLETIONS, prompt="a" * length, stream=True, **body))
        assert [sequence.prompt_tokens for sequence in scheduler.waiting] == order
