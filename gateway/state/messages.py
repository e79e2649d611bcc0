"""What gateways say to each other. Times are relative, since their clocks are not shared."""

from typing import Literal, NamedTuple

import msgspec

from gateway.policy.reasons import Refusal
from gateway.policy.waiting_room import Standing

SMALL = 16 * 1024  # a larger message must not hold up the commands that calls are waiting for
KEEP_ALIVE = 1.0  # between pieces, so that a lost last one is noticed
SILENCE = 5 * KEEP_ALIVE  # after which the other end of a line is taken to be gone


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    sender: str


class Waiter(NamedTuple):
    standing: Standing
    tenant: str


class PoolReport(msgspec.Struct, array_like=True):
    best_waiting: tuple[int, bool]
    waiting: int
    replicas: dict[str, tuple[int, float]]
    """Flights, and their tokens that the engine's KV figure does not show yet."""


class Report(Message):
    """To all: a gateway's load, and what has changed since its last report."""

    pools: dict[str, PoolReport]
    worst_waiting: Waiter | None
    counters: list[tuple[str, int, int]]
    orphans: dict[str, int]
    misses: list[tuple[str, int, float, float | None, int]]
    """Fingerprints, each with the fields of its `Miss`, whose time is given as an age."""
    complete: bool = False
    """It lists every counter and orphan, in case an earlier report was lost."""


class Join(Message):
    """Connect an attempt of mine to a call of yours. Answered by its output, in pieces."""

    line: int
    fingerprint: str
    key: str | None
    retries: int | None
    timeout: float | None
    silence: float | None
    acknowledges: bool = False


class Piece(Message):
    """The next part of a call's output. A gap in the numbers means that one was lost."""

    line: int
    number: int
    joined: tuple[str, Literal["key", "orphan", "replay"] | None] | None = None
    """In the first: the call's id and how it was joined, if there is such a call."""
    head: tuple[int, list[tuple[str, str]], bool] | None = None
    """The status, the headers, and whether the data is a stream rather than one body."""
    data: bytes = b""
    last: bool = False
    error: Refusal | None = None
    acknowledge: bool = False
    """Nothing more comes until this one has been `Received`."""


class Received(Message):
    line: int


class HangUp(Message):
    line: int


class Displace(Message):
    """Give up a place in the queue, if a waiter of yours is less deserving than this."""

    question: int
    asker: Waiter
    size: int
    """The bytes that must be freed."""


class Displaced(Message):
    question: int
    done: bool


class Seated(Message):
    """The place that you gave up now counts as mine."""

    question: int


AnyMessage = Report | Join | Piece | Received | HangUp | Displace | Displaced | Seated
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(AnyMessage).decode
