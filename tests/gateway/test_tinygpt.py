"""The whole product: the official SDK, the gateway, and real TinyGPT replica processes."""

import asyncio
import contextlib
import signal

import openai

from tests.gateway.harness import pool, tenants
from tests.gateway.waiting import until
from tests.replica.support import process

HELLO = [{"role": "user", "content": "hello"}]


def greedy(tokens, **more):
    options = {"temperature": 0, "max_tokens": tokens, "extra_body": {"ignore_eos": True}}
    return {"model": "tinygpt", "messages": HELLO, **options, **more}


async def streamed(sdk, request, after_ten=lambda: None):
    text, ids = "", set()
    counted = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await sdk.chat.completions.create(**request, **counted):
        ids.add(chunk.id)
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        if len(text) == 10:
            after_ten()
    return text, len(ids), chunk.usage.prompt_tokens, chunk.usage.completion_tokens


async def test_tinygpt_behind_the_gateway(gateway):
    """One test, since each replica takes seconds to import torch."""
    async with contextlib.AsyncExitStack() as stack:
        started = await asyncio.gather(*(stack.enter_async_context(process()) for _ in range(2)))
        replicas = {client.url: (child, client) for child, client in started}
        known = tenants(high={"priority": "high"}, low={"priority": "low"})
        gw = await gateway(pool(*replicas), tenants=known)
        sdk = openai.AsyncOpenAI(base_url=f"{gw.url}/v1", api_key="high")
        stack.push_async_callback(sdk.close)
        await the_sdk_streams_what_the_replica_says(sdk, started[0][1])
        await a_timed_out_call_succeeds_on_its_retry_with_one_execution(gw, sdk, replicas)
        await high_is_served_while_a_flood_of_low_is_refused(gw, sdk, replicas)
        await a_continued_stream_equals_an_uninterrupted_one(gw, sdk, replicas)


async def the_sdk_streams_what_the_replica_says(sdk, replica):
    direct = await replica.chat(*HELLO, temperature=0, max_tokens=20, ignore_eos=True)
    assert await streamed(sdk, greedy(20)) == (direct, 1, 8, 20)


async def a_timed_out_call_succeeds_on_its_retry_with_one_execution(gw, sdk, replicas):
    async def generated():
        pages = [await client.metrics() for _, client in replicas.values()]
        return sum(page["generation_tokens_total"] for page in pages)

    def signal_all(number):
        for child, _ in replicas.values():
            child.send_signal(number)

    await gw.shows(running=0)
    before, attempts = await generated(), len(gw.records)
    signal_all(signal.SIGSTOP)  # so that generation outlasts the timeout on any machine
    impatient = sdk.with_options(timeout=0.5, max_retries=8)
    call = asyncio.create_task(impatient.chat.completions.create(**greedy(30)))
    await until(lambda: len(gw.records) > attempts)
    signal_all(signal.SIGCONT)
    assert len((await call).choices[0].message.content) == 30
    assert (gw.records[-1].joined, gw.records[-1].executions) == ("orphan", 1)
    assert await generated() == before + 30


async def high_is_served_while_a_flood_of_low_is_refused(gw, sdk, replicas):
    gw.reconfigure(pools={"m": pool(*replicas, max_concurrency=1)}, queue={"max_requests": 4})
    low, refusals = sdk.with_options(api_key="low", max_retries=0), []

    async def flood():
        while True:
            try:
                await low.chat.completions.create(**greedy(20, user=str(len(gw.records))))
            except openai.APIStatusError as error:
                refusals.append(error.response)
                await asyncio.sleep(0.05)

    clients = [asyncio.create_task(flood()) for _ in range(12)]
    try:
        await until(lambda: any(refusal.status_code == 503 for refusal in refusals))
        for _ in range(3):
            assert len((await streamed(sdk.with_options(max_retries=0), greedy(5)))[0]) == 5
    finally:
        for client in clients:
            client.cancel()
    assert all(0 < int(refusal.headers["Retry-After"]) <= 60 for refusal in refusals)
    await gw.shows(running=0)


async def a_continued_stream_equals_an_uninterrupted_one(gw, sdk, replicas):
    def kill_its_replica():
        (busy,) = [url for (_, url), member in gw.core.fleet.members.items() if member.flights]
        replicas[busy][0].kill()

    uninterrupted = await streamed(sdk, greedy(150))
    assert await streamed(sdk, greedy(150), kill_its_replica) == uninterrupted
    assert await gw.metric("failovers_total", kind="continued") == 1
