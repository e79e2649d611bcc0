"""Finding a peer's best limits on this machine, one setting after another, by hill climbing."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

from lab.scenario.schema import SMG_PLACES, Arm, Tunable

SEED = 0  # not one that a drill uses by default, so the winner's luck is not reported as its figure
LENGTH = 0.5  # of the drill's phases
_STEP = 1.4  # two steps double a value
_MOST_STEPS = 8  # in one direction


@dataclass
class Trial:
    arm: str
    settings: str
    goodput: float
    high_goodput: float  # of the high-priority tenants
    chosen: bool = False

    def merit(self, key: Tunable) -> tuple[float, ...]:
        """Settings that exist to protect high priority are judged by that first."""
        return (
            (self.high_goodput, self.goodput) if key in ("reserved", "preempt") else (self.goodput,)
        )


class Tried(NamedTuple):
    arm: Arm
    trial: Trial


def search(arm: Arm) -> Generator[Arm, Trial, Arm]:
    """Yields arms to try, is sent how each did, and returns the best.

    An engine's speed drifts, and a limit that is just too high does well in a good minute and
    collapses in a bad one. So the two best values of a setting run again, and the worse of each
    one's two runs decides.
    """
    best = Tried(arm, (yield arm))
    for key in arm.tune:
        tried = yield from _climb(best, key)
        finalists = sorted(tried, key=lambda each: each.trial.merit(key), reverse=True)[:2]
        again = []
        for finalist in finalists:
            again.append(Tried(finalist.arm, (yield finalist.arm)))
        best, _ = max(
            zip(again, finalists, strict=True),
            key=lambda runs: min(run.trial.merit(key) for run in runs),
        )
    return best.arm


def _climb(start: Tried, key: Tunable) -> Generator[Arm, Trial, list[Tried]]:
    """Up and then down from the start, each for as long as it gains."""
    tried = [start]
    for factor in (_STEP,) if key == "preempt" else (_STEP, 1 / _STEP):
        last = start
        for _ in range(1 if key == "preempt" else _MOST_STEPS):
            if (arm := _stepped(last.arm, key, factor)) == last.arm:
                break
            before, last = last.trial, Tried(arm, (yield arm))
            tried.append(last)
            hopeful = factor < 1 and not before.goodput  # nothing on time: a lower limit may help
            if last.trial.merit(key) <= before.merit(key) and not hopeful:
                break
    return tried


def _stepped(arm: Arm, key: Tunable, factor: float) -> Arm:
    value = arm.setting(key) or 0
    if key == "preempt":
        return arm.with_setting(key, not value)
    if key == "queue_timeout":
        return arm.with_setting(key, float(f"{value * factor:.2g}"))
    whole = max(round(value * factor), value + 1) if factor > 1 else max(round(value * factor), 1)
    capped = key == "per_replica" and arm.reserved
    return arm.with_setting(key, min(whole, SMG_PLACES) if capped else whole)


def describe(arm: Arm) -> str:
    return ", ".join(f"{key} {arm.setting(key)}" for key in arm.tune)
