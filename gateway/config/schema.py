"""The policy file. The docstrings become the policy reference and the JSON Schema."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, FilePath, SecretStr, model_validator
from yarl import URL

from gateway.config.addresses import Listen, ReplicaUrl, is_loopback, split_listen
from gateway.config.document import MisplacedError, Section
from gateway.config.tenants import AnyCase, Count, Positive, Secret, Tenant, TenantSettings
from gateway.config.units import Duration, Size

ANONYMOUS = "anonymous"
UNNAMED = "default"  # the pool of a gateway that has no policy file
MiB = 2**20
DEFAULT_MEMORY = 640 * MiB
MEMORY_FACTOR = 3  # of the process's memory to its budget: copies in passing, and fragmentation


def _printable(name: str) -> str:
    if not name or not name.isprintable():
        raise ValueError("a name should be printable text")
    return name


Name = Annotated[str, AfterValidator(_printable)]
Origin = Annotated[str, AfterValidator(lambda text: text.rstrip("/").lower())]  # as browsers say it


class Tls(Section):
    cert: FilePath
    """The certificate chain, as a PEM file."""
    key: FilePath
    """Its private key, as a PEM file."""


class Admin(Section):
    listen: Listen = "127.0.0.1:8081"
    """Where `/metrics`, `/status`, the dashboard and draining are served."""
    token: Secret | None = None
    """The bearer token that it asks for. Required off loopback."""
    tls: Tls | None = None
    """Serve HTTPS."""


class Sentinel(Section):
    service: str
    """The name of the master that the sentinels watch."""
    addresses: Annotated[tuple[Listen, ...], Field(min_length=1)]
    """The sentinels, each as HOST:PORT."""
    password: SecretStr | None = None
    """The sentinels' own password."""


class Redis(Section):
    url: SecretStr
    """`redis://[[USER]:PASSWORD@]HOST:PORT[/DB]`, or `rediss://` for TLS."""
    ca: FilePath | None = None
    """A private certificate authority to trust, as a PEM file."""
    sentinel: Sentinel | None = None
    """Ask these for the master. `url` then gives only the scheme, credentials and database."""
    timeout: Positive = 0.2
    """The longest that a call waits for Redis, before its gateway carries on alone."""

    @model_validator(mode="after")
    def _scheme(self) -> Self:
        if not re.match("rediss?://", self.url.get_secret_value()):
            raise MisplacedError(("url",), "should start with redis:// or rediss://")
        try:
            url = URL(self.url.get_secret_value())
        except ValueError:  # whose text may quote the password
            url = URL()
        if not url.host or url.fragment or not re.fullmatch(r"/?\d*", url.path):
            problem = "should be redis://:PASSWORD@HOST:PORT/DB, with the password percent-encoded"
            raise MisplacedError(("url",), problem)
        return self


class Queue(Section):
    max_requests: Annotated[int, Field(ge=0)] = 1000
    """Waiting calls, over all pools and all gateways. Running ones do not count."""
    max_bytes: Size = 256 * MiB
    """Their bodies."""


class Limits(Section):
    memory: Size | None = None
    """All bodies and replies, from a request's first byte to its reply's last. The largest holder
    in the lowest class gives way. Unset: 640MiB, or a third of the memory that the process may use
    if that is less, plus whatever the other sizes here and `queue.max_bytes` were raised by."""
    body: Size = 32 * MiB
    """One request body, after decompression."""
    uploads: Size = 512 * MiB
    """All request bodies that are still arriving."""
    reply: Size = 128 * MiB
    """One unstreamed reply, or one event of a stream."""
    replay_call: Size = 16 * MiB
    """Output kept for one call's retries. A retry of a longer stream is a new execution."""
    replay_total: Size = 256 * MiB
    """Output kept for all calls' retries. The tenant that holds the most gives way first."""


class Timeouts(Section):
    upload: Positive = 120.0
    """For a client to send its request body."""
    write: Positive = 60.0
    """For a client that has stopped reading to take more output."""
    connect: Positive = 5.0
    """For a connection to a replica."""
    stall: Positive = 30.0
    """For a replica that has calls to show progress, before they are moved elsewhere."""
    idle: Positive = 600.0
    """For the next bytes of a stream, the first included, even while its replica makes progress.
    Also for an engine with no token counter to show any progress, while it has unstreamed calls."""
    call: Positive | None = None
    """For a whole execution. Unset, a call may take any time, within `stall` and `idle`."""
    notice: Duration = 2.0
    """After SIGTERM, for a load balancer to see `/ready` fail. One of a fleet serves meanwhile."""
    shutdown: Duration = 120.0
    """After SIGTERM, for accepted calls to finish before they are ended with an error."""


class HealthChecks(Section):
    interval: Positive = 1.0
    """Between probes."""
    timeout: Positive = 3.0
    """For a probe or a scrape to be answered."""
    failures: Count = 3
    """Failed calls, or failed probes, in a row before a replica leaves the pool."""


class Canary(Section):
    prompt: str = "List the first five prime numbers."
    """Sent to each replica as a greedy chat completion."""
    max_tokens: Count = 16
    """Keep it short: greedy outputs drift apart with batch size as they grow."""
    interval: Positive = 60.0
    """Between rounds. A replica is also asked when it joins."""


