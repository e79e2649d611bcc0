"""An engine that two pools list has one state."""

import asyncio

from tests.gateway.engine import answers
from tests.gateway.harness import pool, tenants
from tests.gateway.waiting import until


def both(engine, **settings):
    return {name: pool(engine, **settings) for name in "ab"}


async def test_its_cap_holds_over_both_pools(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(pools=both(engine, max_concurrency=2))
    attempts = [gw.chat(str(number), model=name) for number in range(3) for name in "ab"]
    await gw.shows(running=2, queued=4)
    await engine.received(2)
    engine.release()
    assert {answer.status for answer in await asyncio.gather(*attempts)} == {200}
    assert engine.peak == 2


async def test_priority_and_then_arrival_hold_between_the_pools(gateway, engine):
    engine.hold_at = 0
    classes = tenants(high={"priority": "high"}, low={"priority": "low"})
    gw = await gateway(pools=both(engine, max_concurrency=1), tenants=classes)
    arrivals = [("a", "low"), ("b", "low"), ("a", "low"), ("b", "high"), ("a", "high")]
    attempts = []
    for number, (model, key) in enumerate(arrivals):
        attempts.append(gw.chat(str(number), model=model, key=key))
        await gw.shows(running=1, queued=number)
    engine.release()
    await asyncio.gather(*attempts)
    assert engine.prompts == ["0", "3", "4", "1", "2"]


async def test_it_outlives_the_pool_that_listed_it_first(gateway, engine):
    gw = await gateway(pools=both(engine))
    await gw.chat(model="a")
    gw.reconfigure(pools={"b": pool(engine)})
    await until(lambda: list(gw.core.scheduler.pools) == ["b"])
    engine.kv = 0.5
    await until(lambda: gw.metric("replica_kv_usage", pool="b"))
    assert (await gw.chat(model="b")).status == 200


async def test_one_pools_pause_does_not_hold_up_the_other(gateway, engine):
    gw = await gateway(pools=both(engine, api_key="own"), defaults={"max_wait": "2s"})
    engine.script = answers(429, headers={"Retry-After": "100"})
    assert (await gw.chat(model="a")).status == 429
    engine.script = None
    gw.chat("waits", model="a")
    await gw.shows(queued=1)
    assert (await gw.chat("goes", model="b")).status == 200
    await gw.shows(queued=1)
    assert engine.prompts == ["hi", "goes"]


async def test_a_wrong_key_counts_only_in_its_own_pool(gateway, new_engine):
    engine = await new_engine(key="right")
    pools = {"a": pool(engine, api_key="wrong"), "b": pool(engine, api_key="right")}
    gw = await gateway(pools=pools)
    for number in range(3):
        assert [(await gw.chat(str(number), model=name)).status for name in "ba"] == [200, 502]
    assert [await gw.metric("replica_info", pool=name, state="up") for name in "ab"] == [0, 1]
    gw.reconfigure(pools=both(engine, api_key="right"))
    assert (await gw.chat(model="a")).status == 200
    assert await gw.metric("replica_info", state="up") == 2
