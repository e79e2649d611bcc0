"""Which of a pool's replicas gets a call.

Among those with room, the one with the least (calls on it) x (tokens that it would compute). A
cached prefix thus attracts a call, but only until its replica has a few times the load of another.
Once a replica with room is found, it is compared with only a few more. The search goes on from
where the last one stopped, as the hand of a clock does.
"""

import math
import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Protocol

from gateway.policy.gate import Gate, Shortage
from gateway.policy.health import Health, State
from gateway.policy.ledger import Counter, Ledger
from gateway.policy.prefixes import Homes
from gateway.policy.ticket import Flight, Ticket

CHOICES = 3
MAX_AFFINITY = 4.0  # how many times busier a replica may be, and still win by its cache
SLACK = 8  # a few calls more or less hardly change the speed of a batch

MAX_SUSPICIONS = 3  # of one tenant's calls, before its next ones wait for the verdict

NO_REPLICA = Shortage("usable_replicas", 0)
_OUTRANKED = Shortage("better_call_in_another_pool", 1)


class Rival(Protocol):
    """Another pool that lists the same engine."""

    def goes_before(self, ticket: Ticket, url: str, now: float) -> bool: ...


@dataclass(eq=False)
class Replica:
    """An engine as a member of one pool. Its slots, gate and health are the same in every pool."""

    url: str
    slots: Counter
    gate: Gate = field(default_factory=Gate)
    health: Health = field(default_factory=Health)
    access: Health = field(default_factory=Health)
    """How this pool's calls fare with its key and its model, which another pool's may not share."""
    paused_until: float = 0.0
    """As a `Retry-After` asked of this pool."""
    drained: bool = False
    """By an operator."""
    departed: bool = False
    """From the policy or from DNS. It is forgotten once it is idle."""
    rivals: list[Rival] = field(default_factory=list)

    @property
    def in_service(self) -> bool:
        return not (self.drained or self.departed)

    @property
    def state(self) -> State:
        return self.access.state if self.health.state is State.UP else self.health.state

    def welcomes_pool(self, now: float) -> bool:
        """Whether this pool could use the engine as well as any other."""
        return self.in_service and self.access.state is State.UP and now >= self.paused_until

    def succeeded(self, sent: float, now: float) -> None:
        self.health.succeeded(sent, now)
        self.access.succeeded(sent, now)

    def suspicions_of(self, ticket: Ticket) -> int:
        return self.health.suspicions_of(ticket) + self.access.suspicions_of(ticket)


type Among = list[Replica] | None
"""Replicas to look at. None stands for all."""


