"""How many calls a replica should have at once, where only a count of calls can say it."""

import math

from gateway.policy.averages import Average, Rate

LONGEST_PAUSE = 30.0  # seconds between tests of a cap, which a restart may have raised
FIRST_LIMIT = 8
DOUBLING = 0.15  # seconds; hundreds of calls are let in within the first second
FORGET = 60.0  # seconds after which an idle replica starts afresh
# Batching at full throughput makes a call a few times slower than it is alone. One measured
# in a crowd has been slowed by that already.
TOLERANCE_ALONE = 4.0
TOLERANCE_IN_A_CROWD = 1.5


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
        ready = 0
        if self._queues and horizon < math.inf:
            ready = math.floor(horizon * self._endings.value(now - self._last_ending))
        return self._count + max(ready, now >= self._test_at)

    def full_at(self, calls: float, now: float, *, queues: bool) -> None:
        if self._count == math.inf:
            self._pause, self._endings, self._last_ending = 1.0, Rate(), now
        elif now >= self._test_at:
            self._pause = min(self._pause * 2, LONGEST_PAUSE)
        self._count, self._queues, self._test_at = max(calls, 1), queues, now + self._pause

    def ran(self, calls: float) -> None:
        if calls > self._count:
            self._count = math.inf

    def accepted(self, calls: float) -> None:
        """An engine that refuses rather than queues has run whatever it did not refuse."""
        if not self._queues:
            self.ran(calls)

    def ended(self, now: float) -> None:
        if self._count < math.inf:
            self._endings.add(1, now - self._last_ending)
            self._last_ending = now


class LatencyLimit:
    """For calls whose progress cannot be seen: a limit from how long finished ones took.

    Time per token grows no faster than concurrency. So a call that took twice its target among `n`
    others suggests `n / 2`, and following such suggestions converges (compare Netflix's gradient
    limiter). Until a call has come back too slow, the limit simply doubles as time passes.
    If fewer calls are no faster, it sinks until one runs alone, which shows what is usual now.
    """

    def __init__(self) -> None:
        self._limit: float | None = None
        self._ramp = (0.0, float(FIRST_LIMIT))  # since when it has been doubling, and from what
        self._recent = Average(8)
        self._usual = math.inf  # the slowness up to which the engine is taken not to be queueing
        self._too_slow_at = 0.0

    def limit(self, now: float) -> float:
        if self._limit is not None:
            return self._limit
        since, start = self._ramp
        return float(start * 2 ** min((now - since) / DOUBLING, 32))

    def woke(self, now: float) -> None:
        """The replica was idle, and is being sent a call."""
        self._ramp = (now, FIRST_LIMIT)
        if now - self._too_slow_at > FORGET:
            self._limit = None

    def finished(
        self, slowness: float, among: float, objective: float, now: float, *, blind: bool
    ) -> None:
        """A call among so many took `slowness` seconds per token, against an `objective`.

        An engine that reports no queue is also taken to have one when it is much slower than usual.
        """
        self._recent.add(slowness)
        mean = self._recent.mean
        tolerable = mean * max(TOLERANCE_ALONE / among**0.25, TOLERANCE_IN_A_CROWD)
        self._usual = tolerable if among <= 1 else min(self._usual, tolerable)
        target = min(objective, self._usual if blind else math.inf)
        suggested = among * target / mean
        if mean > target:
            limit = min(self._limit or math.inf, among)
            excess = max(limit - math.floor(suggested), 0)
            self._limit = max(limit - excess / max(limit / 2, 1), 1.0)
            self._too_slow_at = now
        elif self._limit is None:
            self._ramp = (now, max(2 * among, FIRST_LIMIT))
        elif suggested > self._limit:
            self._limit += min((suggested - self._limit) / max(self._limit / 2, 1), 2.0)
