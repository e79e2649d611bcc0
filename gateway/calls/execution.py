"""One task per call: wait for a turn, run on a replica, and after a failure maybe again.

The task belongs to the call and not to any attempt, so it outlives a client that disconnects.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from gateway.calls import blame
from gateway.calls.blame import Blame, Failure
from gateway.calls.call import Call
from gateway.calls.copier import Copier
from gateway.calls.dispatcher import Dispatcher
from gateway.calls.exchange import Exchange
from gateway.calls.failover import Failover
from gateway.calls.places import Places
from gateway.calls.registry import Registry
from gateway.config.schema import Policy
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.policy.scheduler import Scheduler
from gateway.policy.ticket import Flight, Landing
from gateway.state.interface import Binding, State
from gateway.telemetry.tally import Tally
from gateway.upstream.fleet import Fleet
from gateway.upstream.member import Member

log = logging.getLogger(__name__)


@dataclass
class Executor:
    scheduler: Scheduler
    dispatcher: Dispatcher
    registry: Registry
    fleet: Fleet
    state: State
    failover: Failover
    places: Places
    tally: Tally

    async def run(self, call: Call, policy: Policy) -> None:
        error = None
        try:
            if call.ticket.leases or call.ticket.place:
                await self.places.confirm(call.ticket)
            await self._execute(call, policy)
        except Refused as refused:
            error = refused.refusal
        except Exception:
            log.exception("call %s failed inside the gateway", call.id)
            error = Refusal(Reason.INTERNAL_ERROR)
        finally:
            self.failover.acquit(call)
        self.dispatcher.end(call, error)

    async def _execute(self, call: Call, policy: Policy) -> None:
        ticket, failures = call.ticket, list[Failure]()
        while True:
            flight = call.flight or await self.dispatcher.turn(call)
            if flight.slot and await self.state.confirm([flight.slot]):
                landing = Landing.NEUTRAL  # another gateway took the slot first
                self.dispatcher.land(call, landing)
                if not call.executions:
                    await self.places.wait_after_all(ticket)
                    continue
            else:
                member = self.fleet.member(flight)
                if (failure := await self._fly(call, flight, member, policy)) is None:
                    return
                if not await self.failover.allows(call, member, failure, failures):
                    self._give_up(call, member, failure, failures)
                    return
                landing = failure.landing
                if failure.blame is not Blame.ABSENT:
                    failures.append(failure)
                self.tally.failed_over(ticket, continued=call.output.reply is not None)
            await self._wait_again(call, landing)

    def _give_up(
        self, call: Call, member: Member, failure: Failure, earlier: list[Failure]
    ) -> None:
        if not failure.disguised:
            self.failover.give_up(call, member)
        elif failure.repeats(earlier):
            failure = blame.rejected(failure.cause)
        if failure.reply is not None and call.output.reply is None:
            call.output.begin(failure.reply)
            return
        if failure.reason is Reason.REPLICA_FAILED and not failure.cause:
            failure = next((other for other in earlier if other.cause), failure)
        raise Refused(failure.refusal())

    async def _wait_again(self, call: Call, landing: Landing) -> None:
        """A call's first wait is timed by each of its attempts. A later one is timed here."""
        ticket = call.ticket
        self.scheduler.requeue(ticket, landing, monotonic())
        self.dispatcher.settle()
        while ticket.waiting:
            verdict = self.scheduler.review(ticket, ticket.wait_until, monotonic())
            if isinstance(verdict, Refusal):
                raise Refused(verdict)
            self.dispatcher.settle()
            if ticket.waiting:
                with suppress(TimeoutError):
                    async with asyncio.timeout(verdict - monotonic()):
                        await self.dispatcher.turn(call)

    async def _fly(
        self, call: Call, flight: Flight, member: Member, policy: Policy
    ) -> Failure | None:
        ticket = call.ticket
        if call.waited is None:
            call.waited = flight.sent - ticket.opened
            self.tally.started(flight)
        if ticket.pool != call.request.pool and not call.fell_back:
            call.fell_back = True
            self.tally.fell_back(call)
        call.flown, call.executions, call.reached = flight, call.executions + 1, call.reached + 1
        copier = Copier(call, flight, member, policy, self._before_reply, self._on_output)
        exchange = Exchange(call, flight, member, policy, copier)
        if call.crashes:
            self.failover.suspects.watch(flight, continued=call.output.reply is not None)
        crashed, size = False, call.output.size
        try:
            if (failure := await exchange.run()) is None:
                self._succeed(call, member)
                return None
            if failure.blame is Blame.ABSENT or failure.reason is Reason.CONNECTIONS_FULL:
                call.reached -= 1
            await self.failover.examine(
                call, flight, member, failure, heard=call.output.size > size
            )
            self.failover.record(call, flight, member, failure)
            self.dispatcher.land(call, failure.landing)
            self.dispatcher.settle()
            if failure.broke and not await member.ready():
                crashed, failure.lost, failure.disguised = True, True, False
                self.failover.count_crash(call, flight, member)
        finally:
            self.failover.suspects.release(flight, crashed=crashed)
        return failure

    def _succeed(self, call: Call, member: Member) -> None:
        ticket = call.ticket
        if call.transcript and (usage := call.usage):
            ticket.lengths.learn(ticket.demand, call.transcript.meter.prompt, usage.output)
        self.failover.convict(call, member)
        self.dispatcher.land(call, Landing.DONE)
        self.dispatcher.settle()

    def _on_output(self, call: Call, tokens: int) -> None:
        if tokens and call.flight is not None:
            self.scheduler.output(call.flight, tokens, monotonic())
            if self.scheduler.decisions:
                self.dispatcher.settle()
        if call.output.retained:
            self.registry.measure(call)

    async def _before_reply(self, call: Call) -> None:
        if call.suspected and call.flown:
            self.failover.convict(call, self.fleet.member(call.flown))
        # A response's id is recorded before its client can learn it.
        request, transcript = call.request, call.transcript
        if request.summary.stores_response and transcript and transcript.id and call.flown:
            binding = Binding(call.ticket.pool, call.flown.replica)
            await self.state.bind(request.principal, str(transcript.id), binding)
