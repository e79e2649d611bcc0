"""What gateways mirror of each other, so that an ordinary call needs no round trip to Redis.

Each reports its load, its counters, its orphans and the attempts that it left unanswered. The
mirror is a few milliseconds old, so it only steers: limits are confirmed, and a call is joined, by
asking.
"""

import asyncio
from collections import Counter as Multiset
from dataclasses import dataclass, field
from time import monotonic

from gateway.calls.dispatcher import Dispatcher
from gateway.policy.gate import Elsewhere
from gateway.policy.history import History, Miss
from gateway.policy.ledger import Counter
from gateway.policy.pool import NOBODY
from gateway.state.interface import State
from gateway.state.messages import PoolReport, Report, Waiter

BUSY_INTERVAL = 0.025  # between reports while calls wait, here or elsewhere
OPEN_INTERVAL = 0.1  # while calls only run
COMPLETE_INTERVAL = 5.0
TRANSIT = 0.1  # allowed for a report, so that a client which did wait is not taken for eager
STALE = 1.0  # a gateway that has not reported for this long holds nobody back


@dataclass
class Peer:
    report: Report
    heard: float
    counters: dict[Counter, int] = field(default_factory=dict)
    orphans: set[str] = field(default_factory=set)


class Gossip:
    def __init__(self, dispatcher: Dispatcher, state: State) -> None:
        self.history = History()
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._state = state
        self._peers: dict[str, Peer] = {}
        self._orphans: Multiset[str] = Multiset()
        self._changed_orphans: set[str] = set()
        self._changed_counters: set[Counter] = set()
        self._misses: dict[str, Miss] = {}
        self._reported_at = self._complete_at = 0.0
        self._more_to_report = False
        state.handlers[Report] = self._hear
        state.on_change.append(self._peers_changed)
        state.on_flush = self._report

    async def run(self) -> None:
        while self._state.shared:
            await asyncio.sleep(BUSY_INTERVAL if self._congested() else OPEN_INTERVAL)
            self._mirror()
            news = self._dispatcher.calls or self._more_to_report or self._misses
            if news and self._state.peers:
                self._state.flush()

    def missed(self, fingerprint: str, miss: Miss) -> None:
        self.history.note(fingerprint, miss)
        if self._state.peers:
            self._misses[fingerprint] = miss

    def orphans_changed(self, fingerprint: str, by: int) -> None:
        if self._state.shared:
            self._orphans[fingerprint] += by
            if not self._orphans[fingerprint]:
                del self._orphans[fingerprint]
            if self._state.peers:
                self._changed_orphans.add(fingerprint)
                self._state.flush()

    def holders(self, fingerprint: str) -> list[str]:
        """The gateways that have an orphan with this fingerprint."""
        return [name for name, peer in self._peers.items() if fingerprint in peer.orphans]

    def worst_waiters(self) -> list[tuple[Waiter, str]]:
        """Each other gateway's least deserving waiter, the least deserving first."""
        reports = (peer.report for peer in self._peers.values())
        return sorted(
            ((r.worst_waiting, r.sender) for r in reports if r.worst_waiting), reverse=True
        )

    def waiting_elsewhere(self) -> int:
        return sum(p.waiting for peer in self._peers.values() for p in peer.report.pools.values())

    def _congested(self) -> bool:
        return any(pool.congested() for pool in self._scheduler.pools.values())

    def _report(self) -> None:
        """With each flush while calls wait. Otherwise flushes may come too fast to be news."""
        if not self._state.peers:
            return
        scheduler, now = self._scheduler, monotonic()
        self._changed_counters |= scheduler.ledger.changed
        counters, orphans = self._changed_counters, self._changed_orphans
        if not (orphans or self._congested() or now >= self._reported_at + BUSY_INTERVAL):
            self._more_to_report = True
            return
        if complete := now >= self._complete_at:
            self._complete_at = now + COMPLETE_INTERVAL
            counters, orphans = set(scheduler.ledger.held), set(self._orphans)
        pools = {}
        for name, pool in scheduler.pools.items():
            gates = ((url, replica.gate) for url, replica in pool.router.replicas.items())
            loads = {url: (len(g.flights), g.memory.unreported) for url, g in gates if g.flights}
            pools[name] = PoolReport(pool.rank(now), pool.waiting, loads)
        worst = scheduler.door.room.worst()
        report = Report(
            self._state.name,
            pools,
            Waiter(worst[0], worst[1].account.name) if worst else None,
            [(*counter, scheduler.ledger.held.get(counter, 0)) for counter in counters],
            {fingerprint: self._orphans.get(fingerprint, 0) for fingerprint in orphans},
            [(f, m.number, now - m.at, m.retry_after, m.crashes) for f, m in self._misses.items()],
            complete,
        )
        self._state.send(None, report)
        self._changed_counters, self._changed_orphans, self._misses = set(), set(), {}
        self._reported_at, self._more_to_report = now, bool(self._dispatcher.calls)

    def _hear(self, report: Report) -> None:
        now = monotonic()
        peer = self._peers.setdefault(report.sender, Peer(report, now))
        peer.report, peer.heard = report, now
        changed = {Counter(name, lifetime): total for name, lifetime, total in report.counters}
        if report.complete:
            changed = dict.fromkeys(peer.counters, 0) | changed
            peer.orphans.clear()
        peer.counters.update(changed)
        for counter in changed:
            self._total(counter)
        if report.complete:
            self._forget_unheld(peer)
        for fingerprint, count in report.orphans.items():
            (peer.orphans.add if count else peer.orphans.discard)(fingerprint)
        for fingerprint, number, age, retry_after, crashes in report.misses:
            self.history.note(fingerprint, Miss(number, now - age - TRANSIT, retry_after, crashes))
        self._mirror()

    def _peers_changed(self) -> None:
        self._reported_at = self._complete_at = 0.0
        self._state.flush()
        for name in self._peers.keys() - self._state.peers:
            for counter in self._peers.pop(name).counters:
                self._total(counter)
        if not self._peers:
            self._scheduler.ledger.elsewhere.clear()
        self._mirror()

    def _forget_unheld(self, peer: Peer) -> None:
        """Or the counters of tenants and replicas that have gone would pile up."""
        ledger = self._scheduler.ledger
        peer.counters = {counter: total for counter, total in peer.counters.items() if total}
        slots = {
            r.slots for p in self._scheduler.pools.values() for r in p.router.replicas.values()
        }
        ledger.elsewhere = {c: n for c, n in ledger.elsewhere.items() if n or c in slots}

    def _total(self, counter: Counter) -> None:
        peers = self._peers.values()
        self._scheduler.ledger.elsewhere[counter] = sum(p.counters.get(counter, 0) for p in peers)

    def _mirror(self) -> None:
        fresh = [p.report for p in self._peers.values() if p.heard > monotonic() - STALE]
        for name, pool in self._scheduler.pools.items():
            reports = [report.pools[name] for report in fresh if name in report.pools]
            pool.best_elsewhere = min((report.best_waiting for report in reports), default=NOBODY)
            for url, replica in pool.router.replicas.items():
                loads = [report.replicas[url] for report in reports if url in report.replicas]
                replica.gate.elsewhere = Elsewhere(
                    sum(n for n, _ in loads), sum(t for _, t in loads)
                )
                if replica.slots in self._scheduler.ledger.elsewhere:
                    self._total(replica.slots)
            self._dispatcher.pump(pool)
