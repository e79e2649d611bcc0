"""The figures of one run. Every call counts: one that was refused, failed or timed out is lost.

Only a call that was still open when its closed loop was stopped has no fate, and is counted apart.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lab.drill.closed_loops import LoopScore, score_loops
from lab.drill.run import Observations
from lab.drill.watch import Sample
from lab.load.record import Record
from lab.report.spread import Spread, spread
from lab.scenario.plan import Plan
from lab.scenario.schema import Objective, Scenario

SIZES = {"under 1k": 1000, "1k-4k": 4000, "over 4k": math.inf}  # tokens in and out
_LAG_LIMIT = 0.05  # seconds at p99; more would show in the latencies that are reported
_SLIP_LIMIT = 0.01  # of the run
_BINS = 60


@dataclass(frozen=True)
class Tally:
    """The fate of some calls: all of them, or those of one phase, tenant or size."""

    calls: int
    delivered: int
    on_time: int
    late: int
    lost: int
    goodput: float  # calls on time, per second of load
    good_tokens_per_s: float  # their tokens, in and out
    tokens: int  # of the delivered calls
    median_latency: float | None  # of all the calls, a lost one taking for ever; None: never
    first_token: Spread  # these two are of the delivered streams
    per_token: Spread


@dataclass(frozen=True)
class Moment:
    """The calls that arrived in one slice of the run, per second, by what became of them."""

    at: float
    on_time: float
    late: float
    refused: float
    failed: float
    median_latency: float | None  # of those delivered


@dataclass(frozen=True)
class Score:
    arm: str
    seed: int
    total: Tally
    phases: dict[str, Tally]
    tenants: dict[str, Tally]
    sizes: dict[str, Tally]
    loops: dict[str, LoopScore]  # by tenant
    outcomes: dict[str, int]  # of calls, by their last attempt
    failed_attempts: dict[str, int]  # by reason
    attempts_per_call: float
    throughput: float  # calls delivered per second, up to the last of them
    refusal_latency: Spread
    executions_per_call: float | None
    wasted: float | None
    preemptions: float | None
    prefix_hit_rate: float | None
    left_over: dict[str, float] | None  # gauges that did not return to zero
    front_cpu: float
    generator_lag: Spread
    warnings: list[str]
    timeline: list[Moment]
    samples: list[Sample]
    events: list[tuple[float, str]]


def on_time(record: Record, slo: Objective | None) -> bool:
    """Delivered within the objective. Without one, within the first attempt's timeout."""
    if not record.delivered:
        return False
    ttft, tpot = (slo.ttft, slo.tpot) if slo else (None, None)
    if record.first_token is not None:
        started = record.first_token <= (ttft or record.call.timeout)
        return started and (record.per_token or 0) <= (tpot or math.inf)
    # An unstreamed call shows only its total time, so it needs both parts of an objective.
    allowed = ttft + tpot * record.later_tokens if ttft and tpot else record.call.timeout
    return record.latency <= allowed


def wasted(records: Sequence[Record], counters: dict[str, float]) -> float | None:
    """The share of the tokens that the engines computed beyond one execution per delivered call."""
    cached = counters.get("prompt_tokens_cached_total", 0)
    prompts = counters.get(
        "prompt_tokens_computed_total", counters.get("prompt_tokens_total", 0) - cached
    )
    outputs = counters.get("generation_tokens_total")  # llama.cpp has none under this name
    if prompts <= 0 or outputs is None or any(record.outcome == "unfinished" for record in records):
        return None
    delivered = [record for record in records if record.delivered]
    hits = [(r.usage and r.usage.cached_tokens, r.call.context) for r in delivered]
    # A cache hit on a prefix that is shared on purpose was no work. Any other hit is on what an
    # aborted execution of the same call computed, and makes that work useful after all.
    if any(found is not None for found, _ in hits):
        cached = sum(min(found or 0, shared) for found, shared in hits)
    cached = min(cached, sum(shared for _, shared in hits))
    return max(0, 1 - (sum(record.tokens for record in delivered) - cached) / (prompts + outputs))


