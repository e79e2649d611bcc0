"""The listener that clients call: one attempt, from its request to its log line."""

import asyncio
import itertools
import logging
import re
from collections.abc import Callable
from datetime import UTC, datetime
from time import monotonic

from gateway.api import cors, local
from gateway.api.errors import MEANINGS, error_reply
from gateway.api.eviction import Eviction
from gateway.api.identity import authenticate
from gateway.api.intake import Intake, priority_of
from gateway.api.relay import relay
from gateway.calls.call import Line
from gateway.core import Core
from gateway.http.message import Request
from gateway.http.writer import Writer
from gateway.policy.budget import Hold
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.telemetry import access_log
from gateway.telemetry import families as m
from gateway.telemetry.access_log import Record
from gateway.wire.endpoints import ENDPOINTS, Api

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Proxy:
    def __init__(self, core: Core) -> None:
        self.open = core.tally.samples[m.OPEN_ATTEMPTS]
        self.open[()] = 0
        self.sinks: list[Callable[[Record], None]] = []
        """Told of every attempt, as the access log is."""
        self._core = core
        self._intake = Intake(core)
        self._numbers = itertools.count()

    async def __call__(self, request: Request, writer: Writer) -> None:
        core, request_id = self._core, request.headers.get("x-request-id")
        if not (request_id and _REQUEST_ID.fullmatch(request_id)):
            request_id = f"req-{core.state.name}-{next(self._numbers)}"
        writer.headers = [
            ("x-request-id", request_id),
            ("request-id", request_id),  # where Anthropic's SDK looks
            *cors.headers(request, core.policy.cors),
        ]
        if core.stopping:
            writer.keep_alive = False
        if reply := local.unauthenticated(request, core):
            writer.send(*reply)
        else:
            await self._attempt(request, writer, request_id)

    async def _attempt(self, request: Request, writer: Writer, request_id: str) -> None:
        core, arrived, line, refusal = self._core, monotonic(), None, None
        record = Record(datetime.now(UTC), request_id, outcome="abandoned")
        path = request.path
        api = Api.MESSAGES if path.startswith("/v1/messages") else ENDPOINTS.get(path)
        eviction, slot = Eviction(writer), None
        self.open[()] += 1
        try:
            record.tenant, credential = authenticate(request.headers, core.policy)
            if reply := local.models(request, core):
                record.path, record.outcome, record.status = "/v1/models", "answered", 200
                writer.send(*reply)
                return
            account = core.scheduler.accounts[record.tenant]
            owner = (priority_of(request, account), account.name)
            slot = Hold(core.resources.attempts, owner, eviction)
            writer.peer.busy()
            if core.resources.connections.kept > core.resources.attempts.limit:
                writer.keep_alive = False  # which leaves the spare ones for new callers
            slot.require(1)
            memory = Hold(core.resources.memory, owner, eviction)
            line = await self._connect(request, writer, credential, memory, record)
            eviction.reader, line.reader.on_evict = line.reader, eviction
            reply = await line.reader.reply()
            record.status = reply.status
            refusal = await relay(writer, reply, line, api, core.policy.timeouts.write)
        except Refused as refused:
            _refuse(writer, refusal := refused.refusal, api)
        except asyncio.CancelledError:
            if not (eviction.caused_cancellation() and (refusal := eviction.refusal)):
                raise
            _refuse(writer, refusal, api)
        except ConnectionError:
            writer.close(patience=0)
        except Exception:
            log.exception("request %s failed inside the gateway", request_id)
            _refuse(writer, refusal := Refusal(Reason.INTERNAL_ERROR), api)
        finally:
            self.open[()] -= 1
            eviction.disarm()
            if slot is not None:
                slot.release()
                writer.peer.idle()
            if line is not None:
                line.hang_up()
                if line.reader.complete:
                    record.outcome = "delivered" if (record.status or 0) < 300 else "replica_error"
            record.seconds = round(monotonic() - arrived, 4)
            self._report(record, request, line, refusal)

    async def _connect(
        self, request: Request, writer: Writer, credential: str, memory: Hold, record: Record
    ) -> Line:
        """A new call takes over the body and its hold. An attempt that joins one drops both."""
        core, line = self._core, None
        try:
            account = core.scheduler.accounts[memory.owner[1]]
            attempt = await self._intake.read(request, writer, account, credential, memory)
            record.path, record.pool = request.path, attempt.pool
            record.model = attempt.summary.model and attempt.summary.model[:256]
            record.priority, record.retry = attempt.priority.label, attempt.caller.retries or None
            line = await core.switchboard.connect(attempt)
            return line
        finally:
            if line is None or line.joined:
                memory.release()

    def _report(
        self, record: Record, request: Request, line: Line | None, refusal: Refusal | None
    ) -> None:
        core, tenant = self._core, record.tenant or ""
        samples = core.tally.samples
        if line is not None:
            _describe_call(record, line)
        if refusal is not None:
            status = MEANINGS[refusal.reason][0]
            record.outcome = "failed" if record.status or status in (500, 502, 504) else "refused"
            record.status, record.reason = record.status or status, refusal.reason
            record.limit = refusal.detail or record.limit
            samples[m.REFUSALS][tenant, refusal.reason] += 1
        if record.joined:
            samples[m.JOINED][tenant, record.joined] += 1
        if record.outcome and record.outcome != "answered":
            samples[m.ATTEMPTS][tenant, record.outcome] += 1
        if (parent := request.headers.get("traceparent")) and _TRACEPARENT.fullmatch(parent):
            record.traceparent = parent
        if core.policy.access_log:
            access_log.write(record)
        for sink in self.sinks:
            sink(record)


def _refuse(writer: Writer, refusal: Refusal, api: Api | None) -> None:
    if writer.begun:  # too late for another status
        writer.close(patience=0)
    else:
        writer.send(*error_reply(refusal, api))


def _describe_call(record: Record, line: Line) -> None:
    record.call_id, record.joined = line.call_id, line.joined
    if (call := line.call) is None:
        return
    ticket = call.ticket
    record.pool, record.would = ticket.pool, ticket.would or None
    record.wait = round(monotonic() - ticket.opened if call.waited is None else call.waited, 4)
    record.limit = str(ticket.held_by) if ticket.held_by else None
    if call.flown is not None:
        record.replica, record.executions = call.flown.replica, call.executions
    if usage := call.usage_to_log():
        record.prompt_tokens, record.output_tokens = usage.prompt, usage.output
        record.estimated = usage.estimated or None
