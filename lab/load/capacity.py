"""Capacity: the calls per second that a fleet completes when it is kept full, with no gateway.

It depends on the replicas and on the mix of calls, so it is measured for each.
"""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from statistics import fmean

from lab.clock import Clock
from lab.errors import LabError
from lab.fleet.replicas import with_defaults
from lab.fleet.supply import Engines
from lab.load.client import Client, bearer
from lab.load.loops import closed_loop
from lab.scenario.call import Call
from lab.scenario.plan import Traffic
from lab.scenario.schema import Engine, Phase, Scenario
from lab.scenario.variants import engines
from lab.tasks import together

# Each stretch lasts at least so many seconds and so many calls.
WARM_UP, WINDOW = (4.0, 10), (8.0, 50)
_SAMPLE = 5000  # calls drawn to learn the mix's mean size
_CONCURRENCIES = (8, 16, 32, 64, 128, 256, 512, 1024)  # tried where an engine's size is unknown...
_WORTH_DOUBLING = 1.1  # ...until the last doubling gained less than this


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


def remember(scenario: Scenario, phase: Phase, rate: float) -> None:
    file = _cache_file(scenario, phase)
    with suppress(OSError):  # a home that is read-only costs only another measurement
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(rate))


async def measure(scenario: Scenario, phase: Phase, fleet: Engines, salt: str = "") -> float:
    """The capacity for this phase's mix, with one choice a call."""
    options = list(map(with_defaults, engines(scenario.fleet))) if fleet.replicas else []

    async def saturate(index: int, url: str) -> float:
        traffic, clock = Traffic(scenario, -1 - index, salt), Clock(scenario.speedup)

        def draw() -> Call:
            call = traffic.draw(phase)
            return replace(
                call, tenant="", n=1, stream=False, timeout=600, attempts=1, disconnect_after=None
            )

        sample = [draw() for _ in range(_SAMPLE)]
        full = _fills(options[index], sample) if options else None
        best = 0.0
        async with Client(
            lambda _: url, {"": bearer(fleet.key)}, fleet.prompts, clock=clock
        ) as client:
            for concurrency in (full,) if full else _CONCURRENCIES:
                rate = await _tokens_a_second(client, draw, concurrency, waves=not full)
                before, best = best, max(best, rate)
                if best < before * _WORTH_DOUBLING:
                    break
        # Counting tokens rather than calls removes most of the luck in which sizes were drawn.
        return best / fmean(call.size for call in sample)

    serving = fleet.urls[: len(fleet.urls) - scenario.fleet.standby]
    return sum(await together(map(saturate, count(), serving, strict=False)))


def _fills(engine: Engine, sample: list[Call]) -> int | None:
    """Enough calls to fill the batch or the KV cache, whichever comes first, and a few to wait."""
    if not (engine.max_seqs and engine.kv_blocks and engine.block_size):
        return None
    unshared = fmean(call.size - call.shared_prefix for call in sample)
    return min(engine.max_seqs, math.ceil(engine.kv_blocks * engine.block_size / unshared)) + 2


async def _tokens_a_second(
    client: Client, draw: Callable[[], Call], concurrency: int, waves: bool
) -> float:
    """With `waves`, each stretch also sees every caller through, however slow the engine is."""
    clock = client.clock
    async with closed_loop(client, draw, concurrency) as finished:
        for seconds, calls in (WARM_UP, WINDOW):
            start, sizes = clock.now(), list[int]()
            while clock.now() < start + seconds or len(sizes) < max(calls, concurrency * waves):
                record = await finished.get()
                if not record.delivered:
                    reason = record.failures[-1].reason
                    raise LabError(f"a call failed while capacity was being measured: {reason}")
                sizes.append(record.call.size)
    return sum(sizes) / (clock.now() - start)
