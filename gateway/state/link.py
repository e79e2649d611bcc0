"""One connection to Redis, on which commands keep their order and never wait long.

Whatever is queued while a round trip is under way goes out together in the next. Closing a link
answers all that is queued with None, at once: a frozen Redis costs one deadline in all.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from redis.asyncio import ConnectionPool, Sentinel
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.config.addresses import split_listen
from gateway.config.schema import Redis as Settings

type Command = tuple[str | bytes | int, ...]
type OnReply = Callable[[Any], None]

SLICES = 8  # of a deadline
SENTINEL_SECONDS = 0.5  # for one sentinel to answer, before the next is asked


def connections(settings: Settings) -> ConnectionPool:
    """Their source. They never retry: a command may have run although its reply was lost."""
    url = settings.url.get_secret_value()
    tls, options = url.startswith("rediss"), dict[str, Any](parse_url(url))
    ours: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "protocol": 2, "socket_keepalive": True}
    if tls and settings.ca:
        ours["ssl_ca_certs"] = str(settings.ca)
    options |= ours | {"socket_timeout": None}
    if (sentinel := settings.sentinel) is None:
        return ConnectionPool(**options)
    asking = ours | {
        "ssl": tls,
        "password": sentinel.password and sentinel.password.get_secret_value(),
        "socket_timeout": SENTINEL_SECONDS,
        "socket_connect_timeout": SENTINEL_SECONDS,
    }
    sentinels = Sentinel([split_listen(a) for a in sentinel.addresses], sentinel_kwargs=asking)
    options = {k: v for k, v in options.items() if k not in ("host", "port", "connection_class")}
    pool: ConnectionPool = sentinels.master_for(
        sentinel.service, ssl=tls, **options
    ).connection_pool
    return pool


class Link:
    def __init__(self, connection: AbstractConnection, deadline: float) -> None:
        self.connection = connection
        self.open = False
        self.commands = 0
        self.preface: Callable[[], None] = lambda: None
        """Runs before each round trip, and may `lead` it."""
        self._deadline = deadline
        self._queued: deque[tuple[Command, OnReply | None]] = deque()
        self._sent: deque[OnReply | None] = deque()
        self._work = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def tell(self, *command: str | bytes | int) -> None:
        if self.open:
            self._queued.append((command, None))
            self._work.set()

    async def ask(self, *command: str | bytes | int) -> Any:
        """The reply, or None if Redis is unavailable."""
        if not self.open:
            return None
        reply = asyncio.get_running_loop().create_future()
        self._queued.append((command, lambda it: None if reply.done() else reply.set_result(it)))
        self._work.set()
        return await reply

    def lead(self, command: Command, on_reply: OnReply) -> None:
        self._queued.appendleft((command, on_reply))

    def nudge(self) -> None:
        self._work.set()

    async def run(self) -> None:
        """Raises when a round trip fails or overruns."""
        while True:
            await self._work.wait()
            self.preface()
            self._work.clear()
            if self._queued:
                await self._round_trip()

    def close(self) -> None:
        unanswered = [*self._sent, *(on_reply for _, on_reply in self._queued)]
        self.open, self._sent, self._queued = False, deque(), deque()
        for on_reply in filter(None, unanswered):
            on_reply(None)

    async def _round_trip(self) -> None:
        connection, commands = self.connection, [command for command, _ in self._queued]
        self._sent.extend(on_reply for _, on_reply in self._queued)
        self._queued.clear()
        self.commands += len(commands)
        async with asyncio.timeout(None) as scope:
            self._count_down(scope, SLICES)
            try:
                await connection.send_packed_command(connection.pack_commands(commands))
                while self._sent:
                    reply = await connection.read_response()
                    if on_reply := self._sent.popleft():
                        on_reply(reply)
            finally:
                assert self._timer is not None
                self._timer.cancel()

    def _count_down(self, scope: asyncio.Timeout, slices: int) -> None:
        """A slice at a time, so that a pause of this process is not taken for one of Redis."""
        loop = asyncio.get_running_loop()
        if slices:
            self._timer = loop.call_later(
                self._deadline / SLICES, self._count_down, scope, slices - 1
            )
        else:
            scope.reschedule(loop.time())
