"""Whole workloads in virtual time. The controls, with the gate off, must do badly."""

import random
from statistics import mean, median

import pytest

from gateway.policy.gate import Gate
from gateway.policy.pressure import pressure
from gateway.policy.reasons import Reason
from tests.gateway.policy.world import Job, World, arrivals, chat, document

PRIORITIES = ("high", "normal", "low")


def objective(scale=1.0):
    return {"slo": {"ttft": 1.0 * scale, "tpot": 0.04 * scale}}


def tiers(scale=1.0, *, gated=True, usage=True, streamed=True, **engine):
    """One replica at three times its capacity: chats, then documents too, then chats."""
    rng = random.Random(7)
    tenants = {name: {"priority": name, **objective(scale)} for name in PRIORITIES}
    world = World(tenants, [{"slow": scale, **engine}], gated=gated, usage=usage)
    jobs = []
    for at, phase in arrivals(rng, *[(6 * scale, rate / scale) for rate in (65, 15, 65)]):
        shape = document if phase == 1 and rng.random() < 0.35 else chat
        tenant = rng.choices(PRIORITIES, [10, 20, 70])[0]
        jobs.append(shape(rng, at, tenant=tenant, streamed=streamed))
    return world, world.run(jobs)


def on_time(jobs, tenant=None, scale=1.0):
    chosen = [job for job in jobs if tenant in (None, job.tenant)]
    return mean(job.within(1.0 * scale, 0.04 * scale) for job in chosen)


def served(jobs):
    return [job for job in jobs if job.delivered is not None]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"scale": 10},
        {"scale": 0.2},
        {"usage": False},
        {"streamed": False},
        {"reports": "usage"},
        {"reports": "queue"},
        {"reports": "none"},
    ],
    ids=str,
)
def test_overload_is_shed_from_the_bottom_and_the_rest_is_on_time(variant):
    scale = variant.get("scale", 1.0)
    world, jobs = tiers(**variant)
    assert on_time(jobs, "high", scale) > 0.95
    assert on_time(jobs, "normal", scale) > 0.9 > 0.5 > on_time(jobs, "low", scale)
    assert on_time(served(jobs), scale=scale) > 0.97
    assert len(served(jobs)) > 330  # of the 400 or so that the engine could do flat out
    if variant.get("reports", "full") in ("full", "usage"):
        assert world.counter("preemptions") == 0


def test_without_the_gate_nobody_is_on_time():
    _, jobs = tiers(gated=False)
    assert on_time(jobs, "high") < 0.2


def test_most_refusals_are_made_at_the_door_and_say_when_to_return():
    _, jobs = tiers()
    refusals = [(at - job.at, refusal) for job in jobs for at, refusal in job.refusals]
    assert median(delay for delay, _ in refusals) < 1e-6
    assert {refusal.reason for _, refusal in refusals} == {Reason.DEADLINE}
    assert all(0 < refusal.retry_after <= 60 for _, refusal in refusals)
    assert len({refusal.retry_after for _, refusal in refusals}) > len(refusals) / 2


def test_the_costliest_calls_of_a_class_are_refused_first():
    rng = random.Random(1)
    jobs = [
        (document if rng.random() < 0.4 else chat)(rng, at) for at, _ in arrivals(rng, (20, 12))
    ]
    World({"app": objective()}, [{}]).run(jobs)
    large = mean(job.delivered is not None for job in jobs if job.prompt > 1000)
    small = mean(job.delivered is not None for job in jobs if job.prompt < 1000)
    assert 0.2 < large < small - 0.2


def storm(*, gated=True, attempts=4, burst=3.6, **engine):
    rng = random.Random(3)
    world = World(None, [{"kv": 200_000, **engine}], gated=gated)
    options = {"streamed": False, "ceiling": 24, "timeout": 4, "attempts": attempts}
    phases = ((2, 4.6), (burst, 21), (16, 4.6))
    return world, world.run([Job(at, 2000, 24, **options) for at, _ in arrivals(rng, *phases)])


