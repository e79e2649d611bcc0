"""The gateway without its listeners: every part, and how they are wired together."""

import asyncio
import random
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import monotonic

from gateway.calls.dispatcher import Dispatcher
from gateway.calls.execution import Executor
from gateway.calls.failover import Failover
from gateway.calls.gossip import Gossip
from gateway.calls.keeper import Keeper
from gateway.calls.places import Places
from gateway.calls.switchboard import Switchboard
from gateway.config.schema import Policy
from gateway.policy.pressure import pressure
from gateway.policy.reasons import Reason, Refusal
from gateway.policy.refusals import POOL_REMOVED
from gateway.policy.scheduler import Scheduler
from gateway.resources import Resources
from gateway.state.interface import State
from gateway.state.memory import MemoryState
from gateway.telemetry import families as m
from gateway.telemetry.log_stream import STDOUT
from gateway.telemetry.tally import Tally
from gateway.upstream.fleet import Fleet
lazy from gateway.state.redis import RedisState  # a tenth of a second that most start-ups can skip

UPKEEP = 0.25


class Core:
    def __init__(self, policy: Policy, workers: int = 1) -> None:
        self.policy = policy
        self.policy_error: str | None = None
        """Why the policy file's last edit is not in force."""
        self.stopping = False
        self.lags: deque[float] = deque(maxlen=20)
        self.resources = Resources(workers)
        self.scheduler = scheduler = Scheduler(policy, random.Random())
        self.state = state = _state(policy, scheduler, workers)
        self.tally = tally = Tally(scheduler)
        self.dispatcher = dispatcher = Dispatcher(scheduler, state, tally)
        self.fleet = Fleet(scheduler, state, dispatcher.pump)
        self.gossip = gossip = Gossip(dispatcher, state)
        self.keeper = keeper = Keeper(
            policy.limits, self.resources.attempts, dispatcher, state, gossip, tally
        )
        places = Places(dispatcher, state, gossip)
        failover = Failover(scheduler.ledger, self.fleet, state, gossip)
        executor = Executor(
            scheduler, dispatcher, keeper.registry, self.fleet, state, failover, places, tally
        )
        self.switchboard = Switchboard(policy, dispatcher, state, gossip, executor, keeper)
        self.configure(policy)

    @property
    def ready(self) -> bool:
        pools = self.scheduler.pools.values()
        return not self.stopping and any(pool.router.usable() for pool in pools)

    def configure(self, policy: Policy) -> None:
        """Swap the policy. What can fail comes first, so that a bad one changes nothing."""
        authorities: dict[Path | None, ssl.SSLContext] = {
            pool.ca: _authority(pool.ca) for pool in policy.pools.values() if pool.ca
        }
        self.policy = self.switchboard.policy = policy
        self.keeper.registry.limits = policy.limits
        self.scheduler.configure(policy)
        self.fleet.configure(policy, authorities)
        self.resources.configure(policy, len(self.fleet.members))
        for ticket, call in list(self.dispatcher.calls.items()):
            if ticket.waiting and ticket.pool not in policy.pools:
                self.dispatcher.end(call, POOL_REMOVED)

    async def start(self) -> None:
        await self.state.start()
        await self.fleet.start()

    def jobs(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """What must run in the background, by name."""
        return {"fleet": self.fleet.run, "gossip": self.gossip.run, "upkeep": self._upkeep}

    def busy(self) -> bool:
        """Whether anything that was accepted could still be delivered."""
        if self.state.peers:  # a retry through another gateway may yet come for an orphan
            orphans = self.keeper.registry.orphans
            return bool(self.dispatcher.calls or orphans or self.switchboard.relays.tasks)
        return any(call.output.readers for call in self.dispatcher.calls.values())

    def end_calls(self) -> None:
        for call in list(self.dispatcher.calls.values()):
            self.dispatcher.end(call, Refusal(Reason.SHUTTING_DOWN, retry_after=0.5))
        self.switchboard.following.end_all()

    async def close(self) -> None:
        await self.fleet.close()
        await self.state.close()
        await asyncio.to_thread(STDOUT.flush)

    async def _upkeep(self) -> None:
        while True:
            before = monotonic()
            await asyncio.sleep(UPKEEP)
            now = monotonic()
            self.lags.append(max(now - before - UPKEEP, 0.0))
            self.scheduler.ledger.lapse(now)
            self.dispatcher.forget_removed_pools()
            self.resources.configure(self.policy, len(self.fleet.members))
            for name, pool in self.scheduler.pools.items():
                pool.sizing.sample(
                    sum(1 for _ in pool.router.up()), max(pressure(pool, now)), now - before
                )
                if cost := pool.cost_per_hour():
                    self.tally.samples[m.COST][name,] += cost * (now - before) / 3600


def _authority(path: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise OSError(f"{path} is not a PEM certificate") from None


def _state(policy: Policy, scheduler: Scheduler, workers: int) -> State:
    if policy.redis is None:
        return MemoryState()
    return RedisState(policy.redis, scheduler.ledger, workers)
