"""The tables of a drill. A row is an arm, or one phase, tenant or size of call in an arm."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from lab.drill.closed_loops import LoopScore
from lab.drill.score import Score, Tally
from lab.report.tables import Column, Table, ms, tabulate


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _growth(run: Score) -> float | None:
    middle, last = run.samples[len(run.samples) // 2].front_rss, run.samples[-1].front_rss
    return (last - middle) / 2**20 if middle and last else None


def _left_over(run: Score) -> int | None:
    return None if run.left_over is None else len(run.left_over)


def _count(heading: str, counts: Callable[[Score], dict[str, int]], key: str) -> Column[Score]:
    return Column(heading, lambda run: counts(run).get(key, 0))


_DELIVERY: list[Column[Score]] = [
    Column("calls", lambda run: run.total.calls),
    Column("on time", lambda run: run.total.on_time),
    Column("late", lambda run: run.total.late),
    Column("lost", lambda run: run.total.lost),
    Column("goodput /s", lambda run: run.total.goodput, ".1f"),
    Column("good tokens/s", lambda run: run.total.good_tokens_per_s),
    Column("delivered /s", lambda run: run.throughput, ".1f"),
    Column("wasted", lambda run: run.wasted, ".1%"),
]
_LATENCY: list[Column[Score]] = [
    Column("served on time", lambda run: _share(run.total.on_time, run.total.delivered), ".1%"),
    Column("call p50", lambda run: ms(run.total.median_latency), missing="never"),
    Column("first token p50", lambda run: ms(run.total.first_token.p50)),
    Column("first token p95", lambda run: ms(run.total.first_token.p95)),
    Column("first token p99", lambda run: ms(run.total.first_token.p99)),
    Column("per token p50", lambda run: ms(run.total.per_token.p50), ".1f"),
    Column("per token p99", lambda run: ms(run.total.per_token.p99), ".1f"),
    Column("refusal p50", lambda run: ms(run.refusal_latency.p50)),
    Column("refusal p99", lambda run: ms(run.refusal_latency.p99)),
]
_WORK: list[Column[Score]] = [
    Column("attempts /call", lambda run: run.attempts_per_call, ".2f"),
    Column("executions /call", lambda run: run.executions_per_call, ".2f"),
    Column("preemptions", lambda run: run.preemptions),
    Column("prefix hits", lambda run: run.prefix_hit_rate, ".1%"),
    Column("gauges not back at 0", _left_over),
    Column("proxy CPU s", lambda run: run.front_cpu or None, ".1f"),
    Column("proxy peak MiB", lambda run: max(s.front_rss for s in run.samples) / 2**20 or None),
    Column("MiB gained in second half", _growth, "+.1f"),
]
_LOSSES = {
    "refused": "refused",
    "timeout": "timed out",
    "error": "error",
    "cut": "cut silently",
    "wrong": "wrong text",
}
_PART: list[Column[Tally]] = [
    Column("calls", lambda part: part.calls),
    Column("delivered", lambda part: part.delivered / part.calls, ".1%"),
    Column("on time", lambda part: part.on_time / part.calls, ".1%"),
    Column("goodput /s", lambda part: part.goodput, ".1f"),
    Column("median s", lambda part: part.median_latency, ".2f", "never"),
    Column("tokens served", lambda part: part.tokens),
]
_LOOP: list[Column[LoopScore]] = [
    Column("calls a minute", lambda loop: loop.calls_per_minute, ".1f"),
    Column("fewest by one user", lambda loop: loop.fewest_calls),
    Column("longest wait s", lambda loop: loop.longest_wait),
    Column("prompt tokens/s", lambda loop: loop.prompt_tokens_per_s),
    Column("output tokens/s", lambda loop: loop.output_tokens_per_s),
    Column("lost", lambda loop: loop.lost),
    Column("unfinished", lambda loop: loop.unfinished),
]


def tables(arms: Mapping[str, Sequence[Score]]) -> Iterator[Table]:
    rows: dict[tuple[str, ...], Sequence[Score]] = {(arm,): runs for arm, runs in arms.items()}
    if loops := _split(arms, lambda run: run.loops):
        yield tabulate("Closed loops", ["arm", "tenant"], loops, _LOOP)
    yield tabulate("Delivery", ["arm"], rows, _DELIVERY)
    yield from _parts(arms, "tenant", lambda run: run.tenants)
    losses = [_count(text, lambda run: run.outcomes, key) for key, text in _LOSSES.items()]
    yield tabulate("Lost calls, by their last attempt", ["arm"], rows, losses)
    yield tabulate("Latency, in milliseconds", ["arm"], rows, _LATENCY)
    yield tabulate("Work", ["arm"], rows, _WORK)
    yield from _parts(arms, "phase", lambda run: run.phases)
    yield from _parts(arms, "size", lambda run: run.sizes)
    reasons: dict[tuple[str, ...], list[int]] = {
        (arm, reason): [run.failed_attempts.get(reason, 0) for run in runs]
        for arm, runs in arms.items()
        for reason in dict.fromkeys(reason for run in runs for reason in run.failed_attempts)
    }
    if reasons:
        yield tabulate("Failed attempts", ["arm", "reason"], reasons, [Column("attempts", float)])


def _parts(
    arms: Mapping[str, Sequence[Score]], kind: str, parts: Callable[[Score], dict[str, Tally]]
) -> Iterator[Table]:
    rows = _split(arms, parts)
    if len({name for _, name in rows}) > 1:
        yield tabulate(f"By {kind}", ["arm", kind], rows, _PART)


def _split[T](
    arms: Mapping[str, Sequence[Score]], parts: Callable[[Score], dict[str, T]]
) -> dict[tuple[str, ...], list[T]]:
    rows: dict[tuple[str, ...], list[T]] = {}
    for arm, runs in arms.items():
        for run in runs:
            for name, part in parts(run).items():
                rows.setdefault((arm, name), []).append(part)
    return rows
