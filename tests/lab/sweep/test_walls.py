"""The search, on an engine whose walls follow from the timing model by hand.

A step takes 8 ms and 0.3 ms for each sequence, so n calls get n / (8 + 0.3 n) tokens a millisecond,
up to the batch cap. Past the cap they queue.
"""

import pytest

from lab.report.spread import spread
from lab.sweep.walls import Goal, Step, explore

LOOSE = Goal(ttft=1000, tpot=1000)


def engine(batch=256, fits=10**6, accepts=10**6):
    async def measure(n):
        running = min(n, batch)
        token = 0.008 + 0.0003 * running
        rate = running / token / 100
        waited = (n - running) / rate
        return Step(
            n,
            rate,
            first_token=spread([token + waited]),
            per_token=spread([token]),
            running=running,
            preemptions=max(0, running - fits),
            failures=max(0, n - accepts),
        )

    return measure


@pytest.mark.parametrize(
    ("measure", "goal", "wall", "capacity"),
    [
        (engine(), Goal(ttft=1, tpot=0.0201), "objective", 40),  # 8 + 0.3 x 40 = 20 ms
        (engine(fits=23), LOOSE, "memory", 23),
        (engine(accepts=11), LOOSE, "failures", 11),
        (engine(batch=16), LOOSE, "saturation", 15),  # 15 get 96% of what 16 get, and 14 get 92%
        (engine(batch=16, fits=15), LOOSE, "saturation", 15),
        (engine(batch=16, fits=12), LOOSE, "memory", 12),
        (engine(batch=1), LOOSE, "saturation", 1),
    ],
)
async def test_capacity_is_the_first_wall(measure, goal, wall, capacity):
    found = await explore(measure, goal, ceiling=1024)
    assert (found.limited_by, found.capacity.concurrency) == (wall, capacity)


async def test_later_walls_are_named_too():
    found = await explore(engine(batch=64, fits=40), Goal(ttft=1, tpot=0.012), ceiling=1024)
    assert found.walls == {"objective": 14, "memory": 64, "saturation": 64}


async def test_an_objective_that_one_call_misses_leaves_no_capacity():
    found = await explore(engine(), Goal(ttft=1, tpot=0.005), ceiling=4)
    assert (found.capacity, found.limited_by) == (None, "objective")


async def test_the_ceiling_is_not_mistaken_for_a_wall():
    found = await explore(engine(), LOOSE, ceiling=33)
    assert (found.walls, found.capacity.concurrency) == ({}, 33)
