"""Writes the answers on one client's connection, one after another, and never waits unasked."""

import asyncio
import time
from email.utils import formatdate
from functools import lru_cache
from http.client import responses

from gateway.http.listener import Peer
from gateway.http.message import BODILESS, Request, head
from gateway.wire.headers import Headers


class Writer:
    def __init__(self, transport: asyncio.Transport, peer: Peer) -> None:
        self.peer = peer
        self.headers: Headers = []
        """To go with the answer, whatever it turns out to be."""
        self.keep_alive = True
        self.begun = False
        self.paused = False
        """The client has not taken what it was sent."""
        self._transport = transport
        self._chunked = False
        self._waiter: asyncio.Future[None] | None = None

    def expect(self, request: Request) -> None:
        """What is written from now on answers this request."""
        self._request, self.headers, self.begun = request, [], False

    def invite_body(self) -> None:
        request = self._request
        if request.version == "1.1" and request.headers.get("expect", "").lower() == "100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def send(self, status: int, headers: Headers, body: bytes | None) -> None:
        """A whole answer."""
        start = self._head(status, headers, len(body or b""))
        self._write(start + body if body and self._request.method != "HEAD" else start)

    def begin(self, status: int, headers: Headers, length: int | None) -> None:
        """An answer whose body follows, up to `end`."""
        self._write(self._head(status, headers, length))

    def write(self, data: bytes) -> bool:
        """False if the client cannot take more now."""
        if self._transport.is_closing():
            return False
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        return not self.paused

    def end(self) -> None:
        if self._chunked:
            self._write(b"0\r\n\r\n")

    async def drained(self, patience: float) -> None:
        """Raises `TimeoutError` if the client does not read on, `ConnectionError` if it left."""
        if self._transport.is_closing():
            raise ConnectionResetError
        if self.paused:
            self._waiter = asyncio.get_running_loop().create_future()
            async with asyncio.timeout(patience):
                await self._waiter

    def resume(self) -> None:
        self.paused = False
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self, patience: float) -> None:
        """Leave the answer unfinished. The client has so long to take what was written."""
        self.keep_alive = False
        if self._transport.is_closing():
            return
        self._transport.close()
        if self._transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(patience, self._transport.abort)

    def _head(self, status: int, headers: Headers, length: int | None) -> bytes:
        request, modern = self._request, self._request.version == "1.1"
        self.begun, self._chunked = True, modern and length is None
        framed = modern or length is not None
        self.keep_alive = self.keep_alive and framed and request.keep_alive and request.complete
        first = _first_lines(status, int(time.time()))
        if self._chunked:
            first += "\r\nTransfer-Encoding: chunked"
        elif length is not None and status not in BODILESS:
            first += f"\r\nContent-Length: {length}"
        if not self.keep_alive:
            first += "\r\nConnection: close"
        elif not modern:
            first += "\r\nConnection: keep-alive"
        return head(first, headers + self.headers)

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


@lru_cache(maxsize=16)
def _first_lines(status: int, second: int) -> str:
    date = formatdate(second, usegmt=True)
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\nDate: {date}"
