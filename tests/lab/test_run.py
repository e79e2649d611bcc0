"""Small drills, with real replicas and real proxies."""

import asyncio
import shutil

import pytest

from lab.fleet.processes import Processes
from lab.fleet.replicas import start_replicas
from lab.load import capacity
from tests.lab.commands import drill, lab
from tests.lab.scenario.test_catalog import shipped

LIGHT = """
fleet: {engine: {step_ms: 1}}
client: {stream: 0.5}
tenants: {a: {priority: high}, b: {priority: low, count: 3}}
shapes: {chat: {prompt: [50, 100], output: [5, 10]}}
phases: [{name: light, duration: 300ms, calls: 20}]
"""


def test_retries_collapse_an_unprotected_fleet(tmp_path):
    storm = """
    fleet: {replicas: 1, engine: {prefix_cache: false, max_step_tokens: 128, step_ms: 1}}
    client: {timeout: 400ms, attempts: 4, backoff: 2ms}
    shapes: {call: {prompt: 600, output: 24}}
    phases: [{name: burst, duration: 400ms, calls: 40}, {name: later, duration: 1s, rate: 15}]
    arms: {cancellation: {via: direct}}
    """
    run = drill(tmp_path, storm)["cancellation"]
    assert run["phases"]["later"]["on_time"] <= 5
    assert run["wasted"] > 0.4
    assert run["executions_per_call"] > 2


@pytest.mark.parametrize(
    "arm",
    [
        {"via": "direct"},
        {"via": "nginx"},
        {"via": "haproxy", "per_replica": 2, "queue_timeout": "1m"},
        {"via": "smg", "per_replica": 2, "reserved": 1, "queue_timeout": "1m"},
    ],
    ids=lambda arm: arm["via"],
)
def test_light_load_is_all_delivered_with_no_waste(arm, tmp_path):
    if arm["via"] != "direct" and not shutil.which(arm["via"]):
        pytest.skip(f"{arm['via']} is not installed")
    run = drill(tmp_path, LIGHT + f"arms: {{x: {arm}}}")["x"]
    assert run["outcomes"] == {"delivered": 20}
    assert (run["wasted"], run["executions_per_call"], run["left_over"]) == (0, 1, {})
    assert run["tenants"].keys() == {"a", "b"}


def test_work_that_is_left_behind_is_reported(tmp_path):
    hung = """
    fleet: {replicas: 1, engine: {abort_on_disconnect: false, step_ms: 1000}}
    settle: 0s
    client: {timeout: 500ms, attempts: 1}
    shapes: {call: {prompt: 50, output: 1000}}
    phases: [{name: p, calls: 3}]
    """
    assert drill(tmp_path, hung, "--arm=direct")["direct"]["left_over"] == {"engines": 3}


def test_a_killed_replica_loses_the_calls_sent_to_it(tmp_path):
    event = "events=[{at: 0s, do: kill, replica: 0}]"
    slow = ["--set", "shapes.stream.output=50", "--set", "client.attempts=1"]
    run = drill(
        tmp_path, "crash", "--set", "arms.d={via: direct}", "--arm=d", "--set", event, *slow
    )["d"]
    assert run["outcomes"] == {"delivered": 20, "error": 20}


async def test_a_target_that_is_already_running(tmp_path):
    async with Processes(tmp_path) as processes:
        [replica] = await start_replicas(processes, [["--model=sim", "--api-key=secret"]])
        args = [
            "--target",
            f"{replica.url}/v1",
            "--engine",
            replica.url,
            "--model=lab",
            "--key=a=secret",
        ]
        run = (await asyncio.to_thread(drill, tmp_path, LIGHT, *args))["target"]
    assert (run["tenants"]["a"]["lost"], run["tenants"]["b"]["delivered"]) == (0, 0)
    assert run["failed_attempts"] == {"HTTP 401": run["tenants"]["b"]["calls"]}
    assert run["wasted"] == 0


async def test_capacity_is_remembered_by_fleet_and_traffic(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(capacity, "WARM_UP", (0, 2))
    monkeypatch.setattr(capacity, "WINDOW", (0, 4))
    small = ["fleet.replicas=1", "fleet.engine.max_seqs=2", "shapes.call.output=2"]
    scenario = shipped("storm", *small)
    rate = await capacity.measure(scenario, scenario.phases[0], tmp_path)
    assert (
        capacity.remembered(shipped("storm", *small, "client.attempts=1"), scenario.phases[1])
        == rate
        > 0
    )
    for change in ("fleet.engine.step_ms=9", "shapes.call.prompt=100"):
        assert capacity.remembered(shipped("storm", *small, change), scenario.phases[0]) is None


def test_a_peer_that_is_not_installed_is_skipped(tmp_path):
    done = lab(tmp_path, "run", "crash", "--arm=nginx", env={"PATH": str(tmp_path)})
    assert "nginx: skipped, because nginx is not on PATH" in done.stdout


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["strom"], "neither a file nor one of: "),
        (["storm", "--arm=envoy"], "the arms are: retries-off"),
        (["storm", "--target=http://127.0.0.1:1"], "needs --capacity"),
        (["tiers", "--target=localhost:1"], "is not a URL"),
    ],
)
def test_a_mistake_gets_a_sentence(args, complaint, tmp_path):
    done = lab(tmp_path, "run", *args)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
