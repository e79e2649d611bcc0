"""A gateway's membership of its fleet: connecting to Redis, heartbeats, and recovering.

Since gateways state totals and not changes, the step that recovers from a lost connection also
refills a Redis that was flushed, restarted or replaced.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec
from redis.exceptions import RedisError

from gateway.config.schema import Redis as Settings
from gateway.policy.ledger import Ledger
from gateway.state import messages, scripts
from gateway.state.link import CONNECT_SECONDS, Command, Link, Unavailable, connect, describe
from gateway.state.memory import MemoryState
from gateway.state.totals import Totals

log = logging.getLogger(__name__)

DEADLINE = 0.2  # the most that a call waits for Redis
BULK_DEADLINE = 5.0  # for results and relayed output, which may be megabytes
HEARTBEAT = 0.25
RESTATE = 10.0  # all totals are stated this often, which keeps their keys from expiring
SETTLE = 4 * HEARTBEAT  # after an outage, for all gateways to state their totals again

_SCRIPTS = (scripts.SYNC, scripts.CLAIM, scripts.KEEP, scripts.RELEASE)
_SHA = {script: hashlib.sha1(script.encode()).hexdigest() for script in _SCRIPTS}


def run(script: str) -> Command:
    return ("EVALSHA", _SHA[script])


class Session:
    def __init__(
        self, settings: Settings, state: MemoryState, ledger: Ledger, gateways: int
    ) -> None:
        self.connected = False
        self.totals = Totals(ledger)
        self.link = Link(settings, DEADLINE, self._lost)
        self.bulk = Link(settings, BULK_DEADLINE, self._lost)
        self.link.before_sending = self._sync
        # Channels ignore the database, which is what sets two fleets on one Redis apart.
        database = self.link.client.connection_pool.connection_kwargs.get("db", 0)
        self.channel = f"{scripts.PREFIX}{database}:to:"
        self.unsent_drains: dict[str, bool] = {}
        self.on_rejoin: Callable[[], None] = lambda: None
        self._settings = settings
        self._state = state
        self._ledger = ledger
        self._gateways = self._at_least = gateways
        self._tried = asyncio.Event()
        self._broken = asyncio.Event()
        self._restated = self._trusted_from = 0.0
        self._due = self._syncing = self._member = False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        jobs = (self.link.run(), self.bulk.run(), self._stay_connected(), self._beat())
        self._tasks = [asyncio.create_task(job) for job in jobs]
        await self._tried.wait()

    async def close(self) -> None:
        if self.connected:
            with contextlib.suppress(Unavailable):
                await self.bulk.ask("PING")  # after the last results
                self.connected = False
                await self.link.ask("PING")  # after the last heartbeat
                last = self.totals.command(self._state.name, self._ledger.changed, leaving=True)
                await self.link.ask(*run(scripts.SYNC), *last)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(self.link.client.aclose(), self.bulk.client.aclose())

    def flush(self) -> None:
        self._due = True
        self.link.nudge()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            self.flush()

    def _sync(self) -> None:
        """Runs before each round trip, to add this gateway's totals if they are due."""
        if not self.connected or self._syncing or not (self._due or self.totals.wanted):
            return
        ledger, now = self._ledger, monotonic()
        if now > self._restated + RESTATE:
            self._restated = now
            ledger.changed.update(ledger.held)
        for replica, on in self.unsent_drains.items():
            self.link.tell("SADD" if on else "SREM", scripts.DRAINED, replica)
        command = self.totals.command(self._state.name, ledger.changed, leaving=False)
        reply = self.link.ask(*run(scripts.SYNC), *command)
        drains = dict(self.unsent_drains)
        reply.add_done_callback(lambda reply: self._synced(reply, drains))
        self._state.on_flush()
        ledger.changed.clear()
        self._due, self._syncing = False, True

    def _synced(self, reply: asyncio.Future[Any], drains: dict[str, bool]) -> None:
        self._syncing = False
        if reply.cancelled() or reply.exception() or not self.connected:
            return
        state, (known, live, drained, verdicts) = self._state, reply.result()
        self.totals.settle(verdicts)
        self.unsent_drains = dict(self.unsent_drains.items() - drains.items())
        if self._member and not known:
            log.warning("Redis has lost its data; restoring what this gateway knows")
            self.unsent_drains = dict.fromkeys(state.drained, True) | self.unsent_drains
            self._rejoin()
        peers = {name.decode() for name in live} - {state.name}
        wanted = {name.decode(): True for name in drained} | self.unsent_drains
        drained = {name for name, on in wanted.items() if on}
        if monotonic() >= self._trusted_from:
            self._gateways, self._ledger.share = max(len(peers) + 1, self._at_least), 1.0
        else:
            peers, drained = peers | state.peers, drained | (state.drained - drains.keys())
        if (peers, drained) != (state.peers, state.drained):
            state.peers, state.drained = peers, drained
            state.changed()
        self._member = True
        self._tried.set()
        if self._due or self.totals.wanted:
            self.link.nudge()

    def _rejoin(self) -> None:
        if self._tried.is_set():
            self._trusted_from = monotonic() + SETTLE
            self._ledger.share = 1 / self._gateways
        self._restated = -RESTATE
        self.on_rejoin()
        self.flush()

    def _lost(self, why: str) -> None:
        if self.connected or not self._tried.is_set():
            share = f"1/{self._gateways} of each limit"
            log.warning("Redis is unavailable (%s); this gateway keeps to %s", why, share)
        self.connected = False
        self._ledger.share = 1 / self._gateways
        self.totals.give_up()
        self._state.peers = set()
        self._state.changed()
        self._broken.set()
        self._tried.set()

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._listen()
            except (RedisError, OSError) as error:
                self._lost(describe(error))
            await asyncio.sleep(HEARTBEAT)

    async def _listen(self) -> None:
        async with connect(self._settings) as client, client.pubsub() as inbox:
            async with asyncio.timeout(CONNECT_SECONDS):
                for link in (self.link, self.bulk):
                    await link.client.connection_pool.disconnect()
                    for script in _SCRIPTS:
                        await link.client.script_load(script)
                await inbox.subscribe(self.channel + "all", self.channel + self._state.name)
                await inbox.get_message(timeout=None)
            if self._tried.is_set():
                log.info("Redis is available again")
            self.connected = True
            self._broken.clear()
            self._rejoin()
            while not self._broken.is_set():
                if event := await inbox.get_message(
                    ignore_subscribe_messages=True, timeout=HEARTBEAT
                ):
                    self._deliver(event["data"])

    def _deliver(self, data: bytes) -> None:
        state = self._state
        try:
            message = messages.decode(data)
        except msgspec.DecodeError:
            return  # of a kind that a later release has added
        if message.sender == state.name or not self.connected:
            return
        if message.sender not in state.peers:
            state.peers.add(message.sender)
            state.changed()
        try:
            state.handlers[type(message)](message)
        except Exception:
            log.exception("a message from gateway %s could not be handled", message.sender)
