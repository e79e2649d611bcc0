"""Whether a call fits in a replica's KV cache, now and until the calls in flight have finished.

The projection is the engine's last figure, plus what was sent and does not show in it yet, less
what has finished since, plus the growth to come. Growth is taken at its peak rather than summed,
since calls that finish early free room for the others (as in LightLLM's past-future scheduler).
"""

from collections.abc import Collection

from gateway.policy.averages import Average
from gateway.policy.load import Load
from gateway.policy.ticket import Flight

CEILING = 0.96  # blocks are rounded up, and every figure here is an estimate
CAUTION_PER_PREEMPTION = 0.02
MAX_CAUTION = 0.3
MAX_UNDERESTIMATE = 4.0  # a token is at least a byte, and the first guess is four


class Memory:
    def __init__(self, flights: Collection[Flight]) -> None:
        self._flights = flights
        self._load = Load()
        self._asked = 0.0
        self._observed = Average(16)  # of the cache's share that one estimated token takes
        self._caution = 0.0
        self._ahead = 0.0  # tokens to come beyond the engine's figure
        self.unreported = 0.0
        """Tokens that were sent and do not show in the engine's figure: for other gateways."""

    @property
    def ceiling(self) -> float:
        return CEILING - self._caution

    def projected(self, more: float = 0.0) -> float:
        """The share of the cache in use at the coming peak, with `more` tokens."""
        if self._load.kv_usage is None:
            return 0.0
        return self._load.kv_usage + (self._ahead + more) * self._per_token()

    def add(self, flight: Flight) -> None:
        self._ahead += flight.private + flight.ticket.output
        self.unreported += flight.private

    def remove(self, flight: Flight) -> None:
        if flight.sent > self._asked:
            self._ahead -= flight.ticket.output
        if not flight.ticket.demand.prefix or flight.sent > self._asked:
            self._ahead -= flight.private  # a long prompt may live on in calls that share it
        self._caution *= 0.98

    def report(self, load: Load, computed: float, pace: float, asked: float) -> None:
        """Take in a scrape begun at `asked`. It shows `computed` tokens of a prompt in work."""
        if (load.preemptions or 0) > (self._load.preemptions or 0) and self._asked:
            self._caution = min(self._caution + CAUTION_PER_PREEMPTION, MAX_CAUTION)
        self._load, self._asked = load, asked
        if load.kv_usage is None:
            self.unreported = 0.0
            return
        shown, unreported = 0.0, 0.0
        futures = []
        for flight in self._flights:
            generated = _generated(flight, pace, asked)
            if flight.prefilled <= asked:
                shown += flight.private + generated
            else:
                unreported += flight.private
            futures.append((_remaining(flight, generated), flight.private + generated))
        if load.kv_usage > 0.02 and shown > 2 * unreported:
            self._observed.add(load.kv_usage / (shown + computed))
        self.unreported = max(unreported - computed, 0.0)
        self._ahead = self.unreported + _peak_growth(futures)

    def _per_token(self) -> float:
        """What the engine states, corrected by what it shows: replies may report no usage."""
        if not self._load.kv_capacity:
            return self._observed.mean
        stated = 1 / self._load.kv_capacity
        return min(max(self._observed.mean, stated), MAX_UNDERESTIMATE * stated)


def _generated(flight: Flight, pace: float, now: float) -> float:
    """A stream's tokens are counted. An unstreamed call's follow from its age."""
    demand = flight.ticket.demand
    if demand.streamed or not pace or flight.prefilled > now:
        return flight.tokens
    steps = (now - flight.prefilled) / pace
    return (steps if demand.ceiling is None else min(steps, demand.ceiling)) * demand.choices


def _remaining(flight: Flight, generated: float) -> float:
    """Lengths have a long tail: a call that has outlived its estimate has a good way to go."""
    demand = flight.ticket.demand
    remaining = max(flight.ticket.output - generated, generated / 2)
    if demand.ceiling is None:
        return remaining
    return min(remaining, max(demand.ceiling * demand.choices - generated, 0))


def _peak_growth(futures: list[tuple[float, float]]) -> float:
    """From each flight's (tokens to come, tokens held): how far their total will rise."""
    peak = freed = 0.0
    alive = len(futures)
    for remaining, held in sorted(futures):
        peak = max(peak, alive * remaining - freed)
        freed += held
        alive -= 1
    return peak
