"""Redis fails, or a gateway does, and calls go on."""

import asyncio
import itertools
import signal

import pytest

from gateway.state import scripts
from tests.gateway.engine import TEXT
from tests.gateway.fleet.support import Process, refusals, united
from tests.gateway.harness import pool
from tests.gateway.waiting import until


async def degraded(*gateways):
    for gateway in gateways:
        await gateway.shows(state="degraded")


@pytest.mark.parametrize("outage", ["killed", "frozen", "flushed", "read-only", "full"])
async def test_no_call_fails_and_the_fleet_recovers(fleet, engine, redis_server, client, outage):
    a, b = await fleet(
        pool(engine, max_concurrency=4),
        defaults={"limits": {"concurrency": 100, "requests_per_minute": 10**6}},
        redis={"url": redis_server.url, "timeout": 1},
    )
    numbers, outcomes, loading = itertools.count(), [], True

    async def load(gateway, stream):
        while loading:
            answer = await gateway.chat(idempotency=str(next(numbers)), stream=stream)
            outcomes.append(answer.reason or answer.text)
            await asyncio.sleep(0.02)

    async def more_calls():
        enough = len(outcomes) + 12
        await until(lambda: len(outcomes) >= enough)

    async with asyncio.TaskGroup() as group:
        for gateway, stream in itertools.product((a, b), (False, True)):
            group.create_task(load(gateway, stream))
        await more_calls()
        # Redis is told to follow itself, so it never has a master.
        begin, end = {
            "killed": (redis_server.kill, redis_server.restart),
            "frozen": (redis_server.freeze, redis_server.thaw),
            "flushed": (client.flushall, client.script_flush),
            "read-only": (
                lambda: client.replicaof("127.0.0.1", redis_server.port),
                lambda: client.replicaof("NO", "ONE"),
            ),
            "full": (
                lambda: client.config_set("maxmemory", 1),
                lambda: client.config_set("maxmemory", 0),
            ),
        }[outage]
        await (begin() or asyncio.sleep(0))
        if outage != "flushed":
            await degraded(a, b)
            assert await a.metric("state_degraded") == 1
        await more_calls()
        await (end() or asyncio.sleep(0))
        await more_calls()
        await united(a, b)
        loading = False
    assert set(outcomes) == {TEXT[:8]}
    assert await a.metric("state_degraded") == 0
    await a.chat(idempotency="afterwards")
    assert (await b.chat(idempotency="afterwards")).replayed


async def test_without_redis_each_gateway_keeps_to_its_share(fleet, engine, redis_server):
    a, b = await fleet(pool(engine, max_concurrency=4), queue={"max_requests": 6})
    await until(lambda: all(g.core.state._session._gateways == 2 for g in (a, b)))
    redis_server.kill()
    await degraded(a, b)
    engine.hold_at = 0
    attempts = [gateway.chat(str(n)) for n in range(7) for gateway in (a, b)]
    assert await refusals(attempts, 4) == ["queue_full"] * 4
    for gateway in (a, b):
        await gateway.shows(running=2, queued=3)


@pytest.mark.parametrize("loss", ["restart", "flush"])
async def test_what_redis_loses_is_restored(fleet, engines, redis_server, client, loss):
    drained, engine = engines
    a, b = await fleet(*engines, defaults={"limits": {"requests_per_minute": 1}})
    await a.admin("/drain", {"replica": drained.url})
    engine.hold_at = 0
    a.chat(idempotency="k")
    await engine.received(1)
    before = set(await client.keys())
    await (redis_server.restart() if loss == "restart" else client.flushall())
    await client.connection_pool.disconnect()

    async def restored():
        return set(await client.keys()) == before

    await until(restored)
    await united(a, b)
    assert b.core.state.drained == {drained.url}
    assert (await b.chat("another")).reason == "requests_per_minute"
    retry = b.chat(idempotency="k")
    await until(lambda: a.core.switchboard.relays.tasks)
    engine.release()
    assert (await retry).replayed


async def test_a_drain_holds_when_redis_evicts_it_and_an_undrain_does_too(fleet, engines, client):
    a, b = await fleet(*engines)
    await a.admin("/drain", {"replica": engines[0].url})
    for _ in range(2):
        await client.delete(scripts.DRAINED)
        await until(lambda: client.sismember(scripts.DRAINED, engines[0].url))
    for gateway in (a, b) * 4:
        assert (await gateway.chat()).status == 200
    assert not engines[0].calls
    await b.admin("/undrain", {"replica": engines[0].url})
    await until(lambda: not a.core.state.drained and not b.core.state.drained)
    assert not await client.sismember(scripts.DRAINED, engines[0].url)


async def test_a_followed_stream_ends_in_an_error_when_redis_goes(fleet, engine, redis_server):
    a, b = await fleet(engine)
    engine.hold_at = 3
    first = await a.chat(idempotency="k", stream=True).heard()
    second = await b.chat(idempotency="k", stream=True).heard()
    redis_server.kill()
    assert (await second).reason == "gateway_lost"
    engine.release()
    assert (await first).text == TEXT[:8]


async def test_a_gateway_starts_without_redis_and_joins_later(gateway, engine, redis_server):
    redis_server.kill()
    a = await gateway(engine)
    assert (await a.chat(idempotency="k")).status == 200
    await degraded(a)
    await redis_server.restart()
    await a.shows(state="shared")


async def test_a_killed_gateway_leaves_nothing_behind(gateway, engine, state, client, tmp_path):
    settings = {"pools": {"m": pool(engine, max_concurrency=1)}}
    settings["defaults"] = {"limits": {"concurrency": 1}}
    async with Process(tmp_path, settings | state) as doomed:
        survivor = await gateway(**settings)
        await doomed.serving()
        await doomed.chat("done", idempotency="done")
        engine.hold_at = 3
        await doomed.chat(idempotency="k", stream=True).heard()
        follower = await survivor.chat(idempotency="k", stream=True).heard()
        assert (await survivor.chat("over")).reason == "tenant_concurrency"
        doomed.process.kill()
        await doomed.ended()
    assert (await survivor.chat("done", idempotency="done")).replayed
    assert (await follower).reason == "gateway_lost"
    await survivor.shows(gateways=1)
    engine.release()
    again = await survivor.chat(idempotency="k", stream=True)
    assert (again.text, again.replayed) == (TEXT[:8], False)
    for key in await client.keys():
        assert key.startswith(scripts.PREFIX.encode())
        assert await client.ttl(key) != -1


async def test_a_slow_owner_is_waited_for(gateway, engine, state, tmp_path):
    async with Process(tmp_path, {"pools": {"m": pool(engine)}} | state) as owner:
        other = await gateway(engine)
        await owner.serving()
        engine.hold_at = 0
        owner.chat(idempotency="k")
        await engine.received(1)
        owner.process.send_signal(signal.SIGSTOP)
        retry = other.chat(idempotency="k")
        await asyncio.sleep(0.4)
        owner.process.send_signal(signal.SIGCONT)
        engine.release()
        assert (await retry).replayed
    assert len(engine.calls) == 1


async def test_a_stopping_gateway_serves_until_its_balancer_has_noticed(fleet, engine):
    a, _ = await fleet(engine, timeouts={"notice": "1m"})
    a.stop()
    await a.shows(ready=False)
    answer = await a.chat()
    assert (answer.status, answer.headers["Connection"]) == (200, "close")
