"""What a policy can say about a tenant. The docstrings become the policy reference."""

import hashlib
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator

from gateway.config.document import Section
from gateway.config.units import Duration
from gateway.wire.endpoints import ENDPOINTS

AnyCase = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
PriorityName = Annotated[Literal["high", "normal", "low"], AnyCase]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[Duration, Field(gt=0)]

_HASHED = "sha256:"


def hash_key(key: str) -> str:
    """A key in the form that is safe to store."""
    return _HASHED + hashlib.sha256(key.encode("utf-8", "surrogateescape")).hexdigest()


def _header_safe(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("should be printable ASCII with no spaces, to fit in an HTTP header")
    return SecretStr(text)


def _stored(key: SecretStr) -> SecretStr:
    text = key.get_secret_value()
    if not text.startswith(_HASHED):
        return SecretStr(hash_key(text))
    if not re.fullmatch(_HASHED + "[0-9a-f]{64}", text.lower()):
        raise ValueError("should be `sha256:` and 64 hex digits, as `tidegate keygen` prints")
    return SecretStr(text.lower())


Secret = Annotated[SecretStr, AfterValidator(_header_safe)]


class Objective(Section):
    ttft: Positive | None = None
    """Time to the first token."""
    tpot: Positive | None = None
    """Mean time per later token."""


class TenantLimits(Section):
    concurrency: Count | None = None
    """Calls open at once, waiting or running."""
    queued: Annotated[int, Field(ge=0)] | None = None
    """Calls waiting at once."""
    requests_per_minute: Count | None = None
    """Calls accepted in any 60 seconds."""
    tokens_per_minute: Count | None = None
    """Prompt and output tokens in any 60 seconds: estimated at the door, settled on usage."""


class Retries(Section):
    budget: Annotated[float, Field(ge=0)] = 0.1
    """Retries that create new work, as a share of first attempts. Clients' retries draw on it
    only while the pool is congested. The gateway's own have a second budget of the same size."""
    failovers: Annotated[int, Field(ge=0)] = 2
    """How often the gateway runs a call again after a replica has failed it."""


class Coalesce(Section):
    grace: Duration = 10.0
    """How long a call outlives its last attempt. It must exceed the client's pause between
    attempts, which the official SDKs cap at 8 s."""
    replay: Duration = 600.0
    """How long a finished answer is kept for its `Idempotency-Key`."""


class TenantSettings(Section):
    priority: PriorityName = "normal"
    """A higher class is served first, and displaces a lower one from a full queue."""
    weight: Annotated[float, Field(gt=0)] = 1.0
    """Its share of tokens among the tenants of its priority."""
    reserve: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of a pool, and of the queue, that it keeps whenever it has work."""
    slo: Objective = Objective()
    """What counts as on time."""
    late: Annotated[Literal["drop", "deliver"], AnyCase] | None = None
    """What becomes of a call that cannot be on time: `drop` with `slo.ttft`, else `deliver`."""
    max_wait: Positive = 50.0
    """The longest an attempt waits in the queue: under a load balancer's usual 60 s."""
    limits: TenantLimits = TenantLimits()
    """Its own limits, over all gateways. A call beyond one gets a 429."""
    retries: Retries = Retries()
    """How much work retries may add."""
    coalesce: Coalesce | Literal["off"] = Coalesce()
    """How retries join their call. With `off`, a call is cancelled when its client leaves."""
    allow_fallback: bool = False
    """Whether the pool's `fallback` may serve a call whose objective is at risk."""
    endpoints: dict[str, PriorityName] = Field(default={})
    """A lower priority for chosen paths."""

    @field_validator("coalesce", mode="before")
    @classmethod
    def _switch(cls, value: object) -> Coalesce | Literal["off"]:
        if not isinstance(value, str | bool):
            return Coalesce.model_validate(value)
        if str(value).lower() in ("off", "false", "no"):
            return "off"
        if str(value).lower() in ("on", "true", "yes"):
            return Coalesce()
        raise ValueError("should be `off`, or a mapping with `grace` and `replay`")

    @field_validator("endpoints")
    @classmethod
    def _known_paths(cls, endpoints: dict[str, PriorityName]) -> dict[str, PriorityName]:
        for path in endpoints.keys() - ENDPOINTS.keys():
            raise ValueError(f"`{path}` is not forwarded; these are: {', '.join(ENDPOINTS)}")
        return endpoints

    @property
    def coalescing(self) -> Coalesce | None:
        return None if isinstance(self.coalesce, str) else self.coalesce

    @property
    def drops_late(self) -> bool:
        return self.slo.ttft is not None and self.late != "deliver"


class Tenant(TenantSettings):
    keys: tuple[Annotated[Secret, AfterValidator(_stored)], ...] = ()
    """Its API keys, in clear or as the `sha256:` hash that `tidegate keygen` prints."""
