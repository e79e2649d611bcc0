"""Serves clients. Each connection has one task, which answers its requests in their order.

The task is cancelled when its client leaves. A request is handed over as soon as its headers have
come, so that one which will be refused is never buffered.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic
from urllib.parse import unquote, urlsplit

from httptools import HttpParserUpgrade, HttpRequestParser

from gateway.http.connection import MAX_LINE, Connection
from gateway.http.listener import Listener, Peer
from gateway.http.message import Broken, Request, head, resume_in_turn
from gateway.http.writer import Writer
from gateway.policy.descriptors import Connections

log = logging.getLogger(__name__)

KEEP_ALIVE = 620.0
"""For a connection's next request, the first included, to have sent all its headers. It is longer
than load balancers keep idle connections, so that they are the ones to close."""
LINGER = 10.0  # for a refused client to stop sending: closing on unread bytes would lose the answer
LAST_WORDS = 1.0  # for the answers that are being written when the listener closes
MAX_PIPELINED = 32

type Handler = Callable[[Request, Writer], Awaitable[None]]


@contextlib.asynccontextmanager
async def serving(
    handler: Handler, listener: socket.socket, tls: ssl.SSLContext | None, peers: Connections[Peer]
) -> AsyncIterator[Listener]:
    connections: set[_Connection] = set()
    server = Listener(listener, tls, peers, lambda peer: _Connection(handler, connections, peer))
    try:
        yield server
    finally:
        server.close()
        tasks, deadline = [c.stop() for c in connections], monotonic() + LAST_WORDS
        while connections and monotonic() < deadline:  # one outlives its task until all is sent
            await asyncio.sleep(0.01)
        for connection in list(connections):
            connection.abort()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Connection(Connection):
    _incoming: Request

    def __init__(self, handler: Handler, connections: set[_Connection], peer: Peer) -> None:
        super().__init__()
        self._peer = peer
        self._handler = handler
        self._connections = connections
        self._target = b""
        self._requests: deque[Request] = deque()
        self._next: asyncio.Future[None] | None = None  # pending while the connection is idle
        self._idle_since = monotonic()
        self._rejected = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._parser: HttpRequestParser | None = HttpRequestParser(self)
        self._incoming = Request(self._loop, self._transport)
        self._incoming.end()
        self._writer = Writer(self._transport, self._peer)
        self._connections.add(self)
        self._task = self._loop.create_task(self._serve())
        self._timer = self._loop.call_later(KEEP_ALIVE, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._timer.cancel()
        self._task.cancel()
        self._parser = None  # which refers back to this
        del self._task  # and so does its traceback

    def pause_writing(self) -> None:
        self._writer.paused = True

    def resume_writing(self) -> None:
        self._writer.resume()

    def stop(self) -> asyncio.Task[None]:
        """Answer no further request."""
        self._writer.keep_alive = False
        self._wake()
        return self._task

    def abort(self) -> None:
        self._transport.abort()

    async def _serve(self) -> None:
        writer, requests = self._writer, self._requests
        try:
            while writer.keep_alive:
                if requests:
                    writer.expect(request := requests.popleft())
                    await self._handler(request, writer)
                    request.take()  # what a refusal has left unread
                    if writer.paused:
                        await writer.drained(KEEP_ALIVE)
                elif self._rejected:
                    writer.expect(Request(self._loop, self._transport))
                    writer.send(400, [("Content-Type", "text/plain")], self._rejected.encode())
                else:
                    self._idle_since, self._next = monotonic(), self._loop.create_future()
                    await self._next
            if requests or self._rejected or not self._incoming.complete:
                await self._linger()
        except TimeoutError, ConnectionError:
            self.abort()
        except Exception:  # asyncio would not report it, since the task is cancelled afterwards
            log.exception("a connection failed inside the gateway")
        finally:
            self._transport.close()

    async def _linger(self) -> None:
        if not self._transport.is_closing():
            self._parser = None
            self._transport.resume_reading()
            if self._transport.can_write_eof():
                self._transport.write_eof()
            await asyncio.sleep(LINGER)

    def _wake(self) -> None:
        if self._next is not None and not self._next.done():
            self._next.set_result(None)

    def _close_if_idle(self) -> None:
        """One timer for all of a connection's requests."""
        idle = monotonic() - self._idle_since if self._next and not self._next.done() else 0.0
        if idle >= KEEP_ALIVE:
            self._transport.close()
        else:
            self._timer = self._loop.call_later(KEEP_ALIVE - idle, self._close_if_idle)

    def _parse(self, data: bytes) -> None:
        try:
            if self._parser is not None:
                self._parser.feed_data(data)
            elif not self._transport.is_closing():  # it is being discarded
                self._transport.pause_reading()
                resume_in_turn(self._loop, self._transport)
        except HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with each request, and the parser then skips the body.
            request = self._incoming
            if request.headers.pop("upgrade", None) is None:
                raise
            first_line = f"{request.method} {request.target} HTTP/{request.version}"
            self._parser = HttpRequestParser(self)
            self._parse(head(first_line, list(request.headers.items())) + data[upgrade.args[0] :])

    def _reject(self, problem: str) -> None:
        self._parser, self._rejected = None, f"The request was rejected: {problem}.\n"
        self._incoming.fail(problem)
        self._wake()

    def on_url(self, part: bytes) -> None:
        self._target += part
        if len(self._target) > MAX_LINE:
            raise Broken("its URL is too long")
        if len(self._requests) >= MAX_PIPELINED:
            raise Broken("too many are pipelined")

    def on_headers_complete(self) -> None:
        parser, request = self._parser, Request(self._loop, self._transport)
        assert parser is not None
        request.headers, self._headers = self._headers, {}
        request.target, self._target = self._target.decode(), b""
        path, _, request.query = request.target.partition("?")
        request.path = unquote(path if path.startswith("/") else urlsplit(path).path)
        request.method, request.version = parser.get_method().decode(), parser.get_http_version()
        request.keep_alive = parser.should_keep_alive()
        self._incoming = request
        if not parser.should_upgrade():
            self._requests.append(request)
            self._wake()
