from hypothesis import given, settings
from hypothesis import strategies as st

from replica.text import StopStrings

words = st.text("abc", min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(words, min_size=1), st.lists(words, max_size=3))
def test_text_ends_before_the_first_stop_string_however_it_is_split(pieces, stops):
    matcher, passed, whole = StopStrings(stops), "", "".join(pieces)
    for number, piece in enumerate(pieces, 1):
        passed += matcher.feed(piece, last=number == len(pieces))
        if matcher.found:
            break
    ends = range(len(whole) + 1)
    stopped = [(whole[:end], stop) for end in ends for stop in stops if whole[:end].endswith(stop)]
    text, stop = stopped[0] if stopped else (whole, None)
    assert (passed, matcher.found) == (text.removesuffix(stop or ""), stop)


def test_only_a_possible_stop_string_is_held_back():
    matcher = StopStrings(["END"])
    assert [matcher.feed(piece, last=False) for piece in ("an E", "N", "!")] == ["an ", "", "EN!"]
