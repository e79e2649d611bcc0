"""Prompt tokens that a replica has been sent and has not got through yet.

They are kept to what the replica clears within a short horizon: enough that it never runs dry
between two looks, and so little that work waits in the gateway. The rate is measured, so while the
replica clears everything in less than the horizon the window grows, as in TCP's slow start.
"""

from itertools import islice

from gateway.policy.averages import Rate
from gateway.policy.ticket import Flight

CALL_TOKENS = 64  # what a call weighs beyond its prompt, so that tiny prompts are not free
OVERDUE = 4  # times as long as its prompt should take, after which a silent stream is past it
FIRST_GUESS_RATE = 10_000.0  # tokens a second; it weighs as much as 0.1 s of measurement


class Backlog:
    def __init__(self) -> None:
        self._flights: dict[Flight, None] = {}  # in the order in which the engine takes them
        self._rate = Rate(FIRST_GUESS_RATE / 10, 0.1)
        self._since = 0.0  # the last clearance, or the end of the last idle spell
        self._prefill_ends = 0.0  # of the last flight that was cleared as soon as it started
        self.tokens = 0
        self.cleared = 0
        """Calls, so far."""

    def __len__(self) -> int:
        return len(self._flights)

    def rate(self, now: float) -> float:
        """In tokens a second. It sinks for as long as the oldest prompt is overdue."""
        rate = self._rate.value()
        if head := next(iter(self._flights), None):
            return self._rate.value(max(now - self._since - _weight(head) / rate, 0.0))
        return rate

    def progress(self, now: float) -> float:
        """Tokens of the oldest prompt that have probably been computed by now."""
        head = next(iter(self._flights), None)
        if head is None or head.started is None:
            return 0.0
        return min((now - self._since) * self._rate.value(), head.fresh)

    def seconds(self, now: float) -> float:
        """How long it will take to clear."""
        return (self.tokens - self.progress(now)) / self.rate(now)

    def stalled_for(self, now: float) -> float:
        """How long the oldest flight has waited in the engine with no prefill ahead of it."""
        head = next(iter(self._flights), None)
        if head is None or head.started is not None:
            return 0.0
        return now - max(self._since, self._prefill_ends)

    def prefill_guess(self, flight: Flight) -> float:
        """Seconds that a prompt takes, for a call that gives no sign of it."""
        return flight.fresh / FIRST_GUESS_RATE

    def add(self, flight: Flight, now: float) -> None:
        if not self._flights:
            self._since = now
        self._flights[flight] = None
        self.tokens += _weight(flight)

    def clear(self, flight: Flight, now: float) -> None:
        if flight in self._flights:
            self.discard(flight)
            self.cleared += 1
            self._rate.add(_weight(flight), now - self._since)
            self._since = now

    def discard(self, flight: Flight) -> None:
        if flight in self._flights:
            del self._flights[flight]
            self.tokens -= _weight(flight)

    def report(self, waiting: int, unseen: int, asked: float, settle: float, now: float) -> None:
        """Take in a scrape begun at `asked`: all but the newest `waiting` flights have started.

        The engine's gauges also lacked `unseen` of our flights. Those sent within `settle` seconds
        of the scrape are taken to be on their way still.
        """
        sent = [flight for flight in self._flights if flight.sent <= asked]
        waiting += sum(flight.sent > asked - settle for flight in islice(reversed(sent), unseen))
        started = sent[: max(len(sent) - waiting, 0)]
        for flight in started:
            if flight.started is None:
                flight.started = now
            # Prompts are computed in order. A stream will tell when the newest is done.
            if flight is not started[-1] or not flight.ticket.demand.streamed:
                flight.prefilled = self._prefill_ends = now + self.prefill_guess(flight)
                self.clear(flight, now)
            elif not waiting and self._silent(flight, 2 * settle, now):
                flight.prefilled = now
                self.discard(flight)

    def _silent(self, flight: Flight, margin: float, now: float) -> bool:
        """Whether it has run so long that it must be holding output back, as for a tool call."""
        expected = _weight(flight) / self._rate.value()
        return len(self._flights) == 1 and now - self._since > OVERDUE * expected + margin


def _weight(flight: Flight) -> int:
    return flight.fresh + CALL_TOKENS