class Router:
    def __init__(self, ledger: Ledger, rng: random.Random) -> None:
        self.replicas: dict[str, Replica] = {}
        self.max_concurrency: int | None = None
        self.observing = False
        """Under `mode: observe` every usable replica has room."""
        self.typical_call = 1.0
        """Seconds. An error counts as load for so long, or failing fast would attract calls."""
        self._ledger = ledger
        self._rng = rng
        self._homes = Homes()
        self._ring: deque[Replica] = deque()  # in an order of its own, so that gateways do not herd

    def add(self, replica: Replica) -> None:
        self.replicas[replica.url] = replica
        self._ring.insert(self._rng.randint(0, len(self._ring)), replica)

    def remove(self, replica: Replica) -> None:
        del self.replicas[replica.url]
        self._ring.remove(replica)

    def usable(self) -> bool:
        return any(
            r.in_service and r.health.state is not State.DOWN for r in self.replicas.values()
        )

    def up(self) -> Iterator[Replica]:
        return (r for r in self.replicas.values() if r.in_service and r.state is State.UP)

    def has_untried(self, ticket: Ticket) -> bool:
        urls = (replica.url for replica in self.up() if replica.url not in ticket.avoid)
        return any(url in ticket.pinned or not ticket.pinned for url in urls)

    def shuns_any(self, ticket: Ticket) -> bool:
        """Whether it is kept off a replica that other calls may use."""
        avoid = ticket.avoid
        return bool(avoid) and any(r.url in avoid for r in self.up()) and self.has_untried(ticket)

    def cached_share(self, ticket: Ticket) -> float:
        home = self._home(ticket)
        return home.gate.cache.cached(ticket.demand) if home else 0.0

    def choose(
        self, ticket: Ticket, headroom: float, now: float, among: Among = None
    ) -> Flight | Shortage:
        """The best flight for a ticket: to its home, or to one `among` some replicas or all."""
        avoid = ticket.avoid if ticket.avoid and self.has_untried(ticket) else ()
        home = None if ticket.pinned else self._home(ticket)
        best, best_score, compared, full, shortage = None, math.inf, 0, 0, NO_REPLICA
        for replica in self._candidates(ticket, home, among):
            if replica.url in avoid:
                continue
            flight = replica.gate.plan(ticket, replica.url, now)
            if (score := _score(replica, flight, now - self.typical_call)) < best_score:
                if lack := self._shortage(replica, flight, headroom, now):
                    shortage = lack if shortage is NO_REPLICA or lack.of_size else shortage
                    full += replica is not home
                    continue
                best, best_score = flight, score
            if (compared := compared + 1) == CHOICES:
                break
        if best and among is None:
            self._ring.rotate(-full)
        if best and home and best.replica != home.url and not self.observing:
            best.forgone = self._forgone(best, home)
        return best or shortage

    def chosen(self, flight: Flight) -> Replica:
        self._homes.note(flight.ticket.demand, flight.replica)
        self._ring.rotate(-1)
        return self.replicas[flight.replica]

    def take_turns(self) -> list[Replica]:
        """A few replicas, and the next few the next time."""
        replicas = list(islice(self._ring, CHOICES))
        self._ring.rotate(-len(replicas))
        return replicas

    def _home(self, ticket: Ticket) -> Replica | None:
        return self.replicas.get(self._homes.of(ticket.demand) or "")

    def _forgone(self, flight: Flight, home: Replica) -> float:
        """Nothing, if its home is out of service, or so much busier that it is a hot spot."""
        hot = home.gate.calls > 2 * self.replicas[flight.replica].gate.calls + SLACK
        if hot or not home.in_service or home.state is not State.UP:
            return 0.0
        return max(flight.fresh - home.gate.plan(flight.ticket, home.url, flight.sent).fresh, 0.0)

    def _candidates(self, ticket: Ticket, home: Replica | None, among: Among) -> Iterable[Replica]:
        if ticket.pinned:
            return [self.replicas[url] for url in ticket.pinned if url in self.replicas]
        others = self._ring if among is None else among
        return chain([home], (other for other in others if other is not home)) if home else others

    def _shortage(
        self, replica: Replica, flight: Flight, headroom: float, now: float
    ) -> Shortage | None:
        health, access, flights = replica.health, replica.access, len(replica.gate.flights)
        last_resort = replica.state is not State.UP and not any(self.up())
        if not replica.in_service or not (limit := health.limit(now, last_resort=last_resort)):
            return NO_REPLICA
        if flights >= limit:
            return Shortage("warm_up_calls", limit)
        if access.state is not State.UP:
            own = sum(other.ticket.pool == flight.ticket.pool for other in replica.gate.flights)
            if own >= access.limit(now, last_resort=last_resort):
                return NO_REPLICA
        suspicions = len(health.suspicions) + len(access.suspicions)
        if suspicions and self._awaits_verdict(replica, flight.ticket):
            return Shortage("unexplained_failures", suspicions)
        if self.observing:
            return None
        if now < replica.paused_until:
            return Shortage("retry_after_seconds", replica.paused_until - now)
        for rival in replica.rivals:
            if rival.goes_before(flight.ticket, replica.url, now):
                return _OUTRANKED
        return self.lack(replica, flight, headroom, now)

    def _awaits_verdict(self, replica: Replica, ticket: Ticket) -> bool:
        """A replica that fails everything always has room, and would empty the queue into errors.

        Only the tenant whose calls failed is kept off, and only while they fail nowhere else.
        """
        if ticket.requeued or replica.suspicions_of(ticket) < MAX_SUSPICIONS:
            return False
        return not ticket.pinned and any(not r.suspicions_of(ticket) for r in self.up())

    def stranded(self, ticket: Ticket) -> bool:
        """Whether every replica that could serve a pinned call is out of service."""
        pinned = (self.replicas[url] for url in ticket.pinned if url in self.replicas)
        return bool(ticket.pinned) and not any(replica.in_service for replica in pinned)

    def lack(
        self, replica: Replica, flight: Flight, headroom: float, now: float
    ) -> Shortage | None:
        flights = len(replica.gate.flights)
        cap, ledger = self.max_concurrency, self._ledger
        if cap and (flights >= ledger.allowance(cap) or ledger.total(replica.slots) >= cap):
            return Shortage("max_concurrency", cap)
        return replica.gate.shortage(flight, headroom, now)


def _score(replica: Replica, flight: Flight, lately: float) -> float:
    ticket, gate = flight.ticket, replica.gate
    calls, saved = gate.calls, ticket.prompt - flight.fresh
    if saved and gate.cache.cached(ticket.demand) > gate.cache.in_use(ticket.demand):
        calls = max(calls - SLACK, 0)  # its own history, and no prefix that a crowd is after
    if replica.health.errors:
        calls += replica.health.errors_since(lately)
    work = max(1 - saved / (ticket.prompt + ticket.output + 1), 1 / MAX_AFFINITY)
    return (calls + 1) * work / (1 - min(gate.load.kv_usage or 0, 0.9))
