import asyncio
import json
import sys

import pytest
import yaml
from typer.testing import CliRunner

from gateway.cli import app
from gateway.config.tenants import hash_key
from gateway.reference.policy import json_schema
from tests.gateway.harness import pool
from tests.gateway.telemetry.support import sum_up
from tests.gateway.waiting import free_port, until

POOLS = "pools: {m: {replicas: [http://127.0.0.1:1]}}\n"


def tidegate(*arguments, **environment):
    return CliRunner().invoke(
        app, list(map(str, arguments)), env=environment, catch_exceptions=False
    )


def operate(gw, *arguments, **environment):
    command = (*arguments, "--admin", gw.admin_url)
    return asyncio.create_task(asyncio.to_thread(tidegate, *command, **environment))


@pytest.fixture
def policy(tmp_path):
    def write(text):
        (path := tmp_path / "policy.yaml").write_text(text)
        return path

    return write


@pytest.mark.filterwarnings("error")
def test_check_prints_effective_settings_and_no_secret(policy):
    file = policy("""
admin: {token: SECRET1}
redis:
  url: redis://:SECRET2@127.0.0.1:1
  sentinel: {service: s, addresses: ["127.0.0.1:1"], password: SECRET3}
pools: {m: {replicas: [http://127.0.0.1:1], api_key: "${KEY}"}}
defaults: {slo: {ttft: 1500ms}}
tenants: {a: {keys: [SECRET5], slo: {tpot: 0.04s}}}
""")
    result = tidegate("check", file, KEY="SECRET4")
    assert result.exit_code == 0
    assert "SECRET" not in result.output
    assert hash_key("SECRET5") not in result.output
    tenant = yaml.safe_load(result.stdout)["tenants"]["a"]
    assert (tenant["slo"], tenant["late"]) == ({"ttft": "1.5s", "tpot": "40ms"}, "drop")


def test_keygen_makes_a_new_key_and_its_hash():
    key, hashed = (line.split()[-1] for line in tidegate("keygen").stdout.splitlines())
    assert hashed == hash_key(key)
    assert len(key) > 40
    assert key not in tidegate("keygen").stdout


def test_schema():
    assert tidegate("schema").stdout == json_schema()


@pytest.mark.parametrize(
    ("command", "text", "complaint"),
    [
        (
            "check FILE",
            POOLS + "qeue: {}",
            "policy.yaml:2: qeue: unknown key; did you mean `queue`",
        ),
        ("check absent.yaml", "", "absent.yaml: No such file"),
        ("serve", "", "give --config FILE, or --replica URL"),
        ("serve --replica ftp://127.0.0.1", "", "--replica: should be a URL"),
        ("serve --replica http://127.0.0.1:1 --listen nowhere", "", "--listen: should be"),
        ("serve --config FILE --listen 127.0.0.1:1", POOLS, "belong in the file"),
        ("serve --replica http://127.0.0.1:1 --listen 0.0.0.0:0", "", "takes a policy file"),
        ("serve --config FILE --workers 2", POOLS, "--workers needs `redis.url`"),
        ("serve --config FILE", POOLS + "tracing: {endpoint: 'http://127.0.0.1:1'}", "[otel]"),
        ("status --admin CLOSED", "", "no admin listener answers"),
        ("status --admin CLOSED --ca FILE", POOLS, "is not a PEM certificate"),
        ("status --admin CLOSED --ca absent.pem", "", "--ca: absent.pem is missing"),
    ],
)
def test_a_mistake_is_one_line(command, text, complaint, policy, monkeypatch):
    monkeypatch.delitem(sys.modules, "gateway.telemetry.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.setattr("gateway.launch.launch", lambda *_: pytest.fail("it started"))
    places = {"FILE": policy(text), "CLOSED": f"127.0.0.1:{free_port()}"}
    result = tidegate(*(places.get(word, word) for word in command.split()))
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert complaint in line


async def test_status_shows_figures_and_findings_and_names_stay_text(gateway, engines):
    name = "[red]:ok:[/x]"
    gw = await gateway(pools={name: pool(*engines)}, tenants={name: {"keys": ["k"]}})
    await gw.chat(key="k")
    sum_up(gw, seconds=10)
    shown = (await operate(gw, "status", COLUMNS="120")).stdout
    assert shown.count(name) == 2
    assert "goodput 0.1/s" in shown
    assert shown.endswith("No findings.\n")

    await engines[1].kill()
    await until(lambda: gw.metric("replica_info", state="down"))
    gw.core.policy_error = "policy.yaml:1: \x1b[2J: unknown key"
    shown = (await operate(gw, "status", COLUMNS="120")).stdout
    assert f"{name}: {engines[1].url} is down" in shown
    assert "What to do: Read that engine's log" in shown
    assert "\x1b" not in shown
    report = json.loads((await operate(gw, "status", "--json")).stdout)
    assert [f["id"] for f in report["findings"]] == ["replica_down", "policy_not_in_force"]
    assert (report["queued"], report["running"]) == (0, 0)


async def test_status_needs_the_token_and_the_right_port(gateway, engine):
    gw = await gateway(engine, admin={"token": "t"})
    assert "the admin token is missing or wrong" in (await operate(gw, "status")).stderr
    assert (await operate(gw, "status", TIDEGATE_ADMIN_TOKEN="t")).exit_code == 0
    wrong = await asyncio.to_thread(tidegate, "status", "--admin", gw.url)
    assert "is that the admin listener's address?" in wrong.stderr


async def test_drain_returns_once_the_replica_is_idle(gateway, engine):
    gw = await gateway(engine)
    engine.hold_at = 0
    call = gw.chat()
    await engine.received(1)
    drain = operate(gw, "drain", engine.url + "/v1")
    await until(lambda: gw.metric("replica_info", state="draining"))
    assert not drain.done()
    engine.release()
    assert (await call).status == 200
    assert "is drained and idle" in (await drain).stdout
    assert "is back in service" in (await operate(gw, "undrain", engine.url)).stdout
    assert f"these are known: {engine.url}" in (await operate(gw, "drain", "nowhere")).stderr
