"""Small drills, with real replicas and real proxies."""

import asyncio
import json
import signal
import subprocess

import pytest

from lab.drill.run import run as run_once
from lab.drill.stage import start_stage
from lab.fleet.processes import Processes, module, program
from lab.fleet.replicas import start_replicas
from lab.fleet.supply import Supply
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
    if arm["via"] != "direct" and not program(arm["via"]):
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
        fleet.replicas[0].child.process.kill()
        fleet.replicas[0].child.process.wait()

    async with Supply(None, tmp_path).engines(scenario, tmp_path) as fleet, Processes() as others:
        stage = await start_stage(others, scenario, arm, fleet)
        seen = await run_once(others, stage, scenario, Traffic(scenario, 1).plan({}), 1, crash)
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


async def test_a_users_own_engines_get_each_arm_and_their_key_is_in_no_file(tmp_path):
    arms = "arms: {tidegate: {via: tidegate}, direct: {via: direct}, haproxy: {via: haproxy},"
    arms += " other: {via: direct, engine: {max_seqs: 1}}}"
    async with Processes() as processes:
        fleet = await start_replicas(processes, [["--model=sim", "--api-key=hush"]] * 2, "theirs")
        args = [*(f"--engine={replica.url}" for replica in fleet), "--engine-key=hush"]
        args.append("--set=client.bypass=0.3")
        runs = await asyncio.to_thread(drill, tmp_path, LIGHT + arms, *args)
    assert runs.keys() == {"tidegate", "direct"} | ({"haproxy"} if program("haproxy") else set())
    assert [run["outcomes"] for run in runs.values()] == [{"delivered": 20}] * len(runs)
    files = [file for file in (tmp_path / "out").rglob("*.*") if file.suffix != ".html"]
    assert len(files) > 2
    assert [file for file in files if "hush" in file.read_text()] == []


@pytest.mark.parametrize("clock", ["speedup: 4", "time_scale: 0.25"])
def test_the_timing_model_runs_faster_than_the_clock(clock, tmp_path):
    slow = f"""
    {clock}
    fleet: {{replicas: 1, engine: {{step_ms: 400, decode_ms: 0}}}}
    client: {{stream: true}}
    shapes: {{call: {{prompt: 30, output: 11}}}}
    phases: [{{name: p, calls: 1}}]
    """
    run = drill(tmp_path, slow, "--arm=direct")["direct"]
    # A speed-up reports the model's time, and a time scale the clock's. Delays only add to either.
    modelled = 4.4 if "speedup" in clock else 1.1
    assert run["total"]["median_latency"] >= modelled


def test_sessions_hit_the_cache_only_while_they_fit_it(tmp_path):
    small = settings(
        "fleet={replicas: 1, engine: {kv_blocks: 600, step_ms: 1}}",
        "tenants.agents.users=24",
        "tenants.agents.sessions={divide_input: 40, divide_output: 50, divide_pause: 100}",
        "arms={many: {via: direct}, few: {via: direct, users: {agents: 2}}}",
        *("speedup=2", "warm_up=1s", "phases.0.duration=5s"),
    )
    runs = drill(tmp_path, "agents", *small)
    assert runs["many"]["prefix_hit_rate"] < 0.5 < 0.8 < runs["few"]["prefix_hit_rate"]
    assert runs["few"]["outcomes"].keys() == runs["many"]["outcomes"].keys() == {"delivered"}
    assert runs["many"]["loops"]["agents"]["unfinished"] > 2


@pytest.mark.parametrize("via", ["tidegate", "direct"])
def test_a_standby_gets_no_call_until_the_kill(via, tmp_path):
    changes = settings(
        *(
            "fleet.standby=1",
            "phases.0.calls=6",
            f"arms={{x: {{via: {via}}}}}",
            "client.timeout=1m",
        ),
        "events=[{at: 0s, streams: 6, do: kill, replica: 0}]",
        "shapes.stream={prompt: 200, output: 400, max_tokens: 1024}",
    )
    run = drill(tmp_path, "crash", *changes)["x"]
    assert run["outcomes"] == {"delivered" if via == "tidegate" else "error": 6}
    assert run["warnings"] == []


