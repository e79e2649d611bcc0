"""The gateway's state at this moment. Read from the objects themselves, it cannot drift."""

from time import monotonic

from gateway.config.schema import Policy
from gateway.core import Core
from gateway.policy.account import Priority
from gateway.policy.door import BYTES
from gateway.policy.health import State
from gateway.policy.pressure import pressure
from gateway.telemetry import families as m
from gateway.telemetry.log_stream import STDERR, STDOUT
from gateway.telemetry.samples import Labels, Samples
from gateway.upstream.canary import STRIKES
from gateway.upstream.member import Member


def measure(core: Core) -> Samples:
    samples, now = core.tally.samples.snapshot(), monotonic()
    for name in core.policy.pools:
        pool = core.scheduler.pools[name]
        signals = pressure(pool, now)
        samples[m.PRESSURE][name,] = max(signals)
        samples[m.SIGNALS].update({(name, k): v for k, v in signals._asdict().items()})
        samples[m.QUEUED].update({(name, priority.label): 0 for priority in Priority})
        samples[m.DESIRED][name,] = pool.sizing.desired()
        if (cost := pool.cost_per_hour()) is not None:
            samples[m.COST_RATE][name,] = cost
    for ticket in core.dispatcher.calls:
        if ticket.waiting:
            samples[m.QUEUED][ticket.pool, ticket.priority.label] += 1
    for place, member in core.fleet.members.items():
        _measure_replica(samples, place, member, now)
    whole = {
        m.QUEUED_BYTES: core.scheduler.ledger.held.get(BYTES, 0),
        m.ORPHANS: sum(ticket.orphan for ticket in core.dispatcher.calls),
        m.CONNECTIONS: core.resources.connections.count,
        m.MEMORY_BYTES: core.resources.memory.used,
        m.UPLOAD_BYTES: core.resources.uploads.used,
        m.REPLAY_BYTES: core.keeper.registry.bytes,
        m.POLICY_STALE: core.policy_error is not None,
        m.DEGRADED: core.state.health == "degraded",
        m.GATEWAYS: len(core.state.peers) + 1,
        m.REDIS_COMMANDS: core.state.commands,
        m.LOG_DROPPED: STDOUT.dropped + STDERR.dropped,
        m.LOOP_LAG: max(core.lags, default=0.0),
    }
    for family, value in whole.items():
        samples[family][()] = value
    return samples


def forget_departed(core: Core) -> None:
    """Drop the series of tenants, pools and replicas that have gone."""
    replicas = core.fleet.members.keys()
    samples = core.tally.samples
    samples.keep_only(("tenant",), {"", *core.policy.effective})
    samples.keep_only(("pool",), {*core.policy.pools, *(pool for pool, _ in replicas)})
    samples.keep_only(("pool", "replica"), replicas)


def objectives(policy: Policy) -> dict[Labels, float]:
    """Apart from `measure`, which runs all the time and should not visit every idle tenant."""
    tenants = policy.effective.items()
    return {(name, key): limit for name, tenant in tenants for key, limit in tenant.slo if limit}


def _measure_replica(samples: Samples, place: tuple[str, str], member: Member, now: float) -> None:
    replica, gate = member.replica, member.replica.gate
    state = replica.state
    shown = state.value if replica.in_service or state is State.DOWN else "draining"
    samples[m.REPLICA][*place, member.dialect.name, shown] = 1
    figures = {
        m.RUNNING: len(member.flights),
        m.KV_USAGE: gate.load.kv_usage,
        m.ENGINE_WAITING: gate.load.waiting,
        m.ENGINE_RUNNING: gate.load.running,
        m.PREEMPTIONS: gate.load.preemptions,
        m.PREFIX_QUERIES: gate.load.prefix_queries,
        m.PREFIX_HITS: gate.load.prefix_hits,
        m.PACE: gate.pace.seconds or None,
        m.SAMPLE_AGE: now - member.scraped_at if member.scraped_at else None,
        m.CANARY: member.canary_strikes >= STRIKES if member.pool.settings.canary else None,
    }
    for family, value in figures.items():
        if value is not None:
            samples[family][place] = value
