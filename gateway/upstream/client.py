"""Requests to one replica, over as many connections as they need: admission is the only queue."""

import asyncio
import ssl
from collections import deque
from functools import cache
from time import monotonic

from yarl import URL

from gateway.upstream.connection import Broken, Connection
from gateway.wire.headers import Headers

KEEP_IDLE = 2.0  # well under the 5 s after which engines close a connection


class Unreachable(Broken):
    """No connection could be made, so nothing was sent."""


class Client:
    def __init__(self, url: str, host: str | None = None) -> None:
        """`host` is the name that the replica goes by, if its URL has only an address."""
        self.connect_timeout = 5.0
        self._url = URL(url)
        self._prefix = self._url.raw_path.rstrip("/")
        self._host = host or self._url.host_port_subcomponent
        self._tls: ssl.SSLContext | None = None
        self._idle: deque[Connection] = deque()  # the most recently used last

    def trust(self, authority: ssl.SSLContext | None) -> None:
        if self._url.scheme == "https" and (tls := authority or _public_authorities()) != self._tls:
            self._tls = tls
            self.close()

    async def request(self, method: str, target: str, headers: Headers, body: bytes) -> Connection:
        """The response, once its headers have come. It must be given to `release`."""
        lines = [f"{method} {self._prefix}{target} HTTP/1.1", f"Host: {self._host}"]
        lines += map(": ".join, headers)
        lines.append(f"Content-Length: {len(body)}\r\n\r\n" if method == "POST" or body else "\r\n")
        head = "\r\n".join(lines).encode()
        while True:
            reused = self._take_idle()
            connection = reused or await self._connect()
            try:
                await connection.ask(head, body)
            except BaseException as error:
                connection.close()
                # It may have been closed just as it was taken. Only a GET is safe to repeat.
                if not (isinstance(error, Broken) and reused and method == "GET"):
                    raise
            else:
                return connection

    def release(self, connection: Connection) -> None:
        """Closing one whose reply is unfinished is what makes the engine abort its work."""
        if connection.reusable:
            connection.idle_since = monotonic()
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_idle(self) -> Connection | None:
        idle, oldest = self._idle, monotonic() - KEEP_IDLE
        while idle and idle[0].idle_since < oldest:
            idle.popleft().close()
        while idle:
            if (connection := idle.pop()).reusable:
                return connection
        return None

    async def _connect(self) -> Connection:
        url, name = self._url, URL(f"//{self._host}").raw_host if self._tls else None
        try:
            async with asyncio.timeout(self.connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    Connection,
                    url.raw_host or "",
                    url.port or 0,
                    ssl=self._tls,
                    server_hostname=name,
                )
        except OSError as error:
            raise Unreachable(f"cannot connect: {str(error) or 'timed out'}") from None
        return connection


@cache
def _public_authorities() -> ssl.SSLContext:
    return ssl.create_default_context()
