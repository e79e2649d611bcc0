"""How many calls a replica should have at once, where only a count of calls can say it."""

import math

from gateway.policy.averages import Average, Rate

FIRST_LIMIT = 8
DOUBLING = 0.15  # seconds; hundreds of calls are let in within the first second
TOLERANCE = 4.0  # batching at full throughput makes a call a few times slower than it is alone


class Slots:
    """An engine's own cap on calls, found by running into it.

    It is put to the test with one extra call, ever more rarely, and dropped if that call runs.
    """

    def __init__(self) -> None:
        self._count = math.inf
        self._queues = False
        self._pause = 1.0
        self._test_at = 0.0
        self._endings = Rate()
        self._last_ending = 0.0

    def limit(self, horizon: float, now: float) -> float:
        """In an engine that queues, a call may stand ready for each slot that is about to free."""
        if self._count == math.inf:
            return math.inf
        ready = math.floor(horizon * self._endings.value(now - self._last_ending)) * self._queues
        return self._count + max(ready, now >= self._test_at)

    def full_at(self, calls: float, now: float, *, queues: bool) -> None:
        if self._count == math.inf:
            self._pause, self._endings, self._last_ending = 1.0, Rate(), now
        elif now >= self._test_at:
            self._pause = min(self._pause * 2, 600.0)
        self._count, self._queues, self._test_at = max(calls, 1), queues, now + self._pause

    def ran(self, calls: float) -> None:
        if calls > self._count:
            self._count = math.inf

    def ended(self, now: float) -> None:
        if self._count < math.inf:
            self._endings.add(1, now - self._last_ending)
            self._last_ending = now


class LatencyLimit:
    """For calls whose progress cannot be seen: a limit from how long finished ones took.

    Time per token grows no faster than concurrency. So a call that took twice its target among `n`
    others suggests `n / 2`, and following such suggestions converges (compare Netflix's gradient
    limiter). Before any call has been answered, the limit doubles as time passes.
    """

    def __init__(self) -> None:
        self._limit = math.inf
        self._first_sent: float | None = None
        self._recent = Average(8)
        self._best = math.inf

    def limit(self, now: float) -> float:
        if self._recent.count:
            return self._limit
        if self._first_sent is None:
            return FIRST_LIMIT
        return float(FIRST_LIMIT * 2 ** min((now - self._first_sent) / DOUBLING, 32))

    def sent(self, now: float, *, alone: bool) -> None:
        if alone:
            self._first_sent = now

    def finished(
        self, slowness: float, among: float, objective: float, now: float, *, blind: bool
    ) -> None:
        """A call among so many took `slowness` seconds per token, against an `objective`.

        An engine that reports no queue is also taken to have one when it is much slower than usual.
        """
        self._limit = self.limit(now)
        self._recent.add(slowness)
        self._best = self._recent.mean if among <= 1 else min(self._best, self._recent.mean)
        target = min(objective, TOLERANCE * self._best if blind else math.inf)
        suggested = max(among * target / self._recent.mean, 2.0)
        if self._recent.mean > target:
            limit = min(self._limit, among)
            self._limit = min(self._limit, limit + (suggested - limit) / max(limit / 2, 1))
        elif suggested > self._limit:
            self._limit += min((suggested - self._limit) / max(self._limit / 2, 1), 2.0)
