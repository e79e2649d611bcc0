"""The calls of a scenario: who makes them, what they look like, and when."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from gateway.config.document import MisplacedError, Section
from gateway.config.units import Duration
from lab.scenario.lengths import Length, Tokens
from lab.scenario.schema.values import Mix, Name, Pause, Priority, Share

SYNTHETIC = "synthetic"  # in place of a trace file: one drawn from the seed
Api = Literal["chat", "messages", "responses"]


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class RetryBudget(Section):
    """A tenant's clients give up rather than exceed it."""

    share: Annotated[float, Field(ge=0)] = 0.1  # retries, for each first attempt in the window
    window: Pause = 10  # as in Finagle
    floor: NonNegativeInt = 10  # further retries in a window, so that a quiet tenant has some


class Client(Section):
    """How calls are made. The defaults are the OpenAI SDK's."""

    stream: Share = 0  # true, false, or the share of calls that stream
    n: Annotated[int, Field(ge=1, le=4096)] = 1  # choices in each chat
    timeout: Annotated[list[Pause], BeforeValidator(_listed), Field(min_length=1)] = Field(
        default_factory=lambda: [600.0]
    )
    attempts: PositiveInt = 3
    backoff: Duration = 0.5  # the first pause; it doubles, up to 16 times this
    retry_budget: RetryBudget | None = None
    idempotency_keys: Share = 0
    bypass: Share = 0  # sent straight to a replica
    disconnects: Share = 0  # first attempts that lose their connection...
    disconnect_within: Pause = 1  # ...at a random moment this soon after they start


class Objective(Section):
    ttft: Pause | None = None
    tpot: Pause | None = None


class Sessions(Section):
    """Agents' sessions from a trace. A user replays one run of consecutive turns after another."""

    trace: str = SYNTHETIC
    turns: PositiveInt = 20  # in a run
    max_input: Tokens = 100_000  # runs with a longer turn are left out
    max_output: Tokens = 4_000  # longer outputs and pauses are cut
    max_pause: Duration = 60
    shared_prefix: NonNegativeInt = 14_000  # the system prompt and tools, alike in all sessions
    # Then all of these are divided, to suit a smaller engine or quicker tools.
    divide_input: Annotated[float, Field(ge=1)] = 1
    divide_output: Annotated[float, Field(ge=1)] = 1
    divide_pause: PositiveFloat = 1


class Tenant(Section):
    share: PositiveFloat = 1  # of the calls, relative to the other tenants
    count: Annotated[int, Field(ge=1, le=100_000)] = 1  # this many alike, splitting the share
    priority: Priority = "normal"
    weight: PositiveFloat = 1
    slo: Objective | None = None
    late: Literal["drop", "deliver"] | None = None
    mix: Mix | None = None  # in place of each phase's
    client: Client = Client()  # changes to the scenario's
    # A closed loop, in place of a share: each user makes one call after another, in every phase.
    users: Annotated[int, Field(ge=1, le=10_000)] | None = None
    sessions: Sessions | None = None  # the users' calls, in place of shapes

    def members(self, name: str) -> list[str]:
        """The gateway's tenants that this entry stands for."""
        return [name] if self.count == 1 else [f"{name}-{n}" for n in range(1, self.count + 1)]

    @model_validator(mode="after")
    def _has_users_for_its_sessions(self) -> Self:
        if self.sessions and not self.users:
            raise MisplacedError(("sessions",), "sessions need 'users' to replay them")
        return self


class Sampling(Section):
    """Fields of the request, sent as they are."""

    temperature: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    reasoning_effort: str | None = None


class Shape(Section):
    """A kind of call. Lengths are in tokens."""

    prompt: Length
    output: Length
    max_tokens: PositiveInt | None = None  # the ceiling that the gateway sees; None: the output
    shared_prefix: NonNegativeInt = 0  # the same in every call of this shape, before the prompt
    turns: PositiveInt = 1  # each turn repeats its conversation so far
    conversations: PositiveInt = 1  # open at a time
    api: Api = "chat"
    tools: bool = False  # whether a tool is offered
    sampling: Sampling = Sampling()


class Phase(Section):
    name: Name
    duration: Duration = 0
    load: PositiveFloat | None = None  # a multiple of the capacity measured for this mix
    rate: PositiveFloat | None = None  # calls per second
    calls: PositiveInt | None = None  # in all; at once if there is no duration
    trace: str | None = (
        None  # a file or `synthetic`, played `speed` times faster, for any `duration`
    )
    speed: PositiveFloat = 1
    mix: Mix | None = None  # None: every shape equally

    @property
    def has_arrivals(self) -> bool:
        """Without any, it is time for the closed loops alone."""
        return any((self.load, self.rate, self.calls, self.trace))

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.load, self.rate, self.calls, self.trace].count(None) < 3:
            raise ValueError("give only one of 'load', 'rate', 'calls' and 'trace'")
        ends_by_itself = self.calls or self.trace not in (None, SYNTHETIC)
        if not (ends_by_itself or self.duration):
            raise ValueError("a phase needs a 'duration', unless it has 'calls' or a trace file")
        return self
