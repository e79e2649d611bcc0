"""One gateway process: its listeners, its signals, and its orderly end."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from yarl import URL

from gateway.api.admin import Admin
from gateway.api.proxy import Proxy
from gateway.config.addresses import split_listen
from gateway.config.schema import Policy, Tls
from gateway.core import Core
from gateway.http.listener import BACKLOG, Listener
from gateway.http.server import KEEP_ALIVE, serving
from gateway.last_good import LastGood
from gateway.policy.descriptors import GRACE
from gateway.reload import Reloader
from gateway.tasks import supervise
from gateway.telemetry.observer import Observer
from gateway.workers import Siblings

log = logging.getLogger(__name__)

FIRST_BYTES = (
    3  # seconds for which a silent connection stays with the kernel, and takes no descriptor
)


class Sockets(NamedTuple):
    clients: socket.socket
    admin: socket.socket


def bind(policy: Policy, count: int = 1) -> list[Sockets]:
    """Listening sockets for so many workers, among which the kernel spreads connections."""
    both = [_listen(address, count) for address in (policy.listen, policy.admin.listen)]
    for listener in both[0] + both[1]:
        _give_up_on_deaf_peers(listener)
        if option := getattr(socket, "TCP_DEFER_ACCEPT", None):  # Linux
            listener.setsockopt(socket.IPPROTO_TCP, option, FIRST_BYTES)
    return [Sockets(*pair) for pair in zip(*both, strict=True)]


def _listen(address: str, count: int) -> list[socket.socket]:
    host, port = split_listen(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        alone = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}") from None
    if count == 1:
        return [alone]
    with alone:  # it has shown that no other gateway has the port, which the workers now share
        place = alone.getsockname()[:2]
    options = {"family": family, "backlog": BACKLOG, "reuse_port": True}
    return [socket.create_server(place, **options) for _ in range(count)]  # type: ignore[arg-type]


def _give_up_on_deaf_peers(listener: socket.socket) -> None:
    """Closing a connection waits for its last bytes to be taken, which a client may never do."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # Linux; connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, option, round(KEEP_ALIVE * 1000))


class Server:
    def __init__(
        self,
        policy: Policy,
        path: Path | None,
        siblings: Siblings | None = None,
        last_good: LastGood | None = None,
    ) -> None:
        self.core = Core(policy, siblings.workers if siblings else 1)
        self.proxy = Proxy(self.core)
        self.observer = Observer(self.core, siblings.ask if siblings else None)
        self.proxy.sinks += self.observer.sinks
        self.reloader = Reloader(path, self.core, self.configure, last_good) if path else None
        self._siblings = siblings
        self._tls = (_context(policy.tls), _context(policy.admin.tls))
        self._hurry = False

    def configure(self, policy: Policy) -> None:
        """Certificates are read again too, so a reload is also how they are renewed."""
        settings = (policy.tls, policy.admin.tls)
        for tls in settings:
            _context(tls)
        self.core.configure(policy)
        for context, tls in zip(self._tls, settings, strict=True):
            if context and tls:
                context.load_cert_chain(tls.cert, tls.key)

    async def serve(self, sockets: Sockets) -> None:
        """Until SIGTERM or SIGINT. A second one cuts the wait for accepted calls short."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def on_stop() -> None:
            self._hurry = stop.is_set()
            stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_stop)
        loop.add_signal_handler(signal.SIGHUP, self.reloader.asked.set if self.reloader else int)
        async with self.running(sockets):
            await stop.wait()

    @contextlib.asynccontextmanager
    async def running(self, sockets: Sockets) -> AsyncIterator[None]:
        core, (client_tls, admin_tls) = self.core, self._tls
        await core.start()
        if self.reloader:
            await self.reloader.catch_up()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.observer.close)
            stack.push_async_callback(core.close)
            await stack.enter_async_context(
                Admin(core, self.observer).serving(sockets.admin, admin_tls)
            )
            listener = await stack.enter_async_context(
                serving(self.proxy, sockets.clients, client_tls, core.resources.connections)
            )
            stack.callback(core.end_calls)
            log.info(
                "serving clients on %s and operators on %s",
                *map(_url, sockets, self._tls, strict=False),
            )
            if (attempts := core.resources.attempts.limit) < core.policy.queue.max_requests:
                log.warning("`ulimit -n` leaves room for only %d open attempts", attempts)
            async with asyncio.TaskGroup() as group:
                jobs = core.jobs() | {"history": self.observer.run}
                if self.reloader:
                    jobs["reload"] = self.reloader.run
                if self._siblings:
                    jobs["worker metrics"] = partial(self._siblings.answer, self.observer.report)
                for name, job in jobs.items():
                    group.create_task(supervise(name, job))
                yield
                await self._drain(listener)
                group.cancel()

    async def _drain(self, listener: Listener) -> None:
        core = self.core
        core.stopping, timeouts = True, core.policy.timeouts
        noticed, deadline = monotonic() + timeouts.notice, monotonic() + timeouts.shutdown
        in_fleet = bool(core.state.peers) or core.state.health == "degraded"
        while core.state.peers and monotonic() < min(noticed, deadline) and not self._hurry:
            await asyncio.sleep(0.02)
        if in_fleet:
            # A balancer without health checks leaves a gateway only when it cannot connect. What
            # still comes on an open connection is served, and is that connection's last request.
            listener.close()
            await asyncio.sleep(0 if self._hurry else GRACE)
        else:
            core.switchboard.accepting = False
        if attempts := self.proxy.open[()]:
            log.info("finishing %d open attempts; signal again to end them now", attempts)
        while (core.busy() or self.proxy.open[()]) and monotonic() < deadline and not self._hurry:
            await asyncio.sleep(0.02)


def _context(tls: Tls | None) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(tls.cert, tls.key, password="")
    except ssl.SSLError:
        raise OSError(f"{tls.cert} and {tls.key} are not a PEM certificate and its key") from None
    return context


def _url(listener: socket.socket, tls: ssl.SSLContext | None) -> URL:
    host, port = listener.getsockname()[:2]
    return URL.build(scheme="https" if tls else "http", host=host, port=port)
