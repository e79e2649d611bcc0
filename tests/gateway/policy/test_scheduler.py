"""Single decisions of the composed policies."""

import itertools
import random

from gateway.policy.estimates import Demand
from gateway.policy.load import Load
from gateway.policy.scheduler import Scheduler
from gateway.policy.ticket import Landing, Patience, Ticket
from tests.gateway.policy.world import policy


class Bench:
    def __init__(self, tenants=None, replicas=2, **pool):
        settings = policy(tenants, replicas, pool)
        self.scheduler = Scheduler(settings, random.Random(0))
        self.pool = self.scheduler.pools["main"]
        self.replicas = [
            self.scheduler.add_replica("main", u) for u in settings.pools["main"].replicas
        ]
        self.numbers, self.flights = itertools.count(), {}

    def submit(self, tenant="app", tokens=10, now=0.0, **fields):
        account, demand = self.scheduler.accounts[tenant], Demand(token_ids=tokens, ceiling=10)
        priority = account.priority("", None)
        ticket = Ticket(next(self.numbers), account, "main", priority, demand, 1, now, **fields)
        assert self.scheduler.submit(ticket, Patience(), now) is None
        return ticket

    def where(self, ticket, now=0.0):
        self.scheduler.pump(self.pool, now)
        self.flights.update(self.scheduler.decisions)
        return self.flights[ticket].replica if ticket in self.flights else None

    def report(self, replica, kv, running=1):
        self.replicas[replica].gate.report(Load(kv, 10_000, 0, running), 0.0, 0.0)


def test_a_call_tied_to_a_full_replica_holds_up_nobody_and_is_not_forgotten():
    bench = Bench(max_concurrency=1)
    running, tied = (bench.submit(pinned=("http://r0",)) for _ in range(2))
    free, later = bench.submit(), bench.submit()
    assert [bench.where(t) for t in (tied, free, later)] == [None, "http://r1", None]
    bench.scheduler.land(bench.flights[running], Landing.DONE, 1, 0.0)
    assert [bench.where(t) for t in (tied, later)] == ["http://r0", None]


def test_a_replica_whose_kv_is_full_gets_nothing_while_another_has_room():
    bench = Bench()
    bench.report(0, kv=0.99)
    bench.report(1, kv=0.2)
    assert {bench.where(bench.submit()) for _ in range(5)} == {"http://r1"}


def test_dispatches_since_the_last_scrape_count_against_kv():
    bench = Bench(replicas=1)
    bench.report(0, kv=0.9)
    assert [bench.where(bench.submit(tokens=300)) for _ in range(3)] == [*["http://r0"] * 2, None]


def test_a_lower_class_leaves_room_for_the_largest_recent_call_of_a_higher_one():
    bench = Bench({"high": {"priority": "high"}, "low": {"priority": "low"}}, replicas=1)
    first = bench.submit("high", tokens=3000)
    assert bench.where(first)
    bench.scheduler.land(bench.flights[first], Landing.DONE, 1, 0.0)
    bench.report(0, kv=0.6)
    assert bench.where(bench.submit("low", tokens=1000)) is None
    assert bench.where(bench.submit("high", tokens=3000)) == "http://r0"


def test_a_call_too_large_for_an_idle_replica_goes_through():
    bench = Bench(replicas=1)
    bench.report(0, kv=0.0, running=0)
    assert bench.where(bench.submit(tokens=50_000)) == "http://r0"
