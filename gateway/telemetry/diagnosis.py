"""From the recent past and the present, to findings with their evidence."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gateway.config.schema import Policy
from gateway.config.units import format_duration
from gateway.telemetry import families as m
from gateway.telemetry.ailments import Ailment
from gateway.telemetry.history import Past
from gateway.telemetry.samples import Samples
from gateway.telemetry.trends import ENOUGH, examine
from gateway.upstream.dialects import GENERIC

ON_TIME = 0.9
MOST_EVIDENCE = 5  # lines in one finding

type Signs = Iterator[tuple[Ailment, str]]


class Finding(NamedTuple):
    ailment: Ailment
    evidence: list[str]


def diagnose(
    past: Past, present: Samples, policy: Policy, policy_error: str | None
) -> list[Finding]:
    signs = [*_replicas(present), *_refusals(past), *_tenants(past, policy)]
    shedding = past.recent().shed >= ENOUGH
    for pool in policy.pools:
        desired = present[m.DESIRED].get((pool,), 1)
        found = examine(past.of(("pool", pool)), desired, shedding=shedding)
        signs += [(ailment, f"{pool}: {text}") for ailment, text in found if text]
    if present.total(m.DEGRADED):
        signs.append((Ailment.REDIS_DEGRADED, "this gateway is going on without shared state"))
    if policy_error:
        signs += [(Ailment.POLICY_NOT_IN_FORCE, line) for line in policy_error.splitlines()]
    evidence = defaultdict(list)
    for ailment, text in signs:
        evidence[ailment].append(text)
    return [Finding(a, _shortened(evidence[a])) for a in Ailment if a in evidence]


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - MOST_EVIDENCE
    return [*lines[:MOST_EVIDENCE], f"and {more} more"] if more > 1 else lines


def _refusals(past: Past) -> Signs:
    now = past.recent()
    if now.shed >= max(ENOUGH, 0.05 * now.attempts):
        share = f"{now.shed:,.0f} of {now.attempts:,.0f} attempts in {now.seconds:.0f} s"
        most = sorted(past.tenants.items(), key=lambda tenant: -tenant[1].shed)[:3]
        whose = ", ".join(f"{name} {own.shed:,.0f}" for name, own in most if own.shed)
        yield Ailment.REFUSALS, f"{share} ({whose})"


def _tenants(past: Past, policy: Policy) -> Signs:
    overall = past.recent().on_time or 0
    for name, now in sorted(past.tenants.items(), key=lambda t: t[1].met - t[1].outcomes):
        if (tenant := policy.effective.get(name)) is None:
            continue
        objectives = (
            ("ttft", tenant.slo.ttft, now.unattainable_ttft, now.first_token),
            ("tpot", tenant.slo.tpot, now.unattainable_tpot, now.time_per_token),
        )
        against = [
            (f"slo.{key} is {format_duration(limit)}" + _mean(mean), beyond)
            for key, limit, beyond, mean in objectives
            if limit
        ]
        if hopeless := [text for text, beyond in against if beyond >= max(now.calls, ENOUGH) / 2]:
            yield Ailment.UNATTAINABLE, f"{name}: {', '.join(hopeless)}"
        elif against and now.outcomes - now.met >= ENOUGH / 2 and (now.on_time or 0) < ON_TIME:
            share = f"{now.on_time:.0%} on time, against {overall:.0%} overall"
            misses = f"{now.missed:,.0f} late, {now.shed + now.failed:,.0f} refused or failed"
            limits = ", ".join(text for text, _ in against)
            yield Ailment.TENANT_OBJECTIVE, f"{name}: {share}; {misses}; {limits}"


def _replicas(present: Samples) -> Signs:
    stale = 10 + 0.3 * len(present[m.REPLICA])  # a large idle fleet is scraped less often
    for pool, url, engine, state in present[m.REPLICA]:
        age = present[m.SAMPLE_AGE].get((pool, url), 0)
        if state in ("down", "failing"):
            yield Ailment.REPLICA_DOWN, f"{pool}: {url} is {state}"
        elif state == "up" and engine != GENERIC.name and age > stale:
            yield Ailment.STALE_METRICS, f"{pool}: {url} was last scraped {age:.0f} s ago"
        if state == "up" and present[m.CANARY].get((pool, url)):
            yield Ailment.CANARY_MISMATCH, f"{pool}: {url} disagrees with its pool"


def _mean(seconds: float | None) -> str:
    return "" if seconds is None else f" (mean {format_duration(round(seconds, 3))})"
