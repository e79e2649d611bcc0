"""The last five minutes, for the dashboard and for diagnosis.

Each worker records only its own part, in steps numbered by the machine's monotonic clock. The parts
are put together when somebody asks, so nothing passes between workers while nobody is looking.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from gateway.telemetry.figures import ALL, Figures, Scope, between, total
from gateway.telemetry.samples import Samples

STEP = 2.0
STEPS = 150
RECENT = 15  # steps: long enough to ride out a burst, short enough to see a remedy work

type Step = dict[Scope, Figures]


class Past(NamedTuple):
    steps: dict[int, Step]
    """Of the whole gateway and of each pool, by step number, oldest first."""
    tenants: dict[str, Figures]
    """Over the recent steps only, which bounds what many tenants cost."""

    def of(self, scope: Scope) -> list[Figures]:
        return [step[scope] for step in self.steps.values() if scope in step]

    def recent(self, scope: Scope = ALL) -> Figures:
        return total(self.of(scope)[-RECENT:])


class History:
    def __init__(self, samples: Samples, now: float) -> None:
        self._last = (samples, now)
        self._steps: deque[tuple[int, Step]] = deque(maxlen=STEPS)
        self._tenants: deque[dict[str, Figures]] = deque(maxlen=RECENT)
        self._past: Past | None = None

    def record(self, samples: Samples, now: float) -> None:
        """End a step. Call it once at each multiple of `STEP`."""
        (before, then), self._last, self._past = self._last, (samples, now), None
        step = between(before, samples, now - then)
        tenants = [scope for scope in step if scope[0] == "tenant"]
        self._tenants.append({scope[1]: step.pop(scope) for scope in tenants})
        self._steps.append((int(now // STEP), step))

    def past(self) -> Past:
        if self._past is None:
            parts: defaultdict[str, list[Figures]] = defaultdict(list)
            for tenants in self._tenants:
                for name, figures in tenants.items():
                    parts[name].append(figures)
            self._past = past = Past(dict(self._steps), {})
            seconds = past.recent().seconds
            for name, steps in parts.items():
                past.tenants[name] = total(steps)._replace(seconds=seconds)
        return self._past


def combine(workers: Iterable[Past]) -> Past:
    """Up to the last step that all have ended, so that none seems to have less traffic."""
    pasts = sorted((past for past in workers if past.steps), key=lambda past: -len(past.steps))
    if len(pasts) == 1:
        return pasts[0]
    newest = min((max(past.steps) for past in pasts), default=0)
    steps: defaultdict[int, Step] = defaultdict(dict)
    tenants: dict[str, Figures] = {}
    for past in pasts:
        for number, step in past.steps.items():
            if number <= newest:
                ours = steps[number]
                ours |= {s: ours[s].with_worker(f) if s in ours else f for s, f in step.items()}
        for name, figures in past.tenants.items():
            tenants[name] = tenants[name].with_worker(figures) if name in tenants else figures
    return Past(dict(sorted(steps.items())[-STEPS:]), tenants)
