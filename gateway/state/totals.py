"""Keeps Redis told of this gateway's ledger, and has its new leases confirmed.

All that happened since the last round trip goes into one run of one script.
"""

import asyncio
from typing import Any

import msgspec

from gateway.policy.ledger import Counter, Lease, Ledger
from gateway.state import scripts
from gateway.state.link import Command


class Totals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._asking: list[tuple[list[Lease], asyncio.Future[Lease | None]]] = []
        self._asked: list[tuple[list[Lease], asyncio.Future[Lease | None]]] = []
        self._leases: list[Lease] = []

    def confirm(self, leases: list[Lease]) -> asyncio.Future[Lease | None]:
        verdict = asyncio.get_running_loop().create_future()
        self._asking.append((leases, verdict))
        return verdict

    @property
    def wanted(self) -> bool:
        return bool(self._asking)

    def command(self, name: str, changed: set[Counter], *, leaving: bool) -> Command:
        """State the totals of the `changed` counters, and ask for the leases that are waiting."""
        ledger = self._ledger
        self._asked, self._asking = self._asking, []
        self._leases = [lease for leases, _ in self._asked for lease in leases if lease.amount]
        counters = list(changed.union(lease.claim.counter for lease in self._leases))
        index = {counter: position for position, counter in enumerate(counters)}
        totals = [(counter.lifetime, ledger.confirmed(counter)) for counter in counters]
        asks = [(index[x.claim.counter], x.amount, x.claim.limit) for x in self._leases]
        keys = [f"{scripts.PREFIX}counter:{counter.name}" for counter in counters]
        arguments = (name, msgspec.json.encode(totals), msgspec.json.encode(asks), int(leaving))
        return (len(keys) + 2, scripts.GATEWAYS, scripts.DRAINED, *keys, *arguments)

    def settle(self, verdicts: list[Any]) -> None:
        for lease, others in zip(self._leases, verdicts, strict=True):
            if others < 0:
                self._ledger.confirm(lease)
            else:
                self._ledger.elsewhere[lease.claim.counter] = others
        self._answer(self._asked)

    def give_up(self) -> None:
        """With nobody to ask, what the ledger allowed stands."""
        waiting, self._asking = self._asked + self._asking, []
        for leases, _ in waiting:
            for lease in leases:
                self._ledger.confirm(lease)
        self._answer(waiting)

    def _answer(self, waiting: list[tuple[list[Lease], asyncio.Future[Lease | None]]]) -> None:
        self._asked = []
        for leases, verdict in waiting:
            if not verdict.done():
                verdict.set_result(next((x for x in leases if x.amount and not x.confirmed), None))
