"""What follows a failed execution: whether its call runs again, and where it may."""

from dataclasses import dataclass, field
from time import monotonic

from gateway.calls.call import Call
from gateway.calls.failure import Failure
from gateway.calls.gossip import Gossip
from gateway.calls.suspects import CONDEMNED, Suspects
from gateway.policy.history import Miss
from gateway.policy.ledger import Ledger
from gateway.policy.reasons import Reason, Refused
from gateway.policy.ticket import Flight, Landing
from gateway.state.interface import State
from gateway.upstream.fleet import Fleet
from gateway.upstream.member import Member
from gateway.wire.continuation import can_continue


@dataclass
class Failover:
    ledger: Ledger
    fleet: Fleet
    state: State
    gossip: Gossip
    suspects: Suspects = field(default_factory=Suspects)

    def count_crash(self, call: Call, flight: Flight, member: Member) -> None:
        """A replica has died under a call. Raises if the request is taken to be the cause."""
        guilty = call.crashes and self.suspects.to_blame(flight, member.pool.router)
        call.crashes = CONDEMNED if guilty else call.crashes + 1
        miss = Miss(call.attempts, monotonic(), None, call.crashes)
        self.gossip.missed(call.request.caller.fingerprint, miss)
        if call.crashes >= CONDEMNED:
            raise Refused.because(Reason.POISON)

    async def allows(self, call: Call, member: Member, failure: Failure, earlier: int) -> bool:
        """Whether a call that has had so many `earlier` failures may run once more."""
        ticket = call.ticket
        if member.replica.url not in ticket.avoid:
            ticket.avoid += (member.replica.url,)
        if failure.final:
            return False
        if failure.landing is Landing.UNREACHABLE:
            return True  # nothing ran, so nothing is repeated
        if call.output.reply is not None and not self._pin_to_continue(call, member):
            return False
        if earlier >= ticket.account.settings.retries.failovers:
            return False
        if failure.asks_to_wait and not member.pool.router.has_untried(ticket):
            return False
        # Work that went down with its replica adds no load when it is run again.
        hung = failure.reason is Reason.REPLICA_TIMEOUT and member.hung
        return failure.crashed or hung or await self._spend_budget(call)

    def _pin_to_continue(self, call: Call, member: Member) -> bool:
        request, transcript = call.request, call.transcript
        if not (transcript and transcript.text and can_continue(request.api, request.body)):
            return False
        call.ticket.pinned, call.model = self.fleet.twins(member), member.model
        return bool(call.ticket.pinned)

    async def _spend_budget(self, call: Call) -> bool:
        claim = call.ticket.account.retry_claim(self.ledger, ours=True)
        if self.ledger.exceeded([claim]):
            return False
        lease = self.ledger.take(claim, monotonic())
        if rejected := await self.state.confirm([lease]):
            self.ledger.release(lease)
        return not rejected
