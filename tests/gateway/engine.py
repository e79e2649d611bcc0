"""A scriptable engine on a real socket. Left alone, it behaves like a small, instant vLLM.

One character is one token, and every reply is the beginning of `TEXT`. A test can hold calls
(`hold_at`, `release`), answer them itself (`script`), set the probes' answers, or `kill` it.
"""

import asyncio
import json
import socket
import string

from aiohttp import web

from tests.gateway import shapes
from tests.gateway.waiting import until

TEXT = (string.ascii_letters + string.digits) * 40
LENGTH = 8  # of a reply that no `max_tokens` limits
SSE = {"Content-Type": "text/event-stream; charset=utf-8"}


class Call:
    """One inference request as the engine saw it, and the means to answer it."""

    def __init__(self, request, body, number):
        self.request, self.body, self.number = request, body, number
        self.path, self.headers = request.path, request.headers
        self.open = True
        self.cancelled = False
        """The gateway hung up before the answer was over."""
        self.released = asyncio.Event()
        self.response = None

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def prompt(self):
        fields = self.json
        if "messages" in fields:
            return fields["messages"][0]["content"]
        return fields.get("prompt") or fields.get("input")

    @property
    def sequences(self):
        """What vLLM's gauges count: one for each sample of each prompt."""
        try:
            prompt, samples = self.prompt, self.json.get("n") or 1
        except ValueError, LookupError, AttributeError:
            return 1
        batch = isinstance(prompt, list) and self.path.endswith(("/v1/completions", "/embeddings"))
        return samples * (len(prompt) if batch else 1)

    def release(self):
        self.released.set()

    async def send(self, *parts):
        """Write bytes of an event stream."""
        if self.response is None:
            self.response = web.StreamResponse(headers=SSE)
            await self.response.prepare(self.request)
        for part in parts:
            await self.response.write(part)

    def cut(self):
        """Close the connection without ending the body."""
        self.request.transport.close()


class Engine:
    def __init__(self, *, model="m", prefix="", key=None, tls=None, host="127.0.0.1", port=0):
        self.calls = []
        self.requests = []
        """Every request, probes and scrapes included."""
        self.peak = 0
        self.hold_at = None
        """New calls stop before this token until they are released. 0: before any output."""
        self.script = None
        """`async (call) -> response`, in place of `answer`. It returns None if it used `send`."""
        self.text, self.model = TEXT, model
        self.kv, self.kv_tokens, self.waiting, self.generated = 0.0, 500_000, 0, 0
        self.pages = {"/health": 200, "/metrics": self.vllm_page}
        """What a GET gets: a status, a text, a function for either, or an Event to stall on."""
        self._prefix, self._key, self._tls, self._address = prefix, key, tls, (host, port)
        self._runner = None

    @property
    def port(self):
        return self._address[1]

    @property
    def url(self):
        return f"http{'s' if self._tls else ''}://{self._address[0]}:{self.port}"

    @property
    def running(self):
        return [call for call in self.calls if call.open]

    @property
    def prompts(self):
        return [call.prompt for call in self.calls]

    async def start(self):
        """After `kill`, it comes back on the same port."""
        listener = socket.create_server(self._address, backlog=1024)
        self._address = listener.getsockname()
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=self._tls, backlog=1024).start()
        return self

    async def kill(self):
        """As a crash looks from outside: connections drop, and new ones are refused."""
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def received(self, count):
        """Wait until it has had so many calls, and return the last of them."""
        await until(lambda: len(self.calls) >= count)
        return self.calls[count - 1]

    def release(self):
        """Let every call finish, and hold no more."""
        self.hold_at = None
        for call in self.calls:
            call.release()

    def vllm_page(self):
        sequences = sum(call.sequences for call in self.running)
        figures = {
            "num_requests_running": max(sequences - self.waiting, 0),
            "num_requests_waiting": self.waiting,
            "kv_cache_usage_perc": self.kv,
            "generation_tokens_total": self.generated,
        }
        return shapes.metrics_page(self.model, figures, self.kv_tokens)

    async def answer(self, call):
        """The ordinary reply of the call's API."""
        reply, hold_at = shapes.Reply(call, self, LENGTH), self.hold_at
        if not call.json.get("stream"):
            if hold_at is not None:
                await call.released.wait()
            self.generated += len(reply.text)
            return web.json_response(reply.whole())
        await call.send(*reply.preamble())
        for position in range(len(reply.text) + 1):
            if position == hold_at:
                await call.released.wait()
            if position < len(reply.text):
                self.generated += 1
                await call.send(reply.token(position))
        await call.send(*reply.ending())
        return None

    async def _handle(self, request):
        self.requests.append(request)
        path = request.path.removeprefix(self._prefix)
        guarded = self._key and path.startswith("/v1")
        if guarded and request.headers.get("Authorization") != f"Bearer {self._key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.method == "GET" and not path.startswith("/v1/responses/"):
            return await self._page(path)
        body = await request.content.read()
        if path == "/tokenize":
            return web.json_response(shapes.tokenized(json.loads(body)))
        call = Call(request, body, len(self.calls))
        self.calls.append(call)
        self.peak = max(self.peak, len(self.running))
        try:
            response = await (self.script or self.answer)(call)
            return call.response if response is None else response
        except asyncio.CancelledError, ConnectionError:
            call.cancelled = True
            raise asyncio.CancelledError from None
        finally:
            call.open = False

    async def _page(self, path):
        if path == "/v1/models":
            return web.json_response({"object": "list", "data": [{"id": self.model}]})
        page = self.pages.get(path, 404)
        page = page() if callable(page) else page
        if isinstance(page, asyncio.Event):
            await page.wait()
            page = 200
        return web.Response(status=page) if isinstance(page, int) else web.Response(text=page)


def answers(status, body=None, headers=None):
    """A script that gives every call the same JSON answer."""

    async def script(call):
        error = shapes.error(status, f"scripted {status}", call.path)
        return web.json_response(error if body is None else body, status=status, headers=headers)

    return script


def streams(*parts, cut=False):
    """A script that sends these bytes as an event stream, and then ends it or cuts it."""

    async def script(call):
        await call.send(*parts)
        if cut:
            call.cut()

    return script
