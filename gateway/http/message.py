"""A request or a response that is arriving: its headers, and a body that is read as it comes."""

import asyncio
import io
from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

from gateway.wire.headers import Fields, Headers

BODILESS = (204, 304)  # statuses
READ_AHEAD = 2**17  # beyond this the socket is left unread, which holds the sender back
SLICE = 2**14  # the most that a sink gets in one turn of the event loop, however small its events
RESUMES = 8  # sockets with a bulk transfer that are read again in one turn of the event loop

_paused = WeakKeyDictionary[asyncio.AbstractEventLoop, deque[asyncio.Transport]]()


class Broken(Exception):
    """A message did not arrive whole. The error never quotes it."""


class Message:
    def __init__(self, loop: asyncio.AbstractEventLoop, transport: asyncio.Transport) -> None:
        self.headers: Fields = {}
        self.complete = False
        """Whether all of it has arrived, read or not."""
        self._loop = loop
        self._transport = transport
        self._parts: list[bytes] = []
        self._unread = 0
        self._problem = ""
        self._sink: Callable[[bytes], bool] | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def exhausted(self) -> bool:
        return self.complete and not self._unread

    def take(self, limit: int | None = None) -> bytes:
        """What has arrived of the body and has not been read."""
        data, paused = b"".join(self._parts), self._unread > READ_AHEAD
        if limit is not None and len(data) > limit:
            data, self._parts = data[:limit], [data[limit:]]
        else:
            self._parts = []
        self._unread -= len(data)
        if paused and self._unread <= READ_AHEAD:
            resume_in_turn(self._loop, self._transport)
        return data

    async def pour(self, sink: Callable[[bytes], bool]) -> None:
        """Give `sink` the body as it comes, until there is a reason to look at the message again.

        That may be its end, or `sink` returning False or raising. It is called from the socket's
        own callback, so a token wakes no task.
        """
        while self._unread:
            if not sink(self.take(SLICE)):
                return
            if self._unread:
                await asyncio.sleep(0)
        if not self.complete:
            self._sink = sink
            await self.news()

    async def read_all(self, limit: int, on_size: Callable[[int], object] = int) -> bytes | None:
        """The body, or None if it is longer than `limit`. `on_size` is told as it grows."""
        if self.complete:
            return self.take() if self._unread <= limit else None
        with io.BytesIO() as body:
            while body.tell() + self._unread <= limit:
                body.write(self.take())
                if self.complete:
                    return body.getvalue()
                on_size(body.tell())
                await self.news()
        return None

    def news(self) -> asyncio.Future[None]:
        """Done when more has arrived. If no more ever will, it raises `Broken`."""
        if self._problem:
            raise Broken(self._problem)
        self._waiter = self._loop.create_future()
        return self._waiter

    # From its connection.

    def feed(self, data: bytes) -> None:
        # A waiter that is done was cancelled with its reader.
        if self._sink and self._waiter and not self._waiter.done() and len(data) <= SLICE:
            try:
                if not self._sink(data):
                    self.wake()
            except Exception as error:
                self.wake(error)
            return
        self._parts.append(data)
        self._unread += len(data)
        if self._unread > READ_AHEAD and not self._transport.is_closing():
            self._transport.pause_reading()
        self.wake()

    def end(self) -> None:
        self.complete = True
        self.wake()

    def fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        self.wake(Broken(self._problem))

    def wake(self, error: Exception | None = None) -> None:
        waiter, self._waiter, self._sink = self._waiter, None, None
        if waiter is None or waiter.done():
            return
        if error is None:
            waiter.set_result(None)
        else:
            waiter.set_exception(error)


class Request(Message):
    method = ""
    target = ""
    """As it was sent."""
    path = ""
    """Percent-decoded."""
    query = ""
    version = ""
    keep_alive = False


def resume_in_turn(loop: asyncio.AbstractEventLoop, transport: asyncio.Transport) -> None:
    """Bulk transfers take turns, so that however many there are, small calls get in between."""
    queue = _paused.setdefault(loop, deque())
    if not queue:
        loop.call_soon(_resume_some, loop, queue)
    queue.append(transport)


def _resume_some(loop: asyncio.AbstractEventLoop, queue: deque[asyncio.Transport]) -> None:
    for _ in range(min(len(queue), RESUMES)):
        if not (transport := queue.popleft()).is_closing():
            transport.resume_reading()
    if queue:
        loop.call_soon(_resume_some, loop, queue)


def head(first_line: str, headers: Headers) -> bytes:
    """A header goes out as the bytes that it came in as, UTF-8 or not."""
    lines = [first_line, *map(": ".join, headers), "\r\n"]
    return "\r\n".join(lines).encode("utf-8", "surrogateescape")
