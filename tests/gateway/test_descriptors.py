"""A gateway process with few descriptors, and more clients than that."""

import contextlib

import pytest
import trustme

from tests.gateway.fleet.support import Process, refusals
from tests.gateway.harness import pool, tenants
from tests.gateway.raw import sending
from tests.gateway.waiting import until

LIMIT = 160
CLASSES = tenants(high={"priority": "high"}, low={"priority": "low"})


@contextlib.asynccontextmanager
async def cramped(folder, *engines, **sections):
    settings = {"pools": {"m": pool(*engines)}, "tenants": CLASSES} | sections
    async with Process(folder, settings, before=f"ulimit -n {LIMIT}") as gateway:
        await gateway.serving()
        yield gateway
        assert "Too many open files" not in gateway.log
        assert await gateway.metric("replica_info", state="up") == len(engines)


async def test_a_crowd_is_refused_and_a_higher_class_gets_in(tmp_path, engine):
    engine.hold_at = 0
    async with cramped(tmp_path, engine) as gateway:
        crowd = [gateway.chat(str(n), key="low") for n in range(2 * LIMIT)]
        room = int(gateway.log.partition("room for only ")[2].split()[0])
        assert set(await refusals(crowd, len(crowd) - room)) == {"connections_full"}
        high = gateway.chat(key="high")
        await refusals(crowd, len(crowd) - room + 1)
        gateway.edit(mode="observe")
        await gateway.shows(mode="observe")
        engine.release()
        assert (await high).status == 200
        assert [(await attempt).status for attempt in crowd].count(200) == room - 1


@pytest.mark.parametrize("sent", [b"GET / HT", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"])
async def test_idle_connections_make_room_and_a_stream_is_spared(tmp_path, engine, sent):
    engine.hold_at = 2
    async with cramped(tmp_path, engine) as gateway:
        stream = await gateway.chat(key="low", stream=True).heard()
        engine.hold_at = None
        with contextlib.ExitStack() as stack:
            for url in [gateway.url] * LIMIT + [gateway.admin_url] * (LIMIT // 2):
                stack.enter_context(sending(url, sent))
            assert (await gateway.chat(key="high")).status == 200
            assert await gateway.metric("connections") < LIMIT / 2
        engine.release()
        assert not (await stream).broken


async def test_unfinished_handshakes_make_room(tmp_path, engine):
    authority, pem = trustme.CA(), tmp_path / "both.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    async with cramped(tmp_path, engine, tls={"cert": str(pem), "key": str(pem)}) as gateway:
        with contextlib.ExitStack() as stack:
            for _ in range(LIMIT):
                stack.enter_context(sending(gateway.url, b"\x16\x03"))
            answer = await gateway.get(gateway.url.replace("http", "https") + "/ready", ssl=False)
            assert answer.status == 200
        assert "Traceback" not in gateway.log


async def test_calls_whose_clients_have_left_count_too(tmp_path, engine):
    engine.hold_at = 0
    async with cramped(tmp_path, engine) as gateway:
        for number in range(LIMIT):
            attempt = gateway.chat(key="low", idempotency=str(number))
            await engine.received(number + 1)
            await attempt.hang_up()
        await until(lambda: len(engine.running) < LIMIT / 2, seconds=5)
