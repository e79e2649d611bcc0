"""Whatever happens in whatever order: bounds hold, permits add up, and priority is respected."""

import itertools
import random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gateway.policy.door import BYTES, PLACES
from gateway.policy.estimates import Demand
from gateway.policy.reasons import Reason, Refusal
from gateway.policy.scheduler import Scheduler
from gateway.policy.ticket import Landing, Patience, Ticket
from tests.gateway.policy.world import policy

PLACES_ALLOWED, BYTES_ALLOWED, SLOTS = 4, 1000, 1
TENANTS = {
    "high": {"priority": "high", "limits": {"concurrency": 5, "tokens_per_minute": 10**6}},
    "a": {"limits": {"queued": 3}},
    "b": {"weight": 3},
    "low": {"priority": "low"},
    "reserved": {"priority": "low", "reserve": 0.25},
}
POLICY = policy(
    TENANTS,
    replicas=2,
    pool={"max_concurrency": SLOTS},
    queue={"max_requests": PLACES_ALLOWED, "max_bytes": BYTES_ALLOWED},
)


class Gateway(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(POLICY, random.Random(0))
        self.replicas = [
            self.scheduler.add_replica("main", u) for u in POLICY.pools["main"].replicas
        ]
        self.now, self.numbers = 0.0, itertools.count()
        self.open, self.flights, self.requeued = [], {}, set()

    def carry_out(self):
        while self.scheduler.decisions:
            ticket, decision = self.scheduler.decisions.popleft()
            if isinstance(decision, Refusal):
                self.open.remove(ticket)
                continue
            assert ticket not in self.flights
            assert not ticket.orphan
            self.flights[ticket] = decision
            self.requeued.discard(ticket)

    def waiting(self):
        return [ticket for ticket in self.open if ticket not in self.flights]

    @rule(
        tenant=st.sampled_from(list(TENANTS)),
        chars=st.sampled_from([40, 400, 40_000]),
        size=st.sampled_from([1, 1, 400, 2000]),
    )
    def arrive(self, tenant, chars, size):
        account = self.scheduler.accounts[tenant]
        priority, demand = account.priority("", None), Demand(chars)
        ticket = Ticket(next(self.numbers), account, "main", priority, demand, size, self.now)
        spent = self.scheduler.ledger.held.get(account.tokens, 0)
        refusal = self.scheduler.submit(ticket, Patience(), self.now)
        if refusal is None:
            self.open.append(ticket)
        self.carry_out()
        if refusal is not None:
            assert self.scheduler.ledger.held.get(account.tokens, 0) <= spent
        if refusal and refusal.reason is Reason.QUEUE_FULL and size <= BYTES_ALLOWED:
            lower = [t.account.name for t in self.waiting() if t.place and t.priority > priority]
            assert lower in ([], ["reserved"])

    @precondition(lambda self: self.flights)
    @rule(pick=st.integers(0, 9), landing=st.sampled_from([Landing.DONE, Landing.FAILED]))
    def land(self, pick, landing):
        ticket = list(self.flights)[pick % len(self.flights)]
        self.scheduler.land(self.flights.pop(ticket), landing, 5, self.now)
        if landing is Landing.DONE:
            self.scheduler.close(ticket, 50, self.now)
            self.open.remove(ticket)
        else:
            self.requeued.add(ticket)
            self.scheduler.requeue(ticket, landing, self.now)
        self.carry_out()

    @precondition(lambda self: self.waiting())
    @rule(pick=st.integers(0, 9), action=st.sampled_from(["orphan", "adopt", "close"]))
    def come_and_go(self, pick, action):
        ticket = self.waiting()[pick % len(self.waiting())]
        if action == "orphan":
            self.scheduler.orphan(ticket, self.now)
        elif action == "adopt":
            self.scheduler.adopt(ticket, Patience(2.0, 1), self.now)
        else:
            self.scheduler.close(ticket, None, self.now)
            self.open.remove(ticket)
        self.carry_out()

    @rule(seconds=st.sampled_from([0.01, 1, 70]))
    def wait(self, seconds):
        self.now += seconds
        self.scheduler.pump(self.scheduler.pools["main"], self.now)
        self.carry_out()

    @rule()
    def reload(self):
        self.scheduler.configure(POLICY)

    @invariant()
    def bounds_hold_and_permits_add_up(self):
        held = self.scheduler.ledger.held
        seated = [ticket for ticket in self.waiting() if ticket not in self.requeued]
        assert len(seated) == held.get(PLACES, 0) == len(self.scheduler.door.room) <= PLACES_ALLOWED
        assert sum(ticket.size for ticket in seated) == held.get(BYTES, 0) <= BYTES_ALLOWED
        assert sum(ticket.account.name == "a" for ticket in seated) <= 3
        assert sum(ticket.account.name == "high" for ticket in self.open) <= 5
        assert self.scheduler.waiting == len(self.waiting())
        assert set(self.scheduler.pools["main"].queue) == {
            t for t in self.waiting() if not t.orphan
        }
        for replica in self.replicas:
            flights = sum(flight.replica == replica.url for flight in self.flights.values())
            assert flights == len(replica.gate.flights) == held.get(replica.slots, 0) <= SLOTS

    def teardown(self):
        for ticket in self.waiting():
            self.scheduler.close(ticket, None, self.now)
        for ticket, flight in self.flights.items():
            self.scheduler.land(flight, Landing.NEUTRAL, 0, self.now)
            self.scheduler.close(ticket, 1, self.now)
        self.scheduler.ledger.lapse(self.now + 1000)
        assert not self.scheduler.ledger.held
        assert not self.scheduler.decisions
        assert not any(r.gate.backlog.tokens or r.gate.flights for r in self.replicas)


TestGateway = Gateway.TestCase
TestGateway.settings = settings(
    max_examples=60, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
