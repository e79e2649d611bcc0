"""State shared through Redis, by gateways that carry on without it.

While Redis answers, limits are exact and a key has one owner. When it does not, nothing waits for
it: every question gets the answer that a lone gateway would give.
"""

import asyncio
import contextlib
from typing import Any, Literal

import msgspec

from gateway.config.schema import Redis as Settings
from gateway.policy.ledger import Lease, Ledger
from gateway.state import messages, scripts
from gateway.state.interface import BINDING_SECONDS, Binding, Result
from gateway.state.link import Command, Link, Unavailable
from gateway.state.memory import MemoryState, binding_name
from gateway.state.messages import Message
from gateway.state.session import HEARTBEAT, Session, run


class RedisState(MemoryState):
    shared = True

    def __init__(self, settings: Settings, ledger: Ledger, gateways: int = 1) -> None:
        """`gateways` is how many there are known to be, before Redis has been asked."""
        super().__init__()
        self._session = Session(settings, self, ledger, gateways)
        self._session.on_rejoin = self._claim_again
        self._owned: set[str] = set()  # keys of calls that have no result yet

    @property
    def health(self) -> Literal["memory", "shared", "degraded"]:
        return "shared" if self._session.connected else "degraded"

    @property
    def commands(self) -> int:
        return self._session.link.commands + self._session.bulk.commands

    async def start(self) -> None:
        await self._session.start()

    async def close(self) -> None:
        await self._session.close()

    async def confirm(self, leases: list[Lease]) -> Lease | None:
        if not (leases := [lease for lease in leases if not lease.confirmed]):
            return None
        verdict = self._session.totals.confirm(leases)
        if self._session.connected:
            self._session.link.nudge()
        else:
            self._session.totals.give_up()
        return await verdict

    def flush(self) -> None:
        self._session.flush()

    async def claim(self, key: str) -> Result | str | None:
        name = _call(key)
        owner = await self._ask(self._session.link, *self._claim(key))
        if owner == 1 and (stored := await self._ask(self._session.bulk, "HGET", name, "result")):
            return msgspec.msgpack.decode(stored, type=Result)
        if isinstance(owner, bytes) and owner.decode() != self.name:
            return owner.decode()
        self._owned.add(key)
        return None

    def release(self, key: str) -> None:
        # Each goes the way of what it undoes, so that it cannot overtake it.
        link = self._session.link if key in self._owned else self._session.bulk
        self._owned.discard(key)
        if self._session.connected:
            link.tell(*run(scripts.RELEASE), 1, _call(key), self.name)

    def keep(self, key: str, result: Result, seconds: float) -> None:
        self._owned.discard(key)
        if self._session.connected:
            stored = (self.name, msgspec.msgpack.encode(result), max(round(seconds * 1000), 1))
            self._session.bulk.tell(*run(scripts.KEEP), 1, _call(key), *stored)

    async def bind(self, principal: str, response: str, binding: Binding) -> None:
        await super().bind(principal, response, binding)
        stored = msgspec.json.encode(binding)
        await self._ask(
            self._session.link, "SET", _response(principal, response), stored, "EX", BINDING_SECONDS
        )

    async def binding(self, principal: str, response: str) -> Binding | None:
        if known := await super().binding(principal, response):
            return known
        stored = await self._ask(self._session.link, "GET", _response(principal, response))
        return msgspec.json.decode(stored, type=Binding) if stored else None

    async def drain(self, replica: str, *, on: bool) -> None:
        self._session.unsent_drains[replica] = on
        await super().drain(replica, on=on)
        self.flush()
        if self._session.connected:
            await asyncio.sleep(3 * HEARTBEAT)  # by when every gateway has heard of it

    def send(self, to: str | None, message: Message) -> None:
        if self._session.connected:
            self._session.link.tell(
                "PUBLISH", self._session.channel + (to or "all"), messages.encode(message)
            )

    async def relay(self, to: str, message: Message) -> bool:
        data = messages.encode(message)
        return bool(
            await self._ask(self._session.bulk, "PUBLISH", self._session.channel + to, data)
        )

    async def _ask(self, link: Link, *command: str | bytes | int) -> Any:
        with contextlib.suppress(Unavailable):
            return await link.ask(*command) if self._session.connected else None

    def _claim(self, key: str) -> Command:
        return (*run(scripts.CLAIM), 2, scripts.GATEWAYS, _call(key), self.name)

    def _claim_again(self) -> None:
        for key in self._owned:
            self._session.link.tell(*self._claim(key))


def _call(key: str) -> str:
    return f"{scripts.PREFIX}call:{key}"


def _response(principal: str, response: str) -> str:
    return f"{scripts.PREFIX}response:{binding_name(principal, response)}"
