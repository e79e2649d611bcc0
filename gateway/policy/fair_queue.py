"""The order in which a pool's waiting calls are served.

Strict priority between classes. Within a class, start-time fair queueing in tokens (Goyal, Vin and
Cheng, 1996): a tenant that was idle rejoins at the class's current time, so it banks nothing.
Within a tenant, earliest deadline first, where the deadline of a call that can no longer be on time
is its client's last attempt. A tenant with a reserve goes first whenever it has fallen below it.

Orphans are not in here: they block nobody. Every operation is O(log n).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from gateway.policy.account import Account, Priority
from gateway.policy.averages import Rate
from gateway.policy.by_size import BySize
from gateway.policy.ticket import Ticket

CREDIT = 16  # calls' worth of its share that a tenant can be owed
WANTING = 10.0  # seconds after a call of its was turned away for which a tenant is not idle
FADE = 30.0  # seconds without waiters, over which a drain rate stops being evidence

type Entry = tuple[float, int, Ticket]


@dataclass(eq=False)
class Lane:
    """One tenant's calls of one class."""

    account: Account
    number: int
    by_deadline: SortedList[Entry] = field(default_factory=SortedList)
    by_cost: BySize = field(default_factory=BySize)
    tokens: int = 0
    weight: float = 1.0
    start: float = 0.0
    """Its next call's start, in its class's virtual time."""
    wanting_until: float = 0.0
    reserved_at: float = 0.0
    """The pool's total of served tokens at which its reserve is next due."""


class Class:
    def __init__(self) -> None:
        self.lanes: dict[Account, Lane] = {}
        self.turns: SortedList[tuple[float, int, Lane]] = SortedList()
        self.time = 0.0
        self.calls = 0
        self.tokens = 0
        self.weight = 0.0
        self.drained = 0
        self._call_rate = Rate()
        self._token_rate = Rate()
        self._busy = 0.0  # seconds with waiters since the last one was served
        self._seen = 0.0

    def observe(self, now: float, *, serving: bool = True) -> None:
        elapsed, self._seen = max(now - self._seen, 0.0), now
        if not self.calls:
            keep = math.exp(-elapsed / FADE)
            self._busy *= keep
            self._call_rate.fade(keep)
            self._token_rate.fade(keep)
        elif serving:
            self._busy += elapsed

    def served(self, ticket: Ticket) -> None:
        if self._busy or self.calls:
            self._call_rate.add(1, self._busy)
            self._token_rate.add(ticket.cost, self._busy)
            self._busy = 0.0
            self.drained += 1

    def seconds_to_serve(self, calls: float, tokens: float) -> float:
        """At the measured drain rate. It errs on the short side, since it is grounds to refuse."""
        if calls <= 0 or tokens <= 0:
            return 0.0
        seconds = self._call_rate.seconds + self._busy
        by_calls = calls / (self._call_rate.amount + 1)
        return seconds * min(by_calls, tokens / (self._token_rate.amount + tokens / calls))


