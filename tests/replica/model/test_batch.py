from hypothesis import given, settings
from hypothesis import strategies as st

from replica.model.batch import MAX_PADDING, arrays, groups
from replica.sequence import Chunk, Sequence


def chunk(start, end, blocks=()):
    return Chunk(Sequence(range(100, 100 + end), 1), start, end, list(blocks), False, True)


def test_decoding_is_one_group_unless_a_history_is_far_longer_than_the_rest():
    plan = [chunk(50, 51), chunk(0, 30), chunk(900, 901), chunk(7, 8)]
    assert groups(plan) == [[1], [0, 2, 3]]
    assert groups([*plan, chunk(8000, 8001)]) == [[1], [4], [0, 2, 3]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 3)), max_size=12))
def test_every_chunk_is_in_one_rectangle_with_bounded_padding(sizes):
    plan = [chunk(start, start + tokens) for start, tokens in sizes]
    found = groups(plan)
    assert sorted(place for group in found for place in group) == list(range(len(plan)))
    for group in found:
        (tokens,) = {sizes[place][1] for place in group}
        ends = [plan[place].end for place in group]
        assert tokens * sum(max(ends) - end for end in ends) <= MAX_PADDING


def test_a_short_history_is_padded_with_its_own_last_slot_and_masked():
    inputs = arrays([chunk(3, 5, [7, 2, 4]), chunk(1, 3, [5, 9])], block_size=2, sharing=2)
    assert inputs["tokens"].tolist() == [[103, 104], [101, 102]]
    assert inputs["slots"][..., 0].tolist() == [[5, 8], [11, 18]]
    assert inputs["history"].tolist() == [[14, 15, 4, 5, 8], [10, 11, 18, 18, 18]]
    assert (inputs["mask"][:, 0] == 0).sum(axis=2).tolist() == [[4, 4, 5, 5], [2, 2, 3, 3]]
