"""A retry that lands on another gateway joins its call."""

import asyncio
import contextlib

import pytest

from gateway.calls.output import AHEAD
from gateway.wire import sse
from tests.gateway.engine import TEXT, answers, streams
from tests.gateway.fleet.support import knows_of_orphans
from tests.gateway.harness import CHAT, chat, pool, tenants
from tests.gateway.raw import PLAIN, answered, never_reading
from tests.gateway.waiting import until

REPLY = TEXT[:8]
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def followed(owner, count=1):
    await until(lambda: len(owner.core.switchboard.relays.tasks) == count)


async def runs_of(client, *commands):
    counts = await client.info("commandstats")
    return sum(counts.get(f"cmdstat_{name}", {}).get("calls", 0) for name in commands)


@streamed_or_not
@pytest.mark.parametrize("stage", ["queued", "running", "finished"])
@pytest.mark.parametrize("key", [None, "k"], ids=["orphan", "keyed"])
async def test_a_retry_joins_its_call(fleet, engine, key, stage, stream):
    a, b = await fleet(pool(engine, max_concurrency=1))
    engine.hold_at = 0
    if stage == "queued":
        b.chat("ahead")
        await engine.received(1)
    first = a.chat(idempotency=key, stream=stream)
    await (a.shows(queued=1) if stage == "queued" else engine.received(1))
    await first.hang_up()
    await a.shows(orphans=1)
    await knows_of_orphans(b, 0 if key else 1)
    if stage == "finished":
        engine.release()
        await a.shows(running=0)
    retry = b.chat(idempotency=key, stream=stream)
    if stage != "finished":
        await followed(a)
        engine.release()
    answer = await retry
    assert (answer.text, answer.broken, answer.replayed) == (REPLY, False, True)
    assert engine.prompts.count("hi") == 1
    await followed(a, 0)
    assert not b.core.switchboard.following.followed
    assert not any(
        call.written_off or not call.delivered for call in a.core.keeper.registry.keyed.values()
    )


@streamed_or_not
async def test_attempts_with_one_key_on_all_gateways_at_once_run_once(fleet, engine, stream):
    gateways = await fleet(engine, size=3)
    attempts = [
        gateway.chat(str(key), idempotency=str(key), stream=stream)
        for key in range(15)
        for gateway in gateways * 2
    ]
    assert {answer.text for answer in await asyncio.gather(*attempts)} == {REPLY}
    assert len(engine.calls) == 15


async def test_a_follower_gets_a_stream_from_its_start_byte_for_byte(fleet, engine):
    a, b = await fleet(engine)
    engine.hold_at = 3
    first = await a.chat(idempotency="k", stream=True).heard()
    second = await b.chat(idempotency="k", stream=True).heard()
    engine.release()
    assert (await second).body == (await first).body


async def test_an_orphan_is_adopted_once(fleet, engine):
    a, b, c = await fleet(engine, size=3)
    engine.hold_at = 0
    first = a.chat()
    await engine.received(1)
    await first.hang_up()
    for gateway in (b, c):
        await knows_of_orphans(gateway)
    retries = [b.chat(), c.chat()]
    await engine.received(2)
    engine.release()
    assert sorted(answer.replayed for answer in await asyncio.gather(*retries)) == [False, True]


async def test_a_follower_that_leaves_makes_the_call_an_orphan_again(fleet, engine):
    a, b, c = await fleet(engine, size=3)
    engine.hold_at = 0
    attempt = a.chat()
    await engine.received(1)
    for gateway in (b, c):
        await attempt.hang_up()
        await followed(a, 0)
        await knows_of_orphans(gateway)
        attempt = gateway.chat()
        await followed(a)
        await knows_of_orphans(c, 0)
    engine.release()
    assert (await attempt).text == REPLY
    assert len(engine.calls) == 1


