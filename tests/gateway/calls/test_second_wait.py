"""A call that goes back to the queue keeps its objective and its fallback, and blocks nobody."""

import asyncio
from time import monotonic

import pytest

from tests.gateway import shapes
from tests.gateway.engine import LENGTH, answers
from tests.gateway.harness import pool
from tests.gateway.waiting import until

UNPROBED = {"interval": "1h"}
PATIENT = {"max_wait": "1h"}
URGENT = PATIENT | {"slo": {"ttft": "200ms"}}
FLEXIBLE = URGENT | {"allow_fallback": True}


@pytest.fixture
async def small(new_engine):
    return await new_engine(model="small")


@pytest.fixture
def with_fallback(gateway, small):
    def start(engines, defaults, mode="enforce", **settings):
        main = pool(*engines, fallback="small", health=UNPROBED, **settings)
        return gateway(mode=mode, pools={"m": main, "small": pool(small)}, defaults=defaults)

    return start


@pytest.fixture
def one_is_full(with_fallback):
    """A gateway, and those of its replicas that are not taken up by a long stream."""

    async def start(engines, defaults):
        gw = await with_fallback(engines, defaults, max_concurrency=1)
        for engine in engines:
            engine.hold_at = 1
        await gw.chat("long", stream=True).heard()
        free = [engine for engine in engines if not engine.calls]
        for engine in free:
            engine.hold_at = None
        return gw, *free

    return start


@pytest.mark.parametrize(
    ("defaults", "mode", "reason"),
    [
        (FLEXIBLE, "enforce", None),
        (URGENT, "enforce", "no_replica"),
        (FLEXIBLE, "observe", "no_replica"),
    ],
)
async def test_the_only_replica_is_dead(with_fallback, engine, defaults, mode, reason):
    gw = await with_fallback([engine], defaults, mode)
    await engine.kill()
    assert (await gw.chat()).reason == reason
    assert await gw.metric("fallbacks_total", pool="m") == (reason is None)


async def test_the_only_replica_fails_every_call(with_fallback, engine):
    gw = await with_fallback([engine], FLEXIBLE)
    engine.script = answers(500)
    assert (await gw.chat()).headers["x-tidegate-fallback"] == "small"
    assert len(engine.calls) == 1


@pytest.mark.parametrize("late", ["drop", "deliver"])
@pytest.mark.parametrize("dead", [True, False])
async def test_it_falls_back_when_it_becomes_late(one_is_full, engines, late, dead):
    gw, other = await one_is_full(engines, FLEXIBLE | {"late": late})
    other.script = answers(503)
    if dead:
        await other.kill()
    assert (await gw.chat()).headers["x-tidegate-fallback"] == "small"


async def test_two_failures_do_not_make_it_late(one_is_full, engines, new_engine, small):
    gw, *others = await one_is_full([*engines, await new_engine()], FLEXIBLE | {"slo": {}})
    for other in others:
        await other.kill()
    gw.chat()
    await gw.shows(queued=1)
    assert (await gw.metric("executions_total", outcome="unreachable"), small.calls) == (2, [])


async def test_it_is_dropped_at_a_deadline_that_a_retry_renews(one_is_full, engines):
    gw, other = await one_is_full(engines, PATIENT | {"slo": {"ttft": "1s"}})
    await other.kill()
    first = gw.chat(idempotency="k")
    await gw.shows(queued=1)
    [ticket] = gw.core.scheduler.pools["m"].queue
    deadline = ticket.wait_until
    await asyncio.sleep(0.2)
    await first.hang_up()
    assert (await gw.chat(idempotency="k")).reason == "deadline"
    assert monotonic() > deadline + 0.15


async def test_an_orphan_does_not_fall_back(with_fallback, engines, small):
    gw = await with_fallback(engines, FLEXIBLE)
    engines[0].hold_at = engines[1].hold_at = 0
    attempt = gw.chat(idempotency="k")
    await until(lambda: engines[0].calls or engines[1].calls)
    used, other = engines if engines[0].calls else engines[::-1]
    other.hold_at = None
    await attempt.hang_up()
    await asyncio.sleep(0.2)  # it is late
    await used.kill()
    await until(lambda: gw.core.scheduler.waiting)
    assert (await gw.chat(idempotency="k")).status == 200
    assert (len(other.calls), small.calls) == (1, [])


async def test_others_may_use_the_replica_that_failed_it(one_is_full, engines):
    gw, other = await one_is_full(engines, PATIENT)
    other.script = answers(500)
    failed = gw.chat("fails once")
    await other.received(1)
    await gw.shows(queued=1)
    other.script = None
    assert (await gw.chat("another")).status == 200
    for engine in engines:
        engine.release()
    assert (await failed).status == 200
    assert len(other.calls) == 2


async def test_it_does_not_wait_for_a_pool_that_was_removed(gateway, engine, small):
    gw = await gateway(pools={"m": pool(engine), "small": pool(small)}, defaults=PATIENT)
    engine.hold_at = 0
    attempt = gw.chat()
    await engine.received(1)
    gw.reconfigure(pools={"small": pool(small)})
    await engine.kill()
    assert (await attempt).reason == "unknown_model"


@pytest.mark.parametrize("has_twin", [True, False])
async def test_a_stream_that_a_stopping_replica_ends_stays_with_its_model(
    with_fallback, engines, small, has_twin
):
    engines = engines[: 1 + has_twin]

    async def stops(call):
        [engine] = (engine for engine in engines if engine.calls)
        reply = shapes.Reply(call, engine, LENGTH)
        await call.send(*reply.preamble(), reply.token(0), reply.token(1))
        await call.released.wait()
        engine.pages["/health"] = engine.pages["/ready"] = 503
        await call.send(b'data: {"error":{"message":"shutting down","code":503}}\n\n')

    gw = await with_fallback(engines, FLEXIBLE)
    for engine in engines:
        engine.script = stops
    attempt = await gw.chat(stream=True).heard()
    for engine in engines:
        engine.script = None
        engine.release()
    answer = await attempt
    assert answer.text == ("abcdefgh" if has_twin else "ab")
    assert (await gw.metric("fallbacks_total"), small.calls) == (0, [])
