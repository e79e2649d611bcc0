"""One run on a stage: play the calls and the events, and keep everything that was seen."""

import asyncio
import gc
from collections.abc import Callable
from dataclasses import dataclass, field

from lab.clock import Clock
from lab.drill.events import Director
from lab.drill.stage import Stage
from lab.drill.watch import Sample, Watch
from lab.fleet.processes import Processes
from lab.load.client import Client
from lab.load.loops import open_loop, user_loops
from lab.load.record import Record
from lab.scenario.plan import Plan
from lab.scenario.schema import Scenario
from lab.tasks import together

_MOST_SAMPLES = 300  # more would not show in a plot
_QUIET_WITHIN = 10  # seconds, for engines to drop what an earlier run left on them


@dataclass(frozen=True)
class Observations:
    records: list[Record]
    samples: list[Sample]
    counters: dict[str, float]  # the engines', over the run
    events: list[tuple[float, str]]
    missed: list[str]  # events that were not played, and why
    front_cpu: float
    dead: list[str]  # servers that had exited by themselves, or did not answer, at the end
    left_over: dict[str, float] | None  # gauges that did not return to zero
    warm_up_counters: dict[str, float] = field(default_factory=dict)
    busy_before: bool = False  # the engines had other work when the run began


async def run(
    processes: Processes,
    stage: Stage,
    scenario: Scenario,
    plan: Plan,
    seed: int,
    progress: Callable[[Record], object],
) -> Observations:
    records: list[Record] = []
    clock = Clock(scenario.speedup)
    watch = Watch(processes, stage, clock)
    director = Director(stage, watch, seed)
    client = Client(
        stage.route,
        stage.headers,
        stage.prompts,
        seed,
        clock,
        stage.hints,
        plan.duration,
        director.stream_began,
    )

    def done(record: Record) -> None:
        records.append(record)
        progress(record)

    async def load() -> None:
        await together(
            [open_loop(client, plan.calls, done), user_loops(client, plan, scenario.drain, done)]
        )
        director.curtain.set()

    busy_before = bool(await watch.until_idle(_QUIET_WITHIN))
    gc.freeze()  # or each collection would walk the whole plan, and delay calls that are due
    await watch.begin()
    interval = max(0.5 * scenario.time_scale * scenario.speedup, plan.duration / _MOST_SAMPLES)
    sampling = asyncio.create_task(watch.run(interval))
    try:
        async with client:
            events = director.play(scenario.events, plan.duration)
            await together([load(), events, watch.warm_up(scenario.warm_up)])
    finally:
        sampling.cancel()
        gc.unfreeze()
    left_over = await watch.until_idle(scenario.settle)
    dead = {child.name for child in stage.fronts if not child.alive} | set(watch.silent)
    dead |= {replica.child.name for replica in stage.replicas if await replica.crashed()}
    return Observations(
        records=records,
        samples=watch.samples,
        counters=watch.totals,
        events=director.log,
        missed=director.missed,
        front_cpu=watch.front_cpu,
        dead=sorted(dead),
        left_over=left_over,
        warm_up_counters=watch.warm_up_totals,
        busy_before=busy_before,
    )
