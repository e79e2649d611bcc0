"""A replica's time per token, against the strictest objective among its calls.

Every prompt that an engine takes on slows all its streams until it is computed. So the gateway
sends the next one only while the last few steps were fast enough, which holds each stream's mean
just under its objective without any model of the engine.
"""

import math
from collections import defaultdict

STEPS = 8  # how many of the engine's steps the measurement spans
MARGIN = 0.9  # prompts that are already on their way will push it up further


class Pace:
    def __init__(self) -> None:
        self.seconds = 0.0
        """Per token, lately. 0 until it has been measured."""
        self.best = math.inf
        """That of a call which runs alone, or the best that it has been since."""
        self._idle_known = False
        self._objectives: defaultdict[float, int] = defaultdict(int)

    def enter(self, objective: float | None) -> None:
        if objective:
            self._objectives[objective] += 1

    def leave(self, objective: float | None) -> None:
        if objective and (users := self._objectives.pop(objective)) > 1:
            self._objectives[objective] = users - 1

    def add(self, seconds: float, tokens: float, streams: float, *, alone: bool) -> None:
        """`tokens` took `seconds` each, with so many `streams` taking turns.

        A stream is not `alone` while another call's prompt is being computed beside it.
        """
        weight = min(tokens / (STEPS * streams), 1)
        self.seconds += (seconds - self.seconds) * (weight if self.seconds else 1)
        if not alone:
            self.best = min(self.best, self.seconds)
        elif self._idle_known:
            self.best += (seconds - self.best) * weight
        else:
            self.best, self._idle_known = seconds, True

    def target(self, objective: float | None = None) -> float:
        """What to stay under. An objective that an idle replica misses too throttles nobody."""
        floor = self.best if self._idle_known else 0.0
        strictest = objective if objective and objective > floor else math.inf
        for other in self._objectives:
            if floor < other < strictest:
                strictest = other
        return strictest * MARGIN

    def unattainable(self, objective: float | None) -> bool:
        return objective is not None and self._idle_known and objective <= self.best
