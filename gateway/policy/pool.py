"""The replicas that serve one model, the calls that wait for them, and which call starts next.

That is the head of the queue, with three exceptions that each use room which it cannot: a call that
is much smaller, one whose prompt is cached where the room is, and any at all if the room is on
replicas that the head cannot use.
"""

import random

from gateway.config.schema import Pool as PoolSettings
from gateway.policy.account import Priority
from gateway.policy.averages import Average, Peak
from gateway.policy.backlog import FIRST_GUESS_RATE
from gateway.policy.deadlines import Forecast, set_deadlines
from gateway.policy.fair_queue import FairQueue
from gateway.policy.gate import HORIZON, SMALL, Shortage
from gateway.policy.ledger import Ledger
from gateway.policy.parking import Parking
from gateway.policy.routing import NO_REPLICA, Among, Replica, Router
from gateway.policy.search import Search
from gateway.policy.sizing import Sizing
from gateway.policy.ticket import Flight, Patience, Ticket

NEIGHBOURS = 8

type Rank = tuple[int, bool]
"""A waiting call's class, and whether it is only after the slack. The lesser goes first."""
NOBODY: Rank = (len(Priority), False)

_CACHED = Shortage("replica_with_its_prefix_is_full", 1)
_YIELDING = Shortage("better_call_on_another_gateway", 1)


