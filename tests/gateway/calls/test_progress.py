"""Every wait on an engine ends, and an engine that is working is not taken for a hung one."""

import asyncio

import pytest

from gateway.policy import progress
from gateway.upstream import fleet, monitor
from tests.gateway.api.test_relay import BULK, stalled_reader
from tests.gateway.engine import TEXT, streams
from tests.gateway.harness import pool
from tests.gateway.shapes import DONE, chunk, typed
from tests.gateway.waiting import until

EAGER = {"interval": "10ms"}
STOP = chunk(finish="stop")
NOTHING_RUNS = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
COUNTER = "vllm:generation_tokens_total 5\n"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(fleet, "WATCH_EVERY", 0.02)
    monkeypatch.setattr(progress, "STOPPING", 0.3)


async def busy_first(engines):
    await until(lambda: any(engine.calls for engine in engines))
    return engines if engines[0].calls else engines[::-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("page", [NOTHING_RUNS, NOTHING_RUNS + COUNTER], ids=["gauges", "counter"])
async def test_calls_leave_an_engine_that_never_runs_them(gateway, engines, page, stream):
    engines[0].hold_at, engines[0].pages["/metrics"] = 0, page
    gw = await gateway(*engines, timeouts={"stall": "300ms"})
    results = await asyncio.gather(*(gw.chat(str(n), stream=stream) for n in range(4)))
    assert ({answer.text for answer in results}, bool(engines[0].calls)) == ({TEXT[:8]}, True)


async def test_an_unstreamed_call_on_an_engine_without_metrics_is_bounded(gateway, engine):
    engine.hold_at, engine.pages["/metrics"] = 0, 404
    gw = await gateway(engine, timeouts={"idle": "100ms"})
    assert (await gw.chat()).reason == "replica_timeout"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_long_prefill_is_not_a_hang(gateway, engine, stream):
    engine.hold_at, engine.pages["/metrics"] = 0, NOTHING_RUNS + COUNTER
    gw = await gateway(engine, timeouts={"stall": "50ms"})
    attempt = gw.chat("word " * 4000, stream=stream)
    await asyncio.sleep(0.4)
    engine.release()
    assert ((await attempt).text, len(engine.calls)) == (TEXT[:8], 1)


async def test_an_engine_whose_metrics_fail_is_not_hung(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(pool(engine, health=EAGER), timeouts={"stall": "500ms"})
    engine.pages["/metrics"] = 500
    attempt = gw.chat()
    await asyncio.sleep(1)
    engine.release()
    assert ((await attempt).text, len(engine.calls)) == (TEXT[:8], 1)


@pytest.mark.parametrize(("stream", "hold_at"), [(True, 3), (True, 0), (False, 0)])
@pytest.mark.parametrize("how", ["not ready", "asleep"])
async def test_calls_leave_an_engine_that_is_down_and_silent(
    gateway, engines, stream, hold_at, how
):
    for engine in engines:
        engine.hold_at = hold_at
    gw = await gateway(pool(*engines, health=EAGER), timeouts={"stall": "1h", "idle": "1h"})
    attempt = gw.chat(stream=stream)
    stopping, other = await busy_first(engines)
    other.release()
    if how == "asleep":
        asleep = 'vllm:engine_sleep_state{sleep_state="awake"} 0\n'
        stopping.pages["/metrics"] = NOTHING_RUNS + asleep
    else:
        stopping.pages["/health"] = 503
    assert ((await attempt).text, len(other.calls)) == (TEXT[:8], 1)


async def test_an_engine_that_is_down_but_producing_is_left_to_finish(gateway, engines):
    async def script(call):
        for engine in engines:
            engine.pages["/health"] = 503 if engine.calls else 200
        for letter in TEXT[:30]:
            await call.send(chunk(letter))
            await asyncio.sleep(0.02)
        await call.send(STOP, DONE)

    for engine in engines:
        engine.script = script
    gw = await gateway(pool(*engines, health=EAGER))
    assert (await gw.chat(stream=True)).text == TEXT[:30]
    assert sum(len(engine.calls) for engine in engines) == 1


@pytest.mark.parametrize("ending", [STOP + DONE, STOP])
async def test_a_finished_stream_ends_though_its_body_stays_open(gateway, engine, ending):
    async def script(call):
        await call.send(chunk("a"), ending)
        await call.released.wait()

    engine.script = script
    gw = await gateway(engine, timeouts={"stall": "1h", "idle": "1h"})
    answer = await gw.chat(stream=True)
    assert (answer.body, answer.broken) == (chunk("a") + ending, False)
    await until(lambda: engine.calls[0].cancelled)


async def test_a_finished_stream_is_not_cut_while_its_id_is_stored(gateway, engine, monkeypatch):
    created = typed("response.created", response={"id": "r"})
    engine.script = streams(created + typed("response.completed", response={"id": "r"}))
    gw = await gateway(engine)
    monkeypatch.setattr(type(gw.core.state), "bind", lambda *_: asyncio.sleep(0.3))
    answer = await gw.post("/v1/responses", {"input": "a", "stream": True})
    assert (answer.status, answer.broken, len(engine.calls)) == (200, False, 1)


@pytest.mark.parametrize("waiting", [False, True])
async def test_a_conversation_on_a_drained_replica_is_told_at_once(gateway, engine, waiting):
    gw = await gateway(pool(engine, max_concurrency=1), defaults={"max_wait": "1h"})
    stored = (await gw.post("/v1/responses", {"input": "a"})).json["id"]
    engine.hold_at = 0
    gw.chat()
    await engine.received(2)
    if not waiting:
        await gw.admin("/drain", {"replica": engine.url})
    attempt = gw.post("/v1/responses", {"input": "b", "previous_response_id": stored})
    if waiting:
        await gw.shows(queued=1)
        await gw.admin("/drain", {"replica": engine.url})
    assert (await attempt).reason == "unknown_response"


async def test_an_engine_that_waits_for_a_slow_client_is_not_hung(gateway, engine):
    async def flood(call):
        while True:
            await call.send(BULK)

    engine.script = flood
    timeouts = {"stall": "200ms", "write": "1s"}
    gw = await gateway(engine, timeouts=timeouts, limits={"replay_call": "1MiB"})
    with stalled_reader(gw):
        await until(lambda: gw.records)
    assert (gw.records[0].reason, len(engine.calls)) == ("slow_reader", 1)
    assert await gw.metric("replica_info", state="up") == 1


async def test_a_finished_stream_frees_its_slot_before_it_is_read(gateway, engine):
    async def script(call):
        engine.script = None
        await call.send(*[BULK] * 150, STOP, DONE)

    engine.script = script
    gw = await gateway(pool(engine, max_concurrency=1), timeouts={"write": "1h"})
    with stalled_reader(gw):
        await engine.received(1)
        assert (await gw.chat("next")).status == 200


async def test_scraping_goes_on_after_an_exception(gateway, engine, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("a bug")

    gw = await gateway(engine)
    with monkeypatch.context() as patch:
        patch.setattr(monitor, "read_load", broken)
        await until(lambda: "RuntimeError: a bug" in caplog.text)
    engine.kv = 0.5
    await until(lambda: gw.metric("replica_kv_usage"))


async def test_a_stream_that_goes_on_after_a_finish_is_not_cut(gateway, engine, monkeypatch):
    async def script(call):
        await call.send(chunk("a", "stop"))
        await asyncio.sleep(0.02)
        await call.send(chunk("b", index=1))
        await asyncio.sleep(0.6)
        await call.send(chunk("c", "stop", index=1), DONE)

    monkeypatch.setattr("gateway.calls.stream.AFTER_FINISH", 0.3)
    engine.script = script
    answer = await (await gateway(engine)).chat(stream=True)
    assert (answer.text, answer.broken) == ("abc", False)
