"""Whether a replica should get calls: from its probes, and from how real calls fared.

    up --failures--> out --its quarantine ends, a probe passes--> one trial call --> warming --> up

Only failures that are known to be the replica's count against it. One that may be the request's is
a suspicion until that call has been tried elsewhere. A real success outweighs any probe.
"""

import math
from collections import deque
from enum import StrEnum, auto

from gateway.policy.ticket import Ticket

FIRST_QUARANTINE = 1.0
MAX_QUARANTINE = 30.0
WARM_CALLS = 4  # on its return, doubling every WARM_STEP seconds
WARM_STEP = 0.25
MAX_ERRORS = 1024  # remembered


class State(StrEnum):
    UP = auto()
    FAILING = auto()
    """It answers, but with errors or not in time. It is still used if there is nothing better."""
    DOWN = auto()
    """It refuses connections, or says that it is not ready. Calls wait for it."""


class Health:
    def __init__(self) -> None:
        self.state = State.UP
        self._failed_calls = 0
        self._failed_probes = 0
        self._probe_passes = True
        self._quarantine = 0.0
        self._trial_at = 0.0
        self._left = self._returned = self._ejected = -math.inf
        self.alive_at = 0.0
        """When it last showed progress on a call."""
        self.answered_at = 0.0
        """When it last passed a probe."""
        self.errors: deque[float] = deque(maxlen=MAX_ERRORS)
        """When it lately answered with an error, whoever was to blame."""
        self.suspicions: dict[Ticket, float] = {}
        """Open calls that have failed here since its last success, with when each was sent."""

    def limit(self, now: float, *, last_resort: bool) -> float:
        """How many calls it may have. As a `last_resort`, no replica of its pool is up."""
        if self.state is State.UP:
            steps = (now - self._returned) / WARM_STEP
            return WARM_CALLS * 2**steps if steps < 10 else math.inf
        if last_resort and self.state is State.FAILING:
            return math.inf
        return 1 if now >= self._trial_at and (self._probe_passes or last_resort) else 0

    def succeeded(self, sent: float, now: float) -> None:
        """Only a call `sent` after it left the pool brings it back: it may be shutting down."""
        self._failed_calls = self._failed_probes = 0
        self.alive_at = now
        self.suspicions.clear()
        if self.state is State.UP:
            if now - self._returned > MAX_QUARANTINE:
                self._quarantine = 0.0
        elif sent >= self._left:
            self.state, self._returned = State.UP, now

    def failed(self, sent: float, now: float, threshold: int) -> None:
        if sent >= self._left:
            self._failed_calls += 1
            if self.state is not State.UP or self._failed_calls >= threshold:
                self.eject(now)

    def suspect(self, ticket: Ticket, sent: float, now: float) -> None:
        """A call has failed, perhaps by its own fault. If it was a trial, the next has to wait."""
        self.suspicions[ticket] = sent
        if self.state is State.FAILING:
            self._trial_at = max(self._trial_at, now + FIRST_QUARANTINE)

    def convict(self, ticket: Ticket, now: float, threshold: int) -> None:
        if (sent := self.suspicions.pop(ticket, None)) is not None:
            if self.state is State.FAILING and sent >= self._ejected:  # a trial
                self._trial_at = min(self._trial_at, now)  # so that the quarantine grows
            self.failed(sent, now, threshold)

    def suspicions_of(self, ticket: Ticket) -> int:
        """Those that its tenant's calls have raised."""
        return sum(other.account is ticket.account for other in self.suspicions)

    def errors_since(self, moment: float) -> int:
        while self.errors and self.errors[0] < moment:
            self.errors.popleft()
        return len(self.errors)

    def unreachable(self, now: float) -> None:
        if self.state is not State.DOWN:
            self.state, self._left, self._trial_at = State.DOWN, now, now + FIRST_QUARANTINE
        self._probe_passes = False

    def down_since(self, moment: float) -> bool:
        return self.state is State.DOWN and self._left <= moment

    def tried(self, now: float) -> None:
        if self.state is State.DOWN:
            self._trial_at = now + FIRST_QUARANTINE

    def probe_passed(self, now: float) -> None:
        self._failed_probes, self._probe_passes, self.answered_at = 0, True, now
        if self.state is State.DOWN:  # a restart: nothing is held against the new process
            self.state, self._returned, self._failed_calls = State.UP, now, 0

    def probe_failed(self, asked: float, now: float, threshold: int) -> None:
        """It timed out or answered with an error, which a busy replica may do as well."""
        if self.alive_at >= asked:
            return
        self._failed_probes += 1
        if self._failed_probes >= threshold:
            self._probe_passes = False
            if self.state is State.UP:
                self.eject(now)

    def eject(self, now: float) -> None:
        if now >= self._trial_at or self.state is State.UP:
            self._quarantine = min(max(self._quarantine * 2, FIRST_QUARANTINE), MAX_QUARANTINE)
            self._ejected, self._trial_at = now, now + self._quarantine
        if self.state is State.UP:
            self._left = now
        self.state = State.FAILING
