"""Watches one replica: scrapes its load, probes it, and moves its calls if it hangs.

It is scraped often only while that can change a decision, and never so often that answering takes
more than a fifth of its time or that asking takes more than a tenth of the gateway's.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from gateway.config.schema import Timeouts
from gateway.policy.health import State
from gateway.policy.load import Load
from gateway.upstream.dialects import GENERIC, read_load, recognise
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
    def __init__(self, member: Member, changed: Callable[[], None]) -> None:
        self.timeouts = Timeouts()
        self.fleet_size = 1
        self.looked = asyncio.Event()
        """Set once it has been scraped and probed."""
        self._member = member
        self._replica = member.replica
        self._changed = changed
        self._has_metrics: bool | None = None
        self._progress = (Load(), monotonic())  # the last load that differed, and when it did

    async def run(self) -> None:
        await self._scrape()  # first, since it says which engine this is
        await asyncio.gather(self._scrapes(), self._probes())

    async def _scrapes(self) -> None:
        while True:
            asked = monotonic()
            await self._scrape()
            await asyncio.sleep(min(4 * (monotonic() - asked), STALE / 2))
            while (rest := asked + self._interval() - monotonic()) > 0.001:
                await asyncio.sleep(min(rest, self._seconds(WHILE_CALLS_WAIT)))

    def _interval(self) -> float:
        if self._replica.health.state is State.DOWN:
            return max(WHILE_DOWN, self._seconds(WHILE_IDLE))
        if self._has_metrics is False:
            return WITHOUT_METRICS
        if self._member.pool.queue:
            return self._seconds(WHILE_CALLS_WAIT)
        return self._seconds(WHILE_CALLS_RUN if self._replica.gate.flights else WHILE_IDLE)

    def _seconds(self, interval: tuple[float, float]) -> float:
        return max(interval[0], interval[1] * self.fleet_size)

    async def _scrape(self) -> None:
        member, asked, load = self._member, monotonic(), Load()
        overdue = asyncio.get_running_loop().call_later(STALE, self._report, load, asked)
        try:
            status, page = await member.get("/metrics")
        except FAILURES:
            pass
        else:
            if status == 200:
                member.dialect, member.scraped_at = recognise(page), asked
                load = read_load(page, member.dialect)
            if status < 500 or status == 501:
                self._note_metrics(load)
        finally:
            overdue.cancel()
        self._report(load, asked)

    def _report(self, load: Load, asked: float) -> None:
        now = monotonic()
        if load != self._progress[0] or not (load.running or load.waiting):
            self._progress = (load, now)
        self._replica.gate.report(load, asked, now)
        self._changed()

    def _note_metrics(self, load: Load) -> None:
        if self._has_metrics is None and load.kv_usage is None:
            lacks = "no load figures" if load.waiting is None else "no KV figure"
            log.warning("%s reports %s: it is judged by its replies", self._replica.url, lacks)
        self._has_metrics = self._member.dialect is not GENERIC

    async def _probes(self) -> None:
        member, health, state = self._member, self._replica.health, State.UP
        while True:
            if await member.ready() and (not member.identified or state is not health.state):
                await self._identify()
            if health.state is not state:
                state = health.state
                cause = member.trouble and f": {member.trouble}"
                log.info("%s is %s%s", self._replica.url, state, cause)
            self._end_stalled_flights(monotonic())
            self._changed()
            self.looked.set()
            interval = member.pool.settings.health.interval
            await asyncio.sleep(min(interval, WHILE_DOWN) if state is State.DOWN else interval)

    async def _identify(self) -> None:
        member = self._member
        if member.dialect is GENERIC and self._has_metrics is None:
            await self._scrape()
        await member.identify()

    def _end_stalled_flights(self, now: float) -> None:
        """An unstreamed call is silent until it ends, so it is judged by its replica's progress."""
        member, health, timeouts = self._member, self._replica.health, self.timeouts
        (load, moved), flights = self._progress, member.deadlines
        if load.generated is None and load.steps is None:
            # It has no counter to watch, so any answer will do. An unknown engine may answer
            # nothing while it computes, and is spared if its calls have nowhere else to go.
            others = any(replica is not self._replica for replica in member.pool.router.up())
            spared = member.dialect is GENERIC and not others
            moved = now if spared else max(health.answered_at, member.scraped_at)
        oldest = min((flight.sent for flight in flights), default=now)
        member.hung = now - max(moved, health.alive_at, oldest) > timeouts.stall
        if member.hung:
            log.warning("%s has made no progress for %g s", self._replica.url, timeouts.stall)
            health.eject(now)
        for flight, deadline in flights.items():
            silent = now - max(flight.sent, flight.last_token)
            idle = flight.ticket.demand.streamed and silent > timeouts.idle
            if (member.hung or idle) and not deadline.expired():
                deadline.reschedule(0)
