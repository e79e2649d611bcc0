"""Every configured limit is a counter in this ledger, and everything counted is a lease.

A lease is released at most once. One with a lifetime (a quota, a budget) also lapses by itself,
which makes its counter a sliding window. With several gateways each keeps its own ledger: the
shared state tells it what is held `elsewhere`, and confirms each lease against the fleet's total.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.policy.reasons import Reason


class Counter(NamedTuple):
    name: str
    lifetime: int = 0
    """Seconds after which its leases lapse. With 0 they last until they are released."""


class Claim(NamedTuple):
    counter: Counter
    amount: int
    limit: float = math.inf
    reason: Reason = Reason.QUEUE_FULL
    setting: str = ""


@dataclass(slots=True)
class _Second:
    """What was taken within one second, and lapses together."""

    lapses: int
    amounts: dict[Counter, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Lease:
    claim: Claim
    amount: int
    second: _Second | None
    confirmed: bool


class Ledger:
    def __init__(self, *, shared: bool = False) -> None:
        self._shared = shared
        self.held: dict[Counter, int] = {}
        self.elsewhere: dict[Counter, int] = {}
        self.share = 1.0
        """The part of each limit that this gateway may use while it cannot ask the others."""
        self.changed: set[Counter] = set()
        self.freed = False
        """Set when room under a limit is given back, which other gateways may be waiting for."""
        self._unconfirmed: dict[Counter, int] = {}
        self._windows: defaultdict[int, deque[_Second]] = defaultdict(deque)

    def total(self, counter: Counter) -> int:
        return self.held.get(counter, 0) + self.elsewhere.get(counter, 0)

    def allowance(self, limit: float) -> float:
        """This gateway's part of a limit: rounded down, but not to nothing."""
        if self.share == 1 or limit == math.inf:
            return limit
        return max(math.floor(limit * self.share + 1e-9), min(limit, 1))

    def exceeded(self, claims: list[Claim]) -> Claim | None:
        """The first claim that does not fit even if no other gateway holds anything."""
        for claim in claims:
            if self.held.get(claim.counter, 0) + claim.amount > self.allowance(claim.limit):
                return claim
        return None

    def count(self, counter: Counter, amount: int, now: float) -> _Second | None:
        """Add an amount that is never given back, and that only a lifetime takes away."""
        second = None
        if counter.lifetime:
            window, lapses = self._windows[counter.lifetime], math.ceil(now) + counter.lifetime
            if not window or window[-1].lapses < lapses:
                window.append(_Second(lapses))
            second = window[-1]
            second.amounts[counter] = second.amounts.get(counter, 0) + amount
        self._add(counter, amount)
        return second

    def take(self, claim: Claim, now: float) -> Lease:
        second = self.count(claim.counter, claim.amount, now)
        lease = Lease(claim, claim.amount, second, not self._shared or claim.limit == math.inf)
        self._await_confirmation(lease, claim.amount)
        return lease

    def confirm(self, lease: Lease) -> None:
        if not lease.confirmed:
            self._await_confirmation(lease, -lease.amount)
            self.changed.add(lease.claim.counter)
            lease.confirmed = True

    def confirmed(self, counter: Counter) -> int:
        """What this gateway holds with the fleet's agreement."""
        return max(self.held.get(counter, 0) - self._unconfirmed.get(counter, 0), 0)

    def release(self, lease: Lease, keep: int = 0) -> None:
        """Give back all of a lease, or all but `keep`."""
        counter, amount = lease.claim.counter, lease.amount - keep
        if amount <= 0:
            return
        lease.amount = keep
        self._await_confirmation(lease, -amount)
        if lease.second is not None:
            if counter not in lease.second.amounts:
                return
            lease.second.amounts[counter] -= amount
        self._add(counter, -amount)
        self.freed = self._shared

    def lapse(self, now: float) -> None:
        for window in self._windows.values():
            while window and window[0].lapses <= now:
                amounts = window.popleft().amounts
                for counter, amount in amounts.items():
                    self._add(counter, -amount)
                amounts.clear()

    def frees_in(self, claim: Claim, now: float) -> float:
        """Seconds until enough has lapsed for a claim on a sliding window to fit."""
        excess = self.total(claim.counter) + claim.amount - self.allowance(claim.limit)
        for second in self._windows.get(claim.counter.lifetime, ()):
            excess -= second.amounts.get(claim.counter, 0)
            if excess <= 0:
                return second.lapses - now
        return claim.counter.lifetime

    def _add(self, counter: Counter, amount: int) -> None:
        _add_to(self.held, counter, amount)
        if self._shared:
            self.changed.add(counter)

    def _await_confirmation(self, lease: Lease, amount: int) -> None:
        if not lease.confirmed:
            _add_to(self._unconfirmed, lease.claim.counter, amount)


def _add_to(totals: dict[Counter, int], counter: Counter, amount: int) -> None:
    if total := totals.get(counter, 0) + amount:
        totals[counter] = total
    else:
        totals.pop(counter, None)
