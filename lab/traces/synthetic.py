"""Stand-ins for two public traces, drawn from the percentiles of each.

Sessions follow 532 Claude Code conversations of github.com/callanjfox/kv-cache-tester (Callan Fox,
WEKA). Arrivals follow the hour of chat in Mooncake's FAST'25 release. Each value is drawn alone, so
what ties one to another in the recordings is lost.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import count
from random import Random

from lab.traces.arrivals import BLOCK, Arrival
from lab.traces.sessions import Session, Turn

_RANKS = (0, 1, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)
type Percentiles = tuple[float, ...]  # the values at those ranks

_SESSIONS = 532
_TURNS = (3, 3, 7, 20, 47, 98, 156, 234, 330, 514, 514)
_FIRST_INPUT = (
    6340,
    10_200,
    15_400,
    18_700,
    23_300,
    103_000,
    253_000,
    378_000,
    716_000,
    846_000,
    846_000,
)
_GROWTH = (1, 106, 187, 329, 647, 1550, 3610, 6260, 15_000, 50_100, 235_000)
_AGENT_OUTPUT = (1, 57, 103, 135, 214, 430, 901, 1550, 3660, 8220, 18_200)
_PAUSE = (1, 2, 4, 6, 10, 34, 167, 452, 3080, 20_300, 77_600)
# A turn keeps only the system prompt if it rewrites the history, or compacts it. A session is
# compacted near the end of a 200,000-token window, unless it began beyond that, in a larger one.
_SYSTEM_PROMPT, _REWRITES = 14_000, 0.013
_COMPACTED_AT, _COMPACTED_TO = (165_000, 900_000), 0.3

_RATE = 3.4  # calls a second
_FIRST_PROMPT = (891, 894, 905, 1340, 5260, 13_100, 25_600, 38_500, 89_900, 121_000, 126_000)
_CHAT_OUTPUT = (1, 3, 24, 156, 350, 472, 597, 698, 1120, 2000, 2000)
# Some calls extend an earlier one: so many seconds later, and by so many tokens.
_FOLLOW_UPS = 0.39
_RETURNS_AFTER = (1, 12, 42, 66, 123, 264, 483, 618, 1480, 2670, 3030)
_FOLLOW_UP = (1, 1, 304, 534, 829, 3500, 9740, 14_800, 26_800, 65_200, 95_000)


def _draw(rng: Random, values: Percentiles) -> float:
    """Between two ranks the value grows geometrically, as these tails do."""
    rank = rng.random() * 100
    n = bisect_right(_RANKS, rank) - 1
    way = (rank - _RANKS[n]) / (_RANKS[n + 1] - _RANKS[n])
    return values[n] * math.pow(values[n + 1] / values[n], way)


def sessions(rng: Random) -> list[Session]:
    return [_session(rng) for _ in range(_SESSIONS)]


def _session(rng: Random) -> Session:
    size, reused, pause = round(_draw(rng, _FIRST_INPUT)), 0, 0.0
    limit = next(limit for limit in _COMPACTED_AT if limit > size)
    turns = []
    for _ in range(round(_draw(rng, _TURNS))):
        turns.append(Turn(size, reused, round(_draw(rng, _AGENT_OUTPUT)), pause))
        reused, pause = size, _draw(rng, _PAUSE)
        if size > limit or rng.random() < _REWRITES:
            reused = min(reused, _SYSTEM_PROMPT)
        if size > limit:
            size = round(size * _COMPACTED_TO)
        size += round(_draw(rng, _GROWTH))
    return turns


def arrivals(rng: Random) -> Iterator[Arrival]:
    """Without end. Every prompt begins with block 0, as every one in the recording does."""
    earlier: list[Arrival] = []
    names, at = count(1), 0.0
    while True:
        shared: tuple[int, ...] = (0,)
        size = round(_draw(rng, _FIRST_PROMPT))
        then = at - _draw(rng, _RETURNS_AFTER)
        if rng.random() < _FOLLOW_UPS and then > 0:
            parent = earlier[bisect_left(earlier, then, key=lambda call: call.at) - 1]
            longer = parent.prompt // BLOCK * BLOCK + round(_draw(rng, _FOLLOW_UP))
            if longer <= _FIRST_PROMPT[-1]:
                shared, size = parent.blocks[: parent.prompt // BLOCK], longer
        own = (next(names) for _ in range(math.ceil(size / BLOCK) - len(shared)))
        earlier.append(Arrival(at, size, round(_draw(rng, _CHAT_OUTPUT)), (*shared, *own)))
        yield earlier[-1]
        at += rng.expovariate(_RATE)
