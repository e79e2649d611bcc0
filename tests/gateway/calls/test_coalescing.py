"""Retries join the call they belong to: by key, or by adopting an orphan that nobody has heard."""

import asyncio

import aiohttp
import pytest

from tests.gateway import shapes
from tests.gateway.engine import TEXT, answers, streams
from tests.gateway.harness import CHAT, both_states, chat, pool, tenants
from tests.gateway.waiting import until

pytestmark = both_states
either_way = pytest.mark.parametrize("stream", [False, True])


async def abandon(gw, engine, *prompt, **request):
    """Hang up on a call once it is running, and return it as the engine sees it."""
    count, ended = len(engine.calls) + 1, len(gw.records) + 1
    attempt = gw.chat(*prompt, **request)
    call = await engine.received(count)
    await attempt.hang_up()
    await until(lambda: len(gw.records) == ended)
    return call


@either_way
async def test_a_key_attaches_while_running_and_replays_when_finished(gateway, engine, stream):
    engine.hold_at = 3
    gw = await gateway(engine)
    first = gw.chat(idempotency="k", stream=stream)
    await engine.received(1)
    second = gw.chat(idempotency='"k"', stream=stream)
    await until(lambda: sum(gw.core.switchboard._live.values()) == 2)
    engine.release()
    answers = [await first, await second, await gw.chat(idempotency="k", stream=stream)]
    assert [answer.replayed for answer in answers] == [False, True, True]
    assert len({answer.body for answer in answers}) == len(engine.calls) == 1
    assert answers[0].text == TEXT[:8]
    assert len({answer.headers["x-request-id"] for answer in answers}) == 3


async def test_a_key_attaches_to_a_queued_call(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(pool(engine, max_concurrency=1), queue={"max_requests": 1})
    gw.chat("first")
    await engine.received(1)
    twins = [gw.chat(idempotency="k") for _ in range(5)]
    await until(lambda: sum(gw.core.switchboard._live.values()) == 6)
    engine.release()
    assert [answer.status for answer in await asyncio.gather(*twins)] == [200] * 5
    assert len(engine.calls) == 2


async def test_a_keyed_stream_survives_its_leader_and_restarts_from_the_top(gateway, engine):
    engine.hold_at = 3
    gw = await gateway(engine)
    leader = await gw.chat(idempotency="k", stream=True).heard(b'"c"')
    await leader.hang_up()
    await gw.shows(orphans=1)
    follower = await gw.chat(idempotency="k", stream=True).heard(b'"c"')
    engine.release()
    assert ((await follower).text, len(engine.calls)) == (TEXT[:8], 1)


@pytest.mark.parametrize("finished", [False, True])
async def test_a_key_with_another_body_is_refused(gateway, engine, finished):
    engine.hold_at = None if finished else 0
    gw = await gateway(engine)
    first = gw.post(CHAT, chat(input="one"), headers={"Idempotency-Key": "k"})
    await (first if finished else engine.received(1))
    other = await gw.post(CHAT, chat(input="two"), headers={"Idempotency-Key": "k"})
    assert (other.status, other.reason) == (422, "key_reused")
    engine.release()
    assert (await first).status == 200


@pytest.mark.parametrize("known", [tenants(a={}, b={}), {}], ids=["tenants", "anonymous"])
async def test_callers_share_neither_keys_nor_orphans(gateway, engine, known):
    gw = await gateway(engine, tenants=known)
    await gw.chat(key="a", idempotency="k")
    assert not (await gw.chat(key="b", idempotency="k")).replayed
    engine.hold_at = 0
    await abandon(gw, engine, key="a")
    engine.hold_at = None
    assert not (await gw.chat(key="b")).replayed
    assert len(engine.calls) == 4


@pytest.mark.parametrize(
    "failure", [answers(400), answers(500), streams(shapes.chunk("a", tool_calls=[{}]))]
)
async def test_a_failure_is_not_replayed(gateway, engine, failure):
    engine.script = failure
    gw = await gateway(engine, defaults={"retries": {"failovers": 0}})
    failed = await gw.chat(idempotency="k", stream=True)
    assert failed.broken or failed.status >= 400
    engine.script = None
    again = await gw.chat(idempotency="k", stream=True)
    assert (again.text, again.replayed) == (TEXT[:8], False)


async def test_an_answer_is_forgotten_after_the_replay_time(gateway, engine):
    gw = await gateway(engine, defaults={"coalesce": {"replay": "30ms"}})
    await gw.chat(idempotency="k")

    async def runs_again():
        return not (await gw.chat(idempotency="k")).replayed

    await until(runs_again)
    assert len(engine.calls) == 2


@either_way
@pytest.mark.parametrize("finishes_meanwhile", [False, True])
async def test_an_unheard_orphan_is_adopted_once(gateway, engine, stream, finishes_meanwhile):
    engine.hold_at = 0
    gw = await gateway(engine)
    await abandon(gw, engine, stream=stream)
    if finishes_meanwhile:
        engine.release()
        await gw.shows(running=0)
    retry = gw.chat(stream=stream)
    await gw.shows(orphans=0)
    engine.release()
    assert ((await retry).text, (await retry).replayed, len(engine.calls)) == (TEXT[:8], True, 1)
    assert not (await gw.chat(stream=stream)).replayed
    counts = [await gw.metric(f"{name}_total") for name in ("attempts", "calls", "executions")]
    assert counts == [3, 2, 2]


async def test_two_live_identical_calls_are_never_merged(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(engine)
    twins = [gw.chat(), gw.chat()]
    await engine.received(2)
    for twin in twins:
        await twin.hang_up()
    await gw.shows(orphans=2)
    retries = [gw.chat(), gw.chat()]
    await gw.shows(orphans=0)
    engine.release()
    assert len({answer.json["id"] for answer in await asyncio.gather(*retries)}) == 2
    assert len(engine.calls) == 2


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        (CHAT, chat(input="other"), {}),
        (f"{CHAT}?api-version=2", chat(), {}),
        ("/v1/messages", chat(), {}),
        (CHAT, chat(), {"anthropic-beta": "thinking"}),
    ],
)
async def test_another_request_adopts_nothing(gateway, engine, path, body, headers):
    engine.hold_at = 0
    gw = await gateway(engine)
    await abandon(gw, engine)
    engine.hold_at = None
    assert not (await gw.post(path, body, headers=headers)).replayed


