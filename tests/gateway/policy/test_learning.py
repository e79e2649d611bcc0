"""What the policies learn: lengths, clients' habits, and how long starting takes."""

import pytest

from gateway.config.tenants import Tenant
from gateway.policy.account import Account, Priority
from gateway.policy.deadlines import Forecast, set_deadlines
from gateway.policy.estimates import MEDIA_TOKENS, Demand, Lengths
from gateway.policy.habits import ABSENCES, Habits
from gateway.policy.history import MAX_ENTRIES, MEMORY, History, Miss
from gateway.policy.ticket import Flight, Patience, Ticket


def test_tokens_per_character_and_output_lengths_come_from_replies():
    lengths, demand = Lengths(), Demand(chars=1000, ceiling=1024)
    assert lengths.prompt(demand) == 250
    lengths.learn(demand, prompt=1000, output=30)
    assert (lengths.prompt(demand), lengths.output(demand)) == (1000, 30)
    assert lengths.output(Demand(ceiling=10, choices=3)) == 30


def test_a_reply_to_an_image_teaches_nothing_about_text():
    lengths, picture = Lengths(), Demand(chars=40, media=1)
    lengths.learn(picture, prompt=5000, output=1)
    assert lengths.prompt(picture) == 10 + MEDIA_TOKENS


def test_a_call_that_has_run_long_is_expected_to_run_longer():
    lengths, demand = Lengths(), Demand(ceiling=3000)
    for output in [10] * 9 + [1000]:
        lengths.learn(demand, None, output)
    assert [lengths.remaining(demand, so_far, 0.5) for so_far in (0, 50, 1200, 2900)] == [
        *(10, 950, 600, 100)
    ]


def test_how_many_attempts_clients_make_is_learned():
    habits = Habits()
    assert (habits.attempts_left(1, sdk=True), habits.attempts_left(1, sdk=False)) == (2, 0)
    habits.returned(5)
    assert habits.attempts_left(1, sdk=True) == 4
    for _ in range(ABSENCES):
        habits.gave_up(1)
    assert (habits.attempts_left(1, sdk=True), habits.come_back) == (0, False)
    habits.returned(2)
    assert habits.come_back


def test_history_is_bounded_in_time_and_size():
    history = History()
    for number in range(MAX_ENTRIES + 1):
        history.note(str(number), Miss(1, 0.0, None))
    assert (len(history), history.get("0", 0)) == (MAX_ENTRIES, None)
    assert history.get("1", MEMORY) is not None
    assert history.get("1", MEMORY + 1) is None


def timed(patience, forecast=None, *, streamed=True, **settings):
    account = Account("app", Tenant.model_validate(settings))
    ticket = Ticket(0, account, "main", Priority.NORMAL, Demand(streamed=streamed), 1, 0.0)
    set_deadlines(ticket, patience, forecast or Forecast(), 0, 0.0)
    return ticket


def having_seen(first_token, whole):
    forecast, flight = Forecast(), Flight(timed(Patience()), "r", 0.0, 0, 0, 0, False)
    flight.first_token = first_token
    forecast.saw_first_token(flight, first_token)
    forecast.saw_end(flight, whole)
    return forecast


@pytest.mark.parametrize(
    ("patience", "settings", "wait"),
    [
        (Patience(), {}, 50),
        (Patience(600), {"max_wait": 7}, 7),
        (Patience(10), {}, 9),
        (Patience(10), {"streamed": False}, 6),
        (Patience(10, attempts_left=1), {"streamed": False}, 9.5),
        (Patience(10, attempts_left=1), {"streamed": False, "coalesce": "off"}, 6),
        (Patience(10), {"slo": {"ttft": 3}}, 2),
        (Patience(10), {"slo": {"ttft": 3}, "late": "deliver"}, 9),
        (Patience(10), {"slo": {"ttft": 0.5}}, 9),  # which an idle replica would miss too
    ],
)
def test_how_long_an_attempt_may_wait(patience, settings, wait):
    forecast = having_seen(first_token=1, whole=4)
    assert timed(patience, forecast, **settings).wait_until == pytest.approx(wait)
