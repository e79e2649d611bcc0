"""Passwords, TLS and Sentinel, and the format of what is stored."""

import contextlib
import logging

import pytest
import redis.asyncio
import trustme

from gateway.config.document import DocumentError, load
from gateway.config.schema import Policy
from gateway.state.interface import Binding, Result
from tests.gateway.fleet.support import PATIENT, Process, united
from tests.gateway.harness import pool, tenants
from tests.gateway.redis_server import RedisServer
from tests.gateway.waiting import free_port, until

PASSWORD = "marker-password"


@pytest.fixture
def new_redis(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*options, configuration=None):
            folder = tmp_path_factory.mktemp("redis")
            server = RedisServer(folder, *map(str, options))
            if configuration:
                (folder / "sentinel.conf").write_text(configuration)
                server._command.insert(1, folder / "sentinel.conf")
            stack.callback(server.kill)
            return server.start()

        yield start


async def assert_shared(a, b, key="k"):
    assert not (await a.chat(idempotency=key)).replayed
    assert (await b.chat(idempotency=key)).replayed


async def test_passwords_work_and_are_never_shown(fleet, gateway, engine, new_redis, caplog):
    caplog.set_level(logging.DEBUG)
    user = ("--user", "tidegate", "on", f">{PASSWORD}/@", "~tidegate:*", "&tidegate:*", "+@all")
    port = new_redis("--requirepass", PASSWORD, *user).port

    def settings(credentials):
        return {"url": f"redis://{credentials}@127.0.0.1:{port}", "timeout": PATIENT}

    a = await gateway(engine, redis=settings(f":{PASSWORD}"))
    b = await gateway(engine, redis=settings(f"tidegate:{PASSWORD}%2F%40"))
    await assert_shared(a, b)
    wrong = await gateway(engine, redis=settings(f":{PASSWORD}-wrong"))
    assert (await wrong.chat()).status == 200
    assert (await wrong.status())["state"] == "degraded"
    assert "invalid username-password pair" in caplog.text
    pages = [await g.admin(path) for g in (a, wrong) for path in ("/status", "/metrics")]
    assert PASSWORD not in caplog.text + str([page.body for page in pages])


@pytest.mark.parametrize(
    "address", [f":{PASSWORD}/x@host", f":{PASSWORD}#x@host", f":{PASSWORD}@", "host/db", "host:x"]
)
def test_a_bad_url_is_refused_without_being_quoted(tmp_path, address):
    path = tmp_path / "policy.yaml"
    path.write_text(f"pools: {{m: {{replicas: [a]}}}}\nredis: {{url: 'redis://{address}'}}")
    with pytest.raises(DocumentError, match="percent-encoded") as caught:
        load(path, Policy)
    assert PASSWORD not in str(caught.value)


async def test_tls_with_a_private_authority(fleet, gateway, engine, new_redis, tmp_path, caplog):
    authority, ca, pem, port = trustme.CA(), tmp_path / "ca.pem", tmp_path / "both.pem", free_port()
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = ("--tls-cert-file", pem, "--tls-key-file", pem)
    new_redis("--tls-port", port, *files, "--tls-auth-clients", "no")
    settings = {"url": f"rediss://127.0.0.1:{port}", "timeout": PATIENT}
    await assert_shared(*await fleet(engine, redis=settings | {"ca": ca}))
    distrustful = await gateway(engine, redis=settings)
    assert (await distrustful.status())["state"] == "degraded"
    assert "certificate verify failed" in caplog.text


async def test_gateways_follow_a_sentinel_failover(fleet, engine, new_redis, caplog):
    caplog.set_level(logging.DEBUG)
    guarded = ("--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync", "no")
    master = new_redis(*guarded)
    standby = new_redis(*guarded, "--replicaof", "127.0.0.1", master.port)
    async with redis.asyncio.Redis(host="127.0.0.1", port=master.port, password=PASSWORD) as client:

        async def replicating():
            return (await client.info()).get("slave0", {}).get("state") == "online"

        await until(replicating)
    lines = [f"monitor main 127.0.0.1 {master.port} 1", f"auth-pass main {PASSWORD}"]
    lines += ["down-after-milliseconds main 1000", "failover-timeout main 2000"]
    lines += [f"known-replica main 127.0.0.1 {standby.port}"]
    watching = "".join(f"sentinel {line}\n" for line in lines)
    port = new_redis("--sentinel", configuration=f"requirepass {PASSWORD}2\n{watching}").port
    addresses = [f"127.0.0.1:{free_port()}", f"127.0.0.1:{port}"]
    sentinel = {"service": "main", "addresses": addresses, "password": f"{PASSWORD}2"}
    settings = {"url": f"redis://:{PASSWORD}@main", "sentinel": sentinel, "timeout": PATIENT}
    a, b = await fleet(engine, redis=settings)
    await assert_shared(a, b)
    master.kill()
    await a.shows(state="degraded")
    assert (await a.chat(idempotency="meanwhile")).status == 200
    await united(a, b)
    await assert_shared(a, b, "afterwards")
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(("slots", "database"), [(False, 0), (True, 0), (True, 1)])
async def test_a_cluster_stops_start_up_and_is_named(engine, new_redis, tmp_path, slots, database):
    server = new_redis("--cluster-enabled", "yes", "--cluster-port", free_port())
    if slots:
        async with redis.asyncio.from_url(server.url) as client:
            await client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    redis_settings = {"url": f"{server.url}/{database}", "timeout": PATIENT}
    async with Process(
        tmp_path, {"pools": {"m": pool(engine)}, "redis": redis_settings}
    ) as gateway:
        assert await gateway.ended() == 1
        assert "Redis in cluster mode" in gateway.log
        assert "Traceback" not in gateway.log


async def test_redis_holds_no_credential_or_prompt(fleet, engine, client):
    limited = {"keys": ["marker-key"], "limits": {"requests_per_minute": 9}}
    a, b = await fleet(engine, tenants=tenants(chat=limited))
    async with client.monitor() as monitor:
        for gateway in (a, b):
            await gateway.chat("marker-prompt", key="marker-key", idempotency="marker-id")
        await client.echo("end")
        commands = []
        while (command := (await monitor.next_command())["command"]) != "ECHO end":
            commands.append(command)
    assert any("result" in command for command in commands)
    assert not any("marker" in command for command in commands)


async def test_what_an_earlier_release_stored_is_still_read(gateway, engine, client):
    """These bytes are the stored format. A change that breaks this test needs a new prefix."""
    result = (
        b"\x86\xa7call_id\xa3a-1\xabfingerprint\xa1f\xa6status\xcc\xc8"
        b"\xa7headers\x91\x92\xa1h\xa1v\xa4body\xc0\xa6stream\xc4\x04data"
    )
    await client.hset("tidegate:v1:call:k", mapping={"owner": "a", "result": result})
    await client.set(
        "tidegate:v1:response:1e91b84f1ec0ef9fab25eacb6c2193ac", b'["m","http://replica"]'
    )
    state = (await gateway(engine)).core.state
    assert await state.claim("k") == Result("a-1", "f", 200, [("h", "v")], None, b"data")
    assert await state.binding("tenant", "resp_1") == Binding("m", "http://replica")
