"""The figures of closed-loop tenants, whose load follows from how well they are served."""

from collections import Counter
from dataclasses import dataclass

from lab.load.record import Record
from lab.scenario.plan import Plan
from lab.scenario.schema import Scenario


@dataclass(frozen=True)
class LoopScore:
    calls_per_minute: float  # delivered between the warm-up and the end of the last phase
    fewest_calls: int  # of those, by the user who got least
    longest_wait: float  # for a first token, or else until the call was lost or hung up
    # These two are over all phases, and count what had come of the streams still open at the end.
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    lost: int
    unfinished: int


def score_loops(scenario: Scenario, plan: Plan, records: list[Record]) -> dict[str, LoopScore]:
    scores = {}
    for name, tenant in scenario.tenants.items():
        own = [record for record in records if record.call.group == name]
        if tenant.users and own:
            scores[name] = _score(own, tenant.users, scenario.warm_up, plan.duration)
    return scores


def _score(records: list[Record], users: int, warm_up: float, end: float) -> LoopScore:
    whole = [record for record in records if record.delivered and record.ended <= end]
    partial = [record for record in records if record.streamed_by_end]
    by_user = Counter(record.call.user for record in whole if record.ended > warm_up)
    outputs = sum(r.output_tokens for r in whole) + sum(r.streamed_by_end for r in partial)
    outcomes = Counter(record.outcome for record in records)
    return LoopScore(
        calls_per_minute=by_user.total() / (end - warm_up) * 60,
        fewest_calls=min(by_user[user] for user in range(users)),
        longest_wait=max(record.first_token or record.latency for record in records),
        prompt_tokens_per_s=sum(record.prompt_tokens for record in whole + partial) / end,
        output_tokens_per_s=outputs / end,
        lost=len(records) - outcomes["delivered"] - outcomes["unfinished"],
        unfinished=outcomes["unfinished"],
    )