async def test_a_key_is_its_tenants_and_its_requests_alone(fleet, engine):
    a, b = await fleet(engine, tenants=tenants(one={}, two={}))
    await a.chat(key="one", idempotency="k")
    assert not (await b.chat(key="two", idempotency="k")).replayed
    assert (await b.chat("else", key="one", idempotency="k")).status == 422
    await a.stop()
    assert (await b.chat("else", key="one", idempotency="k")).status == 422


async def test_a_failure_is_not_replayed(fleet, engine):
    a, b = await fleet(engine)
    engine.script = answers(400)
    assert (await a.chat(idempotency="k")).status == 400
    engine.script = None
    assert (await b.chat(idempotency="k")).text == REPLY


async def test_a_key_whose_owner_has_no_such_call_is_taken_over(fleet, engine):
    a, b, c = await fleet(engine, size=3)
    await b.chat(idempotency="k")
    (key,) = b.core.keeper.registry.keyed
    b.core.keeper.let_go(b.core.keeper.registry.keyed[key])

    async def claimed():
        return await a.core.state.claim(key) is None

    await until(claimed)
    answers = await asyncio.gather(b.chat(idempotency="k"), c.chat(idempotency="k"))
    assert sorted(answer.replayed for answer in answers) == [False, True]


async def test_a_large_reply_is_relayed_within_the_limit_for_subscribers(fleet, engine, client):
    a, b = await fleet(engine)
    await client.config_set("client-output-buffer-limit", f"pubsub {16 * AHEAD} 0 0")
    engine.script = answers(200, {"text": "x" * 17 * AHEAD})
    first = await a.chat(idempotency="k")
    assert (await b.chat(idempotency="k")).body == first.body
    assert len(engine.calls) == 1


@streamed_or_not
async def test_a_result_outlives_its_gateway(gateway, engine, stream):
    a = await gateway(engine)
    first = await a.chat(idempotency="k", stream=stream)
    await a.stop()
    again = await (await gateway(engine)).chat(idempotency="k", stream=stream)
    assert (again.body, again.replayed) == (first.body, True)
    assert len(engine.calls) == 1


async def test_a_stored_response_is_found_through_any_gateway(fleet, engines):
    a, b = await fleet(*engines)
    stored = (await a.post("/v1/responses", {"model": "m", "input": "hi"})).json["id"]
    for _ in range(4):
        body = {"model": "m", "input": "more", "previous_response_id": stored}
        assert (await b.post("/v1/responses", body)).status == 200
    assert sorted(len(engine.calls) for engine in engines) == [0, 5]


async def test_a_gateway_that_is_stopping_hands_over_its_orphans(fleet, engine):
    a, b = await fleet(engine)
    engine.hold_at = 0
    first = a.chat()
    await engine.received(1)
    await first.hang_up()
    await knows_of_orphans(b)
    stopped, retry = a.stop(), b.chat()
    await followed(a)
    engine.release()
    assert (await retry).text == REPLY
    await stopped
    assert len(engine.calls) == 1


async def test_a_stream_that_nobody_follows_sends_nothing_of_its_own_to_redis(
    fleet, engine, client
):
    a, _ = await fleet(engine)
    async with client.pubsub() as overheard:
        await overheard.psubscribe("*")
        await overheard.get_message(timeout=None)
        assert (await a.chat(stream=True, max_tokens=2000)).text == TEXT[:2000]
        await client.publish("end", "")
        channels = set()
        while (channel := (await overheard.get_message(timeout=None))["channel"]) != b"end":
            channels.add(channel)
    assert channels <= {b"tidegate:v1:0:to:all"}
    assert await runs_of(client, "evalsha", "publish") < 1000
    assert await client.keys() == [b"tidegate:v1:gateways"]


async def test_an_ordinary_call_does_not_wait_for_redis(fleet, engine, redis_server):
    a, _ = await fleet(engine)
    redis_server.freeze()
    assert (await a.chat()).status == 200
    assert a.core.state.health == "shared"
    redis_server.thaw()


