"""Where to look for room in a pool that was full a moment ago.

All of it is searched only so often. In between, an event is a reason to look at the replica that it
changed and at a few others, so that a call costs the same in a pool of any size. A call that has
gone ahead of the one that found no room may fit where that one did not, and gets a whole search. So
does a newcomer, which may have no second chance, and a call that some replicas are closed to.
"""

import math

from gateway.policy.routing import Among, Replica, Router
from gateway.policy.ticket import Ticket

EVERY = 0.015  # seconds: a little less than the dispatcher's tick


class Search:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._blocked: Ticket | None = None
        self._searched = -math.inf

    def among(self, head: Ticket, changed: Replica | None, now: float) -> Among:
        blocked = self._blocked
        if head.opened == now or head.avoid:
            return None
        if head is blocked and changed:
            return [changed]
        if now >= self._searched + EVERY or (blocked and blocked.waiting and head is not blocked):
            return None
        few = self._router.take_turns()
        return [changed, *few] if changed and changed not in few else few

    def failed(self, head: Ticket, among: Among, now: float) -> None:
        self._blocked = head
        if among is None:
            self._searched = now
