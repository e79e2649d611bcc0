"""The ways to load a server: calls at set times, or one after another from so many callers."""

import asyncio
import resource
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import count

from lab.errors import LabError
from lab.load.client import Client
from lab.load.record import Record
from lab.scenario.call import Call
from lab.scenario.plan import MAX_CALLS, Plan
from lab.scenario.users import User
from lab.tasks import together


def allow_many_sockets() -> None:
    """Lift the usual limit of 1,024 open files, for the lab and for what it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def open_loop(
    client: Client, calls: Iterable[Call], done: Callable[[Record], object]
) -> None:
    """Send each call when it is due, however many are still unanswered, and wait for them all."""

    async def make(call: Call) -> None:
        done(await client.make(call, call.at))

    async with asyncio.TaskGroup() as group:
        for call in calls:
            await client.clock.sleep_until(call.at)
            group.create_task(make(call))


async def user_loops(
    client: Client, plan: Plan, drain: float, done: Callable[[Record], object]
) -> None:
    """Users make calls until the last phase ends, and hang up `drain` seconds after that."""
    clock, made = client.clock, count()

    async def loop(user: User) -> None:
        rest = 0.0
        for call in user:
            call.at = clock.now() + max(call.pause, rest)
            if call.at >= plan.duration:
                return
            if next(made) == MAX_CALLS:
                raise LabError(f"the users took the drill past {MAX_CALLS:,} calls")
            call.phase = plan.phase_at(call.at)
            await clock.sleep_until(call.at)
            record = await client.make(call, call.at, until=plan.duration + drain)
            done(record)
            rest = 0 if record.delivered else call.backoff  # or instant refusals would spin

    await together(map(loop, plan.users))


@asynccontextmanager
async def closed_loop(
    client: Client, draw: Callable[[], Call], concurrency: int
) -> AsyncIterator[asyncio.Queue[Record]]:
    """Keep so many calls open while the block runs. Their records arrive in the queue."""
    finished: asyncio.Queue[Record] = asyncio.Queue()

    async def work() -> None:
        while True:
            finished.put_nowait(await client.make(draw()))

    workers = [asyncio.create_task(work()) for _ in range(concurrency)]
    try:
        yield finished
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
