"""Small drills, with real replicas and real proxies."""

import asyncio
import json
import shutil
import signal
import subprocess

import psutil
import pytest

from lab.drill.run import run as run_once
from lab.fleet.processes import Processes, module
from lab.fleet.replicas import start_replicas
from lab.load import capacity
from lab.scenario.plan import Traffic
from lab.scenario.schema import Arm
from lab.scenario.variants import for_arm
from tests.lab.commands import NOBODY, drill, lab, settings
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
    brief = settings("arms.d={via: direct}", "shapes.stream.output=50", "client.attempts=1", event)
    run = drill(tmp_path, "crash", "--arm=d", *brief)["d"]
    assert (run["outcomes"], run["warnings"]) == ({"delivered": 20, "error": 20}, [])


def test_a_check_or_an_event_that_could_not_take_place_is_not_passed_off(tmp_path):
    blind = "fleet.engine.metrics=none"
    events = "events=[{at: 0s, do: restart_gateways}, {at: 1h, do: kill}]"
    run = drill(tmp_path, LIGHT, "--arm=direct", *settings(blind, events))["direct"]
    assert run["left_over"] is None
    assert run["warnings"][:2] == [
        "'restart_gateways' was not played, as this arm has no Tidegate",
        "'kill' was due at 3600 s, after the last call",
    ]


async def test_a_replica_that_dies_by_itself_is_named(tmp_path):
    scenario = shipped("crash", "events=[]", "phases.0.calls=1", "shapes.stream.output=1")
    scenario, arm = for_arm(scenario, Arm(via="direct"))

    def crash(_):
        [first] = [c for c in psutil.Process().children() if str(log) in str(c.open_files())]
        first.kill()
        first.wait()

    log = tmp_path / "replica-0.log"
    seen = await run_once(scenario, arm, Traffic(scenario, 1).plan({}), 1, tmp_path, crash)
    assert seen.dead == ["replica-0"]


def test_an_interrupted_drill_reports_the_runs_that_it_finished(tmp_path):
    arms = "arms: {quick: {via: direct}, endless: {via: direct, engine: {step_ms: 1000000}}}"
    (tmp_path / "s.yaml").write_text(LIGHT + arms)
    argv = module("lab", "run", "s.yaml", "--out=.")
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as running:
        assert running.stdout.readline().startswith("quick, seed 1: 20 on time")
        running.send_signal(signal.SIGINT)
        running.communicate()
    results = json.loads((tmp_path / "results.json").read_text())
    assert [run["arm"] for run in results["runs"]] == ["quick"]
    assert (running.returncode, results["notes"]) == (130, ["Interrupted during endless, seed 1."])


async def test_a_target_that_is_already_running(tmp_path):
    async with Processes(tmp_path) as processes:
        [replica] = await start_replicas(processes, [["--model=sim", "--api-key=secret"]])
        args = [f"--target={replica.url}/v1", f"--engine={replica.url}"]
        args += ["--model=lab", "--key=a=secret"]
        run = (await asyncio.to_thread(drill, tmp_path, LIGHT, *args))["target"]
        args += ["--engine", NOBODY]
        misspelt = await asyncio.to_thread(lab, tmp_path, "run", "own.yaml", *args)
    assert f"--engine {NOBODY} serves no metrics" in misspelt.stdout
    assert (run["tenants"]["a"]["lost"], run["tenants"]["b"]["delivered"]) == (0, 0)
    assert run["failed_attempts"] == {"HTTP 401": run["tenants"]["b"]["calls"]}
    assert run["wasted"] == 0


def test_a_target_that_is_not_there_gets_no_load(tmp_path):
    done = lab(tmp_path, "run", "tiers", "--target", NOBODY)
    assert (done.returncode, f"cannot reach {NOBODY}" in done.stdout) == (1, True)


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
    for change in ("fleet.engine.step_ms=9", "shapes.call.prompt=100", "bytes_per_token=5"):
        assert capacity.remembered(shipped("storm", *small, change), scenario.phases[0]) is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "replica-0.log"))  # no folder can go there
    assert await capacity.measure(scenario, scenario.phases[0], tmp_path) > 0


def test_a_peer_that_is_not_installed_is_skipped(tmp_path):
    done = lab(tmp_path, "run", "crash", "--arm=nginx", env={"PATH": str(tmp_path)})
    assert "nginx: skipped, because nginx is not on PATH" in done.stdout


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["strom"], "neither a file nor one of: "),
        (["storm", "--arm=envoy"], "the arms are: retries-off"),
        (["storm", "--target", NOBODY], "needs --capacity"),
        (["tiers", "--target", NOBODY, "--set=client.bypass=0.5"], "give --engine"),
        (["tiers", "--target", NOBODY, "--key=high"], "takes TENANT=KEY"),
        (["tiers", "--key=high=secret"], "belong to a --target"),
        (["tiers", "--target=gateway"], "is not a URL"),
    ],
)
def test_a_mistake_gets_a_sentence(args, complaint, tmp_path):
    done = lab(tmp_path, "run", *args)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
