"""A call as the policies see it: a ticket, which has one flight for each execution."""

import math
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from gateway.policy.account import Account, Priority
from gateway.policy.estimates import Demand, Lengths
from gateway.policy.ledger import Lease


class Retry(Enum):
    """Whether an attempt that opens a new call follows one that went unanswered."""

    NO = auto()
    PATIENT = auto()
    """It waited out the gateway's own Retry-After, and is free."""
    EAGER = auto()
    """It draws on the retry budget while its pool is congested."""


class Patience(NamedTuple):
    """What one attempt says about its client."""

    timeout: float | None = None
    attempts_left: int = 0


@dataclass(slots=True, eq=False)
class Ticket:
    number: int
    """Unique, and rising with arrival."""
    account: Account
    pool: str
    priority: Priority
    demand: Demand
    size: int
    """Of its body, in bytes."""
    opened: float

    pinned: tuple[str, ...] = ()
    """The only replicas that can serve it: they hold its stored response, or can continue it."""
    avoid: tuple[str, ...] = ()
    """Replicas that have failed it. They get it again only if there is no other."""
    may_fall_back: bool = False

    prompt: int = 0
    output: int = 0
    cost: int = 0
    """Both together, as estimated on arrival: what it weighs in the queue."""
    due: float = math.inf
    """The latest start that is on time."""
    last_chance: float = math.inf
    """By when it should start to reach its client's last attempt."""
    wait_until: float = math.inf
    """When its newest attempt is refused, if it has not started."""
    drops: bool = False
    """It is refused rather than served late."""
    unattainable: bool = False
    """Even an idle replica would miss its first-token objective."""

    orphan: bool = False
    waiting: bool = False
    requeued: bool = False
    """A flight of its came to nothing, so it goes before its tenant's other calls."""
    held_by: object = None
    """The limit that kept it waiting."""
    would: str = ""
    """Under `mode: observe`, what would have been done with it."""
    overtaken: int = 0
    """Tokens of calls that went past it, to where their prompts were cached."""
    too_large: bool = False
    """It has been at the head of the queue, and not fitted."""
    charged: int = 0
    """What it has cost its tenant's fair share so far."""
    leases: list[Lease] = field(default_factory=list)
    place: list[Lease] = field(default_factory=list)
    """The leases that it holds only while it waits."""

    @property
    def lengths(self) -> Lengths:
        return self.account.lengths[self.pool]

    def estimate(self) -> None:
        """Again before it starts, since replies may have taught more while it waited."""
        lengths = self.lengths
        self.prompt, self.output = lengths.prompt(self.demand), lengths.output(self.demand)


@dataclass(slots=True, eq=False)
class Flight:
    ticket: Ticket
    replica: str
    sent: float
    fresh: int
    """Prompt tokens that the replica has not cached, and must compute."""
    private: int
    """Prompt tokens that it shares with no other flight, and that therefore take KV."""
    company: int
    """Flights that the replica already had."""
    guessed: bool
    """No reply has yet said how many tokens this tenant's prompts come to."""
    forgone: float = 0.0
    """Prompt tokens that another replica has cached, and that it would be worth going there for."""
    slot: Lease | None = None
    observed: bool = False
    """It was sent under `mode: observe`, so its times say nothing of an enforced policy."""

    started: float | None = None
    """When the engine was first known to be working on it."""
    prefilled: float = math.inf
    """From when its prompt shows in the engine's KV figure."""
    first_token: float | None = None
    last_token: float = 0.0
    tokens: int = 0
    backed_up: bool = False
    """The gateway is leaving its reply unread, as it does for a slow client."""
    ends_by: float = math.inf
    """Its reply is whole, and the rest of the body is waited for until then."""


class Landing(StrEnum):
    """How a flight ended, as far as its replica is concerned."""

    DONE = auto()
    NEUTRAL = auto()
    """Cancelled, or the client's own fault."""
    BUSY = auto()
    FAILED = auto()
    UNREACHABLE = auto()

    @property
    def faulty(self) -> bool:
        """Something is wrong with the replica, beyond being busy."""
        return self in (Landing.FAILED, Landing.UNREACHABLE)

    @property
    def ran(self) -> bool:
        """The replica was given the call, and failed or refused it."""
        return self in (Landing.BUSY, Landing.FAILED)
