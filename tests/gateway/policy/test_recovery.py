"""What was learned in one situation must not shut or flood a replica in the next."""

import random

import pytest

from gateway.policy.account import Priority
from gateway.policy.estimates import Demand, Lengths
from gateway.policy.load import Load
from gateway.policy.memory import CEILING
from gateway.policy.seats import LatencyLimit
from gateway.policy.ticket import Landing, Patience, Ticket
from tests.gateway.policy.test_scheduler import Bench
from tests.gateway.policy.world import World, chat, policy

SCRAPE = 0.025


class Scripted(Bench):
    """Its first replica's gauges say whatever the test likes."""

    def __init__(self, tenants=None, load=None, replicas=1, **pool):
        super().__init__(tenants, replicas, **pool)
        self.gate, self.load, self.now = self.replicas[0].gate, load or Load(), 1000.0
        self.wait(SCRAPE)

    def send(self, count=1, tenant="app", tokens=10, **demand):
        """The refusals, with None for each call that was taken on."""
        account, refusals = self.scheduler.accounts[tenant], []
        for _ in range(count):
            size, priority = Demand(token_ids=tokens, **demand), account.priority("", None)
            ticket = Ticket(next(self.numbers), account, "main", priority, size, 1, self.now)
            refusals.append(self.scheduler.submit(ticket, Patience(), self.now))
        return refusals

    def wait(self, seconds):
        for _ in range(round(seconds / SCRAPE)):
            self.now += SCRAPE
            self.gate.report(self.load, self.now, self.now)
            self.scheduler.pump(self.pool, self.now)

    @property
    def running(self):
        return list(self.gate.flights)

    def finish(self, flights, landing=Landing.DONE, output=10):
        for flight in flights:
            self.scheduler.land(flight, landing, output, self.now)
            self.scheduler.close(flight.ticket, flight.ticket.cost, self.now)

    def serve(self, calls):
        """One at a time. Whose they were."""
        tenants = []
        for _ in range(calls):
            tenants.append(self.running[0].ticket.account.name)
            self.now += 0.01
            self.finish(self.running[:1])
        return tenants


@pytest.mark.parametrize("load", [Load(), Load(waiting=0), Load(waiting=0, running=0)])
def test_a_cap_learned_from_a_busy_reply_goes_once_the_engine_takes_more(load):
    bench = Scripted(load=load)
    bench.send(3)
    bench.finish(bench.running[-1:], Landing.BUSY)
    bench.send(100)
    assert len(bench.running) == 2
    bench.wait(1.5)
    bench.finish(bench.running)
    bench.wait(2)
    assert not bench.pool.waiting


@pytest.mark.parametrize("capacity", [None, 100_000])
def test_kv_that_was_in_use_before_our_calls_is_not_put_down_to_them(capacity):
    bench = Scripted(load=Load(0.5, capacity, 0, 0))
    bench.send()
    bench.wait(1)
    bench.load = Load(0.501, capacity, 0, 1)
    bench.wait(1)
    bench.send(20, ceiling=10)
    bench.wait(1)
    assert len(bench.running) == 21


def test_calls_count_against_kv_until_a_lagging_gauge_moves():
    bench = Scripted(load=Load(0.0, 10_000, 0, 0))
    bench.send(50, tokens=1000, ceiling=10)
    bench.wait(2)
    assert len(bench.running) == 9


def test_calls_that_have_ended_make_room_although_a_lagging_gauge_still_shows_them():
    bench = Scripted(load=Load(0.0, 10_000, 0, 0))
    bench.send(50, tokens=1000, ceiling=10)
    bench.wait(2)
    bench.load = Load(0.85, 10_000, 0, 9)
    bench.wait(1)
    full = len(bench.running)
    bench.finish(bench.running[:4])
    bench.wait(0.5)
    assert len(bench.running) == full


def test_a_passing_jump_in_kv_does_not_leave_the_replica_with_one_call_at_a_time():
    bench = Scripted(load=Load(0.1, None, 0, 0))
    bench.send(ceiling=10)
    bench.wait(1)
    bench.load = Load(0.99, None, 0, 0)
    bench.wait(1)
    bench.finish(bench.running)
    bench.load = Load(0.1, None, 0, 0)
    bench.wait(1)
    bench.send(20, ceiling=10)
    bench.wait(1)
    assert len(bench.running) == 20


def test_a_gap_in_the_scrapes_is_not_a_preemption():
    bench = Scripted()
    bench.load = Load(0.1, 10_000, 0, 0, preemptions=7)
    bench.wait(SCRAPE)
    assert bench.gate.memory.ceiling == CEILING