def bulky(stream, size):
    """A script for a reply of about this size, which waits to be released."""
    choice = {"delta": {"content": "x" * 1000}}
    events = [sse.encode({"choices": [choice]}) * (size // 1000)]
    events += [
        sse.encode({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
        b"data: [DONE]\n\n",
    ]
    script = streams(*events) if stream else answers(200, {"text": "x" * size})

    async def held(call):
        await call.released.wait()
        return await script(call)

    return held


async def bytes_sent(client):
    return (await client.info("stats"))["total_net_output_bytes"]


@streamed_or_not
async def test_a_gateway_gets_one_copy_for_all_its_followers(fleet, engine, client, stream):
    a, b = await fleet(engine)
    engine.script = bulky(stream, 2**21)
    first = a.chat(idempotency="k", stream=stream)
    await engine.received(1)
    followers = [b.chat(idempotency="k", stream=stream) for _ in range(20)]
    await followed(a, 20)
    engine.release()
    assert {answer.body for answer in await asyncio.gather(*followers)} == {(await first).body}
    assert 2**21 < await bytes_sent(client) < 2 * 2**21


async def test_many_large_replies_are_paced(fleet, engine, client):
    a, b = await fleet(engine)
    await client.config_set("client-output-buffer-limit", f"pubsub {3 * AHEAD} 0 0")
    engine.script = answers(200, {"text": "x" * 2 * AHEAD})
    keys = [str(number) for number in range(60)]
    [body] = {(await a.chat(idempotency=key)).body for key in keys}
    again = await asyncio.gather(*(b.chat(idempotency=key) for key in keys))
    assert {(answer.body == body, answer.replayed) for answer in again} == {(True, True)}


async def test_followers_keep_their_own_timeouts(fleet, engine):
    a, b = await fleet(engine)
    engine.hold_at = 0
    a.chat(idempotency="k")
    await engine.received(1)
    hasty = b.chat(idempotency="k", headers={"x-stainless-read-timeout": "0.2"})
    patient = b.chat(idempotency="k")
    assert (await hasty).reason == "client_timeout"
    engine.release()
    assert (await patient).text == REPLY


async def test_the_copy_outlives_the_follower_that_began_it(fleet, engine):
    a, b = await fleet(engine)
    engine.hold_at = 3
    attempts = [await g.chat(idempotency="k", stream=True).heard() for g in (a, b, b)]
    for attempt in attempts[:2]:
        await attempt.hang_up()
    engine.release()
    assert (await attempts[2]).text == REPLY


async def test_unread_replays_share_one_copy_within_the_budget(gateway, engine, client):
    size = 2**23
    engine.script = answers(200, {"text": "x" * size})
    a = await gateway(engine)
    for key in "kl":
        await a.post(CHAT, chat(), headers=PLAIN | {"Idempotency-Key": key})
    await a.stop()
    b = await gateway(engine, limits={"memory": "15MiB"})
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            await answered(stack.enter_context(never_reading(b, {"Idempotency-Key": "k"})))
        assert size < await b.metric("memory_bytes") < 2 * size
        other = await b.post(CHAT, chat(), headers=PLAIN | {"Idempotency-Key": "l"})
        assert other.reason == "memory_full"
    assert await bytes_sent(client) < 2 * size
    assert len(engine.calls) == 2


async def test_only_the_newest_stored_responses_are_remembered(fleet, engine, client, monkeypatch):
    monkeypatch.setattr("gateway.state.redis.MAX_BINDINGS", 3)
    a, b = await fleet(engine)
    ids = [(await a.post("/v1/responses", {"input": "hi"})).json["id"] for _ in range(5)]
    assert len(await client.keys("tidegate:v1:response:*")) == 3
    more = [
        await b.post("/v1/responses", {"input": "more", "store": False, "previous_response_id": id})
        for id in ids
    ]
    assert [answer.status for answer in more] == [404, 404, 200, 200, 200]
