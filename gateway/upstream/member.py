"""One replica as something to talk to over HTTP."""

import asyncio
import contextlib
import ssl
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
from gateway.wire.continuation import as_last_message
from gateway.wire.headers import Headers
from gateway.wire.replies import UNREADABLE

MAX_PAGE = 16 * 2**20  # for /metrics and the other small things that the gateway asks for
FAILURES = (aiohttp.ClientError, TimeoutError)


class Model(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[Model]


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
        self.models: frozenset[Model] = frozenset()
        """What it says that it serves, adapters aside."""
        self.identified = False
        self.trouble = ""
        """Why its last probe failed, if it did."""
        self.deadlines: dict[Flight, asyncio.Timeout] = {}
        self.replies: dict[Flight, aiohttp.ClientResponse] = {}
        self.hung = False
        self.scraped_at = 0.0
        self.canary_strikes = 0
        self._session = session
        self._host = host
        self._headers: Headers = []
        self._options: dict[str, Any] = {}
        self._probe: asyncio.Task[bool] | None = None

    @property
    def model(self) -> object:
        """Equal for replicas that can continue each other's streams."""
        return (self.dialect.name, self.models)

    @property
    def continues(self) -> bool:
        return bool(self.pool.settings.continue_streams and self.dialect.continues and self.models)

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
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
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
        except (*FAILURES, *UNREADABLE):
            return None

    async def identify(self) -> None:
        """Ask what it serves. An engine that should know is asked again until it says."""
        with contextlib.suppress(*FAILURES, *UNREADABLE):
            status, page = await self.get("/v1/models")
            self.identified = status < 500 and not self.dialect.continues
            listed = msgspec.json.decode(page, type=_Models).data
            self.models, self.identified = frozenset(m for m in listed if not m.parent), True

    async def count_tokens(self, text: str, credentials: Headers) -> int | None:
        fields = {self.dialect.tokenize_field: text, "add_special_tokens": False}
        return await self._tokenize(fields, credentials)

    async def trims(self, credentials: Headers) -> bool:
        """Whether its chat template drops the whitespace that ends a reply, as Llama 3's does."""
        asked = [{"role": "user", "content": "a"}]
        bare = await self._tokenize(as_last_message(asked, "a"), credentials)
        spaced = await self._tokenize(as_last_message(asked, "a\n"), credentials)
        return bare is not None and bare == spaced

    async def _tokenize(self, fields: object, credentials: Headers) -> int | None:
        answer = await self.post(
            "/tokenize", fields, credentials, self.pool.settings.health.timeout
        )
        tokens = answer.get("tokens") if isinstance(answer, dict) else None
        return len(tokens) if isinstance(tokens, list) else None

    def end_garbled_replies(self) -> None:
        """On bad chunk framing aiohttp closes the connection, but leaves its reader waiting."""
        for reply in self.replies.values():
            if reply.connection and reply.connection.closed and not reply.content.is_eof():
                reply.content.set_exception(aiohttp.ClientPayloadError("bad framing"))

    async def ready(self) -> bool:
        """Probe it now. False only if it is surely gone or not ready: slow is not dead."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_once())
        return await asyncio.shield(self._probe)

    async def _probe_once(self) -> bool:
        health, asked = self.replica.health, monotonic()
        try:
            status, _ = await self.get(self.dialect.ready_path)
            self.trouble = f"{self.dialect.ready_path} answers {status}" if status >= 500 else ""
        except TimeoutError:
            status, self.trouble = 504, "its probe timed out"
        except aiohttp.ClientError as error:  # the message of any other may quote the reply
            connecting = isinstance(error, aiohttp.ClientConnectorError)
            status, self.trouble = 503, str(error) if connecting else type(error).__name__
        if status == 503:
            health.unreachable(monotonic())
        elif status >= 500:
            health.probe_failed(asked, monotonic(), self.pool.settings.health.failures)
        else:  # a 404 too: a server without this path has still answered
            health.probe_passed(monotonic())
        return status != 503
