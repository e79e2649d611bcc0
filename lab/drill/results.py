"""All that a drill has found, as it goes into `results.json` and the report."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lab.drill.score import Score
from lab.drill.tuning import Trial
from lab.report.tables import Table
from lab.scenario.schema import SYNTHETIC, Scenario


@dataclass
class Results:
    name: str
    about: str
    setting: str = ""  # what was simulated, and what was real
    capacity: dict[str, float] = field(default_factory=dict)  # calls per second, by phase
    phases: list[tuple[str, float, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # arms that were skipped or failed, and why
    failed: bool = False  # an arm could not run, or a server died
    tuning: list[Trial] = field(default_factory=list)
    runs: list[Score] = field(default_factory=list)

    @property
    def summary(self) -> str:
        seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in self.runs)))
        rates = ", ".join(dict.fromkeys(f"{rate:.1f}" for rate in self.capacity.values()))
        parts = (
            self.about,
            self.setting,
            f"Seeds: {seeds}.",
            rates and f"Capacity: {rates} calls/s.",
        )
        return " ".join(filter(None, parts))

    @property
    def warnings(self) -> list[str]:
        own = [f"{run.arm}, seed {run.seed}: {text}" for run in self.runs for text in run.warnings]
        return self.notes + own

    def by_arm(self) -> dict[str, list[Score]]:
        return {run.arm: [r for r in self.runs if r.arm == run.arm] for run in self.runs}

    def tuning_tables(self) -> Iterator[Table]:
        header = ["arm", "settings", "goodput /s", "of high /s", ""]
        rows = [
            [t.arm, t.settings, f"{t.goodput:.1f}", f"{t.high_goodput:.2f}", "chosen" * t.chosen]
            for t in self.tuning
        ]
        if rows:
            yield Table("Tuning, in shorter runs with another seed", header, rows, labels=2)


def setting(scenario: Scenario, running: bool) -> str:
    engine = scenario.fleet.engine
    if running:
        text = "On engines that were already running"
    elif scenario.simulated:
        text = f"Simulated, on the timing model {engine.model}"
    else:
        text = f"On real {'vLLM' if engine.server == 'vllm' else 'replicas'} with {engine.model}"
    if scenario.speedup != 1:
        text += f" at {scenario.speedup:g} times the clock's speed; times are the model's"
    traces = dict.fromkeys(
        "drawn from the seed" if t == SYNTHETIC else Path(t).name for t in scenario.traces
    )
    return f"{text}. Trace: {', '.join(traces)}." if traces else f"{text}."
