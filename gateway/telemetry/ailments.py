"""What can be wrong, and what to do about it. The runbook is generated from this table."""

from enum import Enum
from typing import Literal, NamedTuple


class Entry(NamedTuple):
    severity: Literal["critical", "warning"]
    title: str
    signs: str
    advice: str


class Ailment(Enum):
    """In the order in which findings are shown."""

    REPLICA_DOWN = Entry(
        "critical",
        "A replica is out of its pool",
        "A replica that is not drained refuses connections, says that it is not ready, or has "
        "failed several calls or probes in a row.",
        "Read that engine's log and restart it: it rejoins by itself. If it is gone for good, "
        "remove it from the policy. Before planned work, use `tidegate drain`.",
    )
    STARVED_SCHEDULER = Entry(
        "critical",
        "A starved scheduler",
        "Calls are waiting, yet tokens delivered and batch size per replica have both halved, and "
        "KV use is under 80%.",
        "The engines have room that they are not given or do not use. Look for a lowered "
        "`max_concurrency` or `slo.tpot`, a lowered batch limit in the engine, or a starved CPU "
        "on the engine's host or the gateway's (`tidegate_event_loop_lag_seconds`).",
    )
    OVERLOAD = Entry(
        "critical",
        "Overload",
        "A queue has stood for 10 s, and time to first token has risen by half, or attempts are "
        "being refused, or calls above low priority wait a second on average.",
        "Add replicas, up to the desired number. Until then, lower the `priority` or set "
        "`limits` of the tenant whose traffic grew. A longer queue would only add waiting.",
    )
    REFUSALS = Entry(
        "critical",
        "The fleet is refusing attempts",
        "At least 5% of attempts are refused for want of capacity. Tenants' own limits and bad "
        "requests do not count.",
        "See which tenants are refused. Low priorities giving way in a peak is the policy at "
        "work; otherwise add replicas, or give the pool a `fallback`.",
    )
    KV_PRESSURE = Entry(
        "warning",
        "KV pressure or preemption",
        "With a flat queue, latency has risen by half while KV use is over 80% or the engines "
        "preempt; or they preempt once in every ten calls.",
        "Contexts have outgrown the KV cache. Look for longer prompts or outputs, and for traffic "
        "that bypasses the gateway. Give the engines more KV memory, or long contexts a pool of "
        "their own.",
    )
    SLOWDOWN = Entry(
        "warning",
        "The engines have slowed down",
        "Time per token has doubled, with KV to spare and no more tokens generated or delivered "
        "than before.",
        "Compare the replicas' time per token, and drain one that stands out. Look for a "
        "throttled or shared GPU, a new engine version, or traffic that bypasses the gateway.",
    )
    PREFIX_HITS_DROPPED = Entry(
        "warning",
        "The prefix hit rate has dropped",
        "It was at least 20%, and has halved.",
        "Prompts or routing changed. Look for a new template with something variable, such as a "
        "time, near its start. After replicas have joined or restarted, it recovers by itself.",
    )
    UNATTAINABLE = Entry(
        "warning",
        "An objective that an idle replica misses",
        "For at least half of a tenant's calls, even an idle replica is slower than its `slo`.",
        "More replicas will not help, so the gateway refuses nothing for this objective. Relax "
        "the `slo`, shorten the prompts, or use a faster model or device.",
    )
    TENANT_OBJECTIVE = Entry(
        "warning",
        "A tenant is missing its objective",
        "Under 90% of the calls of a tenant with an `slo` are on time, however good the total "
        "looks. Attempts that the fleet refused or failed count as misses.",
        "If the others are on time, raise its `priority` or `weight`, give it a `reserve`, or see "
        "whether its prompts are longer than theirs. If all are late, treat it as overload.",
    )
    CANARY_MISMATCH = Entry(
        "critical",
        "A replica answers differently",
        "Its greedy answer to the pool's `canary` has differed from the others' three times in a "
        "row.",
        "It is still serving. Drain it with `tidegate drain`, then compare its weights, "
        "quantisation, chat template and engine version with the others'.",
    )
    STALE_METRICS = Entry(
        "warning",
        "A replica's metrics are stale",
        "A replica is up, but its `/metrics` has not answered for 10 s, plus 0.3 s for each "
        "replica in the fleet.",
        "The gateway now judges it by its replies alone, which is less exact. Fetch its "
        "`/metrics` from the gateway's host, with the pool's `api_key`.",
    )
    REDIS_DEGRADED = Entry(
        "warning",
        "Redis cannot be used",
        "Redis is configured, and is down, frozen or refusing this gateway.",
        "Calls are still served: each gateway keeps to its share of the limits, and a retry may "
        "run twice. Restore Redis; the gateways reconnect by themselves.",
    )
    POLICY_NOT_IN_FORCE = Entry(
        "warning",
        "The last policy edit is not in force",
        "The file is not valid, or changes something that needs a restart.",
        "The last good policy still applies. Run `tidegate check` on the file. If it is not "
        "valid, mend it before a restart meets the same error. If it is, restart.",
    )
