"""A call's output: written once, and read by each attempt at its own speed.

While a retry could still want it from the start, all of it is kept. After that it is kept only as
far back as its slowest reader. The writer waits for the fastest reader and never for the others:
one that falls too far behind is cut off.

Its hold on the memory budget covers the whole call: the request's body, what is stored here, and
the readers' copies. If the hold is evicted, every reader is cut off.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from gateway.policy.budget import Hold, OnEvict
from gateway.policy.reasons import Reason, Refusal, Refused
from gateway.wire.headers import Headers

AHEAD = 256 * 1024  # the most that a reader is given at once, and so has in its socket's buffer
CALL_BYTES = 32 * 1024  # for the objects, tasks and sockets of a call that is open
SLACK = 4096  # held beyond the need, so that most writes leave the budget alone


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes | None
    """None for a stream, whose bytes follow."""


class Output:
    def __init__(self, max_lag: int, hold: Hold, request_size: int = 0) -> None:
        """`max_lag` bounds how far a reader is behind the fastest, and that behind the writer."""
        self.on_evict: OnEvict | None = None
        self.reply: Reply | None = None
        self.ended = False
        self.error: Refusal | None = None
        self.retained = False
        """Whether its beginning is kept once every reader is past it."""
        self.heard = False
        """Whether any of it has gone to a client."""
        self.size = 0
        self.readers: list[Reader] = []
        self._max_lag = max(max_lag, AHEAD)
        self._hold = hold
        self._request_size = request_size
        self._expected = 0
        self._bytes = bytearray()  # the last of `size`
        self._writer: asyncio.Future[None] | None = None
        hold.on_evict = self._evicted

    def expect(self, size: int) -> None:
        """So many bytes of the reply have arrived, and cannot be written yet."""
        self._expected = size
        self.account()

    def begin(self, reply: Reply) -> None:
        self.reply = reply
        self.size = len(reply.body or b"")
        self.expect(0)
        self._wake()

    def write(self, data: bytes) -> bool:
        """False if the writer should now wait to be `drained`.

        A reader that has caught up is handed the data. It is stored only for the others.
        """
        wanted = self.retained or not self.readers
        self.size += len(data)
        for reader in self.readers:
            if not reader.offer(data):
                wanted = True
        if not wanted:
            if self._bytes or self._expected:
                self._bytes.clear()
                self.expect(0)
            return True
        self._bytes += data
        keeping_up = len(self._bytes) <= AHEAD or not self._trim()
        self.expect(0)
        return keeping_up

    async def drained(self) -> bool:
        """Wait for the fastest reader to come near. True if that took any waiting."""
        waited = False
        while self._trim():
            self._writer, waited = asyncio.get_running_loop().create_future(), True
            await self._writer
        return waited

    def end(self, error: Refusal | None = None) -> None:
        if not self.ended:
            self.ended, self.error, self._request_size = True, error, 0
            self.expect(0)
            self._wake()

    def account(self) -> None:
        """Bring the hold into line with what is in memory."""
        hold, unused = self._hold, self.ended and not self.readers
        if unused and not self.retained:
            self.on_evict = None  # which refers to the call, which refers to this
            hold.release()
            return
        stored = self.size if self.reply and self.reply.body else len(self._bytes)
        need = stored + len(self.readers) * min(stored, AHEAD)
        if not unused:
            need += CALL_BYTES + self._request_size + self._expected
        if not need <= hold.size <= need + 2 * SLACK or not hold.size or hold.cached != unused:
            hold.on_evict = self._evicted
            hold.budget.resize(hold, need + SLACK, cached=unused)

    def content(self) -> bytes:
        return bytes(self._bytes)

    def take(self, position: int) -> bytes:
        """The bytes from a reader's position on."""
        at = len(self._bytes) - (self.size - position)
        data = bytes(self._bytes[at : at + AHEAD])
        if len(self.readers) == 1 and not self.retained:
            self._drop_before(position + len(data))
            self.account()
        self.release_writer()
        return data

    def release_writer(self) -> None:
        if self._writer is not None:
            if not self._writer.done():
                self._writer.set_result(None)
            self._writer = None

    def _trim(self) -> bool:
        """Let go of what nobody needs. True if even the fastest reader is far behind."""
        if not self.readers:
            return False
        fastest = max(reader.position for reader in self.readers)
        if not self.retained:
            for reader in self.readers:
                if reader.position < fastest - self._max_lag:
                    reader.fail(Refusal(Reason.SLOW_READER, "far behind another attempt"))
            self._drop_before(min((r.position for r in self.readers if not r.error), default=0))
        return self.size - fastest > self._max_lag

    def _drop_before(self, position: int) -> None:
        del self._bytes[: max(len(self._bytes) - (self.size - position), 0)]

    def _evicted(self, refusal: Refusal) -> None:
        for reader in self.readers:
            (reader.on_evict or reader.fail)(refusal)
        if self.on_evict is not None:
            self.on_evict(refusal)

    def _wake(self) -> None:
        for reader in self.readers:
            reader.wake()


class Reader:
    """One attempt's view of an output, from the start."""

    def __init__(self, output: Output) -> None:
        self.position = 0
        self.error: Refusal | None = None
        self.answered = False
        """Whether it has been given the status line."""
        self.complete = False
        """Whether it has been given a whole reply."""
        self.on_evict: OnEvict | None = None
        """In place of `fail`, for an attempt that may be waiting for its client."""
        self.output = output
        self._waiter: asyncio.Future[None] | None = None
        self._write: Callable[[bytes], bool] | None = None
        output.readers.append(self)
        if output.size:
            output.account()

    async def reply(self) -> Reply:
        """Waits for the first output."""
        while True:
            output = self.output
            if self.error:
                raise Refused(self.error)
            if output.reply is not None:
                self.answered = output.heard = True
                self.complete = output.reply.body is not None
                return output.reply
            if output.error:
                raise Refused(output.error)
            await self._wait()

    async def read(self) -> bytes:
        """More of a stream, or nothing once it has ended whole. A broken one raises."""
        while not (data := self._take()) and not self._at_end():
            await self._wait()
        return data

    async def pour(self, write: Callable[[bytes], bool]) -> None:
        """Have a stream written as it comes, until it has ended or `write` says to stop.

        Once it has caught up, the output's writer does the writing, so a token wakes no task.
        """
        while data := self._take():
            if not write(data):
                return
        self._write = write
        try:
            while self._write is not None and not self._at_end():
                await self._wait()
        finally:
            self._write = None

    def offer(self, data: bytes) -> bool:
        """Whether it has taken the output's newest bytes."""
        if self._write is None or self.error:
            self.wake()
            return False
        self.position += len(data)
        if not self._write(data):
            self._write = None
            self.wake()
        return True

    def _take(self) -> bytes:
        if self.error or self.position == self.output.size:
            return b""
        data = self.output.take(self.position)
        self.position += len(data)
        return data

    def _at_end(self) -> bool:
        output = self.output
        caught_up = self.position == output.size
        if error := self.error or (output.error if caught_up else None):
            raise Refused(error)
        self.complete = caught_up and output.ended
        return self.complete

    def move_to(self, output: Output) -> None:
        """Before it has read anything: read another copy of the same reply."""
        self.close()
        self.output = output
        output.readers.append(self)
        output.account()
        self.wake()

    def fail(self, error: Refusal) -> None:
        """End this attempt alone."""
        self.error = self.error or error
        self.wake()

    def close(self) -> None:
        self.output.readers.remove(self)
        self.output.release_writer()
        self.output.account()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter
