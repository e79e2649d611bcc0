"""Editing the policy of a running gateway."""

import os
import resource
import ssl
from pathlib import Path

import pytest
import trustme
import yaml

from gateway import reload
from tests.gateway.engine import TEXT
from tests.gateway.harness import pool, tenants
from tests.gateway.waiting import until


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(reload, "POLL", 0.01)
    monkeypatch.setattr(reload, "RETRY", 0.01)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "policy.yaml"


def policy(*engines, **sections):
    listeners = {"listen": "127.0.0.1:0", "admin": {"listen": "127.0.0.1:0"}, "access_log": False}
    return yaml.safe_dump({**listeners, "pools": {"m": pool(*engines)}, **sections})


def in_place(file, text):
    file.write_text(text)


def by_renaming(file, text):
    file.with_suffix(".swp").write_text(text)
    file.with_suffix(".swp").replace(file)


def as_kubernetes_does(file, text):
    version = file.with_name(f"..{len(list(file.parent.iterdir()))}")
    version.mkdir()
    (version / file.name).write_text(text)
    file.with_name("..next").symlink_to(version.name)
    file.with_name("..next").replace(file.with_name("..data"))
    if not file.is_symlink():
        file.symlink_to(f"..data/{file.name}")


@pytest.mark.parametrize("save", [in_place, by_renaming, as_kubernetes_does])
async def test_a_saved_edit_takes_effect_and_a_removed_key_stops(gateway, engine, file, save):
    save(file, policy(engine, tenants=tenants(old={})))
    gw = await gateway(path=file)
    save(file, policy(engine, tenants=tenants(new={})))
    await until(lambda: "new" in gw.core.policy.tenants)
    assert [(await gw.chat(key=key)).status for key in ("old", "new")] == [401, 200]


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda text: text + "queue: [\n", "policy.yaml:"),
        (lambda text: text + "qeue: {}\n", "did you mean `queue`"),
        (lambda text: "", "`pools` is required"),
        (lambda text: text.replace("\nlisten: 127.0.0.1:0", "\nlisten: localhost:0"), "restart"),
        (
            lambda text: text.replace("    replicas", f"    ca: {__file__}\n    replicas"),
            "not a PEM",
        ),
    ],
)
async def test_a_bad_edit_changes_nothing_and_the_next_is_taken(
    gateway, engine, file, edit, complaint
):
    engine.hold_at = 2
    file.write_text(policy(engine))
    gw = await gateway(path=file)
    running = await gw.chat(stream=True).heard()
    by_renaming(file, edit(policy(engine)))
    await until(lambda: gw.metric("policy_stale"))
    assert complaint in (await gw.status())["policy_error"]
    by_renaming(file, policy(engine, mode="observe"))
    await gw.shows(policy_error=None, mode="observe")
    engine.release()
    assert (await running).text == TEXT[:8]


async def test_an_edit_made_while_descriptors_have_run_out_is_tried_again(
    gateway, engine, file, caplog
):
    file.write_text(policy(engine, tenants=tenants(old={})))
    gw = await gateway(path=file)
    by_renaming(file, policy(engine, tenants=tenants(new={})))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        await until(lambda: "policy.yaml: Too many open files" in caplog.text)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    await gw.shows(policy_error=None)
    assert [(await gw.chat(key=key)).status for key in ("old", "new")] == [401, 200]


async def test_an_edit_that_names_a_file_takes_effect_when_the_file_comes(gateway, engine, file):
    file.write_text(policy(engine))
    gw, ca = await gateway(path=file), file.with_name("ca.pem")
    by_renaming(file, policy(pools={"m": pool(engine, ca=str(ca))}, mode="observe"))
    await until(lambda: gw.metric("policy_stale"))
    trustme.CA().cert_pem.write_to_path(ca)
    await gw.shows(policy_error=None, mode="observe")


async def test_a_renewed_certificate_is_served(gateway, engine, file):
    old, new, pem = trustme.CA(), trustme.CA(), file.with_name("both.pem")
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    file.write_text(policy(engine, tls={"cert": str(pem), "key": str(pem)}))
    gw = await gateway(path=file)
    new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    await until(lambda: gw.metric("reloads_total", result="ok"))
    new.configure_trust(trusting := ssl.create_default_context())
    assert (await gw.get("/health", ssl=trusting)).status == 200


async def test_streams_places_quotas_and_keys_survive_a_replaced_pool(gateway, engines):
    old, new = engines
    old.hold_at = 2
    gw = await gateway(
        pool(old, max_concurrency=1), defaults={"limits": {"requests_per_minute": 2}}
    )
    running = await gw.chat("running", stream=True, idempotency="k").heard()
    waiting = gw.chat("waiting")
    await gw.shows(queued=1)
    gw.reconfigure(pools={"m": pool(new)})
    assert ((await waiting).status, new.prompts) == (200, ["waiting"])
    assert (await gw.chat()).reason == "requests_per_minute"
    old.release()
    assert (await running).text == TEXT[:8]
    assert (await gw.chat("running", stream=True, idempotency="k")).replayed


async def test_removing_a_pool_or_a_tenant_strands_no_call(gateway, engines):
    for engine in engines:
        engine.hold_at = 2
    pools = {"m": pool(engines[0], max_concurrency=1), "gone": pool(engines[1], max_concurrency=1)}
    gw = await gateway(pools=pools, tenants=tenants(a={"reserve": 0.1}, b={}))
    running = [await gw.chat(key="a", model=model, stream=True).heard() for model in pools]
    waiting = [gw.chat(key="a", model=model) for model in pools]
    await gw.shows(queued=2)
    gw.reconfigure(pools={"m": pools["m"], "other": pool(engines[0])}, tenants=tenants(b={}))
    assert (await waiting[1]).reason == "unknown_model"
    await gw.shows(queued=1, running=2)
    for engine in engines:
        engine.release()
    assert [(await attempt).text for attempt in (*running, waiting[0])] == [TEXT[:8]] * 3


async def test_a_tenant_can_change_class_while_its_calls_wait(gateway, engine):
    engine.hold_at = 0
    gw = await gateway(pool(engine, max_concurrency=1), tenants=tenants(a={"reserve": 0.2}))
    attempts = []
    for settings in ({"priority": "high"}, {"priority": "low", "weight": 3}, {"coalesce": "off"}):
        attempts += [gw.chat(str(len(attempts) + n), key="a") for n in range(2)]
        await gw.shows(queued=len(attempts) - 1)
        gw.reconfigure(tenants=tenants(a=settings))
    engine.release()
    assert [(await attempt).status for attempt in attempts] == [200] * 6


async def test_a_policy_from_a_pipe_is_read_only_once(gateway, engine):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "w") as pipe:
            pipe.write(policy(engine))
        gw = await gateway(path=Path(f"/dev/fd/{reading}"))
        assert ((await gw.chat()).status, await gw.metric("reloads_total")) == (200, 0)
        assert gw.core.policy_error is None
