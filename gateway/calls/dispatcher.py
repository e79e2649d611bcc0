"""The scheduler's place in the event loop: it opens and ends calls, and carries out decisions.

Every call that is opened is ended here exactly once, and ending it returns all that it holds,
whichever way it went: delivered, refused, cancelled or failed.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from gateway.calls.call import Call
from gateway.policy.memory import generated_by
from gateway.policy.pool import Pool
from gateway.policy.reasons import Refusal
from gateway.policy.routing import Replica
from gateway.policy.scheduler import Scheduler
from gateway.policy.ticket import Flight, Landing, Ticket
from gateway.state.interface import State
from gateway.telemetry.tally import Tally

TICK = 0.02  # room also comes with time alone, as an engine works through its prompts


class Dispatcher:
    def __init__(self, scheduler: Scheduler, state: State, tally: Tally) -> None:
        self.scheduler = scheduler
        self.calls: dict[Ticket, Call] = {}
        self.on_end: Callable[[Call], None] = lambda call: None
        self._state = state
        self._tally = tally
        self._tick: asyncio.TimerHandle | None = None

    def open(self, call: Call) -> None:
        """Take on a call whose ticket the scheduler has accepted."""
        self.calls[call.ticket] = call
        self._tally.opened(call.ticket)
        self.settle()

    async def turn(self, call: Call) -> Flight:
        while call.flight is None:
            call.turn = asyncio.get_running_loop().create_future()
            await call.turn
        return call.flight

    def land(self, call: Call, landing: Landing) -> None:
        if (flight := call.flight) is not None:
            call.flight = None
            usage = call.usage
            self.scheduler.land(flight, landing, usage.output if usage else 0, monotonic())
            if call.flown is flight:
                self._tally.landed(flight, landing)

    def end(self, call: Call, error: Refusal | None = None) -> None:
        if call.ended:
            return
        call.ended = True
        del self.calls[call.ticket]
        call.output.end(error)
        if call.task is not None and call.task is not asyncio.current_task():
            call.task.cancel()
        call.task = None
        if (flight := call.flight) is not None:
            pace = self.scheduler.where(flight)[1].gate.pace.seconds
            call.unseen_output = round(generated_by(flight, pace, monotonic()))
        self.land(call, Landing.NEUTRAL)
        usage = call.usage
        self.scheduler.close(call.ticket, usage.total if usage else None, monotonic())
        self.on_end(call)
        self.settle()

    def pump(self, pool: Pool, changed: Replica | None = None) -> None:
        self.scheduler.pump(pool, monotonic(), changed)
        self.settle()

    def forget_removed_pools(self) -> None:
        for name, pool in list(self.scheduler.pools.items()):
            empty = pool.removed and not pool.router.replicas
            if empty and all(ticket.pool != name for ticket in self.calls):
                self.scheduler.remove_pool(name)

    def settle(self) -> None:
        """Carry out what the scheduler has decided."""
        decisions = self.scheduler.decisions
        while decisions:
            ticket, decision = decisions.popleft()
            call = self.calls.get(ticket)
            if isinstance(decision, Refusal):
                if call is not None:
                    self.end(call, decision)
            elif call is None:
                self.scheduler.land(decision, Landing.NEUTRAL, 0, monotonic())
            else:
                call.flight = decision
                if call.turn is not None and not call.turn.done():
                    call.turn.set_result(None)
        if self.scheduler.ledger.freed:
            self.scheduler.ledger.freed = False
            self._state.flush()
        if self._tick is None and self.scheduler.waiting:
            self._tick = asyncio.get_running_loop().call_later(TICK, self._on_tick)

    def _on_tick(self) -> None:
        self._tick = None
        for pool in self.scheduler.pools.values():
            self.scheduler.pump(pool, monotonic())
        self.settle()
