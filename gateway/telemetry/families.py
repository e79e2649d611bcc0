"""Every metric, in one table. `/metrics`, `/status` and the metrics page come from it."""

from dataclasses import dataclass
from typing import Literal

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
PER_TOKEN = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1)


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    help: str
    buckets: tuple[float, ...] = ()
    additive: bool = True
    """Whether workers' values add up. If not, each worker sees much the same thing."""


FAMILIES: dict[str, Family] = {}


def _add(family: Family) -> Family:
    FAMILIES[family.name] = family
    return family


def _counter(name: str, labels: str, text: str, *, additive: bool = True) -> Family:
    return _add(
        Family(f"tidegate_{name}_total", "counter", tuple(labels.split()), text, (), additive)
    )


def _gauge(name: str, labels: str, text: str, *, additive: bool = True) -> Family:
    return _add(Family(f"tidegate_{name}", "gauge", tuple(labels.split()), text, (), additive))


def _view(name: str, labels: str, text: str) -> Family:
    return _gauge(name, labels, text, additive=False)


def _histogram(name: str, text: str, buckets: tuple[float, ...] = SECONDS) -> Family:
    return _add(Family(f"tidegate_{name}_seconds", "histogram", ("tenant", "pool"), text, buckets))


ATTEMPTS = _counter(
    "attempts",
    "tenant outcome",
    "HTTP requests, by outcome: delivered, refused, failed, abandoned, or replica_error.",
)
CALLS = _counter("calls", "tenant pool", "Calls accepted. A retry that joins its call is not one.")
EXECUTIONS = _counter(
    "executions",
    "pool replica outcome",
    "Runs on a replica, by outcome: done, neutral, busy, failed or unreachable.",
)
REFUSALS = _counter("refusals", "tenant reason", "Attempts that the gateway refused or failed.")
JOINED = _counter("joined", "tenant how", "Attempts that joined a call: by key, orphan or replay.")
DELIVERED = _counter(
    "delivered", "tenant pool objective", "Calls delivered, with their objective met or missed."
)
TOKENS = _counter("delivered_tokens", "tenant pool kind", "Their prompt and output tokens.")
ESTIMATED = _counter(
    "estimated_calls", "tenant pool", "Delivered calls whose engine gave no count of their tokens."
)
UNCOLLECTED = _counter("uncollected", "tenant pool", "Calls that ran and that nobody collected.")
WASTED = _counter("wasted_tokens", "tenant pool", "Their tokens, as far as the gateway saw them.")
FAILOVERS = _counter("failovers", "pool kind", "The gateway's own retries: restarted or continued.")
FALLBACKS = _counter("fallbacks", "tenant pool", "Calls that this pool passed to its fallback.")
UNATTAINABLE = _counter(
    "unattainable", "tenant objective", "Calls whose ttft or tpot an idle replica would miss too."
)
OBSERVED = _counter(
    "observed",
    "tenant action",
    "In observe mode, what would have been done: wait, join or a reason.",
)
RELOADS = _counter("reloads", "result", "Reloads of the policy: ok or failed.", additive=False)
REDIS_COMMANDS = _counter("redis_commands", "", "Commands sent to Redis.")
LOG_DROPPED = _counter(
    "log_lines_dropped",
    "",
    "Log lines lost to a blocked or closed standard output or error.",
)

QUEUE_WAIT = _histogram("queue_wait", "From a call's arrival to its first execution.")
FIRST_TOKEN = _histogram("first_token", "From a delivered call's arrival to its first token.")
TIME_PER_TOKEN = _histogram("time_per_token", "A delivered call's mean per later token.", PER_TOKEN)

QUEUED = _gauge("queued", "pool priority", "Calls that are waiting, orphans included.")
QUEUED_BYTES = _gauge("queued_bytes", "", "Their bodies.")
RUNNING = _gauge("running", "pool replica", "Calls that this gateway has on a replica.")
ORPHANS = _gauge("orphans", "", "Waiting or running calls that no attempt is listening to.")
OPEN_ATTEMPTS = _gauge("open_attempts", "", "HTTP requests that have not been answered in full.")
CONNECTIONS = _gauge("connections", "", "Clients' connections, idle ones included.")
MEMORY_BYTES = _gauge(
    "memory_bytes", "", "Bodies and replies, as they count against limits.memory."
)
UPLOAD_BYTES = _gauge("upload_bytes", "", "Request bodies that are arriving, by declared length.")
REPLAY_BYTES = _gauge("replay_bytes", "", "Output that is kept for retries.")

OBJECTIVE = _view("objective_seconds", "tenant objective", "A tenant's slo.ttft or slo.tpot.")
PRESSURE = _view("pressure", "pool", "The highest of a pool's signals. At 1 it is full.")
SIGNALS = _view("pressure_signal", "pool signal", "Each of kv, prefill, latency, queue and errors.")
DESIRED = _view("desired_replicas", "pool", "Enough for the served and the refused demand.")
COST_RATE = _view("cost_per_hour", "pool", "Of a pool's replicas, if it has cost_per_hour.")
COST = _counter("cost", "pool", "What they have cost since start-up.", additive=False)
REPLICA = _view(
    "replica_info", "pool replica engine state", "1, with its state: up, failing, down or draining."
)
KV_USAGE = _view("replica_kv_usage", "pool replica", "As the engine reports it, from 0 to 1.")
ENGINE_WAITING = _view("replica_waiting", "pool replica", "Requests waiting inside the engine.")
ENGINE_RUNNING = _view("replica_running", "pool replica", "Requests running, from any source.")
PACE = _view("replica_seconds_per_token", "pool replica", "Its time per token, lately.")
SAMPLE_AGE = _view("replica_sample_age_seconds", "pool replica", "Since its last good scrape.")
CANARY = _view(
    "replica_canary_mismatch", "pool replica", "1 if its output differs from its pool's."
)
PREEMPTIONS = _counter("replica_preemptions", "pool replica", "The engine's count.", additive=False)
PREFIX_QUERIES = _counter(
    "replica_prefix_queries", "pool replica", "Tokens looked up in its cache.", additive=False
)
PREFIX_HITS = _counter("replica_prefix_hits", "pool replica", "Tokens found there.", additive=False)
POLICY_STALE = _view(
    "policy_stale", "", "1 while the last edit of the policy file is not in force."
)
DEGRADED = _view("state_degraded", "", "1 while Redis is configured and cannot be used.")
GATEWAYS = _view("gateways", "", "Gateway processes that share state, this one included.")
LOOP_LAG = _view("event_loop_lag_seconds", "", "The worst delay of a timer in the last seconds.")
