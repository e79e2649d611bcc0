from itertools import islice, pairwise, takewhile
from random import Random
from statistics import fmean, median

import pytest

from lab.errors import LabError
from lab.scenario.plan import Traffic
from lab.scenario.schema import Arm
from lab.scenario.variants import for_arm
from lab.traces import synthetic
from lab.traces.sessions import read_sessions
from tests.lab.scenario.test_catalog import shipped
from tests.lab.scenario.test_plan import messages, prompt_text, shared

TRACE = """\
session,input_tokens,reused_tokens,output_tokens,think_seconds
a,2000,0,100,0
a,2500,1984,9000,3.5
a,1500,1216,0,400
b,3000,0,100,0
b,200000,2944,100,1
b,3000,2944,100,1
"""


def replay(tmp_path, trace=TRACE, options=""):
    (file := tmp_path / "t.csv").write_text(trace)
    sessions = f"{{trace: '{file}', turns: 3, shared_prefix: 1000, {options}}}"
    scenario = shipped("agents", f"tenants.agents={{users: 2, sessions: {sessions}}}")
    plan = Traffic(for_arm(scenario, Arm(via="direct"))[0], 1).plan({})
    return [list(islice(user, 6)) for user in plan.users]


def test_a_turn_repeats_as_much_as_was_recorded(tmp_path):
    calls, _ = replay(tmp_path)
    assert [len(prompt_text(call)) for call in calls] == [2000, 2500, 1500] * 2  # b is too long
    assert [shared(*pair) for pair in pairwise(calls[:3])] == [2000, 1216]
    assert [(call.output, call.pause) for call in calls[:3]] == [(100, 0), (4000, 3.5), (1, 60)]
    assert messages(calls[1])[:2] == messages(calls[0])
    assert [m["role"] for m in messages(calls[2])] == ["system", "user", "assistant", "user"]


def test_sessions_share_the_system_prompt_and_no_more(tmp_path):
    calls, others = replay(tmp_path)
    assert 1000 <= shared(calls[0], calls[3]) < 1012  # ids may begin alike
    assert 1000 <= shared(calls[0], others[0]) < 1012
    assert len({call.session for call in calls + others}) == 4
    assert [call.ends_session for call in calls] == [False, False, True] * 2


def test_a_trace_is_scaled_down_for_a_small_engine(tmp_path):
    calls, _ = replay(tmp_path, options="divide_input: 10, divide_output: 20, divide_pause: 5")
    assert [(call.size - call.output, call.output, call.pause) for call in calls[:2]] == [
        (200, 5, 0),
        (250, 200, 0.7),
    ]


def test_a_trace_with_no_run_that_fits_is_refused(tmp_path):
    with pytest.raises(LabError, match="no session has 3 turns in a row of at most 2,000 tokens"):
        replay(tmp_path, options="max_input: 2000")


def test_a_turn_cannot_repeat_more_than_it_has(tmp_path):
    (tmp_path / "t.csv").write_text(TRACE.replace("1216", "1600"))
    with pytest.raises(LabError, match=":4: reused_tokens is more than input_tokens"):
        read_sessions(tmp_path / "t.csv")


def test_drawn_sessions_have_the_statistics_of_the_recorded_ones():
    turns = [turn for session in synthetic.sessions(Random(1)) for turn in session]
    inputs, reused, outputs, pauses = zip(*turns, strict=True)
    assert sum(reused) / sum(inputs) == pytest.approx(0.96, abs=0.01)
    found = [median(values) for values in (inputs, outputs, pauses)]
    assert found == pytest.approx([105_000, 216, 10], rel=0.15)
    assert median(turn.input - turn.reused for turn in turns) == pytest.approx(720, rel=0.15)


def test_drawn_arrivals_have_the_statistics_of_the_recorded_ones():
    rows = list(takewhile(lambda row: row.at < 3537, synthetic.arrivals(Random(1))))
    blocks = [block for row in rows for block in row.blocks]
    found = len(rows), median(row.prompt for row in rows), fmean(row.output for row in rows)
    assert found == pytest.approx((12_031, 6909, 343), rel=0.05)
    assert 1 - len(set(blocks)) / len(blocks) == pytest.approx(0.37, abs=0.03)
