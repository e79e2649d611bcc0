from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple
from pytest import mark, raises

from replica.blocks import BlockPool
from replica.scheduler import Policy, Scheduler
from replica.sequence import FAILED, Sampling, Sequence
from tests.replica.support import output, run_dry, zeros


def added(scheduler, prompt, max_tokens=1, sampling=None, priority=0):
    sequence = Sequence(prompt, max_tokens, sampling)
    scheduler.add(sequence, priority=priority)
    return sequence


def step(scheduler):
    plan = scheduler.plan()
    scheduler.commit(plan, zeros(plan))
    return [(chunk.sequence, chunk.end - chunk.start, chunk.decodes) for chunk in plan]


def test_a_long_prompt_is_prefilled_in_chunks_beside_decoding():
    scheduler = Scheduler(BlockPool(100), max_step_tokens=64)
    short, long = added(scheduler, [1] * 10, 9), added(scheduler, [2] * 150, 9)
    assert step(scheduler) == [(short, 10, False), (long, 54, False)]
    assert step(scheduler) == [(short, 1, True), (long, 63, False)]
    assert step(scheduler) == [(short, 1, True), (long, 33, False)]
    assert step(scheduler) == [(short, 1, True), (long, 1, True)]


def test_nobody_overtakes_a_prompt_that_does_not_fit_yet():
    scheduler = Scheduler(BlockPool(10, 10))
    first, large, small = (added(scheduler, [size] * size, 5) for size in (50, 60, 5))
    step(scheduler)
    assert (list(scheduler.running), list(scheduler.waiting)) == ([first], [large, small])


def test_the_youngest_is_preempted_and_its_recomputation_is_counted():
    scheduler = Scheduler(BlockPool(4, 10, prefix_cache=False))
    old, young = added(scheduler, [1] * 19, 10), added(scheduler, [2] * 19, 10)
    for _ in range(3):
        step(scheduler)
    assert (list(scheduler.running), list(scheduler.waiting)) == ([old], [young])
    run_dry(scheduler)
    counted = scheduler.counters
    assert (counted.preemptions, counted.generation_tokens) == (1, 20)
    assert (counted.prompt_tokens, counted.prompt_tokens_computed) == (19 + 19, 19 + 19 + 21)


def test_a_waiting_sequence_evicts_nobody_whatever_its_priority():
    scheduler = Scheduler(BlockPool(4, 10), policy=Policy.PRIORITY)
    low = added(scheduler, [1] * 25, 10, priority=1)
    step(scheduler)
    high = added(scheduler, [2] * 25, 10)
    assert step(scheduler) == [(low, 1, True)]
    assert list(scheduler.waiting) == [high]


def test_the_lowest_priority_is_preempted_even_if_it_is_already_in_the_step():
    scheduler = Scheduler(BlockPool(4, 10), policy=Policy.PRIORITY)
    low = added(scheduler, [1] * 12, 10, priority=2)
    step(scheduler)
    high = added(scheduler, [2] * 20, 10)
    step(scheduler)
    middle = added(scheduler, [3], 10, priority=1)
    assert step(scheduler) == [(high, 1, True)]  # and nothing starts in a step that preempts
    assert list(scheduler.waiting) == [middle, low]


def test_drafts_take_kv_and_the_steps_budget():
    scheduler = Scheduler(BlockPool(10, 4), max_step_tokens=8, tokens_per_step=5)
    first, second = added(scheduler, [1] * 4, 9), added(scheduler, [2] * 4, 9)
    step(scheduler)
    assert step(scheduler) == [(first, 5, True), (second, 3, True)]
    assert (len(first.blocks), len(second.blocks)) == (3, 2)


def test_work_on_a_sequence_aborted_in_mid_step_is_counted():
    scheduler = Scheduler(BlockPool(100), max_step_tokens=64)
    sequence = added(scheduler, range(500))
    plan = scheduler.plan()
    scheduler.finish(sequence)
    assert scheduler.commit(plan, [[]]) == []
    counted = scheduler.counters
    assert (counted.prompt_tokens_computed, counted.prompt_tokens, scheduler.pool.usage) == (
        64,
        0,
        0,
    )


def test_a_stop_token_ends_a_sequence():
    scheduler = Scheduler(BlockPool(10))
    sequence = added(scheduler, [1], 50, Sampling(stop_tokens=frozenset({0})))
    run_dry(scheduler)
    assert (sequence.finish, sequence.output_tokens) == ("stop", 1)


def test_a_sequence_that_could_never_finish_is_refused():
    with raises(ValueError, match="KV"):
        added(Scheduler(BlockPool(2, 10)), range(15), 6)


def cached_after(scheduler, prompt):
    sequence = added(scheduler, prompt)
    run_dry(scheduler)
    return sequence.cached_tokens


