"""`tidegate serve --workers`, as real processes."""

import asyncio
import signal

import psutil
import pytest

from tests.gateway.engine import TEXT
from tests.gateway.fleet.support import Process, refusals
from tests.gateway.harness import pool, tenants
from tests.gateway.waiting import until


def workers(folder, engine, state, **sections):
    return Process(folder, {"pools": {"m": pool(engine)}} | state | sections, "--workers", "2")


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_workers_are_one_gateway_from_start_to_sigterm(tmp_path, engine, state):
    async with workers(
        tmp_path, engine, state, defaults={"limits": {"concurrency": 24}}
    ) as gateway:
        await gateway.serving(2)
        children = gateway.process.children()
        engine.hold_at = 1
        attempts = [gateway.chat(str(n), stream=True) for n in range(30)]
        assert await refusals(attempts, 6) == ["tenant_concurrency"] * 6
        await engine.received(24)
        for child in children:
            assert any(c.raddr and c.raddr.port == engine.port for c in child.net_connections())
        for _ in range(8):  # whichever worker answers
            assert (await gateway.status())["running"] == 24
            assert await gateway.metric("refusals_total") == 6

        gateway.process.send_signal(signal.SIGHUP)
        await until(lambda: gateway.log.count("reloaded") == 2)

        gateway.process.terminate()
        await until(lambda: "finishing" in gateway.log)
        engine.release()
        answers = await asyncio.gather(*attempts)
        assert [answer.text for answer in answers if answer.status == 200] == [TEXT[:8]] * 24
        assert await gateway.ended() == 0
        assert all(map(gone, children))
        assert "Traceback" not in gateway.log


async def test_a_dead_worker_is_replaced_and_none_outlives_the_supervisor(tmp_path, engine, state):
    async with workers(tmp_path, engine, state) as gateway:
        await gateway.serving(2)
        victim = gateway.process.children()[0]
        victim.kill()
        await until(lambda: gone(victim))
        answers = await asyncio.gather(*(gateway.chat(str(n)) for n in range(16)))
        assert {answer.status for answer in answers} == {200}
        await gateway.serving(3)
        children = gateway.process.children()
        assert len(children) == 2
        gateway.process.kill()
        await until(lambda: all(map(gone, children)))


@pytest.mark.parametrize("broken", [False, True])
async def test_a_new_worker_never_accepts_a_revoked_key(tmp_path, engine, state, broken):
    async with workers(tmp_path, engine, state, tenants=tenants(old={})) as gateway:
        await gateway.serving(2)
        gateway.edit(tenants=tenants(new={}))
        await until(lambda: gateway.log.count("reloaded") == 2)
        if broken:
            gateway.edit(qeue={})
        for victim in gateway.process.children():
            victim.kill()
            await until(lambda victim=victim: gone(victim))
        for key, status in (("old", 401), ("new", 200)):
            answers = await asyncio.gather(*(gateway.chat(key=key) for _ in range(16)))
            assert {answer.status for answer in answers} == {status}
        assert await gateway.metric("policy_stale") == broken


async def test_a_worker_that_missed_a_good_edit_gets_it_from_the_others(tmp_path, engine, state):
    async with workers(tmp_path, engine, state, tenants=tenants(old={})) as gateway:
        await gateway.serving(2)
        (late := gateway.process.children()[0]).suspend()
        gateway.edit(tenants=tenants(new={}))
        await until(lambda: "reloaded" in gateway.log)
        gateway.edit(qeue={})
        late.resume()
        await until(lambda: gateway.log.count("stays in force") == 2)
        answers = await asyncio.gather(*(gateway.chat(key="old") for _ in range(16)))
        assert {answer.status for answer in answers} == {401}


async def test_workers_that_cannot_start_are_not_replaced(tmp_path, engine, state):
    (junk := tmp_path / "junk.pem").write_text("not a certificate")
    tls = {"cert": str(junk), "key": str(junk)}
    async with workers(tmp_path, engine, state, tls=tls) as gateway:
        assert await gateway.ended() != 0
        assert "not a PEM certificate" in gateway.log
        assert "replacing" not in gateway.log


async def test_without_redis_it_refuses_and_says_why(tmp_path, engine):
    async with workers(tmp_path, engine, {}) as gateway:
        assert await gateway.ended() != 0
        assert "each worker would have its own limits" in gateway.log
