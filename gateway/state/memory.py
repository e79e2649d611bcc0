"""The state of a gateway that has no peers. Its ledger and its registry are the whole truth."""

import hashlib
import secrets
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal

from gateway.policy.ledger import Lease
from gateway.state.interface import Binding, Result
from gateway.state.messages import Message

MAX_BINDINGS = 100_000  # the oldest are forgotten first


def binding_name(principal: str, response: str) -> str:
    return hashlib.sha256(f"{principal}\n{response}".encode(errors="replace")).hexdigest()[:32]


class MemoryState:
    shared = False

    def __init__(self) -> None:
        self.name = secrets.token_hex(4)
        self.peers: set[str] = set()
        self.drained: set[str] = set()
        self.handlers: dict[type[Message], Callable[[Any], None]] = {}
        self.on_change: list[Callable[[], None]] = []
        self.on_flush: Callable[[], None] = lambda: None
        self._bindings: OrderedDict[str, Binding] = OrderedDict()

    @property
    def health(self) -> Literal["memory", "shared", "degraded"]:
        return "memory"

    @property
    def commands(self) -> int:
        return 0

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def confirm(self, leases: list[Lease]) -> Lease | None:
        return None

    def flush(self) -> None:
        pass

    async def claim(
        self, key: str, instead_of: str = "", reserve: Callable[[int], object] = int
    ) -> Result | str | None:
        return None

    def release(self, key: str) -> None:
        pass

    def keep(self, key: str, result: Result, seconds: float) -> None:
        pass

    async def bind(self, principal: str, response: str, binding: Binding) -> None:
        self._bindings[binding_name(principal, response)] = binding
        if len(self._bindings) > MAX_BINDINGS:
            self._bindings.popitem(last=False)

    async def binding(self, principal: str, response: str) -> Binding | None:
        return self._bindings.get(binding_name(principal, response))

    async def drain(self, replica: str, *, on: bool) -> None:
        (self.drained.add if on else self.drained.discard)(replica)
        self.changed()

    def send(self, to: str | None, message: Message) -> None:
        pass

    async def deliver(self, to: str, message: Message) -> bool:
        return False

    def changed(self) -> None:
        for listener in self.on_change:
            listener()
