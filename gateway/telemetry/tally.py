"""Counts what happens to calls. Every label comes from the policy or from a fixed list."""

from time import monotonic

from gateway.calls.call import Call
from gateway.policy.scheduler import Scheduler
from gateway.policy.ticket import Flight, Landing, Ticket
from gateway.telemetry import families as m
from gateway.telemetry.samples import Samples
from gateway.wire.usage import Usage


class Tally:
    def __init__(self, scheduler: Scheduler) -> None:
        self.samples = Samples()
        self._scheduler = scheduler

    def opened(self, ticket: Ticket) -> None:
        tenant = ticket.account.name
        self.samples[m.CALLS][tenant, ticket.pool] += 1
        if ticket.unattainable:
            self.samples[m.UNATTAINABLE][tenant, "ttft"] += 1
        if ticket.would:
            self.samples[m.OBSERVED][tenant, ticket.would] += 1

    def started(self, flight: Flight) -> None:
        ticket, tenant = flight.ticket, flight.ticket.account.name
        self.samples.observe(m.QUEUE_WAIT, (tenant, ticket.pool), flight.sent - ticket.opened)
        tpot = ticket.account.settings.slo.tpot
        if tpot and self._scheduler.where(flight)[1].gate.pace.unattainable(tpot):
            self.samples[m.UNATTAINABLE][tenant, "tpot"] += 1

    def fell_back(self, call: Call) -> None:
        self.samples[m.FALLBACKS][call.ticket.account.name, call.request.pool] += 1

    def landed(self, flight: Flight, landing: Landing) -> None:
        self.samples[m.EXECUTIONS][flight.ticket.pool, flight.replica, landing] += 1

    def failed_over(self, ticket: Ticket, *, continued: bool) -> None:
        self.samples[m.FAILOVERS][ticket.pool, "continued" if continued else "restarted"] += 1

    def delivered(self, call: Call) -> None:
        ticket, flight, usage = call.ticket, call.flown, call.usage or Usage(0, 0)
        labels, slo = (ticket.account.name, ticket.pool), ticket.account.settings.slo
        first, last = call.first_output or ticket.opened, call.last_output or monotonic()
        if flight is not None and not ticket.demand.streamed:
            first = min(first, flight.prefilled)  # an estimate: the reply gives no sign of it
        met = call.on_time and not (slo.ttft and first - ticket.opened > slo.ttft)
        self.samples.observe(m.FIRST_TOKEN, labels, first - ticket.opened)
        if (later := usage.output / ticket.demand.choices - 1) >= 1:
            self.samples.observe(m.TIME_PER_TOKEN, labels, (last - first) / later)
            met = met and not (slo.tpot and (last - first) / later > slo.tpot)
        self.samples[m.DELIVERED][*labels, "met" if met else "missed"] += 1
        self.samples[m.TOKENS][*labels, "prompt"] += usage.prompt
        self.samples[m.TOKENS][*labels, "output"] += usage.output
        if usage.estimated:
            self.samples[m.ESTIMATED][labels] += 1

    def written_off(self, call: Call) -> None:
        reply = call.output.reply
        if (usage := call.usage) is not None and not (reply and reply.status >= 300):
            labels = (call.ticket.account.name, call.ticket.pool)
            self.samples[m.UNCOLLECTED][labels] += 1
            self.samples[m.WASTED][labels] += usage.total
