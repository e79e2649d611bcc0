"""A whole drill: measure capacity, then run and score each arm with each seed."""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lab.drill.run import run
from lab.drill.score import Score, score
from lab.drill.stage import Target
from lab.errors import LabError
from lab.fleet.peers import is_missing
from lab.load import capacity
from lab.scenario.plan import Traffic
from lab.scenario.schema import Arm, Phase, Scenario
from lab.scenario.variants import for_arm


@dataclass
class Results:
    name: str
    about: str
    capacity: dict[str, float] = field(default_factory=dict)  # calls per second, by phase
    phases: list[tuple[str, float, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # arms that were skipped or failed, and why
    failed: bool = False  # an arm could not run, or a server died
    runs: list[Score] = field(default_factory=list)

    @property
    def summary(self) -> str:
        seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in self.runs)))
        rates = ", ".join(dict.fromkeys(f"{rate:.1f}" for rate in self.capacity.values()))
        parts = self.about, f"Seeds: {seeds}.", rates and f"Capacity: {rates} calls/s."
        return " ".join(filter(None, parts))

    @property
    def warnings(self) -> list[str]:
        own = [f"{run.arm}, seed {run.seed}: {text}" for run in self.runs for text in run.warnings]
        return self.notes + own

    def by_arm(self) -> dict[str, list[Score]]:
        return {run.arm: [r for r in self.runs if r.arm == run.arm] for run in self.runs}


@dataclass(frozen=True)
class Drill:
    """It fills in `results` as it goes, so that an interruption costs only the run under way."""

    results: Results
    scenario: Scenario
    arms: Mapping[str, Arm | Target]
    seeds: Sequence[int]
    folder: Path
    console: Console
    capacity: float | None = None  # given by the user, in place of a measurement
    remeasure: bool = False

    async def conduct(self) -> None:
        arms = dict(self.arms)
        for name, arm in self.arms.items():
            if isinstance(arm, Arm) and is_missing(arm):
                self._note(f"{name}: skipped, because {arm.via} is not on PATH")
                del arms[name]
        if not arms:
            raise LabError("no arm is left to run")
        rates = await self._capacities()
        self.results.capacity = {self.scenario.phases[n].name: rate for n, rate in rates.items()}
        for seed in self.seeds:  # arms alternate, so a noisy minute does not fall on one alone
            for name, arm in arms.items():
                try:
                    await self._run(name, arm, seed, rates)
                except asyncio.CancelledError:
                    self.results.notes.append(f"Interrupted during {name}, seed {seed}.")
                    raise

    def _note(self, text: str) -> None:
        self.results.notes.append(text)
        self.console.print(text, style="yellow")

    async def _capacities(self) -> dict[int, float]:
        """For each phase that needs one, by its position."""
        phases = {n: phase for n, phase in enumerate(self.scenario.phases) if phase.load}
        by_mix: dict[str, float] = {}
        for phase in phases.values():
            if str(phase.mix) not in by_mix:
                by_mix[str(phase.mix)] = self.capacity or await self._capacity(phase)
        return {n: by_mix[str(phase.mix)] for n, phase in phases.items()}

    async def _capacity(self, phase: Phase) -> float:
        rate = None if self.remeasure else capacity.remembered(self.scenario, phase)
        if rate is None:
            self.console.print(f"Measuring capacity for phase '{phase.name}'")
            rate = await capacity.measure(self.scenario, phase, self.folder / "logs/capacity")
        return rate / self.scenario.time_scale

    async def _run(self, name: str, arm: Arm | Target, seed: int, rates: dict[int, float]) -> None:
        results = self.results
        if isinstance(arm, Target):  # it may remember an earlier run's prompts and keys
            scenario, salt = for_arm(self.scenario, Arm(via="tidegate"))[0], secrets.token_hex(4)
        else:
            (scenario, arm), salt = for_arm(self.scenario, arm), ""
        plan = Traffic(scenario, seed, salt).plan(rates)
        results.phases = plan.phases
        label = f"{name}, seed {seed}"
        quiet = not self.console.is_terminal
        columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        bar = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2, disable=quiet
        )
        with bar:
            task = bar.add_task(label, total=len(plan.calls))
            logs = self.folder / "logs" / f"{name}-{seed}"
            try:
                seen = await run(scenario, arm, plan, seed, logs, lambda _: bar.advance(task))
            except LabError as error:  # the other arms' figures are still worth having
                results.failed = True
                self._note(f"{label}: {error}")
                return
        results.failed |= bool(seen.dead)
        results.runs.append(score(name, seed, scenario, plan, seen))
        total = results.runs[-1].total
        self.console.print(
            f"{label}: {total.on_time} on time, {total.late} late, {total.lost} lost"
        )
