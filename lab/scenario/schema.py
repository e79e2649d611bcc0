"""The scenario file. Every value is checked here, so that a drill never fails halfway on a typo."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from gateway.config.document import MisplacedError, Section
from gateway.config.units import Duration
from lab.scenario.lengths import Length

# Names end up in API keys, file names and peers' configuration files.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Pause = Annotated[Duration, Field(gt=0)]
Mix = Annotated[dict[Name, PositiveFloat], Field(min_length=1)]
Priority = Literal["high", "normal", "low"]


def _all_or_none(value: object) -> object:
    return {"true": 1, "false": 0}.get(str(value).lower(), value)


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_all_or_none)]


class Engine(Section):
    """Options of `tidegate-replica`, under the same names. None leaves the replica's default."""

    model: str = "sim"
    kv_blocks: PositiveInt = 2000
    block_size: PositiveInt = 16
    max_seqs: PositiveInt = 256
    max_step_tokens: PositiveInt = 512
    threads: PositiveInt | None = None
    shed_waiting: PositiveInt | None = None
    shed_kv: Share | None = None
    abort_on_disconnect: bool = True
    prefix_cache: bool = True
    metrics: Literal["full", "usage", "queue", "none"] = "full"
    step_ms: Annotated[float, Field(ge=0)] = 8
    decode_ms: Annotated[float, Field(ge=0)] = 0.3
    prefill_rate: PositiveFloat = 22_000


class Fleet(Section):
    replicas: Annotated[int, Field(ge=1, le=64)] = 2
    engine: Engine = Engine()
    unequal: list[Engine] = Field(default_factory=list)  # changes for the first, the second, ...

    @model_validator(mode="after")
    def _has_those_replicas(self) -> Self:
        if len(self.unequal) > self.replicas:
            raise ValueError(f"'unequal' has more entries than the {self.replicas} replicas")
        return self


class RetryBudget(Section):
    """A tenant's clients give up rather than exceed it."""

    share: Annotated[float, Field(ge=0)] = 0.1  # retries, for each first attempt in the window
    window: Pause = 10  # as in Finagle
    floor: NonNegativeInt = 10  # further retries in a window, so that a quiet tenant has some


class Client(Section):
    """How calls are made. The defaults are the OpenAI SDK's."""

    stream: Share = 0  # true, false, or the share of calls that stream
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


class Tenant(Section):
    share: PositiveFloat = 1  # of the calls, relative to the other tenants
    count: Annotated[int, Field(ge=1, le=100_000)] = 1  # this many alike, splitting the share
    priority: Priority = "normal"
    weight: PositiveFloat = 1
    slo: Objective | None = None
    late: Literal["drop", "deliver"] | None = None
    mix: Mix | None = None  # in place of each phase's
    client: Client = Client()  # changes to the scenario's


class Shape(Section):
    """A kind of call. Lengths are in tokens."""

    prompt: Length
    output: Length
    max_tokens: PositiveInt | None = None  # the ceiling that the gateway sees; None: the output
    shared_prefix: NonNegativeInt = 0  # the same in every call of this shape, before the prompt
    turns: PositiveInt = 1  # each turn repeats its conversation so far
    conversations: PositiveInt = 1  # open at a time


class Phase(Section):
    name: Name
    duration: Duration = 0
    load: PositiveFloat | None = None  # a multiple of the capacity measured for this mix
    rate: PositiveFloat | None = None  # calls per second
    calls: PositiveInt | None = None  # in all; at once if there is no duration
    trace: str | None = None  # a CSV file, played `speed` times faster, for `duration` if given
    speed: PositiveFloat = 1
    mix: Mix | None = None  # None: every shape equally

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.load, self.rate, self.calls, self.trace].count(None) != 3:
            raise ValueError("give exactly one of 'load', 'rate', 'calls' and 'trace'")
        if (self.load or self.rate) and not self.duration:
            raise ValueError("'load' and 'rate' need a 'duration'")
        return self


SimFault = Literal["hang", "slow", "cut", "stall_metrics", "device"]
SIM_FAULTS = get_args(SimFault)