def test_a_stream_that_is_slow_to_speak_holds_up_nobody_if_the_engine_has_no_queue():
    bench = Scripted(load=Load(waiting=0, running=0))
    for expected in (1, 2, 3):
        bench.send(streamed=True)
        assert len(bench.running) == expected
        bench.load = Load(waiting=0, running=expected)
        bench.wait(5)


def test_a_stream_slowed_by_another_prompt_does_not_make_its_objective_unattainable():
    bench = Scripted({"app": {"slo": {"tpot": 0.04}}})
    bench.send(2, streamed=True)
    for _ in range(10):
        bench.wait(0.1)
        bench.scheduler.output(bench.running[0], 1, bench.now)
    assert not bench.gate.pace.unattainable(0.04)


@pytest.mark.parametrize(
    ("streamed", "reports"), [(True, "full"), (False, "full"), (False, "queue")]
)
def test_a_burst_is_not_throttled_for_a_pace_that_no_replica_has(streamed, reports):
    def seconds(**tenant):
        rng, world = random.Random(0), World({"app": tenant}, [{"reports": reports}])
        jobs = world.run([chat(rng, 0, streamed=streamed) for _ in range(300)])
        return max(job.finished for job in jobs)

    assert seconds(slo={"tpot": 0.001}) < 1.3 * seconds()


def test_an_embedding_says_nothing_about_the_time_per_token():
    bench = Scripted()
    bench.send(ceiling=0)
    bench.wait(2)
    bench.finish(bench.running, output=0)
    assert not bench.gate.pace.unattainable(0.04)


@pytest.mark.parametrize("slowness", [0.03, 0.1, 1.0])
def test_a_latency_limit_recovers_when_calls_have_become_slower_at_any_concurrency(slowness):
    seats = LatencyLimit()
    seats.finished(0.01, 16, float("inf"), 0.0, blind=True)
    among = 16
    for now in range(500):
        seats.finished(slowness, among, float("inf"), now, blind=True)
        among = min(round(seats.limit(now)), 16)
    assert among == 16


def test_a_class_that_starved_long_ago_is_not_refused_for_it():
    bench = Scripted({"app": {"slo": {"ttft": 1}}}, max_concurrency=1)
    bench.send(2)
    bench.wait(50)
    bench.serve(2)
    bench.now += 600
    assert bench.send(10) == [None] * 10


def test_the_template_around_tiny_prompts_does_not_inflate_a_long_one():
    lengths = Lengths()
    lengths.learn(Demand(chars=2), prompt=30, output=1)
    assert lengths.prompt(Demand(chars=2)) == 30
    assert lengths.prompt(Demand(chars=10_000)) <= 10_030


@pytest.mark.parametrize(
    ("before", "after", "share"),
    [
        ({}, {"weight": 3}, 0.75),
        ({"priority": "low"}, {"priority": "low", "reserve": 0.25}, 0.25),
        ({"priority": "low", "reserve": 0.25}, {"priority": "low"}, 0),
    ],
)
def test_a_reload_changes_the_shares_of_calls_that_are_waiting(before, after, share):
    bench = Scripted({"a": {}, "b": before}, max_concurrency=1)
    bench.send(100, "a"), bench.send(100, "b")
    bench.scheduler.configure(policy({"a": {}, "b": after}, 1, {"max_concurrency": 1}))
    assert bench.serve(80).count("b") == pytest.approx(80 * share, abs=2)


def test_a_reserve_given_by_a_reload_protects_places_that_are_already_held():
    bench = Scripted({"a": {}, "b": {"priority": "low"}}, max_concurrency=1)
    bench.send(3, "a"), bench.send(1, "b")
    bench.scheduler.configure(policy({"a": {}, "b": {"priority": "low", "reserve": 0.1}}))
    assert bench.scheduler.door.room.worst()[1].priority is Priority.NORMAL


@pytest.mark.parametrize("switch_at", [4, 100], ids=["under load", "after it"])
def test_waits_inside_an_observed_engine_shorten_no_wait_once_the_policy_is_enforced(switch_at):
    tenants = {"app": {"slo": {"ttft": 1}}}
    world, rng = World(tenants, [{"seqs": 4}], gated=False), random.Random(0)
    world.after(switch_at, world.scheduler.configure, policy(tenants, 1))
    jobs = world.run([chat(rng, number / 100) for number in range(100)] + [chat(rng, 101)])
    assert max(job.first - job.at for job in jobs) > 5
    ticket = Ticket(
        1000, world.scheduler.accounts["app"], "main", Priority.NORMAL, Demand(200), 1, 0
    )
    world.pool.time(ticket, Patience(), 0)
    assert ticket.drops
    assert 0.9 < ticket.wait_until <= 1
