"""Which replicas get calls: probes, real failures, hangs, and what they say of their load."""

import asyncio
import logging

import pytest

from gateway.policy import health
from gateway.upstream import fleet, monitor
from tests.gateway.engine import TEXT, answers
from tests.gateway.harness import CHAT, pool
from tests.gateway.waiting import until

EAGER = {"interval": "10ms"}


def state_of(gw, engine):
    return gw.core.fleet.members["m", engine.url].replica.health.state


async def asked_again(engine, path, times):
    def count():
        return sum(request.path == path for request in engine.requests)

    before = count()
    await until(lambda: count() >= before + times)


async def call_until(gw, condition):
    async def call():
        assert (await gw.chat(f"call {len(gw.records)}")).status == 200
        return condition()

    await until(call)


@pytest.mark.parametrize(
    ("written", "prefix"), [("", ""), ("/", ""), ("/v1", ""), ("/v1/", ""), ("/pre/v1", "/pre")]
)
async def test_a_replicas_url_may_be_written_in_any_way(gateway, new_engine, written, prefix):
    engine = await new_engine(prefix=prefix, key="upstream")
    gw = await gateway(pool(engine.url.removeprefix("http://") + written, api_key="upstream"))
    assert (await gw.chat()).status == 200
    paths = {prefix + path for path in (CHAT, "/health", "/metrics", "/v1/models")}
    await until(lambda: {request.path for request in engine.requests} == paths)
    assert {request.headers["Authorization"] for request in engine.requests} == {"Bearer upstream"}


async def test_a_failing_replica_leaves_the_pool_and_comes_back(gateway, engines, monkeypatch):
    monkeypatch.setattr(health, "FIRST_QUARANTINE", 0.05)
    sick = engines[0]
    sick.script = answers(500)
    gw = await gateway(*engines)
    await call_until(gw, lambda: state_of(gw, sick) == "failing")
    assert len(sick.calls) == 3
    sick.script = None
    await call_until(gw, lambda: state_of(gw, sick) == "up")


@pytest.mark.parametrize("status", [400, 404, 429, 503])
async def test_client_errors_and_busy_never_count_against_a_replica(gateway, engine, status):
    engine.script = answers(status)
    gw = await gateway(engine)
    for number in range(5):
        assert (await gw.chat(str(number))).status == status
    assert state_of(gw, engine) == "up"


async def test_a_replica_that_is_not_ready_gets_no_calls(gateway, engines, caplog):
    caplog.set_level(logging.INFO)
    gw = await gateway(pool(*engines, health=EAGER))
    engines[0].pages["/health"] = 503
    await until(lambda: f"{engines[0].url} is down: /health answers 503" in caplog.text)
    await call_until(gw, lambda: len(engines[1].calls) == 6)
    assert not engines[0].calls
    engines[0].pages["/health"] = 200
    await call_until(gw, lambda: engines[0].calls)


async def test_a_replica_too_busy_for_its_probes_still_serves(gateway, engine):
    engine.pages["/health"] = asyncio.Event()
    gw = await gateway(pool(engine, health=EAGER | {"timeout": "10ms"}))
    await until(lambda: state_of(gw, engine) == "failing")
    assert (await gw.get("/ready")).status == 200
    assert (await gw.chat()).text == TEXT[:8]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("silent", [False, True], ids=["its engine", "its whole process"])
async def test_calls_leave_a_replica_that_hangs(gateway, engines, stream, silent, monkeypatch):
    monkeypatch.setattr(monitor, "STALE", 0.05)
    hung = engines[0]
    hung.hold_at = 0
    gw = await gateway(pool(*engines, health=EAGER), timeouts={"stall": "300ms"})
    if silent:
        gw.reconfigure(pools={"m": pool(*engines, health=EAGER | {"timeout": "200ms"})})
        hung.pages = dict.fromkeys(hung.pages, asyncio.Event())
    results = await asyncio.gather(*(gw.chat(str(n), stream=stream) for n in range(4)))
    assert [answer.text for answer in results] == [TEXT[:8]] * 4
    assert hung.calls
    await until(lambda: all(call.cancelled for call in hung.calls))


async def test_a_call_on_the_only_replica_ends_when_that_freezes(gateway, engine):
    engine.hold_at = 0
    probes = EAGER | {"timeout": "200ms"}
    gw = await gateway(engine, timeouts={"stall": "300ms"}, defaults={"retries": {"failovers": 0}})
    gw.reconfigure(pools={"m": pool(engine, health=probes)})
    engine.pages = dict.fromkeys(engine.pages, asyncio.Event())
    assert (await gw.chat()).reason == "replica_timeout"


@pytest.mark.parametrize("metrics", [True, False])
async def test_a_long_silent_call_on_a_working_replica_is_not_cut(gateway, engines, metrics):
    for engine in engines:
        engine.hold_at = 0

        def working(engine=engine):
            engine.generated += 1
            return engine.vllm_page() if metrics else 404

        engine.pages["/metrics"] = working
    gw = await gateway(pool(*engines, health={"interval": "50ms"}), timeouts={"stall": "1s"})
    attempt = gw.chat()
    await asked_again(engines[0], "/health", 25)
    for engine in engines:
        engine.release()
    assert (await attempt).status == 200
    assert sum(len(engine.calls) for engine in engines) == 1


