import pytest

from lab.errors import LabError
from lab.scenario import catalog
from lab.scenario.plan import Traffic
from lab.scenario.trace import read_trace
from lab.scenario.variants import resized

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
    "layout", [AZURE, AZURE.replace("000,", "+00:00,").replace("374", "374.0"), BURSTGPT]
)
@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_both_layouts_however_they_were_saved(layout, saved, tmp_path):
    (tmp_path / "t.csv").write_text(f"{layout},,\n\n", **saved)
    assert list(read_trace(tmp_path / "t.csv")) == [(0, 374, 44), (4.25, 396, 109)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (AZURE.replace(",", ";").encode(), ":1: found 'TIMESTAMP;.*expected a comma-separated"),
        (f"Calls in May\n{AZURE}".encode(), ":1: found 'Calls in May'; expected"),
        (AZURE.replace("396", "1,396").encode(), ":3: 4 fields, but the header has 3"),
        (AZURE.replace("396", "-1").encode(), ":3: ContextTokens is '-1'"),
        (AZURE.replace("2023-11-16", "11/16/2023").encode(), ":2: TIMESTAMP is '11/16"),
        (AZURE.replace("396", "1.396").encode(), ":3: ContextTokens is '1.396'"),
        (BURSTGPT.replace("9.25", "nan").encode(), ":4: Timestamp is 'nan'"),
        (BURSTGPT.replace("9.25", "6").encode(), ":4: earlier than the row before"),
        (AZURE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(content, complaint, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(LabError, match=complaint):
        list(read_trace(tmp_path / "t.csv"))


def test_a_trace_beside_its_scenario_is_sped_up_and_cut_short(tmp_path):
    (tmp_path / "t.csv").write_text(BURSTGPT)
    (tmp_path / "s.yaml").write_text(
        "phases: [{name: cut, trace: t.csv, duration: 1s}, {name: fast, trace: t.csv, speed: 2}]"
    )
    plan = Traffic(catalog.read(tmp_path / "s.yaml"), 1).plan({})
    assert [(call.at, call.prompt) for call in plan.calls] == [(0, 374), (1, 374), (3.125, 396)]
    with pytest.raises(LabError, match="--length needs a 'duration' in phase 'fast'"):
        resized(catalog.read(tmp_path / "s.yaml"), 0.5)
