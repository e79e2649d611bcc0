"""The listener's life: it serves an app until a signal comes, and then lets the engine drain."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from replica.engine import Engine
from replica.errors import StartupError

log = logging.getLogger(__name__)

KEEP_ALIVE = 5  # seconds, as in vLLM, SGLang and llama.cpp
BACKLOG = 2048  # vLLM's; aiohttp's 128 drops connections in a burst


@asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Serve an app for the length of the block, and yield its URL."""
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=KEEP_ALIVE,
        shutdown_timeout=1,  # only for last writes: the engine has been drained by then
    )
    await runner.setup()
    try:
        site = web.TCPSite(runner, host, port, backlog=BACKLOG)
        try:
            await site.start()
        except OSError as error:
            raise StartupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        yield site.name
    finally:
        await runner.cleanup()


async def serve(app: web.Application, engine: Engine, host: str, port: int, drain: float) -> None:
    """Serve until SIGTERM, then finish accepted work for `drain` seconds. SIGINT does not wait."""
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()

    def halt() -> None:
        engine.halt("The engine was shut down.")
        stop.set()

    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, halt)
    async with listening(app, host, port) as url:
        log.info("listening on %s", url)
        await stop.wait()
        engine.draining = True
        loop.call_later(drain, halt)
        await engine.idle.wait()