async def test_the_configured_timeouts_apply(gateway, engine):
    engine.hold_at = 2
    gw = await gateway(pool(engine, health=EAGER))
    stalled = await gw.chat(stream=True).heard()
    gw.reconfigure(timeouts={"idle": "50ms"})
    assert (await stalled).reason == "replica_timeout"
    gw.reconfigure(timeouts={"call": "50ms"})
    late = await gw.chat("unstreamed")
    assert (late.status, late.reason, gw.records[-1].executions) == (504, "replica_timeout", 1)


@pytest.mark.parametrize("metrics", ["vllm", "none", "stalled"])
async def test_three_hundred_calls_all_reach_an_engine_that_has_room(
    gateway, engine, metrics, monkeypatch
):
    monkeypatch.setattr(fleet, "FIRST_LOOK", 0.05)
    engine.hold_at = 1
    if metrics != "vllm":
        engine.pages["/metrics"] = 404 if metrics == "none" else asyncio.Event()
    gw = await gateway(engine)
    for number in range(300):
        gw.chat(str(number), stream=True)
    await engine.received(300)
    if metrics == "vllm":
        await asked_again(engine, "/metrics", 2)  # scrapes do not wait behind generations
    assert len(engine.running) == 300


@pytest.mark.parametrize("name", ["kv_cache_usage_perc", "gpu_cache_usage_perc"])
async def test_work_waits_in_the_gateway_while_kv_is_full(gateway, engine, name):
    engine.pages["/metrics"] = lambda: engine.vllm_page().replace("kv_cache_usage_perc", name)
    engine.hold_at = 1
    gw = await gateway(engine)
    await gw.chat("first", stream=True).heard()
    engine.kv = 0.99
    await until(lambda: gw.metric("replica_kv_usage"))
    gw.chat("second", stream=True)
    await gw.shows(queued=1)
    await asked_again(engine, "/metrics", 3)
    assert len(engine.calls) == 1
    engine.kv = 0.1
    await engine.received(2)


async def test_a_burst_between_scrapes_spreads_and_does_not_overshoot(
    gateway, engines, monkeypatch
):
    monkeypatch.setattr(monitor, "STALE", 60)
    for engine in engines:
        engine.hold_at, engine.kv_tokens = 1, 20_000
        engine.pages["/metrics"] = lambda e=engine: asyncio.Event() if e.calls else e.vllm_page()
    gw = await gateway(pool(*engines, health={"timeout": "1m"}))
    for number in range(200):
        gw.chat(f"{number} " + "x" * 4000, stream=True, max_tokens=100)
    await until(lambda: len(gw.core.dispatcher.calls) == 200 and all(e.calls for e in engines))
    assert all(len(engine.calls) <= 20 for engine in engines)  # of 1,100 tokens each


async def test_a_full_figure_that_has_gone_stale_holds_nothing_back(gateway, engine, monkeypatch):
    monkeypatch.setattr(monitor, "STALE", 0.05)
    engine.hold_at, engine.kv = 1, 0.99
    gw = await gateway(engine)
    await until(lambda: gw.metric("replica_kv_usage"))
    engine.pages["/metrics"] = asyncio.Event()
    for number in range(5):
        gw.chat(str(number), stream=True)
    await engine.received(5)
    assert await gw.metric("replica_sample_age_seconds") > 0.04


@pytest.mark.parametrize(
    "same", [{"prompt": "a long shared prefix " * 200}, {"prompt_cache_key": "conversation"}]
)
async def test_a_prefix_or_a_session_goes_back_to_its_replica(gateway, engines, same):
    gw = await gateway(*engines)
    for _ in range(6):
        await gw.chat(**same)
    assert sorted(len(engine.calls) for engine in engines) == [0, 6]


async def test_a_missing_kv_figure_is_reported(gateway, engine, caplog):
    engine.pages["/metrics"] = "vllm:num_requests_waiting 0\n"
    await gateway(engine)
    await until(lambda: "no KV figure" in caplog.text)


async def test_the_canary_flags_the_odd_one_out_until_it_agrees(gateway, new_engine, monkeypatch):
    monkeypatch.setattr(fleet, "CANARY_PAUSE", 0.01)
    *good, odd = [await new_engine(model="served") for _ in range(3)]
    odd.text = TEXT[1:]
    gw = await gateway(pool(*good, odd, canary={"interval": "10ms"}))
    await until(lambda: gw.metric("replica_canary_mismatch", replica=odd.url))
    assert await gw.metric("replica_canary_mismatch") == 1
    assert (odd.calls[-1].json["temperature"], odd.calls[-1].json["model"]) == (0, "served")
    odd.text = TEXT

    async def cleared():
        return not await gw.metric("replica_canary_mismatch")

    await until(cleared)
