"""One task per call: wait for a turn, run on a replica, and after a failure maybe again.

The task belongs to the call and not to any attempt, so it outlives a client that disconnects.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from gateway.calls.call import Call
from gateway.calls.dispatcher import Dispatcher
from gateway.calls.exchange import Exchange
from gateway.calls.failover import Failover
from gateway.calls.failure import Failure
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
        self.dispatcher.end(call, error)

    async def _execute(self, call: Call, policy: Policy) -> None:
        ticket, failures = call.ticket, 0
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
                    if failure.reply is None or call.output.reply is not None:
                        raise Refused.because(failure.reason, failure.detail)
                    call.output.begin(failure.reply)
                    return
                landing = failure.landing
                failures += landing.ran
                self.tally.failed_over(ticket, continued=call.output.reply is not None)
            await self._wait_again(call, landing)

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
        call.flown, call.executions = flight, call.executions + 1
        exchange = Exchange(call, flight, member, policy, self._bind, self._on_output)
        if call.crashes:
            self.failover.suspects.watch(flight, continued=call.output.reply is not None)
        crashed, size = False, call.output.size
        try:
            failure = await exchange.run()
            if failure and failure.landing is Landing.BUSY and not await member.ready():
                # It is starting or stopping, not busy.
                failure.landing = Landing.FAILED if call.output.size > size else Landing.UNREACHABLE
            self._land(call, failure)
            if failure and failure.broke and not await member.ready():
                crashed = failure.crashed = True
                self.failover.count_crash(call, flight, member)
        finally:
            self.failover.suspects.release(flight, crashed=crashed)
        return failure

    def _land(self, call: Call, failure: Failure | None) -> None:
        ticket = call.ticket
        if failure is None and (transcript := call.transcript):
            lengths = ticket.account.lengths[ticket.pool]
            lengths.learn(ticket.demand, transcript.prompt_tokens, call.output_tokens)
        self.dispatcher.land(call, failure.landing if failure else Landing.DONE)
        self.dispatcher.settle()

    def _on_output(self, call: Call, tokens: int) -> None:
        if tokens and call.flight is not None:
            self.scheduler.output(call.flight, tokens, monotonic())
            if self.scheduler.decisions:
                self.dispatcher.settle()
        if call.output.retained:
            self.registry.measure(call)

    async def _bind(self, call: Call) -> None:
        """A response's id is recorded before its client can learn it."""
        request, transcript = call.request, call.transcript
        if request.summary.stores_response and transcript and transcript.id and call.flown:
            binding = Binding(call.ticket.pool, call.flown.replica)
            await self.state.bind(request.principal, str(transcript.id), binding)
