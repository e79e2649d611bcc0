"""Who gives way when a budget is full."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.policy.account import Priority
from gateway.policy.budget import Budget, Hold
from gateway.policy.descriptors import ADMIN, OWN, allot
from gateway.policy.reasons import Reason

HIGH, NORMAL, LOW = Priority


def new_budget(limit):
    budget = Budget(Reason.MEMORY_FULL, "limits.memory", lambda tell, refusal: tell(refusal))
    budget.limit = limit
    return budget


@pytest.mark.parametrize(
    ("arrivals", "victims"),
    [
        pytest.param([(LOW, "a", 20), (HIGH, "b", 70), (HIGH, "b", 20)], [0], id="lowest class"),
        pytest.param([(HIGH, "a", 60), (HIGH, "a", 30), (LOW, "b", 12)], [0], id="guarantee"),
        pytest.param([(HIGH, "a", 60), (HIGH, "a", 30), (LOW, "b", 13)], [2], id="beyond it"),
        pytest.param([(LOW, "a", 30), (LOW, "a", 30), (LOW, "b", 50)], [1], id="largest tenant"),
        pytest.param([(LOW, "a", 90), (LOW, "a", 10), (LOW, "a", 1)], [0], id="largest hold"),
        pytest.param([(LOW, "a", 40), (LOW, "a", 40), (LOW, "a", 33)], [2], id="newest of equals"),
        pytest.param([(LOW, "a", 9, True), (LOW, "a", 9, True), (LOW, "a", 90)], [0], id="cached"),
        pytest.param([(LOW, "a", 50), (HIGH, "b", 101)], [1], id="what can never fit"),
    ],
)
def test_the_victim(arrivals, victims):
    budget, told = new_budget(100), []
    for number, (priority, tenant, size, *cached) in enumerate(arrivals):
        hold = Hold(budget, (priority, tenant), lambda _, number=number: told.append(number))
        assert budget.resize(hold, size, cached=bool(cached)) == (number not in told)
    assert told == victims


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 70), st.booleans()), max_size=40))
def test_the_holds_add_up_to_at_most_the_limit(changes):
    budget = new_budget(100)
    holds = [Hold(budget, (Priority(number % 3), "ab"[number % 2])) for number in range(12)]
    for number, size, cached in changes:
        budget.resize(holds[number], size, cached=cached)
        assert sum(hold.size for hold in holds) == budget.used <= 100
        assert not any(hold.size for hold in holds if hold.evicted)
    for hold in holds:
        hold.release()
    assert budget.used == 0


@pytest.mark.parametrize("limit", [128, 1024, 2**20])
@pytest.mark.parametrize("replicas", [1, 50, 1000])
def test_descriptors_are_allotted_within_the_limit(limit, replicas):
    allotment = allot(limit, replicas)
    assert OWN + ADMIN + allotment.clients + allotment.replicas <= limit
    assert 0 < allotment.attempts < min(allotment.clients, allotment.replicas)
