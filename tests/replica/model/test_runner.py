"""TinyGPT, judged by transformers' Llama with the same weights and no cache."""

import asyncio
import random
import threading
from dataclasses import replace

import pytest
import torch

from replica.blocks import BlockPool
from replica.model import tinygpt
from replica.model.runner import TorchRunner
from replica.scheduler import Scheduler
from replica.sequence import Sequence
from replica.text import PRINTABLE
from tests.replica.support import (
    COMPLETIONS,
    CONTINUE,
    assistant,
    output,
    run_dry,
    serving,
    until,
    user,
)


@pytest.fixture(scope="module")
def checkpoint():
    return tinygpt.checkpoint()


@pytest.fixture(scope="module")
def reference(transformers):
    """The logits after every position of a sequence."""
    return lambda tokens: transformers("logits", tokens)


def prompt(length, seed=0):
    return random.Random(seed).choices(PRINTABLE, k=length)


def assert_greedy(reference, sequence):
    logits = reference(sequence.tokens)[sequence.prompt_tokens - 1 : -1]
    best = logits[:, PRINTABLE].argmax(dim=1) + PRINTABLE.start
    assert sequence.finish == "length"
    assert output(sequence) == best.tolist()


def test_tinygpt_has_its_stated_size_and_the_same_weights_every_time(checkpoint):
    assert sum(weight.numel() for weight in checkpoint.weights.values()) == 5_838_080
    torch.testing.assert_close(tinygpt.checkpoint().weights, checkpoint.weights, rtol=0, atol=0)


def test_logits_match_transformers(checkpoint, reference, device):
    pool = BlockPool(64)
    runner = TorchRunner(checkpoint, pool, device=device)
    scheduler = Scheduler(pool, max_step_tokens=77)
    scheduler.add(sequence := Sequence(prompt(600), 4))
    logits = {}

    def step(plan):
        logits[plan[0].end - 1] = runner.model.logits(plan)[0].cpu()
        return [[65]]

    run_dry(scheduler, step)
    expected = reference(sequence.tokens)[list(logits)]
    torch.testing.assert_close(torch.stack([*logits.values()]), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("blocks", "step_tokens", "prefix_cache", "preempts"),
    [
        pytest.param(200, 2048, False, False, id="batched"),
        pytest.param(200, 23, False, False, id="chunked"),
        pytest.param(200, 64, True, False, id="cached"),
        pytest.param(40, 64, False, True, id="preempted"),
        pytest.param(40, 64, True, True, id="preempted and cached"),
    ],
)
def test_greedy_output_is_that_of_a_plain_forward_pass(
    checkpoint, reference, device, blocks, step_tokens, prefix_cache, preempts
):
    pool = BlockPool(blocks, 8, prefix_cache=prefix_cache)
    scheduler = Scheduler(pool, max_step_tokens=step_tokens)
    shared = prompt(24)
    prompts = [prompt(1), prompt(40, 1), prompt(40, 2), shared + prompt(9, 3), prompt(30, 4)]
    prompts += [prompt(50, 5), shared + prompt(5, 6), prompt(270, 7)]
    for sequence in (sequences := [Sequence(tokens, 24) for tokens in prompts]):
        scheduler.add(sequence)
    run_dry(scheduler, TorchRunner(checkpoint, pool, device=device).step)
    assert bool(scheduler.counters.preemptions) == preempts
    assert bool(scheduler.counters.prefix_cache_hits) == prefix_cache
    for sequence in sequences:
        assert_greedy(reference, sequence)


def poisoned(checkpoint):
    """TinyGPT, except that a newline's embedding is NaN."""
    embedding = checkpoint.weights["model.embed_tokens.weight"].clone()
    embedding[ord("\n")] = torch.nan
    return replace(
        checkpoint, weights=checkpoint.weights | {"model.embed_tokens.weight": embedding}
    )


