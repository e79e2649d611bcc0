"""The bound on waiting work, and who goes first."""

import asyncio

import pytest

from tests.gateway.engine import TEXT
from tests.gateway.harness import both_states, pool, tenants
from tests.gateway.waiting import until

pytestmark = both_states

TIERS = tenants(high={"priority": "high"}, normal={}, low={"priority": "low"})


@pytest.fixture
def busy(gateway, engine):
    """Starts a gateway whose one slot is taken."""

    async def start(key=None, **sections):
        engine.hold_at = 0
        gw = await gateway(pool(engine, max_concurrency=1), **sections)
        gw.chat("first", key=key)
        await engine.received(1)
        return gw

    return start


async def test_with_two_running_and_two_queued_the_fifth_call_is_refused(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(pool(engine, max_concurrency=2), queue={"max_requests": 2})
    accepted = []
    for number in range(4):
        accepted.append(gw.chat(f"call {number}"))
        await gw.shows(running=min(number + 1, 2), queued=max(number - 1, 0))
    fifth = await gw.chat("fifth")
    assert (fifth.status, fifth.reason) == (503, "queue_full")
    assert fifth.json["error"]["code"] == "queue_full"
    assert 0 < int(fifth.headers["retry-after-ms"]) <= int(fifth.headers["Retry-After"]) * 1000
    assert int(fifth.headers["Retry-After"]) <= 60
    engine.release()
    assert [answer.text for answer in await asyncio.gather(*accepted)] == [TEXT[:8]] * 4
    assert engine.peak == 2


async def test_of_fifty_calls_exactly_five_wait(busy, engine):
    gw = await busy(queue={"max_requests": 5})
    attempts = [gw.chat(f"call {number}") for number in range(50)]
    await until(lambda: sum(attempt.task.done() for attempt in attempts) == 45)
    await gw.shows(queued=5)
    engine.release()
    assert sorted(a.status for a in await asyncio.gather(*attempts)) == [200] * 5 + [503] * 45


async def test_the_queue_is_bounded_in_bytes(busy):
    gw = await busy(queue={"max_bytes": "10KiB"})
    gw.chat("a" * 6000)
    await gw.shows(queued=1)
    refused = await gw.chat("b" * 6000)
    assert refused.reason == "queue_full"
    assert "queue.max_bytes" in refused.json["error"]["message"]
    gw.chat("small")
    await gw.shows(queued=2)


async def test_higher_priorities_go_first(busy, engine):
    gw = await busy("low", tenants=TIERS)
    attempts = []
    for name in ("low", "normal", "high"):
        attempts.append(gw.chat(name, key=name))
        await gw.shows(queued=len(attempts))
    engine.release()
    await asyncio.gather(*attempts)
    assert engine.prompts == ["first", "high", "normal", "low"]


async def test_high_displaces_queued_low_and_never_the_reverse(busy, engine):
    gw = await busy("low", tenants=TIERS, queue={"max_requests": 1})
    low = gw.chat("low", key="low")
    await gw.shows(queued=1)
    high = gw.chat("high", key="high")
    assert ((await low).status, (await low).reason) == (503, "displaced")
    assert (await gw.chat("again", key="low")).reason == "queue_full"
    engine.release()
    assert (await high).status == 200


async def test_a_caller_can_lower_its_priority_but_not_raise_it(busy, engine):
    gw = await busy("low", tenants=TIERS)
    attempts = []
    for name, asked in (("low", "high"), ("high", "low"), ("normal", "high")):
        attempts.append(gw.chat(name, key=name, headers={"x-tidegate-priority": asked}))
        await gw.shows(queued=len(attempts))
    engine.release()
    await asyncio.gather(*attempts)
    assert engine.prompts[1] == "normal"
    assert {r.tenant: r.priority for r in gw.records} == {
        "low": "low",
        "high": "low",
        "normal": "normal",
    }


async def test_an_endpoint_can_have_a_lower_priority(gateway, engine):
    gw = await gateway(engine, tenants=tenants(a={"endpoints": {"/v1/embeddings": "low"}}))
    await gw.post("/v1/embeddings", {"input": "text"}, key="a")
    await gw.chat(key="a")
    assert [record.priority for record in gw.records] == ["low", "normal"]


async def test_a_starved_call_is_refused_at_its_max_wait(busy):
    gw = await busy("high", tenants=TIERS, defaults={"max_wait": "50ms"})
    refused = await gw.chat(key="low")
    assert (refused.status, refused.reason) == (503, "max_wait")
    assert "max_concurrency=1" in refused.json["error"]["message"]


async def test_a_call_that_drops_when_late_waits_no_longer_than_its_objective(busy, engine):
    gw = await busy("bulk", tenants=tenants(bulk={}, chat={"slo": {"ttft": "100ms"}}))
    assert (await gw.chat(key="chat", stream=True)).reason == "deadline"
    await gw.shows(queued=0)
    assert len(engine.calls) == 1


async def test_a_wait_ends_with_the_timeout_that_the_sdk_declares(busy):
    gw = await busy()
    answer = await gw.chat(stream=True, headers={"x-stainless-read-timeout": "0.2"})
    assert answer.status in (503, 504)


async def test_a_tenant_with_a_backlog_does_not_hold_up_its_equal(busy, engine):
    gw = await busy("noisy", tenants=tenants(noisy={}, quiet={}))
    attempts = [gw.chat(f"noisy {number}", key="noisy") for number in range(8)]
    await gw.shows(queued=8)
    attempts.append(gw.chat("quiet", key="quiet"))
    await gw.shows(queued=9)
    engine.release()
    await asyncio.gather(*attempts)
    assert engine.prompts.index("quiet") <= 3


async def test_weights_share_a_class(busy, engine):
    gw = await busy("heavy", tenants=tenants(heavy={"weight": 3}, light={}))
    attempts = [gw.chat(name, key=name, max_tokens=8) for name in ("heavy", "light") * 12]
    await gw.shows(queued=24)
    engine.release()
    await asyncio.gather(*attempts)
    assert 8 <= engine.prompts[1:13].count("heavy") <= 10


async def test_a_reserve_serves_a_low_tenant_while_high_ones_wait(busy, engine):
    known = tenants(high={"priority": "high"}, low={"priority": "low", "reserve": 0.25})
    gw = await busy("high", tenants=known)
    attempts = [gw.chat(name, key=name, max_tokens=8) for name in ["high"] * 12 + ["low"]]
    await gw.shows(queued=13)
    engine.release()
    await asyncio.gather(*attempts)
    assert engine.prompts.index("low") < 8
