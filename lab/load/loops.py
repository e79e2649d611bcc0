"""The two ways to load a server: calls at set times, or a set number of calls at a time."""

import asyncio
import resource
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from time import monotonic

from lab.load.client import Client, Record
from lab.scenario.plan import Call


def allow_many_sockets() -> None:
    """Lift the usual limit of 1,024 open files, for the lab and for what it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def open_loop(
    client: Client, calls: Iterable[Call], start: float, done: Callable[[Record], object]
) -> None:
    """Send each call when it is due, however many are still unanswered, and wait for them all."""

    async def make(call: Call) -> None:
        done(await client.make(call, start + call.at))

    async with asyncio.TaskGroup() as group:
        for call in calls:
            await asyncio.sleep(max(0, start + call.at - monotonic()))
            group.create_task(make(call))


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
