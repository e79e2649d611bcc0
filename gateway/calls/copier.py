"""Copies a replica's reply to its call's output: as one body, as events, or as plain bytes.

Nothing reaches the output before the replica's first real output, so until then a failure leaves no
trace and the call can be run again. A reply counts as finished only if it says so itself.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic

from gateway.calls import blame
from gateway.calls.blame import Blame, Failure
from gateway.calls.call import Call
from gateway.calls.output import Reply
from gateway.calls.stream import Stream
from gateway.config.schema import Policy
from gateway.http import inflate
from gateway.http.client import Response
from gateway.http.message import BODILESS, Broken
from gateway.policy.ticket import Flight
from gateway.tasks import off_loop_if_large
from gateway.upstream.member import Member
from gateway.wire.continuation import Continuation
from gateway.wire.endpoints import Api
from gateway.wire.errors import InBandError
from gateway.wire.replies import Transcript
from gateway.wire.replies.transcript import is_json

type Source = Response | inflate.Inflated


@dataclass(slots=True)
class Copier:
    call: Call
    flight: Flight
    member: Member
    policy: Policy
    before_reply: Callable[[Call], Awaitable[None]]
    on_output: Callable[[Call, int], None]
    """Told of every write, and of how many tokens it held."""

    @property
    def _callers_key(self) -> bool:
        return not (self.policy.tenants or self.member.pool.settings.api_key)

    def copy(
        self, response: Response, head: Reply, transcript: Transcript, seam: Continuation | None
    ) -> Awaitable[None]:
        if head.status in BODILESS:
            return self._copy_body(response, head, transcript, json=False)
        source: Source = response
        kind, encoding = response.content_type, response.headers.get("content-encoding", "identity")
        if encoding.lower() in inflate.ENCODINGS:
            source = inflate.Inflated(response)
            head.headers.remove(("content-encoding", encoding))
        elif encoding.lower() != "identity":
            raise Failure(Blame.UNPROVEN, "the replica's reply has an unknown Content-Encoding")
        if head.status < 300 and kind == "text/event-stream":
            return self._copy_events(source, head, transcript, seam)
        sized = "content-length" in response.headers or "json" in kind
        if head.status < 300 and self.call.request.api is Api.OPAQUE and not sized:
            return self._copy_bytes(source, head, transcript)
        return self._copy_body(source, head, transcript, json="json" in kind)

    async def _copy_body(
        self, source: Source, head: Reply, transcript: Transcript, *, json: bool
    ) -> None:
        call, limit = self.call, self.policy.limits.reply
        if (body := await source.read_all(limit, call.output.expect)) is None:
            raise blame.too_large(limit)
        reply = Reply(head.status, head.headers, body)
        if head.status >= 300 or call.output.reply is not None:
            raise blame.answered(reply, callers_key=self._callers_key)
        if json:
            # A stored response that is fetched has been judged and paid for already.
            read = transcript.read_body if call.request.method == "POST" else is_json
            try:
                if not await off_loop_if_large(body, read):
                    raise blame.cut_short()
            except InBandError as error:
                raise blame.reported(error, body, callers_key=self._callers_key) from None
        await self._begin(reply)
        self.on_output(call, 0)

    async def _copy_events(
        self, source: Source, head: Reply, transcript: Transcript, seam: Continuation | None
    ) -> None:
        call, limit = self.call, self.policy.limits.reply
        stream = Stream(call, self.flight, transcript, seam, limit, self.on_output)
        try:
            while not stream.stopped:
                await self._wait_for_readers()
                if source.exhausted:
                    stream.finish()
                else:
                    await source.pour(stream.feed)
                if call.output.reply is None and transcript.begun:
                    await self._begin(head)
                    stream.release()
        except Broken as error:
            if call.said_all:
                raise
            failure = blame.disconnected(error)
            dropped = call.request.api in self.member.dialect.drops_bad_requests
            failure.disguised = dropped and not transcript.begun
            raise failure from None
        finally:
            if not call.ended:
                stream.release(last=True)
        if transcript.whole:
            return
        if stream.error:
            failure = blame.reported(*stream.error, callers_key=self._callers_key)
            failure.disguised &= not transcript.begun
            raise failure
        if not (call.request.api is Api.OPAQUE and transcript.begun):  # which may have no finish
            raise blame.cut_short()

    async def _copy_bytes(self, source: Source, head: Reply, transcript: Transcript) -> None:
        """A body of unknown length, such as audio, is passed on as it comes."""
        call, first = self.call, bytearray()

        def write(data: bytes) -> bool:
            self.flight.last_token = self.member.replica.health.alive_at = monotonic()
            if call.output.reply is None:
                first.extend(data)
                return not first
            keeping_up = not data or call.output.write(data)
            self.on_output(call, 0)
            return keeping_up

        while not (first or source.exhausted):
            await source.pour(write)
        await self._begin(head)
        write(bytes(first))
        while not source.exhausted:
            await self._wait_for_readers()
            await source.pour(write)
        transcript.whole = True

    async def _wait_for_readers(self) -> None:
        flight = self.flight
        flight.backed_up = True
        if await self.call.output.drained():
            flight.last_token = monotonic()  # the pause was not the replica's
            flight.ends_by += self.policy.timeouts.stall  # nor has it had time to end the body
        flight.backed_up = False

    async def _begin(self, reply: Reply) -> None:
        self.call.first_output = monotonic()
        self.flight.backed_up = True  # it may wait for Redis
        await self.before_reply(self.call)
        self.flight.backed_up = False
        self.call.output.begin(reply)
