"""A bounded resource, such as bytes or descriptors, that is shared by priority.

After every change, the holds add up to at most the limit. Nothing waits for room: when a hold grows
past the limit, one is evicted, which may be the one that grew. The victim comes from

1. the lowest class that holds more than a small guaranteed share, so that no class is shut out;
2. that class's tenant that holds the most;
3. its oldest cached item, or else its largest hold. Sizes within a power of two count as equal, and
   the newest of those goes, so that a flood of like requests cannot keep any from finishing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.policy.account import Priority
from gateway.policy.reasons import Reason, Refusal, Refused

GUARANTEED = 1 / 8  # of the limit, for each class

type Owner = tuple[Priority, str]
"""A class and a tenant."""
type OnEvict = Callable[[Refusal], None]


@dataclass(slots=True)
class _Share:
    """What one owner holds, oldest first."""

    size: int = 0
    in_use: dict[Hold, None] = field(default_factory=dict)
    cached: dict[Hold, None] = field(default_factory=dict)


class Budget:
    def __init__(
        self, reason: Reason, setting: str, notify: Callable[[OnEvict, Refusal], object]
    ) -> None:
        """`notify` has a victim's `on_evict` called, and must not change the budget meanwhile."""
        self.limit = 0
        self.used = 0
        self._reason = reason
        self._setting = setting
        self._notify = notify
        self._shares: dict[Owner, _Share] = {}

    @property
    def refusal(self) -> Refusal:
        return Refusal(self._reason, f"{self._setting}={self.limit}")

    def resize(self, hold: Hold, size: int, *, cached: bool = False) -> bool:
        """False if the hold has been evicted, now or earlier. At size 0 it is not tracked."""
        if hold.evicted:
            return False
        if (share := self._shares.get(hold.owner)) is None:
            share = self._shares[hold.owner] = _Share()
        if hold.size and (not size or cached != hold.cached):
            del (share.cached if hold.cached else share.in_use)[hold]
        if size:
            (share.cached if cached else share.in_use)[hold] = None
        growth, hold.size, hold.cached = size - hold.size, size, cached
        share.size += growth
        self.used += growth
        if not share.size:
            del self._shares[hold.owner]
        while growth > 0 and self.used > self.limit and not hold.evicted:
            self._evict(hold if size > self.limit else self._victim())
        return not hold.evicted

    def _victim(self) -> Hold:
        by_class = dict.fromkeys(Priority, 0)
        for (priority, _), share in self._shares.items():
            by_class[priority] += share.size
        lowest = max(p for p, size in by_class.items() if size > GUARANTEED * self.limit)
        shares = (share for owner, share in self._shares.items() if owner[0] is lowest)
        largest = max(shares, key=lambda share: share.size)
        if largest.cached:
            return next(iter(largest.cached))
        return max(reversed(largest.in_use), key=lambda hold: hold.size.bit_length())

    def _evict(self, hold: Hold) -> None:
        if hold.on_evict is not None:
            self._notify(hold.on_evict, self.refusal)
        hold.release()
        hold.evicted = True


@dataclass(slots=True, eq=False)
class Hold:
    """One request's, call's or reply's part of a budget."""

    budget: Budget
    owner: Owner
    on_evict: OnEvict | None = None
    size: int = 0
    cached: bool = False
    """Nobody is using it: it is only kept in case a retry comes."""
    evicted: bool = False

    def require(self, size: int) -> None:
        if not self.budget.resize(self, size):
            raise Refused(self.budget.refusal)

    def release(self) -> None:
        self.on_evict = None  # which usually refers back to this
        if self.size:
            self.budget.resize(self, 0)
