"""Tells a poisonous request from the calls that were only beside it.

Every call on a replica that dies is a suspect. Suspects that go down together again are compared:
a request that kills an engine does so before it has output, or at the same point each time, so the
one that had got least far is to blame. Where that settles nothing, a call runs once more if its
pool can spare a replica. A third crash is the last for any request.
"""

import asyncio
from enum import IntEnum, auto

from gateway.policy.history import POISON_CRASHES
from gateway.policy.routing import Router
from gateway.policy.ticket import Flight

CONDEMNED = POISON_CRASHES + 1
"""The count of crashes at which a request is refused."""
TOGETHER = 1.0  # seconds within which the gateway learns of all the calls that one crash broke


class Progress(IntEnum):
    NONE = auto()
    EARLIER = auto()
    """It has had output, but not from this replica."""
    HERE = auto()


class Suspects:
    def __init__(self) -> None:
        self._runs: dict[Flight, Progress] = {}

    def watch(self, flight: Flight, *, continued: bool) -> None:
        """A call that has been in a crash is run again."""
        self._runs[flight] = Progress.EARLIER if continued else Progress.NONE

    def release(self, flight: Flight, *, crashed: bool) -> None:
        """One that crashed is still evidence for those that have not been judged yet."""
        if crashed and flight in self._runs:
            asyncio.get_running_loop().call_later(TOGETHER, self._runs.pop, flight)
        else:
            self._runs.pop(flight, None)

    def to_blame(self, flight: Flight, router: Router) -> bool:
        """Whether to refuse a watched call whose replica has died."""
        own = self._progress(flight)
        beside = (f for f in self._runs if f.replica == flight.replica and f is not flight)
        least = min(map(self._progress, beside), default=None)
        if least is not None and least < own:
            return False
        if own is not Progress.HERE and least is not own:
            return True
        return sum(1 for _ in router.up()) < 2

    def _progress(self, flight: Flight) -> Progress:
        return self._runs[flight] if flight.first_token is None else Progress.HERE
