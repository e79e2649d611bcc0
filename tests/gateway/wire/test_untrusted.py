"""JSON from outside: the limit on nesting is exact, and text does not count towards it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.wire.untrusted import MAX_DEPTH, Unreadable, loads


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    text=st.text('[]{}"\\an\n', max_size=12),
    padding=st.integers(2**16 - 30, 2**16) | st.just(0),
    over=st.booleans(),
)
def test_the_limit_is_exact_whatever_the_strings_hold(text, padding, over):
    value = text
    for level in range(MAX_DEPTH - 1 + over):
        value = [text, value] if level % 2 else {text: value}
    value = ["x" * padding + text + "]", [[]] * 300, value]
    data = json.dumps(value).encode()
    if over:
        with pytest.raises(Unreadable, match="deeper than 512"):
            loads(data)
    else:
        assert loads(data) == value


def test_brackets_in_a_long_string_are_text():
    value = {"content": "[{" * 200_000}
    assert loads(json.dumps(value).encode()) == value