class FairQueue:
    def __init__(self) -> None:
        self.classes = [Class() for _ in Priority]
        self.wanting_until = 0.0
        self._deadlines: dict[Ticket, float] = {}
        self._reserves: SortedList[tuple[float, int, Lane]] = SortedList()
        self._served = 0

    def __len__(self) -> int:
        return len(self._deadlines)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._deadlines

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._deadlines)

    def push(self, ticket: Ticket, now: float) -> None:
        group, lane = self._lane(ticket)
        group.observe(now)
        if not lane.by_deadline:
            lane.weight = ticket.account.settings.weight
            # A tenant whose calls are being turned away is not idle, although its lane is empty.
            owed = CREDIT * ticket.cost / lane.weight if now < lane.wanting_until else 0.0
            lane.start = max(lane.start, group.time - owed)
            lane.reserved_at = max(lane.reserved_at, self._served)
            self._activate(group, lane)
        deadline = ticket.due if ticket.due >= now else ticket.last_chance
        self._deadlines[ticket] = deadline = ticket.opened if ticket.requeued else deadline
        lane.by_deadline.add((deadline, ticket.number, ticket))
        lane.by_cost.add(ticket)
        lane.tokens += ticket.cost
        group.tokens += ticket.cost
        group.calls += 1

    def remove(self, ticket: Ticket, now: float, *, denied: bool = False) -> None:
        group, lane = self._lane(ticket)
        if denied:
            self.wanting_until = lane.wanting_until = now + WANTING
        group.observe(now)
        lane.by_deadline.remove((self._deadlines.pop(ticket), ticket.number, ticket))
        lane.by_cost.remove(ticket)
        lane.tokens -= ticket.cost
        group.tokens -= ticket.cost
        group.calls -= 1
        if not lane.by_deadline:
            self._deactivate(group, lane)

    def head(self, now: float) -> tuple[Ticket, bool] | None:
        """The next call to serve, and whether it is there by its tenant's reserve."""
        reserved = bool(self._reserves) and self._reserves[0][0] <= self._served
        turns = (
            self._reserves if reserved else next((c.turns for c in self.classes if c.calls), None)
        )
        if turns is None:
            return None
        lane = turns[0][2]
        while True:
            deadline, _, ticket = lane.by_deadline[0]
            if deadline >= now or deadline >= ticket.last_chance or ticket.requeued:
                return ticket, reserved
            lane.by_deadline.pop(0)
            lane.by_deadline.add((ticket.last_chance, ticket.number, ticket))
            self._deadlines[ticket] = ticket.last_chance

    def cheapest(self) -> Iterator[Ticket]:
        """In each class, the smallest call of the two tenants whose turn is next."""
        for group in self.classes:
            for _, _, lane in group.turns[:2]:
                yield lane.by_cost.cheapest()

    def behind(self, head: Ticket, count: int) -> list[Ticket]:
        return [entry[2] for entry in self._lane(head)[1].by_deadline[1 : count + 1]]

    def serve(self, ticket: Ticket, now: float) -> None:
        """Take a call out to start it, and charge its tenant the estimate."""
        group = self.classes[ticket.priority]
        group.time = max(group.time, group.turns[0][0])
        self.remove(ticket, now)
        group.served(ticket)
        self.charge(ticket, tokens := ticket.prompt + ticket.output + 1)
        self._served += tokens

    def charge(self, ticket: Ticket, tokens: int) -> None:
        """Add to what a call has cost. A refund is negative."""
        group, lane = self._lane(ticket)
        if lane.by_deadline:
            self._deactivate(group, lane)
        ticket.charged += tokens
        lane.start += tokens / lane.weight
        if reserve := ticket.account.settings.reserve:
            # What it was served beyond its reserve, while others were idle, is not held against it.
            ahead = self._served + CREDIT * ticket.cost / reserve
            lane.reserved_at = min(lane.reserved_at + tokens / reserve, ahead)
        if lane.by_deadline:
            self._activate(group, lane)

    def wait(self, ticket: Ticket, deadline: float) -> float:
        """Seconds to serve its tenant's other calls up to a deadline, given its fair share."""
        group, lane = self._lane(ticket)
        ahead = lane.by_deadline.bisect_left((deadline, math.inf))  # type: ignore[arg-type]
        share = ahead / len(lane.by_deadline) * group.weight / lane.weight
        calls = min(group.calls, len(lane.by_deadline) * share) - 1
        return group.seconds_to_serve(calls, min(group.tokens, lane.tokens * share) - ticket.cost)

    def last_of(self, ticket: Ticket) -> Ticket:
        return self._lane(ticket)[1].by_deadline[-1][2]

    def pause(self, now: float) -> None:
        """Time in which no replica was usable says nothing about the drain rate."""
        for group in self.classes:
            group.observe(now, serving=False)

    def reweigh(self) -> None:
        """Take on new weights and reserves, for tenants that have calls waiting."""
        for group in self.classes:
            for _, _, lane in list(group.turns):
                self._deactivate(group, lane)
                lane.weight = lane.account.settings.weight
                lane.reserved_at = max(lane.reserved_at, self._served)
                self._activate(group, lane)

    def forget(self, account: Account) -> None:
        for group in self.classes:
            if (lane := group.lanes.get(account)) and not lane.by_deadline:
                del group.lanes[account]

    def _lane(self, ticket: Ticket) -> tuple[Class, Lane]:
        group = self.classes[ticket.priority]
        if (lane := group.lanes.get(ticket.account)) is None:
            lane = group.lanes[ticket.account] = Lane(ticket.account, ticket.number)
        return group, lane

    def _activate(self, group: Class, lane: Lane) -> None:
        group.turns.add((lane.start, lane.number, lane))
        group.weight += lane.weight
        if lane.account.settings.reserve:
            self._reserves.add((lane.reserved_at, lane.number, lane))

    def _deactivate(self, group: Class, lane: Lane) -> None:
        group.turns.remove((lane.start, lane.number, lane))
        group.weight = group.weight - lane.weight if group.turns else 0.0
        self._reserves.discard((lane.reserved_at, lane.number, lane))
