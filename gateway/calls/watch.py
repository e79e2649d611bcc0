"""Times an attempt until its first output, with one timer.

Its call is moved to the fallback when it would be late. The attempt is refused when its wait is up,
and closed when its client must have gone, since a load balancer may be hiding the disconnect.
"""

import asyncio
import math
from time import monotonic

from gateway.calls.call import Call, Line
from gateway.calls.dispatcher import Dispatcher
from gateway.policy.reasons import Reason, Refusal

CONFIRMED_WITHIN = 0.05  # the usual time for the fleet to agree to a slot


def watch(line: Line, call: Call, dispatcher: Dispatcher) -> None:
    gone_at = monotonic() + (line.caller.silence or math.inf)
    _look(line, call, dispatcher, call.ticket.wait_until, gone_at)


def _look(line: Line, call: Call, dispatcher: Dispatcher, refuse_at: float, gone_at: float) -> None:
    ticket, scheduler, now, wake = call.ticket, dispatcher.scheduler, monotonic(), gone_at
    if call.ended or call.output.reply is not None:
        return
    if ticket.waiting:
        verdict = scheduler.review(ticket, math.inf if ticket.requeued else refuse_at, now)
        dispatcher.settle()
        if isinstance(verdict, Refusal):
            line.reader.fail(verdict)
            return
        wake = min(wake, verdict)
    if call.flight and call.flight.slot and not call.flight.slot.confirmed:
        wake = min(wake, now + CONFIRMED_WITHIN)  # it may yet have to wait
    if now >= gone_at:
        line.reader.fail(Refusal(Reason.CLIENT_TIMEOUT))
    elif wake < math.inf:
        loop, delay = asyncio.get_running_loop(), max(wake - now, 0.001)
        line.timer = loop.call_later(delay, _look, line, call, dispatcher, refuse_at, gone_at)
