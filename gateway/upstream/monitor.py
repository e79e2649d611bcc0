"""Watches one engine, whichever pools use it: scrapes its load, probes it, and ends stalled calls.

It is scraped often only while that can change a decision, and never so often that answering takes
more than a fifth of its time or that asking takes more than a tenth of the gateway's.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from gateway.config.schema import Timeouts
from gateway.http.client import Exhausted
from gateway.policy.health import State
from gateway.policy.load import Load
from gateway.policy.pool import Pool
from gateway.policy.progress import Progress, Stall
from gateway.policy.routing import Replica
from gateway.policy.ticket import Flight
from gateway.tasks import supervise
from gateway.upstream.dialects import GENERIC, is_asleep, read_load, recognise
from gateway.upstream.member import FAILURES, Member

log = logging.getLogger(__name__)

# Seconds between scrapes, and the same per replica of the fleet: the longer applies.
WHILE_CALLS_WAIT = (0.025, 0.0025)
WHILE_CALLS_RUN = (0.1, 0.01)
WHILE_IDLE = (0.25, 0.1)
WITHOUT_METRICS = 5.0
WHILE_DOWN = 0.25
STALE = 1.0


class Monitor:
    def __init__(self, member: Member, pump: Callable[[Pool, Replica], None]) -> None:
        self.members = {member.pool.name: member}
        """The engine in each pool that lists it. It is asked with the settings of the first."""
        self.fleet_size = 1
        self.looked = asyncio.Event()
        """Set once it has been scraped and probed."""
        self.engine = member.engine
        self._url = member.replica.url
        self._gate = member.replica.gate
        self._health = member.replica.health
        self._pump = pump
        self._has_metrics: bool | None = None
        self._progress = Progress(self._health)

    async def run(self) -> None:
        await supervise(f"scraping {self._url}", self._scrape)  # it says which engine this is
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(supervise(f"scraping {self._url}", self._scrapes))
            tasks.create_task(supervise(f"probing {self._url}", self._probes))

    def end_stalled_flights(self, timeouts: Timeouts, now: float) -> None:
        engine, hung = self.engine, False
        for flight, stall in self._progress.stalled(
            engine.deadlines, timeouts, now, self._can_move
        ):
            if not (deadline := engine.deadlines[flight]).expired():
                engine.stalls[flight], hung = stall, hung or stall is Stall.HUNG
                deadline.reschedule(0)
        if hung:
            log.warning("%s has made no progress for %g s", self._url, timeouts.stall)
            self._progress.excuse(now)
            if self._health.state is not State.DOWN:
                self._health.eject(now)

    def _can_move(self, flight: Flight) -> bool:
        others = self.members[flight.ticket.pool].pool.router.up()
        return not flight.ticket.pinned and any(other.url != self._url for other in others)

    @property
    def _member(self) -> Member:
        return next(iter(self.members.values()))

    def _changed(self) -> None:
        self._pump(self._member.pool, self._member.replica)

    async def _scrapes(self) -> None:
        while True:
            asked = monotonic()
            await self._scrape()
            await asyncio.sleep(min(4 * (monotonic() - asked), STALE / 2))
            while (rest := asked + self._interval() - monotonic()) > 0.001:
                await asyncio.sleep(min(rest, self._seconds(WHILE_CALLS_WAIT)))

    def _interval(self) -> float:
        if self._health.state is State.DOWN:
            return max(WHILE_DOWN, self._seconds(WHILE_IDLE))
        if self._has_metrics is False:
            return WITHOUT_METRICS
        if any(member.pool.queue for member in self.members.values()):
            return self._seconds(WHILE_CALLS_WAIT)
        return self._seconds(WHILE_CALLS_RUN if self._gate.flights else WHILE_IDLE)

    def _seconds(self, interval: tuple[float, float]) -> float:
        return max(interval[0], interval[1] * self.fleet_size)

    async def _scrape(self) -> None:
        engine, asked, load = self.engine, monotonic(), Load()
        overdue = asyncio.get_running_loop().call_later(STALE, self._report, load, asked)
        try:
            status, page = await self._member.get("/metrics")
        except Exhausted:
            self._progress.excuse(monotonic())
        except FAILURES:
            pass
        else:
            if status == 200:
                engine.dialect, engine.scraped_at = recognise(page), asked
                load = read_load(page, engine.dialect)
                engine.asleep = not load.running and is_asleep(page)
            if status < 500 or status == 501:
                self._note_metrics(load)
        finally:
            overdue.cancel()
        self._report(load, asked)

    def _report(self, load: Load, asked: float) -> None:
        now = monotonic()
        self._progress.report(load, now)
        self._gate.report(load, asked, now)
        self._changed()

    def _note_metrics(self, load: Load) -> None:
        if self._has_metrics is None and load.kv_usage is None:
            lacks = "no load figures" if load.waiting is None else "no KV figure"
            log.warning("%s reports %s: it is judged by its replies", self._url, lacks)
        self._has_metrics = self.engine.dialect is not GENERIC

    async def _probes(self) -> None:
        engine, health, state = self.engine, self._health, State.UP
        while True:
            if await self._member.ready() and (not engine.identified or state is not health.state):
                await self._identify()
            if health.state is not state:
                state = health.state
                log.info("%s is %s%s", self._url, state, engine.trouble and f": {engine.trouble}")
            self._changed()
            self.looked.set()
            interval = self._member.pool.settings.health.interval
            await asyncio.sleep(min(interval, WHILE_DOWN) if state is State.DOWN else interval)

    async def _identify(self) -> None:
        if self.engine.dialect is GENERIC and self._has_metrics is None:
            await self._scrape()
        await self._member.identify()
