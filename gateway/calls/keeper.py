"""How long a call outlives its attempts: an orphan for its grace, a keyed answer for its replay.

Every call is finally either delivered or written off here, which is how wasted work is counted.
"""

import asyncio
from functools import partial
from time import monotonic

from gateway.calls.attempt import Caller
from gateway.calls.call import Call
from gateway.calls.dispatcher import Dispatcher
from gateway.calls.gossip import Gossip
from gateway.calls.registry import Registry
from gateway.config.schema import Limits
from gateway.config.tenants import Coalesce
from gateway.policy.budget import Budget, Hold
from gateway.policy.history import Miss
from gateway.policy.reasons import Reason, Refusal
from gateway.policy.ticket import Ticket
from gateway.state.interface import Result, State
from gateway.telemetry.tally import Tally

ABANDONED = Refusal(Reason.CLIENT_TIMEOUT)


class Keeper:
    def __init__(
        self,
        limits: Limits,
        attempts: Budget,
        dispatcher: Dispatcher,
        state: State,
        gossip: Gossip,
        tally: Tally,
    ) -> None:
        self.registry = Registry(limits, self.let_go)
        self._attempts = attempts
        self._slots: dict[Call, Hold] = {}  # of orphans, which still need a replica's connection
        self._dispatcher = dispatcher
        self._state = state
        self._gossip = gossip
        self._tally = tally
        dispatcher.on_end = self._ended

    def opened(self, call: Call) -> None:
        call.output.on_evict = partial(self._evict, call)
        if call.coalesce and call.request.caller.key:
            self.registry.add(call)

    def unclaim(self, caller: Caller) -> None:
        """An attempt that may have claimed its key was refused."""
        if caller.key and caller.key not in self.registry.keyed:
            self._state.release(caller.key)

    def orphaned(self, call: Call, refusal: Refusal | None) -> None:
        """The last attempt has left. If the gateway sent it away, with what `refusal`."""
        ticket, keyed = call.ticket, call.request.caller.key is not None
        if call.ended and (keyed or call.delivered or not call.succeeded):
            if not (call.output.retained or call.delivered):
                self.let_go(call)
            return
        pause = (refusal and refusal.retry_after) or 0.0
        worth_it = keyed or ticket.waiting or call.ended or ticket.account.habits.come_back
        adoptable = (keyed or not call.output.heard) and not (pause and ticket.drops)
        call.on_time = call.on_time and call.output.heard
        if not (call.coalesce and call.coalesce.grace and adoptable and worth_it):
            self.let_go(call)
            return
        call.output.on_evict = partial(self._evict, call)
        if not call.ended:
            self._take_slot(call)
            self._dispatcher.scheduler.orphan(ticket, monotonic())
            self._dispatcher.pump(self._dispatcher.scheduler.pools[ticket.pool])
        self._set_timer(call, pause + call.coalesce.grace)
        if not keyed:
            self._gossip.orphans_changed(call.request.caller.fingerprint, +1)
            self.registry.add(call)

    def adopted(self, call: Call) -> None:
        self._release_slot(call)
        keyed = call.request.caller.key is not None
        if not (keyed and call.ended):
            self._set_timer(call, None)
        if not keyed:
            self._unregister(call)

    def delivered(self, call: Call) -> None:
        if not call.delivered:
            call.delivered = True
            self._tally.delivered(call)

    def let_go(self, call: Call) -> None:
        """No retry can join this call any more. Unless somebody is listening, it is over."""
        call.coalesce = None
        self._set_timer(call, None)
        self._unregister(call)
        if call.output.readers:
            return
        if not call.ended:
            call.ticket.orphan = True
            self._dispatcher.end(call, ABANDONED)  # which comes back here
        elif not call.delivered and not call.written_off:
            call.written_off = True
            self._tally.written_off(call)

    def observe(
        self, ticket: Ticket, caller: Caller, miss: Miss | None, coalesce: Coalesce | None
    ) -> None:
        """Under `mode: observe`, note whether an attempt would have joined an earlier call."""
        history, now = self._gossip.history, monotonic()
        earlier = history.get(caller.key, now) if caller.key else miss
        if coalesce and earlier and (caller.key or now - earlier.at <= coalesce.grace):
            ticket.would = "join"
        if caller.key:
            history.note(caller.key, Miss(1, now, None))

    def _evict(self, call: Call, refusal: Refusal) -> None:
        self._dispatcher.end(call, refusal)
        self.let_go(call)

    def _take_slot(self, call: Call) -> None:
        slot = Hold(self._attempts, call.request.hold.owner, lambda _: self.let_go(call))
        self._slots[call] = slot
        self._attempts.resize(slot, 1, cached=True)

    def _release_slot(self, call: Call) -> None:
        if slot := self._slots.pop(call, None):
            slot.release()

    def _ended(self, call: Call) -> None:
        self._release_slot(call)
        call.shrink()
        call.last_output = monotonic()
        key, reply = call.request.caller.key, call.output.reply
        if not (call.succeeded and call.coalesce and reply):
            self.let_go(call)  # refusals and failures are not replayed
        elif key:
            keep = max(call.coalesce.replay, 0 if call.output.readers else call.coalesce.grace)
            self._set_timer(call, keep)
            if self._state.shared:
                fingerprint = call.request.caller.fingerprint
                result = Result(call.id, fingerprint, *reply, call.output.content())
                self._state.keep(key, result, keep)

    def _set_timer(self, call: Call, seconds: float | None) -> None:
        if call.timer is not None:
            call.timer.cancel()
        loop = asyncio.get_running_loop()
        call.timer = None if seconds is None else loop.call_later(seconds, self._expire, call)

    def _expire(self, call: Call) -> None:
        if not call.delivered and not call.output.heard:
            call.ticket.account.habits.gave_up(call.attempts)
        self.let_go(call)

    def _unregister(self, call: Call) -> None:
        if self.registry.remove(call):
            if key := call.request.caller.key:
                self._state.release(key)
            else:
                self._gossip.orphans_changed(call.request.caller.fingerprint, -1)
