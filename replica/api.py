"""The HTTP endpoints: OpenAI's two for completions, the model list, tokens, probes and metrics."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from replica.engine import Engine
from replica.errors import RequestError
from replica.execution import Execution
from replica.metrics import Detail, Metrics
from replica.reply import Reply, error_body
from replica.request import ChatRequest, CompletionRequest, Request, TokenizeRequest, parse

MAX_BODY = 32 * 2**20  # the gateway's default limit


@dataclass(frozen=True, slots=True)
class Api:
    engine: Engine
    model: str
    metrics: Detail = Detail.FULL
    api_key: str | None = None
    abort_on_disconnect: bool = True
    any_model: bool = True  # whether a request may name another model

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY, middlewares=[self._guard])
        app.router.add_post("/v1/chat/completions", partial(self._generate, ChatRequest))
        app.router.add_post("/v1/completions", partial(self._generate, CompletionRequest))
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_get("/v1/models", partial(self._models, int(time.time())))
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.cleanup_ctx.append(self._stepping)
        return app

    async def _stepping(self, _: web.Application) -> AsyncIterator[None]:
        steps = asyncio.create_task(self.engine.run())
        yield
        steps.cancel()
        await asyncio.wait([steps])

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key of a call to `/v1`, and give every error the shape that vLLM gives it."""
        try:
            if self.api_key and request.path.startswith("/v1"):
                given = request.headers.get("Authorization", "").encode(errors="replace")
                if not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
                    return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)
        except RequestError as error:
            return _json(error_body(str(error), error.status, error.param), error.status)
        except web.HTTPError as error:
            return _json(error_body(error.text or error.reason, error.status), error.status)

    async def _generate(self, kind: type[Request], http: web.Request) -> web.StreamResponse:
        request = parse(await http.read(), kind)
        if request.model and request.model != self.model and not self.any_model:
            raise RequestError(f"The model `{request.model}` does not exist.", 404, "model")
        execution = self.engine.submit(request)
        try:
            reply = Reply(request, execution, self.model)
            if request.stream:
                return await _stream(http, execution, reply)
            deltas = await execution.read()
            if execution.error:
                raise RequestError(execution.error, 500)
            return _json(reply.whole(deltas))
        finally:
            if self.abort_on_disconnect:
                self.engine.end(execution)

    async def _tokenize(self, http: web.Request) -> web.Response:
        request, runner = parse(await http.read(), TokenizeRequest), self.engine.runner
        tokens = request.tokens(runner.tokenizer, runner.context)
        answer = {"count": len(tokens), "max_model_len": runner.context, "tokens": tokens}
        return web.json_response(answer)

    async def _models(self, created: int, _: web.Request) -> web.Response:
        model = {
            "id": self.model,
            "object": "model",
            "created": created,
            "owned_by": "tinygpt",
            "max_model_len": self.engine.runner.context,
        }
        return web.json_response({"object": "list", "data": [model]})

    async def _health(self, _: web.Request) -> web.Response:
        return _probe(self.engine.fault)

    async def _ready(self, _: web.Request) -> web.Response:
        return _probe(self.engine.unready)

    async def _metrics(self, _: web.Request) -> web.Response:
        page = generate_latest(Metrics(self.engine, self.model, self.metrics))
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _stream(http: web.Request, execution: Execution, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):  # the client has left
        await response.prepare(http)
        while True:
            events = reply.events(await execution.read())
            if execution.done:
                break
            await response.write(events)
        await response.write_eof(events + reply.ending())
    return response


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


def _probe(problem: str | None) -> web.Response:
    return _json(error_body(problem, 503), 503) if problem else web.Response()
