from pathlib import Path

import pytest
import yaml

from gateway.config.document import DocumentError, load
from gateway.config.schema import Policy
from lab.errors import LabError
from lab.fleet.gateways import merged, policy_for
from lab.scenario import catalog
from lab.scenario.variants import engines, for_arm, resized, with_settings

MINIMAL = "shapes: {a: {prompt: 50, output: 5}}\nphases: [{name: p, calls: 3}]\n"


def shipped(name, *settings):
    return with_settings(catalog.read(catalog.find(name)), settings)


@pytest.mark.parametrize("name", catalog.SHIPPED)
def test_tidegate_gets_a_valid_policy_with_no_limits(name, tmp_path):
    scenario = shipped(name)
    assert not scenario.arms["tidegate"].policy
    base = policy_for(scenario, ["http://127.0.0.1:9001"])
    assert base.keys() == {"pools", "tenants"} | ({"defaults"} if scenario.speedup > 1 else set())
    for tenant in base["tenants"].values():
        assert tenant.keys() <= {"keys", "priority", "weight", "slo", "late"}
    for arm in scenario.arms.values():
        (tmp_path / "policy.yaml").write_text(yaml.safe_dump(merged(base, arm.policy)))
        assert load(tmp_path / "policy.yaml", Policy).tenants.keys() == base["tenants"].keys()


@pytest.mark.parametrize(
    ("addition", "complaint"),
    [
        ("clint: {}", r":3: .*did you mean `client`"),
        ("tenants: {t: {mix: {b: 1}}}", r":3: tenants.t.mix.b: the shapes are: a"),
        ("events: [{at: 1s, do: kill, replica: 2}]", r":3: events.0.replica: no such replica"),
        ("arms: {x: {via: nginx, per_replica: 8}}", r":3: arms.x.per_replica: only for haproxy"),
        ("arms: {../x: {via: direct}}", r":3: .*pattern"),
        ("client: {timeout: 40}", r":3: .*duration with its unit"),
        ("time_scale: 10\nfleet: {engine: {model: tinygpt}}", "needs 'model: sim'"),
        ("speedup: 5\nfleet: {engine: {server: vllm, model: m}}", "'speedup' needs 'model: sim'"),
        ("fleet: {engine: {server: vllm}}", ":3: fleet.engine: vLLM needs a real 'model'"),
        ("fleet: {engine: {server: vllm, model: m, shed_kv: 0.9}}", "vLLM has no 'shed_kv'"),
        ("fleet: {replicas: 1, standby: 1}", "at least one replica must be serving"),
        ("tenants: {t: {users: 2}}", "phases.0: its calls need a tenant that has no 'users'"),
        ("tenants: {t: {sessions: {}}}", ":3: tenants.t.sessions: sessions need 'users'"),
        ("tenants: {t: {users: 2}, u: {}}", "'users' need phases whose 'duration'"),
        ("arms: {x: {via: haproxy, tune: [per_replica]}}", "give 'per_replica' a value"),
        ("arms: {x: {via: smg, preempt: true}}", "'preempt' needs 'reserved'"),
        ("arms: {x: {via: smg, reserved: 1, per_replica: 65}}", "at most 64"),
        ("arms: {x: {via: direct, without: [app]}}", "name some, not all, of app"),
        ("arms: {x: {via: direct, users: {app: 4}}}", "not a tenant with 'users'"),
    ],
)
def test_a_mistake_is_named(addition, complaint, tmp_path):
    (tmp_path / "s.yaml").write_text(MINIMAL + addition)
    with pytest.raises(DocumentError, match=complaint):
        catalog.read(tmp_path / "s.yaml")


def test_a_file_from_windows_reads_the_same(tmp_path):
    clean = catalog.find("tiers")
    (tmp_path / "s.yaml").write_text(clean.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert catalog.read(tmp_path / "s.yaml") == catalog.read(clean)


def test_the_time_scale_slows_clients_objectives_and_peers_alike():
    scenario = shipped("tiers", "time_scale=10")
    slow, arm = for_arm(scenario, scenario.arms["haproxy-8"])
    engine, high = engines(slow.fleet)[0], slow.tenants["high"]
    assert (high.client.timeout, high.client.backoff) == ([100], 5)
    assert (high.slo.ttft, high.slo.tpot, arm.queue_timeout) == pytest.approx((10, 0.4, 6))
    assert (slow.phases[0].duration, slow.phases[0].rate) == pytest.approx((100, 13))
    assert (engine.kv_blocks, high.share, arm.per_replica) == (2000, 12, 8)


def test_a_faster_clock_shortens_the_gateways_objectives_and_default_waits():
    policy = policy_for(shipped("squeeze", "speedup=4"), ["http://127.0.0.1:9001"])
    assert policy["tenants"]["high"]["slo"] == {"ttft": "500ms", "tpot": "20ms"}
    assert policy["defaults"] == {"max_wait": "12.5s", "coalesce": {"grace": "2.5s"}}


def test_an_arm_changes_only_what_it_spells_out():
    scenario = shipped("storm", "fleet.unequal=[{step_ms: 16}]", "tenants.app.client.timeout=9s")
    quiet, _ = for_arm(scenario, scenario.arms["retries-off"])
    client = quiet.tenants["app"].client
    assert (client.attempts, client.timeout, client.backoff) == (1, [9], 0.017)
    stubborn, _ = for_arm(scenario, scenario.arms["no-cancellation"])
    options = [(e.step_ms, e.kv_blocks, e.abort_on_disconnect) for e in engines(stubborn.fleet)]
    assert options == [(16, 12500, False), (None, 12500, False)]


def test_a_shorter_run_keeps_its_rate():
    [phase] = resized(shipped("chaos"), 0.01).phases
    assert (phase.calls, phase.duration) == (1000, 4)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("fleet", "expected PATH=VALUE"),
        ("fleet.replicaz=2", "fleet.replicaz: unknown key"),
        ("phases.9.load=1", "no such place"),
        ("about=[", "not YAML"),
        ("tenants.app.slo.tpot=40", "tenants.app.slo.tpot: should be a duration with its unit"),
        ("phases.0.mix={chat: 1}", "phases.0.mix.chat: the shapes are: call"),
    ],
)
def test_a_bad_setting_is_refused(setting, complaint):
    with pytest.raises(LabError, match=f"--set.*{complaint}"):
        shipped("storm", setting)


def test_a_setting_means_what_it_would_in_the_file():
    off = shipped("storm", "arms.tidegate.policy.defaults.coalesce=off")
    assert off.arms["tidegate"] == off.arms["coalesce-off"]
    first = shipped("storm", "phases.0.load=null", "phases.0.rate=010").phases[0]
    assert (first.load, first.rate) == (None, 10)


def test_the_examples_in_the_docs_load(tmp_path):
    docs = Path(__file__).parents[3] / "docs"
    examples = []
    for block in (docs / "scenarios.md").read_text().split("```yaml")[1:]:
        (tmp_path / "s.yaml").write_text(block.split("```")[0])
        examples.append(catalog.read(tmp_path / "s.yaml"))
    assert [list(example.tenants) for example in examples] == [
        ["chat", "users"],
        ["chat", "agents"],
    ]
    page = (docs / "lab.md").read_text()
    assert [name for name in catalog.SHIPPED if f"`{name}`" not in page] == []
