import pytest

from lab.errors import LabError
from lab.scenario import catalog
from lab.scenario.plan import Traffic
from lab.scenario.variants import resized
from lab.traces.arrivals import Arrival, read_arrivals
from tests.lab.scenario.test_plan import prompt_text, shared

AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.5000000,374,44
2023-11-16 18:15:50.7500000,396,109
"""
BURSTGPT = """\
Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,374,44,418,Conversation log
7,ChatGPT,90,0,90,API log
9.25,GPT-4,396,109,505,Conversation log
"""


@pytest.mark.parametrize(
    "layout",
    [
        AZURE,
        AZURE.replace("000,", "+00:00,").replace("374", "374.0"),
        BURSTGPT,
        AZURE.replace("374", "3.74E+02").replace("396", "396.000000"),
        f"Calls in May\n\n{AZURE}",
        AZURE.replace(",", "\t"),
        BURSTGPT.replace(",", ";").replace("9.25", "9,25"),
        *(
            AZURE.replace("2023-11-16", date)
            for date in ("11/16/2023", "16/11/2023", "16.11.2023", "2023/11/16", "5/5/2023")
        ),
    ],
)
@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_both_layouts_however_they_were_saved(layout, saved, tmp_path):
    (tmp_path / "t.csv").write_text(layout + "\n" + ",," * ("Tokens," in layout), **saved)
    assert list(read_arrivals(tmp_path / "t.csv")) == [Arrival(0, 374, 44), Arrival(4.25, 396, 109)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"when,in,out\n1,2,3\n", "found 'when,in,out'; expected a header with TIMESTAMP,"),
        (AZURE.replace("396", "1.000").encode(), ":3: ContextTokens is '1.000'"),
        (BURSTGPT.replace(",", ";").replace("9.25", "9,250").encode(), ":4: Timestamp is '9,250'"),
        (AZURE.replace("396", "1,396").encode(), ":3: 4 fields, but the header has 3"),
        (AZURE.replace("396", "-1").encode(), ":3: ContextTokens is '-1'"),
        (AZURE.replace("2023-11-16", "11/12/2023").encode(), ":2: TIMESTAMP is '11/12"),
        (AZURE.replace("396", "1.396").encode(), ":3: ContextTokens is '1.396'"),
        (BURSTGPT.replace("9.25", "nan").encode(), ":4: Timestamp is 'nan'"),
        (BURSTGPT.replace("9.25", "6").encode(), ":4: earlier than the row before"),
        (AZURE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(content, complaint, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(LabError, match=complaint):
        list(read_arrivals(tmp_path / "t.csv"))


def test_a_trace_beside_its_scenario_is_sped_up_and_cut_short(tmp_path):
    (tmp_path / "t.csv").write_text(BURSTGPT)
    (tmp_path / "s.yaml").write_text(
        "phases: [{name: cut, trace: t.csv, duration: 1s}, {name: fast, trace: t.csv, speed: 2}]"
    )
    plan = Traffic(catalog.read(tmp_path / "s.yaml"), 1).plan({})
    assert [(call.at, call.prompt) for call in plan.calls] == [(0, 374), (1, 374), (3.125, 396)]
    with pytest.raises(LabError, match="--length needs a 'duration' in phase 'fast'"):
        resized(catalog.read(tmp_path / "s.yaml"), 0.5)


def test_an_ambiguous_date_follows_the_order_of_earlier_rows(tmp_path):
    rows = "30/11/2023 9:00,1,1\n01/12/2023 9:00,1,1\n"
    (tmp_path / "t.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    assert [row.at for row in read_arrivals(tmp_path / "t.csv")] == [0, 86400]


MOONCAKE = """\
{"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}
{"timestamp": 3500, "input_length": 1600, "output_length": 7, "hash_ids": [0, 1, 3, 4]}
{"timestamp": 3500, "input_length": 1100, "output_length": 9, "hash_ids": [0, 10, 11]}
"""


def test_a_mooncake_trace_shares_the_blocks_that_it_names_alike(tmp_path):
    (tmp_path / "t.jsonl").write_text(MOONCAKE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "s.yaml").write_text("phases: [{name: p, trace: t.jsonl}]")
    calls = Traffic(catalog.read(tmp_path / "s.yaml"), 1).plan({}).calls
    assert [(call.at, call.output) for call in calls] == [(0, 5), (2.5, 7), (2.5, 9)]
    assert [len(prompt_text(call)) for call in calls] == [1100, 1600, 1100]
    assert [shared(calls[0], call) // 512 for call in calls[1:]] == [2, 1]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (("[0, 1, 3, 4]", "[0, 1]"), ":2: 2 hash_ids, but 1600 tokens are 4 blocks of 512"),
        (("1600", "-1"), ":2: not a row of a Mooncake trace: .*input_length"),
        (("1000", "9000"), ":2: earlier than the row before"),
    ],
)
def test_a_bad_mooncake_trace_is_refused_with_its_line(change, complaint, tmp_path):
    (tmp_path / "t.jsonl").write_text(MOONCAKE.replace(*change))
    with pytest.raises(LabError, match=complaint):
        list(read_arrivals(tmp_path / "t.jsonl"))
