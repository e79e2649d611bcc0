"""Where an engine stops being useful, for one shape of request.

Concurrency doubles until the walls have shown themselves; the first one is then narrowed down by
bisection. Nothing here does I/O: steps come from the function that is passed in.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from lab.report.spread import Spread

WALLS = ("saturation", "objective", "memory", "failures")
CEILING = "the ceiling of the sweep"  # what limits a capacity when no wall does
SATURATED = 1.05  # doubling the concurrency adds less than this
_PRECISION = 0.05  # of a bisection; steps that are closer differ by less than their noise


@dataclass(frozen=True)
class Step:
    """What one level of concurrency gave. Figures that the engine does not report are None."""

    concurrency: int
    calls_per_s: float
    first_token: Spread
    per_token: Spread
    kv_usage: float | None = None  # these three are peaks
    waiting: float | None = None
    running: float | None = None
    preemptions: float | None = None
    failures: int = 0
    failure: str = ""  # the reason for the first


@dataclass(frozen=True)
class Goal:
    """The objective, which nine calls in ten must meet."""

    ttft: float
    tpot: float

    def walls_at(self, step: Step) -> list[str]:
        slow = (step.first_token.p90 or 0) > self.ttft or (step.per_token.p90 or 0) > self.tpot
        hit = {"objective": slow, "memory": step.preemptions, "failures": step.failures}
        return [wall for wall, reached in hit.items() if reached]


@dataclass(frozen=True)
class Envelope:
    steps: list[Step]  # by concurrency
    walls: dict[str, int]  # the least concurrency at which each was seen
    capacity: Step | None  # None: even one call at a time hits a wall
    limited_by: str


class _Search:
    def __init__(self, measure: Callable[[int], Awaitable[Step]], goal: Goal) -> None:
        self._measure, self._goal = measure, goal
        self.steps: dict[int, Step] = {}

    def walls(self) -> dict[str, int]:
        """Those that a single step can show, which is all but saturation."""
        downwards = sorted(self.steps.items(), key=lambda item: -item[0])
        return {wall: level for level, step in downwards for wall in self._goal.walls_at(step)}

    async def double(self, ceiling: int) -> Step | None:
        """Returns the first step that doubling did not improve on."""
        saturated, level = None, 1
        while True:
            step = self.steps[level] = await self._measure(level)
            if step.failures:
                return saturated
            half = None if level % 2 else self.steps.get(level // 2)
            if half and not saturated and step.calls_per_s < half.calls_per_s * SATURATED:
                saturated = half
            # While the batch still grows, so does its KV, and the memory wall may lie ahead.
            growing = half and (step.running or 0) > (half.running or 0) * SATURATED
            walls = self.walls()
            all_seen = saturated and "objective" in walls and ("memory" in walls or not growing)
            if all_seen or level == ceiling:
                return saturated
            level = min(2 * level, ceiling)

    async def narrow(self, reached: Callable[[Step], object]) -> tuple[int, int]:
        """The last concurrency before `reached` holds (0 if there is none), and the first after."""
        high = min(level for level, step in self.steps.items() if reached(step))
        low = max((level for level in self.steps if level < high), default=0)
        while high - low > max(1, low * _PRECISION):
            middle = (low + high) // 2
            self.steps[middle] = await self._measure(middle)
            low, high = (low, middle) if reached(self.steps[middle]) else (middle, high)
        return low, high


async def explore(measure: Callable[[int], Awaitable[Step]], goal: Goal, ceiling: int) -> Envelope:
    search = _Search(measure, goal)
    saturated = await search.double(ceiling)
    saturation = saturated.concurrency if saturated else math.inf
    blocked = min(search.walls().values(), default=math.inf)
    limits = [(ceiling, CEILING)]
    if saturated and saturation <= blocked:
        plateau = max(saturated.calls_per_s, search.steps[2 * saturated.concurrency].calls_per_s)
        _, saturation = await search.narrow(lambda step: step.calls_per_s * SATURATED > plateau)
        limits.insert(0, (saturation, "saturation"))
    if search.walls() and min(search.walls().values()) <= saturation:
        usable, blocked = await search.narrow(goal.walls_at)
        limits.insert(0, (usable, goal.walls_at(search.steps[blocked])[0]))
    usable, limited_by = min(limits, key=lambda limit: limit[0])
    walls = search.walls() | ({"saturation": int(saturation)} if saturated else {})
    steps = [step for _, step in sorted(search.steps.items())]
    return Envelope(steps, walls, search.steps.get(usable), limited_by)
