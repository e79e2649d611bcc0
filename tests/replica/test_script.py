import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replica.script import directive, remainder, reply


@settings(derandomize=True, deadline=None)
@given(st.text(), st.text(), st.integers(1, 200), st.data())
def test_any_beginning_of_a_reply_is_given_its_remainder(before, after, length, data):
    prompt = f"{before}{directive(length)}{after}."
    whole = reply(prompt)
    assert len(whole) == length and whole.isascii() and whole.isprintable()
    cut = data.draw(st.integers(0, length))
    assert reply(prompt + whole[:cut]) == whole[cut:]
    assert reply(prompt, max_tokens=cut) == whole[:cut]


def test_replies_differ_between_prompts():
    assert len({reply(f"{directive(16)} {number}") for number in range(1000)}) == 1000


def test_a_wrong_beginning_is_not_continued():
    prompt = directive(40)
    whole = reply(prompt)
    assert not whole.endswith(reply(prompt + whole[:10] + whole[9:20]))


def test_the_last_directive_wins():
    assert len(reply(directive(5) + directive(9))) == 9


def test_a_reply_that_just_fits_ends_by_itself():
    assert remainder("x", 5, max_tokens=5)[1]
    assert not remainder("x", 5, max_tokens=4)[1]


def test_an_endless_reply_or_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="max_tokens"):
        reply("no directive")
    with pytest.raises(ValueError, match="-1"):
        directive(-1)
