"""Work beside the event loop's calls: tasks that must last, and steps too long to run on it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from weakref import WeakValueDictionary

log = logging.getLogger(__name__)

FIRST_PAUSE = 0.1
MAX_PAUSE = 5.0
LARGE = 2**20  # bytes

_turns = WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


async def supervise(name: str, work: Callable[[], Awaitable[object]]) -> None:
    """Run `work()` until it returns or is cancelled. If it raises, log that and run it again.

    The pause before a restart doubles while failures follow each other quickly.
    """
    pause = FIRST_PAUSE
    while True:
        started = monotonic()
        try:
            await work()
            return
        except Exception:
            log.exception("%s failed, and will be restarted", name)
        pause = FIRST_PAUSE if monotonic() - started > MAX_PAUSE else min(2 * pause, MAX_PAUSE)
        await asyncio.sleep(pause)


async def off_loop_if_large[T](data: bytes, work: Callable[[bytes], T]) -> T:
    """One at a time: each further thread would keep the event loop from the GIL for longer."""
    if len(data) <= LARGE:
        return work(data)
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        return await asyncio.to_thread(work, data)
