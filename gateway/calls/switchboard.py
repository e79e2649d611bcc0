"""Connects each attempt to its call, so that a retry creates no new work.

    attempt -> its call here? -> on another gateway? -> else open one -> a line to its output

When the last line is hung up, the call is an orphan. It lives on for the grace if a retry could
still use it, and is cancelled at once if not.
"""

import asyncio
import itertools
from collections import defaultdict
from time import monotonic

from gateway.calls.attempt import Attempt, Caller
from gateway.calls.call import Call, Joined, Line
from gateway.calls.dispatcher import Dispatcher
from gateway.calls.execution import Executor
from gateway.calls.following import Following
from gateway.calls.gossip import Gossip
from gateway.calls.keeper import Keeper
from gateway.calls.output import Output, Reader
from gateway.calls.relays import Relays
from gateway.calls.suspects import CONDEMNED
from gateway.calls.watch import watch
from gateway.config.schema import Policy
from gateway.policy.history import Miss
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.policy.ticket import Patience, Retry, Ticket
from gateway.state.interface import State
from gateway.wire.endpoints import Api


class Switchboard:
    def __init__(
        self,
        policy: Policy,
        dispatcher: Dispatcher,
        state: State,
        gossip: Gossip,
        executor: Executor,
        keeper: Keeper,
    ) -> None:
        self.policy = policy
        self.accepting = True
        """False while the gateway shuts down. Retries can still join the calls that it has."""
        self.following = Following(state, gossip)
        self.relays = Relays(state, self.join)
        self._executor = executor
        self._scheduler = dispatcher.scheduler
        self._dispatcher = dispatcher
        self._gossip = gossip
        self._state = state
        self._keeper = keeper
        self._numbers = itertools.count()
        self._live: defaultdict[str, int] = defaultdict(int)  # lines, by fingerprint

    async def connect(self, attempt: Attempt) -> Line:
        caller = attempt.caller
        if attempt.account.settings.coalescing and not self._scheduler.observing:
            line = self.join(caller)
            if line is None and self._state.shared:
                line = await self.following.find(caller, self.policy.limits, attempt.hold)
                line = line or self.join(caller)  # a twin may have opened it meanwhile
            if line is not None:
                return line
        miss = self._gossip.history.get(caller.fingerprint, monotonic())
        number = self._number(caller, miss)
        try:
            return self._open(attempt, number, miss)
        except Refused as refused:
            self._keeper.unclaim(caller)
            if refused.refusal.reason is not Reason.POISON:
                self._note_miss(caller, number, refused.refusal)
            raise

    def join(self, caller: Caller) -> Line | None:
        """A line to the call that an attempt belongs to, if this gateway has it."""
        if (call := self._keeper.registry.find(caller)) is None:
            return None
        how: Joined = "orphan" if caller.key is None else "replay" if call.ended else "key"
        call.attempts = max(call.attempts + 1, (caller.retries or 0) + 1)
        if not call.output.readers and not call.delivered:
            call.ticket.account.habits.returned(call.attempts)
        self._keeper.adopted(call)
        if not call.ended:
            patience = self._patience(call.ticket, caller, call.attempts)
            self._scheduler.adopt(call.ticket, patience, monotonic())
            self._dispatcher.settle()
        return self._line(call, caller, how)

    def _open(self, attempt: Attempt, number: int, miss: Miss | None) -> Line:
        caller, account, now = attempt.caller, attempt.account, monotonic()
        if not self.accepting:
            raise Refused(Refusal(Reason.SHUTTING_DOWN, retry_after=0.5))
        if attempt.hold.evicted:
            raise Refused(attempt.hold.budget.refusal)
        if miss and miss.crashes >= CONDEMNED:
            raise Refused.because(Reason.POISON)
        retry = Retry.NO
        if number > 1:
            account.habits.returned(number)
            retry = Retry.PATIENT if miss and miss.waited_out(now) else Retry.EAGER
        demand, size = attempt.summary.demand, len(attempt.body)
        ticket = Ticket(
            next(self._numbers), account, attempt.pool, attempt.priority, demand, size, now
        )
        ticket.pinned = (attempt.pinned,) if attempt.pinned else ()
        # Another model's embeddings are of no use, and a form cannot be given another model name.
        generates = attempt.api not in (Api.POOLING, Api.OPAQUE)
        ticket.may_fall_back = account.settings.allow_fallback and generates
        refusal = self._scheduler.submit(ticket, self._patience(ticket, caller, number), now, retry)
        if refusal:
            self._dispatcher.settle()
            raise Refused(refusal)
        coalesce = account.settings.coalescing
        if self._scheduler.observing:
            self._keeper.observe(ticket, caller, miss, coalesce)
            coalesce = None
        output = Output(self.policy.limits.replay_call, attempt.hold, size)
        call_id = f"{self._state.name}-{ticket.number}"
        call = Call(call_id, attempt, ticket, output, coalesce, number)
        call.crashes = miss.crashes if miss else 0
        call.task = asyncio.create_task(self._executor.run(call, self.policy))
        self._dispatcher.open(call)
        line = self._line(call, caller, None)
        self._keeper.opened(call)
        return line

    def _number(self, caller: Caller, miss: Miss | None) -> int:
        """Which attempt this is. While its twin is being answered, a prompt is just popular."""
        known = miss.number if miss and caller.fingerprint not in self._live else 0
        return max(caller.retries or 0, known) + 1

    def _patience(self, ticket: Ticket, caller: Caller, number: int) -> Patience:
        left = ticket.account.habits.attempts_left(number, sdk=caller.retries is not None)
        return Patience(caller.timeout, left)

    def _line(self, call: Call, caller: Caller, joined: Joined | None) -> Line:
        line = Line(Reader(call.output), caller, call.id, joined, self._hang_up, call)
        self._live[caller.fingerprint] += 1
        watch(line, call, self._dispatcher)
        return line

    def _hang_up(self, line: Line) -> None:
        call, reader, fingerprint = line.call, line.reader, line.caller.fingerprint
        assert call is not None
        if (others := self._live.pop(fingerprint) - 1) > 0:
            self._live[fingerprint] = others
        refusal = reader.error or call.output.error
        if reader.complete and call.output.reply and call.output.reply.status < 300:
            self._gossip.history.forget(fingerprint)
            self._keeper.delivered(call)
        elif refusal or not reader.answered or reader.complete:
            self._note_miss(line.caller, call.attempts, refusal)
        if not call.output.readers:
            self._keeper.orphaned(call, reader.error)

    def _note_miss(self, caller: Caller, number: int, refusal: Refusal | None) -> None:
        pause = refusal.retry_after if refusal else None
        self._gossip.missed(caller.fingerprint, Miss(number, monotonic(), pause))
