"""Keeps the pools' replicas in step with the policy, with DNS and with operators' drains.

A replica that is no longer wanted gets no new calls, and is forgotten only once it has none left.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from gateway.config.schema import Policy
from gateway.policy.pool import Pool
from gateway.policy.routing import Replica
from gateway.policy.scheduler import Scheduler
from gateway.policy.ticket import Flight
from gateway.state.interface import State
from gateway.tasks import supervise
from gateway.upstream import discovery
from gateway.upstream.canary import STRIKES, Canary
from gateway.upstream.member import Engine, Member
from gateway.upstream.monitor import Monitor

log = logging.getLogger(__name__)

CANARY_PAUSE = 1.0  # between looks at whether a round is due
WATCH_EVERY = 0.25  # between looks for stalled calls
FIRST_LOOK = 1.0  # how long start-up waits to learn what the replicas are


class Fleet:
    def __init__(
        self, scheduler: Scheduler, state: State, pump: Callable[[Pool, Replica], None]
    ) -> None:
        self.members: dict[tuple[str, str], Member] = {}
        self._scheduler = scheduler
        self._state = state
        self._pump = pump
        self._discovery = discovery.Discovery()
        self._monitors: dict[str, tuple[Monitor, asyncio.Task[None]]] = {}  # by URL
        self._canaries: dict[str, Canary] = {}
        self._authorities: dict[Path | None, ssl.SSLContext] = {}
        self._policy: Policy | None = None
        state.on_change.append(self._reconcile)

    def member(self, flight: Flight) -> Member:
        return self.members[flight.ticket.pool, flight.replica]

    def twins(self, member: Member) -> tuple[str, ...]:
        """The other replicas that could continue one of its streams."""
        return tuple(
            other.replica.url
            for other in self._of(member.pool.name)
            if other is not member and other.model == member.model and other.replica.in_service
            if max(other.canary_strikes, member.canary_strikes) < STRIKES
        )

    def lacks_model(self, member: Member, model: str) -> bool:
        """Whether it does not list a model that another replica of its pool does."""
        listing = [m for m in self._of(member.pool.name) if model in (x.id for x in m.models)]
        return bool(member.models and listing) and member not in listing

    def configure(self, policy: Policy, authorities: dict[Path | None, ssl.SSLContext]) -> None:
        self._policy, self._authorities = policy, authorities
        self._reconcile()

    async def start(self) -> None:
        await self._discover()
        if looks := [asyncio.create_task(m.looked.wait()) for m, _ in self._monitors.values()]:
            await asyncio.wait(looks, timeout=FIRST_LOOK)
            for look in looks:
                look.cancel()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(supervise("discovery", self._keep_discovering))
            tasks.create_task(supervise("the canary", self._keep_checking))
            tasks.create_task(supervise("the watch for stalled calls", self._keep_watching))

    async def close(self) -> None:
        tasks = [task for _, task in self._monitors.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for member in self.members.values():
            member.client.close()

    async def _keep_discovering(self) -> None:
        while True:
            await asyncio.sleep(discovery.INTERVAL)
            await self._discover()

    async def _discover(self) -> None:
        pools = self._policy.pools.values() if self._policy else ()
        await self._discovery.refresh({entry for pool in pools for entry in pool.replicas})
        self._reconcile()

    async def _keep_watching(self) -> None:
        while True:
            await asyncio.sleep(WATCH_EVERY)
            if policy := self._policy:
                for monitor, _ in self._monitors.values():
                    monitor.end_stalled_flights(policy.timeouts, monotonic())

    async def _keep_checking(self) -> None:
        while True:
            for name, pool in list(self._scheduler.pools.items()):
                if settings := pool.settings.canary:
                    members = [member for member in self._of(name) if member.replica.in_service]
                    await self._canaries.setdefault(name, Canary()).check(members, settings)
            await asyncio.sleep(CANARY_PAUSE)

    def _of(self, pool: str) -> list[Member]:
        return [member for member in self.members.values() if member.pool.name == pool]

    def _reconcile(self) -> None:
        if (policy := self._policy) is None:
            return
        wanted = {
            (name, url): host
            for name, pool in policy.pools.items()
            for url, host in self._discovery.addresses(pool.replicas).items()
        }
        for (name, url), host in wanted.items():
            if (name, url) not in self.members:
                self._add(name, url, host)
        for place, member in list(self.members.items()):
            replica = member.replica
            replica.departed = place not in wanted
            replica.drained = replica.url in self._state.drained
            if not replica.departed:
                member.configure(self._authorities.get(member.pool.settings.ca), policy.timeouts)
            elif not member.flights:
                self._remove(member)
        for monitor, _ in self._monitors.values():
            monitor.fleet_size = len(self._monitors)
        self._canaries = {name: c for name, c in self._canaries.items() if name in policy.pools}

    def _add(self, name: str, url: str, host: str | None) -> None:
        pool, replica = self._scheduler.pools[name], self._scheduler.add_replica(name, url)
        if url in self._monitors:
            monitor, _ = self._monitors[url]
            member = monitor.members[name] = Member(pool, replica, monitor.engine, host)
        else:
            monitor = Monitor(member := Member(pool, replica, Engine(), host), self._pump)
            self._monitors[url] = (monitor, asyncio.create_task(monitor.run()))
        self.members[name, url] = member

    def _remove(self, member: Member) -> None:
        name, url = member.pool.name, member.replica.url
        monitor, task = self._monitors[url]
        if len(monitor.members) > 1:
            del monitor.members[name]
        else:
            task.cancel()
            del self._monitors[url]
        del self.members[name, url]
        member.client.close()
        self._scheduler.remove_replica(member.pool, member.replica)
        log.info("%s has left pool %s", url, name)
