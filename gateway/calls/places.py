"""Having the fleet agree to what a call has taken, and displacing a waiter on another gateway."""

import asyncio
import contextlib
import itertools
from time import monotonic

from gateway.calls.dispatcher import Dispatcher
from gateway.calls.gossip import Gossip
from gateway.policy.door import BYTES, PLACES
from gateway.policy.ledger import Claim, Lease
from gateway.policy.reasons import Reason, Refused
from gateway.policy.ticket import Ticket
from gateway.state.interface import State
from gateway.state.messages import Displace, Displaced

ANSWER_WITHIN = 0.2


class Places:
    def __init__(self, dispatcher: Dispatcher, state: State, gossip: Gossip) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._state = state
        self._gossip = gossip
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[bool]] = {}
        state.handlers[Displace] = self._give_way
        state.handlers[Displaced] = self._answered

    async def confirm(self, ticket: Ticket) -> None:
        """Raises if the fleet as a whole has no room for a ticket that this gateway let in."""
        scheduler = self._scheduler
        while lease := await self._state.confirm(ticket.leases + ticket.place):
            if not lease.amount:
                continue  # it has started meanwhile, and needs no place
            victim = scheduler.door.victim(ticket, lease.claim)
            if await self._displace_elsewhere(ticket, lease, victim):
                scheduler.ledger.confirm(lease)
            elif victim is not None and victim is not ticket:
                if victim.waiting:
                    scheduler.displace(victim, monotonic())
                    self._dispatcher.settle()
            elif lease.amount:
                if not (ticket.waiting and scheduler.fall_back(ticket, monotonic())):
                    raise Refused(scheduler.beyond(ticket, lease.claim, monotonic()))
                self._dispatcher.settle()

    async def _displace_elsewhere(
        self, ticket: Ticket, lease: Lease, victim: Ticket | None
    ) -> bool:
        room = self._scheduler.door.room
        if lease.claim.reason is not Reason.QUEUE_FULL:
            return False
        # Across gateways only class and orphanhood are compared: shares are counted per gateway.
        standing = room.standing(ticket)._replace(crowding=float("inf"))
        if victim is not None and (worst := room.worst()):
            standing = max(standing, worst[0]._replace(crowding=float("inf")))
        size = lease.amount if lease.claim.counter == BYTES else 0
        for peer in self._gossip.worse_than(standing):
            question = next(self._numbers)
            answer = self._questions[question] = asyncio.Future[bool]()
            self._state.send(peer, Displace(self._state.name, question, standing, size))
            try:
                with contextlib.suppress(TimeoutError):
                    return await asyncio.wait_for(answer, ANSWER_WITHIN)
            finally:
                del self._questions[question]
        return False

    def _give_way(self, message: Displace) -> None:
        scheduler, now, places, size = self._scheduler, monotonic(), 0, 0
        while not places or size < message.size:
            worst = scheduler.door.room.worst()
            if worst is None or worst[0] <= message.standing:
                break
            places, size = places + 1, size + worst[1].size
            scheduler.displace(worst[1], now)
        done = places > 0 and size >= message.size
        if done:  # held a little longer, so that nobody else takes the room before the asker does
            for claim in (Claim(PLACES, 1), Claim(BYTES, message.size)):
                lease = scheduler.ledger.take(claim, now)
                asyncio.get_running_loop().call_later(ANSWER_WITHIN / 4, self._release, lease)
        self._dispatcher.settle()
        self._state.send(message.sender, Displaced(self._state.name, message.question, done))

    def _release(self, lease: Lease) -> None:
        self._scheduler.ledger.release(lease)
        self._dispatcher.settle()

    def _answered(self, message: Displaced) -> None:
        if (answer := self._questions.get(message.question)) and not answer.done():
            answer.set_result(message.done)
