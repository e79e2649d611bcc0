"""Replicas come and go: by an operator's drain, and through DNS."""

import asyncio
import socket
import sys

import pytest

from gateway.upstream import discovery
from tests.gateway.engine import TEXT
from tests.gateway.harness import both_states, pool
from tests.gateway.waiting import until


@both_states
async def test_a_drained_replica_finishes_its_calls_and_gets_no_more(gateway, engines):
    leaving, staying = engines
    leaving.hold_at = 2
    gw = await gateway(leaving)
    running = await gw.chat(stream=True).heard()
    assert (await gw.admin("/drain", {"replica": f"{leaving.url}/v1"})).json["calls"] == 1
    gw.reconfigure(pools={"m": pool(*engines)})
    for number in range(6):
        await gw.chat(str(number))
    leaving.release()
    assert (await running).text == TEXT[:8]
    assert (len(leaving.calls), len(staying.calls)) == (1, 6)
    assert (await gw.admin("/drain", {"replica": leaving.url})).json["calls"] == 0
    await gw.admin("/undrain", {"replica": leaving.url})
    for number in range(6):
        await gw.chat(str(number))
    assert len(leaving.calls) > 1


@both_states
async def test_calls_wait_for_the_only_replica_to_be_undrained(gateway, engine):
    gw = await gateway(engine)
    await gw.admin("/drain", {"replica": engine.url})
    attempt = gw.chat()
    await gw.shows(queued=1, ready=False)
    await gw.admin("/undrain", {"replica": engine.url})
    assert (await attempt).status == 200


async def test_the_drain_command_returns_when_the_replica_is_idle(gateway, engine):
    engine.hold_at = 2
    gw = await gateway(engine)
    await gw.chat(stream=True).heard()
    arguments = ("-m", "gateway", "drain", engine.url, "--admin", gw.admin_url)
    command = await asyncio.create_subprocess_exec(sys.executable, *arguments, stderr=-1)
    assert b"waiting for 1" in await command.stderr.readline()
    engine.release()
    assert await command.wait() == 0


@pytest.fixture
def dns(monkeypatch):
    """The addresses of `engines.test`. With none, the look-up fails."""
    addresses = []

    async def lookup(host, port):
        if not addresses:
            raise socket.gaierror("no such name")
        return list(addresses)

    monkeypatch.setattr(discovery, "lookup", lookup)
    monkeypatch.setattr(discovery, "INTERVAL", 0.02)
    return addresses


async def test_a_name_stands_for_its_addresses_and_a_departed_one_drains(gateway, new_engine, dns):
    old = await new_engine()
    new = await new_engine(host="127.0.0.2", port=old.port)
    old.hold_at = 2
    dns[:] = ["127.0.0.1"]
    gw = await gateway(f"dns+http://engines.test:{old.port}")
    running = await gw.chat(stream=True).heard()
    assert old.calls[0].headers["Host"] == f"engines.test:{old.port}"
    dns[:] = ["127.0.0.2"]
    await until(lambda: gw.metric("replica_info", replica=old.url, state="draining"))
    assert [(await gw.chat()).status, len(old.calls), len(new.calls)] == [200, 1, 1]
    dns.clear()
    old.release()
    assert (await running).text == TEXT[:8]
    await until(lambda: list(gw.core.fleet.members) == [("m", new.url)])
    assert (await gw.chat()).status == 200


async def test_a_name_may_begin_to_resolve_later(gateway, engine, dns):
    gw = await gateway(f"dns+http://engines.test:{engine.port}")
    attempt = gw.chat()
    await gw.shows(queued=1, ready=False)
    dns[:] = ["127.0.0.1"]
    assert (await attempt).status == 200


async def test_the_systems_resolver_is_used(gateway, engine):
    gw = await gateway(f"dns+http://localhost:{engine.port}")
    assert (await gw.chat()).status == 200
    assert list(gw.core.fleet.members) == [("m", engine.url)]
