"""A whole drill: measure capacity, tune the peers, then run and score each arm with each seed."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lab.drill import tuning
from lab.drill.results import Results
from lab.drill.run import run
from lab.drill.score import Score, score
from lab.drill.stage import Stage, Target, stage_at, start_stage
from lab.drill.tuning import Trial
from lab.errors import LabError
from lab.fleet.peers import is_missing
from lab.fleet.processes import Processes
from lab.fleet.supply import OwnFleet, Supply
from lab.load import capacity
from lab.scenario.plan import Traffic
from lab.scenario.schema import Arm, Engine, Phase, Scenario
from lab.scenario.variants import for_arm, resized

_PLAIN = Arm(via="direct")
_UNSHED = Arm(via="direct", engine=Engine(shed_waiting=None, shed_kv=None))


@dataclass
class Drill:
    """It fills in `results` as it goes, so that an interruption costs only the run under way."""

    results: Results
    scenario: Scenario
    arms: Mapping[str, Arm | Target]
    seeds: Sequence[int]
    folder: Path
    console: Console
    own: OwnFleet | None = None
    capacity: float | None = None  # given by the user, in place of a measurement
    remeasure: bool = False
    _rates: dict[int, float] = field(default_factory=dict)  # capacity, by the phase's position

    async def conduct(self) -> None:
        arms = {name: arm for name, arm in self.arms.items() if self._can_run(name, arm)}
        if not arms:
            raise LabError("no arm is left to run")
        async with Supply(self.own, self.folder / "logs") as self._supply:
            await self._find_capacities()
            for name, arm in arms.items():
                if isinstance(arm, Arm) and arm.tune:
                    arms[name] = await self._tuned(name, arm)
            for seed in self.seeds:  # arms alternate, so a noisy minute does not fall on one alone
                for name, arm in arms.items():
                    if found := await self._run(
                        name, self.scenario, arm, seed, f"seed {seed}", str(seed)
                    ):
                        self.results.runs.append(found)

    def _can_run(self, name: str, arm: Arm | Target) -> bool:
        if isinstance(arm, Arm) and is_missing(arm):
            self._note(f"{name}: skipped, because {arm.via} is not on PATH")
        elif isinstance(arm, Arm) and self.own and arm.engine.model_fields_set:
            self._note(f"{name}: skipped, because it changes the options of the engines")
        else:
            return True
        return False

    def _note(self, text: str) -> None:
        self.results.notes.append(text)
        self.console.print(text, style="yellow")

    def _salt(self, arm: Arm | Target) -> str:
        """A server that outlives a run may remember its prompts and keys."""
        lasting = isinstance(arm, Target) or self._supply.reuses(self.scenario)
        return secrets.token_hex(2) if lasting else ""

    async def _find_capacities(self) -> None:
        by_mix: dict[str, float] = {}
        for index, phase in enumerate(self.scenario.phases):
            if phase.load:
                if str(phase.mix) not in by_mix:
                    by_mix[str(phase.mix)] = self.capacity or await self._capacity(phase)
                self._rates[index] = self.results.capacity[phase.name] = by_mix[str(phase.mix)]

    async def _capacity(self, phase: Phase) -> float:
        """That of a real engine drifts, and is measured every time."""
        scenario, lasting = self.scenario, self._supply.reuses(self.scenario)
        rate = None if self.remeasure or lasting else capacity.remembered(scenario, phase)
        if rate is None:
            self.console.print(f"Measuring capacity for phase '{phase.name}'")
            plain, _ = for_arm(scenario.model_copy(update={"time_scale": 1}), _UNSHED)
            async with self._supply.engines(plain, self.folder / "logs/capacity") as fleet:
                rate = await capacity.measure(plain, phase, fleet, self._salt(_UNSHED))
            if not lasting:
                capacity.remember(scenario, phase, rate)
        return rate if self.own else rate / scenario.time_scale

    async def _tuned(self, name: str, arm: Arm) -> Arm:
        shorter, search = resized(self.scenario, tuning.LENGTH), tuning.search(arm)
        trials: dict[str, Trial] = {}
        try:
            candidate = next(search)
            while True:
                settings = tuning.describe(candidate)
                log = f"tuning-{len(self.results.tuning) + 1}"
                found = await self._run(
                    name, shorter, candidate, tuning.SEED, f"trying {settings}", log
                )
                if found is None:
                    return arm
                high = sum(
                    tally.goodput
                    for tenant, tally in found.tenants.items()
                    if shorter.tenants[tenant].priority == "high"
                )
                trials[settings] = Trial(name, settings, found.total.goodput, high)
                self.results.tuning.append(trials[settings])
                candidate = search.send(trials[settings])
        except StopIteration as end:
            best: Arm = end.value
        trials[tuning.describe(best)].chosen = True
        return best

    async def _run(
        self, name: str, scenario: Scenario, arm: Arm | Target, seed: int, purpose: str, log: str
    ) -> Score | None:
        label, salt = f"{name}, {purpose}", self._salt(arm)
        scenario, scaled = for_arm(scenario, arm if isinstance(arm, Arm) else _PLAIN)
        plan = Traffic(scenario, seed, salt).plan(self._rates, scaled.without)
        self.results.phases = plan.phases
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        quiet = not self.console.is_terminal
        bar = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2, disable=quiet
        )
        task = bar.add_task(label, total=None if plan.users else len(plan.calls))
        front = scaled if isinstance(arm, Arm) else arm
        logs = self.folder / "logs" / f"{name}-{log}"
        try:
            with bar:
                async with self._stage(scenario, front, logs) as (processes, stage):
                    seen = await run(
                        processes, stage, scenario, plan, seed, lambda _: bar.advance(task)
                    )
        except asyncio.CancelledError:
            self.results.notes.append(f"Interrupted during {label}.")
            raise
        except LabError as error:  # the other arms' figures are still worth having
            self.results.failed = True
            self._note(f"{label}: {error}")
            return None
        self.results.failed |= bool(seen.dead)
        found = score(name, seed, scenario, plan, seen)
        total = found.total
        self.console.print(
            f"{label}: {total.on_time} on time, {total.late} late, {total.lost} lost"
        )
        return found

    @asynccontextmanager
    async def _stage(
        self, scenario: Scenario, arm: Arm | Target, logs: Path
    ) -> AsyncIterator[tuple[Processes, Stage]]:
        if isinstance(arm, Target):
            async with Processes(logs) as processes:
                yield processes, await stage_at(processes, scenario, arm)
        else:
            async with self._supply.engines(scenario, logs) as fleet, Processes(logs) as processes:
                yield processes, await start_stage(processes, scenario, arm, fleet)
