"""The policies, composed: this is the file to read first.

    submit -> the tenant's limits -> room now? -> else a place in the queue -> pump -> a flight

Whatever happens to other calls as a result (one starts, one is displaced) is appended to
`decisions`, for the caller to carry out. Each ticket is closed once, and each flight lands once.
"""

import math
import random
from collections import deque

from gateway.config.schema import Policy
from gateway.policy import outlook
from gateway.policy.account import Account
from gateway.policy.deadlines import set_second_wait
from gateway.policy.door import Door
from gateway.policy.gate import HORIZON, HORIZONS_PER_TTFT
from gateway.policy.ledger import Claim, Counter, Ledger
from gateway.policy.pool import Pool
from gateway.policy.reasons import Reason, Refusal
from gateway.policy.refusals import POOL_REMOVED, Refusals
from gateway.policy.routing import Replica
from gateway.policy.ticket import Flight, Landing, Patience, Retry, Ticket


class Scheduler:
    def __init__(self, policy: Policy, rng: random.Random) -> None:
        self.ledger = Ledger(shared=policy.redis is not None)
        self.door = Door(self.ledger, self.displace)
        self.accounts: dict[str, Account] = {}
        self.pools: dict[str, Pool] = {}
        self.decisions: deque[tuple[Ticket, Flight | Refusal]] = deque()
        self.waiting = 0
        """Over all pools, orphans included."""
        self.refusals = Refusals(self.pools, self.ledger, rng)
        self.observing = False
        self._rng = rng
        self.configure(policy)

    def configure(self, policy: Policy) -> None:
        """Take on a policy. Queue places, quotas and what was learned carry over."""
        observed, self.observing = self.observing, policy.mode == "observe"
        gone, self.accounts = self.accounts, {}
        for name, tenant in policy.effective.items():
            self.accounts[name] = gone.pop(name) if name in gone else Account(name, tenant)
            self.accounts[name].settings = tenant
        self.door.configure(policy.queue)
        for name, settings in policy.pools.items():
            if name not in self.pools:
                self.pools[name] = Pool(name, settings, self.ledger, self._rng)
            pool = self.pools[name]
            pool.settings = settings
            pool.router.max_concurrency = settings.max_concurrency
            pool.router.observing = self.observing
            if observed and not self.observing:
                pool.forecast.forget_waits()
        objectives = [
            t.slo.ttft / HORIZONS_PER_TTFT for t in policy.effective.values() if t.slo.ttft
        ]
        self._horizon = min([HORIZON, *objectives])
        for pool in self.pools.values():
            pool.removed = pool.name not in policy.pools
            for replica in pool.router.replicas.values():
                replica.gate.least_horizon = self._horizon
            for account in gone.values():
                pool.queue.forget(account)
            pool.queue.reweigh()

    def add_replica(self, pool: str, url: str) -> Replica:
        replica = Replica(url, Counter(f"slots:{url}"))
        for other in self.pools.values():
            if same := other.router.replicas.get(url):
                replica.gate, replica.health = same.gate, same.health
        replica.gate.least_horizon = self._horizon
        self.pools[pool].router.add(replica)
        self._find_rivals(url)
        return replica

    def remove_replica(self, pool: Pool, replica: Replica) -> None:
        pool.router.remove(replica)
        self._find_rivals(replica.url, pool)

    def remove_pool(self, name: str) -> None:
        """Forget a pool that has left the policy, and has no replica and no call."""
        del self.pools[name]
        for account in self.accounts.values():
            account.lengths.pop(name, None)

    def _find_rivals(self, url: str, *former: Pool) -> None:
        sharing = [pool for pool in self.pools.values() if url in pool.router.replicas]
        for pool in sharing:
            pool.router.replicas[url].rivals = [other for other in sharing if other is not pool]
        for pool in (*sharing, *former):
            urls, others = pool.router.replicas.keys(), self.pools.values()
            pool.rivals = [
                p for p in others if p is not pool and not urls.isdisjoint(p.router.replicas.keys())
            ]

    def submit(
        self, ticket: Ticket, patience: Patience, now: float, retry: Retry = Retry.NO
    ) -> Refusal | None:
        """Open a call, or refuse it at the door."""
        if (pool := self.pools.get(ticket.pool)) is None:
            return POOL_REMOVED
        if ticket.pinned and (refusal := self.refusals.stranded(ticket)):
            return refusal
        pool.estimate(ticket, now)
        self.ledger.lapse(now)
        if retry is Retry.NO:
            pool.sizing.offered += ticket.cost
            self.ledger.count(ticket.account.first_attempts, 1, now)
        bound = self.door.open(ticket, now, budgeted=retry is Retry.EAGER and pool.congested())
        if self.observing:
            self._observe(ticket, patience, bound, now)
            return None
        if bound:
            return self.refusals.beyond(ticket, bound, now)
        if refusal := self._admit(ticket, patience, now):
            self.door.close(ticket, None, now)
        return refusal

    def _observe(self, ticket: Ticket, patience: Patience, bound: Claim | None, now: float) -> None:
        """Forward a call whatever the limits say, and note what they said."""
        pool = self.pools[ticket.pool]
        pool.time(ticket, patience, now)
        places = self.door.room.places
        ticket.would = bound.reason if bound else outlook.if_enforced(pool, ticket, places, now)
        for lease in ticket.leases:
            self.ledger.confirm(lease)
        self._enqueue(ticket, now)
        self.pump(pool, now)

    def _admit(self, ticket: Ticket, patience: Patience, now: float) -> Refusal | None:
        """Start a call, or else queue it, or else send it to the fallback, or else refuse it."""
        pool = self.pools[ticket.pool]
        choice = pool.room_now(ticket, now)
        pool.time(ticket, patience, now)
        if isinstance(choice, Flight):
            self.start(choice, now)
            return None
        pool.shortage = ticket.held_by = choice
        self._enqueue(ticket, now)
        self.pump(pool, now)  # it may outrank those that wait, or fit where they do not
        if ticket.may_fall_back and outlook.at_risk(pool, ticket, now):
            self.fall_back(ticket, now)
        refusal = self._seat(ticket, now) if ticket.waiting else None
        if refusal is None or self.fall_back(ticket, now):
            return None
        self._dequeue(ticket, now)
        return refusal

    def _seat(self, ticket: Ticket, now: float) -> Refusal | None:
        """Give a newcomer a place in the queue, unless there is none or it would wait in vain."""
        if wait := outlook.hopeless(self.pools[ticket.pool], ticket, now):
            detail = f"expected wait {wait:.2f}s, {ticket.held_by}"
            return self.refusals.because(ticket, Reason.DEADLINE, detail)
        bound = self.door.seat(ticket, now)
        return self.refusals.beyond(ticket, bound, now) if bound else None

    def pump(self, pool: Pool, now: float, changed: Replica | None = None) -> None:
        """Start as many waiting calls as there is room for, in pools that share its engines too."""
        self._pump(pool, now, changed)
        while pool.rivals and any(self._pump(p, now, None) for p in (*pool.rivals, pool)):
            pass

    def _pump(self, pool: Pool, now: float, changed: Replica | None) -> bool:
        started = False
        while pool.waiting and (flight := pool.next_flight(now, changed)):
            pool.queue.serve(flight.ticket, now)
            self.start(flight, now)
            started = True
        for ticket in pool.parking.firsts() if pool.parking else ():
            if refusal := self.refusals.stranded(ticket):
                self._dequeue(ticket, now)
                self.decisions.append((ticket, refusal))
        return started

    def start(self, flight: Flight, now: float) -> None:
        """Count a flight against its replica, and tell the caller to send it."""
        ticket, pool = flight.ticket, self.pools[flight.ticket.pool]
        self._dequeue(ticket, now)
        replica = pool.router.chosen(flight)
        replica.gate.depart(flight, now)
        flight.observed = self.observing
        replica.health.tried(now)
        if cap := pool.settings.max_concurrency:
            flight.slot = self.ledger.take(Claim(replica.slots, 1, cap), now)
            if self.observing:
                self.ledger.confirm(flight.slot)
        pool.sizing.started += ticket.cost
        self.decisions.append((ticket, flight))

    def output(self, flight: Flight, tokens: int, now: float) -> None:
        """A stream has produced `tokens` more. Its first ends a prefill, which makes room."""
        pool, replica = self.where(flight)
        first = flight.first_token is None
        replica.gate.output(flight, tokens, now)
        replica.health.alive_at = now
        if first:
            replica.succeeded(flight.sent, now)
            if flight.observed == self.observing:
                pool.forecast.saw_first_token(flight, now - flight.sent)
            self.pump(pool, now, replica)

    def land(self, flight: Flight, landing: Landing, output: int, now: float) -> None:
        """Learn from how a flight ended, and give its room to the next call."""
        pool, replica = self.where(flight)
        if landing is Landing.DONE:
            replica.gate.finished(flight, output, now)
            replica.succeeded(flight.sent, now)
            if flight.observed == self.observing:
                pool.forecast.saw_end(flight, now)
                pool.router.typical_call = pool.forecast.typical_call
        elif landing is Landing.BUSY:
            replica.gate.refused(now)
        elif landing is Landing.UNREACHABLE:
            replica.health.unreachable(now)
        pool.errors.add(landing.faulty)
        replica.gate.remove(flight, now)
        if flight.slot:
            self.ledger.release(flight.slot)
        self.pump(pool, now, replica)

    def requeue(self, ticket: Ticket, landing: Landing, now: float) -> None:
        """A call whose flight came to nothing goes to the front. It needs no place: it had one."""
        pool = self.pools[ticket.pool]
        set_second_wait(ticket, landing, now)
        self._enqueue(ticket, now)
        if landing.faulty and not pool.router.has_untried(ticket):
            self.fall_back(ticket, now)
        self.pump(pool, now)

    def review(self, ticket: Ticket, refuse_at: float, now: float) -> Refusal | float:
        """A waiting call falls back once it is late. Returns its refusal, or when to look again."""
        if self.pools[ticket.pool].removed:
            return POOL_REMOVED
        if now >= min(ticket.due, refuse_at) and self.fall_back(ticket, now):
            return math.inf
        if now >= refuse_at:
            return self.refusals.too_long(ticket)
        return ticket.due if ticket.may_fall_back and now < ticket.due < refuse_at else refuse_at

    def turn_back(self, ticket: Ticket, now: float) -> Refusal | None:
        """A call that was about to start has to wait after all, if there is a place for it."""
        pool = self.pools[ticket.pool]
        pool.queue.charge(ticket, -ticket.charged)
        self._enqueue(ticket, now)
        self.pump(pool, now)
        bound = self.door.seat(ticket, now) if ticket.waiting else None
        return self.refusals.beyond(ticket, bound, now) if bound else None

    def orphan(self, ticket: Ticket, now: float) -> None:
        """Nobody is listening. A waiting call keeps its place, but is passed over."""
        self._set_orphan(ticket, True)
        self.pools[ticket.pool].leave(ticket, now)

    def adopt(self, ticket: Ticket, patience: Patience, now: float) -> None:
        """Another attempt is listening. It times the wait anew, unless the call has its own."""
        self._set_orphan(ticket, False)
        if ticket.waiting:
            pool = self.pools[ticket.pool]
            pool.leave(ticket, now)
            if ticket.drops or not ticket.requeued:
                pool.time(ticket, patience, now)
            pool.queue.push(ticket, now)
            self.pump(pool, now)

    def displace(self, victim: Ticket, now: float) -> None:
        refusal = self.refusals.because(victim, Reason.DISPLACED, "the queue is full")
        self.decisions.append((victim, refusal))
        self.close(victim, None, now)

    def close(self, ticket: Ticket, used: int | None, now: float) -> None:
        """End a call, and settle it at the tokens that it `used`: None if no engine saw it."""
        self._dequeue(ticket, now)
        self.door.close(ticket, used, now)
        if ticket.charged:
            self.pools[ticket.pool].queue.charge(ticket, (used or 0) - ticket.charged)

    def where(self, flight: Flight) -> tuple[Pool, Replica]:
        pool = self.pools[flight.ticket.pool]
        return pool, pool.router.replicas[flight.replica]

    def fall_back(self, ticket: Ticket, now: float) -> bool:
        """Move a waiting call to its pool's fallback, if it can start there at once."""
        name = self.pools[ticket.pool].settings.fallback
        if not (name and name in self.pools and ticket.may_fall_back) or self.observing:
            return False
        if ticket.pinned or ticket.orphan:
            return False
        choice = self.pools[name].room_now(ticket, now)
        if not isinstance(choice, Flight):
            return False
        self._dequeue(ticket, now)
        self.pools[ticket.pool].queue.charge(ticket, -ticket.charged)
        ticket.pool, ticket.may_fall_back = name, False
        self.start(choice, now)
        return True

    def _enqueue(self, ticket: Ticket, now: float) -> None:
        pool = self.pools[ticket.pool]
        ticket.waiting = True
        pool.waiting += 1
        self.waiting += 1
        if not ticket.orphan:
            pool.queue.push(ticket, now)

    def _dequeue(self, ticket: Ticket, now: float) -> None:
        if ticket.waiting:
            pool = self.pools[ticket.pool]
            ticket.waiting = False
            pool.waiting -= 1
            self.waiting -= 1
            self.door.unseat(ticket)
            pool.leave(ticket, now)

    def _set_orphan(self, ticket: Ticket, orphan: bool) -> None:
        seated = ticket in self.door.room
        self.door.room.discard(ticket)
        ticket.orphan = orphan
        if seated:
            self.door.room.add(ticket)