async def test_a_form_is_recognised_although_its_boundary_changes(gateway, engine):
    async def transcribe(call):
        await call.released.wait()
        return await answers(200, {"text": "heard"})(call)

    def upload():
        form = aiohttp.FormData()
        form.add_field("file", b"sound", filename="a.wav")
        return gw.post("/v1/audio/transcriptions", form)

    engine.script = transcribe
    gw = await gateway(engine)
    first = upload()
    await engine.received(1)
    await first.hang_up()
    await gw.shows(orphans=1)
    engine.release()
    assert (await upload()).replayed


async def test_a_stream_stopped_halfway_is_cancelled_and_generated_anew(gateway, engine):
    engine.hold_at = 3
    gw = await gateway(engine, defaults={"coalesce": {"grace": "1h"}})
    await (await gw.chat(stream=True).heard()).hang_up()
    await until(lambda: engine.calls[0].cancelled)
    engine.release()
    assert not (await gw.chat(stream=True)).replayed


@either_way
@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("coalesce", ["off", {"grace": "30ms"}])
async def test_an_abandoned_call_stops_generating(gateway, engine, stream, key, coalesce):
    engine.hold_at = 0
    gw = await gateway(engine, defaults={"coalesce": coalesce})
    call = await abandon(gw, engine, stream=stream, idempotency=key)
    await until(lambda: call.cancelled)
    assert await gw.metric("uncollected_total") == 1


async def test_a_queued_orphan_keeps_its_place_and_blocks_nobody(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(pool(engine, max_concurrency=1))
    gw.chat("first")
    first = await engine.received(1)
    waiting = {}
    for name in ("orphan", "second", "third"):
        waiting[name] = gw.chat(name)
        await gw.shows(queued=len(waiting))
    await waiting["orphan"].hang_up()
    await gw.shows(orphans=1)
    first.release()
    await engine.received(2)
    retry = gw.chat("orphan")
    await gw.shows(orphans=0)
    engine.release()
    await asyncio.gather(retry, waiting["third"])
    assert engine.prompts == ["first", "second", "orphan", "third"]


async def test_an_attempt_refused_for_its_wait_leaves_its_call_in_the_queue(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(pool(engine, max_concurrency=1), defaults={"max_wait": "30ms"})
    gw.chat("first")
    await engine.received(1)
    assert (await gw.chat()).reason == "max_wait"
    await gw.shows(queued=1, orphans=1)
    engine.release()
    await gw.shows(running=0)
    assert (await gw.chat()).replayed


async def test_an_attempt_silent_past_its_timeout_is_closed_and_its_call_kept(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(engine)
    hidden = await gw.chat(headers={"x-stainless-read-timeout": "0.05"})
    assert (hidden.status, hidden.reason) == (504, "client_timeout")
    await engine.received(1)
    engine.release()
    assert (await gw.chat()).replayed


async def test_a_tenant_that_never_comes_back_loses_the_grace_and_regains_it(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(engine, defaults={"coalesce": {"grace": "10ms"}})
    for number in range(5):
        await abandon(gw, engine, f"gone {number}")
        await gw.shows(running=0)
    gw.reconfigure(defaults={"coalesce": {"grace": "1h"}})
    call = await abandon(gw, engine, "returns")
    await until(lambda: call.cancelled)
    await abandon(gw, engine, "returns")
    await gw.shows(orphans=1)


async def test_an_answer_past_the_replay_limit_is_delivered_but_not_kept(gateway, engine):
    gw = await gateway(engine, limits={"replay_call": "2KiB"})
    for _ in range(2):
        answer = await gw.chat(idempotency="k", stream=True, max_tokens=200)
        assert (answer.text, answer.replayed) == (TEXT[:200], False)


async def test_one_tenants_keys_cannot_evict_anothers(gateway, engine):
    gw = await gateway(engine, tenants=tenants(a={}, b={}), limits={"replay_total": "64KiB"})
    await gw.chat(key="a", idempotency="k")
    for number in range(40):
        await gw.chat(key="b", idempotency=str(number))
    assert 0 < await gw.metric("replay_bytes") <= 64 * 1024
    assert (await gw.chat(key="a", idempotency="k")).replayed
