"""Whether one replica can start one call now.

Four things can be short, and each has its own file: prefill (`backlog`), KV (`memory`), time per
token (`pace`) and a plain number of calls (`seats`). The gate feeds them every dispatch, token,
completion and scrape, and is open when all are. A signal that is missing or stale closes nothing:
the others, which rest on what the gateway sees itself, take over.
"""

import math
from typing import NamedTuple

from gateway.policy.averages import Average
from gateway.policy.backlog import Backlog
from gateway.policy.load import Load
from gateway.policy.memory import Memory
from gateway.policy.pace import Pace
from gateway.policy.prefixes import Cache
from gateway.policy.seats import LatencyLimit, Slots
from gateway.policy.ticket import Flight, Ticket

HORIZON = 0.1  # seconds of prefill kept in the engine, unless its steps or scrapes take longer
HORIZONS_PER_TTFT = 10  # or less, if a first-token objective is tight
SMALL = 4  # a call this many times smaller than another is hardly in its way
EMPTY = 0.05  # of KV
FIRST_CALLS = 4
STARVED = 1.0  # seconds without room, after which traffic that bypasses the gateway must share
FOREIGN_PER_OURS = 3  # and then the gateway has a quarter of the calls
CACHED_STRETCH = 2  # further horizons that it is worth queueing where the whole prompt is cached
SEATS_BELOW_A_BETTER_CLASS = 0.9  # the share of them that a lower class may fill
PREFILL_SPEEDUP = 32  # roughly how many prompt tokens take as long as one output token


class Shortage(NamedTuple):
    what: str
    value: float
    of_size: bool = False
    """A smaller call might fit."""

    def __str__(self) -> str:
        return f"{self.what}={self.value:.3g}"


class Elsewhere(NamedTuple):
    """What other gateways have on a replica."""

    flights: int = 0
    unreported: float = 0.0


