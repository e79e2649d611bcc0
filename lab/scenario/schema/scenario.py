"""A scenario as a whole: its events, its arms, and what its sections must agree on."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from gateway.config.document import MisplacedError, Section
from gateway.config.units import Duration
from lab.scenario.schema.fleet import Engine, Fleet
from lab.scenario.schema.values import Mix, Name, Pause
from lab.scenario.schema.workload import Client, Phase, Shape, Tenant

SimFault = Literal["hang", "slow", "cut", "stall_metrics", "device"]
SIM_FAULTS = get_args(SimFault)


class Event(Section):
    at: Duration
    do: Literal["kill", "upgrade", "reload", "restart_gateways"] | SimFault
    replica: NonNegativeInt | None = None  # counted from 0; None: any, or all for 'upgrade'
    streams: NonNegativeInt = 0  # it also waits until so many streams have had their first token
    lasts: Pause | None = None  # until the fault is lifted or the replica restarted; None: for good
    every: Pause | None = None
    factor: PositiveFloat = 10  # for 'slow'


SMG_PLACES = 64  # on each replica, under smg's priority scheduler
Tunable = Literal["per_replica", "queue_timeout", "reserved", "preempt", "max_seqs"]


class Arm(Section):
    """One way to run the drill: what stands in front of the replicas, and what else differs."""

    via: Literal[
        "tidegate", "direct", "nginx", "haproxy", "smg", "vllm-router", "litellm", "thunderagent"
    ]
    policy: dict[str, Any] = Field(default_factory=dict)  # merged into Tidegate's
    per_replica: PositiveInt | None = None  # a peer's cap on running calls
    queue_timeout: Pause | None = None  # and on the wait for one of those places
    reserved: PositiveInt | None = None  # places for high, under smg's priority scheduler
    preempt: bool = False  # whether that scheduler lets high take the place of another call
    sticky: bool = False  # HAProxy routes by a session header, which clients then send
    args: list[str] = Field(default_factory=list)  # further arguments for a peer
    tune: list[Tunable] = Field(default_factory=list)  # searched, from the values given here
    without: list[Name] = Field(default_factory=list)  # tenants that make no calls
    users: dict[Name, PositiveInt] = Field(default_factory=dict)  # closed loops of another size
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
            "preempt": ("smg",),
            "sticky": ("haproxy",),
            "args": (*capped, "nginx", "litellm", "thunderagent"),
        }
        for key, fronts in takers.items():
            if getattr(self, key) and self.via not in fronts:
                raise MisplacedError((key,), f"only for {', '.join(fronts)}")
        if not self.reserved and (self.preempt or "preempt" in self.tune):
            raise ValueError("'preempt' needs 'reserved', which turns on smg's priority scheduler")
        if self.reserved and (self.per_replica or 0) > SMG_PLACES:
            raise MisplacedError(("per_replica",), f"at most {SMG_PLACES} with 'reserved'")
        for key in self.tune:
            if self.setting(key) is None:
                raise MisplacedError(("tune",), f"give '{key}' a value for the search to start at")
        return self

    def setting(self, key: Tunable) -> float | None:
        value: float | None = getattr(self.engine if key == "max_seqs" else self, key)
        return value

    def with_setting(self, key: Tunable, value: float) -> Self:
        if key == "max_seqs":
            return self.model_copy(update={"engine": self.engine.model_copy(update={key: value})})
        return self.model_copy(update={key: value})


class Scenario(Section):
    about: str = ""
    fleet: Fleet = Fleet()
    gateways: Annotated[int, Field(ge=1, le=16)] = 1
    time_scale: PositiveFloat = 1  # 10: engines, clients and objectives are ten times slower
    speedup: Annotated[float, Field(ge=1, le=100)] = (
        1  # 10: the same figures in a tenth of the time
    )
    bytes_per_token: PositiveFloat | None = None  # None: 1 on a replica; other engines are asked
    warm_up: Duration = 0  # left out of the closed loops' calls a minute, and of prefix hits
    drain: Duration = 0  # how long the closed loops' calls may go on after the last phase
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
        return self.fleet.engine.simulated

    @property
    def traces(self) -> list[str]:
        replayed = [tenant.sessions.trace for tenant in self.tenants.values() if tenant.sessions]
        return [phase.trace for phase in self.phases if phase.trace] + replayed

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
        for name, arm in self.arms.items():
            if not set(arm.without) < self.tenants.keys():
                tenants = ", ".join(self.tenants)
                raise MisplacedError(("arms", name, "without"), f"name some, not all, of {tenants}")
            for tenant in arm.users.keys() - {key for key, t in self.tenants.items() if t.users}:
                raise MisplacedError(("arms", name, "users", tenant), "not a tenant with 'users'")
        for n, event in enumerate(self.events):
            if (event.replica or 0) >= self.fleet.replicas:
                raise MisplacedError(("events", n, "replica"), "no such replica; the first is 0")
        return self

    @model_validator(mode="after")
    def _has_calls_to_make(self) -> Self:
        looping = [tenant for tenant in self.tenants.values() if tenant.users]
        for n, phase in enumerate(self.phases):
            if not (phase.has_arrivals or looping):
                raise MisplacedError(("phases", n), "give a 'load', 'rate', 'calls' or 'trace'")
            if phase.has_arrivals and len(looping) == len(self.tenants):
                raise MisplacedError(("phases", n), "its calls need a tenant that has no 'users'")
        if any(phase.mix for phase in self.phases):
            for name, tenant in self.tenants.items():
                if tenant.users and not (tenant.mix or tenant.sessions):
                    raise MisplacedError(
                        ("tenants", name), "users follow no phase's 'mix': give them one"
                    )
        drawn = any(phase.has_arrivals and not phase.trace for phase in self.phases)
        if not self.shapes and (drawn or not all(tenant.sessions for tenant in looping)):
            raise ValueError("'shapes' is needed unless every call comes from a trace")
        if (looping or self.warm_up) and self.warm_up >= sum(p.duration for p in self.phases):
            raise ValueError("'users' need phases whose 'duration' adds up to more than 'warm_up'")
        return self

    @model_validator(mode="after")
    def _suits_its_engine(self) -> Self:
        self.fleet.check([arm.engine for arm in self.arms.values()])
        needs_sim: list[str] = [event.do for event in self.events if event.do in SIM_FAULTS]
        needs_sim += [key for key in ("time_scale", "speedup") if getattr(self, key) != 1]
        if needs_sim and not self.simulated:
            raise ValueError(f"'{needs_sim[0]}' needs 'model: sim' or 'model: sim-gpu'")
        for name, shape in self.shapes.items():
            if shape.api != "chat" and self.fleet.engine.server == "replica":
                raise MisplacedError(("shapes", name, "api"), "needs 'server: vllm'")
        for name, arm in self.arms.items():
            if self.fleet.standby and arm.via not in ("tidegate", "direct", "haproxy", "nginx"):
                raise MisplacedError(("arms", name), f"{arm.via} cannot keep a 'standby' replica")
        return self
