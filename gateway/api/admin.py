"""The listener for operators: metrics, status, the dashboard, and draining."""

import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from aiohttp import web

from gateway.api.guard import guard
from gateway.config.addresses import replica_url
from gateway.core import Core
from gateway.http.listener import Listener
from gateway.http.server import KEEP_ALIVE, LAST_WORDS
from gateway.policy.descriptors import ADMIN, Connections
from gateway.telemetry.observer import Observer
from gateway.wire import untrusted

_DASHBOARD = Path(__file__).with_name("dashboard")
# Not left to the host's table of types: a browser runs no module that has the wrong one.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class _Drain(msgspec.Struct):
    replica: str


_decode_drain = msgspec.json.Decoder(_Drain).decode


class Admin:
    def __init__(self, core: Core, observer: Observer) -> None:
        self._core = core
        self._observer = observer
        self._files = {f"/{file.name}": file for file in _DASHBOARD.iterdir()}
        self._files["/"] = self._files["/index.html"]

    @contextlib.asynccontextmanager
    async def serving(
        self, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> AsyncIterator[None]:
        runner = web.AppRunner(
            self._application(),
            access_log=None,
            logger=_quiet(),
            keepalive_timeout=KEEP_ALIVE,
            shutdown_timeout=LAST_WORDS,
            auto_decompress=False,  # aiohttp inflates even a refused body, and on the loop
        )
        await runner.setup()
        server = runner.server
        assert server is not None
        try:
            accepting = Listener(listener, tls, Connections(ADMIN), lambda _: server())
            with contextlib.closing(accepting):
                yield
        finally:
            await runner.cleanup()

    def _application(self) -> web.Application:
        app = web.Application(middlewares=[guard(lambda: self._core.policy.admin)])
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/status", self._status)
        app.router.add_post("/{action:drain|undrain}", self._drain)
        app.router.add_routes(web.get(path, self._dashboard) for path in self._files)
        return app

    async def _dashboard(self, request: web.Request) -> web.FileResponse:
        file = self._files[request.path]
        return web.FileResponse(file, headers={"Content-Type": _TYPES[file.suffix]})

    async def _metrics(self, request: web.Request) -> web.Response:
        page = await self._observer.metrics()
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _status(self, request: web.Request) -> web.Response:
        report = await self._observer.status(with_series="history" in request.query)
        return web.Response(body=msgspec.json.encode(report), content_type="application/json")

    async def _drain(self, request: web.Request) -> web.Response:
        """Says how many calls the replica still has, over all gateways. Ask again until none."""
        core = self._core
        try:
            url = replica_url(untrusted.decode(await request.read(), _decode_drain).replica)
        except ValueError as error:
            return web.json_response({"error": f"replica: {error}"}, status=400)
        on = request.match_info["action"] == "drain"
        known = sorted({url for _, url in core.fleet.members})
        if url not in known and url not in core.state.drained:
            problem = f"no such replica; these are known: {', '.join(known)}"
            return web.json_response({"error": problem}, status=404)
        if on != (url in core.state.drained):
            await core.state.drain(url, on=on)
        gates = {m.replica.gate for m in core.fleet.members.values() if m.replica.url == url}
        calls = sum(len(gate.flights) + gate.elsewhere.flights for gate in gates)
        answer = {"replica": url, "drained": on, "calls": calls, "state": core.state.health}
        return web.json_response(answer)


def _quiet() -> logging.Logger:
    """For aiohttp, whose errors quote the offending line of a request, which may hold a key."""
    logger = logging.getLogger(__name__)
    logger.addFilter(_without_quotation)
    return logger


def _without_quotation(record: logging.LogRecord) -> bool:
    if record.exc_info and (kind := record.exc_info[0]):
        record.msg, record.exc_info = f"{record.msg}: {kind.__name__}", None
    return True
