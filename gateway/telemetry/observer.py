"""Keeps a worker's history and spans, and answers for the whole gateway when an operator asks."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

import msgspec

from gateway.core import Core
from gateway.telemetry import families as m
from gateway.telemetry.access_log import Record
from gateway.telemetry.gauges import forget_departed, measure, objectives
from gateway.telemetry.history import STEP, History, Past, combine
from gateway.telemetry.samples import Samples
from gateway.telemetry.status import series, status
lazy from gateway.telemetry.tracing import Spans


class Observer:
    def __init__(self, core: Core, ask: Callable[[], Awaitable[list[bytes]]] | None) -> None:
        """`ask` gets the other workers' `report`."""
        self.history = History(Samples(), monotonic())
        self._core = core
        self._ask = ask
        self.sinks: list[Callable[[Record], None]] = []
        """To be told of every attempt."""
        self._spans = None
        if core.policy.tracing:
            self._spans = Spans(core.policy.tracing)
            self.sinks.append(self._spans.add)

    async def run(self) -> None:
        while True:
            # A little into the next step, since a timer may fire a millisecond early.
            await asyncio.sleep(STEP - monotonic() % STEP + 0.01)
            self.history.record(measure(self._core), monotonic())
            forget_departed(self._core)

    async def close(self) -> None:
        if self._spans:
            await asyncio.to_thread(self._spans.close)

    def report(self) -> bytes:
        parts = (measure(self._core).encode(), msgspec.msgpack.encode(self.history.past()))
        return msgspec.msgpack.encode(parts)

    async def metrics(self) -> bytes:
        samples, _ = await self._gather()
        samples[m.OBJECTIVE].update(objectives(self._core.policy))
        return await asyncio.to_thread(samples.render)

    async def status(self, *, with_series: bool) -> dict[str, Any]:
        samples, others = await self._gather()
        past = combine(
            [self.history.past(), *(msgspec.msgpack.decode(other, type=Past) for other in others)]
        )
        return status(self._core, samples, past) | (
            {"history": series(past)} if with_series else {}
        )

    async def _gather(self) -> tuple[Samples, list[bytes]]:
        samples, pasts = measure(self._core), []
        for report in await self._ask() if self._ask else ():
            theirs, past = msgspec.msgpack.decode(report, type=tuple[bytes, bytes])
            samples.merge(theirs)
            pasts.append(past)
        return samples, pasts
