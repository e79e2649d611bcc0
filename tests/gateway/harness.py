"""A real gateway in the test's own event loop, and the ways in which users talk to it."""

import asyncio
import json
from typing import NamedTuple

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.config.schema import Policy
from gateway.server import Server, bind
from tests.gateway.waiting import until

CHAT = "/v1/chat/completions"

both_states = pytest.mark.parametrize("state", ["memory", "redis"], indirect=True)
"""Runs a test twice: with its gateways' state in memory, and on Redis."""


def pool(*engines, **settings):
    return {"replicas": [getattr(engine, "url", engine) for engine in engines], **settings}


def tenants(**settings):
    """Tenants whose keys are their names."""
    return {name: {"keys": [name], **own} for name, own in settings.items()}


def chat(prompt="hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], **fields}


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes
    broken: bool = False
    """The HTTP body was cut short."""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = self.body.decode().splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]

    @property
    def reason(self):
        """Of a refusal, or of the error that ended a stream."""
        if self.broken and self.events:
            return self.events[-1].get("error", {}).get("code")
        return self.headers.get("x-tidegate-reason")

    @property
    def text(self):
        if self.headers["Content-Type"].startswith("application/json"):
            return self.json["choices"][0]["message"]["content"]
        choices = [choice for event in self.events for choice in event.get("choices", ())]
        return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)

    @property
    def replayed(self):
        return self.headers.get("Idempotent-Replayed") == "true"


class Attempt:
    """A request under way. Await it for its `Answer`."""

    def __init__(self, request):
        self.received = bytearray()
        self.response = None
        self.task = asyncio.create_task(self._run(request))

    def __await__(self):
        return self.task.__await__()

    async def heard(self, part=b"data:"):
        await until(lambda: part in self.received)
        return self

    async def hang_up(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _run(self, request):
        async with request() as self.response:
            broken = False
            try:
                async for data in self.response.content.iter_any():
                    self.received += data
            except aiohttp.ClientError:
                broken = True
        return Answer(self.response.status, self.response.headers, bytes(self.received), broken)


class Gateway:
    def __init__(self, settings, path=None):
        self.settings = settings
        policy = settings if isinstance(settings, Policy) else Policy.model_validate(settings)
        self.server = Server(policy, path)
        self.core = self.server.core
        self.records = []
        """The access log's record of every attempt that has ended."""
        self.server.proxy.sinks.append(self.records.append)
        self._sockets = bind(policy)[0]
        self.port, self.admin_port = (listener.getsockname()[1] for listener in self._sockets)
        self.url = f"http{'s' if policy.tls else ''}://127.0.0.1:{self.port}"
        self.admin_url = f"http{'s' if policy.admin.tls else ''}://127.0.0.1:{self.admin_port}"
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._attempts = []
        self._stop = asyncio.Event()
        self._task = None

    async def start(self):
        started = asyncio.Event()

        async def run():
            async with self.server.running(self._sockets):
                started.set()
                await self._stop.wait()

        self._task = asyncio.create_task(run())
        await until(lambda: started.is_set() or (self._task.done() and self._task.result()))
        return self

    def stop(self):
        """As SIGTERM does. Await the result for the gateway's end."""
        self._stop.set()
        return self._task

    def reconfigure(self, **changes):
        self.settings = self.settings | changes
        self.server.configure(Policy.model_validate(self.settings))

    def request(self, method, url, *, key=None, headers=None, **options):
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        url = self.url + url if url.startswith("/") else url
        attempt = Attempt(lambda: self.http.request(method, url, headers=headers, **options))
        self._attempts.append(attempt)
        return attempt

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, **options):
        raw = isinstance(body, bytes) or not isinstance(body, dict | list)
        return self.request("POST", path, **{"data" if raw else "json": body}, **options)

    def chat(self, prompt="hi", *, key=None, headers=None, idempotency=None, **fields):
        """Sends it at once. `key` is the tenant's."""
        headers = ({"Idempotency-Key": idempotency} if idempotency else {}) | (headers or {})
        return self.post(CHAT, chat(prompt, **fields), key=key, headers=headers)

    async def admin(self, path, body=None):
        token = self.core.policy.admin.token
        method, key = "GET" if body is None else "POST", token and token.get_secret_value()
        return await self.request(method, self.admin_url + path, key=key, json=body)

    async def status(self):
        return (await self.admin("/status")).json

    async def metric(self, name, **labels):
        """The sum of `tidegate_<name>` over the series that have these labels."""
        families = text_string_to_metric_families((await self.admin("/metrics")).body.decode())
        samples = [s for family in families for s in family.samples if s.name == f"tidegate_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def shows(self, **figures):
        """Wait until `/status` has these top-level figures, such as `queued=2`."""

        async def shown():
            return figures.items() <= (await self.status()).items()

        await until(shown)

    def leaks(self):
        """Whatever is held, beside sliding windows and answers that are kept for a retry."""
        core, proxy = self.core, self.server.proxy
        scheduler, gates = core.scheduler, [m.replica.gate for m in core.fleet.members.values()]
        held = {
            "attempts": proxy.open[()],
            "uploads": core.resources.uploads.used,
            "slots": core.resources.attempts.used,
            "lines": dict(core.switchboard._live),
            "calls": len(core.dispatcher.calls),
            "waiting": scheduler.waiting or sum(len(p.queue) for p in scheduler.pools.values()),
            "leases": {c.name: n for c, n in scheduler.ledger.held.items() if not c.lifetime},
            "flights": sum(len(gate.flights) + len(gate.backlog) for gate in gates),
            "deadlines": sum(len(m.engine.deadlines) for m in core.fleet.members.values()),
        }
        return {name: value for name, value in held.items() if value}

    async def close(self):
        """Hang up, let the orphans' grace run out, and check that everything has come back."""
        try:
            for attempt in self._attempts:
                attempt.task.cancel()
            await asyncio.gather(*(a.task for a in self._attempts), return_exceptions=True)
            await self.http.close()
            await until(self._at_rest, seconds=10)
        except AssertionError:
            raise AssertionError(f"the gateway still holds {self.leaks() or 'memory'}") from None
        finally:
            self.server._hurry = True
            await self.stop()
        assert self.core.keeper.registry.bytes == 0
        assert "internal_error" not in [record.reason for record in self.records]

    def _at_rest(self):
        keeper = self.core.keeper
        kept = [*keeper.registry.keyed.values()]
        kept += [call for calls in keeper.registry.orphans.values() for call in calls]
        for call in kept:
            if call.timer is not None:  # one without a timer would never have gone by itself
                keeper.let_go(call)
        return (
            not self.leaks() and not keeper.registry.bytes and not self.core.resources.memory.used
        )
