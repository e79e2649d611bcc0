"""One replica as something to talk to over HTTP."""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec

from gateway.config.schema import Timeouts
from gateway.http.client import Client, Exhausted, Response
from gateway.http.message import Broken
from gateway.policy.pool import Pool
from gateway.policy.progress import Stall
from gateway.policy.routing import Replica
from gateway.policy.ticket import Flight
from gateway.upstream.dialects import GENERIC, Dialect
from gateway.wire.headers import BILLING, Headers
from gateway.wire.untrusted import Unreadable, decode, loads

MAX_PAGE = 16 * 2**20  # for /metrics and the other small things that the gateway asks for
FAILURES = (Broken, TimeoutError)


class Model(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[Model]


_decode_models = msgspec.json.Decoder(_Models).decode


@dataclass(eq=False)
class Engine:
    """What is known of the server at one URL. All the pools that list it share this."""

    dialect: Dialect = GENERIC
    models: frozenset[Model] = frozenset()
    """What it says that it serves, adapters aside."""
    identified: bool = False
    gives_usage: bool = True
    """Until it has refused a stream for asking."""
    asleep: bool = False
    trouble: str = ""
    """Why its last probe failed, if it did."""
    scraped_at: float = 0.0
    deadlines: dict[Flight, asyncio.Timeout] = field(default_factory=dict)
    stalls: dict[Flight, Stall] = field(default_factory=dict)
    """Why deadlines were brought forward."""


class Member:
    """An engine as one pool talks to it."""

    def __init__(self, pool: Pool, replica: Replica, engine: Engine, host: str | None) -> None:
        """`host` is the name that it was discovered under, if its URL has only an address."""
        self.pool = pool
        self.replica = replica
        self.engine = engine
        self.canary_strikes = 0
        self.client = Client(replica.url, host)
        self._key: Headers = []
        self._probe: asyncio.Task[bool] | None = None

    @property
    def dialect(self) -> Dialect:
        return self.engine.dialect

    @property
    def models(self) -> frozenset[Model]:
        return self.engine.models

    @property
    def scraped_at(self) -> float:
        return self.engine.scraped_at

    @property
    def flights(self) -> list[Flight]:
        """Those of the engine's that are this pool's."""
        return [f for f in self.replica.gate.flights if f.ticket.pool == self.pool.name]

    @property
    def model(self) -> object:
        """Equal for replicas that can continue each other's streams."""
        return (self.dialect.name, self.models)

    @property
    def continues(self) -> bool:
        return bool(self.pool.settings.continue_streams and self.dialect.continues and self.models)

    def configure(self, tls: ssl.SSLContext | None, timeouts: Timeouts) -> None:
        self.client.trust(tls)
        self.client.connect_timeout = timeouts.connect
        key = self.pool.settings.api_key
        self._key = [("Authorization", f"Bearer {key.get_secret_value()}")] if key else []

    def request(
        self, method: str, target: str, body: bytes, headers: Headers, credentials: Headers
    ) -> Awaitable[Response]:
        """The caller's `credentials` are used only if the pool has no key of its own."""
        if self._key:
            headers = [header for header in headers if header[0] not in BILLING]
        return self.client.request(method, target, headers + (self._key or credentials), body)

    async def get(self, path: str) -> tuple[int, bytes]:
        request = self.request("GET", path, b"", [], [])
        return await self._whole(request, self.pool.settings.health.timeout)

    async def post(self, path: str, fields: object, credentials: Headers, seconds: float) -> Any:
        """A JSON answer to a JSON request of the gateway's own, or None."""
        body, headers = msgspec.json.encode(fields), [("Content-Type", "application/json")]
        try:
            request = self.request("POST", path, body, headers, credentials)
            status, answer = await self._whole(request, seconds)
            return loads(answer) if status < 300 else None
        except (*FAILURES, Unreadable):
            return None

    async def _whole(self, request: Awaitable[Response], seconds: float) -> tuple[int, bytes]:
        async with asyncio.timeout(seconds):
            response = await request
            try:
                return response.status, await response.read_all(MAX_PAGE) or b""
            finally:
                self.client.release(response)

    async def identify(self) -> None:
        """Ask what it serves. An engine that should know is asked again until it says."""
        with contextlib.suppress(*FAILURES, Unreadable):
            status, page = await self.get("/v1/models")
            self.engine.identified = status < 500 and not self.dialect.continues
            listed = decode(page, _decode_models).data
            self.engine.models = frozenset(m for m in listed if not m.parent)
            self.engine.identified = True

    async def refuses_key(self) -> bool:
        """Whether even a request with nothing of a client's in it gets a 401."""
        try:
            status, _ = await self.get("/v1/models")
        except FAILURES:
            return False
        return status == 401

    async def tokenize(self, fields: object, credentials: Headers) -> list[Any] | None:
        seconds = self.pool.settings.health.timeout
        answer = await self.post("/tokenize", fields, credentials, seconds)
        tokens = answer.get("tokens") if isinstance(answer, dict) else None
        return tokens if isinstance(tokens, list) else None

    async def ready(self) -> bool:
        """Probe it now. False only if it is surely gone or not ready: slow is not dead."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_once())
        return await asyncio.shield(self._probe)

    async def _probe_once(self) -> bool:
        engine, health, asked = self.engine, self.replica.health, monotonic()
        try:
            status, _ = await self.get(self.dialect.ready_path)
            engine.trouble = f"{self.dialect.ready_path} answers {status}" if status >= 500 else ""
            if engine.asleep:
                status, engine.trouble = 503, "it is asleep"
        except Exhausted:
            return True
        except TimeoutError:
            status, engine.trouble = 504, "its probe timed out"
        except Broken as error:
            status, engine.trouble = 503, str(error)
        if status == 503:
            health.unreachable(monotonic())
        elif status >= 500:
            health.probe_failed(asked, monotonic(), self.pool.settings.health.failures)
        else:  # a 404 too: a server without this path has still answered
            health.probe_passed(monotonic())
        return status != 503
