"""Who is served next, and who gives way."""

import itertools
import math
import random
from collections import Counter

import pytest

from gateway.config.tenants import Tenant
from gateway.policy.account import Account, Priority
from gateway.policy.estimates import Demand
from gateway.policy.fair_queue import FairQueue
from gateway.policy.ticket import Ticket
from gateway.policy.waiting_room import WaitingRoom

NUMBERS = itertools.count()


def account(name="app", **settings):
    return Account(name, Tenant(**settings))


def ticket(owner, cost=100, due=math.inf, last_chance=math.inf, orphan=False):
    made = Ticket(next(NUMBERS), owner, "main", owner.priority("", None), Demand(), 1, 0.0)
    made.prompt, made.cost, made.due, made.last_chance = cost - 1, cost, due, last_chance
    made.orphan, made.wait_until = orphan, 1.0
    return made


def drain(queue, count, now=0.0):
    order = []
    for _ in range(count):
        order.append(queue.head(now)[0])
        queue.serve(order[-1], now)
    return order


def filled(*tickets):
    queue = FairQueue()
    for each in tickets:
        queue.push(each, 0.0)
    return queue


def test_classes_are_served_strictly_and_each_in_order_of_arrival():
    low, normal, high = (account(name, priority=name) for name in ("low", "normal", "high"))
    tickets = [ticket(owner) for owner in (low, normal, high, low, normal, high)]
    assert drain(filled(*tickets), 6) == [tickets[n] for n in (2, 5, 1, 4, 0, 3)]


@pytest.mark.parametrize("seed", range(5))
def test_service_stays_within_a_call_of_the_fluid_ideal(seed):
    """The oracle is the bound that defines fair queueing. First in, first out must break it."""
    rng = random.Random(seed)
    owners = [account(str(n), weight=rng.choice([1, 2, 5])) for n in range(4)]
    tickets = [
        ticket(o, rng.randint(10, 100 * 2**n)) for _ in range(900) for n, o in enumerate(owners)
    ]

    def worst_gap(order):
        served, gap = Counter(dict.fromkeys(owners, 0)), 0
        for each in order:
            served[each.account] += each.cost / each.account.settings.weight
            gap = max(gap, max(served.values()) - min(served.values()))
        return gap

    assert worst_gap(drain(filled(*tickets), 800)) <= 800 < worst_gap(tickets[:800])


def test_an_idle_tenant_banks_nothing():
    busy, idle = account("busy"), account("idle")
    queue = filled(ticket(idle), *(ticket(busy) for _ in range(100)))
    drain(queue, 50)
    for _ in range(20):
        queue.push(ticket(idle), 0.0)
    assert Counter(each.account for each in drain(queue, 20))[busy] >= 9


def test_a_call_that_ran_long_is_paid_for_by_its_tenant():
    verbose, terse = account("verbose"), account("terse")
    queue = filled(*(ticket(owner) for _ in range(20) for owner in (verbose, terse)))
    queue.charge(drain(queue, 2)[0], 1000)
    assert [each.account for each in drain(queue, 10)] == [terse] * 10


def test_on_time_calls_go_first_unless_a_late_one_is_at_its_last_chance():
    app = account()
    late, desperate = ticket(app, due=1, last_chance=20), ticket(app, due=1, last_chance=5.5)
    on_time = ticket(app, due=6, last_chance=30)
    assert drain(filled(late, desperate, on_time), 3, now=5) == [desperate, on_time, late]


def room_with(*tickets):
    room = WaitingRoom()
    room.places = 10
    for each in tickets:
        room.add(each)
    return room


def test_the_least_deserving_gives_way_first():
    low, greedy, modest = account(priority="low"), account("greedy"), account("modest", weight=4)
    expected = [
        ticket(low, cost=1),
        ticket(modest, orphan=True),
        ticket(greedy, cost=900),
        ticket(greedy, cost=100),
        ticket(modest, cost=5000),
    ]
    room, newcomer, order = room_with(*reversed(expected)), ticket(account(priority="high")), []
    while victim := room.victim(newcomer):
        order.append(victim)
        room.discard(victim)
    assert order == expected


def test_a_tenant_displaces_its_own_call_only_for_a_much_cheaper_one():
    app = account()
    waiter = ticket(app, cost=100)
    assert room_with(waiter).victim(ticket(app, cost=90)) is None
    assert room_with(waiter).victim(ticket(app, cost=10)) is waiter


def test_a_reserve_holds_its_places_and_no_more():
    batch, high = account(priority="low", reserve=0.2), account(priority="high")
    kept = [ticket(batch), ticket(batch)]
    assert room_with(*kept).victim(ticket(high)) is None
    assert room_with(*kept, ticket(batch)).victim(ticket(high)).account is batch
    assert room_with(ticket(high)).victim(ticket(batch)).account is high


def test_a_caller_or_an_endpoint_can_lower_priority_but_not_raise_it():
    app = account(endpoints={"/v1/embeddings": "low", "/v1/completions": "high"})
    assert app.priority("/v1/embeddings", "high") is Priority.LOW
    assert app.priority("/v1/completions", "high") is Priority.NORMAL
    assert app.priority("/v1/completions", "low") is Priority.LOW
