"""Limits, priorities and drains hold for the fleet as they do for one gateway."""

import asyncio

import pytest

from gateway.state.messages import Displaced
from tests.gateway.engine import answers
from tests.gateway.fleet.support import refusals, united
from tests.gateway.harness import pool, tenants
from tests.gateway.waiting import until

TIERS = tenants(high={"priority": "high"}, low={"priority": "low"}, other={"priority": "low"})


def burst(gateways, each, **options):
    return [g.chat(f"{g.port}-{n}", **options) for n in range(each) for g in gateways]


async def delivered(attempts):
    return [answer.status for answer in await asyncio.gather(*attempts)].count(200)


async def queued(gateway, count):
    """Wait until a gateway's waiters all have their places from the fleet."""
    calls = gateway.core.dispatcher.calls
    await until(lambda: sum(bool(t.place) and t.place[-1].confirmed for t in calls) == count)


async def heard_of_waiters(gateway, count):
    await until(lambda: gateway.core.gossip.waiting_elsewhere() == count)


async def test_max_concurrency_is_for_all_gateways_together(fleet, engine):
    gateways = await fleet(pool(engine, max_concurrency=4), size=3)

    async def slowly(call):
        if call.number >= 4:
            await asyncio.sleep(0.005)
        return await engine.answer(call)

    engine.script, engine.hold_at = slowly, 0
    attempts = burst(gateways, 20)
    await engine.received(4)
    await until(lambda: sum(g.core.scheduler.waiting for g in gateways) == 56)
    engine.release()
    assert await delivered(attempts) == 60
    assert engine.peak == 4


async def test_a_burst_fills_the_slots_and_the_queue_and_no_more(fleet, engine):
    gateways = await fleet(pool(engine, max_concurrency=2), size=3, queue={"max_requests": 3})
    engine.hold_at = 0
    attempts = burst(gateways, 6)
    assert await refusals(attempts, 13) == ["queue_full"] * 13
    engine.release()
    assert await delivered(attempts) == 5


async def test_the_queue_is_bounded_in_bytes(fleet, engine):
    a, b = await fleet(pool(engine, max_concurrency=1), queue={"max_bytes": 2500})
    engine.hold_at = 0
    a.chat()
    await engine.received(1)
    attempts = [gateway.chat(str(n) * 1000) for n, gateway in enumerate((a, b, a, b))]
    assert await refusals(attempts, 2) == ["queue_full"] * 2
    engine.release()
    assert await delivered(attempts) == 2


async def test_a_call_that_loses_its_slot_to_another_gateway_still_times_out(fleet, engine):
    gateways = await fleet(pool(engine, max_concurrency=1), size=3, defaults={"max_wait": 1})
    engine.hold_at = 0
    assert await refusals(burst(gateways, 1), 2) == ["max_wait"] * 2


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"concurrency": 3}, "tenant_concurrency"),
        ({"requests_per_minute": 3}, "requests_per_minute"),
        ({"queued": 2}, "tenant_queued"),
    ],
)
async def test_a_tenants_limit_is_exact(fleet, engine, limits, reason):
    cap = 1 if "queued" in limits else None
    gateways = await fleet(pool(engine, max_concurrency=cap), size=3, defaults={"limits": limits})
    engine.hold_at = 0
    attempts = burst(gateways, 4)
    assert await refusals(attempts, 9) == [reason] * 9
    engine.release()
    assert await delivered(attempts) == 3


async def test_tokens_are_charged_as_used_on_whichever_gateway(fleet, engine):
    a, b = await fleet(engine, defaults={"limits": {"tokens_per_minute": 1500}})
    assert (await a.chat(max_tokens=1400)).status == 200
    await until(lambda: sum(b.core.scheduler.ledger.elsewhere.values()) > 1400)
    assert (await b.chat("word " * 200)).reason == "tokens_per_minute"


async def test_a_slot_comes_back_when_its_client_hangs_up(fleet, engine, client):
    a, b = await fleet(engine, defaults={"limits": {"concurrency": 1}})
    engine.hold_at = 1
    for gateway in (a, b):
        await (await gateway.chat(stream=True).heard()).hang_up()

        async def returned():
            return not await client.exists("tidegate:v1:counter:open:anonymous")

        await until(returned)
    engine.release()
    assert (await a.chat()).status == 200


async def test_a_quota_stays_spent_after_its_gateway_has_gone(fleet, engine):
    a, b = await fleet(engine, defaults={"limits": {"requests_per_minute": 2}})
    assert await delivered(burst([a], 2)) == 2
    await a.stop()
    assert (await b.chat()).reason == "requests_per_minute"


