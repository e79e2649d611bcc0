"""The configured limits: what a call takes when it opens and when it has to wait.

All limits are taken together or not at all, and a call that reached no engine gets everything back.
"""

from collections.abc import Callable

from gateway.config.schema import Queue
from gateway.policy.ledger import Claim, Counter, Lease, Ledger
from gateway.policy.reasons import Reason
from gateway.policy.ticket import Ticket
from gateway.policy.waiting_room import WaitingRoom

PLACES = Counter("queue:requests")
BYTES = Counter("queue:bytes")


class Door:
    def __init__(self, ledger: Ledger, displace: Callable[[Ticket, float], None]) -> None:
        self.room = WaitingRoom()
        self._queue = Queue()
        self._ledger = ledger
        self._displace = displace

    def configure(self, queue: Queue) -> None:
        self._queue, self.room.places = queue, queue.max_requests
        self.room.rerank()

    def open(self, ticket: Ticket, now: float, *, budgeted: bool) -> Claim | None:
        """Take from the tenant's limits, or name the one that binds."""
        claims = ticket.account.call_claims(ticket.cost)
        if budgeted:
            claims.append(ticket.account.retry_claim(self._ledger, ours=False))
        return self._take(ticket, claims, ticket.leases, now) if claims else None

    def seat(self, ticket: Ticket, now: float) -> Claim | None:
        """Take a place in the queue, if need be somebody else's, or name the limit that binds."""
        queue = self._queue
        claims = [
            *ticket.account.waiting_claims(),
            Claim(PLACES, 1, queue.max_requests, Reason.QUEUE_FULL, "queue.max_requests"),
            Claim(BYTES, ticket.size, queue.max_bytes, Reason.QUEUE_FULL, "queue.max_bytes"),
        ]
        if bound := self._take(ticket, claims, ticket.place, now):
            return bound
        self.room.add(ticket)
        return None

    def unseat(self, ticket: Ticket) -> None:
        self.room.discard(ticket)
        for lease in ticket.place:
            self._ledger.release(lease)
        ticket.place = []

    def close(self, ticket: Ticket, used: int | None, now: float) -> None:
        """Return a call's leases. One that was sent keeps its quotas, at the tokens `used`."""
        for lease in ticket.leases:
            if used is None or not lease.claim.counter.lifetime:
                self._ledger.release(lease)
            elif lease.claim.counter == ticket.account.tokens:
                if used > lease.amount:
                    self._ledger.count(lease.claim.counter, used - lease.amount, now)
                self._ledger.release(lease, keep=used)
        ticket.leases = []

    def victim(self, ticket: Ticket, bound: Claim) -> Ticket | None:
        """Who would give way to a ticket. A tenant's own orphans do not use up its limits."""
        if bound.reason is Reason.QUEUE_FULL:
            return self.room.victim(ticket) if bound.amount <= bound.limit else None
        if bound.reason in (Reason.TENANT_CONCURRENCY, Reason.TENANT_QUEUED):
            return self.room.orphan_of(ticket.account)
        return None

    def _take(
        self, ticket: Ticket, claims: list[Claim], leases: list[Lease], now: float
    ) -> Claim | None:
        """Add a lease for every claim, displacing whom that needs, or for none."""
        while bound := self._ledger.exceeded(claims):
            if (victim := self.victim(ticket, bound)) is None:
                return bound
            self._displace(victim, now)
        leases += [self._ledger.take(claim, now) for claim in claims]
        return None
