import pytest

from gateway.config.tenants import Tenant
from gateway.policy.account import BUDGET_FLOOR, BUDGET_WINDOW, Account
from gateway.policy.ledger import Claim, Counter, Ledger

SLOTS, QUOTA = Counter("slots"), Counter("quota", 60)


def test_a_lease_is_released_once():
    ledger = Ledger()
    first, _ = ledger.take(Claim(SLOTS, 1), 0), ledger.take(Claim(SLOTS, 1), 0)
    ledger.release(first)
    ledger.release(first)
    assert ledger.held == {SLOTS: 1}


def test_a_quota_is_a_sliding_window():
    ledger, claim = Ledger(), Claim(QUOTA, 4, limit=10)
    ledger.take(claim, 0)
    ledger.take(claim, 30)
    ledger.lapse(59)
    assert ledger.exceeded([claim]) is claim
    assert ledger.frees_in(claim, 50) == 10
    ledger.lapse(60)
    assert ledger.exceeded([claim]) is None
    assert ledger.held == {QUOTA: 4}


def test_a_refund_after_the_window_has_passed_refunds_nothing():
    ledger = Ledger()
    old = ledger.take(Claim(QUOTA, 5), 0)
    ledger.take(Claim(QUOTA, 3), 70)
    ledger.lapse(70)
    ledger.release(old)
    assert ledger.held == {QUOTA: 3}


@pytest.mark.parametrize(("limit", "allowed"), [(9, 3), (10, 3), (1, 1), (0, 0)])
def test_cut_off_from_the_others_a_gateway_keeps_to_its_share(limit, allowed):
    ledger = Ledger(shared=True)
    ledger.share = 1 / 3
    assert ledger.allowance(limit) == allowed


def test_only_confirmed_leases_are_stated_to_the_fleet():
    ledger = Ledger(shared=True)
    kept, dropped = (ledger.take(Claim(SLOTS, 1, limit=5), 0) for _ in range(2))
    assert ledger.confirmed(SLOTS) == 0
    ledger.confirm(kept)
    ledger.release(dropped)
    ledger.confirm(dropped)
    assert ledger.confirmed(SLOTS) == 1


def test_the_retry_budget_is_earned_by_first_attempts_and_lapses():
    ledger, account = Ledger(), Account("app", Tenant())
    for _ in range(500):
        ledger.count(account.first_attempts, 1, 0)
    assert account.retry_claim(ledger, ours=False).limit == 50 + BUDGET_FLOOR
    ledger.lapse(BUDGET_WINDOW)
    assert account.retry_claim(ledger, ours=False).limit == BUDGET_FLOOR
