"""Accepts connections for any protocol, but no more than there are descriptors for.

At the limit an idle one is closed to make room. With none idle, new ones wait in the backlog.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import cast

from gateway.policy.descriptors import Connections

BACKLOG = 4096
BATCH = 16  # connections accepted in one turn of the event loop
PAUSE = 0.01  # before a full listener looks for room again
_PASSED_ON = ("data_received", "eof_received", "pause_writing", "resume_writing")


class Peer(asyncio.Protocol):
    """One accepted connection. It stands in front of its protocol only to see it begin and end."""

    def __init__(self, connections: Connections[Peer]) -> None:
        self._connections = connections
        self._abort: Callable[[], object] = int

    def busy(self) -> None:
        self._connections.busy(self)

    def idle(self) -> None:
        self._connections.idle(self, monotonic())

    def abort(self) -> None:
        self._abort()

    def start(
        self, sock: socket.socket, tls: ssl.SSLContext | None, protocol: asyncio.Protocol
    ) -> None:
        self._protocol = protocol
        for name in _PASSED_ON:
            setattr(self, name, getattr(protocol, name))

        def handshake_ended(task: asyncio.Task[object]) -> None:
            if task.cancelled() or task.exception():
                self._forget()

        loop = asyncio.get_running_loop()
        task = loop.create_task(loop.connect_accepted_socket(lambda: self, sock, ssl=tls))
        task.add_done_callback(handshake_ended)
        self._abort = task.cancel

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._abort = cast(asyncio.Transport, transport).abort
        self._protocol.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if protocol := vars(self).get("_protocol"):  # unless its handshake was cancelled
            protocol.connection_lost(exc)
        self._forget()

    def _forget(self) -> None:
        self._connections.remove(self)
        self._abort = int
        for name in ("_protocol", *_PASSED_ON):  # which refer back to this
            vars(self).pop(name, None)


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        connections: Connections[Peer],
        new_protocol: Callable[[Peer], asyncio.Protocol],
    ) -> None:
        self._sock = sock
        self._tls = tls
        self._connections = connections
        self._new_protocol = new_protocol
        self._loop = asyncio.get_running_loop()
        sock.setblocking(False)
        self._resume()

    def close(self) -> None:
        """Those in the backlog are accepted first, since closing would reset them."""
        if self._sock.fileno() >= 0:
            self._loop.remove_reader(self._sock.fileno())
            while not self._connections.full and self._accept():
                pass
            self._sock.close()

    def _resume(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        connections = self._connections
        if connections.full and not self._shed():
            self._pause()
        for _ in range(BATCH):
            if connections.full or not self._accept():
                return

    def _accept(self) -> bool:
        try:
            sock, _ = self._sock.accept()
        except BlockingIOError, ConnectionAbortedError:
            return False
        except OSError:  # the descriptors have run out all the same
            self._shed()
            self._pause()
            return False
        peer = Peer(self._connections)
        self._connections.add(peer, monotonic())
        peer.start(sock, self._tls, self._new_protocol(peer))
        return True

    def _shed(self) -> bool:
        if peer := self._connections.shed(monotonic()):
            peer.abort()
        return peer is not None

    def _pause(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._loop.call_later(PAUSE, self._resume)
