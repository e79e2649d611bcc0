"""What the servers say of themselves during a drill: the engines' counters, queues and memory."""

import asyncio
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from lab.clock import Clock
from lab.drill.stage import Stage
from lab.fleet.metrics import read_metrics
from lab.fleet.processes import Processes
from lab.tasks import together

IDLE_AT_ZERO = tuple(
    f"tidegate_{name}"
    for name in ("queued", "queued_bytes", "running", "orphans", "open_attempts", "upload_bytes")
)


@dataclass(frozen=True)
class Sample:
    at: float
    engine_waiting: float
    engine_running: float
    gateway_queued: float
    front_rss: int  # bytes, over all gateways or the peer


class Watch:
    """Samples a stage. `totals` holds each counter's growth, summed over replicas and restarts."""

    def __init__(self, processes: Processes, stage: Stage, clock: Clock) -> None:
        self._processes, self._stage = processes, stage
        self._latest: dict[str, dict[str, float]] = {}
        self._cpu: dict[int, tuple[float, float]] = {}  # by process: at first sight, at last
        self._has_gauges = bool(stage.gateways)
        self.clock = clock
        self.samples: list[Sample] = []
        self.totals: dict[str, float] = {}
        self.warm_up_totals: dict[str, float] = {}
        self.silent: list[str] = []  # gateways that did not answer for the latest sample

    @property
    def front_cpu(self) -> float:
        return sum(last - first for first, last in self._cpu.values())

    async def run(self, interval: float) -> None:
        while True:
            await self.clock.sleep(interval)
            await self.sample(self.clock.wall(interval))  # a hung replica must not hold up the rest

    async def begin(self) -> None:
        """Start the clock, and count from here."""
        first = await self.sample()
        self.samples, self.totals = [replace(first, at=0)], dict.fromkeys(self.totals, 0)
        self.clock.reset()

    async def warm_up(self, seconds: float) -> None:
        if seconds:
            await self.clock.sleep_until(seconds)
            await together(map(self.scrape, self._stage.engines))
            self.warm_up_totals = dict(self.totals)

    async def until_idle(self, patience: float) -> dict[str, float] | None:
        """Wait for the gauges to be back at zero, and name those that are not."""
        deadline = self.clock.now() + patience
        while (left_over := await self._left_over()) and self.clock.now() < deadline:
            await asyncio.sleep(0.25)
        return left_over

    async def sample(self, patience: float | None = None) -> Sample:
        at = self.clock.now()
        engines = await together(self.scrape(url, patience) for url in self._stage.engines)
        self._has_gauges |= any("num_requests_running" in engine for engine in engines)
        gateways = self._stage.gateways
        pages = await together(self._get(f"{g.admin_url}/status", patience) for g in gateways)
        self.silent = [g.child.name for g, page in zip(gateways, pages, strict=True) if not page]
        statuses = [json.loads(page) for page in pages if page]
        sample = Sample(
            at,
            engine_waiting=sum(engine.get("num_requests_waiting", 0) for engine in engines),
            engine_running=sum(engine.get("num_requests_running", 0) for engine in engines),
            gateway_queued=sum(status["queued"] for status in statuses),
            front_rss=sum(self._weigh(child.process.pid) for child in self._stage.fronts),
        )
        self.samples.append(sample)
        return sample

    async def _left_over(self) -> dict[str, float] | None:
        """Take a sample, and name the gauges that are not back at zero. None if none is served."""
        sample = await self.sample()
        if not self._has_gauges:
            return None
        gauges = Counter({"engines": round(sample.engine_waiting + sample.engine_running)})
        for gateway in self._stage.gateways:
            if page := await self._get(f"{gateway.admin_url}/metrics", None):
                metrics = read_metrics(page)
                gauges.update({name: round(metrics.get(name, 0)) for name in IDLE_AT_ZERO})
        return dict(+gauges)

    async def scrape(self, url: str, patience: float | None = None) -> dict[str, float]:
        metrics = read_metrics(await self._get(f"{url}/metrics", patience) or b"")
        counters = {name: value for name, value in metrics.items() if name.endswith("_total")}
        if counters:
            before = self._latest.get(url, counters)
            for name, value in counters.items():
                self.totals[name] = self.totals.get(name, 0) + value - before.get(name, 0)
            self._latest[url] = counters
        return metrics

    def restarted(self, url: str) -> None:
        """The replica's counters begin again at zero."""
        self._latest[url] = {}

    async def _get(self, url: str, patience: float | None) -> bytes | None:
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._processes.get(url), patience)
        return None

    def _weigh(self, pid: int) -> int:
        try:
            process = psutil.Process(pid)
            cpu, rss = sum(process.cpu_times()[:2]), process.memory_info().rss
        except psutil.Error:
            return 0
        self._cpu[pid] = (self._cpu.get(pid, (cpu,))[0], cpu)
        return int(rss)
