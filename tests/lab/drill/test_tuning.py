import pytest

from lab.drill.tuning import Trial, search
from lab.scenario.schema import Arm


def best(goodput, high=lambda _: 0, **settings):
    trials = search(Arm(via="smg", **settings))
    try:
        arm = next(trials)
        while True:
            arm = trials.send(Trial("", "", goodput(arm), high(arm)))
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize("peak", [1, 3, 9, 24, 70, 250])
def test_the_search_ends_within_a_step_of_the_peak(peak):
    def goodput(arm):
        return min(arm.per_replica / peak, peak / arm.per_replica)

    assert goodput(best(goodput, per_replica=24, tune=["per_replica"])) > 1 / 1.4


def test_it_goes_on_down_while_nothing_is_on_time():
    def goodput(arm):
        return arm.per_replica * (arm.per_replica < 10)

    assert best(goodput, per_replica=24, tune=["per_replica"]).per_replica == 9


def test_one_lucky_step_up_does_not_hide_the_way_down():
    seen = {17: 8, 24: 5, 34: 5.05}
    found = best(lambda arm: seen.get(arm.per_replica, 2), per_replica=24, tune=["per_replica"])
    assert found.per_replica == 17


def test_a_limit_that_did_well_only_in_a_good_minute_loses_to_a_steady_one():
    runs = {24: [3.8, 0.8], 34: [1.2], 17: [2.6, 2.7]}
    found = best(lambda arm: runs[arm.per_replica].pop(0), per_replica=24, tune=["per_replica"])
    assert found.per_replica == 17


def test_places_are_reserved_until_high_gains_no_more():
    found = best(
        lambda arm: 20 - arm.reserved,
        lambda arm: min(arm.reserved, 4),
        reserved=2,
        tune=["reserved"],
    )
    assert found.reserved == 4


def test_each_setting_is_searched_in_turn():
    def goodput(arm):
        return 10 + arm.preempt - abs(arm.queue_timeout - 2)

    found = best(goodput, reserved=1, queue_timeout="1s", tune=["queue_timeout", "preempt"])
    assert (found.queue_timeout, found.preempt) == (2, True)
