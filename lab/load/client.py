"""A client that behaves like the OpenAI SDK at a small part of its cost, and records every call.

It sends the SDK's headers, times out on silence rather than on total time, and follows the SDK's
retry rules. Like the SDK it never retries a stream that has been handed to the caller; only a
disconnect that the scenario asks for is retried there, as an application would.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from time import monotonic
from typing import NamedTuple, Self

import aiohttp

from lab.load.budget import Budget
from lab.load.prompts import Prompts
from lab.load.replies import FIRST_OUTPUT, Outcome, Usage, judge
from lab.load.retries import pause_before_retry
from lab.scenario.plan import Call

_REFUSALS = (408, 429, 503)  # smg reports a queue timeout as a 408
KEEP_ALIVE = 3  # under the 5 s after which engines close an idle connection


class Failure(NamedTuple):
    """An attempt that did not deliver."""

    outcome: Outcome
    reason: str
    took: float


@dataclass(slots=True)
class Record:
    """What became of a call. Times count from when it was due, so lag hides nothing."""

    call: Call
    lag: float  # how late the generator sent it
    outcome: Outcome = "error"
    first_token: float | None = None  # streams only
    latency: float = 0
    attempts: int = 0
    usage: Usage | None = None
    failures: list[Failure] = field(default_factory=list)

    @property
    def delivered(self) -> bool:
        return self.outcome == "delivered"

    @property
    def output_tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else self.call.output

    @property
    def tokens(self) -> int:
        return self.usage.prompt_tokens + self.output_tokens if self.usage else self.call.size

    @property
    def per_token(self) -> float | None:
        if self.first_token is None or self.output_tokens < 2:
            return None
        return (self.latency - self.first_token) / (self.output_tokens - 1)


@dataclass(slots=True)
class _Attempt:
    outcome: Outcome = "error"
    reason: str = ""
    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    final: bool = False  # the caller has the reply, or part of it


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


class Client:
    """`route` names the server for each attempt; `headers` has each tenant's own."""

    def __init__(
        self,
        route: Callable[[Call], str],
        headers: Mapping[str, Mapping[str, str]],
        prompts: Prompts,
        seed: int = 0,
    ) -> None:
        self._route, self._tenants, self._prompts = route, headers, prompts
        self._rng = Random(seed)
        self._budgets: dict[str, Budget] = {}  # by tenant

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept-encoding",),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def make(self, call: Call, due: float | None = None) -> Record:
        due = monotonic() if due is None else due
        record = Record(call, lag=max(0, monotonic() - due))
        body = self._prompts.body(call)
        budget = None
        if call.retry_budget:
            budget = self._budgets.setdefault(call.tenant, Budget(call.retry_budget))
            budget.deposit(monotonic())
        while True:
            began = monotonic()
            attempt = await self._attempt(record, body, due)
            record.outcome, record.latency = attempt.outcome, monotonic() - due
            record.attempts += 1
            if record.delivered:
                return record
            reason = attempt.reason or attempt.outcome
            record.failures.append(Failure(attempt.outcome, reason, monotonic() - began))
            if attempt.final or record.attempts == call.attempts:
                return record
            pause = pause_before_retry(
                attempt.status,
                attempt.headers,
                record.attempts - 1,
                call.backoff,
                self._rng.random(),
            )
            if pause is None or (budget and not budget.withdraw(monotonic())):
                return record
            await asyncio.sleep(pause)

    def _headers(self, call: Call, retries: int) -> dict[str, str]:
        headers = {
            "content-type": "application/json",
            "x-stainless-retry-count": str(retries),
            "x-stainless-read-timeout": f"{call.timeout:g}",
            **self._tenants.get(call.tenant, {}),
        }
        if call.key:
            headers["idempotency-key"] = call.key
        return headers

    async def _attempt(self, record: Record, body: bytes, due: float) -> _Attempt:
        call, attempt = record.call, _Attempt()
        record.first_token = None
        try:
            async with (
                asyncio.timeout(None if record.attempts else call.disconnect_after),
                self._http.post(
                    f"{self._route(call)}/v1/chat/completions",
                    data=body,
                    headers=self._headers(call, record.attempts),
                    timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=call.timeout),
                    allow_redirects=False,
                ) as response,
            ):
                status, headers = response.status, response.headers
                if status != 200:
                    await response.read()
                    reason = headers.get("x-tidegate-reason", f"HTTP {status}")
                    refused = status in _REFUSALS
                    return _Attempt("refused" if refused else "error", reason, status, headers)
                attempt.final = call.stream
                reply = bytearray()
                while chunk := await response.content.readany():
                    reply += chunk
                    if record.first_token is None and call.stream and FIRST_OUTPUT.search(reply):
                        record.first_token = monotonic() - due
        except aiohttp.ServerTimeoutError:
            attempt.outcome = "timeout"
        except aiohttp.ClientError:
            attempt.reason = "broken stream" if attempt.final else "connection"
        except TimeoutError:
            attempt.reason, attempt.final = "disconnected", False
        else:
            expected = self._prompts.expected(call)
            attempt.outcome, record.usage = judge(bytes(reply), call.stream, expected)
            attempt.final = True
        return attempt
