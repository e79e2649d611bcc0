"""What a few known calls leave in `/metrics`, `/status` and the log."""

import json
import subprocess

import pytest

from gateway.telemetry import families as m
from gateway.telemetry.gauges import measure
from tests.gateway.engine import answers
from tests.gateway.harness import pool, tenants
from tests.gateway.telemetry.support import program, sum_up
from tests.gateway.waiting import until

ODD = 'a "b"\\ <é>'


async def test_calls_are_counted_from_the_door_to_delivery(gateway, engine):
    gw = await gateway(
        pool(engine, max_concurrency=1),
        queue={"max_requests": 1},
        tenants=tenants(a={"priority": "high", "slo": {"tpot": "1m"}}),
    )
    engine.hold_at = 0
    calls = [gw.chat("four", key="a", max_tokens=5)]
    await engine.received(1)
    calls.append(gw.chat("five!", key="a", max_tokens=5, idempotency="k"))
    await gw.shows(queued=1, running=1)
    assert (await gw.chat(key="a")).reason == "queue_full"
    assert await gw.metric("queued", pool="m", priority="high") == 1
    assert await gw.metric("running", replica=engine.url) == 1
    engine.release()
    for call in calls:
        await call
    assert (await gw.chat("five!", key="a", max_tokens=5, idempotency="k")).replayed

    assert await gw.metric("attempts_total", tenant="a", outcome="delivered") == 3
    assert await gw.metric("refusals_total", tenant="a", reason="queue_full") == 1
    assert await gw.metric("joined_total", how="replay") == 1
    assert await gw.metric("delivered_total", objective="met") == 2
    assert await gw.metric("delivered_tokens_total", kind="output") == 10
    assert await gw.metric("first_token_seconds_bucket", le="+Inf") == 2
    assert await gw.metric("objective_seconds", tenant="a", objective="tpot") == 60
    sum_up(gw, seconds=10)
    recent = (await gw.status())["recent"]
    wanted = {"goodput": 0.2, "joined": 0.1, "refused_share": 0.25, "on_time": 2 / 3}
    assert {name: recent[name] for name in wanted} == pytest.approx(wanted)


async def test_work_that_nobody_collects_is_wasted(gateway, engine):
    gw = await gateway(engine)
    engine.hold_at = 3
    await (await gw.chat(stream=True).heard()).hang_up()
    await until(lambda: gw.metric("uncollected_total"))
    sum_up(gw)
    assert (await gw.status())["recent"]["wasted_share"] == 1


async def test_cost_is_per_delivered_token(gateway, engines):
    gw = await gateway(pool(*engines, cost_per_hour=1800))
    await until(lambda: gw.metric("cost_total"))
    before = measure(gw.core)
    usage = (await gw.chat()).json["usage"]
    assert await gw.metric("cost_per_hour") == 3600
    gw.core.tally.samples[m.COST]["m",] = before[m.COST]["m",] + 3
    sum_up(gw, since=before)
    status = await gw.status()
    wanted = pytest.approx(3e6 / (usage["prompt_tokens"] + usage["completion_tokens"]))
    assert status["recent"]["cost_per_million_tokens"] == wanted
    assert status["pools"]["m"]["recent"]["cost_per_million_tokens"] == wanted


async def test_the_page_is_valid_and_clients_cannot_add_labels(gateway, engine):
    gw = await gateway(engine, tenants={ODD: {"keys": ["k"]}})
    await gw.chat(key="k", model="MARKER")
    await gw.chat(key="MARKER")
    await gw.post("/v1/MARKER", {}, key="k")
    page = (await gw.admin("/metrics")).body
    assert b"MARKER" not in page
    assert await gw.metric("delivered_total", tenant=ODD) == 1
    subprocess.run([program("promtool"), "check", "metrics"], input=page, check=True)


async def test_each_attempt_is_one_log_line_with_no_secret(gateway, engine, capfd):
    gw = await gateway(
        pool(engine, max_concurrency=1, api_key="SECRET-engine"),
        queue={"max_requests": 1},
        tenants={ODD: {"keys": ["SECRET-key"]}},
        access_log=True,
    )

    def send(name):
        return gw.chat(f"SECRET {name}", key="SECRET-key", headers={"x-request-id": name})

    engine.hold_at = 0
    first = send("first")
    await engine.received(1)
    second = send("second")
    await gw.shows(queued=1)
    await send("third")
    engine.release()
    await first, await second
    engine.script = answers(400)
    await send("fourth")
    await gw.chat(key="SECRET-wrong", headers={"x-request-id": "fifth"})
    await gw.stop()

    output = capfd.readouterr().out
    assert "SECRET" not in output
    lines = {line["request_id"]: line for line in map(json.loads, output.splitlines())}
    assert len(lines) == len(output.splitlines()) == 5
    known = {"tenant": ODD, "outcome": "delivered", "replica": engine.url, "output_tokens": 8}
    assert known.items() <= lines["second"].items()
    assert lines["first"]["call_id"] != lines["second"]["call_id"]
    assert lines["second"]["wait"] > 0
    assert "limit" not in lines["first"]
    assert lines["second"]["limit"] == "max_concurrency=1"
    assert (lines["third"]["reason"], lines["third"]["status"]) == ("queue_full", 503)
    assert "max_requests" in lines["third"]["limit"]
    assert (lines["fourth"]["outcome"], lines["fourth"]["status"]) == ("replica_error", 400)
    assert lines["fifth"]["reason"] == "unauthorized"


async def test_the_series_of_what_has_gone_are_dropped(gateway, engines, monkeypatch):
    monkeypatch.setattr("gateway.telemetry.observer.STEP", 0.05)
    stays, leaves = engines
    pools = {"m": pool(leaves), "old-pool": pool(stays)}
    gw = await gateway(pools=pools, tenants=tenants(kept={}, former={}))
    for key in ("kept", "former"):
        for model in pools:
            assert (await gw.chat(key=key, model=model)).status == 200
    gw.reconfigure(pools={"m": pool(stays)}, tenants=tenants(kept={}))

    async def forgotten():
        page = (await gw.admin("/metrics")).body.decode()
        return not any(f'"{label}"' in page for label in ("former", "old-pool", leaves.url))

    await until(forgotten)
    assert await gw.metric("delivered_total", tenant="kept", pool="m") == 1
