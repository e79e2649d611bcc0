"""When calls are given up on, at the default timeouts, by a clock that the test turns."""

import math

import pytest

from gateway.config.schema import Timeouts
from gateway.policy.account import Priority
from gateway.policy.estimates import Demand
from gateway.policy.health import Health
from gateway.policy.load import Load
from gateway.policy.progress import Progress, Stall
from gateway.policy.ticket import Flight, Ticket


def flight(sent=0, prompt=10):
    ticket = Ticket(0, None, "m", Priority.NORMAL, Demand(), 0, sent)
    return Flight(ticket, "url", sent, prompt, prompt, company=0, guessed=False)


def first_stall(flights, each_second):
    """`each_second(health, now)` plays the engine, and returns its scrape."""
    health, timeouts = Health(), Timeouts()
    progress = Progress(health)
    for now in range(1500):
        progress.report(each_second(health, now), now)
        sent = [one for one in flights if one.sent <= now]
        for _, stall in progress.stalled(sent, timeouts, now, lambda _: True):
            return now, stall
    return None


def test_a_failed_scrape_does_not_end_a_long_unstreamed_call():
    def engine(health, now):
        return Load() if now == 700 else Load(running=1, generated=now)

    assert first_stall([flight()], engine) is None


@pytest.mark.parametrize("earlier", [Load(), Load(running=1, generated=5)])
@pytest.mark.parametrize(("serves_until", "ends"), [(0, (601, Stall.IDLE)), (math.inf, None)])
def test_an_engine_without_a_counter_keeps_a_call_while_it_serves_others(
    earlier, serves_until, ends
):
    def engine(health, now):
        health.probe_passed(now)
        health.alive_at = min(now, serves_until)
        return Load() if now else earlier

    assert first_stall([flight()], engine) == ends


@pytest.mark.parametrize(("back_at", "ends"), [(11, None), (math.inf, (12, Stall.STOPPED))])
def test_a_silent_call_leaves_only_an_engine_that_stays_down(back_at, ends):
    def engine(health, now):
        (health.unreachable if 10 <= now < back_at else health.probe_passed)(now)
        return Load(running=1, generated=now // 20)

    assert first_stall([flight()], engine) == ends


@pytest.mark.parametrize(("kv_usage", "seconds"), [(0.5, 31), (None, 500)])
def test_a_long_prompt_hides_a_hang_only_where_prefill_cannot_be_seen(kv_usage, seconds):
    frozen = Load(running=1, generated=5, kv_usage=kv_usage)
    assert first_stall([flight(prompt=100_000)], lambda *_: frozen) == (seconds, Stall.HUNG)


def test_a_prefill_that_fills_the_cache_is_no_hang():
    def engine(health, now):
        return Load(running=1, generated=5, kv_usage=now // 20 / 100)

    assert first_stall([flight(prompt=300_000)], engine) is None


def test_new_calls_do_not_put_off_finding_a_hang():
    flights = [flight(sent, prompt=4000) for sent in range(0, 1000, 10)]
    frozen = Load(running=1, generated=5, kv_usage=0.5)
    assert first_stall(flights, lambda *_: frozen) == (50, Stall.HUNG)