class Pool:
    def __init__(
        self, name: str, settings: PoolSettings, ledger: Ledger, rng: random.Random
    ) -> None:
        self.name = name
        self.settings = settings
        self.removed = False
        """From the policy. Its running calls still finish."""
        self.router = Router(ledger, rng)
        self.queue = FairQueue()
        self.forecast = Forecast()
        self.errors = Average(32)
        self.sizing = Sizing()
        self.waiting = 0
        """Orphans included."""
        self.best_elsewhere = NOBODY
        """Of the calls that wait for this pool on other gateways."""
        self.shortage: Shortage = NO_REPLICA
        """What last kept the head of the queue waiting."""
        self.rivals: list[Pool] = []
        """The other pools that list any of its engines."""
        self.parking = Parking()
        self._overtaken = 0  # tokens that went past large calls since one of those last started
        self._search = Search(self.router)
        self._largest = [Peak() for _ in Priority]

    def estimate(self, ticket: Ticket, now: float) -> None:
        ticket.estimate()
        ticket.cost = ticket.prompt + ticket.output + 1
        self._largest[ticket.priority].add(ticket.cost, now, self._memory)

    def time(self, ticket: Ticket, patience: Patience, now: float) -> None:
        fresh = ticket.prompt * (1 - self.router.cached_share(ticket))
        set_deadlines(ticket, patience, self.forecast, fresh, now)

    def headroom(self, priority: Priority, now: float) -> float:
        """The largest call that a higher class has sent lately. No such class, no headroom."""
        largest = 0.0
        for pool in (self, *self.rivals):
            for peak in pool._largest[:priority]:
                largest = max(largest, peak.value(now, pool._memory))
        return largest

    def room_now(self, ticket: Ticket, now: float) -> Flight | Shortage:
        """A flight for a newcomer, if nobody is waiting ahead of it."""
        if self.queue:
            return self.shortage
        if self.best_elsewhere < (ticket.priority, False):
            return _YIELDING
        choice = self.router.choose(ticket, self.headroom(ticket.priority, now), now)
        return _CACHED if isinstance(choice, Flight) and _worth_a_wait(choice, now) else choice

    def leave(self, ticket: Ticket, now: float) -> None:
        """Stop considering a waiting call."""
        self.parking.discard(ticket)
        if ticket in self.queue:
            self.queue.remove(ticket, now, denied=True)

    def next_flight(self, now: float, changed: Replica | None = None) -> Flight | None:
        """The next waiting call that can start. If room has `changed` on one replica, say which."""
        for ticket in self.parking.firsts() if self.parking else ():
            if self._flight(ticket, now):
                self.parking.discard(ticket)
                self.queue.push(ticket, now)
        while found := self.queue.head(now):
            head, reserved = found
            if self.best_elsewhere < _rank(head, reserved, now) and not self.router.observing:
                head.held_by = self.shortage = _YIELDING
                return None
            among = self._search.among(head, changed, now)
            if isinstance(choice := self._for_head(head, reserved, now, among), Flight):
                return choice
            # A large call must stay at the head, or small ones would take all the room that comes.
            if not head.pinned and (choice.of_size or not self.router.shuns_any(head)):
                self._block(head, choice, among, now)
                return self._overtaker(head, now, among) if choice.of_size else None
            head.held_by = choice
            self.queue.remove(head, now)
            self.parking.add(head)
        return None

    def _block(self, head: Ticket, shortage: Shortage, among: Among, now: float) -> None:
        self._search.failed(head, among, now)
        if shortage is not NO_REPLICA or among is None:  # a few that are down are not the pool
            self.shortage = shortage
        head.held_by = self.shortage
        head.too_large |= shortage.of_size
        if self.shortage is NO_REPLICA:
            self.queue.pause(now)

    def _for_head(
        self, head: Ticket, reserved: bool, now: float, among: Among
    ) -> Flight | Shortage:
        # While nobody is being turned away, nobody shall be for the sake of headroom alone.
        spared = head.drops and now > max(self.queue.wanting_until, (head.opened + head.due) / 2)
        head.estimate()
        headroom = 0.0 if reserved or spared else self.headroom(head.priority, now)
        if not isinstance(choice := self.router.choose(head, headroom, now, among), Flight):
            return choice
        if head.too_large:
            self._overtaken = 0
        if choice.forgone and (neighbour := self._neighbour_at_home(head, now, among)):
            return neighbour
        return _CACHED if _worth_a_wait(choice, now) else choice

    def _flight(self, ticket: Ticket, now: float, among: Among = None) -> Flight | None:
        ticket.estimate()
        choice = self.router.choose(ticket, self.headroom(ticket.priority, now), now, among)
        return choice if isinstance(choice, Flight) else None

    def _neighbour_at_home(self, head: Ticket, now: float, among: Among) -> Flight | None:
        """One of the same tenant's next few calls that can start where its prompt is cached."""
        if head.overtaken < NEIGHBOURS * head.cost:
            for ticket in self.queue.behind(head, NEIGHBOURS):
                if (flight := self._flight(ticket, now, among)) and not flight.forgone:
                    head.overtaken += ticket.cost
                    return flight
        return None

    def _overtaker(self, head: Ticket, now: float, among: Among) -> Flight | None:
        """Small calls use the room that a large one cannot, until they add up to half of it."""
        for ticket in self.queue.cheapest() if self._overtaken < head.cost / 2 else ():
            if ticket.cost * SMALL <= head.cost and (flight := self._flight(ticket, now, among)):
                self._overtaken += ticket.cost
                return flight
        return None

    def rank(self, now: float) -> Rank:
        head = self.queue.head(now)
        return _rank(*head, now) if head else NOBODY

    def goes_before(self, ticket: Ticket, url: str, now: float) -> bool:
        """Whether its next call has the better claim to an engine than another pool's ticket."""
        if not (found := self.queue.head(now)) or not self.router.replicas[url].welcomes_pool(now):
            return False
        return (found[0].priority, found[0].number) < (ticket.priority, ticket.number)

    def congested(self) -> bool:
        return bool(self.queue) or self.best_elsewhere != NOBODY

    def seconds_to_drain(self, priority: Priority) -> float:
        """For a class's calls and the orphans, whose clients are expected back."""
        group = self.queue.classes[priority]
        calls = group.calls + self.waiting - len(self.queue)
        return group.seconds_to_serve(calls, calls * group.tokens / (group.calls or 1))

    def cost_per_hour(self) -> float | None:
        each = self.settings.cost_per_hour
        return None if each is None else each * len(self.router.replicas)

    @property
    def _memory(self) -> float:
        return max(30.0, 4 * self.forecast.typical_call)


def _worth_a_wait(flight: Flight, now: float) -> bool:
    """Whether to wait a moment for the replica that has the prompt, rather than compute it."""
    if not flight.forgone or flight.ticket.requeued:
        return False
    ticket, seconds = flight.ticket, flight.forgone / FIRST_GUESS_RATE
    return now - ticket.opened < min(seconds, 2 * HORIZON, (ticket.due - ticket.opened) / 2)


def _rank(ticket: Ticket, reserved: bool, now: float) -> Rank:
    in_slack = ticket.due < now and ticket.last_chance > ticket.wait_until and not ticket.requeued
    return (Priority.HIGH if reserved else ticket.priority, in_slack)
