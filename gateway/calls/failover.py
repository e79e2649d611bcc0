"""What follows a failed execution: what it costs its replica, and whether its call runs again."""

import logging
from dataclasses import dataclass, field
from time import monotonic

from gateway.calls.blame import Blame, Failure
from gateway.calls.call import Call
from gateway.calls.gossip import Gossip
from gateway.calls.suspects import CONDEMNED, Suspects
from gateway.policy.history import Miss
from gateway.policy.ledger import Ledger
from gateway.policy.reasons import Reason, Refused
from gateway.policy.ticket import Flight
from gateway.state.interface import State
from gateway.upstream.fleet import Fleet
from gateway.upstream.member import Member
from gateway.wire.continuation import can_continue

log = logging.getLogger(__name__)

SERVING = 5.0  # seconds since its last output within which a replica is known to work


@dataclass
class Failover:
    ledger: Ledger
    fleet: Fleet
    state: State
    gossip: Gossip
    suspects: Suspects = field(default_factory=Suspects)

    async def examine(
        self, call: Call, flight: Flight, member: Member, failure: Failure, *, heard: bool
    ) -> None:
        """Revise a verdict by what else is known of the replica. If `heard`, it gave output."""
        if failure.blame is Blame.BUSY and not await member.ready():  # it is starting or stopping
            failure.blame = Blame.UNPROVEN if heard else Blame.ABSENT
        elif failure.broke and not heard and member.replica.health.down_since(flight.sent):
            failure.blame = Blame.ABSENT  # it was dying before it got this call
        elif failure.unauthorized and await member.refuses_key():
            failure.blame = Blame.REPLICA
        not_found = failure.reply is not None and failure.reply.status == 404
        if not_found and self.fleet.lacks_model(member, call.request.summary.model or ""):
            failure.blame = Blame.UNPROVEN

    def record(self, call: Call, flight: Flight, member: Member, failure: Failure) -> None:
        """Hold a failure against its replica, as far as the verdict allows."""
        replica, settings, now = member.replica, member.pool.settings, monotonic()
        if failure.blame not in (Blame.GATEWAY, Blame.ABSENT):
            replica.health.errors.append(now)
        callers_key = call.request.credentials and not settings.api_key
        if failure.blame is Blame.BUSY or (failure.blame is Blame.QUOTA and not callers_key):
            replica.paused_until = max(replica.paused_until, now + failure.pause)
        elif failure.blame in (Blame.UNPROVEN, Blame.DENIED):
            health = replica.access if failure.blame is Blame.DENIED else replica.health
            health.suspect(call.ticket, flight.sent, now)
            if health not in call.suspected:
                call.suspected += (health,)
        elif failure.unauthorized:
            replica.access.failed(flight.sent, now, settings.health.failures)
        if failure.unauthorized or failure.blame is Blame.DENIED:
            log.warning("%s: %s", replica.url, failure.detail)

    def convict(self, call: Call, member: Member) -> None:
        """A call has succeeded on `member`, so its earlier failures were not its own fault."""
        for health in call.suspected:
            if health not in (member.replica.health, member.replica.access):
                health.convict(call.ticket, monotonic(), member.pool.settings.health.failures)

    def give_up(self, call: Call, member: Member) -> None:
        """If no second opinion could be had, a replica is convicted unless it serves others."""
        health, now = member.replica.health, monotonic()
        retries, router = call.ticket.account.settings.retries, member.pool.router
        comparable = retries.failovers and retries.budget and router.has_untried(call.ticket)
        if call.suspected == (health,) and not comparable and now - health.alive_at > SERVING:
            health.convict(call.ticket, now, member.pool.settings.health.failures)

    def acquit(self, call: Call) -> None:
        """A call has ended, and can prove nothing more."""
        for health in call.suspected:
            health.suspicions.pop(call.ticket, None)
        call.suspected = ()

    def count_crash(self, call: Call, flight: Flight, member: Member) -> None:
        """A replica has died under a call. Raises if the request is taken to be the cause."""
        guilty = call.crashes and self.suspects.to_blame(flight, member.pool.router)
        call.crashes = CONDEMNED if guilty else call.crashes + 1
        miss = Miss(call.attempts, monotonic(), None, call.crashes)
        self.gossip.missed(call.request.caller.fingerprint, miss)
        if call.crashes >= CONDEMNED:
            raise Refused.because(Reason.POISON)

    async def allows(
        self, call: Call, member: Member, failure: Failure, earlier: list[Failure]
    ) -> bool:
        """Whether a call that replicas have taken and failed `earlier` may run once more."""
        ticket = call.ticket
        if member.replica.url not in ticket.avoid:
            ticket.avoid += (member.replica.url,)
        if failure.final:
            return False
        if failure.blame is Blame.ABSENT:
            return True  # nothing ran, so nothing is repeated
        if call.output.reply is not None and not self._pin_to_continue(call, member):
            return False
        if len(earlier) >= ticket.account.settings.retries.failovers:
            return False
        if failure.repeats(earlier):
            return False
        if failure.lost:
            return True
        alike = len(call.suspected) > 1 and call.output.reply is None
        futile_again = alike or failure.pause or failure.blame in (Blame.DENIED, Blame.REPLICA)
        if futile_again and not member.pool.router.has_untried(ticket):
            return False
        return await self._spend_budget(call)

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
