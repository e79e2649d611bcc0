"""A tenant as the policies see it: its settings, and all that outlives a reload."""

import math
from collections import defaultdict
from enum import IntEnum
from functools import cached_property

from gateway.config.tenants import Tenant
from gateway.policy.estimates import Lengths
from gateway.policy.habits import Habits
from gateway.policy.ledger import Claim, Counter, Ledger
from gateway.policy.reasons import Reason

QUOTA_WINDOW = 60
BUDGET_WINDOW = 300  # a retry may come minutes after the first attempt that earned it
BUDGET_FLOOR = 10  # so that a quiet tenant can retry at all


class Priority(IntEnum):
    """Lower values are served first."""

    HIGH = 0
    NORMAL = 1
    LOW = 2

    @cached_property
    def label(self) -> str:
        return self.name.lower()


PRIORITIES = {priority.label: priority for priority in Priority}


class Account:
    def __init__(self, name: str, settings: Tenant) -> None:
        self.name = name
        self.settings = settings
        self.habits = Habits()
        self.lengths: defaultdict[str, Lengths] = defaultdict(Lengths)
        """By pool, since each has its own tokenizer."""
        self.first_attempts = Counter(f"first_attempts:{name}", BUDGET_WINDOW)
        self.tokens = Counter(f"tokens:{name}", QUOTA_WINDOW)

    def priority(self, path: str, asked: str | None) -> Priority:
        """An endpoint or a caller can lower the tenant's priority, never raise it."""
        settings = self.settings
        priority = PRIORITIES[settings.priority]
        for lower in (settings.endpoints.get(path), asked):
            if lower:
                priority = max(priority, PRIORITIES[lower])
        return priority

    def call_claims(self, tokens: int) -> list[Claim]:
        """What opening a call takes from the tenant's own limits."""
        limits, claims = self.settings.limits, []
        if limit := limits.concurrency:
            counter = Counter(f"open:{self.name}")
            claims.append(Claim(counter, 1, limit, Reason.TENANT_CONCURRENCY, "limits.concurrency"))
        if limit := limits.requests_per_minute:
            counter = Counter(f"calls:{self.name}", QUOTA_WINDOW)
            reason = Reason.REQUESTS_PER_MINUTE
            claims.append(Claim(counter, 1, limit, reason, "limits.requests_per_minute"))
        if limit := limits.tokens_per_minute:
            # An estimate may be too high, so a call that seems to exceed the quota gets all of it.
            amount, reason = min(tokens, limit), Reason.TOKENS_PER_MINUTE
            claims.append(Claim(self.tokens, amount, limit, reason, "limits.tokens_per_minute"))
        return claims

    def waiting_claims(self) -> list[Claim]:
        if (limit := self.settings.limits.queued) is None:
            return []
        counter = Counter(f"queued:{self.name}")
        return [Claim(counter, 1, limit, Reason.TENANT_QUEUED, "limits.queued")]

    def retry_claim(self, ledger: Ledger, *, ours: bool) -> Claim:
        """One retry from the clients' budget, or from the gateway's own (after Finagle's)."""
        share = self.settings.retries.budget
        earned = math.floor(share * ledger.total(self.first_attempts))
        counter = Counter(f"{'failovers' if ours else 'retries'}:{self.name}", BUDGET_WINDOW)
        limit = earned + BUDGET_FLOOR if share else 0
        return Claim(counter, 1, limit, Reason.RETRY_BUDGET, "retries allowed by retries.budget")
