from hypothesis import given, settings
from hypothesis import strategies as st

from replica.text import StopStrings

words = st.text("abc", min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(words, min_size=1), st.lists(words, max_size=3))
def test_text_ends_before_the_first_stop_string_however_it_is_split(pieces, stops):
    matcher, fed, passed = StopStrings(stops), "", ""
    for number, piece in enumerate(pieces, 1):
        fed += piece
        passed += matcher.feed(piece, last=number == len(pieces))
        found = [fed.index(stop) for stop in stops if stop in fed]
        assert bool(matcher.found) == bool(found)
        if found:
            fed = fed[: min(found)]
            break
    assert passed == fed


def test_only_a_possible_stop_string_is_held_back():
    matcher = StopStrings(["END"])
    assert [matcher.feed(piece, last=False) for piece in ("an E", "N", "!")] == ["an ", "", "EN!"]
