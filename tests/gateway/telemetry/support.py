"""Metrics with a past, without the wait."""

import os
import shutil
from time import monotonic

import pytest

from gateway.config.schema import Policy
from gateway.telemetry import families as m
from gateway.telemetry.diagnosis import diagnose
from gateway.telemetry.gauges import measure
from gateway.telemetry.history import STEP, History
from gateway.telemetry.samples import Samples

PLACE = ("m", "http://127.0.0.1:1")
POLICY = Policy.model_validate(
    {
        "pools": {"m": {"replicas": [PLACE[1]]}},
        "tenants": {"chat": {"keys": ["c"], "slo": {"ttft": "1s"}}, "bulk": {"keys": ["b"]}},
    }
)


def program(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not on PATH")
    return path


class Story:
    """One pool's metrics, step by step. By default it is busy and healthy."""

    def __init__(self):
        self.samples, self.now = Samples(), 0.0
        self.history = History(Samples(), self.now)

    def then(self, seconds, **conditions):
        for _ in range(round(seconds / STEP)):
            self.step(**conditions)
        return self

    def step(
        self,
        *,
        calls=10,
        wait=0.0,
        first_token=0.1,
        pace=0.02,
        queued=0,
        priority="normal",
        batch=20,
        kv=0.4,
        preemptions=0,
        hit_rate=0.6,
        refused=0,
        reason="deadline",
        chat=(1, 0),
        unattainable=0,
        state="up",
    ):
        """`calls` are `bulk`'s. `chat` has so many on time, and so many late."""
        samples = self.samples
        outcomes = ["bulk met"] * calls + ["chat met"] * chat[0] + ["chat missed"] * chat[1]
        for tenant, objective in map(str.split, outcomes):
            samples[m.ATTEMPTS][tenant, "delivered"] += 1
            samples[m.CALLS][tenant, "m"] += 1
            samples[m.DELIVERED][tenant, "m", objective] += 1
            samples[m.TOKENS][tenant, "m", "prompt"] += 100
            samples[m.PREFIX_QUERIES][PLACE] += 100
            samples[m.PREFIX_HITS][PLACE] += 100 * hit_rate
            samples.observe(m.QUEUE_WAIT, (tenant, "m"), wait)
            samples.observe(m.FIRST_TOKEN, (tenant, "m"), wait + first_token)
            samples.observe(m.TIME_PER_TOKEN, (tenant, "m"), pace)
        samples[m.ATTEMPTS]["bulk", "refused"] += refused
        samples[m.REFUSALS]["bulk", reason] += refused
        samples[m.UNATTAINABLE]["chat", "ttft"] += unattainable
        samples[m.PREEMPTIONS][PLACE] += preemptions
        samples[m.QUEUED] = {("m", priority): queued}
        samples[m.REPLICA] = {(*PLACE, "vllm", state): 1}
        samples[m.ENGINE_RUNNING][PLACE], samples[m.KV_USAGE][PLACE] = batch, kv
        self.now += STEP
        self.history.record(samples.snapshot(), self.now)

    def findings(self, policy_error=None):
        found = diagnose(self.history.past(), self.samples, POLICY, policy_error)
        return {finding.ailment.name.lower(): finding.evidence for finding in found}


def sum_up(gateway, seconds=10.0, since=None):
    """Make what a real gateway has counted its history, as one step that has just ended."""
    now = monotonic()
    history = History(since or Samples(), now - seconds)
    history.record(measure(gateway.core), now)
    history.record = lambda samples, now: None
    gateway.server.observer.history = history
