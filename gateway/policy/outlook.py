"""What lies ahead of a newcomer that cannot start at once, as far as can be told at the door."""

import math

from gateway.policy.pool import Pool
from gateway.policy.reasons import Reason
from gateway.policy.routing import NO_REPLICA
from gateway.policy.ticket import Ticket

EVIDENCE = 8  # calls served from the queue, before its drain rate may refuse a patient call


def at_risk(pool: Pool, ticket: Ticket, now: float) -> bool:
    """Whether it is expected to start too late to be on time."""
    return ticket in pool.queue and now + pool.queue.wait(ticket, ticket.due) > ticket.due


def hopeless(pool: Pool, ticket: Ticket, now: float) -> float | None:
    """Its expected wait, if that is longer than its client will bear."""
    if pool.shortage is NO_REPLICA or ticket.account.settings.reserve or ticket not in pool.queue:
        return None
    if not ticket.drops and pool.queue.classes[ticket.priority].drained < EVIDENCE:
        return None
    # Neither its own last chance may be at risk, nor, because of it, that of the last in line.
    for last in (ticket, pool.queue.last_of(ticket)):
        wait = pool.queue.wait(ticket, last.last_chance)
        if now + wait > max(last.last_chance, last.wait_until):
            return wait
    return None


def if_enforced(pool: Pool, ticket: Ticket, places: int, now: float) -> str:
    """For `mode: observe`, in which the engines' queues stand in for the gateway's."""
    headroom, replicas = pool.headroom(ticket.priority, now), list(pool.router.up())
    for replica in replicas:
        if not pool.router.lack(
            replica, replica.gate.plan(ticket, replica.url, now), headroom, now
        ):
            return ""
    cap = pool.settings.max_concurrency or math.inf
    if sum(max(len(r.gate.backlog), len(r.gate.flights) - cap) for r in replicas) >= places:
        return Reason.QUEUE_FULL
    start = now + min((replica.gate.backlog.seconds(now) for replica in replicas), default=0.0)
    return Reason.DEADLINE if start > max(ticket.last_chance, ticket.wait_until) else "wait"
