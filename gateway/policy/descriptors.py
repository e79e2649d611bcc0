"""How a process's descriptors are divided, and which idle connection gives up its own."""

from typing import NamedTuple

OWN = 32  # the standard streams, the event loop, listeners, Redis, DNS and the policy file
ADMIN = 24
PER_REPLICA = 3  # a probe, a scrape and a canary
SPARE = 64  # client connections beyond the attempts, on which a better request can still be read
GRACE = 0.25  # seconds for a connection that has sent its first bytes to send its headers
REUSE = 2.0  # seconds that a kept-alive connection is spared: its next request may be on the way


class Allotment(NamedTuple):
    attempts: int
    """Each has a client's connection, and may need one to a replica."""
    clients: int
    replicas: int


def allot(limit: int, replicas: int) -> Allotment:
    monitoring = min(PER_REPLICA * replicas, limit // 4)
    rest = max(limit - OWN - ADMIN - monitoring, 8)
    spare = min(SPARE, rest // 4)
    attempts = (rest - spare) // 2
    return Allotment(attempts, attempts + spare, attempts + monitoring)


class Connections[C]:
    """One listener's connections. One is idle unless it carries an authenticated request."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: set[C] = set()
        self._unused: dict[C, float] = {}  # idle ones, each since when, oldest first
        self._used: dict[C, float] = {}

    @property
    def count(self) -> int:
        return len(self._open)

    @property
    def kept(self) -> int:
        """Those that are in use, or are kept alive after it."""
        return len(self._open) - len(self._unused)

    @property
    def full(self) -> bool:
        return self.count >= self.limit

    def add(self, connection: C, now: float) -> None:
        self._open.add(connection)
        self._unused[connection] = now

    def remove(self, connection: C) -> None:
        self._open.discard(connection)
        self.busy(connection)

    def busy(self, connection: C) -> None:
        if self._used.pop(connection, None) is None:
            self._unused.pop(connection, None)

    def idle(self, connection: C, now: float) -> None:
        if connection in self._open:
            self.busy(connection)  # so that it is the newest
            self._used[connection] = now

    def shed(self, now: float) -> C | None:
        """Remove the one that has been idle for longest, first of those that were never used."""
        for idle, grace in ((self._unused, GRACE), (self._used, REUSE)):
            if idle and idle[connection := next(iter(idle))] <= now - grace:
                self.remove(connection)
                return connection
        return None
