"""One gateway at its largest: many replicas, many open streams, and a long queue."""

import asyncio
from random import Random
from time import monotonic, process_time

from gateway.config.tenants import Tenant
from gateway.policy.account import Account, Priority
from gateway.policy.estimates import Demand
from gateway.policy.fair_queue import FairQueue
from gateway.policy.ticket import Ticket
from gateway.policy.waiting_room import WaitingRoom
from lab.bench.cost import Effort
from lab.bench.figures import Figures, in_turn
from lab.bench.loads import BATCH, PATIENCE, Calls, Streams
from lab.bench.rig import Front, Rig
from lab.fleet.gateways import Gateway
from lab.fleet.replicas import MODEL

STREAMS, QUEUED = 5000, 10_000
_LAG = "tidegate_event_loop_lag_seconds"
_LAG_MEMORY = 5.5  # seconds until that gauge has forgotten a delay
_OPERATIONS = 5000


async def idle(rig: Rig, effort: Effort) -> Figures:
    figures = Figures("An idle gateway", "replicas")
    front, _ = await rig.tidegate("idle", replicas=100)
    await asyncio.sleep(1)
    before, began = front.cpu(), monotonic()
    await asyncio.sleep(10)  # it scrapes a fleet of this size once in ten seconds
    figures.add("100", "% of a core", 100 * (front.cpu() - before) / (monotonic() - began))
    return figures


async def open_streams(rig: Rig, effort: Effort) -> Figures:
    front, gateway = await rig.tidegate("streams")
    await Calls(rig, front).run(10)
    async with Streams(rig, front) as streams:
        holding = _Holding(rig, front, gateway, STREAMS, "streams, 10,000 chunks/s in all")
        await streams.open(STREAMS)
        await holding.filled()
        await streams.run(round(_LAG_MEMORY * 50))
        return await holding.held()


async def queued_calls(rig: Rig, effort: Effort) -> Figures:
    changes = {
        "pools": {MODEL: {"max_concurrency": 1}},
        "queue": {"max_requests": QUEUED},
        "defaults": {"late": "deliver", "max_wait": "3000h"},  # or it would see that none can start
        "timeouts": {"stall": f"{PATIENCE}s"},
    }
    front, gateway = await rig.tidegate("queue", replicas=1, changes=changes)
    await Calls(rig, front).run(10)
    async with Streams(rig, front) as streams:
        await streams.open(1)
        holding = _Holding(rig, front, gateway, QUEUED, "queued calls")
        for sent in range(BATCH, QUEUED + 1, BATCH):
            streams.send(BATCH)
            while await rig.metric(gateway, "tidegate_queued") < sent:
                streams.check()
        await holding.filled()
        await asyncio.sleep(_LAG_MEMORY)
        streams.check()
        return await holding.held()


class _Holding:
    """What it costs a gateway to take on so many calls, and then to hold them."""

    def __init__(self, rig: Rig, front: Front, gateway: Gateway, calls: int, what: str) -> None:
        self._rig, self._front, self._gateway, self._calls = rig, front, gateway, calls
        self._row, self._figures = f"{calls:,} {what}", Figures("In one process", "holding")
        self._memory = front.memory()

    async def filled(self) -> None:
        await self._lag("worst lag ms, filling")
        self._cpu, self._since = self._front.cpu(), monotonic()

    async def held(self) -> Figures:
        busy = (self._front.cpu() - self._cpu) / (monotonic() - self._since)
        each = (self._front.memory() - self._memory) / self._calls
        await self._lag("worst lag ms, full")
        self._figures.add(self._row, "% of a core, full", 100 * busy)
        self._figures.add(self._row, "KB each", each / 1000)
        return self._figures

    async def _lag(self, column: str) -> None:
        self._figures.add(self._row, column, 1000 * await self._rig.metric(self._gateway, _LAG))


async def queue_operation(rig: Rig, effort: Effort) -> Figures:
    """The one figure that is taken inside the lab's process: no socket can isolate it."""
    figures = Figures("CPU microseconds to queue a call and serve the next", "waiters", ["1,000"])
    rng = Random(0)
    accounts = [Account(f"tenant-{number}", Tenant()) for number in range(30)]

    def ticket(number: int) -> Ticket:
        made = Ticket(number, rng.choice(accounts), MODEL, Priority.NORMAL, Demand(), 0, 0)
        made.prompt = made.cost = rng.randint(10, 8000)
        made.due = made.last_chance = 1 + number + rng.uniform(0, 1000)
        return made

    for waiters in in_turn([1000, 100_000], min(effort.rounds, 3)):
        queue, room = FairQueue(), WaitingRoom()
        for number in range(waiters):
            queue.push(waiter := ticket(number), 0)
            room.add(waiter)
        arrivals = [ticket(waiters + number) for number in range(_OPERATIONS)]
        began = process_time()
        for arrival in arrivals:
            queue.push(arrival, 0)
            room.add(arrival)
            head = queue.head(0)
            assert head is not None
            queue.serve(head[0], 0)
            room.discard(head[0])
        figures.add(f"{waiters:,}", "both", (process_time() - began) / _OPERATIONS * 1e6)
    return figures
