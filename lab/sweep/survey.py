"""A whole sweep, and what it comes to: tables, a picture and a policy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import yaml
from rich.console import Console

from lab.report.tables import Column, Table, ms, tabulate
from lab.scenario.schema import Objective
from lab.sweep.probe import Probe, Size
from lab.sweep.walls import CEILING, WALLS, Envelope, Goal, Step, explore


@dataclass(frozen=True)
class Finding:
    size: Size
    envelope: Envelope
    output_tokens_per_s: float | None  # these three are at capacity
    cost_per_million_output_tokens: float | None
    cost_per_million_tokens: float | None

    @classmethod
    def of(cls, size: Size, envelope: Envelope, cost_per_hour: float | None) -> Finding:
        if envelope.capacity is None:
            return cls(size, envelope, None, None, None)
        rate = envelope.capacity.calls_per_s
        output, every = (
            None if cost_per_hour is None else cost_per_hour * 1e6 / (rate * tokens * 3600)
            for tokens in (size.output, sum(size))
        )
        return cls(size, envelope, rate * size.output, output, every)

    @property
    def capacity(self) -> int:
        return self.envelope.capacity.concurrency if self.envelope.capacity else 0


@dataclass(frozen=True)
class Survey:
    url: str
    model: str
    goal: Goal
    cost_per_hour: float | None
    findings: list[Finding]

    @property
    def summary(self) -> str:
        return (
            f"{self.model} at {self.url}. Objective, at p90: {self.goal.ttft:g} s to the first "
            f"token and {self.goal.tpot * 1000:g} ms per token. Shapes are prompt x output tokens."
        )

    @property
    def warnings(self) -> list[str]:
        return [
            f"{finding.size}: calls failed at a concurrency of {step.concurrency}: {step.failure}"
            for finding in self.findings
            for step in [step for step in finding.envelope.steps if step.failures][:1]
        ]

    def policy(self) -> str:
        pool: dict[str, object] = {"replicas": [self.url]}
        unbounded = any(finding.envelope.limited_by == CEILING for finding in self.findings)
        most = 0 if unbounded else max(finding.capacity for finding in self.findings)
        if most:
            pool["max_concurrency"] = most
        if self.cost_per_hour is not None:
            pool["cost_per_hour"] = self.cost_per_hour
        slo = Objective(ttft=self.goal.ttft, tpot=self.goal.tpot).model_dump(mode="json")
        policy = {"pools": {self.model: pool}, "defaults": {"slo": slo}}
        advice = "# max_concurrency is the largest capacity found; Tidegate finds the lower ones.\n"
        return (advice if most else "") + yaml.safe_dump(policy, sort_keys=False)

    def tables(self) -> Iterator[Table]:
        rows: dict[tuple[str, ...], list[Finding]] = {
            (str(finding.size), finding.envelope.limited_by): [finding] for finding in self.findings
        }
        yield tabulate("Capacity, in concurrent calls", ["shape", "limited by"], rows, _CAPACITY)
        for finding in self.findings:
            steps: dict[tuple[str, ...], list[Step]] = {
                (str(step.concurrency),): [step] for step in finding.envelope.steps
            }
            yield tabulate(f"{finding.size}; times in milliseconds", ["calls"], steps, _STEP)


def _wall(name: str) -> Column[Finding]:
    unseen = "-" if name == "failures" else "not seen"
    return Column(f"{name} wall", lambda finding: finding.envelope.walls.get(name), missing=unseen)


_CAPACITY: list[Column[Finding]] = [
    Column("capacity", lambda finding: finding.capacity),
    *map(_wall, WALLS),
    Column("output tokens/s", lambda finding: finding.output_tokens_per_s),
    Column("cost /M output", lambda finding: finding.cost_per_million_output_tokens, ".3g"),
    Column("cost /M in and out", lambda finding: finding.cost_per_million_tokens, ".3g"),
]
_STEP: list[Column[Step]] = [
    Column("calls/s", lambda step: step.calls_per_s, ".2f"),
    Column("first token p90", lambda step: ms(step.first_token.p90)),
    Column("first token p99", lambda step: ms(step.first_token.p99)),
    Column("per token p90", lambda step: ms(step.per_token.p90), ".1f"),
    Column("per token p99", lambda step: ms(step.per_token.p99), ".1f"),
    Column("KV use", lambda step: step.kv_usage, ".0%"),
    Column("waiting", lambda step: step.waiting),
    Column("preemptions", lambda step: step.preemptions),
    Column("failures", lambda step: step.failures),
]


async def survey(
    probe: Probe,
    sizes: Sequence[Size],
    goal: Goal,
    ceiling: int,
    cost_per_hour: float | None,
    console: Console,
) -> Survey:
    async def measure(size: Size, concurrency: int) -> Step:
        step = await probe.step(size, concurrency)
        rate, walls = step.calls_per_s * size.output, ", ".join(goal.walls_at(step))
        console.print(f"{size} x {concurrency}: {rate:,.0f} tokens/s {walls and f'({walls})'}")
        return step

    findings = [
        Finding.of(size, await explore(partial(measure, size), goal, ceiling), cost_per_hour)
        for size in sorted(set(sizes), key=sum)
    ]
    return Survey(probe.url, probe.prompts.model, goal, cost_per_hour, findings)
