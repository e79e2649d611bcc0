"""One execution: a request to a replica, and a verdict on how its reply ended."""

import asyncio
from dataclasses import dataclass

from gateway.calls import blame
from gateway.calls.blame import Blame, Failure
from gateway.calls.call import Call
from gateway.calls.copier import Copier
from gateway.calls.output import Reply
from gateway.calls.resume import resume
from gateway.config.schema import Policy
from gateway.http.message import Broken
from gateway.policy.progress import Stall
from gateway.policy.reasons import Reason
from gateway.policy.ticket import Flight
from gateway.tasks import off_loop_if_large
from gateway.upstream.dialects import GENERIC
from gateway.upstream.member import Member
from gateway.wire import headers
from gateway.wire.edits import with_fields
from gateway.wire.replies import transcript_for
from gateway.wire.untrusted import Unreadable

FALLBACK_HEADER = "x-tidegate-fallback"


@dataclass(slots=True)
class Exchange:
    call: Call
    flight: Flight
    member: Member
    policy: Policy
    copier: Copier

    async def run(self) -> Failure | None:
        flight, engine = self.flight, self.member.engine
        deadline = engine.deadlines[flight] = asyncio.timeout(self.policy.timeouts.call)
        try:
            async with deadline:
                await self._exchange_with_usage()
        except Failure as failure:
            return failure
        except Unreadable as error:
            return Failure(Blame.CLIENT, f"the JSON body: {error}", Reason.INVALID_REQUEST)
        except (Broken, TimeoutError) as error:
            if self.call.said_all:
                return None  # only what follows the finish was lost
            if isinstance(error, Broken):
                return blame.disconnected(error)
            stall = engine.stalls.get(flight)
            return blame.cut_short() if stall is Stall.FINISHED else blame.timed_out(stall)
        finally:
            del engine.deadlines[flight]
            engine.stalls.pop(flight, None)
        return None

    async def _exchange_with_usage(self) -> None:
        """Every known engine can be asked for a stream's usage. Another may turn out not to."""
        engine = self.member.engine
        ask = self.call.request.summary.usage_options is not None and engine.gives_usage
        try:
            await self._exchange(ask_for_usage=ask)
        except Failure as failure:
            said = failure.reply.body if failure.reply and failure.blame is Blame.CLIENT else None
            if not (ask and engine.dialect is GENERIC and said and b"stream_options" in said):
                raise
            await self._exchange(ask_for_usage=False)
            engine.gives_usage = False

    async def _exchange(self, *, ask_for_usage: bool) -> None:
        call, request, member = self.call, self.call.request, self.member
        fell_back, seam = self._fell_back(), None
        edits = dict(request.summary.removals or ())
        if ask_for_usage:
            edits["stream_options"] = request.summary.usage_options
        if fell_back:
            edits["model"] = call.ticket.pool
        body = request.body
        if edits:
            body = await off_loop_if_large(body, lambda body: with_fields(body, **edits))
        if call.transcript is not None and call.output.reply is not None:
            seam = await resume(call, call.transcript, member, body)
            body = seam.request()
        else:
            call.transcript = transcript_for(
                request.api,
                call.ticket.demand.choices,
                keep_text=member.continues,
                hide_usage=ask_for_usage,
                strict=member.dialect is not GENERIC,
            )
        sent = [*request.headers, ("x-request-id", f"{call.id}-{call.executions}")]
        asking = member.request(request.method, request.target, body, sent, request.credentials)
        del body  # it may be a copy
        response = await asking
        try:
            head = Reply(response.status, headers.for_client(response.headers), None)
            if fell_back:
                head.headers.append((FALLBACK_HEADER, call.ticket.pool))
            await self.copier.copy(response, head, call.transcript, seam)
        except Failure as failure:
            if seam is not None and failure.blame is Blame.CLIENT:  # but the gateway wrote this one
                failure.reason = Reason.REPLICA_FAILED
            raise
        finally:
            member.client.release(response)

    def _fell_back(self) -> bool:
        """A conversation that the fallback has stored stays with it."""
        request, pool = self.call.request, self.call.ticket.pool
        if request.pinned and (asked := self.policy.pools.get(request.summary.model or "")):
            return asked.fallback == pool
        return pool != request.pool
