"""Finding a peer's best limits on this machine, one setting after another, by hill climbing."""

from collections.abc import Generator

from lab.scenario.schema import Arm, Tunable

SEED = 0  # not one that a drill uses by default, so the winner's luck is not reported as its figure
LENGTH = 0.5  # of the drill's phases
_STEP = 1.4  # two steps double a value
_MOST_STEPS = 8  # in one direction


def search(arm: Arm) -> Generator[Arm, float, Arm]:
    """Yields arms to try, is sent the goodput of each, and returns the best."""
    best, highest = arm, (yield arm)
    for key in arm.tune:
        for factor in (_STEP,) if key == "preempt" else (_STEP, 1 / _STEP):
            start = candidate = best
            for _ in range(1 if key == "preempt" else _MOST_STEPS):
                if (candidate := _stepped(previous := candidate, key, factor)) == previous:
                    break
                goodput = yield candidate
                if goodput > highest:
                    best, highest = candidate, goodput
                elif highest or factor > 1:  # while nothing is on time, lower limits may yet help
                    break
            if best != start:
                break
    return best


def _stepped(arm: Arm, key: Tunable, factor: float) -> Arm:
    value = arm.setting(key) or 0
    if key == "preempt":
        return arm.with_setting(key, not value)
    if key == "queue_timeout":
        return arm.with_setting(key, float(f"{value * factor:.2g}"))
    return arm.with_setting(key, max(1, round(value * factor), (value + 1) * (factor > 1)))


def describe(arm: Arm) -> str:
    return ", ".join(f"{key} {arm.setting(key)}" for key in arm.tune)
