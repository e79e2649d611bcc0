"""A drill's time. On the timing model it may run faster than the wall clock."""

import asyncio
from time import monotonic


class Clock:
    def __init__(self, speedup: float = 1) -> None:
        self.speedup = speedup
        self.reset()

    def reset(self) -> None:
        self._start = monotonic()

    def now(self) -> float:
        return (monotonic() - self._start) * self.speedup

    def wall(self, seconds: float) -> float:
        """How long so many of the drill's seconds really take."""
        return seconds / self.speedup

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(max(0, self.wall(seconds)))

    async def sleep_until(self, moment: float) -> None:
        await self.sleep(moment - self.now())
