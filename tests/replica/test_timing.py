"""The timing model in virtual time, against figures worked out by hand."""

from pytest import approx

from replica.blocks import BlockPool
from replica.presets import SIM, SIM_GPU
from replica.schedule import Schedule
from replica.scheduler import Scheduler
from replica.sequence import Sequence
from tests.replica.support import zeros


def seconds(preset, *sequences, **options):
    size, now = preset.size, 0.0
    pool = BlockPool(size.kv_tokens // 16)
    scheduler = Scheduler(pool, size.max_seqs, size.max_step_tokens, **options)
    scheduler.add(*sequences)
    while plan := scheduler.plan():
        now += preset.timing.duration(plan)
        scheduler.commit(plan, zeros(plan))
    return now


def test_sim_charges_for_steps_prompt_tokens_and_decoding_sequences():
    assert seconds(SIM, Sequence(range(2000), 24)) == approx(4 * 0.008 + 2000 / 22e3 + 23 * 0.0083)


def test_the_gpu_model_charges_for_context():
    prefill = 49 * 0.013 + 100_000 / 8000
    decode = 2 * 0.013 + (100_001 + 100_002) * 45e-9
    assert seconds(SIM_GPU, Sequence(range(100_000), 3)) == approx(prefill + decode)


def test_a_speculative_step_reads_the_context_once():
    prefill = 0.013 + 300 / 8000
    decode = 3 * 0.013 + (301 + 304 + 307) * 45e-9  # 1 + 3 + 3 + 1 tokens
    assert seconds(SIM_GPU, Sequence(range(300), 8), tokens_per_step=3) == approx(prefill + decode)


def test_choices_prefill_their_prompt_once_but_each_reads_it():
    prefill = 0.013 + (1000 + 7 * 8) / 8000  # 62 blocks are shared, and 8 tokens are not
    decode = 0.013 + 8 * 1001 * 45e-9
    choices = [Sequence(range(1000), 2) for _ in range(8)]
    assert seconds(SIM_GPU, *choices) == approx(prefill + decode)


def test_late_wake_ups_are_made_up_and_idle_time_is_not():
    schedule = Schedule()
    assert schedule.begin(0.01, arrived=100, now=100) == approx(100.01)
    schedule.end(100.017)
    assert schedule.begin(0.01, arrived=100, now=100.017) == approx(100.02)
    schedule.end(100.021)
    assert schedule.begin(0.01, arrived=100.5, now=100.5) == approx(100.51)
    assert schedule.slip == approx(0, abs=1e-9)


def test_a_delay_too_long_to_make_up_is_slip():
    schedule = Schedule()
    schedule.begin(0.01, arrived=100, now=100)
    schedule.end(200)
    assert schedule.begin(0.01, arrived=100, now=200) == approx(199.01)
    assert schedule.slip == approx(199 - 100.01)


def test_a_delay_that_is_left_when_the_work_runs_out_is_slip():
    schedule = Schedule()
    schedule.begin(0.01, arrived=100, now=100)
    schedule.end(100.5)
    schedule.begin(0.01, arrived=130, now=130)
    assert schedule.slip == approx(0.49, abs=0.01)


def test_a_deliberate_stop_is_not_slip():
    schedule = Schedule()
    schedule.begin(0.01, arrived=100, now=100)
    schedule.resume(200)
    schedule.end(200)
    assert schedule.begin(0.01, arrived=100, now=200) == approx(200.01)
    assert schedule.slip == 0
