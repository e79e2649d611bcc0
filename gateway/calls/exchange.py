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
from gateway.calls.output import Reply
from gateway.config.schema import Policy
from gateway.policy.reasons import Reason
from gateway.policy.scheduler import Landing
from gateway.policy.ticket import Flight
from gateway.upstream.client import Unreachable
from gateway.upstream.connection import Broken, Connection
from gateway.upstream.member import Member
from gateway.wire import headers, sse
from gateway.wire.continuation import Continuation
from gateway.wire.endpoints import Api
from gateway.wire.replies import InBandError, Transcript
from gateway.wire.request import with_fields

FALLBACK_HEADER = "x-tidegate-fallback"


@dataclass
class Failure(Exception):
    landing: Landing
    detail: str = ""
    reason: Reason = Reason.REPLICA_FAILED
    reply: Reply | None = None
    """The replica's own answer, to pass on if there is no better one."""
    crashed: bool = False
    """The replica was then found to be gone."""

    @property
    def broke(self) -> bool:
        """It is how a crash would look."""
        return self.landing is Landing.FAILED and self.reason is not Reason.REPLICA_TIMEOUT

    @property
    def final(self) -> bool:
        """The replica is not to blame, so another would do no better."""
        return self.landing is Landing.NEUTRAL

    @property
    def asks_to_wait(self) -> bool:
        return bool(self.reply and any(n.lower() == "retry-after" for n, _ in self.reply.headers))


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
        flight, limit = self.flight, self.policy.timeouts.call
        try:
            async with asyncio.timeout(limit) as self.member.deadlines[flight]:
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
            if limit and monotonic() >= flight.sent + limit * 0.99:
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

    async def _copy_body(self, response: Connection, head: Reply, transcript: Transcript) -> None:
        if (body := await response.read_all(self.policy.limits.reply)) is None:
            raise self._too_large()
        reply = Reply(head.status, head.headers, body)
        if head.status >= 300 or self.call.output.reply is not None:
            raise self._refusal(reply)
        readable = "json" in response.content_type and "Content-Encoding" not in response.headers
        if readable and self.call.request.method == "POST":  # a stored response was paid for
            try:
                if not transcript.read_body(body):
                    raise Failure(Landing.FAILED, "the replica's reply was cut short")
            except InBandError as error:
                raise self._refusal(reply._replace(status=error.status)) from None
        await self._begin(reply)
        self.on_output(self.call, 0)

    async def _copy_stream(
        self,
        response: Connection,
        head: Reply,
        transcript: Transcript,
        seam: Continuation | None,
    ) -> None:
        output, splitter, held = self.call.output, sse.Splitter(), bytearray()
        limit, reading = self.policy.limits.reply, True
        while reading:
            data = await response.read()
            events = splitter.feed(data) if data else splitter.finish()
            if seam is not None:
                events = seam.rewrite(events)
            reading = bool(data) and not (seam and seam.stopped)
            pieces, failure = transcript.pieces, None
            for event in events:
                try:
                    transcript.read_event(event)
                except InBandError as error:
                    json = [("Content-Type", "application/json")]
                    failure = self._refusal(Reply(error.status, json, sse.data_of(event)))
                    break
                held += event
            if held and transcript.begun:
                if output.reply is None:
                    await self._begin(head)
                ahead = output.write(held)
                held.clear()
                self.on_output(self.call, transcript.pieces - pieces)
                if ahead:
                    await output.drained()
                    self.flight.last_token = monotonic()  # the pause was not the replica's
            if failure and not transcript.whole:
                raise failure
            if len(held) + len(splitter.rest) > limit:
                raise self._too_large()
            reading = reading and not failure
        if not (transcript.whole or (self.call.request.api is Api.OPAQUE and transcript.begun)):
            raise Failure(Landing.FAILED, "the replica's stream ended before its finish")

    async def _begin(self, reply: Reply) -> None:
        self.call.first_output = monotonic()
        await self.before_reply(self.call)
        self.call.output.begin(reply)

    def _refusal(self, reply: Reply) -> Failure:
        landing = Landing.NEUTRAL
        if reply.status in self.member.dialect.busy:
            landing = Landing.BUSY
        elif reply.status >= 500 and reply.status != 501:  # 501: it lacks this endpoint
            landing = Landing.FAILED
        return Failure(landing, f"the replica answered {reply.status}", reply=reply)

    def _too_large(self) -> Failure:
        detail = f"limits.reply={self.policy.limits.reply}"
        return Failure(Landing.NEUTRAL, detail, Reason.REPLY_TOO_LARGE)
