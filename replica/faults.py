"""`POST /sim/fault`: makes a timing-model replica fail in the ways that real engines do."""

import asyncio
import os
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from replica.engine import Engine
from replica.request import parse
from replica.sim import SimRunner


class Fault(msgspec.Struct, forbid_unknown_fields=True):
    fault: Literal["crash", "hang", "slow", "cut", "stall_metrics", "device", "none"]
    factor: Annotated[float, msgspec.Meta(gt=0)] = 10.0


class Faults:
    """Faults add up until `none` heals them all. `cut` acts once."""

    def __init__(self, engine: Engine, runner: SimRunner) -> None:
        self._engine = engine
        self._runner = runner
        self._requests: dict[int, web.Request] = {}
        self._metrics_answer = asyncio.Event()
        self._metrics_answer.set()

    def install(self, app: web.Application) -> None:
        app.router.add_post("/sim/fault", self._inject)
        app.middlewares.append(self._watch)

    @web.middleware
    async def _watch(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/metrics":
            await self._metrics_answer.wait()
        self._requests[id(request)] = request
        try:
            return await handler(request)
        finally:
            del self._requests[id(request)]

    async def _inject(self, request: web.Request) -> web.Response:
        order = parse(await request.read(), Fault)
        match order.fault:
            case "crash":
                os._exit(1)
            case "hang":
                self._runner.stepping.clear()
            case "slow":
                self._runner.slowdown = order.factor
            case "cut":
                self._cut_streams()
            case "stall_metrics":
                self._metrics_answer.clear()
            case "device":
                self._engine.halt("The engine has failed: simulated device fault.")
            case "none":
                self._runner.stepping.set()
                self._runner.slowdown = 1.0
                self._metrics_answer.set()
                self._engine.fault = None
        return web.json_response({"fault": order.fault})

    def _cut_streams(self) -> None:
        for request in self._requests.values():
            if request.transport and request.writer.output_size:
                request.transport.abort()