async def test_clients_retries_draw_on_one_budget(fleet, engine):
    gateways = await fleet(pool(engine, max_concurrency=1))
    engine.hold_at = 0
    first = burst(gateways, 2)
    await until(lambda: all(g.core.scheduler.pools["m"].queue for g in gateways))
    eager = {"x-stainless-retry-count": "1"}
    retries = [g.chat(f"retry {n}", headers=eager) for n in range(8) for g in gateways]
    assert await refusals(retries, 6) == ["retry_budget"] * 6
    engine.release()
    assert await delivered(first + retries) == 4 + 10


async def test_the_gateways_own_retries_draw_on_one_budget(fleet, engine):
    engine.script = answers(500)
    settings = pool(engine, health={"failures": 1000})
    a, b = await fleet(settings, defaults={"retries": {"budget": 0.001, "failovers": 1}})
    for attempt in range(8):
        await asyncio.gather(a.chat(f"a{attempt}"), b.chat(f"b{attempt}"))
    assert len(engine.calls) == 16 + 10


@pytest.mark.parametrize("queue", [{"max_requests": 2}, {"max_bytes": 2500}])
async def test_a_high_call_displaces_and_overtakes_low_ones_elsewhere(fleet, engine, queue):
    a, b = await fleet(pool(engine, max_concurrency=1), tenants=TIERS, queue=queue)
    engine.hold_at = 0
    a.chat("running", key="low")
    await engine.received(1)
    lows = [a.chat(str(n) * 1000, key="low") for n in range(2)]
    await queued(a, 2)
    await heard_of_waiters(b, 2)
    high = b.chat("h" * 1000, key="high")
    assert await refusals(lows, 1) == ["displaced"]
    await queued(b, 1)
    await heard_of_waiters(a, 1)
    assert (await a.chat("3" * 1000, key="low")).reason == "queue_full"
    engine.release()
    assert await delivered([high, *lows]) == 2
    assert engine.prompts[1] == "h" * 1000


async def test_a_tenant_cannot_keep_the_queue_from_its_equal_on_another_gateway(fleet, engine):
    a, b = await fleet(pool(engine, max_concurrency=1), tenants=TIERS, queue={"max_requests": 4})
    engine.hold_at = 0
    flood = burst([a], 5, key="low")
    await queued(a, 4)
    await heard_of_waiters(b, 4)
    assert (await b.chat("more", key="low")).reason == "queue_full"
    quiet = b.chat("quiet", key="other")
    assert await refusals(flood, 1) == ["displaced"]
    engine.release()
    assert (await quiet).status == 200


async def test_a_gateway_sees_the_calls_that_others_have_on_a_replica(fleet, engines):
    a, b = await fleet(*engines)
    for engine in engines:
        engine.hold_at = 1
    await a.chat("first", stream=True).heard()
    gates = [member.replica.gate for member in b.core.fleet.members.values()]
    await until(lambda: sum(gate.elsewhere.flights for gate in gates) == 1)
    await b.chat("second", stream=True).heard()
    assert [len(engine.calls) for engine in engines] == [1, 1]


async def test_a_drain_holds_for_all_gateways_and_for_later_ones(fleet, gateway, engines):
    drained, kept = engines
    a, b = await fleet(*engines)
    await a.admin("/drain", {"replica": drained.url})
    c = await gateway(*engines)
    await united(a, b, c)
    await until(lambda: b.core.state.drained)
    assert await delivered(burst((a, b, c), 4)) == 12
    assert (len(drained.calls), len(kept.calls)) == (0, 12)
    await c.admin("/undrain", {"replica": drained.url})
    await until(lambda: not a.core.state.drained and not b.core.state.drained)


async def test_fleets_in_different_databases_share_nothing(gateway, engine, state):
    limited = {"limits": {"requests_per_minute": 1}}
    for database in (1, 2):
        redis = state["redis"] | {"url": f"{state['redis']['url']}/{database}"}
        alone = await gateway(engine, redis=redis, defaults=limited)
        assert (await alone.chat()).status == 200
        assert (await alone.status())["gateways"] == 1


async def test_nobody_takes_a_place_while_it_changes_hands(fleet, engine, monkeypatch):
    monkeypatch.setattr("gateway.calls.places.ANSWER_WITHIN", 60)
    a, b = await fleet(pool(engine, max_concurrency=1), tenants=TIERS, queue={"max_requests": 1})
    engine.hold_at = 0
    lows = burst([a], 2, key="low")
    await queued(a, 1)
    await heard_of_waiters(b, 1)
    in_transit, handlers = [], b.core.state.handlers
    receive, handlers[Displaced] = handlers[Displaced], in_transit.append
    high = b.chat("high", key="high")
    await until(lambda: in_transit)
    assert await refusals([a.chat("thief", key="low")], 1) == ["queue_full"]
    receive(*in_transit)
    engine.release()
    assert await delivered([*lows, high]) == 2