class _Scorer:
    def __init__(self, scenario: Scenario, plan: Plan, records: list[Record]) -> None:
        self._tenants, self._records = scenario.tenants, records
        ends = [record.ended for record in records if record.delivered]
        self.makespan = max(plan.duration, *ends, 1e-3)
        self.span = plan.duration or self.makespan  # calls sent at once have no period of load

    def _on_time(self, record: Record) -> bool:
        return on_time(record, self._tenants[record.call.group].slo)

    def tally(self, records: list[Record], span: float | None = None) -> Tally:
        span = span or self.span
        delivered = [record for record in records if record.delivered]
        good = list(filter(self._on_time, delivered))
        median = spread(r.latency if r.delivered else math.inf for r in records).p50
        return Tally(
            calls=len(records),
            delivered=len(delivered),
            on_time=len(good),
            late=len(delivered) - len(good),
            lost=len(records) - len(delivered),
            goodput=len(good) / span,
            good_tokens_per_s=sum(record.tokens for record in good) / span,
            tokens=sum(record.tokens for record in delivered),
            median_latency=None if median == math.inf else median,
            first_token=spread(record.first_token for record in delivered),
            per_token=spread(record.per_token for record in delivered),
        )

    def split(self, spans: dict[str, float], key: Callable[[Record], str]) -> dict[str, Tally]:
        groups: dict[str, list[Record]] = {name: [] for name in spans}
        for record in self._records:
            groups[key(record)].append(record)
        return {name: self.tally(group, spans[name]) for name, group in groups.items() if group}

    def timeline(self, duration: float) -> list[Moment]:
        width = (duration or 1) / max(1, min(_BINS, len(self._records) // 10))
        slices = [list[Record]() for _ in range(round(duration / width) or 1)]
        for record in self._records:
            slices[min(int(record.call.at / width), len(slices) - 1)].append(record)
        moments = []
        for index, records in enumerate(slices):
            good = sum(map(self._on_time, records))
            latencies = [record.latency for record in records if record.delivered]
            refused = sum(record.outcome == "refused" for record in records)
            counts = good, len(latencies) - good, refused, len(records) - len(latencies) - refused
            on, late, shed, failed = (count / width for count in counts)
            moments.append(Moment(index * width, on, late, shed, failed, spread(latencies).p50))
        return moments


def _size(record: Record) -> str:
    return next(name for name, limit in SIZES.items() if record.call.size < limit)


def _warnings(scenario: Scenario, seen: Observations, lag: Spread, length: float) -> Iterator[str]:
    """What makes the figures less than they seem."""
    yield from (f"{server} was not answering at the end: see its log" for server in seen.dead)
    yield from seen.missed
    if seen.busy_before:
        yield "the engines had other work when the run began"
    if lag.p99 and lag.p99 > _LAG_LIMIT * scenario.time_scale:
        yield f"the load generator fell behind, by {lag.p99 * 1000:.0f} ms at p99"
    slip = seen.counters.get("schedule_slip_seconds_total", 0) * scenario.speedup
    if (share := slip / scenario.fleet.replicas / length) > _SLIP_LIMIT:
        yield f"the timing model ran {share:.0%} slow for lack of CPU; a lower 'speedup' may help"
    for event in scenario.events:
        at = next((at for at, what in seen.events if event.streams and what == event.do), 0)
        if early := sum(record.ended < at for record in seen.records):
            yield f"{early} of the calls had ended before the '{event.do}'"


def score(name: str, seed: int, scenario: Scenario, plan: Plan, seen: Observations) -> Score:
    records = [record for record in seen.records if record.outcome != "unfinished"]
    counters, made = seen.counters, len(seen.records) or 1
    warm = {key: value - seen.warm_up_counters.get(key, 0) for key, value in counters.items()}
    scorer = _Scorer(scenario, plan, records)
    total = scorer.tally(records)
    phases: dict[str, float] = defaultdict(float)
    for phase, start, end in plan.phases:
        phases[phase] += end - start
    failures = [failure for record in records for failure in record.failures]
    executions = counters.get("executions_total")
    queries = warm.get("prefix_cache_queries_total")
    # Calls sent at once cannot all leave at once; only calls with a time of their own can be late.
    lag = spread(r.lag for r in records if phases[r.call.phase] and r.call.user is None)
    return Score(
        arm=name,
        seed=seed,
        total=total,
        phases=scorer.split(phases, lambda record: record.call.phase),
        tenants=scorer.split(dict.fromkeys(scenario.tenants, 0), lambda record: record.call.group),
        sizes=scorer.split(dict.fromkeys(SIZES, 0), _size),
        loops=score_loops(scenario, plan, seen.records),
        outcomes=dict(Counter(record.outcome for record in records)),
        failed_attempts=dict(Counter(failure.reason for failure in failures).most_common()),
        attempts_per_call=sum(record.attempts for record in records) / (len(records) or 1),
        throughput=total.delivered / scorer.makespan,
        refusal_latency=spread(f.took for f in failures if f.outcome == "refused"),
        executions_per_call=None if executions is None else executions / made,
        wasted=wasted(seen.records, counters),
        preemptions=counters.get("num_preemptions_total"),
        prefix_hit_rate=warm.get("prefix_cache_hits_total", 0) / queries if queries else None,
        left_over=seen.left_over,
        front_cpu=seen.front_cpu,
        generator_lag=lag,
        warnings=list(_warnings(scenario, seen, lag, scorer.makespan)),
        timeline=scorer.timeline(plan.duration),
        samples=seen.samples,
        events=seen.events,
    )
