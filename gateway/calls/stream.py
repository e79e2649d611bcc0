"""Copies one execution's stream to its call's output, in whole events, without ever waiting."""

import math
from collections.abc import Callable
from time import monotonic

from gateway.calls.blame import too_large
from gateway.calls.call import Call
from gateway.policy.ticket import Flight
from gateway.wire import sse
from gateway.wire.continuation import Continuation
from gateway.wire.errors import InBandError
from gateway.wire.replies import Transcript

# Seconds that the rest of a finished stream is waited for.
AFTER_FINISH = 2.0  # its usage and its last event
AFTER_LAST_EVENT = 0.1  # only the end of the body, which lets the connection be used again


class Stream:
    def __init__(
        self,
        call: Call,
        flight: Flight,
        transcript: Transcript,
        seam: Continuation | None,
        limit: int,
        on_output: Callable[[Call, int], None],
    ) -> None:
        self.stopped = False
        self.error: tuple[InBandError, bytes] | None = None
        """What stopped it, and the data of the event that said so."""
        self._call = call
        self._flight = flight
        self._transcript = transcript
        self._seam = seam
        self._limit = limit
        self._on_output = on_output
        self._splitter = sse.Splitter()
        self._held = bytearray()  # events from before the first output
        self._unwritten = 0  # bytes since the last write
        self._pieces = transcript.meter.pieces

    def feed(self, data: bytes) -> bool:
        """False if the execution has something to see to first: a beginning, a wait or an end."""
        output = self._call.output
        if ready := self._read(self._splitter.feed(data)):
            if output.reply is not None:
                return self._write(ready) and not self.stopped
            self._held += ready
        if self.stopped or (output.reply is None and self._transcript.begun):
            return False
        self._unwritten += len(data)
        output.expect(self._unwritten)
        if self._unwritten > self._limit:
            raise too_large(self._limit)
        return True

    def finish(self) -> None:
        """The replica's reply has ended."""
        self._held += self._read(self._splitter.finish())
        self.stopped = True

    def release(self, *, last: bool = False) -> None:
        """Write what was held, if the call's reply has begun. At the `last`, hold nothing back."""
        if last:
            self._held += self._transcript.flush()
        if self._held and self._call.output.reply is not None:
            held, self._held = bytes(self._held), bytearray()
            self._write(held)

    def _write(self, data: bytes) -> bool:
        """False if the readers are now far behind."""
        keeping_up, self._unwritten = self._call.output.write(data), 0
        before, self._pieces = self._pieces, self._transcript.meter.pieces
        self._on_output(self._call, self._pieces - before)
        return keeping_up

    def _read(self, events: list[bytes]) -> bytes:
        """What the client is to get for these events."""
        transcript, flight, ready = self._transcript, self._flight, []
        pieces = transcript.meter.pieces
        if self._seam is not None:
            events = self._seam.rewrite(events)
            self.stopped = self._seam.stopped
        for event in events:
            try:
                ready.append(transcript.read_event(event))
            except InBandError as error:
                self.error, self.stopped = (error, sse.data_of(event)), True
                break
        if not transcript.closed and (transcript.meter.pieces > pieces or not transcript.whole):
            flight.ends_by = math.inf  # there is more to it than an earlier finish suggested
        if transcript.whole or transcript.closed:
            ends_by = monotonic() + (AFTER_LAST_EVENT if transcript.closed else AFTER_FINISH)
            flight.ends_by = min(flight.ends_by, ends_by)
        return b"".join(ready)
