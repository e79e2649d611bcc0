"""Searching a full pool less often must keep no call from room that is there."""

import pytest

from gateway.policy.load import Load
from gateway.policy.routing import NO_REPLICA
from gateway.policy.search import EVERY
from tests.gateway.policy.test_recovery import Scripted

TENANTS = {"high": {"priority": "high", "limits": {"queued": 0}}, "low": {"priority": "low"}}
REPLICAS = 8


def nearly_full(roomy):
    """A pool in which a large call waits, and one replica has room for a small one."""
    bench = Scripted(TENANTS, replicas=REPLICAS)
    for number, replica in enumerate(bench.replicas):
        load = Load(0.6 if number == roomy else 0.99, 10_000, 0, 1)
        replica.gate.report(load, bench.now, bench.now)
    assert (bench.send(1, "low", 6000, ceiling=10), bench.pool.waiting) == ([None], 1)
    return bench


@pytest.mark.parametrize("roomy", range(REPLICAS))
def test_a_call_that_goes_ahead_of_a_blocked_one_finds_the_only_room(roomy):
    bench = nearly_full(roomy)
    assert bench.send(1, "high", 1000, ceiling=10) == [None]
    assert len(bench.replicas[roomy].gate.flights) == 1


@pytest.mark.parametrize("roomy", range(REPLICAS))
def test_a_newcomer_finds_the_only_room_just_after_a_larger_one_was_refused(roomy):
    bench = nearly_full(roomy)
    assert bench.send(1, "high", 9000, ceiling=10) != [None]
    bench.now += EVERY / 10
    assert bench.send(1, "high", 1000, ceiling=10) == [None]


@pytest.mark.parametrize("roomy", range(REPLICAS))
def test_room_that_no_event_announces_is_found_by_the_next_whole_search(roomy):
    bench = nearly_full(roomy)
    bench.replicas[roomy].gate.report(Load(0.1, 10_000, 0, 1), bench.now, bench.now)
    bench.scheduler.pump(bench.pool, bench.now + EVERY)
    assert bench.pool.waiting == 0


def test_news_of_one_dead_replica_does_not_make_the_pool_seem_dead():
    bench = nearly_full(0)
    bench.replicas[1].health.unreachable(bench.now)
    bench.scheduler.pump(bench.pool, bench.now, bench.replicas[1])
    assert bench.pool.shortage is not NO_REPLICA
