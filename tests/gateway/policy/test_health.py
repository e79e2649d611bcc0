import math

from gateway.policy.health import MAX_QUARANTINE, WARM_CALLS, Health, State


def failing(now=0.0):
    health = Health()
    for _ in range(3):
        health.failed(now, now, threshold=3)
    return health


def test_only_failures_in_a_row_eject():
    health = Health()
    for _ in range(5):
        health.failed(0, 0, threshold=3)
        health.failed(0, 0, threshold=3)
        health.succeeded(0, 0)
    assert health.state is State.UP
    assert failing().state is State.FAILING


def test_it_returns_through_one_trial_call_and_a_slow_start():
    health = failing()
    assert [health.limit(now, last_resort=False) for now in (0.5, 1)] == [0, 1]
    health.succeeded(1, 2)
    assert [health.limit(now, last_resort=False) for now in (2, 10)] == [WARM_CALLS, math.inf]


def test_the_quarantine_grows_to_a_bound():
    health, now, pauses = failing(), 0, []
    for _ in range(8):
        start = now
        while not health.limit(now, last_resort=False):
            now += 1
        pauses.append(now - start)
        health.failed(now, now, threshold=3)
    assert pauses == [1, 2, 4, 8, 16, MAX_QUARANTINE, MAX_QUARANTINE, MAX_QUARANTINE]


def test_a_failing_replica_is_still_used_if_there_is_no_other():
    assert failing().limit(0, last_resort=True) == math.inf


def test_calls_that_finish_on_a_stopping_replica_do_not_bring_it_back():
    health = Health()
    health.unreachable(5)
    health.succeeded(4, 6)
    health.failed(4, 6, threshold=1)
    assert health.state is State.DOWN
    health.probe_passed(7)
    assert health.state is State.UP


def test_output_during_a_slow_probe_outweighs_it():
    health = Health()
    for asked in range(1, 10):
        health.succeeded(asked, asked + 0.5)
        health.probe_failed(asked, asked + 1, threshold=1)
    assert health.state is State.UP
    health.probe_failed(20, 21, threshold=1)
    assert health.state is State.FAILING
