"""Who holds the places in the queue, over all pools, and who gives way when there are none left.

The least deserving waiter is of the lowest class, then an orphan, then of the tenant with the most
waiting for its weight, then the costliest. A tenant within its reserve outranks every class.
Every operation is O(log n).
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedList

from gateway.policy.account import Account
from gateway.policy.by_size import BySize
from gateway.policy.ticket import Ticket

_PROTECTED = -1


class Standing(NamedTuple):
    """The greater, the less deserving."""

    rank: int
    orphan: bool
    crowding: float


@dataclass(eq=False)
class _Group:
    """One tenant's waiters of one class."""

    number: int
    live: BySize = field(default_factory=BySize)
    orphans: BySize = field(default_factory=BySize)
    standing: Standing | None = None

    @property
    def count(self) -> int:
        return len(self.live) + len(self.orphans)

    def worst(self) -> Ticket:
        return (self.orphans or self.live).costliest()


class WaitingRoom:
    def __init__(self) -> None:
        self.places = 0
        """The size of the queue, of which reserves are shares."""
        self._groups: dict[tuple[Account, int], _Group] = {}
        self._ranking: SortedList[tuple[Standing, int, _Group]] = SortedList()
        self._entries: dict[Ticket, BySize] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._entries

    def add(self, ticket: Ticket) -> None:
        key = (ticket.account, ticket.priority)
        group = self._groups.get(key) or self._groups.setdefault(key, _Group(ticket.number))
        self._entries[ticket] = waiters = group.orphans if ticket.orphan else group.live
        waiters.add(ticket)
        self._rank(group, ticket)

    def discard(self, ticket: Ticket) -> None:
        if waiters := self._entries.pop(ticket, None):
            group = self._groups[ticket.account, ticket.priority]
            waiters.remove(ticket)
            self._rank(group, ticket)

    def rerank(self) -> None:
        """Take on new weights and reserves."""
        for group in list(self._groups.values()):
            self._rank(group, group.worst())

    def worst(self) -> tuple[Standing, Ticket] | None:
        if not self._ranking:
            return None
        standing, _, group = self._ranking[-1]
        return standing, group.worst()

    def standing(self, newcomer: Ticket) -> Standing:
        group = self._groups.get((newcomer.account, newcomer.priority))
        return self._standing(newcomer, group.count + 1 if group else 1, orphan=False)

    def victim(self, newcomer: Ticket) -> Ticket | None:
        """The waiter that a newcomer may displace, if any."""
        if (worst := self.worst()) is None:
            return None
        theirs, victim = worst
        mine = self.standing(newcomer)
        if victim.account is newcomer.account and theirs[:2] == mine[:2]:
            # Within a tenant it is first come, first served, unless the difference is real.
            return victim if victim.cost > 2 * newcomer.cost else None
        return victim if theirs > mine else None

    def orphan_of(self, account: Account) -> Ticket | None:
        groups = (self._groups.get((account, rank)) for rank in (2, 1, 0))
        return next((g.worst() for g in groups if g and g.orphans), None)

    def _standing(self, ticket: Ticket, waiting: int, *, orphan: bool) -> Standing:
        settings = ticket.account.settings
        protected = settings.reserve and waiting <= max(settings.reserve * self.places, 1)
        rank = _PROTECTED if protected else ticket.priority
        return Standing(rank, orphan, waiting / settings.weight)

    def _rank(self, group: _Group, ticket: Ticket) -> None:
        if group.standing is not None:
            self._ranking.remove((group.standing, group.number, group))
        if group.count:
            group.standing = self._standing(ticket, group.count, orphan=bool(group.orphans))
            self._ranking.add((group.standing, group.number, group))
        else:
            del self._groups[ticket.account, ticket.priority]
