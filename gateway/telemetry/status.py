"""`/status`: the metrics, arranged by pool, replica and tenant. Counts are since start-up."""

from typing import Any

from gateway.core import Core
from gateway.telemetry import families as m
from gateway.telemetry.families import Family
from gateway.telemetry.samples import Samples

_REPLICA_FIGURES = (
    *(m.KV_USAGE, m.ENGINE_WAITING, m.ENGINE_RUNNING, m.PACE, m.SAMPLE_AGE, m.CANARY),
    *(m.PREEMPTIONS, m.PREFIX_QUERIES, m.PREFIX_HITS),
)


def status(core: Core, samples: Samples) -> dict[str, Any]:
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
        "pools": _pools(core, samples),
        "tenants": _tenants(core, samples),
    }


def _pools(core: Core, samples: Samples) -> dict[str, Any]:
    queued, signals = _nest(samples, m.QUEUED), _nest(samples, m.SIGNALS)
    pools: dict[str, Any] = {
        name: {
            "queued": queued[name],
            "pressure": samples[m.PRESSURE][name,],
            "signals": signals[name],
            "desired_replicas": int(samples[m.DESIRED][name,]),
            "cost_per_hour": samples[m.COST_RATE].get((name,)),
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


def _tenants(core: Core, samples: Samples) -> dict[str, Any]:
    counts = (m.ATTEMPTS, m.REFUSALS, m.JOINED, m.DELIVERED, m.TOKENS, m.UNATTAINABLE, m.OBSERVED)
    nested = {_short(family): _nest(samples, family) for family in counts}
    return {
        name: {
            "priority": tenant.priority,
            "slo": tenant.slo.model_dump(),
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
