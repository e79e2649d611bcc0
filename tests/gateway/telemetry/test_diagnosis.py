import random

import pytest

from gateway.telemetry import families as m
from tests.gateway.telemetry.support import PLACE, Story

IDLE = {"calls": 0, "chat": (0, 0), "batch": 0, "kv": 0}


@pytest.mark.parametrize(
    ("trouble", "finding", "evidence"),
    [
        ({"queued": 40, "wait": 0.5}, "overload", "queue 40 (was 0), first token 0.60 s (was 0.10"),
        (
            {"queued": 40, "wait": 3, "kv": 0.95, "preemptions": 3},
            "overload",
            "KV use 95% (was 40%); replicas: 1 up",
        ),
        ({"pace": 0.035, "kv": 0.92}, "kv_pressure", "KV use 92% (was 40%), 0 preemptions"),
        ({"first_token": 0.9, "preemptions": 1}, "kv_pressure", "15 preemptions"),
        ({"preemptions": 3}, "kv_pressure", "45 preemptions"),
        ({"pace": 0.08}, "slowdown", "per token 0.080 s (was 0.020 s)"),
        (
            {"queued": 40, "wait": 3, "calls": 2, "batch": 3, "kv": 0.1},
            "starved_scheduler",
            "batch size 3.0 (was 20.0), tokens/s per replica 150 (was 550)",
        ),
        ({"hit_rate": 0.1}, "prefix_hits_dropped", "m: hit rate 10% (was 60%)"),
        (
            {"calls": 100, "chat": (1, 1)},
            "tenant_objective",
            "chat: 50% on time, against 99% overall; 15 late",
        ),
        ({"chat": (0, 2), "unattainable": 2}, "unattainable", "chat: slo.ttft is 1s"),
        ({"refused": 4}, "refusals", "60 of 225 attempts in 30 s (bulk 60)"),
        ({"state": "down", "queued": 40, "wait": 3}, "replica_down", f"{PLACE[1]} is down"),
        ({"state": "failing"}, "replica_down", "is failing"),
    ],
)
def test_each_trouble_has_one_finding_which_clears_with_it(trouble, finding, evidence):
    story = Story().then(60)
    assert story.findings() == {}
    found = story.then(30, **trouble).findings()
    assert list(found) == [finding]
    assert evidence in found[finding][0]
    assert story.then(30).findings() == {}


@pytest.mark.parametrize(
    "change",
    [
        IDLE,
        {"calls": 1, "batch": 1, "kv": 0.02},
        {"calls": 40, "batch": 80, "pace": 0.05, "kv": 0.7},
        {"kv": 0.95},
        {"queued": 2, "wait": 0.05},
        {"refused": 50, "reason": "requests_per_minute"},
        {"refused": 50, "reason": "unauthorized"},
        {"state": "draining"},
    ],
)
def test_ordinary_changes_raise_no_alarm_at_any_moment(change):
    story = Story()
    for conditions in ({}, change, {}):
        for _ in range(30):
            story.step(**conditions)
            assert story.findings() == {}


def test_sparse_erratic_traffic_raises_no_alarm():
    rng, story = random.Random(1), Story()
    for _ in range(300):
        calls = int(rng.random() < 0.15)
        story.step(
            **IDLE | {"calls": calls, "batch": calls},
            first_token=rng.uniform(0.05, 3),
            pace=rng.uniform(0.01, 0.1),
            hit_rate=rng.random(),
        )
        assert story.findings() == {}


def test_overload_is_still_found_once_it_has_become_the_baseline():
    assert list(Story().then(400, queued=40, wait=3).findings()) == ["overload"]
    assert list(Story().then(12, queued=9, refused=9).findings()) == ["overload", "refusals"]


def test_a_burst_or_a_standing_batch_backlog_is_not_overload():
    assert Story().then(60).then(4, queued=200, wait=8).findings() == {}
    assert Story().then(400, queued=500, wait=60, priority="low").findings() == {}


@pytest.mark.parametrize("after", [IDLE, {"calls": 1, "batch": 2}, {}])
def test_the_end_of_an_overload_is_not_taken_for_another_trouble(after):
    story = Story().then(60).then(20, calls=15, queued=40, wait=3, pace=0.08, kv=0.99, batch=90)
    for _ in range(20):
        story.step(**after)
        assert set(story.findings()) <= {"overload"}
    assert story.findings() == {}


def test_slow_engines_are_named_beside_the_overload_that_they_cause():
    story = Story().then(60).then(30, calls=4, queued=40, wait=3, pace=0.1, batch=40)
    assert list(story.findings()) == ["overload", "slowdown"]


def test_states_need_no_history():
    story = Story()
    for name, engine, age in (("mute", "vllm", 40), ("plain", "unknown", 999), ("odd", "vllm", 1)):
        story.samples[m.REPLICA]["m", name, engine, "up"] = 1
        story.samples[m.SAMPLE_AGE]["m", name] = age
    story.samples[m.CANARY]["m", "odd"] = story.samples[m.DEGRADED][()] = 1
    assert story.findings("policy.yaml:3: unknown key") == {
        "canary_mismatch": ["m: odd disagrees with its pool"],
        "stale_metrics": ["m: mute was last scraped 40 s ago"],
        "redis_degraded": ["this gateway is going on without shared state"],
        "policy_not_in_force": ["policy.yaml:3: unknown key"],
    }


def test_a_fleet_that_is_down_is_one_short_finding():
    story = Story()
    story.samples[m.REPLICA].update({("m", str(n), "vllm", "down"): 1 for n in range(100)})
    assert story.findings()["replica_down"][4:] == ["m: 4 is down", "and 95 more"]
