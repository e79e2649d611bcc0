"""Where a drill's engines come from: the lab starts them, or the user has named their URLs."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lab.fleet.processes import Processes
from lab.fleet.replicas import MODEL, Replica, start_fleet
from lab.load.discover import prompts_for
from lab.load.prompts import Prompts
from lab.scenario.schema import Engine, Scenario
from lab.scenario.variants import engines
from lab.tasks import together


@dataclass(frozen=True)
class Engines:
    urls: Sequence[str]
    prompts: Prompts
    key: str | None = None
    replicas: Sequence[Replica] = ()  # those that the lab started


@dataclass(frozen=True)
class OwnFleet:
    """Engines that are already running."""

    urls: Sequence[str]
    model: str | None  # None: the first that they list
    key: str | None


class Supply(AsyncExitStack):
    """Every run gets fresh replicas, except of vLLM, which takes a minute to start.

    That is kept for as long as the runs ask for the same options and leave it unharmed.
    """

    def __init__(self, own: OwnFleet | None, folder: Path) -> None:
        super().__init__()
        self._own, self._folder = own, folder
        self._kept: tuple[list[Engine], Engines] | None = None
        self._starts = 0

    def reuses(self, scenario: Scenario) -> bool:
        """Whether a run's engines may have an earlier run's prompts in their caches."""
        return self._own is not None or scenario.fleet.engine.server == "vllm"

    @asynccontextmanager
    async def engines(self, scenario: Scenario, folder: Path) -> AsyncIterator[Engines]:
        if self._own:
            yield Engines(self._own.urls, await _prompts(self._own, scenario), self._own.key)
        elif self.reuses(scenario):
            yield await self._long_lived(scenario)
        else:
            async with Processes(folder) as processes:
                yield await _start(processes, scenario)

    async def _long_lived(self, scenario: Scenario) -> Engines:
        options = engines(scenario.fleet)
        if self._kept:
            kept_options, kept = self._kept
            if kept_options == options and all(await together(map(Replica.healthy, kept.replicas))):
                return kept
        self._kept, self._starts = None, self._starts + 1
        await self.aclose()
        processes = await self.enter_async_context(Processes(self._folder / f"vllm-{self._starts}"))
        self._kept = options, await _start(processes, scenario)
        return self._kept[1]


async def _start(processes: Processes, scenario: Scenario) -> Engines:
    speedup = scenario.speedup / scenario.time_scale
    replicas = await start_fleet(processes, engines(scenario.fleet), speedup)
    urls = [replica.url for replica in replicas]
    if scenario.fleet.engine.server == "vllm":
        prompts = await _prompts(OwnFleet(urls, MODEL, None), scenario)
    else:
        prompts = Prompts(MODEL, scenario.simulated, scenario.bytes_per_token or 1)
    return Engines(urls, prompts, replicas=replicas)


async def _prompts(fleet: OwnFleet, scenario: Scenario) -> Prompts:
    """Every engine is asked, which finds a wrong URL and gets a slow first call over with."""
    first, *_ = await together(prompts_for(url, fleet.model, fleet.key) for url in fleet.urls)
    return replace(first, bytes_per_token=scenario.bytes_per_token or first.bytes_per_token)
