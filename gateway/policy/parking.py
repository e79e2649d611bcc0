"""Calls that only certain replicas can serve, set aside while those have no room.

Left at the head of the queue, one would hold up every call that could go anywhere.
"""

from sortedcontainers import SortedList

from gateway.policy.ticket import Ticket

type Bay = tuple[tuple[str, ...], tuple[str, ...]]


class Parking:
    def __init__(self) -> None:
        self._bays: dict[Bay, SortedList[tuple[int, int, Ticket]]] = {}

    def __bool__(self) -> bool:
        return bool(self._bays)

    def add(self, ticket: Ticket) -> None:
        self._bays.setdefault(_bay(ticket), SortedList()).add(_entry(ticket))

    def discard(self, ticket: Ticket) -> None:
        if (bay := self._bays.get(_bay(ticket))) is not None:
            bay.discard(_entry(ticket))
            if not bay:
                del self._bays[_bay(ticket)]

    def firsts(self) -> list[Ticket]:
        """For each set of replicas, the most deserving call that waits for it."""
        return [bay[0][2] for bay in self._bays.values()]


def _bay(ticket: Ticket) -> Bay:
    return ticket.pinned, ticket.avoid


def _entry(ticket: Ticket) -> tuple[int, int, Ticket]:
    return (ticket.priority, ticket.number, ticket)
