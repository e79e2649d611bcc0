"""Requests to one replica, over as many connections as they need: admission is the only queue."""

import asyncio
import errno
import ssl
import sys
from collections import deque
from functools import cache
from time import monotonic
from weakref import WeakSet

from httptools import HttpResponseParser
from yarl import URL

from gateway.http.connection import Connection
from gateway.http.message import Broken, Message, head
from gateway.wire.headers import Headers

KEEP_IDLE = 2.0  # well under the 5 s after which engines close a connection
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


class Unreachable(Broken):
    """No connection could be made, so nothing was sent."""


class Exhausted(Unreachable):
    """The gateway lacks the means to connect, which says nothing about the replica."""


class Response(Message):
    status = 0
    """Until its headers have come."""
    connection: _Connection

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()


class _Sockets:
    """The process's connections to all replicas: one's idle ones must not starve another."""

    def __init__(self) -> None:
        self.limit = sys.maxsize
        self.open = 0
        self.clients = WeakSet[Client]()

    def make_room(self) -> None:
        if self.open >= self.limit:
            for client in self.clients:
                client.close()


class Client:
    def __init__(self, url: str, host: str | None = None) -> None:
        """`host` is the name that the replica goes by, if its URL has only an address."""
        self.connect_timeout = 5.0
        self._url = URL(url)
        self._prefix = self._url.raw_path.rstrip("/")
        self._host = host or self._url.host_port_subcomponent
        self._tls: ssl.SSLContext | None = None
        self._idle: deque[_Connection] = deque()  # the most recently used last
        SOCKETS.clients.add(self)

    def trust(self, authority: ssl.SSLContext | None) -> None:
        if self._url.scheme == "https" and (tls := authority or _public_authorities()) != self._tls:
            self._tls = tls
            self.close()

    async def request(self, method: str, target: str, headers: Headers, body: bytes) -> Response:
        """The response, once its headers have come. It must be given to `release`."""
        first = f"{method} {self._prefix}{target} HTTP/1.1\r\nHost: {self._host}"
        if body or method == "POST":
            first += f"\r\nContent-Length: {len(body)}"
        while True:
            reused = self._take_idle()
            connection = reused or await self._connect()
            response = connection.ask(head(first, headers), body)
            try:
                await response.news()
            except BaseException as error:
                connection.close()
                # It may have been closed just as it was taken. Only a GET is safe to repeat.
                if not (isinstance(error, Broken) and reused and method == "GET"):
                    raise
            else:
                return response

    def release(self, response: Response) -> None:
        """Closing one whose reply is unfinished is what makes the engine abort its work."""
        connection = response.connection
        del response.connection  # which refers back to it
        if response.exhausted and connection.reusable:
            connection.idle_since = monotonic()
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_idle(self) -> _Connection | None:
        idle, oldest = self._idle, monotonic() - KEEP_IDLE
        while idle and idle[0].idle_since < oldest:
            idle.popleft().close()
        while idle:
            if (connection := idle.pop()).reusable:
                return connection
        return None

    async def _connect(self) -> _Connection:
        url, name = self._url, URL(f"//{self._host}").raw_host if self._tls else None
        SOCKETS.make_room()
        SOCKETS.open += 1  # until `connection_made` counts it
        try:
            async with asyncio.timeout(self.connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    _Connection,
                    url.raw_host or "",
                    url.port or 0,
                    ssl=self._tls,
                    server_hostname=name,
                )
        except OSError as error:
            kind = Exhausted if error.errno in _EXHAUSTED else Unreachable
            raise kind(f"cannot connect: {str(error) or 'timed out'}") from None
        finally:
            SOCKETS.open -= 1
        return connection


SOCKETS = _Sockets()


class _Connection(Connection):
    """It carries one exchange at a time."""

    _incoming: Response

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        SOCKETS.open += 1
        self.idle_since = 0.0
        self._keep_alive = False
        self._lost = ""
        self._parser = HttpResponseParser(self)  # no sooner: a refused connection is never lost
        self._incoming = Response(self._loop, self._transport)
        self._incoming.end()

    @property
    def reusable(self) -> bool:
        return self._keep_alive and not (self._lost or self._transport.get_write_buffer_size())

    def ask(self, head: bytes, body: bytes) -> Response:
        self._incoming = response = Response(self._loop, self._transport)
        if self._transport.is_closing():
            response.fail(self._lost or "the connection closed")
        else:
            self._transport.writelines((head, body))
        return response

    def close(self) -> None:
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        SOCKETS.open -= 1
        response = self._incoming
        framed = "content-length" in response.headers or "transfer-encoding" in response.headers
        if response.status and not (framed or exc or self._lost):
            response.end()  # such a body ends with its connection
        self._lost = self._lost or "the connection closed"
        response.fail(self._lost)
        del self._parser  # which refers back to this

    def _parse(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def _reject(self, problem: str) -> None:
        self._lost = self._lost or f"the reply was rejected: {problem}"
        self.close()

    def on_message_begin(self) -> None:
        if self._incoming.complete:
            raise Broken("a reply that nobody asked for")

    def on_headers_complete(self) -> None:
        response, headers, self._headers = self._incoming, self._headers, {}
        if (status := self._parser.get_status_code()) >= 200:
            response.status, response.headers, response.connection = status, headers, self
            self._keep_alive = self._parser.should_keep_alive()
            response.wake()

    def on_message_complete(self) -> None:
        if self._incoming.status:  # or it was only an interim response
            super().on_message_complete()


@cache
def _public_authorities() -> ssl.SSLContext:
    return ssl.create_default_context()
