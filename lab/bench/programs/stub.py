"""An engine that computes nothing, so that the proxy in front of it is what gets measured.

Each port on the command line is one replica. An unstreamed call is answered at once. A stream gets
its first token at once and more only on request, so a benchmark knows how many chunks it paid for:

    POST /step?batch=200&steps=50    every 20 ms, a token for the next 200 streams in turn
"""

import asyncio
import sys
from collections import Counter, deque
from functools import partial
from time import monotonic

import msgspec
import uvloop
from aiohttp import web

from lab.fleet.processes import HOST
from lab.fleet.replicas import MODEL

STEP = 0.02
KV_TOKENS = 10**9  # never the limit
_TEXT = "The tide comes in and the gate holds back what the town will not bear."
_HEAD = {"id": "stub-1", "created": 1, "model": MODEL}
_LABELS = f'engine="0",model_name="{MODEL}"'
# vLLM's page has over a thousand lines, nearly all of them histograms.
_HISTOGRAMS = "".join(
    f'vllm:stage_{n // 25}_seconds_bucket{{{_LABELS},le="{n % 25}"}} 0\n' for n in range(1000)
)


def _chunk(delta: dict[str, str]) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
    event = _HEAD | {"object": "chat.completion.chunk", "choices": [choice]}
    return b"data: %s\n\n" % msgspec.json.encode(event)


def _reply(path: str, prompt: int) -> dict[str, object]:
    usage = {"prompt_tokens": prompt, "completion_tokens": 16, "total_tokens": prompt + 16}
    if path in ("/v1/messages", "/v1/responses"):
        ending = {"status": "completed", "stop_reason": "end_turn"}
        return {**ending, "usage": {"input_tokens": prompt, "output_tokens": 16}}
    message = {"role": "assistant", "content": _TEXT}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return {"object": "chat.completion", "choices": [choice], "usage": usage}


def _json(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")


class Stub:
    def __init__(self) -> None:
        self._streams: deque[tuple[int, web.StreamResponse]] = deque()
        self._running: Counter[int] = Counter()
        self._generated: Counter[int] = Counter()

    async def handle(self, port: int, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path
        if request.method == "POST" and path.startswith("/v1/"):
            body = await request.content.read()
            if len(body) < 4096 and (b'"stream":true' in body or b'"stream": true' in body):
                return await self._stream(port, request)
            self._generated[port] += 16
            return _json(_HEAD | _reply(path, len(body) // 4))
        if path == "/step":
            await self._step(int(request.query["batch"]), int(request.query["steps"]))
        elif path == "/metrics":
            return web.Response(text=self._metrics(port))
        elif path == "/v1/models":
            return _json({"object": "list", "data": [{"id": MODEL, "object": "model"}]})
        elif path != "/health":
            raise web.HTTPNotFound
        return web.Response()

    async def _stream(self, port: int, request: web.BaseRequest) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(_chunk({"role": "assistant", "content": "The"}))
        self._streams.append((port, response))
        self._running[port] += 1
        self._generated[port] += 1
        try:
            return await asyncio.Future[web.StreamResponse]()  # until its client leaves
        finally:
            self._streams.remove((port, response))
            self._running[port] -= 1

    async def _step(self, batch: int, steps: int) -> None:
        chunk, began = _chunk({"content": " tide"}), monotonic()
        for step in range(1, steps + 1):
            for _ in range(batch):
                port, response = self._streams[0]
                self._streams.rotate(-1)
                self._generated[port] += 1
                await response.write(chunk)
            await asyncio.sleep(began + step * STEP - monotonic())

    def _metrics(self, port: int) -> str:
        figures = {
            "num_requests_running": self._running[port],
            "num_requests_waiting": 0,
            "kv_cache_usage_perc": self._running[port] * 256 / KV_TOKENS,
            "num_preemptions_total": 0,
            "generation_tokens_total": self._generated[port],
            "prefix_cache_queries_total": 0,
            "prefix_cache_hits_total": 0,
        }
        lines = "".join(f"vllm:{name}{{{_LABELS}}} {value}\n" for name, value in figures.items())
        cache = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{KV_TOKENS // 16}"}} 1\n'
        return lines + _HISTOGRAMS + cache


async def serve(ports: list[int]) -> None:
    stub, loop = Stub(), asyncio.get_running_loop()
    for port in ports:
        handler = partial(stub.handle, port)
        server = web.Server(handler, handler_cancellation=True, access_log=None)
        await loop.create_server(server, HOST, port, backlog=4096)
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(serve([int(port) for port in sys.argv[1:]]))
