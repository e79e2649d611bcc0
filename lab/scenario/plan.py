"""The calls of a drill, all decided before it starts.

A plan depends on the scenario, the seed and the capacity, never on a reply. So every arm gets the
same calls: those of a phase at the same times, and those of a closed-loop user in the same order.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile
from pathlib import Path
from random import Random

from lab.errors import LabError
from lab.scenario.call import Call, Passage
from lab.scenario.draw import CallSource
from lab.scenario.schema import SYNTHETIC, Phase, Scenario
from lab.scenario.users import User, users
from lab.traces import synthetic
from lab.traces.arrivals import BLOCK, read_arrivals

MAX_CALLS = 1_000_000  # a plan and its records are held in memory, about a kilobyte a call


@dataclass(frozen=True)
class Plan:
    calls: list[Call]
    phases: list[tuple[str, float, float]]  # name, start, end
    users: Sequence[User] = ()

    @property
    def duration(self) -> float:
        return self.phases[-1][2]

    def phase_at(self, moment: float) -> str:
        return next((name for name, _, end in self.phases if moment < end), self.phases[-1][0])


class Traffic:
    """`salt` changes the calls' text and keys, and nothing else."""

    def __init__(self, scenario: Scenario, seed: int, salt: str = "") -> None:
        self._scenario, self._seed, self._salt = scenario, seed, salt
        self._source = CallSource(scenario, seed, salt)
        shares = {name: t.share for name, t in scenario.tenants.items() if not t.users}
        self._groups, self._shares = list(shares), list(accumulate(shares.values()))

    def plan(self, capacities: Mapping[int, float], without: Sequence[str] = ()) -> Plan:
        """`capacities` has calls per second for each phase that gives a `load`, by position."""
        calls: list[Call] = []
        phases = []
        start = 0.0
        for index, phase in enumerate(self._scenario.phases):
            rate = phase.load * capacities[index] if phase.load else phase.rate or 0
            new = self._arrivals(phase, rate, MAX_CALLS - len(calls)) if phase.has_arrivals else []
            end = start + (phase.duration or new[-1].at)
            for call in new:
                call.at, call.phase = call.at + start, phase.name
            calls += new
            phases.append((phase.name, start, end))
            start = end
        looping = [
            user
            for group, tenant in self._scenario.tenants.items()
            if tenant.users and group not in without
            for user in users(self._scenario, group, self._seed, self._salt)
        ]
        return Plan([call for call in calls if call.group not in without], phases, looping)

    def draw(self, phase: Phase, at: float = 0) -> Call:
        call = self._source.draw(self._group(), phase.mix)
        call.at = at
        return call

    def _arrivals(self, phase: Phase, rate: float, room: int) -> list[Call]:
        if phase.trace:
            calls = list(islice(self._replayed(phase, phase.trace), room + 1))
            if not calls:
                raise LabError(f"{phase.trace}: no calls to replay")
            count = len(calls)
        else:
            count = phase.calls or max(1, round(rate * phase.duration))
        if count > room:
            raise LabError(f"phase '{phase.name}' takes the drill past {MAX_CALLS:,} calls")
        if phase.trace:
            return calls
        # Poisson arrivals, given their number: seeds differ in timing, not in load.
        times = sorted(self._source.rng.uniform(0, phase.duration) for _ in range(count))
        return [self.draw(phase, at) for at in times]

    def _replayed(self, phase: Phase, trace: str) -> Iterator[Call]:
        if trace == SYNTHETIC:  # each such phase has conversations of its own
            draw = self._source.rng.getrandbits(24)
            rows, salt = synthetic.arrivals(Random(draw)), f"{self._salt}{draw:x}-"
        else:
            rows, salt = read_arrivals(Path(trace)), self._salt
        end = phase.duration * phase.speed
        for row in takewhile(lambda row: not end or row.at <= end, rows):
            # The last block, which is seldom full, is the call's own.
            shared = tuple(Passage("system", f"{salt}{n}:", BLOCK) for n in row.blocks[:-1])
            own = row.prompt - BLOCK * len(shared)
            call = self._source.traced(self._group(), shared, own, row.output)
            call.at = row.at / phase.speed
            yield call

    def _group(self) -> str:
        return self._source.rng.choices(self._groups, cum_weights=self._shares)[0]
