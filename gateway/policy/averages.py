"""Small estimators that forget.

They age by the sample rather than by the second wherever they can, so that they behave alike
whether calls take milliseconds or minutes.
"""

import math


class Average:
    """The mean of the first `memory` samples, and from then on an exponentially weighted one."""

    __slots__ = ("_memory", "count", "mean")

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self.count = 0
        """Of samples, up to `memory`."""
        self.mean = 0.0

    def add(self, sample: float) -> None:
        if self.count < self._memory:
            self.count += 1
        self.mean += (sample - self.mean) / self.count


class Rate:
    """An amount per second of busy time, over the last second or ten events, whichever is longer.

    Idle time is left out: it says nothing about how fast things can go.
    """

    __slots__ = ("amount", "seconds")

    def __init__(self, amount: float = 0.0, seconds: float = 0.0) -> None:
        self.amount = amount
        self.seconds = seconds

    def add(self, amount: float, seconds: float) -> None:
        keep = max(math.exp(-seconds), 0.9)
        self.amount = self.amount * keep + amount
        self.seconds = self.seconds * keep + seconds

    def fade(self, keep: float) -> None:
        """Trust what has been measured less, without changing it."""
        self.amount *= keep
        self.seconds *= keep

    def value(self, pending: float = 0.0) -> float:
        """The rate, given `pending` more busy seconds in which nothing has happened yet."""
        return self.amount / max(self.seconds + pending, 1e-6)


class Trend:
    """A rising straight line through recent samples, and how far they stray from it.

    Where the samples all have much the same `x`, the line leans towards the origin instead, but not
    more steeply than a given slope. That slope is also all it has to go by before the first sample.
    """

    __slots__ = ("_covariance", "_slope", "_steepest", "_variance", "count", "error", "x", "y")
    MEMORY = 64

    def __init__(self, steepest: float | None = None) -> None:
        self.count = 0
        self.x = self.y = self.error = self._variance = self._covariance = 0.0
        self._slope, self._steepest = steepest or 0.0, steepest or math.inf

    def add(self, x: float, y: float) -> None:
        if self.count < self.MEMORY:
            self.count += 1
        weight, dx, dy = 1 / self.count, x - self.x, y - self.y
        self.x += dx * weight
        self.y += dy * weight
        self._variance += (dx * (x - self.x) - self._variance) * weight
        self._covariance += (dy * (x - self.x) - self._covariance) * weight
        lean = min(self.y / (self.x + 1), self._steepest)
        trust = self.x * self.x / 4 + 1  # the variance at which samples and `lean` weigh the same
        self._slope = max((self._covariance + trust * lean) / (self._variance + trust), 0.0)
        self.error += (abs(y - self.at(x)) - self.error) * weight

    def at(self, x: float) -> float:
        return max(self.y + self._slope * (x - self.x), 0.0)


class Peak:
    """The largest sample of the last one or two windows."""

    __slots__ = ("_current", "_previous", "_started")

    def __init__(self) -> None:
        self._current = self._previous = 0.0
        self._started = -math.inf

    def add(self, sample: float, now: float, window: float) -> None:
        self.value(now, window)
        self._current = max(self._current, sample)

    def value(self, now: float, window: float) -> float:
        if (age := now - self._started) > window:
            self._previous = self._current if age < 2 * window else 0.0
            self._current, self._started = 0.0, now
        return max(self._current, self._previous)
