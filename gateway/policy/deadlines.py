"""By when a call must start, from what its client will wait and what starting takes on this pool.

Nothing is given up on for an objective that an idle replica would miss too. And since a forecast
can be wrong, every attempt may wait a good part of its time whatever the forecast says.
"""

import math

from gateway.policy.averages import Trend
from gateway.policy.backlog import FIRST_GUESS_RATE
from gateway.policy.ticket import Flight, Landing, Patience, Ticket

ERRORS = 3  # mean errors of margin on a forecast, which covers about 99 in 100
LEAST_WAIT = 0.2  # of the time allowed
MOST_WAIT = 0.95  # of a client's timeout: the refusal has to reach it first


class Forecast:
    """Times from dispatch, learned from the pool's own calls."""

    def __init__(self) -> None:
        self._first_token = Trend(1 / FIRST_GUESS_RATE)
        self._first_token_alone = Trend(1 / FIRST_GUESS_RATE)
        self._whole = Trend()

    @property
    def typical_call(self) -> float:
        return self._whole.y

    def first_token(self, prompt: float) -> float:
        return self._first_token.at(prompt) + ERRORS * self._first_token.error

    def first_token_when_idle(self, prompt: float) -> float:
        usual, alone = self._first_token, self._first_token_alone
        if alone.count:
            return min(usual.at(prompt), alone.at(prompt))
        return usual.at(prompt) if usual.count else 0.0

    def whole(self, output: float) -> float:
        return self._whole.at(output) + ERRORS * self._whole.error

    def saw_first_token(self, flight: Flight, seconds: float) -> None:
        self._first_token.add(flight.fresh, seconds)
        if not flight.company:
            self._first_token_alone.add(flight.fresh, seconds)

    def saw_end(self, flight: Flight, now: float) -> None:
        self._whole.add(flight.ticket.output, now - flight.sent)
        if flight.first_token is None and flight.prefilled < math.inf:
            self.saw_first_token(flight, min(flight.prefilled, now) - flight.sent)

    def forget_waits(self) -> None:
        """Times under `mode: observe` include the engines' queues, except for calls run alone."""
        self._first_token, self._whole = Trend(1 / FIRST_GUESS_RATE), Trend()


def set_deadlines(
    ticket: Ticket, patience: Patience, forecast: Forecast, prompt: float, now: float
) -> None:
    """Time a ticket by its newest attempt. `prompt` is the part that no replica has cached."""
    settings = ticket.account.settings
    lead = forecast.first_token(prompt)
    useful = longest = settings.max_wait  # waits after which this attempt is: of no use, refused
    if patience.timeout:
        needed = lead if ticket.demand.streamed else forecast.whole(ticket.output)
        useful = min(useful, _wait(patience.timeout, needed))
        # Starting later still is no waste if the next attempt will adopt the call.
        adopted = patience.attempts_left and settings.coalescing
        longest = min(longest, patience.timeout * MOST_WAIT) if adopted else useful
    on_time = useful
    if ttft := settings.slo.ttft:
        ticket.unattainable = forecast.first_token_when_idle(prompt) > ttft
        if not ticket.unattainable:
            on_time = min(on_time, _wait(ttft, lead))
    ticket.drops = settings.drops_late and not ticket.unattainable
    if ticket.drops:
        ticket.due = ticket.last_chance = ticket.wait_until = now + on_time
        return
    ticket.wait_until = now + longest
    # Halfway through the last attempt, so that others in the same plight do not crowd it out.
    ticket.last_chance = now + max(patience.attempts_left * longest + useful / 2, on_time)
    ticket.due = min(ticket.due, now + on_time)


def set_second_wait(ticket: Ticket, landing: Landing, now: float) -> None:
    """A call goes back to the queue, and has `max_wait` again after each replica that took it.

    Only a call that no replica has taken is still dropped at its deadline.
    """
    if landing.ran or not (ticket.requeued or ticket.drops):
        ticket.drops, ticket.wait_until = False, now + ticket.account.settings.max_wait
    ticket.requeued = True


def _wait(allowed: float, needed: float) -> float:
    return min(max(allowed - needed, allowed * LEAST_WAIT), allowed * MOST_WAIT)
