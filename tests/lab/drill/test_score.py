from dataclasses import replace

import pytest

from lab.drill.closed_loops import LoopScore, score_loops
from lab.drill.plots import figures
from lab.drill.results import Results
from lab.drill.run import Observations
from lab.drill.score import on_time, score, wasted
from lab.drill.tables import tables
from lab.drill.watch import Sample
from lab.load.record import Failure, Record
from lab.load.replies import judge
from lab.report.page import page
from lab.scenario.call import Call, Passage
from lab.scenario.plan import Plan
from lab.scenario.schema import Objective, Scenario

CALL = Call("a", prompt=89, output=11, phase="p", group="app", timeout=4)
SLO = Objective(ttft=1, tpot=0.04)
SCENARIO = Scenario.model_validate({"phases": [{"name": "p", "trace": "unread"}]})


def delivered(latency, first_token=None, call=CALL, **more):
    return Record(call, 0, "delivered", first_token, latency, attempts=1, **more)


def scored(records, **counters):
    seen = Observations(records, [Sample(0, 0, 0, 0, 0)], counters, [], [], 0, [], {})
    return score("arm", 1, SCENARIO, Plan([], [("p", 0, 10)]), seen)


@pytest.mark.parametrize(
    ("record", "slo", "expected"),
    [
        (delivered(3.9), None, True),
        (delivered(4.1), None, False),
        (delivered(60, first_token=3.9), None, True),
        (delivered(1.29, first_token=0.9), SLO, True),
        (delivered(1.31, first_token=0.9), SLO, False),
        (delivered(1.2, first_token=1.1), SLO, False),
        (delivered(1.39), SLO, True),
        (delivered(1.41), SLO, False),
        (Record(CALL, 0, "refused"), SLO, False),
    ],
)
def test_on_time(record, slo, expected):
    assert on_time(record, slo) is expected


def test_failures_count_against_every_figure():
    refused = Record(
        CALL, 0, "refused", attempts=2, failures=[Failure("refused", "full", 0.01)] * 2
    )
    lost = [refused, Record(CALL, 0, "timeout", attempts=1), Record(CALL, 0, "cut", attempts=1)]
    counters = {"prompt_tokens_total": 700, "generation_tokens_total": 100, "executions_total": 10}
    run = scored([delivered(1), delivered(5), *lost], **counters)
    assert (run.total.on_time, run.total.late, run.total.lost) == (1, 1, 3)
    assert (run.total.goodput, run.total.good_tokens_per_s, run.total.tokens) == (0.1, 10, 200)
    assert (run.wasted, run.executions_per_call, run.attempts_per_call) == (0.75, 2, 1.2)
    assert run.total.median_latency is None
    assert (run.failed_attempts, run.refusal_latency.p50) == ({"full": 2}, 0.01)
    assert run.warnings == []


def test_unstreamed_calls_have_a_latency_to_show():
    [latency] = [t for t in tables({"a": [scored([delivered(1.5)])]}) if "Latency" in t.title]
    assert dict(zip(latency.header, *latency.rows, strict=True))["call p50"] == "1,500"


def test_only_a_prefix_shared_on_purpose_is_free():
    reply = b"""{"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 90,
        "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 80}}}"""
    usage = judge(reply, False, None).usage
    counters = {"prompt_tokens_total": 90, "generation_tokens_total": 10}
    assert wasted([delivered(1, usage=usage)], counters) == 0
    sharing = delivered(1, call=replace(CALL, history=(Passage("system", "", 80),)), usage=usage)
    assert wasted([sharing], counters) == 0.8


def test_vllm_counts_cache_hits_among_its_prompt_tokens_and_may_not_report_them_in_usage():
    counters = {
        "prompt_tokens_total": 178,
        "prompt_tokens_cached_total": 80,
        "generation_tokens_total": 22,
    }
    sharing = replace(CALL, prompt=9, history=(Passage("system", "", 80),))
    assert wasted([delivered(1, call=sharing)] * 2, counters) == 0


def test_choices_that_share_their_own_prompt_waste_nothing():
    counters = {
        "prompt_tokens_total": 8 * 89,
        "prompt_tokens_cached_total": 7 * 89,
        "generation_tokens_total": 8 * 11,
    }
    assert wasted([delivered(1, call=replace(CALL, n=8))], counters) == 0


def test_choices_are_decoded_side_by_side():
    assert delivered(1.4, first_token=1, call=replace(CALL, n=8)).per_token == pytest.approx(0.04)


def test_a_closed_loop_counts_its_window_its_starved_users_and_its_open_streams():
    scenario = Scenario.model_validate(
        {
            "warm_up": "4s",
            "tenants": {"app": {"users": 2, "sessions": {}}},
            "phases": [{"name": "p", "duration": "10s"}],
        }
    )
    first, second = replace(CALL, user=0), replace(CALL, user=1)
    records = [
        delivered(3, 1, first),  # in the warm-up
        delivered(2, 1, replace(first, at=3)),
        Record(replace(first, at=5), 0, "unfinished", 1, 5, streamed_by_end=8),
        Record(second, 0, "refused", latency=1),
        Record(replace(second, at=1), 0, "unfinished", latency=9),
    ]
    [loop] = score_loops(scenario, Plan([], [("p", 0, 10)]), records).values()
    assert loop == LoopScore(10, 0, 9, 3 * 89 / 10, (2 * 11 + 8) / 10, lost=1, unfinished=2)


def test_a_timing_model_that_lost_its_schedule_is_reported():
    [warning] = scored([delivered(1)], schedule_slip_seconds_total=4).warnings
    assert "ran 20% slow" in warning


def test_waste_is_unknown_unless_prompts_and_outputs_are_both_counted():
    llama_cpp = {"prompt_tokens_total": 89, "tokens_predicted_total": 500}
    assert wasted([delivered(1)], llama_cpp) is None


def test_a_generator_that_fell_behind_is_reported():
    [warning] = scored([replace(delivered(1), lag=0.3)]).warnings
    assert "fell behind, by 300 ms" in warning


def test_the_page_stands_alone_and_keeps_text_as_text():
    record = replace(delivered(1), failures=[Failure("refused", "<script>reason", 0)])
    results = Results("<b>", "<script>about", phases=[("p", 0, 10)], runs=[scored([record])])
    html = page(results.name, results.summary, [], tables(results.by_arm()), figures(results))
    assert "<script" not in html
    assert "&lt;script&gt;reason" in html
    assert html.count("src=") == html.count('src="data:image/png') == 1