def late(jobs):
    return sum(job.delivered is None or job.delivered - job.at > job.timeout for job in jobs)


def test_a_burst_is_delivered_in_full_and_delays_few_later_calls():
    world, jobs = storm()
    assert len(served(jobs)) == world.counter("executions") == len(jobs)
    assert late(jobs) < late(storm(gated=False)[1]) / 2
    assert world.engines["http://r0"].most_waiting <= 3


def test_clients_that_never_retry_are_refused_rather_than_left_to_time_out():
    world, jobs = storm(attempts=1, burst=15)
    lost = [job for job in jobs if job.delivered is None]
    assert len(lost) > 100
    assert mean(bool(job.refusals) for job in lost) > 0.97
    assert world.counter("executions") <= len(served(jobs)) * 1.02


def agent(rng, at, **options):
    return Job(at, 8000 + rng.randint(100, 400), 60, shared=(("system", 8000),), **options)


@pytest.mark.parametrize("shape", [chat, agent])
@pytest.mark.parametrize("streamed", [True, False])
def test_the_gate_costs_a_batch_no_throughput(shape, streamed):
    def seconds(gated):
        rng = random.Random(5)
        jobs = [shape(rng, 0, streamed=streamed) for _ in range(300)]
        return max(job.delivered for job in World(None, [{}], gated=gated).run(jobs))

    assert seconds(gated=False) / seconds(gated=True) > 0.95


@pytest.mark.parametrize("reports", ["full", "queue", "none"])
@pytest.mark.parametrize("streamed", [True, False])
def test_a_cold_gateway_fills_an_engine_that_has_room(reports, streamed):
    jobs = [Job(0, 10, 200, streamed=streamed) for _ in range(300)]
    World(None, [{"kv": 1_000_000, "seqs": 512, "reports": reports}]).run(jobs)
    assert max(job.first for job in jobs) < 2


def test_work_waits_in_the_gateway_when_an_engine_has_few_slots():
    world = World({"low": {"priority": "low", "max_wait": 600}, "high": {}}, [{"seqs": 4}])
    urgent = Job(20, 200, 300, tenant="high")
    jobs = world.run([*(Job(0, 200, 300 + n, tenant="low") for n in range(60)), urgent])
    assert sum(urgent.at < job.first < urgent.first for job in jobs) <= 1


def test_tokens_follow_weights_when_two_tenants_flood():
    rng = random.Random(2)
    world = World({"documents": {"weight": 2, **objective()}, "chats": objective()})
    jobs = [document(rng, at, tenant="documents") for at, _ in arrivals(rng, (30, 15))]
    jobs += [chat(rng, at, tenant="chats") for at, _ in arrivals(rng, (30, 100))]
    tokens = {"documents": 0, "chats": 0}
    for job in served(world.run(jobs)):
        tokens[job.tenant] += job.prompt + job.output
    assert tokens["documents"] / tokens["chats"] == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("gated", "protected"), [(True, True), (False, False)])
def test_a_tenant_under_its_share_is_not_hurt_by_a_flood(gated, protected):
    rng = random.Random(4)
    jobs = [document(rng, at, tenant="noisy") for at, _ in arrivals(rng, (15, 8))]
    jobs += [chat(rng, at, tenant="quiet") for at, _ in arrivals(rng, (15, 5))]
    World({"noisy": objective(), "quiet": objective()}, [{}], gated=gated).run(jobs)
    assert (on_time(jobs, "quiet") > 0.98) == protected


@pytest.mark.parametrize(("reserve", "share"), [(0.2, 0.2), (0, 0)])
def test_a_low_tenant_keeps_its_reserve(reserve, share):
    rng = random.Random(6)
    world = World({"top": objective(), "low": {"priority": "low", "reserve": reserve}}, [{}])
    jobs = [chat(rng, at, tenant="top") for at, _ in arrivals(rng, (15, 60))]
    jobs += [chat(rng, 1, tenant="low") for _ in range(150)]
    during = [job for job in served(world.run(jobs)) if 2 < job.first < 15]
    assert mean(job.tenant == "low" for job in during) == pytest.approx(share, abs=0.04)


