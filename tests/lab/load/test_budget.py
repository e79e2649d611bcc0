from lab.load.budget import Budget
from lab.scenario.schema import RetryBudget


def granted(budget, now):
    return sum(budget.withdraw(now) for _ in range(1000))


def test_retries_are_a_share_of_first_attempts_plus_the_floor():
    budget = Budget(RetryBudget(share=0.1, floor=2))
    assert granted(budget, 0) == 2
    for _ in range(59):
        budget.deposit(1)
    assert granted(budget, 1) == 5


def test_deposits_and_withdrawals_both_expire():
    budget = Budget(RetryBudget(share=0.5, window="10s", floor=1))
    for _ in range(10):
        budget.deposit(0)
    assert [granted(budget, now) for now in (5, 9.9, 14.9, 15)] == [6, 0, 0, 1]
