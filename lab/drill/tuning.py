"""Finding a peer's best limits on this machine, one setting after another, by hill climbing."""

from collections.abc import Generator
from dataclasses import dataclass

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


def search(arm: Arm) -> Generator[Arm, Trial, Arm]:
    """Yields arms to try, is sent how each did, and returns the best.

    Both directions are always tried, so that one lucky run cannot hide the better one.
    """
    best, highest = arm, (yield arm)
    for key in arm.tune:
        start = best
        for factor in (_STEP,) if key == "preempt" else (_STEP, 1 / _STEP):
            candidate = start
            for _ in range(1 if key == "preempt" else _MOST_STEPS):
                if (candidate := _stepped(previous := candidate, key, factor)) == previous:
                    break
                trial = yield candidate
                if trial.merit(key) > highest.merit(key):
                    best, highest = candidate, trial
                elif highest.goodput or factor > 1:  # if nothing is on time, lower limits may help
                    break
    return best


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
