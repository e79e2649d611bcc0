"""Whether an engine is working on its calls, and which of them to stop waiting for.

Silence on one call proves little: an unstreamed call is silent until it ends, and so is a long
prefill. So a call is judged by its engine, which progresses while any call has output or any of its
work counters moves. Passing a probe is not progress, unless the engine offers nothing better.
"""

from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto

from gateway.config.schema import Timeouts
from gateway.policy.health import Health
from gateway.policy.load import Load
from gateway.policy.ticket import Flight

STOPPING = 2.0  # seconds of being both down and silent after which an engine has stopped
SLOWEST_PREFILL = 200  # prompt tokens a second, as on a CPU
FIRST_STEP = 4096  # prompt tokens that an engine may compute before its gauges move

_UNKNOWN = Load()


class Stall(Enum):
    FINISHED = auto()
    """The reply is whole, but the engine leaves its body open."""
    HUNG = auto()
    STOPPED = auto()
    """The engine is down and has gone silent, as vLLM does on SIGTERM."""
    IDLE = auto()
    """For `timeouts.idle`, a stream has been silent, or an engine has shown nothing at all."""


class Progress:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._load = self._last_known = _UNKNOWN
        self._moved = 0.0
        self._counted = 0.0  # when a scrape last had a token counter
        self._had_calls = False

    def report(self, load: Load, now: float) -> None:
        """Take in a scrape, which is empty if it failed."""
        self._load = load
        if self._counts:
            self._counted = now
        if load != _UNKNOWN:
            if _work(load) != _work(self._last_known):
                self._moved = now
            self._last_known = load

    def excuse(self, now: float) -> None:
        """The gateway could not look, so the engine is not held to account for the time so far."""
        self._moved = now

    def stalled(
        self,
        flights: Collection[Flight],
        timeouts: Timeouts,
        now: float,
        can_move: Callable[[Flight], bool],
    ) -> Iterator[tuple[Flight, Stall]]:
        """Call it several times a second."""
        if flights and not self._had_calls:
            self._moved = max(self._moved, min(flight.sent for flight in flights))
        self._had_calls = bool(flights)
        if any(flight.backed_up for flight in flights):
            self._moved = now  # an engine may do nothing while one of its readers is slow
        silence = now - self._progressed
        hung = silence > timeouts.stall and self._hung(flights, timeouts, now, can_move)
        stopped = silence > STOPPING and self._health.down_since(now - STOPPING)
        for flight in flights:
            if flight.backed_up:
                continue
            if now >= flight.ends_by:
                yield flight, Stall.FINISHED
            elif hung:
                yield flight, Stall.HUNG
            elif stopped and now - flight.sent > STOPPING and _gains(flight, can_move):
                yield flight, Stall.STOPPED
            elif now - self._idle_since(flight) > timeouts.idle:
                yield flight, Stall.IDLE

    @property
    def _progressed(self) -> float:
        return max(self._moved, self._health.alive_at)

    def _idle_since(self, flight: Flight) -> float:
        """An unstreamed call is idle only on an engine with no progress and no token counter.

        Such an engine is never found hung while it passes its probe, so this is the call's bound.
        """
        own = max(flight.sent, flight.last_token)
        return own if flight.ticket.demand.streamed else max(own, self._progressed, self._counted)

    @property
    def _counts(self) -> bool:
        return self._load.generated is not None or self._load.steps is not None

    def _hung(
        self,
        flights: Collection[Flight],
        timeouts: Timeouts,
        now: float,
        can_move: Callable[[Flight], bool],
    ) -> bool:
        empty = self._load.running == 0 and not self._load.waiting
        shows_steps = empty or self._last_known.kv_usage is not None  # it grows chunk by chunk
        stalled_at = self._progressed + timeouts.stall  # a later call cannot explain the silence
        for flight in flights:
            prompt = min(flight.fresh, FIRST_STEP) if shows_steps else flight.fresh
            prefilling = flight.first_token is None and now - flight.sent < prompt / SLOWEST_PREFILL
            if prefilling and flight.sent <= stalled_at:
                return False
        if self._counts or empty:
            return True
        # Any answer will do. An engine with no metrics may not even answer while it computes, so
        # it keeps calls that have nowhere else to go.
        if now - self._health.answered_at <= timeouts.stall:
            return False
        return self._last_known != _UNKNOWN or any(map(can_move, flights))


def _work(load: Load) -> tuple[float | None, ...]:
    """Call counts are left out, since they also move as calls pile up."""
    return load.generated, load.steps, load.kv_usage, load.prefix_queries, load.preemptions


def _gains(flight: Flight, can_move: Callable[[Flight], bool]) -> bool:
    """Whether to leave an engine that may yet be finishing its calls, unseen."""
    if flight.first_token is None:
        return can_move(flight)
    return not flight.ticket.demand.tools  # an engine may hold a tool call back until it is whole