class Event(Section):
    at: Duration
    do: Literal["kill", "upgrade", "reload", "restart_gateways"] | SimFault
    replica: NonNegativeInt | None = None  # counted from 0; None: any, or all for 'upgrade'
    lasts: Pause | None = None  # until the fault is lifted or the replica restarted; None: for good
    every: Pause | None = None
    factor: PositiveFloat = 10  # for 'slow'


class Arm(Section):
    """One way to run the drill: what stands in front of the replicas, and what else differs."""

    via: Literal["tidegate", "direct", "nginx", "haproxy", "smg", "vllm-router", "litellm"]
    policy: dict[str, Any] = Field(default_factory=dict)  # merged into Tidegate's
    per_replica: PositiveInt | None = None  # a peer's cap on running calls
    queue_timeout: Pause | None = None  # and on the wait for one of those places
    reserved: PositiveInt | None = None  # places for high, under smg's priority scheduler
    args: list[str] = Field(default_factory=list)  # further arguments for a peer
    engine: Engine = Engine()
    client: Client = Client()

    @model_validator(mode="after")
    def _suits_its_front(self) -> Self:
        capped = ("haproxy", "smg", "vllm-router")
        takers = {
            "policy": ("tidegate",),
            "per_replica": capped,
            "queue_timeout": capped,
            "reserved": ("smg",),
            "args": (*capped, "nginx", "litellm"),
        }
        for key, fronts in takers.items():
            if getattr(self, key) and self.via not in fronts:
                raise MisplacedError((key,), f"only for {', '.join(fronts)}")
        return self


class Scenario(Section):
    about: str = ""
    fleet: Fleet = Fleet()
    gateways: Annotated[int, Field(ge=1, le=16)] = 1
    time_scale: PositiveFloat = 1  # 10: engines, clients and objectives are ten times slower
    bytes_per_token: PositiveFloat = 1  # of prompt text; about 5 for a trained tokeniser
    settle: Duration = 1  # the longest wait, after the last call, for the fleet to be idle
    client: Client = Client()
    tenants: Annotated[dict[Name, Tenant], Field(min_length=1)] = Field(
        default_factory=lambda: {"app": Tenant()}
    )
    shapes: dict[Name, Shape] = Field(default_factory=dict)
    phases: Annotated[list[Phase], Field(min_length=1)]
    events: list[Event] = Field(default_factory=list)
    arms: Annotated[dict[Name, Arm], Field(min_length=1)] = Field(
        default_factory=lambda: {"tidegate": Arm(via="tidegate"), "direct": Arm(via="direct")}
    )

    @property
    def simulated(self) -> bool:
        return self.fleet.engine.model == "sim"

    @model_validator(mode="after")
    def _refers_to_what_exists(self) -> Self:
        mixes: list[tuple[str, str | int, Mix | None]]
        mixes = [("phases", n, phase.mix) for n, phase in enumerate(self.phases)]
        mixes += [("tenants", name, tenant.mix) for name, tenant in self.tenants.items()]
        for section, entry, mix in mixes:
            for name in (mix or {}).keys() - self.shapes.keys():
                raise MisplacedError(
                    (section, entry, "mix", name),
                    f"the shapes are: {', '.join(self.shapes)}",
                )
        if not self.shapes and not all(phase.trace for phase in self.phases):
            raise ValueError("'shapes' is needed unless every phase replays a trace")
        for n, event in enumerate(self.events):
            if (event.replica or 0) >= self.fleet.replicas:
                raise MisplacedError(("events", n, "replica"), "no such replica; the first is 0")
        return self

    @model_validator(mode="after")
    def _suits_its_model(self) -> Self:
        changes = [*self.fleet.unequal, *(arm.engine for arm in self.arms.values())]
        if any("model" in change.model_fields_set for change in changes):
            raise ValueError("every replica runs the one model in 'fleet.engine.model'")
        needs_sim: list[str] = [event.do for event in self.events if event.do in SIM_FAULTS]
        needs_sim += ["time_scale"] * (self.time_scale != 1)
        if needs_sim and not self.simulated:
            raise ValueError(f"'{needs_sim[0]}' needs 'model: sim'")
        return self
