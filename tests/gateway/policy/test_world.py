"""The GPU model as the other tests here see it, with no gateway in front."""

from dataclasses import replace

from pytest import approx, mark

from replica.presets import SIM_GPU
from tests.gateway.policy.world import NETWORK, Job, World


def unguarded(**engine):
    return World(engines=[{"preset": SIM_GPU, **engine}], gated=False)


def test_a_long_context_slows_the_first_token_and_every_later_one():
    (job,) = unguarded().run([Job(0, 80_000, 101)])
    assert job.first == approx(40 * 0.013 + 80_000 / 8000 + 2 * NETWORK)
    assert job.finished - job.first == approx(100 * (0.013 + 80_050.5 * 45e-9))


def test_three_tokens_in_an_event_take_a_third_of_the_steps():
    preset = replace(SIM_GPU, timing=replace(SIM_GPU.timing, step_ms=24, context_ns=0))
    (job,) = unguarded(preset=preset, per_step=3).run([Job(0, 300, 241)])
    assert job.finished - job.first == approx(80 * 0.024)


def test_a_call_ends_with_the_last_of_its_choices():
    world = unguarded(seqs=2)
    (job,) = world.run([Job(0, 10, 50, n=6)])
    assert (world.counter("executions"), world.counter("generation_tokens")) == (1, 300)
    assert job.finished == approx(3 * 50 * 0.013, rel=0.01)


@mark.parametrize(("sessions", "hits"), [(5, 1), (7, 0)])
def test_sessions_that_take_turns_lose_their_whole_history_once_they_outgrow_the_cache(
    sessions, hits
):
    world = unguarded(kv=30_000)
    owners = [*range(sessions)] * 3
    world.run([Job(at, 5_700, 2, shared=((owner, 5_600),)) for at, owner in enumerate(owners)])
    assert world.counter("prefix_cache_hits") == hits * 2 * sessions * 5_600
