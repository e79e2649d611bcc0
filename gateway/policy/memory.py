"""Whether a call fits in a replica's KV cache, now and until the calls in flight have finished.

The projection is the engine's last figure, plus what was sent and does not show in it yet, plus
the growth to come. Each call is given a length from the recent outputs that were longer than it is
now, and growth is taken at its peak rather than summed, since calls that finish early make room for
the others (as in LightLLM's past-future scheduler).

Some engines refresh their gauges only every few seconds. So a figure is taken to date from the
scrape that first showed it, however often it is repeated.
"""

from collections.abc import Collection

from gateway.policy.averages import Average
from gateway.policy.load import Load
from gateway.policy.ticket import Flight

CEILING = 0.98  # blocks are rounded up, and every figure here is an estimate
CAUTION_PER_PREEMPTION = 0.02
MAX_CAUTION = 0.3
MAX_UNDERESTIMATE = 4.0  # a token is at least a byte, and the first guess is four
LEAST_CAPACITY = 2048  # tokens: a cache holds at least one context
_GOLDEN = 0.618033988749895  # its multiples spread evenly over 0 to 1


class Memory:
    def __init__(self, flights: Collection[Flight]) -> None:
        self._flights = flights
        self._load = Load()
        self._asked = 0.0
        self._moved = 0.0  # when the engine's figure last changed
        self._freed = 0.0  # tokens in that figure whose flights have ended since
        self._resting = 0.0  # the part of that figure which is not due to our flights
        self._share = Average(16)  # of the cache that one token takes, if the engine does not say
        self._underestimate = Average(16)  # of prompts whose size is only guessed
        self._caution = 0.0
        self._growth = 0.0
        self.unreported = 0.0
        """Tokens that were sent and do not show in the engine's figure yet."""

    @property
    def ceiling(self) -> float:
        return CEILING - self._caution

    def prompt(self, flight: Flight) -> float:
        """The KV that its prompt takes. The engine's figure corrects what no reply has."""
        if not (flight.guessed and self._load.kv_capacity):
            return flight.private
        return flight.private * (self._underestimate.mean or MAX_UNDERESTIMATE)

    def projected(self, more: float = 0.0) -> float:
        """The share of the cache in use at the coming peak, with `more` tokens."""
        usage, capacity = self._load.kv_usage, self._load.kv_capacity
        if usage is None:
            return 0.0
        tokens = self.unreported + self._growth + more
        return usage + (tokens / capacity if capacity else tokens * self._share.mean)

    def add(self, flight: Flight) -> None:
        self.unreported += self.prompt(flight)
        self._growth += flight.ticket.output

    def remove(self, flight: Flight) -> None:
        """What a reported flight frees is already allowed for in the peak."""
        if flight.sent > self._asked:
            self.unreported = max(self.unreported - self.prompt(flight), 0.0)
            self._growth = max(self._growth - flight.ticket.output, 0.0)
        if flight.prefilled <= self._moved:
            self._freed += flight.private + flight.tokens
        self._caution *= 0.98

    def report(self, load: Load, computed: float, pace: float, asked: float) -> None:
        """Take in a scrape begun at `asked`. It shows `computed` tokens of a prompt in work."""
        before = self._load
        if before.preemptions is not None and (load.preemptions or 0) > before.preemptions:
            self._caution = min(self._caution + CAUTION_PER_PREEMPTION, MAX_CAUTION)
        if load != before:
            self._moved, self._freed = asked, 0.0
        self._load, self._asked = load, asked
        self.unreported = self._growth = 0.0
        if load.kv_usage is None:
            return
        self._resting = min(self._resting, load.kv_usage) if self._flights else load.kv_usage
        known = guessed = pending = 0.0
        futures = []
        for flight in self._flights:
            ticket, generated = flight.ticket, generated_by(flight, pace, asked)
            if flight.prefilled > self._moved:
                pending += flight.private
                self.unreported += self.prompt(flight) + generated
            elif flight.guessed:
                known, guessed = known + generated, guessed + flight.private
            else:
                known += flight.private + generated
            quantile = ticket.number * _GOLDEN % 1
            remaining = ticket.lengths.remaining(ticket.demand, generated, quantile)
            futures.append((remaining, self.prompt(flight) + generated))
        self.unreported = max(self.unreported - computed - self._freed, 0.0)
        self._growth = _peak_growth(futures)
        if not load.kv_capacity:
            if load.kv_usage and known + guessed > pending:
                share = (load.kv_usage - self._resting) / (known + guessed + computed)
                self._share.add(min(share, 1 / LEAST_CAPACITY))
        elif guessed > pending:
            factor = (load.kv_usage * load.kv_capacity - known) / (guessed + computed)
            self._underestimate.add(min(max(factor, 1.0), MAX_UNDERESTIMATE))


def generated_by(flight: Flight, pace: float, now: float) -> float:
    """A stream's tokens are counted. An unstreamed call's follow from its age."""
    demand = flight.ticket.demand
    if demand.streamed or not pace or flight.prefilled > now:
        return flight.tokens
    steps = (now - flight.prefilled) / pace
    return (steps if demand.ceiling is None else min(steps, demand.ceiling)) * demand.choices


def _peak_growth(futures: list[tuple[float, float]]) -> float:
    """From each flight's (tokens to come, tokens held): how far their total will rise."""
    peak = freed = 0.0
    alive = len(futures)
    for remaining, held in sorted(futures):
        peak = max(peak, alive * remaining - freed)
        freed += held
        alive -= 1
    return peak
