"""One run: start the stage, play the calls and the events, and keep everything that was seen."""

import asyncio
import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from lab.drill.events import Director
from lab.drill.stage import Target, stage_at, start_stage
from lab.drill.watch import Sample, Watch
from lab.fleet.processes import Processes
from lab.load.client import Client, Record
from lab.load.loops import open_loop
from lab.scenario.plan import Plan
from lab.scenario.schema import Arm, Scenario
from lab.tasks import together

_MOST_SAMPLES = 300  # more would not show in a plot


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


async def run(
    scenario: Scenario,
    arm: Arm | Target,
    plan: Plan,
    seed: int,
    folder: Path,
    progress: Callable[[Record], object],
) -> Observations:
    records: list[Record] = []

    def done(record: Record) -> None:
        records.append(record)
        progress(record)
        if len(records) == len(plan.calls):
            director.curtain.set()

    async with Processes(folder) as processes:
        if isinstance(arm, Target):
            stage = await stage_at(processes, scenario, arm)
        else:
            stage = await start_stage(processes, scenario, arm)
        watch = Watch(processes, stage)
        director = Director(stage, watch, seed)
        gc.freeze()  # or each collection would walk the whole plan, and delay calls that are due
        await watch.sample()
        watch.start = monotonic()
        interval = max(0.5 * scenario.time_scale, plan.duration / _MOST_SAMPLES)
        sampling = asyncio.create_task(watch.run(interval))
        try:
            async with Client(stage.route, stage.headers, stage.prompts, seed) as client:
                load = open_loop(client, plan.calls, watch.start, done)
                await together([load, director.play(scenario.events, plan.duration)])
        finally:
            sampling.cancel()
            gc.unfreeze()
        deadline = monotonic() + scenario.settle
        while (left_over := await watch.left_over()) and monotonic() < deadline:
            await asyncio.sleep(0.25)
        dead = {child.name for child in stage.fronts if not child.alive} | set(watch.silent)
        dead |= {replica.child.name for replica in stage.replicas if replica.crashed}
    return Observations(
        records=records,
        samples=watch.samples,
        counters=watch.totals,
        events=director.log,
        missed=director.missed,
        front_cpu=watch.front_cpu,
        dead=sorted(dead),
        left_over=left_over,
    )