def test_a_prefix_is_cached_in_whole_blocks_and_only_at_the_same_place():
    scheduler = Scheduler(BlockPool(100, 10))
    assert cached_after(scheduler, range(50)) == 0
    assert cached_after(scheduler, [*range(35), 0, 0]) == 30
    assert cached_after(scheduler, range(50)) == 40  # the last token has to be computed
    assert cached_after(scheduler, range(10, 50)) == 0
    counted = scheduler.counters
    assert (counted.prefix_cache_queries, counted.prefix_cache_hits) == (177, 70)
    assert (counted.prompt_tokens, counted.prompt_tokens_cached) == (177, 70)
    assert counted.prompt_tokens_computed == 177 - 70


def test_the_tail_of_the_least_recently_used_prefix_is_evicted_first():
    scheduler = Scheduler(BlockPool(10, 10))
    for token, length in (1, 41), (2, 41), (3, 31):
        cached_after(scheduler, [token] * length)
    assert cached_after(scheduler, [2] * 41) == 40
    assert cached_after(scheduler, [1] * 41) == 20


def test_a_hit_makes_a_prefix_the_most_recently_used():
    scheduler = Scheduler(BlockPool(10, 10))
    for token, length in (1, 41), (2, 41), (1, 41), (3, 31):
        cached_after(scheduler, [token] * length)
    assert cached_after(scheduler, [1] * 41) == 40
    assert cached_after(scheduler, [2] * 41) == 20


def test_running_sequences_share_the_blocks_of_a_prefix():
    scheduler = Scheduler(BlockPool(12, 10))
    cached_after(scheduler, range(81))
    for tail in range(4):
        added(scheduler, [*range(80), tail], 5)
    assert len(step(scheduler)) == 4
    assert scheduler.pool.usage == 1


@mark.parametrize("aborted", [False, True])
def test_a_failed_sequence_leaves_nothing_in_the_cache(aborted):
    scheduler = Scheduler(BlockPool(100, 10), max_step_tokens=30)
    sequence = added(scheduler, range(100))
    step(scheduler)
    plan = scheduler.plan()
    if aborted:
        scheduler.finish(sequence)
    scheduler.commit(plan, [[FAILED]])
    assert sequence.finish == ("abort" if aborted else "error")
    assert cached_after(scheduler, range(100)) == 0


def following(tokens):
    return hash(tuple(tokens)) % 2


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    arrivals=st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=12),
            st.integers(1, 12),
            st.none() | st.integers(0, 20),
            st.integers(0, 2),
        ),
        max_size=12,
    ),
    block_size=st.sampled_from([1, 2, 4]),
    max_seqs=st.integers(1, 6),
    max_step_tokens=st.integers(1, 16),
    prefix_cache=st.booleans(),
    tokens_per_step=st.integers(1, 3),
    policy=st.sampled_from(Policy),
)
def test_every_sequence_reads_its_own_kv_whatever_happens_around_it(
    arrivals, block_size, max_seqs, max_step_tokens, prefix_cache, tokens_per_step, policy
):
    pool = BlockPool(24 // block_size, block_size, prefix_cache=prefix_cache)
    scheduler = Scheduler(pool, max_seqs, max_step_tokens, tokens_per_step, policy)
    arriving, abort_at = iter(arrivals), {}
    memory = {}  # a slot's content depends on every token up to it, as real KV does
    steps = 0

    def arrive(count):
        for prompt, length, at, priority in islice(arriving, count):
            abort_at[added(scheduler, prompt, length, priority=priority)] = at

    def run(plan):
        nonlocal steps
        assert len(scheduler.running) <= max_seqs
        assert sum(chunk.end - chunk.start for chunk in plan) <= max_step_tokens
        held = {block for sequence in scheduler.running for block in sequence.blocks}
        assert round(pool.usage * pool.blocks) == len(held)
        for sequence, at in abort_at.items():
            if at == steps and not sequence.finish:
                scheduler.finish(sequence)
        steps += 1
        arrive(1)
        outputs = []
        for sequence, start, end, blocks, _, yields in map(astuple, plan):
            tokens = list(sequence.tokens)
            for _ in range(yields):
                tokens.append(following(tokens))
            outputs.append(tokens[len(sequence.tokens) :])
            for at in range(end):
                slot = blocks[at // block_size], at % block_size
                if at >= start:
                    memory[slot] = tokens[: at + 1]
                assert memory[slot] == tokens[: at + 1]
        return outputs

    arrive(3)
    run_dry(scheduler, run)
    assert (pool.usage, len(scheduler.running), len(scheduler.waiting)) == (0, 0, 0)
    for sequence in abort_at:
        if sequence.finish != "abort":
            places = range(sequence.prompt_tokens, sequence.prompt_tokens + sequence.max_tokens)
            assert output(sequence) == [following(sequence.tokens[:at]) for at in places]
