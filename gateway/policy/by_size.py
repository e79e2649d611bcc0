"""Tickets by cost, to within a fifth, and by arrival within that. Every operation is O(1)."""

import math
from collections import OrderedDict

from gateway.policy.ticket import Ticket

CLASSES_PER_DOUBLING = 4


class BySize:
    def __init__(self) -> None:
        self._classes: dict[int, OrderedDict[Ticket, None]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, ticket: Ticket) -> None:
        if (size := _size(ticket)) not in self._classes:
            self._classes[size] = OrderedDict()
        self._classes[size][ticket] = None
        self._count += 1

    def remove(self, ticket: Ticket) -> None:
        tickets = self._classes[size := _size(ticket)]
        del tickets[ticket]
        self._count -= 1
        if not tickets:
            del self._classes[size]

    def cheapest(self) -> Ticket:
        """The oldest of them."""
        return next(iter(self._classes[min(self._classes)]))

    def costliest(self) -> Ticket:
        """The newest of them."""
        return next(reversed(self._classes[max(self._classes)]))


def _size(ticket: Ticket) -> int:
    return int(math.log2(ticket.cost) * CLASSES_PER_DOUBLING)
