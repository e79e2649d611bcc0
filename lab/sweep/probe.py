"""Measuring one level of concurrency on a running engine."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from time import monotonic
from typing import NamedTuple, Self

import aiohttp

from gateway.upstream.dialects import read_load
from lab.load.client import Client, bearer
from lab.load.discover import prompts_for
from lab.load.loops import closed_loop
from lab.load.prompts import Prompts
from lab.load.record import Record
from lab.report.spread import spread
from lab.scenario.call import Call
from lab.sweep.walls import Step

_SCRAPE_INTERVAL = 0.2
type Figures = dict[str, float | None]  # one reading of the engine's metrics


class Size(NamedTuple):
    prompt: int
    output: int

    def __str__(self) -> str:
        return f"{self.prompt}x{self.output}"

    def call(self) -> Call:
        return Call(secrets.token_hex(6), self.prompt, self.output)


@dataclass(frozen=True)
class Probe:
    url: str
    key: str
    prompts: Prompts
    seconds: float  # the least for which a step is measured

    @classmethod
    async def connect(cls, url: str, model: str | None, key: str, seconds: float) -> Self:
        return cls(url, key, await prompts_for(url, model, key), seconds)

    def _client(self) -> Client:
        return Client(lambda _: self.url, {"": bearer(self.key)}, self.prompts)

    def _session(self) -> aiohttp.ClientSession:
        headers, timeout = bearer(self.key), aiohttp.ClientTimeout(5)
        return aiohttp.ClientSession(headers=headers, timeout=timeout, raise_for_status=True)

    async def step(self, size: Size, concurrency: int) -> Step:
        """Warm up, then measure the calls that start in a window; load stays on until they end."""
        # The first calls end one after another, so that the later ones do not move in waves.
        first = [
            replace(size.call(), output=max(1, size.output * (n + 1) // concurrency))
            for n in reversed(range(concurrency))
        ]
        warming = {call.id for call in first}
        measured: set[str] = set()
        records: list[Record] = []
        loads: list[Figures] = []
        closes = 0.0

        def draw() -> Call:
            call = first.pop() if first else size.call()
            if closes and (len(measured) < concurrency or monotonic() < closes):
                measured.add(call.id)
            return call

        async with self._client() as client, closed_loop(client, draw, concurrency) as finished:
            while warming:
                record = await finished.get()
                warming.discard(record.call.id)
                if _fault(record):
                    return _summary(concurrency, [record], [])
            closes = monotonic() + self.seconds
            scraping = asyncio.create_task(self._scrape(loads))
            try:
                while monotonic() < closes or len(records) < max(len(measured), concurrency):
                    if (record := await finished.get()).call.id in measured:
                        records.append(record)
            finally:
                scraping.cancel()
        return _summary(concurrency, records, loads)

    async def _scrape(self, loads: list[Figures]) -> None:
        async with self._session() as http:
            while True:
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with http.get(f"{self.url}/metrics") as response:
                        loads.append(asdict(read_load(await response.read())))
                await asyncio.sleep(_SCRAPE_INTERVAL)


def _fault(record: Record) -> str | None:
    """A reply that ends early is one too: it would be counted, and priced, at its full length."""
    if not record.delivered:
        return record.failures[-1].reason
    if (got := record.output_tokens) < record.call.output:
        return f"a reply ended at {got} of {record.call.output} tokens, despite ignore_eos"
    return None


def _summary(concurrency: int, records: list[Record], loads: list[Figures]) -> Step:
    def reported(figure: str) -> list[float]:
        return [value for load in loads if (value := load[figure]) is not None]

    served = [record for record in records if not _fault(record)]
    failures = list(filter(None, map(_fault, records)))
    preempted = reported("preemptions")
    # Little's law gives the rate exactly, however the window falls across the calls.
    rate = concurrency / fmean(record.latency for record in records)
    return Step(
        concurrency,
        calls_per_s=rate * len(served) / len(records),
        first_token=spread(record.first_token for record in served),
        per_token=spread(record.per_token for record in served),
        kv_usage=max(reported("kv_usage"), default=None),
        waiting=max(reported("waiting"), default=None),
        running=max(reported("running"), default=None),
        preemptions=preempted[-1] - preempted[0] if preempted else None,
        failures=len(failures),
        failure=failures[0] if failures else "",
    )
