"""`/status`: the metrics, arranged by pool, replica and tenant, with the findings.

Counts are since start-up. Each `recent` covers the last 30 s, and gives counts per second.
"""

from typing import Any

from gateway.core import Core
from gateway.policy.account import PRIORITIES
from gateway.telemetry import families as m
from gateway.telemetry.diagnosis import Finding, diagnose
from gateway.telemetry.families import Family
from gateway.telemetry.figures import ALL, Figures, ratio, total
from gateway.telemetry.history import STEP, STEPS, Past
from gateway.telemetry.samples import Samples

_REPLICA_FIGURES = (
    *(m.KV_USAGE, m.ENGINE_WAITING, m.ENGINE_RUNNING, m.PACE, m.SAMPLE_AGE, m.CANARY),
    *(m.PREEMPTIONS, m.PREFIX_QUERIES, m.PREFIX_HITS),
)


def status(core: Core, samples: Samples, past: Past) -> dict[str, Any]:
    recent = past.recent()
    pools = {name: past.recent(("pool", name)) for name in core.policy.pools}
    priced = total(figures for figures in pools.values() if figures.cost)
    return {
        "queued": int(samples.total(m.QUEUED)),
        "running": int(samples.total(m.RUNNING)),
        "orphans": int(samples.total(m.ORPHANS)),
        "queued_bytes": int(samples.total(m.QUEUED_BYTES)),
        "max_queued": core.policy.queue.max_requests,
        "mode": core.policy.mode,
        "ready": core.ready,
        "policy_error": core.policy_error,
        "state": core.state.health,
        "gateways": int(samples.total(m.GATEWAYS)),
        "queued_on_all_gateways": core.scheduler.waiting + core.gossip.waiting_elsewhere(),
        "findings": [*map(_finding, diagnose(past, samples, core.policy, core.policy_error))],
        "recent": _traffic(recent)
        | {"seconds": round(recent.seconds), "cost_per_million_tokens": _cost(priced)},
        "pools": _pools(core, samples, pools),
        "tenants": _tenants(core, samples, past),
    }


def series(past: Past) -> dict[str, Any]:
    """The whole gateway, step by step, oldest first. `ago` is in seconds before the newest."""
    newest = max(past.steps, default=0)
    points = [
        {"ago": (newest - number) * STEP, **_traffic(figures)}
        | {name: figures.mean(getattr(figures, name)) for name in PRIORITIES}
        for number, step in past.steps.items()
        if (figures := step[ALL]).seconds >= STEP / 2  # the first may be too short for a rate
    ]
    return {"span": STEP * STEPS, "points": points}


def _finding(finding: Finding) -> dict[str, Any]:
    entry = finding.ailment.value
    return {
        "id": finding.ailment.name.lower(),
        "severity": entry.severity,
        "title": entry.title,
        "evidence": finding.evidence,
        "advice": entry.advice,
    }


def _traffic(figures: Figures) -> dict[str, float | None]:
    return _deliveries(figures) | {
        "refused": figures.mean(figures.refused),
        "failed": figures.mean(figures.failed),
        "joined": figures.mean(figures.joined),
        "on_time": figures.on_time,
        "refused_share": ratio(figures.refused, figures.attempts),
    }


def _deliveries(figures: Figures) -> dict[str, float | None]:
    return {
        "goodput": figures.mean(figures.met),
        "late": figures.mean(figures.missed),
        "first_token": figures.first_token,
        "time_per_token": figures.time_per_token,
        "wasted_share": ratio(figures.wasted, figures.tokens + figures.wasted),
    }


def _cost(figures: Figures) -> float | None:
    return ratio(figures.cost * 1e6, figures.tokens) if figures.cost else None


def _pools(core: Core, samples: Samples, recent: dict[str, Figures]) -> dict[str, Any]:
    queued, signals = _nest(samples, m.QUEUED), _nest(samples, m.SIGNALS)
    pools: dict[str, Any] = {
        name: {
            "queued": queued[name],
            "pressure": samples[m.PRESSURE][name,],
            "signals": signals[name],
            "desired_replicas": int(samples[m.DESIRED][name,]),
            "cost_per_hour": samples[m.COST_RATE].get((name,)),
            "recent": _deliveries(recent[name])
            | {
                "prefix_hit_rate": recent[name].prefix_hit_rate,
                "cost_per_million_tokens": _cost(recent[name]),
            },
            "replicas": {},
        }
        for name in core.policy.pools
    }
    for pool, url, engine, state in samples[m.REPLICA]:
        if pool in pools:
            figures = {_short(f): samples[f].get((pool, url)) for f in _REPLICA_FIGURES}
            calls = int(samples[m.RUNNING][pool, url])
            pools[pool]["replicas"][url] = {
                "engine": engine,
                "state": state,
                "calls": calls,
            } | figures
    return pools


def _tenants(core: Core, samples: Samples, past: Past) -> dict[str, Any]:
    counts = (m.ATTEMPTS, m.REFUSALS, m.JOINED, m.DELIVERED, m.TOKENS, m.UNATTAINABLE, m.OBSERVED)
    nested = {_short(family): _nest(samples, family) for family in counts}
    return {
        name: {
            "priority": tenant.priority,
            "slo": {"ttft": tenant.slo.ttft, "tpot": tenant.slo.tpot},
            "recent": _traffic(past.tenants[name]) if name in past.tenants else None,
            **{field: by_tenant.get(name, {}) for field, by_tenant in nested.items()},
        }
        for name, tenant in core.policy.effective.items()
    }


def _nest(samples: Samples, family: Family) -> dict[str, dict[str, float]]:
    """By first and last label, summed over any between."""
    nested: dict[str, dict[str, float]] = {}
    for labels, value in samples[family].items():
        inner = nested.setdefault(labels[0], {})
        inner[labels[-1]] = inner.get(labels[-1], 0) + value
    return nested


def _short(family: Family) -> str:
    return family.name.removeprefix("tidegate_").removeprefix("replica_").removesuffix("_total")
