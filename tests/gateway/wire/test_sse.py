"""Where the network cuts a stream makes no difference to what the gateway makes of it."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.wire.endpoints import Api
from gateway.wire.replies import transcript_for
from gateway.wire.sse import Splitter
from tests.gateway.shapes import DONE, chunk

seeded = settings(derandomize=True, deadline=None, max_examples=150)
texts = st.lists(st.text(min_size=1, max_size=5), max_size=6)
newlines = st.sampled_from([b"\n", b"\r\n", b"\r"])
cuts = st.lists(st.floats(0, 1), max_size=12)


def events_of(words, newline):
    events = [b": ping\n\n", *map(chunk, words), chunk(finish="stop"), DONE]
    return [event.replace(b"\n", newline) for event in events]


def read(stream, fractions):
    splitter, transcript = Splitter(), transcript_for(Api.CHAT, 1, keep_text=True)
    places = [0, *sorted(round(fraction * len(stream)) for fraction in fractions), len(stream)]
    events = [e for a, b in itertools.pairwise(places) for e in splitter.feed(stream[a:b])]
    for event in events:
        transcript.read_event(event)
    return events, transcript


@seeded
@given(texts, newlines, cuts)
def test_any_chunking_gives_the_same_events(words, newline, fractions):
    sent = events_of(words, newline)
    events, transcript = read(b"".join(sent), fractions)
    assert events == sent
    assert (transcript.whole, transcript.text.decode()) == (True, "".join(words))


@seeded
@given(texts, newlines, cuts, st.floats(0, 1))
def test_a_stream_cut_before_its_finish_is_whole_events_and_not_whole(words, newline, cuts, end):
    sent = events_of(words, newline)
    unfinished = b"".join(sent[:-1])[:-1]
    events, transcript = read(unfinished[: round(end * len(unfinished))], cuts)
    assert events == sent[: len(events)]
    assert not transcript.whole
    assert transcript.text.decode() == "".join(words[: max(len(events) - 1, 0)])
