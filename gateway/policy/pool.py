"""The replicas that serve one model, and the calls that wait for them."""

import math
import random
from typing import NamedTuple

from gateway.config.schema import Pool as PoolSettings
from gateway.policy.account import Priority
from gateway.policy.averages import Average, Peak
from gateway.policy.backlog import FIRST_GUESS_RATE
from gateway.policy.deadlines import Forecast, set_deadlines
from gateway.policy.fair_queue import FairQueue
from gateway.policy.gate import HORIZON, SMALL, Shortage
from gateway.policy.health import State
from gateway.policy.ledger import Ledger
from gateway.policy.reasons import Reason
from gateway.policy.routing import NO_REPLICA, Replica, Router
from gateway.policy.sizing import Sizing
from gateway.policy.ticket import Flight, Patience, Ticket

EVIDENCE = (
    8  # calls served from the queue, before its drain rate is grounds to refuse a patient one
)
NEIGHBOURS = 8
NOBODY = (len(Priority), False)

Rank = tuple[int, bool]
"""A waiting call's class, and whether it is only after the slack. The lesser goes first."""


class Pressure(NamedTuple):
    """Each is 0 at rest, and 1 where the pool is at its limit in that respect."""

    kv: float
    prefill: float
    latency: float
    queue: float
    errors: float


