"""State shared through Redis, by gateways that carry on without it.

While Redis answers, limits are exact and a key has one owner. When it does not, nothing waits for
it: every question gets the answer that a lone gateway would give.
"""

import asyncio
from collections.abc import Callable
from typing import Literal

import msgspec

from gateway.config.schema import Redis as Settings
from gateway.policy.ledger import Lease, Ledger
from gateway.state import messages, scripts
from gateway.state.interface import BINDING_SECONDS, Binding, Result
from gateway.state.link import Command
from gateway.state.memory import MemoryState, binding_name
from gateway.state.messages import SMALL, Message
from gateway.state.session import HEARTBEAT, Session

MAX_BINDINGS = 250_000  # over all gateways; the oldest are forgotten first


class RedisState(MemoryState):
    shared = True

    def __init__(self, settings: Settings, ledger: Ledger, gateways: int = 1) -> None:
        """`gateways` is how many there are known to be, before Redis has been asked."""
        super().__init__()
        self._session = Session(settings, self, ledger, gateways)
        self._session.on_renew = self._claim_again
        self._owned: set[str] = set()  # keys of calls that have no result yet
        self._fetching = asyncio.Lock()  # many results in one round trip would overrun its deadline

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

    async def claim(
        self, key: str, instead_of: str = "", reserve: Callable[[int], object] = int
    ) -> Result | str | None:
        session = self._session
        owner = await session.link.ask(*self._claim(key, instead_of))
        if isinstance(size := owner, int):
            reserve(size)
            async with self._fetching:
                session.flush()  # so that the short deadline notices if Redis freezes meanwhile
                if stored := await session.bulk.ask("HGET", _call(key), "result"):
                    return msgspec.msgpack.decode(stored, type=Result)
        if isinstance(owner, bytes) and owner.decode() != self.name:
            return owner.decode()
        self._owned.add(key)
        return None

    def release(self, key: str) -> None:
        # Each goes the way of what it undoes, so that it cannot overtake it.
        link = self._session.link if key in self._owned else self._session.bulk
        self._owned.discard(key)
        link.tell(*scripts.run(scripts.RELEASE, [_call(key)], self.name))

    def keep(self, key: str, result: Result, seconds: float) -> None:
        self._owned.discard(key)
        stored = (self.name, msgspec.msgpack.encode(result), max(round(seconds * 1000), 1))
        self._session.bulk.tell(*scripts.run(scripts.KEEP, [_call(key)], *stored))

    async def bind(self, principal: str, response: str, binding: Binding) -> None:
        await super().bind(principal, response, binding)
        name, stored = _response(principal, response), msgspec.json.encode(binding)
        arguments = (stored, BINDING_SECONDS, MAX_BINDINGS)
        await self._session.link.ask(
            *scripts.run(scripts.BIND, [name, scripts.RESPONSES], *arguments)
        )

    async def binding(self, principal: str, response: str) -> Binding | None:
        if known := await super().binding(principal, response):
            return known
        stored = await self._session.link.ask("GET", _response(principal, response))
        return msgspec.json.decode(stored, type=Binding) if stored else None

    async def drain(self, replica: str, *, on: bool) -> None:
        self._session.unsent_drains[replica] = on
        await super().drain(replica, on=on)
        self.flush()
        if self._session.connected:
            await asyncio.sleep(3 * HEARTBEAT)  # by when every gateway has heard of it

    def send(self, to: str | None, message: Message) -> None:
        session = self._session
        session.link.tell("PUBLISH", session.channel + (to or "all"), messages.encode(message))

    async def deliver(self, to: str, message: Message) -> bool:
        session, data = self._session, messages.encode(message)
        link = session.link if len(data) <= SMALL else session.bulk
        return bool(await link.ask("PUBLISH", session.channel + to, data))

    def _claim(self, key: str, instead_of: str = "") -> Command:
        return scripts.run(scripts.CLAIM, [scripts.GATEWAYS, _call(key)], self.name, instead_of)

    def _claim_again(self) -> None:
        for key in self._owned:
            self._session.bulk.tell(*self._claim(key))


def _call(key: str) -> str:
    return f"{scripts.PREFIX}call:{key}"


def _response(principal: str, response: str) -> str:
    return f"{scripts.PREFIX}response:{binding_name(principal, response)}"