def test_a_tuned_arm_runs_with_the_best_setting_that_was_tried(tmp_path):
    queueing = """
    fleet: {replicas: 1, engine: {step_ms: 100, decode_ms: 0}}
    client: {stream: true, attempts: 1}
    tenants: {app: {slo: {ttft: 900ms}}}
    shapes: {call: {prompt: 30, output: 10}}
    phases: [{name: p, duration: 2ms, calls: 4}]
    arms: {x: {via: direct, engine: {max_seqs: 1}, tune: [max_seqs]}}
    """
    run = drill(tmp_path, queueing)["x"]
    tried = json.loads((tmp_path / "out/results.json").read_text())["tuning"]
    assert [trial["settings"] for trial in tried[:3]] == [f"max_seqs {n}" for n in (1, 2, 3)]
    assert [trial["settings"] for trial in tried if trial["chosen"]] == ["max_seqs 2"]
    assert (run["total"]["on_time"], run["total"]["late"]) == (2, 2)


def test_a_target_that_is_not_there_gets_no_load(tmp_path):
    done = lab(tmp_path, "run", "tiers", "--target", NOBODY)
    assert (done.returncode, f"cannot reach {NOBODY}" in done.stdout) == (1, True)


async def test_capacity_is_remembered_by_fleet_and_traffic(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(capacity, "WARM_UP", (0, 2))
    monkeypatch.setattr(capacity, "WINDOW", (0, 4))
    small = ["fleet.replicas=1", "fleet.engine.max_seqs=2", "shapes.call.output=2"]
    scenario = shipped("storm", *small)
    async with Supply(None, tmp_path).engines(scenario, tmp_path) as fleet:
        rate = await capacity.measure(scenario, scenario.phases[0], fleet)
    capacity.remember(scenario, scenario.phases[0], rate)
    assert (
        capacity.remembered(shipped("storm", *small, "client.attempts=1"), scenario.phases[1])
        == rate
        > 0
    )
    for change in ("fleet.engine.step_ms=9", "shapes.call.prompt=100", "bytes_per_token=5"):
        assert capacity.remembered(shipped("storm", *small, change), scenario.phases[0]) is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "replica-0.log"))  # no folder can go there
    capacity.remember(scenario, scenario.phases[0], rate)
    assert capacity.remembered(scenario, scenario.phases[0]) is None


def test_a_peer_that_is_not_installed_is_skipped(tmp_path):
    done = lab(tmp_path, "run", "crash", "--arm=vllm-router", env={"PATH": str(tmp_path)})
    assert "vllm-router: skipped, because vllm-router is not on PATH" in done.stdout


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["strom"], "neither a file nor one of: "),
        (["storm", "--arm=envoy"], "the arms are: retries-off"),
        (["storm", "--target", NOBODY], "needs --capacity"),
        (["tiers", "--target", NOBODY, "--set=client.bypass=0.5"], "give --engine"),
        (["tiers", "--target", NOBODY, "--key=high"], "takes TENANT=KEY"),
        (["tiers", "--key=high=secret"], "belongs to a --target"),
        (["tiers", "--model=other"], "--model is for --engine or --target"),
        (["tiers", "--trace=t.csv"], "the scenario 'tiers' replays none"),
        (["agents", "--trace=t.csv"], "t.csv: No such file"),
        (["crash", "--engine", NOBODY], "'kill' needs replicas that the lab has started"),
        (["storm", "--engine", NOBODY], "/v1/models: Cannot connect"),
        (["tiers", "--target=gateway"], "is not a URL"),
    ],
)
def test_a_mistake_gets_a_sentence(args, complaint, tmp_path):
    done = lab(tmp_path, "run", *args)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
