"""One execution: a request to a replica, and its reply copied to the call's output.

Nothing reaches the output before the replica's first real output, so until then a failure leaves no
trace and the call can be run again. A stream is copied in whole events, and counts as finished only
if it says so itself.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic

from gateway.calls.call import Call
from gateway.calls.failure import Failure, answered, too_large
from gateway.calls.output import Reply
from gateway.calls.stream import Stream
from gateway.config.schema import Policy
from gateway.http.client import Response, Unreachable
from gateway.http.message import Broken
from gateway.policy.reasons import Reason
from gateway.policy.ticket import Flight, Landing
from gateway.upstream.member import Member
from gateway.wire import headers
from gateway.wire.continuation import Continuation
from gateway.wire.endpoints import Api
from gateway.wire.replies import InBandError, Transcript
from gateway.wire.request import with_fields

FALLBACK_HEADER = "x-tidegate-fallback"


@dataclass(slots=True)
class Exchange:
    call: Call
    flight: Flight
    member: Member
    policy: Policy
    before_reply: Callable[[Call], Awaitable[None]]
    on_output: Callable[[Call, int], None]
    """Told of every write, and of how many tokens it held."""

    async def run(self) -> Failure | None:
        flight = self.flight
        deadline = self.member.deadlines[flight] = asyncio.timeout(self.policy.timeouts.call)
        try:
            async with deadline:
                await self._exchange()
        except Failure as failure:
            return failure
        except Unreachable:
            return Failure(Landing.UNREACHABLE, "the replica cannot be reached")
        except (Broken, TimeoutError) as error:
            if self.call.said_all:
                return None  # only what follows the finish was lost
            if isinstance(error, Broken):
                return Failure(Landing.FAILED, "the connection to the replica broke")
            if deadline.when():  # the monitor ends a stalled flight by moving it to 0
                return Failure(Landing.NEUTRAL, "timeouts.call has passed", Reason.REPLICA_TIMEOUT)
            return Failure(Landing.FAILED, "the replica made no progress", Reason.REPLICA_TIMEOUT)
        finally:
            del self.member.deadlines[flight]
        return None

    async def _exchange(self) -> None:
        call, request, pool = self.call, self.call.request, self.call.ticket.pool
        fell_back = self._fell_back()
        body = with_fields(request.body, model=pool) if fell_back else request.body
        seam = None
        if call.transcript is not None and call.output.reply is not None:
            seam = await self._seam(call.transcript, body)
            body = seam.request()
        else:
            choices, keep_text = call.ticket.demand.choices, self.member.continues
            call.transcript = Transcript(request.api, choices, keep_text=keep_text)
        sent = [*request.headers, ("x-request-id", f"{call.id}-{call.executions}")]
        response = await self.member.request(
            request.method, request.target, body, sent, request.credentials
        )
        try:
            head = Reply(response.status, headers.for_client(response.headers), None)
            if fell_back:
                head.headers.append((FALLBACK_HEADER, pool))
            if response.status < 300 and response.content_type == "text/event-stream":
                await self._copy_stream(response, head, call.transcript, seam)
            else:
                await self._copy_body(response, head, call.transcript)
        finally:
            self.member.client.release(response)

    def _fell_back(self) -> bool:
        """A conversation that the fallback has stored stays with it."""
        request, pool = self.call.request, self.call.ticket.pool
        if request.pinned and (asked := self.policy.pools.get(request.summary.model or "")):
            return asked.fallback == pool
        return pool != request.pool

    async def _seam(self, transcript: Transcript, body: bytes) -> Continuation:
        request, said = self.call.request, (transcript.text or b"").decode()
        await self.member.identify()  # it may have been replaced between two probes
        if self.member.model != self.call.model or not (manner := self.member.dialect.continues):
            raise Failure(Landing.NEUTRAL, "the other replica has changed its model")
        text = said.rstrip() if request.api is Api.CHAT and manner.may_trim else said
        if not text or (text != said and not await self.member.trims(request.credentials)):
            text = said
        # An event may carry several tokens, so the count comes from the engine's own tokenizer.
        tokens = await self.member.count_tokens(text, request.credentials) or transcript.pieces
        first, trimmed = transcript.first_chunk, said[len(text) :]
        return Continuation(request.api, manner, body, first, text, tokens, trimmed)

    async def _copy_body(self, response: Response, head: Reply, transcript: Transcript) -> None:
        if (body := await response.read_all(self.policy.limits.reply)) is None:
            raise too_large(self.policy.limits.reply)
        reply = Reply(head.status, head.headers, body)
        if head.status >= 300 or self.call.output.reply is not None:
            raise answered(reply, self.member.dialect)
        readable = "json" in response.content_type and "content-encoding" not in response.headers
        if readable and self.call.request.method == "POST":  # a stored response was paid for
            try:
                if not transcript.read_body(body):
                    raise Failure(Landing.FAILED, "the replica's reply was cut short")
            except InBandError as error:
                raise answered(reply._replace(status=error.status), self.member.dialect) from None
        await self._begin(reply)
        self.on_output(self.call, 0)

    async def _copy_stream(
        self,
        response: Response,
        head: Reply,
        transcript: Transcript,
        seam: Continuation | None,
    ) -> None:
        call, limit = self.call, self.policy.limits.reply
        stream = Stream(call, transcript, seam, limit, self.on_output)
        while not stream.stopped:
            if response.exhausted:
                stream.finish()
            else:
                await response.pour(stream.feed)
            if call.output.reply is None and transcript.begun:
                await self._begin(head)
                stream.release()
            if await call.output.drained():
                self.flight.last_token = monotonic()  # the pause was not the replica's
        if transcript.whole:
            return
        if stream.error:
            raise answered(stream.error, self.member.dialect)
        if not (call.request.api is Api.OPAQUE and transcript.begun):
            raise Failure(Landing.FAILED, "the replica's stream ended before its finish")

    async def _begin(self, reply: Reply) -> None:
        self.call.first_output = monotonic()
        await self.before_reply(self.call)
        self.call.output.begin(reply)
