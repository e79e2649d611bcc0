"""Tenants' own limits, retry budgets, the fallback pool, and observing without enforcing."""

import asyncio

import pytest

from tests.gateway import shapes
from tests.gateway.engine import TEXT, answers, streams
from tests.gateway.harness import both_states, pool, tenants
from tests.gateway.waiting import until

pytestmark = both_states

RETRY = {"x-stainless-retry-count": "1"}


async def test_a_slot_is_held_until_the_stream_ends(gateway, engine):
    engine.hold_at = 2
    gw = await gateway(engine, tenants=tenants(a={"limits": {"concurrency": 2}}, b={}))
    running = [await gw.chat(key="a", stream=True).heard() for _ in range(2)]
    refused = await gw.chat(key="a")
    assert (refused.status, refused.reason) == (429, "tenant_concurrency")
    assert 0 < int(refused.headers["Retry-After"]) <= 60
    await gw.chat(key="b", stream=True).heard()
    engine.release()
    await asyncio.gather(*running)
    assert (await gw.chat(key="a")).status == 200


async def test_a_slot_comes_back_on_a_disconnect(gateway, engine):
    engine.hold_at = 1
    gw = await gateway(engine, defaults={"limits": {"concurrency": 2}})
    for _ in range(3):
        await (await gw.chat(stream=True).heard()).hang_up()
        await gw.shows(running=0)
    engine.release()
    assert (await gw.chat()).status == 200


@pytest.mark.parametrize(
    "fault", [answers(400), answers(500), streams(shapes.chunk("a"), cut=True)]
)
async def test_a_slot_comes_back_on_a_failure(gateway, engine, fault):
    gw = await gateway(engine, defaults={"limits": {"concurrency": 1}})
    engine.script = fault
    await gw.chat(stream=True)
    engine.script = None
    assert (await gw.chat()).status == 200


async def test_a_tenants_queue_is_its_own_limit(gateway, engine):
    engine.hold_at = 0
    limited = tenants(a={"limits": {"queued": 1}}, b={})
    gw = await gateway(pool(engine, max_concurrency=1), tenants=limited)
    gw.chat("running", key="a")
    await engine.received(1)
    gw.chat("waiting", key="a")
    await gw.shows(queued=1)
    refused = await gw.chat(key="a")
    assert (refused.status, refused.reason) == (429, "tenant_queued")
    gw.chat(key="b")
    await gw.shows(queued=2)


