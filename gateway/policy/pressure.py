"""One figure for how hard pressed a pool is: the highest of five signals.

They are the very quantities that close the gate, so the figure reaches 1 when calls begin to wait.
From there on the lowest class is refused first, and within a class the calls that fit least well.
"""

from typing import NamedTuple

from gateway.policy.account import Priority
from gateway.policy.health import State
from gateway.policy.pool import Pool

MOST = 10.0


class Pressure(NamedTuple):
    """Each is 0 at rest, and 1 where the pool is at its limit in that respect."""

    kv: float
    prefill: float
    latency: float
    queue: float
    errors: float


def pressure(pool: Pool, now: float) -> Pressure:
    gates = [
        replica.gate
        for replica in pool.router.replicas.values()
        if replica.in_service and replica.health.state is not State.DOWN
    ]
    count, queue = max(len(gates), 1), 0.0
    if head := pool.queue.head(now):  # it is full, and the more so the longer calls must wait
        drain = max(pool.seconds_to_drain(priority) for priority in Priority)
        queue = min(1 + drain / max(head[0].due - head[0].opened, 1e-3), MOST)
    return Pressure(
        kv=sum(g.memory.projected() / g.memory.ceiling for g in gates) / count,
        prefill=sum(min(g.backlog.seconds(now) / g.horizon, 1) for g in gates) / count,
        latency=sum(g.pace.seconds / g.pace.target() for g in gates if g.paced) / count,
        queue=queue,
        errors=pool.errors.mean if gates else 1.0,
    )
