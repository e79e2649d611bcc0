"""Capacity: the calls per second that a fleet completes when it is kept full, with no gateway.

It depends on the replicas and on the mix of calls, so it is measured for each and remembered.
"""

import hashlib
import math
import os
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from time import monotonic

from lab.errors import LabError
from lab.fleet.processes import Processes
from lab.fleet.replicas import MODEL, arguments, start_replicas
from lab.load.client import Client
from lab.load.loops import closed_loop
from lab.load.prompts import Prompts
from lab.scenario.plan import Call, Traffic
from lab.scenario.schema import Engine, Phase, Scenario
from lab.scenario.variants import engines
from lab.tasks import together

# Each stretch lasts at least so many seconds and so many calls.
WARM_UP, WINDOW = (4.0, 10), (8.0, 50)
_SAMPLE = 5000  # calls drawn to learn the mix's mean size


def _cache_file(scenario: Scenario, phase: Phase) -> Path:
    mixes = [(t.share, t.mix or phase.mix) for t in scenario.tenants.values()]
    traffic = (scenario.shapes, scenario.bytes_per_token, mixes)
    subject = (version("tidegate"), engines(scenario.fleet), traffic)
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "tidegate" / f"capacity-{hashlib.sha256(repr(subject).encode()).hexdigest()[:16]}"


def remembered(scenario: Scenario, phase: Phase) -> float | None:
    try:
        return float(_cache_file(scenario, phase).read_text())
    except OSError, ValueError:
        return None


async def measure(scenario: Scenario, phase: Phase, folder: Path) -> float:
    """The capacity for this phase's mix at a time scale of 1, on a fleet of its own."""
    unshed = {"shed_waiting": None, "shed_kv": None}
    options = [engine.model_copy(update=unshed) for engine in engines(scenario.fleet)]
    prompts = Prompts(MODEL, scenario.simulated, scenario.bytes_per_token)
    async with Processes(folder) as processes:
        replicas = await start_replicas(processes, [arguments(engine) for engine in options])
        rates = await together(
            _saturate(replica.url, engine, Traffic(scenario, seed), phase, prompts)
            for seed, (replica, engine) in enumerate(zip(replicas, options, strict=True))
        )
    file = _cache_file(scenario, phase)
    with suppress(OSError):  # a home that is read-only costs only another measurement
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(sum(rates)))
    return sum(rates)


async def _saturate(
    url: str, engine: Engine, traffic: Traffic, phase: Phase, prompts: Prompts
) -> float:
    sample = [traffic.draw(phase) for _ in range(_SAMPLE)]
    size = fmean(call.size for call in sample)
    # Enough calls to fill the batch or the KV cache, whichever comes first, and a few to wait.
    unshared = size - fmean(call.shared_prefix for call in sample)
    concurrency = min(engine.max_seqs, math.ceil(engine.kv_blocks * engine.block_size / unshared))

    def draw() -> Call:
        call = traffic.draw(phase)
        return replace(call, stream=False, timeout=600, attempts=1, disconnect_after=None)

    async with (
        Client(lambda _: url, {}, prompts) as client,
        closed_loop(client, draw, concurrency + 2) as finished,
    ):
        for seconds, calls in (WARM_UP, WINDOW):
            start, sizes = monotonic(), list[int]()
            while monotonic() < start + seconds or len(sizes) < calls:
                record = await finished.get()
                if not record.delivered:
                    reason = record.failures[-1].reason
                    raise LabError(f"a call failed while capacity was being measured: {reason}")
                sizes.append(record.call.size)
        # Counting tokens rather than calls removes most of the luck in which sizes were drawn.
        return sum(sizes) / size / (monotonic() - start)