class Pool:
    def __init__(
        self, name: str, settings: PoolSettings, ledger: Ledger, rng: random.Random
    ) -> None:
        self.name = name
        self.settings = settings
        self.router = Router(ledger, rng)
        self.queue = FairQueue()
        self.forecast = Forecast()
        self.errors = Average(32)
        self.sizing = Sizing()
        self.waiting = 0
        """Orphans included."""
        self.best_elsewhere: Rank = NOBODY
        """Of the calls that wait for this pool on other gateways."""
        self.shortage: Shortage = NO_REPLICA
        """What last kept the head of the queue waiting."""
        self._overtaken = 0  # tokens that went past large calls since one of those last started
        self._blocked: Ticket | None = None
        self._largest = [Peak() for _ in Priority]

    def estimate(self, ticket: Ticket, now: float) -> None:
        ticket.estimate()
        ticket.cost = ticket.prompt + ticket.output + 1
        self._largest[ticket.priority].add(ticket.cost, now, self._memory)

    def time(self, ticket: Ticket, patience: Patience, now: float) -> None:
        fresh = ticket.prompt * (1 - self.router.cached_share(ticket))
        set_deadlines(ticket, patience, self.forecast, fresh, now)

    def rank(self, now: float) -> Rank:
        head = self.queue.head(now)
        return _rank(*head, now) if head else NOBODY

    def room_now(self, ticket: Ticket, now: float) -> Flight | Shortage:
        """A flight for a newcomer, if nobody is waiting ahead of it."""
        if self.queue:
            return self.shortage
        if self.best_elsewhere < (ticket.priority, False) and not self.router.observing:
            return _YIELDING
        choice = self.router.choose(ticket, self.headroom(ticket.priority, now), now)
        return _CACHED if isinstance(choice, Flight) and self._worth_a_wait(choice, now) else choice

    def next_flight(self, now: float, changed: Replica | None = None) -> Flight | None:
        """The next waiting call that can start. If room has `changed` on one replica, say which."""
        if (found := self.queue.head(now)) is None:
            return None
        head, reserved = found
        only = changed if head is self._blocked else None
        choice: Flight | Shortage = _YIELDING
        if self.best_elsewhere >= _rank(head, reserved, now):
            headroom = 0.0 if reserved else self.headroom(head.priority, now)
            head.estimate()
            choice = self.router.choose(head, headroom, now, only)
        if isinstance(choice, Flight):
            if head.too_large:
                self._overtaken = 0
            if not self.router.forgone(choice):
                return choice
            if neighbour := self._neighbour_at_home(head, now):
                return neighbour
            if not self._worth_a_wait(choice, now):
                return choice
            choice = _CACHED
        self._blocked = head
        self.shortage = head.held_by = choice
        head.too_large |= choice.of_size
        return self._overtaker(head, now, only) if choice.of_size or head.pinned else None

    def _worth_a_wait(self, flight: Flight, now: float) -> bool:
        """Whether to wait a moment for the replica that has the prompt, rather than compute it."""
        ticket, seconds = flight.ticket, self.router.forgone(flight) / FIRST_GUESS_RATE
        return now - ticket.opened < min(seconds, 2 * HORIZON, (ticket.due - ticket.opened) / 2)

    def _neighbour_at_home(self, head: Ticket, now: float) -> Flight | None:
        """One of the same tenant's next few calls that can start where its prompt is cached."""
        if head.overtaken < NEIGHBOURS * head.cost:
            for ticket in self.queue.behind(head, NEIGHBOURS):
                ticket.estimate()
                choice = self.router.choose(ticket, self.headroom(ticket.priority, now), now)
                if isinstance(choice, Flight) and not self.router.forgone(choice):
                    head.overtaken += ticket.cost
                    return choice
        return None

    def _overtaker(self, head: Ticket, now: float, only: Replica | None) -> Flight | None:
        """Small calls use the room that a large one cannot, until they add up to half of it."""
        for ticket in self.queue.cheapest():
            small = ticket.cost * SMALL <= head.cost and self._overtaken < head.cost / 2
            if ticket is not head and (small or head.pinned):
                ticket.estimate()
                choice = self.router.choose(ticket, self.headroom(ticket.priority, now), now, only)
                if isinstance(choice, Flight):
                    self._overtaken += ticket.cost
                    return choice
        return None

    def would(self, ticket: Ticket, places: int, now: float) -> str:
        """What enforcing would do with a newcomer. The engines' queues stand in for ours."""
        headroom, replicas = self.headroom(ticket.priority, now), list(self.router.up())
        if not all(
            self.router.lack(r, r.gate.plan(ticket, r.url, now), headroom, now) for r in replicas
        ):
            return ""
        cap = self.settings.max_concurrency or math.inf
        if sum(max(len(r.gate.backlog), len(r.gate.flights) - cap) for r in replicas) >= places:
            return Reason.QUEUE_FULL
        wait = min((replica.gate.backlog.seconds(now) for replica in replicas), default=0.0)
        return (
            Reason.DEADLINE if now + wait > max(ticket.last_chance, ticket.wait_until) else "wait"
        )

    def clock_in(self, now: float) -> None:
        """Time in which no replica was usable says nothing about the drain rate."""
        serving = self.shortage is not NO_REPLICA
        for group in self.queue.classes:
            group.observe(now, serving=serving)

    def hopeless(self, ticket: Ticket, now: float) -> float | None:
        """A newcomer's expected wait, if it is longer than its client will bear."""
        if self.shortage is NO_REPLICA or ticket.account.settings.reserve:
            return None
        if not ticket.drops and self.queue.classes[ticket.priority].drained < EVIDENCE:
            return None
        # Neither its own last chance may be at risk, nor, because of it, that of the last in line.
        for last in (ticket, self.queue.last_of(ticket)):
            wait = self.queue.wait(ticket, last.last_chance)
            if now + wait > max(last.last_chance, last.wait_until):
                return wait
        return None

    def seconds_to_drain(self, priority: Priority) -> float:
        group = self.queue.classes[priority]
        calls = group.calls + self.waiting - len(self.queue)
        return group.seconds_to_serve(calls, calls * group.tokens / (group.calls or 1))

    def congested(self) -> bool:
        return bool(self.queue) or self.best_elsewhere != NOBODY

    def cost_per_hour(self) -> float | None:
        each = self.settings.cost_per_hour
        return None if each is None else each * len(self.router.replicas)

    def pressure(self, now: float) -> Pressure:
        gates = [
            replica.gate
            for replica in self.router.replicas.values()
            if replica.in_service and replica.health.state is not State.DOWN
        ]
        count, head = max(len(gates), 1), self.queue.head(now)
        queue = 0.0
        if head:  # calls are waiting, so the pool is full; it rises with how long they must wait
            ticket = head[0]
            drain = max(self.seconds_to_drain(priority) for priority in Priority)
            queue = 1 + min(drain / max(ticket.due - ticket.opened, 1e-3), 9)
        return Pressure(
            kv=sum(g.memory.projected() / g.memory.ceiling for g in gates) / count,
            prefill=sum(min(g.backlog.seconds(now) / g.horizon, 1) for g in gates) / count,
            latency=sum(g.pace.seconds / g.pace.target() for g in gates if g.paced) / count,
            queue=queue,
            errors=self.errors.mean if gates else 1.0,
        )

    @property
    def _memory(self) -> float:
        return max(30.0, 4 * self.forecast.typical_call)

    def headroom(self, priority: Priority, now: float) -> float:
        """The largest call that a higher class has sent lately. No such class, no headroom."""
        return max((peak.value(now, self._memory) for peak in self._largest[:priority]), default=0)


_CACHED = Shortage("replica_with_its_prefix_is_full", 1)
_YIELDING = Shortage("better_call_on_another_gateway", 1)


def _rank(ticket: Ticket, reserved: bool, now: float) -> Rank:
    in_slack = ticket.due < now and ticket.last_chance > ticket.wait_until
    return (Priority.HIGH if reserved else ticket.priority, in_slack)
