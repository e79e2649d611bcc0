"""A budget on clients' retries, after Finagle's `RetryBudget`.

In any window, retries are at most a share of first attempts plus a floor. So they cannot multiply
the load, and a storm ends; the price is the calls that give up.
"""

from collections import deque

from lab.scenario.schema import RetryBudget


class Budget:
    def __init__(self, settings: RetryBudget) -> None:
        self._settings = settings
        self._first_attempts: deque[float] = deque()
        self._retries: deque[float] = deque()

    def deposit(self, now: float) -> None:
        self._first_attempts.append(now)

    def withdraw(self, now: float) -> bool:
        """Take one retry, if there is one to take."""
        for times in (self._first_attempts, self._retries):
            while times and times[0] <= now - self._settings.window:
                times.popleft()
        allowed = self._settings.share * len(self._first_attempts) + self._settings.floor
        if len(self._retries) + 1 > allowed:
            return False
        self._retries.append(now)
        return True
