"""A poisonous request is stopped, and the calls that crashed beside it are not."""

import pytest

from gateway.upstream import fleet
from tests.gateway.engine import TEXT
from tests.gateway.harness import pool
from tests.gateway.waiting import PATIENCE, until


@pytest.fixture(autouse=True)
def replicas_are_known_from_the_start(monkeypatch):
    monkeypatch.setattr(fleet, "FIRST_LOOK", PATIENCE)


@pytest.fixture
def crashed_once(gateway, new_engine):
    """Calls that crash together, and are then held together on the second engine.

    `spare` more engines join the pool after that. Each stream has had one token from the first
    engine, and gets `more` from the second.
    """

    async def start(*streamed, spare, more=0):
        first, second, *others = engines = [await new_engine() for _ in range(2 + spare)]
        first.hold_at, second.hold_at = 1, more
        gw = await gateway(first, second)
        await gw.core.state.drain(second.url, on=True)
        attempts = [gw.chat(f"call {n}", stream=s, max_tokens=8) for n, s in enumerate(streamed)]
        streams = [attempt for attempt, s in zip(attempts, streamed, strict=True) if s]
        await first.received(len(attempts))
        for stream in streams:
            await stream.heard(b'"a"')
        await gw.core.state.drain(second.url, on=False)
        await first.kill()
        await second.received(len(attempts))
        for stream in streams:
            await stream.heard(b'"%c"' % ord(TEXT[more]))
        gw.reconfigure(pools={"m": pool(*engines)})
        await until(lambda: all(gw.core.fleet.members["m", e.url].continues for e in others))
        return gw, attempts, second, others

    return start


async def test_a_poisonous_request_kills_two_replicas_and_no_more(crashed_once):
    gw, [poison], second, others = await crashed_once(False, spare=2)
    await second.kill()
    assert ((await poison).status, (await poison).reason) == (422, "poison")
    assert (await gw.chat("call 0", stream=False, max_tokens=8)).reason == "poison"
    assert not any(engine.calls for engine in others)
    assert (await gw.chat("harmless")).status == 200


@pytest.mark.parametrize("more", [0, 2])
async def test_streams_outlive_a_poisonous_request_that_follows_them(crashed_once, more):
    _, [poison, *streams], second, [last] = await crashed_once(
        False, True, True, spare=1, more=more
    )
    await second.kill()
    assert (await poison).reason == "poison"
    assert [(await stream).text for stream in streams] == [TEXT[:8]] * 2
    assert sorted(last.prompts) == ["call 1", "call 2"]


async def test_a_stream_that_stops_twice_at_the_same_token_is_poison(crashed_once):
    _, [stream], second, others = await crashed_once(True, spare=2)
    await second.kill()
    assert (await stream).reason == "poison"
    assert not any(engine.calls for engine in others)


@pytest.mark.parametrize("streamed", [(True,), (True, True), (False, False)])
@pytest.mark.parametrize(("spare", "reason"), [(2, None), (1, "poison")])
async def test_in_doubt_a_call_runs_again_but_not_on_the_last_replica(
    crashed_once, streamed, spare, reason
):
    _, attempts, second, _ = await crashed_once(*streamed, spare=spare, more=2)
    await second.kill()
    assert {(await attempt).reason for attempt in attempts} == {reason}


async def test_a_third_crash_is_the_last(crashed_once):
    gw, [stream], second, others = await crashed_once(True, spare=3, more=2)
    for engine in others:
        engine.hold_at = 1
    await second.kill()
    await stream.heard(b'"d"')
    await next(engine for engine in others if engine.running).kill()
    assert (await stream).reason == "poison"
    await until(lambda: not gw.core.switchboard._executor.failover.suspects._runs)