class Pool(Section):
    replicas: Annotated[tuple[ReplicaUrl, ...], Field(min_length=1)]
    """The engines' URLs. With `dns+` before one, each address of its host is a replica."""
    api_key: Secret | None = None
    """Sent to the replicas with every call, probe and scrape."""
    ca: FilePath | None = None
    """A private certificate authority to trust for `https` replicas, as a PEM file."""
    max_concurrency: Count | None = None
    """A cap on calls per replica, over all gateways, on top of the limit that the gateway finds."""
    continue_streams: bool = True
    """Finish a broken stream on another replica, where that is safe."""
    fallback: str | None = None
    """Another pool, for tenants that allow it."""
    health: HealthChecks = HealthChecks()
    """How replicas are probed."""
    canary: Canary | None = None
    """Flag a replica whose greedy output repeatedly differs from the others'. `{}` turns it on."""
    cost_per_hour: Annotated[float, Field(ge=0)] | None = None
    """What one replica costs, for the cost per delivered token."""


class Cors(Section):
    origins: tuple[Origin, ...] = ()
    """Origins whose pages may call the gateway, or `"*"` for any."""


class Tracing(Section):
    endpoint: Annotated[str, Field(pattern="^https?://")]
    """An OTLP/HTTP collector, such as `http://127.0.0.1:4318`."""
    sample: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of attempts without a `traceparent` that is traced. A caller's choice is kept."""
    service: str | None = None
    """The spans' `service.name`. Unset, it is `OTEL_SERVICE_NAME`, or else `tidegate`."""


class Policy(Section):
    listen: Listen = "127.0.0.1:8080"
    """Where clients connect."""
    tls: Tls | None = None
    """Serve HTTPS."""
    mode: Annotated[Literal["enforce", "observe"], AnyCase] = "enforce"
    """`observe` forwards everything at once, and counts what would have been done."""
    anonymous: bool = False
    """Allow a policy with no tenants to listen off loopback."""
    access_log: bool = True
    """Write one JSON line per attempt to standard output."""
    tracing: Tracing | None = None
    """Export a span for each attempt. Needs the `otel` extra."""
    cors: Cors = Cors()
    """Calls from web pages."""
    admin: Admin = Admin()
    """The listener for operators."""
    redis: Redis | None = None
    """Where gateways share their state. Unset, it lives in this process."""
    queue: Queue = Queue()
    """The bound on waiting work."""
    limits: Limits = Limits()
    """Bounds on memory, per gateway process."""
    timeouts: Timeouts = Timeouts()
    """How long the gateway waits."""
    pools: Annotated[dict[Name, Pool], Field(min_length=1)]
    """By the model name that clients ask for. A lone pool takes any name."""
    defaults: TenantSettings = TenantSettings()
    """Any tenant setting, for all tenants."""
    tenants: dict[Name, Tenant] = Field(default={})
    """By name. With none, all callers are one tenant and their credentials reach the replica."""

    @cached_property
    def effective(self) -> dict[str, Tenant]:
        """Each tenant's settings, with `defaults` filled in."""
        base = _overlay(Tenant(), self.defaults)
        return {n: _overlay(base, t) for n, t in self.tenants.items()} or {ANONYMOUS: base}

    @cached_property
    def tenant_by_key(self) -> dict[str, str]:
        """Tenants' names, by the hashes of their keys."""
        return {k.get_secret_value(): name for name, t in self.tenants.items() for k in t.keys}

    def memory_limit(self, cap: int) -> int:
        """`limits.memory`, for a process that may use `cap` bytes."""
        if self.limits.memory:
            return self.limits.memory
        sizes = [(size, getattr(Limits(), name)) for name, size in self.limits if size]
        sizes.append((self.queue.max_bytes, Queue().max_bytes))
        raised: int = sum(max(size - default, 0) for size, default in sizes)
        return min(DEFAULT_MEMORY, cap // MEMORY_FACTOR) + raised

    @model_validator(mode="after")
    def _listeners_are_guarded(self) -> Self:
        if not (self.tenants or self.anonymous or is_loopback(split_listen(self.listen)[0])):
            problem = "anyone could call this address: add `tenants`, or say `anonymous: true`"
            raise MisplacedError(("listen",), problem)
        if not (self.admin.token or is_loopback(split_listen(self.admin.listen)[0])):
            raise MisplacedError(("admin", "listen"), "needs `admin.token` off loopback")
        return self

    @model_validator(mode="after")
    def _pools_agree(self) -> Self:
        for name, pool in self.pools.items():
            others = [other for other in self.pools if other != name]
            if pool.fallback is not None and pool.fallback not in others:
                problem = f"should name another pool ({', '.join(others) or 'there is none'})"
                raise MisplacedError(("pools", name, "fallback"), problem)
            if len(set(pool.replicas)) < len(pool.replicas):
                raise MisplacedError(("pools", name, "replicas"), "lists a replica twice")
        return self

    @model_validator(mode="after")
    def _tenants_agree(self) -> Self:
        for name, tenant in self.tenants.items():
            if not tenant.keys:
                raise MisplacedError(("tenants", name), "needs `keys`, or nobody can call as it")
            for key in tenant.keys:
                if (owner := self.tenant_by_key[key.get_secret_value()]) != name:
                    raise MisplacedError(("tenants", name, "keys"), f"shares a key with `{owner}`")
        if sum(tenant.reserve for tenant in self.effective.values()) >= 1:
            raise MisplacedError(("tenants",), "the reserves should add up to less than 1")
        return self


def _overlay[S: BaseModel](base: S, over: BaseModel) -> S:
    """`base`, with whatever was written in `over`, section by section."""
    update: dict[str, Any] = {}
    for name in over.model_fields_set:
        old, new = getattr(base, name), getattr(over, name)
        nested = isinstance(old, BaseModel) and isinstance(new, BaseModel)
        update[name] = _overlay(old, new) if nested else new
    return base.model_copy(update=update)
