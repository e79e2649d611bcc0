import json

import pytest

from lab.load.replies import FIRST_OUTPUT, judge

ERROR = {"error": {"message": "the replica died"}}


def delta(text, finish=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}


def stream(*events, newline="\n"):
    lines = [": ping", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]"]
    return "".join(line + newline * 2 for line in lines).encode()


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (stream(delta("ab"), delta("c", "stop")), "delivered"),
        (stream(delta("ab"), delta("c", "stop"), newline="\r\n"), "delivered"),
        (stream(delta("abc")), "cut"),
        (stream(delta("ab", "stop")), "cut"),
        (stream(delta("ab"), ERROR), "error"),
        (stream(delta("ab"), delta("abc", "stop")), "wrong"),
        (stream(delta("x"), ERROR), "wrong"),
        (b'data: {"choices": [', "error"),
    ],
)
def test_a_stream_is_judged_by_what_its_reader_would_believe(body, outcome):
    assert judge(body, True, "abc").outcome == outcome


def test_an_error_under_a_200_passes_for_an_empty_answer():
    assert judge(json.dumps(ERROR).encode(), False, None).outcome == "cut"


def test_a_preamble_is_not_the_first_token():
    assert not FIRST_OUTPUT.search(stream(delta(""), delta(None)))
    assert FIRST_OUTPUT.search(stream(delta('"')))
