"""The engines of a scenario."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from gateway.config.document import MisplacedError, Section
from lab.scenario.schema.values import Share

_TIMING_MODELS = ("sim", "sim-gpu")
_NOT_IN_VLLM = ("threads", "shed_waiting", "shed_kv", "abort_on_disconnect", "metrics")
TIMING_OPTIONS = ("step_ms", "decode_ms", "context_ns", "prefill_rate", "tokens_per_step")


class Engine(Section):
    """Options of `tidegate-replica`, under the same names, which are translated for vLLM."""

    server: Literal["replica", "vllm"] = "replica"
    model: str = "sim"
    kv_blocks: PositiveInt | None = None
    block_size: PositiveInt | None = None
    max_seqs: PositiveInt | None = None
    max_step_tokens: PositiveInt | None = None
    max_context: PositiveInt | None = None
    prefix_cache: bool = True
    scheduling_policy: Literal["fcfs", "priority"] | None = None  # priority: calls then carry one
    args: list[str] = Field(default_factory=list)  # further arguments for the server
    threads: PositiveInt | None = None
    shed_waiting: PositiveInt | None = None
    shed_kv: Share | None = None
    abort_on_disconnect: bool = True
    metrics: Literal["full", "usage", "queue", "none", "vllm"] | None = None
    step_ms: NonNegativeFloat | None = None
    decode_ms: NonNegativeFloat | None = None
    context_ns: NonNegativeFloat | None = None
    prefill_rate: PositiveFloat | None = None
    tokens_per_step: PositiveInt | None = None

    @property
    def simulated(self) -> bool:
        return self.model in _TIMING_MODELS


class Fleet(Section):
    replicas: Annotated[int, Field(ge=1, le=64)] = 2
    standby: NonNegativeInt = 0  # so many of them, the last, get no call until another is killed
    engine: Engine = Engine()
    unequal: list[Engine] = Field(default_factory=list)  # changes for the first, the second, ...

    @model_validator(mode="after")
    def _has_those_replicas(self) -> Self:
        if len(self.unequal) > self.replicas:
            raise ValueError(f"'unequal' has more entries than the {self.replicas} replicas")
        if self.standby >= self.replicas:
            raise MisplacedError(("standby",), "at least one replica must be serving")
        return self

    def check(self, changes: list[Engine]) -> None:
        """Raises unless the fleet's server can do what it, and these changes to it, ask for."""
        changed = {key for change in [*self.unequal, *changes] for key in change.model_fields_set}
        for key in changed & {"server", "model"}:
            raise ValueError(f"every replica runs the one {key} in 'fleet.engine.{key}'")
        if self.engine.server == "vllm":
            if self.engine.simulated:
                raise MisplacedError(("fleet", "engine"), "vLLM needs a real 'model'")
            for key in (changed | self.engine.model_fields_set) & {*_NOT_IN_VLLM, *TIMING_OPTIONS}:
                raise ValueError(f"vLLM has no '{key}'; its own options go in 'args'")
