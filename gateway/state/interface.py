"""What a gateway needs of the place where state is shared.

No method fails or waits long. When the others cannot be asked, the answer is the one that a lone
gateway would get, and the ledger is held to this gateway's share of each limit.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from gateway.policy.ledger import Lease
from gateway.state.messages import Message

BINDING_SECONDS = 30 * 86400  # as long as OpenAI keeps a stored response


class Binding(NamedTuple):
    """Where a stored response lives."""

    pool: str
    replica: str


class Result(msgspec.Struct):
    """A keyed call's finished answer. This is a stored format: only add fields, with defaults."""

    call_id: str
    fingerprint: str
    status: int
    headers: list[tuple[str, str]]
    body: bytes | None
    stream: bytes


class State(Protocol):
    name: str
    """Of this gateway, unique in the fleet."""
    shared: bool
    peers: set[str]
    """The other gateways that can be reached now."""
    drained: set[str]
    handlers: dict[type[Message], Callable[[Any], None]]
    on_change: list[Callable[[], None]]
    """Called when `peers`, `drained` or `health` has changed."""
    on_flush: Callable[[], None]

    @property
    def health(self) -> Literal["memory", "shared", "degraded"]: ...

    @property
    def commands(self) -> int:
        """Sent to Redis so far."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def confirm(self, leases: list[Lease]) -> Lease | None:
        """Have leases granted together, by the fleet's totals. Returns one that does not fit."""

    def flush(self) -> None:
        """Tell the others soon what has changed, and before any message that is sent later."""

    async def claim(
        self, key: str, instead_of: str = "", reserve: Callable[[int], object] = int
    ) -> Result | str | None:
        """Own an idempotency key, unless it has another owner or a result, which is returned.

        `instead_of` is an owner that has turned out not to have the call. `reserve` is told a
        result's size before that is fetched, and may raise to prevent it.
        """

    def release(self, key: str) -> None:
        """Give up a key, and the result that this gateway kept under it."""

    def keep(self, key: str, result: Result, seconds: float) -> None: ...

    async def bind(self, principal: str, response: str, binding: Binding) -> None: ...

    async def binding(self, principal: str, response: str) -> Binding | None: ...

    async def drain(self, replica: str, *, on: bool) -> None: ...

    def send(self, to: str | None, message: Message) -> None:
        """To one gateway or to all, at most once."""

    async def deliver(self, to: str, message: Message) -> bool:
        """As `send`, for a message of any size. False if that gateway is not listening."""
