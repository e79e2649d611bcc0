"""What the gateway reads of vLLM's load, and what vLLM's own counters say of the gateway."""

import asyncio
import uuid

from gateway.upstream.dialects import read_load
from tests.engines.observed import charged, logged, replica_shows
from tests.engines.sdks import every_api, streamed_or_not
from tests.engines.vllm import BLOCK_SIZE, BLOCKS, ENDLESS, KEY, SEQUENCES, say
from tests.gateway.harness import chat, tenants
from tests.gateway.waiting import until


async def test_the_gateway_reads_a_known_load(front, connect, vllm):
    """The load goes round the gateway, which can learn of it only by scraping."""
    gw, _ = await front(vllm)
    idle = await replica_shows(gw, vllm, engine="vllm", running=0, waiting=0)
    assert idle["kv_usage"] == 0
    load = connect(vllm, KEY).ask("chat", say(ENDLESS), stream=True, n=SEQUENCES + 3)
    busy = await replica_shows(gw, vllm, running=SEQUENCES, waiting=3, calls=0)
    # The samples share the full blocks of their prompt, and each has up to 8 of its own.
    shared, usable = len(ENDLESS.split()) // BLOCK_SIZE, BLOCKS - 1
    assert shared + SEQUENCES <= round(busy["kv_usage"] * usable) <= shared + 8 * SEQUENCES
    await load.hang_up()
    await replica_shows(gw, vllm, running=0, waiting=0, kv_usage=0)


async def test_every_figure_is_on_the_page(front, vllm):
    gw, sdks = await front(vllm)
    await vllm.shows(running=0)
    before = read_load((await gw.get(f"{vllm.url}/metrics")).body)
    prompt, salt = " cached" * 2 * BLOCK_SIZE + say("One two"), str(uuid.uuid4())
    replies = [await sdks.ask("completions", prompt, cache_salt=salt) for _ in range(2)]
    figures = await vllm.shows(running=0)
    after = read_load((await gw.get(f"{vllm.url}/metrics")).body)
    assert after.kv_capacity == BLOCKS * BLOCK_SIZE
    assert after.preemptions == figures["num_preemptions_total"]
    assert after.generated - before.generated == sum(reply.usage[1] for reply in replies)
    assert after.prefix_queries - before.prefix_queries == sum(reply.usage[0] for reply in replies)
    assert after.prefix_hits - before.prefix_hits == 2 * BLOCK_SIZE


async def test_calls_beyond_the_cap_wait_in_the_gateway_by_priority(front, connect, vllm):
    known = tenants(app={"priority": "low"}, urgent={"priority": "high"})
    gw, low = await front(vllm, max_concurrency=2, tenants=known, defaults={"max_wait": "5m"})
    running = [await low.ask("chat", say(ENDLESS), stream=True).begun() for _ in range(2)]
    earlier = low.ask("chat", say("Low"))
    await gw.shows(queued=1)
    urgent = connect(gw, "urgent").ask("chat", say(ENDLESS), stream=True)
    await gw.shows(queued=2)
    await vllm.shows(running=2, waiting=0)
    await running[0].hang_up()
    await urgent.begun()
    await gw.shows(queued=1)
    await urgent.hang_up()
    assert (await earlier).text == "Low"


@every_api
@streamed_or_not
async def test_vllm_stops_when_the_client_leaves(front, vllm, api, stream):
    gw, sdks = await front(vllm, defaults={"coalesce": {"grace": "100ms"}})
    before = await vllm.shows(running=0)
    reply = sdks.ask(api, say(ENDLESS), stream=stream)
    await vllm.shows(running=1)
    await reply.hang_up()
    after = await vllm.shows(running=0)
    generated = after["generation_tokens_total"] - before["generation_tokens_total"]
    assert 0 < generated < len(ENDLESS.split())
    assert (await logged(gw)).outcome == "abandoned"


@every_api
@streamed_or_not
async def test_attempts_with_one_key_share_one_execution(front, vllm, api, stream):
    gw, sdks = await front(vllm)
    before = await vllm.shows(running=0)

    def attempt():
        key = {"Idempotency-Key": "once"}
        return sdks.ask(api, say("One two<hold> three"), stream=stream, headers=key)

    with vllm.holding():
        attempts = [attempt() for _ in range(3)]
        await until(lambda: gw.leaks().get("attempts") == 3)
    replies = [await reply for reply in attempts]
    replies.append(await attempt())
    assert [reply.text for reply in replies] == ["One two three"] * 4
    assert await vllm.work_since(before) == replies[0].usage


async def test_the_sdks_retry_collects_the_call_that_timed_out(front, vllm):
    gw, sdks = await front(vllm)
    before = await vllm.shows(running=0)
    impatient = sdks.openai.with_options(timeout=2, max_retries=20)
    with vllm.holding():
        call = asyncio.create_task(impatient.chat.completions.create(**chat(say("One<hold> two"))))
        await logged(gw)
    assert (await call).choices[0].message.content == "One two"
    record = await until(lambda: next((r for r in gw.records if r.outcome == "delivered"), None))
    assert record.joined == "orphan"
    assert await vllm.work_since(before) == charged(record)
