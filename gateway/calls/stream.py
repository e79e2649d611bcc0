"""Copies one execution's stream to its call's output, in whole events, without ever waiting."""

from collections.abc import Callable

from gateway.calls.call import Call
from gateway.calls.failure import too_large
from gateway.calls.output import Reply
from gateway.wire import sse
from gateway.wire.continuation import Continuation
from gateway.wire.replies import InBandError, Transcript


class Stream:
    def __init__(
        self,
        call: Call,
        transcript: Transcript,
        seam: Continuation | None,
        limit: int,
        on_output: Callable[[Call, int], None],
    ) -> None:
        self.stopped = False
        self.error: Reply | None = None
        """What the replica would have answered, had it not begun a stream."""
        self._call = call
        self._transcript = transcript
        self._seam = seam
        self._limit = limit
        self._on_output = on_output
        self._splitter = sse.Splitter()
        self._held: list[bytes] = []
        self._unwritten = 0  # bytes since the last write
        self._pieces = transcript.pieces

    def feed(self, data: bytes) -> bool:
        """False if the execution has something to see to first: a beginning, a wait or an end."""
        self._read(self._splitter.feed(data))
        if self._held and self._call.output.reply is not None:
            return self.release() and not self.stopped
        if self.stopped or (self._held and self._transcript.begun):
            return False
        self._unwritten += len(data)
        if self._unwritten > self._limit:
            raise too_large(self._limit)
        return True

    def finish(self) -> None:
        """The replica's reply has ended."""
        self._read(self._splitter.finish())
        self.stopped = True
        if self._held and self._call.output.reply is not None:
            self.release()

    def release(self) -> bool:
        """Write the events that were held. False if the readers are now far behind."""
        keeping_up = self._call.output.write(b"".join(self._held))
        self._held, self._unwritten = [], 0
        before, self._pieces = self._pieces, self._transcript.pieces
        self._on_output(self._call, self._pieces - before)
        return keeping_up

    def _read(self, events: list[bytes]) -> None:
        if self._seam is not None:
            events = self._seam.rewrite(events)
            self.stopped = self._seam.stopped
        for event in events:
            try:
                self._transcript.read_event(event)
            except InBandError as error:
                json = [("Content-Type", "application/json")]
                self.error, self.stopped = Reply(error.status, json, sse.data_of(event)), True
                return
            self._held.append(event)