def test_an_objective_that_an_idle_replica_misses_throttles_nobody():
    rng = random.Random(8)
    world = World({"app": {"slo": {"ttft": 0.005, "tpot": 0.002}}}, [{}])
    jobs = [chat(rng, 0), *(chat(rng, 2 + at) for at, _ in arrivals(rng, (10, 15)))]
    world.run(jobs)
    assert max(job.first - job.at for job in jobs) < 0.5


def test_a_faster_replica_gets_more_calls():
    rng = random.Random(9)
    jobs = [chat(rng, at) for at, _ in arrivals(rng, (10, 100))]
    World({"app": objective()}, [{"slow": 0.5}, {"slow": 1.5}]).run(jobs)
    assert on_time(served(jobs)) > 0.97
    assert mean(job.replica == "http://r0" for job in served(jobs)) > 0.7


def test_traffic_that_bypasses_the_gateway_does_not_starve_it():
    rng = random.Random(10)
    ours = [chat(rng, 3 + at) for at, _ in arrivals(rng, (10, 4))]
    theirs = [chat(rng, at, bypass=True) for at, _ in arrivals(rng, (30, 34))]
    World(None, [{}]).run(ours + theirs)
    assert max(job.delivered for job in ours) < 25


def test_conversations_stay_where_they_are_cached_without_a_hot_spot():
    rng = random.Random(11)
    world = World({"app": objective()}, [{"kv": 100_000}] * 3)
    history, jobs = [[("system", 500)] for _ in range(40)], []
    for number, (at, _) in enumerate(arrivals(rng, (8, 30))):
        parts = history[number % 40]
        parts.append((number, rng.randint(300, 800)))
        jobs.append(Job(at, sum(n for _, n in parts) + 1, 40, shared=tuple(parts)))
    world.run(jobs)
    assert mean(a.replica == b.replica for a, b in zip(jobs, jobs[40:], strict=False)) > 0.9
    assert all(mean(job.replica == url for job in jobs) > 0.2 for url in world.engines)


def test_pressure_and_desired_replicas_follow_refused_demand():
    rng = random.Random(12)
    world, pressures = World({"app": objective()}, [{}]), []

    def sample():
        pressures.append(max(pressure(world.pool, world.now)))
        world.pool.sizing.sample(1, pressures[-1], 0.5)
        world.after(0.5, sample)

    world.after(0.5, sample)
    world.run([chat(rng, at) for at, _ in arrivals(rng, (5, 3), (60, 60))])
    assert max(pressures[:8]) < 0.8
    assert median(pressures[12:]) > 1
    assert world.pool.sizing.desired() == 3  # twice the capacity of one, and room to spare


def test_a_cold_burst_does_not_land_in_the_queue_of_an_engine_with_two_slots():
    world = World(None, [{"seqs": 2, "reports": "queue"}])
    world.run([Job(0.1, 10, 100) for _ in range(16)])
    assert world.engines["http://r0"].most_waiting <= 4


def test_a_call_costs_about_as_many_looks_in_a_full_pool_of_any_size(monkeypatch):
    looks, plan = [], Gate.plan
    monkeypatch.setattr(Gate, "plan", lambda *args: looks.append(1) or plan(*args))

    def overload(replicas):
        rng, world = random.Random(0), World({"app": {"slo": {"ttft": 1}}}, [{}] * replicas)
        jobs = world.run([chat(rng, at) for at, _ in arrivals(rng, (2, 100 * replicas))])
        assert any(job.refusals for job in jobs)
        each = len(looks) / len(jobs), sum(bool(job.delivered) for job in jobs) / replicas
        looks.clear()
        return each

    (few_looks, few_served), (many_looks, many_served) = overload(3), overload(24)
    assert many_looks < 1.5 * few_looks
    assert many_served > 0.95 * few_served
