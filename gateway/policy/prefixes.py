"""Which replica has seen which beginning of a prompt.

A prompt is known by hashes of ever longer beginnings, each an eighth longer than the last. A
100 KB prompt thus needs some fifty, and a match is measured to within an eighth.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable

from gateway.policy.estimates import Demand

CUTS = tuple(round(256 * 1.125**step) for step in range(80))
"""Where a prompt is cut, in bytes: from 256, below which a cache saves nothing, to 2.8 MB."""

GENERATION = 50_000  # hashes; two generations are kept


def _known(prefix: tuple[int, ...], has: Callable[[int], bool]) -> int:
    """How many of the hashes are known. If one is, so are all before it."""
    if not prefix or not has(prefix[0]):
        return 0
    return bisect_left(prefix, True, key=lambda digest: not has(digest))


def _share(demand: Demand, known: int) -> float:
    return min(CUTS[known - 1] / max(demand.chars, 1), 1.0) if known else 0.0


class Cache:
    """One replica's prefix cache, as far as it can be told from what was sent there."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()
        self._written = 0
        self._in_use: Counter[int] = Counter()

    def cached(self, demand: Demand) -> float:
        """The share of this prompt that need not be computed."""
        return _share(demand, _known(demand.prefix, self._has))

    def in_use(self, demand: Demand) -> float:
        """The share of this prompt that running calls hold in KV already."""
        return _share(demand, _known(demand.prefix, self._in_use.__contains__))

    def enter(self, demand: Demand, tokens: int, capacity: float | None) -> None:
        """Engines evict the least recently used, so a cacheful of new tokens ends a generation."""
        self._written += tokens
        if len(self._new) > GENERATION or (capacity and self._written > capacity):
            self._old, self._new, self._written = self._new, set(), 0
        self._new.update(demand.prefix)
        self._in_use.update(demand.prefix)

    def leave(self, demand: Demand) -> None:
        in_use = self._in_use
        for digest in demand.prefix:
            if (users := in_use.pop(digest)) > 1:
                in_use[digest] = users - 1

    def forget(self) -> None:
        self._new.clear()
        self._old.clear()

    def _has(self, digest: int) -> bool:
        return digest in self._new or digest in self._old or digest in self._in_use


class Homes:
    """The replica that last served each session and each beginning: where to look first."""

    def __init__(self) -> None:
        self._new: dict[int, str] = {}
        self._old: dict[int, str] = {}

    def of(self, demand: Demand) -> str | None:
        if demand.session is not None and (home := self._get(demand.session)):
            return home
        if not demand.prefix:
            return None
        known = _known(demand.prefix, lambda digest: digest in self._new or digest in self._old)
        return self._get(demand.prefix[known - 1]) if known else None

    def note(self, demand: Demand, replica: str) -> None:
        if len(self._new) > GENERATION:
            self._old, self._new = self._new, {}
        self._new.update(dict.fromkeys(demand.prefix, replica))
        if demand.session is not None:
            self._new[demand.session] = replica

    def _get(self, digest: int) -> str | None:
        return self._new.get(digest) or self._old.get(digest)