def test_sequences_that_share_a_prefix_may_add_up_to_more_than_the_cache(
    checkpoint, reference, device
):
    pool = BlockPool(16)
    runner, scheduler = TorchRunner(checkpoint, pool, device=device), Scheduler(pool)
    sequences = [Sequence(prompt(128) + prompt(3, seed), 6) for seed in range(6)]
    for batch in (sequences[:1], sequences[1:]):
        for sequence in batch:
            scheduler.add(sequence)
        run_dry(scheduler, runner.step)
    for sequence in sequences:
        assert_greedy(reference, sequence)


def test_a_nan_spreads_by_neither_batch_nor_prefix_nor_reused_block(checkpoint, reference, device):
    pool = BlockPool(32, 8)
    step = TorchRunner(poisoned(checkpoint), pool, device=device).step
    scheduler = Scheduler(pool)
    scheduler.add(Sequence([ord("\n")] * 255, 1))
    run_dry(scheduler, step)  # leaves NaN in every block

    scheduler = Scheduler(pool, max_step_tokens=48)
    bad = Sequence([*prompt(20), ord("\n"), *prompt(50)], 8)
    good = [Sequence(prompt(3, 1), 30), Sequence(prompt(20), 12), Sequence(prompt(35, 2), 20)]
    for sequence in (good[0], bad, *good[1:]):
        scheduler.add(sequence)
    run_dry(scheduler, step)
    assert (bad.finish, bad.output_tokens) == ("error", 0)
    for sequence in good:
        assert_greedy(reference, sequence)


@pytest.fixture
async def served(checkpoint, device):
    pool = BlockPool(128)
    async with serving(TorchRunner(poisoned(checkpoint), pool, device=device), pool) as client:
        yield client


async def test_a_nan_fails_its_request_and_not_the_replica(served):
    assert (await served.post(COMPLETIONS, prompt=["a", "a\nb", "b"])).status == 500
    assert await served.status("/ready") == 200


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": -(2**70), "top_p": 0.9}])
async def test_a_continued_reply_equals_an_uninterrupted_one(served, sampling):
    whole = await served.complete("Tides", max_tokens=30, **sampling)
    assert len(set(whole)) > 10 and whole.isprintable()
    assert await served.complete("Tides" + whole[:11], max_tokens=19, **sampling) == whole[11:]
    whole = await served.chat(user("Tides"), max_tokens=30, **sampling)
    messages = user("Tides"), assistant(whole[:11])
    assert await served.chat(*messages, max_tokens=19, **sampling, **CONTINUE) == whole[11:]


def test_choices_share_their_prompt_in_the_step_that_computes_it(checkpoint, reference, device):
    scheduler = Scheduler(BlockPool(16))
    scheduler.add(*(choices := [Sequence(prompt(70), 6) for _ in range(3)]))
    run_dry(scheduler, TorchRunner(checkpoint, scheduler.pool, device=device).step)
    assert [choice.cached_tokens for choice in choices] == [0, 64, 64]
    for choice in choices:
        assert_greedy(reference, choice)


async def test_each_choice_has_the_next_seed(served):
    answer = await served.answer(COMPLETIONS, prompt="Tides", seed=7, n=2)
    first, second = (choice["text"] for choice in answer["choices"])
    assert first == await served.complete("Tides", seed=7)
    assert second == await served.complete("Tides", seed=8) != first


async def test_replies_without_a_seed_differ(served):
    assert await served.complete("Tides") != await served.complete("Tides")


async def test_http_is_answered_during_a_step_and_a_device_error_ends_service(served, monkeypatch):
    scraped = threading.Event()

    def broken(plan):
        scraped.wait(60)
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(served.engine.runner.model, "logits", broken)
    call = asyncio.create_task(served.post(COMPLETIONS, prompt="a"))
    await until(lambda: served.engine.scheduler.running)
    assert (await served.metrics())["num_requests_running"] == 1
    scraped.set()
    assert (await call).status == 500
    assert (await served.status("/health"), await served.status("/ready")) == (503, 503)
    assert (await served.metrics())["kv_cache_usage_perc"] == 0
