"""From the recent past and the present, to findings.

A trend compares the last 30 s with the minutes before them, and needs enough calls on both sides:
a quiet fleet, or one whose traffic merely rose or fell, has no findings.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gateway.config.schema import Policy
from gateway.config.units import format_duration
from gateway.telemetry import families as m
from gateway.telemetry.ailments import Ailment
from gateway.telemetry.figures import Figures, total
from gateway.telemetry.history import RECENT, Past
from gateway.telemetry.samples import Samples
from gateway.upstream.dialects import GENERIC

ENOUGH = 10  # calls, before a mean or a share is believed
STANDING = 5  # steps for which a queue must have stood
FULL_KV = 0.8
ON_TIME = 0.9
MOST_EVIDENCE = 5  # lines in one finding

Signs = Iterator[tuple[Ailment, str]]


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
        found = _pool(past.of(("pool", pool)), desired, shedding=shedding)
        signs += [(ailment, f"{pool}: {text}") for ailment, text in found]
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


def _pool(steps: list[Figures], desired: float, *, shedding: bool) -> Signs:
    before, now, last = _baseline(steps[:-RECENT]), total(steps[-RECENT:]), steps[-STANDING:]
    if not last or not last[-1].replicas:
        return
    comparable = min(before.delivered, now.delivered) >= ENOUGH
    # A sample may catch the queue empty for a moment, even under overload.
    standing = sum(step.queue > 0 for step in last) >= STANDING - 1
    slower_start = comparable and _rose(before.first_token, now.first_token, 1.5, 0.25)
    long_waits = now.mean(now.high + now.normal) >= 1 and now.waits >= now.started
    if standing and (starved := _starved(before, now)):
        yield Ailment.STARVED_SCHEDULER, starved
    elif standing and (slower_start or shedding or long_waits):
        queue = _change("queue", before.queue if comparable else None, now.queue, "{:.0f}")
        fleet = f"{last[-1].mean(last[-1].replicas):.0f} replicas up, {desired:.0f} desired"
        yield Ailment.OVERLOAD, ", ".join(filter(None, (queue, _latency(before, now), fleet)))
    else:
        slower = comparable and _rose(before.time_per_token, now.time_per_token, 1.5, 0.005)
        yield from _engines(before, now, slower=slower or slower_start)
    old, new = before.prefix_hit_rate or 0, now.prefix_hit_rate
    if comparable and new is not None and old >= 0.2 and new <= old / 2:
        yield Ailment.PREFIX_HITS_DROPPED, _change("hit rate", old, new, "{:.0%}")


def _baseline(steps: list[Figures]) -> Figures:
    """Idle steps would make any traffic look like a rise."""
    return total(step for step in steps if step.engine_running or step.delivered)


def _starved(before: Figures, now: Figures) -> str | None:
    if before.delivered < ENOUGH or not before.replicas or (now.kv_usage or 0) >= FULL_KV:
        return None
    batch = [f.engine_running / f.replicas for f in (before, now)]
    speed = [f.tokens / f.replicas for f in (before, now)]
    if batch[0] < 2 or batch[1] > batch[0] / 2 or speed[1] > speed[0] / 2:
        return None
    return (
        f"{now.queue:.0f} calls waiting, {_change('batch size', batch[0], batch[1], '{:.1f}')}, "
        + _change("tokens/s per replica", speed[0], speed[1], "{:,.0f}")
    )


def _engines(before: Figures, now: Figures, *, slower: bool) -> Signs:
    """With no overload to explain it."""
    tight = (now.kv_usage or 0) >= FULL_KV or now.preemptions > 0
    if (slower and tight) or now.preemptions >= max(now.started / 10, ENOUGH):
        kv = _change("KV use", before.kv_usage, now.kv_usage, "{:.0%}")
        parts = (_latency(before, now), kv, f"{now.preemptions:.0f} preemptions")
        yield Ailment.KV_PRESSURE, ", ".join(filter(None, parts))
    elif slower and _rose(before.time_per_token, now.time_per_token, 2, 0.005):
        # More traffic would explain larger, slower batches.
        old, new = (f.tokens / (f.replicas or 1) for f in (before, now))
        if new <= 1.1 * old:
            speed = _change("tokens/s per replica", old, new, "{:,.0f}")
            yield Ailment.SLOWDOWN, f"{_latency(before, now)}, {speed}"


def _refusals(past: Past) -> Signs:
    now = past.recent()
    if now.shed >= max(ENOUGH, 0.05 * now.attempts):
        name, most = max(past.tenants.items(), key=lambda tenant: tenant[1].shed)
        share = f"{now.shed / now.attempts:.0%} of attempts in {now.seconds:.0f} s"
        yield Ailment.REFUSALS, f"{now.shed:,.0f}, or {share}; {name} had {most.shed:,.0f} of them"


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


def _rose(before: float | None, now: float | None, factor: float, least: float) -> bool:
    return before is not None and now is not None and now >= max(before * factor, before + least)


def _latency(before: Figures, now: Figures) -> str:
    first = _change("first token", before.first_token, now.first_token, "{:.2f} s")
    later = _change("per token", before.time_per_token, now.time_per_token, "{:.3f} s")
    return ", ".join(filter(None, (first, later)))


def _change(what: str, before: float | None, now: float | None, form: str) -> str:
    if now is None:
        return ""
    return f"{what} {form.format(now)}" + (
        "" if before is None else f" (was {form.format(before)})"
    )


def _mean(seconds: float | None) -> str:
    return "" if seconds is None else f" (mean {format_duration(round(seconds, 3))})"