class Gate:
    def __init__(self) -> None:
        self.flights: dict[Flight, float | None] = {}  # with the objective that each entered under
        self.load = Load()
        self.elsewhere = Elsewhere()
        self.backlog = Backlog()
        self.memory = Memory(self.flights)
        self.pace = Pace()
        self.cache = Cache()
        self.least_horizon = HORIZON
        self.foreign = 0.0
        """Calls on the replica that came through no gateway."""
        self._slots = Slots()
        self._latency = LatencyLimit()
        self._streams = 0
        self._ended = 0  # since the last scrape
        self._asked = 0.0
        self._scrape_interval = Average(4)
        self._generated = 0.0  # the engine's token counter
        self._counted_at = 0.0  # when that last moved
        self._timed_from = 0.0  # the same, or later if fewer than two calls have been running
        self._quickest_start = math.inf
        self._closed_since = math.inf

    @property
    def calls(self) -> float:
        return len(self.flights) + self.elsewhere.flights + self.foreign

    @property
    def blind(self) -> bool:
        """Whether the engine fails to say how many calls it has waiting."""
        return self.load.waiting is None

    @property
    def horizon(self) -> float:
        """Long enough to span the time from sending a call to learning that it has started."""
        if self.blind:
            return max(self.least_horizon, 2 * self._quickest_start)
        # A stream tells of its start itself. Any other call's shows only in a scrape.
        news = self._scrape_interval.mean
        if self._streams:
            news = min(self._quickest_start, HORIZON / 2)
        return max(self.least_horizon, 2.5 * self.pace.seconds, 2 * news)

    @property
    def paced(self) -> bool:
        """Whether the time per token is being measured as it happens."""
        counted = self.load.generated is not None and bool(self.load.running)
        return self._streams > 0 or counted

    def plan(self, ticket: Ticket, replica: str, now: float) -> Flight:
        """The flight that a ticket would be here."""
        fresh = private = ticket.prompt
        if ticket.demand.prefix:
            fresh = round(fresh * (1 - self.cache.cached(ticket.demand)))
            if self.load.prefix_hits:  # only an engine that has shown a prefix cache shares KV
                private = round(private * (1 - self.cache.in_use(ticket.demand)))
        guessed = ticket.demand.chars > 0 and not ticket.lengths.calibrated
        return Flight(ticket, replica, now, fresh, private, len(self.flights), guessed)

    def shortage(self, flight: Flight, headroom: float, now: float) -> Shortage | None:
        """What the replica lacks, if it must keep room for a better call of `headroom` tokens."""
        shortage = None if self._idle() else self._shortage(flight, headroom, now)
        if shortage is None:
            self._closed_since = math.inf
            return None
        self._closed_since = min(self._closed_since, now)
        crowded_out = FOREIGN_PER_OURS * (self.calls - self.foreign) <= self.foreign
        return None if crowded_out and now - self._closed_since >= STARVED else shortage

    def _idle(self) -> bool:
        # A KV figure from before its last call ended says little about an empty replica.
        empty = self.memory.ceiling if self._ended else EMPTY
        return not self.calls and (self.load.kv_usage or 0) < empty

    def _shortage(self, flight: Flight, headroom: float, now: float) -> Shortage | None:
        ticket, horizon = flight.ticket, self.horizon
        cached = 1 - flight.fresh / ticket.prompt if ticket.prompt else 0
        allowed = horizon * (1 + CACHED_STRETCH * cached)
        if self.backlog and (seconds := self.backlog.seconds(now)) > allowed:
            return Shortage("prefill_backlog_seconds", seconds)
        # An engine that counts calls and not KV has few slots, maybe: a cold start feels its way.
        slotted = self.load.kv_usage is None and not self.blind
        if slotted and len(self.backlog) >= (most := max(FIRST_CALLS, self.backlog.cleared)):
            return Shortage("unstarted_calls", most)
        if self.pace.seconds > self.pace.target(ticket.account.settings.slo.tpot) and self.paced:
            return Shortage("seconds_per_token", self.pace.seconds)
        seats = self._slots.limit(horizon, now)
        if self._judged_by_latency(ticket):
            seats = min(seats, self._latency.limit(now))
        usable = seats * SEATS_BELOW_A_BETTER_CLASS if headroom else seats
        if self.calls + 0.5 > usable:  # to the nearest seat
            return Shortage("learned_concurrency", seats)
        need = self.memory.prompt(flight) + ticket.output
        kv = self.memory.projected(need + min(headroom, SMALL * need) + self.elsewhere.unreported)
        return Shortage("kv_projected", kv, of_size=True) if kv > self.memory.ceiling else None

    def _judged_by_latency(self, ticket: Ticket) -> bool:
        """Whether nothing but finished calls can show that the engine is falling behind."""
        if ticket.demand.streamed:
            return self.blind and self._quickest_start == math.inf
        return self.blind or (self.load.generated is None and self.pace.target() < math.inf)

    def depart(self, flight: Flight, now: float) -> None:
        """A planned flight is being sent."""
        ticket = flight.ticket
        if not self.flights:
            self._latency.woke(now)
        self.flights[flight] = objective = ticket.account.settings.slo.tpot
        self.pace.enter(objective)
        self.memory.add(flight)
        if ticket.demand.prefix:
            self.cache.enter(ticket.demand, flight.fresh + ticket.output, self.load.kv_capacity)
        if self.blind:
            self._assume_started(flight, now)
        if ticket.demand.streamed or not self.blind:
            self.backlog.add(flight, now)

    def output(self, flight: Flight, tokens: int, now: float) -> None:
        """A stream has produced `tokens` more."""
        if flight.first_token is None:
            flight.first_token = now
            flight.prefilled = min(flight.prefilled, now)
            self._streams += 1
            self.backlog.clear(flight, now)
            self._slots.ran(self._streams + self.elsewhere.flights)
            if not flight.company or now - flight.sent < self._quickest_start:
                self._quickest_start = now - flight.sent
        else:
            steps = tokens / flight.ticket.demand.choices
            seconds, alone = (now - flight.last_token) / steps, len(self.flights) == 1
            self.pace.add(seconds, steps, self._streams, alone=alone)
        flight.last_token = now
        flight.tokens += tokens

    def finished(self, flight: Flight, output: int, now: float) -> None:
        """A flight has ended well, and is about to be removed."""
        self.backlog.clear(flight, now)
        self._slots.accepted(flight.company + 1 + self.elsewhere.flights)
        if flight.first_token is not None:  # a stream has been timed token by token
            return
        steps = max(output / flight.ticket.demand.choices, 1)
        among = (flight.company + 1 + len(self.flights)) / 2
        if not self.paced and steps > 1:  # a single step, as of an embedding, is all prefill
            seconds = (now - (flight.started or flight.sent)) / steps
            self.pace.add(seconds, 1, among, alone=among <= 1)
        slowness = max(now - flight.sent, 1e-6) / (steps + flight.fresh / PREFILL_SPEEDUP)
        self._latency.finished(slowness, among, self.pace.target(), now, blind=self.blind)
        if self.blind:
            self._slots.ran(flight.company + 1 + self.elsewhere.flights)

    def refused(self, now: float) -> None:
        """The replica said that it is busy, to a flight that is about to be removed."""
        self._slots.full_at(self.calls - 1, now, queues=False)

    def remove(self, flight: Flight, now: float) -> None:
        self.pace.leave(self.flights.pop(flight))
        self.backlog.discard(flight)
        self.memory.remove(flight)
        self.cache.leave(flight.ticket.demand)
        self._slots.ended(now)
        self._streams -= flight.first_token is not None
        self._ended += 1

    def report(self, load: Load, asked: float, now: float) -> None:
        """Take in a scrape that was begun at `asked`. An empty `Load` says that there is none."""
        if self._closed_since < self._asked:  # only then are scrapes made as fast as they can be
            self._scrape_interval.add(min(asked - self._asked, STARVED))
        self._time_steps(load, asked)
        if load.waiting is None and not self.blind:
            for flight in self.flights:
                self._assume_started(flight, now)
        self.load, self._asked = load, asked
        ours = sum(flight.sent <= asked for flight in self.flights) + self.elsewhere.flights
        present = round((load.running or 0) + (load.waiting or 0))
        self.foreign, self._ended = max(present - ours - self._ended, 0), 0
        if load.waiting is not None:
            unseen = 0 if load.running is None else max(ours - present, 0)
            self.backlog.report(round(load.waiting), unseen, asked, self.horizon / 2, now)
        if load.running:
            self._slots.ran(load.running)
            if load.waiting and self.backlog.stalled_for(now) > 3 * self.horizon:
                self._slots.full_at(load.running, now, queues=True)
        self.memory.report(load, self.backlog.progress(asked), self.pace.seconds, asked)

    def _assume_started(self, flight: Flight, now: float) -> None:
        flight.started = flight.started or now
        if not flight.ticket.demand.streamed:
            self.backlog.discard(flight)
            flight.prefilled = min(flight.prefilled, now + self.backlog.prefill_guess(flight))

    def _time_steps(self, load: Load, asked: float) -> None:
        """With no stream to time, the engine's token counter gives the time per token."""
        if load.generated is None:
            return
        tokens, self._generated = load.generated - self._generated, load.generated
        running = min(load.running or 0, self.load.running or 0)
        if tokens > 0 and not self._streams:
            if running > 1:
                seconds = (asked - self._timed_from) * running / tokens
                self.pace.add(seconds, tokens, running, alone=False)
            elif running and self._decoding_alone():
                self.pace.add((asked - self._counted_at) / tokens, tokens, 1, alone=True)
        if tokens:
            self._counted_at = asked
        if tokens or running <= 1:
            self._timed_from = asked

    def _decoding_alone(self) -> bool:
        """Whether there is one flight, whose prompt was done when the counter last moved."""
        return len(self.flights) == 1 and next(iter(self.flights)).sent < self._counted_at
