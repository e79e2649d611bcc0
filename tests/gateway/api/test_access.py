"""TLS on each side, and who may use the admin listener."""

import asyncio
import base64
import logging
import ssl

import aiohttp
import pytest
import trustme

from gateway.operate import AdminClient, AdminError
from gateway.upstream import discovery
from tests.gateway.harness import CHAT, chat, pool
from tests.gateway.waiting import until


class Authority:
    def __init__(self, folder):
        self._ca, self._folder = trustme.CA(), folder
        self.file = folder / f"ca-{id(self)}.pem"
        self._ca.cert_pem.write_to_path(self.file)
        self.trusted = ssl.create_default_context(cafile=self.file)

    def files(self):
        issued = self._ca.issue_cert("127.0.0.1")
        tls = {"cert": self._folder / "cert.pem", "key": self._folder / "key.pem"}
        issued.cert_chain_pems[0].write_to_path(tls["cert"])
        issued.private_key_pem.write_to_path(tls["key"])
        return tls

    def server(self, name):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._ca.issue_cert(name).configure_cert(context)
        return context


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path)


async def test_both_listeners_serve_tls_and_a_reload_renews_it(gateway, engine, ca, tmp_path):
    tls = ca.files()
    gw = await gateway(engine, tls=tls, admin={"tls": tls})
    assert (await gw.post(CHAT, chat(stream=True), ssl=ca.trusted)).text == "abcdefgh"
    assert (await gw.get(f"{gw.admin_url}/status", ssl=ca.trusted)).status == 200
    renewed = Authority(tmp_path)
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await gw.get("/health", ssl=renewed.trusted)
    gw.reconfigure(tls=renewed.files())
    assert (await gw.get("/health", ssl=renewed.trusted)).status == 200
    with pytest.raises(OSError, match="not a PEM certificate and its key"):
        gw.reconfigure(tls=tls | {"cert": ca.file})


async def test_a_command_trusts_the_admin_listener_only_with_its_authority(gateway, engine, ca):
    gw = await gateway(engine, admin={"tls": ca.files()})
    report = await asyncio.to_thread(AdminClient(gw.admin_url, None, ca.file).call, "/status")
    assert report["queued"] == 0
    with pytest.raises(AdminError, match=r"is not trusted .*see --ca"):
        await asyncio.to_thread(AdminClient(gw.admin_url, None, None).call, "/status")


async def test_a_replica_is_verified_against_a_private_authority(gateway, new_engine, ca, caplog):
    caplog.set_level(logging.INFO)
    engine = await new_engine(tls=ca.server("127.0.0.1"))
    gw = await gateway(engine, defaults={"max_wait": "50ms"})
    assert ((await gw.chat()).reason, engine.requests) == ("no_replica", [])
    await until(lambda: "certificate verify failed" in caplog.text)
    gw.reconfigure(pools={"m": pool(engine, ca=ca.file)}, defaults={})
    assert (await gw.chat()).status == 200


async def test_a_discovered_replica_is_verified_under_its_name(
    gateway, new_engine, ca, monkeypatch
):
    async def lookup(host, port):
        return ["127.0.0.1"]

    monkeypatch.setattr(discovery, "lookup", lookup)
    engine = await new_engine(tls=ca.server("engines.test"))
    gw = await gateway(pool(f"dns+https://engines.test:{engine.port}", ca=ca.file))
    assert (await gw.chat()).status == 200


async def test_the_admin_token_is_a_bearer_token_or_a_password(gateway, engine):
    gw = await gateway(engine, admin={"token": "right"})
    password = base64.b64encode(b"anyone:right").decode()
    for authorization, status in {
        "": 401,
        "Bearer wrong": 401,
        "Bearer \xe9": 401,
        "Basic !": 401,
        "Bearer right": 200,
        f"Basic {password}": 200,
    }.items():
        for path in ("/status", "/metrics"):
            answer = await gw.get(gw.admin_url + path, headers={"Authorization": authorization})
            assert answer.status == status, authorization


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
async def test_another_sites_page_cannot_use_the_admin_listener(gateway, engine, headers):
    gw = await gateway(engine)
    drain, order = f"{gw.admin_url}/drain", {"replica": engine.url}
    assert (await gw.post(drain, order, headers=headers)).status == 403
    assert (await gw.get(f"{gw.admin_url}/status", headers=headers)).status == 403
    assert gw.core.ready
    assert (await gw.post(drain, order, headers={"Origin": gw.admin_url})).status == 200
