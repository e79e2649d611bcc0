"""What happened in a stretch of time, to the whole gateway, to one pool or to one tenant.

Every field adds up over time, so any window is the sum of its steps. A level, such as the queue's
length, is therefore kept multiplied by the seconds for which it held.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gateway.policy.reasons import Reason
from gateway.telemetry import families as m
from gateway.telemetry.families import Family
from gateway.telemetry.samples import Labels, Samples

SHED = (
    *(Reason.QUEUE_FULL, Reason.DISPLACED, Reason.DEADLINE),
    *(Reason.MAX_WAIT, Reason.NO_REPLICA),
    *(Reason.UPLOADS_FULL, Reason.MEMORY_FULL, Reason.CONNECTIONS_FULL),
)
"""Refusals for which the fleet is to blame, not the request or the tenant's own limits."""

type Scope = tuple[str, str]
"""`pool` or `tenant`, and its name."""
ALL: Scope = ("all", "")


class Figures(NamedTuple):
    # Each worker has its own part of these.
    attempts: float = 0
    refused: float = 0
    shed: float = 0
    failed: float = 0
    joined: float = 0
    calls: float = 0
    met: float = 0
    missed: float = 0
    unattainable_ttft: float = 0
    unattainable_tpot: float = 0
    tokens: float = 0
    wasted: float = 0
    started: float = 0
    waits: float = 0
    first_tokens: float = 0
    paced: float = 0
    paces: float = 0
    high: float = 0
    normal: float = 0
    low: float = 0
    # Every worker sees the whole of these.
    seconds: float = 0
    replicas: float = 0
    engine_running: float = 0
    engine_waiting: float = 0
    kv: float = 0
    kv_reports: float = 0
    preemptions: float = 0
    prefix_queries: float = 0
    prefix_hits: float = 0
    cost: float = 0

    def with_worker(self, other: Figures) -> Figures:
        """The same stretch, with another worker's part added."""
        shared = _POSITION["seconds"]
        return Figures(*total((self, other))[:shared], *self[shared:])

    def mean(self, amount: float) -> float:
        """A count's rate per second, or a level's mean."""
        return ratio(amount, self.seconds) or 0.0

    @property
    def delivered(self) -> float:
        return self.met + self.missed

    @property
    def outcomes(self) -> float:
        """Deliveries, and the attempts that the fleet refused or failed."""
        return self.delivered + self.shed + self.failed

    @property
    def on_time(self) -> float | None:
        return ratio(self.met, self.outcomes)

    @property
    def queue(self) -> float:
        """Mean calls waiting, in the gateway or inside an engine."""
        return self.mean(self.high + self.normal + self.low + self.engine_waiting)

    @property
    def batch(self) -> float:
        """Mean calls running on a replica."""
        return ratio(self.engine_running, self.replicas) or 0.0

    @property
    def throughput(self) -> float:
        """Tokens delivered per replica and second."""
        return ratio(self.tokens, self.replicas) or 0.0

    @property
    def first_token(self) -> float | None:
        return ratio(self.first_tokens, self.delivered)

    @property
    def time_per_token(self) -> float | None:
        return ratio(self.paces, self.paced)

    @property
    def kv_usage(self) -> float | None:
        return ratio(self.kv, self.kv_reports)

    @property
    def prefix_hit_rate(self) -> float | None:
        return ratio(self.prefix_hits, self.prefix_queries)


_POSITION = {field: position for position, field in enumerate(Figures._fields)}


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def total(steps: Iterable[Figures]) -> Figures:
    return Figures(*map(sum, zip(*steps, strict=True)))


# The field that a metric feeds: by the value of its last label, or else under None.
_FIELDS: dict[Family, dict[str | None, tuple[str, ...]]] = {
    m.ATTEMPTS: {
        "refused": ("attempts", "refused"),
        "failed": ("attempts", "failed"),
        None: ("attempts",),
    },
    m.REFUSALS: dict.fromkeys(SHED, ("shed",)),
    m.JOINED: {None: ("joined",)},
    m.CALLS: {None: ("calls",)},
    m.DELIVERED: {"met": ("met",), "missed": ("missed",)},
    m.UNATTAINABLE: {"ttft": ("unattainable_ttft",), "tpot": ("unattainable_tpot",)},
    m.TOKENS: {None: ("tokens",)},
    m.WASTED: {None: ("wasted",)},
    m.QUEUE_WAIT: {"sum": ("waits",), None: ("started",)},
    m.FIRST_TOKEN: {"sum": ("first_tokens",)},
    m.TIME_PER_TOKEN: {"sum": ("paces",), None: ("paced",)},
    m.QUEUED: {"high": ("high",), "normal": ("normal",), "low": ("low",)},
    m.REPLICA: {"up": ("replicas",)},
    m.ENGINE_RUNNING: {None: ("engine_running",)},
    m.ENGINE_WAITING: {None: ("engine_waiting",)},
    m.KV_USAGE: {None: ("kv",)},
    m.PREEMPTIONS: {None: ("preemptions",)},
    m.PREFIX_QUERIES: {None: ("prefix_queries",)},
    m.PREFIX_HITS: {None: ("prefix_hits",)},
    m.COST: {None: ("cost",)},
}


def between(before: Samples, after: Samples, seconds: float) -> dict[Scope, Figures]:
    """From two readings of the metrics. A tenant to which nothing happened is left out."""
    sums: defaultdict[Scope, list[float]] = defaultdict(lambda: [0.0] * len(_POSITION))
    for family, fields in _FIELDS.items():
        scopes = [(name, at) for at, name in enumerate(family.labels) if name in ("pool", "tenant")]
        others = fields.get(None, ())
        for labels, amount in _amounts(family, before[family], after[family], seconds):
            for field in fields.get(labels[-1], others):
                position = _POSITION[field]
                sums[ALL][position] += amount
                for name, at in scopes:
                    sums[name, labels[at]][position] += amount
    for pool, _ in after[m.KV_USAGE]:
        for scope in (ALL, ("pool", pool)):
            sums[scope][_POSITION["kv_reports"]] += seconds
    for values in sums.values():
        values[_POSITION["seconds"]] = seconds
    return {scope: Figures._make(values) for scope, values in sums.items()}


def _amounts(
    family: Family, before: dict[Labels, float], after: dict[Labels, float], seconds: float
) -> Iterator[tuple[Labels, float]]:
    if family.kind == "gauge":
        yield from ((labels, level * seconds) for labels, level in after.items())
    elif before != after:
        for labels, count in after.items():
            # An engine's counter did not start with ours, and falls when the engine restarts.
            if (rise := count - before.get(labels, 0 if family.additive else count)) > 0:
                yield labels, rise
