"""Requests that lately went unanswered, so that their retries can be recognised.

Frameworks wrap the SDKs in retry loops of their own, which reset the SDK's count. What they cannot
change is the request's fingerprint.
"""

from collections import OrderedDict
from typing import NamedTuple

MEMORY = 120.0  # seconds: twice the longest Retry-After
MAX_ENTRIES = 100_000
POISON_CRASHES = 2  # one crash is bad luck; after two, a third replica is not put at risk


class Miss(NamedTuple):
    number: int
    """Of the attempt that went unanswered, from 1."""
    at: float
    retry_after: float | None
    """What the gateway asked for, if it was the gateway that refused."""
    crashes: int = 0
    """Replicas that died while running this request."""

    def waited_out(self, now: float) -> bool:
        return self.retry_after is not None and now >= self.at + self.retry_after * 0.99


class History:
    def __init__(self) -> None:
        self._misses: OrderedDict[str, Miss] = OrderedDict()

    def __len__(self) -> int:
        return len(self._misses)

    def note(self, fingerprint: str, miss: Miss) -> None:
        if (old := self._misses.pop(fingerprint, None)) and old.crashes > miss.crashes:
            miss = miss._replace(crashes=old.crashes)
        self._misses[fingerprint] = miss
        if len(self._misses) > MAX_ENTRIES:
            self._misses.popitem(last=False)

    def get(self, fingerprint: str, now: float) -> Miss | None:
        while self._misses and next(iter(self._misses.values())).at < now - MEMORY:
            self._misses.popitem(last=False)
        return self._misses.get(fingerprint)

    def forget(self, fingerprint: str) -> None:
        self._misses.pop(fingerprint, None)
