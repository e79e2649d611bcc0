"""Having the fleet agree to what a call has taken, and displacing a waiter on another gateway.

A place changes hands without ever being free, so that nobody else can take it on the way: the giver
counts it as its own until the asker does.
"""

import asyncio
import contextlib
import itertools
import math
from time import monotonic

from gateway.calls.dispatcher import Dispatcher
from gateway.calls.gossip import Gossip
from gateway.policy.door import BYTES, PLACES
from gateway.policy.ledger import Claim, Lease
from gateway.policy.reasons import Reason, Refused
from gateway.policy.ticket import Ticket
from gateway.state.interface import State
from gateway.state.messages import Displace, Displaced, Seated, Waiter

ANSWER_WITHIN = 2.0  # for a gateway that is alive, but busy


class Places:
    def __init__(self, dispatcher: Dispatcher, state: State, gossip: Gossip) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._state = state
        self._gossip = gossip
        self._numbers = itertools.count()
        self._questions: dict[int, tuple[str, asyncio.Future[bool]]] = {}
        self._held: dict[tuple[str, int], Lease] = {}
        state.on_change.append(self._peers_changed)
        state.handlers |= {
            Displace: self._give_way,
            Displaced: self._answered,
            Seated: lambda message: self._let_go(message.sender, message.question),
        }

    async def confirm(self, ticket: Ticket) -> None:
        """Raises if the fleet as a whole has no room for a ticket that this gateway let in."""
        scheduler = self._scheduler
        while lease := await self._state.confirm(ticket.leases + ticket.place):
            if not lease.amount:
                continue  # it has started meanwhile, and needs no place
            victim = scheduler.door.victim(ticket, lease.claim)
            if await self._displace_elsewhere(ticket, lease, victim) or not lease.amount:
                continue
            if victim is not None and victim is not ticket:
                if victim.waiting:
                    scheduler.displace(victim, monotonic())
                    self._dispatcher.settle()
            elif ticket.waiting and scheduler.fall_back(ticket, monotonic()):
                self._dispatcher.settle()
            else:
                raise Refused(scheduler.refusals.beyond(ticket, lease.claim, monotonic()))

    async def wait_after_all(self, ticket: Ticket) -> None:
        """A call that has lost its slot to another gateway needs a place like any other."""
        refusal = self._scheduler.turn_back(ticket, monotonic())
        self._dispatcher.settle()
        if refusal:
            raise Refused(refusal)
        await self.confirm(ticket)

    async def _displace_elsewhere(
        self, ticket: Ticket, lease: Lease, victim: Ticket | None
    ) -> bool:
        room = self._scheduler.door.room
        if lease.claim.reason is not Reason.QUEUE_FULL:
            return False
        standing = room.standing(ticket)
        if victim is not None and (worst := room.worst()):  # only a worse kind is worth asking for
            standing = worst[0]._replace(crowding=math.inf)
        asker = Waiter(standing, ticket.account.name)
        size = lease.amount if lease.claim.counter == BYTES else 0
        for waiter, peer in self._gossip.worst_waiters():
            if _gives_way(waiter, asker) and await self._ask(peer, asker, size, lease):
                return True
        return False

    async def _ask(self, peer: str, asker: Waiter, size: int, lease: Lease) -> bool:
        state, question, answer = self._state, next(self._numbers), asyncio.Future[bool]()
        self._questions[question] = (peer, answer)
        try:
            with contextlib.suppress(TimeoutError):
                asked = await state.deliver(peer, Displace(state.name, question, asker, size))
                if asked and await asyncio.wait_for(answer, ANSWER_WITHIN):
                    self._scheduler.ledger.confirm(lease)
                    state.flush()
            return lease.confirmed
        finally:
            del self._questions[question]
            state.send(peer, Seated(state.name, question))

    def _give_way(self, message: Displace) -> None:
        scheduler, now, size, done = self._scheduler, monotonic(), 0, False
        while not done and (worst := scheduler.door.room.worst()):
            standing, victim = worst
            if not _gives_way(Waiter(standing, victim.account.name), message.asker):
                break
            if all(lease.confirmed for lease in victim.place):  # or it has no place to give
                size += victim.size
                done = size >= message.size
            scheduler.displace(victim, now)
        if done:
            claim = Claim(BYTES, message.size) if message.size else Claim(PLACES, 1)
            self._held[message.sender, message.question] = scheduler.ledger.take(claim, now)
            loop = asyncio.get_running_loop()
            loop.call_later(2 * ANSWER_WITHIN, self._let_go, message.sender, message.question)
        self._dispatcher.settle()
        self._state.send(message.sender, Displaced(self._state.name, message.question, done))

    def _let_go(self, asker: str, question: int) -> None:
        if lease := self._held.pop((asker, question), None):
            self._scheduler.ledger.release(lease)
            self._dispatcher.settle()

    def _answered(self, message: Displaced) -> None:
        if (asked := self._questions.get(message.question)) and not asked[1].done():
            asked[1].set_result(message.done)

    def _peers_changed(self) -> None:
        for peer, answer in self._questions.values():
            if peer not in self._state.peers and not answer.done():
                answer.set_result(False)


def _gives_way(waiter: Waiter, asker: Waiter) -> bool:
    """Within a tenant, only to a better kind of call: otherwise it is first come, first served."""
    compared = 2 if waiter.tenant == asker.tenant else 3
    return waiter.standing[:compared] > asker.standing[:compared]
