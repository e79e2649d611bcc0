"""What a call that is turned away is told: which limit bound, and when to come back."""

import random
from collections.abc import Mapping

from gateway.policy.ledger import Claim, Ledger
from gateway.policy.pool import Pool
from gateway.policy.reasons import Reason, Refusal
from gateway.policy.routing import NO_REPLICA
from gateway.policy.ticket import Ticket

MIN_RETRY_AFTER = 0.5  # the SDKs' own first pause
MAX_RETRY_AFTER = 60.0  # beyond this, some SDKs ignore the header

POOL_REMOVED = Refusal(Reason.UNKNOWN_MODEL, "its pool was removed")


class Refusals:
    def __init__(self, pools: Mapping[str, Pool], ledger: Ledger, rng: random.Random) -> None:
        self._pools = pools
        self._ledger = ledger
        self._rng = rng

    def stranded(self, ticket: Ticket) -> Refusal | None:
        """For a call that would wait in vain, since its replica is drained or has left."""
        if not self._pools[ticket.pool].router.stranded(ticket):
            return None
        if ticket.requeued:
            return Refusal(Reason.REPLICA_FAILED, "no other replica can take the call over")
        return Refusal(Reason.UNKNOWN_RESPONSE, "its replica is out of service")

    def too_long(self, ticket: Ticket) -> Refusal:
        """For an attempt whose time in the queue is up."""
        pool = self._pools[ticket.pool]
        if not pool.router.usable():
            return self.because(ticket, Reason.NO_REPLICA, str(NO_REPLICA))
        reason = Reason.DEADLINE if ticket.drops else Reason.MAX_WAIT
        own = ticket.held_by if ticket.pinned or ticket.avoid else None
        return self.because(ticket, reason, str(own or pool.shortage))

    def beyond(self, ticket: Ticket, bound: Claim, now: float) -> Refusal:
        """For a configured limit that binds."""
        seconds = None
        if bound.reason in (Reason.REQUESTS_PER_MINUTE, Reason.TOKENS_PER_MINUTE):
            seconds = self._ledger.frees_in(bound, now)
        elif bound.reason is Reason.TENANT_CONCURRENCY:
            seconds = self._pools[ticket.pool].forecast.typical_call / bound.limit
        return self.because(ticket, bound.reason, f"{bound.setting}={bound.limit:.0f}", seconds)

    def because(
        self, ticket: Ticket, reason: Reason, detail: str, seconds: float | None = None
    ) -> Refusal:
        """The pause is as long as the queue takes to drain, unless `seconds` says otherwise.

        Jitter only lengthens it, so that a client which heeds it is never too early.
        """
        if seconds is None:
            seconds = self._pools[ticket.pool].seconds_to_drain(ticket.priority)
        seconds = max(seconds, MIN_RETRY_AFTER)
        pause = min(seconds + min(seconds / 2, 5.0) * self._rng.random(), MAX_RETRY_AFTER)
        return Refusal(reason, detail, pause)
