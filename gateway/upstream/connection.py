"""One HTTP/1.1 connection to a replica: llhttp's parser on a socket, and nothing more.

A general client's conveniences are each a fault in a proxy (cookies shared between tenants,
redirects, decompression, default timeouts, a hidden cap on connections), and they cost a quarter of
a call's CPU time.
"""

import asyncio
from typing import cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from multidict import CIMultiDict

MAX_HEAD = 2**20
READ_AHEAD = 2**17  # beyond this the socket is left unread, which holds the replica back


class Broken(Exception):
    """A reply did not arrive whole. The message never quotes it."""


class Connection(asyncio.Protocol):
    """It carries one exchange at a time, and is that exchange's response."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.complete = True
        self.received = 0
        self.idle_since = 0.0
        self._loop = asyncio.get_running_loop()
        self._parts: list[bytes] = []
        self._unread = 0
        self._keep_alive = False
        self._problem: str | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def content_type(self) -> str:
        return self.headers.get("Content-Type", "").partition(";")[0].strip().lower()

    @property
    def reusable(self) -> bool:
        finished = self.complete and not self._parts and not self._problem
        return finished and self._keep_alive and not self._transport.get_write_buffer_size()

    async def ask(self, head: bytes, body: bytes) -> None:
        """Send a request, and wait for the status and headers."""
        self.status, self.headers, self.complete, self.received = 0, CIMultiDict(), False, 0
        if not self._transport.is_closing():
            self._transport.writelines((head, body))
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        """All of the body that has arrived, or nothing at its end."""
        while not self._parts:
            if self.complete:
                return b""
            await self._more()
        data = b"".join(self._parts)
        if self._unread > READ_AHEAD and not self._transport.is_closing():
            self._transport.resume_reading()
        self._parts, self._unread = [], 0
        return data

    async def read_all(self, limit: int) -> bytes | None:
        """The body, or None if it is longer than `limit`."""
        parts, size = [], 0
        while self._parts or not self.complete:
            parts.append(await self.read())
            if (size := size + len(parts[-1])) > limit:
                return None
        return b"".join(parts)

    def close(self) -> None:
        self._transport.abort()

    def _more(self) -> asyncio.Future[None]:
        if self._problem:
            raise Broken(self._problem)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        self.close()

    # From the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = HttpResponseParser(self)  # no sooner: a refused connection is never lost

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._fail("the reply is not valid HTTP")
        if not self.status and self.received > MAX_HEAD:
            self._fail("the reply's headers are too long")
        elif self._unread > READ_AHEAD and not self._problem:
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        framed = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        if self.status and not (framed or exc or self._problem):
            self.complete = True  # such a body ends with its connection
        self._problem = self._problem or "the connection closed"
        del self._parser  # which refers back to this
        self._wake()

    # From the parser.

    def on_message_begin(self) -> None:
        if self.complete:
            raise Broken("a reply that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers.add(name.decode(), value.decode(errors="surrogateescape"))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)
        self._unread += len(body)

    def on_message_complete(self) -> None:
        self.complete = self.status > 0
