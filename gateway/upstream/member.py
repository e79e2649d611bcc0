"""One replica as something to talk to over HTTP."""

import asyncio
import ssl
from contextlib import AbstractAsyncContextManager
from time import monotonic
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from gateway.config.schema import Timeouts
from gateway.policy.pool import Pool
from gateway.policy.routing import Replica
from gateway.policy.ticket import Flight
from gateway.upstream.dialects import GENERIC
from gateway.wire.headers import Headers

MAX_PAGE = 16 * 2**20  # for /metrics and the other small things that the gateway asks for
FAILURES = (aiohttp.ClientError, TimeoutError)


def open_session() -> aiohttp.ClientSession:
    """A client without aiohttp's conveniences, each of which is a fault in a proxy."""
    return aiohttp.ClientSession(
        # No hidden queue of connections, and none kept for the 5 s after which engines close.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        read_bufsize=2**16,
    )


async def read_all(response: aiohttp.ClientResponse, limit: int) -> bytes | None:
    """A reply's body, or None if it is longer than `limit`."""
    parts, size = [], 0
    while not response.content.at_eof():
        parts.append(await response.content.readany())
        if (size := size + len(parts[-1])) > limit:
            return None
    return b"".join(parts)


class Member:
    def __init__(
        self, session: aiohttp.ClientSession, pool: Pool, replica: Replica, host: str | None
    ) -> None:
        """`host` is the name that it was discovered under, if its URL has only an address."""
        self.pool = pool
        self.replica = replica
        self.dialect = GENERIC
        self.model: object = None
        """What it says that it serves. None until it has said."""
        self.deadlines: dict[Flight, asyncio.Timeout] = {}
        self.hung = False
        self.scraped_at = 0.0
        self.canary_strikes = 0
        self._session = session
        self._host = host
        self._headers: Headers = []
        self._options: dict[str, Any] = {}
        self._probe: asyncio.Task[bool] | None = None

    @property
    def continues(self) -> bool:
        settings = self.pool.settings
        return settings.continue_streams and self.dialect.continues and self.model is not None

    def configure(self, tls: ssl.SSLContext | None, timeouts: Timeouts) -> None:
        self._headers = [("Host", self._host)] if self._host else []
        if key := self.pool.settings.api_key:
            self._headers.append(("Authorization", f"Bearer {key.get_secret_value()}"))
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=timeouts.connect)
        self._options = {"allow_redirects": False, "timeout": timeout, "ssl": tls or True}
        if self._host and self.replica.url.startswith("https"):
            self._options["server_hostname"] = URL(f"//{self._host}").host

    def request(
        self, method: str, target: str, body: bytes, headers: Headers, credentials: Headers
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """The caller's `credentials` are used only if the pool has no key of its own."""
        headers = headers + self._headers + ([] if self.pool.settings.api_key else credentials)
        url = URL(self.replica.url + target, encoded=True)
        return self._session.request(
            method, url, data=body or None, headers=headers, **self._options
        )

    async def get(self, path: str) -> tuple[int, bytes]:
        async with (
            asyncio.timeout(self.pool.settings.health.timeout),
            self.request("GET", path, b"", [], []) as response,
        ):
            return response.status, await read_all(response, MAX_PAGE) or b""

    async def post(self, path: str, fields: object, credentials: Headers, seconds: float) -> Any:
        """A JSON answer to a JSON request of the gateway's own, or None."""
        body, headers = msgspec.json.encode(fields), [("Content-Type", "application/json")]
        try:
            async with (
                asyncio.timeout(seconds),
                self.request("POST", path, body, headers, credentials) as response,
            ):
                answer = await read_all(response, MAX_PAGE)
                return msgspec.json.decode(answer) if response.ok and answer else None
        except (*FAILURES, msgspec.DecodeError):
            return None

    async def count_tokens(self, text: str, credentials: Headers) -> int | None:
        fields = {self.dialect.tokenize_field: text, "add_special_tokens": False}
        answer = await self.post(
            "/tokenize", fields, credentials, self.pool.settings.health.timeout
        )
        tokens = answer.get("tokens") if isinstance(answer, dict) else None
        return len(tokens) if isinstance(tokens, list) else None

    async def ready(self) -> bool:
        """Probe it now. False only if it is surely gone or not ready: slow is not dead."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_once())
        return await asyncio.shield(self._probe)

    async def _probe_once(self) -> bool:
        health, asked = self.replica.health, monotonic()
        try:
            status, _ = await self.get(self.dialect.ready_path)
        except TimeoutError:
            status = 504
        except aiohttp.ClientError:
            status = 503
        if status == 503:
            health.unreachable(monotonic())
        elif status >= 500:
            health.probe_failed(asked, monotonic(), self.pool.settings.health.failures)
        else:  # a 404 too: a server without this path has still answered
            health.probe_passed(monotonic())
        return status != 503
