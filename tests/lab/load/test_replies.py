import json
from itertools import starmap

import pytest

from lab.load.apis import Usage
from lab.load.replies import FIRST_OUTPUT, judge, tokens_so_far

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


def test_every_choice_must_be_there_and_right():
    def choice(index, text):
        return {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": "stop"}]}

    bodies = [[(1, "abc"), (0, "abc")], [(0, "abc")], [(0, "abc"), (1, "x")]]
    verdicts = [judge(stream(*starmap(choice, body)), True, "abc", n=2) for body in bodies]
    assert [verdict.outcome for verdict in verdicts] == ["delivered", "cut", "wrong"]


def stopped(reason):
    return {
        "type": "message_delta",
        "delta": {"stop_reason": reason},
        "usage": {"output_tokens": 2},
    }


def completed(status):
    usage = {"input_tokens": 9, "output_tokens": 2}
    return {
        "type": "response.completed",
        "response": {"status": status, "usage": usage, "error": None},
    }


MESSAGE = [
    {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 4, "cache_read_input_tokens": 5}},
    },
    {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "ab"}},
]
RESPONSE = [{"type": "response.output_text.delta", "delta": "ab"}]


@pytest.mark.parametrize(
    ("api", "events", "outcome"),
    [
        ("messages", [*MESSAGE, stopped("max_tokens")], "delivered"),
        ("messages", [*MESSAGE, stopped(None)], "cut"),
        ("messages", [*MESSAGE, {"type": "error", **ERROR}], "error"),
        ("responses", [*RESPONSE, completed("incomplete")], "delivered"),
        ("responses", [*RESPONSE, completed("cancelled")], "cut"),
        ("responses", RESPONSE, "cut"),
        ("responses", [*RESPONSE, {"type": "error", "message": "no"}], "error"),
    ],
)
def test_messages_and_responses_are_whole_only_if_they_say_so(api, events, outcome):
    verdict = judge(body := stream(*events), True, None, api)
    assert verdict == (outcome, Usage(9, 2) if outcome == "delivered" else None)
    assert FIRST_OUTPUT.search(body)
    assert tokens_so_far(body + b'data: {"half', scripted=False, api=api) == 1
