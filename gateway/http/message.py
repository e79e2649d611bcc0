"""A request or a response that is arriving: its headers, and a body that is read as it comes."""

import asyncio
from collections.abc import Callable

from gateway.wire.headers import Fields, Headers

READ_AHEAD = 2**17  # beyond this the socket is left unread, which holds the sender back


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

    def take(self) -> bytes:
        """What has arrived of the body and has not been read."""
        data = b"".join(self._parts)
        if self._unread > READ_AHEAD and not self._transport.is_closing():
            self._transport.resume_reading()
        self._parts, self._unread = [], 0
        return data

    async def pour(self, sink: Callable[[bytes], bool]) -> None:
        """Give `sink` the body as it comes, until that ends or `sink` returns False or raises.

        It is called from the socket's own callback, so a token wakes no task.
        """
        if (not self._unread or sink(self.take())) and not self.complete:
            self._sink = sink
            await self.news()

    async def read_all(self, limit: int) -> bytes | None:
        """The body, or None if it is longer than `limit`."""
        parts = [self.take()]
        size = len(parts[0])
        while size <= limit and not self.complete:
            await self.news()
            parts.append(self.take())
            size += len(parts[-1])
        return b"".join(parts) if size <= limit else None

    def news(self) -> asyncio.Future[None]:
        """Done when more has arrived. If no more ever will, it raises `Broken`."""
        if self._problem:
            raise Broken(self._problem)
        self._waiter = self._loop.create_future()
        return self._waiter

    # From its connection.

    def feed(self, data: bytes) -> None:
        if self._sink and self._waiter and not self._waiter.done():  # or its reader was cancelled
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


def head(first_line: str, headers: Headers) -> bytes:
    """A header goes out as the bytes that it came in as, UTF-8 or not."""
    lines = [first_line, *map(": ".join, headers), "\r\n"]
    return "\r\n".join(lines).encode("utf-8", "surrogateescape")