async def test_refusals_and_replays_spend_no_quota(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(engine, defaults={"limits": {"concurrency": 1, "requests_per_minute": 2}})
    first = gw.chat(idempotency="k")
    await engine.received(1)
    for number in range(3):
        assert (await gw.chat(f"refused {number}")).reason == "tenant_concurrency"
    engine.release()
    await first
    assert (await gw.chat(idempotency="k")).replayed
    assert (await gw.chat("second")).status == 200
    spent = await gw.chat("third")
    assert (spent.status, spent.reason) == (429, "requests_per_minute")
    assert 30 < int(spent.headers["Retry-After"]) <= 60


async def test_tokens_are_settled_on_usage_not_on_the_estimate(gateway, engine):
    gw = await gateway(engine, defaults={"limits": {"tokens_per_minute": 1000}})
    for _ in range(10):  # the first is estimated at over 256 tokens, and each uses 10
        assert (await gw.chat()).status == 200
    engine.script = answers(200, {"usage": {"prompt_tokens": 500, "completion_tokens": 400}})
    assert (await gw.chat()).status == 200
    assert (await gw.chat()).reason == "tokens_per_minute"


async def test_a_reply_without_usage_is_charged_the_output_seen(gateway, engine):
    gw = await gateway(engine, defaults={"limits": {"tokens_per_minute": 300}})
    await gw.chat(stream=True, max_tokens=299)
    assert gw.records[0].output_tokens == 299
    assert (await gw.chat(max_tokens=1)).reason == "tokens_per_minute"


async def test_the_retry_budget_binds_only_under_congestion(gateway, engine):
    gw = await gateway(pool(engine, max_concurrency=1))
    for number in range(15):
        assert (await gw.chat(f"calm {number}", headers=RETRY)).status == 200
    engine.hold_at = 0
    gw.chat("running")
    await engine.received(16)
    gw.chat("waiting")
    await gw.shows(queued=1)
    gw.reconfigure(defaults={"max_wait": "1h"})
    for number in range(10):  # the floor
        gw.chat(f"retry {number}", headers=RETRY)
        await gw.shows(queued=number + 2)
    refused = await gw.chat("one more", headers=RETRY)
    assert (refused.status, refused.reason) == (429, "retry_budget")
    gw.chat("a first attempt")
    await gw.shows(queued=12)


async def test_a_retry_is_known_by_its_fingerprint_and_is_free_if_it_waited(gateway, engine):
    engine.hold_at = 0
    one = pool(engine, max_concurrency=1)
    gw = await gateway(one, queue={"max_requests": 1}, defaults={"retries": {"budget": 0}})
    gw.chat("running")
    await engine.received(1)
    gw.chat("waiting")
    await gw.shows(queued=1)
    assert (await gw.chat()).reason == "queue_full"
    eager = await gw.chat()
    assert eager.reason == "retry_budget"
    history = gw.core.gossip.history._misses
    for fingerprint, miss in history.items():
        history[fingerprint] = miss._replace(at=miss.at - int(eager.headers["Retry-After"]))
    assert (await gw.chat()).reason == "queue_full"


@pytest.mark.parametrize("failovers", [0, 2, 5])
async def test_one_layer_owns_retries(gateway, engine, failovers):
    engine.script = answers(500)
    gw = await gateway(engine, defaults={"retries": {"failovers": failovers}})
    answer = await gw.chat()
    assert (answer.status, answer.json["error"]["message"]) == (500, "scripted 500")
    assert len(engine.calls) == failovers + 1


async def test_the_gateways_own_retries_have_a_budget(gateway, engine):
    engine.script = answers(500)
    gw = await gateway(engine)
    for number in range(30):
        assert (await gw.chat(str(number))).status == 500
    assert len(engine.calls) == 30 + 10 + 3


@pytest.fixture
async def two_pools(gateway, engines):
    """The large pool's one slot is taken."""
    large, small = engines
    large.hold_at = 0
    pools = {"m": pool(large, max_concurrency=1, fallback="small"), "small": pool(small)}
    known = tenants(flexible={"allow_fallback": True}, strict={})
    gw = await gateway(pools=pools, tenants=known, defaults={"max_wait": "100ms"})
    gw.chat("first", key="strict")
    await large.received(1)
    return gw, small


async def test_a_tenant_that_opts_in_is_served_by_the_fallback(two_pools):
    gw, small = two_pools
    answer = await gw.chat(key="flexible", custom={"kept": 1.50})
    assert (answer.text, answer.headers["x-tidegate-fallback"]) == (TEXT[:8], "small")
    assert (small.calls[0].json["model"], small.calls[0].json["custom"]) == ("small", {"kept": 1.5})
    assert (await gw.chat(key="strict")).reason == "max_wait"
    embedding = await gw.post("/v1/embeddings", {"model": "m", "input": "x"}, key="flexible")
    assert embedding.reason == "max_wait"


async def test_a_conversation_that_fell_back_goes_on_under_the_fallbacks_name(two_pools):
    gw, small = two_pools
    first = await gw.post("/v1/responses", {"model": "m", "input": "hi"}, key="flexible")
    turn = {"model": "m", "input": "more", "previous_response_id": first.json["id"]}
    second = await gw.post("/v1/responses", turn, key="flexible")
    assert (small.calls[1].json["model"], second.headers["x-tidegate-fallback"]) == ("small",) * 2


async def test_observing_forwards_everything_and_counts_what_it_would_do(gateway, engine):
    engine.hold_at = 0
    known = tenants(a={"limits": {"concurrency": 1}}, b={})
    gw = await gateway(pool(engine, max_concurrency=1), mode="observe", tenants=known)
    attempts = []
    for key, idempotency in (("a", None), ("a", None), ("b", "k"), ("b", "k")):
        attempts.append(gw.chat(key=key, idempotency=idempotency))
        await engine.received(len(attempts))
    engine.release()
    assert [answer.status for answer in await asyncio.gather(*attempts)] == [200] * 4
    for action in ("tenant_concurrency", "wait", "join"):
        assert await gw.metric("observed_total", action=action) == 1
    assert (await gw.chat(key="nobody")).status == 401


async def test_observing_keeps_no_orphans(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(engine, mode="observe", defaults={"coalesce": {"grace": "1h"}})
    attempt = gw.chat()
    call = await engine.received(1)
    await attempt.hang_up()
    await until(lambda: call.cancelled)
