"""A gateway's membership of its fleet: connecting to Redis, heartbeats, and recovering.

Its three connections live and fail together. Since gateways state totals and not changes, the step
that recovers from a lost connection also refills a Redis that was flushed, restarted or replaced.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AskError, ClusterCrossSlotError, ClusterDownError, RedisError

from gateway.config.schema import Redis as Settings
from gateway.policy.ledger import Ledger
from gateway.state import messages, scripts
from gateway.state.link import Link, connections
from gateway.state.memory import MemoryState
from gateway.state.totals import Totals
from gateway.tasks import supervise

log = logging.getLogger(__name__)

CONNECT_SECONDS = 2.0
BULK_SECONDS = 5.0  # on top of the deadline, for results and output, which may be megabytes
HEARTBEAT = 0.25
SETTLE = 4 * HEARTBEAT  # by when every gateway has been heard from, if it is still there
RENEW = scripts.LEASE_SECONDS / 6


class Session:
    def __init__(
        self, settings: Settings, state: MemoryState, ledger: Ledger, gateways: int
    ) -> None:
        self._pool = pool = connections(settings)  # its connections refer to it only weakly
        new: Callable[[], AbstractConnection] = pool.make_connection
        self.link = Link(new(), settings.timeout)
        self.bulk = Link(new(), settings.timeout + BULK_SECONDS)
        self.link.preface = self._sync
        self.connected = False
        self.totals = Totals(ledger)
        # Channels ignore the database, which is what sets two fleets on one Redis apart.
        self.channel = f"{scripts.PREFIX}{pool.connection_kwargs.get('db', 0)}:to:"
        self.unsent_drains: dict[str, bool] = {}
        self.on_renew: Callable[[], None] = lambda: None
        self._inbox = new()
        self._settings = settings
        self._state = state
        self._ledger = ledger
        self._gateways = self._at_least = gateways
        self._seen: dict[str, float] = {}
        self._epochs: set[str] = set()
        self._tried = asyncio.Event()
        self._unusable: OSError | None = None
        self._renew_at = self._trusted_from = 0.0
        self._due = self._leaving = False

    async def start(self) -> None:
        """Raises only for a Redis that could never be used. One that is down may come back."""
        self._task = asyncio.create_task(supervise("the Redis session", self._stay_connected))
        await self._tried.wait()
        if self._unusable:
            await self.close()
            raise self._unusable

    async def close(self) -> None:
        await self.bulk.ask("PING")  # after the last results
        self._leaving = self._due = True
        await self.link.ask("PING")
        self._task.cancel()
        await asyncio.wait([self._task])

    def flush(self) -> None:
        """Whatever is sent after this reaches Redis after this gateway's totals."""
        self._due = True
        self.link.nudge()

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._connect()
                async with asyncio.TaskGroup() as group:
                    for job in (self.link.run, self.bulk.run, self._listen, self._beat):
                        group.create_task(job())
            except* Exception as errors:
                self._lost(errors.exceptions[0])
            finally:
                self.link.close()
                self.bulk.close()
                for connection in (self.link.connection, self.bulk.connection, self._inbox):
                    await connection.disconnect(nowait=True)
            await asyncio.sleep(HEARTBEAT)

    async def _connect(self) -> None:
        link, inbox = self.link.connection, self._inbox
        async with asyncio.timeout(CONNECT_SECONDS + self._settings.timeout):
            for connection in (link, self.bulk.connection, inbox):
                await connection.connect()  # type: ignore[no-untyped-call]
            for script in scripts.ALL:
                await link.send_command("SCRIPT", "LOAD", script)
                await link.read_response()
            await inbox.send_command(
                "SUBSCRIBE", self.channel + "all", self.channel + self._state.name
            )
            await inbox.read_response()
        self.link.open = self.bulk.open = True
        self._renew_at = 0.0

    async def _beat(self) -> None:
        while True:
            self.flush()
            await asyncio.sleep(HEARTBEAT)

    def _sync(self) -> None:
        """Leads a round trip with this gateway's totals, if they are due."""
        if not (self._due or self.totals.wanted):
            return
        state, now = self._state, monotonic()
        if renewing := now >= self._renew_at:
            self._renew_at = now + RENEW
            self.bulk.tell("PING")  # or Redis may close it for being idle
            self.on_renew()
        drains = dict(self.unsent_drains)
        command = self.totals.command(state.name, now, everything=renewing, leaving=self._leaving)
        self.link.lead(command, partial(self._synced, drains))
        for replica, on in drains.items():
            self.link.lead(("SADD" if on else "SREM", scripts.DRAINED, replica), lambda _: None)
        state.on_flush()
        self._ledger.changed.clear()
        self._due = False

    def _synced(self, drains: dict[str, bool], reply: Any) -> None:
        if reply is None or self._leaving:
            return
        state, now, (known, live, drained, verdicts) = self._state, monotonic(), reply
        self.totals.settle(verdicts)
        self.unsent_drains = dict(self.unsent_drains.items() - drains.items())
        recovered, self.connected = not self.connected, True
        names = {name.decode() for name in drained}
        epochs = {name for name in names if name.startswith(scripts.EPOCH)}
        lost, self._epochs = not (known and self._epochs <= epochs), epochs
        if self._tried.is_set() and (recovered or lost):
            log.info("Redis is available again" if recovered else "Redis has lost data")
            self._trusted_from, self._renew_at, self._due = now + SETTLE, 0.0, True
            if lost:
                self.unsent_drains = dict.fromkeys(state.drained, True) | self.unsent_drains
        self._tried.set()

        # One that has left is a peer a little longer, since its last messages may be on their way.
        self._seen = {name: at for name, at in self._seen.items() if at > now - SETTLE}
        self._seen |= {name.decode(): now for name in live}
        peers = self._seen.keys() - {state.name}
        if trusted := now >= self._trusted_from:
            self._gateways = max(len(live), self._at_least)
        self._ledger.share = 1.0 if trusted else 1 / self._gateways
        wanted = dict.fromkeys(names - epochs, True) | self.unsent_drains
        drained = {name for name, on in wanted.items() if on}
        if recovered or (peers, drained) != (state.peers, state.drained):
            state.peers, state.drained = peers, drained
            state.changed()
        if self._due:
            self.link.nudge()

    def _lost(self, error: Exception) -> None:
        if _from_cluster(error) and not self._tried.is_set():
            self._unusable = OSError(
                "redis.url names a Redis in cluster mode, which Tidegate cannot use: give it one"
                " with cluster mode disabled, alone or behind Sentinel"
            )
        elif self.connected or not self._tried.is_set():
            log.warning(
                "Redis is unavailable (%s); this gateway keeps to 1/%d of each limit",
                "no answer in time" if isinstance(error, TimeoutError) else error,
                self._gateways,
                exc_info=None if isinstance(error, RedisError | OSError) else error,
            )
        self.connected = False
        self._ledger.share = 1 / self._gateways
        self.totals.give_up()
        self._seen, self._state.peers = {}, set()
        self._state.changed()
        self._tried.set()

    async def _listen(self) -> None:
        while True:
            kind, _channel, data = await self._inbox.read_response()
            if kind == b"message":
                self._deliver(data)

    def _deliver(self, data: bytes) -> None:
        state = self._state
        try:
            message = messages.decode(data)
        except msgspec.DecodeError:
            return  # of a kind that a later release has added
        if message.sender == state.name:
            return
        self._seen[message.sender] = monotonic()
        if message.sender not in state.peers:
            state.peers.add(message.sender)
            state.changed()
        try:
            state.handlers[type(message)](message)
        except Exception:
            log.exception("a message from gateway %s could not be handled", message.sender)


def _from_cluster(error: Exception) -> bool:
    """A cluster, or a proxy for one, refuses the first script, whose keys are in two hash slots."""
    kinds = (AskError, ClusterCrossSlotError, ClusterDownError)
    return isinstance(error, kinds) or "not allowed in cluster mode" in str(error)
