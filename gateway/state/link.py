"""One connection to Redis, on which commands keep their order and never wait long.

Whatever is queued while a round trip is under way goes out together in the next. A round trip that
fails or overruns fails all that is queued, at once: a frozen Redis costs one deadline in all.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.config.addresses import split_listen
from gateway.config.schema import Redis as Settings

Command = tuple[str | bytes | int, ...]
CONNECT_SECONDS = 2.0


class Unavailable(Exception):
    pass


def connect(settings: Settings) -> Redis:
    """A client that never retries by itself: a command may have run although its reply was lost."""
    url = settings.url.get_secret_value()
    options: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
        "socket_timeout": None,
    }
    if settings.ca and url.startswith("rediss"):
        options["ssl_ca_certs"] = str(settings.ca)
    if (sentinel := settings.sentinel) is None:
        return Redis.from_url(url, **options)
    options["ssl"] = url.startswith("rediss")
    password = sentinel.password.get_secret_value() if sentinel.password else None
    asking = options | {"password": password, "socket_timeout": CONNECT_SECONDS / 4}
    sentinels = Sentinel([split_listen(a) for a in sentinel.addresses], sentinel_kwargs=asking)
    options |= {k: v for k, v in parse_url(url).items() if k in ("username", "password", "db")}
    master: Redis = sentinels.master_for(sentinel.service, **options)
    return master


class Link:
    def __init__(self, settings: Settings, deadline: float, lost: Callable[[str], None]) -> None:
        self.client = connect(settings)
        self.commands = 0
        self.before_sending: Callable[[], None] = lambda: None
        self._deadline = deadline
        self._lost = lost
        self._queue: list[tuple[Command, asyncio.Future[Any] | None]] = []
        self._work = asyncio.Event()

    def tell(self, *command: str | bytes | int) -> None:
        self._queue.append((command, None))
        self._work.set()

    def ask(self, *command: str | bytes | int) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        self._queue.append((command, reply))
        self._work.set()
        return reply

    def nudge(self) -> None:
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self.before_sending()
            self._work.clear()
            if self._queue:
                await self._round_trip()

    async def _round_trip(self) -> None:
        batch, self._queue = self._queue, []
        self.commands += len(batch)
        pipeline = self.client.pipeline(transaction=False)
        for command, _ in batch:
            pipeline.execute_command(*command)
        trip = asyncio.ensure_future(pipeline.execute())
        try:
            # In slices, so that a pause of this process is not taken for one of Redis.
            for _ in range(4):
                if not trip.done():
                    await asyncio.wait([trip], timeout=self._deadline / 4)
            if not trip.done():
                raise TimeoutError(f"no answer within {self._deadline} s")
            replies = trip.result()
        except (RedisError, OSError) as error:
            batch, self._queue = batch + self._queue, []
            self._lost(describe(error))
            for _, waiter in batch:
                if waiter is not None and not waiter.done():
                    waiter.set_exception(Unavailable())
            return
        finally:
            trip.cancel()
        for (_, waiter), reply in zip(batch, replies, strict=True):
            if waiter is not None and not waiter.done():
                waiter.set_result(reply)


def describe(error: Exception) -> str:
    """Without the command, which redis-py quotes and which may hold a reply."""
    return f"{type(error).__name__}: {str(error).rpartition('caused error: ')[2]}"
