"""Keeps Redis told of this gateway's ledger, and has its new leases confirmed.

All that happened since the last round trip goes into one run of one script.
"""

import asyncio
import math
from typing import NamedTuple

import msgspec

from gateway.policy.ledger import Counter, Lease, Ledger
from gateway.state import scripts
from gateway.state.link import Command

FORGET_AFTER = 3600.0  # seconds with nothing held, as when its tenant or replica has gone


class _Request(NamedTuple):
    leases: list[Lease]
    verdict: asyncio.Future[Lease | None]


class Totals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._limited: dict[Counter, float] = {}  # Redis needs no others; each with its last use
        self._asking: list[_Request] = []
        self._asked: list[_Request] = []

    def confirm(self, leases: list[Lease]) -> asyncio.Future[Lease | None]:
        """Resolves to a lease that does not fit, in which case none is granted."""
        self._limited.update((lease.claim.counter, math.inf) for lease in leases)
        self._asking.append(_Request(leases, asyncio.get_running_loop().create_future()))
        return self._asking[-1].verdict

    @property
    def wanted(self) -> bool:
        return bool(self._asking)

    def command(self, name: str, now: float, *, everything: bool, leaving: bool) -> Command:
        """State the totals that have changed, and ask for the leases that are waiting."""
        ledger = self._ledger
        self._asked = [_Request([x for x in xs if x.amount], to) for xs, to in self._asking]
        self._asking = []
        if everything:
            uses = {c: now if c in ledger.held else min(at, now) for c, at in self._limited.items()}
            self._limited = {c: at for c, at in uses.items() if at > now - FORGET_AFTER}
        stated = set(self._limited) if everything else self._limited.keys() & ledger.changed
        counters = list(stated.union(x.claim.counter for xs, _ in self._asked for x in xs))
        index = {counter: position for position, counter in enumerate(counters)}
        totals = [(counter.lifetime, ledger.confirmed(counter)) for counter in counters]
        requests = [
            [(index[lease.claim.counter], lease.amount, lease.claim.limit) for lease in leases]
            for leases, _ in self._asked
        ]
        keys = [scripts.GATEWAYS, scripts.DRAINED]
        keys += (f"{scripts.PREFIX}counter:{counter.name}" for counter in counters)
        encode = msgspec.json.encode
        return scripts.run(scripts.SYNC, keys, name, encode(totals), encode(requests), int(leaving))

    def settle(self, verdicts: list[list[int]]) -> None:
        asked, self._asked = self._asked, []
        for request, verdict in zip(asked, verdicts, strict=True):
            refused = request.leases[verdict[0]] if verdict else None
            if refused:
                self._ledger.elsewhere[refused.claim.counter] = verdict[1]
            self._answer(request, refused)

    def give_up(self) -> None:
        """With nobody to ask, what the ledger allowed stands."""
        waiting, self._asked, self._asking = self._asked + self._asking, [], []
        for request in waiting:
            self._answer(request, None)

    def _answer(self, request: _Request, refused: Lease | None) -> None:
        for lease in () if refused else request.leases:
            self._ledger.confirm(lease)
        if not request.verdict.done():
            request.verdict.set_result(refused)
